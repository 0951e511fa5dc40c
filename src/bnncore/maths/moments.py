"""Means and variances through a layer, as in Hernández-Lobato and Adams (2015), section 3.2."""

import math
from collections.abc import Iterator

from bnncore.backend import backend_of
from bnncore.backend.entrywise import Formula
from bnncore.backend.inputs import accept, broadcastable, check_axes
from bnncore.errors import ShapeError
from bnncore.maths.linalg import project, transpose
from bnncore.maths.special import is_zero, normal_cdf
from bnncore.typing import A, ArrayLike

_PDF_AT_ZERO = 1 / math.sqrt(2 * math.pi)
_FLAT = 9.0  # further out, the tail and the density are below 1e-17, and underflow is slow
# For float32 and float64: the distance at which the tail starts, the depth of its fraction, and the
# distance at which it underflows at any scale.
_LIMITS = (2.0, 18, 20.0), (3.0, 44, 60.0)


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


def unit_relu(z: A, clipped: A | None = None) -> tuple[A, A, A, A]:
    """The normal cdf and pdf at `z`, and the mean and variance of ``max(0, N(z, 1))``.

    Only the absolute error is small, because far below zero both moments suffer cancellation.
    """
    ops = backend_of(z)
    clipped = ops.xp.clip(z, min=-_FLAT, max=_FLAT) if clipped is None else clipped
    cdf, pdf = normal_cdf(clipped), _PDF_AT_ZERO * ops.xp.exp(-0.5 * clipped * clipped)
    mean = ops.multiply_add(z, cdf, pdf)
    return cdf, pdf, mean, ops.multiply_add(mean, z - mean, cdf)


def _tail(t: A, deviation: A) -> tuple[A, A]:
    """The ReLU moments for a mean that is `t` deviations below zero, where `unit_relu` cancels.

    The Mills ratio is ``1 / (t + r_1)`` with ``r_k = k / (t + r_{k+1})``, and the k-th moment is
    the tail's mass times ``r_1 ... r_k``. These are products, so nothing cancels.
    """
    xp = (ops := backend_of(t)).xp
    start, depth, _ = _LIMITS[t.dtype == xp.float64]
    t = xp.clip(t, min=start)
    # With r_k = k d_{k+1} / d_k, no step divides. The deepest r is near the root of r (t + r) = k.
    inner, outer = (xp.sqrt(t * t + 4.0 * depth) - t) / (2 * depth + 2), xp.ones_like(t)
    for k in range(depth + 1, 2, -1):  # from d_{k+1} and d_k to d_k and d_{k-1}
        inner, outer = outer, ops.multiply_add(t, outer, k * inner)
    second = 2 * inner / outer
    first = 1 / (t + second)
    # The density alone underflows before its product with a large variance does, so it is applied
    # as two equal factors.
    half = xp.exp(-0.25 * t * t)
    moment, scaled = _PDF_AT_ZERO * first / (t + first), deviation * half
    mean = scaled * moment * half
    return mean, scaled * (moment * second) * scaled - mean * mean


def _distance(mean: A, variance: A) -> tuple[A, A, A, A]:
    """1 for a mean above 0, its distance from 0 in deviations, those, and 1 where they count.

    They do not where the tail underflows, or there is no variance. Masks are multiplied, since
    ``where`` takes ten times as long on one without a pattern.
    """
    xp, dtype = backend_of(mean).xp, mean.dtype
    above, certain = xp.astype(mean > 0, dtype), xp.astype(is_zero(variance), dtype)
    deviation = xp.sqrt(variance + certain)
    far = _LIMITS[dtype == xp.float64][2] * deviation
    distance = backend_of(mean).multiply_add(certain, far, (above + above - 1) * mean)
    return above, xp.minimum(distance, far) / deviation, deviation, xp.astype(distance < far, dtype)


def _relu(mean: A, variance: A) -> tuple[A, A]:
    """The moments for a mean below 0. Above, ``relu(x) = x + relu(-x)``."""
    ops = backend_of(mean)
    xp, (above, t, deviation, counts) = ops.xp, _distance(mean, variance)
    z = -xp.clip(t, max=_FLAT)
    deviation, (cdf, _, first, second) = deviation * counts, unit_relu(z, clipped=z)
    values = (
        ops.multiply_add(deviation, first, above * xp.clip(mean, min=-1.0)),
        # The covariance of x and relu(-x) is -variance * cdf.
        variance * ops.multiply_add(counts, second, above * (1 - 2 * cdf)),
    )
    is_tail = t * (counts - above) > _LIMITS[mean.dtype == xp.float64][0]
    mean, variance = ops._patched(values, is_tail, _tail, t, deviation)
    return mean, variance


def _relu_slopes(mean: A, variance: A, first: A, _: A) -> Iterator[tuple[A, A]]:
    xp, (above, t, deviation, _) = backend_of(mean).xp, _distance(mean, variance)
    tail, density = normal_cdf(-t), _PDF_AT_ZERO * xp.exp(-0.5 * t * t) / deviation
    gap = 1 - 2 * tail
    positive = tail + above * gap
    yield positive, 2 * first * (tail + (1 - above) * gap)
    yield density / 2, positive - first * density


_RELU = Formula(_relu, _relu_slopes)


def propagate_relu(mean: A, variance: A) -> tuple[A, A]:
    """`relu_moments` without checks, for arrays of one shape."""
    mean, variance = backend_of(mean)._entrywise(_RELU, mean, variance)
    return mean, variance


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
    mean, variance = propagate_relu(*xp.broadcast_arrays(mean, variance))
    return call.result(mean), call.result(variance)
