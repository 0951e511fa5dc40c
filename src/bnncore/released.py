"""The module paths of version 0.1.0, which its pickles name.

A pickle finds a class by its module and its name. Each old module is served here as an alias that
looks the name up wherever it is defined now, so a class can move again with no change to this file.
A record that is renamed needs its old tag among its ``aliases``. A class whose attributes change
needs an entry in `_STAND_INS`, unless the change only adds a field with a default.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Generic, NoReturn

from bnncore.backend import backend_of
from bnncore.backend.records import BUILT_IN, TAGS
from bnncore.errors import InvalidValueError
from bnncore.typing import A

_OLD_MODULES = frozenset(
    f"bnncore.{name}"
    for name in """
        classes gaussian layers linalg memory mlp moments prediction storage tables transfer
        variational
        laplace laplace.batch laplace.factors laplace.likelihoods laplace.network laplace.posterior
        laplace.spectral laplace.summary laplace.tap
        laplace.curvature laplace.curvature.diagonal laplace.curvature.full
        laplace.curvature.kronecker laplace.curvature.lowrank laplace.curvature.qr
        pbp pbp.prior pbp.step pbp.trainer
        regressor regressor.estimator regressor.member
    """.split()  # noqa: SIM905
)


def _current(name: str) -> Any:
    """The record, public name, or other class or function of the core that has this name today."""
    if BUILT_IN + name in TAGS:
        return TAGS[BUILT_IN + name]
    if name in sys.modules["bnncore"].__all__:
        return getattr(sys.modules["bnncore"], name)
    for path, module in list(sys.modules.items()):
        if path.startswith(BUILT_IN) and module is not None:
            found: Any = vars(module).get(name)
            if getattr(found, "__qualname__", None) == name and found.__module__ == path:
                return found
    raise AttributeError(f"bnncore has no class or function called {name!r}.")


class _Categorical:
    """A classifier of 0.1.0 names no link, and keeps the formula that it had."""

    def __new__(cls) -> Any:
        return _current("Categorical")(link="probit")


class _StaleTap:
    """The tap of a model that changed between the fit and the pickling. Any use is refused."""

    def __init__(self, changed: str) -> None:
        self._changed = changed

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InvalidValueError(
            f"The model's {self._changed!r} has changed since the fit; fit again."
        )


def _rebuilt_tap(old: Any) -> Any:
    """A new torch tap for the model of a pickled one, which had a checksum of each array."""
    arrays = old._model.state_dict()
    for name, checksum in old._guard._checksums.items():
        host = backend_of(arrays[name]).to_host(arrays[name])
        words = host.reshape(-1).view(f"i{host.itemsize}")
        if host.itemsize > arrays[name].itemsize:  # bfloat16 is the upper half of float32
            words = (words >> 16).astype("i2")
        if int(words.sum(dtype=words.dtype)) != checksum:
            return _StaleTap(name)
    names = [name for part in old.parts for name in part.parameters]
    tap = type(old)(old._model, names, trainable=names)
    tap.parts = old.parts
    return tap


class _NetworkLaplace(Generic[A]):  # an object can change only to a class with the same bases
    """What a tap had learnt about its model is dropped, and learnt again at the next use."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        new = _current("NetworkLaplace")(state["posterior"], _rebuilt_tap(state["_tap"]))
        self.__class__, self.__dict__ = type(new), vars(new)


_STAND_INS = {"Categorical": _Categorical, "NetworkLaplace": _NetworkLaplace}


def _released(name: str) -> Any:
    return _STAND_INS.get(name) or _current(name)


class _OldModules:
    """The finder and loader of the aliases. Python asks it only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _released


def serve_old_modules() -> None:
    """Make the old paths importable. One that is still a module gets the names that it lost."""
    finder = _OldModules()
    sys.meta_path.append(finder)
    for name in _OLD_MODULES & sys.modules.keys():
        finder.exec_module(sys.modules[name])
