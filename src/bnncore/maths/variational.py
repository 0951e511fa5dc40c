"""Mean-field layers with local reparameterisation (Kingma, Salimans and Welling, 2015).

A weight is ``N(mu, softplus(rho)^2)``. Gradients are in closed form, for backends with no autodiff.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bnncore.arrays.inputs import accept, check_integer, same_shape
from bnncore.backend import backend_of
from bnncore.errors import ShapeError
from bnncore.maths.gaussian import negative_log_kernel, spread_divergence
from bnncore.maths.linalg import as_matrix, project, transpose
from bnncore.maths.special import LOG_2PI, safe_sqrt
from bnncore.typing import Array

INITIAL_RHO = -3.0
# Below this, log softplus(rho) is rho to the last bit of float64. It is no round number, so that
# no rho sits on the corner of a clip, where libraries disagree about the gradient.
_TAIL = -40.318

Affine = Callable[[Array, Array, Array | None], Array]


def affine(x: Array, weight: Array, bias: Array | None) -> Array:
    """``x W' + b``."""
    product = project(x, transpose(weight))
    return product if bias is None else product + bias


def check_width(x: Array, width: int) -> None:
    """Refuse an input whose last axis is not the layer's."""
    if x.ndim == 0 or x.shape[-1] != width:
        raise ShapeError(f"x has shape {tuple(x.shape)}, but the layer has in_features={width}.")


def output_deviation(x: Array, w_rho: Array, b_rho: Array | None, apply: Affine = affine) -> Array:
    """The standard deviation of the outputs. `apply` is the layer's map, such as a convolution."""
    ops = backend_of(x)
    bias = None if b_rho is None else ops.softplus(b_rho) ** 2
    return safe_sqrt(apply(x * x, ops.softplus(w_rho) ** 2, bias))


def standard_noise(like: Array, rng: Any, noise: Any) -> Array:
    """The caller's `noise`, checked, or a draw from `rng`."""
    if noise is None:
        return backend_of(like).normal(rng, tuple(like.shape), like)
    call, (noise,) = accept(noise=noise, like=like)
    return same_shape(call.xp, "noise", noise, "the layer's output", like.shape)


def spread(rho: Array, prior_sigma: float) -> tuple[Array, Array]:
    """`rho`, held where softplus would underflow, and ``softplus(that) / prior_sigma``."""
    ops = backend_of(rho)
    held = ops.xp.clip(rho, min=_TAIL)
    return held, ops.softplus(held) / prior_sigma


def weight_kl(mu: Array, rho: Array, prior_sigma: float, known: Sequence[Array] = ()) -> Array:
    """The summed KL divergence of the weights from ``N(0, prior_sigma^2)``.

    `known` is their `spread`, if it is at hand.
    """
    ops, (held, ratio) = backend_of(mu), known or spread(rho, prior_sigma)
    xp = ops.xp
    total = xp.sum(spread_divergence(ratio - 1, xp.log(ratio))) + xp.sum(held - rho)
    return total + xp.sum(ops.sum_squares(mu)) * (0.5 / prior_sigma**2)


def mu_gradient(mu: Array, prior_sigma: float, upstream: Any = 1.0) -> Array:
    """The gradient of ``upstream * weight_kl`` in `mu`."""
    return mu * (upstream / prior_sigma**2)


def rho_gradient(known: Sequence[Array], prior_sigma: float) -> Array:
    """The gradient of `weight_kl` in ``rho``, from its `spread`."""
    held, ratio = known
    return backend_of(held).sigmoid(held) * (ratio - 1 / ratio) / prior_sigma


def weight_kl_gradients(mu: Array, rho: Array, prior_sigma: float) -> tuple[Array, Array]:
    """The gradients of `weight_kl` in `mu` and `rho`."""
    return mu_gradient(mu, prior_sigma), rho_gradient(spread(rho, prior_sigma), prior_sigma)


def linear_gradients(
    x: Array, w_mu: Array, w_rho: Array, b_rho: Array | None, noise: Array, upstream: Array
) -> tuple[dict[str, Array], Array]:
    """The gradients of ``sum(upstream * output)`` in a linear layer's parameters, and in `x`."""
    ops, shape = backend_of(x), x.shape
    xp, x, noise, upstream = ops.xp, as_matrix(x), as_matrix(noise), as_matrix(upstream)
    deviation, sigma = output_deviation(x, w_rho, b_rho), ops.softplus(w_rho)
    # Twice the gradient in the output's variance; a deviation of 0 passes none on.
    twice = (
        upstream * noise / xp.where(deviation == 0, xp.full_like(deviation, math.inf), deviation)
    )
    gradients = {
        "w_mu": ops.matmul(transpose(upstream), x),
        "w_rho": ops.matmul(transpose(twice), x * x) * sigma * ops.sigmoid(w_rho),
    }
    if b_rho is not None:
        b_sigma = ops.softplus(b_rho)
        gradients["b_mu"] = xp.sum(upstream, axis=0)
        gradients["b_rho"] = xp.sum(twice, axis=0) * b_sigma * ops.sigmoid(b_rho)
    inputs = ops.matmul(upstream, w_mu) + x * ops.matmul(twice, sigma * sigma)
    return gradients, xp.reshape(inputs, shape)


def _residuals(preds: Any, target: Any, log_sigma: Any, check: bool = True) -> tuple[Array, Array]:
    call, (preds, target) = accept(preds=preds, target=target, check=check)
    _, (log_sigma,) = accept(log_sigma=log_sigma, like=preds)
    target = call.finite("target", target)
    return same_shape(call.xp, "target", target, "preds", preds.shape) - preds, log_sigma


def likelihood_loss(preds: Any, target: Any, log_sigma: Any, full: bool, check: bool) -> Array:
    """The sum of ``(target - preds)^2 / (2 sigma^2) + log sigma``, with the constant if `full`."""
    residual, log_sigma = _residuals(preds, target, log_sigma, check)
    xp = backend_of(residual).xp
    loss = xp.sum(negative_log_kernel(residual, xp.exp(log_sigma), log_sigma))
    return loss + 0.5 * LOG_2PI * math.prod(residual.shape) if full else loss


def likelihood_gradients(preds: Any, target: Any, log_sigma: Any) -> tuple[Array, Array]:
    """The gradients of `likelihood_loss` in `log_sigma` and `preds`."""
    residual, log_sigma = _residuals(preds, target, log_sigma)
    xp = backend_of(residual).xp
    scaled = residual * xp.exp(-2 * log_sigma)
    return xp.sum(1 - scaled * residual), -scaled


class Elbo(NamedTuple):
    """The negative evidence lower bound for one row, and its two terms: ``loss = nll + kl``."""

    loss: Array
    nll: Array
    kl: Array


def negative_elbo(nll: Any, kl: Any, *, batch_size: int, dataset_size: int) -> Elbo:
    """The loss of one mini-batch, whose expectation is the negative ELBO over `dataset_size`.

    `nll` is **summed** over the batch's `batch_size` rows, and `kl` is the whole model's.

    >>> negative_elbo(64.0, 500.0, batch_size=32, dataset_size=1000)
    Elbo(loss=2.5, nll=2.0, kl=0.5)
    """
    rows = check_integer("batch_size", batch_size)
    if getattr(nll, "ndim", 0):
        raise ShapeError(f"nll must be summed to one number, but has shape {tuple(nll.shape)}.")
    nll, kl = nll / rows, kl / check_integer("dataset_size", dataset_size, rows)
    return Elbo(nll + kl, nll, kl)
