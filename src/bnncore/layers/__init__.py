"""The portable layers: plain objects that hold parameters, for any backend."""

import functools

from bnncore.backend import ask
from bnncore.layers.base import Layer
from bnncore.layers.pbp import PBPNet, ProbLinear
from bnncore.layers.variational import BayesianLinear, GaussianLikelihood, VariationalLayer

__all__ = [
    "BayesianLinear",
    "GaussianLikelihood",
    "Layer",
    "PBPNet",
    "ProbLinear",
    "VariationalLayer",
    "layer_classes",
]


@functools.cache
def portable_layers(backend: str) -> dict[str, type]:
    """The portable layer classes, bound to one backend's arrays."""
    classes: dict[str, type] = {
        cls.__name__: type(cls.__name__, (cls,), {"backend": backend, "__doc__": cls.__doc__})
        for cls in (BayesianLinear, GaussianLikelihood, ProbLinear)
    }
    members = {"backend": backend, "layer_class": classes["ProbLinear"], "__doc__": PBPNet.__doc__}
    return classes | {"PBPNet": type("PBPNet", (PBPNet,), members)}


def layer_classes(backend: str) -> dict[str, type]:
    """Find the layer classes of a backend.

    Parameters
    ----------
    backend
        ``"numpy"``, ``"torch"``, ``"jax"``, ``"cupy"``, or the name of a plugin.

    Returns
    -------
    The classes by name. The portable layers stand in for those that its plugin does not supply.

    Examples
    --------
    >>> sorted(layer_classes("numpy"))
    ['BayesianLinear', 'GaussianLikelihood', 'PBPNet', 'ProbLinear']
    """
    return portable_layers(backend) | dict(ask(backend, "bnncore_layers") or {})
