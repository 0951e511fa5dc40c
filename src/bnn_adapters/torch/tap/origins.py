"""Where each tensor of a forward pass comes from.

A tensor is *data* if the inputs went into it, *fixed* if watched parameters did and no inputs, and
otherwise a constant. These are guesses at which tensors have rows, and the tap's checks test them.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bnn_adapters.torch.primitives import untransformed
from bnn_adapters.torch.tap.calls import Call
from bnn_adapters.torch.tap.views import WeightView, followed


class Operand(NamedTuple):
    """A tensor, and what is known of it. It may be a `view` of a parameter or of a use's output."""

    tensor: Tensor
    is_data: bool = False
    is_fixed: bool = False
    view: WeightView | None = None

    @property
    def is_parameter(self) -> bool:
        """Whether it is a watched parameter itself."""
        return self.view is not None and isinstance(self.view.source, str) and not self.view.steps


class Origins:
    """What is known of the tensors so far. It keeps none of them alive."""

    def __init__(self, watched: Mapping[str, Tensor], inputs: Iterable[Tensor]) -> None:
        self._watched = {
            id(p): Operand(p, False, True, WeightView(name, tuple(p.shape)))
            for name, p in watched.items()
        }
        self._known: dict[int, tuple[weakref.ref[Tensor], int, bool, bool, WeightView | None]] = {}
        for x in inputs:
            self.note(x, True)

    def of(self, x: Tensor) -> Operand:
        if found := self._watched.get(id(x)):
            return found
        entry = self._known.get(id(x))
        if entry is None or entry[0]() is not x:
            return Operand(x, x.grad_fn is not None)  # made out of sight, it may hold anything
        _, version, is_data, is_fixed, view = entry
        if (view or not is_data) and x._version != version:
            return Operand(x, True)
        return Operand(x, is_data, is_fixed, view)

    def note(self, x: Tensor, is_data: bool, view: WeightView | None = None) -> None:
        """Remember that a tensor is data, or else fixed."""
        if view is not None:
            view = view._replace(nodes=(*view.nodes, x.grad_fn))
        version = x._version if view or not is_data else 0
        self._known[id(x)] = weakref.ref(x), version, is_data, not is_data, view

    def follow(self, call: Call, operands: Sequence[Operand], result: object) -> None:
        """Note a call's results, given what was known of its `operands` before it ran."""
        if call.name == "setitem":
            result = call.args[0]
        several = isinstance(result, tuple | list)
        is_data = is_fixed = has_view = False
        for x in operands:
            is_data, is_fixed = is_data or x.is_data, is_fixed or x.is_fixed
            has_view = has_view or x.view is not None
        for index, x in enumerate(result if isinstance(result, tuple | list) else (result,)):
            if not isinstance(x, Tensor):
                continue
            if operands and x is operands[0].tensor:
                if not call.in_place:
                    continue
                has_view &= x._base is None  # writing to a view rewrites the graph of its base
            tracked = (is_fixed or has_view) and x.requires_grad and torch.is_grad_enabled()
            if tracked and not x.is_nested and x.layout == torch.strided:
                view = _view(call, operands, x, index if several else None) if has_view else None
                self.note(x, is_data or not untransformed(), view)
            elif is_data:
                self.note(x, True)
            elif not is_fixed and x.grad_fn is not None:  # a constant, although it has a graph
                self._known[id(x)] = weakref.ref(x), x._version, False, False, None


def last_output(call: Call, operands: Sequence[Operand], shape: Sequence[int]) -> WeightView | None:
    """If a call is a sum of this `shape`, its view of the latest use's output among its terms.

    Beside data, a fixed term does not count: whether it is broadcast depends on the number of rows.
    """
    if (
        call.name not in ("add", "sub")
        or call.kwargs
        or not 0 < len(operands) <= len(call.args) < 3
    ):
        return None
    terms = [x for x in operands if x.is_data] or operands
    views = [
        x.view.scaled(-1 if call.name == "sub" and x.tensor is call.args[1] else 1)
        for x in terms
        if x.view and isinstance(x.view.source, int) and x.tensor.shape == shape
    ]
    return max(views, key=lambda view: view.source)._replace(summed=True) if views else None


def _view(
    call: Call, operands: Sequence[Operand], result: Tensor, index: int | None
) -> WeightView | None:
    if view := last_output(call, operands, result.shape):
        return view
    first, *others = sorted(operands, key=lambda x: x.view is None)
    if first.view is None or any(x.is_data or x.is_fixed for x in others):
        return None
    return followed(call, first.tensor, first.view, result, index)
