"""The Hessian of the negative log-likelihood in a model's outputs, never formed row by row."""

from dataclasses import dataclass

from bnncore.backend import backend_of
from bnncore.maths.linalg import identity
from bnncore.typing import Array


@dataclass(frozen=True)
class OutputHessian:
    """For each row ``weight R'R``, where row ``k`` of ``R`` is ``scale_k (e_k - centre)``.

    `scale` and `centre` have the outputs' shape ``(n, ..., c)`` and `weight` is ``(n,)``. None
    stands for 1, 0 and 1. Softmax has ``scale = sqrt(p)`` and ``centre = p``.
    """

    scale: Array | None = None
    centre: Array | None = None
    weight: Array | None = None

    @property
    def is_identity(self) -> bool:
        return self.scale is None and self.weight is None

    def rows(self, rows: slice) -> "OutputHessian":
        parts = (self.scale, self.centre, self.weight)
        return OutputHessian(*(None if x is None else x[rows, ...] for x in parts))

    def weighted(self, x: Array) -> Array:
        """Each row of `x` ``(n, ...)`` times the root of its weight."""
        if self.weight is None:
            return x
        xp = backend_of(x).xp
        return x * xp.reshape(xp.sqrt(self.weight), (x.shape[0], *[1] * (x.ndim - 1)))

    def apply(self, x: Array) -> Array:
        """``sqrt(weight) R x`` for `x` of shape ``(n, c, m)``."""
        if self.centre is not None:
            x = x - backend_of(x).matmul(self.centre[:, None, :], x)
        return self.weighted(x if self.scale is None else self.scale[..., None] * x)

    def directions(self, z: Array) -> Array:
        """``z'R`` for `z` of shape ``(n, k, ..., c)``: the vectors to propagate backwards."""
        if self.scale is not None:
            z = z * self.scale[:, None, ...]
        if self.centre is not None:
            z = z - self.centre[:, None, ...] * backend_of(z).xp.sum(z, axis=-1, keepdims=True)
        return z

    def basis_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of `basis`'s argument for a row's outputs. Softmax has one direction fewer."""
        return shape if self.centre is None else (*shape[:-1], shape[-1] - 1)

    def basis(self, z: Array) -> Array:
        """`directions` for unit vectors `z` ``(n, k, *basis_shape)``, which make up the Hessian."""
        if self.centre is None or self.scale is None:
            return self.directions(z)
        # A reflection of the last axis onto sqrt(p), which R maps to 0, leaves that axis out.
        xp, root = backend_of(z).xp, self.scale[:, None, ...]
        last = -xp.sum(z * root[..., :-1], axis=-1, keepdims=True) / (1 + root[..., -1:])
        return self.directions(xp.concat([z, last], axis=-1))

    def diagonal(self, shape: tuple[int, int], like: Array) -> Array:
        """Each row's diagonal, ``(n, c)``."""
        ops = backend_of(like)
        xp, p = ops.xp, self.centre
        if self.scale is None:
            values = xp.ones(shape, dtype=like.dtype, device=ops.device(like))
        else:
            values = self.scale * self.scale
        if p is not None:  # 1 - p cancels for a confident class, so sum the others
            others = xp.sum(xp.where(p > 0.75, xp.zeros_like(p), p), axis=-1, keepdims=True)
            values = values * xp.where(p > 0.75, others, 1 - p)
        return values if self.weight is None else values * self.weight[:, None]

    def total(self, shape: tuple[int, int], like: Array) -> Array:
        """The sum over the rows, ``(c, c)``."""
        ops, eye = backend_of(like), identity(shape[1], like)
        total = eye * ops.xp.sum(self.diagonal(shape, like), axis=0)
        if self.centre is None:
            return total
        return total - (1 - eye) * ops.gram(self.weighted(self.centre))
