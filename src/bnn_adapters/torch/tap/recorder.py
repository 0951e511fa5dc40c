"""Watching a forward pass.

The functional calls are intercepted, not the modules. So a weight is seen wherever it is used, a
subclass that computes something else is not mistaken for its parent, and nothing is attached to
the model. An intercepted call gets a stand-in for its parameter, which shares the memory: whatever
the graph still reaches of the parameter itself was used in some other way.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.inputs import named_tensors, tensors_in
from bnn_adapters.torch.primitives import untransformed, widened
from bnn_adapters.torch.tap.calls import Call
from bnn_adapters.torch.tap.graph import Graph
from bnn_adapters.torch.tap.matcher import Matcher
from bnn_adapters.torch.tap.trail import Trail
from bnn_adapters.torch.tap.uses import Use
from bnn_adapters.torch.tap.views import WeightView
from bnncore.rules.book import RuleBook

_READS_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains")
}
_SIMPLE = re.compile(
    "linear|matmul|conv[123]d|(adaptive_)?(max|avg)_pool[123]d|(batch|layer|group)_norm|dropout.*"
    "|(leaky_)?relu|elu|gelu|silu|tanh|sigmoid|softplus|r?(add|sub|mul|div)|mean|cat"
    "|(un)?flatten|(un)?squeeze|view|reshape|contiguous|to|len|size|dim|shape|ndim|dtype|device"
)
_DERIVATIVES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_TAKE_FLOATS = {
    *(functional.linear, functional.conv1d, functional.conv2d, functional.batch_norm),
    *(functional.conv3d, *(getattr(functional, f"conv_transpose{axes}d") for axes in (1, 2, 3))),
    *(functional.group_norm, functional.instance_norm, functional.layer_norm, functional.rms_norm),
}


def _with_float_input(
    args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Sequence[object], Mapping[str, object]]:
    """A layer's arguments, in which a table of integers has the dtype of the layer's weight."""
    x = args[0] if args else kwargs.get("input")
    if not isinstance(x, Tensor) or x.is_floating_point() or x.is_complex():
        return args, kwargs
    weights = (w for w in tensors_in([args, kwargs]) if w.is_floating_point() or w.is_complex())
    x = x.to(next(weights, x).dtype)
    return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, "input": x})


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Written out, since the kernel's higher derivatives take its mean and variance as constant."""
    x, axes = widened(input), tuple(range(-len(normalized_shape), 0))
    x = x - x.mean(axes, keepdim=True)
    x = x * (x.square().mean(axes, keepdim=True) + eps).rsqrt()
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).to(input.dtype)


class InnerDerivative(BaseException):
    """Ends a pass in which the model takes a derivative that the recorder was not ready for.

    It goes through intercepted calls to the weights in `names`, and so uses them a second time,
    out of sight. This is not an `Exception`, so that the model cannot catch it by accident.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.names = names


class Recorder(TorchFunctionMode):
    """While it is active, `uses` collects the calls that use the `watched` parameters.

    A call counts only if one of the `rules` accepts it. The `trail` is that of the model, which
    gets these `arguments`. `differentiates` says that it is known to take derivatives itself.
    """

    def __init__(
        self,
        trail: Trail,
        arguments: object,
        chosen: Mapping[str, Tensor],
        watched: Collection[str],
        rows: int,
        differentiates: bool,
        rules: RuleBook | None = None,
    ) -> None:
        super().__init__()
        self._differentiates, self._watched = differentiates, {n: chosen[n] for n in watched}
        self._names, self._rows = {id(p): name for name, p in chosen.items()}, rows
        self.transformed = not untransformed()  # inside torch.func or vmap, no leaf can be made
        self.stand_ins = {name: chosen[name].detach() for name in watched}
        for stand_in in () if self.transformed else self.stand_ins.values():
            stand_in.requires_grad_()
        self.trail, given, self._matcher = trail, list(named_tensors(arguments).values()), None
        trail.made(given)
        if watched and rules:
            data = [x for x in given if x.shape[:1] == (rows,)]
            self._matcher = Matcher(chosen, self.stand_ins, data, rows, rules)
        self.uses: list[Use] = self._matcher.uses if self._matcher else []
        self.calls: list[str] = []  # their names
        self.lengths: list[int] = []  # those of all axes of their results
        self.dtypes: set[torch.dtype] = set()  # those of their results
        # How many numbers the results hold. It is None unless all calls were of the common, simple
        # kinds, which keep no large array out of sight and put no hook in the graph.
        self.entries: int | None = 0 if self._matcher and not trail.is_scripted else None
        # Whether the model's Python code read values or built a table of rows against rows, so that
        # other data may take other ways; and whether a call reduced all rows, as a mean does.
        self.reads_data = self.merges_rows = False
        self.inside_functions = set[str]()  # the chosen parameters used in an autograd.Function

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, read = getattr(func, "__name__", ""), self.trail.read
        args, kwargs = read(args), {key: read(x) for key, x in (kwargs or {}).items()}
        self.calls.append(name)
        if func in _DERIVATIVES:
            graph = Graph(*tensors_in(args[0]))
            through = graph.reached(self.stand_ins) | graph.reached(self._watched)
            if through or not self._differentiates:
                raise InnerDerivative(through)
            # Many models ask for the derivative's own graph only in training mode.
            kwargs = {**kwargs, "create_graph": True, "retain_graph": True}
        if func in _TAKE_FLOATS:
            args, kwargs = _with_float_input(args, kwargs)
        if func is functional.embedding:  # this option would make the gradient no derivative
            kwargs = {**kwargs, "scale_grad_by_freq": False}
        plain = func
        if self._differentiates and func is functional.layer_norm:
            plain = _layer_norm
        if self._matcher is None:
            result = plain(*args, **kwargs)
        else:
            result = self._matcher.run(call := Call.of(func, args, kwargs), plain, self)
            self._count(call.name, result)
        self.trail.made(result)
        if not isinstance(result, Tensor):
            self.reads_data |= name in _READS_VALUES
            return result
        self.dtypes.add(result.dtype)
        if result.is_nested:
            return result
        self.lengths += result.shape
        if result.shape[:1] != (self._rows,) and result.is_floating_point() and self._rows > 1:
            x = (
                args[0]
                if args and isinstance(args[0], Tensor) and not args[0].is_nested
                else result
            )
            self.merges_rows |= x.shape[:1] == (self._rows,) and result.numel() < x.numel()
        if not result.requires_grad:
            self.reads_data |= result.shape.count(self._rows) > 1
            if not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()):  # unlike no_grad
                used = map(id, tensors_in([args, kwargs]))
                self.inside_functions |= {self._names[key] for key in used if key in self._names}
        return result

    def _count(self, name: str, result: object) -> None:
        if self.entries is None or not _SIMPLE.fullmatch(name):
            self.entries = None
        elif isinstance(result, Tensor):
            self.entries += result.numel()

    def view_of(self, x: Tensor) -> WeightView | None:
        """What a tensor of this pass is a view of, if that is known."""
        return self._matcher.origins.of(x).view if self._matcher else None
