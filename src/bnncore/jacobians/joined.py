"""The Jacobians of several layers, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bnncore.backend import backend_of
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.root import Root
from bnncore.maths.layout import Layout, spans_of
from bnncore.maths.linalg import add_up
from bnncore.typing import Array


@dataclass(frozen=True)
class JoinedJacobian(Jacobian):
    """The Jacobian in the parameters of all these `parts`, in their order."""

    parts: Sequence[Jacobian]

    @property
    def shape(self) -> tuple[int, int, int]:
        n, c, _ = self.parts[0].shape
        return n, c, sum(part.shape[2] for part in self.parts)

    @property
    def like(self) -> Array:
        return self.parts[0].like

    def rows(self, rows: slice) -> "JoinedJacobian":
        return JoinedJacobian([part.rows(rows) for part in self.parts])

    def dense(self) -> Array:
        return backend_of(self.like).xp.concat([part.dense() for part in self.parts], axis=-1)

    def scaled(self, root: Root) -> "JoinedJacobian":
        return JoinedJacobian([part.scaled(root) for part in self.parts])

    def centred(self, centre: Centre) -> "JoinedJacobian":
        return JoinedJacobian([part.centred(centre) for part in self.parts])

    def times(self, vectors: Array) -> Array:
        spans = spans_of([part.shape[2] for part in self.parts])
        return add_up(p.times(vectors[span, :]) for p, span in zip(self.parts, spans, strict=True))

    def transpose_times(self, z: Array) -> Array:
        return backend_of(z).xp.concat([part.transpose_times(z) for part in self.parts], axis=0)


def by_block(layout: Layout, jacobians: Mapping[str, Jacobian]) -> list[Jacobian]:
    """The Jacobian of each block, from those of the layers."""
    return [own[0] if len(own) == 1 else JoinedJacobian(own) for own in layout.group(jacobians)]
