"""Small batches joined into larger ones, since every batch has a cost that no row of it causes."""

from collections.abc import Iterable, Iterator, Sequence

from bnncore.errors import BnnError
from bnncore.maths.linalg import concat
from bnncore.networks.stream import split_batch
from bnncore.networks.tap import Tap
from bnncore.typing import Array


def _arrays(tap: Tap, batch: object) -> list[Array]:
    """A batch's inputs, targets and any weights, if each is one array of rows. Otherwise none."""
    try:
        items = zip(split_batch(batch), ("inputs", "targets", "sample_weight"), strict=True)
        arrays = [tap.convert(item, name) for item, name in items if item is not None]
    except BnnError:  # it is raised again in the batch's turn
        return []
    rows = {tuple(getattr(x, "shape", ())[:1]) for x in arrays}
    return arrays if len(rows) == 1 and () not in rows else []


def in_groups(tap: Tap, batches: Iterable[object], most: int) -> Iterator[Sequence[object]]:
    """The batches in their order, in groups that can be joined into at `most` so many rows.

    The first stays alone, because a tap's most costly checks are made on it.
    """
    group, form, rows = list[object](), None, 0
    for index, batch in enumerate(batches):
        arrays = _arrays(tap, batch) if index and most else []
        count, own = arrays[0].shape[0] if arrays else 0, [(x.shape[1:], x.dtype) for x in arrays]
        if group and (own != form or rows + count > most):
            yield group
            group, rows = [], 0
        if not arrays or (not group and 2 * count > most):
            yield [batch]
        else:
            group.append([tap.copy(x) for x in arrays])  # a loader may fill its buffers again
            form, rows = own, rows + count
    if group:
        yield group


def joined(group: Sequence[object]) -> list[Array]:
    """One batch with all the rows of a group."""
    columns = zip(*map(split_batch, group), strict=True)
    return [concat(column, axis=0) for column in columns if column[0] is not None]
