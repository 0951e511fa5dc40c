"""A plugin, which is validated when it registers and loads its array library on first use."""

import importlib
import inspect
from typing import Any

import array_api_compat
import pluggy

from bnncore.backend.hooks import CONTRACT, EXTENSION_HOOKS, LACKABLE, Adapter, Hooks
from bnncore.backend.primitives import Primitives
from bnncore.backend.records import RECORDS, flatten, unflatten
from bnncore.errors import BackendError


class Plugin:
    """A validated plugin. It has a manager of its own, so that its faults affect no other.

    Its `adapter` is None if it serves no array library.
    """

    def __init__(self, name: str, hooks: object) -> None:
        self.name = name
        self.manager = pluggy.PluginManager("bnncore")
        self.manager.add_hookspecs(Hooks)
        try:
            self.manager.register(hooks, name)
            self.manager.check_pending()
            self.adapter = None
            extends = any(map(self._implements, EXTENSION_HOOKS))
            if self._implements("bnncore_adapter") or not extends:
                self.adapter = _validated_adapter(self.ask("bnncore_adapter"))
        except Exception as error:
            raise BackendError(f"Plugin {name!r} is invalid: {error}") from error

    @property
    def packages(self) -> tuple[str, ...]:
        """The packages whose arrays it serves."""
        return self.adapter.packages if self.adapter else ()

    def _implements(self, hook: str) -> bool:
        return bool(getattr(self.manager.hook, hook).get_hookimpls())

    def ask(self, hook: str, **arguments: object) -> Any:
        """Call one hook. The answer is None if the plugin does not implement it."""
        return getattr(self.manager.hook, hook)(**arguments)

    def announce(self, cls: type) -> None:
        """Register a record with the library's tracer."""
        self.ask("bnncore_register_record", cls=cls, flatten=flatten, unflatten=unflatten)

    def load(self) -> Primitives:
        """Import the array library, and register the records with its tracer."""
        try:
            xp = self.ask("bnncore_namespace")
            if xp is None:
                library = importlib.import_module(self.packages[0])
                xp = array_api_compat.array_namespace(library.asarray(0.0))
            ops = _validated_primitives(self.ask("bnncore_primitives") or Primitives)(self.name, xp)
            for cls in list(RECORDS):
                self.announce(cls)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise BackendError(f"Backend {self.name!r} is not usable: {reason}") from error
        return ops


def _validated_adapter(adapter: object) -> Adapter:
    if not isinstance(adapter, Adapter):
        raise TypeError(f"bnncore_adapter must return an Adapter, not {adapter!r}.")
    if adapter.contract != CONTRACT:
        raise ValueError(
            f"it was written for contract {adapter.contract!r}, but this bnncore has {CONTRACT}."
        )
    if isinstance(adapter.packages, str) or not adapter.packages:
        raise ValueError(f"packages must be a tuple of package names, not {adapter.packages!r}.")
    if not isinstance(adapter.priority, int):
        raise ValueError(f"priority must be an integer, not {adapter.priority!r}.")
    if not set(adapter.lacks) <= set(LACKABLE):
        raise ValueError(f"lacks may name only {LACKABLE}, not {adapter.lacks!r}.")
    return adapter


def _validated_primitives(cls: object) -> type[Primitives]:
    if not (isinstance(cls, type) and issubclass(cls, Primitives)):
        raise TypeError(f"bnncore_primitives must return a subclass of Primitives, not {cls!r}.")
    for name in (name for name in dir(cls) if not name.startswith("_")):
        if not hasattr(Primitives, name):
            raise TypeError(f"{name!r} is not a primitive; start a helper's name with '_'.")
        found, wanted = (
            list(inspect.signature(getattr(c, name)).parameters) for c in (cls, Primitives)
        )
        if found != wanted:
            raise TypeError(f"primitive {name!r} must take {wanted}, but takes {found}.")
    return cls
