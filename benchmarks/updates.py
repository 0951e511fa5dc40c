"""One more row for a dense posterior, beside factoring its precision afresh."""

import sys

import numpy as np
from common import isolated, open_backend, race, show

from bnncore import LaplaceApproximation


def measure(label, size):
    _, make, wait = open_backend(label)
    rng = np.random.default_rng(0)
    j, y = make(rng.standard_normal((size + 1, size))), make(rng.standard_normal(size + 1))
    posterior, row, residual = LaplaceApproximation.fit(j[0], j[1:], y[1:]), j[:1], y[:1]

    def update():
        wait(posterior.update(row, residual).log_marginal_likelihood())

    def afresh():
        summary = posterior.summary.add(row, 0 * residual, residual)
        wait(LaplaceApproximation.from_summary(posterior.mean, summary).log_marginal_likelihood())

    return race(update, afresh)


if __name__ == "__main__":
    for label in sys.argv[1:] or ["numpy", "torch", "jax"]:
        for size in (500, 2000, 6000):
            update, afresh = isolated(measure, label, size)
            ratio = f"{1e3 * update:.1f} ms, {update / afresh:.2f} of factoring afresh"
            show(f"{label}: one more row for {size:,} parameters", ratio)
