"""What the estimators for tables share: reading ``x`` and ``y``, and standardising them."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from bnncore.backend import Array, backend_of, get_backend
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, NotFittedError, ShapeError
from bnncore.inputs import Call, accept


def host_generator(seed: int, stream: int) -> Any:
    """Shuffles and first weights are drawn on the host, so that a seed means one fit everywhere."""
    return get_backend("numpy").xp.random.default_rng([seed, stream])


def _column_names(x: Any) -> tuple[str, ...] | None:
    return tuple(str(name) for name in x.columns) if hasattr(x, "columns") else None


def _table(call: Call, name: str, x: Array, width: int | None) -> Array:
    if x is not None and x.ndim == 1 and width in (None, 1):
        return call.finite(name, x[:, None])
    if x is None or x.ndim != 2 or x.shape[1] == 0 or width not in (None, x.shape[1]):
        raise ShapeError(
            f"{name} must have shape (rows, {width or 'columns'}), but has "
            f"{None if x is None else tuple(x.shape)}."
        )
    return call.finite(name, x)


def _pair(
    call: Call, x: Array, y: Array, widths: tuple[int | None, int | None]
) -> tuple[Array, Array]:
    x, y = _table(call, "x", x, widths[0]), _table(call, "y", y, widths[1])
    if x.shape[0] != y.shape[0] or x.shape[0] == 0:
        raise ShapeError(
            f"x has {x.shape[0]} rows and y has {y.shape[0]}; both need as many, and at least one."
        )
    return x, y


def _centre_and_scale(x: Array) -> tuple[Array, Array]:
    xp = backend_of(x).xp
    low, high = xp.min(x, axis=0), xp.max(x, axis=0)
    # A constant column is found exactly: its computed deviation would be rounding error.
    width = xp.where(high == low, xp.ones_like(low), high - low)
    unit = (x - low) / width  # squares of the raw values could overflow
    mean = xp.mean(unit, axis=0)
    deviation = xp.sqrt(xp.mean((unit - mean) ** 2, axis=0))
    return low + width * mean, xp.where(high == low, width, width * deviation)


@record(static=("flat", "columns"), x_mean="d", x_scale="d", y_mean="c", y_scale="c")
class Scaling:
    """A model works on ``(x - x_mean) / x_scale`` and ``(y - y_mean) / y_scale``.

    A constant column has the scale 1. `flat` says that ``y`` was a vector, and `columns` has a
    data frame's names.
    """

    x_mean: Array
    x_scale: Array
    y_mean: Array
    y_scale: Array
    flat: bool = False
    columns: tuple[str, ...] | None = None

    @classmethod
    def of(cls, x: Any, y: Any, widths: tuple[int | None, int | None] = (None, None)) -> "Scaling":
        """The scaling that standardises these training data."""
        call, (inputs, targets) = accept(x=x, y=y)
        flat = targets is not None and targets.ndim == 1
        inputs, targets = (call.ops.constant(a) for a in _pair(call, inputs, targets, widths))
        return cls(*_centre_and_scale(inputs), *_centre_and_scale(targets), flat, _column_names(x))

    def _check_columns(self, x: Any) -> None:
        names = _column_names(x)
        if None not in (names, self.columns) and names != self.columns:
            raise InvalidValueError(
                f"x has the columns {names}, but was fitted with {self.columns}."
            )

    def inputs(self, x: Any) -> Array:
        """`x`, checked and standardised."""
        call, (inputs,) = accept(x=x, like=self.x_mean)
        inputs = _table(call, "x", inputs, self.x_mean.shape[0])
        self._check_columns(x)
        return (inputs - self.x_mean) / self.x_scale

    def data(self, x: Any, y: Any) -> tuple[Array, Array]:
        """`x` and `y`, checked and standardised, both with two axes."""
        call, arrays = accept(x=x, y=y, like=self.x_mean)
        widths = self.x_mean.shape[0], self.y_mean.shape[0]
        inputs, targets = (call.ops.constant(a) for a in _pair(call, arrays[0], arrays[1], widths))
        self._check_columns(x)
        return (inputs - self.x_mean) / self.x_scale, (targets - self.y_mean) / self.y_scale

    def restore(self, mean: Array, *variances: Array) -> list[Array]:
        """A mean and some variances, each ``(..., c)``, in the targets' units and shape."""
        restored = [self.y_mean + self.y_scale * mean, *(self.y_scale**2 * v for v in variances)]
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
