"""A plugin that offers a likelihood, a structure and a layer rule by name."""

from bnncore.extend import hookimpl
from bnncore_extras.bilinear import Bilinear
from bnncore_extras.gamma import Gamma
from bnncore_extras.unitwise import Unitwise

__all__ = ["Bilinear", "Gamma", "Unitwise"]


@hookimpl
def bnncore_likelihoods() -> dict[str, object]:
    return {"gamma": Gamma}


@hookimpl
def bnncore_structures() -> dict[str, object]:
    return {"unitwise": Unitwise}


@hookimpl
def bnncore_layer_rules() -> dict[str, object]:
    return {"bilinear": Bilinear}
