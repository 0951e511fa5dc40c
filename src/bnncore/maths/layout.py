"""Which parameters belong to which layer, and which layers to which block of curvature."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from bnncore.errors import ShapeError

T = TypeVar("T")
Layers: TypeAlias = tuple[tuple[str, int], ...]
"""The name and the number of parameters of each layer, in the order of the flat weights."""


def spans_of(sizes: Iterable[int]) -> list[slice]:
    """Consecutive slices of these sizes."""
    spans, start = [], 0
    for size in sizes:
        spans.append(slice(start, start + size))
        start += size
    return spans


def layer_spans(layers: Layers) -> dict[str, slice]:
    """Each layer's place in the flat weights."""
    return dict(zip(dict(layers), spans_of([size for _, size in layers]), strict=True))


class Layout(NamedTuple):
    """The layers that each block of a block-diagonal matrix covers."""

    blocks: tuple[Layers, ...]

    @classmethod
    def of(cls, layers: Layers, sizes: Sequence[int]) -> "Layout":
        """Match blocks of these sizes to runs of consecutive layers."""
        if len(layers) == len(sizes) == 1 and layers[0][1] == sizes[0]:
            return cls((layers,))
        blocks, stop = [], 0
        for size in sizes:
            start, left = stop, size
            while stop < len(layers) and (stop == start or left > 0):
                left, stop = left - layers[stop][1], stop + 1
            if left == 0:
                blocks.append(layers[start:stop])
        if len(blocks) != len(sizes) or stop != len(layers):
            raise ShapeError(
                f"The layers have sizes {[size for _, size in layers]}, but the blocks have "
                f"{list(sizes)}."
            )
        return cls(tuple(blocks))

    @property
    def sizes(self) -> list[int]:
        """The number of parameters in each block."""
        return [sum(size for _, size in block) for block in self.blocks]

    def group(self, by_layer: Mapping[str, T]) -> list[list[T]]:
        """For each block, the values of its layers."""
        return [[by_layer[name] for name, _ in block] for block in self.blocks]
