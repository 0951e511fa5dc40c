"""Means and variances through a layer, as in Hernández-Lobato and Adams (2015), section 3.2."""

import math

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, broadcastable, check_axes
from bnncore.errors import ShapeError
from bnncore.maths.linalg import project, transpose
from bnncore.maths.special import is_zero, normal_cdf
from bnncore.typing import A, ArrayLike

_PDF_AT_ZERO = 1 / math.sqrt(2 * math.pi)
_UNDERFLOW_DISTANCE = 60.0  # this many deviations out, the tail underflows at any scale


def propagate_linear(
    mean: A, variance: A | None, weight_mean: A, weight_variance: A, scale: A | float
) -> tuple[A, A]:
    """`linear_moments` without checks. A `variance` of None is zero."""
    square = mean * mean
    spread = project(square if variance is None else square + variance, transpose(weight_variance))
    if variance is not None:
        spread = spread + project(variance, transpose(weight_mean * weight_mean))
    return scale * project(mean, transpose(weight_mean)), (scale * scale) * spread


def linear_moments(
    mean: ArrayLike[A],
    variance: ArrayLike[A],
    weight_mean: ArrayLike[A],
    weight_variance: ArrayLike[A],
    *,
    scale: ArrayLike[A] = 1.0,
    check: bool = True,
) -> tuple[A, A]:
    """Compute the mean and variance of ``scale x W'``, for independent random ``x`` and ``W``.

    With the moments ``m, v`` of ``x`` and ``M, V`` of ``W``, the mean is ``scale m M'`` and the
    variance is ``scale^2 (v (M^2)' + m^2 V' + v V')`` (Hernández-Lobato and Adams, 2015).

    Parameters
    ----------
    mean, variance
        The moments of the inputs, of shape ``(..., d)``. The variance may be one number.
    weight_mean, weight_variance
        The moments of the weights, of shape ``(out, d)``. The variance may be one number.
    scale
        A number that multiplies the outputs.
    check
        Whether to refuse negative variances.

    Returns
    -------
    The mean and the variance of the outputs, each of shape ``(..., out)``.

    Examples
    --------
    >>> mean, variance = linear_moments([[1.0, 2.0]], 0.0, [[3.0, 4.0]], 0.5)
    >>> mean.tolist(), variance.tolist()
    ([[11.0]], [[2.5]])
    """
    call, (m, v, weight_mean, weight_variance, scale) = accept(
        mean=mean,
        variance=variance,
        weight_mean=weight_mean,
        weight_variance=weight_variance,
        scale=scale,
        check=check,
        any_rows=True,
    )
    xp = call.xp
    check_axes("weight_mean", weight_mean, "out", "d")
    check_axes("scale", scale)
    if m.ndim == 0 or m.shape[-1] != weight_mean.shape[1]:
        raise ShapeError(
            f"mean has shape {tuple(m.shape)}, but needs {weight_mean.shape[1]} columns to match "
            f"weight_mean, whose shape (out, d) is {tuple(weight_mean.shape)}."
        )
    v = broadcastable(xp, "variance", call.variance("variance", v), "mean", m.shape)
    weight_variance = call.variance("weight_variance", weight_variance)
    weight_variance = broadcastable(
        xp, "weight_variance", weight_variance, "weight_mean", weight_mean.shape
    )
    v, weight_variance = (
        xp.broadcast_arrays(v, m)[0],
        xp.broadcast_to(weight_variance, weight_mean.shape),
    )
    mean, variance = propagate_linear(m, v, weight_mean, weight_variance, scale)
    return call.result(mean), call.result(variance)


def unit_relu(z: A) -> tuple[A, A, A, A]:
    """The normal cdf and pdf at `z`, and the mean and variance of ``max(0, N(z, 1))``.

    Only the absolute error is small, because far below zero both moments suffer cancellation.
    """
    xp = backend_of(z).xp
    # Further out, the tail and the density are below 1e-17, and underflow is slow.
    clipped = xp.clip(z, min=-9.0, max=9.0)
    cdf, pdf = normal_cdf(clipped), _PDF_AT_ZERO * xp.exp(-0.5 * clipped * clipped)
    mean = z * cdf + pdf
    return cdf, pdf, mean, cdf + mean * (z - mean)


def _relu_below_zero(t: A, deviation: A) -> tuple[A, A, A]:
    """``P(x > 0)`` and the ReLU moments for a mean that is ``t >= 0`` deviations below zero."""
    xp = backend_of(t).xp
    start, depth = (3.0, 44) if t.dtype == xp.float64 else (2.0, 18)
    tail = t > start
    edge = xp.full_like(t, start)
    cdf, _, mean, variance = unit_relu(-xp.where(tail, edge, t))

    # The Mills ratio is 1 / (t + r_1) with r_k = k / (t + r_{k+1}), and the k-th moment is the
    # tail mass times r_1 ... r_k. These are products, so nothing cancels.
    t = xp.where(tail, t, edge)
    second = 0.5 * (xp.sqrt(t * t + 4.0 * depth) - t)  # r_k is near the root of r (t + r) = k
    for k in range(depth, 1, -1):
        second = k / (t + second)
    first = 1 / (t + second)
    # The density alone underflows before its product with a large variance does, so it is
    # applied as two equal factors.
    half = xp.exp(-0.25 * t * t)
    mass, scaled = _PDF_AT_ZERO / (t + first), deviation * half
    tail_mean = scaled * (mass * first) * half
    tail_variance = scaled * (mass * first * second) * scaled - tail_mean * tail_mean
    return (
        xp.where(tail, mass * half * half, cdf),
        xp.where(tail, tail_mean, deviation * mean),
        xp.where(tail, tail_variance, deviation * deviation * variance),
    )


def propagate_relu(mean: A, variance: A) -> tuple[A, A]:
    """`relu_moments` without checks."""
    xp = backend_of(mean).xp
    zero, above = xp.zeros_like(mean), mean > 0
    distance = xp.where(above, mean, -mean)
    certain = is_zero(variance)
    deviation = xp.sqrt(xp.where(certain, zero + 1, variance))
    # Mask the inputs too: an infinity in an unselected branch still makes the gradient NaN.
    plain = (distance > _UNDERFLOW_DISTANCE * deviation) | certain
    deviation = xp.where(plain, zero + 1, deviation)
    cdf, low_mean, low_variance = _relu_below_zero(
        xp.where(plain, zero, distance) / deviation, deviation
    )
    cdf, low_mean, low_variance = (xp.where(plain, zero, x) for x in (cdf, low_mean, low_variance))
    # Above zero, relu(x) = x + relu(-x), and the covariance of the two is -variance * cdf.
    return (
        xp.where(above, mean, zero) + low_mean + xp.where(xp.isnan(mean), mean, zero),  # keep NaN
        xp.where(above, variance * (1 - 2 * cdf), zero) + low_variance,
    )


def relu_moments(mean: ArrayLike[A], variance: ArrayLike[A], *, check: bool = True) -> tuple[A, A]:
    """Compute the mean and variance of ``max(0, x)`` for a Gaussian ``x``.

    The moments are those of Hernández-Lobato and Adams (2015), section 3.2, in a form that keeps
    its relative accuracy in both tails.

    Parameters
    ----------
    mean
        The means of ``x``, of any shape.
    variance
        Its variances, as a number or an array that broadcasts to that shape. They may be 0.
    check
        Whether to refuse negative variances.

    Returns
    -------
    The mean and the variance, each in the shape of the inputs.

    Examples
    --------
    >>> [float(moment) for moment in relu_moments(2.0, 0.0)]
    [2.0, 0.0]
    """
    call, (mean, variance) = accept(mean=mean, variance=variance, check=check, any_rows=True)
    xp = call.xp
    variance = call.variance("variance", variance)
    if mean.ndim:
        variance = broadcastable(xp, "variance", variance, "mean", mean.shape)
    mean, variance = call.ops.fused(propagate_relu, *xp.broadcast_arrays(mean, variance))
    return call.result(mean), call.result(variance)
