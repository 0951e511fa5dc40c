"""The portable Cholesky factor against LAPACK's, and a stack of fits against its bare formula."""

import numpy as np
import torch
from common import race, show

import bnncore
from bnncore.backend.portable import Portable


class WithoutLinalg:
    def __getattr__(self, name):
        if name == "linalg":
            raise AttributeError(name)
        return getattr(np, name)


def cholesky(size=1000):
    rows = np.random.default_rng(0).standard_normal((2 * size, size))
    a, portable = rows.T @ rows, Portable("plain", WithoutLinalg())
    assert np.allclose(portable.cholesky(a), np.linalg.cholesky(a))
    ours, floor = race(lambda: portable.cholesky(a), lambda: np.linalg.cholesky(a))
    show(f"Cholesky of {size} x {size} without linalg, over LAPACK", f"{ours / floor:.1f}", "10")


def stack(xp, count=1000, n=20, d=5):
    normal = np.random.default_rng(0).standard_normal
    w, j, r = (xp.asarray(normal(shape)) for shape in [(count, d), (count, n, d), (count, n)])

    def fit():
        return bnncore.LaplaceApproximation.fit(w, j, r).at_mode().mean

    def bare():
        slopes = j.mT @ r[..., None] - w[..., None]
        return w + xp.linalg.solve(j.mT @ j + xp.eye(d), slopes)[..., 0]

    assert np.allclose(fit(), bare())
    alone, ours, floor = race(
        lambda: bnncore.LaplaceApproximation.fit(w, j, r), fit, bare, rounds=31
    )
    what = f"{xp.__name__}: {count} fits of {n} x {d}, and with their modes, over one stacked solve"
    show(what, f"{alone / floor:.1f} and {ours / floor:.1f}, {1e3 * ours:.1f} ms", "5")


if __name__ == "__main__":
    cholesky()
    stack(np)
    stack(torch)
