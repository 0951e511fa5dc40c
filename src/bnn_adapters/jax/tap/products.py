"""One use of a weight, and how its arrays lie beside the weight's own order."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from bnn_adapters.jax.tap.graph import Node, Read, Value
from bnn_adapters.jax.tap.views import LeafView
from bnncore.rules.base import WeightLayout
from bnncore.rules.book import RuleMatch


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32 if it is in half precision."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if is_float else x


class Weight(NamedTuple):
    """A view of a leaf, or of its slices if the scan `stack` runs along its first axis."""

    name: str
    shape: tuple[int, ...]
    view: LeafView
    stack: Node | None = None

    def layout(self, outputs: LeafView) -> WeightLayout:
        """The leaf as a matrix whose rows are reached by the `outputs`, some axes of its view."""
        runs = sorted((run for run in self.view.runs if run.stride), key=lambda r: -abs(r.stride))
        axes = [(run in outputs.runs, run.size) for run in runs]
        if len(self.shape) < 2 and len({is_output for is_output, _ in axes}) < 2:
            return WeightLayout(self.shape)  # as files have it for a vector
        return WeightLayout.of_product(self.shape, axes)


@dataclass(eq=False, repr=False)
class Product:
    """One use of a weight, with the `match` that gives its Jacobian."""

    weight: Weight
    match: RuleMatch
    arguments: Callable[[Read], dict[str, jax.Array]]  # the match's arrays, while the graph runs
    stored: WeightLayout  # how the leaf holds the matrix
    output: Value
    position_axes: tuple[int, ...]  # the output's axes, in the order in which the match counts them
    feature_axes: tuple[int, ...]
    rows: LeafView  # the feature axes, as a view of the matrix's rows
    columns: LeafView  # a group's inputs, as a view of its columns
    scans: tuple[Node, ...] = ()  # those around it, the outermost first
    bias: tuple[Weight, float] | None = None  # with the value in the inputs' column for it

    @property
    def features(self) -> int:
        return math.prod(self.output.shape[axis] for axis in self.feature_axes)

    @property
    def positions(self) -> int:
        return math.prod(self.output.shape[axis] for axis in self.position_axes)

    @property
    def is_lookup(self) -> bool:
        """Whether its inputs are the indices into a table, which has no bias."""
        return self.match.call.operation == "embedding"

    def output_view(self, stride: int) -> LeafView:
        """The output as a view of the matrix's rows, in which positions lie `stride` apart."""
        positions = LeafView.of([self.output.shape[axis] for axis in self.position_axes], stride)
        order, axes = self.position_axes + self.feature_axes, positions.axes + self.rows.axes
        return LeafView(tuple(axes[order.index(axis)] for axis in range(len(order))))

    def inputs(self, read: Read) -> jax.Array:
        """What the weight multiplies, as ``(positions, width)``."""
        found = cast(jax.Array, self.match.inputs(self.positions, **self.arguments(read)))
        if self.columns.is_in_order:
            return found
        groups = self.stored.groups
        by_group = found.reshape(len(found), groups, found.shape[1] // groups)
        return self.columns.restored(by_group).reshape(found.shape)

    def zeros(self) -> jax.Array:
        """A term for `expose`, for all steps of the scans."""
        steps = [scan.params["length"] for scan in self.scans]
        return jnp.zeros((*steps, self.positions, self.features), self.output.dtype)

    def expose(self, read: Read, term: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output plus a term ``(positions, features)``, and the inputs that go with it."""
        shape, order = self.output.shape, self.position_axes + self.feature_axes
        term = jnp.moveaxis(term.reshape([shape[axis] for axis in order]), range(len(order)), order)
        return read(self.output) + term, self.inputs(read)

    def layer_inputs(self, seen: jax.Array, with_bias: bool) -> jax.Array:
        """What the leaf itself multiplies, ``(layers, positions, width)``, from the `inputs`."""
        own, scale = widened(self._by_layer(seen)), self.weight.view.scale
        if scale != 1 and not self.is_lookup:
            own = scale * own
        if with_bias and self.bias:
            own = jnp.concat([own, jnp.full_like(own[..., :1], self.bias[1])], axis=-1)
        return own

    def layer_gradients(self, term: jax.Array) -> jax.Array:
        """The gradients ``(layers, positions, features)`` to go with those, from the term's."""
        own, scale = self.rows.restored(widened(self._by_layer(term))), self.weight.view.scale
        return scale * own if scale != 1 and self.is_lookup else own

    def _by_layer(self, x: jax.Array) -> jax.Array:
        """Terms or inputs as ``(layers, positions, features)``, with one layer unless stacked."""
        if self.weight.stack is None:
            return x.reshape(1, -1, x.shape[-1])
        x = jnp.moveaxis(x, self.scans.index(self.weight.stack), 0)
        return x.reshape(len(x), -1, x.shape[-1])


def other_axes(value: Value, axes: tuple[int, ...]) -> tuple[int, ...]:
    """A value's axes apart from some."""
    return tuple(axis for axis in range(value.ndim) if axis not in axes)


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


def as_call(node: Node, weights: Mapping[Value, Weight]) -> Product | None:
    """The use that a node makes of a weight, if a rule accepts it and it gets the leaf itself."""
    if (match := node.match) is None or not jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
        return None
    values = {key: x for key, x in match.call.arguments.items() if isinstance(x, Value)}
    unchanged = {
        key: weights[x]
        for key, x in values.items()
        if x in weights and (weights[x].shape, weights[x].view) == (x.shape, LeafView.of(x.shape))
    }
    if "weight" not in unchanged:
        return None
    (output,), weight, bias = node.outputs, unchanged["weight"], unchanged.get("bias")
    match.count(output.shape)  # refuses a layout that does not fit
    joined = match.layout.kind != "other" and match.has_plain_bias
    features = tuple(axis % output.ndim for axis in match.layout.feature_axes)
    return Product(
        weight,
        match,
        lambda read: {key: read(x) for key, x in values.items()},
        replace(match.layout, feature_axes=(-1,)),
        output,
        other_axes(output, features),
        features,
        LeafView.of([output.shape[axis] for axis in features]),
        LeafView(()),
        bias=(bias, 1.0) if bias and joined and bias.stack is weight.stack else None,
    )
