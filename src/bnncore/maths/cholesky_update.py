"""Adding one row to a Cholesky factor in ``d^2`` steps (Gill, Golub, Murray and Saunders, 1974)."""

from bnncore.backend import backend_of
from bnncore.maths.linalg import identity, transpose
from bnncore.typing import A

_BLOCK = 32  # the columns that one small product mixes


def _sums_before(x: A) -> A:
    """For `x` ``(blocks, width)``, the sum of all entries before each one, in row order."""
    ops, (blocks, width) = backend_of(x), x.shape
    xp = ops.xp
    inside, across = (xp.tril(1 - identity(size, x)) for size in (width, blocks))
    return ops.matmul(x, transpose(inside)) + ops.matmul(across, xp.sum(x, axis=1, keepdims=True))


def cholesky_update(lower: A, row: A) -> A:
    """The lower factor of ``lower lower' + row row'``, for `row` ``(d,)``.

    With ``p = lower^-1 row``, it is ``lower M`` for the factor ``M`` of ``I + p p'``. For
    ``t_j = 1 + p_0^2 + ... + p_j^2``, that has ``sqrt(t_j / t_(j-1))`` on its diagonal and
    ``p_i p_j / sqrt(t_j t_(j-1))`` below it. Nothing is subtracted, so a weak prior survives.
    """
    ops, size = backend_of(lower), lower.shape[0]
    xp, width = ops.xp, min(size, _BLOCK)
    blocks = -(-size // width)

    def by_block(x: A) -> A:
        """The rows of a matrix as ``(blocks, width, columns)``, filled up with zeros."""
        if padding := blocks * width - size:
            x = xp.concat([x, xp.zeros_like(x[:padding, :])], axis=0)
        return xp.reshape(x, (blocks, width, x.shape[1]))

    p = by_block(ops.solve_triangular(lower, row[:, None]))[..., 0]
    before = 1 + _sums_before(p * p)
    old, new = xp.sqrt(before), xp.sqrt(before + p * p)
    q, eye = p / new / old, identity(width, lower)
    # Each new column is a mix of its block's columns, and of one sum over all later blocks.
    mixing = (
        eye * (new / old)[..., None] + transpose(xp.tril(1 - eye)) * q[..., None] * p[:, None, :]
    )
    columns = by_block(transpose(lower))
    sums = ops.matmul(p[:, None, :], columns)[:, 0, :]
    later = ops.matmul(transpose(xp.tril(1 - identity(blocks, lower))), sums)
    mixed = ops.matmul(
        xp.concat([mixing, q[..., None]], axis=-1), xp.concat([columns, later[:, None, :]], axis=1)
    )
    return transpose(xp.reshape(mixed, (blocks * width, size))[:size, :])
