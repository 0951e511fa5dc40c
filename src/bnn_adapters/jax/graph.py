"""A traced function as a graph, in which ``jit`` and ``checkpoint`` are dissolved.

A ``scan`` stays one node with its body inside, so that nothing grows with its length.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core

from bnncore.backend import Array

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint")


@dataclass(eq=False, repr=False)
class Value:
    """An array in the graph. `users` has the live nodes that read it, and None for an output."""

    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None
    maker: "Node | None" = None
    users: list["Node | None"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Node:
    """One operation. It is `live` if the outputs need it, and `backward` in a derivative."""

    eqn: Any
    inputs: list[Value]
    outputs: list[Value]
    bodies: list["Graph"]
    backward: bool
    live: bool = False

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        return dict(self.eqn.params)

    def bind(self, arrays: Sequence[Array]) -> list[Array]:
        """Run the operation."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(self.eqn.params))
        return list(result) if primitive.multiple_results else [result]


def _value(var: Any, constant: Any = None) -> Value:
    return Value(getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None), constant)


def _programs(params: Mapping[str, Any]) -> Iterator[Any]:
    for param in params.values():
        for item in param if isinstance(param, tuple) else (param,):
            if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
                yield item


class Graph:
    """The `nodes` of a jaxpr in the order in which they run, with its `inputs` and `outputs`."""

    def __init__(self, program: Any, backward: bool = False) -> None:
        self.nodes: list[Node] = []
        self.inputs = [_value(var) for var in getattr(program, "jaxpr", program).invars]
        self.outputs = self._inline(program, self.inputs, backward)
        for value in self.outputs:
            value.users.append(None)
        for node in reversed(self.nodes):
            node.live = bool(node.eqn.effects) or any(value.users for value in node.outputs)
            for value in node.inputs if node.live else ():
                value.users.append(node)

    def _inline(self, program: Any, arguments: list[Value], backward: bool) -> list[Value]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {var: _value(var, x) for var, x in zip(jaxpr.constvars, constants, strict=True)}

        def read(var: Any) -> Value:
            return _value(var, var.val) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            inputs, inner = [read(var) for var in eqn.invars], list(_programs(eqn.params))
            in_derivative = backward or "transpose(" in str(eqn.source_info.name_stack)
            if eqn.primitive.name in _CALLS:
                outputs = self._inline(inner[0], inputs, in_derivative)
            else:
                outputs = [_value(var) for var in eqn.outvars]
                bodies = [Graph(body, in_derivative) for body in inner]
                self.nodes.append(Node(eqn, inputs, outputs, bodies, in_derivative))
                for value in outputs:
                    value.maker = self.nodes[-1]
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
        arguments: Sequence[Array],
        exposed: Mapping[Value, Callable[..., tuple[Array, Array]]],
        terms: Mapping[int, Array],
    ) -> tuple[list[Array], dict[int, Array]]:
        """The outputs, and what the `exposed` values give to look at.

        ``exposed[value](read, term)`` gives the value's replacement and an array to look at.
        That array and the term go by ``id(value)``, and each enclosing scan adds an axis to both.
        """
        arrays, seen = dict(zip(self.inputs, arguments, strict=True)), dict[int, Array]()

        def read(value: Value) -> Array:
            return arrays.get(value, value.constant)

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


def _scan(
    node: Node, inputs: list[Array], exposed: Mapping[Value, Any], terms: dict[int, Array]
) -> tuple[list[Array], dict[int, Array]]:
    fixed, carried = node.params["num_consts"], node.params["num_carry"]

    def step(carry: list[Array], item: Any) -> Any:
        outputs, seen = node.bodies[0].run([*inputs[:fixed], *carry, *item[0]], exposed, item[1])
        return outputs[:carried], (outputs[carried:], seen)

    carry, (stacked, seen) = jax.lax.scan(
        step,
        inputs[fixed : fixed + carried],
        (inputs[fixed + carried :], terms),
        length=node.params["length"],
        reverse=node.params["reverse"],
    )
    return [*carry, *stacked], seen
