"""Student's t noise whose scale the model predicts."""

import math
from typing import ClassVar, final

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.likelihoods.student import StudentT
from bnncore.typing import A, Array

_UNIT = StudentT(degrees=4.0, scale=1.0)


def _standardised(outputs: Array, y: Array) -> tuple[Array, Array]:
    """The residual in units of the scale, and the inverse of that scale."""
    inverse = backend_of(y).xp.exp(-outputs[..., 1])
    return (y - outputs[..., 0]) * inverse, inverse


@final
@record()
class ScaledStudentT(ScalarLikelihood):
    """Four degrees of freedom, with a location and a log scale as the outputs ``(..., 2)``.

    It predicts from draws of the outputs only, and so never reads their covariance.
    """

    name: ClassVar[str] = "student_t"
    paired_outputs: ClassVar[bool] = True

    def fisher_root(self, outputs: A, targets: A) -> DiagonalRoot:
        xp = backend_of(outputs).xp
        location = math.sqrt(5 / 7) * xp.exp(-outputs[..., 1])
        return DiagonalRoot(xp.stack([location, xp.full_like(location, math.sqrt(8 / 7))], axis=-1))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        t, inverse = _standardised(outputs, targets)
        pull = _UNIT.gradient(-t, 0 * t)
        return backend_of(t).xp.stack([pull * inverse, pull * t - 1], axis=-1)

    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        t = _standardised(mean, y)[0]
        return _UNIT.target_log_prob(0 * t[..., None], None, t) - mean[..., 1]

    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        # With four degrees, the tail is a polynomial in 1 - t / sqrt(4 + t^2).
        xp, t = backend_of(y).xp, side * _standardised(mean, y)[0]
        root = xp.sqrt(4 + t * t)
        rest = 4 / (root * (root + xp.abs(t)))
        smaller = rest * rest * (3 - rest) / 4
        return xp.where(t < 0, 1 - smaller, smaller)

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        xp = backend_of(mean).xp
        span = xp.exp(mean[..., 1] + nats / 4)  # a tail is below 3 / t^4
        return mean[..., 0] - span, mean[..., 0] + span

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        return mean[..., 0], backend_of(mean).xp.exp(mean[..., 1])

    def tail_power(self) -> float:
        return _UNIT.degrees

    def target_mean(self, mean: Array, covariance: Array) -> Array:
        return mean[..., 0]

    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        unit_noise, own = _UNIT.target_variances(mean, covariance)
        return unit_noise * backend_of(mean).xp.exp(2 * mean[..., 1]), own

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        noise = _UNIT.draw_targets(0 * outputs, normal)
        return outputs[..., 0] + backend_of(noise).xp.exp(outputs[..., 1]) * noise
