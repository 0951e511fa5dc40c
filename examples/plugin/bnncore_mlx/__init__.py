"""The entry point. bnncore imports this on first use of any backend, so it must not import MLX."""

from bnncore.backend import Adapter, Primitives, hookimpl


@hookimpl
def bnncore_adapter() -> Adapter:
    # MLX has no float64 on Apple's GPUs, and no gradients of its linear algebra.
    return Adapter(contract=1, packages=("mlx",), lacks=("float64", "autodiff"))


@hookimpl
def bnncore_namespace() -> object:
    from bnncore_mlx import namespace

    return namespace


@hookimpl
def bnncore_primitives() -> type[Primitives]:
    from bnncore_mlx.primitives import MlxPrimitives

    return MlxPrimitives
