"""Reading a table without losing digits, and matching its columns by name."""

from typing import Generic, NamedTuple, TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, column_names
from bnncore.backend.transfer import float64_beside
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.maths.linalg import epsilon
from bnncore.typing import A, ArrayLike

# The relative spread that a few roundings give one number. float32 has no digits to spare.
SINGLE_ROUNDING, DOUBLE_ROUNDING = 4 * 2.0**-23, 32 * 2.0**-52

_Names: TypeAlias = tuple[str, ...] | None


def _checked_matrix(call: Call[A], name: str, x: A | None, width: int | None) -> A:
    if x is not None and x.ndim == 1 and width in (None, 1):
        return call.finite(name, x[:, None])
    if x is None or x.ndim != 2 or x.shape[1] == 0 or width not in (None, x.shape[1]):
        raise ShapeError(
            f"{name} must have shape (rows, {width or 'columns'}), but has "
            f"{None if x is None else tuple(x.shape)}."
        )
    return call.finite(name, x)


def column_order(name: str, found: _Names, fitted: _Names) -> list[int]:
    """The positions of the fitted columns among those found, or [] if they need not move."""
    if found is None or fitted is None or found == fitted:
        return []
    positions = {column: index for index, column in enumerate(found)}
    if len(positions) != len(found) or sorted(found) != sorted(fitted):
        raise InvalidValueError(
            f"{name} has the columns {found}, but was fitted with {fitted}. Columns are matched by "
            "name; pass an array to match them by position."
        )
    return [positions[column] for column in fitted]


class Table(NamedTuple, Generic[A]):
    """The checked values ``head + tail``, with all the digits that they came with.

    Only integers have a `tail`, which is the part that their floating `head` cannot hold.
    `rounding` has, for each column, the relative spread that rounding alone would give it.
    """

    head: A
    tail: A | None
    rounding: list[float]

    @classmethod
    def read(
        cls,
        call: Call[A],
        name: str,
        given: ArrayLike[A],
        narrowed: A,
        width: int | None,
        fitted: _Names = None,
    ) -> "Table[A]":
        """Read the caller's argument `given`, which `accept` has turned into `narrowed`."""
        ops, xp = call.ops, call.xp
        order = column_order(name, column_names(given), fitted)
        head, tail = _checked_matrix(call, name, narrowed, width), None
        exact = ops.plain(given, name)
        exact = exact[:, None] if exact.ndim == 1 else exact
        rounding = DOUBLE_ROUNDING if exact.dtype == xp.float64 else SINGLE_ROUNDING
        if exact.dtype == xp.float64:
            head = exact
        elif xp.isdtype(exact.dtype, ("integral", "bool")):
            rounding = 0.0
            if exact.dtype in (xp.int32, xp.uint32, xp.int64, xp.uint64):
                head, tail = _split_integers(exact, head)
        roundings = [rounding] * head.shape[1]
        if hasattr(given, "columns") and hasattr(given, "dtypes"):  # a dtype per column
            kinds = [str(dtype).lower() for dtype in given.dtypes]
            roundings = [
                SINGLE_ROUNDING if "float32" in kind else 0.0 if "int" in kind else rounding
                for kind in kinds
            ]
        if not order:
            return cls(head, tail, roundings)
        index = xp.asarray(order, device=ops.device(head))
        head = xp.take(head, index, axis=1)
        tail = None if tail is None else xp.take(tail, index, axis=1)
        return cls(head, tail, [roundings[column] for column in order])

    def minus(self, origin: A) -> A:
        """Subtract an `origin` that is near the values, in the dtype of `head`."""
        shifted = self.head - backend_of(origin).xp.astype(origin, self.head.dtype)
        return shifted if self.tail is None else shifted + self.tail


def _split_integers(integers: A, narrowed: A) -> tuple[A, A]:
    """Two floating arrays whose sum is `integers`, in float64 if the device has it."""
    xp, wide = backend_of(integers).xp, float64_beside(integers)
    dtype = narrowed.dtype if wide is None else wide
    rounded = xp.astype(integers, dtype)
    # A step towards 0 keeps the head within the integers' range, and an unsigned tail above 0.
    head = xp.astype(rounded * (1 - epsilon(rounded)), integers.dtype)
    return xp.astype(head, dtype), xp.astype(integers - head, dtype)


def read_training_data(
    x: ArrayLike[A],
    y: ArrayLike[A],
    like: A | None,
    widths: tuple[int | None, int | None],
    names: tuple[_Names, _Names] = (None, None),
) -> tuple[Table[A], Table[A], A]:
    """Read `x` and `y` without their gradients. The third result is `y` in the model's dtype."""
    call, narrowed = accept(x=x, y=y, like=like)
    tables = [
        Table.read(call, *parts)
        for parts in zip(("x", "y"), (x, y), narrowed, widths, names, strict=True)
    ]
    inputs, targets = (table._replace(head=call.ops.constant(table.head)) for table in tables)
    rows = inputs.head.shape[0], targets.head.shape[0]
    if rows[0] != rows[1] or rows[0] == 0:
        raise ShapeError(
            f"x has {rows[0]} rows and y has {rows[1]}, but they need the same number of rows, "
            "and at least one."
        )
    return inputs, targets, narrowed[1]
