"""Finding plugins, and the backend of an array."""

import threading
from dataclasses import dataclass
from typing import Any

import array_api_compat

from bnncore.backend.plugin import Plugin
from bnncore.backend.primitives import Array, Primitives
from bnncore.errors import BackendError

_lock = threading.RLock()
_plugins: dict[str, Plugin] = {}
_failures: dict[str, str] = {}
_loaded: dict[str, Primitives] = {}
_names: dict[type, str] = {}
_discovered = False
_NO_PLUGIN = ""


@dataclass(frozen=True)
class BackendStatus:
    """Whether a backend is `usable`, the `reason` if not, and what it declares that it `lacks`."""

    name: str
    usable: bool
    reason: str = ""
    lacks: tuple[str, ...] = ()

    def __str__(self) -> str:
        lacks = f" (lacks {', '.join(self.lacks)})" if self.lacks else ""
        return f"{self.name}: usable{lacks}" if self.usable else f"{self.name}: {self.reason}"


def _discover() -> None:
    global _discovered
    if _discovered:
        return
    _discovered = True
    from importlib.metadata import entry_points  # slow to import

    for entry in entry_points(group="bnncore"):
        try:
            register(entry.name, entry.load())
        except (Exception, SystemExit) as error:
            taken = entry.name in _plugins
            name = f"{entry.name} ({entry.value})" if taken else entry.name
            _failures[name] = f"Plugin {name!r} failed to load: {type(error).__name__}: {error}"


def register(name: str, plugin: object) -> None:
    """Add a plugin (a module or object with hook implementations) without an entry point."""
    with _lock:
        _discover()
        if name in _plugins:
            raise BackendError(f"Plugin {name!r} is already registered; choose another name.")
        _plugins[name] = Plugin(name, plugin)
        _names.clear()


def unregister(name: str) -> None:
    """Remove a plugin."""
    with _lock:
        _discover()
        if _plugins.pop(name, None) is None:
            raise BackendError(f"There is no plugin {name!r}; there are {sorted(_plugins)}.")
        _loaded.pop(name, None)
        _names.clear()


def get_backend(name: str) -> Primitives:
    """The backend of that name, with its array library imported."""
    if name in _loaded:
        return _loaded[name]
    with _lock:
        _discover()
        if name not in _loaded:
            if name not in _plugins:
                unknown = f"There is no backend {name!r}; there are {sorted(_plugins)}."
                raise BackendError(_failures.get(name, unknown))
            _loaded[name] = _plugins[name].load()
        return _loaded[name]


def ask(name: str, hook: str) -> Any:
    """A backend's answer to a hook without arguments, or None."""
    get_backend(name)
    return _plugins[name].ask(hook) if name in _plugins else None


def _claim(cls: type) -> str:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    claimants = [plugin for plugin in _plugins.values() if packages & set(plugin.adapter.packages)]
    failures = []
    for plugin in sorted(claimants, key=lambda p: (-p.adapter.priority, p.name)):
        try:
            return get_backend(plugin.name).name
        except BackendError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return _NO_PLUGIN


def _name_for(cls: type) -> str:
    name = _names.get(cls)
    if name is None:
        with _lock:
            _discover()
            name = _names[cls] = _claim(cls)
    return name


# What torch.compiler.assume_constant_result sets. Without it, a process whose first call is
# compiled would trace plugin discovery.
_name_for._dynamo_marked_constant = True  # type: ignore[attr-defined]


def backend_of(x: Array) -> Primitives:
    """The backend that serves `x`. Lists and data frames are NumPy's."""
    name = _name_for(type(x))
    if name != _NO_PLUGIN:
        return _loaded[name]
    if not hasattr(x, "__array_namespace__"):
        return backend_of(get_backend("numpy").xp.zeros(()))
    name = type(x).__module__.partition(".")[0]
    with _lock:
        if name not in _loaded:
            _loaded[name] = Primitives(name, array_api_compat.array_namespace(x))
        _names[type(x)] = name
    return _loaded[name]


def backends() -> dict[str, BackendStatus]:
    """Each known backend by name, whether it is usable and, if not, why.

    This imports every array library that has a plugin, and allocates one array in it.
    """
    with _lock:
        _discover()
        found = {name: BackendStatus(name, False, reason) for name, reason in _failures.items()}
        for name, plugin in _plugins.items():
            reason = ""
            try:
                float(get_backend(name).xp.zeros(()))
            except BackendError as error:
                reason = str(error)
            except Exception as error:
                reason = f"Backend {name!r} is not usable: {type(error).__name__}: {error}"
            found[name] = BackendStatus(name, not reason, reason, plugin.adapter.lacks)
    return dict(sorted(found.items()))
