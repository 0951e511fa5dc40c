"""A first look at a model: which parameters are chosen, and which of them form layers."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.graph import Graph
from bnn_adapters.torch.inputs import named_tensors, run_model, unwrapped
from bnn_adapters.torch.models import switched
from bnn_adapters.torch.recorder import Recorder, tensors_in
from bnn_adapters.torch.uses import Use
from bnncore.errors import InvalidValueError
from bnncore.networks.tap import Part, select

_PRODUCTS = {
    *("linear", "bilinear", "matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "baddbmm", "addmv"),
    *(
        "einsum",
        "tensordot",
        "inner",
        "linalg_vecdot",
        "cdist",
        "cosine_similarity",
        "conv1d",
        "conv2d",
        "conv3d",
    ),
}
_SELECTIONS = ("getitem", "index_select", "gather", "take_along_dim")


class _Products(TorchFunctionMode):
    """Adds to `events` what the data are multiplied by in each product, with what is then added."""

    def __init__(self, inputs: Any, events: list[Any]) -> None:
        super().__init__()
        self._data, self._events = {id(x): x for x in named_tensors(inputs).values()}, events
        self._picked: set[int] = set()  # data that are only weights which the data picked
        self._last: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        operands = list(tensors_in([args, kwargs]))
        fixed = [x for x in operands if id(x) not in self._data]
        if len(fixed) == len(operands):
            return result
        self._data |= {id(x): x for x in tensors_in(args[0] if name == "setitem" else result)}
        picked = [x for x in operands if id(x) in self._picked]
        if len(picked) == len(operands) or (name in _SELECTIONS and id(args[0]) not in self._data):
            self._picked |= {id(x) for x in tensors_in(result)}
        # Pairing the data with each entry of a matrix is a product, whose sum comes later.
        widens = isinstance(result, Tensor) and all(x.numel() < result.numel() for x in operands)
        if name in _PRODUCTS or (widens and any(x.squeeze().ndim > 1 for x in fixed)):
            self._last = result, fixed or picked
            self._events.append(self._last[1])
        elif self._last and any(x is self._last[0] for x in operands):
            if name in ("add", "radd"):
                self._last[1].extend(fixed or picked)
            elif len(operands) == 1 and name in ("sum", "squeeze", "view", "reshape", "getitem"):
                self._last = result, self._last[1]
        return result


def _last_layer(model: nn.Module, inputs: Any, trainable: Collection[str]) -> list[Tensor]:
    """The parameters of the last layer with a weight matrix that the outputs depend on.

    That is the last such module to start, unless a later product has a matrix of its own.
    """
    events: list[Any] = []
    floats = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(switched(floats.values(), "requires_grad", True))
        for name, module in model.named_modules():
            own = any(p.ndim > 1 for p in module.parameters(recurse=False))
            if own and isinstance(module, torch.jit.ScriptModule):
                raise InvalidValueError(
                    f"{name or 'The model'!r} is TorchScript, inside which no last layer can be "
                    "found. Pass the model that it was made from, or name the layer as subset."
                )
            if own or isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
                stack.enter_context(module.register_forward_pre_hook(lambda m, _: events.append(m)))
        with _Products(inputs, events), Recorder(floats, (), 0, True) as recorder:
            outputs = run_model(model, inputs)
        used = Graph(outputs).reached(floats) | recorder.inside_functions
    later: list[Tensor] = []
    for event in reversed(events):
        if isinstance(event, nn.Module):
            own_ids = {id(p) for p in event.parameters()}
            if any(id(floats[name]) in own_ids for name in used):
                return later if later and id(later[0]) not in own_ids else list(event.parameters())
        elif not later:
            names = Graph(*event).reached(floats) & used & set(trainable)
            found: list[Tensor] = sorted((floats[name] for name in names), key=lambda p: -p.ndim)
            ranks = [p.ndim for p in found]
            later = found if ranks and ranks[0] > 1 and ranks.count(ranks[0]) == 1 else []
    if not later:
        raise InvalidValueError(
            "No last layer with a gradient was found; give the names of its parameters as subset."
        )
    return later


def choose(model: nn.Module, subset: Any, inputs: Any, trainable: Collection[str]) -> list[str]:
    """The names of the trainable parameters in `subset`, in the model's order."""
    aliases = {
        name: p
        for named in (unwrapped(model), model)
        for name, p in named.named_parameters(remove_duplicate=False)
    }
    if isinstance(subset, str) and subset == "last_layer":
        wanted = {id(p) for p in _last_layer(model, inputs, trainable)}
    elif isinstance(subset, str) and subset == "all":
        wanted = {id(p) for p in aliases.values()}
    else:
        wanted = {id(aliases[name]) for name in select(subset, list(aliases), ".")}
    names = [name for name, p in model.named_parameters() if id(p) in wanted]
    if set(names).isdisjoint(trainable):
        raise InvalidValueError(
            f"subset={subset!r} has no trainable parameter: {names[:4]} are frozen "
            "(requires_grad is False), and frozen parameters are left out."
        )
    return [name for name in names if name in trainable]


def parts_of(
    chosen: Mapping[str, Tensor], uses: list[Use], elsewhere: Collection[str]
) -> list[Part]:
    """A weight that only linear maps use forms a layer, with the bias that is always beside it."""
    parts, joined = {}, set()
    for name, parameter in chosen.items():
        own = [use for use in uses if name in (use.weight, use.bias)]
        if (
            not own
            or name in elsewhere
            or not all(use.is_map and use.weight == name for use in own)
        ):
            parts[name] = Part.other(name, parameter)
            continue
        bias, names = own[0].bias, [name]
        if (
            bias
            and bias not in elsewhere
            and all((use.weight == name) == (use.bias == bias) for use in uses)
        ):
            names.append(bias)
            joined.add(bias)
        shapes = tuple(tuple(chosen[member].shape) for member in names)
        parts[name] = Part(name.removesuffix(".weight"), "matrix", tuple(names), shapes)
    return [part for name, part in parts.items() if name not in joined]
