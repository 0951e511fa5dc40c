"""A JAX function of a pytree, as the core's `Tap`."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bnn_adapters.jax.dense import DenseLayer, Trace
from bnncore.backend import Array, backend_of
from bnncore.errors import InvalidValueError
from bnncore.laplace.jacobian import Dense, Direct, Factored, Jacobian
from bnncore.laplace.tap import Linearization, Part, Tap, select
from bnncore.linalg import with_ones


def _named(tree: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


class JaxTap(Tap):
    """Each row goes through `apply` alone, under ``vmap``, so any layout inside it is right."""

    def __init__(self, apply: Callable[..., Any], params: Any, subset: Any) -> None:
        self._apply, self._subset, self._tree = apply, subset, jax.tree.structure(params)
        self._all = _named(params)
        self._state = {k: jnp.asarray(v) for k, v in self._all.items() if hasattr(v, "dtype")}
        self._floats = {
            k: v for k, v in self._state.items() if jnp.issubdtype(v.dtype, jnp.floating)
        }
        if not self._floats:
            raise InvalidValueError("params holds no floating-point array.")
        self._names, self._prepared, self._direct = list(self._floats), False, False
        self._forward = jax.jit(jax.vmap(self._row_forward, (None, 0)))
        self._backward = jax.jit(jax.vmap(self._row_backward, (None, 0, 0)))

    def state(self) -> Mapping[str, Array]:
        return {
            k: v for k, v in self._state.items() if not jnp.issubdtype(v.dtype, jax.dtypes.prng_key)
        }

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")  # type: ignore[no-any-return]

    def convert(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: self.convert(item, f"{name}[{key!r}]") for key, item in value.items()}
        if isinstance(value, tuple) and all(hasattr(item, "shape") for item in value):
            return tuple(self.convert(item, name) for item in value)
        ops = backend_of(value)
        value = jnp.asarray(value if ops.name == "jax" else ops.to_host(ops.plain(value, name)))
        floating = jnp.issubdtype(value.dtype, jnp.floating) and name in ("x", "inputs")
        return value.astype(self._floats[self._names[-1]].dtype) if floating else value

    def leaves(self, inputs: Any) -> Mapping[str, Array]:
        return {f"inputs {name}".strip(): leaf for name, leaf in _named(inputs).items()}

    def take(self, inputs: Any, rows: slice) -> Any:
        return jax.tree.map(lambda x: x[rows], inputs)

    def _one(self, leaves: list[Array], row: Any) -> Array:
        """The outputs for a batch of one row."""
        named = self._all | dict(zip(self._names, leaves, strict=True))
        params = jax.tree.unflatten(self._tree, list(named.values()))
        outputs = self._apply(params, jax.tree.map(lambda x: x[None], row))
        return (
            outputs["logits"]
            if isinstance(outputs, Mapping)
            else getattr(outputs, "logits", outputs)
        )

    def prepare(self, inputs: Any) -> None:
        if self._prepared:
            return
        names = self._names
        trace = Trace(self._one, list(self._floats.values()), jax.tree.map(lambda x: x[0], inputs))
        if isinstance(self._subset, str) and self._subset in ("all", "last_layer"):
            chosen = names if self._subset == "all" else [names[i] for i in trace.last_layer()]
            if not chosen:
                raise InvalidValueError(
                    "No last layer was found; give its leaves' names as subset."
                )
        else:
            chosen = select(self._subset, names, "/")
        parts, cost = {}, [0, 0]
        for layer in trace.dense_layers():
            own = [
                names[i] for i in (layer.weight, layer.bias) if i is not None and names[i] in chosen
            ]
            if names[layer.weight] in own:
                shapes = tuple(self._floats[name].shape for name in own)
                kind = "transposed" if layer.transposed else "matrix"
                parts[own[0]] = Part(own[0], kind, tuple(own), shapes)
                self._direct = layer.is_output and len(chosen) == len(own)
                for index in layer.products:
                    cost[0] += trace.eqns[index].invars[0].aval.size
                    cost[1] += trace.eqns[index].outvars[0].aval.size
        for name in set(chosen) - {name for part in parts.values() for name in part.parameters}:
            parts[name] = Part(name, "other", (name,), (self._floats[name].shape,))
            cost[1] += parts[name].size
        self.settle([parts[name] for name in names if name in parts])
        self.row_cost, self.output_cost = (cost[0], 0) if self._direct else cost
        self._prepared = True

    def _exposed(self, leaves: list[Array], row: Any) -> tuple[Callable[..., Any], Any]:
        """A function of the parts' variables that gives the outputs and each layer's inputs."""
        trace = Trace(self._one, leaves, row)
        found = {self._names[layer.weight]: layer for layer in trace.dense_layers()}
        layers: dict[str, DenseLayer] = {
            p.name: found[p.name] for p in self.parts if p.kind != "other"
        }
        owners = [name for name, layer in layers.items() for _ in layer.products]
        function, zeros = trace.exposed(
            [index for layer in layers.values() for index in layer.products]
        )
        named = dict(zip(self._names, leaves, strict=True))

        def by_layer(arrays: list[Array]) -> dict[str, list[Array]]:
            return {
                n: [x for x, owner in zip(arrays, owners, strict=True) if owner == n]
                for n in layers
            }

        def run(terms: dict[str, list[Array]], others: dict[str, Array]) -> Any:
            added = [term for name in layers for term in terms[name]]
            outputs, *inputs = function(*(named | others).values(), *jax.tree.leaves(row), *added)
            return outputs[0], by_layer(inputs)

        return run, (
            by_layer(zeros),
            {p.name: named[p.name] for p in self.parts if p.kind == "other"},
        )

    def _row_forward(self, leaves: list[Array], row: Any) -> Any:
        run, variables = self._exposed(leaves, row)
        outputs, inputs = run(*variables)
        return outputs, {name: _positions(arrays) for name, arrays in inputs.items()}

    def _row_backward(self, leaves: list[Array], row: Any, directions: Array) -> Any:
        run, variables = self._exposed(leaves, row)
        outputs, pull, _ = jax.vjp(run, *variables, has_aux=True)

        def one(direction: Array) -> dict[str, Array]:
            terms, others = pull(direction.astype(outputs.dtype))
            gradients = {name: _positions(arrays) for name, arrays in terms.items()}
            return gradients | {name: _wide(x).reshape(-1) for name, x in others.items()}

        return jax.vmap(one)(directions)

    def linearize(self, inputs: Any, differentiable: bool) -> Linearization:
        leaves = list(self._floats.values())
        outputs, a = self._forward(leaves, inputs)
        a |= {
            part.name: with_ones(a[part.name]) for part in self.parts if len(part.parameters) == 2
        }

        def pullback(directions: Array) -> dict[str, Jacobian]:
            g = self._backward(leaves, inputs, directions)
            return {
                p.name: Dense(g[p.name]) if p.kind == "other" else Factored(a[p.name], g[p.name])
                for p in self.parts
            }

        if not self._direct:
            return Linearization(outputs, pullback)
        (own,) = a.values()
        rows = own.reshape(-1, 1, own.shape[-1])
        return Linearization(outputs, pullback, Direct(rows, math.prod(outputs.shape) // len(rows)))


def _positions(arrays: list[Array]) -> Array:
    """All uses of a layer as ``(positions, features)``."""
    return _wide(jnp.concat([x.reshape(-1, x.shape[-1]) for x in arrays]))
