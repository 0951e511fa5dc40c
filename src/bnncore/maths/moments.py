"""Means and variances through a layer, as in Hernández-Lobato and Adams (2015), section 3.2."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.entrywise import Formula
from bnncore.backend.inputs import accept, broadcastable, check_axes
from bnncore.errors import ShapeError
from bnncore.maths.linalg import project, transpose
from bnncore.maths.special import continued_fraction, is_zero, normal_cdf
from bnncore.typing import A, ArrayLike

_PDF_AT_ZERO = 1 / math.sqrt(2 * math.pi)
_FLAT = 9.0  # further out, the tail and the density are below 1e-17, and underflow is slow


class _Tail(NamedTuple):
    """The distances at which the tail `start`s and underflows, and the terms of its fraction."""

    start: float
    end: float
    denominators: tuple[float, ...]


# The fraction 2 / (t + 3 / (t + 4 / ...)) is t u / (1/2 + u / (2/3 + u / (3/8 + ...))) for
# u = 1 / t^2. These denominators interpolate it beyond the start, to 5e-8 in float32 and 6e-16 in
# float64, with a third of the levels that the exact ones need.
_TAILS = (
    _Tail(2.0, 20.0, (
        0.5000000252835916, 0.6666809912074665, 0.37542470405626327, 0.5430886839794643,
        0.3519013491321681, 0.6779106282827604, 0.6370872092503891, 1.8628934507566517,
    )),
    _Tail(3.0, 60.0, (
        0.5000000000000001, 0.6666666666669239, 0.37500000005919637, 0.5333333441370081,
        0.31250035316719105, 0.457157652677474, 0.2735804145809331, 0.4083895578977158,
        0.25341807039836173, 0.41166986259251, 0.2954853214317965, 0.5652463837268318,
        0.4652466643677501, 1.022651571890503, 1.1193095537174815,
    )),
)  # fmt: skip


def propagate_linear(
    mean: A, variance: A | None, weight_mean: A, weight_variance: A, scale: A | float
) -> tuple[A, A]:
    """`linear_moments` without checks. Last columns that `variance` lacks are 0, as is None."""
    spread = project(mean * mean, transpose(weight_variance))
    if variance is not None:
        squares = backend_of(mean).multiply_add(weight_mean, weight_mean, weight_variance)
        spread = spread + project(variance, transpose(squares[:, : variance.shape[-1]]))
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

    The mean is ``z cdf + pdf``, and the variance ``cdf + mean (z - mean)``. The paper's ``alpha``
    is `z`, and its ``gamma`` is ``pdf / cdf``. Far below zero both moments suffer cancellation.
    """
    ops = backend_of(z)
    clipped = ops.xp.clip(z, min=-_FLAT, max=_FLAT) if clipped is None else clipped
    cdf, pdf = normal_cdf(clipped), _PDF_AT_ZERO * ops.xp.exp(-0.5 * clipped * clipped)
    mean = ops.multiply_add(z, cdf, pdf)
    return cdf, pdf, mean, ops.multiply_add(mean, z - mean, cdf)


def _standardised(mean: A, variance: A, limit: float) -> tuple[A, A, A]:
    """``mean / deviation`` within a `limit`, the deviation, and where a 1 stands in for its 0."""
    xp, certain = backend_of(mean).xp, is_zero(variance)
    deviation = xp.sqrt(variance + xp.astype(certain, mean.dtype))
    far = limit * deviation
    return xp.maximum(xp.minimum(mean, far), -far) / deviation, deviation, certain


def _tail_for(x: A) -> _Tail:
    return _TAILS[1 if x.dtype == backend_of(x).xp.float64 else 0]


def _tail(mean: A, variance: A) -> tuple[A, A]:
    """The ReLU moments with no variance, or with a mean so far below 0 that `unit_relu` cancels.

    At ``t`` deviations, the Mills ratio is ``1 / (t + r_1)`` with ``r_k = k / (t + r_{k+1})``, and
    the k-th moment is the tail's mass times ``r_1 ... r_k``. In these products nothing cancels.
    """
    xp = backend_of(mean).xp
    start, end, denominators = _tail_for(mean)
    z, deviation, certain = _standardised(mean, variance, end)
    t = xp.clip(-z, min=start)
    r_2 = t * continued_fraction(1 / (t * t), denominators)
    r_1 = 1 / (t + r_2)
    # The density alone underflows before its product with a large variance does, so it is applied
    # as two equal factors.
    half = xp.exp(-0.25 * t * t) * (1 - xp.astype(certain, z.dtype))
    moment, scaled = _PDF_AT_ZERO * r_1 / (t + r_1), deviation * half
    lower, above = scaled * moment * half, xp.astype(mean > 0, z.dtype)
    spread = scaled * (moment * r_2) * scaled - lower * lower
    # A mean above 0 comes here only if it is certain, and then passes unchanged.
    return lower + above * xp.clip(mean, min=-1.0), spread + above * variance


def _relu(mean: A, variance: A) -> tuple[A, A]:
    """`unit_relu` in the units of `mean`, with `_tail` where that would cancel."""
    ops, (z, deviation, certain) = backend_of(mean), _standardised(mean, variance, _FLAT)
    xp, (cdf, pdf, _, spread) = ops.xp, unit_relu(z, clipped=z)
    first = ops.multiply_add(mean, cdf, deviation * pdf)
    # Only rounding could cross these bounds.
    values = xp.maximum(first, mean), variance * xp.clip(spread, max=1.0)
    is_tail = (z < -_tail_for(z).start) | certain
    first, second = ops._patched(values, is_tail, _tail, mean, variance)
    return first, second


def _relu_slopes(mean: A, variance: A, first: A, _: A) -> Iterator[tuple[A, A]]:
    xp = (ops := backend_of(mean)).xp
    end = _tail_for(mean).end
    z, deviation, certain = _standardised(mean, variance, end)
    (z,) = ops._patched([z], certain, lambda m: [end * (2 * xp.astype(m > 0, m.dtype) - 1)], mean)
    positive, density = normal_cdf(z), _PDF_AT_ZERO * xp.exp(-0.5 * z * z) / deviation
    yield positive, 2 * first * normal_cdf(-z)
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
