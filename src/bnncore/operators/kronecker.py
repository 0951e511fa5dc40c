"""Kronecker products of two matrices, to which a multiple of the identity is added exactly."""

import math
from dataclasses import replace
from typing import NamedTuple

import array_api_extra as xpx

from bnncore.arrays.inputs import Call
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.errors import ShapeError
from bnncore.maths.decompositions import are_null, change, gram_eigh, is_tracked, stretched_vectors
from bnncore.maths.linalg import diagonal, epsilon, transpose
from bnncore.operators.base import Operator
from bnncore.operators.basis import Basis, Spectrum
from bnncore.operators.eigenbasis import SpectralFactor
from bnncore.operators.factor import Factor, require_pivots
from bnncore.operators.sides import side_diagonal, side_matrix, side_transpose, transform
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
        xp = backend_of(self.input_values).xp
        return xp.reshape(self.output_values[:, None] * self.input_values, (-1,))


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


def _without_rounding(matrix: Array, values: Array, vectors: Array, floor: Array | float) -> Array:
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


class _Side(NamedTuple):
    """One Kronecker factor with its eigenpairs, and the `floor` below which no column matters."""

    matrix: Array
    values: Array
    vectors: Array
    floor: Array

    def resolved(self) -> "_Side":
        """The eigenpairs, found again in float64 if they miss a small column that tops `floor`."""
        matrix, values, vectors, floor = self
        ops = backend_of(matrix)
        may_gain = matrix.ndim == 2 and matrix.dtype != ops.xp.float64
        if may_gain and bool(ops.speculate(_misfit, *self) > _MISFIT):
            values, vectors = ops.speculate(gram_eigh, matrix, precise=True)
        return _Side(matrix, _without_rounding(matrix, values, vectors, floor), vectors, floor)

    def errors(self) -> Array:
        """How far each eigenvalue may be off."""
        matrix, values, vectors, floor = self
        if matrix.ndim == 1:
            return epsilon(matrix) * values
        ops = backend_of(matrix)
        reach = ops.matmul(ops.xp.sqrt(diagonal(matrix) + floor)[None, :], ops.xp.abs(vectors))
        return (_misfit(*self) + epsilon(matrix)) * reach[0, :] ** 2


def _paired(a: _Side, g: _Side) -> tuple[KroneckerBasis, Array]:
    """The basis of the inputs' and the outputs' sides, and its eigenvalues' errors."""
    a_errors = a.errors()
    errors = g.errors()[:, None] * (a.values + a_errors) + g.values[:, None] * a_errors
    basis = KroneckerBasis(a.values, a.vectors, g.values, g.vectors)
    return basis, backend_of(errors).xp.reshape(errors, (-1,))


def _is_fine(basis: KroneckerBasis, prior: Array, noise: Array) -> Array:
    """Whether the rounding of the largest eigenvalue is harmless to the smallest precision."""
    xp, values = backend_of(basis.input_values).xp, basis.eigenvalues() / noise
    fine: Array = ~(epsilon(values) * xp.max(values) > _MISFIT * (xp.min(values) + prior))
    return fine


def _factor(
    call: Call, basis: KroneckerBasis, errors: Array | None, prior: Array, noise: Array
) -> Factor:
    """Without `errors`, an eigenvalue as small as the rounding of the largest needs a prior."""
    values = basis.eigenvalues() / noise
    rounding, precisions = epsilon(values) * call.xp.max(values), values + prior
    sound = (values > 16 * rounding) | (prior > rounding / 16)
    if errors is not None:
        sound = sound | (precisions > 16 * errors / noise)
    return SpectralFactor(basis, 1 / require_pivots(call, sound, precisions))


def _basis_of(factor: Factor) -> KroneckerBasis:
    assert isinstance(factor, SpectralFactor)
    assert isinstance(factor.basis, KroneckerBasis)
    return factor.basis


@record(inputs="i i?", outputs="o o?", count="")
class KroneckerOperator(Operator):
    """The matrix ``outputs kron (inputs / count)``, over a weight ``(out, in)`` row by row.

    Parameters
    ----------
    inputs, outputs
        ``(in, in)`` and ``(out, out)``, symmetric. A diagonal one may be given as its diagonal.
    count
        ``()``. If it is 0, so is the matrix.
    """

    inputs: Array
    outputs: Array
    count: Array

    def __matmul__(self, vectors: Array) -> Array:
        return transpose(transform(transpose(vectors), self._mean_inputs(), self.outputs))

    @property
    def size(self) -> int:
        return int(self.inputs.shape[0] * self.outputs.shape[0])

    def _mean_inputs(self) -> Array:
        xp = backend_of(self.count).xp
        # With no rows the sum is 0, and so is the curvature.
        return self.inputs / xp.where(self.count == 0, xp.ones_like(self.count), self.count)

    def matrix(self) -> Array:
        self.reserve_matrix(self.inputs)
        xp, sides = backend_of(self.inputs).xp, (self.outputs, self._mean_inputs())
        return xpx.kron(*map(side_matrix, sides), xp=xp)  # type: ignore[arg-type, return-value]

    def diagonal(self) -> Array:
        products = side_diagonal(self.outputs)[:, None] * side_diagonal(self._mean_inputs())
        return backend_of(products).xp.reshape(products, (-1,))

    def probe(self) -> Array:
        xp = backend_of(self.inputs).xp
        return xp.concat([side_diagonal(self.inputs), side_diagonal(self.outputs)])

    def _basis(self) -> KroneckerBasis:
        return KroneckerBasis(*gram_eigh(self._mean_inputs()), *gram_eigh(self.outputs))

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        # The steps between the tests of values are programs of their own, since real networks in
        # float32 often fail the first test, and each operation would then be compiled alone.
        require_one_prior(prior)
        speculate, errors = call.ops.speculate, None
        basis = (
            speculate(KroneckerOperator._basis, self) if previous is None else _basis_of(previous)
        )
        fine = speculate(_is_fine, basis, prior, noise)
        if call.reads(fine) and not call.ops.all_true(fine):
            basis, errors = self._resolved(basis, noise * prior)
        return speculate(_factor, call, basis, errors, prior, noise)

    def _smooth_pair(self, prior: Array, factor: Factor) -> tuple[Factor, Factor] | None:
        # Between equal eigenvalues of one side, the variances v change as if their vectors were
        # stretched by the data's share t = 1 - prior v. That depends on the other side too, so it
        # takes two bases: the mean of 1.5 (0.5 + t) and -0.5 (1.5 - t) is t.
        if not (is_tracked(self.inputs) or is_tracked(self.outputs) or is_tracked(self.count)):
            return None
        assert isinstance(factor, SpectralFactor)
        own, share, amounts = _basis_of(factor), 1 - prior * factor.variances, (1.5, -0.5)
        a = stretched_vectors(self._mean_inputs(), own.input_values, own.input_vectors, amounts)
        g = stretched_vectors(self.outputs, own.output_values, own.output_vectors, amounts)
        first, second = (replace(own, input_vectors=a[k], output_vectors=g[k]) for k in (0, 1))
        return (
            SpectralFactor(first, factor.variances * (0.5 + share)),
            SpectralFactor(second, factor.variances * (1.5 - share)),
        )

    def _sides(self, basis: KroneckerBasis, ridge: Array | float) -> tuple[_Side, _Side]:
        xp = backend_of(self.count).xp
        floors = [
            ridge / xp.where(top > 0, top, xp.ones_like(top))
            for top in (xp.max(basis.output_values), xp.max(basis.input_values))
        ]
        return (
            _Side(self._mean_inputs(), basis.input_values, basis.input_vectors, floors[0]),
            _Side(self.outputs, basis.output_values, basis.output_vectors, floors[1]),
        )

    def _resolved(
        self, basis: KroneckerBasis, ridge: Array | float
    ) -> tuple[KroneckerBasis, Array]:
        """The basis, accurate for all columns above `ridge`, and its eigenvalues' errors."""
        speculate = backend_of(self.count).speculate
        a, g = speculate(KroneckerOperator._sides, self, basis, ridge)
        return speculate(_paired, a.resolved(), g.resolved())

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        return Spectrum(self._resolved(_basis_of(factor), 0.0)[0], prior)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        basis = _basis_of(factor)
        a = _without_rounding(self._mean_inputs(), basis.input_values, basis.input_vectors, 0.0)
        g = _without_rounding(self.outputs, basis.output_values, basis.output_vectors, 0.0)
        return replace(basis, input_values=a, output_values=g).eigenvalues() / prior

    def is_refined(self, before: Factor, after: Factor) -> bool:
        changed = _basis_of(before).eigenvalues() != _basis_of(after).eigenvalues()
        return bool(backend_of(self.count).xp.any(changed))
