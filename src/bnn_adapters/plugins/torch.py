"""The entry point of the torch adapter."""

from collections.abc import Callable, Mapping
from typing import Any

from bnncore.backend import Adapter, Primitives, Transforms, hookimpl


@hookimpl
def bnncore_adapter() -> Adapter:
    return Adapter(contract=1, packages=("torch",))


@hookimpl
def bnncore_namespace() -> Any:
    import array_api_compat.torch

    return array_api_compat.torch


@hookimpl
def bnncore_primitives() -> type[Primitives]:
    from bnn_adapters.torch.primitives import TorchPrimitives

    return TorchPrimitives


@hookimpl
def bnncore_layers() -> Mapping[str, type]:
    from bnn_adapters.torch import BayesianLinear, GaussianLikelihood, PBPNet

    return {cls.__name__: cls for cls in (BayesianLinear, GaussianLikelihood, PBPNet)}


@hookimpl
def bnncore_transforms() -> Transforms:
    import torch

    def grad(function: Callable[..., Any]) -> Callable[..., Any]:
        def gradients(*arrays: torch.Tensor) -> Any:
            leaves = [x.detach().requires_grad_() for x in arrays]
            return torch.autograd.grad(function(*leaves), leaves, materialize_grads=True)

        return gradients

    def jit(function: Callable[..., Any]) -> Callable[..., Any]:
        torch.compiler.reset()
        # aot_eager captures the same graph as the default, and needs no C++ compiler.
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    return Transforms(grad=grad, jit=jit, vmap=torch.vmap)


@hookimpl
def bnncore_register_record(
    cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    from torch.utils import _pytree

    if cls not in _pytree.SUPPORTED_NODES:
        _pytree.register_pytree_node(
            cls, flatten, lambda children, context: unflatten(context, children)
        )
