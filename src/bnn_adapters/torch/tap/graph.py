"""Reading the autograd graph, and taking gradients through it."""

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from bnn_adapters.torch.inputs import DEVICE_ERRORS
from bnn_adapters.torch.primitives import fixed_draws, untransformed, widened
from bnncore.networks.checks import GradientCheck

# Nodes that may move values by an index, or whose insides cannot be seen.
_MAY_REORDER = re.compile(
    "Index|Gather|Scatter|Take|Put|Sort|Topk|MaskedSelect|Pack|Embedding|Sparse|GridSampler"
    "|(Min|Max|Amin|Amax|Minimum|Maximum|Median|Kthvalue|Where)Backward"
    "|CppFunction|CppNode|DifferentiableGraph"
)
_IGNORE_LOOPS = (
    "ignore",
    re.compile("There is a performance drop|`torch.jit.script`"),
    Warning,
    None,
    0,
)


class Graph:
    """The nodes that some tensors were computed through, as far back as the tensors in `stops`."""

    def __init__(self, *tensors: Tensor, stops: Iterable[Tensor] = ()) -> None:
        self._tensors = tensors
        self._nodes: set[Node] = set()
        pending, last = [x.grad_fn for x in tensors], {x.grad_fn for x in stops}
        while pending:
            node = pending.pop()
            if node is not None and node not in self._nodes:
                self._nodes.add(node)
                pending += [] if node in last else [after for after, _ in node.next_functions]

    def __contains__(self, x: Tensor) -> bool:
        return x.grad_fn in self._nodes

    def readers(self) -> Counter[Node | None]:
        """How often the results of each node are read."""
        edges = (after for node in self._nodes for after, _ in node.next_functions)
        return Counter(after for after in edges if after is not None)

    def reached(self, leaves: Mapping[str, Tensor]) -> set[str]:
        """The names of those leaves that the graph leads to."""
        return _among(leaves, self._nodes) | {
            name for name, leaf in leaves.items() if any(leaf is x for x in self._tensors)
        }

    def given_to_functions(self, leaves: Mapping[str, Tensor]) -> set[str]:
        """The names of those leaves that are arguments of an ``autograd.Function``."""
        functions = [node for node in self._nodes if isinstance(node, BackwardCFunction)]
        return _among(leaves, (after for node in functions for after, _ in node.next_functions))

    def may_reorder(self) -> bool:
        """Whether the graph may move values to places that depend on the data."""
        return any(
            isinstance(node, BackwardCFunction) or _MAY_REORDER.search(node.name())
            for node in self._nodes
        )


def _among(leaves: Mapping[str, Tensor], nodes: Iterable[Node | None]) -> set[str]:
    found = {id(getattr(node, "variable", None)) for node in nodes}
    return {name for name, leaf in leaves.items() if id(leaf) in found}


@contextlib.contextmanager
def quiet_loops() -> Iterator[None]:
    """Where torch has no batched formula it loops, and would ask the user to report that.

    Its forward mode also warns of its own use of TorchScript.
    ``catch_warnings`` is not safe among threads, and would repeat the model's own warnings.
    """
    filters = cast("list[object]", warnings.filters)
    filters.insert(0, _IGNORE_LOOPS)
    try:
        yield
    finally:
        filters.remove(_IGNORE_LOOPS)


def _stacked(passes: Sequence[Tensor], features: Sequence[int]) -> Tensor:
    """Gradients on a new first axis, of which all axes but the `features` merge without a copy.

    Where the features are not innermost in memory, they become outermost. That moves long runs of
    entries, and is several times as fast as making them innermost.
    """
    first = passes[0]
    if not features or first.stride(features[-1]) == 1 or not untransformed():
        return torch.stack(list(passes)) if len(passes) > 1 else first[None]
    own, front = tuple(axis % first.ndim for axis in features), tuple(range(len(features)))
    whole = torch.stack([g.movedim(own, front) for g in passes], dim=len(own))
    return whole.movedim(front, tuple(axis + 1 for axis in own))


def _at_once(
    outputs: list[Tensor], variables: list[Tensor], directions: list[Tensor], differentiable: bool
) -> Sequence[Tensor] | None:
    """The gradients of one batched pass. None if a backward formula does not take a batch.

    ``is_grads_batched`` would end the process if a hook or a function read a gradient's ``data``.
    """

    def backward(*own: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(
            outputs,
            variables,
            own,
            retain_graph=True,
            create_graph=differentiable,
            materialize_grads=True,
        )

    try:
        with quiet_loops():
            return torch.vmap(backward)(*directions)
    except DEVICE_ERRORS:
        raise
    except RuntimeError:
        return None


def _in_turn(
    outputs: Tensor,
    variables: list[Tensor],
    directions: Tensor,
    differentiable: bool,
    feature_axes: Sequence[Sequence[int]],
) -> Sequence[Tensor | None]:
    """The gradients of one pass for each direction."""
    along: Sequence[Tensor | None] = directions.unbind()
    # A first pass that is given a direction imports SymPy, which takes longer than a small fit.
    if outputs.numel() <= 2**12 and len(along) == 1:
        with torch.enable_grad():
            outputs, along = (outputs * directions[0]).sum(), [None]
    passes = [
        torch.autograd.grad(
            outputs,
            variables,
            direction,
            retain_graph=True,
            create_graph=differentiable,
            allow_unused=True,
        )
        for direction in along
    ]
    features = [*feature_axes, *[()] * (len(variables) - len(feature_axes))]
    return [
        None if column[0] is None else _stacked([g.to_dense() for g in column], axes)
        for column, axes in zip(zip(*passes, strict=True), features, strict=True)
    ]


def gradients(
    outputs: Tensor,
    variables: list[Tensor],
    directions: Tensor,
    differentiable: bool,
    feature_axes: Sequence[Sequence[int]] = (),
    batched: bool = False,
) -> list[Tensor]:
    """For `directions` ``(n, k, ...)``, each variable's ``k`` gradients on a new first axis.

    The `feature_axes` of the first variables change only how their results lie in memory. A
    `batched` pass is quicker for a small graph, but holds ``k`` of each gradient on the way, and
    hands any hook a tensor that is of no use after the pass.
    """
    directions = directions.to(outputs.dtype).transpose(0, 1)
    found: Sequence[Tensor | None] | None = None
    if not variables or not outputs.requires_grad:
        found = [None] * len(variables)
    elif batched:
        found = _at_once([outputs], variables, [directions], differentiable)
    if found is None:
        found = _in_turn(outputs, variables, directions, differentiable, feature_axes)
    pairs = zip(variables, found, strict=True)
    return [x.new_zeros(len(directions), *x.shape) if g is None else g for x, g in pairs]


def _are_linear(
    outputs: list[Tensor], variables: list[Tensor], directions: list[Tensor], found: list[Tensor]
) -> bool:
    """Whether a random mix of batched gradients is that of a plain pass along the same mix.

    Some of torch's batched formulas are wrong and raise nothing, as that of ``cdist`` is.
    """

    def mix(x: Tensor) -> Tensor:  # check.mix would make a temporary as large as the Jacobian
        x = widened(x)
        return torch.einsum("m,m...->...", check.weights[0].to(x), x)

    with torch.no_grad():
        sizes = torch.stack([widened(x).reshape(len(x), -1).norm(dim=1) for x in directions]).sum(0)
        check = GradientCheck.of(sizes[None], fixed_draws(1, len(sizes)).to(sizes), 0.0)
        along = [mix(x).to(x.dtype) for x in directions]
        wanted = torch.autograd.grad(
            outputs, variables, along, retain_graph=True, materialize_grads=True
        )
        slack = max(torch.finfo(x.dtype).eps for x in (*outputs, *variables)) ** 0.5
        pairs = zip(found, (widened(x.to_dense()) for x in wanted), strict=True)
        return all((mix(own) - x).norm() <= slack * x.norm() for own, x in pairs)


def stacked_gradients(
    outputs: list[Tensor], variables: list[Tensor], directions: list[Tensor], differentiable: bool
) -> list[Tensor]:
    """For ``m`` directions ``(m, ...)`` at each output, each variable's ``m`` gradients."""
    directions = [own.to(x.dtype) for own, x in zip(directions, outputs, strict=True)]
    found = list(_at_once(outputs, variables, directions, differentiable) or ())
    if found and _are_linear(outputs, variables, directions, found):
        return found
    with torch.enable_grad():
        flat = torch.cat([x.flatten() for x in outputs])[None]
    stacked = torch.cat([x.reshape(len(x), -1) for x in directions], dim=1)
    return gradients(flat, variables, stacked[None], differentiable)
