"""Small operations on matrices and stacks, which the rest of the core is written in."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Sequence

from bnncore.backend import backend_of
from bnncore.backend.memory import entries
from bnncore.backend.registry import numpy
from bnncore.typing import A, Array


def epsilon(x: Array) -> float:
    """The machine epsilon of `x`'s working dtype, as a Python float so that it widens no array."""
    return 2.0**-52 if x.dtype == backend_of(x).xp.float64 else 2.0**-23


def rounding_level(x: Array) -> float:
    """The relative size below which a pivot of the matrix `x` is rounding error."""
    return (16 + math.sqrt(x.shape[-1])) * epsilon(x)


def transpose(x: A) -> A:
    """Swap the last two axes of an array, as ``x.mT`` does in the libraries that have it.

    Parameters
    ----------
    x
        Matrices of shape ``(..., m, n)``.

    Returns
    -------
    Their transposes, of shape ``(..., n, m)``.
    """
    return backend_of(x).transpose(x)


def add_up(terms: Iterable[A]) -> A:
    """The sum of one or more arrays."""
    return functools.reduce(operator.add, terms)


def average(terms: Sequence[A]) -> A:
    """The mean of one or more arrays. A single one is not copied."""
    return terms[0] if len(terms) == 1 else add_up(terms) / len(terms)


def diagonal(x: A) -> A:
    """The diagonals of a stack of matrices."""
    return backend_of(x).diagonal(x)


def identity(size: int, like: A) -> A:
    """The identity matrix with the dtype and device of `like`."""
    ops = backend_of(like)
    return ops.xp.eye(size, dtype=like.dtype, device=ops.device(like))


def with_ones(x: A) -> A:
    """Append the column of ones that a bias multiplies.

    Parameters
    ----------
    x
        An array of shape ``(..., d)``.

    Returns
    -------
    An array of shape ``(..., d + 1)``, whose last column is 1.
    """
    return backend_of(x).with_ones(x)


def reshape(x: A, shape: Sequence[int]) -> A:
    """`x` in a `shape`, in which one length may be unknown."""
    return backend_of(x).xp.reshape(x, tuple(-1 if own is None else own for own in shape))


def as_matrix(x: A) -> A:
    """Merge all axes but the last."""
    if x.ndim == 2:  # reshaping copies in some libraries
        return x
    return reshape(x, (entries(x.shape[:-1]), x.shape[-1]))


def _in_groups(parts: Sequence[A]) -> list[list[A]]:
    """Few enough for one operation: XLA's time to compile it is quadratic in its operands."""
    size = 64 if backend_of(parts[0]).compiles_by_shape() else len(parts)
    return [list(parts[start : start + size]) for start in range(0, len(parts), size)]


def concat(parts: Sequence[A], axis: int) -> A:
    """Join arrays. A single one is not copied."""
    if len(parts) == 1:
        return parts[0]
    xp, groups = backend_of(parts[0]).xp, _in_groups(parts)
    return concat([xp.concat(group, axis=axis) for group in groups], axis)


def stack(parts: Sequence[A]) -> A:
    """Stack any number of arrays along a new first axis."""
    return concat([backend_of(parts[0]).xp.stack(group) for group in _in_groups(parts)], 0)


def project(x: A, matrix: A) -> A:
    """``x @ matrix`` for ``(..., d)`` and ``(d, k)``, as one product whatever the leading axes."""
    ops = backend_of(x)
    if x.ndim == 2:
        return ops.matmul(x, matrix)
    return reshape(ops.matmul(as_matrix(x), matrix), (*x.shape[:-1], matrix.shape[1]))


def nan_unless(sound: Array, x: A) -> A:
    """`x` where `sound` is true, else NaN: how a failure shows when values cannot be read."""
    xp = backend_of(x).xp
    one = xp.ones_like(sound, dtype=x.dtype)
    return x * xp.where(sound, one, one * math.nan)


def quiet(like: Array) -> contextlib.AbstractContextManager[object]:
    """A context with no warnings from NumPy, where an overflow is harmless or is tested for."""
    readable = backend_of(like).readable(like)
    return numpy().errstate(all="ignore") if readable else contextlib.nullcontext()


def semidefinite(values: A) -> A:
    """Set to 0 those eigenvalues of a Gram matrix that rounding has made negative.

    An eigenvalue that is too negative to be a rounding error becomes NaN, so that its use fails.
    """
    xp = backend_of(values).xp
    # Where products have underflowed, the error is absolute, however small the matrix is.
    underflow = 2.0**-970 if values.dtype == xp.float64 else 2.0**-103  # least normal / epsilon
    floor = -math.sqrt(epsilon(values)) * xp.max(values, axis=-1, keepdims=True) - underflow
    return nan_unless(values >= floor, xp.where(values < 0, xp.zeros_like(values), values))
