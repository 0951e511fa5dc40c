"""Kronecker-factored curvature: gathering the sums of `maths.kfac`, and factoring them.

Each form of a Jacobian takes the sums in its own way, since an embedding's input is an index.
"""

import math
from dataclasses import field, replace
from typing import ClassVar

import array_api_extra as xpx

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, check_integer
from bnncore.backend.memory import capacity
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.diagonal import Diagonal
from bnncore.curvature.operator import Operator
from bnncore.errors import InvalidValueError
from bnncore.factors.base import Factor, Spectrum
from bnncore.factors.kronecker import (
    KroneckerBasis,
    Side,
    is_fine,
    kronecker_factor,
    paired,
    require_one_prior,
    without_rounding,
)
from bnncore.factors.sides import side_diagonal, side_matrix, transform
from bnncore.factors.spectral import SpectralFactor
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.jacobians.tied import TiedJacobian
from bnncore.jacobians.weight import WeightJacobian
from bnncore.maths import kfac
from bnncore.maths.decompositions import is_tracked, stretched_vectors
from bnncore.maths.linalg import transpose
from bnncore.typing import Array

LARGEST_FACTOR = 10_000
"""The eigenvectors of a matrix of this size take two cores a minute or two."""


def _add(first: Array, second: Array) -> Array:
    """The sum of two factors, of which only the diagonal is known unless both are held whole."""
    return (
        first + second
        if first.ndim == second.ndim
        else side_diagonal(first) + side_diagonal(second)
    )


@record()
class Kronecker(Structure):
    """Two small factors for each layer, which ``structure="kron"`` stands for.

    Parameters
    ----------
    largest_factor
        A factor with more rows than this, or one that would pass the memory limit, keeps only its
        diagonal.

    Examples
    --------
    >>> import numpy as np
    >>> from bnncore import LayerJacobian, Summary
    >>> layer, zeros = LayerJacobian(np.ones((5, 2))), np.zeros((5, 4))
    >>> (block,) = Summary.of(layer, zeros, zeros, structure=Kronecker(largest_factor=3)).curvature
    >>> block.inputs.shape, block.outputs.shape
    ((2, 2), (4,))
    """

    name: ClassVar[str] = "kron"
    largest_factor: int = field(default=LARGEST_FACTOR, kw_only=True)

    def __post_init__(self) -> None:
        largest = check_integer("largest_factor", self.largest_factor)
        object.__setattr__(self, "largest_factor", largest)

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        return self._gather(jacobian, root, None)

    def _gather(self, jacobian: Jacobian, root: Root, plus: Array | None) -> "KroneckerCurvature":
        """The sums of these rows. `plus` is an earlier whole ``A`` to add to theirs."""
        if not isinstance(jacobian, WeightJacobian):
            raise InvalidValueError(
                "Kronecker curvature needs a layer's activations and gradients: pass a "
                "LayerJacobian."
            )
        largest = min(self.largest_factor, math.isqrt(capacity(jacobian.like)))
        sides = list(zip(jacobian.weight_shape, jacobian.diagonal_sides, strict=True))
        whole_outputs, whole_inputs = (size <= largest and not known for size, known in sides)
        if whole_inputs:
            inputs, count = jacobian.input_gram(root, plus)
        else:
            inputs, count = jacobian.input_squares(root)
            inputs = inputs if plus is None else _add(inputs, plus)
        outputs = jacobian.output_gram(root) if whole_outputs else jacobian.output_squares(root)
        reduced = any(size > largest and not known for size, known in sides)
        tied = isinstance(jacobian, TiedJacobian)
        return KroneckerCurvature(inputs, outputs, count, reduced=reduced, tied=tied)

    def accumulate(
        self, total: Curvature | None, jacobian: Jacobian, root: Root, earlier: Curvature | None
    ) -> Curvature:
        if isinstance(total, KroneckerCurvature) and total.tied:
            jacobian = TiedJacobian.of(jacobian)
        if (
            type(self).gather is not Kronecker.gather
            or not isinstance(total, KroneckerCurvature)
            or total.inputs.ndim == 1
            or total.tied != isinstance(jacobian, TiedJacobian)
            or jacobian.weight_shape != total._weight_shape
        ):
            return super().accumulate(total, jacobian, root, earlier)
        # For a small batch, a second matrix of the inputs' size would cost more than the product.
        own = self._gather(jacobian, root, total.inputs)
        outputs, reduced = _add(total.outputs, own.outputs), total.reduced or own.reduced
        return replace(own, outputs=outputs, count=total.count + own.count, reduced=reduced)

    def for_dense(self) -> Structure:
        return Diagonal()

    def is_exact(self, direct: bool) -> bool:
        return direct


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
        right, left = self._mean_inputs(), self.outputs
        product = transpose(transform(transpose(vectors), right, left))
        if left.ndim == right.ndim == 2:
            return product
        xp = backend_of(vectors).xp  # `transform` takes a diagonal side for the identity
        rows, columns = (x if x.ndim == 1 else xp.ones_like(x[0, :]) for x in (left, right))
        return xp.reshape(rows[:, None] * columns, (-1, 1)) * product

    @property
    def size(self) -> int:
        return int(self.inputs.shape[0] * self.outputs.shape[0])

    def _mean_inputs(self) -> Array:
        return kfac.mean_inputs(self.inputs, self.count)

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
        return KroneckerBasis(*kfac.eigenpairs(self.inputs, self.count, self.outputs))

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        # The steps between the tests of values are programs of their own, since real networks in
        # float32 often fail the first test, and each operation would then be compiled alone.
        require_one_prior(prior)
        speculate, errors = call.ops.speculate, None
        basis = (
            speculate(KroneckerOperator._basis, self) if previous is None else _basis_of(previous)
        )
        fine = speculate(is_fine, basis, prior, noise)
        if call.reads(fine) and not call.ops.all_true(fine):
            basis, errors = self._resolved(basis, noise * prior)
        return speculate(kronecker_factor, call, basis, errors, prior, noise)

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

    def _sides(self, basis: KroneckerBasis, ridge: Array | float) -> tuple[Side, Side]:
        xp = backend_of(self.count).xp
        floors = [
            ridge / xp.where(top > 0, top, xp.ones_like(top))
            for top in (xp.max(basis.output_values), xp.max(basis.input_values))
        ]
        return (
            Side(self._mean_inputs(), basis.input_values, basis.input_vectors, floors[0]),
            Side(self.outputs, basis.output_values, basis.output_vectors, floors[1]),
        )

    def _resolved(
        self, basis: KroneckerBasis, ridge: Array | float
    ) -> tuple[KroneckerBasis, Array]:
        """The basis, accurate for all columns above `ridge`, and its eigenvalues' errors."""
        speculate = backend_of(self.count).speculate
        a, g = speculate(KroneckerOperator._sides, self, basis, ridge)
        return speculate(paired, a.resolved(), g.resolved())

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        return Spectrum(self._resolved(_basis_of(factor), 0.0)[0], prior)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        basis = _basis_of(factor)
        a = without_rounding(self._mean_inputs(), basis.input_values, basis.input_vectors, 0.0)
        g = without_rounding(self.outputs, basis.output_values, basis.output_vectors, 0.0)
        return replace(basis, input_values=a, output_values=g).eigenvalues() / prior

    def is_refined(self, before: Factor, after: Factor) -> bool:
        changed = _basis_of(before).eigenvalues() != _basis_of(after).eigenvalues()
        return bool(backend_of(self.count).xp.any(changed))


@record()
class KroneckerCurvature(KroneckerOperator, Curvature):
    """The sums ``A``, ``G`` and ``N`` of some rows, as `inputs`, `outputs` and `count`."""

    structure: ClassVar[str] = "kron"
    reduced: bool = field(default=False, kw_only=True)  # a factor too large kept only its diagonal
    tied: bool = field(default=False, kw_only=True)  # the traces that a TiedJacobian gives

    @property
    def _weight_shape(self) -> tuple[int, int]:
        return self.outputs.shape[0], self.inputs.shape[0]

    def _as_tied(self) -> "KroneckerCurvature":
        """The same matrix, held as its partial traces and its trace."""
        if self.tied:
            return self
        xp, inputs = backend_of(self.count).xp, self._mean_inputs()
        a, g = xp.sum(side_diagonal(inputs)), xp.sum(side_diagonal(self.outputs))
        return replace(self, inputs=inputs * g, outputs=self.outputs * a, count=a * g, tied=True)

    def plain_sum(self) -> Curvature | None:
        return self if type(self).__add__ is KroneckerCurvature.__add__ else None

    def __add__(self, other: Curvature) -> Curvature:
        if type(self) is not KroneckerCurvature:  # it may have more fields
            return super().__add__(other)
        if type(other) is not KroneckerCurvature or self._weight_shape != other._weight_shape:
            raise self.refuse_adding(other)
        if self.tied != other.tied:  # some batches reached only one of the weight's uses
            return self._as_tied() + other._as_tied()
        return KroneckerCurvature(
            _add(self.inputs, other.inputs),
            _add(self.outputs, other.outputs),
            self.count + other.count,
            reduced=self.reduced or other.reduced,
            tied=self.tied,
        )
