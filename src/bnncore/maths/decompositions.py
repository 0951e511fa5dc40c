"""Decompositions of Gram matrices and of their roots, which may be singular or badly scaled.

A library's derivatives divide by pivots and by gaps between eigenvalues, which dead units and
dependent columns make 0. But a Gram matrix ``X'X`` changes only to second order within its null
space, so holding that space still gives the exact first derivative. The second derivative would
then lack a term, and is made NaN.

A library's eigenvalues are accurate relative to the largest. Where columns differ much in scale,
the small ones are in the data all the same, and float64 finds them.
"""

import functools
import math
from collections.abc import Callable

from bnncore.arrays.transfer import float64_beside, move_like
from bnncore.backend import backend_of, get_backend
from bnncore.backend.registry import numpy
from bnncore.maths.linalg import (
    diagonal,
    epsilon,
    identity,
    rounding_level,
    semidefinite,
    transpose,
)
from bnncore.typing import Array

Pair = tuple[Array, Array]


def change(x: Array) -> Array:
    """Zeros that have the derivatives of `x`."""
    return x - backend_of(x).constant(x)


def undefined(order: int, unknown: Array, zeros: Array) -> Array:
    """A 0 whose derivatives in the `change` `zeros` are NaN from that order on, where `unknown`."""
    xp = backend_of(zeros).xp
    cusp = xp.abs(xp.where(unknown, zeros, xp.ones_like(zeros))) ** (order - 0.5)
    return xp.sum(xp.where(unknown, cusp, xp.zeros_like(cusp)))


def is_graded(squares: Array) -> bool:
    """Whether a Gram matrix with this diagonal would lose its small columns beside its large."""
    xp, largest = backend_of(squares).xp, backend_of(squares).xp.max(squares)
    return bool(xp.any((squares > 0) & (squares < 1e4 * epsilon(squares) * largest)))


def widened(x: Array) -> Array:
    """`x` in float64 on the host."""
    return numpy().asarray(backend_of(x).to_host(x), dtype=float)


def _largest_first(wide: Array) -> tuple[Array, Array]:
    """The order in which LAPACK best keeps small eigenvalues, and the matrix in that order."""
    xp = backend_of(wide).xp
    order = xp.argsort(-diagonal(wide))
    return order, xp.take(xp.take(wide, order, axis=0), order, axis=1)


def precise_eigvalsh(a: Array) -> Array:
    """``eigvalsh`` of a graded matrix."""
    host, wide = get_backend("numpy"), _largest_first(widened(a))[1]
    xp, squares = host.xp, diagonal(wide)
    if not is_graded(squares):
        return move_like(host.eigvalsh(wide), a)
    # Even float64 is too short. A root spans half as many digits, and unit columns give one.
    lengths = xp.sqrt(column_scales(squares))
    values, vectors = host.eigh(wide / lengths / lengths[:, None])
    root = xp.sqrt(xp.where(values < 0, 0, values))[:, None] * transpose(vectors) * xp.sqrt(squares)
    return move_like(xp.linalg.svdvals(root)[::-1] ** 2, a)


def precise_eigh(a: Array) -> Pair:
    """``eigh`` of a graded matrix."""
    # In its own library if that can: the host's BLAS threads would go on spinning beside torch's.
    dtype = float64_beside(a)
    wide = widened(a) if dtype is None else backend_of(a).xp.astype(a, dtype)
    ops, (order, wide) = backend_of(wide), _largest_first(wide)
    values, vectors = ops.eigh(wide)
    return move_like(values, a), move_like(ops.xp.take(vectors, ops.xp.argsort(order), axis=0), a)


def column_scales(squares: Array) -> Array:
    """What each column's rounding is relative to. A zero column takes in that of the largest."""
    xp = backend_of(squares).xp
    return xp.where(squares == 0, xp.max(squares), squares)


def are_null(squares: Array, vectors: Array, along: Array, level: float) -> Array:
    """Which `vectors` have only rounding error `along` them, on the scale of their own columns."""
    scales = backend_of(squares).matmul(column_scales(squares)[None, :], vectors**2)
    return along <= level * scales[0, :]


def follow(values: Array, null: Array, moved: Array) -> Pair:
    """The eigenpairs of ``diag(values) + moved``, for the `change` of a Gram matrix in its basis.

    They ascend, with the `null` ones first. Where other eigenvalues are equal to rounding, the
    vectors have no derivative.
    """
    ops = backend_of(values)
    xp, size = ops.xp, values.shape[0]
    eye, zeros = identity(size, values), xp.zeros_like(moved)
    still = null[:, None] & null & (eye == 0)
    gaps = xp.abs(values[:, None] - values)
    tied = (gaps <= max(16 * epsilon(values), 1e-12) * values) & ~still & (eye == 0)
    # The null eigenvalues are set apart below 0, so that no gap between two of them is 0.
    largest = xp.max(values)
    step = epsilon(values) ** 2 * xp.where(largest > 0, largest, xp.ones_like(largest))
    apart = -step * xp.arange(1, size + 1, dtype=values.dtype, device=ops.device(values))
    found, turn = ops.eigh(eye * xp.where(null, apart, values) + xp.where(still, zeros, moved))
    exact = ops.matmul(values[None, :], ops.constant(turn) ** 2)[0, :]
    unknown = undefined(2, still, moved)
    return exact + change(found) + unknown, turn + unknown + undefined(1, tied, moved)


def _eigh(decompose: Callable[[Array], Pair], a: Array) -> Pair:
    values, vectors = decompose(a)
    return semidefinite(values), vectors


def _smooth_eigh(decompose: Callable[[Array], Pair], a: Array) -> Pair:
    ops = backend_of(a)
    fixed = ops.constant(a)
    values, vectors = _eigh(decompose, fixed)
    rotated = ops.matmul(transpose(vectors), ops.matmul(a, vectors))
    null = are_null(diagonal(fixed), vectors, diagonal(ops.constant(rotated)), rounding_level(a))
    values, turn = follow(values, null | (values == 0), change(rotated))
    return values, ops.matmul(vectors, turn)


def gram_eigh(a: Array, precise: bool = False) -> Pair:
    """The eigenvalues of a Gram matrix, none below 0, and its eigenvectors in columns."""
    ops = backend_of(a)
    decompose = precise_eigh if precise else ops.eigh
    values, vectors = ops.differentiable(
        functools.partial(_eigh, decompose), functools.partial(_smooth_eigh, decompose), a
    )
    return values, vectors


def _root_eigh(rows: Array) -> Pair:
    singular_values, vectors = backend_of(rows).svd(rows)
    return singular_values**2, transpose(vectors)


def _smooth_root_eigh(rows: Array) -> Pair:
    ops = backend_of(rows)
    xp, fixed = ops.xp, ops.constant(rows)
    left, singular_values, right = xp.linalg.svd(fixed, full_matrices=False)
    values = singular_values**2
    null = are_null(
        ops.sum_squares(transpose(fixed)), transpose(right), values, rounding_level(rows) ** 2
    )
    moved = ops.matmul(transpose(left), change(rows))
    turned = singular_values[:, None] * right + xp.where(null[:, None], xp.zeros_like(moved), moved)
    values, turn = follow(values, null, change(ops.gram(transpose(turned))))
    # A null vector becomes 0, which leaves its direction with all the others outside the span.
    real = ops.matmul(xp.astype(null[None, :], rows.dtype), ops.constant(turn) ** 2)[0, :] < 0.5
    lengths = xp.sqrt(xp.where(real, values, xp.ones_like(values)))
    vectors = ops.matmul(transpose(turned), turn) * (xp.astype(real, rows.dtype) / lengths)
    unknown = undefined(2, null[:, None], moved)
    return values + unknown, vectors + unknown


def root_eigh(rows: Array) -> Pair:
    """The leading eigenpairs of ``rows' rows``, one per row, without forming it."""
    if rows.shape[0] >= rows.shape[1]:  # nothing lies outside the span, so null vectors count
        return _root_eigh(rows)
    values, vectors = backend_of(rows).differentiable(_root_eigh, _smooth_root_eigh, rows)
    return values, vectors


def _smooth_qr(x: Array, level: float) -> tuple[Array, Array, Array, Array]:
    """Whether `x` has dependent columns, its fixed ``Q``, and if it has none, ``Q`` and ``R``."""
    ops = backend_of(x)
    xp, fixed = ops.xp, ops.constant(x)
    basis, triangle = xp.linalg.qr(fixed)
    dependent = xp.any(diagonal(triangle) ** 2 <= level**2 * ops.sum_squares(transpose(fixed)))
    # An invalid derivative would pass through the branch that `where` leaves out: mask the input.
    moving_basis, moving_triangle = xp.linalg.qr(xp.where(dependent, basis, x))
    return dependent, basis, moving_basis, xp.where(dependent, triangle, moving_triangle)


def _smooth_square_root(x: Array) -> Array:
    ops, moved = backend_of(x), change(x)
    dependent, basis, _, triangle = _smooth_qr(x, math.sqrt(epsilon(x)))
    # As Q Q'X = X, the Gram matrix of Q'X has the first derivative of X'X, with Q held still.
    inside = ops.matmul(transpose(basis), moved) + undefined(2, dependent, moved)
    return triangle + ops.xp.where(dependent, inside, ops.xp.zeros_like(inside))


def square_root(x: Array) -> Array:
    """A square ``R`` with ``R'R = x'x``, for a tall `x`. Only ``R'R`` has the right derivatives."""
    ops = backend_of(x)
    return ops.differentiable(ops.qr_triangle, _smooth_square_root, x)


def _smooth_span(x: Array) -> Array:
    dependent, fixed, moving, _ = _smooth_qr(x, rounding_level(x))
    return backend_of(x).xp.where(dependent, fixed, moving)


def span(x: Array) -> Array:
    """Orthonormal columns that span those of a tall `x`. If those are dependent, they are fixed."""
    ops = backend_of(x)
    return ops.differentiable(lambda x: ops.xp.linalg.qr(x)[0], _smooth_span, x)
