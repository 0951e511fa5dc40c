"""A function of some rows as a short graph of torch's operations. One row has time for few."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from bnn_adapters.torch.exportable import rewrites
from bnncore.errors import InvalidValueError

_RESHAPES = {"view", "select", "unsqueeze", "squeeze", "transpose", "detach", "alias"}
_RESHAPES |= {"cat", "slice"}  # of one operand, and if the sizes stay
# These take their arguments as torch's own functions do, which cost less to call.
_BOUND = {"add", "sub", "mul", "div", "pow", "sqrt", "exp", "log1p", "relu", "lt", "eq"}
_BOUND |= {"sum", "amax", "mm", "addmm", "cat"}


def _name(node: fx.Node) -> str:
    return getattr(node.target, "_opname", "")


def _sizes(node: fx.Node) -> list[str]:
    return [str(size) for size in node.meta["val"].shape]


def _origin(node: fx.Node) -> fx.Node:
    """The earliest node that differs from this one only in axes of length 1."""
    operands = [own for own in node.all_input_nodes if isinstance(own.meta.get("val"), Tensor)]
    if _name(node) not in _RESHAPES or len(operands) != 1:
        return node
    own, theirs = ([size for size in _sizes(x) if size != "1"] for x in (node, operands[0]))
    swaps = _name(node) == "transpose" and "1" not in (_sizes(node)[k] for k in node.args[1:])  # type: ignore[index]
    return _origin(operands[0]) if own == theirs and not swaps else node


def refusal(cause: str) -> InvalidValueError:
    return InvalidValueError(f"to_module cannot serve this posterior: {cause}. Use its predict.")


def _require_any_rows(x: Any) -> None:
    """Test what the tracer has assumed of the rows of its input `x`, but to pick a convolution."""
    rows, guards = x.shape[0].node._expr, x.fake_mode.shape_env.guards
    for guard in (own for own in guards if getattr(own.sloc.framework_loc, "name", "") != "conv"):
        if any(str(guard.expr.subs(rows, count)) == "False" for count in (2, 3, 2**20 + 1)):
            raise refusal(
                "its code depends on the number of rows. Write x.shape[0] for len(x), and take out "
                "any loop over the rows or test of their number"
            )


def _like(x: Tensor, like: Tensor) -> Tensor:
    """A copy of `x`, by an operation that fails unless its rows have the shape of `like`'s."""
    x = x if like.ndim > 1 else x.expand(x.shape[0])  # cat overlooks an empty vector
    return torch.cat([x, x.new_empty(0, *like.shape[1:])])


def traced(function: Callable[..., object], inputs: Mapping[str, Tensor]) -> fx.GraphModule:
    """The `function` of any number of rows, with all that depends on no input computed now."""
    from torch.fx.experimental.proxy_tensor import make_fx  # it takes a second to import

    def of_rows(*arrays: Tensor) -> object:
        return function(*map(_like, arrays, inputs.values()))

    found: fx.GraphModule = make_fx(of_rows, rewrites(), "symbolic", _allow_non_fake_inputs=True)(
        *inputs.values()
    )
    _require_any_rows(next(iter(found.graph.nodes)).meta["val"])
    graph, known, root = fx.Graph(), dict[fx.Node, Any](), nn.Module()
    run, given = fx.Interpreter(found), [graph.placeholder(name) for name in inputs]
    # The trace has lost what a gradient would need, such as where the model stops one.
    nodes = {
        k: graph.call_method("detach", (x,)) for k, x in zip(found.graph.nodes, given, strict=False)
    }

    def argument(node: fx.Node) -> Any:
        if node not in nodes and isinstance(value := known[node], Tensor):
            root.register_buffer(name := f"constant_{len(nodes)}", value.detach().clone())
            nodes[node] = graph.get_attr(name)
        return nodes[node] if node in nodes else known[node]

    def setting(name: str, value: Any) -> Any:
        """A device or a floating dtype is read from a buffer, so that it follows ``module.to``."""
        if name == "device" and value == device:
            dtype = torch.float32
        elif name == "dtype" and getattr(value, "is_floating_point", False):
            dtype = value
        else:
            return value
        like = str(dtype).replace("torch.", "like_")
        root.register_buffer(like, torch.empty(0, dtype=dtype, device=device))
        return graph.call_function(getattr, (graph.get_attr(like), name))

    device = next(iter(inputs.values())).device
    found.graph.eliminate_dead_code()
    for node in list(found.graph.nodes)[len(inputs) :]:
        is_fixed = all(own in known for own in node.all_input_nodes)
        if node.op == "output":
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
            args, kwargs = fx.map_arg((node.args, node.kwargs), argument)
            kwargs = {name: setting(name, value) for name, value in kwargs.items()}
            nodes[node] = graph.create_node(node.op, target, args, kwargs)
    (module := fx.GraphModule(root, graph)).graph.eliminate_dead_code()
    module.recompile()
    return module.eval()
