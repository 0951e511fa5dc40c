"""The limit on dense arrays, and the chunks that keep temporaries small."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import check_number
from bnncore.backend.registry import is_symbolic
from bnncore.errors import TooLargeError
from bnncore.typing import Array

CHUNK = 2**22
"""The number of entries in a temporary array. It is enough for BLAS to run at full speed."""

_limit = 8 * 2**30


def set_memory_limit(size: float) -> int:
    """Set the size of the largest dense array that bnncore may make.

    The limit holds for the whole process and starts at 8 GiB. A call that would exceed it raises
    a `TooLargeError` before it allocates the array.

    Parameters
    ----------
    size
        The new limit, in bytes.

    Returns
    -------
    The previous limit, in bytes.

    Examples
    --------
    >>> previous = set_memory_limit(2**30)
    >>> set_memory_limit(previous)
    1073741824
    """
    global _limit
    previous, _limit = _limit, int(check_number("size", size, above=0))
    return previous


def entries(shape: Sequence[int]) -> int:
    """The product of some lengths. As they may be for a lazy array, it is None if any is."""
    return cast("int", None) if any(own is None for own in shape) else math.prod(shape)


def _entry_bytes(like: Array) -> int:
    return 8 if like.dtype == backend_of(like).xp.float64 else 4


def capacity(like: Array) -> int:
    """The largest number of entries that the limit allows in an array of `like`'s dtype."""
    return _limit // _entry_bytes(like)


def reserve(what: str, shape: tuple[int, ...], like: Array, advice: str, least: int = 1) -> None:
    """Refuse, before it is allocated, an array of `like`'s dtype that would exceed the limit.

    `what` and `advice` each start a sentence. The advice still needs `least` rows, so it is left
    out if fewer would fit. A shape that a tracer has left open is never refused.
    """
    count, room = entries(shape), capacity(like)
    if is_symbolic(count) or count <= room:
        return
    size = count * _entry_bytes(like)
    square = len(shape) == 2 and shape[0] == shape[1]
    most = math.isqrt(room) if square else room * shape[0] // count
    fits = (most, most) if square else (most, *shape[1:])
    remedy = f"{advice}, or raise" if advice and most >= least else "Raise"
    raise TooLargeError(
        f"{what} would be a {shape} array of {size / 2**30:.3g} GiB, over the limit of "
        f"{_limit / 2**30:.3g} GiB, in which {fits if most else 'not even one row'} would fit. "
        f"{remedy} the limit with bnncore.set_memory_limit({size})."
    )


def chunks(count: int, width: int, entries: int = CHUNK) -> Iterator[slice]:
    """Cut `count` rows of `width` entries into slices of nearly equal length.

    If there are no rows, there is one empty slice. A program for any size cannot have a number of
    slices that depends on it, so a size that a tracer has left open also gives one slice.
    """
    if is_symbolic(count) or is_symbolic(width):
        yield slice(0, None if is_symbolic(count) else count)  # torch.compile would fix the end
        return
    pieces = max(1, -(-count // max(1, entries // max(1, width))))
    step = max(1, -(-count // pieces))
    for start in range(0, max(1, count), step):
        yield slice(start, min(start + step, count))


def short_runs(count: int, like: Array) -> list[slice]:
    """Slices of rows for a sum. A narrow matrix product adds one by one, and loses a long sum."""
    is_narrow = like.dtype == backend_of(like).xp.float32
    return list(chunks(count, 1, 2**15)) if is_narrow else [slice(None)]
