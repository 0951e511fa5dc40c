"""The public boundary: arguments become arrays of one backend, and their values are checked."""

import math
import numbers
from collections.abc import Collection
from typing import Any, Generic, TypeVar

from bnncore.backend import Primitives, backend_of
from bnncore.backend.registry import numpy
from bnncore.errors import BackendError, InvalidValueError, ShapeError
from bnncore.typing import A, Array, ArrayLike, DType, Namespace

Option = TypeVar("Option", bound=str)

_SMALLEST = 1e-30  # a number from here to its inverse stays positive and finite in float32


class Call(Generic[A]):
    """The backend and the dtype of one public call, with the checks on its values."""

    def __init__(self, ops: Primitives[A], dtype: DType, check: bool) -> None:
        self.ops, self.xp, self.dtype, self.check = ops, ops.xp, dtype, check
        self.sources: dict[str, object] = {}
        """The arguments that came as something other than arrays, such as data frames."""
        self.positive_numbers: list[A] = []
        """The arrays that were made of positive Python numbers, and so need no reading."""

    def result(self, x: A) -> A:
        """Convert a result back to half precision, if that is what the inputs were in."""
        return x if x.dtype == self.dtype else self.xp.astype(x, self.dtype)

    def reads(self, x: A) -> bool:
        """Whether this call may look at the values of `x`."""
        return self.check and self.ops.readable(x)

    def require(self, name: str, x: A, valid: A, rule: str) -> A:
        """Raise at the first invalid entry of `x`. Under a tracer, make such entries NaN."""
        if not self.check:
            return x
        if not self.ops.readable(valid):
            return self.xp.where(valid, x, self.xp.full_like(x, math.nan))
        if not self.ops.all_true(valid):
            position = first_false(self.ops, valid)
            value = float(self.ops.to_host(x[position]))
            shown = (
                "NaN" if math.isnan(value) else "infinity" if math.isinf(value) else f"{value:g}"
            )
            place = describe_position(position, self.sources.get(name))
            raise InvalidValueError(f"{name} must be {rule}, but has {shown}{place}.")
        return x

    def finite(self, name: str, x: A) -> A:
        """Refuse NaN and infinity."""
        if not self.check or (self.ops.readable(x) and self.ops.all_finite(x)):
            return x
        return self.require(name, x, self.xp.isfinite(x), "finite")

    def _is_known_positive(self, x: A) -> bool:
        return x.ndim == 0 and any(x is own for own in self.positive_numbers)

    def positive(self, name: str, x: A) -> A:
        """Refuse anything that is not a finite number above 0."""
        if not self.check or self._is_known_positive(x):
            return x
        return self.require(name, x, (x > 0) & (x < math.inf), "positive and finite")

    def non_negative(self, name: str, x: A) -> A:
        """Refuse anything that is not a finite number of at least 0."""
        if not self.check or self._is_known_positive(x):
            return x
        return self.require(name, x, (x >= 0) & (x < math.inf), "non-negative and finite")

    def setting(self, name: str, value: ArrayLike[A] | None, like: A, zero: bool = False) -> A:
        """A positive setting, or with `zero` one of at least 0, as a new array beside `like`."""
        if type(value) is float and _SMALLEST < value < 1 / _SMALLEST:
            # NumPy's index gives a scalar, whose arithmetic is much faster.
            return self.ops.from_host(value, like.dtype, self.ops.device(like))[()]
        if value is None:
            raise InvalidValueError(f"{name} must be a number or an array, not None.")
        call, (x,) = accept(check=self.check, like=like, **{name: value})
        return copy((call.non_negative if zero else call.positive)(name, x))

    def variance(self, name: str, x: A) -> A:
        """Refuse negative numbers, and let NaN pass through as any arithmetic would."""
        if not self.check or (self.ops._is_at_hand(x) and not self.xp.any(x < 0)):
            return x
        return self.require(name, x, ~(x < 0), "non-negative")


def copy(x: A) -> A:
    """A copy of `x` that later writes to it cannot change, and through which gradients flow."""
    return x * 1  # unlike asarray(copy=True), this keeps gradients, and works under every tracer


def first_false(ops: Primitives[A], valid: A) -> tuple[int, ...]:
    """The position of the first false entry."""
    host = ops.to_host(valid)
    return tuple(int(i) for i in numpy().unravel_index(host.argmin(), host.shape))


def column_names(x: object) -> tuple[str, ...] | None:
    """The names of a data frame's columns, or None for anything else."""
    return tuple(str(name) for name in x.columns) if hasattr(x, "columns") else None


def describe_position(position: tuple[int, ...], source: object = None) -> str:
    """Describe a position, counted from 0. If `source` is a data frame, name its column too."""
    names = column_names(source)
    if names is None and (series_name := getattr(source, "name", None)) is not None:
        names = (str(series_name),)
    if len(position) == 2:
        row, column = position
        name = f", named {names[column]!r}" if names and column < len(names) else ""
        return f" at {position} (row {row}, column {column}{name})"
    if len(position) == 1:
        name = f" of the column {names[0]!r}" if names and len(names) == 1 else ""
        return f" at index {position[0]}{name}"
    return f" at {position}" if position else ""


def _float_bits(xp: Namespace, x: Array, name: str) -> int:
    """The width of a floating dtype in bits, or 0 for integers and booleans."""
    if x.dtype == xp.float32:
        return 32
    if x.dtype == xp.float64:
        return 64
    if str(x.dtype) == "bfloat16":  # that of ml_dtypes, which isdtype refuses
        return 16
    if xp.isdtype(x.dtype, ("integral", "bool")):
        return 0
    if xp.isdtype(x.dtype, "real floating"):
        return 16
    raise InvalidValueError(f"{name} must hold real numbers, not {x.dtype} (complex or other).")


def accept(
    *,
    check: bool = True,
    like: A | None = None,
    any_rows: Any = False,
    **named: ArrayLike[A] | None,
) -> tuple[Call[A], list[A]]:
    """The `Call`, and the `named` arguments as float32 or float64 arrays of one backend and device.

    The widest floating dtype wins, unless `like` (a fitted array) fixes all three. Python numbers
    follow the arrays. None stays None, although the type of the result does not show it. With
    `any_rows`, the length of a lazy array's first axis may be unknown.
    """
    ops: Primitives[A] | None = None
    device = None
    if like is not None:
        ops = backend_of(like)
        device = ops.device(like)
    first, bits, dtype = "the fitted model", 0, None
    kind: type = type(like)
    arrays: dict[str, A] = {}
    sources: dict[str, object] = {}
    for name, value in named.items():
        if value is None or type(value) is float:
            continue
        if not getattr(value, "ndim", 0) and isinstance(value, numbers.Real):  # which is slow
            continue
        own = ops if ops and type(value) is kind else backend_of(value)
        kind = type(value)
        if ops is None:
            ops, first = own, name
        elif own is not ops:
            raise BackendError(
                f"{name} belongs to {own.name} but {first} to {ops.name}; convert one of them. "
                "Lists and data frames count as numpy."
            )
        value = arrays[name] = ops.plain(value, name)
        if type(value) is not kind:
            sources[name] = named[name]
        if ops._has_open_shapes and None in value.shape[any_rows:]:
            raise BackendError(
                f"{name} has the shape {value.shape}, but this call must know "
                f"{'all lengths but the first' if any_rows else 'every length'}."
            )
        own_device = ops.device(value)
        if device is None:
            device = own_device
        elif own_device is not None and own_device != device:
            raise BackendError(
                f"{name} is on device {own_device} but {first} on {device}; move one of them."
            )
        own_bits = bits if bits and value.dtype == dtype else _float_bits(ops.xp, value, name)
        if own_bits > bits:
            bits, dtype = own_bits, value.dtype
        elif own_bits == bits == 16 and value.dtype != dtype:
            bits, dtype = 32, ops.xp.float32
    if ops is None:
        ops = backend_of([])
    if like is not None:
        bits, dtype = _float_bits(ops.xp, like, first), like.dtype
    elif dtype is None:
        dtype = ops.default_float()
    work = ops.xp.float32 if bits == 16 else dtype
    call = Call(ops, dtype, check)
    call.sources = sources
    converted: list[A] = []
    for name, value in named.items():
        if name in arrays:
            value = arrays[name]
            converted.append(value if value.dtype == work else ops.xp.astype(value, work))
        elif value is None:
            converted.append(value)  # type: ignore[arg-type]
        else:
            number = float(value)  # type: ignore[arg-type]
            converted.append(ops.from_host(number, work, device))
            if _SMALLEST < number < 1 / _SMALLEST:
                call.positive_numbers.append(converted[-1])
    return call, converted


def same_shape(xp: Namespace[A], name: str, x: A, other: str, shape: tuple[int, ...]) -> A:
    """`x` in the `shape` of what errors call `other`. Columns and vectors pass for each other."""
    own, shape = tuple(x.shape), tuple(shape)
    if own == shape:
        return x
    if own == (*shape, 1) or (*own, 1) == shape:
        return x[..., 0] if len(own) > len(shape) else x[..., None]
    raise ShapeError(f"{name} has shape {own}, but must have {shape} to match {other}.")


def broadcastable(xp: Namespace[A], name: str, x: A, other: str, shape: tuple[int, ...]) -> A:
    """Like `same_shape`, but also accept an array that can be broadcast to `shape`."""
    if x.ndim == 0 or x.shape == shape:
        return x
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    # `own in (1, wanted)` is false under torch.compile for a size that it has left open.
    if x.ndim <= len(shape) and all(own == wanted for own, wanted in pairs if own != 1):
        return x
    return same_shape(xp, name, x, other, shape)


def check_axes(name: str, x: Array | None, *names: str) -> None:
    """Refuse an array that does not have one axis for each of `names`."""
    if x is None or x.ndim != len(names):
        found = None if x is None else tuple(x.shape)
        raise ShapeError(f"{name} must have shape ({', '.join(names)}), but has {found}.")


def refuse_stack(x: Array, axes: int) -> None:
    """Refuse a record from ``vmap``, which shows in a field `x` that has more than its `axes`."""
    if x.ndim > axes:
        raise ShapeError(
            f"This is a stack of {x.shape[0]} results, as vmap gives. Use it under vmap too, or "
            "take one member by indexing each of its arrays."
        )


def check_integer(name: str, value: object, least: int = 1) -> int:
    """Require an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def check_number(
    name: str, value: object, above: float = -math.inf, below: float = math.inf
) -> float:
    """Require a finite number that lies strictly between `above` and `below`."""
    if not isinstance(value, numbers.Real) or not above < float(value) < below:
        raise InvalidValueError(
            f"{name} must be a number in ({above:g}, {below:g}), not {value!r}."
        )
    return float(value)


def check_option(name: str, value: Option, allowed: Collection[str]) -> Option:
    """Require one of the `allowed` names."""
    if not isinstance(value, str) or value not in allowed:
        raise InvalidValueError(f"{name} must be one of {tuple(allowed)}, not {value!r}.")
    return value


def check_seed(value: object, native: str) -> int:
    """Require an integer seed. `native` describes the generator that would also have done."""
    if isinstance(value, numbers.Real):
        return check_integer("rng", value, 0)
    raise BackendError(f"rng must be an integer seed or {native}, not {type(value).__name__}.")
