"""The Bayesian convolutions of one and three axes, and the transposed ones, as torch modules."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bnn_adapters.torch.layers import BayesianConvolution
from bnncore.models.convolution import Size, transposed_geometry
from bnncore.typing import Device, Rng


class _Transposed(BayesianConvolution):
    """The base of the transposed convolutions, whose arguments are in torch's order for them."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        *,
        dilation: Size = 1,
        prior_sigma: float = 1.0,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        rng: Rng = None,
    ) -> None:
        shape = transposed_geometry(
            self._axes, kernel_size, stride, padding, output_padding, dilation
        )
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            prior_sigma=prior_sigma,
            bias=bias,
            dtype=dtype,
            device=device,
            rng=rng,
        )
        self.output_padding = shape.output_padding
        # The initial values are independent and alike, so any order of them will do.
        layout = (in_channels, out_channels // groups, *shape.kernel_size)
        self.w_mu = nn.Parameter(self.w_mu.detach().reshape(layout))
        self.w_rho = nn.Parameter(self.w_rho.detach().reshape(layout))

    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = getattr(functional, f"conv_transpose{self._axes}d")
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        outputs: Tensor = convolve(x, weight, bias, *geometry)
        return outputs


class BayesianConv1d(BayesianConvolution):
    """A Bayesian ``nn.Conv1d``, whose weights are each ``N(w_mu, softplus(w_rho)^2)``.

    It takes inputs of shape ``(n, in_channels, length)``, and draws one kernel in
    each call. Its attributes are those of `BayesianLinear`, and its weights have the shape
    ``(out_channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    in_channels, out_channels
        The numbers of channels in the inputs and in the outputs.
    kernel_size, stride, padding, dilation, groups
        The geometry of the convolution, as in ``nn.Conv1d``.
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
    >>> BayesianConv1d(1, 4, 3)(torch.ones(2, 1, 5)).shape
    torch.Size([2, 4, 3])
    """

    _plain, _axes = nn.Conv1d, 1


class BayesianConv3d(BayesianConvolution):
    """A Bayesian ``nn.Conv3d``, whose weights are each ``N(w_mu, softplus(w_rho)^2)``.

    It takes inputs of shape ``(n, in_channels, depth, height, width)``, and draws one kernel
    in each call. Its attributes are those of `BayesianLinear`, and its weights have the
    shape ``(out_channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    in_channels, out_channels
        The numbers of channels in the inputs and in the outputs.
    kernel_size, stride, padding, dilation, groups
        The geometry of the convolution, as in ``nn.Conv3d``.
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
    >>> BayesianConv3d(1, 4, 3)(torch.ones(2, 1, 5, 5, 5)).shape
    torch.Size([2, 4, 3, 3, 3])
    """

    _plain, _axes = nn.Conv3d, 3


class BayesianConvTranspose1d(_Transposed):
    """A Bayesian ``nn.ConvTranspose1d``, whose weights are each ``N(w_mu, softplus(w_rho)^2)``.

    It takes inputs of shape ``(n, in_channels, length)``, and draws one kernel in
    each call. Its attributes are those of `BayesianLinear`, and its weights have the shape
    ``(in_channels, out_channels / groups, *kernel_size)``.

    Parameters
    ----------
    in_channels, out_channels
        The numbers of channels in the inputs and in the outputs.
    kernel_size, stride, padding, output_padding, groups, dilation
        The geometry of the convolution, as in ``nn.ConvTranspose1d``.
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
    >>> BayesianConvTranspose1d(1, 4, 3)(torch.ones(2, 1, 5)).shape
    torch.Size([2, 4, 7])
    """

    _plain, _axes = nn.ConvTranspose1d, 1


class BayesianConvTranspose2d(_Transposed):
    """A Bayesian ``nn.ConvTranspose2d``, whose weights are each ``N(w_mu, softplus(w_rho)^2)``.

    It takes inputs of shape ``(n, in_channels, height, width)``, and draws one kernel in
    each call. Its attributes are those of `BayesianLinear`, and its weights have the shape
    ``(in_channels, out_channels / groups, *kernel_size)``.

    Parameters
    ----------
    in_channels, out_channels
        The numbers of channels in the inputs and in the outputs.
    kernel_size, stride, padding, output_padding, groups, dilation
        The geometry of the convolution, as in ``nn.ConvTranspose2d``.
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
    >>> BayesianConvTranspose2d(1, 4, 3)(torch.ones(2, 1, 5, 5)).shape
    torch.Size([2, 4, 7, 7])
    """

    _plain, _axes = nn.ConvTranspose2d, 2


class BayesianConvTranspose3d(_Transposed):
    """A Bayesian ``nn.ConvTranspose3d``, whose weights are each ``N(w_mu, softplus(w_rho)^2)``.

    It takes inputs of shape ``(n, in_channels, depth, height, width)``, and draws one kernel
    in each call. Its attributes are those of `BayesianLinear`, and its weights have the
    shape ``(in_channels, out_channels / groups, *kernel_size)``.

    Parameters
    ----------
    in_channels, out_channels
        The numbers of channels in the inputs and in the outputs.
    kernel_size, stride, padding, output_padding, groups, dilation
        The geometry of the convolution, as in ``nn.ConvTranspose3d``.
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
    >>> BayesianConvTranspose3d(1, 4, 3)(torch.ones(2, 1, 5, 5, 5)).shape
    torch.Size([2, 4, 7, 7, 7])
    """

    _plain, _axes = nn.ConvTranspose3d, 3
