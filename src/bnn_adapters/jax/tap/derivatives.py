"""A model's Jacobian times vectors, and its transpose, with neither of them formed."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from bnn_adapters.jax.tap.graph import Graph
from bnn_adapters.jax.tap.products import widened
from bnn_adapters.jax.tap.program import Named
from bnncore.networks.order import ParameterOrder


class Derivatives:
    """The compiled passes of `Tap.times` and `Tap.transpose_times`, for rows of one shape."""

    def __init__(self, graph: Graph, leaves: Mapping[str, jax.Array], order: ParameterOrder):
        self._graph, self._leaves, self.order = graph, dict(leaves), order
        self._forward = jax.jit(jax.vmap(self._change, (None, None, 0)))
        self._backward = jax.jit(self._gradients)
        self._chosen_way: Callable[[Named, object, jax.Array], jax.Array] | None = None

    def _model(self, leaves: Named, inputs: object) -> tuple[Callable[[Named], jax.Array], Named]:
        """The outputs as a function of the chosen leaves, and those leaves."""

        def of_row(free: Named, row: object) -> jax.Array:
            arguments = [(leaves | free)[name] for name in self._leaves]
            arguments += [x[None] for x in jax.tree.leaves(row)]
            return widened(self._graph.run(arguments, {}, {})[0][0][0])

        chosen = {name: leaves[name] for name, _ in self.order.shapes}
        return lambda free: jax.vmap(of_row, (None, 0))(free, inputs), chosen

    def _change(self, leaves: Named, inputs: object, vector: jax.Array) -> jax.Array:
        model, chosen = self._model(leaves, inputs)
        tangents = {k: x.astype(chosen[k].dtype) for k, x in self.order.named(vector).items()}
        change: jax.Array = jax.jvp(model, (chosen,), (tangents,))[1]
        return change.astype(vector.dtype)

    def _gradients(self, leaves: Named, inputs: object, directions: jax.Array) -> jax.Array:
        model, chosen = self._model(leaves, inputs)
        outputs, backward = jax.vjp(model, chosen)
        (named,) = jax.vmap(backward)(directions.astype(outputs.dtype))
        packed: jax.Array = self.order.packed(named)
        return packed.astype(directions.dtype)

    def _backward_twice(self, leaves: Named, inputs: object, vectors: jax.Array) -> jax.Array:
        """``J'u`` is linear in ``u``, so the gradient of ``v'J'u`` in ``u`` is ``J v``."""
        model, chosen = self._model(leaves, inputs)
        outputs, backward = jax.vjp(model, chosen)
        pulled, again = jax.vjp(lambda u: self.order.packed(*backward(u)), jnp.zeros_like(outputs))
        changes: jax.Array = jax.vmap(again)(vectors.astype(pulled.dtype))[0]
        return changes.astype(vectors.dtype)

    def _has_forward_mode(self, inputs: object, vectors: jax.Array) -> bool:
        """A ``custom_vjp`` after a chosen leaf has none, which shows only when it is lowered.

        Under the caller's own ``jit`` that would be too late, so it is tried here beforehand.
        """
        if not any(node.name.startswith("custom_vjp") for node in self._graph.walk()):
            return True
        arguments = self._leaves, inputs, vectors
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        try:
            self._forward.lower(*shapes)
        except (TypeError, NotImplementedError):
            return False
        return True

    def times(self, inputs: object, vectors: jax.Array) -> jax.Array:
        """``J v`` ``(k, n, ...)`` for `vectors` ``(k, d)``."""
        if self._chosen_way is None:
            forward = self._has_forward_mode(inputs, vectors)
            self._chosen_way = self._forward if forward else jax.jit(self._backward_twice)
        return self._chosen_way(self._leaves, inputs, vectors)

    def transpose_times(self, inputs: object, directions: jax.Array) -> jax.Array:
        """``J'u`` ``(k, d)`` for `directions` ``(k, n, ...)``."""
        found: jax.Array = self._backward(self._leaves, inputs, directions)
        return found
