"""Watching a forward pass.

The functional calls are intercepted, not the modules. So a weight is seen wherever it is used, a
subclass that computes something else is not mistaken for its parent, and nothing is attached to
the model. An intercepted call gets a stand-in for its parameter, which shares the memory: whatever
the graph still reaches of the parameter itself was used in some other way.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.graph import Graph
from bnn_adapters.torch.primitives import untransformed
from bnn_adapters.torch.uses import MAPS, SIGNATURES, Use

_READS_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains")
}
_DERIVATIVES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a call's arguments or result."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class InnerDerivative(BaseException):
    """Ends a pass in which the model takes a derivative that the recorder was not ready for.

    It goes through intercepted calls to the weights in `names`, and so uses them a second time,
    out of sight. This is no `Exception`, so that the model cannot catch it by accident.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.names = names


class Recorder(TorchFunctionMode):
    """While it is active, `uses` collects the calls that use the `watched` parameters.

    `differentiates` says that the model is known to take derivatives in its forward pass.

    Attributes
    ----------
    calls, dtypes
        The name of each call, and the dtypes of the results.
    reads_data
        Whether the model's Python code read values, or it built a table of rows against rows.
        Other data may then take other ways through it.
    merges_rows
        Whether a call made fewer numbers of all rows, as a mean over the batch does.
    transformed
        Whether the whole pass is inside ``torch.func`` or ``vmap``, where no leaf can be made.
    ungraphed, inside_functions
        The chosen parameters that were used with gradients off, and those of them for which
        that was inside an ``autograd.Function``.
    """

    def __init__(
        self,
        chosen: Mapping[str, Tensor],
        watched: Collection[str],
        rows: int,
        differentiates: bool,
    ) -> None:
        super().__init__()
        self._differentiates = differentiates
        self._names, self._rows = {id(p): name for name, p in chosen.items()}, rows
        self.transformed = not untransformed()
        self.stand_ins = {name: chosen[name].detach() for name in watched}
        for stand_in in () if self.transformed else self.stand_ins.values():
            stand_in.requires_grad_()
        self.uses: list[Use] = []
        self.calls: list[str] = []
        self.dtypes: set[torch.dtype] = set()
        self.reads_data = self.merges_rows = False
        self.ungraphed, self.inside_functions = set[str](), set[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self.calls.append(name)
        if func in _DERIVATIVES:
            through = Graph(*tensors_in(args[0])).reached(self.stand_ins)
            if through or not self._differentiates:
                raise InnerDerivative(through)
            # Many models ask for the derivative's own graph only in training mode.
            kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        result = self._layer(func, args, kwargs) if func in SIGNATURES else func(*args, **kwargs)
        if not isinstance(result, Tensor):
            self.reads_data |= name in _READS_VALUES
            return result
        self.dtypes.add(result.dtype)
        if result.is_nested:
            return result
        if result.shape[:1] != (self._rows,) and result.is_floating_point() and self._rows > 1:
            x = (
                args[0]
                if args and isinstance(args[0], Tensor) and not args[0].is_nested
                else result
            )
            self.merges_rows |= x.shape[:1] == (self._rows,) and result.numel() < x.numel()
        if not result.requires_grad:
            self.reads_data |= result.shape.count(self._rows) > 1
            if not torch.is_grad_enabled():
                self._note_ungraphed([args, kwargs])
        return result

    def _note_ungraphed(self, arguments: Any) -> None:
        names = {self._names[id(x)] for x in tensors_in(arguments) if id(x) in self._names}
        self.ungraphed |= names
        if not torch._C._is_fwd_grad_enabled():  # as a Function has it, and no_grad does not
            self.inside_functions |= names

    def _layer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments: Any = dict(zip(SIGNATURES[func], args, strict=False)) | kwargs
        x, weight = arguments["input"], arguments.get("weight")
        if weight is not None and not (x.is_floating_point() or x.is_complex()):
            arguments["input"] = x.to(weight.dtype)  # a table of integers
        names = {
            role: name
            for role in ("weight", "bias")
            if (name := self._names.get(id(arguments.get(role)))) in self.stand_ins
        }
        plain_map = arguments.get("groups", 1) == 1 and func in MAPS and weight.ndim > 1
        in_sight = not x.is_nested and (self.transformed or untransformed())
        if not (names and in_sight and (plain_map or func not in MAPS)):
            return func(**arguments)
        if func in MAPS and "bias" in names and arguments["bias"].shape != weight.shape[:1]:
            return func(**arguments)
        arguments |= {role: self.stand_ins[name] for role, name in names.items()}
        self.uses.append(Use.run(func, arguments, names.get("weight"), names.get("bias")))
        return self.uses[-1].output
