"""What the estimators for tables share: reading ``x`` and ``y``, and standardising them."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from bnncore.arrays.inputs import Call, accept, column_names
from bnncore.arrays.transfer import float64_beside, move_like
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError, NotFittedError, ShapeError
from bnncore.maths.linalg import epsilon
from bnncore.typing import Array

# The relative spread that a few roundings give one number. float32 has no digits to spare.
_SINGLE_ROUNDING, _DOUBLE_ROUNDING = 4 * 2.0**-23, 32 * 2.0**-52
# The scale of a constant target: a fraction of its value, or a fixed one for the value 0.
_CONSTANT_FRACTION, _ZERO_SCALE = 2.0**-13, 2.0**-50


def host_generator(seed: int, stream: int) -> Any:
    """Shuffles and first weights are drawn on the host, so that a seed means one fit everywhere."""
    return numpy().random.default_rng([seed, stream])


def _table(call: Call, name: str, x: Array, width: int | None) -> Array:
    if x is not None and x.ndim == 1 and width in (None, 1):
        return call.finite(name, x[:, None])
    if x is None or x.ndim != 2 or x.shape[1] == 0 or width not in (None, x.shape[1]):
        raise ShapeError(
            f"{name} must have shape (rows, {width or 'columns'}), but has "
            f"{None if x is None else tuple(x.shape)}."
        )
    return call.finite(name, x)


def _vector(values: Any, like: Array) -> Array:
    return move_like(numpy().asarray(values, dtype=float), like)


def _order(name: str, found: tuple[str, ...] | None, fitted: tuple[str, ...] | None) -> list[int]:
    """The positions of the fitted columns among those found; empty if they need not move."""
    if found is None or fitted is None or found == fitted:
        return []
    positions = {column: index for index, column in enumerate(found)}
    if len(positions) != len(found) or sorted(found) != sorted(fitted):
        raise InvalidValueError(
            f"{name} has the columns {found}, but was fitted with {fitted}. Columns are matched by "
            "name; pass an array to match them by position."
        )
    return [positions[column] for column in fitted]


class _Table(NamedTuple):
    """The checked values ``head + tail``, with all the digits that they came with.

    Only integers have a `tail`: what their floating `head` cannot hold. `rounding` has the relative
    spread that rounding alone gives each column.
    """

    head: Array
    tail: Array | None
    rounding: list[float]

    @classmethod
    def read(
        cls,
        call: Call,
        name: str,
        given: Any,
        narrowed: Array,
        width: int | None,
        fitted: tuple[str, ...] | None = None,
    ) -> "_Table":
        """`given` is the caller's argument, and `narrowed` what `accept` made of it."""
        ops, xp = call.ops, call.xp
        order = _order(name, column_names(given), fitted)
        head, tail = _table(call, name, narrowed, width), None
        exact = xp.reshape(ops.plain(given, name), head.shape)
        rounding = _DOUBLE_ROUNDING if exact.dtype == xp.float64 else _SINGLE_ROUNDING
        if exact.dtype == xp.float64:
            head = exact
        elif xp.isdtype(exact.dtype, ("integral", "bool")):
            rounding = 0.0
            if exact.dtype in (xp.int32, xp.uint32, xp.int64, xp.uint64):
                head, tail = _split(exact, head)
        roundings = [rounding] * head.shape[1]
        if hasattr(given, "columns") and hasattr(given, "dtypes"):  # each column has its own
            kinds = [str(dtype).lower() for dtype in given.dtypes]
            roundings = [
                _SINGLE_ROUNDING if "float32" in kind else 0.0 if "int" in kind else rounding
                for kind in kinds
            ]
        if not order:
            return cls(head, tail, roundings)
        index = xp.asarray(order, device=ops.device(head))
        head, tail = (None if a is None else xp.take(a, index, axis=1) for a in (head, tail))
        return cls(head, tail, [roundings[column] for column in order])

    def minus(self, origin: Array) -> Array:
        """The values less an `origin` near them, in the dtype of `head`."""
        shifted = self.head - backend_of(origin).xp.astype(origin, self.head.dtype)
        return shifted if self.tail is None else shifted + self.tail


def _split(integers: Array, narrowed: Array) -> tuple[Array, Array]:
    """Two floating arrays whose sum is `integers`, in float64 if the device has it."""
    xp, wide = backend_of(integers).xp, float64_beside(integers)
    dtype = narrowed.dtype if wide is None else wide
    rounded = xp.astype(integers, dtype)
    # A step towards 0 keeps the head within the integers' range, and an unsigned tail above 0.
    head = xp.astype(rounded * (1 - epsilon(rounded)), integers.dtype)
    return xp.astype(head, dtype), xp.astype(integers - head, dtype)


def _pair(
    x: Any, y: Any, like: Array, widths: tuple[Any, Any], names: tuple[Any, Any] = (None, None)
) -> tuple[_Table, _Table, Array]:
    """Training data, cut off from automatic differentiation, and `y` in the model's dtype."""
    call, narrowed = accept(x=x, y=y, like=like)
    tables = [
        _Table.read(call, *parts)
        for parts in zip(("x", "y"), (x, y), narrowed, widths, names, strict=True)
    ]
    inputs, targets = (table._replace(head=call.ops.constant(table.head)) for table in tables)
    rows = inputs.head.shape[0], targets.head.shape[0]
    if rows[0] != rows[1] or rows[0] == 0:
        raise ShapeError(
            f"x has {rows[0]} rows and y has {rows[1]}; both need as many, and at least one."
        )
    return inputs, targets, narrowed[1]


class _Columns(NamedTuple):
    """The standardisation of the inputs, or of the targets. `Scaling` describes the parts."""

    mean: Array
    scale: Array
    remainder: tuple[float, ...] | None
    constant: tuple[bool, ...] | None

    @classmethod
    def of(cls, table: _Table, dtype: Any) -> "_Columns":
        ops = backend_of(table.head)
        xp, origin = ops.xp, ops.xp.min(table.head, axis=0)
        shifted = table.minus(origin)
        low = xp.min(shifted, axis=0)
        width = xp.max(shifted, axis=0) - low
        # Dividing by a deviation that is rounding error would blow that error up.
        constant = width <= _vector(table.rounding, origin) * xp.abs(origin)
        width = xp.where(constant, xp.ones_like(width), width)
        unit = (shifted - low) / width  # squares of the raw values could overflow
        centre = xp.mean(unit, axis=0)
        deviation = xp.sqrt(xp.mean((unit - centre) ** 2, axis=0))
        offset = low + width * centre
        mean, remainder = xp.astype(origin + offset, dtype), None
        if table.tail is not None or origin.dtype != dtype:
            remainder = tuple(ops.to_host(origin - xp.astype(mean, origin.dtype) + offset).tolist())
        scale = xp.astype(xp.where(constant, width, width * deviation), dtype)
        flags = tuple(ops.to_host(constant).tolist())
        return cls(mean, scale, remainder, flags if any(flags) else None)

    def centred(self, table: _Table) -> Array:
        """The table less the centre, in the model's dtype. Only the difference is narrowed."""
        xp = backend_of(self.mean).xp
        centred = table.minus(self.mean)
        if self.remainder is not None:
            centred = centred - _vector(self.remainder, centred)
        if centred.dtype != self.mean.dtype:
            centred = xp.astype(centred, self.mean.dtype)
        if self.constant is None:
            return centred
        # In a constant column, the rounding of the table's dtype or of the model's is no change.
        least = _DOUBLE_ROUNDING if self.mean.dtype == xp.float64 else _SINGLE_ROUNDING
        pairs = zip(table.rounding, self.constant, strict=True)
        rounding = _vector([max(own, least) if flag else 0.0 for own, flag in pairs], centred)
        unchanged = xp.abs(centred) < rounding * xp.abs(self.mean)
        return xp.where(unchanged, xp.zeros_like(centred), centred)

    def changed(self, centred: Array) -> Array:
        """Which of the constant columns have another value in these centred rows."""
        xp = backend_of(centred).xp
        return (_vector(self.constant, centred) > 0) & xp.any(centred != 0, axis=0)


def _constant_target_scale(mean: Array) -> Array:
    """A scale that is small beside `mean`, and whose square leaves a variance room in the dtype."""
    xp = backend_of(mean).xp
    least = 2.0**13 * math.sqrt(float(xp.finfo(mean.dtype).smallest_normal))
    scale = xp.clip(xp.abs(mean) * _CONSTANT_FRACTION, least, 1 / least)
    return xp.where(mean == 0, xp.full_like(mean, _ZERO_SCALE), scale)


@record(
    static=(
        "flat",
        "columns",
        "y_columns",
        "x_remainder",
        "y_remainder",
        "x_constant",
        "y_constant",
    ),
    x_mean="d",
    x_scale="d",
    y_mean="c",
    y_scale="c",
)
class Scaling:
    """A model works on ``(x - x_mean) / x_scale`` and ``(y - y_mean) / y_scale``.

    Attributes
    ----------
    flat
        Whether ``y`` was a vector.
    columns, y_columns
        The names in a data frame ``x`` and ``y``, by which later frames are matched.
    x_remainder, y_remainder
        What the means lost in being narrowed to the model's dtype, if the data were wider.
    x_constant, y_constant
        Which columns were constant to rounding, if any was. Such an input has the scale 1, and
        such a target a scale that is small beside its value.
    """

    x_mean: Array
    x_scale: Array
    y_mean: Array
    y_scale: Array
    flat: bool = False
    columns: tuple[str, ...] | None = None
    y_columns: tuple[str, ...] | None = None
    x_remainder: tuple[float, ...] | None = None
    y_remainder: tuple[float, ...] | None = None
    x_constant: tuple[bool, ...] | None = None
    y_constant: tuple[bool, ...] | None = None

    @classmethod
    def of(cls, x: Any, y: Any, widths: tuple[int | None, int | None] = (None, None)) -> "Scaling":
        """The scaling that standardises these training data."""
        *tables, narrowed = _pair(x, y, None, widths)
        inputs, targets = (_Columns.of(table, narrowed.dtype) for table in tables)
        y_scale = targets.scale
        if targets.constant is not None:
            constant = _vector(targets.constant, y_scale) > 0
            small = _constant_target_scale(targets.mean)
            y_scale = backend_of(y_scale).xp.where(constant, small, y_scale)
        return cls(
            inputs.mean,
            inputs.scale,
            targets.mean,
            y_scale,
            flat=narrowed.ndim == 1,
            columns=column_names(x),
            y_columns=column_names(y),
            x_remainder=inputs.remainder,
            y_remainder=targets.remainder,
            x_constant=inputs.constant,
            y_constant=targets.constant,
        )

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        for side, names in ((self._x, self.columns), (self._y, self.y_columns)):
            parts = names, side.remainder, side.constant
            if any(part is not None and len(part) != side.mean.shape[0] for part in parts):
                raise ShapeError("The settings do not have one entry per column.")

    @property
    def _x(self) -> _Columns:
        return _Columns(self.x_mean, self.x_scale, self.x_remainder, self.x_constant)

    @property
    def _y(self) -> _Columns:
        return _Columns(self.y_mean, self.y_scale, self.y_remainder, self.y_constant)

    def _centred(self, x: Any, y: Any) -> tuple[Array, Array]:
        widths = self.x_mean.shape[0], self.y_mean.shape[0]
        inputs, targets, _ = _pair(x, y, self.x_mean, widths, (self.columns, self.y_columns))
        return self._x.centred(inputs), self._y.centred(targets)

    def inputs(self, x: Any) -> Array:
        """`x`, checked and standardised."""
        call, (narrowed,) = accept(x=x, like=self.x_mean)
        table = _Table.read(call, "x", x, narrowed, self.x_mean.shape[0], self.columns)
        return self._x.centred(table) / self.x_scale

    def data(self, x: Any, y: Any) -> tuple[Array, Array]:
        """`x` and `y`, checked and standardised, both with two axes."""
        inputs, targets = self._centred(x, y)
        if self.y_constant is not None and backend_of(targets).xp.any(self._y.changed(targets)):
            raise InvalidValueError(
                "y varies in a column that was constant so far, and whose scale cannot hold that. "
                "Call fit on rows in which it varies."
            )
        return inputs / self.x_scale, targets / self.y_scale

    def revised(self, x: Any, y: Any) -> "Scaling":
        """The scaling for more rows: a constant target gets its scale when it first varies.

        What a model has learnt still holds, since that target has been 0 in any scale.
        """
        if self.y_constant is None:
            return self
        ops, targets = backend_of(self.y_mean), self._centred(x, y)[1]
        changed = self._y.changed(targets)
        scale = ops.xp.where(changed, ops.xp.max(ops.xp.abs(targets), axis=0), self.y_scale)
        pairs = zip(self.y_constant, ops.to_host(changed).tolist(), strict=True)
        constant = tuple(flag and not varies for flag, varies in pairs)
        return replace(self, y_scale=scale, y_constant=constant if any(constant) else None)

    def restore(self, mean: Array, *variances: Array) -> list[Array]:
        """A mean and some variances, each ``(..., c)``, in the targets' units and shape."""
        centred = self.y_scale * mean
        if self.y_remainder is not None:
            centred = centred + _vector(self.y_remainder, self.y_mean)
        restored = [self.y_mean + centred, *(self.y_scale**2 * v for v in variances)]
        return [x[..., 0] for x in restored] if self.flat else restored


class FittedState(ABC):
    """The record that holds all of a fitted estimator, which is what `save` writes."""

    scaling: Scaling

    @abstractmethod
    def estimator(self) -> "TableModel[Any]":
        """An estimator in this state."""


State = TypeVar("State", bound=FittedState)


class TableModel(Generic[State]):
    """An estimator whose immutable state is replaced only when a fit has succeeded."""

    _state: State | None = None

    @property
    def state(self) -> State:
        """All that has been fitted."""
        if self._state is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted; call fit(x, y) first.")
        return self._state

    @property
    def scaling(self) -> Scaling:
        """The standardisation, in whose units the weights work."""
        return self.state.scaling
