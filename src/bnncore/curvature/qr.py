"""Full curvature as the triangle of a QR factorisation, which never forms ``J'J``."""

from typing import ClassVar

from bnncore.arrays.memory import reserve
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature
from bnncore.curvature.full import Full
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.maths.decompositions import triangular_root
from bnncore.operators.base import USE_DIAGONAL
from bnncore.operators.qr import QROperator
from bnncore.typing import Array


def _reduced(*parts: Array) -> Array:
    rows = backend_of(parts[0]).xp.concat(parts, axis=0)
    return triangular_root(rows) if rows.shape[0] > rows.shape[1] else rows


@record(rows="n d")
class QRCurvature(Curvature):
    """The Jacobian's rows, reduced to ``d`` by QR once there are more."""

    structure: ClassVar[str] = "qr"
    rows: Array

    def operator(self) -> QROperator:
        return QROperator(self.rows)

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
