"""Matrices that are held as a root, ``rows' rows``, and factored in the space of those rows."""

import contextlib
from dataclasses import replace
from typing import ClassVar

from bnncore.arrays.inputs import Call
from bnncore.arrays.memory import capacity, reserve
from bnncore.arrays.transfer import move_like
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import NotPositiveDefiniteError, TooLargeError
from bnncore.maths import cholesky, linalg
from bnncore.maths.decompositions import is_graded, root_eigh, widened
from bnncore.maths.linalg import transpose
from bnncore.operators.base import USE_DIAGONAL, Operator
from bnncore.operators.basis import Rotation, Spectrum
from bnncore.operators.factor import Factor, require_pivots, singular
from bnncore.operators.triangular import RowFactor, TriangularFactor
from bnncore.typing import Array


@record(rows="n d")
class RowOperator(Operator):
    """The Gram matrix of some rows.

    Parameters
    ----------
    rows
        ``(n, d)``, with fewer rows than columns.
    """

    rows: Array

    def __matmul__(self, vectors: Array) -> Array:
        ops = backend_of(vectors)
        return ops.matmul(transpose(self.rows), ops.matmul(self.rows, vectors))

    @property
    def size(self) -> int:
        return int(self.rows.shape[1])

    def matrix(self) -> Array:
        self.reserve_matrix(self.rows)
        return backend_of(self.rows).gram(self.rows)

    def probe(self) -> Array:
        return backend_of(self.rows).sum_squares(self.rows)

    def diagonal(self) -> Array:
        return backend_of(self.rows).sum_squares(transpose(self.rows))

    def root(self) -> Array | None:
        return None if self.is_truncated else self.rows

    def is_singular(self) -> bool:
        return self.rows.shape[0] < self.size or super().is_singular()

    def _reserve_dense(self, call: Call, prior: Array) -> None:
        """Refuse to leave the space of the rows for a factor that would pass the memory limit."""
        if self.size**2 > capacity(prior):
            improper = call.reads(prior) and bool(call.xp.any(prior == 0))
            advice = "Use a prior_precision above 0" if improper else USE_DIAGONAL
            what = f"A dense factor over {self.size:,} parameters"
            reserve(what, (self.size, self.size), prior, advice, 0)

    def _among_rows(self, call: Call, prior: Array, noise: Array) -> RowFactor:
        rows = self.rows / call.xp.sqrt(prior) if prior.ndim else self.rows
        ridge = noise if prior.ndim else noise * prior
        kernel = call.ops.gram(transpose(rows))
        lower = cholesky.factor(call, kernel, singular, ridge)
        sound = RowFactor(rows, lower, prior, noise).are_resolved(linalg.diagonal(kernel))
        return RowFactor(rows, require_pivots(call, sound, lower), prior, noise)

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        # A prior of 0, or one that is tiny for a few parameters, fails in the space of the rows
        # though the precision itself may be sound. The dense matrix then decides.
        proper = prior > 0
        if self.rows.shape[0] and (not call.reads(proper) or call.ops.all_true(proper)):
            try:
                return self._among_rows(call, prior, noise)
            except NotPositiveDefiniteError:
                with contextlib.suppress(TooLargeError):
                    return Operator.factorize(self, call, prior, noise, None)
                raise
        self._reserve_dense(call, prior)
        return Operator.factorize(self, call, prior, noise, None)

    def _relative_rows(self, prior: Array) -> Array:
        """The rows relative to the prior; in float64 on the host if they need it."""
        ops = backend_of(prior)
        rows = self.rows / ops.xp.sqrt(prior)
        return widened(rows) if is_graded(ops.sum_squares(transpose(rows))) else rows

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        values, vectors = (move_like(x, prior) for x in root_eigh(self._relative_rows(prior)))
        return Spectrum(Rotation(values, vectors, prior), 1.0)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        rows = self._relative_rows(prior)
        ops = backend_of(rows)
        return move_like(ops.svd(ops.qr_triangle(transpose(rows)))[0] ** 2, prior)


@record()
class LowRankOperator(RowOperator):
    """The leading eigenvectors, each times the root of its eigenvalue, as `rows` ``(rank, d)``.

    Eigenvalues up to `rounding` may be missing from them. None means that this is not known.
    """

    is_truncated: ClassVar[bool] = True
    rounding: Array | None = None

    def missing(self) -> Array | None:
        return self.rounding

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        factor = super().factorize(call, prior, noise, previous)
        if self.rounding is None:
            return factor
        # What may be missing must be small beside the precision. The prior mostly shows that.
        missing = 16 * self.rounding / noise
        covered = call.xp.all(prior >= missing)
        if call.reads(covered) and bool(covered):
            return factor
        assert isinstance(factor, RowFactor | TriangularFactor)
        sound = factor.marginals() * missing <= 1
        return replace(factor, lower=require_pivots(call, sound, factor.lower))
