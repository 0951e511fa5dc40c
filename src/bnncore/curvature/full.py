"""Full curvature: the matrix ``J'J`` or, while there are fewer rows than parameters, the rows."""

import contextlib
import math
from typing import ClassVar

from bnncore.arrays.inputs import Call
from bnncore.arrays.memory import capacity, reserve
from bnncore.arrays.transfer import move_like
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.curvature.base import USE_DIAGONAL, Curvature, require_pivots, singular
from bnncore.errors import NotPositiveDefiniteError, TooLargeError
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.root import OutputHessian
from bnncore.maths.decompositions import (
    is_graded,
    precise_eigh,
    precise_eigvalsh,
    root_eigh,
    widened,
)
from bnncore.maths.linalg import diagonal, epsilon, factor, semidefinite, transpose
from bnncore.operators.eigenbasis import Rotation, Spectrum
from bnncore.operators.factor import Factor, RowFactor, TriangularFactor
from bnncore.typing import Array


def reserve_full(size: int, like: Array) -> None:
    """Refuse, in a fit, a full matrix that would pass the memory limit."""
    if size * size > capacity(like):
        advice = (
            f'{USE_DIAGONAL}, or with structure="kron" if no layer has '
            f"{math.isqrt(capacity(like)):,} inputs or outputs or more"
        )
        reserve(f"Full curvature over {size:,} parameters", (size, size), like, advice, 0)


@record(gram="d d")
class FullCurvature(Curvature):
    """The matrix `gram`."""

    structure: ClassVar[str] = "full"
    gram: Array

    @classmethod
    def gather(
        cls, onto: Curvature | None, jacobian: Jacobian, hessian: OutputHessian, again: bool = False
    ) -> Curvature:
        n, c, d = jacobian.shape
        ops = backend_of(jacobian.like)
        held = onto.rows.shape[0] if isinstance(onto, RowCurvature) else 0
        if not isinstance(onto, FullCurvature) and held + n * c < d:
            reserve("The Jacobian's rows", (held + n * c, d), jacobian.like, USE_DIAGONAL, 0)
            rows = jacobian.scaled(hessian).matrix()
            # The product copies: a caller may fill the same buffer with the next batch.
            return RowCurvature(rows * 1) if onto is None else onto + RowCurvature(rows)
        reserve_full(d, jacobian.like)
        gram = None if onto is None else onto.matrix()
        if isinstance(jacobian, DenseJacobian) and hessian.is_identity:
            return cls(ops.gram(jacobian.matrix(), gram))
        for part, piece in jacobian.pieces(max(2**20, d * d // 2)):
            gram = ops.gram(piece.scaled(hessian.rows(part)).matrix(), gram)
        return cls(gram)

    @property
    def size(self) -> int:
        return int(self.gram.shape[0])

    def matrix(self) -> Array:
        return self.gram

    def diagonal(self) -> Array:
        return diagonal(self.gram)

    def factor(
        self, call: Call, prior: Array, noise: Array, previous: Factor | None
    ) -> TriangularFactor:
        return TriangularFactor(factor(call, self.gram, singular, noise * prior), noise)

    def _relative(self, prior: Array) -> Array:
        if prior.ndim == 0:
            return self.gram / prior
        root = backend_of(prior).xp.sqrt(prior)
        return self.gram / root / root[:, None]

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        relative = self._relative(prior)
        eigh = precise_eigh if is_graded(diagonal(relative)) else backend_of(prior).eigh
        values, vectors = eigh(relative)
        return Spectrum(Rotation(semidefinite(values), vectors, prior), 1.0)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        relative = self._relative(prior)
        eigvalsh = precise_eigvalsh if is_graded(diagonal(relative)) else backend_of(prior).eigvalsh
        return semidefinite(eigvalsh(relative))

    def _merge(self, other: Curvature) -> Curvature:
        if isinstance(other, RowCurvature):
            return FullCurvature(backend_of(self.gram).gram(other.rows, self.gram))
        return FullCurvature(self.gram + other.matrix())


class RootCurvature(Curvature):
    """Curvature that is held as a root: ``rows' rows``."""

    rows: Array

    @property
    def size(self) -> int:
        return int(self.rows.shape[1])

    def matrix(self) -> Array:
        self._reserve_matrix(self.rows)
        return backend_of(self.rows).gram(self.rows)

    def witness(self) -> Array:
        return backend_of(self.rows).sum_squares(self.rows)

    def diagonal(self) -> Array:
        return backend_of(self.rows).sum_squares(transpose(self.rows))

    def is_singular(self) -> bool:
        return self.rows.shape[0] < self.size or super().is_singular()

    def _reserve_dense(self, call: Call, prior: Array) -> None:
        """Refuse to leave the space of the rows for a factor that would pass the memory limit."""
        if self.size**2 > capacity(prior):
            improper = call.reads(prior) and bool(call.xp.any(prior == 0))
            advice = "Use a prior_precision above 0" if improper else USE_DIAGONAL
            what = f"A dense factor over {self.size:,} parameters"
            reserve(what, (self.size, self.size), prior, advice, 0)

    def factor(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        ops, xp = call.ops, call.xp
        # A prior of 0, or one that is tiny for a few parameters, fails in the space of the rows
        # though the precision itself may be sound. The dense matrix then decides.
        proper = prior > 0
        if self.rows.shape[0] and (not call.reads(proper) or bool(xp.all(proper))):
            rows = self.rows / xp.sqrt(prior) if prior.ndim else self.rows
            ridge = noise if prior.ndim else noise * prior
            try:
                kernel = ops.gram(transpose(rows))
                lower = factor(call, kernel, singular, ridge)
                # The part of a row outside the others' span is found only to rounding, and is
                # divided by the ridge. This estimates the relative error that it leaves.
                squares = diagonal(kernel)
                error = (epsilon(lower) ** 2 * xp.max(squares) / ridge) * (
                    squares / diagonal(lower) ** 2
                )
                return RowFactor(rows, require_pivots(call, error < 1e-3, lower), prior, noise)
            except NotPositiveDefiniteError:
                with contextlib.suppress(TooLargeError):
                    return FullCurvature(self.matrix()).factor(call, prior, noise, None)
                raise
        self._reserve_dense(call, prior)
        return FullCurvature(self.matrix()).factor(call, prior, noise, None)

    def _relative(self, prior: Array) -> Array:
        """The rows relative to the prior; in float64 on the host if they need it."""
        ops = backend_of(prior)
        rows = self.rows / ops.xp.sqrt(prior)
        return widened(rows) if is_graded(ops.sum_squares(transpose(rows))) else rows

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        values, vectors = (move_like(x, prior) for x in root_eigh(self._relative(prior)))
        return Spectrum(Rotation(values, vectors, prior), 1.0)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        rows = self._relative(prior)
        ops = backend_of(rows)
        return move_like(ops.svd(ops.qr_triangle(transpose(rows)))[0] ** 2, prior)


@record(rows="n d")
class RowCurvature(RootCurvature):
    """Full curvature of fewer rows than parameters. It turns into the matrix when they catch up."""

    structure: ClassVar[str] = "full"
    rows: Array

    def _merge(self, other: Curvature) -> Curvature:
        if isinstance(other, RowCurvature) and self.rows.shape[0] + other.rows.shape[0] < self.size:
            return RowCurvature(backend_of(self.rows).xp.concat([self.rows, other.rows], axis=0))
        return FullCurvature(other.matrix()) + self
