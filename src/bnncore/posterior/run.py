"""A run of rows: the one form in which fitting, tuning and predicting see a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from bnncore.backend import backend_of
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.factored import DirectJacobian
from bnncore.jacobians.root import Root
from bnncore.maths.linalg import reshape
from bnncore.maths.softmax import class_shares
from bnncore.typing import Array

Jacobians: TypeAlias = Mapping[str, Jacobian]
"""The Jacobian of each layer, by its name."""


def _shares(logits: Array, size: int) -> Array:
    """`class_shares` in sets of this `size`, as ``(n, c)``."""
    n, c = logits.shape[0], math.prod(logits.shape[1:])
    return reshape(class_shares(reshape(logits, (n, c // size, size))), (n, c))


class Outputs(NamedTuple):
    """The Jacobians of `size` outputs, and their `centre` if predictions need one.

    Where they are only some of a set of logits, one more output follows them: the set's mean.
    """

    jacobians: Jacobians
    size: int
    centre: Centre | None

    @classmethod
    def of(cls, jacobians: Jacobians, outputs: Array, classes: int | None) -> "Outputs":
        """From the Jacobians of all `outputs`, to be centred in sets of `classes`."""
        ops, size = backend_of(outputs), math.prod(outputs.shape[1:])
        if not classes:
            return cls(jacobians, size, None)
        # No mask can have cut a direct layer's output off from what all logits share.
        if any(isinstance(jacobian, DirectJacobian) for jacobian in jacobians.values()):
            return cls(jacobians, size, Centre(classes))
        return cls(jacobians, size, Centre(classes, ops.speculate(_shares, outputs, size=classes)))

    def rows(self, rows: slice) -> "Outputs":
        """The same for a slice of the rows."""
        jacobians = {name: jacobian.rows(rows) for name, jacobian in self.jacobians.items()}
        return Outputs(jacobians, self.size, self.centre and self.centre.rows(rows))


@dataclass(frozen=True)
class Run(ABC):
    """Some rows, linearised. `outputs` is ``(n, ..., c)``, and results are given in `shape`."""

    outputs: Array
    shape: tuple[int, ...]

    @abstractmethod
    def jacobians(self) -> Jacobians:
        """The Jacobians of all outputs at once."""

    def whole(self, classes: int | None) -> Outputs:
        """All outputs at once, to be centred in sets of `classes`."""
        return Outputs.of(self.jacobians(), self.outputs, classes)

    def in_parts(self, classes: int | None) -> Iterator[Outputs]:
        """`whole`, for as many outputs at a time as the memory allows."""
        yield self.whole(classes)

    def under(self, root: Root) -> Iterator[tuple[Jacobians, Root]]:
        """Jacobians whose curvatures, each under its own root, add up to that under `root`.

        Only here may the root's weights be by position. Those that it gives are by row.
        """
        yield self.jacobians(), root


@dataclass(frozen=True)
class KnownRun(Run):
    """A run whose Jacobians are at hand."""

    by_layer: Jacobians

    def jacobians(self) -> Jacobians:
        return self.by_layer


class Labelled(NamedTuple):
    """A run with its checked targets, and with its weights by row, by position, or None."""

    run: Run
    targets: Array
    weight: Array | None

    def flat(self) -> tuple[Array, Array, Array | None]:
        """The outputs, the targets and the weights, with a row for each of the weights."""
        outputs, weight = self.run.outputs, self.weight
        if weight is None or weight.ndim == 1:
            return outputs, self.targets, weight
        count = math.prod(weight.shape)
        outputs, targets, weight = (
            reshape(x, (count, *x.shape[weight.ndim :])) for x in (outputs, self.targets, weight)
        )
        return outputs, targets, weight
