"""Divergences and densities of Gaussians."""

import math
from typing import Any

from bnncore.arrays.inputs import Call, accept, broadcastable, check_option, same_shape
from bnncore.backend import backend_of
from bnncore.errors import ShapeError
from bnncore.maths.linalg import diagonal, factor_argument, identity, transpose
from bnncore.maths.special import LOG_2PI
from bnncore.typing import Array


def spread_divergence(excess: Array, log_ratio: Array) -> Array:
    """``KL(N(0, r^2) || N(0, 1))`` from ``r - 1`` and ``log r``. It is never negative."""
    return (excess - log_ratio) + 0.5 * excess * excess


def _exact_spread_divergence(excess: Array, log_ratio: Array) -> Array:
    """`spread_divergence` with relative accuracy near ``r = 1``."""
    xp = backend_of(excess).xp
    near = xp.abs(excess) < 0.25
    u = 2 * xp.log1p(xp.where(near, excess, xp.zeros_like(excess)))
    series = xp.ones_like(u)
    for k in range(16, 2, -1):
        series = 1 + series * u / k
    return xp.where(near, 0.25 * u * u * series, spread_divergence(excess, log_ratio))


def negative_log_kernel(residual: Array, std: Array, log_std: Array) -> Array:
    """The negative log density of each residual, without the constant ``log(2 pi) / 2``."""
    z = residual / std
    return 0.5 * z * z + log_std


def log_density(residual: Array, variance: Array) -> Array:
    """``log N(residual; 0, variance)`` of each element."""
    xp = backend_of(residual).xp
    return -0.5 * LOG_2PI - negative_log_kernel(residual, xp.sqrt(variance), 0.5 * xp.log(variance))


def _reduce(call: Call, terms: Array, reduction: str) -> Array:
    if check_option("reduction", reduction, ("sum", "mean", "none")) == "none":
        return call.result(terms)
    # A sum of half-precision terms stays in float32, where it cannot overflow at 65504.
    return call.xp.sum(terms) if reduction == "sum" else call.xp.mean(terms)


def gaussian_kl(
    mean: Any,
    std: Any,
    *,
    prior_mean: Any = 0.0,
    prior_std: Any = 1.0,
    reduction: str = "sum",
    check: bool = True,
) -> Array:
    """``KL(N(mean, std^2) || N(prior_mean, prior_std^2))``, summed over the elements.

    `reduction` may also be ``"mean"`` or ``"none"``. The result is never negative, and keeps its
    relative accuracy when the two nearly agree.

    >>> float(gaussian_kl([1.0] * 8, 1.0))
    4.0
    """
    named = {"mean": mean, "std": std, "prior_mean": prior_mean, "prior_std": prior_std}
    call, arrays = accept(check=check, like=None, **named)
    xp = call.xp
    lead, shape = next(
        ((name, x.shape) for name, x in zip(named, arrays, strict=True) if x.ndim), ("mean", ())
    )
    mean, std, prior_mean, prior_std = (
        broadcastable(xp, name, x, lead, shape) for name, x in zip(named, arrays, strict=True)
    )
    std, prior_std = call.positive("std", std), call.positive("prior_std", prior_std)
    z = (mean - prior_mean) / prior_std
    spread = _exact_spread_divergence(
        (std - prior_std) / prior_std, xp.log(std) - xp.log(prior_std)
    )
    return _reduce(call, 0.5 * z * z + spread, reduction)


def gaussian_kl_full(
    mean: Any,
    covariance: Any,
    *,
    prior_mean: Any = 0.0,
    prior_covariance: Any = 1.0,
    check: bool = True,
) -> Array:
    """``KL(N(mean, covariance) || N(prior_mean, prior_covariance))``, one number a matrix.

    Shapes are ``(..., d)`` and ``(..., d, d)``. A number as `prior_covariance` stands for that
    multiple of the identity.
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
    prior = prior * eye if prior.ndim == 0 else prior
    if tuple(prior.shape) not in (tuple(shape), tuple(shape[-2:])):
        raise ShapeError(
            f"prior_covariance has shape {tuple(prior.shape)}, but covariance {tuple(shape)}."
        )
    prior_lower = xp.broadcast_to(factor_argument(call, "prior_covariance", prior), shape)
    mean = same_shape(xp, "mean", mean, "covariance", shape[:-1])
    shift = mean - broadcastable(xp, "prior_mean", prior_mean, "mean", shape[:-1])
    z = ops.solve_triangular(prior_lower, shift[..., None])[..., 0]

    # With the factor ratio I + N, the divergence is a sum of non-negative terms in N. Near
    # agreement N has cancelled, so take it again from the whitened difference N + N' + N N'.
    ratio = ops.solve_triangular(prior_lower, lower)
    excess = ratio - eye
    difference = ops.solve_triangular(
        prior_lower, transpose(ops.solve_triangular(prior_lower, covariance - prior))
    )
    refined = xp.tril(difference - ops.matmul(excess, transpose(excess))) * (1 - 0.5 * eye)
    near = xp.max(xp.abs(excess), axis=(-2, -1), keepdims=True) < 0.1 / math.sqrt(shape[-1])
    excess = xp.where(near, refined, excess)
    spread = _exact_spread_divergence(diagonal(excess), xp.log(diagonal(ratio)))
    return xp.sum(spread + 0.5 * (ops.sum_squares(xp.tril(excess, k=-1)) + z * z), axis=-1)


def gaussian_nll(
    mean: Any, target: Any, *, std: Any, reduction: str = "sum", check: bool = True
) -> Array:
    """The negative log density of `target` under ``N(mean, std^2)``, constant included, summed.

    `reduction` may also be ``"mean"`` or ``"none"``. A column and a vector mean the same.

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
