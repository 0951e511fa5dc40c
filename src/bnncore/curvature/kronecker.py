"""Kronecker-factored curvature (Martens and Grosse, 2015), with the prior added exactly."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import array_api_extra as xpx

from bnncore.arrays.inputs import Call
from bnncore.arrays.memory import reserve
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.curvature.base import USE_DIAGONAL, Curvature, require_pivots
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.base import DenseJacobian, DirectJacobian, FactoredJacobian, Jacobian
from bnncore.jacobians.root import OutputHessian
from bnncore.maths.decompositions import are_null, change, gram_eigh
from bnncore.maths.linalg import as_matrix, diagonal, epsilon, project, transpose
from bnncore.operators.eigenbasis import Basis, SpectralFactor, Spectrum
from bnncore.operators.factor import Factor
from bnncore.typing import Array

_MISFIT = 1e-3  # the relative error in an eigenvalue that is worth a second decomposition


@record(input_values="i", input_vectors="i i", output_values="o", output_vectors="o o")
class KroneckerBasis(Basis):
    """The eigenpairs of ``A / N`` and of ``G``."""

    input_values: Array
    input_vectors: Array
    output_values: Array
    output_vectors: Array

    @property
    def size(self) -> int:
        return int(self.input_values.shape[0] * self.output_values.shape[0])

    def eigenvalues(self) -> Array:
        xp = backend_of(self.input_values).xp
        return xp.reshape(self.output_values[:, None] * self.input_values, (-1,))

    def rotate(self, jacobian: Jacobian) -> Jacobian:
        if not isinstance(jacobian, FactoredJacobian | DirectJacobian):
            return DenseJacobian(
                _transform(jacobian.dense(), self.input_vectors, self.output_vectors)
            )
        if jacobian.a.shape[2] != self.input_values.shape[0]:
            raise ShapeError(
                f"The activations have {jacobian.a.shape[2]} columns (with the bias), but the "
                f"fitted layer has {self.input_values.shape[0]}."
            )
        return jacobian.rotated(self.input_vectors, self.output_vectors)

    def unrotate(self, coordinates: Array) -> Array:
        return _transform(
            coordinates, transpose(self.input_vectors), transpose(self.output_vectors)
        )

    def marginals(self, variances: Array) -> Array:
        return _transform(
            variances, transpose(self.input_vectors) ** 2, transpose(self.output_vectors) ** 2
        )

    def rotated_runs(self, jacobian: Jacobian) -> Iterator[Jacobian]:
        if isinstance(jacobian, FactoredJacobian) and jacobian.a.shape[1] > 1:
            # With many positions, it is cheaper to sum over them first and to rotate the sum.
            (_, c, t, out), width = jacobian.g.shape, jacobian.a.shape[2]
            if c * out * width * (out + width) < t * (width * width + c * out * out):
                return (self.rotate(DenseJacobian(piece.dense())) for _, piece in jacobian.pieces())
        return super().rotated_runs(jacobian)


def _transform(x: Array, right: Array, left: Array) -> Array:
    """``left' X right`` for the matrices ``X`` that are flattened along the last axis."""
    xp = backend_of(x).xp
    matrices = xp.reshape(x, (*x.shape[:-1], left.shape[0], right.shape[0]))
    return xp.reshape(transpose(project(transpose(project(matrices, right)), left)), x.shape)


def _without_rounding(matrix: Array, values: Array, vectors: Array, floor: Array) -> Array:
    """The eigenvalues, with 0 for those that show beside `floor` though their vectors are null."""
    ops, host = backend_of(matrix), numpy()
    xp, level = ops.xp, 4 * epsilon(matrix)
    suspect = (values > _MISFIT * floor) & (values <= 4 * level * xp.max(values))
    flags = host.array(ops.to_host(suspect))
    if flags.any():
        index = ops.from_host(host.flatnonzero(flags), xp.int32, ops.device(matrix))
        some = xp.take(vectors, index, axis=1)
        along = xp.sum(some * ops.matmul(matrix, some), axis=0)
        flags[flags] = ops.to_host(are_null(diagonal(matrix), some, along, level))
    null = ops.from_host(flags * 1.0, matrix.dtype, ops.device(matrix)) > 0
    return xp.where(null, change(values), values)


class _Side(NamedTuple):
    """The eigenpairs of one Kronecker factor, and how far each eigenvalue may be off."""

    values: Array
    vectors: Array
    errors: Array

    @classmethod
    def resolved(cls, matrix: Array, values: Array, vectors: Array, floor: Array) -> "_Side":
        """These eigenpairs, found again in float64 if they miss a small column that tops `floor`.

        They are tested by the diagonal that they give back, each entry relative to itself.
        """
        ops = backend_of(matrix)
        xp, scales = ops.xp, diagonal(matrix) + floor

        def misfit() -> Array:
            found = ops.matmul(vectors**2, values[:, None])[:, 0]
            gaps = xp.abs(found - diagonal(matrix))
            return xp.max(gaps / xp.where(scales > 0, scales, xp.full_like(scales, math.inf)))

        if matrix.dtype != xp.float64 and bool(misfit() > _MISFIT):
            values, vectors = gram_eigh(matrix, precise=True)
        values = _without_rounding(matrix, values, vectors, floor)
        reach = ops.matmul(xp.sqrt(scales)[None, :], xp.abs(vectors))[0, :] ** 2
        return cls(values, vectors, (misfit() + epsilon(matrix)) * reach)


@record(inputs="i i", outputs="o o", count="")
class KroneckerCurvature(Curvature):
    """The sums ``A = sum a a'`` and ``G = sum g g'`` over ``N`` rows and positions.

    They stand for ``(A / N) kron G`` over a weight's stacked columns, which is
    ``G kron (A / N)`` in the row-by-row order used here. A weight counts a row that many times.
    """

    structure: ClassVar[str] = "kron"
    inputs: Array
    outputs: Array
    count: Array

    @classmethod
    def gather(
        cls, onto: Curvature | None, jacobian: Jacobian, hessian: OutputHessian, again: bool = False
    ) -> Curvature:
        if not isinstance(jacobian, FactoredJacobian | DirectJacobian):
            raise InvalidValueError(
                "Kronecker curvature needs a layer's activations and gradients: pass a "
                "LayerJacobian."
            )
        ops, (n, t, width) = backend_of(jacobian.a), jacobian.a.shape
        side = max(width, jacobian.shape[2] // width)
        reserve("A Kronecker factor", (side, side), jacobian.a, USE_DIAGONAL, 0)
        outputs = jacobian.output_gram(hessian)
        if again and isinstance(onto, KroneckerCurvature):
            return cls(onto.inputs, onto.outputs + outputs, onto.count)
        count = ops.from_host(float(n * t), outputs.dtype, ops.device(outputs))
        if isinstance(jacobian, FactoredJacobian) and jacobian.positions is not None:
            count = ops.xp.sum(
                jacobian.positions * (1 if hessian.weight is None else hessian.weight)
            )
        elif hessian.weight is not None:
            count = t * ops.xp.sum(hessian.weight)
        batch = cls(ops.gram(as_matrix(hessian.weighted(jacobian.a))), outputs, count)
        return batch if onto is None else onto + batch

    @property
    def size(self) -> int:
        return int(self.inputs.shape[0] * self.outputs.shape[0])

    def _mean_inputs(self) -> Array:
        xp = backend_of(self.count).xp
        # With no rows the sum is 0, and so is the curvature.
        return self.inputs / xp.where(self.count == 0, xp.ones_like(self.count), self.count)

    def matrix(self) -> Array:
        self._reserve_matrix(self.inputs)
        return xpx.kron(self.outputs, self._mean_inputs(), xp=backend_of(self.inputs).xp)

    def diagonal(self) -> Array:
        products = diagonal(self.outputs)[:, None] * diagonal(self._mean_inputs())
        return backend_of(products).xp.reshape(products, (-1,))

    def witness(self) -> Array:
        return backend_of(self.inputs).xp.concat([diagonal(self.inputs), diagonal(self.outputs)])

    def factor(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        if prior.ndim:
            raise ShapeError(
                "Kronecker curvature takes one prior_precision for a whole layer, not one a "
                "parameter: pass a number, or a mapping from layer names to numbers."
            )
        if isinstance(previous, SpectralFactor):
            basis = previous.basis
        else:
            basis = KroneckerBasis(*gram_eigh(self._mean_inputs()), *gram_eigh(self.outputs))
        xp, values = call.xp, basis.eigenvalues() / noise
        # An eigenvalue is known only to rounding of the largest: one that small needs a prior.
        rounding, closer = epsilon(values) * xp.max(values), None
        coarse = rounding > _MISFIT * (xp.min(values) + prior)
        if call.reads(coarse) and bool(coarse):
            basis, closer = self._resolved(basis, noise * prior)
            values = basis.eigenvalues() / noise
        precisions = values + prior
        sound = (values > 16 * rounding) | (prior > rounding / 16)
        if closer is not None:
            sound = sound | (precisions > 16 * closer / noise)
        return SpectralFactor(basis, 1 / require_pivots(call, sound, precisions))

    def _resolved(self, basis: Basis, ridge: Any) -> tuple[KroneckerBasis, Array]:
        """The basis, accurate for all columns above `ridge`, and its eigenvalues' errors."""
        assert isinstance(basis, KroneckerBasis)
        xp = backend_of(self.count).xp
        floors = [
            ridge / xp.where(top > 0, top, xp.ones_like(top))
            for top in (xp.max(basis.output_values), xp.max(basis.input_values))
        ]
        a = _Side.resolved(self._mean_inputs(), basis.input_values, basis.input_vectors, floors[0])
        g = _Side.resolved(self.outputs, basis.output_values, basis.output_vectors, floors[1])
        errors = g.errors[:, None] * (a.values + a.errors) + g.values[:, None] * a.errors
        return KroneckerBasis(a.values, a.vectors, g.values, g.vectors), xp.reshape(errors, (-1,))

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        assert isinstance(factor, SpectralFactor)
        return Spectrum(self._resolved(factor.basis, 0.0)[0], prior)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        assert isinstance(factor, SpectralFactor)
        basis = factor.basis
        assert isinstance(basis, KroneckerBasis)
        a = _without_rounding(self._mean_inputs(), basis.input_values, basis.input_vectors, 0.0)
        g = _without_rounding(self.outputs, basis.output_values, basis.output_vectors, 0.0)
        return replace(basis, input_values=a, output_values=g).eigenvalues() / prior

    def is_refined(self, before: Factor, after: Factor) -> bool:
        assert isinstance(before, SpectralFactor)
        assert isinstance(after, SpectralFactor)
        xp = backend_of(self.count).xp
        return bool(xp.any(before.basis.eigenvalues() != after.basis.eigenvalues()))

    def _merge(self, other: Curvature) -> Curvature:
        assert isinstance(other, KroneckerCurvature)
        if self.inputs.shape != other.inputs.shape:
            raise ShapeError(
                f"Cannot add layers of {self.inputs.shape[0]} and {other.inputs.shape[0]} inputs."
            )
        return KroneckerCurvature(
            self.inputs + other.inputs, self.outputs + other.outputs, self.count + other.count
        )
