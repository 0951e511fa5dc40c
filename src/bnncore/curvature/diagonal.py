"""Diagonal curvature."""

from typing import ClassVar

from bnncore.backend.inputs import Call
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.operator import Operator
from bnncore.factors.base import Factor, Spectrum, require_pivots
from bnncore.factors.spectral import Axes, SpectralFactor
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.typing import Array


@record()
class Diagonal(Structure):
    """The exact diagonal of the Gauss-Newton matrix, which ``structure="diag"`` stands for."""

    name: ClassVar[str] = "diag"

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        return DiagonalCurvature(jacobian.squares(root))


@record(values="d")
class DiagonalOperator(Operator):
    """A diagonal matrix.

    Parameters
    ----------
    values
        Its diagonal, ``(d,)``.
    """

    squares_condition: ClassVar[bool] = False
    values: Array

    def __matmul__(self, vectors: Array) -> Array:
        return self.values[:, None] * vectors

    def diagonal(self) -> Array:
        return self.values

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        precisions = self.values / noise + prior
        sound = (precisions > 0) & call.xp.isfinite(precisions)
        return SpectralFactor(Axes(self.values), 1 / require_pivots(call, sound, precisions))

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        return Spectrum(Axes(self.values), prior)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        return self.values / prior


@record()
class DiagonalCurvature(DiagonalOperator, Curvature):
    """The diagonal `values` ``(d,)`` that some rows give."""

    structure: ClassVar[str] = "diag"
