"""Cholesky factors and triangular solves for a library that has no ``linalg``.

Both halve the problem, so nearly all of the work is in matrix products. They write nothing in
place and read no value, so they also serve a lazy library.
"""

import math

from bnncore.backend.cholesky_update import Products
from bnncore.typing import A


def upper_factor(ops: Products[A], rows: A) -> A:
    """The first ``k`` rows of ``U`` with ``U'U = a``, from those `rows` ``(..., k, d)`` of ``a``.

    A pivot that is not positive leaves NaN from there on.
    """
    xp, count = ops.xp, rows.shape[-2]
    if count == 1:
        pivot = rows[..., :1]
        return rows / xp.sqrt(xp.where(pivot > 0, pivot, pivot * math.nan))
    half = count // 2
    top = upper_factor(ops, rows[..., :half, :])
    explained = ops.matmul(ops.transpose(top[..., half:count]), top[..., half:])
    rest = upper_factor(ops, rows[..., half:, half:] - explained)
    bottom = xp.concat([xp.zeros_like(rows[..., half:, :half]), rest], axis=-1)
    return xp.concat([top, bottom], axis=-2)


def substitute(ops: Products[A], lower: A, b: A, transpose: bool) -> A:
    """`Primitives.solve_triangular`."""
    if lower.shape[-1] <= 1:
        return b / lower if lower.shape[-1] else b
    half = lower.shape[-1] // 2
    first, second, corner = slice(half), slice(half, None), lower[..., half:, :half]
    if transpose:
        first, second, corner = second, first, ops.transpose(corner)
    known = substitute(ops, lower[..., first, first], b[..., first, :], transpose)
    rest = b[..., second, :] - ops.matmul(corner, known)
    parts = [known, substitute(ops, lower[..., second, second], rest, transpose)]
    return ops.xp.concat(parts[::-1] if transpose else parts, axis=-2)
