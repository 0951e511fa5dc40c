"""Numbers that choose an even share of any run of rows, without a random generator."""

from bnncore.backend.registry import numpy
from bnncore.typing import HostArray

_GOLDEN = (5**0.5 - 1) / 2


def golden_sequence(start: int, count: int) -> HostArray:
    """The fractional parts of `count` multiples of the golden ratio, from this `start` on."""
    return numpy().arange(start, start + count) * _GOLDEN % 1
