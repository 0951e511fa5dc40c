"""A function of some rows as a short graph of torch's operations. One row has time for few."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

_RESHAPES = {"view", "select", "unsqueeze", "squeeze", "transpose", "detach", "alias", "cat"}
# These take their arguments as torch's own functions do, which cost less to call.
_BOUND = {"add", "sub", "mul", "div", "pow", "sqrt", "exp", "log1p", "relu", "lt", "eq"}
_BOUND |= {"sum", "amax", "mm", "addmm", "cat"}


def _by_inverse(a: Tensor, b: Tensor, **options: Any) -> Any:
    """A triangular solve as a product, which ONNX has. The inverse is then computed only once."""
    if isinstance(b.shape[-1], int):
        return NotImplemented
    return torch.linalg.solve_triangular(a, torch.eye(len(a)).to(a), **options) @ b


def _name(node: fx.Node) -> str:
    return getattr(node.target, "_opname", "")


def _sizes(node: fx.Node) -> list[str]:
    return [str(size) for size in node.meta["val"].shape]


def _origin(node: fx.Node) -> fx.Node:
    """The earliest node that differs from this one only in axes of length 1."""
    operands = [own for own in node.all_input_nodes if isinstance(own.meta.get("val"), Tensor)]
    if _name(node) not in _RESHAPES or len(operands) != 1 or _name(operands[0]) == "expand":
        return node
    own, theirs = ([size for size in _sizes(x) if size != "1"] for x in (node, operands[0]))
    swaps = _name(node) == "transpose" and "1" not in (_sizes(node)[k] for k in node.args[1:])  # type: ignore[index]
    return _origin(operands[0]) if own == theirs and not swaps else node


def traced(function: Callable[..., object], inputs: Mapping[str, Tensor]) -> fx.GraphModule:
    """The `function` of any number of rows, with all that depends on no input computed now."""
    from torch._decomp import core_aten_decompositions  # these take a second to import
    from torch.fx.experimental.proxy_tensor import make_fx

    def of_rows(*arrays: Tensor) -> object:
        # Only the first axis may differ later, and these two refuse anything else.
        shapes = [(arrays[0].shape[0], *x.shape[1:]) for x in inputs.values()]
        return function(
            *(x.expand(shape).reshape(shape) for x, shape in zip(arrays, shapes, strict=True))
        )

    # Exporters know no operation of a backward pass.
    table = {op: own for op, own in core_aten_decompositions().items() if "backward" in str(op)}
    table[torch.ops.aten.linalg_solve_triangular.default] = _by_inverse
    found: fx.GraphModule = make_fx(of_rows, table, "symbolic", _allow_non_fake_inputs=True)(
        *inputs.values()
    )
    graph, known, root = fx.Graph(), dict[fx.Node, Any](), nn.Module()
    nodes, names, run = dict[fx.Node, fx.Node](), iter(inputs), fx.Interpreter(found)

    def argument(node: fx.Node) -> Any:
        if node not in nodes and isinstance(value := known[node], Tensor):
            root.register_buffer(name := f"constant_{len(nodes)}", value.detach().clone())
            nodes[node] = graph.get_attr(name)
        return nodes[node] if node in nodes else known[node]

    found.graph.eliminate_dead_code()
    for node in found.graph.nodes:
        is_fixed = all(own in known for own in node.all_input_nodes)
        if node.op == "placeholder":
            nodes[node] = graph.placeholder(next(names))
        elif node.op == "output":
            graph.output(tuple(map(argument, node.all_input_nodes)))
        elif is_fixed:
            run.env = known
            known[node] = run.run_node(node)
        elif (origin := _origin(node)) is not node and _sizes(origin) == _sizes(node):
            nodes[node] = nodes[origin]
        elif origin is not node and sum(not size.isdigit() for size in _sizes(node)) == 1:
            shape = [int(size) if size.isdigit() else -1 for size in _sizes(node)]
            nodes[node] = graph.call_method("view", (nodes[origin], shape))
        else:
            target = getattr(torch, _name(node)) if _name(node) in _BOUND else node.target
            given = fx.map_arg((node.args, node.kwargs), argument)
            nodes[node] = graph.create_node(node.op, target, *given)
    (module := fx.GraphModule(root, graph)).graph.eliminate_dead_code()
    module.recompile()
    return module.eval()
