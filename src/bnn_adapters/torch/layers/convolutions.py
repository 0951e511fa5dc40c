"""The Bayesian convolutions of one and three axes, and the transposed ones, as torch modules."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bnn_adapters.torch.layers.variational import BayesianConvolution
from bnncore.layers.geometry import Size, transposed_geometry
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
    """`BayesianConv2d` for inputs ``(n, in_channels, length)``."""

    _plain, _axes = nn.Conv1d, 1


class BayesianConv3d(BayesianConvolution):
    """`BayesianConv2d` for inputs ``(n, in_channels, depth, height, width)``."""

    _plain, _axes = nn.Conv3d, 3


class BayesianConvTranspose1d(_Transposed):
    """`BayesianConv2d`, transposed, with the geometry of ``nn.ConvTranspose1d``.

    Its weights have the shape ``(in_channels, out_channels / groups, *kernel_size)``.
    """

    _plain, _axes = nn.ConvTranspose1d, 1


class BayesianConvTranspose2d(_Transposed):
    """`BayesianConv2d`, transposed, with the geometry of ``nn.ConvTranspose2d``.

    Its weights have the shape ``(in_channels, out_channels / groups, *kernel_size)``.

    Examples
    --------
    >>> BayesianConvTranspose2d(1, 4, 3)(torch.ones(2, 1, 5, 5)).shape
    torch.Size([2, 4, 7, 7])
    """

    _plain, _axes = nn.ConvTranspose2d, 2


class BayesianConvTranspose3d(_Transposed):
    """`BayesianConv2d`, transposed, with the geometry of ``nn.ConvTranspose3d``.

    Its weights have the shape ``(in_channels, out_channels / groups, *kernel_size)``.
    """

    _plain, _axes = nn.ConvTranspose3d, 3
