"""Finding the layers in a traced function, however their products are written."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bnn_adapters.jax.tap.graph import Graph, Node, Value
from bnn_adapters.jax.tap.operations import as_product
from bnn_adapters.jax.tap.products import Product, Weight, as_call, product_output
from bnn_adapters.jax.tap.views import SUMS, LeafView, moved, onward
from bnncore.networks.last_layers import Lineage
from bnncore.rules.base import WeightLayout
from bnncore.rules.book import RuleMatch

_PICKS = ("gather", "dynamic_slice", "select_n")
_SIDE_BY_SIDE = ("concatenate", "stack", "select_n", "dynamic_update_slice", "scatter", "pad")


class Layer(NamedTuple):
    """A weight that only its `products` use, and the bias that only they have.

    They all take it for the matrix that is `stored`, or some take it for its transpose.
    """

    weight: Weight
    bias: Weight | None
    stored: WeightLayout
    products: list[Product]

    @property
    def ways(self) -> list[list[Product]]:
        """The products by the way in which they use it. Those of one way count as one product."""
        alike = defaultdict(list)
        for product in self.products:
            alike[product.stored, type(product.match.rule).jacobian].append(product)
        return list(alike.values())

    @property
    def positions(self) -> int:
        """How often one of its matrices is used for a row."""
        repeats = (math.prod(scan.params["length"] for scan in p.scans) for p in self.products)
        total = sum(n * p.positions for n, p in zip(repeats, self.products, strict=True))
        return int(total // (self.weight.stack.params["length"] if self.weight.stack else 1))

    @property
    def untrusted_rule(self) -> RuleMatch | None:
        """One of its calls whose rule is not built in."""
        return next((p.match for p in self.products if not p.match.trusted), None)


class Survey:
    """How a graph uses those of its `leaves` that are `free`. The other inputs are the data."""

    def __init__(
        self, graph: Graph, leaves: Mapping[str, jax.Array], free: Collection[str]
    ) -> None:
        self._graph = graph
        # For each value that does not depend on the data, the free leaves that it depends on.
        self._sources: dict[Value, frozenset[str]] = {}
        self._picked: dict[Value, frozenset[str]] = {}  # the same for entries that data select
        self._weights: dict[Value, Weight] = {}
        self._known: dict[Value, jax.Array | None] = {}
        self._aliases: dict[Value, Value] = {}
        self._uses: dict[str, list[Node | None]] = defaultdict(list)
        self._products: dict[str, list[Product]] = defaultdict(list)
        # The products of the data with anything made of leaves, in the order in which they run.
        self._with_data: list[tuple[frozenset[str], Value]] = []
        self._differentiates = False
        self.numbers: list[float] = []
        """The values that were read. All else that it finds follows from the graph alone."""
        for (name, leaf), value in zip(leaves.items(), graph.inputs, strict=False):
            self._known[value], self._sources[value] = leaf, frozenset({name} & set(free))
            if name in free:
                self._weights[value] = Weight(name, value.shape, LeafView.of(value.shape))
        self._visit(graph, (), True)

    def _source(self, value: Value) -> frozenset[str] | None:
        return frozenset() if value.constant is not None else self._sources.get(value)

    def _evaluate(self, value: Value) -> jax.Array | None:
        """Compute a value that does not depend on the data; None if it changes in a scan."""
        value = self._aliases.get(value, value)
        if value not in self._known:
            self._known[value] = value.constant
            if node := value.maker:
                inputs = [x for x in map(self._evaluate, node.inputs) if x is not None]
                if len(inputs) == len(node.inputs):
                    self._known |= dict(zip(node.outputs, node.bind(inputs), strict=True))
        return self._known[value]

    def _number(self, value: Value) -> float | None:
        if math.prod(value.shape) != 1 or self._source(value) is None:
            return None
        with jax.ensure_compile_time_eval():
            found = self._evaluate(value)
            if found is None or isinstance(found, jax.core.Tracer):
                return None
            self.numbers.append(float(jnp.reshape(found, ())))
            return self.numbers[-1]

    def _visit(self, graph: Graph, scans: tuple[Node, ...], exposable: bool) -> None:
        products = []
        for node in graph.nodes:
            self._trace_sources(node)
            read = [value for value in node.inputs if value in self._weights]
            # Of two leaves in one operation, the one with more axes is the weight.
            read.sort(key=lambda x: (-len(self._weights[x].shape), x is node.inputs[0]))
            if node.live and exposable and (found := as_call(node, self._weights)):
                products.append(found)
            elif node.bodies:
                read = self._enter(node, scans, exposable)
            elif read:
                weight = self._weights[read[0]]
                if view := moved(node, read[0], weight.view, self._number):
                    self._weights[node.outputs[0]], read = weight._replace(view=view), read[1:]
                elif node.live and exposable:
                    found = as_product(node, read[0], weight, graph.rules)
                    products += [found] if found else []
            for value in read if node.live else ():
                self._uses[self._weights[value].name].append(node)
        for value in (value for value in graph.outputs if value in self._weights):
            self._uses[self._weights[value].name].append(None)
        taken: set[Node] = set()
        for product in reversed(products):  # of several products in one sum, the last has the bias
            self._products[product.weight.name].insert(0, product)
            product.scans = scans
            if not (product.bias or product.is_lookup or product.stored.kind == "other"):
                self._find_bias(product, taken)

    def _trace_sources(self, node: Node) -> None:
        sources = [self._source(value) for value in node.inputs]
        leaves = frozenset[str]().union(*filter(None, sources))
        self._differentiates |= node.backward
        if None not in sources:
            own = frozenset() if node.name == "stop_gradient" else leaves
            self._sources |= dict.fromkeys(node.outputs, own)
            return
        picked = frozenset[str]().union(*(self._picked.get(value, ()) for value in node.inputs))
        if (leaves or picked) and not node.backward and (output := product_output(node)):
            self._with_data.append((leaves or picked, output))
        elif node.name in _PICKS or len(node.inputs) == 1:
            self._picked |= dict.fromkeys(node.outputs, leaves | picked)

    def _enter(self, node: Node, scans: tuple[Node, ...], exposable: bool) -> list[Value]:
        """Visit a node's bodies, and give the weights that it uses out of their sight."""
        is_scan, followed = node.name == "scan", set()
        fixed, carried = node.scan_counts if is_scan else (0, 0)
        for body in node.bodies:
            # A branch's index and a loop's condition come first, and are not the body's.
            pairs = zip(
                node.inputs[len(node.inputs) - len(body.inputs) :], body.inputs, strict=False
            )
            for k, (outer, inner) in enumerate(pairs):
                source, is_carry = self._source(outer), is_scan and 0 <= k - fixed < carried
                if source is None or is_carry:
                    continue
                self._sources[inner], weight = source, self._weights.get(outer)
                if is_scan and k < fixed:
                    self._aliases[inner] = outer
                elif weight is not None:
                    weight = _sliced(weight, node) if is_scan else None
                if weight is not None:
                    self._weights[inner] = weight
                    followed.add(k)
            if node.live:
                self._visit(body, (*scans, node), exposable and is_scan)
        return [x for k, x in enumerate(node.inputs) if x in self._weights and k not in followed]

    def _find_bias(self, product: Product, taken: set[Node]) -> None:
        for node, other, view in onward(product.output, product.output_view(0), self._number):
            bias = self._weights.get(other) if node.name in SUMS else None
            if bias is None or node in taken:
                continue
            if (
                bias.view.spread(node.outputs[0].shape).axes == view.axes
                and math.prod(bias.shape) == product.features
                and bias.stack is product.weight.stack
            ):
                sign = -1 if node.name == "sub" and other is node.inputs[1] else 1
                product.bias = bias, sign * bias.view.scale / view.scale
                taken.add(node)
                return

    def layers(self) -> dict[str, Layer]:
        """The layers, by the name of their weight."""
        layers = {}
        for name, products in self._products.items():
            stored, *others = sorted({p.stored for p in products}, key=lambda own: own.kind)
            if (
                len(self._uses[name]) != len(products)
                or len({p.weight.stack is None for p in products}) > 1
                or not all(other.is_transpose_of(stored) for other in others)
            ):
                continue
            biases = [product.bias[0] for product in products if product.bias and not others]
            own = {bias.name for bias in biases}
            shared = len(own) == 1 and len(self._uses[own.pop()]) == len(biases) == len(products)
            layers[name] = Layer(
                products[0].weight, biases[0] if shared else None, stored, products
            )
        return layers

    def last_layers(self) -> set[str]:
        """The leaves in the products that are the last for some output, with their biases."""
        calls = list(self._with_data)
        numbers = {output: number for number, (_, output) in enumerate(calls)}

        def follow(graph: Graph, given: Lineage) -> Lineage:
            known = dict.fromkeys(graph.inputs, given)
            for node in (node for node in graph.nodes if node.live):
                operands = [known.get(x, Lineage()) for x in node.inputs]
                if joins := node.name in _SIDE_BY_SIDE and self._source(node.outputs[0]) is None:
                    for x in filter(self._source, node.inputs):  # a leaf may be an output by itself
                        operands.append(Lineage().through(len(calls)))
                        calls.append((self._sources[x], x))
                own = Lineage.of(operands, joins)
                own = Lineage.of([own, Lineage.of([follow(b, own) for b in node.bodies], True)])
                for x in node.outputs:
                    if x.dtype is not None and jnp.issubdtype(x.dtype, jnp.inexact):
                        known[x] = own.through(numbers[x]) if x in numbers else own
            return Lineage.of([known.get(x, Lineage()) for x in graph.outputs], True)

        found, leaves = follow(self._graph, Lineage()).last_of(calls), set[str]()
        if self._differentiates:  # a derivative needs the last weight, but not its product
            found = [call for call in self._with_data if any(self._uses[k] for k in call[0])][-1:]
        for weights, output in found:
            steps = onward(output, LeafView.of(output.shape, 0), self._number)
            sums = (other for node, other, _ in steps if node.name in SUMS)
            added = (self._source(other) or self._picked.get(other) for other in sums)
            leaves |= {*weights, *next(filter(None, added), ())}
        return leaves

    def is_output(self, layer: Layer) -> bool:
        """Whether the graph's output is the layer's own, with the features on the last axis."""
        (product, *more), result = layer.products, self._graph.outputs[0]
        value, view = product.output, product.output_view(product.features)
        if steps := list(onward(value, view, self._number)):
            value, view = steps[-1][0].outputs[0], steps[-1][2]
        size = math.prod(result.shape)
        return (
            not (more or product.scans)
            and product.match.is_dense_layer
            and value is result
            and view == LeafView.of(result.shape)
            and product.features == (result.shape[-1] if len(result.shape) > 1 else size)
        )


def _sliced(weight: Weight, scan: Node) -> Weight | None:
    """The slice that a scan's body gets of a leaf whose first axis the scan runs along."""
    if weight.stack is not None or weight.shape[:1] != (scan.params["length"],):
        return None
    if weight.view.axes[0] != LeafView.of(weight.shape).axes[0]:
        return None
    view = weight.view._replace(axes=weight.view.axes[1:])
    return Weight(weight.name, weight.shape[1:], view, scan)
