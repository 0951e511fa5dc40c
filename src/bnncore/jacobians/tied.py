"""The Jacobian in a weight that is used in different ways, as a table and a head may share one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.factors.base import Basis
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.indexed import IndexedJacobian
from bnncore.jacobians.root import Root
from bnncore.jacobians.weight import BandedJacobian
from bnncore.maths.linalg import add_up, diagonal
from bnncore.maths.special import safe_sqrt
from bnncore.typing import Array

_FORMS = (FactoredJacobian, IndexedJacobian)


def swapped(x: Array, shape: tuple[int, int], axis: int) -> Array:
    """`x` with the matrices of this `shape`, which are flattened along an `axis`, transposed."""
    xp = backend_of(x).xp
    matrices = xp.reshape(x, (*x.shape[:axis], *shape, *x.shape[axis + 1 :]))
    order = (*range(axis), axis + 1, axis, *range(axis + 2, matrices.ndim))
    return xp.reshape(xp.permute_dims(matrices, order), x.shape)


class Term(NamedTuple):
    """The Jacobian of one kind of use, and whether that use takes the weight's transpose."""

    jacobian: FactoredJacobian | IndexedJacobian
    transposed: bool = False

    def restored(self, x: Array, axis: int) -> Array:
        """`x`, whose `axis` follows this use's parameters, in the weight's own order."""
        return swapped(x, self.jacobian.weight_shape, axis) if self.transposed else x

    def partial_trace(self, root: Root, of_inputs: bool, whole: bool) -> Array:
        """One side's factor, with each position weighted by its squared length on the other."""
        own, plain = self.jacobian.scaled(root), Root()
        ops = backend_of(own.g)
        if of_inputs == self.transposed:  # the side on which this use has its gradients
            if isinstance(own, FactoredJacobian):
                own = replace(own, g=own.g * safe_sqrt(ops.sum_squares(own.a))[:, None, :, None])
            return own.output_gram(plain) if whole else own.output_squares(plain)
        weights = ops.xp.sum(ops.sum_squares(own.g), axis=1)
        if isinstance(own, FactoredJacobian):
            own = replace(own, a=own.a * safe_sqrt(weights)[..., None])
        else:
            own = replace(own, used=weights)
        return (own.input_gram(plain) if whole else own.input_squares(plain))[0]


@dataclass(frozen=True)
class TiedJacobian(BandedJacobian):
    """The sum of the Jacobians of a weight's uses, each of which stays in its own factors.

    The uses differ in scale, and what one has as inputs another has as gradients. So the Kronecker
    factors are the two partial traces of ``sum (g g') kron (a a')`` over all uses and positions,
    and their count is its trace. Their product has the same partial traces as that sum.
    """

    terms: Sequence[Term]

    @classmethod
    def of(cls, jacobian: Jacobian) -> Jacobian:
        """The same matrix, if it can be a term, with the Kronecker factors of one of several."""
        return cls([Term(jacobian)]) if isinstance(jacobian, _FORMS) else jacobian

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.terms[0].jacobian.shape

    @property
    def like(self) -> Array:
        return self.terms[0].jacobian.like

    @property
    def weight_shape(self) -> tuple[int, int]:
        first = self.terms[0]
        out, width = first.jacobian.weight_shape
        return (width, out) if first.transposed else (out, width)

    def rows(self, rows: slice) -> "TiedJacobian":
        return TiedJacobian([Term(own.rows(rows), flip) for own, flip in self.terms])

    def band(self, outputs: slice, inputs: slice) -> "TiedJacobian":
        return TiedJacobian(
            [
                Term(own.band(inputs, outputs) if flip else own.band(outputs, inputs), flip)
                for own, flip in self.terms
            ]
        )

    def centred(self, centre: Centre) -> "TiedJacobian":
        return TiedJacobian([Term(own.centred(centre), flip) for own, flip in self.terms])

    def scaled(self, root: Root) -> "TiedJacobian":
        return TiedJacobian([Term(own.scaled(root), flip) for own, flip in self.terms])

    def _turned(self, inputs: Array, outputs: Array) -> "TiedJacobian":
        return TiedJacobian(
            [
                Term(own._turned(outputs, inputs) if flip else own._turned(inputs, outputs), flip)
                for own, flip in self.terms
            ]
        )

    def rotated_runs(self, basis: Basis) -> Iterator[Jacobian]:
        if basis.kronecker_vectors() is None:
            return super().rotated_runs(basis)
        return iter([self.rotated(basis)])

    def dense(self) -> Array:
        return add_up(term.restored(term.jacobian.dense(), 2) for term in self.terms)

    def times(self, vectors: Array) -> Array:
        return add_up(
            own.times(swapped(vectors, self.weight_shape, 0) if flip else vectors)
            for own, flip in self.terms
        )

    def transpose_times(self, z: Array) -> Array:
        return add_up(term.restored(term.jacobian.transpose_times(z), 0) for term in self.terms)

    def _partial_trace(self, root: Root, of_inputs: bool, whole: bool) -> Array:
        return add_up(term.partial_trace(root, of_inputs, whole) for term in self.terms)

    def input_gram(self, root: Root, plus: Array | None = None) -> tuple[Array, Array]:
        gram = self._partial_trace(root, of_inputs=True, whole=True)
        return gram if plus is None else gram + plus, backend_of(gram).xp.sum(diagonal(gram))

    def input_squares(self, root: Root) -> tuple[Array, Array]:
        squares = self._partial_trace(root, of_inputs=True, whole=False)
        return squares, backend_of(squares).xp.sum(squares)

    def output_gram(self, root: Root) -> Array:
        return self._partial_trace(root, of_inputs=False, whole=True)

    def output_squares(self, root: Root) -> Array:
        return self._partial_trace(root, of_inputs=False, whole=False)


def add_jacobians(uses: Sequence[tuple[Jacobian, bool]], shape: tuple[int, int]) -> Jacobian:
    """The sum ``(n, c, out * in)`` of the Jacobians of the uses of a weight ``(out, in)``.

    Each comes with whether it is in the weight's transpose. The sum has Kronecker factors if the
    uses are dense layers and embeddings.
    """
    if len(uses) == 1 and not uses[0][1]:
        return uses[0][0]
    terms = [Term(own, flip) for own, flip in uses if isinstance(own, _FORMS)]
    if len(terms) == len(uses):
        return TiedJacobian(terms)
    reverse = shape[1], shape[0]
    return DenseJacobian(
        add_up(swapped(own.dense(), reverse, 2) if flip else own.dense() for own, flip in uses)
    )
