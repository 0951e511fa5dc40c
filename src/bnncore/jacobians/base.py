"""Jacobians of ``c`` outputs at ``n`` rows in ``d`` parameters, kept factored where they can be.

A layer's parameters are its weight ``(out, in)`` row by row, with the bias as the last column.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bnncore.arrays.memory import CHUNK, capacity, chunks, reserve
from bnncore.backend import backend_of
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.root import OutputHessian
from bnncore.maths.linalg import as_matrix, concat, identity, project, transpose
from bnncore.maths.special import safe_sqrt
from bnncore.typing import Array


class Jacobian(ABC):
    """The operations that curvature and predictions need. The defaults go through `dense`."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """``(n, c, d)``."""

    @property
    @abstractmethod
    def like(self) -> Array:
        """An array with its dtype and device."""

    @abstractmethod
    def rows(self, rows: slice) -> "Jacobian":
        """The Jacobian of some rows."""

    @abstractmethod
    def dense(self) -> Array:
        """The array ``(n, c, d)``."""

    def matrix(self) -> Array:
        """The array ``(n c, d)``."""
        return as_matrix(self.dense())

    def scaled(self, hessian: OutputHessian) -> "Jacobian":
        """``R J``, whose Gram matrix is the Gauss-Newton matrix."""
        return self if hessian.is_identity else DenseJacobian(hessian.apply(self.dense()))

    def centred(self, centre: Centre) -> "Jacobian":
        """The Jacobian of the logits less their mean."""
        return DenseJacobian(centre.subtract(self.dense()))

    def pieces(self, entries: int = CHUNK) -> Iterator[tuple[slice, "Jacobian"]]:
        """Runs of rows that are small when dense."""
        n, c, d = self.shape
        for rows in chunks(n, c * d, min(entries, capacity(self.like))):
            yield rows, self if rows == slice(0, n) else self.rows(rows)

    def squares(self, hessian: OutputHessian) -> Array:
        """The diagonal of the Gauss-Newton matrix, ``(d,)``."""
        ops = backend_of(self.like)
        return sum(
            ops.sum_squares(transpose(piece.scaled(hessian.rows(rows)).matrix()))
            for rows, piece in self.pieces()
        )

    def weigh(self, variances: Array, centre: Centre | None = None) -> Array:
        """``sum_j J_j^2 v_j`` for each of the rows of `variances` ``(k, d)``: ``(n, c, k)``.

        With a `centre`, ``k`` more follow for the centred outputs.
        """
        parts = []
        for rows, piece in self.pieces():
            forms = _with_centred(piece.dense(), centre and centre.rows(rows))
            parts.append(concat([project(x**2, transpose(variances)) for x in forms], axis=-1))
        return concat(parts, axis=0)

    def roots(self, variances: Array, joint: bool) -> Iterator[Array]:
        """Arrays ``(n, c, m)`` whose outer products add up to ``J diag(variances) J'``.

        Unless `joint`, that holds within each row only.
        """
        yield self.dense() * safe_sqrt(variances)

    def times(self, vectors: Array) -> Array:
        """``J V`` for `vectors` ``(d, r)``: ``(n, c, r)``."""
        parts = [project(piece.dense(), vectors) for _, piece in self.pieces()]
        return backend_of(vectors).xp.concat(parts, axis=0)

    def transpose_times(self, z: Array) -> Array:
        """``J'Z`` summed over the rows, for `z` ``(n, c, r)``: ``(d, r)``."""
        ops = backend_of(z)
        return sum(
            ops.matmul(transpose(piece.matrix()), as_matrix(z[rows, ...]))
            for rows, piece in self.pieces()
        )


@dataclass(frozen=True)
class DenseJacobian(Jacobian):
    """An array ``(n, c, d)``, or ``(n, d)`` for one output: a new axis would be a copy in JAX."""

    array: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        shape = self.array.shape
        return shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]

    @property
    def like(self) -> Array:
        return self.array

    def rows(self, rows: slice) -> "DenseJacobian":
        return DenseJacobian(self.array[rows, ...])

    def dense(self) -> Array:
        return self.array if self.array.ndim == 3 else self.array[:, None, :]

    def matrix(self) -> Array:
        return as_matrix(self.array)


@dataclass(frozen=True)
class FactoredJacobian(Jacobian):
    """``sum_t g_t a_t'`` over positions: `a` is ``(n, t, in)``, `g` ``(n, c, t, out)``.

    Rows of different lengths are filled up with zeros, and `positions` ``(n,)`` has their own.
    """

    a: Array
    g: Array
    positions: Array | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.g.shape[0], self.g.shape[1], self.g.shape[3] * self.a.shape[2]

    @property
    def like(self) -> Array:
        return self.a

    def rows(self, rows: slice) -> "FactoredJacobian":
        positions = None if self.positions is None else self.positions[rows]
        return FactoredJacobian(self.a[rows, ...], self.g[rows, ...], positions)

    def centred(self, centre: Centre) -> "FactoredJacobian":
        return FactoredJacobian(self.a, centre.subtract(self.g))

    def dense(self) -> Array:
        ops, (n, c, t, out) = backend_of(self.a), self.g.shape
        reserve("A layer's Jacobian", self.shape, self.a, "Use fewer rows at a time")
        if t == 1:
            return ops.xp.reshape(transpose(self.g) * self.a[:, None, ...], self.shape)
        product = ops.matmul(ops.xp.reshape(transpose(self.g), (n, c * out, t)), self.a)
        return ops.xp.reshape(product, self.shape)

    def scaled(self, hessian: OutputHessian) -> "FactoredJacobian":
        if hessian.is_identity:
            return self
        xp, (n, c, t, out) = backend_of(self.a).xp, self.g.shape
        g = hessian.apply(xp.reshape(self.g, (n, c, t * out)))
        return FactoredJacobian(self.a, xp.reshape(g, self.g.shape))

    def rotated(self, inputs: Array, outputs: Array) -> "FactoredJacobian":
        """The Jacobian in the basis with these vectors in its columns."""
        return FactoredJacobian(project(self.a, inputs), project(self.g, outputs))

    def output_gram(self, hessian: OutputHessian) -> Array:
        """``sum g g'``."""
        return backend_of(self.a).gram(as_matrix(self.scaled(hessian).g))

    def squares(self, hessian: OutputHessian) -> Array:
        if self.a.shape[1] != 1:  # sum over the positions first, then square
            return super().squares(hessian)
        ops, g = backend_of(self.a), self.scaled(hessian).g[:, :, 0, :]
        return _outer_squares(self.a, ops.xp.sum(g * g, axis=1))

    def weigh(self, variances: Array, centre: Centre | None = None) -> Array:
        if self.a.shape[1] != 1:
            return super().weigh(variances, centre)
        ops, spread = backend_of(self.a), transpose(_spread(self.a, variances))
        forms = _with_centred(self.g[:, :, 0, :], centre)
        return concat([ops.matmul(g**2, spread) for g in forms], axis=-1)

    def roots(self, variances: Array, joint: bool) -> Iterator[Array]:
        (n, c, t, out), width = self.g.shape, self.a.shape[2]
        if t == 1 and not joint:
            yield self.g[:, :, 0, :] * safe_sqrt(_spread(self.a, variances[None, :]))
            return
        for part in chunks(out, n * c * width, min(CHUNK, capacity(self.a))):
            deviations = safe_sqrt(variances[part.start * width : part.stop * width])
            yield FactoredJacobian(self.a, self.g[..., part]).dense() * deviations

    def times(self, vectors: Array) -> Array:
        ops, (n, c, t, out) = backend_of(self.a), self.g.shape
        xp, width, r = ops.xp, self.a.shape[2], vectors.shape[1]
        by_input = xp.permute_dims(xp.reshape(vectors, (out, width, r)), (1, 0, 2))
        change = project(self.a, xp.reshape(by_input, (width, out * r)))
        return ops.matmul(xp.reshape(self.g, (n, c, t * out)), xp.reshape(change, (n, t * out, r)))

    def transpose_times(self, z: Array) -> Array:
        ops, (n, c, t, out) = backend_of(self.a), self.g.shape
        xp, width, r = ops.xp, self.a.shape[2], z.shape[2]
        back = ops.matmul(transpose(xp.reshape(self.g, (n, c, t * out))), z)
        by_input = ops.matmul(transpose(as_matrix(self.a)), xp.reshape(back, (n * t, out * r)))
        by_output = xp.permute_dims(xp.reshape(by_input, (width, out, r)), (1, 0, 2))
        return xp.reshape(by_output, (out * width, r))


@dataclass(frozen=True)
class DirectJacobian(Jacobian):
    """A layer whose outputs are the model's: `a` is ``(n, 1, in)`` and ``g`` the identity.

    After a rotation, every row shares the ``g`` in `mixing`, ``(c, c)``. If `is_centred`, the
    outputs' plain mean is subtracted from them.
    """

    a: Array
    outputs: int
    mixing: Array | None = None
    is_centred: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.a.shape[0], self.outputs, self.outputs * self.a.shape[2]

    @property
    def like(self) -> Array:
        return self.a

    def _factored(self) -> FactoredJacobian:
        g = identity(self.outputs, self.a) if self.mixing is None else self.mixing
        g = g - backend_of(g).xp.mean(g, axis=0) if self.is_centred else g
        shape = (self.a.shape[0], self.outputs, 1, self.outputs)
        return FactoredJacobian(self.a, backend_of(g).xp.broadcast_to(g[None, :, None, :], shape))

    def rows(self, rows: slice) -> "DirectJacobian":
        return replace(self, a=self.a[rows, ...])

    def centred(self, centre: Centre) -> "DirectJacobian":
        return replace(self, is_centred=True)

    def dense(self) -> Array:
        return self._factored().dense()

    def scaled(self, hessian: OutputHessian) -> FactoredJacobian:
        return self._factored().scaled(hessian)

    def rotated(self, inputs: Array, outputs: Array) -> "DirectJacobian":
        return replace(self, a=project(self.a, inputs), mixing=outputs)

    def output_gram(self, hessian: OutputHessian) -> Array:
        return hessian.total(self.shape[:2], self.a)

    def squares(self, hessian: OutputHessian) -> Array:
        return _outer_squares(self.a, hessian.diagonal(self.shape[:2], self.a))

    def weigh(self, variances: Array, centre: Centre | None = None) -> Array:
        spread, forms = (
            _spread(self.a, variances),
            [self, self.centred(centre)] if centre else [self],
        )
        return concat([form._mixed(spread) for form in forms], axis=-1)

    def _mixed(self, spread: Array) -> Array:
        """The outputs' variances ``(n, c, k)``, from those before the mixing ``(n, k, c)``."""
        xp, c = backend_of(spread).xp, self.outputs
        if self.mixing is None and self.is_centred:
            return transpose(spread * (1 - 2 / c) + xp.sum(spread, axis=-1, keepdims=True) / c**2)
        if self.mixing is None:
            return transpose(spread)
        centre = xp.mean(self.mixing, axis=0) if self.is_centred else 0.0
        parts = [
            project(spread, transpose((self.mixing[part, :] - centre) ** 2))
            for part in chunks(c, c, CHUNK // 4)
        ]
        return transpose(xp.concat(parts, axis=-1))

    def draw(self, variances: Array, noise: Array) -> Array:
        """Each row's outputs for weights of these `variances`, from normals ``(count, n, c)``."""
        own = noise * safe_sqrt(_spread(self.a, variances[None, :])[:, 0, :])
        return own if self.mixing is None else project(own, transpose(self.mixing))

    def roots(self, variances: Array, joint: bool) -> Iterator[Array]:
        return self._factored().roots(variances, joint)


@dataclass(frozen=True)
class JoinedJacobian(Jacobian):
    """The Jacobians of several layers side by side."""

    parts: Sequence[Jacobian]

    @property
    def shape(self) -> tuple[int, int, int]:
        n, c, _ = self.parts[0].shape
        return n, c, sum(part.shape[2] for part in self.parts)

    @property
    def like(self) -> Array:
        return self.parts[0].like

    def rows(self, rows: slice) -> "JoinedJacobian":
        return JoinedJacobian([part.rows(rows) for part in self.parts])

    def dense(self) -> Array:
        return backend_of(self.like).xp.concat([part.dense() for part in self.parts], axis=-1)

    def scaled(self, hessian: OutputHessian) -> "JoinedJacobian":
        return JoinedJacobian([part.scaled(hessian) for part in self.parts])

    def centred(self, centre: Centre) -> "JoinedJacobian":
        return JoinedJacobian([part.centred(centre) for part in self.parts])

    def times(self, vectors: Array) -> Array:
        spans = spans_of([part.shape[2] for part in self.parts])
        return sum(p.times(vectors[span, :]) for p, span in zip(self.parts, spans, strict=True))

    def transpose_times(self, z: Array) -> Array:
        return backend_of(z).xp.concat([part.transpose_times(z) for part in self.parts], axis=0)


def join(parts: Sequence[Jacobian]) -> Jacobian:
    """One Jacobian over all these layers."""
    return parts[0] if len(parts) == 1 else JoinedJacobian(parts)


def stack_rows(rows: Sequence[Jacobian]) -> Jacobian:
    """One Jacobian from those of single rows, in factors if they all are."""
    ops = backend_of(rows[0].like)
    xp, factored = ops.xp, [row for row in rows if isinstance(row, FactoredJacobian)]
    if len(factored) < len(rows):
        return DenseJacobian(xp.concat([row.dense() for row in rows], axis=0))
    counts = [row.a.shape[1] for row in factored]

    def padded(x: Array) -> Array:
        shape = (*x.shape[:-2], max(counts) - x.shape[-2], x.shape[-1])
        return xp.concat([x, xp.zeros(shape, dtype=x.dtype, device=ops.device(x))], axis=-2)

    a = xp.concat([padded(row.a) for row in factored], axis=0)
    g = xp.concat([padded(row.g) for row in factored], axis=0)
    return FactoredJacobian(a, g, xp.asarray(counts, dtype=a.dtype, device=ops.device(a)))


def spans_of(sizes: Sequence[int]) -> list[slice]:
    """Consecutive slices of these sizes."""
    spans, start = [], 0
    for size in sizes:
        spans.append(slice(start, start + size))
        start += size
    return spans


def _with_centred(x: Array, centre: Centre | None) -> list[Array]:
    return [x, centre.subtract(x)] if centre else [x]


def _outer_squares(a: Array, g_squared: Array) -> Array:
    ops = backend_of(a)
    return ops.xp.reshape(ops.matmul(transpose(g_squared), a[:, 0, :] ** 2), (-1,))


def _spread(a: Array, variances: Array) -> Array:
    """The variance of each of a layer's outputs, ``(n, k, out)``, for variances ``(k, out in)``."""
    ops, (n, _, width), (k, size) = backend_of(a), a.shape, variances.shape
    table = ops.xp.reshape(variances, (k * size // width, width))
    return ops.xp.reshape(ops.matmul(a[:, 0, :] ** 2, transpose(table)), (n, k, size // width))
