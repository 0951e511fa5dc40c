"""Diagonal curvature."""

from typing import ClassVar

from bnncore.arrays.inputs import Call
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, require_pivots
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import OutputHessian
from bnncore.maths.linalg import identity
from bnncore.operators.eigenbasis import Basis, SpectralFactor, Spectrum
from bnncore.operators.factor import Factor
from bnncore.typing import Array


@record(values="d")
class DiagonalCurvature(Curvature):
    """The exact diagonal of the Gauss-Newton matrix."""

    structure: ClassVar[str] = "diag"
    values: Array

    @classmethod
    def gather(
        cls, onto: Curvature | None, jacobian: Jacobian, hessian: OutputHessian, again: bool = False
    ) -> Curvature:
        batch = cls(jacobian.squares(hessian))
        return batch if onto is None else onto + batch

    @property
    def size(self) -> int:
        return int(self.values.shape[0])

    def matrix(self) -> Array:
        self._reserve_matrix(self.values)
        return self.values * identity(self.size, self.values)

    def diagonal(self) -> Array:
        return self.values

    def factor(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        precisions = self.values / noise + prior
        sound = (precisions > 0) & call.xp.isfinite(precisions)
        return SpectralFactor(Axes(self.values), 1 / require_pivots(call, sound, precisions))

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        return Spectrum(Axes(self.values), prior)

    def _merge(self, other: Curvature) -> Curvature:
        assert isinstance(other, DiagonalCurvature)
        return DiagonalCurvature(self.values + other.values)


@record(values="d")
class Axes(Basis):
    """The basis of diagonal curvature: the parameters themselves."""

    values: Array

    @property
    def size(self) -> int:
        return int(self.values.shape[0])

    def eigenvalues(self) -> Array:
        return self.values

    def rotate(self, jacobian: Jacobian) -> Jacobian:
        return jacobian

    def unrotate(self, coordinates: Array) -> Array:
        return coordinates

    def marginals(self, variances: Array) -> Array:
        return variances
