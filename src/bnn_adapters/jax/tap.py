"""A JAX function of a pytree, as the core's `Tap`."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnn_adapters.jax.dense import Survey
from bnn_adapters.jax.graph import Graph
from bnn_adapters.jax.mixing import may_mix, telltale_rows
from bnn_adapters.jax.program import Program, layer_parts, widened
from bnn_adapters.jax.trees import named_leaves, trained
from bnncore.backend import Array, backend_of
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.maths.linalg import nan_unless
from bnncore.networks import checks
from bnncore.networks.tap import Linearization, Part, Tap, require_arguments, select, with_row_axis

_CHECKED_ROWS = 4


def _as_array(value: Any, name: str) -> Array:
    """A JAX array. It may share a NumPy array's memory, and read it later: give it a copy."""
    ops = backend_of(value)
    value = ops.plain(value, name)
    return value if ops.name == "jax" else jnp.asarray(np.array(ops.to_host(value)))


def _concrete(*trees: Any) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


@dataclass
class _Traced:
    """The model for rows of one shape, and what the checks have shown of it."""

    graph: Graph
    may_mix: bool
    program: Program | None = None
    slow: set[str] = field(default_factory=set)
    independent: set[int] = field(default_factory=set)
    explained: bool = False


class JaxTap(Tap):
    """Each row goes through `apply` alone, under ``vmap``, so any layout inside it is right.

    The outputs and the Jacobians are checked against `apply` itself on a batch.
    """

    def __init__(self, apply: Callable[..., Any], params: Any, subset: Any) -> None:
        if not callable(apply):
            raise InvalidValueError(
                f"apply must be a function apply(params, inputs), not {type(apply).__name__}."
            )
        self._apply, self._subset, self._tree = apply, subset, jax.tree.structure(params)
        self._all = named_leaves(params)
        self._state = {
            name: _as_array(jnp.asarray(x) if np.isscalar(x) else x, name)
            for name, x in self._all.items()
            if hasattr(x, "dtype")
        }
        self._floats = {
            k: v for k, v in self._state.items() if jnp.issubdtype(v.dtype, jnp.floating)
        }
        if not self._floats:
            raise InvalidValueError("params holds no floating-point array.")
        self._traced: dict[Any, _Traced] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traced": {}}  # programs cannot be copied, and are made again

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
        value = _as_array(value, name)
        floating = jnp.issubdtype(value.dtype, jnp.floating) and name in ("x", "inputs")
        dtype = jnp.result_type(*self._floats.values())
        if dtype.itemsize < 4 <= value.dtype.itemsize:  # half precision may lose what matters
            dtype = jnp.dtype(jnp.float32)
        return value.astype(dtype) if floating else value

    def leaves(self, inputs: Any) -> Mapping[str, Array]:
        return {f"inputs {name}".strip(): leaf for name, leaf in named_leaves(inputs).items()}

    def count_rows(self, inputs: Any) -> int:
        shapes = {name: x.shape for name, x in self.leaves(inputs).items()}
        if len({shape[:1] for shape in shapes.values()}) > 1:
            raise ShapeError(
                f"Every input needs the rows on its first axis, but the shapes are {shapes}. Let "
                "apply close over what all rows share."
            )
        return super().count_rows(inputs)

    def take(self, inputs: Any, rows: slice | list[int]) -> Any:
        index = rows if isinstance(rows, slice) else np.array(rows)
        return jax.tree.map(lambda x: x[index], inputs)

    def _call(self, floats: dict[str, Array], inputs: Any) -> Array:
        params = jax.tree.unflatten(self._tree, [*(self._all | self._state | floats).values()])
        try:
            result = self._apply(params, inputs)
        except TypeError:
            require_arguments(self._apply, params, inputs)
            dtype = jnp.result_type(*self._floats.values())
            if dtype.itemsize >= 4 or getattr(inputs, "dtype", None) != jnp.float32:
                raise
            result = self._apply(params, inputs.astype(dtype))  # a convolution takes one dtype
        outputs = result.get("logits") if isinstance(result, Mapping) else result
        outputs = getattr(outputs, "logits", outputs)
        if not isinstance(outputs, jax.Array):
            raise InvalidValueError(
                "apply must return an array or an object with .logits, not "
                f"{type(result).__name__}. If it also returns new state, it is in training mode."
            )
        return with_row_axis(outputs, self.count_rows(inputs))

    def outputs(self, inputs: Any) -> Array:
        return widened(self._call({}, inputs))

    def _graph(self, inputs: Any, rows: int) -> Graph:
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), inputs)

        def function(leaves: list[Array], batch: Any) -> Array:
            return self._call(dict(zip(self._floats, leaves, strict=True)), batch)

        return Graph(jax.make_jaxpr(function)(list(self._floats.values()), batch))

    def _trace(self, inputs: Any) -> _Traced:
        key = jax.tree.structure(inputs), *((x.shape[1:], x.dtype) for x in jax.tree.leaves(inputs))
        if key not in self._traced:
            graph, mixing = self._graph(inputs, 1), True
            with contextlib.suppress(TypeError, ValueError):  # it may not take that many rows
                mixing = may_mix(self._graph(inputs, rows := telltale_rows(graph)), rows)
            self._traced[key] = _Traced(graph, mixing)
        return self._traced[key]

    def _program(self, traced: _Traced) -> Program:
        if traced.program is None or traced.program.parts != self.parts:
            traced.program = Program(traced.graph, self._floats, self.parts, traced.slow)
        return traced.program

    def _choose(self, graph: Graph) -> list[str]:
        names = list(self._floats)
        if not isinstance(self._subset, str) or self._subset not in ("all", "last_layer"):
            return select(self._subset, names, "/")
        names = trained(jax.tree.unflatten(self._tree, self._all.values()), names)
        if self._subset == "last_layer":
            last = Survey(graph, self._floats, names).last_layer()
            names = [name for name in names if name in last]
        if not names:
            raise InvalidValueError(
                f"No leaf of params fits subset={self._subset!r}; give the leaves' names as subset."
            )
        return names

    def prepare(self, inputs: Any) -> None:
        if self._traced:
            return
        traced = self._trace(inputs)
        if not self.parts:
            chosen = self._choose(traced.graph)
            layers = Survey(traced.graph, self._floats, chosen).dense_layers()
            biases = {layer.bias.name for layer in layers.values() if layer.bias}
            self.parts = tuple(
                part
                for name in chosen
                if name not in biases
                for part in (
                    layer_parts(layers[name])
                    if name in layers
                    else [Part.other(name, self._floats[name])]
                )
            )
        self.row_cost, self.output_cost = self._program(traced).costs()

    def _require_independent(self, traced: _Traced, inputs: Any, alone: Array) -> None:
        """Compare each row's outputs with those in the batch, once for each batch size.

        A model that may mix its rows could do so only for some data, and is compared each time.
        """
        count = len(alone)
        if count in traced.independent and not traced.may_mix:
            return
        if count == 1:
            inputs, alone = self.take((inputs, alone), [0, 0])
        outputs, alone = self.outputs(inputs), widened(alone)
        if outputs.shape != alone.shape:
            raise ShapeError(
                f"The model gave outputs of shape {alone.shape[1:]} for one row, but "
                f"{outputs.shape} for {len(alone)} rows."
            )
        epsilon = self._program(traced).epsilon
        numbers = range(len(alone))
        if checks.require_independent(self, inputs, outputs, numbers, alone, epsilon) or count == 1:
            traced.independent.add(count)

    def _unexplained(
        self, inputs: Any, directions: Array, jacobians: dict[str, Jacobian], epsilon: float
    ) -> list[str]:
        """The parts whose `jacobians` differ from autodiff on `apply` itself, for the first rows.

        The rows cannot be confused under ``vmap``, so a few of them show all that can be wrong.
        """
        # The sums are on the host, where their many small shapes need no compiling.
        rows = slice(_CHECKED_ROWS)
        some = np.asarray(directions)[rows]
        draws = np.random.default_rng(0).standard_normal(some.shape[:2]).astype(some.dtype)
        weights = checks.random_weights(some, draws, math.sqrt(np.finfo(some.dtype).tiny))
        chosen = {name: self._floats[name] for name in self.parameter_names}
        outputs, pull = jax.vjp(lambda free: self._call(free, self.take(inputs, rows)), chosen)
        (found,) = pull(checks.combine(weights, some)[:, 0].astype(outputs.dtype))
        named = {name: np.asarray(x, some.dtype) for name, x in found.items()}

        def mixed(jacobian: Jacobian) -> Jacobian:
            if not isinstance(jacobian, FactoredJacobian):
                return DenseJacobian(checks.combine(weights, np.asarray(jacobian.dense())[rows]))
            a, g = (np.asarray(x)[rows] for x in (jacobian.a, jacobian.g))
            return FactoredJacobian(a, checks.combine(weights, g))

        return checks.unexplained(
            {name: mixed(jacobian) for name, jacobian in jacobians.items()},
            {part.name: part.pack(named) for part in self.parts},
            epsilon**0.25,  # the two passes round apart, and a ReLU near 0 may then switch
        )

    def linearize(self, inputs: Any, differentiable: bool) -> Linearization:
        traced = self._trace(inputs)
        program = self._program(traced)
        outputs, a = program.forward(inputs)
        readable = _concrete(outputs)
        if readable:
            self._require_independent(traced, inputs, outputs)
        elif traced.may_mix:  # nothing can be raised, so a failure must show as NaN
            gaps, slack = jnp.abs(self.outputs(inputs) - outputs), math.sqrt(program.epsilon)
            sound = jnp.all(gaps <= slack * (jnp.abs(outputs) + jnp.median(jnp.abs(outputs))))
            outputs, a = jax.tree.map(lambda x: nan_unless(sound, x), (outputs, a))

        def pullback(directions: Array) -> dict[str, Jacobian]:
            own = self._program(traced)
            try:
                jacobians = own.jacobians(
                    inputs, a if own is program else own.forward(inputs)[1], directions
                )
            except (ValueError, NotImplementedError) as error:
                raise InvalidValueError(
                    f"JAX cannot differentiate the outputs in {self.parameter_names}: {error}"
                ) from error
            if traced.explained or not readable:
                return jacobians
            failed = set(self._unexplained(inputs, directions, jacobians, own.epsilon))
            if failed & traced.slow:
                raise InvalidValueError(
                    f"The gradient of a batch in {sorted(failed & traced.slow)} is not the sum of "
                    "its rows' gradients, so the rows affect each other and have no Jacobians of "
                    "their own."
                )
            if failed:
                shared = {p.parameters for p in self.parts if p.name in failed}
                traced.slow |= {part.name for part in self.parts if part.parameters in shared}
                traced.program = None
                return pullback(directions)
            traced.explained = True
            return jacobians

        direct = program.direct(outputs, a)
        return Linearization(outputs, pullback, direct, program.epsilon, program.squashed)
