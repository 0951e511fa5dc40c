"""Regression with Gaussian noise whose size the model predicts.

Given the log deviation, a target is Gaussian. Each integral here is over that log deviation, in
units ``z`` of its own posterior deviation.
"""

import math
from typing import ClassVar, NamedTuple, final

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.records import record
from bnncore.likelihoods.base import Moments
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.integration import log_integral, negligible_nats, quadrature_rule
from bnncore.maths.linalg import epsilon
from bnncore.maths.mixtures import distance_on_grid, mean_distance
from bnncore.maths.special import normal_cdf, safe_log, safe_sqrt
from bnncore.predictions.base import Prediction
from bnncore.predictions.mixture import MixturePrediction
from bnncore.typing import A, Array


def _log_normal(standardised: Array, log_deviation: Array) -> Array:
    return -0.5 * (standardised * standardised + math.log(math.tau)) - log_deviation


class _Slices(NamedTuple):
    """At ``z``, the `residual` is ``N(slope z, exp(log_rest) + exp(log_noise + spread z)^2)``."""

    residual: Array
    slope: Array
    log_rest: Array
    log_noise: Array
    spread: Array

    @classmethod
    def of(cls, mean: Array, covariance: Array, y: Array) -> "_Slices":
        xp, spread = backend_of(mean).xp, safe_sqrt(covariance[..., 1, 1])
        slope = covariance[..., 0, 1] / xp.where(spread == 0, xp.ones_like(spread), spread)
        log_rest = safe_log(covariance[..., 0, 0] - slope * slope)
        return cls(*xp.broadcast_arrays(y - mean[..., 0], slope, log_rest, mean[..., 1], spread))

    def at(self, z: Array) -> tuple[Array, Array]:
        """The standardised residual and the target's log deviation, at the points ``(..., m)``."""
        xp = backend_of(z).xp
        residual, slope, log_rest, log_noise, spread = (x[..., None] for x in self)
        log_deviation = 0.5 * xp.logaddexp(log_rest, 2 * (log_noise + spread * z))
        # The limit keeps 0 * inf out where the deviation underflows.
        most = math.log(float(xp.finfo(z.dtype).max)) - 1
        return (residual - slope * z) * xp.exp(xp.clip(-log_deviation, max=most)), log_deviation

    def landmarks(self) -> list[Array]:
        """Points around where the noise takes over, and around where the slope meets the target."""
        ops = backend_of(self.residual)
        xp, fixed = ops.xp, _Slices(*map(ops.constant, self))

        def ratio(x: Array, y: Array) -> Array:
            quotient = x / y
            return xp.where(xp.isfinite(quotient), quotient, xp.zeros_like(quotient))

        log_size = xp.logaddexp(fixed.log_rest, 2 * safe_log(xp.abs(fixed.residual))) / 2
        knees = [ratio(log_size - fixed.log_noise + step, fixed.spread) for step in (0, -3, 5)]
        meeting = ratio(fixed.residual, fixed.slope)
        width = ratio(7 * xp.exp(fixed.at(meeting[..., None])[1][..., 0]), fixed.slope)
        return [*knees, meeting, meeting - width, meeting + width]


def unless_blurred(call: Call[A], moments: Moments[A]) -> A:
    """The centred variances, unless their rounding hides a correlation that matters."""
    xp, first, second = call.xp, moments.variance[..., :1], moments.variance[..., 1:]
    blur = xp.minimum(epsilon(first) * (first + second), xp.sqrt(first) * xp.sqrt(second))
    lost = blur > 0.01 * xp.maximum(
        xp.sqrt(first), xp.exp(xp.clip(moments.mean[..., 1:], max=80.0))
    )
    rule = "closer in size for the mean and the log deviation (scale the targets, or use float64)"
    sharp = xp.broadcast_to(xp.logical_not(lost), moments.variance.shape)
    return call.require("The variances", moments.centred_variance, sharp, rule)


@final
@record()
class Heteroscedastic(ScalarLikelihood):
    """Gaussian noise that depends on the input, which ``likelihood="heteroscedastic"`` stands for.

    The outputs ``(..., 2)`` are a mean and a log standard deviation, and the targets are ``(...)``.
    The curvature is the Fisher information, ``diag(1 / sigma^2, 2)``. Predictions allow for the
    posterior's correlation between the two outputs.

    Examples
    --------
    >>> import numpy as np
    >>> Heteroscedastic().gradient(np.zeros((1, 2)), np.array([2.0])).tolist()
    [[2.0, 3.0]]
    """

    name: ClassVar[str] = "heteroscedastic"
    paired_outputs: ClassVar[bool] = True

    def fisher_root(self, outputs: A, targets: A) -> DiagonalRoot:
        xp, log_noise = backend_of(outputs).xp, outputs[..., 1]
        roots = xp.exp(-log_noise), xp.full_like(log_noise, math.sqrt(2))
        return DiagonalRoot(xp.stack(roots, axis=-1))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        xp = backend_of(outputs).xp
        inverse = xp.exp(-outputs[..., 1])
        z = (targets - outputs[..., 0]) * inverse
        return xp.stack([z * inverse, z * z - 1], axis=-1)

    def predict(self, call: Call[A], moments: Moments[A], noise: A | None) -> Prediction[A]:
        self._target_shape(moments.mean.shape)
        centred = call.ops.speculate(unless_blurred, call, moments)
        return super().predict(call, moments._replace(centred_variance=centred), noise)

    def target_distance(self, outputs: Array, y: Array) -> Array:
        return mean_distance(y - outputs[..., 0], backend_of(y).xp.exp(outputs[..., 1]))

    def pair_distance(self, first: Array, second: Array) -> Array:
        xp = backend_of(first).xp
        deviation = xp.exp(xp.logaddexp(2 * first[..., 1], 2 * second[..., 1]) / 2)
        return mean_distance(first[..., 0] - second[..., 0], deviation)

    def _quick_spread(self, outputs: Array) -> Array | None:
        return distance_on_grid(outputs[..., 0], backend_of(outputs).xp.exp(outputs[..., 1]))

    def _mixture_of_targets(self, draws: A, means: A) -> Prediction[A]:
        xp = backend_of(draws).xp
        return MixturePrediction.of(means, xp.zeros_like(means), xp.exp(2 * draws[..., 1]))

    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        xp = backend_of(mean).xp
        if covariance is None:
            return _log_normal((y - mean[..., 0]) * xp.exp(-mean[..., 1]), mean[..., 1])
        slices = _Slices.of(mean, covariance, y)

        def log_integrand(z: Array) -> Array:
            return _log_normal(*slices.at(z)) + _log_normal(z, xp.zeros_like(z))

        # A slice's density is at most that of its noise at 0. This bounds where the integrand can
        # come near its best value at the landmarks.
        knee, foot, _, meeting, *_ = slices.landmarks()
        cuts = [0 * knee, knee, foot, meeting]
        best = xp.max(log_integrand(xp.stack(cuts, axis=-1)), axis=-1)
        room = 2 * (negligible_nats(best) - best - slices.log_noise)
        radius = xp.sqrt(slices.spread**2 + room)
        edges = [-slices.spread - radius, *cuts, radius - slices.spread]
        return log_integral(log_integrand, edges, search=True)

    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        xp = backend_of(mean).xp
        if covariance is None:
            return normal_cdf(side * (mean[..., 0] - y) * xp.exp(-mean[..., 1]))
        slices = _Slices.of(mean, covariance, y)
        most = xp.full_like(slices.residual, 9.0)
        z, weights = quadrature_rule([-most, 0 * most, *slices.landmarks(), most], 20)
        weights = weights * xp.exp(-0.5 * z * z)
        chance = normal_cdf(-side[..., None] * slices.at(z)[0])
        return xp.sum(weights * chance, axis=-1) / xp.sum(weights, axis=-1)

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        xp = backend_of(mean).xp
        z = xp.sqrt(2 * nats)
        noise = xp.exp(mean[..., 1] + z * xp.sqrt(covariance[..., 1, 1]))
        span = z * (xp.sqrt(covariance[..., 0, 0]) + noise)
        return mean[..., 0] - span, mean[..., 0] + span

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        xp = backend_of(mean).xp
        return mean[..., 0], xp.sqrt(covariance[..., 0, 0]) + xp.exp(mean[..., 1])

    def target_mean(self, mean: Array, covariance: Array) -> Array:
        return mean[..., 0]

    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        noise = backend_of(mean).xp.exp(2 * (mean[..., 1] + covariance[..., 1, 1]))
        return noise, covariance[..., 0, 0]

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        return outputs[..., 0] + backend_of(outputs).xp.exp(outputs[..., 1]) * normal[..., 0]
