"""Diagonal curvature."""

from typing import ClassVar

from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.operators.diagonal import DiagonalOperator
from bnncore.typing import Array


@record(values="d")
class DiagonalCurvature(Curvature):
    """A diagonal matrix.

    Parameters
    ----------
    values
        Its diagonal, ``(d,)``.
    """

    structure: ClassVar[str] = "diag"
    values: Array

    def operator(self) -> DiagonalOperator:
        return DiagonalOperator(self.values)


@record()
class Diagonal(Structure):
    """The exact diagonal of the Gauss-Newton matrix, which ``structure="diag"`` stands for."""

    name: ClassVar[str] = "diag"

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        return DiagonalCurvature(jacobian.squares(root))
