"""The Jacobian in an embedding's table, held as the indices that were looked up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.backend.memory import CHUNK, capacity, chunks, reserve
from bnncore.factors.base import Basis
from bnncore.factors.sides import side_matrix
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.centre import Centre, with_centred
from bnncore.jacobians.factored import FactoredJacobian, scaled_gradients
from bnncore.jacobians.padding import kept_positions
from bnncore.jacobians.root import Root
from bnncore.jacobians.weight import WeightJacobian
from bnncore.maths.kfac import outer_sum, turn
from bnncore.maths.linalg import as_matrix, concat, transpose
from bnncore.maths.special import safe_sqrt
from bnncore.typing import Array


@dataclass(frozen=True)
class IndexedJacobian(WeightJacobian):
    """The Jacobian of a table from which each position takes the entry at its `indices`.

    That is a dense layer on one-hot inputs, which are never formed. Its columns follow the table as
    ``(out, entries)``, which is the transpose of how frameworks store it.
    """

    diagonal_sides: ClassVar[tuple[bool, bool]] = (False, True)
    indices: Array  # (n, t)
    g: Array  # (n, c, t, out): the gradients at the layer's output, 0 where not used
    entries: int
    used: Array  # (n, t) in the dtype of g: 1 where a position takes its entry, and otherwise 0

    @classmethod
    def of(cls, indices: Array, g: Array, entries: int) -> "IndexedJacobian":
        """The Jacobian ``(n, c, out * entries)``. An index outside the table uses no entry."""
        xp, inside = backend_of(g).xp, (indices >= 0) & (indices < entries)
        used = xp.astype(inside, g.dtype)
        indices = xp.where(inside, indices, xp.zeros_like(indices))
        return cls(indices, g * used[:, None, :, None], entries, used)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.g.shape[0], self.g.shape[1], self.g.shape[3] * self.entries

    @property
    def like(self) -> Array:
        return self.used

    @property
    def weight_shape(self) -> tuple[int, int]:
        return self.g.shape[3], self.entries

    def rows(self, rows: slice) -> "IndexedJacobian":
        indices, used = self.indices[rows, :], self.used[rows, :]
        return IndexedJacobian(indices, self.g[rows, ...], self.entries, used)

    def band(self, outputs: slice, inputs: slice) -> "IndexedJacobian":
        """Return the Jacobian in ``weight[outputs, inputs]``."""
        start, stop, _ = inputs.indices(self.entries)
        return IndexedJacobian.of(self.indices - start, self.g[..., outputs], stop - start)

    def without_padding(self, masks: Sequence[Array], probe: Jacobian) -> Jacobian:
        kept = kept_positions(probe.g, masks) if isinstance(probe, IndexedJacobian) else None
        return self if kept is None else replace(self, used=self.used * kept)

    def centred(self, centre: Centre) -> "IndexedJacobian":
        return replace(self, g=centre.subtract(self.g))

    def scaled(self, root: Root) -> "IndexedJacobian":
        return self if root.is_identity else replace(self, g=scaled_gradients(self.g, root))

    def dense(self) -> Array:
        reserve("A layer's Jacobian", self.shape, self.g, "Use fewer rows at a time")
        xp, starts = backend_of(self.g).xp, self.entries * _range(self.shape[0], self.g)[:, None]
        sums = self._summed(xp.reshape(self.indices + starts, (-1,)), self.entries)
        return xp.reshape(xp.permute_dims(sums, (0, 2, 3, 1)), self.shape)

    def _summed(self, places: Array, count: int) -> Array:
        """`g` added up in `count` places for each row, as ``(n, count, c, out)``."""
        ops, (n, c, t, out) = backend_of(self.g), self.g.shape
        values = ops.xp.reshape(ops.xp.permute_dims(self.g, (0, 2, 1, 3)), (n * t, c * out))
        return ops.xp.reshape(ops.sum_by_index(values, places, n * count), (n, count, c, out))

    def _gathered(self, table: Array, axis: int) -> Array:
        """Each position's entry along an `axis` of a `table`, which becomes ``n t`` long."""
        xp = backend_of(table).xp
        return xp.take(table, xp.reshape(self.indices, (-1,)), axis=axis)

    def _scattered(self, values: Array) -> Array:
        """The sum for each entry, ``(entries, m)``, of the positions' `values` ``(n, t, m)``."""
        ops = backend_of(values)
        indices = ops.xp.reshape(self.indices, (-1,))
        return ops.sum_by_index(as_matrix(values), indices, self.entries)

    def _merged(self) -> Array:
        """`g`, in which one position of a row has the sum of all those with the same index."""
        ops, t = backend_of(self.g), self.g.shape[2]
        if t <= 1:
            return self.g
        sums = self._summed(ops.fused(_representatives, self.indices), t)
        return ops.xp.permute_dims(sums, (0, 2, 1, 3))

    def _by_position(self, variances: Array) -> Array:
        """`variances` ``(k, d)`` at each row's entries, ``(n, t out, k)``."""
        xp, (n, _, t, out), k = backend_of(variances).xp, self.g.shape, variances.shape[0]
        found = self._gathered(xp.reshape(variances, (k, out, self.entries)), 2)
        return xp.reshape(xp.permute_dims(found, (2, 1, 0)), (n, t * out, k))

    def times(self, vectors: Array) -> Array:
        ops, (n, c, t, out), r = backend_of(self.g), self.g.shape, vectors.shape[1]
        found = self._gathered(ops.xp.reshape(vectors, (out, self.entries, r)), 1)
        change = ops.xp.reshape(ops.xp.permute_dims(found, (1, 0, 2)), (n, t * out, r))
        return ops.matmul(ops.xp.reshape(self.g, (n, c, t * out)), change)

    def transpose_times(self, z: Array) -> Array:
        ops, (n, c, t, out), r = backend_of(self.g), self.g.shape, z.shape[2]
        xp = ops.xp
        back = ops.matmul(transpose(xp.reshape(self.g, (n, c, t * out))), z)
        sums = xp.reshape(
            self._scattered(xp.reshape(back, (n, t, out * r))), (self.entries, out, r)
        )
        return xp.reshape(xp.permute_dims(sums, (1, 0, 2)), (out * self.entries, r))

    def input_squares(self, root: Root) -> tuple[Array, Array]:
        xp = backend_of(self.used).xp
        counts = self.used if root.weight is None else self.used * root.weight[:, None]
        counts = xp.zeros_like(counts) if root.continued else counts
        return self._scattered(counts[..., None])[:, 0], xp.sum(counts)

    def input_gram(self, root: Root, plus: Array | None = None) -> tuple[Array, Array]:
        reserve("A Kronecker factor", (self.entries, self.entries), self.g, "")
        squares, count = self.input_squares(root)
        return side_matrix(squares) if plus is None else side_matrix(squares) + plus, count

    def output_gram(self, root: Root) -> Array:
        return outer_sum(self.scaled(root).g)

    def output_squares(self, root: Root) -> Array:
        ops = backend_of(self.g)
        return ops.sum_squares(transpose(ops.pool_rows(self.scaled(root).g)))

    def squares(self, root: Root) -> Array:
        xp, g = backend_of(self.g).xp, self.scaled(root)._merged()
        return xp.reshape(transpose(self._scattered(xp.sum(g * g, axis=1))), (-1,))

    def _turned(self, inputs: Array, outputs: Array) -> "FactoredJacobian | IndexedJacobian":
        if inputs.ndim == 1:
            return replace(self, g=turn(self.g, outputs))
        a = backend_of(inputs).xp.reshape(
            self._gathered(inputs, 0), (*self.used.shape, self.entries)
        )
        return FactoredJacobian(a, turn(self.g, outputs))

    def rotated_runs(self, basis: Basis) -> Iterator[Jacobian]:
        if basis.kronecker_vectors() is None:
            return super().rotated_runs(basis)
        return iter([self.rotated(basis)])

    def weigh(self, variances: Array, centre: Centre | None = None) -> Array:
        ops, (n, c, t, out) = backend_of(self.g), self.g.shape
        forms = (ops.xp.reshape(g, (n, c, t * out)) for g in with_centred(self._merged(), centre))
        spread = self._by_position(variances)
        return concat([ops.matmul(g * g, spread) for g in forms], axis=-1)

    def diagonal_roots(self, variances: Array, joint: bool) -> Iterator[Array]:
        ops, (n, c, t, out) = backend_of(self.g), self.g.shape
        xp = ops.xp
        if not joint:
            deviations = safe_sqrt(transpose(self._by_position(variances[None, :])))
            yield xp.reshape(self._merged(), (n, c, t * out)) * deviations
            return
        own, table = self, xp.reshape(variances, (out, self.entries))
        if 0 < n * t < self.entries:  # a smaller table has all the entries that the rows use
            places = ops.fused(_representatives, xp.reshape(self.indices, (1, n * t)))
            own = replace(self, indices=xp.reshape(places, (n, t)), entries=n * t)
            table = self._gathered(table, 1)
        for part in chunks(out, n * c * own.entries, min(CHUNK, capacity(self.g))):
            deviations = safe_sqrt(xp.reshape(table[part, :], (-1,)))
            yield replace(own, g=self.g[..., part]).dense() * deviations


def _range(count: int, like: Array) -> Array:
    ops = backend_of(like)
    return ops.xp.arange(count, device=ops.device(like))


def _representatives(indices: Array) -> Array:
    """For each of the ``n t`` positions, the one that stands for its index in its row."""
    xp, (n, t) = backend_of(indices).xp, indices.shape
    order = xp.reshape(xp.argsort(indices) + t * _range(n, indices)[:, None], (-1,))
    ordered, places = xp.take(xp.reshape(indices, (-1,)), order, axis=0), _range(n * t, indices)
    starts = (ordered != xp.concat([ordered[:1], ordered[:-1]])) | (xp.remainder(places, t) == 0)
    runs = xp.cumulative_sum(xp.astype(starts, order.dtype))
    first = xp.take(order, xp.searchsorted(runs, runs), axis=0)
    return xp.take(first, xp.argsort(order), axis=0)
