"""The network of probabilistic backpropagation as a torch module."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bnncore.arrays.transfer import move_like
from bnncore.backend import backend_of
from bnncore.models.layers import checked_moments
from bnncore.models.pbp.network import check_sizes, forward_moments, initial_moments


class ProbLinear(nn.Module):
    """The weights' means `m` and variances `v`, ``(out, in + 1)`` with the bias last."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        dtype: torch.dtype = torch.float64,
        device: Any = None,
        *,
        rng: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = check_sizes((in_features, out_features))
        like = torch.empty((), dtype=dtype, device=device)
        m, v = initial_moments(self.in_features, self.out_features, like, rng)
        self.m, self.v = nn.Parameter(m), nn.Parameter(v)


class PBPNet(nn.Module):
    """A ReLU network of `ProbLinear` layers that propagates means and variances."""

    def __init__(
        self,
        layer_sizes: Sequence[int],
        dtype: torch.dtype = torch.float64,
        device: Any = None,
        *,
        rng: Any = None,
    ) -> None:
        super().__init__()
        self.layer_sizes = check_sizes(layer_sizes)
        like = torch.empty((), device=device)
        (rng,) = backend_of(like).streams(rng, 1, like)
        self.layers: Any = nn.ModuleList(
            ProbLinear(inputs, outputs, dtype, device, rng=rng)
            for inputs, outputs in itertools.pairwise(self.layer_sizes)
        )

    def forward_moments(self, x: Any) -> tuple[Tensor, Tensor]:
        """The outputs' ``(mean, variance)``, each ``(batch, out)``, for `x` ``(batch, in)``."""
        like = self.layers[0].m
        x = x.to(like.device) if isinstance(x, Tensor) else move_like(x, like)
        return forward_moments([(layer.m, layer.v) for layer in self.layers], x)

    forward = forward_moments

    @torch.no_grad()
    def set_moments(self, moments: Sequence[tuple[Any, Any]]) -> None:
        """Take each layer's ``(m, v)`` from arrays of any backend."""
        for layer, (m, v) in zip(self.layers, checked_moments(self.layers, moments), strict=True):
            layer.m.copy_(m)
            layer.v.copy_(v)
