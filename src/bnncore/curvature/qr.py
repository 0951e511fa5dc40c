"""Full curvature as the triangle of a QR factorisation, which never forms ``J'J``."""

from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.memory import reserve
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature
from bnncore.curvature.full import Full, RowOperator
from bnncore.curvature.operator import USE_DIAGONAL
from bnncore.factors.base import Factor, require_pivots
from bnncore.factors.spectral import Rotation, SpectralFactor
from bnncore.factors.triangular import TriangularFactor
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.maths.decompositions import is_tracked, root_eigh, ties, triangular_root
from bnncore.maths.linalg import diagonal, identity, rounding_level, transpose
from bnncore.typing import Array


def _reduced(*parts: Array) -> Array:
    rows = backend_of(parts[0]).xp.concat(parts, axis=0)
    return triangular_root(rows) if rows.shape[0] > rows.shape[1] else rows


@record()
class QR(Full):
    """The exact matrix with twice the digits, which ``structure="qr"`` stands for."""

    name: ClassVar[str] = "qr"

    def accumulate(
        self, total: Curvature | None, jacobian: Jacobian, root: Root, earlier: Curvature | None
    ) -> Curvature:
        n, c, d = jacobian.shape
        held = [total.rows] if isinstance(total, QRCurvature) else []
        count = min(d, n * c + sum(rows.shape[0] for rows in held))
        reserve("The QR triangle", (count, d), jacobian.like, USE_DIAGONAL, 0)
        for rows in jacobian.scaled_rows(root, max(2**22, 2 * d * d)):
            held = [_reduced(*held, rows)]
        return QRCurvature(held[0])


@record(aliases=("bnncore.QROperator",))
class QRCurvature(RowOperator, Curvature):
    """The Jacobian's rows, reduced to ``d`` by QR once there are more."""

    structure: ClassVar[str] = "qr"
    squares_condition: ClassVar[bool] = False

    def scaled(self, factor: Array) -> Curvature:
        return QRCurvature(self.rows * backend_of(factor).xp.sqrt(factor))

    def fixed_shape(self) -> Curvature:
        ops, (count, size) = backend_of(self.rows), self.rows.shape
        shape, dtype = (size - count, size), self.rows.dtype
        return QRCurvature(
            _reduced(self.rows, ops.xp.zeros(shape, dtype=dtype, device=ops.device(self.rows)))
        )

    def __add__(self, other: Curvature) -> Curvature:
        if not isinstance(other, QRCurvature) or other.size != self.size:
            raise self.refuse_adding(other)
        return QRCurvature(_reduced(self.rows, other.rows))

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        ops, xp = call.ops, call.xp
        proper = prior > 0
        if 0 < self.rows.shape[0] < self.size and call.reads(proper) and call.ops.all_true(proper):
            basis = Rotation(*root_eigh(self.rows / xp.sqrt(prior)), prior)
            null = basis.values <= rounding_level(self.rows) * xp.max(basis.values)
            if is_tracked(self.rows) and bool(xp.any(ties(basis.values, null))):
                return super().factorize(call, prior, noise, None)  # it needs no eigenvectors
            precisions = basis.eigenvalues() / noise + 1
            # What lies outside the rows' span is found to rounding, and must stay below the rest.
            sound = precisions * rounding_level(self.rows) ** 2 < 1
            return SpectralFactor(basis, require_pivots(call, sound, 1 / precisions))
        self._reserve_dense(call, prior)
        ridge = xp.sqrt(noise * prior) * identity(self.size, prior)
        stacked = xp.concat([self.rows, ridge], axis=0)
        lower = transpose(ops.qr_triangle(stacked))
        pivots, lengths = diagonal(lower), xp.sqrt(ops.sum_squares(transpose(stacked)))
        sound = xp.abs(pivots) > rounding_level(lower) * lengths
        lower = require_pivots(call, sound, xp.where(pivots < 0, -lower, lower))
        return TriangularFactor(lower, noise)
