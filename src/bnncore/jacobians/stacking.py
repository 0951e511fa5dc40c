"""Joining the Jacobians of rows that went through a model one at a time."""

from collections.abc import Sequence
from typing import TypeAlias, cast

from bnncore.backend import backend_of
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.grouped import GroupedJacobian
from bnncore.jacobians.indexed import IndexedJacobian
from bnncore.jacobians.tied import TiedJacobian, add_jacobians
from bnncore.maths.linalg import concat
from bnncore.typing import Array

_Use: TypeAlias = FactoredJacobian | IndexedJacobian


def stack_rows(rows: Sequence[Jacobian]) -> Jacobian:
    """Join Jacobians ``(1, c, d)`` into one ``(n, c, d)``, which is factored if all of them are.

    The rows may differ in their number of positions.
    """
    if grouped := _grouped(rows):
        means = stack_rows([row.mean for row in grouped])
        return GroupedJacobian(
            _filled([row.inputs for row in grouped], 1), cast(FactoredJacobian, means)
        )
    uses = [_uses(row) for row in rows]
    shape = rows[0].weight_shape
    if shape is None or not all(uses):
        return DenseJacobian(concat([row.dense() for row in rows], axis=0))
    # A row that did not reach some use has no positions in it.
    examples = {way: own for row in uses for way, own in row.items() if own.g.shape[2]} or uses[0]
    stacks = [
        (_stacked([row.get(way) or _unreached(own) for row in uses]), way[1])
        for way, own in examples.items()
    ]
    return add_jacobians(stacks, shape)


def _grouped(rows: Sequence[Jacobian]) -> list[GroupedJacobian]:
    """The rows, if they are all those of a grouped layer, which some may not have reached."""
    example, found = next((row for row in rows if isinstance(row, GroupedJacobian)), None), []
    for row in rows:
        if isinstance(row, GroupedJacobian):
            found.append(row)
        elif example and isinstance(row, FactoredJacobian) and row.g.shape[2] == 0:
            found.append(GroupedJacobian(example.inputs[:, :0, ...], row))
    return found if len(found) == len(rows) else []


def _uses(row: Jacobian) -> dict[tuple[type, bool], _Use]:
    """A row's terms, by their class and whether they are transposed. A dense row has none."""
    tied = TiedJacobian.of(row)
    terms = tied.terms if isinstance(tied, TiedJacobian) else ()
    uses = {(type(own), transposed): own for own, transposed in terms}
    return uses if len(uses) == len(terms) else {}


def _unreached(row: _Use) -> _Use:
    g = row.g[:, :, :0, :]
    if isinstance(row, FactoredJacobian):
        return FactoredJacobian(row.a[:, :0, :], g)
    return IndexedJacobian(row.indices[:, :0], g, row.entries, row.used[:, :0])


def _stacked(rows: Sequence[_Use]) -> _Use:
    """Rows that are all of one class."""
    g = _filled([row.g for row in rows], 2)
    if tables := [row for row in rows if isinstance(row, IndexedJacobian)]:
        indices = _filled([row.indices for row in tables], 1)
        return IndexedJacobian(indices, g, tables[0].entries, _filled([x.used for x in tables], 1))
    ops, counts = backend_of(g), [row.g.shape[2] for row in rows]
    positions = ops.xp.asarray(counts, dtype=g.dtype, device=ops.device(g))
    return FactoredJacobian(_filled([row.a for row in rows], 1), g, positions)


def _filled(rows: Sequence[Array], axis: int) -> Array:
    """The rows in one array, with the shorter ones filled up with zeros along an `axis`."""
    ops, longest = backend_of(rows[0]), max(x.shape[axis] for x in rows)

    def filled(x: Array) -> Array:
        shape = (*x.shape[:axis], longest - x.shape[axis], *x.shape[axis + 1 :])
        zeros = ops.xp.zeros(shape, dtype=x.dtype, device=ops.device(x))
        return ops.xp.concat([x, zeros], axis=axis)

    return ops.xp.concat([filled(x) for x in rows], axis=0)
