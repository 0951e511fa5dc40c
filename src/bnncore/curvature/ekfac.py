"""Kronecker curvature with corrected eigenvalues (George, Laurent, Bouthillier et al., 2018)."""

from dataclasses import field, replace
from typing import ClassVar, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.diagonal import Diagonal, DiagonalCurvature
from bnncore.curvature.kronecker import LARGEST_FACTOR, Kronecker, KroneckerCurvature
from bnncore.curvature.operator import Operator
from bnncore.errors import InvalidValueError
from bnncore.factors.base import Factor, Spectrum, require_pivots
from bnncore.factors.kronecker import CorrectedBasis, require_one_prior
from bnncore.factors.spectral import SpectralFactor
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.maths.decompositions import graded_eigh
from bnncore.maths.linalg import epsilon, transpose
from bnncore.typing import Array


@record()
class CorrectedKronecker(Structure):
    """Each layer's exact diagonal in its Kronecker eigenbasis: ``structure="ekfac"``.

    The first pass finds the Kronecker factors. The second sums the squares of the rows' Jacobians
    in their eigenbasis, with each row's positions added up first.

    Parameters
    ----------
    largest_factor
        As for `Kronecker`. A larger side of the weight keeps its own axes as its basis.
    """

    name: ClassVar[str] = "ekfac"
    passes: ClassVar[int] = 2
    largest_factor: int = field(default=LARGEST_FACTOR, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "largest_factor", self._first_pass.largest_factor)

    @property
    def _first_pass(self) -> Kronecker:
        return Kronecker(largest_factor=self.largest_factor)

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        if earlier is None:
            return self._first_pass.gather(jacobian, root, None)
        assert isinstance(earlier, EigenCurvature)
        return DiagonalCurvature(jacobian.squares_in(earlier.basis, root))

    def finish(self, total: Curvature, earlier: Curvature | None, index: int) -> Curvature:
        if isinstance(earlier, EigenCurvature):
            values = total.operator().diagonal()
            return replace(
                earlier, values=backend_of(values).xp.reshape(values, earlier.values.shape)
            )
        sums = cast("KroneckerCurvature", total)
        (a, inputs), (g, outputs) = graded_eigh(sums.inputs), graded_eigh(sums.outputs)
        return EigenCurvature(inputs, outputs, 0 * g[:, None] * a, reduced=sums.reduced)

    def for_dense(self) -> Structure:
        return Diagonal()

    def is_exact(self, direct: bool) -> bool:
        return direct


@record(
    input_vectors="i i?", output_vectors="o o?", values="o i", aliases=("bnncore.EigenOperator",)
)
class EigenCurvature(Operator, Curvature):
    """``Q diag(values) Q'`` for ``Q = output_vectors kron input_vectors`` and values ``(out, in)``.

    The vectors are those of the layer's Kronecker factors, or ones for a diagonal factor. `reduced`
    is as in `KroneckerCurvature`.
    """

    structure: ClassVar[str] = "ekfac"
    input_vectors: Array
    output_vectors: Array
    values: Array
    reduced: bool = field(default=False, kw_only=True)

    def scaled(self, factor: Array) -> Curvature:
        return replace(self, values=self.values * factor)

    def __add__(self, other: Curvature) -> Curvature:
        raise InvalidValueError(
            '"ekfac" curvature does not add, since each fit has a basis of its own. Fit it once on '
            'all the data, or use structure="kron".'
        )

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
