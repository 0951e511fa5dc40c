"""Calling a model on inputs as people have them: a tensor, a tuple of arguments or a dict."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from bnncore.errors import InvalidValueError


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


def _call(model: nn.Module, inputs: Any) -> Any:
    if not isinstance(inputs, Mapping | tuple):
        return model(inputs)
    parameters = list(inspect.signature(model.forward).parameters.values())
    one = len(parameters) == 1 and parameters[0].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD
    if isinstance(inputs, tuple):
        return model(inputs) if one and len(inputs) > 1 else model(*inputs)
    if not one or list(inputs) == [parameters[0].name]:
        return model(**inputs)
    whole = len(inputs) > 1 or parameters[0].name in ("batch", "data")
    return model(inputs if whole else next(iter(inputs.values())))


def run_model(model: nn.Module, inputs: Any) -> Tensor:
    """The model's outputs: the tensor that it returns, or that result's logits."""
    result = _call(model, inputs)
    outputs = (
        result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
    )
    if not isinstance(outputs, Tensor):
        raise InvalidValueError(
            "The model must return a tensor or an object with .logits, not "
            f"{type(result).__name__}."
        )
    return outputs
