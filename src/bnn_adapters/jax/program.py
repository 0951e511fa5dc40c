"""A model's function of one row, traced once, with its layers' inputs and outputs exposed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bnn_adapters.jax.dense import DenseLayer, Survey
from bnn_adapters.jax.graph import Graph
from bnncore.backend import Array
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import DirectJacobian, FactoredJacobian
from bnncore.networks.tap import Part

_KEEPS_VALUES = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy"),
    *("slice", "dynamic_slice", "clamp", "max", "min"),
}


def widened(x: Array) -> Array:
    """`x` in float32 if it is in half precision."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def layer_parts(layer: DenseLayer, with_bias: bool = True) -> list[Part]:
    """A dense layer as a part, or as one for each of the layers that are stacked in its leaves."""
    own = [layer.weight, *([layer.bias] if with_bias and layer.bias else [])]
    names, shapes = tuple(w.name for w in own), tuple(w.shape for w in own)
    kind, stack = "transposed" if layer.transposed else "matrix", layer.weight.stack
    if stack is None:
        return [Part(names[0], kind, names, shapes)]
    return [Part(f"{names[0]}[{k}]", kind, names, shapes, k) for k in range(stack.params["length"])]


class Program:
    """The compiled passes that give the Jacobians of some `parts`, for rows of one shape.

    A part gets factors if it is a dense layer and is not named in `slow`. All others get
    autodiff's own gradient for each row.
    """

    def __init__(
        self, graph: Graph, leaves: Mapping[str, Array], parts: Sequence[Part], slow: set[str]
    ) -> None:
        self.graph, self.parts, self._leaves = graph, parts, dict(leaves)
        survey = Survey(graph, leaves, [name for part in parts for name in part.parameters])
        found, self.layers = survey.dense_layers(), dict[str, DenseLayer]()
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

    def costs(self) -> tuple[int, int]:
        """The numbers that a row needs, and that it needs more for each output."""
        sizes = [math.prod(jax.eval_shape(product.zeros).shape) for product in self._products]
        inputs = sum(n * p.width // p.features for n, p in zip(sizes, self._products, strict=True))
        sizes += [math.prod(self.graph.outputs[0].shape), *(part.size for part in self._dense)]
        return inputs, 0 if self.is_direct else sum(sizes)

    def _run(self, leaves: dict[str, Array], row: Any, terms: dict[int, Array]) -> Any:
        exposed = {product.output: product.expose for product in self._products}
        arguments = [
            *(leaves[name] for name in self._leaves),
            *(x[None] for x in jax.tree.leaves(row)),
        ]
        (outputs,), seen = self.graph.run(arguments, exposed, terms)
        return outputs[0], seen

    def _zeros(self) -> dict[int, Array]:
        return {id(product.output): product.zeros() for product in self._products}

    def _row_forward(self, leaves: dict[str, Array], row: Any) -> Any:
        outputs, seen = self._run(leaves, row, self._zeros())
        inputs = {}
        for name, layer in self.layers.items():
            columns = []
            for product in layer.products:
                a = product.weight.view.scale * widened(product.by_layer(seen[id(product.output)]))
                if layer.bias and product.bias:
                    a = jnp.concat([a, jnp.full_like(a[..., :1], product.bias[2])], axis=-1)
                columns.append(a)
            inputs[name] = jnp.concat(columns, axis=1)
        return outputs, self._by_part(inputs)

    def _by_part(self, arrays: dict[str, Array]) -> dict[str, Array]:
        factored = (part for part in self.parts if part.parameters[0] in self.layers)
        return {part.name: arrays[part.parameters[0]][part.depth or 0] for part in factored}

    def _row_backward(self, leaves: dict[str, Array], row: Any, directions: Array) -> Any:
        free = {name: leaves[name] for part in self._dense for name in part.parameters}
        outputs, pull = jax.vjp(
            lambda terms, free: self._run(leaves | free, row, terms)[0], self._zeros(), free
        )

        def one(direction: Array) -> dict[str, Array]:
            terms, named = pull(direction.astype(outputs.dtype))
            gradients = {
                name: jnp.concat([p.by_layer(terms[id(p.output)]) for p in layer.products], axis=1)
                for name, layer in self.layers.items()
            }
            found = self._by_part(gradients) | {part.name: part.pack(named) for part in self._dense}
            return {name: widened(x) for name, x in found.items()}

        return jax.vmap(one)(directions)

    def forward(self, inputs: Any) -> tuple[Array, dict[str, Array]]:
        """The outputs, and the factored parts' inputs ``(n, positions, width)``."""
        outputs, a = self._forward(self._leaves, inputs)
        return outputs, a

    def direct(self, outputs: Array, a: dict[str, Array]) -> DirectJacobian | None:
        """The Jacobian, if the outputs are those of the only layer."""
        if not self.is_direct:
            return None
        (own,) = a.values()
        rows = own.reshape(-1, 1, own.shape[-1])
        return DirectJacobian(rows, outputs.size // len(rows))

    def jacobians(self, inputs: Any, a: dict[str, Array], directions: Array) -> dict[str, Jacobian]:
        """Each part's Jacobian of the outputs along `directions` ``(n, k, ...)``."""
        g = self._backward(self._leaves, inputs, directions)
        names = [part.name for part in self.parts]
        return {
            name: FactoredJacobian(a[name], g[name]) if name in a else DenseJacobian(g[name])
            for name in names
        }
