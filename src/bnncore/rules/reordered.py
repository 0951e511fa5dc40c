"""A convolution whose kernel is stored with its axes in another order, as Keras stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bnncore.backend import backend_of
from bnncore.rules.base import WeightLayout
from bnncore.rules.book import RuleMatch
from bnncore.rules.convolution import ConvolutionRule, TransposedConvolutionRule
from bnncore.typing import Array

_OUTPUT_AXIS: dict[type, int] = {ConvolutionRule: 0, TransposedConvolutionRule: 1}


@dataclass(frozen=True)
class ReorderedMatch(RuleMatch):
    """The `original` match, for a parameter that has the kernel's axes in this `order`."""

    original: RuleMatch
    order: tuple[int, ...]

    @classmethod
    def of(cls, match: RuleMatch, shape: tuple[int, ...], order: Sequence[int]) -> RuleMatch | None:
        """The match for a parameter of this `shape`, if its rule allows one."""
        out, own = _OUTPUT_AXIS.get(type(match.rule)), match.layout
        if out is None or (out and own.groups > 1):
            return None
        axes = [(k == out, own.shape[k]) for k in order if own.shape[k] > 1]
        layout = WeightLayout.of_product(shape, axes)
        layout = replace(layout, feature_axes=own.feature_axes, groups=own.groups)
        return cls(match.rule, match.call, layout, match, tuple(order))

    def inputs(self, positions: int, **arrays: object) -> Array:
        x, own = self.original.inputs(positions, **arrays), self.original.layout
        axes = [k for k in range(len(own.shape)) if k != _OUTPUT_AXIS[type(self.rule)]]
        xp, moves = backend_of(x).xp, (2 + axes.index(k) for k in self.order if k in axes)
        apart = xp.reshape(x, (positions, own.groups, *(own.shape[k] for k in axes)))
        return xp.reshape(xp.permute_dims(apart, (0, 1, *moves)), x.shape)
