"""Counts."""

import math
from typing import ClassVar, final

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.likelihoods.loggamma import exp_remainder, gamma_tail, log_gamma_density, reach
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.integration import log_integral, negligible_nats, quadrature_rule
from bnncore.maths.special import normal_cdf, safe_sqrt
from bnncore.typing import A, Array

# Below this rate, a draw adds up the probabilities of so many counts.
_SMALL_RATE, _SMALL_COUNTS = 16.0, 64


def _at_least_one(counts: Array) -> Array:
    xp = backend_of(counts).xp
    return xp.where(counts < 1, xp.ones_like(counts), counts)


def _log_mass(excess: Array, counts: Array) -> Array:
    """The log-probability of `counts` at the log rate ``log(max(counts, 1)) + excess``.

    In ``y f - exp(f) - log y!``, float32 would lose every digit at a count of a million.
    """
    xp, unit = backend_of(excess).xp, _at_least_one(counts)
    return xp.where(counts < 1, -xp.exp(excess), log_gamma_density(excess, unit) - xp.log(unit))


def _mode(excess: Array, variance: Array, counts: Array) -> tuple[Array, Array]:
    """The likeliest log rate given the counts, in prior deviations and as an excess."""
    xp, unit = backend_of(excess).xp, _at_least_one(counts)
    deviation, log_scale = xp.sqrt(variance), xp.log(variance) + xp.log(unit)
    # With w = variance * rate, the mode solves w + log w = x. Newton's method descends to it from
    # the upper bound w = exp(x) or w = x.
    x = log_scale + excess + variance * counts
    start = xp.where(x < 1, excess + variance * counts, xp.log(x) - log_scale)
    z, excess = xp.where(x < 1, deviation * counts, (start - excess) / deviation), start
    for _ in range(6):
        surplus = xp.where(counts < 1, -xp.exp(excess), -unit * xp.expm1(excess))
        step = (deviation * surplus - z) / (1 + xp.exp(log_scale + excess))
        z, excess = z + step, excess + deviation * step
    return z, excess


def _known_tail(log_rate: Array, counts: Array, side: Array) -> Array:
    """A tail at a known rate. A count is at most k if a gamma(k + 1) variable exceeds the rate."""
    shape = counts + 1
    return gamma_tail(log_rate - backend_of(shape).xp.log(shape), shape, -side)


def _invert(log_rate: Array, z: Array) -> Array:
    """The count at the same quantile as the standard normal `z`."""
    xp = backend_of(z).xp
    rate, upper = xp.exp(log_rate), normal_cdf(-z)
    survival, small = xp.zeros_like(z), xp.zeros_like(z)
    for k in range(_SMALL_COUNTS, 0, -1):
        survival = survival + xp.exp(k * log_rate - rate - math.lgamma(k + 1))
        small = small + xp.astype(survival > upper, z.dtype)
    # For a larger rate, a Cornish-Fisher expansion leaves two candidates, and one tail decides.
    root = xp.sqrt(rate)
    guess = rate + root * z + (z * z + 2) / 6 - z * (z * z + 2) / (72 * root)
    lower = _at_least_one(xp.floor(guess + 0.5)) - 1
    tail = _known_tail(log_rate, lower, 2 * xp.astype(z >= 0, z.dtype) - 1)
    beyond = xp.where(z < 0, tail < normal_cdf(z), tail > upper)
    return xp.where(rate < _SMALL_RATE, small, lower + xp.astype(beyond, z.dtype))


@final
@record()
class Poisson(ScalarLikelihood):
    """Poisson counts, which ``likelihood="poisson"`` stands for.

    The outputs are log rates, and the targets are whole numbers in their shape. For an exposure,
    add its logarithm to the outputs.

    Examples
    --------
    >>> import numpy as np
    >>> Poisson().log_prob(np.zeros((1, 1)), np.zeros((1, 1))).tolist()
    [-1.0]
    """

    name: ClassVar[str] = "poisson"
    discrete: ClassVar[bool] = True
    _has_kernel: ClassVar[bool] = True

    def fisher_root(self, outputs: A, targets: A) -> DiagonalRoot:
        return DiagonalRoot(backend_of(outputs).xp.exp(0.5 * outputs))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        return targets - backend_of(outputs).xp.exp(outputs)

    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        ops, unit = backend_of(mean), _at_least_one(y)
        xp = ops.xp
        excess = mean[..., 0] - xp.log(unit)
        known = _log_mass(excess, y)
        if covariance is None:
            impossible = (y < 0) | (y > xp.floor(y))
            return xp.where(impossible, xp.full_like(known, -math.inf), known)
        certain = covariance[..., 0, 0] == 0
        variance = xp.where(certain, xp.ones_like(known), covariance[..., 0, 0])
        deviation = xp.sqrt(variance)
        z, peak = _mode(ops.constant(excess), ops.constant(variance), ops.constant(y))
        below, above = (x / deviation for x in reach(unit * xp.exp(peak)))
        most = xp.full_like(z, math.sqrt(2 * negligible_nats(z)))
        below, above = xp.minimum(below, most), xp.minimum(above, most)
        # The points are measured from the peak, which a large count makes too narrow for their
        # own rounding. These two terms are 0, and carry the gradients.
        peak = peak + (excess - ops.constant(excess)) + (deviation - ops.constant(deviation)) * z

        def log_integrand(t: Array) -> Array:
            prior = -0.5 * ((z[..., None] + t) ** 2 + math.log(math.tau))
            return prior + _log_mass(peak[..., None] + deviation[..., None] * t, y[..., None])

        edges = [-below, -4 / deviation, 0 * z, above - 8 / deviation, above]
        return xp.where(certain, known, log_integral(log_integrand, edges))

    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        if covariance is None:
            return _known_tail(mean[..., 0], y, side)
        xp, shape = backend_of(mean).xp, y + 1
        excess, deviation = mean[..., 0] - xp.log(shape), safe_sqrt(covariance[..., 0, 0])
        (below, above), span = reach(shape), 8.5 * deviation
        cuts = -below / 4, 0 * above, excess - span, excess, excess + span
        u, weights = quadrature_rule([-below, *cuts, above], 20)
        gap, deviation = side[..., None] * (excess[..., None] - u), deviation[..., None]
        smooth = normal_cdf(gap / xp.where(deviation == 0, xp.ones_like(deviation), deviation))
        chance = xp.where(deviation == 0, xp.astype(gap > 0, gap.dtype), smooth)
        weights = weights * xp.exp(-shape[..., None] * exp_remainder(u))
        return xp.sum(weights * chance, axis=-1) / xp.sum(weights, axis=-1)

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        xp = backend_of(mean).xp
        span = xp.sqrt(2 * nats * covariance[..., 0, 0])
        low, high = xp.exp(mean[..., 0] - span), xp.exp(mean[..., 0] + span)
        low = _at_least_one(xp.sqrt(low) * (xp.sqrt(low) - xp.sqrt(2 * nats))) - 1
        return low, high + xp.sqrt(2 * nats * high) + nats

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        xp = backend_of(mean).xp
        return xp.zeros_like(mean[..., 0]), xp.ones_like(mean[..., 0])

    def target_mean(self, mean: Array, covariance: Array) -> Array:
        return backend_of(mean).xp.exp(mean[..., 0] + 0.5 * covariance[..., 0, 0])

    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        rate = self.target_mean(mean, covariance)
        return rate, rate * backend_of(mean).xp.expm1(covariance[..., 0, 0]) * rate

    def target_distance(self, outputs: Array, y: Array) -> Array:
        xp = backend_of(y).xp
        rate, cdf = xp.exp(outputs[..., 0]), _known_tail(outputs[..., 0], y, -xp.ones_like(y))
        return (y - rate) * (2 * cdf - 1) + 2 * rate * xp.exp(
            self.target_log_prob(outputs, None, y)
        )

    def pair_distance(self, first: Array, second: Array) -> Array:
        # The difference has Skellam's distribution, whose Bessel functions are integrals over an
        # angle. With a and b the roots of the rates, and q = |a - b exp(i angle)|^2, the mean
        # distance is |a^2 - b^2| + (4 / pi) int exp(-q) (a b sin(angle))^2 / q.
        ops = backend_of(first)
        xp, a, b = ops.xp, ops.xp.exp(first[..., 0] / 2), ops.xp.exp(second[..., 0] / 2)
        product = a * b
        width = 1 / xp.sqrt(ops.constant(product))
        end = xp.clip(math.pi / 2 * math.sqrt(negligible_nats(a)) * width, max=math.pi)
        near = xp.minimum(xp.abs(ops.constant(a - b)) * width * 2, end / 16)
        cuts = [near ** (1 - k / 4) * (end / 4) ** (k / 4) for k in range(4)]
        angle, weights = quadrature_rule([0 * end, *cuts, end / 4, end], 14)
        q = ((a - b) ** 2)[..., None] + 4 * product[..., None] * xp.sin(angle / 2) ** 2
        share = product[..., None] * xp.sin(angle) ** 2 / xp.where(q == 0, xp.ones_like(q), q)
        total = product * xp.sum(weights * xp.exp(-q) * share, axis=-1)
        return xp.abs(a - b) * (a + b) + 4 / math.pi * total

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        return _invert(outputs[..., 0], normal[..., 0])
