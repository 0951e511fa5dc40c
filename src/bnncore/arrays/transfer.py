"""Moving arrays and records between backends and devices, by way of the host."""

from collections.abc import Callable
from typing import Any, TypeVar

from bnncore.backend import Primitives, backend_of, get_backend
from bnncore.backend.records import RECORDS, flatten, is_constant, unflatten
from bnncore.errors import BackendError
from bnncore.typing import Array

T = TypeVar("T")


def map_arrays(function: Callable[[Array], Any], obj: Any) -> Any:
    """Rebuild a record, tuple or dict with `function` applied to each of its arrays."""
    if type(obj) in RECORDS:
        children, context = flatten(obj)
        return unflatten(context, [map_arrays(function, child) for child in children])
    if isinstance(obj, tuple):
        return tuple(map_arrays(function, item) for item in obj)
    if isinstance(obj, dict):
        return {key: map_arrays(function, item) for key, item in obj.items()}
    return obj if is_constant(obj) else function(obj)


def place(host: Array, ops: Primitives, device: Any) -> Array:
    """A NumPy array on that backend and device, with its dtype."""
    try:
        return ops.from_host(host, getattr(ops.xp, host.dtype.name), device)
    except (AttributeError, ValueError) as error:
        raise BackendError(
            f"{ops.name} cannot hold {host.dtype} on this device: {error}"
        ) from error


def float64_beside(x: Array) -> Any:
    """The dtype float64, if the backend and device of `x` have it; otherwise None."""
    ops = backend_of(x)
    info = getattr(ops.xp, "__array_namespace_info__", None)
    return info and info().dtypes(device=ops.device(x)).get("float64")


def move_like(x: Any, like: Array) -> Array:
    """Any array, list or data frame on the backend and device, and with the dtype, of `like`."""
    source, ops = backend_of(x), backend_of(like)
    x = source.plain(x, "x")
    if source is ops and ops.device(x) in (None, ops.device(like)):
        return ops.xp.astype(x, like.dtype) if ops.xp.isdtype(x.dtype, "real floating") else x
    return ops.from_host(source.to_host(x), like.dtype, ops.device(like))


def to_backend(obj: T, backend: str, *, device: Any = None) -> T:
    """A copy of an array, posterior, summary or prediction on another backend or device."""
    ops = get_backend(backend)
    target = ops.find_device(device)
    moved: T = map_arrays(lambda x: place(backend_of(x).to_host(x), ops, target), obj)
    return moved
