"""The pluggy hooks. A plugin adapts an array library, offers extensions by name, or does both."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import pluggy

from bnncore.backend.primitives import Primitives
from bnncore.typing import Device

CONTRACT = 1
"""The version of the plugin contract that this release speaks."""

LACKABLE = ("float64", "autodiff")
EXTENSION_HOOKS = ("bnncore_likelihoods", "bnncore_structures", "bnncore_layer_rules")
Function: TypeAlias = Callable[..., Any]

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

    ``grad(f)(*arrays)`` gives a sequence of gradients of the scalar ``f``, one per argument.
    ``vmap`` maps over the first axis of every argument. ``prepare(device)`` runs before any
    check, to switch on float64 or to select the device.
    """

    grad: Function | None = None
    jit: Function | None = None
    vmap: Function | None = None
    prepare: Callable[[Device], object] | None = None


class Hooks:
    """The hook specifications. Each plugin is asked alone, so its faults touch no other."""

    @hookspec(firstresult=True)
    def bnncore_adapter(self) -> Adapter | None:
        """Describe the array library that the plugin serves, without importing it.

        A plugin that only offers likelihoods, structures or layer rules leaves this out.
        """

    @hookspec(firstresult=True)
    def bnncore_namespace(self) -> object:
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
    def bnncore_register_record(self, cls: type, flatten: Function, unflatten: Function) -> None:
        """Register one result type with the library's tracer.

        ``flatten(obj)`` gives ``(children, context)``; ``unflatten(context, children)`` undoes it.
        """

    @hookspec(firstresult=True)
    def bnncore_likelihoods(self) -> Mapping[str, object] | None:
        """Return names for ``likelihood=``, each with a `Likelihood` or a subclass of it."""

    @hookspec(firstresult=True)
    def bnncore_structures(self) -> Mapping[str, object] | None:
        """Return names for ``structure=``, each with a `Structure` or a subclass of it."""

    @hookspec(firstresult=True)
    def bnncore_layer_rules(self) -> Mapping[str, object] | None:
        """Return names of layer rules, each with a `LayerRule` or a subclass of it."""
