"""Formulas of single entries, and their evaluation in blocks that stay in the cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Formula(NamedTuple):
    """Some `values` of arrays, and their `slopes` in closed form.

    `slopes` takes the arrays and then the values. For each array in turn, it yields the derivative
    of each value. Both are written so that autodiff can go through them. A formula may sum its
    values over the entries, and its slopes are then still those of each entry.
    """

    values: Callable[..., tuple[Any, ...]]
    slopes: Callable[..., Iterator[tuple[Any, ...]]]


def in_blocks(
    xp: Any, function: Callable[..., Sequence[Any]], arrays: Sequence[Any], size: int
) -> tuple[Any, ...]:
    """``function(*arrays)`` on `size` entries at a time, for a library that writes in place."""
    if all(math.prod(x.shape) <= 2 * size for x in arrays):
        return tuple(function(*arrays))
    shape, results, totals = xp.broadcast_arrays(*arrays)[0].shape, list[Any](), []
    flat = [xp.reshape(xp.broadcast_to(x, shape), (-1,)) if x.ndim else x for x in arrays]
    for start in range(0, count := math.prod(shape), size):
        some = slice(start, start + size)
        found = function(*(x[some] if x.ndim else x for x in flat))
        if found[0].ndim == 0:
            totals.append(found)
            continue
        results = results or [xp.empty(count, dtype=x.dtype, device=x.device) for x in found]
        for result, x in zip(results, found, strict=True):
            result[some] = x
    if totals:
        return tuple(xp.sum(xp.stack(own)) for own in zip(*totals, strict=True))
    return tuple(xp.reshape(x, shape) for x in results)
