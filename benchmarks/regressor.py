"""LaplaceRegressor against a Gaussian process, beside other work, and on many rows."""

import argparse
import multiprocessing
import os
import warnings

import numpy as np
from common import isolated, once, open_backend, peak_memory, race, show, uci_splits
from scipy import stats
from sklearn.datasets import make_friedman1
from threadpoolctl import threadpool_limits

import bnncore


def ours(x, y, test_x, test_y):
    seconds, model = once(lambda: bnncore.LaplaceRegressor().fit(x, y, progress=False))
    return model.predict(test_x).log_prob(test_y).mean(), seconds


def gaussian_process(x, y, test_x, test_y, kernel_rows):
    """One length scale an input. The kernel is fitted on `kernel_rows`, then sees all rows."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    warnings.simplefilter("ignore")  # a length scale at its bound
    x, test_x = ((a - x.mean(axis=0)) / x.std(axis=0) for a in (x, test_x))
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(x.shape[1])) + kernels.WhiteKernel(0.1)

    def fit():
        fitted = GaussianProcessRegressor(kernel, normalize_y=True).fit(
            x[:kernel_rows], y[:kernel_rows]
        )
        if len(x) <= kernel_rows:
            return fitted
        return GaussianProcessRegressor(fitted.kernel_, normalize_y=True, optimizer=None).fit(x, y)

    seconds, model = once(fit)
    return stats.norm.logpdf(test_y, *model.predict(test_x, return_std=True)).mean(), seconds


def many_rows(members):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((100_000, 8))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.standard_normal(len(x))
    seconds, model = once(
        lambda: bnncore.LaplaceRegressor(members=members).fit(x, y, progress=False)
    )
    model.predict(x)
    show(
        f"100,000 rows, members={members}: the process's peak",
        f"{peak_memory() / 1e6:.0f} MB ({seconds:.0f} s)",
        "1 GB",
    )


def keep_busy(threads):
    square = np.ones((1000, 1000))
    with threadpool_limits(threads):
        while True:
            square @ square


def contention(backend):
    """The floor is a loop in plain Python, which gets a single thread's share of the cores."""
    x, y = map(open_backend(backend)[1], make_friedman1(1000, 8, noise=1.0, random_state=0))

    def seconds():
        return race(
            lambda: bnncore.LaplaceRegressor(members=2).fit(x, y, progress=False),
            lambda: sum(range(50_000_000)),
            rounds=5,
        )

    alone, loop_alone = seconds()
    for threads in (1, os.cpu_count()):
        other = multiprocessing.get_context("spawn").Process(target=keep_busy, args=[threads])
        other.start()
        try:
            shared, loop = seconds()
        finally:
            other.terminate()
        figures = f"{shared / alone:.2f} times ({shared:.2f} s, {alone:.2f} s)"
        show(
            f"{backend}: beside a process with {threads} busy thread(s), over alone", figures, "1.5"
        )
        show("  the same for a plain loop", f"{loop / loop_alone:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", default=os.environ.get("BNNCORE_DATA"), help="the folder that holds uci/"
    )
    parser.add_argument(
        "--kernel-rows", type=int, default=2000, help="the most rows that the kernel is fitted on"
    )
    parser.add_argument("--members", type=int, default=4, help="for the fit on 100,000 rows")
    arguments = parser.parse_args()
    for backend in ("numpy", "torch", "jax"):
        isolated(contention, backend)
    if not arguments.data:
        print("The comparison was not run: give --data, or set BNNCORE_DATA.")
    for name, count in (("concrete", 3), ("kin8nm", 1)) if arguments.data else ():
        for method, more in ((ours, ()), (gaussian_process, (arguments.kernel_rows,))):
            score, seconds = np.mean(
                [
                    isolated(method, *split, *more)
                    for split in uci_splits(arguments.data, name, count)
                ],
                axis=0,
            )
            show(
                f"{name}, {count} split(s): {method.__name__}",
                f"log-likelihood {score:.3f}; {seconds:.1f} s",
            )
    isolated(many_rows, arguments.members)
