"""The pluggy hooks of an adapter. Only `bnncore_adapter` is required."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pluggy

from bnncore.backend.primitives import Primitives

CONTRACT = 1
"""The version of the plugin contract that this release speaks."""

LACKABLE = ("float64", "autodiff")

hookspec = pluggy.HookspecMarker("bnncore")
hookimpl = pluggy.HookimplMarker("bnncore")
"""Marks a plugin's function as the implementation of the hook of the same name."""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """What a plugin says of itself before its array library is imported.

    Parameters
    ----------
    contract
        The contract version that the plugin was written for, as a literal number.
    packages
        Top-level packages whose array classes (and their subclasses) it serves.
    priority
        Of two plugins for one array type the higher wins, then the name that sorts first.
        The built-in ones have 0.
    lacks
        Any of ``"float64"`` and ``"autodiff"``. Conformance reports these as not run.
    """

    contract: int
    packages: tuple[str, ...]
    priority: int = 0
    lacks: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Transforms:
    """A library's function transforms, for conformance. Each maps a function to a function.

    ``grad(f)(*arrays)`` gives a sequence of gradients of the scalar ``f``, one an argument.
    ``vmap`` maps over the first axis of every argument. ``prepare(device)`` runs before any
    check, to switch on float64 or to select the device.
    """

    grad: Callable[..., Any] | None = None
    jit: Callable[..., Any] | None = None
    vmap: Callable[..., Any] | None = None
    prepare: Callable[[Any], object] | None = None


class Hooks:
    """The hook specifications. Each plugin is asked alone, about its own library."""

    @hookspec(firstresult=True)
    def bnncore_adapter(self) -> Adapter | None:
        """Describe the plugin. This must not import the array library."""

    @hookspec(firstresult=True)
    def bnncore_namespace(self) -> Any:
        """Return the Array API namespace. The default is array-api-compat's."""

    @hookspec(firstresult=True)
    def bnncore_primitives(self) -> type[Primitives] | None:
        """Return a subclass of `Primitives`. The default is the portable one."""

    @hookspec(firstresult=True)
    def bnncore_layers(self) -> Mapping[str, type] | None:
        """Return layer classes by name. The default is the portable layers."""

    @hookspec(firstresult=True)
    def bnncore_transforms(self) -> Transforms | None:
        """Return the transforms that conformance should try. The default is none."""

    @hookspec(firstresult=True)
    def bnncore_register_record(
        self, cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]
    ) -> None:
        """Register one result type with the library's tracer.

        ``flatten(obj)`` gives ``(children, context)``; ``unflatten(context, children)`` undoes it.
        """
