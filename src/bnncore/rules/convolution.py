"""The rules of convolutions, which are dense layers on patches of their input."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

from bnncore.backend import backend_of
from bnncore.rules.base import LayerCall, LayerRule, WeightLayout
from bnncore.typing import A, Array

_MOST_SLICES = 8  # slices copy faster than indices gather, but each is an operation to compile


class _Window(NamedTuple):
    """Along one axis, entry ``j`` of a kernel sees ``x[starts[j] : starts[j] + span : step]``."""

    starts: range
    span: int
    step: int

    def seen(self, x: A, axis: int) -> A:
        """What the entries see along an `axis` after the first, stacked on a new second axis."""
        ops, (starts, span, step) = backend_of(x), self
        xp, before = ops.xp, [slice(None)] * axis
        if span > 0 and len(starts) <= _MOST_SLICES:
            return xp.stack([x[(*before, slice(j, j + span, step), ...)] for j in starts], axis=1)
        arange = partial(xp.arange, device=ops.device(x))
        index = arange(starts.start, starts.stop, starts.step)[:, None] + arange(0, span, step)
        lines = xp.reshape(x, (math.prod(x.shape[:axis]), *x.shape[axis:]))
        found = xp.take(lines, xp.reshape(index, (-1,)), axis=1)
        found = xp.reshape(found, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
        return xp.permute_dims(found, (0, axis, *range(1, axis), *range(axis + 1, found.ndim)))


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
    x, windows = _padded(x, padding), []
    lengths = x.shape[x.ndim - len(kernel) :]
    for length, size, step, gap in zip(lengths, kernel, stride, dilation, strict=True):
        windows.append(_Window(range(0, gap * size, gap), max(0, length - gap * (size - 1)), step))
    return _gathered(x, windows)


def _padded(x: A, padding: Sequence[tuple[int, int]]) -> A:
    ops = backend_of(x)
    zeros = partial(ops.xp.zeros, dtype=x.dtype, device=ops.device(x))
    for axis, sides in enumerate(padding, x.ndim - len(padding)):
        if any(sides):
            before, after = (zeros((*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in sides)
            x = ops.xp.concat([before, x, after], axis=axis)
    return x


def _gathered(x: A, windows: Sequence[_Window]) -> A:
    """The patches of `x`, given the kernel's window along each axis of space.

    The features are laid outermost in memory, so that whole lines of `x` are copied at a time.
    """
    xp, count = backend_of(x).xp, len(windows)
    *leading, channels = x.shape[: x.ndim - count]
    x = xp.reshape(x, (math.prod(leading), channels, *x.shape[x.ndim - count :]))
    x = xp.permute_dims(x, (1, 0, *range(2, x.ndim)))
    for window in reversed(windows):  # each new axis brings the next one to the same place
        x = window.seen(x, count + 1)
    width, positions = math.prod(x.shape[: count + 1]), math.prod(x.shape[count + 2 :])
    x = xp.reshape(x, (width, *leading, positions))
    return xp.permute_dims(x, (*range(1, x.ndim), 0))


def _per_axis(call: LayerCall, name: str, default: int) -> tuple[int, ...]:
    """An argument that is one number, or one for each axis of space."""
    value = call.arguments.get(name, default)
    values = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),)
    return values * (len(call.arguments["weight"].shape[2:]) // len(values))


class ConvolutionRule(LayerRule):
    """A convolution with its channels first and a weight ``(out, in / groups, *kernel)``."""

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {
        f"conv{axes}d": ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
        for axes in (1, 2, 3)
    }

    def layout(self, call: LayerCall) -> WeightLayout | None:
        shape, groups = tuple(call.arguments["weight"].shape), int(call.arguments.get("groups", 1))
        return WeightLayout(shape, feature_axes=(1 - len(shape),), groups=groups)

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        kernel, dilation = layout.shape[2:], _per_axis(call, "dilation", 1)
        padding = call.arguments.get("padding")
        if not isinstance(padding, str):
            sides = [(side, side) for side in _per_axis(call, "padding", 0)]
        elif padding == "same":
            totals = (gap * (size - 1) for size, gap in zip(kernel, dilation, strict=True))
            sides = [(total // 2, total - total // 2) for total in totals]
        else:
            sides = [(0, 0)] * len(kernel)
        x: Array = call.arguments["input"]
        return patches(x, kernel, _per_axis(call, "stride", 1), dilation, sides)


class TransposedConvolutionRule(LayerRule):
    """A transposed convolution, whose weight is ``(in, out / groups, *kernel)``.

    Its positions are those of the output. An entry of the kernel that reaches a position from no
    entry of the input multiplies 0 there.
    """

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {
        f"conv_transpose{axes}d": (
            *("input", "weight", "bias", "stride", "padding"),
            *("output_padding", "groups", "dilation"),
        )
        for axes in (1, 2, 3)
    }

    def layout(self, call: LayerCall) -> WeightLayout | None:
        shape, groups = tuple(call.arguments["weight"].shape), int(call.arguments.get("groups", 1))
        split = groups, shape[0] // groups, shape[1], math.prod(shape[2:])
        return WeightLayout(shape, "matrix", (1 - len(shape),), split, groups)

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        x, kernel, windows = call.arguments["input"], layout.shape[2:], []
        ops, x = backend_of(x), _padded(x, [(0, 1)] * len(kernel))
        for axis, size, step, gap, crop, extra in zip(
            range(x.ndim - len(kernel), x.ndim),
            kernel,
            _per_axis(call, "stride", 1),
            _per_axis(call, "dilation", 1),
            _per_axis(call, "padding", 0),
            _per_axis(call, "output_padding", 0),
            strict=True,
        ):
            # Entry i of the input reaches the position i step + j gap - crop through entry j.
            zero, width = x.shape[axis] - 1, gap * (size - 1)
            last = (zero - 1) * step
            span = last + width + 1 + extra - 2 * crop
            reach = ops.xp.arange(crop - width, crop + span, device=ops.device(x))
            hit = (reach % step == 0) & (reach >= 0) & (reach <= last)
            places = ops.xp.where(hit, reach // step, ops.xp.full_like(reach, zero))
            x = ops.xp.take(x, places, axis=axis)
            windows.append(_Window(range(width, -1, -gap), span, 1))
        found: Array = _gathered(x, windows)
        return found
