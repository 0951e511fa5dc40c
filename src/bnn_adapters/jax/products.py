"""One product of a weight with a layer's input, whichever way round it is written."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from bnn_adapters.jax.graph import Node, Value
from bnn_adapters.jax.views import View
from bnncore.backend import Array


class Weight(NamedTuple):
    """A view of a leaf, or of its slices if the scan `stack` runs along its first axis."""

    name: str
    shape: tuple[int, ...]
    view: View
    stack: Node | None = None


@dataclass(eq=False, repr=False)
class Product:
    """One product of a weight with a layer's `input`.

    Attributes
    ----------
    node
        The operation that reads the weight.
    summed
        The weight's axis that is summed over; None if its length is 1.
    order
        The input's axes, with the positions in the output's order and then the features.
    feature
        The output's axis of features; None if there is only one.
    scans
        The scans around it, the outermost first.
    bias
        The bias, the sum that adds it, and the value in the input's column for it.
    """

    weight: Weight
    node: Node
    summed: int | None
    input: Value
    order: tuple[int, ...]
    output: Value
    feature: int | None
    scans: tuple[Node, ...]
    bias: tuple[Weight, Node, float] | None = None

    @property
    def width(self) -> int:
        return 1 if self.summed is None else self.weight.shape[self.summed]

    @property
    def features(self) -> int:
        return 1 if self.feature is None else self.output.shape[self.feature]

    def zeros(self) -> Array:
        """A term for `expose`, for all steps of the scans."""
        positions = math.prod(self.output.shape) // self.features
        steps = [scan.params["length"] for scan in self.scans]
        return jnp.zeros((*steps, positions, self.features), self.output.dtype)

    def expose(self, read: Callable[[Value], Array], term: Array) -> tuple[Array, Array]:
        """The output plus a term ``(positions, features)``, and the input that goes with it."""
        shape = list(self.output.shape)
        if self.feature is None:
            term = term.reshape(shape)
        else:
            shape.append(shape.pop(self.feature))
            term = jnp.moveaxis(term.reshape(shape), -1, self.feature)
        inputs = jnp.transpose(read(self.input), self.order).reshape(-1, self.width)
        return read(self.output) + term, inputs

    def by_layer(self, x: Array) -> Array:
        """Terms or inputs as ``(layers, positions, features)``, with one layer unless stacked."""
        if self.weight.stack is None:
            return x.reshape(1, -1, x.shape[-1])
        x = jnp.moveaxis(x, self.scans.index(self.weight.stack), 0)
        return x.reshape(len(x), -1, x.shape[-1])


def product_output(node: Node) -> Value | None:
    """The result of a product, which may be written as a multiplication and then a sum."""
    if node.name in ("dot_general", "conv_general_dilated"):
        return node.outputs[0]
    users = node.outputs[0].users if node.name == "mul" else []
    if len(users) != 1 or users[0] is None or users[0].name != "reduce_sum":
        return None
    summed = users[0].params["axes"]
    varied = all(x.shape and any(x.shape[k] > 1 for k in summed) for x in node.inputs)
    return users[0].outputs[0] if varied else None


def as_product(node: Node, value: Value, weight: Weight, scans: tuple[Node, ...]) -> Product | None:
    """The product in which a node uses `value` as the matrix of a dense layer, if it does."""
    output, axes = product_output(node), weight.view.axes
    if output is None or len(weight.shape) > 2 or node.inputs.count(value) != 1:
        return None
    side = node.inputs.index(value)
    x = node.inputs[1 - side]
    if node.name == "dot_general":
        (own, summed), (own_batch, batch) = (
            (pair[side], pair[1 - side]) for pair in node.params["dimension_numbers"]
        )
        kept = [k for k in range(len(axes)) if k not in (*own, *own_batch)]
        others = [k for k in range(len(x.shape)) if k not in (*summed, *batch)]
        places = {k: len(batch) + side * len(others) + n for n, k in enumerate(kept)}
        order = (*batch, *others, *summed)
        if any(axes[k] is not None for k in own_batch):
            return None
    elif node.name == "mul" and output.maker is not None:
        own = output.maker.params["axes"]
        kept = [k for k in range(len(axes)) if k not in own]
        places, order = {k: n for n, k in enumerate(kept)}, (*kept, *own)
        # The input must span the summed axes, and must not differ between the features.
        if any(x.shape[k] != value.shape[k] for k in own) or any(
            x.shape[k] > 1 and value.shape[k] > 1 for k in kept
        ):
            return None
    else:
        return None
    inner, outer = ([k for k in some if value.shape[k] != 1] for some in (own, kept))
    if len(inner) > 1 or len(outer) > 1 or any(axes[k] is None for k in (*inner, *outer)):
        return None
    summed_axis, feature = axes[inner[0]] if inner else None, places[outer[0]] if outer else None
    return Product(weight, node, summed_axis, x, order, output, feature, scans)
