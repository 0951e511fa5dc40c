"""A first look at a model: which parameters are chosen, and how its forward pass uses them."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bnn_adapters.torch.inputs import run_model
from bnn_adapters.torch.models import switched
from bnn_adapters.torch.recorder import Use, gradients, reached
from bnncore.errors import InvalidValueError
from bnncore.laplace.tap import Part, select

PROBE_ROWS = 3


def _last_layer(model: nn.Module, inputs: Any) -> nn.Module:
    """The last module to start that holds a weight matrix which the outputs depend on."""
    started: list[nn.Module] = []
    floats = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(switched(floats.values(), "requires_grad", True))
        for module in model.modules():
            own = any(p.ndim > 1 for p in module.parameters(recurse=False))
            if own or isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, _: started.append(m))
                )
        used = {id(floats[name]) for name in reached(run_model(model, inputs), floats)}
    for module in reversed(started):
        if any(id(p) in used for p in module.parameters()):
            return module
    raise InvalidValueError("No last layer was found; give the names of its parameters as subset.")


def choose(model: nn.Module, subset: Any, inputs: Any, trainable: Collection[str]) -> list[str]:
    """The names of the trainable parameters in `subset`, in the model's order."""
    aliases = dict(model.named_parameters(remove_duplicate=False))
    if isinstance(subset, str) and subset == "last_layer":
        wanted = {id(p) for p in _last_layer(model, inputs).parameters()}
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
            parts[name] = Part(name, "other", (name,), (tuple(parameter.shape),))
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


def split_rows(x: Tensor, rows: int, interleaved: bool) -> Tensor:
    """``(k, positions, features)`` as ``(rows, k, positions / rows, features)``."""
    if interleaved:
        return torch.unflatten(x, 1, (len(x[0]) // rows, rows)).permute(2, 0, 1, 3)
    return torch.unflatten(x, 1, (rows, len(x[0]) // rows)).transpose(0, 1)


def find_layouts(outputs: Tensor, uses: list[Use]) -> dict[tuple[Any, Any], bool]:
    """For each layer whose positions can be sorted into rows, whether the rows are interleaved.

    Shapes cannot tell ``(time, batch)`` from ``(batch, time)``. So the outputs of some rows at a
    time are propagated backwards, and a layout is right if no gradient lands on another row.
    """
    rows, generator = len(outputs), torch.Generator().manual_seed(0)
    index = torch.arange(rows, device=outputs.device)
    # One pass for each bit of the row numbers tells any two rows apart.
    bits = index[:, None] >> index[: (rows - 1).bit_length()] & 1
    own = index[:, None] == index if rows <= PROBE_ROWS else bits.bool()
    directions = torch.randn(*own.shape, outputs[0].numel(), generator=generator, device="cpu")
    directions = (directions.to(outputs.device) * own[..., None]).reshape(
        *own.shape, *outputs.shape[1:]
    )
    possible: dict[tuple[Any, Any], list[bool]] = {}
    for use, g in zip(
        uses, gradients(outputs, [use.term for use in uses], directions, False), strict=True
    ):
        by_shape = use.term.ndim > 2 and len(use.term) != rows == use.term.shape[1]
        options = possible.setdefault((use.weight, use.bias), [by_shape, not by_shape])
        options[:] = [
            interleaved
            for interleaved in options
            if use.positions % rows == 0
            and not (split_rows(use.by_position(g), rows, interleaved)[~own].abs() > 0).any()
        ]
    return {key: options[0] for key, options in possible.items() if options}
