"""The limit on dense arrays, and the chunks that keep temporaries small."""

import math
from collections.abc import Iterator

from bnncore.arrays.inputs import check_number
from bnncore.backend import backend_of
from bnncore.errors import TooLargeError
from bnncore.typing import Array

CHUNK = 2**22
"""The entries in a temporary array: enough for BLAS to run at full speed."""

_limit = 8 * 2**30


def set_memory_limit(size: float) -> int:
    """Set the largest dense array that may be made, in bytes, and return the old limit.

    The limit holds for the whole process and starts at 8 GiB. Passing it is a `TooLargeError`.
    """
    global _limit
    previous, _limit = _limit, int(check_number("size", size, above=0))
    return previous


def _entry_bytes(like: Array) -> int:
    return 8 if like.dtype == backend_of(like).xp.float64 else 4


def capacity(like: Array) -> int:
    """The most entries that the limit allows an array with the dtype of `like`."""
    return _limit // _entry_bytes(like)


def reserve(what: str, shape: tuple[int, ...], like: Array, advice: str, least: int = 1) -> None:
    """Refuse, before it is allocated, an array that would pass the limit.

    Following the `advice` leaves at least `least` rows, so it is not given if fewer would fit.
    """
    entries, room = math.prod(shape), capacity(like)
    if entries <= room:
        return
    size = entries * _entry_bytes(like)
    square = len(shape) == 2 and shape[0] == shape[1]
    most = math.isqrt(room) if square else room * shape[0] // entries
    fits = (most, most) if square else (most, *shape[1:])
    remedy = f"{advice}, or raise" if advice and most >= least else "Raise"
    raise TooLargeError(
        f"{what} would be a {shape} array of {size / 2**30:.3g} GiB, over the limit of "
        f"{_limit / 2**30:.3g} GiB, in which {fits if most else 'not even one row'} would fit. "
        f"{remedy} the limit with bnncore.set_memory_limit({size})."
    )


def chunks(count: int, width: int, entries: int = CHUNK) -> Iterator[slice]:
    """Cut `count` rows of `width` entries into near-equal slices; no rows give one empty slice."""
    pieces = max(1, -(-count // max(1, entries // max(1, width))))
    step = max(1, -(-count // pieces))
    for start in range(0, max(1, count), step):
        yield slice(start, min(start + step, count))
