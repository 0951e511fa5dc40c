"""The entry point of the numpy adapter."""

from collections.abc import Mapping

from bnncore.backend import Adapter, Primitives, hookimpl


@hookimpl
def bnncore_adapter() -> Adapter:
    return Adapter(contract=1, packages=("numpy",), lacks=("autodiff",))


@hookimpl
def bnncore_namespace() -> object:
    from bnn_adapters.numpy.primitives import Namespace

    return Namespace()


@hookimpl
def bnncore_primitives() -> type[Primitives]:
    from bnn_adapters.numpy.primitives import NumPyPrimitives

    return NumPyPrimitives


@hookimpl
def bnncore_layers() -> Mapping[str, type]:
    from bnn_adapters.numpy import BayesianLinear, GaussianLikelihood, PBPNet

    return {cls.__name__: cls for cls in (BayesianLinear, GaussianLikelihood, PBPNet)}
