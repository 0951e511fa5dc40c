"""JAX's primitives as the operations of the core's rules, with their arrays arranged to fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from bnn_adapters.jax.tap.graph import Node, Read, Value
from bnn_adapters.jax.tap.products import Product, Weight, other_axes, product_output
from bnn_adapters.jax.tap.views import LeafView
from bnncore.rules.base import WeightKind
from bnncore.rules.book import RuleBook, RuleMatch


def as_product(node: Node, value: Value, weight: Weight, rules: RuleBook) -> Product | None:
    """The product in which a node uses `value` as the weight of a layer, if it does."""
    recognise = _PRIMITIVES.get(node.name)
    if recognise is None or node.inputs.count(value) != 1 or 0 in value.shape:
        return None
    return recognise(node, value, weight, rules)


def _product(
    weight: Weight,
    match: RuleMatch | None,
    kind: WeightKind,
    arrays: Callable[[Read], tuple[jax.Array, jax.Array]],
    output: Value,
    features: dict[int, int],
    summed: Sequence[int],
    positions: tuple[int, ...] | None = None,
) -> Product | None:
    """A product, if its `features` and its `summed` axes reach each entry of the leaf once.

    `features` maps axes of the weight's view to those of the `output`. `arrays` gives the first two
    arguments of the `match`, the second of which is a weight of this `kind`.
    """
    view, axes = weight.view, tuple(features.values())
    rows, columns = view.along([*features]), view.along(summed)
    if match is None or match.layout.kind != kind or rows is None or columns is None:
        return None
    if math.prod(run.size for run in (*rows.runs, *columns.runs)) != math.prod(weight.shape):
        return None
    stored = weight.layout(LeafView(tuple(view.axes[k] for k in features)))
    return Product(
        weight,
        match,
        lambda read: dict(zip(match.call.arguments, arrays(read), strict=False)),
        replace(stored, groups=match.layout.groups),
        output,
        other_axes(output, axes) if positions is None else positions,
        axes,
        rows,
        columns,
    )


def _in_order(weight: Weight, axis: int) -> bool:
    """Whether an axis of a weight's view meets its entries in the order of the leaf."""
    own = weight.view.along([axis])
    return own is not None and own.is_in_order


def _dense(node: Node, value: Value, weight: Weight, rules: RuleBook) -> Product | None:
    """A ``dot_general``, or a multiplication that is then summed, as ``linear``."""
    if (output := product_output(node)) is None or output.maker is None:
        return None
    side = node.inputs.index(value)
    x = node.inputs[1 - side]
    if node.name == "dot_general":
        (own, summed), (own_batch, batch) = (
            (pair[side], pair[1 - side]) for pair in node.params["dimension_numbers"]
        )
        kept, others = other_axes(value, (*own, *own_batch)), other_axes(x, (*summed, *batch))
        places = {k: len(batch) + side * len(others) + n for n, k in enumerate(kept)}
        order = (*batch, *others, *summed)
    else:
        own = output.maker.params["axes"]
        kept = other_axes(value, own)
        places, order = {k: n for n, k in enumerate(kept)}, (*kept, *own)
        # The input must span the summed axes, and must not differ between the features.
        if any(x.shape[k] != value.shape[k] for k in own) or any(
            x.shape[k] > 1 and value.shape[k] > 1 for k in kept
        ):
            return None
    places = {k: place for k, place in places.items() if value.shape[k] != 1}
    width, features = (math.prod(value.shape[k] for k in some) for some in (own, kept))
    operands = (
        Value((math.prod(output.shape) // features, width), x.dtype),
        Value((features, width), value.dtype),
    )

    def arrays(read: Read) -> tuple[jax.Array, jax.Array]:
        # Along its batch axes, the weight only repeats.
        matrix = jnp.transpose(read(value), (*other_axes(value, (*kept, *own)), *kept, *own))
        return read(x).transpose(order).reshape(-1, width), matrix.reshape(-1, features, width)[0]

    match = rules.match("linear", lambda x, matrix: x @ matrix.T, operands, {})
    return _product(weight, match, "matrix", arrays, output, places, own)


def _convolution(node: Node, value: Value, weight: Weight, rules: RuleBook) -> Product | None:
    """A ``conv_general_dilated`` as a plain convolution of an input with all its zeros put in."""
    (x, kernel), (output,), params = node.inputs, node.outputs, node.params
    of_input, of_kernel, (batch, feature, *space) = params["dimension_numbers"]
    if value is not kernel or params["batch_group_count"] != 1:
        return None
    groups = params["feature_group_count"]
    if groups > 1 and not _in_order(weight, of_kernel[0]):  # a group must be a run of the rows
        return None
    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    zeros = [(0, 0, 0), (0, 0, 0), *((*sides, gap - 1) for sides, gap in pairs)]
    stride, dilation = params["window_strides"], params["rhs_dilation"]

    def padded(x: jax.Array) -> jax.Array:
        return jax.lax.pad(jnp.transpose(x, of_input), jnp.zeros((), x.dtype), zeros)

    def convolve(x: jax.Array, kernel: jax.Array, **_: object) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x, kernel, stride, "VALID", None, dilation, None, groups
        )

    def arrays(read: Read) -> tuple[jax.Array, jax.Array]:
        return padded(read(x)), jnp.transpose(read(kernel), of_kernel)

    operands = (
        Value(jax.eval_shape(padded, jax.ShapeDtypeStruct(x.shape, x.dtype)).shape, x.dtype),
        Value(tuple(kernel.shape[k] for k in of_kernel), kernel.dtype),
    )
    settings = {"stride": stride, "dilation": dilation, "groups": groups}
    match = rules.match(f"conv{len(space)}d", convolve, operands, settings)
    features = {of_kernel[0]: feature}
    return _product(
        weight, match, "matrix", arrays, output, features, of_kernel[1:], (batch, *space)
    )


def _lookup(node: Node, value: Value, weight: Weight, rules: RuleBook) -> Product | None:
    """A ``gather`` or a ``dynamic_slice`` of whole rows or columns of a table, as ``embedding``."""
    (table, *starts), (output,), sizes = node.inputs, node.outputs, node.params["slice_sizes"]
    if value is not table or table.ndim != 2 or len(weight.shape) != 2:
        return None
    # The axes that are indexed, the output's axis for each axis of the table, and the edges' mode.
    indexed, places, fills = (0, 1), {0: 0, 1: 1}, False
    if node.name == "gather":
        numbers = node.params["dimension_numbers"]
        indexed, kept = numbers.start_index_map, other_axes(table, numbers.collapsed_slice_dims)
        fills = node.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        if numbers.operand_batching_dims or (fills and len(indexed) > 1):
            return None
        places = dict(zip(kept, numbers.offset_dims, strict=True))
    axis = next((k for k in indexed if (sizes[k], sizes[1 - k]) == (1, table.shape[1 - k])), None)
    if axis is None or not _in_order(weight, axis):
        return None
    entries, features, column = table.shape[axis], table.shape[1 - axis], indexed.index(axis)

    def arrays(read: Read) -> tuple[jax.Array, jax.Array]:
        found = read(starts[0])[..., column] if node.name == "gather" else read(starts[column])
        found = jnp.ravel(found).astype(int)
        return found if fills else found.clip(0, entries - 1), jnp.moveaxis(read(table), axis, 0)

    operands = (
        Value((math.prod(output.shape) // features,), jnp.result_type(int)),
        Value((entries, features), table.dtype),
    )
    match = rules.match("embedding", lambda indices, table: table[indices], operands, {})
    own = {1 - axis: places[1 - axis]} if features > 1 else {}
    return _product(weight, match, "transposed", arrays, output, own, [axis])


_PRIMITIVES = {
    **dict.fromkeys(("dot_general", "mul"), _dense),
    **dict.fromkeys(("gather", "dynamic_slice"), _lookup),
    "conv_general_dilated": _convolution,
}
