"""Kronecker-factored curvature (Martens and Grosse, 2015), with the prior added exactly."""

from typing import ClassVar

import array_api_extra as xpx

from bnncore.backend import Array, backend_of
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.inputs import Call
from bnncore.laplace.curvature.base import Curvature, require_pivots
from bnncore.laplace.curvature.full import reserve_full
from bnncore.laplace.factors import Factor
from bnncore.laplace.hessian import OutputHessian
from bnncore.laplace.jacobian import Dense, Direct, Factored, Jacobian
from bnncore.laplace.spectral import Basis, SpectralFactor, Spectrum
from bnncore.linalg import as_matrix, diagonal, epsilon, project, semidefinite
from bnncore.memory import reserve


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
        if not isinstance(jacobian, Factored | Direct):
            return Dense(_transform(jacobian.dense(), self.input_vectors, self.output_vectors))
        if jacobian.a.shape[2] != self.input_values.shape[0]:
            raise ShapeError(
                f"The activations have {jacobian.a.shape[2]} columns (with the bias), but the "
                f"fitted layer has {self.input_values.shape[0]}."
            )
        return jacobian.rotated(self.input_vectors, self.output_vectors)

    def unrotate(self, coordinates: Array) -> Array:
        return _transform(coordinates, self.input_vectors.mT, self.output_vectors.mT)

    def marginals(self, variances: Array) -> Array:
        return _transform(variances, self.input_vectors.mT**2, self.output_vectors.mT**2)

    def weigh(self, jacobian: Jacobian, variances: Array) -> Array:
        if isinstance(jacobian, Factored) and jacobian.a.shape[1] > 1:
            # With many positions, it is cheaper to sum over them first and to rotate the sum.
            (_, c, t, out), width = jacobian.g.shape, jacobian.a.shape[2]
            if c * out * width * (out + width) < t * (width * width + c * out * out):
                parts = [
                    self.rotate(Dense(piece.dense())).weigh(variances)
                    for _, piece in jacobian.pieces()
                ]
                return backend_of(variances).xp.concat(parts, axis=0)
        return super().weigh(jacobian, variances)


def _transform(x: Array, right: Array, left: Array) -> Array:
    """``left' X right`` for the matrices ``X`` that are flattened along the last axis."""
    xp = backend_of(x).xp
    matrices = xp.reshape(x, (*x.shape[:-1], left.shape[0], right.shape[0]))
    return xp.reshape(project(project(matrices, right).mT, left).mT, x.shape)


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
        if not isinstance(jacobian, Factored | Direct):
            raise InvalidValueError(
                "Kronecker curvature needs a layer's activations and gradients: pass a "
                "LayerJacobian."
            )
        ops, (n, t, width) = backend_of(jacobian.a), jacobian.a.shape
        side = max(width, jacobian.shape[2] // width)
        reserve("A Kronecker factor", (side, side), jacobian.a, 'Use structure="diag"')
        outputs = jacobian.output_gram(hessian)
        if again and isinstance(onto, KroneckerCurvature):
            return cls(onto.inputs, onto.outputs + outputs, onto.count)
        count = ops.from_host(float(n * t), outputs.dtype, ops.device(outputs))
        if hessian.weight is not None:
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
        reserve_full(self.size, self.inputs)
        return xpx.kron(self.outputs, self._mean_inputs(), xp=backend_of(self.inputs).xp)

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
            la, qa = call.ops.eigh(self._mean_inputs())
            lg, qg = call.ops.eigh(self.outputs)
            basis = KroneckerBasis(semidefinite(la), qa, semidefinite(lg), qg)
        values = basis.eigenvalues() / noise
        precisions = values + prior
        # An eigenvalue is known only to rounding of the largest: one that small needs a prior.
        rounding = epsilon(values) * call.xp.max(values)
        sound = (values > 16 * rounding) | (prior > rounding / 16)
        advice = 'standardised inputs, structure="full", '
        return SpectralFactor(basis, 1 / require_pivots(call, sound, precisions, advice))

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        assert isinstance(factor, SpectralFactor)
        return Spectrum(factor.basis, prior)

    def _merge(self, other: Curvature) -> Curvature:
        assert isinstance(other, KroneckerCurvature)
        if self.inputs.shape != other.inputs.shape:
            raise ShapeError(
                f"Cannot add layers of {self.inputs.shape[0]} and {other.inputs.shape[0]} inputs."
            )
        return KroneckerCurvature(
            self.inputs + other.inputs, self.outputs + other.outputs, self.count + other.count
        )
