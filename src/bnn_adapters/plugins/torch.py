"""The entry point of the torch adapter."""

from collections.abc import Mapping

from bnncore.backend import Adapter, Primitives, Transforms, field_names, hookimpl
from bnncore.backend.hooks import Function


@hookimpl
def bnncore_adapter() -> Adapter:
    return Adapter(contract=1, packages=("torch",))


@hookimpl
def bnncore_namespace() -> object:
    from bnn_adapters.torch import namespace

    return namespace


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

    def grad(function: Function) -> Function:
        def gradients(*arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
            leaves = [x.detach().requires_grad_() for x in arrays]
            return torch.autograd.grad(function(*leaves), leaves, materialize_grads=True)

        return gradients

    def jit(function: Function) -> Function:
        torch.compiler.reset()
        # aot_eager captures the same graph as the default, and needs no C++ compiler.
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    return Transforms(grad=grad, jit=jit, vmap=torch.vmap)


@hookimpl
def bnncore_register_record(cls: type, flatten: Function, unflatten: Function) -> None:
    from torch.utils import _pytree

    def with_keys(obj: object) -> tuple[list[tuple[_pytree.KeyEntry, object]], object]:
        children, context = flatten(obj)
        keys = map(_pytree.GetAttrKey, field_names(context))
        return list(zip(keys, children, strict=True)), context

    if cls not in _pytree.SUPPORTED_NODES:
        _pytree.register_pytree_node(
            cls,
            flatten,
            lambda children, context: unflatten(context, children),
            flatten_with_keys_fn=with_keys,
        )
