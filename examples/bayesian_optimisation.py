"""Minimise two test functions by Thompson sampling, beside a Gaussian process and random search."""

import argparse
import warnings

import numpy as np
from scipy.optimize import minimize
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import bnncore

WIDTHS = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8]]
WIDTHS += [[17, 8, 0.05, 10, 0.1, 14]]
CENTRES = [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991]]
CENTRES += [[2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]


def branin(x):  # both functions take points in the unit cube, and are 0 at their minimum
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    valley = b - 5.1 * (a / (2 * np.pi)) ** 2 + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * (np.cos(a) + 1)


def hartmann6(x):
    bumps = np.exp(-np.sum(WIDTHS * (x[:, None] - np.divide(CENTRES, 1e4)) ** 2, axis=2))
    return 3.322368011415515 - bumps @ [1, 1.2, 3, 3.2]


def thompson(x, y, rng):  # each method gives a loss for many points, and its gradient at one
    model = bnncore.LaplaceRegressor(20, members=1, seed=len(x)).fit(x, y)
    draw = model.sample_functions(1, rng=rng)
    return lambda z: draw(z)[0], lambda z: draw.gradient(z[None])[0, 0]


def gaussian_process(x, y, rng):
    matern = kernels.Matern([0.5] * x.shape[1], (0.01, 100), nu=2.5)
    model = GaussianProcessRegressor(1.0 * matern, alpha=1e-6, normalize_y=True).fit(x, y)

    def loss(z):  # the expected improvement, negated
        mean, deviation = model.predict(z, return_std=True)
        gain = (y.min() - mean) / deviation
        return -deviation * (gain * norm.cdf(gain) + norm.pdf(gain))

    return loss, None


def descend(loss, gradient, best, reach, rng):
    """Minimise a loss within `reach` of the best point so far, from the best of 1,001 starts."""
    box = np.clip([best - reach, best + reach], 0, 1)
    starts = np.vstack([best, rng.uniform(*box, (1000, len(best)))])
    start = starts[loss(starts).argmin()]
    return minimize(lambda z: loss(z[None])[0], start, jac=gradient, bounds=box.T).x


def regret(function, inputs, budget, method, reach, seed):
    rng = np.random.default_rng(seed)
    x = rng.random((10 if method else budget, inputs))  # all begin with the same ten points
    while len(y := function(x)) < budget:
        x = np.vstack([x, descend(*method(x, y, rng), x[y.argmin()], reach, rng)])
    return y.min()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--budgets", type=int, nargs=2, default=[40, 80], help="evaluations")
    given = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    methods = [(method, reach) for method in (thompson, gaussian_process) for reach in (0.2, 1)]
    for task in zip([branin, hartmann6], [2, 6], given.budgets, strict=True):
        for method, reach in [*methods, (None, 1)]:
            found = [regret(*task, method, reach, seed) for seed in given.seeds]
            name = f"{task[0].__name__:10}{method.__name__ if method else 'random':17}"
            spread = f"from {min(found):.2g} to {max(found):.2g}"
            print(f"{name}reach {reach:<4} median {np.median(found):.2g}, {spread}", flush=True)
