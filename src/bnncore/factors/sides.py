"""The square matrices on either side of a Kronecker product.

Each is held whole, ``(m, m)``, or as its diagonal, ``(m,)``. The eigenvectors of a diagonal one are
the identity, and so are held as ones.
"""

from bnncore.backend import backend_of
from bnncore.maths.kfac import turn
from bnncore.maths.linalg import diagonal, identity, transpose
from bnncore.typing import Array


def side_diagonal(side: Array) -> Array:
    """Its diagonal, ``(m,)``."""
    return side if side.ndim == 1 else diagonal(side)


def side_matrix(side: Array) -> Array:
    """Its matrix, ``(m, m)``."""
    return identity(side.shape[0], side) * side if side.ndim == 1 else side


def side_transpose(side: Array) -> Array:
    """Its transpose, in the same form."""
    return side if side.ndim == 1 else transpose(side)


def transform(x: Array, right: Array, left: Array) -> Array:
    """``left' X right`` for eigenvectors, and each ``X`` flattened along the last axis of `x`."""
    return backend_of(x).fused(_transform, x, right, left)


def _transform(x: Array, right: Array, left: Array) -> Array:
    xp = backend_of(x).xp
    y = turn(xp.reshape(x, (*x.shape[:-1], left.shape[0], right.shape[0])), right)
    return xp.reshape(transpose(turn(transpose(y), left)), x.shape)
