"""A JAX function that takes each batch whole."""

from collections.abc import Callable
from typing import Any

import jax

from bnn_adapters.jax.tap.checks import as_function
from bnn_adapters.jax.tap.graph import Graph
from bnn_adapters.jax.tap.interface import JaxTap
from bnn_adapters.jax.tap.products import widened
from bnncore.maths.linalg import epsilon
from bnncore.networks.order import ParameterOrder
from bnncore.networks.part import Part
from bnncore.networks.whole import Whole, WholeBatches, WholePass
from bnncore.networks.witness import Function


class WholeJaxTap(WholeBatches, JaxTap):
    def _opened(self, inputs: Whole) -> tuple[Callable[..., jax.Array], list[jax.Array]]:
        """The model as a function of the floating leaves and of the inputs' arrays, and those."""
        leaves, tree = jax.tree.flatten(inputs.value)

        def function(floats: dict[str, jax.Array], arrays: list[jax.Array]) -> jax.Array:
            given = iter(arrays)
            own = [next(given) if isinstance(x, jax.Array) else x for x in leaves]
            return widened(self._outputs(floats, jax.tree.unflatten(tree, own)))

        return function, [x for x in leaves if isinstance(x, jax.Array)]

    def prepare(self, inputs: Any) -> None:
        if not self.parts:
            function, arrays = self._opened(inputs)
            trace = jax.make_jaxpr(
                lambda x, y: function(dict(zip(self._floats, x, strict=True)), y)
            )
            names = self._choose(Graph(trace(list(self._floats.values()), arrays), self._rules))
            self.parts = tuple(Part.other(name, self._floats[name]) for name in names)
        self.output_cost = self._size

    def _result(self, inputs: Any) -> object:
        return super()._result(inputs.value)

    def _function(self, inputs: Any, model: Any = None) -> Function | None:
        function, arrays = self._opened(inputs)
        traced, names = jax.make_jaxpr(function)(self._floats, arrays), self.parameter_names
        return as_function(traced, self._floats, names, arrays, self._epsilon)

    @property
    def _epsilon(self) -> float:
        return max(float(epsilon(x)) for x in self._floats.values())

    def _run(self, inputs: Whole, differentiable: bool) -> WholePass:
        (function, arrays), order = self._opened(inputs), ParameterOrder.of(self)
        chosen = {name: self._floats[name] for name in self.parameter_names}
        outputs, change = jax.linearize(lambda own: function(self._floats | own, arrays), chosen)

        def times(vectors: jax.Array) -> object:
            named = order.named(vectors)
            return jax.vmap(change)({k: x.astype(chosen[k].dtype) for k, x in named.items()})

        def transpose_times(directions: jax.Array) -> object:
            (named,) = jax.vmap(jax.linear_transpose(change, chosen))(directions)
            return widened(order.packed(named))

        return WholePass(outputs, self._epsilon, times, transpose_times)
