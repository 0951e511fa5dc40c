"""A call that uses a chosen parameter, and that a layer rule has accepted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import Tensor

from bnn_adapters.torch.primitives import widened
from bnn_adapters.torch.tap.views import WeightView, runs
from bnncore.networks.part import Part
from bnncore.rules.book import RuleMatch


class Source(NamedTuple):
    """A use's weight or bias: `scale` times the parameter `name`, or its rows from `start` on.

    If it `is_computed` from parameters in another way, `name` is only a label.
    """

    name: str
    shape: tuple[int, ...]  # of that parameter or slice
    tensor: Tensor  # what the call gets
    places: Tensor | None = None  # WeightView.places in that shape, or None if nothing has moved
    start: int | None = None
    scale: float = 1.0
    is_computed: bool = False

    @classmethod
    def of(cls, view: WeightView, stand_in: Tensor) -> "Source | None":
        """The source that a view of a parameter is, unless it leaves gaps or splits a row."""
        name, shape, start, places = cast(str, view.source), view.shape, None, None
        if view.moves:
            if (places := view.places()) is None or not places.numel():
                return None
            by_stride = sorted(range(places.ndim), key=places.stride().__getitem__, reverse=True)
            count, offset, width = places.numel(), places.storage_offset(), math.prod(shape[1:])
            if runs(places, by_stride) not in ([], [(count, 1)]) or count % width or offset % width:
                return None
            if count < math.prod(shape):
                start, shape = int(offset) // width, (count // width, *shape[1:])
        return cls(name, shape, view.replay(stand_in), places, start, view.scale)

    def scaled(self, factor: float) -> "Source":
        return self._replace(scale=self.scale * factor)

    @property
    def label(self) -> str:
        return Part.label(self.name, self.start, self.shape)

    @property
    def in_order(self) -> bool:
        """Whether the tensor has the entries in their stored order."""
        return self.places is None or self.places.is_contiguous()


def run_with(match: RuleMatch, sources: Mapping[str, Source]) -> tuple[dict[str, Tensor], object]:
    """Make a call with the `sources` in place of those arguments. Gives its tensors and its result.

    With the parameters' stand-ins as sources, it saves for the backward pass what it always does,
    as a checkpoint requires when it runs the call again.
    """
    given = match.call.arguments
    own = {role: source.tensor for role, source in sources.items()}
    copies = {  # the model may go on to change these in place
        key: x.clone()
        for key, x in given.items()
        if isinstance(x, Tensor) and key not in ("weight", "bias")
    }
    # A copy of a tensor that is not contiguous could make the call take another kernel.
    alike = {key: x for key, x in copies.items() if given[key].is_contiguous()}
    return copies | own, match.call.changed(**alike, **own).run()


def with_term(output: Tensor) -> tuple[Tensor, Tensor]:
    """A zero that can be a use's `term`, and the output once that is added to it."""
    term = output.new_zeros((), requires_grad=True).expand(output.shape)
    return term, output + term


@dataclass(eq=False)
class Use:
    """One call, with its `weight` and `bias` where they come from chosen parameters."""

    match: RuleMatch
    weight: Source | None
    bias: Source | None
    arguments: Mapping[str, Tensor]  # safe from what the model does to them later
    term: Tensor  # its gradient is the output's, whatever is done to that in place later
    positions: int
    features: int
    is_plain: bool = False  # the call itself has a rule, and got the parameters themselves
    reads_data: bool = False  # the model's inputs went into the call
    follows: WeightView | None = None  # for a broadcast, the other use's output that it is added to

    @classmethod
    def of(
        cls,
        match: RuleMatch,
        sources: Mapping[str, Source],
        term: Tensor,
        arguments: Mapping[str, Tensor],
    ) -> "Use":
        """Describe a call whose `sources` are given by their role."""
        weight, bias = sources.get("weight"), sources.get("bias")
        return cls(match, weight, bias, arguments, term, *match.count(term.shape))

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.weight, self.bias) if source]

    @property
    def gain(self) -> float:
        """The factor of the gradients. A bias multiplies 1, so its scale has no other place."""
        if self.bias:
            return self.bias.scale
        return self.weight.scale if self.weight and not self.match.is_dense_layer else 1.0

    def inputs(self) -> Tensor:
        """What the weight multiplies, as ``(positions, width)``."""
        x = widened(cast(Tensor, self.match.inputs(self.positions, **self.arguments)))
        factor = self.weight.scale / self.gain if self.weight else 1.0
        return x if factor == 1 else x * factor

    def by_position(self, x: Tensor) -> Tensor:
        """Gradients at the output, stacked on a new first axis, as ``(k, positions, features)``."""
        x = widened(self.match.layout.by_position(x, stacked=1))
        return x if self.gain == 1 else x * self.gain
