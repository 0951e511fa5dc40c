"""Changing the dtype or the device of any result within its backend, and cutting its gradients."""

import copy
import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

from bnncore.backend import Primitives, backend_of
from bnncore.backend.records import RECORDS, field_names, flatten, is_constant, unflatten
from bnncore.errors import BackendError, InvalidValueError
from bnncore.networks.laplace import NetworkLaplace
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.narrowing import require_same_variances
from bnncore.posterior.stack import LaplaceStack
from bnncore.tables.model import TableModel
from bnncore.typing import A, Array, Device, DType

T = TypeVar("T")
_Change: TypeAlias = Callable[[Array, str], Array]
"""What to do to an array, given also its path for errors."""

_LEAST_FLOAT32 = 2.0**-126
_MOST_FLOAT32 = (2 - 2.0**-23) * 2.0**127


def _rebuilt(change: _Change, obj: T, path: str) -> T:
    """`obj` with `change` applied to each of its arrays."""
    new: object
    if isinstance(obj, TableModel):
        new = _rebuilt(change, obj.state, f"{path}.state").estimator()
    elif isinstance(obj, NetworkLaplace):
        new = _with_model(change, obj, path)
    elif type(obj) in RECORDS:
        children, context = flatten(obj)
        named = zip(field_names(context), children, strict=True)
        new = unflatten(context, [_rebuilt(change, x, f"{path}.{name}") for name, x in named])
        new = _despite_rounding(new, obj)
    elif isinstance(obj, dict):
        new = {key: _rebuilt(change, x, f"{path}[{key!r}]") for key, x in obj.items()}
    elif isinstance(obj, tuple | list):
        items = [_rebuilt(change, x, f"{path}[{index}]") for index, x in enumerate(obj)]
        new = getattr(obj, "_make", type(obj))(items)  # a named tuple has _make
    elif hasattr(obj, "dtype") and hasattr(obj, "shape"):
        new = change(cast("Array", obj), path)
    elif is_constant(obj) or isinstance(obj, int | float | str):
        new = obj
    else:
        raise InvalidValueError(
            f"{path} must be an array or one of bnncore's results, not {type(obj).__name__}."
        )
    return cast("T", new)


def _is_narrower(new: Array, old: Array) -> bool:
    ops = backend_of(new)
    return bool(new.dtype == ops.xp.float32 != old.dtype) and ops.readable(new)


def _despite_rounding(new: object, old: object) -> object:
    """The `new` record, mended or refused if rounding its arrays has changed its meaning."""
    if rounded_from := getattr(new, "rounded_from", None):
        first, earlier = (cast("Array", flatten(x)[0][0]) for x in (new, old))
        return rounded_from(old) if _is_narrower(first, earlier) else new
    if isinstance(new, LaplaceApproximation) and isinstance(old, LaplaceApproximation):  # noqa: SIM102
        if _is_narrower(new.mean, old.mean) and new.mean.ndim == 1:  # not a stack from vmap
            require_same_variances(old.summary, old.factors, new.factors, new.mean)
    if isinstance(new, LaplaceStack) and isinstance(old, LaplaceStack):
        for own, theirs in zip(new, old, strict=True) if _is_narrower(new.mean, old.mean) else ():
            _despite_rounding(own, theirs)
    return new


def _with_model(change: _Change, laplace: NetworkLaplace[A], path: str) -> NetworkLaplace[A]:
    """A network's changed posterior, with a tap whose model is beside it."""
    new = copy.copy(laplace)
    new.posterior = _rebuilt(change, laplace.posterior, f"{path}.posterior")
    new._tap = laplace._tap.converted(lambda x: change(x, "A parameter of the model"))
    new._tap.readout = laplace._tap.readout
    mean, weights = new.posterior.mean, new._tap.weights()
    ops: Primitives = backend_of(mean)
    devices = ops.device(weights), ops.device(mean)
    # A model in half precision has its posterior in float32.
    wide = [x.dtype == getattr(ops.xp, "float64", None) for x in (weights, mean)]
    if wide[0] != wide[1] or (None not in devices and devices[0] != devices[1]):
        raise BackendError(
            f"The model is in {weights.dtype} on {devices[0]}, but its posterior would be in "
            f"{mean.dtype} on {devices[1]}. Cast or move the model first, and then give "
            "bnncore.convert the same dtype and device."
        )
    if (tap := new._tap) is not laplace._tap and (witness := tap._witness) is not None:
        tap._witness = None  # or the tap would hold its first pass to the old device's rounding
        with tap.evaluating():
            tap._witness = witness.confirmed(tap, moved=True)
    return new


def _find_dtype(ops: Primitives, dtype: DType | str) -> DType:
    for name in ("float32", "float64"):
        own = getattr(ops.xp, name, None)
        if own is not None and (dtype == name if isinstance(dtype, str) else dtype == own):
            return own
    raise InvalidValueError(
        f"dtype must be float32 or float64 of {ops.name}, or one of those names, not {dtype!r}. "
        "Half precision has too few digits for curvature and its factors."
    )


def _cast(x: A, dtype: DType | str, path: str) -> A:
    ops = backend_of(x)
    xp, wanted = ops.xp, _find_dtype(ops, dtype)
    if x.dtype == wanted or not xp.isdtype(x.dtype, "real floating"):
        return x
    if wanted != xp.float32:
        ops.from_host(0.0, wanted, ops.device(x))  # it refuses where astype would narrow silently
    elif x.dtype == xp.float64 and ops.readable(x) and 0 not in x.shape:
        largest = float(ops.to_host(xp.maximum(xp.max(x), -xp.min(x))))
        if not math.isfinite(largest):
            sizes = xp.where(xp.isfinite(x), xp.abs(x), xp.zeros_like(x))
            largest = float(ops.to_host(xp.max(sizes)))
        if largest and not _LEAST_FLOAT32 <= largest <= _MOST_FLOAT32:
            raise InvalidValueError(
                f"{path} has entries of size {largest:.3g}, which float32 cannot hold. Keep "
                "float64, or fit in other units."
            )
    return xp.astype(x, wanted)


def convert(obj: T, *, dtype: DType | str | None = None, device: Device = None) -> T:
    """Give the arrays of any result another dtype or device, within their own backend.

    The arrays do not pass through the host, and gradients flow through to the originals. Nothing
    is factored again, so float64 adds no digits to what was fitted in float32. What float32 cannot
    hold is refused: an array beyond its range, and a posterior whose variances would change.

    Parameters
    ----------
    obj
        An array, a posterior, a summary, a prediction, a fitted estimator or any other record, or
        a tuple, list or dict of these. A JAX network's posterior takes its parameters along. For a
        torch network's, first call ``model.to`` with the same dtype and device.
    dtype
        ``"float32"`` or ``"float64"``, or the backend's object for either. Integer arrays keep
        their dtype, and with None all arrays do.
    device
        A device of the backend, or its name. With None, each array stays where it is.

    Returns
    -------
    An object of the same kind. It shares with `obj` the arrays that needed no change.

    Examples
    --------
    >>> posterior = LaplaceApproximation.fit([0.5], [[1], [2], [3]], [0.1, 0.0, -0.1])
    >>> convert(posterior, dtype="float32").covariance().dtype.name
    'float32'
    """

    def cast_one(x: Array, path: str) -> Array:
        return x if dtype is None else _cast(x, dtype, path)

    def change(x: Array, path: str) -> Array:
        if device is None:
            return cast_one(x, path)
        ops = backend_of(x)
        target = ops.find_device(device)
        # Either device may lack float64, so an array travels in its narrower form.
        if x.dtype == getattr(ops.xp, "float64", None):
            return ops.to_device(cast_one(x, path), target)
        return cast_one(ops.to_device(x, target), path)

    return _rebuilt(change, obj, "obj")


def stop_gradient(obj: T) -> T:
    """Detach the arrays of any result from automatic differentiation.

    Parameters
    ----------
    obj
        As for `convert`. A network's posterior keeps its model, unlike with its own ``detach``.

    Returns
    -------
    An object of the same kind and with the same values, which holds no graph.

    Examples
    --------
    >>> posterior = LaplaceApproximation.fit([0.5], [[1], [2], [3]], [0.1, 0.0, -0.1])
    >>> stop_gradient(posterior).mean.tolist()
    [0.5]
    """
    return _rebuilt(lambda x, path: backend_of(x).constant(x), obj, "obj")
