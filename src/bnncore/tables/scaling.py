"""Standardising the inputs and the targets of a table, and restoring predictions to its units."""

import math
from dataclasses import replace
from typing import Generic, NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, column_names
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.maths.special import is_zero
from bnncore.tables.reading import (
    DOUBLE_ROUNDING,
    SINGLE_ROUNDING,
    Table,
    read_training_data,
)
from bnncore.typing import A, ArrayLike, DType

# The scale of a constant target is a fraction of its value, or a fixed number if the value is 0.
_CONSTANT_FRACTION, _ZERO_SCALE = 2.0**-13, 2.0**-50


def _vector_like(values: object, like: A) -> A:
    return move_like(numpy().asarray(values, dtype=float), like)


class _Columns(NamedTuple, Generic[A]):
    """A table's columns. `mean` is `origin` plus `offset`, which may have more digits than it."""

    origin: A
    offset: A
    mean: A
    scale: A
    constant: A
    is_wider: bool

    @classmethod
    def of(cls, table: Table[A], dtype: DType) -> "_Columns[A]":
        xp = backend_of(table.head).xp
        origin = xp.min(table.head, axis=0)
        shifted = table.minus(origin)
        low = xp.min(shifted, axis=0)
        width = xp.max(shifted, axis=0) - low
        # Dividing by a deviation that is rounding error would blow that error up.
        constant = width <= _vector_like(table.rounding, origin) * xp.abs(origin)
        width = xp.where(constant, xp.ones_like(width), width)
        unit = (shifted - low) / width  # squares of the raw values could overflow
        centre = xp.mean(unit, axis=0)
        deviation = xp.sqrt(xp.mean((unit - centre) ** 2, axis=0))
        offset, scale = low + width * centre, xp.where(constant, width, width * deviation)
        mean, scale = xp.astype(origin + offset, dtype), xp.astype(scale, dtype)
        is_wider = table.tail is not None or origin.dtype != dtype
        return cls(origin, offset, mean, scale, constant, is_wider)


def _describe(
    x: ArrayLike[A], y: ArrayLike[A], widths: tuple[int | None, int | None]
) -> tuple[list[_Columns[A]], bool]:
    """The columns of training data, and whether `y` is a vector."""
    *tables, narrowed = read_training_data(x, y, None, widths)
    return [_Columns.of(table, narrowed.dtype) for table in tables], narrowed.ndim == 1


class _Standardisation(NamedTuple, Generic[A]):
    """The standardisation of the inputs, or of the targets. `Scaling` describes the parts."""

    mean: A
    scale: A
    remainder: tuple[float, ...] | None
    constant: tuple[bool, ...] | None

    @classmethod
    def of(cls, columns: _Columns[A]) -> "_Standardisation[A]":
        origin, offset, mean, scale, constant, is_wider = columns
        ops, remainder = backend_of(mean), None
        xp = ops.xp
        if is_wider:
            remainder = tuple(ops.to_host(origin - xp.astype(mean, origin.dtype) + offset).tolist())
        flags = tuple(ops.to_host(constant).tolist())
        return cls(mean, scale, remainder, flags if any(flags) else None)

    def centred(self, table: Table[A]) -> A:
        """Subtract the mean from the table, and only then narrow it to the model's dtype."""
        xp = backend_of(self.mean).xp
        centred = table.minus(self.mean)
        if self.remainder is not None:
            centred = centred - _vector_like(self.remainder, centred)
        if centred.dtype != self.mean.dtype:
            centred = xp.astype(centred, self.mean.dtype)
        if self.constant is None:
            return centred
        # In a constant column, a difference within the rounding of either dtype is not a change.
        least = DOUBLE_ROUNDING if self.mean.dtype == xp.float64 else SINGLE_ROUNDING
        pairs = zip(table.rounding, self.constant, strict=True)
        rounding = _vector_like([max(own, least) if flag else 0.0 for own, flag in pairs], centred)
        unchanged = xp.abs(centred) < rounding * xp.abs(self.mean)
        zeros = centred - backend_of(centred).constant(centred)  # they keep the inputs' gradient
        return xp.where(unchanged, zeros, centred)

    def remainder_of(self, wide: "_Standardisation[A]") -> tuple[float, ...]:
        """What this mean lacks of the whole mean of `wide`, which it was rounded from."""
        ops = backend_of(self.mean)
        lost = ops.to_host(wide.mean) - ops.to_host(self.mean)
        return tuple((lost + numpy().asarray(wide.remainder or 0.0)).tolist())

    def changed(self, centred: A) -> A:
        """Which of the constant columns have a different value in these centred rows."""
        xp = backend_of(centred).xp
        was_constant = _vector_like(self.constant, centred) > 0
        changed: A = was_constant & xp.any(xp.abs(centred) > 0, axis=0)
        return changed


def _constant_target_scale(mean: A) -> A:
    """A scale that is small beside `mean`, but large enough that a variance does not underflow."""
    xp = backend_of(mean).xp
    least = 2.0**13 * math.sqrt(float(xp.finfo(mean.dtype).smallest_normal))
    scale = xp.clip(xp.abs(mean) * _CONSTANT_FRACTION, least, 1 / least)
    return xp.where(is_zero(mean), xp.full_like(mean, _ZERO_SCALE), scale)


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
class Scaling(Generic[A]):
    """The standardisation ``(x - x_mean) / x_scale`` of inputs ``(d,)``, and of targets ``(c,)``.

    A column that was constant to within rounding has the scale 1 if it is an input, and one that is
    small beside its value if it is a target.
    """

    x_mean: A
    x_scale: A
    y_mean: A
    y_scale: A
    flat: bool = False  # whether y was a vector
    columns: tuple[str, ...] | None = None  # a data frame's, by which later frames are matched
    y_columns: tuple[str, ...] | None = None
    # What the means lost in being narrowed to the model's dtype, if the data were wider.
    x_remainder: tuple[float, ...] | None = None
    y_remainder: tuple[float, ...] | None = None
    x_constant: tuple[bool, ...] | None = None  # None if no column was constant
    y_constant: tuple[bool, ...] | None = None

    @classmethod
    def of(
        cls, x: ArrayLike[A], y: ArrayLike[A], widths: tuple[int | None, int | None] = (None, None)
    ) -> "Scaling[A]":
        """Find the scaling that standardises training data, which must have these `widths`."""
        columns, flat = backend_of(x).speculate(_describe, x=x, y=y, widths=widths)
        inputs, targets = map(_Standardisation.of, columns)
        y_scale = targets.scale
        if targets.constant is not None:
            constant = _vector_like(targets.constant, y_scale) > 0
            small = _constant_target_scale(targets.mean)
            y_scale = backend_of(y_scale).xp.where(constant, small, y_scale)
        return cls(
            inputs.mean,
            inputs.scale,
            targets.mean,
            y_scale,
            flat=flat,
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

    def rounded_from(self, original: "Scaling[A]") -> "Scaling[A]":
        """Keep what the means lost in being narrowed, which may be large beside the scales."""
        x, y = self._x.remainder_of(original._x), self._y.remainder_of(original._y)
        return replace(self, x_remainder=x, y_remainder=y)

    @property
    def _x(self) -> _Standardisation[A]:
        return _Standardisation(self.x_mean, self.x_scale, self.x_remainder, self.x_constant)

    @property
    def _y(self) -> _Standardisation[A]:
        return _Standardisation(self.y_mean, self.y_scale, self.y_remainder, self.y_constant)

    def _centred(self, x: ArrayLike[A], y: ArrayLike[A]) -> tuple[A, A]:
        widths = self.x_mean.shape[0], self.y_mean.shape[0]
        inputs, targets, _ = read_training_data(
            x, y, self.x_mean, widths, (self.columns, self.y_columns)
        )
        return self._x.centred(inputs), self._y.centred(targets)

    def inputs(self, x: ArrayLike[A]) -> A:
        """Check and standardise an array or a data frame ``(n, d)``, into the model's dtype."""
        call, (narrowed,) = accept(x=x, like=self.x_mean)
        table = Table.read(call, "x", x, narrowed, self.x_mean.shape[0], self.columns)
        return self._x.centred(table) / self.x_scale

    def data(self, x: ArrayLike[A], y: ArrayLike[A]) -> tuple[A, A]:
        """Check and standardise inputs ``(n, d)``, and targets ``(n,)`` or ``(n, c)``.

        The targets come back as ``(n, c)``.
        """
        return backend_of(self.x_mean).speculate(Scaling._data, self, x, y)

    def _data(self, x: ArrayLike[A], y: ArrayLike[A]) -> tuple[A, A]:
        ops, (inputs, targets) = backend_of(self.x_mean), self._centred(x, y)
        if self.y_constant is not None and ops.xp.any(self._y.changed(targets)):
            raise InvalidValueError(
                "y varies in a column that was constant so far, and whose scale is too small for "
                "that. Call fit on rows in which it varies."
            )
        return inputs / self.x_scale, targets / self.y_scale

    def revised(self, x: ArrayLike[A], y: ArrayLike[A]) -> "Scaling[A]":
        """The scaling for further rows, in which a constant target gets a scale if it now varies.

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

    def restore(self, mean: A, *variances: A) -> list[A]:
        """A standardised `mean` and `variances` ``(..., c)``, in the units of the targets.

        They lose their last axis if ``y`` was a vector.
        """
        centred = self.y_scale * mean
        if self.y_remainder is not None:
            centred = centred + _vector_like(self.y_remainder, self.y_mean)
        restored = [self.y_mean + centred, *(self.y_scale**2 * v for v in variances)]
        return [x[..., 0] for x in restored] if self.flat else restored
