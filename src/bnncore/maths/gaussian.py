"""Divergences and densities of Gaussians."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal, TypeAlias, get_args

from bnncore.backend import backend_of
from bnncore.backend.entrywise import Formula
from bnncore.backend.inputs import accept, broadcastable, check_option, same_shape
from bnncore.errors import ShapeError
from bnncore.maths.cholesky import factor_argument
from bnncore.maths.linalg import diagonal, identity, transpose
from bnncore.maths.special import LOG_2PI, continued_fraction
from bnncore.typing import A, ArrayLike, Namespace

Reduction: TypeAlias = Literal["sum", "mean", "none"]
_REDUCTIONS = get_args(Reduction)

# Gauss's continued fraction for the sum of 2 u^k / (2 k + 1) over k >= 1 begins
# 2 u / (3 - 9 u / (5 - 4 u / (7 - 25 u / (9 - 16 u / (11 - 49 u / 13))))). These are its
# denominators once every numerator is scaled to u. The last includes the rest of the fraction at
# u = 1 / 52. Below u = 1 / 49 each level gains two digits, so float32 needs only three.
_DENOMINATORS = 3 / 2, -10 / 9, 63 / 8, -8 / 25, 2475 / 128, -0.1504
_LARGE = 0.102


def scale_divergence(excess: A, log_ratio: A) -> A:
    """``KL(N(0, r^2) || N(0, 1))`` from ``excess = r - 1`` and ``log r``. It is never negative."""
    return (excess - log_ratio) + 0.5 * excess * excess


def _kl(mean: A, std: A, prior_mean: A, prior_std: A, summed: bool) -> tuple[A]:
    """``z^2 / 2 + (r^2 - 1) / 2 - log r``, for the means' distance ``z`` and the ratio ``r``."""
    xp, z = backend_of(mean).xp, (mean - prior_mean) / prior_std
    excess, log_ratio = (std - prior_std) / prior_std, xp.log(std) - xp.log(prior_std)
    return (_divergence(excess, log_ratio, z, summed),)


def _divergence(excess: A, log_ratio: A, z: A, summed: bool = False) -> A:
    """The same in ``excess = r - 1``, where ``(r^2 - 1) / 2 = excess + excess^2 / 2``.

    ``excess - log r`` cancels, unless the term is large, or the mean of terms that are `summed`.
    """
    ops = backend_of(z)
    if excess.shape != z.shape:
        excess, z = ops.xp.broadcast_arrays(excess, z)
    squares = 0.5 * ops.multiply_add(excess, excess, z * z)
    terms = (excess - log_ratio) + squares
    total = ops.xp.sum(terms) if summed and ops._is_at_hand(terms) else None
    if total is not None and bool(total >= _LARGE * math.prod(terms.shape)):
        return total
    is_near = (terms < _LARGE) & (excess > -0.25)
    (terms,) = ops._patched([terms], is_near, _near_divergence, excess, squares, least=2048)
    return ops.xp.sum(terms) if summed else terms


def _near_divergence(excess: A, squares: A) -> tuple[A]:
    """``excess - log r + squares``, by a series that holds for ``r`` from 3/4 to 4/3.

    For ``t = (r - 1) / (r + 1)``, ``log r`` is ``2 (t + t^3 / 3 + t^5 / 5 + ...)``, and ``excess``
    less the first term is ``excess t``.
    """
    ops, t = backend_of(excess), excess / (excess + 2.0)
    series = continued_fraction(t * t, _DENOMINATORS[: None if t.dtype == ops.xp.float64 else 3])
    return (ops.multiply_add(t, excess - series, squares),)


def _kl_slopes(mean: A, std: A, prior_mean: A, prior_std: A, _: A) -> Iterator[tuple[A]]:
    # XLA would merge two divisions into one by the square, which may overflow.
    z, inverse = (mean - prior_mean) / prior_std, 1 / prior_std
    yield (z * inverse,)
    excess = (std - prior_std) / prior_std
    yield (excess * (inverse + 1 / std),)
    yield (-z * inverse,)
    yield (-(z * z + excess * (excess + 2)) * inverse,)


_KL = {own: Formula(partial(_kl, summed=own), _kl_slopes) for own in (False, True)}


def negative_log_kernel(residual: A, std: A, log_std: A) -> A:
    """The negative log density of each residual, without the constant ``log(2 pi) / 2``."""
    z = residual / std
    return 0.5 * z * z + log_std


def log_density(residual: A, variance: A) -> A:
    """``log N(residual; 0, variance)`` of each element, for arrays that broadcast together."""
    xp = backend_of(residual).xp
    return -0.5 * LOG_2PI - negative_log_kernel(residual, xp.sqrt(variance), 0.5 * xp.log(variance))


def _fit_to_first(xp: Namespace[A], names: tuple[str, ...], arrays: list[A]) -> list[A]:
    """Require the arrays to broadcast to the first of them that is not a single number."""
    first = None
    for index, x in enumerate(arrays):
        if x.ndim and first is None:
            first = names[index], x.shape
        elif x.ndim and first is not None:
            arrays[index] = broadcastable(xp, names[index], x, *first)
    return arrays


def gaussian_kl(
    mean: ArrayLike[A],
    std: ArrayLike[A],
    *,
    prior_mean: ArrayLike[A] = 0.0,
    prior_std: ArrayLike[A] = 1.0,
    reduction: Reduction = "sum",
    check: bool = True,
) -> A:
    """Compute ``KL(N(mean, std^2) || N(prior_mean, prior_std^2))`` for independent elements.

    The result is never negative, and keeps its relative accuracy when the two nearly agree.

    Parameters
    ----------
    mean, std
        The means and the positive standard deviations. The first argument that is not a single
        number sets the shape, and the others must broadcast to it.
    prior_mean, prior_std
        The same for the prior.
    reduction
        Whether to return the ``"sum"`` or the ``"mean"`` of the elements, or with ``"none"`` each
        of them.
    check
        Whether to refuse standard deviations that are not positive and finite.

    Returns
    -------
    The divergence in nats, as one number, or per element if `reduction` is ``"none"``.

    Examples
    --------
    >>> float(gaussian_kl([1.0] * 8, 1.0))
    4.0
    """
    call, arrays = accept(
        mean=mean, std=std, prior_mean=prior_mean, prior_std=prior_std, check=check, any_rows=True
    )
    xp, names = call.xp, ("mean", "std", "prior_mean", "prior_std")
    mean, std, prior_mean, prior_std = _fit_to_first(xp, names, arrays)
    std, prior_std = call.positive("std", std), call.positive("prior_std", prior_std)
    summed = check_option("reduction", reduction, _REDUCTIONS) != "none"
    (terms,) = call.ops._entrywise(_KL[summed], mean, std, prior_mean, prior_std)
    if reduction == "mean":
        return terms / math.prod(next((x.shape for x in arrays if x.ndim), ()))
    return terms if summed else call.result(terms)


def gaussian_kl_full(
    mean: ArrayLike[A],
    covariance: ArrayLike[A],
    *,
    prior_mean: ArrayLike[A] = 0.0,
    prior_covariance: ArrayLike[A] = 1.0,
    check: bool = True,
) -> A:
    """Compute ``KL(N(mean, covariance) || N(prior_mean, prior_covariance))``.

    For the covariances ``S`` and ``P`` and the means' difference ``m``, that is
    ``(tr(P^-1 S) + m' P^-1 m - d - log det(P^-1 S)) / 2``, in a form in which nothing cancels.

    Parameters
    ----------
    mean
        The means, of shape ``(..., d)``.
    covariance
        Symmetric positive-definite matrices of shape ``(..., d, d)``.
    prior_mean
        A number, or an array that broadcasts to the shape of `mean`.
    prior_covariance
        Matrices of shape ``(..., d, d)`` or ``(d, d)``, or a number that stands for that multiple
        of the identity.
    check
        Whether to check the values of the matrices, as in `cholesky`.

    Returns
    -------
    The divergence in nats, of shape ``(...)``, which is one number per matrix.

    Examples
    --------
    >>> float(gaussian_kl_full([1.0, 1.0], [[1.0, 0.0], [0.0, 1.0]]))
    1.0
    """
    call, (mean, covariance, prior_mean, prior) = accept(
        mean=mean,
        covariance=covariance,
        prior_mean=prior_mean,
        prior_covariance=prior_covariance,
        check=check,
    )
    ops, xp = call.ops, call.xp
    lower = factor_argument(call, "covariance", covariance)
    shape, eye = lower.shape, identity(lower.shape[-1], lower)
    if is_number := prior.ndim == 0:  # its factor is that of a 1 x 1 matrix
        prior_lower = factor_argument(call, "prior_covariance", prior[None, None])
    elif tuple(prior.shape) in (tuple(shape), tuple(shape[-2:])):
        prior_lower = xp.broadcast_to(factor_argument(call, "prior_covariance", prior), shape)
    else:
        raise ShapeError(
            f"prior_covariance has shape {tuple(prior.shape)}, but covariance has shape "
            f"{tuple(shape)}."
        )

    def whitened(x: A) -> A:
        return x / prior_lower if is_number else ops.solve_triangular(prior_lower, x)

    mean = same_shape(xp, "mean", mean, "covariance", shape[:-1])
    shift = mean - broadcastable(xp, "prior_mean", prior_mean, "mean", shape[:-1])
    z = whitened(shift[..., None])[..., 0]

    # For the factors' ratio r = I + N, KL = sum_i kl(r_ii, z_i) + sum_(i > j) r_ij^2 / 2.
    # When the two nearly agree, N loses its digits to cancellation, so it is computed again from
    # the whitened difference of the covariances, which is N + N' + N N'.
    ratio = whitened(lower)
    excess = ratio - eye
    far = xp.max(xp.abs(excess), axis=(-2, -1), keepdims=True) >= 0.1 / math.sqrt(shape[-1])
    if not (call.reads(far) and ops.all_true(far)):
        difference = whitened(
            transpose(whitened(covariance - (prior * eye if is_number else prior)))
        )
        refined = xp.tril(difference - ops.matmul(excess, transpose(excess))) * (1 - 0.5 * eye)
        excess = xp.where(far, excess, refined)
    terms = _divergence(diagonal(excess), xp.log(diagonal(ratio)), z)
    return xp.sum(terms + 0.5 * ops.sum_squares(xp.tril(excess, k=-1)), axis=-1)


def gaussian_nll(
    mean: ArrayLike[A],
    target: ArrayLike[A],
    *,
    std: ArrayLike[A],
    reduction: Reduction = "sum",
    check: bool = True,
) -> A:
    """Compute the negative log density of `target` under ``N(mean, std^2)``, with its constant.

    Parameters
    ----------
    mean
        The means, of any shape.
    target
        The observations, in the shape of `mean`. A column and a vector mean the same.
    std
        The positive standard deviation, as a number or an array that broadcasts to that shape.
    reduction
        Whether to return the ``"sum"`` or the ``"mean"`` of the elements, or with ``"none"`` each
        of them.
    check
        Whether to refuse standard deviations that are not positive and finite.

    Returns
    -------
    The loss in nats, as one number, or per element if `reduction` is ``"none"``.

    Examples
    --------
    >>> round(float(gaussian_nll(0.0, 0.0, std=1.0)), 6)
    0.918939
    """
    call, (mean, target, std) = accept(mean=mean, target=target, std=std, check=check)
    xp = call.xp
    if mean.ndim and target.ndim:
        target = same_shape(xp, "target", target, "mean", mean.shape)
    residual = target - mean
    if residual.ndim:
        std = broadcastable(xp, "std", std, "mean", residual.shape)
    std = call.positive("std", std)
    terms = negative_log_kernel(residual, std, xp.log(std)) + 0.5 * LOG_2PI
    if check_option("reduction", reduction, _REDUCTIONS) == "none":
        return call.result(terms)
    # A sum of half-precision terms stays in float32, where it cannot overflow at 65504.
    return xp.sum(terms) if reduction == "sum" else xp.mean(terms)
