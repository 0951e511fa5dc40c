"""The entry point of the adapter for ``dask.array``."""

from bnncore.backend import Adapter, Primitives, Transforms, hookimpl


@hookimpl
def bnncore_adapter() -> Adapter:
    return Adapter(contract=1, packages=("dask",), lacks=("autodiff",))


@hookimpl
def bnncore_namespace() -> object:
    from bnn_adapters.dask.primitives import Namespace

    return Namespace()


@hookimpl
def bnncore_primitives() -> type[Primitives]:
    from bnn_adapters.dask.primitives import DaskPrimitives

    return DaskPrimitives


@hookimpl
def bnncore_transforms() -> Transforms:
    import dask

    return Transforms(prepare=lambda device: dask.config.set(scheduler="synchronous"))
