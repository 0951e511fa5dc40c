"""Decompositions of Gram matrices and of their roots, which may be singular or badly scaled.

A library's derivatives divide by pivots and by the gaps between eigenvalues, and dead units or
dependent columns make those 0. But within its null space, a Gram matrix ``X'X`` changes only to
second order, so holding that space fixed still gives the exact first derivative. The second
derivative would then lack a term, so it is made NaN.

A library's eigenvalues are accurate only relative to the largest. A matrix whose columns differ
greatly in scale is called graded. Its small eigenvalues are still determined by the data, and the
precise functions here find them in float64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from bnncore.backend import backend_of, get_backend
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import float64_beside, move_like
from bnncore.maths.linalg import (
    diagonal,
    epsilon,
    identity,
    rounding_level,
    semidefinite,
    transpose,
)
from bnncore.maths.special import is_zero, safe_sqrt
from bnncore.typing import A, Array, HostArray

_Decomposition: TypeAlias = Callable[[A], tuple[A, A]]


def change(x: A) -> A:
    """An array of zeros that has the derivatives of `x`."""
    return x - backend_of(x).constant(x)


def is_tracked(x: Array) -> bool:
    """Whether a derivative may be taken through `x`. A traced program may be given one later."""
    ops = backend_of(x)
    if ops.compiles_by_shape():
        return not ops.readable(x)
    return ops.differentiable(lambda _: False, lambda _: True, x)


def undefined(order: int, unknown: A, zeros: A) -> A:
    """A zero to add to a result, which marks some of its derivatives as unknown.

    `zeros` comes from `change`. In those of its entries where `unknown` is true, the derivatives
    of this `order` and above are NaN.
    """
    xp = backend_of(zeros).xp
    cusp = xp.abs(xp.where(unknown, zeros, xp.ones_like(zeros))) ** (order - 0.5)
    return xp.sum(xp.where(unknown, cusp, xp.zeros_like(cusp)))


def is_graded(squares: Array) -> bool:
    """Whether a Gram matrix with this diagonal would lose its small columns to rounding."""
    ops = backend_of(squares)
    lost = (squares > 0) & (squares < 1e4 * epsilon(squares) * ops.xp.max(squares))
    return not ops.all_true(~lost)


def widened(x: Array) -> HostArray:
    """Convert `x` to a NumPy array in float64."""
    return numpy().asarray(backend_of(x).to_host(x), dtype=float)


def _largest_first(wide: A) -> tuple[A, A]:
    """The order in which LAPACK best keeps small eigenvalues, and the matrix in that order."""
    xp = backend_of(wide).xp
    order = xp.argsort(-diagonal(wide))
    return order, xp.take(xp.take(wide, order, axis=0), order, axis=1)


def precise_eigvalsh(a: A) -> A:
    """The eigenvalues of a graded matrix, including the small ones."""
    host, wide = get_backend("numpy"), _largest_first(widened(a))[1]
    xp, squares = numpy(), diagonal(wide)
    if not is_graded(squares):
        return move_like(host.eigvalsh(wide), a)
    # Even float64 has too few digits. A square root of the matrix needs only half as many, and
    # one can be found accurately after the columns are scaled to unit length.
    lengths = xp.sqrt(column_scales(squares))
    values, vectors = host.eigh(wide / lengths / lengths[:, None])
    root = xp.sqrt(xp.where(values < 0, 0, values))[:, None] * transpose(vectors) * xp.sqrt(squares)
    return move_like(xp.linalg.svdvals(root)[::-1] ** 2, a)


def precise_eigh(a: A) -> tuple[A, A]:
    """The eigenvalues and eigenvectors of a graded matrix, including the small ones."""
    # Stay in the array's own library if it has float64, because the host's BLAS threads would
    # go on spinning beside torch's.
    dtype = float64_beside(a)
    wide = widened(a) if dtype is None else backend_of(a).xp.astype(a, dtype)
    ops, (order, wide) = backend_of(wide), _largest_first(wide)
    values, vectors = ops.eigh(wide)
    return move_like(values, a), move_like(ops.xp.take(vectors, ops.xp.argsort(order), axis=0), a)


def column_scales(squares: A) -> A:
    """The scale of each column's rounding error. A column of zeros takes the largest scale."""
    xp = backend_of(squares).xp
    return xp.where(is_zero(squares), xp.max(squares), squares)


def are_null(squares: A, vectors: A, along: A, level: float) -> A:
    """Which `vectors` have only rounding error `along` them, on the scale of their own columns."""
    scales = backend_of(squares).matmul(column_scales(squares)[None, :], vectors**2)
    null: A = along <= level * scales[0, :]
    return null


def ties(values: Array, null: Array, width: float = 0.0) -> Any:
    """The pairs of eigenvalues, not both `null`, that agree to rounding or within this `width`."""
    width = max(width, 8 * epsilon(values), 1e-12)
    gaps = backend_of(values).xp.abs(values[:, None] - values)
    close = gaps <= width * (values[:, None] + values)
    both_null = backend_of(values).xp.logical_and(null[:, None], null)
    return close & ~both_null & (identity(values.shape[0], values) < 1)


def follow(values: A, null: Any, tied: Any, moved: A) -> tuple[A, A]:
    """The eigenpairs of ``diag(values) + moved``, by perturbation theory to second order.

    `moved` is the `change` of a Gram matrix, written in the basis of its eigenvectors. Vectors do
    not turn towards each other if both are `null`, or if they are `tied`. What that leaves out of
    a tie's first derivative is for the caller to supply.
    """
    ops = backend_of(values)
    xp, eye = ops.xp, identity(values.shape[0], values)
    held = tied | (null[:, None] & null & (eye < 1))
    still = xp.astype(held, values.dtype) + eye
    gaps = xp.where(still > 0, xp.full_like(eye, math.inf), values - values[:, None])
    turn = moved / gaps
    second = ops.matmul(moved, turn)
    rotation = eye + turn + (second - turn * diagonal(moved)) / gaps - still * ops.gram(turn) / 2
    unknown = undefined(2, held, moved) + undefined(3, ~held, moved)
    return values + diagonal(moved + second) + unknown, rotation + unknown


def _live_columns(a: A) -> HostArray | None:
    """Which columns of a matrix are not 0, if it pays to set the others aside."""
    ops = backend_of(a)
    if a.ndim != 2 or ops.compiles_by_shape() or not ops.readable(a) or a.shape[0] < 256:
        return None
    live = ~ops.to_host(ops.xp.all(is_zero(a), axis=0))
    return live if 0 < live.mean() < 15 / 16 else None


def _eigh(decompose: _Decomposition[A], a: A) -> tuple[A, A]:
    """Dead units and blank pixels give columns of zeros, whose axes are eigenvectors already."""
    if (live := _live_columns(a)) is None:
        values, vectors = decompose(a)
        return semidefinite(values), vectors
    ops = backend_of(a)
    xp, indices = ops.xp, (live.nonzero()[0], (~live).nonzero()[0], live.cumsum() * live)
    kept, dead, places = (ops.from_host(own, xp.int32, ops.device(a)) for own in indices)
    values, vectors = decompose(xp.take(xp.take(a, kept, axis=0), kept, axis=1))
    vectors = xp.take(xp.concat([xp.zeros_like(vectors[:1, :]), vectors]), places, axis=0)
    axes = xp.take(identity(a.shape[0], a), dead, axis=1)
    values = xp.concat([xp.zeros_like(axes[0, :]), semidefinite(values)])
    return values, xp.concat([axes, vectors], axis=1)


def _in_eigenbasis(a: A, values: A, vectors: A) -> tuple[A, A]:
    """Which of the constant eigenpairs of `a` are null, and its `change` in their basis."""
    ops = backend_of(a)
    rotated = ops.matmul(transpose(vectors), ops.matmul(a, vectors))
    squares, along = diagonal(ops.constant(a)), diagonal(ops.constant(rotated))
    null = are_null(squares, vectors, along, rounding_level(a))
    return ops.xp.logical_or(null, is_zero(values)), change(rotated)


def _smooth_eigh(decompose: _Decomposition[A], a: A) -> tuple[A, A]:
    ops = backend_of(a)
    values, vectors = _eigh(decompose, ops.constant(a))
    null, moved = _in_eigenbasis(a, values, vectors)
    tied = ties(values, null)
    values, rotation = follow(values, null, tied, moved)
    return values, ops.matmul(vectors, rotation + undefined(1, tied, moved))


def stretched_vectors(a: A, values: A, vectors: A, amounts: Sequence[float]) -> list[A]:
    """Copies of the eigenvectors of `a`, whose derivatives stretch those of close eigenvalues.

    With an amount of 1, they keep ``vectors' a vectors`` diagonal where no rotation can.
    """
    if a.ndim == 1 or not is_tracked(a):
        return [vectors for _ in amounts]
    ops = backend_of(a)
    xp, values, vectors = ops.xp, ops.constant(values), ops.constant(vectors)
    null, moved = _in_eigenbasis(a, values, vectors)
    # A rotation's relative error is epsilon over the gap, and a stretch's is the gap squared.
    tied = ties(values, null, epsilon(a) ** (1 / 3))
    stretch = -moved / xp.where(tied, values[:, None] + values, xp.full_like(moved, math.inf))
    rotation = follow(values, null, tied, moved)[1]
    copies = (ops.matmul(vectors, rotation + amount * stretch) for amount in amounts)
    # A compiler drops all of this unless a derivative is taken.
    return [vectors + ops.differentiable(xp.zeros_like, change, own) for own in copies]


def gram_eigh(a: A, precise: bool = False) -> tuple[A, A]:
    """The eigenvalues of a Gram matrix, which are never negative, and its eigenvectors."""
    ops = backend_of(a)
    if a.ndim == 1:  # a diagonal matrix and the identity, each as its diagonal
        return a, ops.xp.ones_like(a)
    decompose = precise_eigh if precise else ops.eigh
    values, vectors = ops.differentiable(
        functools.partial(_eigh, decompose), functools.partial(_smooth_eigh, decompose), a
    )
    return values, vectors


def graded_eigh(a: A) -> tuple[A, A]:
    """Eigenvalues ``(d,)``, none below 0, and eigenvectors in columns of a Gram matrix ``(d, d)``.

    It works in float64 if the columns differ too much in scale for their dtype, and gives NaN if
    `a` is not finite. A diagonal comes as ``(d,)``, and its eigenvectors are a vector of ones.
    """
    if a.ndim == 1:
        return gram_eigh(a)
    ops, squares = backend_of(a), diagonal(a)
    if not ops.readable(squares):
        return gram_eigh(a)
    if not ops.all_finite(squares):
        return ops.xp.full_like(squares, math.nan), ops.xp.full_like(a, math.nan)
    return gram_eigh(a, precise=is_graded(squares))


def _root_eigh(rows: A) -> tuple[A, A]:
    singular_values, vectors = backend_of(rows).svd(rows)
    return singular_values**2, transpose(vectors)


def _smooth_root_eigh(rows: A) -> tuple[A, A]:
    ops = backend_of(rows)
    xp, fixed = ops.xp, ops.constant(rows)
    left, singular_values, right = ops._decompose("svd", fixed, full_matrices=False)
    values = singular_values**2
    null = are_null(
        ops.sum_squares(transpose(fixed)), transpose(right), values, rounding_level(rows) ** 2
    )
    moved = ops.matmul(transpose(left), change(rows))
    rotated = singular_values[:, None] * right + xp.where(
        null[:, None], xp.zeros_like(moved), moved
    )
    tied, bent = ties(values, null), change(ops.gram(transpose(rotated)))
    values, rotation = follow(values, null, tied, bent)
    # A null vector becomes 0, which leaves its direction with all the others outside the span.
    lengths = xp.sqrt(xp.where(null, xp.ones_like(values), values))
    vectors = ops.matmul(transpose(rotated), rotation) * (
        xp.astype(xp.logical_not(null), rows.dtype) / lengths
    )
    unknown = undefined(2, null[:, None], moved)
    return values + unknown, vectors + unknown + undefined(1, tied, bent)


def root_eigh(rows: A) -> tuple[A, A]:
    """The leading eigenpairs of ``rows' rows``, one per row, without forming it."""
    if rows.shape[0] >= rows.shape[1]:  # the span is everything, so null vectors are needed
        return _root_eigh(rows)
    fast: _Decomposition[A] = _root_eigh
    smooth: _Decomposition[A] = _smooth_root_eigh
    return backend_of(rows).differentiable(fast, smooth, rows)


def _eigen_root(a: A) -> tuple[A, A, A]:
    """The symmetric root of each matrix, with that root's eigenvalues and eigenvectors."""
    ops = backend_of(a)
    xp, (values, vectors) = ops.xp, ops.eigh(a)
    # The most negative eigenvalue shows how large rounding is. Keeping those of that size would
    # put noise of sqrt(epsilon) between the draws at two identical inputs.
    rounding = 4 * epsilon(values) * values[..., -1:] - 2 * xp.clip(values[..., :1], max=0.0)
    lengths = xp.sqrt(xp.where(values <= rounding, xp.zeros_like(values), values))
    return ops.matmul(vectors * lengths[..., None, :], transpose(vectors)), lengths, vectors


def _smooth_root(a: A) -> A:
    """Solve ``R X + X R + X X = change(a)`` to second order, which divides by no gap."""
    ops = backend_of(a)
    xp, (root, lengths, vectors) = ops.xp, _eigen_root(ops.constant(a))
    moved = ops.matmul(transpose(vectors), ops.matmul(change(a), vectors))
    sums = lengths[..., :, None] + lengths[..., None, :]
    null = is_zero(sums)
    sums = xp.where(null, xp.full_like(sums, math.inf), sums)
    inside = (moved - ops.matmul(moved / sums, moved / sums)) / sums
    unknown = undefined(2, null, moved) + undefined(3, xp.logical_not(null), moved)
    return root + ops.matmul(vectors, ops.matmul(inside, transpose(vectors))) + unknown


def symmetric_root(a: A) -> A:
    """The root of semidefinite matrices that is smooth even where eigenvalues repeat."""
    smooth: Callable[[A], A] = _smooth_root
    return backend_of(a).differentiable(lambda a: _eigen_root(a)[0], smooth, a)


def covariance_root(covariance: A) -> A:
    """``R`` with ``R R' = covariance``, for matrices that may be singular."""
    xp = backend_of(covariance).xp
    # In units of correlation, a point of small variance is not lost beside one of large.
    deviation = safe_sqrt(diagonal(covariance))[..., None]
    unit = xp.where(deviation > 0, deviation, xp.ones_like(deviation))
    return deviation * symmetric_root(covariance / unit / transpose(unit))


def _smooth_qr(x: A, level: float) -> tuple[A, A, A, A]:
    """A QR factorisation whose derivatives stay finite when the columns of `x` are dependent.

    It returns whether they are, a ``Q`` without derivatives, and then ``Q`` and ``R`` with the
    derivatives that hold for independent columns.
    """
    ops = backend_of(x)
    xp, fixed = ops.xp, ops.constant(x)
    basis, triangle = ops._decompose("qr", fixed)
    dependent = xp.any(diagonal(triangle) ** 2 <= level**2 * ops.sum_squares(transpose(fixed)))
    # An invalid derivative would pass through the branch that `where` leaves out: mask the input.
    moving_basis, moving_triangle = ops._decompose("qr", xp.where(dependent, basis, x))
    return dependent, basis, moving_basis, xp.where(dependent, triangle, moving_triangle)


def _smooth_square_root(x: A) -> A:
    ops, moved = backend_of(x), change(x)
    dependent, basis, _, triangle = _smooth_qr(x, math.sqrt(epsilon(x)))
    # As Q Q'X = X, the Gram matrix of Q'X has the first derivative of X'X, with Q held still.
    inside = ops.matmul(transpose(basis), moved) + undefined(2, dependent, moved)
    return triangle + ops.xp.where(dependent, inside, ops.xp.zeros_like(inside))


def triangular_root(x: A) -> A:
    """``R`` ``(d, d)`` with ``R'R = x'x``, for a tall `x`. Only ``R'R`` has true derivatives."""
    ops = backend_of(x)
    smooth: Callable[[A], A] = _smooth_square_root
    return ops.differentiable(ops.qr_triangle, smooth, x)


def _smooth_span(x: A) -> A:
    dependent, fixed, moving, _ = _smooth_qr(x, rounding_level(x))
    return backend_of(x).xp.where(dependent, fixed, moving)


def orthonormal_basis(x: A) -> A:
    """Orthonormal columns ``(d, k)`` that span those of a tall `x` ``(d, k)``.

    If the columns of `x` are dependent, the result is held constant under differentiation.
    """
    ops = backend_of(x)
    smooth: Callable[[A], A] = _smooth_span
    return ops.differentiable(lambda x: ops._decompose("qr", x)[0], smooth, x)
