"""The network of probabilistic backpropagation as a torch module."""

import itertools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from bnncore.backend import backend_of
from bnncore.backend.pickles import stored
from bnncore.backend.transfer import move_like
from bnncore.layers.moments import check_sizes, forward_moments, initial_moments
from bnncore.layers.pbp import checked_moments
from bnncore.typing import Array, ArrayLike, Device, Rng


@stored
class ProbLinear(nn.Module):
    """One layer of a `PBPNet`, which holds a mean and a variance for each weight.

    Parameters
    ----------
    in_features, out_features
        The sizes of the last axis of the inputs and of the outputs.
    dtype, device
        Those of the parameters.
    rng
        An integer seed or a ``torch.Generator``, for the initial means. The default is torch's
        global generator.

    Attributes
    ----------
    m, v
        The means and variances, of shape ``(out_features, in_features + 1)``. The last column is
        the bias.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
        *,
        rng: Rng = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = check_sizes((in_features, out_features))
        like = torch.empty((), dtype=dtype, device=device)
        m, v = initial_moments(self.in_features, self.out_features, like, rng)
        self.m, self.v = nn.Parameter(m), nn.Parameter(v)


@stored
class PBPNet(nn.Module):
    """A ReLU network of `ProbLinear` layers that propagates means and variances.

    It is the network of Hernández-Lobato and Adams (2015), which
    `bnncore.ProbabilisticBackpropagation` trains.

    Parameters
    ----------
    layer_sizes
        The widths from the input to the output, such as ``[8, 50, 1]``.
    dtype, device
        Those of the parameters.
    rng
        An integer seed or a ``torch.Generator``, for the initial means. The default is torch's
        global generator.

    Examples
    --------
    >>> mean, variance = PBPNet([3, 8, 1])(torch.ones(5, 3))
    >>> variance.shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        layer_sizes: Sequence[int],
        dtype: torch.dtype = torch.float64,
        device: Device = None,
        *,
        rng: Rng = None,
    ) -> None:
        super().__init__()
        self.layer_sizes = check_sizes(layer_sizes)
        like = torch.empty((), device=device)
        (rng,) = backend_of(like).streams(rng, 1, like)
        layers = nn.ModuleList(
            ProbLinear(inputs, outputs, dtype, device, rng=rng)
            for inputs, outputs in itertools.pairwise(self.layer_sizes)
        )
        self.layers = cast("Sequence[ProbLinear]", layers)  # ModuleList is not generic

    def forward_moments(self, x: ArrayLike[Array]) -> tuple[Tensor, Tensor]:
        """Propagate inputs through the network.

        Parameters
        ----------
        x
            Inputs of shape ``(batch, in)``, as an array of any backend.

        Returns
        -------
        The mean and the variance of the outputs, each of shape ``(batch, out)``.
        """
        layers: list[tuple[Tensor, Tensor]] = [(layer.m, layer.v) for layer in self.layers]
        like = layers[0][0]
        inputs = x.to(like.device) if isinstance(x, Tensor) else move_like(x, like)
        return forward_moments(layers, inputs)

    forward = forward_moments

    @torch.no_grad()
    def set_moments(self, moments: Sequence[tuple[ArrayLike[Array], ArrayLike[Array]]]) -> None:
        """Replace the weights with copies of those given.

        Parameters
        ----------
        moments
            One pair ``(m, v)`` per layer, each of shape ``(out, in + 1)`` and of any backend.
        """
        means: list[Tensor] = [layer.m for layer in self.layers]
        checked = checked_moments(means, moments)
        for layer, (m, v) in zip(self.layers, checked, strict=True):
            layer.m.copy_(m)
            layer.v.copy_(v)
