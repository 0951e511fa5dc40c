"""Bayesian convolutions as pytrees, with the arguments and the weight layouts of torch's."""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from bnn_adapters.jax.layers.variational import pytree, require_randomness
from bnncore.backend.inputs import accept, check_integer, check_number
from bnncore.errors import ShapeError
from bnncore.layers import VariationalLayer
from bnncore.layers.base import zero_of
from bnncore.layers.geometry import (
    AXIS_NAMES,
    Geometry,
    Size,
    plain_geometry,
    transposed_geometry,
)
from bnncore.maths import variational
from bnncore.typing import ArrayLike, Device, DType, Rng


class _Convolution(VariationalLayer[jax.Array]):
    """What all convolutions share. A subclass gives the number of axes and the product."""

    backend = "jax"
    _axes: ClassVar[int]
    geometry: Geometry

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        groups: int,
        prior_sigma: float,
        bias: bool,
        channels_last: bool,
        like: jax.Array,
        rng: Rng,
    ) -> None:
        self.in_channels = check_integer("in_channels", in_channels)
        self.out_channels = check_integer("out_channels", out_channels)
        self.groups = check_integer("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"in_channels={in_channels} and out_channels={out_channels} must be divisible by "
                f"groups={groups}."
            )
        self.prior_sigma = check_number("prior_sigma", prior_sigma, above=0)
        self.channels_last, self.sampling = bool(channels_last), True
        shape = (self.out_channels, self.in_channels // self.groups, *self.geometry.kernel_size)
        self.w_mu, self.w_rho, self.b_mu, self.b_rho = variational.initial_parameters(
            shape, bias, rng, like
        )

    def _product(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """Convolve a batch whose channels are its second axis."""
        raise NotImplementedError

    def _map(self, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        batch = x if x.ndim == self._axes + 2 else x[None]
        outputs = self._product(jnp.moveaxis(batch, -1, 1) if self.channels_last else batch, weight)
        if 0 in outputs.shape[2:]:
            raise ShapeError(
                f"x has shape {x.shape}, which is too small for the layer's kernel and padding."
            )
        if bias is not None:
            outputs = outputs + bias.reshape(-1, *[1] * self._axes)
        outputs = jnp.moveaxis(outputs, 1, -1) if self.channels_last else outputs
        return outputs if batch is x else outputs[0]

    def _map_variance(self, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        # Winograd and FFT kernels subtract, so a sum of zeros can come out just below 0.
        return jax.nn.relu(self._map(x, weight, bias))

    def forward(
        self, x: ArrayLike[jax.Array], *, rng: Rng = None, noise: ArrayLike[jax.Array] | None = None
    ) -> jax.Array:
        """Draw the outputs while `sampling` is true, and otherwise compute their mean.

        Parameters
        ----------
        x
            The inputs, of shape ``(n, in_channels, ...)``, or ``(n, ..., in_channels)`` with
            `channels_last`. The axis of rows may be left out, as it is under ``jax.vmap``.
        rng
            A key or an integer seed. A draw needs either this or `noise`.
        noise
            Standard normal numbers in the shape of the outputs.

        Returns
        -------
        The outputs, whose axes are in the order of the inputs'.
        """
        require_randomness(self.sampling, rng, noise)
        named = {name: getattr(self, name) for name in self.parameter_names}
        call, (x, *own) = accept(check=True, like=self.w_mu, x=x, **named)
        axis = -1 if self.channels_last else -1 - self._axes
        if x.ndim - self._axes not in (1, 2) or x.shape[axis] != self.in_channels:
            axes = [str(self.in_channels), AXIS_NAMES[self._axes]]
            wanted = ", ".join(reversed(axes) if self.channels_last else axes)
            raise ShapeError(
                f"x has shape {x.shape}, but must be (n, {wanted}) with "
                f"channels_last={self.channels_last}."
            )
        return call.result(self._outputs([x, *own], rng, noise, self._map, self._map_variance))

    def __call__(
        self, x: ArrayLike[jax.Array], *, rng: Rng = None, noise: ArrayLike[jax.Array] | None = None
    ) -> jax.Array:
        return self.forward(x, rng=rng, noise=noise)


class _Plain(_Convolution):
    """The base of the convolutions that are not transposed."""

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
        channels_last: bool = False,
        dtype: DType = None,
        device: Device = None,
        rng: Rng = None,
    ) -> None:
        self.geometry = plain_geometry(self._axes, kernel_size, stride, padding, dilation)
        like = zero_of(self.backend, dtype, device)
        super().__init__(
            in_channels, out_channels, groups, prior_sigma, bias, channels_last, like, rng
        )

    def _product(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x,
            weight,
            self.geometry.stride,
            self.geometry.zeros,
            rhs_dilation=self.geometry.dilation,
            feature_group_count=self.groups,
            precision="highest",
        )


class _Transposed(_Convolution):
    """The base of the transposed convolutions."""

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
        channels_last: bool = False,
        dtype: DType = None,
        device: Device = None,
        rng: Rng = None,
    ) -> None:
        self.geometry = transposed_geometry(
            self._axes, kernel_size, stride, padding, output_padding, dilation
        )
        like = zero_of(self.backend, dtype, device)
        super().__init__(
            in_channels, out_channels, groups, prior_sigma, bias, channels_last, like, rng
        )
        # The initial values are independent and alike, so any order of them will do.
        layout = (in_channels, out_channels // groups, *self.geometry.kernel_size)
        self.w_mu, self.w_rho = self.w_mu.reshape(layout), self.w_rho.reshape(layout)

    def _product(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        # Within each group the inputs and the outputs change places, and the kernel is mirrored.
        by_group = weight.reshape(self.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        kernel = by_group.reshape(self.out_channels, -1, *weight.shape[2:])
        return jax.lax.conv_general_dilated(
            x,
            jnp.flip(kernel, range(2, kernel.ndim)),
            (1,) * self._axes,
            self.geometry.zeros,
            lhs_dilation=self.geometry.stride,
            rhs_dilation=self.geometry.dilation,
            feature_group_count=self.groups,
            precision="highest",
        )


@pytree
class BayesianConv1d(_Plain):
    """`BayesianConv2d` for inputs ``(n, in_channels, length)``."""

    _axes = 1


@pytree
class BayesianConv2d(_Plain):
    """A Bayesian convolution over two axes, as a pytree.

    It takes inputs of shape ``(n, in_channels, height, width)``, and draws one kernel in
    each call. Its attributes are those of `BayesianLinear`, and its weights have the shape
    ``(out_channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    in_channels, out_channels
        The numbers of channels in the inputs and in the outputs.
    kernel_size, stride, padding, dilation, groups
        The geometry of the convolution, as in torch's ``nn.Conv2d``.
    prior_sigma
        The standard deviation of the prior ``N(0, prior_sigma^2)`` on each weight.
    bias
        Whether the layer has a bias.
    channels_last
        Whether the channels are the last axis of the inputs and the outputs, as in Flax.
    dtype, device
        Those of the parameters. The defaults are JAX's.
    rng
        A key or an integer seed, which draws the initial means from ``N(0, 1 / fan_in)``.

    Examples
    --------
    >>> BayesianConv2d(1, 4, 3, rng=0)(jnp.ones((2, 1, 5, 5)), rng=1).shape
    (2, 4, 3, 3)
    """

    _axes = 2


@pytree
class BayesianConv3d(_Plain):
    """`BayesianConv2d` for inputs ``(n, in_channels, depth, height, width)``."""

    _axes = 3


@pytree
class BayesianConvTranspose1d(_Transposed):
    """`BayesianConv2d`, transposed, with the geometry of ``nn.ConvTranspose1d``.

    Its weights have the shape ``(in_channels, out_channels / groups, *kernel_size)``.
    """

    _axes = 1


@pytree
class BayesianConvTranspose2d(_Transposed):
    """`BayesianConv2d`, transposed, with the geometry of ``nn.ConvTranspose2d``.

    Its weights have the shape ``(in_channels, out_channels / groups, *kernel_size)``.

    Examples
    --------
    >>> BayesianConvTranspose2d(1, 4, 3, rng=0)(jnp.ones((2, 1, 5, 5)), rng=1).shape
    (2, 4, 7, 7)
    """

    _axes = 2


@pytree
class BayesianConvTranspose3d(_Transposed):
    """`BayesianConv2d`, transposed, with the geometry of ``nn.ConvTranspose3d``.

    Its weights have the shape ``(in_channels, out_channels / groups, *kernel_size)``.
    """

    _axes = 3
