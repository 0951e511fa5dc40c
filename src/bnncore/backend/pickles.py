"""Pickles that do not depend on where a class is defined.

They name only `bnncore._restore`, and a tag: the class's name after that of its public package.
"""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, SupportsIndex, TypeAlias, TypeVar

from bnncore.errors import FormatError

T = TypeVar("T")
State: TypeAlias = dict[str, Any]

FORMAT_VERSION = 3
ON_RESTORE: list[Callable[[], None]] = []


def _package(module: str) -> str | None:
    """``bnncore`` or the adapter that a module belongs to, or None if it is not ours."""
    parts = module.split(".")
    return {"bnncore": parts[0], "bnn_adapters": ".".join(parts[:2])}.get(parts[0])


def tag_of(cls: type) -> str | None:
    """The name of one of our classes in pickles."""
    package = _package(cls.__module__)
    return package and f"{package}.{cls.__qualname__}"


def _reduce(self: object, protocol: SupportsIndex) -> Any:
    plain: Any = object.__reduce_ex__(self, 2)
    if (tag := tag_of(type(self))) is None or find(*tag.rsplit(".", 1)) is not type(self):
        return plain  # a user's subclass goes by its own name
    _, (_, *arguments), *rest = plain
    return _restore, (tag, FORMAT_VERSION, *arguments), *rest


def stored(cls: type[T]) -> type[T]:
    """Pickle the objects of this class, and of our subclasses of it, by their tags."""
    cls.__reduce_ex__ = _reduce  # type: ignore[method-assign]
    return cls


@functools.cache
def find(package: str, name: str) -> Any:
    """What a package defines under this name, in any module. A stored class comes first."""
    import_module(package)
    found = [
        own
        for path, module in list(sys.modules.items())
        if f"{path}.".startswith(f"{package}.")
        and getattr(own := vars(module).get(name), "__module__", None) in (path, package)
    ]
    if not found:
        raise AttributeError(f"{package} has no class or function called {name!r}.")
    return max(found, key=lambda own: getattr(own, "__reduce_ex__", None) is _reduce)


def _restore(tag: str, version: int, *arguments: object) -> object:
    """The object that a pickle then fills. Its name and its arguments must never change."""
    if version > FORMAT_VERSION:
        raise FormatError(
            f"The pickle has format version {version}, and this bnncore reads up to "
            f"{FORMAT_VERSION}. Upgrade bnncore."
        )
    cls = find(*tag.rsplit(".", 1))
    for action in ON_RESTORE:
        action()
    return cls.__new__(cls, *arguments)


_restore.__module__ = "bnncore"


def migration(cls: type) -> Callable[[Callable[[State], State]], None]:
    """Pass each unpickled state of `cls` through a function, which leaves today's as it is."""
    plain: Any = getattr(cls, "__setstate__", lambda self, state: self.__dict__.update(state))

    def install(change: Callable[[State], State]) -> None:
        cls.__setstate__ = lambda self, state: plain(self, change(state))  # type: ignore[attr-defined]

    return install


def forward_paths(package: str, paths: str, **stand_ins: object) -> None:
    """Let pickles of formats 1 and 2 find what these modules once held, wherever it is now."""

    def moved(name: str) -> Any:
        if name.startswith("__"):  # as tools ask of every module
            raise AttributeError(name)
        return stand_ins.get(name) or find(package, name)

    for path in paths.split():
        name = package
        for part in path.split("."):  # Python imports a module's parents first
            name = f"{name}.{part}"
            module = sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None)))
        vars(module)["__getattr__"] = moved
