"""Which layers are the last to touch some output, and which structure suits them."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.curvature.choice import REST
from bnncore.jacobians.tied import TiedJacobian
from bnncore.networks.part import Part
from bnncore.networks.passes import runs
from bnncore.networks.tap import Tap
from bnncore.networks.witness import few_rows

T = TypeVar("T")
_LARGEST_FULL, _LARGEST_WHOLE = 2048, 4096


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


class Lineage(NamedTuple):
    """The layers that were the `last` for some entry of an array, and those `before` them.

    Each is a set of bits, with one bit for each call of a layer.
    """

    last: int = 0
    before: int = 0

    @classmethod
    def of(cls, operands: Sequence["Lineage"], side_by_side: bool = False) -> "Lineage":
        """That of an operation which mixes its `operands`, or which only joins their entries."""
        last, before = (_union(x[k] for x in operands) for k in (0, 1))
        return cls(last, before & ~last) if side_by_side else cls(last & ~before, before)

    def through(self, call: int) -> "Lineage":
        """That of the output of the layer's call with this number."""
        return Lineage(1 << call, self.last | self.before)

    def last_of(self, calls: Sequence[T]) -> list[T]:
        return [call for number, call in enumerate(calls) if self.last >> number & 1]


def _shared(tap: Tap, inputs: object, parts: Sequence[Part]) -> list[Part]:
    """Those of some layers at many positions whose positions are not each an output's own."""
    run = next(runs(tap, tap.take(inputs, few_rows(tap.count_rows(inputs), 2)), None))
    if run.direct is not None:
        return []
    ops, shape, found = backend_of(run.outputs), run.view.arranged, []
    units = numpy().zeros((shape[0], 2, math.prod(shape[1:])))
    units[:, 0, 0] = units[:, 1, -1] = 1
    units = units.reshape(shape[0], 2, *run.view.shape[1:])
    jacobians = run.linear.pullback(
        ops.from_host(units, run.outputs.dtype, ops.device(run.outputs))
    )
    for part in parts:
        own = jacobians[part.name]
        if isinstance(own, TiedJacobian):  # a table that is also the head has an output a position
            found += [part] if part.size <= _LARGEST_FULL else []
            continue
        g: Any = getattr(getattr(own, "mean", own), "g", None)
        # Scores of positions, one for each, may be the classes of one softmax.
        apart = g is not None and math.prod(g.shape[2:]) == math.prod(shape[1:])
        apart = apart and (g.shape[-1] > 1 or shape[-1] == 1)
        if apart and ops.readable(g):
            apart = ops.to_host(g).any(-1).sum(-1).max() < 2
        found += [] if apart else [part]
    return found


def suited_structures(tap: Tap, inputs: object) -> dict[str, str]:
    """The structures that last layers get by default, where that is not ``"kron"``.

    A Kronecker block takes the positions of a layer to be independent, which is far off where they
    make one output together. It also lacks the coupling of several heads.
    """
    if tap.readout.whole:  # there are no factors
        return {REST: "full" if sum(p.size for p in tap.parts) <= _LARGEST_WHOLE else "diag"}
    last = [part for part in tap.parts if part.name in tap._last_layers]
    spread = [part for part in last if tap._last_layers[part.name] > 1]
    shared = _shared(tap, inputs, spread) if spread else []

    def is_small(*parts: Part) -> bool:  # for one output, a Kronecker factor is as large
        single = all(p.kind != "other" and p.layout.matrix_shape[0] == 1 for p in parts)
        return (single and len(parts) == 1) or sum(part.size for part in parts) <= _LARGEST_FULL

    plain = not shared and len(last) == 1 and last[0].kind != "other"
    if len(last) == len(tap.parts) and not plain and is_small(*last):
        return {REST: "full"}
    return {part.name: "full" if is_small(part) else "ekfac" for part in shared}
