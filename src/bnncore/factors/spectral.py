"""Bases in which both the curvature and the prior are diagonal, and a precision along them."""

from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import ShapeError
from bnncore.factors.base import Basis, Factor
from bnncore.maths.linalg import project, transpose
from bnncore.maths.special import safe_sqrt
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


@record(values="r", vectors="d r", prior="...")
class Rotation(Basis):
    """Eigenpairs of ``P^(-1/2) C P^(-1/2)``, along which the prior is 1.

    With fewer vectors than parameters, what is left outside their span gives ``d`` more
    coordinates, of curvature 0.
    """

    values: Array
    vectors: Array
    prior: Array

    @property
    def size(self) -> int:
        return int(self.vectors.shape[0])

    @property
    def _complete(self) -> bool:
        return bool(self.vectors.shape[1] == self.size)

    def eigenvalues(self) -> Array:
        xp = backend_of(self.values).xp
        if self._complete:
            return self.values
        return xp.concat([self.values, xp.zeros_like(self.vectors[:, 0])])

    def rotate(self, gradients: Array) -> Array:
        xp = backend_of(self.values).xp
        relative = gradients / xp.sqrt(self.prior)
        inside = project(relative, self.vectors)
        if self._complete:
            return inside
        return xp.concat([inside, relative - project(inside, transpose(self.vectors))], axis=-1)

    def unrotate(self, coordinates: Array) -> Array:
        ops, rank = backend_of(coordinates), self.vectors.shape[1]
        inside, outside = coordinates[:, :rank], None if self._complete else coordinates[:, rank:]
        if outside is not None:
            inside = inside - ops.matmul(outside, self.vectors)
        relative = ops.matmul(inside, transpose(self.vectors))
        return (relative if outside is None else relative + outside) / ops.xp.sqrt(self.prior)

    def marginals(self, variances: Array) -> Array:
        ops, squares = backend_of(variances), self.vectors**2
        inside = ops.matmul(squares, variances[: squares.shape[1], None])[:, 0]
        outside = 0.0 if self._complete else 1 - ops.xp.sum(squares, axis=1)  # at the prior's 1
        return (inside + outside) / self.prior

    def log_det(self) -> Array:
        xp = backend_of(self.values).xp
        return self.size * xp.mean(xp.log(self.prior))


@record(variances="m")
class SpectralFactor(Factor):
    """A posterior that is independent along a basis, with these variances."""

    basis: Basis
    variances: Array

    @property
    def size(self) -> int:
        return self.basis.size

    @property
    def draw_size(self) -> int:
        return int(self.variances.shape[0])

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        if self.variances.shape != self.basis.eigenvalues().shape:
            raise ShapeError("The variances do not fit their basis.")

    def log_det(self) -> Array:
        xp = backend_of(self.variances).xp
        return self.basis.log_det() - xp.sum(xp.log(self.variances))

    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        one = backend_of(rows).xp.ones_like(self.variances[0])
        return one, [self.basis.rotate(rows) * safe_sqrt(self.variances)]

    def color(self, draws: Array) -> Array:
        return self.basis.unrotate(draws * backend_of(draws).xp.sqrt(self.variances))

    def marginals(self) -> Array:
        return self.basis.marginals(self.variances)

    def diagonal_form(self) -> tuple[Basis, Array]:
        return self.basis, self.variances
