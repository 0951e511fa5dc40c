"""Following a tensor through calls that only lay it out anew, cast it or scale it by a number."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from bnn_adapters.torch.tap.calls import CASTS, Call

_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_MOVES = {"t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis"}
_MOVES |= {"getitem", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind"}

Step = Callable[[Tensor], Tensor]


class WeightView(NamedTuple):
    """A tensor whose entries are `scale` times some of those of a `source` of this `shape`."""

    source: str | int  # a parameter's name, or the index of the use whose output it is
    shape: tuple[int, ...]
    scale: float = 1.0
    steps: tuple[Step, ...] = ()  # the calls that lead from the source to the tensor
    moves: tuple[Step, ...] = ()  # those of them that move entries
    nodes: tuple[Node | None, ...] = ()  # autograd's, for each tensor on the way
    summed: bool = False  # other terms were added, which is followed only for a use's output

    def replay(self, source: Tensor) -> Tensor:
        """The same view of another source."""
        for step in self.steps:
            source = step(source)
        return source

    def places(self) -> Tensor | None:
        """A tensor whose strides and offset say where each entry lies in the flattened source.

        It is None if no strides can say that. Its memory is never written.
        """
        found = source = torch.empty(self.shape, dtype=torch.bool, device="cpu")
        for move in self.moves:
            found = move(found)
        return found if found is source or found._base is source else None

    def scaled(self, factor: float) -> "WeightView":
        return self._replace(scale=self.scale * factor)


def runs(places: Tensor, axes: Iterable[int]) -> list[tuple[int, int]]:
    """The lengths and strides of some axes, with neighbours merged where one continues another."""
    found: list[tuple[int, int]] = []
    for size, stride in ((places.shape[axis], places.stride(axis)) for axis in axes):
        if found and found[-1][1] == size * stride:
            found[-1] = found[-1][0] * size, stride
        elif size != 1:
            found.append((size, stride))
    return found


def _number(x: object) -> float:
    """The value of a constant with one entry, and NaN for anything else."""
    if isinstance(x, Tensor) and x.numel() == 1 and not (x.requires_grad or x.is_complex()):
        return float(x)
    return x if isinstance(x, int | float) else math.nan


def factor_of(call: Call, x: Tensor) -> float | None:
    """The number that a call multiplies `x` by, if that is all that it does. It is never 0."""
    if call.name == "neg":
        return -1.0
    if call.name not in ("mul", "div") or len(call.args) != 2 or call.kwargs:
        return None
    is_first = call.args[0] is x
    other = call.args[is_first]
    if getattr(other, "ndim", 0) > x.ndim or not (is_first or call.name == "mul"):
        return None
    number = _number(other)
    if number == 0 or not math.isfinite(number):
        return None
    return number if call.name == "mul" else 1 / number


def followed(
    call: Call, x: Tensor, view: WeightView, result: Tensor, index: int | None
) -> WeightView | None:
    """The view that a call makes of `x`, whose other operands are constants.

    If the call has several results, `result` has this `index` among them.
    """
    name, func, rest, kwargs = call.name, call.func, call.args[1:], call.kwargs
    shape, dtype, device = result.shape, result.dtype, result.device

    def move(x: Tensor) -> Tensor:
        found = x.reshape(shape) if name in _RESHAPES else func(x, *rest, **kwargs)
        return cast(Tensor, found) if index is None else cast(list[Tensor], found)[index]

    if result.is_complex() or not call.args:
        return None
    if name in _RESHAPES or name in _MOVES:
        if call.in_place or len(call.operands()) > 1:
            return None
        return view._replace(steps=(*view.steps, move), moves=(*view.moves, move))
    if name in CASTS:
        return view._replace(steps=(*view.steps, lambda x: x.to(device, dtype)))
    if name in ("contiguous", "clone"):
        return view._replace(steps=(*view.steps, Tensor.contiguous))
    if factor := factor_of(call, x):
        return view.scaled(factor)._replace(steps=(*view.steps, lambda x: x * factor))
    return None
