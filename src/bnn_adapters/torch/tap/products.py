"""A product of two tensors, however it is written, as the operation ``linear``."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from torch import Tensor
from torch.nn import functional

from bnn_adapters.torch.tap.calls import Call
from bnncore.rules.base import WeightLayout
from bnncore.rules.book import RuleBook, RuleMatch

_WITH_TERM = {"addmm", "addmv", "baddbmm"}
PRODUCTS = {"matmul", "rmatmul", "linalg_matmul", "mm", "bmm", "mv", "dot", "inner"}
PRODUCTS |= {"linear", "tensordot", "einsum", *_WITH_TERM}

Labels = Sequence[Hashable]


class Product(NamedTuple):
    """Two `factors` with a label for each axis as in ``einsum``, and a `term` that is added."""

    factors: Sequence[Tensor]
    labels: Sequence[Labels]
    output: Labels
    term: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        sizes = self._sizes(0) | self._sizes(1)
        return tuple(sizes.get(label, 1) for label in self.output)

    def _sizes(self, side: int) -> dict[Hashable, int]:
        """A factor's lengths, where they are not 1."""
        pairs = zip(self.labels[side], self.factors[side].shape, strict=True)
        return {label: size for label, size in pairs if size != 1}

    def as_linear(
        self, side: int, places: Tensor, shape: tuple[int, ...], x: Tensor, rules: RuleBook
    ) -> RuleMatch | None:
        """The product as a dense layer on `x`, which equals the other factor, if it is one.

        The factor on this `side` is its weight: an array of this `shape`, whose entries it holds
        at these `places`.
        """
        own, others = self._sizes(side), self._sizes(1 - side)
        labels, x_labels = self.labels[side], self.labels[1 - side]
        if any(
            (label in self.output) == (label in own and label in others) for label in own | others
        ):
            return None  # an axis is summed on one side alone, or each side has a batch of matrices
        stored = sorted(own, key=lambda label: -places.stride(labels.index(label)))
        outer = [label for label in stored if label in self.output]
        inner = [label for label in stored if label not in self.output]

        def arranged(x: Tensor, labels: Labels, first: Labels) -> Tensor:
            order = [labels.index(label) for label in (*first, *inner) if label in labels]
            x = x.permute([*(axis for axis in range(x.ndim) if axis not in order), *order])
            return x.flatten(-len(inner)) if inner else x[..., None]

        weight = arranged(self.factors[side].detach(), labels, outer)
        operands = arranged(x, x_labels, self.output), weight.reshape(-1, weight.shape[-1])
        match = rules.match("linear", functional.linear, operands, {})
        if match is None or match.layout.kind != "matrix":
            return None
        sizes = [(label in outer, own[label]) for label in stored]
        axes = tuple(self.output.index(label) for label in outer)
        layout = replace(WeightLayout.of_product(shape, sizes), feature_axes=axes)
        return replace(match, layout=layout)


def _matmul(a: int, b: int) -> tuple[Labels, Labels, Labels]:
    """The labels of a matrix product of factors with so many axes."""
    rows, columns = ["rows"] * (a > 1), ["columns"] * (b > 1)
    left, right = [*range(2 - a, 0), *rows, "sum"], [*range(2 - b, 0), "sum", *columns]
    return left, right, [*range(2 - max(a, b), 0), *rows, *columns]


def _tensordot(a: int, b: int, dims: object) -> tuple[Labels, Labels, Labels]:
    dims = dims.squeeze().tolist() if isinstance(dims, Tensor) else dims
    pair = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    own, other = ([x] if isinstance(x, int) else x for x in cast(Sequence[Sequence[int]], pair))
    summed = {k % b: j % a for j, k in zip(own, other, strict=True)}
    left, right = [*range(a)], [summed.get(k, a + k) for k in range(b)]
    return left, right, [label for label in (*left, *right) if label not in summed.values()]


def _einsum(a: int, b: int, equation: str) -> tuple[Labels, Labels, Labels]:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(terms.split(","), (a, b), strict=True))
    counts = [ndim - len(term.replace("...", "")) for term, ndim in pairs]
    once = sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)

    def labels(term: str, count: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *range(-count if dots else 0, 0), *after]

    left, right = (labels(term, count) for (term, _), count in zip(pairs, counts, strict=True))
    return left, right, labels(result if arrow else "".join(["...", *once]), max(counts))


def product_of(call: Call) -> Product | None:
    """Describe one of the `PRODUCTS`. It is None if the factors are not two positional tensors."""
    name, tensors, term = call.name, call._replace(kwargs={}).operands(), None
    if name in _WITH_TERM and tensors:
        term = tensors.pop(0)
    elif name == "linear":
        term = tensors.pop() if len(tensors) == 3 else cast(Tensor | None, call.kwargs.get("bias"))
    if len(tensors) != 2 or tensors[0] is tensors[1] or not all(x.ndim for x in tensors):
        return None
    factors = tensors[::-1] if name == "rmatmul" else tensors
    a, b = (x.ndim for x in factors)
    try:
        if name == "einsum":
            *labels, output = _einsum(a, b, cast(str, call.args[0]))
        elif name in ("tensordot", "linear", "inner"):
            given = call.args[2] if call.args[2:] else call.kwargs.get("dims", 2)
            *labels, output = _tensordot(a, b, given if name == "tensordot" else (-1, -1))
        else:
            *labels, output = _matmul(a, b)
    except (TypeError, ValueError):  # torch will say what is wrong with the call
        return None
    if any(not x.ndim == len(own) == len(set(own)) for x, own in zip(factors, labels, strict=True)):
        return None
    return Product(factors, labels, output, term)
