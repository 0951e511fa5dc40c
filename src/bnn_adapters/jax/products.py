"""One use of a weight: a dense product, however it is written, or a call that a rule accepts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from bnn_adapters.jax.graph import Node, Read, Value
from bnn_adapters.jax.views import View
from bnncore.extend import RuleBook, RuleMatch, WeightKind


class Weight(NamedTuple):
    """A view of a leaf, or of its slices if the scan `stack` runs along its first axis."""

    name: str
    shape: tuple[int, ...]
    view: View
    stack: Node | None = None


@dataclass(eq=False, repr=False)
class Product:
    """One use of a weight, with the `match` that gives its Jacobian.

    Attributes
    ----------
    arguments
        Gives the arrays of the match's call while the graph runs.
    kind
        How the weight is stored.
    summed
        In a dense product, the weight's axis that is summed over; None if its length is 1.
    feature_axes
        The output's axes of features. A dense product with one feature may have none.
    scans
        The scans around it, the outermost first.
    bias
        The bias, and the value in the inputs' column for it.
    """

    weight: Weight
    match: RuleMatch
    arguments: Callable[[Read], dict[str, jax.Array]]
    kind: WeightKind
    summed: int | None
    output: Value
    feature_axes: tuple[int, ...]
    scans: tuple[Node, ...]
    bias: tuple[Weight, float] | None = None

    @property
    def features(self) -> int:
        return math.prod(self.output.shape[axis] for axis in self.feature_axes)

    @property
    def positions(self) -> int:
        return math.prod(self.output.shape) // self.features

    def inputs(self, read: Read) -> jax.Array:
        """What the weight multiplies, as ``(positions, width)``."""
        return cast(jax.Array, self.match.inputs(self.positions, **self.arguments(read)))

    def zeros(self) -> jax.Array:
        """A term for `expose`, for all steps of the scans."""
        steps = [scan.params["length"] for scan in self.scans]
        return jnp.zeros((*steps, self.positions, self.features), self.output.dtype)

    def expose(self, read: Read, term: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output plus a term ``(positions, features)``, and the inputs that go with it."""
        shape, axes = self.output.shape, self.feature_axes
        order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
        term = jnp.moveaxis(term.reshape([shape[axis] for axis in order]), range(len(order)), order)
        return read(self.output) + term, self.inputs(read)

    def by_layer(self, x: jax.Array) -> jax.Array:
        """Terms or inputs as ``(layers, positions, features)``, with one layer unless stacked."""
        if self.weight.stack is None:
            return x.reshape(1, -1, x.shape[-1])
        x = jnp.moveaxis(x, self.scans.index(self.weight.stack), 0)
        return x.reshape(len(x), -1, x.shape[-1])


def product_output(node: Node) -> Value | None:
    """The result of a product, which may be written as a multiplication and then a sum."""
    if node.name in ("dot_general", "conv_general_dilated"):
        return node.outputs[0]
    if node.match and node.match.layout.kind != "other":
        return node.outputs[0]
    users = node.outputs[0].users if node.name == "mul" else []
    if len(users) != 1 or users[0] is None or users[0].name != "reduce_sum":
        return None
    summed = users[0].params["axes"]
    varied = all(x.shape and any(x.shape[k] > 1 for k in summed) for x in node.inputs)
    return users[0].outputs[0] if varied else None


def as_call(node: Node, weights: Mapping[Value, Weight], scans: tuple[Node, ...]) -> Product | None:
    """The use that a node makes of a weight, if a rule accepts it and it gets the leaf itself."""
    if (match := node.match) is None or not jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
        return None
    values = {key: x for key, x in match.call.arguments.items() if isinstance(x, Value)}
    unchanged = {
        key: weights[x]
        for key, x in values.items()
        if x in weights and (weights[x].shape, weights[x].view) == (x.shape, View.of(x.shape))
    }
    if "weight" not in unchanged:
        return None
    (output,), weight, bias = node.outputs, unchanged["weight"], unchanged.get("bias")
    match.count(output.shape)  # refuses a layout that does not fit
    joined = match.layout.kind != "other" and match.has_plain_bias
    return Product(
        weight,
        match,
        lambda read: {key: read(x) for key, x in values.items()},
        match.layout.kind,
        None,
        output,
        tuple(axis % output.ndim for axis in match.layout.feature_axes),
        scans,
        (bias, 1.0) if bias and joined and bias.stack is weight.stack else None,
    )


def as_product(
    node: Node, value: Value, weight: Weight, scans: tuple[Node, ...], rules: RuleBook
) -> Product | None:
    """The product in which a node uses `value` as the matrix of a dense layer, if it does.

    It goes to the rules as the operation ``linear``, with its arrays arranged to fit.
    """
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
    summed_axis, feature_axes = axes[inner[0]] if inner else None, tuple(places[k] for k in outer)
    width, features = (math.prod(value.shape[k] for k in some) for some in (inner, outer))
    operands = (
        Value((math.prod(output.shape) // features, width), x.dtype),
        Value((features, width), value.dtype),
    )
    match = rules.match("linear", lambda x, matrix: x @ matrix.T, operands, {})
    if match is None or match.layout.kind != "matrix":
        return None

    def arguments(read: Read) -> dict[str, jax.Array]:
        arrays = (
            jnp.transpose(read(x), order).reshape(-1, width),
            jnp.transpose(read(value), (*kept, *own)).reshape(features, width),
        )
        return dict(zip(match.call.arguments, arrays, strict=True))

    transposed = weight.shape == (width, features) and summed_axis != 1
    kind: WeightKind = "transposed" if transposed else "matrix"
    return Product(weight, match, arguments, kind, summed_axis, output, feature_axes, scans)
