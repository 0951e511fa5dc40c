"""Cases for the predictive distributions of counts, heavy tails and noise that varies."""

import itertools
from collections.abc import Callable

import numpy as np

import bnncore
from bnn_conformance import exact
from bnn_conformance.case import Case
from bnn_conformance.extensions.common import beside
from bnncore.backend.inputs import accept
from bnncore.extend import Likelihood, Moments
from bnncore.likelihoods import Heteroscedastic, Poisson, StudentT
from bnncore.typing import Array, HostArray

mp = exact.mp
_DEGREES, _SCALE = 1.5, 0.5


def _predict(likelihood: Likelihood, mean: Array, variance: Array) -> bnncore.Prediction:
    """The prediction for outputs that are not correlated."""
    call, _ = accept(mean=mean)
    centred = variance
    if likelihood.paired_outputs:
        centred = 0 * variance + call.xp.sum(variance, axis=-1, keepdims=True) / 4
    return likelihood.predict(call, Moments(mean, variance, centred, None, None), None)


def _trapezoid(low: float, high: float, count: int) -> tuple[HostArray, HostArray]:
    """Points, and their spacing. The rule converges geometrically for these integrands."""
    step = (mp.mpf(high) - low) / count
    return low + step * np.arange(count + 1, dtype=object), step


def _count_mass(mean: HostArray, variance: HostArray, y: HostArray) -> HostArray:
    # The grid depends on neither moment, and is as fine as the count makes the peak narrow.
    centre, half = (float(mp.log(y)), 12 / float(y) ** 0.5) if y > 100 else (-2.0, 12.0)
    f, step = _trapezoid(centre - half, centre + half, 240)
    logs = y * f - exact.exp(f) - mp.loggamma(y + 1) + exact.log_normal(f - mean, variance)
    return step * exact.exp(logs).sum()


def _count_interval(mean: HostArray, variance: HostArray) -> list[int]:
    masses = (_count_mass(mean, variance, mp.mpf(k)) for k in itertools.count())
    cdf = list(itertools.takewhile(lambda p: p < 0.95, itertools.accumulate(masses)))
    return [sum(p < 0.05 for p in cdf), len(cdf)]


def _student(mean: HostArray, variance: HostArray, y: HostArray) -> tuple[HostArray, HostArray]:
    """The log density and the distribution function, over the gamma variable's logarithm."""
    (u, step), shape = _trapezoid(-70, 6, 380), mp.mpf(_DEGREES) / 2
    weights = step * exact.exp(shape * (u - exact.exp(u) + mp.log(shape)) - mp.loggamma(shape))
    return _mixed(weights, y - mean, variance + _SCALE**2 * exact.exp(-u))


def _varying(mean: HostArray, variance: HostArray, y: HostArray) -> tuple[HostArray, HostArray]:
    z, step = _trapezoid(-10, 14, 240)
    noise = exact.exp(2 * (mean[1] + mp.sqrt(variance[1]) * z))
    return _mixed(step * exact.pdf(z), y - mean[0], variance[0] + noise)


def _mixed(
    weights: HostArray, residual: HostArray, variances: HostArray
) -> tuple[HostArray, HostArray]:
    deviations = exact.sqrt(variances)
    z = np.array([residual], dtype=object) / deviations
    return mp.log((weights * exact.pdf(z) / deviations).sum()), (weights * exact.cdf(z)).sum()


def _for_each_row(function: Callable[..., object]) -> Callable[..., tuple[HostArray, ...]]:
    def reference(*arrays: HostArray) -> tuple[HostArray, ...]:
        rows = [function(*row) for row in zip(*arrays, strict=True)]
        return tuple(np.array(rows, dtype=object).reshape(len(rows), -1).T)

    return reference


def _density_and_cdf(likelihood: Likelihood) -> Callable[..., tuple[Array, Array]]:
    def call(mean: Array, variance: Array, y: Array) -> tuple[Array, Array]:
        prediction = _predict(likelihood, mean, variance)
        return prediction.log_prob(y), prediction.cdf(y)

    return call


def _mixture_crps(means: HostArray, variances: HostArray, y: HostArray) -> HostArray:
    def distance(mean: HostArray, variance: HostArray) -> HostArray:
        z = mean / exact.sqrt(variance)
        return exact.sqrt(variance) * (z * (2 * exact.cdf(z) - 1) + 2 * exact.pdf(z))

    pairs = distance(means[:, None] - means, variances[:, None] + variances)
    return (
        distance(y - means, variances).sum(0) / len(means) - pairs.sum((0, 1)) / 2 / len(means) ** 2
    )


_COUNTS = [0.0, 3.0, 1e6]

CASES = [
    Case(
        "Poisson",
        "log_prob from 0 to a count of a million, under a wide posterior",
        lambda m, v: _predict(Poisson(), m, v).log_prob(beside(np.array(_COUNTS), m)),
        lambda m, v: exact.log(_for_each_row(_count_mass)(m, v, exact.lift(_COUNTS))[0]),
        [[0.5, -1.0, 9.0], [0.3, 1.0, 4.0]],
        10,
        slope_error=1e-10,
    ),
    Case(
        "Poisson",
        "interval",
        lambda m, v: _predict(Poisson(), m, v).interval(0.9),
        _for_each_row(_count_interval),
        [[-3.0, 0.5, 2.0], [0.3, 0.5, 0.1]],
        differentiable=False,
        transforms=("vmap",),  # torch.compile would unroll the search, for most of a minute
    ),
    Case(
        "StudentT",
        "log_prob and cdf at 1.5 degrees, out to 2,000 scales",
        _density_and_cdf(StudentT(_DEGREES, _SCALE)),
        _for_each_row(_student),
        [[0.5, -1.0, 9.0], [1e-8, 4.0, 0.3], [0.25, 6.0, -1e3]],
        100,
        differentiable=False,
    ),
    Case(
        "Heteroscedastic",
        "log_prob and cdf, out to 50 deviations",
        _density_and_cdf(Heteroscedastic()),
        _for_each_row(_varying),
        [[[0.5, 0], [-1, -2], [9, 0.5]], [[1e-8, 1e-8], [0.3, 0.5], [1, 0.2]], [0.25, -0.5, 90]],
        100,
        differentiable=False,
    ),
    Case(
        "crps",
        "a mixture of Gaussians",
        lambda m, v, y: bnncore.MixturePrediction.of(m, v, 0 * v).crps(y),
        _mixture_crps,
        [[[0.5, -1, 9], [0.5, 2, 8]], [[1, 0.3, 4], [1, 2, 0.1]], [0.25, 6, -30]],
        4,
        differentiable=False,
    ),
]
