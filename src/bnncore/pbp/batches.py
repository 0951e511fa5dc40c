"""The sizes of batches: they grow with the rows seen, and shrink where they overshoot."""

import math
from collections.abc import Iterator
from typing import TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.pbp.step import Belief, update
from bnncore.typing import Array, HostArray

# These set the cost of a fit. Its stability rests on the bounds in `update`, at any size.
_SMALLEST_BATCH = 4
_LARGEST_BATCH = 256
_ROWS_PER_GROWTH = 64
_STEPS_PER_RUN = 32


def _power_of_four(most: int) -> int:
    """Round down to a power of four. Batches have few sizes, as each is compiled separately."""
    return int(4 ** ((max(1, most).bit_length() - 1) // 2))


def default_batch(rows: int) -> int:
    """The largest batch size that leaves at least 16 steps in a pass, within the limits above."""
    return min(_LARGEST_BATCH, max(_SMALLEST_BATCH, _power_of_four(rows // 16)))


def schedule(seen: int, rows: int, largest: int) -> Iterator[tuple[int, int, int]]:
    """Yield ``(start, stop, batch size)`` for each stretch of rows in one pass.

    Overshoot grows with the size and with the variances, which fall as one over the rows seen. So
    the size that is worth trying grows in proportion to the rows seen.
    """
    start = 0
    while start < rows:
        allowed = 1 + (seen + start) // _ROWS_PER_GROWTH
        size = largest if allowed >= largest else _power_of_four(allowed)
        until = rows if size == largest else (min(4 * size, largest) - 1) * _ROWS_PER_GROWTH - seen
        stop = min(rows, start + size * math.ceil((until - start) / size))
        yield start, stop, size
        start = stop


def _take_rows(tables: tuple[Array, ...], index: Array) -> tuple[Array, ...]:
    xp = backend_of(index).xp
    taken = (xp.take(table, xp.reshape(index, (-1,)), axis=0) for table in tables)
    return tuple(xp.reshape(rows, (*index.shape, rows.shape[1])) for rows in taken)


def _batched(x: Array, y: Array, order: HostArray, size: int) -> tuple[Array, Array, Array]:
    """The rows in `order` as ``(steps, size, columns)``, and a mask that is 0 for padding."""
    ops, host, rows = backend_of(x), numpy(), order.shape[0]
    steps, device = math.ceil(rows / size), ops.device(x)
    # Spread the padding over the steps: a last batch of a few rows would waste its step.
    slots = host.arange(steps * size).reshape(size, steps).T
    index = ops.from_host(order[slots % rows], ops.xp.int32, device)
    mask = ops.from_host((slots < rows)[..., None].astype(float), x.dtype, device)
    x, y = ops.fused(_take_rows, (x, y), index)
    return x, y, mask


_Progress: TypeAlias = tuple[Belief, Array]
"""A belief, and the sum of the overshoots on the way to it."""


def _step(state: _Progress, rows: tuple[Array, ...]) -> tuple[_Progress, tuple[Array, ...]]:
    belief, overshoot = update(state[0], rows)
    return (belief, sum(overshoot, state[1])), ()


def _steps(belief: Belief, x: Array, y: Array, order: HostArray, size: int) -> _Progress:
    ops = backend_of(x)
    start = belief, ops.from_host(0.0, x.dtype, ops.device(x))
    return ops.scan(_step, start, _batched(x, y, order, size))[0]


def learn(belief: Belief, x: Array, y: Array, order: HostArray, size: int) -> Belief:
    """The belief after the rows in the host array `order`, at most `size` of them in a step.

    A shortened step is safe, but learns less than its rows would one by one. So a run of steps
    whose mean overshoot is above 1 is thrown away, and done again in smaller batches.
    """
    if size <= _SMALLEST_BATCH:
        return _steps(belief, x, y, order, size)[0]
    for start in range(0, order.shape[0], size * _STEPS_PER_RUN):
        run = order[start : start + size * _STEPS_PER_RUN]
        tried, overshoot = _steps(belief, x, y, run, size)
        if float(overshoot) > math.ceil(run.shape[0] / size):
            belief = learn(belief, x, y, run, _power_of_four(size - 1))
        else:
            belief = tried
    return belief
