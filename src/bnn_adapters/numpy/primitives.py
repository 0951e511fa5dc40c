"""NumPy's primitives.

Large products go to SciPy's BLAS too. The two wheels each bring an OpenBLAS with its own
threads, and alternating between them can double the time.
"""

# SciPy declares no types, so the signatures here supply them.
# mypy: no-warn-return-any

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from scipy import linalg, special

from bnn_adapters.numpy.threads import one_blas_thread
from bnncore.backend import Primitives
from bnncore.backend.entrywise import Formula, in_blocks
from bnncore.backend.inputs import check_seed, describe_position
from bnncore.backend.triangles import substitute
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.typing import Device, DType, HostArray, Rng

_THREADED_SIZE = 2**18  # OpenBLAS starts its threads at this many multiplications
_TILE, _BLOCK = 128, 2**16
_SMALL = 32  # a stack of matrices up to this size costs less at once than one by one


@functools.cache
def _lapack_routine(name: str, dtype: DType) -> Callable[..., Any]:
    """The BLAS or LAPACK routine of this name."""
    name = ("d" if dtype == np.float64 else "s") + name
    return getattr(linalg.blas, name, None) or getattr(linalg.lapack, name)


def _fortran(x: np.ndarray) -> tuple[np.ndarray, bool]:
    """`x` or its transpose, whichever BLAS reads without a copy, and whether it is transposed."""
    return (x, False) if x.flags.f_contiguous else (x.T, True)


def _gamma_tail(u: np.ndarray, shape: np.ndarray, side: np.ndarray) -> np.ndarray:
    x, found = shape * np.exp(u, dtype=float), np.empty(u.shape, u.dtype)
    for function, own in (special.gammainc, side < 0), (special.gammaincc, side >= 0):
        found[own] = function(shape[own], x[own])
    return found


def _beta_below(t: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return special.betainc(a, b, special.expit(t + np.log(a / b.astype(float)))).astype(t.dtype)


def _student_above(t: np.ndarray, *, degrees: float) -> np.ndarray:
    return special.stdtr(degrees, -t.astype(float)).astype(t.dtype)


_TAILS: dict[str, Callable[..., np.ndarray]] = {
    "gamma_tail": _gamma_tail,
    "beta_below": _beta_below,
    "student_above": _student_above,
}


def _mirror(a: np.ndarray) -> None:
    """Copy the lower half over the upper, in tiles that stay in the cache."""
    for start in range(0, len(a), _TILE):
        stop = start + _TILE
        tile = a[start:stop, start:stop]
        np.copyto(tile, tile.T, where=~np.tri(len(tile), dtype=bool))
        a[start:stop, stop:] = a[stop:, start:stop].T


def _objects_as_floats(x: np.ndarray, name: str, source: object) -> np.ndarray:
    """Convert an array of objects, as a data frame with mixed or nullable columns gives."""
    for position, value in np.ndenumerate(x):
        if not isinstance(value, numbers.Number | np.bool_) or isinstance(value, complex):
            place = describe_position(position, source)
            raise InvalidValueError(f"{name} must hold real numbers, but has {value!r:.60}{place}.")
    return x.astype(np.float64)


class Namespace:
    """NumPy, with a shorter way to the functions that the core calls most.

    NumPy's own pass through several Python functions, which cost more than a small array's work.
    """

    def __getattr__(self, name: str) -> object:
        found = vars(self)[name] = getattr(np, name)
        return found

    def sum(self, x: Any, axis: Any = None, **options: Any) -> Any:
        return np.add.reduce(x, axis, **options)

    def max(self, x: Any, axis: Any = None, **options: Any) -> Any:
        return np.maximum.reduce(x, axis, **options)

    def reshape(self, x: Any, shape: Any, **options: Any) -> Any:
        return np.asanyarray(x).reshape(shape, **options)

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Any:
        return np.stack(arrays, axis) if axis or not len(arrays) else np.array(arrays)


class NumPyPrimitives(Primitives[np.ndarray]):
    """LAPACK, BLAS and special functions from SciPy."""

    def plain(self, x: object, name: str) -> np.ndarray:
        source = x
        if type(x) is not np.ndarray:
            if isinstance(x, np.ma.MaskedArray) and np.ma.getmaskarray(x).any():
                place = describe_position(tuple(np.argwhere(np.ma.getmaskarray(x))[0].tolist()))
                raise InvalidValueError(
                    f"{name} has a masked entry{place}; fill it or drop its row."
                )
            try:
                x = np.asarray(x)
            except ValueError as error:
                raise ShapeError(f"{name} is not rectangular: {error}") from error
        if x.dtype.kind in "OUS":
            return _objects_as_floats(x, name, source)
        if x.dtype.kind in "Mm" and x.size:
            return _objects_as_floats(x.astype(str), name, source)
        if x.dtype.char == "g":
            return x.astype(np.float64)  # LAPACK has no long double
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())

    def device(self, x: np.ndarray) -> Device:
        return "cpu"

    def default_float(self) -> DType:
        return np.float64

    def to_host(self, x: np.ndarray) -> HostArray:
        return np.asarray(x)

    def all_true(self, x: np.ndarray) -> bool:
        if x.ndim == 0:
            return bool(x)
        return 0 not in x.tobytes() if x.size < 1024 else bool(x.all())  # which is slow to start

    def one_thread(self) -> AbstractContextManager[object]:
        return one_blas_thread()

    def diagonal(self, x: np.ndarray) -> np.ndarray:
        return x.diagonal(0, -2, -1)

    def matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.ndim != 2 or b.ndim != 2 or a.size * b.shape[1] < _THREADED_SIZE:
            return a @ b
        if b.shape[1] == 1:  # a product of matrices would first copy `a` into its own layout
            matrix, flipped = _fortran(a)
            return _lapack_routine("gemv", a.dtype)(1.0, matrix, b[:, 0], trans=flipped)[:, None]
        if len(a) == 1:
            return self.matmul(b.T, a.T).T
        (left, flip_left), (right, flip_right) = _fortran(b.T), _fortran(a.T)
        return _lapack_routine("gemm", a.dtype)(
            1.0, left, right, trans_a=flip_left, trans_b=flip_right
        ).T

    def gram(self, x: np.ndarray, plus: np.ndarray | None = None) -> np.ndarray:
        if x.size * x.shape[1] < _THREADED_SIZE and self.all_finite(x):  # matmul warns of inf * 0
            return x.T @ x if plus is None else x.T @ x + plus
        operand, flipped = _fortran(x)
        extra = {} if plus is None else {"beta": 1.0, "c": _fortran(plus)[0]}
        product = _lapack_routine("syrk", x.dtype)(
            1.0, operand, trans=not flipped, lower=True, **extra
        )
        _mirror(product)
        return product

    def sum_squares(self, x: np.ndarray) -> np.ndarray:
        return np.einsum("...i,...i->...", x, x)

    def sum_by_index(self, x: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
        sums = np.zeros((count, x.shape[1]), x.dtype)
        np.add.at(sums, indices, x)
        return sums

    def cholesky(self, a: np.ndarray, shift: np.ndarray | None = None) -> np.ndarray:
        if a.ndim > 2:
            if a.shape[-1] <= _SMALL:
                with contextlib.suppress(np.linalg.LinAlgError):  # the loop marks each failure
                    return np.linalg.cholesky(
                        a if shift is None else a + shift * np.eye(a.shape[-1], dtype=a.dtype)
                    )
            members = [self.cholesky(member, shift) for member in a]
            return np.stack(members) if members else a.copy()
        work = a.copy(order="K")
        if shift is not None:
            work.ravel(order="K")[:: len(a) + 1] += shift
        operand, flipped = _fortran(work)
        result, info = _lapack_routine("potrf", a.dtype)(
            operand, lower=not flipped, overwrite_a=True
        )
        if info:
            result[...] = np.nan
        return result.T if flipped else result

    def cholesky_update(self, lower: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return lower
        upper = _lapack_routine("tpqrt", lower.dtype)(0, min(len(lower), 16), lower.T, rows)[0]
        upper *= np.where(upper.diagonal() < 0, -1, 1).astype(upper.dtype)[:, None]
        return upper.T

    def solve_triangular(
        self, lower: np.ndarray, b: np.ndarray, transpose: bool = False
    ) -> np.ndarray:
        if b.size == 0:
            return b.copy()
        if lower.ndim > 2 and math.prod(lower.shape[:-2]) > lower.shape[-1] <= _SMALL:
            with np.errstate(all="ignore"):
                return substitute(self, lower, b, transpose)
        if lower.ndim > 2:
            pairs = zip(lower, b, strict=True)
            return np.stack([self.solve_triangular(*pair, transpose) for pair in pairs])
        (triangle, upper), (right, flipped) = _fortran(lower), _fortran(b)
        # A transposed right side turns L x = b into x' L' = b'.
        solution = _lapack_routine("trsm", b.dtype)(
            1.0, triangle, right, side=flipped, lower=not upper, trans_a=transpose ^ upper ^ flipped
        )
        return solution.T if flipped else solution

    def invert_triangular(self, lower: np.ndarray) -> np.ndarray:
        if lower.ndim > 2:
            return super().invert_triangular(lower)
        triangle, upper = _fortran(lower)
        inverse = _lapack_routine("trtri", lower.dtype)(triangle, lower=not upper)[0]
        return inverse.T if upper else inverse

    def qr_triangle(self, x: np.ndarray) -> np.ndarray:
        return linalg.qr(x, mode="raw", check_finite=False)[1]

    def eigh(self, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if a.ndim > 2:
            return super().eigh(a)
        values, vectors = linalg.eigh(a, driver="evd", check_finite=False)
        return values, vectors

    def eigvalsh(self, a: np.ndarray) -> np.ndarray:
        return linalg.eigvalsh(a, driver="evd", check_finite=False)

    def svd(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, values, vectors = linalg.svd(x, full_matrices=False, check_finite=False)
        return values, vectors

    def erfc(self, x: np.ndarray) -> np.ndarray:
        if x.size < 2048:
            return special.erfc(x)
        # SciPy branches on the sign, and mispredicting that takes a third of its time.
        return np.copysign(special.erfc(np.abs(x)), x) + np.signbit(x) * x.dtype.type(2)

    def _is_at_hand(self, x: np.ndarray) -> bool:
        return True

    def _block(self, like: np.ndarray) -> int:
        return _BLOCK

    def _entrywise(self, formula: Formula, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        return in_blocks(np, formula.values, arrays, _BLOCK)

    def _patched(
        self,
        values: Sequence[np.ndarray],
        mask: np.ndarray,
        function: Callable[..., Sequence[np.ndarray]],
        *arrays: np.ndarray,
        least: int = 0,
    ) -> Sequence[np.ndarray]:
        if mask.size < least:
            return super()._patched(values, mask, function, *arrays)
        if not (index := mask.ravel().nonzero()[0]).size:
            return values
        values = [np.asarray(x) for x in values]
        for x, patch in zip(values, function(*(x.take(index) for x in arrays)), strict=True):
            x.put(index, patch)
        return values

    def _kernel(self, name: str, *arrays: np.ndarray) -> Callable[..., np.ndarray]:
        return _TAILS[name]

    def sigmoid(self, x: np.ndarray) -> np.ndarray:
        return special.expit(x)

    def streams(self, rng: Rng, count: int, like: np.ndarray) -> Sequence[np.random.Generator]:
        if not isinstance(rng, np.random.Generator):
            rng = np.random.default_rng(
                None if rng is None else check_seed(rng, "a numpy Generator")
            )
        return [rng] * count

    def normal(self, rng: Rng, shape: tuple[int, ...], like: np.ndarray) -> np.ndarray:
        return self.streams(rng, 1, like)[0].standard_normal(shape, dtype=like.dtype)
