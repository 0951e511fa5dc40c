"""The Jacobian of a layer in which each group of outputs has inputs of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bnncore.backend import backend_of
from bnncore.backend.memory import reserve
from bnncore.factors.base import Basis
from bnncore.factors.sides import transform
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.root import Root
from bnncore.jacobians.weight import WeightJacobian
from bnncore.typing import Array


@dataclass(frozen=True)
class GroupedJacobian(WeightJacobian):
    """The exact Jacobian of a grouped layer with the `inputs` ``(n, t, groups, in)``.

    Its Kronecker factors are those of `mean`, in which every group reads the mean of those inputs.
    """

    inputs: Array
    mean: FactoredJacobian

    @classmethod
    def of(cls, inputs: Array, gradients: Array, groups: int, width: int) -> "GroupedJacobian":
        """Split `inputs` ``(n, t, groups * width)``. All groups share any column after those."""
        xp, (n, t, _) = backend_of(inputs).xp, inputs.shape
        own = xp.reshape(inputs[..., : groups * width], (n, t, groups, width))
        if inputs.shape[2] > groups * width:
            shared = xp.broadcast_to(inputs[:, :, None, -1:], (n, t, groups, 1))
            own = xp.concat([own, shared], axis=-1)
        return cls(own, FactoredJacobian(xp.mean(own, axis=2), gradients))

    @property
    def a(self) -> Array:  # type: ignore[override]
        return self.mean.a

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.mean.shape

    def rows(self, rows: slice) -> "GroupedJacobian":
        return GroupedJacobian(self.inputs[rows, ...], self.mean.rows(rows))

    def without_padding(self, masks: Sequence[Array], probe: Jacobian) -> Jacobian:
        if not isinstance(probe, GroupedJacobian):
            return self
        return replace(self, mean=self.mean.without_padding(masks, probe.mean))  # type: ignore[arg-type]

    def centred(self, centre: Centre) -> "GroupedJacobian":
        return replace(self, mean=self.mean.centred(centre))

    def dense(self) -> Array:
        reserve("A layer's Jacobian", self.shape, self.a, "Use fewer rows at a time")
        return backend_of(self.a).fused(_summed_by_group, self.inputs, self.mean.g)

    def _row_positions(self) -> Array | None:
        return self.mean.positions

    def output_gram(self, root: Root) -> Array:
        return self.mean.output_gram(root)

    def output_squares(self, root: Root) -> Array:
        return self.mean.output_squares(root)

    def _turned(self, inputs: Array, outputs: Array) -> Jacobian:
        # A rotation of the outputs mixes the groups, so the positions are summed first.
        return DenseJacobian(transform(self.dense(), inputs, outputs))

    def rotated_runs(self, basis: Basis) -> Iterator[Jacobian]:
        return Jacobian.rotated_runs(self, basis)


def _summed_by_group(inputs: Array, g: Array) -> Array:
    """``sum_t g_t a_t'`` for each group's own outputs and inputs, as ``(n, c, out in)``."""
    ops, (n, c, t, out), (groups, width) = backend_of(g), g.shape, inputs.shape[2:]
    xp, size = ops.xp, out // groups
    g = xp.permute_dims(xp.reshape(g, (n, c, t, groups, size)), (0, 3, 1, 4, 2))
    sums = ops.matmul(
        xp.reshape(g, (n, groups, c * size, t)), xp.permute_dims(inputs, (0, 2, 1, 3))
    )
    sums = xp.permute_dims(xp.reshape(sums, (n, groups, c, size * width)), (0, 2, 1, 3))
    return xp.reshape(sums, (n, c, out * width))
