"""The rule of a convolution, which is a dense layer on patches of its input."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.jacobians.rules import LayerCall, LayerRule, WeightLayout
from bnncore.typing import A, Array

_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def patches(
    x: A,
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> A:
    """Gather what a convolution's flattened kernel multiplies at each position.

    Parameters
    ----------
    x
        The input ``(..., channels, *space)``.
    kernel, stride, dilation
        The kernel's size, its step, and the distance between its entries, along each axis of space.
    padding
        The number of zeros before and after the input along each axis of space.

    Returns
    -------
    An array ``(..., positions, channels * prod(kernel))``.

    Examples
    --------
    >>> import numpy as np
    >>> patches(np.array([[1, 2, 3]]), [2], [1], [1], [(1, 0)]).tolist()
    [[0, 1], [1, 2], [2, 3]]
    """
    ops, first = backend_of(x), x.ndim - len(kernel)
    xp, device = ops.xp, ops.device(x)
    for axis, sides in enumerate(padding, first):
        if any(sides):
            shapes = ((*x.shape[:axis], side, *x.shape[axis + 1 :]) for side in sides)
            before, after = (xp.zeros(shape, dtype=x.dtype, device=device) for shape in shapes)
            x = xp.concat([before, x, after], axis=axis)
    # In a flattened channel, an entry's index is its patch's corner plus its offset in the patch.
    corners = offsets = xp.arange(1, device=device)
    for length, size, step, gap in zip(x.shape[first:], kernel, stride, dilation, strict=True):
        starts = xp.arange(0, length - gap * (size - 1), step, device=device)
        entries = xp.arange(0, gap * size, gap, device=device)
        corners = xp.reshape(corners[:, None] * length + starts, (-1,))
        offsets = xp.reshape(offsets[:, None] * length + entries, (-1,))
    (*leading, channels), positions, size = x.shape[:first], corners.shape[0], offsets.shape[0]
    planes = xp.reshape(x, (math.prod(x.shape[:first]), math.prod(x.shape[first:])))
    found = xp.take(planes, xp.reshape(corners[:, None] + offsets, (-1,)), axis=1)
    found = xp.reshape(found, (math.prod(leading), channels, positions, size))
    return xp.reshape(xp.permute_dims(found, (0, 2, 1, 3)), (*leading, positions, channels * size))


def _per_axis(value: int | Sequence[int], count: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (int(value),)
    return values * (count // len(values))


class ConvolutionRule(LayerRule):
    """A convolution with its channels first, a weight ``(out, in, *kernel)`` and one group."""

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "conv1d": _ARGUMENTS,
        "conv2d": _ARGUMENTS,
    }

    def layout(self, call: LayerCall) -> WeightLayout | None:
        if call.arguments.get("groups", 1) != 1:
            return None
        shape = tuple(call.arguments["weight"].shape)
        return WeightLayout(shape, feature_axes=(1 - len(shape),))

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        arguments, kernel = call.arguments, layout.shape[2:]
        stride = _per_axis(arguments.get("stride", 1), len(kernel))
        dilation = _per_axis(arguments.get("dilation", 1), len(kernel))
        padding = arguments.get("padding", 0)
        if not isinstance(padding, str):
            sides = [(side, side) for side in _per_axis(padding, len(kernel))]
        elif padding == "same":
            totals = (gap * (size - 1) for size, gap in zip(kernel, dilation, strict=True))
            sides = [(total // 2, total - total // 2) for total in totals]
        else:
            sides = [(0, 0)] * len(kernel)
        x: Array = arguments["input"]
        return patches(x, kernel, stride, dilation, sides)
