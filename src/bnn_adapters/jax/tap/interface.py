"""A JAX function of a pytree, as the core's `Tap`."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from bnn_adapters.jax.compiling import compiled, evaluate, fingerprint, is_eager, shared
from bnn_adapters.jax.tap.checks import (
    CHECKED_ROWS,
    as_function,
    differentiating,
    unexplained,
    wrong_rules,
)
from bnn_adapters.jax.tap.dense import Survey
from bnn_adapters.jax.tap.derivatives import Derivatives
from bnn_adapters.jax.tap.graph import Graph
from bnn_adapters.jax.tap.mixing import may_mix, telltale_rows
from bnn_adapters.jax.tap.products import widened
from bnn_adapters.jax.tap.program import ByWay, Program, layer_parts
from bnn_adapters.jax.trees import named_leaves, trained
from bnncore import BnnError, InvalidValueError, ShapeError
from bnncore.extend import (
    Array,
    Jacobian,
    Linearization,
    ParameterOrder,
    Part,
    RuleBook,
    Tap,
    backend_of,
    require_arguments,
    require_independent,
    select,
    with_row_axis,
)
from bnncore.maths.linalg import nan_unless
from bnncore.networks.calling import NotRowsError
from bnncore.networks.heads import side_by_side
from bnncore.networks.tap import LeftOutError
from bnncore.networks.witness import Function, few_rows
from bnncore.rules.book import Rules


def _as_array(value: object, name: str) -> jax.Array:
    """The value as a JAX array. A NumPy array is copied, since JAX might read it only later."""
    ops = backend_of(cast(Array, value))
    array = ops.plain(value, name)
    return array if isinstance(array, jax.Array) else jax.device_put(np.array(ops.to_host(array)))


def _is_table(value: object) -> bool:
    """Whether this is one array, or numbers in lists."""
    if isinstance(value, tuple | list):
        return isinstance(value, list) or all(map(np.isscalar, jax.tree.leaves(value)))
    return hasattr(value, "shape") or np.isscalar(value)


@functools.partial(jax.jit, static_argnums=0)
def _packed(parts: tuple[Part, ...], named: dict[str, jax.Array]) -> jax.Array:
    """All parts' entries in one program, where each layer would compile several."""
    return jnp.concat([part.pack(named) for part in parts])


def _concrete(*trees: object) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


@dataclass
class _Traced:
    """The model for rows of one shape, and what the checks have shown of it."""

    graph: Graph
    key: Hashable | None
    few: ClosedJaxpr | None = None  # the model on `telltale_rows`, which serves all the checks
    may_mix: bool | None = None
    programs: dict[frozenset[str], Program] = field(default_factory=dict)
    slow: set[str] = field(default_factory=set)
    independent: set[int] = field(default_factory=set)
    explained: bool = False
    derivatives: Derivatives | None = None


class _Pass(NamedTuple):
    """A forward pass."""

    traced: _Traced
    program: Program
    inputs: object
    layer_inputs: ByWay
    readable: bool


class JaxTap(Tap):
    """Each row goes through `apply` alone, under ``vmap``, so any layout inside it is right.

    The outputs and the Jacobians are checked against `apply` itself on a batch.

    Parameters
    ----------
    apply, params, subset, rules
        As in `fit_laplace`.
    """

    def __init__(
        self, apply: Callable[..., object], params: object, subset: object, rules: Rules = ()
    ) -> None:
        if not callable(apply):
            raise InvalidValueError(
                f"apply must be a function apply(params, inputs), not {type(apply).__name__}."
            )
        self._apply, self._subset, self._tree = apply, subset, jax.tree.structure(params)
        self._rules = RuleBook(rules)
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
        self._traced: dict[object, _Traced] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_traced": {}}  # programs cannot be copied, and are made again

    def state(self) -> Mapping[str, jax.Array]:
        return {
            k: v for k, v in self._state.items() if not jnp.issubdtype(v.dtype, jax.dtypes.prng_key)
        }

    def weights(self) -> Array:
        with self.evaluating():  # or each precision would compile a program of its own
            return cast(Array, _packed(self.parts, self._floats))

    def converted(self, convert: Callable[[Array], Array]) -> Tap:
        arrays = {name: cast("jax.Array", convert(x)) for name, x in self.state().items()}
        tap = copy.copy(self)  # without the programs, which were traced for the old dtype
        tap._all, tap._state = self._all | arrays, self._state | arrays
        tap._floats = {name: arrays[name] for name in self._floats}
        return tap

    def evaluating(self) -> contextlib.AbstractContextManager[object]:
        return jax.default_matmul_precision("highest")  # type: ignore[no-any-return]

    def convert(self, value: object, name: str) -> object:
        if isinstance(value, Mapping):
            return {
                key: JaxTap.convert(self, item, f"{name}[{key!r}]") for key, item in value.items()
            }
        if isinstance(value, tuple) and all(hasattr(item, "shape") for item in value):
            return getattr(value, "_make", tuple)(
                JaxTap.convert(self, item, name) for item in value
            )
        if name.startswith(("x", "inputs")) and not _is_table(value):  # other pytrees, and objects
            return jax.tree.map(
                lambda x: JaxTap.convert(self, x, name) if hasattr(x, "shape") else x, value
            )
        array = _as_array(value, name)
        floating = jnp.issubdtype(array.dtype, jnp.floating) and name in ("x", "inputs")
        dtype = jnp.result_type(*self._floats.values())
        if dtype.itemsize < 4 <= array.dtype.itemsize:  # half precision may lose what matters
            dtype = jnp.dtype(jnp.float32)
        return array.astype(dtype) if floating else array

    def by_name(self, values: object) -> object:
        is_numbers = isinstance(values, list) and all(
            np.isscalar(x) or getattr(x, "shape", None) == () for x in values
        )
        if is_numbers and named_leaves(values).keys() != self._all.keys():
            return values  # a flat vector
        leaves = named_leaves(values)
        if "" in leaves and ("" not in self._all or np.ndim(leaves[""]) < 2):
            return values  # a number or a flat vector, and not the model's one bare array
        return leaves

    def copy(self, value: object) -> object:
        return value  # JAX arrays cannot change

    def leaves(self, inputs: object) -> Mapping[str, jax.Array]:
        return {f"inputs {name}".strip(): leaf for name, leaf in named_leaves(inputs).items()}

    def count_rows(self, inputs: object) -> int:
        shapes = {name: getattr(x, "shape", ()) for name, x in self.leaves(inputs).items()}
        if len({shape[:1] for shape in shapes.values()}) > 1 or not all(
            hasattr(x, "shape") for x in jax.tree.leaves(inputs)
        ):
            raise NotRowsError(
                f"Every input needs the rows on its first axis, but the shapes are {shapes}. Let "
                "apply close over what all rows share."
            )
        return super().count_rows(inputs)

    def take(self, inputs: object, rows: slice | list[int]) -> object:
        index = rows if isinstance(rows, slice) else np.array(rows)
        if not isinstance(rows, slice) and _concrete(inputs):  # a gather would be compiled
            return jax.tree.map(lambda x: jax.device_put(np.asarray(x)[index]), inputs)
        return jax.tree.map(lambda x: x[index], inputs)

    def _applied(self, floats: dict[str, jax.Array], inputs: object) -> object:
        params = jax.tree.unflatten(self._tree, [*(self._all | self._state | floats).values()])
        try:
            result = self._apply(params, inputs)
        except TypeError:
            require_arguments(self._apply, params, inputs)
            dtype = jnp.result_type(*self._floats.values())
            if (
                dtype.itemsize >= 4
                or not isinstance(inputs, jax.Array)
                or inputs.dtype != jnp.float32
            ):
                raise
            result = self._apply(params, inputs.astype(dtype))  # a convolution takes one dtype
        return result

    def _result(self, inputs: object) -> object:
        return jax.eval_shape(lambda: self._applied(self._floats, inputs))

    def _outputs(self, floats: dict[str, jax.Array], inputs: object) -> jax.Array:
        result = self._applied(floats, inputs)
        if self.readout.heads:
            return cast(jax.Array, side_by_side(result, self.readout.heads))
        outputs = result.get("logits") if isinstance(result, Mapping) else result
        outputs = getattr(outputs, "logits", outputs)
        if not isinstance(outputs, jax.Array):
            raise InvalidValueError(
                "apply must return an array or an object with .logits, not "
                f"{type(result).__name__}. If it also returns new state, it is in training mode. "
                "For a dict of outputs, give a dict of likelihoods."
            )
        return outputs

    def _call(self, floats: dict[str, jax.Array], inputs: object) -> jax.Array:
        return with_row_axis(self._outputs(floats, inputs), self.count_rows(inputs))

    def _whole(self, inputs: object) -> ClosedJaxpr:
        """The model as a function of the floating leaves and of these `inputs`."""
        return jax.make_jaxpr(lambda *given: widened(self._call(*given)))(self._floats, inputs)

    def outputs(self, inputs: object) -> jax.Array:
        return compiled(evaluate, self._whole(inputs), with_gradient=False)(self._floats, inputs)

    def _over_all(self) -> Tap:
        tap = JaxTap(self._apply, jax.tree.unflatten(self._tree, self._all.values()), "all")
        tap._rules, tap.readout = self._rules, self.readout
        return tap

    def _few_of(self, inputs: object) -> object:
        count = telltale_rows(self._trace(inputs).graph)
        return self.take(inputs, few_rows(self.count_rows(inputs), count))

    def _function(self, inputs: object, model: ClosedJaxpr | None = None) -> Function | None:
        if not _concrete(inputs, self._floats, jax.device_put(0)):  # the last is traced under jit
            return None
        if not _concrete((model := model or self._whole(inputs)).consts):
            return None
        traced = self._trace(inputs)
        if self.count_rows(inputs) == telltale_rows(traced.graph):
            traced.few = model
        epsilon = self._program(traced).epsilon
        return as_function(model, self._floats, self.parameter_names, inputs, epsilon)

    def _jaxpr(self, inputs: object, rows: int) -> ClosedJaxpr:
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), inputs)

        def function(leaves: list[jax.Array], batch: object) -> jax.Array:
            return self._call(dict(zip(self._floats, leaves, strict=True)), batch)

        return jax.make_jaxpr(function)(list(self._floats.values()), batch)

    def _trace(self, inputs: object) -> _Traced:
        key = jax.tree.structure(inputs), *((x.shape[1:], x.dtype) for x in jax.tree.leaves(inputs))
        if key not in self._traced:
            jaxpr = self._jaxpr(inputs, 1)
            own = fingerprint(jaxpr, with_gradient=True) if is_eager() else None
            graph = Graph(jaxpr, self._rules)
            if (used := self._dormant & self._used(graph)) and (
                new := used & {*self._choose(graph)}
            ):
                raise LeftOutError.of(sorted(new), inputs)
            self._traced[key] = _Traced(graph, own)
            try:
                with jax.core.eval_context():  # the witness has values also under jit
                    self._confirmed_now()
            except BnnError:
                del self._traced[key]
                raise
        return self._traced[key]

    def _may_mix(self, traced: _Traced, inputs: object) -> bool:
        if traced.may_mix is None:
            jaxpr, rows = None, telltale_rows(traced.graph)
            with contextlib.suppress(TypeError, ValueError):  # it may not take that many rows
                jaxpr = traced.few or self._jaxpr(inputs, rows)
            traced.may_mix = jaxpr is None or may_mix(Graph(jaxpr, self._rules), rows)
        return traced.may_mix

    def _program(self, traced: _Traced, testable: bool = True) -> Program:
        """The passes for the present parts. Rules that cannot be tested now must be built in."""
        slow = frozenset(traced.slow)
        if not testable:
            slow |= {part.name for part in self._program(traced).untrusted}
        if slow not in traced.programs or traced.programs[slow].parts != self.parts:
            program = Program(traced.graph, self._floats, self.parts, slow)
            if traced.key is not None and not program.untrusted:
                program = shared((traced.key, program.key), lambda: program)
            traced.programs[slow] = program
        return traced.programs[slow]

    def _used(self, graph: Graph) -> set[str]:
        return {name for name, x in zip(self._floats, graph.inputs, strict=False) if x.users}

    def _choose(self, graph: Graph) -> list[str]:
        """The leaves in the subset that reach the outputs. Those that do not become dormant."""
        names, used, doubtful = list(self._floats), self._used(graph), list[str]()
        if isinstance(self._subset, str) and self._subset in ("all", "last_layer"):
            names, doubtful = trained(jax.tree.unflatten(self._tree, self._all.values()), names)
        else:
            names = select(self._subset, names, "/", used)
        self._dormant = self._dormant or frozenset(names) - used
        if isinstance(self._subset, str) and self._subset == "last_layer":
            used &= Survey(graph, self._floats, names).last_layers()
        if doubtful := [name for name in doubtful if name in used]:
            raise InvalidValueError(
                f'{doubtful} are outside the collection "params", so they may be weights or state. '
                "Give the names of the trained leaves as subset."
            )
        if used.isdisjoint(names):
            raise InvalidValueError(
                f"No leaf of params fits subset={self._subset!r}; give the leaves' names as subset."
            )
        return [name for name in names if name in used]

    def _include(self, inputs: object, graph: Graph | None = None) -> None:
        graph = graph or Graph(self._jaxpr(inputs, 1), self._rules)
        chosen = [name for name in self._choose(graph) if name not in self.parameter_names]
        layers = Survey(graph, self._floats, chosen).layers()
        self._dormant -= self._used(graph)
        biases = {layer.bias.name for layer in layers.values() if layer.bias}
        last = Survey(graph, self._floats, self._floats).last_layers()
        for name in (name for name in chosen if name not in biases):
            layer = layers.get(name)
            parts = layer_parts(layer) if layer else [Part.other(name, self._floats[name])]
            self.parts += tuple(parts)
            if name in last:
                positions = layer.positions if layer else 0
                self._last_layers = {**self._last_layers, parts[-1].name: positions}

    def prepare(self, inputs: object) -> None:
        if self._traced:
            return
        try:
            traced = self._trace(inputs)
        except (TypeError, ValueError) as error:
            if isinstance(error, BnnError) or len(jax.tree.leaves(inputs)) < 2:
                raise
            raise NotRowsError(f"The model fails on one row: {error}") from error
        if not self.parts:
            self._include(inputs, traced.graph)
            if self._program(traced).untrusted and _concrete(inputs, self._floats):
                # A wrong rule shows now, before any part counts on its factors.
                self._test_rules(self.linearize(self.take(inputs, slice(CHECKED_ROWS)), False))
                wrong = [n for p in self.parts if p.name in traced.slow for n in p.parameters]
                self.unfactor(wrong)
                traced.slow.update(wrong)
        self.row_cost, self.output_cost = self._program(traced).costs

    def _test_rules(self, linear: Linearization) -> None:
        """Take the Jacobians along one random direction, which puts the rules to the test."""
        shape = linear.outputs.shape
        draws = np.random.default_rng(0).standard_normal((shape[0], 1, *shape[1:]))
        linear.pullback(jnp.asarray(draws, jnp.promote_types(linear.outputs.dtype, jnp.float32)))

    def _require_independent(self, run: _Pass, alone: jax.Array) -> None:
        """Compare each row's outputs with those in the batch, once for each batch size.

        A model that may mix its rows could do so only for some data, and is compared each time.
        """
        traced, inputs, count = run.traced, run.inputs, len(alone)
        if count in traced.independent and not self._may_mix(traced, inputs):
            return
        if count == 1:
            inputs, alone = self.take(inputs, [0, 0]), jnp.concat([alone, alone])
        outputs, alone = self.outputs(inputs), widened(alone)
        if outputs.shape != alone.shape:
            self._confirmed_now()
            raise ShapeError(
                f"The model gave outputs of shape {alone.shape[1:]} for one row, but "
                f"{outputs.shape} for {len(alone)} rows."
            )
        epsilon = self._program(traced).epsilon
        numbers = range(len(alone))
        if require_independent(self, inputs, outputs, numbers, alone, epsilon) or count == 1:
            traced.independent.add(count)

    def _unexplained(
        self, inputs: object, directions: jax.Array, jacobians: Mapping[str, Jacobian]
    ) -> set[str]:
        traced = self._trace(inputs)
        rows = [min(row, len(directions) - 1) for row in range(telltale_rows(traced.graph))]
        function = self._function(self.take(inputs, rows), traced.few)
        return set(unexplained(function({}), self.parts, directions, jacobians) if function else ())

    def _pullback(self, run: _Pass, directions: jax.Array) -> dict[str, Jacobian]:
        """The Jacobians along `directions`. A part that fails a check takes the slow way."""
        traced, inputs, leaves = run.traced, run.inputs, self._floats
        testable = run.readable and _concrete(directions)
        if run.readable and not testable and _concrete(fixed := jax.lax.stop_gradient(directions)):
            self._pullback(run, fixed)  # under grad in a noise, the checks read the values alone
        own = self._program(traced, testable=testable)
        seen = run.layer_inputs if own is run.program else own.forward(leaves, inputs)[1]
        with differentiating(self.parameter_names):
            jacobians = own.jacobians(leaves, inputs, seen, directions)
        if not testable:
            return jacobians
        failed = set(wrong_rules(own, leaves, inputs, directions, jacobians))
        if not (failed or traced.explained):
            failed = self._unexplained(inputs, directions, jacobians)
        if failed & traced.slow:
            raise InvalidValueError(
                f"The gradient of a batch in {sorted(failed & traced.slow)} is not the sum of "
                "its rows' gradients, so the rows affect each other and have no Jacobians of "
                "their own."
            )
        if failed:
            shared = {p.parameters for p in self.parts if p.name in failed}
            traced.slow |= {part.name for part in self.parts if part.parameters in shared}
            return self._pullback(run, directions)
        traced.explained = True
        return jacobians

    def linearize(self, inputs: object, differentiable: bool) -> Linearization:
        traced = self._trace(inputs)
        program = self._program(traced)
        outputs, layer_inputs = program.forward(self._floats, inputs)
        readable = _concrete(outputs)
        if not readable and program.untrusted:
            program = self._program(traced, testable=False)
            outputs, layer_inputs = program.forward(self._floats, inputs)
        if not readable and self._may_mix(traced, inputs):  # a failure can only show as NaN
            gaps, slack = jnp.abs(self.outputs(inputs) - outputs), math.sqrt(program.epsilon)
            sound = jnp.all(gaps <= slack * (jnp.abs(outputs) + jnp.median(jnp.abs(outputs))))
            outputs, layer_inputs = jax.tree.map(
                lambda x: nan_unless(sound, x) if jnp.issubdtype(x.dtype, jnp.floating) else x,
                (outputs, layer_inputs),
            )
        run = _Pass(traced, program, inputs, layer_inputs, readable)
        if readable:
            self._require_independent(run, outputs)
        pullback = functools.partial(self._pullback, run)
        linear = Linearization(outputs, pullback, None, program.epsilon, program.squashed, inputs)
        if program.is_direct and program.untrusted:
            self._test_rules(linear)
        if self._program(traced, testable=readable) is not program:
            return linear
        return replace(linear, direct=program.direct(outputs, layer_inputs))

    def _derivatives(self, inputs: object) -> Derivatives:
        traced, order = self._trace(inputs), ParameterOrder.of(self)
        if traced.derivatives is None or traced.derivatives.order != order:
            traced.derivatives = Derivatives(traced.graph, self._floats, order)
        return traced.derivatives

    def times(self, linear: Linearization, vectors: Array) -> Array:
        return self._derivatives(linear.saved).times(linear.saved, cast(jax.Array, vectors))

    def transpose_times(self, linear: Linearization, directions: Array) -> Array:
        own = cast(jax.Array, directions)
        return self._derivatives(linear.saved).transpose_times(linear.saved, own)
