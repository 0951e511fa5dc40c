"""NumPy's primitives.

Large products go to SciPy's BLAS too. The two wheels each bring an OpenBLAS with its own
threads, and alternating between them can double the time.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg, special

from bnncore.arrays.inputs import check_seed, describe_position
from bnncore.backend import Array, Primitives
from bnncore.errors import InvalidValueError, ShapeError

_THREADED = 2**18  # multiplications from which OpenBLAS starts its threads
_TILE = 128


def _routine(name: str, like: Array) -> Any:
    name = ("d" if like.dtype == np.float64 else "s") + name
    return getattr(linalg.blas, name, None) or getattr(linalg.lapack, name)


def _fortran(x: Array) -> tuple[Array, bool]:
    """`x` or its transpose, whichever BLAS reads without a copy, and whether it is transposed."""
    return (x, False) if x.flags.f_contiguous else (x.T, True)


def _mirror(a: Array) -> None:
    """Copy the lower half over the upper, in tiles that stay in the cache."""
    for start in range(0, len(a), _TILE):
        stop = start + _TILE
        tile = a[start:stop, start:stop]
        np.copyto(tile, tile.T, where=~np.tri(len(tile), dtype=bool))
        a[start:stop, stop:] = a[stop:, start:stop].T


def _numbers(x: Array, name: str, source: Any) -> Array:
    """Convert an array of objects, as a data frame with mixed or nullable columns gives."""
    for position, value in np.ndenumerate(x):
        if not isinstance(value, numbers.Number | np.bool_) or isinstance(value, complex):
            place = describe_position(position, source)
            raise InvalidValueError(f"{name} must hold real numbers, but has {value!r:.60}{place}.")
    return x.astype(np.float64)


class NumPyPrimitives(Primitives):
    """LAPACK, BLAS and special functions from SciPy."""

    def plain(self, x: Any, name: str) -> Array:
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
            return _numbers(x, name, source)
        if x.dtype.kind in "Mm" and x.size:
            return _numbers(x.astype(str), name, source)
        if x.dtype.char == "g":
            return x.astype(np.float64)  # LAPACK has no long double
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())

    def device(self, x: Array) -> Any:
        return "cpu"

    def default_float(self) -> Any:
        return np.float64

    def to_host(self, x: Array) -> Array:
        return np.asarray(x)

    def all_finite(self, x: Array) -> bool:
        return bool(np.isfinite(x).all())

    def matmul(self, a: Array, b: Array) -> Array:
        if a.ndim != 2 or b.ndim != 2 or a.size * b.shape[1] < _THREADED:
            return a @ b
        (left, flip_left), (right, flip_right) = _fortran(b.T), _fortran(a.T)
        return _routine("gemm", a)(1.0, left, right, trans_a=flip_left, trans_b=flip_right).T

    def gram(self, x: Array, plus: Array | None = None) -> Array:
        if x.size * x.shape[1] < _THREADED and np.isfinite(x).all():  # matmul warns of inf * 0
            return x.T @ x if plus is None else x.T @ x + plus
        operand, flipped = _fortran(x)
        extra = {} if plus is None else {"beta": 1.0, "c": _fortran(plus)[0]}
        product = _routine("syrk", x)(1.0, operand, trans=not flipped, lower=True, **extra)
        _mirror(product)
        return product

    def sum_squares(self, x: Array) -> Array:
        return np.einsum("...i,...i->...", x, x)

    def cholesky(self, a: Array, shift: Array | None = None) -> Array:
        if a.ndim > 2:
            members = [self.cholesky(member, shift) for member in a]
            return np.stack(members) if members else a.copy()
        work = a.copy(order="K")
        if shift is not None:
            np.einsum("ii->i", work)[...] += shift
        operand, flipped = _fortran(work)
        result, info = _routine("potrf", a)(operand, lower=not flipped, overwrite_a=True)
        if info:
            result[...] = np.nan
        return result.T if flipped else result

    def solve_triangular(self, lower: Array, b: Array, transpose: bool = False) -> Array:
        if b.size == 0:
            return b.copy()
        if lower.ndim > 2:
            pairs = zip(lower, b, strict=True)
            return np.stack([self.solve_triangular(*pair, transpose) for pair in pairs])
        (triangle, upper), (right, flipped) = _fortran(lower), _fortran(b)
        # A transposed right side turns L x = b into x' L' = b'.
        solution = _routine("trsm", b)(
            1.0, triangle, right, side=flipped, lower=not upper, trans_a=transpose ^ upper ^ flipped
        )
        return solution.T if flipped else solution

    def invert_triangular(self, lower: Array) -> Array:
        if lower.ndim > 2:
            return super().invert_triangular(lower)
        triangle, upper = _fortran(lower)
        inverse = _routine("trtri", lower)(triangle, lower=not upper)[0]
        return inverse.T if upper else inverse

    def qr_triangle(self, x: Array) -> Array:
        return linalg.qr(x, mode="raw", check_finite=False)[1]

    def eigh(self, a: Array) -> tuple[Array, Array]:
        if a.ndim > 2:
            return super().eigh(a)
        values, vectors = linalg.eigh(a, driver="evd", check_finite=False)
        return values, vectors

    def eigvalsh(self, a: Array) -> Array:
        return linalg.eigvalsh(a, driver="evd", check_finite=False)

    def svd(self, x: Array) -> tuple[Array, Array]:
        _, values, vectors = linalg.svd(x, full_matrices=False, check_finite=False)
        return values, vectors

    def erfc(self, x: Array) -> Array:
        return special.erfc(x)

    def sigmoid(self, x: Array) -> Array:
        return special.expit(x)

    def streams(self, rng: Any, count: int, like: Array) -> Sequence[Any]:
        if not isinstance(rng, np.random.Generator):
            rng = np.random.default_rng(
                None if rng is None else check_seed(rng, "a numpy Generator")
            )
        return [rng] * count

    def normal(self, rng: Any, shape: tuple[int, ...], like: Array) -> Array:
        return self.streams(rng, 1, like)[0].standard_normal(shape, dtype=like.dtype)
