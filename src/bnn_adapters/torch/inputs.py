"""Calling a model on inputs as people have them: a tensor, a tuple of arguments or a dict."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError
from bnncore.networks.tap import require_arguments


def require_module(model: Any) -> nn.Module:
    """Refuse a model that is no module."""
    if not isinstance(model, nn.Module):
        raise InvalidValueError(f"model must be an nn.Module, not {type(model).__name__}.")
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without its wrappers for parallel training and for compilation.

    The forward pass of ``DistributedDataParallel`` would wait for the other ranks.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def _is_argument(item: Any, container: Any) -> bool:
    """Whether an item is one of the model's arguments, and not a row of a table."""
    return isinstance(item, Tensor) or (
        isinstance(container, tuple) and getattr(item, "ndim", 0) > 0
    )


def as_tensors(value: Any, name: str, like: Tensor) -> Any:
    """Inputs, targets or weights on the device of `like`. Floating inputs take its dtype,
    but are not narrowed to half precision."""
    if isinstance(value, Mapping):
        return {
            key: as_tensors(item, name, like)
            if hasattr(item, "shape") or isinstance(item, Mapping)
            else item
            for key, item in value.items()
        }
    if isinstance(value, tuple | list) and value and all(_is_argument(x, value) for x in value):
        return tuple(as_tensors(item, name, like) for item in value)
    if not isinstance(value, Tensor):
        ops = backend_of(value)
        value = torch.tensor(ops.to_host(ops.plain(value, name)).copy())
    dtype = None
    if value.is_floating_point() and name in ("x", "inputs"):
        dtype = torch.float32 if like.itemsize < 4 <= value.itemsize else like.dtype
    return value.to(like.device, dtype, copy=value.is_inference())


def map_tensors(function: Callable[[Tensor], Any], inputs: Any) -> Any:
    """The inputs with `function` applied to each tensor."""
    if isinstance(inputs, Mapping):
        return {key: map_tensors(function, value) for key, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        return tuple(map_tensors(function, value) for value in inputs)
    return function(inputs) if isinstance(inputs, Tensor) else inputs


def named_tensors(inputs: Any, name: str = "inputs") -> dict[str, Tensor]:
    """The tensors in the inputs, under names for errors."""
    if isinstance(inputs, Mapping | tuple | list):
        items = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
        return {
            k: v
            for key, value in items
            for k, v in named_tensors(value, f"{name}[{key!r}]").items()
        }
    return {name: inputs} if isinstance(inputs, Tensor) else {}


def _arguments(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """The positional and the keyword arguments of the model's ``forward``."""
    if not isinstance(inputs, Mapping | tuple):
        return (inputs,), {}
    if isinstance(model, torch.jit.ScriptModule):  # it has no signature
        return (inputs, {}) if isinstance(inputs, tuple) else ((), inputs)
    parameters = list(inspect.signature(model.forward).parameters.values())
    one = len(parameters) == 1 and parameters[0].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD
    if isinstance(inputs, tuple):
        return (inputs,) if one and len(inputs) > 1 else inputs, {}
    if not one or list(inputs) == [parameters[0].name]:
        return (), inputs
    whole = len(inputs) > 1 or parameters[0].name in ("batch", "data")
    return (inputs if whole else next(iter(inputs.values())),), {}


def run_model(model: nn.Module, inputs: Any) -> Tensor:
    """The model's outputs: the tensor that it returns, or that result's logits."""
    model = unwrapped(model)
    args, kwargs = _arguments(model, inputs)
    try:
        result = model(*args, **kwargs)
    except TypeError:
        require_arguments(model.forward, *args, **kwargs)
        raise
    outputs = (
        result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
    )
    if not isinstance(outputs, Tensor):
        raise InvalidValueError(
            "The model must return a tensor or an object with .logits, not "
            f"{type(result).__name__}."
        )
    return outputs
