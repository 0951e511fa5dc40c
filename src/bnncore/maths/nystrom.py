"""The leading eigenpairs of a matrix from its products (Halko, Martinsson and Tropp, 2011)."""

import math

from bnncore.backend import backend_of
from bnncore.backend.memory import capacity, reserve
from bnncore.backend.transfer import move_like
from bnncore.maths.decompositions import (
    change,
    column_scales,
    follow,
    is_graded,
    orthonormal_basis,
    ties,
    undefined,
    widened,
)
from bnncore.maths.linalg import epsilon, identity, transpose
from bnncore.typing import Array, Rng

_OVERSAMPLING = 10
_STAGES = 8


def _inverse_root(core: Array, floor: Array, complete: bool) -> tuple[Array, Array]:
    """``T`` with ``T T'`` the pseudo-inverse of a sketch's `core`, and what it leaves as rounding.

    Products ``J'(J v)`` hold eigenvalues far below the rounding of the largest, which one ``eigh``
    would lose. So each stage takes those that it resolves, and the next goes on with the rest.
    The exact core is symmetric, so the asymmetry of what is left measures its rounding. The
    quadratic form `floor` is the rounding that ``J v`` itself leaves.
    """
    ops = backend_of(core)
    xp, rest, roots = ops.xp, identity(core.shape[0], core), []
    for _ in range(_STAGES):
        part = ops.matmul(transpose(rest), ops.matmul(core, rest))
        values, vectors = ops.eigh((part + transpose(part)) / 2)
        rest = ops.matmul(rest, vectors)
        # The vectors that earlier stages took have been set to 0.
        left = ops.sum_squares(transpose(rest)) > 0.25
        asymmetry = xp.max(xp.sum(xp.abs(part - transpose(part)), axis=0))
        rounding = asymmetry + xp.sum(rest * ops.matmul(floor, rest), axis=0)
        kept = left & (values > rounding) & (values > math.sqrt(epsilon(core)) * values[-1])
        if not complete:  # the last few are beyond the rank, and too few to show their rounding
            kept = kept & (xp.sum(xp.astype(left, core.dtype)) > _OVERSAMPLING / 2)
        taken = xp.astype(kept, core.dtype)
        root = rest * (taken / xp.sqrt(xp.where(kept, values, xp.ones_like(values))))
        roots.append(root)
        rest = rest * (1 - taken)
        rest = rest - ops.matmul(root, ops.matmul(transpose(root), ops.matmul(core, rest)))
        if ops.readable(kept) and not bool(xp.any(kept)):
            break
    joined = xp.concat(roots, axis=1)
    used = xp.argsort(-xp.astype(xp.any(joined != 0, axis=0), core.dtype))[: core.shape[0]]
    return xp.take(joined, used, axis=1), xp.max(xp.abs(values) * (1 - taken))


def _principal_rows(rank: int, rows: Array) -> Array:
    """The `rank` longest orthogonal combinations of the `rows`, with the same Gram matrix."""
    ops, fixed = backend_of(rows), backend_of(rows).constant(rows)
    xp, triangle = ops.xp, ops.qr_triangle(transpose(fixed))
    if ops.readable(triangle) and is_graded(ops.sum_squares(fixed)):
        triangle = widened(triangle)
    rows = ops.matmul(move_like(backend_of(triangle).svd(triangle)[1], fixed), rows)
    if rank >= rows.shape[0]:
        return rows

    def smooth(rows: Array) -> Array:
        # Only the turn between the rows that stay and those that go changes the result.
        moved = change(ops.gram(transpose(rows)))
        values = ops.constant(ops.sum_squares(rows))
        null, stays = values == 0, xp.arange(values.shape[0], device=ops.device(rows)) < rank
        tied = ties(values, null)
        rotation = follow(values, null, tied, moved)[1][:, :rank]
        unknown = undefined(1, tied & stays & ~stays[:, None], moved)
        return ops.matmul(transpose(rotation), rows) + unknown

    return ops.differentiable(lambda rows: rows[:rank, :], smooth, rows)


def first_test_vectors(size: int, rank: int, like: Array, rng: Rng) -> Array:
    """Random orthonormal columns ``(size, k)`` for a range finder, up to ten more than `rank`."""
    shape = (size, min(size, rank + _OVERSAMPLING))
    advice = f"Use a rank of at most {capacity(like) // size - _OVERSAMPLING}"
    reserve("The low-rank sketch", shape[::-1], like, advice, _OVERSAMPLING + 1)
    return orthonormal_basis(backend_of(like).normal(rng, shape, like))


def nystrom(test: Array, image: Array, rank: int) -> tuple[Array, Array]:
    """Approximate a semidefinite matrix from its `image` of orthonormal columns `test` ``(d, k)``.

    Gives the eigenvectors times the roots of their eigenvalues, ``(rank, d)``, and the size of the
    eigenvalues that may have been lost in rounding. The result is exact if the matrix has no higher
    rank, and otherwise never exceeds it.
    """
    ops, (size, count) = backend_of(image), image.shape
    xp, core = ops.xp, ops.matmul(transpose(test), image)
    scales = column_scales(xp.max(xp.abs(ops.constant(image)), axis=1))
    floor = ops.gram(4 * epsilon(image) * xp.sqrt(scales)[:, None] * ops.constant(test))
    mixing, rounding = _inverse_root(ops.constant(core), floor, count == size)
    dropped = xp.all(mixing == 0, axis=0)
    # This factor is the identity, and carries the core's derivatives.
    moved = ops.matmul(transpose(mixing), ops.matmul(change(core + transpose(core)) / 2, mixing))
    lower = ops.cholesky(identity(count, image) + moved)
    unknown = undefined(2, xp.any(dropped), change(core))
    mixing = ops.solve_triangular(lower, transpose(mixing)) + unknown
    rows = _principal_rows(rank, ops.matmul(mixing, transpose(image)))
    return rows, rounding * xp.astype(xp.any(dropped[: rows.shape[0]]), image.dtype)
