"""Exact zeros beside positive amounts."""

import math
from typing import ClassVar, final

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.likelihoods.averaged import AveragedLikelihood
from bnncore.likelihoods.gamma import Gamma
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.maths.special import log_sigmoid, normal_cdf
from bnncore.typing import A, Array

_AMOUNT = Gamma()


def _or_mean(outputs: Array, y: Array) -> Array:
    """`y`, with a harmless amount in place of a 0."""
    ops = backend_of(y)
    return ops.xp.where(y > 0, y, ops.xp.exp(ops.constant(outputs[..., 0])))


@final
@record()
class TwoPart(AveragedLikelihood):
    """Zeros or `Gamma` amounts (Cragg, 1971), which ``likelihood="two_part"`` stands for.

    The outputs ``(..., 3)`` are the amount's log mean and log dispersion, and the logit of there
    being one. The targets are ``(...)``. `log_prob` is a probability at 0, and a density above it.

    Examples
    --------
    >>> import numpy as np
    >>> np.exp(TwoPart().log_prob(np.zeros((1, 3)), np.zeros(1))).tolist()
    [0.5]
    """

    name: ClassVar[str] = "two_part"
    paired_outputs: ClassVar[bool] = True
    _width: ClassVar[int] = 3
    support: ClassVar[tuple[float, float]] = 0.0, math.inf
    _has_kernel: ClassVar[bool] = True

    def fisher_root(self, outputs: A, targets: A) -> DiagonalRoot:
        xp, logit = backend_of(outputs).xp, outputs[..., 2:]
        yes, no = xp.exp(log_sigmoid(logit) / 2), xp.exp(log_sigmoid(-logit) / 2)
        amount = _AMOUNT.fisher_root(outputs[..., :2], targets).scale
        return DiagonalRoot(xp.concat([yes * amount, yes * no], axis=-1))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        ops, logit = backend_of(outputs), outputs[..., 2:]
        some = ops.xp.astype(targets > 0, outputs.dtype)[..., None]
        amount = _AMOUNT.gradient(outputs[..., :2], _or_mean(outputs, targets))
        sign = 2 * some - 1
        return ops.xp.concat([some * amount, sign * ops.sigmoid(-sign * logit)], axis=-1)

    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        some = backend_of(y).xp.astype(y > 0, y.dtype)
        amount = _AMOUNT.target_log_prob(mean, None, _or_mean(mean, y))
        return some * amount + log_sigmoid((2 * some - 1) * mean[..., 2])

    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        ops, logit = backend_of(y), mean[..., 2]
        at_zero = ops.xp.astype(side < 0, y.dtype) * ops.sigmoid(-logit)
        return at_zero + ops.sigmoid(logit) * _AMOUNT.target_tail(mean, None, y, side)

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        high = _AMOUNT.target_bounds(mean, covariance, nats)[1]
        return backend_of(high).xp.zeros_like(high), high

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        return _AMOUNT.target_scale(mean, covariance)

    def target_mean(self, mean: Array, covariance: Array) -> Array:
        return backend_of(mean).sigmoid(mean[..., 2]) * _AMOUNT.target_mean(mean, covariance)

    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        ops, logit = backend_of(mean), mean[..., 2]
        within, zero = _AMOUNT.target_variances(mean, covariance)
        between = ops.sigmoid(-logit) * _AMOUNT.target_mean(mean, covariance) ** 2
        return ops.sigmoid(logit) * (within + between), zero

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        ops = backend_of(outputs)
        some = normal_cdf(normal[..., 1]) < ops.sigmoid(outputs[..., 2])
        return ops.xp.astype(some, outputs.dtype) * _AMOUNT.draw_targets(outputs, normal)
