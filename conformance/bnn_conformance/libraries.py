"""Finding the array library that a name stands for, whether or not it has an adapter."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Literal

import array_api_compat
import numpy as np

from bnncore import BackendError
from bnncore.backend import (
    Adapter,
    Primitives,
    ask,
    backend_of,
    get_backend,
    hookimpl,
    register,
)
from bnncore.backend.portable import Portable
from bnncore.typing import Device, Namespace


def _missing(xp: Namespace) -> tuple[Literal["float64", "autodiff"], ...]:
    listed = xp.__array_namespace_info__().dtypes(kind=None)
    return ("autodiff",) if "float64" in listed else ("autodiff", "float64")


def plugin(package: str, xp: Namespace, primitives: type[Primitives]) -> object:
    """Make the hooks of an adapter that takes the arrays of one package from any other adapter."""
    adapter = Adapter(contract=1, packages=(package,), priority=1, lacks=_missing(xp))
    return SimpleNamespace(
        bnncore_adapter=hookimpl(lambda: adapter),
        bnncore_namespace=hookimpl(lambda: xp),
        bnncore_primitives=hookimpl(lambda: primitives),
    )


@functools.cache
def _module_backend(name: str) -> Primitives:
    """The backend that serves the arrays which the module's ``asarray`` makes."""
    module = importlib.import_module(name)
    if not hasattr(module, "asarray"):
        raise BackendError(f"The module {name!r} is no Array API namespace: it has no asarray.")
    probe = module.asarray([0.0])
    package = type(probe).__module__.partition(".")[0]
    with contextlib.suppress(BackendError):
        ops = backend_of(probe)
        adapter = ask(ops.name, "bnncore_adapter")
        if not adapter or (package in adapter.packages and name.split(".")[0] in adapter.packages):
            return ops
        if ops.xp is module:
            return ops
    if package != name.partition(".")[0]:
        raise BackendError(
            f"The module {name!r} makes arrays of {package}, so code that is given them calls "
            f"{package}, and {name!r} would go untested. Give it an array class or an adapter."
        )
    own = getattr(probe, "__array_namespace__", None)
    xp = own() if own else array_api_compat.array_namespace(probe)
    # A subclass of another library's arrays may inherit a method that names that library.
    register(name, plugin(package, module if xp is np else xp, Portable))
    return get_backend(name)


def is_plugin(name: str) -> bool:
    """Whether the name is one that needs no module to be imported by it, usable or not."""
    try:
        get_backend(name)
    except BackendError as error:
        return name == "strict" or not str(error).startswith("There is no backend")
    return True


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def find_backend(name: str, device: str | None) -> tuple[Primitives, Device]:
    """Load a backend, and find a device of it.

    Parameters
    ----------
    name
        The name of a plugin, ``"strict"`` for array-api-strict, or the name of any module that is
        an Array API namespace.
    device
        The name of a device, or None for the backend's default.

    Returns
    -------
    The backend's primitives, and the library's own object for the device.
    """
    if name == "strict":  # its second device shows where an argument device= is missing
        name, device = "array_api_strict", device or "device1"
    try:
        ops = get_backend(name)
    except BackendError as error:
        if is_plugin(name):
            raise  # a broken adapter must not be passed over in silence
        if not _is_module(name):
            raise BackendError(f"{error} No module has that name either.") from None
        ops = _module_backend(name)
    return ops, ops.find_device(device)


def lacks(ops: Primitives) -> tuple[str, ...]:
    """What a backend's adapter says that it lacks, or else what its namespace shows."""
    adapter: Adapter | None = ask(ops.name, "bnncore_adapter")
    return adapter.lacks if adapter else _missing(ops.xp)


@contextlib.contextmanager
def opening(name: str) -> Iterator[None]:
    """Turn any failure to set a backend up into a `BackendError` that names it."""
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        raise BackendError(
            f"Backend {name!r} is not usable: {type(error).__name__}: {error}"
        ) from error
