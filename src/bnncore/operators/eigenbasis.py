"""Bases in which both the curvature and the prior are diagonal, and posteriors in them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import ShapeError
from bnncore.jacobians.base import DenseJacobian, DirectJacobian, Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.maths.linalg import as_matrix, concat, project, transpose
from bnncore.operators.factor import Factor
from bnncore.typing import Array


class Basis(ABC):
    """A linear map from a block's parameters to independent coordinates."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters."""

    @abstractmethod
    def eigenvalues(self) -> Array:
        """The curvature along each coordinate."""

    @abstractmethod
    def rotate(self, jacobian: Jacobian) -> Jacobian:
        """The Jacobian in the coordinates."""

    @abstractmethod
    def unrotate(self, coordinates: Array) -> Array:
        """Parameters ``(count, d)`` from coordinates."""

    @abstractmethod
    def marginals(self, variances: Array) -> Array:
        """The parameters' variances, from the coordinates'."""

    def log_det(self) -> Array:
        """What the map's own scaling adds to ``log det H``."""
        return 0.0

    def rotated_runs(self, jacobian: Jacobian) -> Iterator[Jacobian]:
        """`rotate`, in runs of rows that bound the memory."""
        yield self.rotate(jacobian)

    def weigh(self, jacobian: Jacobian, variances: Array, centre: Centre | None = None) -> Array:
        """Predictive variances ``(n, c, k)`` for ``k`` sets of the coordinates' variances.

        With a `centre`, ``k`` more follow for the centred logits.
        """
        parts, stop = [], 0
        for run in self.rotated_runs(jacobian):
            start, stop = stop, stop + run.shape[0]
            parts.append(run.weigh(variances, centre and centre.rows(slice(start, stop))))
        return concat(parts, axis=0)


class Spectrum(NamedTuple):
    """A basis, and the prior precision along its coordinates."""

    basis: Basis
    prior: Array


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

    def rotate(self, jacobian: Jacobian) -> Jacobian:
        xp = backend_of(self.values).xp
        u = jacobian.dense() / xp.sqrt(self.prior)
        inside = project(u, self.vectors)
        if self._complete:
            return DenseJacobian(inside)
        return DenseJacobian(
            xp.concat([inside, u - project(inside, transpose(self.vectors))], axis=-1)
        )

    def unrotate(self, coordinates: Array) -> Array:
        ops, rank = backend_of(coordinates), self.vectors.shape[1]
        inside, outside = coordinates[:, :rank], 0.0
        if not self._complete:
            outside = coordinates[:, rank:]
            inside = inside - ops.matmul(outside, self.vectors)
        return (ops.matmul(inside, transpose(self.vectors)) + outside) / ops.xp.sqrt(self.prior)

    def marginals(self, variances: Array) -> Array:
        ops, squares = backend_of(variances), self.vectors**2
        inside = ops.matmul(squares, variances[: squares.shape[1], None])[:, 0]
        outside = 0.0 if self._complete else 1 - ops.xp.sum(squares, axis=1)  # at the prior's 1
        return (inside + outside) / self.prior

    def log_det(self) -> Array:
        xp = backend_of(self.values).xp
        return self.size * xp.mean(xp.log(self.prior))

    def rotated_runs(self, jacobian: Jacobian) -> Iterator[Jacobian]:
        return (self.rotate(piece) for _, piece in jacobian.pieces())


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
        return one, [
            as_matrix(root) for root in self.roots(DenseJacobian(rows[None, ...]), joint=True)
        ]

    def color(self, draws: Array) -> Array:
        return self.basis.unrotate(draws * backend_of(draws).xp.sqrt(self.variances))

    def marginals(self) -> Array:
        return self.basis.marginals(self.variances)

    def variances_of(self, jacobian: Jacobian, centre: Centre | None = None) -> Array:
        return self.basis.weigh(jacobian, self.variances[None, :], centre)

    def sampler(self, jacobian: Jacobian) -> Callable[[Array], Array] | None:
        rotated = self.basis.rotate(jacobian) if isinstance(jacobian, DirectJacobian) else None
        return (
            partial(rotated.draw, self.variances) if isinstance(rotated, DirectJacobian) else None
        )

    def roots(self, jacobian: Jacobian, joint: bool) -> Iterator[Array]:
        return self.basis.rotate(jacobian).roots(self.variances, joint)
