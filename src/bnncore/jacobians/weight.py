"""What all Jacobians in one layer's weight share: Kronecker factors, and rotation by them."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, Self

from bnncore.backend import backend_of
from bnncore.backend.memory import CHUNK, capacity, chunks
from bnncore.errors import ShapeError
from bnncore.factors.base import Basis
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.root import Root
from bnncore.maths.kfac import outer_sum
from bnncore.maths.linalg import add_up, as_matrix, concat, diagonal, transpose
from bnncore.maths.special import safe_sqrt
from bnncore.typing import Array


class WeightJacobian(Jacobian):
    """A Jacobian that has Kronecker factors. `a` ``(n, t, in)`` holds the layer's inputs.

    A subclass that holds them in another form overrides the methods that read them.
    `diagonal_sides` says whether the outputs' factor, and the inputs', is diagonal by its nature.
    """

    diagonal_sides: ClassVar[tuple[bool, bool]] = (False, False)
    a: Array

    @property
    def like(self) -> Array:
        return self.a

    @property
    def weight_shape(self) -> tuple[int, int]:
        """``(out, in)``, where ``in`` counts the bias's column."""
        return self.shape[2] // self.a.shape[2], self.a.shape[2]

    def _row_positions(self) -> Array | None:
        """Each row's number of positions, if the rows differ in it."""
        return None

    def _count(self, root: Root) -> Array:
        """The number of weighted rows and positions that have not been counted before."""
        ops, (n, t, _), positions = backend_of(self.a), self.a.shape, self._row_positions()
        if not root.continued and root.weight is not None:
            return ops.xp.sum(root.weight * (t if positions is None else positions))
        if not root.continued and positions is not None:
            return ops.xp.sum(positions)
        count = 0.0 if root.continued else float(n * t)
        return ops.from_host(count, self.a.dtype, ops.device(self.a))

    def input_gram(self, root: Root, plus: Array | None = None) -> tuple[Array, Array]:
        """Return ``sum a a'`` ``(in, in)`` over the weighted rows and positions, and their count.

        Both are 0 if `root` continues rows that have been counted. An earlier sum `plus` is added
        to the first.
        """
        ops, width = backend_of(self.a), self.a.shape[2]
        if not root.continued:
            plus = outer_sum(root.weighted(self.a), plus)
        elif plus is None:
            plus = ops.xp.zeros((width, width), dtype=self.a.dtype, device=ops.device(self.a))
        return plus, self._count(root)

    def input_squares(self, root: Root) -> tuple[Array, Array]:
        """Return `input_gram` with only the diagonal ``(in,)`` of its matrix."""
        a = as_matrix(root.weighted(self.a))
        a = a[:0, :] if root.continued else a
        return backend_of(a).sum_squares(transpose(a)), self._count(root)

    def output_squares(self, root: Root) -> Array:
        """Return the diagonal ``(out,)`` of `output_gram`. Override it to form no matrix."""
        return diagonal(self.output_gram(root))

    @abstractmethod
    def output_gram(self, root: Root) -> Array:
        """Return ``sum g' R R' g`` ``(out, out)`` over the weighted rows and positions."""

    @abstractmethod
    def _turned(self, inputs: Array, outputs: Array) -> Jacobian:
        """The Jacobian in the Kronecker basis whose `Basis.kronecker_vectors` these are."""

    def _vectors_of(self, basis: Basis) -> tuple[Array, Array] | None:
        vectors = basis.kronecker_vectors()
        if vectors and self.weight_shape[1] != vectors[0].shape[0]:
            raise ShapeError(
                f"The activations have {self.weight_shape[1]} columns (with the bias), but the "
                f"fitted layer has {vectors[0].shape[0]}."
            )
        return vectors

    def rotated(self, basis: Basis) -> Jacobian:
        vectors = self._vectors_of(basis)
        return self._turned(*vectors) if vectors else super().rotated(basis)

    def rotated_runs(self, basis: Basis) -> Iterator[Jacobian]:
        if (vectors := basis.kronecker_vectors()) is None:
            return super().rotated_runs(basis)
        c, t, (out, width) = self.shape[1], self.a.shape[1], self.weight_shape
        right, left = (own.shape[0] if own.ndim == 2 else 0 for own in vectors)  # steps per entry
        # With many positions, it is cheaper to sum over them first and to rotate the sum.
        if t > 1 and c * out * width * (left + right) < t * (width * right + c * out * left):
            return (DenseJacobian(piece.dense()).rotated(basis) for _, piece in self.pieces())
        return (run.rotated(basis) for _, run in self._cached_runs())

    def _cached_runs(self) -> Iterable[tuple[slice, Self]]:
        """Runs of rows whose rotation stays in the cache, if the rows share none of that work."""
        return [(slice(None), self)]


class BandedJacobian(WeightJacobian):
    """A weight's Jacobian that is made dense for only a band of the weight's rows at a time."""

    @abstractmethod
    def band(self, outputs: slice, inputs: slice) -> Jacobian:
        """Return the Jacobian in ``weight[outputs, inputs]``."""

    def _bands(self, rows: int) -> Iterator[tuple[slice, Jacobian]]:
        """Runs of columns with their Jacobians, of which so many `rows` fit in a temporary."""
        (out, width), entries = self.weight_shape, min(CHUNK, capacity(self.like))
        for part in chunks(out, rows * self.shape[1] * width, entries):
            band = self if part == slice(0, out) else self.band(part, slice(None))
            yield slice(part.start * width, part.stop * width), band

    def squares(self, root: Root) -> Array:
        return concat([Jacobian.squares(band, root) for _, band in self._bands(1)], axis=0)

    def weigh(self, variances: Array, centre: Centre | None = None) -> Array:
        bands = self._bands(1)
        return add_up(Jacobian.weigh(band, variances[:, span], centre) for span, band in bands)

    def diagonal_roots(self, variances: Array, joint: bool) -> Iterator[Array]:
        for span, band in self._bands(self.shape[0]):
            yield band.dense() * safe_sqrt(variances[span])
