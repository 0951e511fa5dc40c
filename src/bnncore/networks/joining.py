"""Small batches joined into larger ones, since every batch has a cost that no row of it causes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from bnncore.errors import BnnError
from bnncore.maths.linalg import concat
from bnncore.networks.stream import Batch, read_batch
from bnncore.networks.tap import Tap
from bnncore.typing import Array

_MOST_BATCHES = 16  # more would gain little, and a tap's estimate of the memory may be low


def _joinable(tap: Tap, batch: object, source: object, outputs: int) -> tuple[list[Array], int]:
    """A batch's inputs, targets and any weights as arrays of rows, and the most rows to join."""
    try:
        if tap._unpack or not (most := tap.rows_at_once(source, Batch.of(batch).inputs, outputs)):
            return [], 0
        arrays = [item for item in read_batch(tap, batch)[:3] if item is not None]
    except BnnError:  # it is raised again in the batch's turn
        return [], 0
    rows = {tuple(getattr(x, "shape", ())[:1]) for x in arrays}
    return (arrays, most) if len(rows) == 1 and () not in rows else ([], 0)


def in_groups(
    tap: Tap, batches: Iterable[object], source: object, outputs: int
) -> Iterator[Sequence[object]]:
    """The `batches` of a `source` in their order, in groups that the tap lets be joined.

    The first stays alone, because a tap's most costly checks are made on it.
    """
    group, form, rows = list[object](), None, 0
    for index, batch in enumerate(batches):
        arrays, most = _joinable(tap, batch, source, outputs) if index else ([], 0)
        count, own = arrays[0].shape[0] if arrays else 0, [(x.shape[1:], x.dtype) for x in arrays]
        if group and (own != form or rows + count > most or len(group) == _MOST_BATCHES):
            yield group
            group, rows = [], 0
        if not most or (not group and 2 * count > most):
            yield [batch]
        else:
            group.append(Batch(*cast(Any, arrays)))
            form, rows = own, rows + count
    if group:
        yield group


def joined(group: Sequence[object]) -> Batch:
    """One batch with all the rows of a group."""
    columns = zip(*(Batch.of(batch)[:3] for batch in group), strict=True)
    return Batch(*(concat(column, axis=0) for column in columns if column[0] is not None))
