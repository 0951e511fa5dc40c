"""Divergences and densities of Gaussians."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal, TypeAlias, get_args

from bnncore.backend import backend_of
from bnncore.backend.entrywise import Formula
from bnncore.backend.inputs import Call, accept, broadcastable, check_option, same_shape
from bnncore.backend.memory import chunks
from bnncore.errors import ShapeError
from bnncore.maths.axes import mean_first
from bnncore.maths.cholesky import factor_argument
from bnncore.maths.linalg import add_up, concat, diagonal, epsilon, identity, transpose
from bnncore.maths.special import (
    LOG_2PI,
    continued_fraction,
    is_zero,
    normal_cdf,
    normal_quantile,
    safe_sqrt,
)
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


def _near_divergence(excess: A, squares: A) -> tuple[A]:
    """``excess - log r + squares``, by a series that holds for ``r`` from 3/4 to 4/3.

    For ``t = (r - 1) / (r + 1)``, ``log r`` is ``2 (t + t^3 / 3 + t^5 / 5 + ...)``, and ``excess``
    less the first term is ``excess t``.
    """
    ops, t = backend_of(excess), excess / (excess + 2.0)
    series = continued_fraction(t * t, _DENOMINATORS[: None if t.dtype == ops.xp.float64 else 3])
    return (ops.multiply_add(t, excess - series, squares),)


def _divergence(excess: A, log_ratio: A, z: A, summed: bool = False) -> A:
    """``KL(N(z, r^2) || N(0, 1))``, which keeps its relative accuracy where it is small.

    A larger term hides the cancellation. So does a larger mean, if the terms are `summed`.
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


def negative_log_kernel(residual: A, std: A, log_std: A) -> A:
    """The negative log density of each residual, without the constant ``log(2 pi) / 2``."""
    z = residual / std
    return 0.5 * z * z + log_std


def log_density(residual: A, variance: A) -> A:
    """``log N(residual; 0, variance)`` of each element, for arrays that broadcast together."""
    xp = backend_of(residual).xp
    return -0.5 * LOG_2PI - negative_log_kernel(residual, xp.sqrt(variance), 0.5 * xp.log(variance))


def mean_distance(mean: A, deviation: A, *, added: bool = False) -> A:
    """``E |X|`` for a Gaussian ``X``, for arrays that broadcast together. `deviation` may be 0.

    With `added`, it is only what the mean adds, which stays small when the deviation is large.
    """
    xp, certain = backend_of(mean).xp, is_zero(deviation)
    z = mean / xp.where(certain, xp.ones_like(deviation), deviation)
    bump = deviation * math.sqrt(2 / math.pi) * (xp.expm1 if added else xp.exp)(-0.5 * z * z)
    return xp.where(certain, xp.abs(mean), mean * (1 - 2 * normal_cdf(-z)) + bump)


def distance_on_grid(means: A, deviations: A) -> A | None:
    """``E |X - X'| = 2 int F (1 - F)``, if that takes fewer points than the mixtures have members.

    The trapezoid rule has all its digits at a step of half the least deviation.
    """
    ops, count = backend_of(means), means.shape[0]
    if count <= 36 or not (
        ops.readable(means) and ops.readable(deviations) and 0 not in means.shape
    ):
        return None
    xp, centred = ops.xp, means - ops.constant(mean_first(means))
    low, high = (
        ops.constant(x)
        for x in (
            xp.min(centred - 9 * deviations, axis=0),
            xp.max(centred + 9 * deviations, axis=0),
        )
    )
    least = ops.constant(xp.min(deviations, axis=0))
    if not ops.all_true(2 * (high - low) < count * least):
        return None
    points = math.ceil(float(ops.to_host(xp.max(2 * (high - low) / least))))
    step = (high - low) / points
    shares = (
        mean_first(normal_cdf((low + k * step - centred) / deviations)) for k in range(1, points)
    )
    return 2 * step * add_up(share * (1 - share) for share in shares)


def mixture_crps(means: A, variances: A, y: A) -> A:
    """The CRPS of `y` under equal mixtures of Gaussians, whose members are on the first axis.

    It is ``E |X - y| - E |X - X'| / 2``, in closed form (Grimit and others, 2006).
    """
    xp, count = backend_of(y).xp, means.shape[0]
    means, variances = xp.broadcast_arrays(means, variances)

    def pairs(some: slice) -> A:
        both = safe_sqrt(variances[some, None, ...] + variances)
        return xp.sum(mean_distance(means[some, None, ...] - means, both), axis=(0, 1))

    deviations = safe_sqrt(variances)
    single = 2 / math.sqrt(math.pi) * deviations[0, ...]
    if (spread := single if count == 1 else distance_on_grid(means, deviations)) is None:
        spread = add_up(map(pairs, chunks(count, math.prod(means.shape)))) / count**2
    return mean_first(mean_distance(y - means, deviations)) - spread / 2


def _mixture_quantile(means: A, deviations: A, chance: float) -> A:
    """Newton's method on the log of the lower tail, kept between the members' own quantiles."""
    ops, eps = backend_of(means), epsilon(means)
    xp, own, rates = ops.xp, means + normal_quantile(chance) * deviations, 1 / deviations
    low, high, x = xp.min(own, axis=0), xp.max(own, axis=0), xp.mean(own, axis=0)
    for _ in range(round(-math.log2(eps))):
        x = ops.constant(x)  # so the last step alone carries the gradient
        z = (x - means) * rates
        share = xp.clip(mean_first(normal_cdf(z)) / chance, min=eps**2)
        slope = mean_first(xp.exp(-0.5 * z * z) * rates) / (math.sqrt(math.tau) * chance * share)
        low, high = xp.where(share < 1, x, low), xp.where(share < 1, high, x)
        rises = slope > 128 * float(xp.finfo(x.dtype).smallest_normal)  # or the step overflows
        step = xp.log(share) / xp.where(rises, slope, xp.ones_like(slope))
        is_close = xp.abs(share - 1) < math.sqrt(eps) / 4
        inside = rises & (is_close | ((x - step > low) & (x - step < high)))
        x = xp.where(inside, x - step, (low + high) / 2)
        done = is_close | (high - low <= 4 * eps * xp.abs(x))
        if ops.readable(done) and ops.all_true(done):
            break
    return x


def mixture_interval(means: A, deviations: A, chance: float) -> tuple[A, A]:
    """The points beyond which mixtures of Gaussians ``(members, n, ...)`` have this `chance`."""
    ops, rows = backend_of(means), means.shape[1]
    runs = list(chunks(rows, math.prod(means.shape) // max(rows, 1), ops._block(means) // 2))

    def ends(sign: float) -> A:
        parts = ((sign * means[:, k, ...], deviations[:, k, ...]) for k in runs)
        return sign * concat([_mixture_quantile(*own, chance) for own in parts], axis=0)

    return ends(1.0), ends(-1.0)


def _fit_to_first(xp: Namespace[A], names: tuple[str, ...], arrays: list[A]) -> list[A]:
    """Require the arrays to broadcast to the first of them that is not a single number."""
    first = None
    for index, x in enumerate(arrays):
        if x.ndim and first is None:
            first = names[index], x.shape
        elif x.ndim and first is not None:
            arrays[index] = broadcastable(xp, names[index], x, *first)
    return arrays


def _reduce(call: Call[A], terms: A, reduction: Reduction) -> A:
    if check_option("reduction", reduction, _REDUCTIONS) == "none":
        return call.result(terms)
    # A sum of half-precision terms stays in float32, where it cannot overflow at 65504.
    return call.xp.sum(terms) if reduction == "sum" else call.xp.mean(terms)


def _kl(mean: A, std: A, prior_mean: A, prior_std: A, summed: bool) -> tuple[A]:
    """``z^2 / 2 + (r^2 - 1) / 2 - log r``, for the means' distance ``z`` and the ratio ``r``."""
    xp, z = backend_of(mean).xp, (mean - prior_mean) / prior_std
    excess, log_ratio = (std - prior_std) / prior_std, xp.log(std) - xp.log(prior_std)
    return (_divergence(excess, log_ratio, z, summed),)


def _kl_slopes(mean: A, std: A, prior_mean: A, prior_std: A, _: A) -> Iterator[tuple[A]]:
    z = (mean - prior_mean) / prior_std
    yield (z / prior_std,)
    excess = (std - prior_std) / prior_std
    yield (excess * (1 / prior_std + 1 / std),)
    yield (-z / prior_std,)
    yield (-(z * z + excess * (excess + 2)) / prior_std,)


_KL = {own: Formula(partial(_kl, summed=own), _kl_slopes) for own in (False, True)}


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
    summed = check_option("reduction", reduction, _REDUCTIONS) == "sum"
    (terms,) = call.ops._entrywise(_KL[summed], mean, std, prior_mean, prior_std)
    return terms if summed else _reduce(call, terms, reduction)


def gaussian_kl_full(
    mean: ArrayLike[A],
    covariance: ArrayLike[A],
    *,
    prior_mean: ArrayLike[A] = 0.0,
    prior_covariance: ArrayLike[A] = 1.0,
    check: bool = True,
) -> A:
    """Compute ``KL(N(mean, covariance) || N(prior_mean, prior_covariance))``.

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

    # Write the ratio of the factors as I + N. The divergence is a sum of non-negative terms in N.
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
    return _reduce(call, negative_log_kernel(residual, std, xp.log(std)) + 0.5 * LOG_2PI, reduction)
