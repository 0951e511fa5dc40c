"""Full curvature as the triangle of a QR factorisation, which never forms ``J'J``."""

from typing import ClassVar

from bnncore.arrays.inputs import Call
from bnncore.arrays.memory import reserve
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.curvature.base import USE_DIAGONAL, Curvature, require_pivots
from bnncore.curvature.full import RootCurvature
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import OutputHessian
from bnncore.maths.decompositions import root_eigh, square_root
from bnncore.maths.linalg import diagonal, identity, rounding_level, transpose
from bnncore.operators.eigenbasis import Rotation, SpectralFactor
from bnncore.operators.factor import Factor, TriangularFactor
from bnncore.typing import Array


@record(rows="n d")
class QRCurvature(RootCurvature):
    """The Jacobian's rows, reduced to ``d`` by QR once there are more."""

    structure: ClassVar[str] = "qr"
    rows: Array

    @classmethod
    def _of(cls, *parts: Array) -> "QRCurvature":
        rows = backend_of(parts[0]).xp.concat(parts, axis=0)
        return cls(square_root(rows) if rows.shape[0] > rows.shape[1] else rows)

    @classmethod
    def gather(
        cls, onto: Curvature | None, jacobian: Jacobian, hessian: OutputHessian, again: bool = False
    ) -> Curvature:
        n, c, d = jacobian.shape
        held = [onto.rows] if isinstance(onto, QRCurvature) else []
        count = min(d, n * c + sum(rows.shape[0] for rows in held))
        reserve("The QR triangle", (count, d), jacobian.like, USE_DIAGONAL, 0)
        for part, piece in jacobian.pieces(max(2**22, 2 * d * d)):
            held = [cls._of(*held, piece.scaled(hessian.rows(part)).matrix()).rows]
        return cls(held[0])

    def factor(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        ops, xp = call.ops, call.xp
        proper = prior > 0
        if 0 < self.rows.shape[0] < self.size and call.reads(proper) and bool(xp.all(proper)):
            basis = Rotation(*root_eigh(self.rows / xp.sqrt(prior)), prior)
            precisions = basis.eigenvalues() / noise + 1
            # What lies outside the rows' span is found to rounding, and must stay below the rest.
            sound = precisions * rounding_level(self.rows) ** 2 < 1
            return SpectralFactor(basis, require_pivots(call, sound, 1 / precisions))
        self._reserve_dense(call, prior)
        stacked = xp.concat(
            [self.rows, xp.sqrt(noise * prior) * identity(self.size, prior)], axis=0
        )
        upper = ops.qr_triangle(stacked)
        pivots = diagonal(upper)
        sound = xp.abs(pivots) > rounding_level(upper) * xp.sqrt(
            ops.sum_squares(transpose(stacked))
        )
        return TriangularFactor(
            require_pivots(call, sound, xp.where(pivots < 0, -transpose(upper), transpose(upper))),
            noise,
        )

    def _merge(self, other: Curvature) -> Curvature:
        assert isinstance(other, QRCurvature)
        return self._of(self.rows, other.rows)
