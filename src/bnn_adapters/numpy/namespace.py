"""NumPy's namespace, with a shorter way to the functions that the core calls most.

NumPy's own go through several Python functions, which take longer than the work on a small array.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np


def __getattr__(name: str) -> object:
    if not name.startswith("_"):
        globals()[name] = getattr(np, name)
    return getattr(np, name)


def sum(x: Any, axis: Any = None, **options: Any) -> Any:
    return np.add.reduce(x, axis, **options)


def max(x: Any, axis: Any = None, **options: Any) -> Any:
    return np.maximum.reduce(x, axis, **options)


def reshape(x: Any, shape: Any, **options: Any) -> Any:
    return np.asanyarray(x).reshape(shape, **options)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return np.stack(arrays, axis) if axis or not len(arrays) else np.array(arrays)


def full_like(x: Any, fill_value: Any, **options: Any) -> Any:
    result = np.empty_like(x, **options)
    result[...] = fill_value
    return result


def zeros_like(x: Any, **options: Any) -> Any:
    return full_like(x, 0, **options)


def ones_like(x: Any, **options: Any) -> Any:
    return full_like(x, 1, **options)
