"""What earlier passes have shown of the places of the rows in each layer's positions."""

from collections.abc import Hashable, Sequence

from bnncore.backend.pickles import stored

RowOrders = tuple[bool, ...]
"""For each use, whether its rows are interleaved, as in ``(time, batch)``, or follow each other."""


def _in_line(a: Sequence[int], b: Sequence[int], c: Sequence[int]) -> bool:
    """Whether `c` lies on the line through the distinct points `a` and `b`."""
    if not len(a) == len(b) == len(c):
        return False
    steps = [(y - x, z - x) for x, y, z in zip(a, b, c, strict=True)]
    unit, far = next(step for step in steps if step[0])
    return all(own * far == unit * other for own, other in steps)


@stored
class KnownOrders:
    """The verdicts on passes, each known by a key for its calls and the lengths of all its axes.

    One pass may keep its rows in order only because some axis has length 1. Two that agree show how
    each axis grows with the inputs, and stand for all passes whose axes grow in the same way.
    """

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, dict[tuple[int, ...], RowOrders | None]] = {}

    def add(self, key: Hashable, lengths: tuple[int, ...], orders: RowOrders | None) -> None:
        """Note a verdict. None says that the rows could not be told apart."""
        self._verdicts[key] = {**self._verdicts.get(key, {}), lengths: orders}  # threads may read

    def find(self, key: Hashable, lengths: tuple[int, ...]) -> RowOrders | None:
        """The orders of such a pass, if they need no test."""
        verdicts = self._verdicts.get(key, {})
        if lengths in verdicts or len(verdicts) < 2 or len(set(verdicts.values())) > 1:
            return verdicts.get(lengths)
        *_, a, b = verdicts
        return verdicts[b] if _in_line(a, b, lengths) else None

    def has_failures(self) -> bool:
        return any(None in verdicts.values() for verdicts in self._verdicts.values())
