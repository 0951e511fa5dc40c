"""LaplaceRegressor against a Gaussian process with a fitted kernel, and its memory on many rows."""

import argparse
import os
import warnings

import numpy as np
from common import isolated, once, peak_memory, show, uci_splits
from scipy import stats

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
