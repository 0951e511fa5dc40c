"""Kronecker products of two eigenbases, in which a multiple of the identity is added exactly."""

import math
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.errors import ShapeError
from bnncore.factors.base import Basis, Factor, require_pivots
from bnncore.factors.sides import side_transpose, transform
from bnncore.factors.spectral import SpectralFactor
from bnncore.maths import kfac
from bnncore.maths.axes import by_rows
from bnncore.maths.decompositions import are_null, change, gram_eigh
from bnncore.maths.linalg import diagonal, epsilon, quiet
from bnncore.typing import Array

_MISFIT = 1e-3  # the relative error in an eigenvalue that is worth a second decomposition


class ProductBasis(Basis):
    """The Kronecker product of orthonormal bases of a layer's inputs and of its outputs."""

    input_vectors: Array
    output_vectors: Array

    @property
    def size(self) -> int:
        return int(self.input_vectors.shape[0] * self.output_vectors.shape[0])

    def kronecker_vectors(self) -> tuple[Array, Array]:
        return self.input_vectors, self.output_vectors

    def rotate(self, gradients: Array) -> Array:
        return transform(gradients, self.input_vectors, self.output_vectors)

    def unrotate(self, coordinates: Array) -> Array:
        return transform(
            coordinates, side_transpose(self.input_vectors), side_transpose(self.output_vectors)
        )

    def marginals(self, variances: Array) -> Array:
        return transform(
            variances,
            side_transpose(self.input_vectors) ** 2,
            side_transpose(self.output_vectors) ** 2,
        )


@record(input_values="i", input_vectors="i i?", output_values="o", output_vectors="o o?")
class KroneckerBasis(ProductBasis):
    """The eigenpairs of ``A / N`` and of ``G``."""

    input_values: Array
    input_vectors: Array
    output_values: Array
    output_vectors: Array

    def eigenvalues(self) -> Array:
        return kfac.eigenvalues(self.input_values, self.output_values)


@record(input_vectors="i i?", output_vectors="o o?", values="o i")
class CorrectedBasis(ProductBasis):
    """A Kronecker basis with any `values` ``(out, in)`` along it."""

    input_vectors: Array
    output_vectors: Array
    values: Array

    def eigenvalues(self) -> Array:
        return backend_of(self.values).xp.reshape(self.values, (-1,))


def require_one_prior(prior: Array) -> None:
    """Refuse a prior that a Kronecker basis would not leave diagonal."""
    if prior.ndim:
        raise ShapeError(
            "Kronecker curvature takes one prior_precision for a whole layer, not one per "
            "parameter: pass a number, or a mapping from layer names to numbers."
        )


def _suspects(values: Array, floor: Array | float) -> Array:
    """Which eigenvalues show beside `floor`, but are as small as the rounding of the largest."""
    xp = backend_of(values).xp
    suspect: Array = (values > _MISFIT * floor) & (values <= 16 * epsilon(values) * xp.max(values))
    return suspect


def _are_null(matrix: Array, vectors: Array, index: Array) -> Array:
    ops = backend_of(matrix)
    some = ops.xp.take(vectors, index, axis=1)
    along = ops.xp.sum(some * ops.matmul(matrix, some), axis=0)
    return are_null(diagonal(matrix), some, along, 4 * epsilon(matrix))


def without_rounding(matrix: Array, values: Array, vectors: Array, floor: Array | float) -> Array:
    """The eigenvalues, with 0 for those that show beside `floor` though their vectors are null."""
    if matrix.ndim == 1:
        return values
    ops, host = backend_of(matrix), numpy()
    xp, flags = ops.xp, host.array(ops.to_host(ops.speculate(_suspects, values, floor)))
    if not flags.any():
        return values
    index = ops.from_host(host.flatnonzero(flags), xp.int32, ops.device(matrix))
    flags[flags] = ops.to_host(ops.speculate(_are_null, matrix, vectors, index))
    null = ops.from_host(flags * 1.0, matrix.dtype, ops.device(matrix)) > 0
    return xp.where(null, change(values), values)


def _misfit(matrix: Array, values: Array, vectors: Array, floor: Array) -> Array:
    """How far eigenpairs miss the matrix's diagonal, each entry relative to itself and `floor`."""
    ops, scales = backend_of(matrix), diagonal(matrix) + floor
    xp, found = ops.xp, ops.matmul(vectors**2, values[:, None])[:, 0]
    gaps = xp.abs(found - diagonal(matrix))
    return xp.max(gaps / xp.where(scales > 0, scales, xp.full_like(scales, math.inf)))


class Side(NamedTuple):
    """One Kronecker factor with its eigenpairs, and the `floor` below which no column matters."""

    matrix: Array
    values: Array
    vectors: Array
    floor: Array

    def resolved(self) -> "Side":
        """The eigenpairs, found again in float64 if they miss a small column that tops `floor`."""
        matrix, values, vectors, floor = self
        ops = backend_of(matrix)
        may_gain = matrix.ndim == 2 and matrix.dtype != ops.xp.float64
        if may_gain and bool(ops.speculate(_misfit, *self) > _MISFIT):
            values, vectors = ops.speculate(gram_eigh, matrix, precise=True)
        return Side(matrix, without_rounding(matrix, values, vectors, floor), vectors, floor)

    def errors(self) -> Array:
        """How far each eigenvalue may be off."""
        matrix, values, vectors, floor = self
        if matrix.ndim == 1:
            return epsilon(matrix) * values
        ops = backend_of(matrix)
        reach = ops.matmul(ops.xp.sqrt(diagonal(matrix) + floor)[None, :], ops.xp.abs(vectors))
        return (_misfit(*self) + epsilon(matrix)) * reach[0, :] ** 2


def paired(a: Side, g: Side) -> tuple[KroneckerBasis, Array]:
    """The basis of the inputs' and the outputs' sides, and its eigenvalues' errors."""
    a_errors = a.errors()
    errors = g.errors()[:, None] * (a.values + a_errors) + g.values[:, None] * a_errors
    basis = KroneckerBasis(a.values, a.vectors, g.values, g.vectors)
    return basis, backend_of(errors).xp.reshape(errors, (-1,))


def is_fine(basis: KroneckerBasis, prior: Array, noise: Array) -> Array:
    """Whether the rounding of the largest eigenvalue is harmless to the smallest precision."""
    xp, values = backend_of(basis.input_values).xp, basis.eigenvalues() / noise
    fine: Array = ~(epsilon(values) * xp.max(values) > _MISFIT * (xp.min(values) + prior))
    return fine


def kronecker_factor(
    call: Call, basis: KroneckerBasis, errors: Array | None, prior: Array, noise: Array
) -> Factor:
    """Without `errors`, an eigenvalue as small as the rounding of the largest needs a prior."""
    values = basis.eigenvalues()
    rounding = epsilon(values) * call.xp.max(values)
    sound = (values > 16 * rounding) | (prior > rounding / noise / 16)
    with quiet(values):
        variances = by_rows(lambda own: kfac.weight_variances(own, prior, noise), values)
        if errors is not None:
            sound = sound | (16 * errors / noise * variances < 1)
    return SpectralFactor(basis, require_pivots(call, sound, variances))
