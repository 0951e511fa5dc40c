"""Following an array through operations that only lay it out anew, or scale it by a number."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from bnn_adapters.jax.graph import Node, Value

SUMS = ("add", "add_any", "sub")
_SAME = ("convert_element_type", "copy", "copy_p", "name", "sharding_constraint", "reshard")

Number = Callable[[Value], float | None]
"""Gives the number that a value always holds, or None if it holds anything else."""


class View(NamedTuple):
    """A value that is `scale` times a source.

    `axes` has, for each of the value's axes, the axis of the source that runs along it. It has
    None where the length is 1, where the source is repeated, and for axes that are not followed.
    """

    axes: tuple[int | None, ...]
    scale: float = 1.0

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "View":
        """The source itself."""
        return cls(tuple(axis if size != 1 else None for axis, size in enumerate(shape)))


def _reshaped(view: View, old: tuple[int, ...], new: tuple[int, ...]) -> View | None:
    """The view after a reshape, which keeps an axis if its length and its place stay the same."""
    found = {(math.prod(old[:k]), old[k]): axis for k, axis in enumerate(view.axes)}
    axes = tuple(found.get((math.prod(new[:k]), size)) for k, size in enumerate(new))
    return view._replace(axes=axes) if set(axes) >= set(view.axes) - {None} else None


def moved(node: Node, value: Value, view: View, number: Number) -> View | None:
    """The view that a node makes of one of its inputs; None if the node does more than that."""
    if len(node.outputs) != 1 or node.inputs.count(value) != 1:
        return None
    name, params, result = node.name, node.params, node.outputs[0]
    if name in _SAME:
        return view if jnp.issubdtype(result.dtype, jnp.floating) else None
    if name == "transpose":
        return view._replace(axes=tuple(view.axes[k] for k in params["permutation"]))
    if name == "broadcast_in_dim":
        places = dict(zip(params["broadcast_dimensions"], view.axes, strict=True))
        return view._replace(axes=tuple(places.get(k) for k in range(len(result.shape))))
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return _reshaped(view, value.shape, result.shape)
    if name == "neg":
        return view._replace(scale=-view.scale)
    if name == "mul" or (name == "div" and value is node.inputs[0]):
        factor = number(next(other for other in node.inputs if other is not value))
        if factor and value.shape == result.shape:
            return view._replace(scale=view.scale * (factor if name == "mul" else 1 / factor))
    return None


def onward(value: Value, view: View, number: Number) -> Iterator[tuple[Node, Value, View]]:
    """Follow a value while one node alone reads it, through views and through sums.

    Gives each node, its other input if it is a sum (otherwise its result), and the result's view.
    """
    while len(value.users) == 1 and (node := value.users[0]) is not None:
        if node.name in SUMS:
            other = next(other for other in node.inputs if other is not value)
            sign = -1 if node.name == "sub" and other is node.inputs[0] else 1
            view = View(view.axes or (None,) * len(node.outputs[0].shape), sign * view.scale)
            yield node, other, view
        elif (after := moved(node, value, view, number)) is not None:
            view = after
            yield node, node.outputs[0], view
        else:
            return
        value = node.outputs[0]
