"""A traced function as a graph, in which ``jit`` and ``checkpoint`` are dissolved.

A ``scan`` stays one node with its body inside, so that nothing grows with its length. A call that a
layer rule accepts stays one node too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
from jax.extend import core

from bnn_adapters.jax.compiling import frozen, opened
from bnncore.rules.book import RuleBook, RuleMatch

_CALLS = ("jit", "remat2", core.primitives.closed_call_p.name)

Read: TypeAlias = Callable[["Value"], jax.Array]
"""Gives a value's array while a graph runs."""
Exposed: TypeAlias = Mapping["Value", Callable[[Read, jax.Array], tuple[jax.Array, jax.Array]]]
Arrays: TypeAlias = list[jax.Array]
ById: TypeAlias = dict[int, jax.Array]


@dataclass(eq=False, repr=False)
class Value:
    """An array in the graph. `users` has the live nodes that read it, and None for an output."""

    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None
    maker: "Node | None" = None
    users: list["Node | None"] = field(default_factory=list)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False, repr=False)
class Node:
    """One operation. It is `live` if the outputs need it, and `backward` in a derivative.

    If a layer rule accepts it, `match` has the call, with a `Value` for each array.
    """

    eqn: core.JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    bodies: list["Graph"]
    backward: bool
    live: bool = False
    match: RuleMatch | None = None

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        return dict(self.eqn.params)

    @property
    def scan_counts(self) -> tuple[int, int]:
        """How many of a scan's first inputs are the same in each step, and how many are carried."""
        if jax.__version_info__ < (0, 11):
            return self.params["num_consts"], self.params["num_carry"]
        fixed, carried, _ = self.params["ft_in"].unpack()
        return len(fixed), len(carried)

    def bind(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Run the operation."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(self.eqn.params))
        return list(result) if primitive.multiple_results else [result]


def _value(var: core.Var | core.Literal, constant: object = None) -> Value:
    if not isinstance(var.aval, jax.core.ShapedArray | jax.ref.AbstractRef):  # such as a token
        return Value((), None, constant)
    return Value(var.aval.shape, var.aval.dtype, frozen(constant))


def _programs(params: Mapping[str, object]) -> Iterator[core.ClosedJaxpr | core.Jaxpr]:
    for param in params.values():
        for item in param if isinstance(param, tuple) else (param,):
            if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
                yield item


def _match(node: Node, rules: RuleBook) -> RuleMatch | None:
    """Offer a node to the rules: a ``jit`` under its function's name, any other under its own."""
    operation = node.params["name"] if node.name == "jit" else node.name
    if operation not in rules or node.backward or len(node.outputs) != 1:
        return None
    settings = {} if node.name in _CALLS else node.params
    match = rules.match(operation, lambda *arrays, **_: node.bind(arrays)[0], node.inputs, settings)
    # The built-in rules know their operations by names that a JAX model may use for anything.
    return None if match is None or match.trusted else match


class Graph:
    """The `nodes` of a jaxpr in the order in which they run, with its `inputs` and `outputs`."""

    def __init__(
        self, program: core.ClosedJaxpr | core.Jaxpr, rules: RuleBook, backward: bool = False
    ) -> None:
        self.rules, self.nodes = rules, list[Node]()
        self.inputs = [_value(var) for var in opened(program)[0].invars]
        self.outputs = self._inline(program, self.inputs, backward)
        for value in self.outputs:
            value.users.append(None)
        for node in reversed(self.nodes):
            node.live = bool(node.eqn.effects) or any(value.users for value in node.outputs)
            for value in node.inputs if node.live else ():
                value.users.append(node)

    def _inline(
        self, program: core.ClosedJaxpr | core.Jaxpr, arguments: list[Value], backward: bool
    ) -> list[Value]:
        jaxpr, constants = opened(program)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {var: _value(var, x) for var, x in zip(jaxpr.constvars, constants, strict=True)}

        def read(var: core.Var | core.Literal) -> Value:
            return _value(var, var.val) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            inputs, inner = [read(var) for var in eqn.invars], list(_programs(eqn.params))
            in_derivative = backward or "transpose(" in str(eqn.source_info.name_stack)
            outputs = [_value(var) for var in eqn.outvars]
            node = Node(eqn, inputs, outputs, [], in_derivative)
            node.match = _match(node, self.rules)
            if node.name in _CALLS and node.match is None:
                outputs = self._inline(inner[0], inputs, in_derivative)
            else:
                node.bodies = [Graph(body, self.rules, in_derivative) for body in inner]
                self.nodes.append(node)
                for value in outputs:
                    value.maker = node
            values |= dict(zip(eqn.outvars, outputs, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def walk(self) -> Iterator[Node]:
        """The live nodes, with those in their bodies."""
        for node in self.nodes:
            if node.live:
                yield node
                for body in node.bodies:
                    yield from body.walk()

    def run(
        self,
        arguments: Sequence[jax.Array],
        exposed: Exposed,
        terms: Mapping[int, jax.Array],
    ) -> tuple[Arrays, ById]:
        """Compute the outputs, and an array for each of the `exposed` values.

        ``exposed[value](read, term)`` gives the value's replacement and the array to return.
        That array and the term go by ``id(value)``, and each enclosing scan adds an axis to both.
        """
        arrays, seen = dict(zip(self.inputs, arguments, strict=True)), dict[int, jax.Array]()

        def read(value: Value) -> jax.Array:
            array: jax.Array = arrays.get(value, value.constant)
            return array

        for node in (node for node in self.nodes if node.live):
            inputs = [read(value) for value in node.inputs]
            inside = [v for body in node.bodies for n in body.walk() for v in n.outputs]
            own = {id(value): terms[id(value)] for value in inside if value in exposed}
            if own:
                results, found = _scan(node, inputs, exposed, own)
                seen |= found
            else:
                results = node.bind(inputs)
            for value, result in zip(node.outputs, results, strict=True):
                arrays[value] = result
                if value in exposed:
                    arrays[value], seen[id(value)] = exposed[value](read, terms[id(value)])
        return [read(value) for value in self.outputs], seen


def _scan(node: Node, inputs: Arrays, exposed: Exposed, terms: ById) -> tuple[Arrays, ById]:
    fixed, carried = node.scan_counts

    def step(carry: Arrays, item: tuple[Arrays, ById]) -> tuple[Arrays, tuple[Arrays, ById]]:
        outputs, seen = node.bodies[0].run([*inputs[:fixed], *carry, *item[0]], exposed, item[1])
        return outputs[:carried], (outputs[carried:], seen)

    carry, results = jax.lax.scan(
        step,
        inputs[fixed : fixed + carried],
        (inputs[fixed + carried :], terms),
        length=node.params["length"],
        reverse=node.params["reverse"],
    )
    stacked, seen = results
    return [*carry, *stacked], seen
