"""Moving arrays and records between backends, by way of the host."""

from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from bnncore.backend import Primitives, backend_of, get_backend
from bnncore.backend.records import RECORDS, flatten, is_constant, unflatten
from bnncore.errors import BackendError
from bnncore.typing import A, Array, ArrayLike, Device, DType, HostArray

T = TypeVar("T")


def map_arrays(function: Callable[[A], object], obj: T) -> T:
    """Rebuild a record, tuple or dict with `function` applied to each of its arrays."""
    mapped: object
    if type(obj) in RECORDS:
        children, context = flatten(obj)
        mapped = unflatten(context, [map_arrays(function, child) for child in children])
    elif isinstance(obj, tuple):
        mapped = tuple(map_arrays(function, item) for item in obj)
    elif isinstance(obj, dict):
        mapped = {key: map_arrays(function, item) for key, item in obj.items()}
    else:
        mapped = obj if is_constant(obj) else function(cast("A", obj))
    return cast("T", mapped)


def place(host: HostArray, ops: Primitives[A], device: Device) -> A:
    """Put a NumPy array on a backend and device, and keep its dtype."""
    try:
        return ops.from_host(host, getattr(ops.xp, host.dtype.name), device)
    except (AttributeError, ValueError) as error:
        raise BackendError(
            f"{ops.name} cannot hold {host.dtype} on this device: {error}"
        ) from error


def float64_beside(x: Array) -> DType | None:
    """The dtype float64, if the backend and device of `x` have it, and otherwise None."""
    ops = backend_of(x)
    info = getattr(ops.xp, "__array_namespace_info__", None)
    return info and info().dtypes(device=ops.device(x), kind=None).get("float64")


def move_like(x: ArrayLike[Array], like: A) -> A:
    """Give an array of any backend, a list or a frame the backend, device and dtype of `like`."""
    source: Primitives = backend_of(x)
    ops, array = backend_of(like), source.plain(x, "x")
    if source is ops and ops.device(array) in (None, ops.device(like)):
        floating = "bfloat16" in str(array.dtype) or ops.xp.isdtype(array.dtype, "real floating")
        return ops.xp.astype(array, like.dtype) if floating else array
    return ops.from_host(source.to_host(array), like.dtype, ops.device(like))


@overload
def to_backend(obj: Array, backend: str, *, device: Device = None) -> Any: ...
@overload
def to_backend(obj: T, backend: str, *, device: Device = None) -> T: ...
def to_backend(obj: object, backend: str, *, device: Device = None) -> object:
    """Bring an array, or an object that holds arrays, to another backend or device.

    Parameters
    ----------
    obj
        An array, a posterior, a summary or a prediction, or a tuple or dict of these.
    backend
        ``"numpy"``, ``"torch"``, ``"jax"``, ``"cupy"``, or the name of a plugin.
    device
        A device of that backend, or its name. The default is the backend's default device.

    Returns
    -------
    An object of the same kind, whose arrays keep their shapes and dtypes. On the host, they may
    share the memory of `obj`.

    Examples
    --------
    >>> import bnncore
    >>> factor = bnncore.CholeskyFactor.of([[4.0]])
    >>> to_backend(factor, "numpy").lower.tolist()
    [[2.0]]
    """
    ops = get_backend(backend)
    target = ops.find_device(device)

    def moved(x: Array) -> Array:
        if (host := backend_of(x).to_host(x)).dtype.kind == "O":
            raise BackendError(
                f"to_backend takes arrays and records, not {type(x).__name__}. Of a network's "
                "posterior, pass its detach()."
            )
        return cast("Array", place(host, ops, target))

    return map_arrays(moved, obj)
