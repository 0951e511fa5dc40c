"""Watching where a forward pass uses the chosen parameters.

The functional calls are intercepted, not the modules. So a weight is seen wherever it is used, a
subclass that computes something else is not mistaken for its parent, and nothing is attached to
the model. An intercepted call gets detached parameters: whatever the graph still reaches was used
in some other way.
"""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.primitives import widened

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_MAPS: dict[Any, tuple[str, ...]] = {
    functional.linear: _CONVOLUTION[:3],
    functional.conv1d: _CONVOLUTION,
    functional.conv2d: _CONVOLUTION,
}
_CHANNELS_FIRST = (functional.batch_norm, functional.group_norm, functional.instance_norm)
_NORMS: dict[Any, tuple[str, ...]] = {
    norm: tuple(inspect.signature(norm).parameters)
    for norm in (*_CHANNELS_FIRST, functional.layer_norm, functional.rms_norm)
}


@dataclass
class Use:
    """One call that used a chosen weight or bias, which are named here.

    Attributes
    ----------
    is_map
        A linear map or convolution, as against the elementwise scale and shift of a norm.
    inputs
        Gives what the weight multiplies, as ``(positions, features)``.
    term
        A zero that was added to the output. Its gradient is the output's, whatever is done to
        the output in place later.
    """

    weight: str | None
    bias: str | None
    is_map: bool
    inputs: Callable[[], Tensor]
    term: Tensor
    output: Tensor
    version: int
    channel: int
    features: int

    def by_position(self, x: Tensor) -> Tensor:
        """Arrays like the output, stacked on a new first axis, as ``(k, positions, features)``."""
        x = x if self.channel == -1 else x.movedim(self.channel + 1, -1)
        return widened(x.reshape(len(x), self.positions, self.features))

    @property
    def positions(self) -> int:
        return self.term.numel() // self.features


_BY_INDEX = (
    "index",
    "gather",
    "scatter",
    "take",
    "sort",
    "topk",
    "masked_s",
    "repeat_interleave",
    "_pack",
    "_pad_packed",
)


def _rearranges(name: str, arguments: Any) -> bool:
    if name in ("__getitem__", "__setitem__"):
        index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
        if not any(isinstance(item, Tensor | list) for item in index):
            return False
    elif not name.startswith(_BY_INDEX):
        return False
    return any(isinstance(item, Tensor) and item.requires_grad for item in arguments)


def _per_axis(value: Any, count: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (count // len(values))


def _patches(x: Tensor, kernel: tuple[int, ...], arguments: Mapping[str, Any]) -> Tensor:
    """What a convolution's flattened kernel multiplies at each position."""
    rank = len(kernel)
    stride, dilation = (_per_axis(arguments.get(name, 1), rank) for name in ("stride", "dilation"))
    spans = [step * (size - 1) + 1 for size, step in zip(kernel, dilation, strict=True)]
    padding = arguments.get("padding", 0)
    if padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [(side, side) for side in _per_axis(0 if padding == "valid" else padding, rank)]
    x = functional.pad(
        x if x.ndim > rank + 1 else x[None], [side for pair in sides[::-1] for side in pair]
    )
    for axis in range(rank):
        x = x.unfold(2 + axis, spans[axis], stride[axis])[..., :: dilation[axis]]
    return x.movedim(1, rank + 1).reshape(-1, x.shape[1] * math.prod(kernel))


class Recorder(TorchFunctionMode):
    """While it is active, `uses` collects the calls that use the `watched` parameters.

    `rearranged` says that their outputs were then indexed by data, which may reorder the rows.
    """

    def __init__(self, watched: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(parameter): name for name, parameter in watched.items()}
        self.uses: list[Use] = []
        self.rearranged = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature = _MAPS.get(func) or _NORMS.get(func)
        if signature is None:
            if self.uses and not self.rearranged:
                self.rearranged = _rearranges(getattr(func, "__name__", ""), args)
            return func(*args, **(kwargs or {}))
        arguments: Any = dict(zip(signature, args, strict=False)) | (kwargs or {})
        x, weight, bias = arguments["input"], arguments.get("weight"), arguments.get("bias")
        if weight is not None and not (x.is_floating_point() or x.is_complex()):
            x = arguments["input"] = x.to(weight.dtype)  # a table of integers
        names = self.names.get(id(weight)), self.names.get(id(bias))
        if not any(names) or arguments.get("groups", 1) != 1 or (func in _MAPS and weight.ndim < 2):
            return func(**arguments)
        weight, bias = (
            p if name is None else p.detach() for p, name in zip((weight, bias), names, strict=True)
        )
        record = self._map if func in _MAPS else self._norm
        output, inputs, channel, features = record(func, arguments, x, weight, bias)
        term = output.new_zeros((), requires_grad=True).expand(output.shape)
        output = output + term
        self.uses.append(
            Use(*names, func in _MAPS, inputs, term, output, output._version, channel, features)
        )
        return output

    @staticmethod
    def _map(func: Any, arguments: dict[str, Any], x: Tensor, weight: Any, bias: Any) -> Any:
        output, kernel = (
            func(**arguments | {"weight": weight, "bias": bias}),
            tuple(weight.shape[2:]),
        )
        x = widened(x).clone()  # the model may go on to change it in place
        if not kernel:
            return output, lambda: x.reshape(-1, x.shape[-1]), -1, len(weight)
        return (
            output,
            lambda: _patches(x, kernel, arguments),
            output.ndim - len(kernel) - 1,
            len(weight),
        )

    @staticmethod
    def _norm(func: Any, arguments: dict[str, Any], x: Tensor, weight: Any, bias: Any) -> Any:
        output = unit = func(
            **arguments | {name: None for name in ("weight", "bias") if name in arguments}
        )
        like, channel = bias if weight is None else weight, 1 if func in _CHANNELS_FIRST else -1
        shape = like.shape if channel == -1 else (-1, *[1] * (x.ndim - 2))
        output = output if weight is None else output * weight.view(shape)
        output = output if bias is None else output + bias.view(shape)
        size = like.numel()
        return output, lambda: widened(unit).movedim(channel, -1).reshape(-1, size), channel, size


def reached(outputs: Tensor, parameters: Mapping[str, Tensor]) -> Collection[str]:
    """The names of those parameters that the graph of `outputs` leads to."""
    leaves, seen, pending = {id(outputs)}, set(), [outputs.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            pending += [after for after, _ in node.next_functions]
    return {name for name, parameter in parameters.items() if id(parameter) in leaves}


def gradients(
    outputs: Tensor, variables: list[Tensor], directions: Tensor, differentiable: bool
) -> list[Tensor]:
    """For `directions` ``(n, k, ...)``, each variable's ``k`` gradients on a new first axis."""
    if not variables or not outputs.requires_grad:
        return [x.new_zeros(directions.shape[1], *x.shape) for x in variables]
    passes = [
        torch.autograd.grad(
            outputs,
            variables,
            direction,
            retain_graph=True,
            create_graph=differentiable,
            allow_unused=True,
        )
        for direction in directions.to(outputs.dtype).unbind(1)
    ]
    return [
        x.new_zeros(len(passes), *x.shape)
        if column[0] is None
        else torch.stack([g.to_dense() for g in column])
        for x, column in zip(variables, zip(*passes, strict=True), strict=True)
    ]
