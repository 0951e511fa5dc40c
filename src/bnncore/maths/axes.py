"""Rearranging arrays whose first axis holds the rows, and whose middle axes hold positions."""

import math
from collections.abc import Callable

from bnncore.backend import backend_of
from bnncore.backend.memory import chunks
from bnncore.backend.registry import is_symbolic
from bnncore.typing import A, Array

_RUN = 128


def move_axis(x: A, source: int, destination: int) -> A:
    """`x` with one axis in another place. It is `x` itself if the places are the same."""
    source, destination = source % x.ndim, destination % x.ndim
    if source == destination:
        return x
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return backend_of(x).xp.permute_dims(x, tuple(order))


def with_axes(x: A, count: int) -> A:
    """`x` with axes of length 1 at its end, so that it has `count` axes."""
    if x.ndim >= count:
        return x
    return backend_of(x).xp.reshape(x, (*x.shape, *[1] * (count - x.ndim)))


def by_rows(function: Callable[..., A], *arrays: A) -> A:
    """A `function` that keeps rows apart, on few at a time if its temporaries then stay cached."""
    ops, shape = backend_of(arrays[0]), arrays[0].shape
    entries = 4 * ops._block(arrays[0])
    if not ops.readable(arrays[0]) or math.prod(shape) <= 4 * entries:
        return function(*arrays)
    # The gradient of each slice would be as large as the whole.
    if any(ops.differentiable(lambda _: False, lambda _: True, x) for x in arrays):
        return function(*arrays)
    slices = chunks(shape[0], math.prod(shape[1:]), entries)
    return ops.xp.concat([function(*(x[rows, ...] for x in arrays)) for rows in slices], axis=0)


def sum_by_row(x: A) -> A:
    """Sum over all axes but the first: ``(n, ...)`` to ``(n,)``."""
    return x if x.ndim < 2 else backend_of(x).xp.sum(x, axis=tuple(range(1, x.ndim)))


def sum_first(x: A) -> A:
    """Sum over the first axis, in runs. NumPy adds one by one there, and loses a long sum."""
    xp, (count, *rest) = backend_of(x).xp, x.shape
    if is_symbolic(count) or count < 4 * _RUN:
        return xp.sum(x, axis=0)
    runs = xp.reshape(x[count % _RUN :, ...], (_RUN, count // _RUN, *rest))
    return sum_first(xp.sum(runs, axis=0)) + xp.sum(x[: count % _RUN, ...], axis=0)


def mean_first(x: A) -> A:
    """The mean over the first axis, by `sum_first`."""
    return sum_first(x) / x.shape[0]


def row_weights(weight: Array) -> Array:
    """What each row weighs, ``(n,)``: the mean of those of its weights ``(n, ...)`` above 0."""
    if weight.ndim == 1:
        return weight
    xp = backend_of(weight).xp
    count = sum_by_row(xp.astype(weight > 0, weight.dtype))
    return sum_by_row(weight) / xp.where(count > 0, count, xp.ones_like(count))
