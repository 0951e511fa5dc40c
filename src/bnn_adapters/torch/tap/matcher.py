"""Deciding whether a call is a use of the watched parameters, and making it if so.

There are three kinds: a call that has a layer rule, a product, and a broadcast. A broadcast is
where a tensor that all rows share is repeated for each of them. The gradient at the repeated tensor
still has the rows apart, whatever operation comes next.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.primitives import untransformed
from bnn_adapters.torch.tap.calls import Call, in_place_of
from bnn_adapters.torch.tap.origins import Operand, Origins, last_output
from bnn_adapters.torch.tap.products import PRODUCTS, Product, product_of
from bnn_adapters.torch.tap.rewrites import REWRITES
from bnn_adapters.torch.tap.uses import Source, Use, run_with, with_term
from bnn_adapters.torch.tap.views import WeightView, factor_of
from bnncore.rules.book import RuleBook, RuleMatch
from bnncore.rules.reordered import ReorderedMatch

ELEMENTWISE = {"add", "sub", "rsub", "subtract", "mul", "multiply", "div", "rdiv", "divide"}
ELEMENTWISE |= {"true_divide", "pow", "rpow", "addcmul", "addcdiv", "lerp", "where", "clamp"}
ELEMENTWISE |= {"clip", "maximum", "minimum", "atan2", "hypot", "logaddexp"}
_REPEATS = {"expand", "expand_as", "broadcast_to", "repeat", "tile"}
_ATTENTION = "scaled_dot_product_attention"
_FOLLOWED = {*ELEMENTWISE, *_REPEATS, *PRODUCTS, *REWRITES, _ATTENTION}


def _spans_rows(x: Tensor, shape: tuple[int, ...], rows: int, meets_data: bool) -> bool:
    """Guess whether broadcasting a fixed tensor to a `shape` repeats it for each row."""
    first = x.shape[0] if x.ndim == len(shape) > 0 else 1
    if meets_data:  # unless it has rows itself, as the embedding of constant ids has
        has_rows = rows > 1 and first == rows and shape[1:2] != (rows,)
        return math.prod(shape) // x.numel() % rows == 0 and not has_rows
    # A constant may have rows too. A mask for attention may have several windows in each.
    new = shape[0] if shape and first == 1 else 1
    return rows > 1 and (new == rows or (x.ndim > 2 and new % rows == 0))


def _may_get_axes(x: Tensor, operands: Sequence[Operand]) -> bool:
    """Whether the result's dtype and device stay the same, which a scalar has less say in."""
    others = [own.tensor for own in operands if own.tensor.ndim and not x.ndim]
    floats = [own.dtype for own in others if own.is_floating_point()]
    return all(own.device == x.device for own in others) and (not floats or x.dtype in floats)


def _in_stored_order(match: RuleMatch, weight: Source) -> RuleMatch | None:
    """The match for a `weight` whose axes were moved on their way to the call, if there is one."""
    if (places := weight.places) is None:
        return None
    order = sorted(range(places.ndim), key=places.stride, reverse=True)
    return ReorderedMatch.of(match, weight.shape, order)


class Matcher:
    """The `uses` of the parameters that have `stand_ins`, in a pass over some `inputs`."""

    def __init__(
        self,
        chosen: Mapping[str, Tensor],
        stand_ins: Mapping[str, Tensor],
        inputs: Sequence[Tensor],
        rows: int,
        rules: RuleBook,
    ) -> None:
        self._stand_ins, self._rows, self._rules = stand_ins, rows, rules
        self._transformed, self._numbers = not untransformed(), itertools.count()
        self.origins = Origins({name: chosen[name] for name in stand_ins}, inputs)
        self.uses: list[Use] = []

    def run(self, call: Call, otherwise: Callable[..., object], mode: TorchFunctionMode) -> object:
        """Make a call that the `mode` has intercepted, with the function `otherwise` if no use."""
        operands, result = [self.origins.of(x) for x in call.operands()], None
        wanted = call.name in _FOLLOWED or call.operation in self._rules
        if wanted and any(x.is_fixed for x in operands):
            result = self._use(call, operands, mode)
        if result is None:
            call = call if otherwise is call.func else call._replace(func=otherwise)
            result = self._run(call, operands)
        return result

    def _run(self, call: Call, operands: Sequence[Operand]) -> object:
        result = call.run()
        self.origins.follow(call, operands, result)
        return result

    def _use(self, call: Call, operands: list[Operand], mode: TorchFunctionMode) -> object:
        """Run and record a call with a fixed operand. None means that it has not run."""
        if any(x.tensor.is_nested for x in operands) or not (self._transformed or untransformed()):
            return None
        is_data = any(x.is_data for x in operands)
        is_plain = all(x.is_parameter or not x.is_fixed for x in operands)
        if is_plain and (result := self._by_rule(call, is_data, True)) is not None:
            return result
        unusual = any(x.tensor.layout != torch.strided or x.tensor.is_complex() for x in operands)
        if unusual or self._transformed or not torch.is_grad_enabled():
            return None if is_plain else self._by_rule(call, is_data, True)
        if call.name in REWRITES:
            return REWRITES[call.name](call, operands, mode)
        with in_place_of(call):
            result = None if is_plain else self._by_rule(call, is_data, False)
            return self._followed(call, operands) if result is None else result

    def _followed(self, call: Call, operands: list[Operand]) -> object:
        if call.name in PRODUCTS and (product := product_of(call)):
            return self._product(call, operands, product)
        if call.name in _REPEATS:
            return self._repeated(call, operands[0])
        if call.name in ELEMENTWISE:
            return self._elementwise(call, operands)
        if call.name == _ATTENTION and len(call.args) > 2 and len(operands) == 4:
            query, key, _, mask = (x.tensor for x in operands)
            shape = (*query.shape[:-1], key.shape[-2])
            if query.shape[:-3] == key.shape[:-3] and query.ndim >= mask.ndim:
                call, operands = self._spread(call, operands, operands[3:], shape)
        return self._run(call, operands)

    def _named(self, x: Operand) -> Source | None:
        """The parameter or slice that a tensor is a view of."""
        if x.view is None or not x.is_fixed or not isinstance(x.view.source, str):
            return None
        return Source.of(x.view, self._stand_ins[x.view.source])

    def _computed(self, x: Tensor) -> Source:
        """A fixed tensor as a source of its own, with a node in the graph that marks this use."""
        name = f"computed tensor {next(self._numbers)}"
        return Source(name, tuple(x.shape), torch.ops.aten.alias(x), is_computed=True)

    def _record(self, use: Use, output: Tensor, is_data: bool) -> Tensor:
        self.origins.note(output, is_data, WeightView(len(self.uses), tuple(output.shape)))
        self.uses.append(use)
        use.reads_data = is_data
        return output

    def _by_rule(self, call: Call, is_data: bool, plain: bool) -> Tensor | None:
        """Make a call that a rule accepts. If `plain`, only the parameters themselves count."""
        operation = call.operation
        # torch.batch_norm, for one, takes its arguments in another order than the functional form.
        if (
            operation not in self._rules
            or getattr(functional, operation, call.func) is not call.func
        ):
            return None
        func = cast(Callable[..., Tensor], call.func)
        if (match := self._rules.match(operation, func, call.args, call.kwargs)) is None:
            return None
        sources = {}
        for role in ("weight", "bias") if match.has_plain_bias else ("weight",):
            x = match.call.arguments.get(role)
            if not isinstance(x, Tensor):
                continue
            operand = self.origins.of(x)
            if plain and not operand.is_parameter:
                continue
            own = self._named(operand)
            if own and own.in_order and own.shape == x.shape:
                sources[role] = own
            elif own and role == "weight" and operation == "linear":
                return None  # as a product, it can have its axes in any order
            elif own and role == "weight" and (reordered := _in_stored_order(match, own)):
                match, sources[role] = reordered, own
            elif operand.is_fixed and is_data and match.trusted:
                sources[role] = self._computed(x)
        if not sources:
            return None
        arguments, output = run_with(match, sources)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return None
        term, output = with_term(output)
        use = Use.of(match, sources, term, arguments)
        use.is_plain = all(source.tensor.is_leaf for source in use.sources)
        return self._record(use, output, is_data)

    def _product(self, call: Call, operands: list[Operand], product: Product) -> object:
        """Make a product. A term that it adds is a broadcast, and may become the layer's bias."""
        alpha, beta = (cast(float, call.kwargs.get(key, 1)) for key in ("alpha", "beta"))
        if call.in_place or not (alpha and beta):
            return self._run(call, operands)
        is_data, added = any(x.is_data for x in operands), None
        if product.term is not None and all(product.term is not x for x in product.factors):
            added = self._repeatable(self.origins.of(product.term), product.shape, is_data, True)
            call = call.replaced(product.term, added.tensor) if added else call
        call, match, weight = self._as_layer(call, product)
        if not (weight or added):
            return self._run(call, operands)
        (term, output), view = with_term(cast(Tensor, call.run())), None
        is_data |= bool(added and added.is_computed)
        self.origins.note(output, is_data)
        if match and weight:
            self._record(Use.of(match, {"weight": weight.scaled(alpha)}, term, {}), output, is_data)
            view = self.origins.of(output).view
        if added:
            self._broadcast(added.scaled(beta), term).follows = view
        return output

    def _as_layer(
        self, call: Call, product: Product
    ) -> tuple[Call, RuleMatch | None, Source | None]:
        """A product as a dense layer, whose weight is a view of a parameter if there is one."""
        factors = [self.origins.of(x) for x in product.factors]
        sources = [(side, own) for side in (1, 0) if (own := self._named(factors[side]))] or [
            (side, self._computed(factors[side].tensor))
            for side in (1, 0)
            if factors[side].is_fixed and factors[1 - side].is_data
        ]
        for side, weight in sources:
            x, places = product.factors[1 - side], weight.places
            copy = x.clone()  # the model may go on to change it in place
            places = torch.empty(weight.shape, device="meta") if places is None else places
            match = product.as_linear(side, places, weight.shape, copy, self._rules)
            if match and (match.trusted or not weight.is_computed):
                call = call.replaced(product.factors[side], weight.tensor)
                return call.replaced(x, copy) if x.is_contiguous() else call, match, weight
        return call, None, None

    def _elementwise(self, call: Call, operands: list[Operand]) -> object:
        fixed = [x for x in operands[call.in_place :] if x.is_fixed]
        is_data, before = any(x.is_data for x in operands), len(self.uses)
        if len(operands) == 1 or (not is_data and any(factor_of(call, x.tensor) for x in fixed)):
            return self._run(call, operands)
        shape = tuple(torch.broadcast_tensors(*(x.tensor.detach() for x in operands))[0].shape)
        view = last_output(call, operands, shape)
        call, operands = self._spread(call, operands, fixed, shape, view is not None)
        if view and len(self.uses) == before + 1:
            subtracted = call.name == "sub" and call.args[1] is self.uses[-1].term
            self.uses[-1].follows = view.scaled(-1 if subtracted else 1)
        return self._run(call, operands)

    def _repeatable(
        self, x: Operand, shape: tuple[int, ...], meets_data: bool, is_added: bool
    ) -> Source | None:
        """A tensor's source, if its broadcast is a use. It may be one that `is_added` to a use."""
        if not x.is_fixed or not x.tensor.numel():
            return None
        source = self._named(x)
        if source and source.in_order:
            if meets_data or is_added or math.prod(shape) > x.tensor.numel():
                return source
        elif _spans_rows(x.tensor, shape, self._rows, meets_data):
            return self._computed(x.tensor)
        return None

    def _spread(
        self,
        call: Call,
        operands: list[Operand],
        some: Iterable[Operand],
        shape: tuple[int, ...],
        is_added: bool = False,
    ) -> tuple[Call, list[Operand]]:
        """The call and its operands, with `some` of them broadcast to the `shape` beforehand."""
        is_data = any(x.is_data for x in operands)
        for x in (x for x in some if _may_get_axes(x.tensor, operands)):
            if source := self._repeatable(x, shape, is_data, is_added):
                wide = self._broadcast(source, source.tensor.expand(shape)).term
                self.origins.note(wide, is_data or source.is_computed)
                call = call.replaced(x.tensor, wide)
                operands = [self.origins.of(wide) if y.tensor is x.tensor else y for y in operands]
        return call, operands

    def _repeated(self, call: Call, x: Operand) -> object:
        """Make a call that repeats a tensor, which is a use if a new axis may be that of rows."""
        result = cast(Tensor, self._run(call, [x]))
        own = (1,) * (result.ndim - x.tensor.ndim) + tuple(x.tensor.shape)
        pairs = list(zip(own, result.shape, strict=True))
        if (1, self._rows) not in pairs or any(old not in (1, new) for old, new in pairs):
            return result
        source = self._named(x)
        source = source if source and source.in_order else self._computed(x.tensor)
        result = self._broadcast(source, source.tensor.expand(result.shape)).term
        if call.name in ("repeat", "tile"):
            result = result.clone(memory_format=torch.contiguous_format)
        self.origins.note(result, True)
        return result

    def _broadcast(self, source: Source, term: Tensor) -> Use:
        """Record a broadcast, whose gradient is that of a `term`."""
        arguments = source.tensor, tuple(term.shape)
        match = cast(RuleMatch, self._rules.match("broadcast", torch.broadcast_to, arguments, {}))
        self.uses.append(Use.of(match, {"weight": source}, term, {}))
        return self.uses[-1]
