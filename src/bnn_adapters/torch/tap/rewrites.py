"""Calls that hide a layer, and are run as simpler calls which the recorder sees."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.tap.calls import Call, in_place_of
from bnn_adapters.torch.tap.origins import Operand


def _attention(call: Call, operands: Sequence[Operand], mode: TorchFunctionMode) -> object:
    """Run torch's own multi-head attention, with three separate projections."""
    func, (query, key, *rest) = call.func, call.args
    # Left as it is, the function would hand itself back to the mode.
    names = func.__globals__ | {"has_torch_function": lambda _: False}
    body = FunctionType(func.__code__, names, None, func.__defaults__, func.__closure__)
    with in_place_of(call), mode:
        # It projects in one product whichever of its arguments are the same object.
        return body(query, cast(Tensor, key)[...], *rest, **call.kwargs)


def _lookup(call: Call, operands: Sequence[Operand], mode: TorchFunctionMode) -> Tensor | None:
    """Run ``table[indices]`` as an embedding, and decline any other indexing."""
    table, indices = operands[0].tensor, operands[-1].tensor
    *axis, last = call.args[1:] or [None]
    if not operands[0].is_parameter or last is not indices or axis not in ([], [0]):
        return None
    if indices.dtype not in (torch.int32, torch.int64) or not (table.ndim and indices.ndim):
        return None
    with in_place_of(call), mode:
        indices = torch.where(indices < 0, indices + len(table), indices).to(table.device)
        matrix = table if table.ndim == 2 else table.reshape(len(table), -1)
        return functional.embedding(indices, matrix).view(*indices.shape, *table.shape[1:])


REWRITES: Mapping[str, Callable[[Call, Sequence[Operand], TorchFunctionMode], object]] = {
    "multi_head_attention_forward": _attention,
    "getitem": _lookup,
    "index_select": _lookup,
}
"""By the call's name, what gives its result, or None if it declines."""
