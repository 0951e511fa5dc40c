"""Mean-field layers with local reparameterisation (Kingma, Salimans and Welling, 2015).

A weight is ``N(mu, softplus(rho)^2)``. The gradients are given in closed form, for backends that
have no automatic differentiation.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_integer, same_shape
from bnncore.backend.pickles import stored
from bnncore.errors import ShapeError
from bnncore.maths.axes import sum_first
from bnncore.maths.gaussian import negative_log_kernel, scale_divergence
from bnncore.maths.linalg import as_matrix, project, transpose
from bnncore.maths.special import LOG_2PI, is_zero, safe_sqrt
from bnncore.typing import A, Array, ArrayLike, Rng

INITIAL_RHO = -3.0
# Below this, log softplus(rho) is rho to the last bit of float64. It is not a round number, so
# that no rho sits on the corner of the clip, where libraries disagree about the gradient.
_LOWEST_RHO = -40.318

Affine: TypeAlias = Callable[[A, A, A | None], A]
"""A layer's map from its inputs, its weight and its bias to its outputs."""


def initial_parameters(
    shape: tuple[int, ...], bias: bool, rng: Rng, like: A
) -> tuple[A, A, A | None, A | None]:
    """The first ``w_mu, w_rho, b_mu, b_rho`` of a layer whose weight has shape ``(out, ...)``.

    The weights' means are drawn from ``N(0, 1 / fan_in)``, and the bias starts at 0. All four have
    the dtype and device of `like`, and the last two are None if there is no `bias`.
    """
    call, (widened,) = accept(dtype=like)  # half precision is drawn in float32
    ops, xp = call.ops, call.xp
    w_mu = xp.astype(ops.normal(rng, shape, widened) / math.sqrt(math.prod(shape[1:])), like.dtype)
    w_rho = xp.full_like(w_mu, INITIAL_RHO)
    if not bias:
        return w_mu, w_rho, None, None
    b_mu = xp.zeros(shape[:1], dtype=like.dtype, device=ops.device(like))
    return w_mu, w_rho, b_mu, xp.full_like(b_mu, INITIAL_RHO)


def affine(x: A, weight: A, bias: A | None) -> A:
    """``x W' + b``."""
    product = project(x, transpose(weight))
    return product if bias is None else product + bias


def check_width(x: Array, width: int) -> None:
    """Refuse an input whose last axis does not have the layer's width."""
    if x.ndim == 0 or x.shape[-1] != width:
        raise ShapeError(f"x has shape {tuple(x.shape)}, but the layer has in_features={width}.")


def output_deviation(x: A, w_rho: A, b_rho: A | None, apply: Affine[A] = affine) -> A:
    """The standard deviation of the outputs. `apply` is the layer's map, such as a convolution."""
    ops = backend_of(x)
    bias = None if b_rho is None else ops.softplus(b_rho) ** 2
    return safe_sqrt(apply(x * x, ops.softplus(w_rho) ** 2, bias))


def standard_noise(like: A, rng: Rng, noise: ArrayLike[A] | None) -> A:
    """Check the caller's `noise`, or if there is none, draw it from `rng` in `like`'s shape."""
    if noise is None:
        return backend_of(like).normal(rng, tuple(like.shape), like)
    call, (noise,) = accept(noise=noise, like=like)
    return same_shape(call.xp, "noise", noise, "the layer's output", like.shape)


def reparameterised_draw(mean: A, deviation: A, rng: Rng, noise: ArrayLike[A] | None) -> A:
    """Draw from ``N(mean, deviation^2)`` as ``mean + deviation * noise``, so gradients can flow."""
    noise = standard_noise(deviation, rng, noise)
    return backend_of(deviation).multiply_add(deviation, noise, mean)


def has_positions(x: A, weight: A) -> bool:
    """Whether a row of `x` meets the weight several times, so that only `weight_draw` is right."""
    return max(x.ndim, weight.ndim) > 2


def weight_draw(mu: A, rho: A, rng: Rng) -> A:
    """Draw the weights themselves, for where one output depends on several uses of a weight."""
    return reparameterised_draw(mu, backend_of(rho).softplus(rho), rng, None)


class WeightScale(NamedTuple, Generic[A]):
    """What the KL divergence and its gradient in ``rho`` both need."""

    clipped_rho: A
    """``rho``, raised where its softplus would underflow."""
    ratio: A
    """``softplus(clipped_rho) / prior_sigma``."""


def weight_scale(rho: A, prior_sigma: float) -> WeightScale[A]:
    """Compare the weights' standard deviations with the prior's."""
    ops = backend_of(rho)
    clipped = ops.xp.clip(rho, min=_LOWEST_RHO)
    return WeightScale(clipped, ops.softplus(clipped) / prior_sigma)


def weight_kl(mu: A, rho: A, prior_sigma: float, scale: WeightScale[A] | None = None) -> A:
    """The summed KL divergence of the weights from ``N(0, prior_sigma^2)``.

    A caller that already has their `weight_scale` can pass it as `scale`.
    """
    ops = backend_of(mu)
    xp, (clipped, ratio) = ops.xp, weight_scale(rho, prior_sigma) if scale is None else scale
    total = xp.sum(scale_divergence(ratio - 1, xp.log(ratio))) + xp.sum(clipped - rho)
    return total + xp.sum(ops.sum_squares(mu)) * (0.5 / prior_sigma**2)


def mu_gradient(mu: A, prior_sigma: float, upstream: A | float = 1.0) -> A:
    """The gradient of ``upstream * weight_kl`` in `mu`."""
    return mu * (upstream / prior_sigma**2)


def rho_gradient(scale: WeightScale[A], prior_sigma: float) -> A:
    """The gradient of `weight_kl` in ``rho``."""
    clipped, ratio = scale
    return backend_of(clipped).sigmoid(clipped) * (ratio - 1 / ratio) / prior_sigma


def weight_kl_gradients(mu: A, rho: A, prior_sigma: float) -> tuple[A, A]:
    """The gradients of `weight_kl` in `mu` and `rho`."""
    return mu_gradient(mu, prior_sigma), rho_gradient(weight_scale(rho, prior_sigma), prior_sigma)


def linear_gradients(
    x: A, w_mu: A, w_rho: A, b_rho: A | None, noise: A, upstream: A
) -> tuple[dict[str, A], A]:
    """The gradients of ``sum(upstream * output)`` in a linear layer's parameters, and in `x`."""
    ops, shape = backend_of(x), x.shape
    xp, x, noise, upstream = ops.xp, as_matrix(x), as_matrix(noise), as_matrix(upstream)
    deviation, sigma = output_deviation(x, w_rho, b_rho), ops.softplus(w_rho)
    # This is twice the gradient in the output's variance. It is 0 where the deviation is 0.
    d_variance = (
        upstream
        * noise
        / xp.where(is_zero(deviation), xp.full_like(deviation, math.inf), deviation)
    )
    gradients = {
        "w_mu": ops.matmul(transpose(upstream), x),
        "w_rho": ops.matmul(transpose(d_variance), x * x) * sigma * ops.sigmoid(w_rho),
    }
    if b_rho is not None:
        b_sigma = ops.softplus(b_rho)
        gradients["b_mu"] = sum_first(upstream)
        gradients["b_rho"] = sum_first(d_variance) * b_sigma * ops.sigmoid(b_rho)
    inputs = ops.matmul(upstream, w_mu) + x * ops.matmul(d_variance, sigma * sigma)
    return gradients, xp.reshape(inputs, shape)


def _residuals(
    preds: ArrayLike[A], target: ArrayLike[A], log_sigma: ArrayLike[A], check: bool = True
) -> tuple[A, A]:
    call, (preds, target) = accept(preds=preds, target=target, check=check)
    _, (log_sigma,) = accept(log_sigma=log_sigma, like=preds)
    target = call.finite("target", target)
    return same_shape(call.xp, "target", target, "preds", preds.shape) - preds, log_sigma


def likelihood_loss(
    preds: ArrayLike[A], target: ArrayLike[A], log_sigma: ArrayLike[A], full: bool, check: bool
) -> A:
    """The sum of ``(target - preds)^2 / (2 sigma^2) + log sigma``, with the constant if `full`."""
    residual, log_sigma = _residuals(preds, target, log_sigma, check)
    xp = backend_of(residual).xp
    loss = xp.sum(negative_log_kernel(residual, xp.exp(log_sigma), log_sigma))
    return loss + 0.5 * LOG_2PI * math.prod(residual.shape) if full else loss


def likelihood_gradients(
    preds: ArrayLike[A], target: ArrayLike[A], log_sigma: ArrayLike[A]
) -> tuple[A, A]:
    """The gradients of `likelihood_loss` in `log_sigma` and `preds`."""
    residual, log_sigma = _residuals(preds, target, log_sigma)
    xp = backend_of(residual).xp
    scaled = residual * xp.exp(-2 * log_sigma)
    return xp.sum(1 - scaled * residual), -scaled


@stored
class Elbo(NamedTuple, Generic[A]):
    """The negative evidence lower bound per row, and its two terms.

    Attributes
    ----------
    loss
        ``nll + kl``, which is the number to minimise.
    nll
        The batch's negative log-likelihood, divided by its number of rows.
    kl
        The model's KL divergence, divided by the number of rows in the data set.
    """

    loss: A
    nll: A
    kl: A


def negative_elbo(nll: A | float, kl: A | float, *, batch_size: int, dataset_size: int) -> Elbo[A]:
    """Compute the loss of one mini-batch, whose expectation is the negative ELBO per row.

    Parameters
    ----------
    nll
        The negative log-likelihood, **summed** over the rows of the batch into one number, as by
        `negative_log_likelihood`.
    kl
        The KL divergence of the whole model, as from ``total_kl``.
    batch_size
        The number of rows in this batch.
    dataset_size
        The number of rows in the whole training set.

    Returns
    -------
    The loss and its two terms, each a single number.

    Examples
    --------
    >>> negative_elbo(64.0, 500.0, batch_size=32, dataset_size=1000)
    Elbo(loss=2.5, nll=2.0, kl=0.5)
    """
    rows = check_integer("batch_size", batch_size)
    if shape := tuple(getattr(nll, "shape", ())):
        raise ShapeError(f"nll must be summed to one number, but has shape {shape}.")
    nll, kl = nll / rows, kl / check_integer("dataset_size", dataset_size, rows)
    return Elbo(nll + kl, nll, kl)  # type: ignore[arg-type]  # Python numbers stay numbers
