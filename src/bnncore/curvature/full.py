"""Full curvature: the matrix ``J'J`` or, while there are fewer rows than parameters, the rows."""

import contextlib
from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, copy
from bnncore.backend.memory import capacity, reserve
from bnncore.backend.records import record
from bnncore.backend.transfer import move_like
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.operator import USE_DIAGONAL, DenseOperator, Operator
from bnncore.errors import NotPositiveDefiniteError, TooLargeError
from bnncore.factors.base import Factor, Spectrum, require_pivots
from bnncore.factors.spectral import Rotation
from bnncore.factors.triangular import RowFactor
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.root import Root
from bnncore.maths import cholesky, linalg
from bnncore.maths.decompositions import is_graded, root_eigh, widened
from bnncore.maths.laplace import gauss_newton, singular
from bnncore.maths.linalg import transpose
from bnncore.typing import Array


@record()
class Full(Structure):
    """The exact Gauss-Newton matrix over all layers, which ``structure="full"`` stands for."""

    name: ClassVar[str] = "full"
    couples_layers: ClassVar[bool] = True

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        return self.accumulate(None, jacobian, root, earlier)

    def accumulate(
        self, total: Curvature | None, jacobian: Jacobian, root: Root, earlier: Curvature | None
    ) -> Curvature:
        n, c, d = jacobian.shape
        held = total.rows.shape[0] if isinstance(total, RowCurvature) else 0
        if not isinstance(total, FullCurvature) and held + n * c < d:
            reserve("The Jacobian's rows", (held + n * c, d), jacobian.like, USE_DIAGONAL, 0)
            rows = jacobian.scaled(root).matrix()
            # A caller may fill the same buffer with the next batch.
            return RowCurvature(copy(rows)) if total is None else total + RowCurvature(rows)
        self.require_room(d, jacobian.like)
        gram = None if total is None else total.matrix()
        if isinstance(jacobian, DenseJacobian) and root.is_identity:
            return FullCurvature(gauss_newton(jacobian.matrix(), gram))
        for rows in jacobian.scaled_rows(root, max(2**20, d * d // 2)):
            gram = gauss_newton(rows, gram)
        assert gram is not None
        return FullCurvature(gram)

    def require_room(self, size: int, like: Array) -> None:
        if size * size > capacity(like):
            advice = f'{USE_DIAGONAL} or, for a network or a LayerJacobian, with structure="kron"'
            reserve(f"Full curvature over {size:,} parameters", (size, size), like, advice, 0)

    def is_exact(self, direct: bool) -> bool:
        return True


@record(gram="d d")
class FullCurvature(Curvature):
    """A matrix `gram` ``(d, d)`` that is held whole."""

    structure: ClassVar[str] = "full"
    gram: Array

    def operator(self) -> DenseOperator:
        return DenseOperator(self.gram)

    def plain_sum(self) -> Curvature:
        return self

    def __add__(self, other: Curvature) -> Curvature:
        if isinstance(other, RowCurvature) and other.size == self.size:
            return FullCurvature(gauss_newton(other.rows, self.gram))
        return super().__add__(other)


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
        return gauss_newton(self.rows)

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
class RowCurvature(RowOperator, Curvature):
    """Full curvature of fewer rows than parameters. It turns into the matrix when they catch up."""

    structure: ClassVar[str] = "full"

    def plain_sum(self) -> Curvature:
        return FullCurvature(self.matrix())

    def fixed_shape(self) -> Curvature:
        return self.plain_sum()

    def scaled(self, factor: Array) -> Curvature:
        return RowCurvature(self.rows * backend_of(factor).xp.sqrt(factor))

    def __add__(self, other: Curvature) -> Curvature:
        if not isinstance(other, RowCurvature | FullCurvature) or other.size != self.size:
            raise self.refuse_adding(other)
        if isinstance(other, RowCurvature) and self.rows.shape[0] + other.rows.shape[0] < self.size:
            return RowCurvature(backend_of(self.rows).xp.concat([self.rows, other.rows], axis=0))
        return other.plain_sum() + self
