"""Full curvature: the matrix ``J'J`` or, while there are fewer rows than parameters, the rows."""

from typing import ClassVar

from bnncore.arrays.inputs import copy
from bnncore.arrays.memory import capacity, reserve
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.root import Root
from bnncore.operators.base import USE_DIAGONAL, DenseOperator
from bnncore.operators.lowrank import RowOperator
from bnncore.typing import Array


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
            return FullCurvature(backend_of(self.gram).gram(other.rows, self.gram))
        return super().__add__(other)


@record(rows="n d")
class RowCurvature(Curvature):
    """Full curvature of fewer rows than parameters. It turns into the matrix when they catch up."""

    structure: ClassVar[str] = "full"
    rows: Array

    def operator(self) -> RowOperator:
        return RowOperator(self.rows)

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
        (n, c, d), ops = jacobian.shape, backend_of(jacobian.like)
        held = total.rows.shape[0] if isinstance(total, RowCurvature) else 0
        if not isinstance(total, FullCurvature) and held + n * c < d:
            reserve("The Jacobian's rows", (held + n * c, d), jacobian.like, USE_DIAGONAL, 0)
            rows = jacobian.scaled(root).matrix()
            # A caller may fill the same buffer with the next batch.
            return RowCurvature(copy(rows)) if total is None else total + RowCurvature(rows)
        self.require_room(d, jacobian.like)
        gram = None if total is None else total.matrix()
        if isinstance(jacobian, DenseJacobian) and root.is_identity:
            return FullCurvature(ops.gram(jacobian.matrix(), gram))
        for rows in jacobian.scaled_rows(root, max(2**20, d * d // 2)):
            gram = ops.gram(rows, gram)
        assert gram is not None
        return FullCurvature(gram)

    def require_room(self, size: int, like: Array) -> None:
        if size * size > capacity(like):
            advice = f'{USE_DIAGONAL} or, for a network or a LayerJacobian, with structure="kron"'
            reserve(f"Full curvature over {size:,} parameters", (size, size), like, advice, 0)

    def is_exact(self, direct: bool) -> bool:
        return True
