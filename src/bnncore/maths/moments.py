"""Means and variances through a layer, as in Hernández-Lobato and Adams (2015), section 3.2."""

import math
from typing import Any

from bnncore.arrays.inputs import accept, broadcastable, check_axes
from bnncore.backend import backend_of
from bnncore.errors import ShapeError
from bnncore.maths.linalg import project, transpose
from bnncore.maths.special import normal_cdf
from bnncore.typing import Array

_PEAK = 1 / math.sqrt(2 * math.pi)
_FAR = 60.0  # deviations beyond which the tail underflows at any scale


def propagate_linear(
    mean: Array, variance: Array | None, weight_mean: Array, weight_variance: Array, scale: Any
) -> tuple[Array, Array]:
    """`linear_moments` without checks. A `variance` of None is zero."""
    square = mean * mean
    spread = project(square if variance is None else square + variance, transpose(weight_variance))
    if variance is not None:
        spread = spread + project(variance, transpose(weight_mean * weight_mean))
    return scale * project(mean, transpose(weight_mean)), (scale * scale) * spread


def linear_moments(
    mean: Any,
    variance: Any,
    weight_mean: Any,
    weight_variance: Any,
    *,
    scale: Any = 1.0,
    check: bool = True,
) -> tuple[Array, Array]:
    """Mean and variance of ``scale x W'`` for independent `x` ``(n, d)`` and ``W`` ``(out, d)``.

    The mean is ``scale m M'`` and the variance ``scale^2 (v (M^2)' + m^2 V' + v V')``. A variance
    may be one number.
    """
    call, (m, v, big_m, big_v, scale) = accept(
        mean=mean,
        variance=variance,
        weight_mean=weight_mean,
        weight_variance=weight_variance,
        scale=scale,
        check=check,
    )
    xp = call.xp
    check_axes("weight_mean", big_m, "out", "d")
    check_axes("scale", scale)
    if m.ndim == 0 or m.shape[-1] != big_m.shape[1]:
        raise ShapeError(
            f"mean has shape {tuple(m.shape)}, but weight_mean {tuple(big_m.shape)} is (out, d) "
            f"and needs {big_m.shape[1]} columns."
        )
    v = broadcastable(xp, "variance", call.variance("variance", v), "mean", m.shape)
    big_v = call.variance("weight_variance", big_v)
    big_v = broadcastable(xp, "weight_variance", big_v, "weight_mean", big_m.shape)
    v, big_v = xp.broadcast_to(v, m.shape), xp.broadcast_to(big_v, big_m.shape)
    mean, variance = propagate_linear(m, v, big_m, big_v, scale)
    return call.result(mean), call.result(variance)


def unit_relu(z: Array) -> tuple[Array, Array, Array, Array]:
    """``(cdf, pdf, mean, variance)``: the normal at `z`, and the moments of ``max(0, N(z, 1))``.

    The error is absolute: far below zero, both moments cancel.
    """
    xp = backend_of(z).xp
    held = xp.clip(z, min=-9.0, max=9.0)  # beyond it both are under 1e-17, and underflow is slow
    cdf, pdf = normal_cdf(held), _PEAK * xp.exp(-0.5 * held * held)
    mean = z * cdf + pdf
    return cdf, pdf, mean, cdf + mean * (z - mean)


def _lower_side(t: Array, deviation: Array) -> tuple[Array, Array, Array]:
    """``P(x > 0)`` and the ReLU moments for a mean that is ``t >= 0`` deviations below zero."""
    xp = backend_of(t).xp
    start, depth = (3.0, 44) if t.dtype == xp.float64 else (2.0, 18)
    tail = t > start
    edge = xp.full_like(t, start)
    cdf, _, mean, variance = unit_relu(-xp.where(tail, edge, t))

    # The Mills ratio is 1 / (t + r_1) with r_k = k / (t + r_{k+1}), and the k-th moment is the
    # tail mass times r_1 ... r_k: products, with nothing to cancel.
    t = xp.where(tail, t, edge)
    second = 0.5 * (xp.sqrt(t * t + 4.0 * depth) - t)  # r_k is near the root of r (t + r) = k
    for k in range(depth, 1, -1):
        second = k / (t + second)
    first = 1 / (t + second)
    # The density alone underflows before its product with a large variance does: halve it.
    half = xp.exp(-0.25 * t * t)
    mass, scaled = _PEAK / (t + first), deviation * half
    tail_mean = scaled * (mass * first) * half
    tail_variance = scaled * (mass * first * second) * scaled - tail_mean * tail_mean
    return (
        xp.where(tail, mass * half * half, cdf),
        xp.where(tail, tail_mean, deviation * mean),
        xp.where(tail, tail_variance, deviation * deviation * variance),
    )


def propagate_relu(mean: Array, variance: Array) -> tuple[Array, Array]:
    """`relu_moments` without checks."""
    xp = backend_of(mean).xp
    zero, above = xp.zeros_like(mean), mean > 0
    distance = xp.where(above, mean, -mean)
    deviation = xp.sqrt(xp.where(variance == 0, zero + 1, variance))
    # Mask the inputs too: an infinity in an unselected branch still makes the gradient NaN.
    plain = (variance == 0) | (distance > _FAR * deviation)
    deviation = xp.where(plain, zero + 1, deviation)
    cdf, low_mean, low_variance = _lower_side(
        xp.where(plain, zero, distance) / deviation, deviation
    )
    cdf, low_mean, low_variance = (xp.where(plain, zero, x) for x in (cdf, low_mean, low_variance))
    # Above zero, relu(x) = x + relu(-x), and the covariance of the two is -variance * cdf.
    return (
        xp.where(above, mean, zero) + low_mean + xp.where(xp.isnan(mean), mean, zero),  # NaN stays
        xp.where(above, variance * (1 - 2 * cdf), zero) + low_variance,
    )


def relu_moments(mean: Any, variance: Any, *, check: bool = True) -> tuple[Array, Array]:
    """Mean and variance of ``max(0, x)`` for Gaussian `x`, with relative accuracy in both tails.

    >>> [float(moment) for moment in relu_moments(2.0, 0.0)]
    [2.0, 0.0]
    """
    call, (mean, variance) = accept(mean=mean, variance=variance, check=check)
    xp = call.xp
    variance = call.variance("variance", variance)
    if mean.ndim:
        variance = broadcastable(xp, "variance", variance, "mean", mean.shape)
    mean, variance = call.ops.fused(propagate_relu, *xp.broadcast_arrays(mean, variance))
    return call.result(mean), call.result(variance)
