"""Diagonal matrices."""

from typing import ClassVar

from bnncore.arrays.inputs import Call
from bnncore.backend.records import record
from bnncore.operators.base import Operator
from bnncore.operators.basis import Basis, Spectrum
from bnncore.operators.eigenbasis import SpectralFactor
from bnncore.operators.factor import Factor, require_pivots
from bnncore.typing import Array


@record(values="d")
class Axes(Basis):
    """The basis of a diagonal matrix: the parameters themselves."""

    is_identity: ClassVar[bool] = True
    values: Array

    @property
    def size(self) -> int:
        return int(self.values.shape[0])

    def eigenvalues(self) -> Array:
        return self.values

    def rotate(self, gradients: Array) -> Array:
        return gradients

    def unrotate(self, coordinates: Array) -> Array:
        return coordinates

    def marginals(self, variances: Array) -> Array:
        return variances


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
