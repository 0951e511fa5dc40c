"""A float64 fit plus 1,000 predictions, against each library's own direct calls."""

import argparse
import functools
import os
import timeit

import numpy as np
from common import extra_memory, isolated, open_backend, race, show

import bnncore
from bnncore.backend.inputs import accept


def numpy_floor(j, test):
    from scipy.linalg import blas, lapack

    h = blas.dsyrk(1.0, j.T, lower=True)
    h[np.diag_indices_from(h)] += 1
    lower = lapack.dpotrf(h, lower=True, overwrite_a=True, clean=False)[0]
    w = blas.dtrsm(1.0, lower, test.T, lower=True)
    return np.einsum("ij,ij->j", w, w)


def torch_floor(j, test):
    import torch

    h = j.T @ j
    h.diagonal().add_(1)
    return (
        torch.linalg.solve_triangular(torch.linalg.cholesky(h), test.T, upper=False)
        .square_()
        .sum(0)
    )


def cupy_floor(j, test):
    import cupy
    from cupy import cublas
    from cupyx.scipy.linalg import solve_triangular

    h = cublas.syrk("N", j.T, lower=True) + cupy.eye(j.shape[1])
    return (solve_triangular(cupy.linalg.cholesky(h), test.T, lower=True) ** 2).sum(0)


@functools.cache
def _jitted():
    import jax

    def calls(j, test):
        lower = jax.lax.linalg.cholesky(j.T @ j + jax.numpy.eye(j.shape[1]), symmetrize_input=False)
        return (jax.scipy.linalg.solve_triangular(lower, test.T, lower=True) ** 2).sum(0)

    return jax.jit(calls)


FLOORS = {
    "numpy": numpy_floor,
    "torch": torch_floor,
    "cupy": cupy_floor,
    "jax": lambda *a: _jitted()(*a),
}


def problem(label, rows, size):
    name, array, wait = open_backend(label)
    rng = np.random.default_rng(0)
    w, j, r, test, mean = (
        array(rng.standard_normal(s)) for s in (size, (rows, size), rows, (1000, size), 1000)
    )

    def ours():
        return wait(bnncore.LaplaceApproximation.fit(w, j, r).predict(test, mean).variance)

    def streamed(count):
        batches = (
            (j[k % 8 * rows // 8 : (k % 8 + 1) * rows // 8], r[: rows // 8]) for k in range(count)
        )
        return wait(
            bnncore.LaplaceApproximation.fit_batches(w, batches).predict(test, mean).variance
        )

    return ours, lambda: wait(FLOORS[name](j, test)), streamed


def speed(label, scale):
    for rows, size, target in (
        (8000 * scale, 2000 * scale, 1.25),
        (500 * scale, 4000 * scale, 0.35),
    ):
        ours, floor, _ = problem(label, rows, size)
        np.testing.assert_allclose(ours(), floor(), rtol=1e-8)
        a, b = race(ours, floor)
        show(
            f"{label}: {rows:,} x {size:,}, over direct calls",
            f"{a / b:.2f} ({a:.3f} s, {b:.3f} s)",
            f"{target}",
        )
    rows, size = 8000 * scale, 2000 * (1 if scale == 1 else 2)
    a, b = race(problem(label, 10 * rows, size)[0], problem(label, rows, size)[0], rounds=2)
    show(f"{label}: time for ten times the rows", f"{a / b:.1f}", "11")


def memory(label):
    ours, _, streamed = problem(label, 8000, 2000)
    ours(), streamed(2)
    unit = 8 * 2000**2
    show(f"{label}: extra memory, in d x d arrays", f"{extra_memory(ours) / unit:.2f}", "3")
    few, many = (extra_memory(functools.partial(streamed, count)) / unit for count in (8, 80))
    show(
        f"{label}: the same streamed, 8,000 and 80,000 rows", f"{few:.2f}, {many:.2f}", "no growth"
    )


def dispatch(label):
    _, array, _ = open_backend(label)
    a = array(np.ones((3, 2)))
    ops = bnncore.backend.backend_of(a)

    def micros(function):
        return min(timeit.repeat(function, number=300, repeat=15)) / 300 * 1e6

    bare = micros(lambda: (ops.gram(a) / 3, ops.gram(a) / 3))
    added = [
        micros(functools.partial(bnncore.kfac_factors, a, a, check=check)) - bare
        for check in (False, True)
    ]
    show(f"{label}: microseconds to resolve two arrays", f"{micros(lambda: accept(a=a, b=a)):.1f}")
    show(
        f"{label}: microseconds that kfac_factors adds",
        f"{added[0]:.1f} ({added[1]:.1f} with value checks)",
        "20",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "backends", nargs="*", default=["numpy", "torch", "jax"], metavar="NAME[@DEVICE]"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiplies both sizes; 4 suits a GPU")
    arguments = parser.parse_args()
    for label in arguments.backends:
        isolated(speed, label, arguments.scale)
        isolated(dispatch, label)
        if arguments.scale == 1:
            # Freed arrays then go back to the system, so that resident memory is live memory.
            os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"
            isolated(memory, label)
            del os.environ["MALLOC_MMAP_THRESHOLD_"]
