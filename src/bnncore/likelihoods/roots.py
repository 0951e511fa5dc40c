"""The forms that a likelihood's root can have. Only the dense one holds a matrix per row."""

import math
from dataclasses import dataclass, replace
from typing import Self

from bnncore.backend import backend_of
from bnncore.jacobians.root import Root
from bnncore.maths.axes import by_rows
from bnncore.maths.linalg import as_matrix, identity, project, transpose
from bnncore.typing import Array


@dataclass(frozen=True, eq=False)
class DenseRoot(Root):
    """Any root, as `matrices` ``(n, ..., c, k)``. An array from ``fisher_root`` becomes this."""

    matrices: Array

    def fits(self, shape: tuple[int, ...]) -> bool:
        return tuple(self.matrices.shape[:-1]) == shape

    def rank(self, outputs: int) -> int:
        return int(self.matrices.shape[-1])

    def directions(self, z: Array) -> Array:
        ops, last = backend_of(z), z.ndim - 1
        columns = ops.xp.permute_dims(z, (0, *range(2, last + 1), 1))
        product = ops.matmul(self.matrices, columns)
        return ops.xp.permute_dims(product, (0, last, *range(1, last)))

    def _transpose_times(self, x: Array) -> Array:
        return backend_of(x).matmul(transpose(self.matrices), x)

    def _squares(self, shape: tuple[int, int], like: Array) -> Array:
        return backend_of(like).sum_squares(self.matrices)

    def _squares_along(self, columns: Array, shape: tuple[int, int]) -> Array:
        along = project(transpose(self.matrices), columns)
        return backend_of(columns).sum_squares(transpose(along))

    def total(self, shape: tuple[int, int], like: Array) -> Array:
        return backend_of(like).gram(as_matrix(transpose(self.weighted(self.matrices))))


@dataclass(frozen=True, eq=False)
class DiagonalRoot(Root):
    """The root for outputs that are independent of each other.

    Parameters
    ----------
    scale
        The square root of each output's curvature, in the outputs' shape ``(n, ..., c)``.
    """

    scale: Array

    def fits(self, shape: tuple[int, ...]) -> bool:
        return tuple(self.scale.shape) == shape

    def directions(self, z: Array) -> Array:
        return z * self.scale[:, None, ...]

    def flattened(self) -> Self:
        shape = self.scale.shape[0], math.prod(self.scale.shape[1:])
        return replace(self, scale=backend_of(self.scale).xp.reshape(self.scale, shape))

    def curvature_times(self, x: Array) -> Array:
        return self.scale * self.scale * x

    def _transpose_times(self, x: Array) -> Array:
        return self.scale[..., None] * x

    def _squares(self, shape: tuple[int, int], like: Array) -> Array:
        return self.scale * self.scale


def _softmax_directions(z: Array, scale: Array) -> Array:
    # The square root diag(sqrt p) - p sqrt(p)' maps sqrt(p) to 0. A reflection of the last axis
    # onto sqrt(p) therefore leaves that axis out.
    xp = backend_of(z).xp
    last = -xp.sum(z * scale[..., :-1], axis=-1, keepdims=True) / (1 + scale[..., -1:])
    z = xp.concat([z, last], axis=-1) * scale
    return z - scale * scale * xp.sum(z, axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False)
class SoftmaxRoot(Root):
    """A root of softmax's curvature ``diag(p) - p p'``, which has the rank ``c - 1``.

    Parameters
    ----------
    scale
        ``sqrt(p)``, in the outputs' shape ``(n, ..., c)``.
    """

    scale: Array

    def fits(self, shape: tuple[int, ...]) -> bool:
        return tuple(self.scale.shape) == shape

    def rank(self, outputs: int) -> int:
        return outputs - 1

    def directions(self, z: Array) -> Array:
        return by_rows(_softmax_directions, z, self.scale[:, None, ...])

    def curvature_times(self, x: Array) -> Array:
        xp, p = backend_of(x).xp, self.scale * self.scale
        for _ in range(2):  # for a confident class, the first difference is mostly rounding
            x = x - xp.sum(p * x, axis=-1, keepdims=True)
        return p * x

    def _transpose_times(self, x: Array) -> Array:
        p = self.scale * self.scale
        return self.scale[..., None] * (x - backend_of(x).matmul(p[:, None, :], x))

    def _squares(self, shape: tuple[int, int], like: Array) -> Array:
        xp, p = backend_of(like).xp, self.scale * self.scale
        # 1 - p cancels for a confident class, so sum the others.
        others = xp.sum(xp.where(p > 0.75, xp.zeros_like(p), p), axis=-1, keepdims=True)
        return p * xp.where(p > 0.75, others, 1 - p)

    def _squares_along(self, columns: Array, shape: tuple[int, int]) -> Array:
        # This is the variance of a column's entries under p. About a confident class's entry, both
        # moments are as small as the other classes' share, and so is their rounding.
        ops, p = backend_of(columns), self.scale * self.scale
        xp, confident = ops.xp, ops.xp.astype(p > 0.75, p.dtype)
        rest, centre = p * (1 - confident), ops.matmul(confident, columns)
        share, mean = xp.sum(rest, axis=-1, keepdims=True), ops.matmul(rest, columns)
        second = ops.matmul(rest, columns * columns) - centre * (2 * mean - share * centre)
        variance = second - (mean - share * centre) ** 2
        return xp.where(variance < 0, xp.zeros_like(variance), variance)  # negative by rounding

    def total(self, shape: tuple[int, int], like: Array) -> Array:
        products = backend_of(like).gram(self.weighted(self.scale * self.scale))
        return super().total(shape, like) - (1 - identity(shape[1], like)) * products
