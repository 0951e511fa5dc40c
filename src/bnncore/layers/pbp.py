"""The portable layers of probabilistic backpropagation."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, copy, same_shape
from bnncore.backend.transfer import move_like
from bnncore.errors import InvalidValueError
from bnncore.layers.base import Layer, zero_of
from bnncore.layers.moments import check_sizes, forward_moments, initial_moments
from bnncore.typing import A, Array, ArrayLike, Device, DType, Rng


class ProbLinear(Layer[A]):
    """One layer of a `PBPNet`, which holds a mean and a variance for each weight.

    Parameters
    ----------
    in_features, out_features
        The sizes of the last axis of the inputs and of the outputs.
    dtype, device
        Those of the parameters. The defaults are the backend's.
    rng
        An integer seed, or the backend's own generator or key, for the initial means.

    Attributes
    ----------
    m, v
        The means and variances, of shape ``(out_features, in_features + 1)``. The last column is
        the bias.
    """

    parameter_names = ("m", "v")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        dtype: DType = None,
        device: Device = None,
        *,
        rng: Rng = None,
    ) -> None:
        self.in_features, self.out_features = check_sizes((in_features, out_features))
        like: A = zero_of(self.backend, dtype, device)
        self.m, self.v = initial_moments(self.in_features, self.out_features, like, rng)


class PBPNet(Layer[A]):
    """A ReLU network of `ProbLinear` layers that propagates means and variances.

    It is the network of Hernández-Lobato and Adams (2015), which
    `bnncore.ProbabilisticBackpropagation` trains.

    Parameters
    ----------
    layer_sizes
        The widths from the input to the output, such as ``[8, 50, 1]``.
    dtype, device
        Those of the parameters. The default dtype is float64, or the backend's default float if it
        has no float64.
    rng
        An integer seed, or the backend's own generator or key, for the initial means.

    Examples
    --------
    >>> mean, variance = PBPNet([3, 8, 1], rng=0).forward_moments([[1.0, 2.0, 3.0]])
    >>> mean.shape, variance.shape
    ((1, 1), (1, 1))
    """

    layer_class: ClassVar[type[ProbLinear]] = ProbLinear

    def __init__(
        self,
        layer_sizes: Sequence[int],
        dtype: DType = None,
        device: Device = None,
        *,
        rng: Rng = None,
    ) -> None:
        self.layer_sizes = check_sizes(layer_sizes)
        like: A = zero_of(self.backend, dtype, device)
        streams = backend_of(like).streams(rng, len(self.layer_sizes) - 1, like)
        self.layers: list[ProbLinear[A]] = [
            self.layer_class(inputs, outputs, dtype, device, rng=stream)
            for (inputs, outputs), stream in zip(
                itertools.pairwise(self.layer_sizes), streams, strict=True
            )
        ]

    def forward_moments(self, x: ArrayLike[Array]) -> tuple[A, A]:
        """Propagate inputs through the network.

        Parameters
        ----------
        x
            Inputs of shape ``(batch, in)``, as an array of any backend.

        Returns
        -------
        The mean and the variance of the outputs, each of shape ``(batch, out)``.
        """
        return forward_moments(
            [(layer.m, layer.v) for layer in self.layers], move_like(x, self.layers[0].m)
        )

    def __call__(self, x: ArrayLike[Array]) -> tuple[A, A]:
        return self.forward_moments(x)

    def set_moments(self, moments: Sequence[tuple[ArrayLike[Array], ArrayLike[Array]]]) -> None:
        """Replace the weights with copies of those given.

        Parameters
        ----------
        moments
            One pair ``(m, v)`` per layer, each of shape ``(out, in + 1)`` and of any backend.
        """
        checked = checked_moments([layer.m for layer in self.layers], moments)
        for layer, (m, v) in zip(self.layers, checked, strict=True):
            layer.m, layer.v = m, v


def checked_moments(
    current: Sequence[A], moments: Sequence[tuple[ArrayLike[Array], ArrayLike[Array]]]
) -> list[tuple[A, A]]:
    """Checked copies of `moments`, each like the `current` means of its layer."""
    if len(moments) != len(current):
        raise InvalidValueError(f"There are {len(moments)} pairs (m, v) for {len(current)} layers.")
    result = []
    for like, (mean, variance) in zip(current, moments, strict=True):
        call, (m, v) = accept(m=move_like(mean, like), v=move_like(variance, like), like=like)
        m = same_shape(call.xp, "m", call.finite("m", m), "the layer", like.shape)
        v = same_shape(call.xp, "v", call.non_negative("v", v), "the layer", like.shape)
        result.append((call.result(copy(m)), call.result(copy(v))))
    return result
