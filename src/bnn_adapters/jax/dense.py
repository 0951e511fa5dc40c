"""Finding the dense layers in a traced function, and exposing their inputs and outputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

_RESHAPES = ("reshape", "broadcast_in_dim")
_PRODUCTS = ("dot_general", "conv_general_dilated")


class DenseLayer(NamedTuple):
    """A weight that is used only as ``x @ w`` or ``x @ w.T``, by its index among the leaves."""

    weight: int
    bias: int | None
    transposed: bool
    products: tuple[int, ...]
    """The equations that multiply by it."""
    is_output: bool


class Trace:
    """The jaxpr of ``function(leaves, row)``, with every inner ``jit`` inlined."""

    def __init__(self, function: Callable[..., Any], leaves: Sequence[Any], row: Any) -> None:
        with jax.disable_jit():
            self.closed = jax.make_jaxpr(lambda *args: function(*args))(list(leaves), row)
        self.eqns = self.closed.jaxpr.eqns
        self.leaves = {
            var: index for index, var in enumerate(self.closed.jaxpr.invars[: len(leaves)])
        }
        self.maker = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self.users: dict[Any, list[int]] = defaultdict(list)
        for index, eqn in enumerate(self.eqns):
            for var in eqn.invars:
                if isinstance(var, core.Var):
                    self.users[var].append(index)

    def _source(self, var: Any, through: Sequence[str]) -> int | None:
        """The leaf that `var` is, apart from some operations of one argument."""
        while (
            isinstance(var, core.Var)
            and var in self.maker
            and self.maker[var].primitive.name in through
        ):
            var = self.maker[var].invars[0]
        return self.leaves.get(var) if isinstance(var, core.Var) else None

    def _bias_after(self, product: int) -> tuple[int | None, Any]:
        """The vector that is added to a product along its last axis, and the layer's output."""
        out = self.eqns[product].outvars[0]
        if len(self.users[out]) != 1 or self.eqns[self.users[out][0]].primitive.name != "add":
            return None, out
        add = self.eqns[self.users[out][0]]
        other = next(var for var in add.invars if var is not out)
        leaf = self._source(other, _RESHAPES)
        if leaf is None or self.closed.in_avals[leaf].ndim != 1:
            return None, out
        size = self.closed.in_avals[leaf].size
        alone = len(self.users[other]) == 1 or other in self.leaves
        fits = other.aval.size == size and other.aval.shape[-1] == size == out.aval.shape[-1]
        return (leaf, add.outvars[0]) if alone and fits else (None, out)

    def _products(self, var: Any, flipped: bool) -> list[tuple[int, bool]] | None:
        """Each product with `var`, and whether `var` is ``(in, out)``; None for another use."""
        found = []
        for index in self.users[var]:
            eqn = self.eqns[index]
            if eqn.primitive.name == "transpose" and tuple(eqn.params["permutation"]) == (1, 0):
                inner = self._products(eqn.outvars[0], not flipped)
                if inner is None:
                    return None
                found += inner
                continue
            if eqn.primitive.name != "dot_general" or eqn.invars[0] is var:
                return None
            (left, right), batch = eqn.params["dimension_numbers"]
            if any(batch) or tuple(left) != (eqn.invars[0].aval.ndim - 1,):
                return None
            found.append((index, (right[0] == 0) != flipped))
        return found

    def dense_layers(self) -> list[DenseLayer]:
        """All dense layers."""
        layers, leaf_vars = [], list(self.leaves)
        for var, leaf in self.leaves.items():
            products = self._products(var, False) if var.aval.ndim == 2 else None
            if not products or len({transposed for _, transposed in products}) > 1:
                continue
            after = [self._bias_after(index) for index, _ in products]
            bias = after[0][0]
            if bias is not None and (
                any(own != bias for own, _ in after)
                or len(self.users[leaf_vars[bias]]) != len(after)
            ):
                bias = None
            output = after[0][1] if bias is not None else self.eqns[products[0][0]].outvars[0]
            is_output = len(products) == 1 and output is self.closed.jaxpr.outvars[0]
            layers.append(
                DenseLayer(leaf, bias, products[0][1], tuple(i for i, _ in products), is_output)
            )
        return layers

    def last_layer(self) -> list[int]:
        """The weight and bias of the last product with a leaf that reaches the output."""
        live = {var for var in self.closed.jaxpr.outvars if isinstance(var, core.Var)}
        for index, eqn in reversed(list(enumerate(self.eqns))):
            if live.isdisjoint(eqn.outvars):
                continue
            live.update(var for var in eqn.invars if isinstance(var, core.Var))
            if eqn.primitive.name in _PRODUCTS:
                through = (*_RESHAPES, "transpose", "convert_element_type")
                for weight in (self._source(var, through) for var in eqn.invars[::-1]):
                    if weight is not None:
                        bias = self._bias_after(index)[0]
                        return [weight] if bias is None else [weight, bias]
        return []

    def exposed(self, products: Sequence[int]) -> tuple[Callable[..., Any], list[Any]]:
        """The function with a term added to each of these products, and those terms as zeros.

        It maps ``(*leaves, *row, *terms)`` to the output and then each product's input.
        """
        jaxpr, eqns, terms = self.closed.jaxpr, [], {}
        for index, eqn in enumerate(self.eqns):
            if index not in products:
                eqns.append(eqn)
                continue
            like = jax.ShapeDtypeStruct(eqn.outvars[0].aval.shape, eqn.outvars[0].aval.dtype)
            (add,) = jax.make_jaxpr(lambda a, b: jax.lax.add(a, b))(like, like).jaxpr.eqns
            eqns += [eqn.replace(outvars=add.invars[:1]), add.replace(outvars=eqn.outvars)]
            terms[index] = add.invars[1]
        changed = jaxpr.replace(
            eqns=eqns,
            invars=[*jaxpr.invars, *(terms[index] for index in products)],
            outvars=[*jaxpr.outvars, *(self.eqns[index].invars[0] for index in products)],
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
        zeros = [
            jax.numpy.zeros(terms[index].aval.shape, terms[index].aval.dtype) for index in products
        ]
        return core.jaxpr_as_fun(core.ClosedJaxpr(changed, self.closed.consts)), zeros
