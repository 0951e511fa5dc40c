"""Finding plugins, and the backend of an array."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bnncore.backend.pickles import ON_RESTORE
from bnncore.backend.plugin import Plugin
from bnncore.backend.portable import portable_backend
from bnncore.backend.primitives import Primitives
from bnncore.backend.records import BUILT_IN, RECORDS, WATCHERS
from bnncore.errors import BackendError
from bnncore.typing import A, ArrayLike

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_lock = threading.RLock()
_plugins: dict[str, Plugin] = {}
_failures: dict[str, str] = {}
_loaded: dict[str, Primitives] = {}
_names: dict[type, str] = {}
_pending: "list[EntryPoint] | None" = None
_unannounced = ["jax", "torch"]
_NO_PLUGIN = ""
_ARRAY_PROTOCOLS = (
    "__array_function__",
    "__cuda_array_interface__",
    "__dlpack__",
    "device",
    "__jax_array__",
    "__torch_function__",
)


@dataclass(frozen=True)
class BackendStatus:
    """Whether a backend can be used here, as `backends` reports it.

    Attributes
    ----------
    name
        The name of the backend.
    usable
        Whether its library could be imported, and could allocate an array.
    reason
        Why it is not usable. This is empty for a usable backend.
    lacks
        What its plugin declares that the library cannot do, such as ``"autodiff"``.
    """

    name: str
    usable: bool
    reason: str = ""
    lacks: tuple[str, ...] = ()

    def __str__(self) -> str:
        lacks = f" (lacks {', '.join(self.lacks)})" if self.lacks else ""
        return f"{self.name}: usable{lacks}" if self.usable else f"{self.name}: {self.reason}"


def _discover(wanted: "Callable[[EntryPoint], bool]" = lambda entry: True) -> None:
    """Register those of the installed plugins that are `wanted`, each at most once."""
    global _pending
    if _pending is None:
        from importlib.metadata import entry_points  # slow to import

        _pending = list(entry_points(group="bnncore"))
    # Importing a plugin may come back here, so each entry leaves the list before it is loaded.
    while entry := next(filter(wanted, _pending), None):
        _pending.remove(entry)
        try:
            _add(entry.name, entry.load())
        except (Exception, SystemExit) as error:
            taken = entry.name in _plugins
            name = f"{entry.name} ({entry.value})" if taken else entry.name
            _failures[name] = f"Plugin {name!r} failed to load: {type(error).__name__}: {error}"


def _announce(cls: type) -> None:
    """Register a new record with the tracers of the array libraries that are imported."""
    package = cls.__module__.partition(".")[0]
    with _lock:
        if not cls.__module__.startswith(BUILT_IN):
            # The record's own package is still being imported, so its plugin must wait.
            _discover(lambda e: e.name in sys.modules and e.module.partition(".")[0] != package)
        for plugin in list(_plugins.values()):
            if plugin.name in _loaded:
                plugin.announce(cls)
            elif any(sys.modules.get(name) for name in plugin.packages):
                with contextlib.suppress(Exception):  # its first use will report the fault
                    plugin.announce(cls)


WATCHERS.append(_announce)


def announce_records() -> None:
    """Register every record with the tracers of the frameworks that have been imported since."""
    for name in [name for name in _unannounced if sys.modules.get(name)]:
        # The caller may hold an import lock that the holder of ours is waiting for. If it cannot
        # be done now, or fails, the backend's first use does it and reports any fault.
        if _lock.acquire(blocking=False):
            with contextlib.ExitStack() as stack, contextlib.suppress(Exception):
                stack.callback(_lock.release)
                _discover(lambda e, name=name: e.name == name and e.module not in sys.modules)  # type: ignore[misc]
                for cls in list(RECORDS):
                    _plugins[name].announce(cls)
                _unannounced.remove(name)


announce_records._dynamo_marked_constant = True  # type: ignore[attr-defined]  # see `_name_for`
ON_RESTORE.append(announce_records)


def _add(name: str, plugin: object) -> None:
    if name in _plugins:
        raise BackendError(f"Plugin {name!r} is already registered; choose another name.")
    _plugins[name] = Plugin(name, plugin)
    _names.clear()


def register(name: str, plugin: object) -> None:
    """Add a plugin that has no entry point.

    Parameters
    ----------
    name
        A name that no other plugin has. For an adapter, it becomes the backend's name.
    plugin
        A module or object whose functions are marked with `hookimpl`.
    """
    with _lock:
        _discover()
        _add(name, plugin)


def unregister(name: str) -> None:
    """Remove a plugin.

    Parameters
    ----------
    name
        The name that it was registered under.
    """
    with _lock:
        _discover()
        if _plugins.pop(name, None) is None:
            raise BackendError(f"There is no plugin {name!r}; there are {sorted(_plugins)}.")
        _loaded.pop(name, None)
        _names.clear()


def get_backend(name: str) -> Primitives:
    """Find a backend by its name, and import its array library.

    Parameters
    ----------
    name
        ``"numpy"``, ``"torch"``, ``"jax"``, ``"cupy"``, or the name of a plugin or of an
        Array API library that has been imported.

    Returns
    -------
    The backend's `Primitives`, whose ``xp`` is its Array API namespace.

    Examples
    --------
    >>> get_backend("numpy").xp.ones(2).tolist()
    [1.0, 1.0]
    """
    if name in _loaded:
        return _loaded[name]
    with _lock:
        _discover()
        if name not in _loaded:
            adapters = sorted(own for own, plugin in _plugins.items() if plugin.adapter)
            if name not in adapters:
                if hasattr(module := sys.modules.get(name), "__array_api_version__"):
                    return backend_of(module.asarray(0.0))  # type: ignore[union-attr]
                unknown = f"There is no backend {name!r}; there are {adapters}."
                raise BackendError(_failures.get(name, unknown))
            _loaded[name] = _plugins[name].load()
        return _loaded[name]


Primitives._host = staticmethod(lambda: get_backend("numpy"))


def numpy() -> Any:
    """NumPy itself, for small work on the host. It is imported on first use."""
    ready = sys.modules.get("numpy") if _loaded else None  # torch 2.11 cannot compile an import
    return ready or importlib.import_module("numpy")  # its adapter would also import SciPy


def ask(name: str, hook: str) -> Any:
    """Call one of a backend's hooks.

    Parameters
    ----------
    name
        The backend.
    hook
        The name of a hook that takes no arguments, such as ``"bnncore_layers"``.

    Returns
    -------
    The plugin's answer, or None if it does not implement the hook.
    """
    get_backend(name)
    return _plugins[name].ask(hook) if name in _plugins else None


def offers(hook: str) -> tuple[dict[str, object], list[str]]:
    """Collect each plugin's answer to an extension hook, and the errors of those that failed."""
    with _lock:
        _discover()
        answers, faults = {}, list(_failures.values())
        for name, plugin in sorted(_plugins.items()):
            try:
                answers[name] = plugin.ask(hook)
            except Exception as error:
                faults.append(f"Plugin {name!r} failed in {hook}: {type(error).__name__}: {error}")
    return {name: answer for name, answer in answers.items() if answer is not None}, faults


def _best_plugin(cls: type) -> str:
    """The name of the usable plugin with the highest priority that serves this class."""
    # Other libraries' arrays take their operators from NumPy's mixin, and are not NumPy's for that.
    modules = {base.__module__ for base in cls.__mro__} - {"numpy.lib.mixins"}
    packages = {module.partition(".")[0] for module in modules}
    claimants = [
        (-plugin.adapter.priority, name)
        for name, plugin in _plugins.items()
        if plugin.adapter and packages & set(plugin.packages)
    ]
    failures = []
    for _, name in sorted(claimants):
        try:
            return get_backend(name).name
        except BackendError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return _NO_PLUGIN


def _name_for(cls: type) -> str:
    if (name := _names.get(cls)) is None:
        with _lock:
            _discover()
            announce_records()
            name = _names[cls] = _best_plugin(cls)
    return name


# This is the mark that torch.compiler.assume_constant_result sets. Without it, a process whose
# first call is compiled would trace plugin discovery.
_name_for._dynamo_marked_constant = True  # type: ignore[attr-defined]


def backend_of(x: ArrayLike[A]) -> Primitives[A]:
    """Find the backend that serves an array.

    Parameters
    ----------
    x
        An array. Numbers, lists and data frames count as NumPy's. An array of a library that has
        neither a plugin nor ``__array_namespace__`` is refused with a `BackendError`.

    Returns
    -------
    The backend's `Primitives`, whose ``xp`` is its Array API namespace.

    Examples
    --------
    >>> backend_of([1.0, 2.0]).name
    'numpy'
    """
    name = _name_for(type(x))
    return _unclaimed(x) if name == _NO_PLUGIN else _loaded[name]


def _loaded_names() -> tuple[str, ...]:
    # NumPy has no tracer, and may be loaded in the middle of a trace, which would then miss it.
    return tuple(name for name in _loaded if name != "numpy")


# Without the mark, torch would compile again whenever another backend has been loaded.
_loaded_names._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_symbolic(size: int) -> bool:
    """Whether the tracer of any backend has left this size open."""
    return size is None or any(_loaded[name].is_symbolic(size) for name in _loaded_names())


def _unclaimed(x: object) -> Primitives:
    """The backend for an object whose class no plugin claims."""
    cls = type(x)
    name = cls.__module__.partition(".")[0]
    if not hasattr(x, "__array_namespace__"):
        if hasattr(cls, "toarray"):
            raise BackendError(
                f"This {cls.__qualname__} is sparse, which no backend serves. Pass x.toarray()."
            )
        if hasattr(cls, "shape") and any(hasattr(cls, marker) for marker in _ARRAY_PROTOCOLS):
            raise BackendError(
                f"No backend serves {cls.__module__}.{cls.__qualname__}, and bnncore does not "
                f"convert another library's arrays silently. Pass numpy.asarray(x), or install "
                f"a plugin for {name}."
            )
        return backend_of(numpy().zeros(()))
    with _lock:
        if name not in _loaded:
            _loaded[name] = portable_backend(name, x)
        _names[cls] = name
    return _loaded[name]


def backends() -> dict[str, BackendStatus]:
    """Report which backends can be used here.

    This imports every array library that has a plugin, and allocates one array in it.

    Returns
    -------
    The `BackendStatus` of each known backend, by name.

    Examples
    --------
    >>> print(backends()["numpy"])
    numpy: usable (lacks autodiff)
    """
    with _lock:
        _discover()
        found = {name: BackendStatus(name, False, reason) for name, reason in _failures.items()}
        for name, plugin in _plugins.items():
            if plugin.adapter is None:
                continue
            reason = ""
            try:
                float(get_backend(name).xp.zeros(()))
            except BackendError as error:
                reason = str(error)
            except Exception as error:
                reason = f"Backend {name!r} is not usable: {type(error).__name__}: {error}"
            found[name] = BackendStatus(name, not reason, reason, plugin.adapter.lacks)
    return dict(sorted(found.items()))
