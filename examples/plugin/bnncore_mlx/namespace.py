"""mlx.core, with the parts of the Array API standard that it lacks filled in."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx


def __getattr__(name: str) -> Any:
    return getattr(mx, name)


def _creation(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """Accept and ignore ``device=``. MLX's memory is unified, so an array has no device."""
    return lambda *args, device=None, **kwargs: function(*args, **kwargs)


asarray = _creation(mx.asarray)
arange = _creation(mx.arange)
eye = _creation(mx.eye)
ones = _creation(mx.ones)
zeros = _creation(mx.zeros)


def clip(x: mx.array, min: float | None = None, max: float | None = None) -> mx.array:
    return mx.clip(x, min, max)


def ones_like(x: mx.array, dtype: mx.Dtype | None = None) -> mx.array:
    return mx.ones(x.shape, dtype or x.dtype)


linalg = SimpleNamespace(
    diagonal=functools.partial(mx.diagonal, axis1=-2, axis2=-1),
    **{
        name: functools.partial(getattr(mx.linalg, name), stream=mx.cpu)
        for name in ("eigh", "eigvalsh", "qr")
    },
)
