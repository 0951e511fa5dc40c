"""The types of arrays, of their namespaces, and of what may stand for an array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

__all__ = [
    "A",
    "Array",
    "ArrayLike",
    "DType",
    "Device",
    "HostArray",
    "HostData",
    "Namespace",
    "Rng",
]

# The standard leaves these to each library, and the core can name none of the libraries' classes.
DType: TypeAlias = Any
"""A library's object for a data type."""
Device: TypeAlias = Any
"""A library's object for a device, or a name that `Primitives.find_device` knows."""
HostArray: TypeAlias = Any
"""A NumPy array."""
Rng: TypeAlias = object
"""An integer seed, the backend's own generator or key, or None for unseeded draws."""
MaybeNone: TypeAlias = Any
"""In a union, it marks a None that only other kinds of model give, and that needs no test."""
_Operand: TypeAlias = Any  # each library declares its own union of arrays, scalars and indices


class Array(Protocol):
    """What the core asks of an array. Those of NumPy, torch, JAX and CuPy all have it."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> DType: ...
    def __getitem__(self, key: _Operand, /) -> Self: ...
    def __neg__(self) -> Self: ...
    def __add__(self, other: _Operand, /) -> Self: ...
    def __radd__(self, other: _Operand, /) -> Self: ...
    def __sub__(self, other: _Operand, /) -> Self: ...
    def __rsub__(self, other: _Operand, /) -> Self: ...
    def __mul__(self, other: _Operand, /) -> Self: ...
    def __rmul__(self, other: _Operand, /) -> Self: ...
    def __truediv__(self, other: _Operand, /) -> Self: ...
    def __rtruediv__(self, other: _Operand, /) -> Self: ...
    def __pow__(self, other: _Operand, /) -> Self: ...
    def __matmul__(self, other: _Operand, /) -> Self: ...
    def __lt__(self, other: _Operand, /) -> _Operand: ...
    def __le__(self, other: _Operand, /) -> _Operand: ...
    def __gt__(self, other: _Operand, /) -> _Operand: ...
    def __ge__(self, other: _Operand, /) -> _Operand: ...
    def __eq__(self, other: _Operand, /) -> _Operand: ...
    def __ne__(self, other: _Operand, /) -> _Operand: ...
    def __float__(self) -> float: ...
    def __int__(self) -> int: ...


class Frame(Protocol):
    """A data frame or a series."""

    def to_numpy(self) -> object: ...


if TYPE_CHECKING:
    from typing_extensions import TypeVar  # type checkers bring it; Python has defaults from 3.13

    A = TypeVar("A", bound=Array, default=Any)
    A_co = TypeVar("A_co", bound=Array, default=Any, covariant=True)
else:
    from typing import TypeVar

    A = TypeVar("A", bound=Array)
    """The caller's class of arrays, which the results of a call have too."""
    A_co = TypeVar("A_co", bound=Array, covariant=True)

HostData: TypeAlias = float | Sequence[object] | Frame
"""A number, a nested list or a data frame. Lists and frames become NumPy arrays."""
ArrayLike: TypeAlias = A | HostData
"""``ArrayLike[A]`` is an array of class ``A``, or `HostData`."""

_Shape: TypeAlias = tuple[int, ...]
_Axes: TypeAlias = int | tuple[int, ...] | None


class _Unary(Protocol[A_co]):
    def __call__(self, x: Array, /) -> A_co: ...


class _Binary(Protocol[A_co]):
    def __call__(self, x: Array, y: Array, /) -> A_co: ...


class _Reduction(Protocol[A_co]):
    def __call__(self, x: Array, /, *, axis: _Axes = None, keepdims: bool = False) -> A_co: ...


class _Filled(Protocol[A_co]):
    def __call__(
        self, shape: int | _Shape, *, dtype: DType = ..., device: Device = ...
    ) -> A_co: ...


class _FilledLike(Protocol[A_co]):
    def __call__(self, x: Array, /, *, dtype: DType = ...) -> A_co: ...


class _Joining(Protocol[A_co]):
    def __call__(self, arrays: Sequence[Array], /, *, axis: int = 0) -> A_co: ...


class _Linalg(Protocol[A]):
    cholesky: _Unary[A]
    diagonal: _Unary[A]
    eigvalsh: _Unary[A]
    solve: _Binary[A]

    def eigh(self, x: Array, /) -> tuple[A, A]: ...
    def qr(self, x: Array, /) -> tuple[A, A]: ...
    def svd(self, x: Array, /, *, full_matrices: bool = True) -> tuple[A, A, A]: ...


class Namespace(Protocol[A]):
    """An Array API namespace. The functions that the core does not use are left untyped."""

    inf: float
    nan: float
    linalg: _Linalg[A]
    abs: _Unary[A]
    exp: _Unary[A]
    expm1: _Unary[A]
    ceil: _Unary[A]
    floor: _Unary[A]
    isfinite: _Unary[A]
    isnan: _Unary[A]
    log: _Unary[A]
    log1p: _Unary[A]
    matrix_transpose: _Unary[A]
    sign: _Unary[A]
    sqrt: _Unary[A]
    tanh: _Unary[A]
    logaddexp: _Binary[A]
    logical_or: _Binary[A]
    matmul: _Binary[A]
    maximum: _Binary[A]
    minimum: _Binary[A]
    all: _Reduction[A]
    any: _Reduction[A]
    argmax: _Reduction[A]
    max: _Reduction[A]
    mean: _Reduction[A]
    min: _Reduction[A]
    sum: _Reduction[A]
    eye: _Filled[A]
    ones: _Filled[A]
    zeros: _Filled[A]
    ones_like: _FilledLike[A]
    zeros_like: _FilledLike[A]
    concat: _Joining[A]
    stack: _Joining[A]

    def arange(self, *bounds: int, dtype: DType = ..., device: Device = ...) -> A: ...
    def argsort(self, x: Array, /, *, stable: bool = True) -> A: ...
    def sort(self, x: Array, /, *, axis: int = -1, stable: bool = True) -> A: ...
    def asarray(self, x: object, /, *, dtype: DType = ..., device: Device = ...) -> A: ...
    def astype(self, x: Array, dtype: DType, /) -> A: ...
    def broadcast_arrays(self, *arrays: Array) -> Sequence[A]: ...
    def broadcast_to(self, x: Array, /, shape: _Shape) -> A: ...
    def clip(self, x: Array, /, min: float | None = None, max: float | None = None) -> A: ...
    def flip(self, x: Array, /, *, axis: _Axes = None) -> A: ...
    def full_like(self, x: Array, /, fill_value: float) -> A: ...
    def isdtype(self, dtype: DType, kind: str | tuple[str, ...]) -> bool: ...
    def permute_dims(self, x: Array, /, axes: _Shape) -> A: ...
    def reshape(self, x: Array, /, shape: _Shape) -> A: ...
    def take(self, x: Array, indices: Array, /, *, axis: int) -> A: ...
    def tril(self, x: Array, /, *, k: int = 0) -> A: ...
    def where(self, condition: Array, x: Array, y: Array, /) -> A: ...
    def __getattr__(self, name: str, /) -> Any: ...
