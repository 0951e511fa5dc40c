"""The contract between the core and array libraries. It holds all that an adapter needs."""

from bnncore.backend.hooks import CONTRACT, Adapter, Hooks, Transforms, hookimpl
from bnncore.backend.primitives import Primitives
from bnncore.backend.records import field_names
from bnncore.backend.registry import (
    BackendStatus,
    ask,
    backend_of,
    backends,
    get_backend,
    register,
    unregister,
)
from bnncore.typing import Array

__all__ = [
    "CONTRACT",
    "Adapter",
    "Array",
    "BackendStatus",
    "Hooks",
    "Primitives",
    "Transforms",
    "ask",
    "backend_of",
    "backends",
    "field_names",
    "get_backend",
    "hookimpl",
    "register",
    "unregister",
]
