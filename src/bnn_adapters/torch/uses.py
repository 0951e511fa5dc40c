"""Calls that use a weight in a way whose Jacobian has factors: linear maps and norms."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from bnn_adapters.torch.primitives import widened

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
MAPS: dict[Any, tuple[str, ...]] = {
    functional.linear: _CONVOLUTION[:3],
    functional.conv1d: _CONVOLUTION,
    functional.conv2d: _CONVOLUTION,
}
_CHANNELS_FIRST = (functional.batch_norm, functional.group_norm, functional.instance_norm)
SIGNATURES = MAPS | {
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

    @classmethod
    def run(
        cls, func: Any, arguments: dict[str, Any], weight: str | None, bias: str | None
    ) -> "Use":
        """Make the call. It saves for the backward pass what it always does, as a checkpoint
        requires when it runs the call again."""
        x = arguments["input"].clone()  # the model may go on to change it in place
        if arguments["input"].is_contiguous():  # otherwise the copy could take another kernel
            arguments = arguments | {"input": x}
        output = func(**arguments)
        inputs, channel, features = (_map if func in MAPS else _norm)(func, arguments, x)
        term = output.new_zeros((), requires_grad=True).expand(output.shape)
        output = output + term
        return cls(
            weight, bias, func in MAPS, inputs, term, output, output._version, channel, features
        )

    def by_position(self, x: Tensor) -> Tensor:
        """Arrays like the output, stacked on a new first axis, as ``(k, positions, features)``."""
        x = x if self.channel == -1 else x.movedim(self.channel + 1, -1)
        return widened(x.reshape(len(x), self.positions, self.features))

    @property
    def positions(self) -> int:
        return self.term.numel() // self.features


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


def _map(func: Any, arguments: dict[str, Any], x: Tensor) -> tuple[Callable[[], Tensor], int, int]:
    """A linear map's `inputs`, `channel` and `features`."""
    features, _, *kernel = arguments["weight"].shape
    if not kernel:
        return lambda: widened(x).reshape(-1, x.shape[-1]), -1, features
    channel = x.ndim - len(kernel) - 1
    return lambda: _patches(widened(x), tuple(kernel), arguments), channel, features


def _norm(func: Any, arguments: dict[str, Any], x: Tensor) -> tuple[Callable[[], Tensor], int, int]:
    """A norm's `inputs`, `channel` and `features`."""
    affine = [name for name in ("weight", "bias") if arguments.get(name) is not None]
    size, channel = arguments[affine[0]].numel(), 1 if func in _CHANNELS_FIRST else -1

    def normalized() -> Tensor:
        unit = func(**arguments | dict.fromkeys(affine) | {"input": x})
        return widened(unit).movedim(channel, -1).reshape(-1, size)

    return normalized, channel, size
