"""Calling a model on inputs as people have them: a tensor, a tuple of arguments or a dict."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils import data

from bnncore import BackendError, InvalidValueError
from bnncore.backend import backend_of
from bnncore.networks.calling import require_arguments
from bnncore.networks.heads import side_by_side
from bnncore.networks.stream import POSITIONAL
from bnncore.networks.whole import Whole
from bnncore.typing import Array

Tree = TypeVar("Tree")
_WRONG_KIND = TypeError, IndexError, AttributeError
DEVICE_ERRORS = torch.OutOfMemoryError, torch.AcceleratorError
"""These say nothing about a model, so a trial of what it can do must not catch them."""
_WITHOUT_FLOAT64 = ("mps",)


def require_module(model: object) -> nn.Module:
    """Refuse a model that is not a module."""
    if not isinstance(model, nn.Module):
        raise InvalidValueError(f"model must be an nn.Module, not {type(model).__name__}.")
    if any(hasattr(own, "device_mesh") for own in model.parameters()):
        raise BackendError(
            "The model's parameters are DTensors, as under FSDP2 or tensor parallelism. Load its "
            "full state_dict into a plain model, and pass group= to share out the rows."
        )
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without its wrappers for parallel training and for compilation.

    The forward pass of ``DistributedDataParallel`` would wait for the other ranks.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = dict(model._modules.items()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def is_passive(batches: object) -> bool:
    """Whether reading these batches runs none of the user's code, which could change the model."""
    if type(batches) is not data.DataLoader:
        return type(batches) in (list, tuple)
    return (
        type(batches.dataset) is data.TensorDataset
        and type(batches.sampler) in (data.SequentialSampler, data.RandomSampler)
        and type(batches.batch_sampler) is data.BatchSampler
        and batches.batch_sampler.sampler is batches.sampler
        and batches.collate_fn is data.default_collate
    )


def _is_argument(item: object, container: object) -> bool:
    """Whether an item is one of the model's arguments, and not a row of a table."""
    return isinstance(item, Tensor) or (
        isinstance(container, tuple) and getattr(item, "ndim", 0) > 0
    )


def is_opaque(value: object) -> bool:
    """Whether this is neither an array, nor numbers or arrays in one of Python's containers."""
    if isinstance(value, list) and value and all(isinstance(x, str) for x in value):
        return True  # texts, for a model that has its own tokenizer
    known = isinstance(value, Mapping | tuple | list | range | Number | str | None)
    return not (
        known
        or hasattr(type(value), "__array__")
        or hasattr(type(value), "__dlpack__")
        or hasattr(value, "toarray")
    )


def as_tensors(value: object, name: str, like: Tensor) -> object:
    """Inputs, targets or weights as tensors on the device of `like`.

    Floating-point inputs take its dtype, but are not narrowed to half precision.
    """
    if isinstance(value, Mapping):
        return {
            key: as_tensors(item, name, like)
            if hasattr(item, "shape") or isinstance(item, Mapping)
            else item
            for key, item in value.items()
        }
    if isinstance(value, tuple | list) and value and all(_is_argument(x, value) for x in value):
        return tuple(as_tensors(item, name, like) for item in value)
    if name in ("x", "inputs") and is_opaque(value):
        return value
    if (
        name in ("x", "inputs")
        and isinstance(value, tuple)
        and any(isinstance(x, Tensor | Mapping) or is_opaque(x) for x in value)
    ):
        return tuple(
            as_tensors(x, name, like) if hasattr(x, "shape") or isinstance(x, Mapping) else x
            for x in value
        )
    if not isinstance(value, Tensor):
        ops = backend_of(cast(Array, value))
        value = torch.from_numpy(ops.to_host(ops.plain(value, name)).copy())
    dtype = None
    if value.is_floating_point() and name in ("x", "inputs"):
        dtype = torch.float32 if like.itemsize < 4 <= value.itemsize else like.dtype
    elif value.dtype == torch.float64 and like.device.type in _WITHOUT_FLOAT64:
        dtype = torch.float32
    return value.to(like.device, dtype, copy=value.is_inference())


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Tree) -> Tree:
    """The inputs, as `as_tensors` gave them, with `function` applied to each tensor."""
    if isinstance(inputs, Tensor):  # the usual case, which every batch meets several times
        return cast(Tree, function(inputs))
    if isinstance(inputs, Whole):
        return cast(Tree, replace(inputs, value=map_tensors(function, inputs.value)))
    return cast(Tree, pytree.tree_map_only(Tensor, function, inputs))


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in a call's arguments or result."""
    return [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]


def named_tensors(inputs: object, name: str = "inputs") -> dict[str, Tensor]:
    """The tensors in the inputs, under names for errors."""
    if isinstance(inputs, Tensor):
        return {name: inputs}
    if isinstance(inputs, Whole):
        return named_tensors(inputs.value, name)
    named: dict[str, Tensor] = {}
    # A mapping that is not a dict, such as a tokenizer's result, is a leaf to torch.
    tree = dict(inputs) if isinstance(inputs, Mapping) else inputs
    for path, leaf in pytree.tree_leaves_with_path(tree):
        if isinstance(leaf, Tensor | Mapping):
            named |= named_tensors(leaf, name + pytree.keystr(path))
    return named


def _arguments(model: nn.Module, inputs: object) -> tuple[tuple[object, ...], Mapping[str, object]]:
    """The positional and the keyword arguments of the model's ``forward``."""
    if not isinstance(inputs, Mapping | tuple):
        return (inputs,), {}
    if isinstance(inputs, Mapping) and POSITIONAL in inputs:
        return _arguments(model, inputs[POSITIONAL])[0], {"labels": inputs["labels"]}
    if isinstance(model, torch.jit.ScriptModule):  # it has no signature
        return (inputs, {}) if isinstance(inputs, tuple) else ((), inputs)
    parameters = list(inspect.signature(model.forward).parameters.values())
    one = len(parameters) == 1 and parameters[0].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD
    if isinstance(inputs, tuple):
        return (inputs,) if one and len(inputs) > 1 else inputs, {}
    if not one or list(inputs) == [parameters[0].name]:
        return (), inputs
    return (inputs if len(inputs) > 1 else next(iter(inputs.values())),), {}


def takes_labels(model: nn.Module) -> bool:
    """Whether the model has an argument ``labels``, or may pass one on."""
    if isinstance(model := unwrapped(model), torch.jit.ScriptModule):
        return False
    parameters = inspect.signature(model.forward).parameters.values()
    return any(own.name == "labels" or own.kind == own.VAR_KEYWORD for own in parameters)


def call_model(model: nn.Module, inputs: object) -> object:
    model, inputs = unwrapped(model), inputs.value if isinstance(inputs, Whole) else inputs
    args, kwargs = _arguments(model, inputs)
    try:
        return model(*args, **kwargs)
    except _WRONG_KIND as error:
        if isinstance(inputs, Mapping) and len(inputs) == len(args) == 1:
            with contextlib.suppress(*_WRONG_KIND):  # it wants the dict, and not its only value
                return model(inputs)
        if isinstance(error, TypeError):
            require_arguments(model.forward, *args, **kwargs)
        raise


def member(result: object, name: str) -> object:
    """The item or the attribute of this name in a model's result, or else that result."""
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, result)


def run_model(model: nn.Module, inputs: object, heads: Sequence[str] = ()) -> Tensor:
    """The model's outputs: the tensor that it returns, that result's logits, or its `heads`."""
    result = call_model(model, inputs)
    if heads:
        return cast(Tensor, side_by_side(result, heads))
    if not isinstance(outputs := member(result, "logits"), Tensor):
        raise InvalidValueError(
            "The model must return a tensor or an object with .logits, not "
            f"{type(result).__name__}. For a dict of outputs, give a dict of likelihoods."
        )
    return outputs
