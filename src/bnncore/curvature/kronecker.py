"""Kronecker-factored curvature (Martens and Grosse, 2015)."""

from typing import ClassVar

from bnncore.arrays.memory import reserve
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.diagonal import Diagonal
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import WeightJacobian
from bnncore.jacobians.root import Root
from bnncore.operators.base import USE_DIAGONAL
from bnncore.operators.kronecker import KroneckerOperator
from bnncore.typing import Array


@record(inputs="i i", outputs="o o", count="")
class KroneckerCurvature(Curvature):
    """The sums ``A = sum a a'`` and ``G = sum g g'`` over ``N`` rows and positions.

    They stand for ``(A / N) kron G`` over a weight's stacked columns, which is
    ``G kron (A / N)`` in the row-by-row order used here.

    Parameters
    ----------
    inputs, outputs, count
        ``A`` ``(in, in)``, ``G`` ``(out, out)`` and ``N``, in which a row counts by its weight.
    """

    structure: ClassVar[str] = "kron"
    inputs: Array
    outputs: Array
    count: Array

    def operator(self) -> KroneckerOperator:
        return KroneckerOperator(self.inputs, self.outputs, self.count)


@record()
class Kronecker(Structure):
    """Two small factors for each layer, which ``structure="kron"`` stands for."""

    name: ClassVar[str] = "kron"

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        if not isinstance(jacobian, WeightJacobian):
            raise InvalidValueError(
                "Kronecker curvature needs a layer's activations and gradients: pass a "
                "LayerJacobian."
            )
        side = max(jacobian.weight_shape)
        reserve("A Kronecker factor", (side, side), jacobian.like, USE_DIAGONAL, 0)
        inputs, count = jacobian.input_gram(root)
        return KroneckerCurvature(inputs, jacobian.output_gram(root), count)

    def accumulate(
        self, total: Curvature | None, jacobian: Jacobian, root: Root, earlier: Curvature | None
    ) -> Curvature:
        if (
            type(self).gather is not Kronecker.gather
            or not isinstance(total, KroneckerCurvature)
            or not isinstance(jacobian, WeightJacobian)
            or jacobian.weight_shape != (total.outputs.shape[0], total.inputs.shape[0])
        ):
            return super().accumulate(total, jacobian, root, earlier)
        # For a small batch, a second matrix of the inputs' size would cost more than the product.
        inputs, count = jacobian.input_gram(root, total.inputs)
        outputs = total.outputs + jacobian.output_gram(root)
        return KroneckerCurvature(inputs, outputs, total.count + count)

    def for_dense(self) -> Structure:
        return Diagonal()

    def is_exact(self, direct: bool) -> bool:
        return direct
