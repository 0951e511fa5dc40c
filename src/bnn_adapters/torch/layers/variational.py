"""Variational layers as torch modules."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from bnn_adapters.torch.primitives import untransformed, widened, without_autocast
from bnncore.backend import backend_of
from bnncore.backend.inputs import check_integer, check_number
from bnncore.backend.pickles import stored
from bnncore.errors import BackendError, ShapeError
from bnncore.layers.geometry import AXIS_NAMES, Size
from bnncore.maths import variational
from bnncore.maths.linalg import add_up
from bnncore.typing import Device, Rng

_KL_CHUNK = 2**18


class _WeightKl(torch.autograd.Function):
    """The core's KL with its closed-form gradient, which is faster than autograd's."""

    @staticmethod
    def forward(ctx: Any, mu: Tensor, rho: Tensor, prior_sigma: float) -> Tensor:
        # On the CPU, fresh memory pages cost more than the arithmetic. Small chunks reuse theirs.
        rows = len(mu) if mu.is_cuda else max(1, _KL_CHUNK * len(mu) // mu.numel())
        terms, d_rho = list[Tensor](), torch.empty_like(rho)
        for mu_chunk, rho_chunk, out in zip(
            *(x.split(rows) for x in (mu, rho, d_rho)), strict=True
        ):
            scale = variational.weight_scale(rho_chunk, prior_sigma)
            terms.append(variational.weight_kl(mu_chunk, rho_chunk, prior_sigma, scale))
            if ctx.needs_input_grad[1]:
                out.copy_(variational.rho_gradient(scale, prior_sigma))
        ctx.save_for_backward(mu, rho, d_rho)
        ctx.prior_sigma = prior_sigma
        return add_up(terms)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (mu, rho, d_rho), prior_sigma = ctx.saved_tensors, ctx.prior_sigma
        if torch.is_grad_enabled():  # a second derivative needs its graph
            d_rho = variational.rho_gradient(
                variational.weight_scale(rho, prior_sigma), prior_sigma
            )
        return variational.mu_gradient(mu, prior_sigma, upstream), upstream * d_rho, None


def gaussian_kl(mu: Tensor, rho: Tensor, prior_sigma: float) -> Tensor:
    """The summed KL divergence of weights of any shape from ``N(0, prior_sigma^2)``."""
    kl = _WeightKl.apply if untransformed() and mu.numel() else variational.weight_kl
    mu, rho = (mu, rho) if mu.ndim else (mu[None], rho[None])
    total: Tensor = kl(widened(mu), widened(rho), prior_sigma)
    return total


def weight_draw(mu: Tensor, rho: Tensor, rng: Rng) -> Tensor:
    """Draw weights in their own dtype."""
    return variational.weight_draw(widened(mu), widened(rho), rng).to(mu.dtype)


def output_draw(
    x: Tensor,
    mean: Tensor,
    w_rho: Tensor,
    b_rho: Tensor | None,
    apply: variational.Affine[Tensor],
    rng: Rng,
    noise: Tensor | None,
) -> Tensor:
    """Draw the outputs of the linear map `apply` around their `mean`."""
    with without_autocast(x):  # a variance of 1e-8 is 0 in half precision
        b_rho = None if b_rho is None else widened(b_rho)
        deviation = variational.output_deviation(widened(x), widened(w_rho), b_rho, apply)
    return variational.reparameterised_draw(mean, deviation, rng, noise).to(mean.dtype)


@stored
class BayesianModule(nn.Module):
    """The base of the variational layers. A subclass supplies the linear map."""

    # In a private copy, the generator and the draws of the one pass that the copy is made for.
    _pass: tuple[Rng, dict[object, Tensor]] | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        prior_sigma: float,
        bias: bool,
        rng: Rng,
        dtype: torch.dtype | None,
        device: Device,
    ) -> None:
        super().__init__()
        self.prior_sigma = check_number("prior_sigma", prior_sigma, above=0)
        self.sampling = True
        like = torch.empty((), dtype=dtype, device=device)
        w_mu, w_rho, b_mu, b_rho = variational.initial_parameters(shape, bias, rng, like)
        self.w_mu, self.w_rho = nn.Parameter(w_mu), nn.Parameter(w_rho)
        self.b_mu = None if b_mu is None else nn.Parameter(b_mu)
        self.b_rho = None if b_rho is None else nn.Parameter(b_rho)

    def _check(self, x: Tensor) -> None:
        raise NotImplementedError

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _map_variance(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the map to variances, where no argument and no result is negative."""
        return self._map(x, weight, bias)

    def _pairs(self) -> dict[object, tuple[Tensor, Tensor]]:
        """The mean and the rho of the weight and of the bias, under keys that tied layers share."""
        pairs: dict[object, tuple[Tensor, Tensor]] = {}
        for names in (("w_mu", "w_rho"), ("b_mu", "b_rho")):
            mu, rho = (getattr(self, name) for name in names)
            if mu is not None:
                pairs[names, *(id(self._parameters.get(name, self)) for name in names)] = mu, rho
        return pairs

    def _map_drawn(self, x: Tensor, rng: Rng, draws: dict[object, Tensor]) -> Tensor:
        """Apply the map with the weights in `draws`, which gains those that it lacks."""
        pairs = self._pairs()
        draws.update({key: weight_draw(*pairs[key], rng) for key in pairs if key not in draws})
        weight, *bias = (draws[key] for key in pairs)
        return self._map(x, weight, bias[0] if bias else None)

    def forward(self, x: Tensor, *, rng: Rng = None, noise: Tensor | None = None) -> Tensor:
        """Draw the outputs while `sampling` is true, and otherwise compute their mean.

        Parameters
        ----------
        x
            The inputs, in the shape that the plain torch layer takes.
        rng
            An integer seed or a ``torch.Generator``. The default is torch's global generator.
        noise
            Standard normal numbers in the shape of the outputs, which move each output by itself.

        Returns
        -------
        The outputs, in the shape that the plain torch layer gives.
        """
        if not isinstance(x, Tensor) or x.device != self.w_mu.device:
            found = x.device if isinstance(x, Tensor) else type(x).__name__
            raise BackendError(f"x must be a tensor on {self.w_mu.device}, not {found}.")
        self._check(x)
        x = x if x.is_complex() else x.to(self.w_mu.dtype)
        if self._pass is not None:
            return self._map_drawn(x, *self._pass)
        if self.sampling and noise is None and variational.has_positions(x, self.w_mu):
            return self._map_drawn(x, backend_of(x).streams(rng, 1, x)[0], {})
        mean = self._map(x, self.w_mu, self.b_mu)
        if not self.sampling:
            return mean
        return output_draw(x, mean, self.w_rho, self.b_rho, self._map_variance, rng, noise)

    def kl_divergence(self) -> Tensor:
        """Compute the KL divergence of the weights and the bias from ``N(0, prior_sigma^2)``.

        Returns
        -------
        The sum over all of them, as one number.
        """
        return add_up([gaussian_kl(*pair, self.prior_sigma) for pair in self._pairs().values()])

    def extra_repr(self) -> str:
        shape, bias = tuple(self.w_mu.shape), self.b_mu is not None
        return f"weight={shape}, bias={bias}, prior_sigma={self.prior_sigma}"


class BayesianLinear(BayesianModule):
    """A Bayesian ``nn.Linear``, whose weights are each ``N(w_mu, softplus(w_rho)^2)``.

    It maps ``(..., in_features)`` to ``(..., out_features)``. For a matrix it draws the outputs
    of each row, which is the local reparameterisation of Kingma, Salimans and Welling (2015). With
    more axes it draws the weights, since the positions of a row share them.

    Parameters
    ----------
    in_features, out_features
        The sizes of the last axis of the inputs and of the outputs.
    prior_sigma
        The standard deviation of the prior ``N(0, prior_sigma^2)`` on each weight.
    bias
        Whether the layer has a bias.
    dtype, device
        Those of the parameters. The defaults are torch's.
    rng
        An integer seed or a ``torch.Generator``, which draws the initial means from ``N(0, 1 /
        in_features)``. The default is torch's global generator.

    Attributes
    ----------
    w_mu, w_rho
        The parameters of the weights, of shape ``(out_features, in_features)``.
    b_mu, b_rho
        The parameters of the bias, of shape ``(out_features,)``, or None without a bias.
    sampling
        Whether the layer draws its outputs, or gives their mean. It starts as True, and ``eval()``
        does not change it.

    Examples
    --------
    >>> layer = BayesianLinear(3, 2)
    >>> layer(torch.ones(5, 3), rng=0).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        prior_sigma: float = 1.0,
        *,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        rng: Rng = None,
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


class BayesianConvolution(BayesianModule):
    """The base of the convolutions. A subclass names the plain layer and its number of axes."""

    _plain: ClassVar[Callable[..., nn.modules.conv._ConvNd]]
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | Literal["same", "valid"] = 0,
        dilation: Size = 1,
        groups: int = 1,
        *,
        prior_sigma: float = 1.0,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        rng: Rng = None,
    ) -> None:
        sizes = (
            check_integer("in_channels", in_channels),
            check_integer("out_channels", out_channels),
        )
        try:
            plain = self._plain(
                *sizes,
                kernel_size,
                stride,
                padding,
                dilation=dilation,
                groups=groups,
                device="meta",
            )
        except ValueError as error:
            raise ShapeError(str(error)) from error
        if len(plain.kernel_size) != self._axes:
            raise ShapeError(f"kernel_size must be one number or {self._axes}, not {kernel_size}.")
        shape = (out_channels, in_channels // groups, *plain.kernel_size)
        super().__init__(shape, prior_sigma, bias, rng, dtype=dtype, device=device)
        self.in_channels, self.out_channels = sizes
        self.kernel_size, self.stride, self.padding = plain.kernel_size, plain.stride, plain.padding
        self.dilation, self.groups = plain.dilation, groups

    def _check(self, x: Tensor) -> None:
        if x.ndim - self._axes not in (1, 2) or x.shape[-1 - self._axes] != self.in_channels:
            raise ShapeError(
                f"x has shape {tuple(x.shape)}, but must be "
                f"(n, {self.in_channels}, {AXIS_NAMES[self._axes]})."
            )

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[self._axes - 1]
        return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def _map_variance(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Winograd and FFT kernels subtract, so a sum of zeros can come out just below 0. The exact
        # sum never is, so this hides no failure, and NaN passes through.
        return self._map(x, weight, bias).relu_()


class BayesianConv2d(BayesianConvolution):
    """A Bayesian ``nn.Conv2d``, whose weights are each ``N(w_mu, softplus(w_rho)^2)``.

    It takes images of shape ``(n, in_channels, height, width)``, pads them with zeros, and draws
    one kernel in each call. Its attributes are those of `BayesianLinear`.

    Parameters
    ----------
    in_channels, out_channels
        The numbers of channels in the inputs and in the outputs.
    kernel_size, stride, padding, dilation, groups
        The geometry of the convolution, as in ``nn.Conv2d``.
    prior_sigma
        The standard deviation of the prior ``N(0, prior_sigma^2)`` on each weight.
    bias
        Whether the layer has a bias.
    dtype, device
        Those of the parameters. The defaults are torch's.
    rng
        An integer seed or a ``torch.Generator``, which draws the initial means from ``N(0, 1 /
        fan_in)``. The default is torch's global generator.

    Examples
    --------
    >>> BayesianConv2d(1, 4, 3)(torch.ones(2, 1, 8, 8)).shape
    torch.Size([2, 4, 6, 6])
    """

    _plain, _axes = nn.Conv2d, 2


@stored
class GaussianLikelihood(nn.Module):
    """A loss for Gaussian noise, whose standard deviation ``sigma = exp(log_sigma)`` is learnt.

    Parameters
    ----------
    init_log_sigma
        The initial value of the parameter ``log_sigma``.
    full
        Whether the loss includes the constant ``log(2 pi) / 2`` of each element.
    dtype, device
        Those of the parameter. The defaults are torch's.

    Examples
    --------
    >>> GaussianLikelihood(0.0)(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 4.0])).item()
    2.0
    """

    def __init__(
        self,
        init_log_sigma: float = -2.0,
        *,
        full: bool = False,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.full = full
        value = check_number("init_log_sigma", init_log_sigma)
        self.log_sigma = nn.Parameter(torch.tensor(value, dtype=dtype, device=device))

    def forward(self, preds: Tensor, target: Tensor, *, check: bool = True) -> Tensor:
        """Compute the negative log-likelihood of the targets.

        Parameters
        ----------
        preds
            The model's outputs, of any shape.
        target
            The targets, in the shape of `preds`. A column and a vector mean the same.
        check
            Whether to refuse NaN and infinity in `target`.

        Returns
        -------
        The sum of ``(target - preds)^2 / (2 sigma^2) + log sigma`` over all elements.
        """
        return variational.likelihood_loss(preds, target, self.log_sigma, self.full, check)

    def get_noise_sigma(self) -> float:
        """Read the standard deviation of the noise.

        Returns
        -------
        ``exp(log_sigma)``, as a Python number.
        """
        return math.exp(self.log_sigma.item())
