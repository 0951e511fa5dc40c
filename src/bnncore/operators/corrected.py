"""A matrix that is diagonal in the Kronecker product of two orthonormal bases."""

from bnncore.arrays.inputs import Call
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.maths.linalg import epsilon, transpose
from bnncore.operators.base import Operator
from bnncore.operators.basis import Spectrum
from bnncore.operators.eigenbasis import SpectralFactor
from bnncore.operators.factor import Factor, require_pivots
from bnncore.operators.kronecker import ProductBasis, require_one_prior
from bnncore.typing import Array


@record(input_vectors="i i?", output_vectors="o o?", values="o i")
class CorrectedBasis(ProductBasis):
    """A Kronecker basis with any `values` ``(out, in)`` along it."""

    input_vectors: Array
    output_vectors: Array
    values: Array

    def eigenvalues(self) -> Array:
        return backend_of(self.values).xp.reshape(self.values, (-1,))


@record(input_vectors="i i?", output_vectors="o o?", values="o i")
class EigenOperator(Operator):
    """``Q diag(values) Q'`` for ``Q = output_vectors kron input_vectors`` and values ``(out, in)``.

    The vectors are orthonormal columns ``(out, out)`` and ``(in, in)``, or ones for the identity.
    """

    input_vectors: Array
    output_vectors: Array
    values: Array

    @property
    def basis(self) -> CorrectedBasis:
        """Its eigenpairs."""
        return CorrectedBasis(self.input_vectors, self.output_vectors, self.values)

    @property
    def size(self) -> int:
        return self.basis.size

    def __matmul__(self, vectors: Array) -> Array:
        basis = self.basis
        return transpose(basis.unrotate(basis.rotate(transpose(vectors)) * basis.eigenvalues()))

    def diagonal(self) -> Array:
        return self.basis.marginals(self.basis.eigenvalues())

    def probe(self) -> Array:
        return self.basis.eigenvalues()

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        require_one_prior(prior)
        # The basis is known only to rounding, so a value that small needs a prior.
        xp, values, sides = call.xp, self.values / noise, (self.output_vectors, self.input_vectors)
        turned = tuple(axis for axis, vectors in enumerate(sides) if vectors.ndim == 2)
        rounding = epsilon(values) * (
            xp.max(values, axis=turned, keepdims=True) if turned else values
        )
        sound = xp.reshape((values > 16 * rounding) | (prior > rounding / 16), (-1,))
        precisions = xp.reshape(values + prior, (-1,))
        return SpectralFactor(self.basis, 1 / require_pivots(call, sound, precisions))

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        return Spectrum(self.basis, prior)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        return self.basis.eigenvalues() / prior
