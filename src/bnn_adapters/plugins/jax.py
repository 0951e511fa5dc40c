"""The entry point of the jax adapter."""

from collections.abc import Hashable, Mapping

from bnncore.backend import Adapter, Primitives, Transforms, field_names, hookimpl
from bnncore.backend.hooks import Function


@hookimpl
def bnncore_adapter() -> Adapter:
    return Adapter(contract=1, packages=("jax", "jaxlib"))


@hookimpl
def bnncore_namespace() -> object:
    import jax.numpy

    return jax.numpy


@hookimpl
def bnncore_primitives() -> type[Primitives]:
    from bnn_adapters.jax.primitives import JaxPrimitives

    return JaxPrimitives


@hookimpl
def bnncore_layers() -> Mapping[str, type]:
    from bnn_adapters.jax import BayesianLinear, GaussianLikelihood, PBPNet

    return {cls.__name__: cls for cls in (BayesianLinear, GaussianLikelihood, PBPNet)}


@hookimpl
def bnncore_transforms() -> Transforms:
    import jax

    def grad(function: Function) -> Function:
        # This compiles once, where eager differentiation would compile each operation separately.
        # A linear function's gradient uses no input, and needs them kept to find their device.
        slopes = jax.jit(jax.grad(lambda args: function(*args)), keep_unused=True)
        return lambda *arrays: slopes(arrays)

    return Transforms(
        grad=grad,
        jit=jax.jit,
        vmap=lambda function: jax.jit(jax.vmap(function)),
        prepare=lambda device: jax.config.update("jax_enable_x64", True),
    )


@hookimpl
def bnncore_register_record(cls: type, flatten: Function, unflatten: Function) -> None:
    import jax

    def with_keys(obj: object) -> tuple[list[tuple[object, object]], Hashable]:
        children, context = flatten(obj)
        keys = map(jax.tree_util.GetAttrKey, field_names(context))
        return list(zip(keys, children, strict=True)), context

    if not jax.tree_util.is_tree_node(cls):
        jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
