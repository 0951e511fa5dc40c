"""A structure with one exact block for each unit of a layer: its weights and its bias."""

from typing import ClassVar

from bnncore.extend import (
    Array,
    BlockOperator,
    Curvature,
    DenseOperator,
    Diagonal,
    Jacobian,
    Root,
    Structure,
    backend_of,
    record,
    transpose,
)


@record(tag="bnncore_extras.UnitBlocks", blocks="units inputs inputs")
class UnitBlocks(Curvature):
    """The sums. As a record of arrays, they add, save and move between backends."""

    blocks: Array

    def operator(self) -> BlockOperator:
        units = range(self.blocks.shape[0])
        return BlockOperator(tuple(DenseOperator(self.blocks[unit, ...]) for unit in units))


@record(tag="bnncore_extras.Unitwise")
class Unitwise(Structure):
    """The Gauss-Newton matrix without the terms between different units."""

    name: ClassVar[str] = "unitwise"

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> UnitBlocks:
        ops, total = backend_of(jacobian.like), 0.0
        units, inputs = jacobian.weight_shape or (1, jacobian.shape[2])
        for rows in jacobian.scaled_rows(root):  # a few rows at a time, which bounds the memory
            by_unit = ops.xp.permute_dims(ops.xp.reshape(rows, (-1, units, inputs)), (1, 0, 2))
            total = total + ops.matmul(transpose(by_unit), by_unit)
        return UnitBlocks(total)

    def for_dense(self) -> Structure:
        return Diagonal()  # a parameter that is no weight matrix has no units
