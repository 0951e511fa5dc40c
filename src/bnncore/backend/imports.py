"""Registering the records with a framework's tracer as soon as the framework is imported.

A record can reach ``jax.jit`` before any array has reached bnncore, so it is too late to wait for
the backend's first use. Nothing here imports a framework.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from bnncore.backend.registry import announce_records

_FRAMEWORKS = ("jax", "torch")


class _AnnouncingLoader:
    """A framework's own loader, which is put back before the framework's code runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        announce_records(self._spec.name)


class _FrameworkFinder:
    """It leaves the search to the finders after it, and only wraps the loader that they choose."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _FRAMEWORKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _AnnouncingLoader(spec)  # type: ignore[assignment]
        return spec


def watch_frameworks() -> None:
    """Register the records with the frameworks that are imported, and with the others later."""
    sys.meta_path.insert(0, _FrameworkFinder())
    for name in _FRAMEWORKS:
        if sys.modules.get(name):
            announce_records(name)
