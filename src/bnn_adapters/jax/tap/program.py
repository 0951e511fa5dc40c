"""A model's function of one row, traced once, with its layers' inputs and outputs exposed."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp

from bnn_adapters.jax.tap.dense import Layer, Survey
from bnn_adapters.jax.tap.graph import ById, Graph
from bnn_adapters.jax.tap.products import Product, widened
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import DirectJacobian
from bnncore.jacobians.tied import add_jacobians
from bnncore.networks.part import Part
from bnncore.rules.book import RuleMatch

Named = dict[str, jax.Array]
ByWay = dict[str, list[jax.Array]]
"""For each part that is a layer, an array for each of its `Layer.ways`."""

_KEEPS_VALUES = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy"),
    *("slice", "dynamic_slice", "clamp", "max", "min"),
}


def layer_parts(layer: Layer, with_bias: bool = True) -> list[Part]:
    """A layer as a part, or as one for each of the layers that are stacked in its leaves."""
    own = [layer.weight, *([layer.bias] if with_bias and layer.bias else [])]
    names, shapes = tuple(w.name for w in own), tuple(w.shape for w in own)
    stored, stack = layer.stored, layer.weight.stack
    part = Part(names[0], stored.kind, names, shapes, split=stored.split)
    if stack is None:
        return [part]
    return [part._replace(name=f"{part.name}[{k}]", depth=k) for k in range(stack.params["length"])]


class Program:
    """The compiled passes that give the Jacobians of some `parts`, for rows of one shape.

    A part's Jacobian comes from a rule if it is a layer and is not named in `slow`. All others get
    autodiff's own gradient for each row. It holds no leaves, so that a later fit can use it if its
    graph and its `key` are the same.
    """

    def __init__(
        self,
        graph: Graph,
        leaves: Mapping[str, jax.Array],
        parts: Sequence[Part],
        slow: Collection[str],
    ) -> None:
        self.graph, self.parts, self._names = graph, parts, tuple(leaves)
        survey = Survey(graph, leaves, [name for part in parts for name in part.parameters])
        found, self.layers = survey.layers(), dict[str, Layer]()
        for part in (part for part in parts if part.name not in slow):
            layer = found.get(part.parameters[0])
            if layer and part in layer_parts(layer, len(part.parameters) == 2):
                self.layers[layer.weight.name] = (
                    layer if len(part.parameters) == 2 else layer._replace(bias=None)
                )
        self._dense = [part for part in parts if part.parameters[0] not in self.layers]
        self._products = [p for layer in self.layers.values() for p in layer.products]
        self.is_direct = len(parts) == 1 and any(map(survey.is_output, self.layers.values()))
        dtypes = {value.dtype for node in graph.walk() for value in node.outputs}
        floats = [d for d in dtypes if d is not None and jnp.issubdtype(d, jnp.floating)]
        self.epsilon = max((float(jnp.finfo(d).eps) for d in floats), default=2.0**-23)  # type: ignore[no-untyped-call]
        self._forward = jax.jit(jax.vmap(self._row_forward, (None, 0)))
        self._backward = jax.jit(jax.vmap(self._row_backward, (None, 0, 0)))
        self._gradient = jax.jit(self._batch_gradient)
        self.untrusted: dict[Part, RuleMatch] = {
            part: match
            for part in parts
            if (layer := self.layers.get(part.parameters[0])) and (match := layer.untrusted_rule)
        }
        """The parts that rest on a rule which is not built in."""
        self.key = self._names, tuple(parts), tuple(self.layers), tuple(survey.numbers)

    @property
    def squashed(self) -> bool:
        """Whether the outputs come from a sigmoid, or from a softmax."""
        node = self.graph.outputs[0].maker
        while node and node.name in _KEEPS_VALUES:
            node = max(node.inputs, key=lambda value: len(value.shape)).maker
        above = node.inputs[0].maker if node and node.name == "div" else None
        below = node.inputs[1].maker if node and node.name == "div" else None
        while below and below.name in _KEEPS_VALUES:
            below = below.inputs[0].maker
        softmax = above and below and (above.name, below.name) == ("exp", "reduce_sum")
        return bool(softmax or (node and node.name == "logistic"))

    @functools.cached_property
    def costs(self) -> tuple[int, int]:
        """The numbers that a row needs, and that it needs more for each output."""
        inputs, sizes = 0, [math.prod(self.graph.outputs[0].shape)]
        for product in self._products:
            steps = math.prod(scan.params["length"] for scan in product.scans)
            own = jax.eval_shape(lambda p=product: p.inputs(lambda x: jnp.zeros(x.shape, x.dtype)))
            inputs += steps * own.size
            sizes.append(steps * product.positions * product.features)
        sizes += [part.size for part in self.parts if part in self._dense or part.kind == "other"]
        return inputs, 0 if self.is_direct else sum(sizes)

    def _run(self, leaves: Named, row: object, terms: ById) -> tuple[jax.Array, ById]:
        exposed = {product.output: product.expose for product in self._products}
        arguments = [
            *(leaves[name] for name in self._names),
            *(x[None] for x in jax.tree.leaves(row)),
        ]
        (outputs,), seen = self.graph.run(arguments, exposed, terms)
        return outputs[0], seen

    def _zeros(self) -> ById:
        return {id(product.output): product.zeros() for product in self._products}

    def _row_forward(self, leaves: Named, row: object) -> tuple[jax.Array, ByWay]:
        outputs, seen = self._run(leaves, row, self._zeros())
        return outputs, self._by_part(
            lambda layer, p: p.layer_inputs(seen[id(p.output)], layer.bias is not None)
        )

    def _by_part(self, array: Callable[[Layer, Product], jax.Array]) -> ByWay:
        """The products' arrays ``(layers, positions, ...)``, joined along their positions."""
        joined = {
            name: [jnp.concat([array(layer, p) for p in way], axis=1) for way in layer.ways]
            for name, layer in self.layers.items()
        }
        return {
            part.name: [x[part.depth or 0] for x in joined[part.parameters[0]]]
            for part in self.parts
            if part.parameters[0] in joined
        }

    def _row_backward(
        self, leaves: Named, row: object, directions: jax.Array
    ) -> tuple[ByWay, Named]:
        free = {name: leaves[name] for part in self._dense for name in part.parameters}
        outputs, backward = jax.vjp(
            lambda terms, free: self._run(leaves | free, row, terms)[0], self._zeros(), free
        )

        def along(direction: jax.Array) -> tuple[ByWay, Named]:
            terms, named = backward(direction.astype(outputs.dtype))
            gradients = self._by_part(lambda _, p: p.layer_gradients(terms[id(p.output)]))
            return gradients, {part.name: widened(part.pack(named)) for part in self._dense}

        return jax.vmap(along)(directions)

    def _batch_gradient(self, leaves: Named, inputs: object, direction: jax.Array) -> Named:
        def outputs(free: Named) -> jax.Array:
            return jax.vmap(lambda row: self._run(leaves | free, row, self._zeros())[0])(inputs)

        free = {name: leaves[name] for part in self.untrusted for name in part.parameters}
        values, backward = jax.vjp(outputs, free)
        (named,) = backward(direction.astype(values.dtype))
        return {part.name: widened(part.pack(named)) for part in self.untrusted}

    def gradient(self, leaves: Named, inputs: object, direction: jax.Array) -> Named:
        """Autodiff's own gradient ``(d,)`` in each `untrusted` part, along ``(n, ...)``."""
        found: Named = self._gradient(leaves, inputs, direction)
        return found

    def forward(self, leaves: Named, inputs: object) -> tuple[jax.Array, ByWay]:
        """The outputs, and the inputs ``(n, positions, width)`` of the parts that are layers."""
        outputs, layer_inputs = self._forward(leaves, inputs)
        return outputs, layer_inputs

    def direct(self, outputs: jax.Array, layer_inputs: ByWay) -> DirectJacobian | None:
        """The Jacobian, if the outputs are those of the only layer."""
        if not self.is_direct:
            return None
        ((own,),) = layer_inputs.values()
        rows = own.reshape(-1, 1, own.shape[-1])
        return DirectJacobian(rows, outputs.size // rows.shape[0])

    def jacobians(
        self, leaves: Named, inputs: object, layer_inputs: ByWay, directions: jax.Array
    ) -> dict[str, Jacobian]:
        """Each part's Jacobian of the outputs along `directions` ``(n, k, ...)``."""
        gradients, dense = self._backward(leaves, inputs, directions)

        def jacobian(part: Part) -> Jacobian:
            if part.name in dense:
                return DenseJacobian(dense[part.name])
            layer = self.layers[part.parameters[0]]
            ways = zip(layer.ways, layer_inputs[part.name], gradients[part.name], strict=True)
            uses = [
                (product.match.jacobian(a, g, part.size), product.stored != layer.stored)
                for (product, *_), a, g in ways
            ]
            out = layer.stored.matrix_shape[0]
            return add_jacobians(uses, (out, part.size // out))

        return {part.name: jacobian(part) for part in self.parts}
