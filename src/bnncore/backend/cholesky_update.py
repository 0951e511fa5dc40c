"""Adding one row to a Cholesky factor in ``d^2`` steps (Gill, Golub, Murray and Saunders, 1974)."""

from typing import Protocol

from bnncore.typing import A, Device, Namespace

_BLOCK = 32  # the columns that one small product mixes


class Products(Protocol[A]):
    """The part of a backend on which the portable algorithms rest."""

    xp: Namespace[A]

    def device(self, x: A) -> Device: ...
    def transpose(self, x: A) -> A: ...
    def matmul(self, a: A, b: A) -> A: ...
    def solve_triangular(self, lower: A, b: A, transpose: bool = False) -> A: ...


def add_row(ops: Products[A], lower: A, row: A) -> A:
    """The lower factor of ``lower lower' + row row'``, for `row` ``(d,)``.

    With ``p = lower^-1 row``, it is ``lower M`` for the factor ``M`` of ``I + p p'``. For
    ``t_j = 1 + p_0^2 + ... + p_j^2``, that has ``sqrt(t_j / t_(j-1))`` on its diagonal and
    ``p_i p_j / sqrt(t_j t_(j-1))`` below it. Nothing is subtracted, so a weak prior survives.
    """
    xp, transpose, size = ops.xp, ops.transpose, lower.shape[0]
    width = min(size, _BLOCK)
    blocks = -(-size // width)
    eye, others = (xp.eye(n, dtype=lower.dtype, device=ops.device(lower)) for n in (width, blocks))
    later_inside, later_blocks = (transpose(xp.tril(1 - own)) for own in (eye, others))

    def by_block(x: A) -> A:
        """The rows of a matrix as ``(blocks, width, columns)``, filled up with zeros."""
        if padding := blocks * width - size:
            x = xp.concat([x, xp.zeros_like(x[:padding, :])], axis=0)
        return xp.reshape(x, (blocks, width, x.shape[1]))

    p = by_block(ops.solve_triangular(lower, row[:, None]))[..., 0]
    earlier_blocks = ops.matmul(transpose(later_blocks), xp.sum(p * p, axis=1, keepdims=True))
    before = 1 + earlier_blocks + ops.matmul(p * p, later_inside)
    old, new = xp.sqrt(before), xp.sqrt(before + p * p)
    q = p / new / old
    # Each new column is a mix of its block's columns, and of one sum over all later blocks.
    mixing = eye * (new / old)[..., None] + later_inside * q[..., None] * p[:, None, :]
    columns = by_block(transpose(lower))
    sums = ops.matmul(p[:, None, :], columns)[:, 0, :]
    later = ops.matmul(later_blocks, sums)
    mixed = ops.matmul(
        xp.concat([mixing, q[..., None]], axis=-1), xp.concat([columns, later[:, None, :]], axis=1)
    )
    return transpose(xp.reshape(mixed, (blocks * width, size))[:size, :])
