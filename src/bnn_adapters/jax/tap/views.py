"""Following an array through operations that only lay it out anew, or scale it by a number."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from bnn_adapters.jax.tap.graph import Node, Value

SUMS = ("add", "add_any", "sub")
_SAME = ("convert_element_type", "copy", "name", "sharding_constraint", "reshard")

Number = Callable[[Value], float | None]
"""Gives the number that a value always holds, or None if it holds anything else."""


class Run(NamedTuple):
    """`size` entries that lie `stride` apart in a flat source: 0 repeats, and below 0 reverses."""

    size: int
    stride: int


Axis: TypeAlias = tuple[Run, ...]
"""The runs that were flattened into one axis, the slowest first. A length of 1 has none."""


def merged(runs: Iterable[Run]) -> Axis:
    """The same axis in the fewest runs, so that equal axes compare equal."""
    found: list[Run] = []
    for run in (run for run in runs if run.size != 1):
        if found and found[-1].stride == run.size * run.stride:
            run = Run(found.pop().size * run.size, run.stride)
        found.append(run)
    return tuple(found)


class LeafView(NamedTuple):
    """A value that is `scale` times a source, whose entries it holds as its `axes` say."""

    axes: tuple[Axis, ...]
    scale: float = 1.0

    @classmethod
    def of(cls, shape: Sequence[int], stride: int = 1) -> "LeafView":
        """The source itself, if its entries lie `stride` apart."""
        runs = (Run(size, stride * math.prod(shape[k + 1 :])) for k, size in enumerate(shape))
        return cls(tuple(merged([run]) for run in runs))

    @property
    def runs(self) -> list[Run]:
        return [run for axis in self.axes for run in axis]

    @property
    def is_in_order(self) -> bool:
        """Whether it holds the source's entries in their own order."""
        return all(run.stride == 1 for run in merged(self.runs))

    def spread(self, shape: Sequence[int]) -> "LeafView":
        """The view after it has been broadcast to a shape."""
        pairs = zip(self.axes or ((),) * len(shape), shape, strict=True)
        return self._replace(axes=tuple(axis or merged([Run(size, 0)]) for axis, size in pairs))

    def along(self, axes: Sequence[int]) -> "LeafView | None":
        """Some axes, as a view of the entries that they reach; None if they repeat any."""
        runs = [run for k in axes for run in self.axes[k]]
        if not all(run.size and run.stride for run in runs):
            return None

        def closed_up(run: Run) -> Run:
            stride = math.prod(other.size for other in runs if abs(other.stride) < abs(run.stride))
            return Run(run.size, stride if run.stride > 0 else -stride)

        return LeafView(tuple(merged(map(closed_up, self.axes[k])) for k in axes))

    def restored(self, x: jax.Array) -> jax.Array:
        """Put the last axis of `x` from the order of this view into that of its source."""
        if self.is_in_order:
            return x
        runs, first = merged(self.runs), x.ndim - 1
        order = sorted(range(len(runs)), key=lambda k: -abs(runs[k].stride))
        split = x.reshape(*x.shape[:-1], *(run.size for run in runs))
        split = jnp.flip(split, [first + k for k, run in enumerate(runs) if run.stride < 0])
        return split.transpose(*range(first), *(first + k for k in order)).reshape(x.shape)


def _reshaped(view: LeafView, shape: tuple[int, ...]) -> LeafView | None:
    """The view after a reshape; None if a new axis ends inside a run that it does not divide."""
    left, axes = list(merged(view.runs)), []
    for size in shape:
        own = []
        while size > 1:
            run = left.pop(0)
            taken = min(size, run.size)
            if size % taken or run.size % taken:
                return None
            own.append(Run(taken, run.stride * (run.size // taken)))
            left[:0] = merged([Run(run.size // taken, run.stride)])
            size //= taken
        axes.append(merged(own))
    return view._replace(axes=tuple(axes))


def moved(node: Node, value: Value, view: LeafView, number: Number) -> LeafView | None:
    """The view that a node makes of one of its inputs; None if the node does more than that."""
    if len(node.outputs) != 1 or node.inputs.count(value) != 1 or 0 in value.shape:
        return None
    name, params, result = node.name, node.params, node.outputs[0]
    if name in _SAME:
        return view if jnp.issubdtype(result.dtype, jnp.floating) else None
    if name == "transpose":
        return view._replace(axes=tuple(view.axes[k] for k in params["permutation"]))
    if name == "rev":
        signs = (-1 if k in params["dimensions"] else 1 for k in range(value.ndim))
        pairs = zip(view.axes, signs, strict=True)
        axes = (tuple(Run(size, sign * stride) for size, stride in axis) for axis, sign in pairs)
        return view._replace(axes=tuple(axes))
    if name == "broadcast_in_dim":
        places = dict(zip(params["broadcast_dimensions"], view.axes, strict=True))
        placed = tuple(places.get(k, ()) for k in range(result.ndim))
        return view._replace(axes=placed).spread(result.shape)
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return _reshaped(view, result.shape)
    if name == "neg":
        return view._replace(scale=-view.scale)
    if name == "mul" or (name == "div" and value is node.inputs[0]):
        factor = number(next(other for other in node.inputs if other is not value))
        if factor and value.shape == result.shape:
            return view._replace(scale=view.scale * (factor if name == "mul" else 1 / factor))
    return None


def onward(value: Value, view: LeafView, number: Number) -> Iterator[tuple[Node, Value, LeafView]]:
    """Follow a value while one node alone reads it, through views and through sums.

    Gives each node, its other input if it is a sum (otherwise its result), and the result's view.
    """
    while len(value.users) == 1 and (node := value.users[0]) is not None:
        if node.name in SUMS:
            other = next(other for other in node.inputs if other is not value)
            sign = -1 if node.name == "sub" and other is node.inputs[0] else 1
            view = LeafView(view.axes, sign * view.scale).spread(node.outputs[0].shape)
            yield node, other, view
        elif (after := moved(node, value, view, number)) is not None:
            view = after
            yield node, node.outputs[0], view
        else:
            return
        value = node.outputs[0]
