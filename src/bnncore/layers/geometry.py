"""The geometry of a convolution, checked and with one number for each axis."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from bnncore.backend.inputs import check_integer
from bnncore.backend.pickles import stored
from bnncore.errors import ShapeError

Size: TypeAlias = int | Sequence[int]
"""One number for all axes, or one for each."""

AXIS_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}


@stored
class Geometry(NamedTuple):
    """A convolution's sizes. `zeros` are those before and after each axis of the input.

    A transposed convolution is a plain one with a mirrored kernel, over an input whose entries
    have been moved `stride` apart. Its `zeros` are those of that plain one, and may be negative.
    """

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    zeros: tuple[tuple[int, int], ...]
    output_padding: tuple[int, ...]


def _per_axis(name: str, value: Size, axes: int, least: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple | list) else [value] * axes
    if len(values) != axes:
        raise ShapeError(f"{name} must be one number or {axes}, not {value}.")
    return tuple(check_integer(name, item, least) for item in values)


def plain_geometry(
    axes: int, kernel_size: Size, stride: Size, padding: Size | str, dilation: Size
) -> Geometry:
    """Check the sizes of a convolution. `padding` may also be ``"same"`` or ``"valid"``."""
    kernel = _per_axis("kernel_size", kernel_size, axes, 1)
    steps, gaps = _per_axis("stride", stride, axes, 1), _per_axis("dilation", dilation, axes, 1)
    if not isinstance(padding, str):
        totals = [2 * size for size in _per_axis("padding", padding, axes, 0)]
    elif padding == "valid":
        totals = [0] * axes
    elif padding == "same" and max(steps) == 1:
        totals = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
    else:
        raise ShapeError(
            f'padding must be numbers, "valid", or "same" with a stride of 1, not {padding!r} '
            f"with stride={stride}."
        )
    zeros = tuple((total // 2, total - total // 2) for total in totals)
    return Geometry(kernel, steps, gaps, zeros, (0,) * axes)


def transposed_geometry(
    axes: int, kernel_size: Size, stride: Size, padding: Size, output_padding: Size, dilation: Size
) -> Geometry:
    """Check the sizes of a transposed convolution."""
    kernel, steps, gaps, _, _ = plain_geometry(axes, kernel_size, stride, 0, dilation)
    cropped = _per_axis("padding", padding, axes, 0)
    extra = _per_axis("output_padding", output_padding, axes, 0)
    zeros = []
    for size, step, gap, crop, more in zip(kernel, steps, gaps, cropped, extra, strict=True):
        if more >= max(step, gap):
            raise ShapeError(
                f"output_padding={output_padding} must be smaller than the stride or the dilation."
            )
        before = gap * (size - 1) - crop
        zeros.append((before, before + more))
    return Geometry(kernel, steps, gaps, tuple(zeros), extra)
