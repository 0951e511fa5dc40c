"""Variational layers as torch modules."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bnn_adapters.torch.primitives import untransformed, widened, without_autocast
from bnncore.arrays.inputs import check_integer, check_number
from bnncore.errors import BackendError, ShapeError
from bnncore.maths import variational

_PIECE = 2**18


class _WeightKl(torch.autograd.Function):
    """The core's KL with its closed-form gradient, which is faster than autograd's."""

    @staticmethod
    def forward(ctx: Any, mu: Tensor, rho: Tensor, prior_sigma: float) -> Any:
        # On the CPU, fresh pages cost more than the arithmetic: small pieces reuse theirs.
        rows = len(mu) if mu.is_cuda else max(1, _PIECE * len(mu) // mu.numel())
        total, d_rho = 0.0, torch.empty_like(rho)
        for own_mu, own_rho, out in zip(*(x.split(rows) for x in (mu, rho, d_rho)), strict=True):
            known = variational.weight_scale(own_rho, prior_sigma)
            total = total + variational.weight_kl(own_mu, own_rho, prior_sigma, known)
            if ctx.needs_input_grad[1]:
                out.copy_(variational.rho_gradient(known, prior_sigma))
        ctx.save_for_backward(mu, rho, d_rho)
        ctx.prior_sigma = prior_sigma
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (mu, rho, d_rho), prior_sigma = ctx.saved_tensors, ctx.prior_sigma
        if torch.is_grad_enabled():  # a second derivative needs its graph
            d_rho = variational.rho_gradient(
                variational.weight_scale(rho, prior_sigma), prior_sigma
            )
        return variational.mu_gradient(mu, prior_sigma, upstream), upstream * d_rho, None


class BayesianModule(nn.Module):
    """Weights ``N(w_mu, softplus(w_rho)^2)`` and a bias likewise, under a subclass's linear map."""

    def __init__(
        self, shape: tuple[int, ...], prior_sigma: float, bias: bool, rng: Any, **factory: Any
    ) -> None:
        super().__init__()
        self.prior_sigma = check_number("prior_sigma", prior_sigma, above=0)
        self.sampling = True
        weight = torch.empty(shape, **factory)
        draws = variational.standard_noise(widened(weight), rng, None)
        self.w_mu = nn.Parameter(weight.copy_(draws / math.sqrt(math.prod(shape[1:]))))
        self.w_rho = nn.Parameter(torch.full_like(weight, variational.INITIAL_RHO))
        self.b_mu = nn.Parameter(weight.new_zeros(shape[0])) if bias else None
        self.b_rho = (
            nn.Parameter(weight.new_full(shape[:1], variational.INITIAL_RHO)) if bias else None
        )

    def _check(self, x: Tensor) -> None:
        raise NotImplementedError

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _map_variance(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The map, for arguments that are not negative."""
        return self._map(x, weight, bias)

    def forward(self, x: Tensor, *, rng: Any = None, noise: Tensor | None = None) -> Tensor:
        """A draw of the outputs while `sampling`, and otherwise their mean.

        The draw uses `noise` (standard normal, in the output's shape), `rng`, or else torch's
        global generator.
        """
        if not isinstance(x, Tensor) or x.device != self.w_mu.device:
            found = x.device if isinstance(x, Tensor) else type(x).__name__
            raise BackendError(f"x must be a tensor on {self.w_mu.device}, not {found}.")
        self._check(x)
        x = x if x.is_complex() else x.to(self.w_mu.dtype)
        mean = self._map(x, self.w_mu, self.b_mu)
        if not self.sampling:
            return mean
        with without_autocast(x):  # a variance of 1e-8 is 0 in half precision
            b_rho = None if self.b_rho is None else widened(self.b_rho)
            deviation = variational.output_deviation(
                widened(x), widened(self.w_rho), b_rho, self._map_variance
            )
        drawn: Tensor = torch.addcmul(
            mean, deviation, variational.standard_noise(deviation, rng, noise)
        )
        return drawn.to(mean.dtype)

    def kl_divergence(self) -> Tensor:
        """The summed KL divergence of weights and bias from ``N(0, prior_sigma^2)``."""
        kl = _WeightKl.apply if untransformed() else variational.weight_kl
        total: Tensor = kl(widened(self.w_mu), widened(self.w_rho), self.prior_sigma)
        if self.b_mu is not None and self.b_rho is not None:
            total = total + kl(widened(self.b_mu), widened(self.b_rho), self.prior_sigma)
        return total

    def extra_repr(self) -> str:
        shape, bias = tuple(self.w_mu.shape), self.b_mu is not None
        return f"weight={shape}, bias={bias}, prior_sigma={self.prior_sigma}"


class BayesianLinear(BayesianModule):
    """A Bayesian ``nn.Linear``, from ``(..., in_features)`` to ``(..., out_features)``."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        prior_sigma: float = 1.0,
        *,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Any = None,
        rng: Any = None,
    ) -> None:
        shape = (
            check_integer("out_features", out_features),
            check_integer("in_features", in_features),
        )
        super().__init__(shape, prior_sigma, bias, rng, dtype=dtype, device=device)
        self.out_features, self.in_features = shape

    def _check(self, x: Tensor) -> None:
        variational.check_width(x, self.in_features)

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)


class BayesianConv2d(BayesianModule):
    """A Bayesian ``nn.Conv2d`` with zero padding. Each output pixel is drawn independently."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        prior_sigma: float = 1.0,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Any = None,
        rng: Any = None,
    ) -> None:
        sizes = (
            check_integer("in_channels", in_channels),
            check_integer("out_channels", out_channels),
        )
        try:
            plain = nn.Conv2d(*sizes, kernel_size, stride, padding, dilation, groups, device="meta")
        except ValueError as error:
            raise ShapeError(str(error)) from error
        super().__init__(
            tuple(plain.weight.shape), prior_sigma, bias, rng, dtype=dtype, device=device
        )
        self.in_channels, self.out_channels = sizes
        self.kernel_size, self.stride, self.padding = plain.kernel_size, plain.stride, plain.padding
        self.dilation, self.groups = plain.dilation, groups

    def _check(self, x: Tensor) -> None:
        if x.ndim not in (3, 4) or x.shape[-3] != self.in_channels:
            raise ShapeError(
                f"x has shape {tuple(x.shape)}, but must be (n, {self.in_channels}, height, width)."
            )

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.conv2d(
            x, weight, bias, self.stride, self.padding, self.dilation, self.groups
        )

    def _map_variance(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Winograd and FFT kernels subtract, so a sum of zeros can come out just below 0. The exact
        # sum never is, so this hides no failure, and NaN passes through.
        return self._map(x, weight, bias).relu_()


class GaussianLikelihood(nn.Module):
    """Gaussian noise with a learnable ``sigma = exp(log_sigma)``. `full` adds the constant."""

    def __init__(
        self,
        init_log_sigma: float = -2.0,
        *,
        full: bool = False,
        dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.full = full
        value = check_number("init_log_sigma", init_log_sigma)
        self.log_sigma = nn.Parameter(torch.tensor(value, dtype=dtype, device=device))

    def forward(self, preds: Tensor, target: Tensor, *, check: bool = True) -> Tensor:
        """The sum of ``(target - preds)^2 / (2 sigma^2) + log sigma``."""
        loss: Tensor = variational.likelihood_loss(preds, target, self.log_sigma, self.full, check)
        return loss

    def get_noise_sigma(self) -> float:
        """The noise's standard deviation."""
        return math.exp(self.log_sigma.item())
