"""One program for eager code that tests its values, where each operation would compile its own.

The code is traced as if every test of values had passed, and the program also computes whether
they did. If one did not, or if the code cannot be traced, it is run again as it stands. So errors,
and the paths for ill-conditioned data, are those of the eager code.
"""

import functools
import numbers
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import MethodType, ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from bnn_adapters.jax.compiling import entries, is_eager, quick_jit
from bnncore.backend import Primitives
from bnncore.backend.memory import CHUNK, capacity
from bnncore.errors import BnnError, warn

T = TypeVar("T")

_ENTRIES = 8 * CHUNK
"""What all of a program's arrays may hold. Larger work needs runs of rows to bound the memory."""
_CONSTANTS = (type(None), bool, int, float, str, np.dtype, type, ModuleType, Primitives)

_local = threading.local()


class _ForeignError(Exception):
    """An argument or a result is of a kind that no program can take or give."""


def assumptions() -> list[jax.Array] | None:
    """The conditions that the present trace has taken to hold, or None if it is no speculation."""
    state, conditions = getattr(_local, "trace", (None, None))
    return conditions if state and state == jax.extend.core.get_opaque_trace_state() else None


def _split(x: object, arrays: list[Any], traces_numbers: bool) -> Hashable:
    """The form of `x`, whose `arrays` are appended.

    Only bnncore's own objects are taken apart. Any other may have state that a program would miss.
    """
    kind: Any = type(x)
    if traces_numbers and isinstance(x, numbers.Real) and kind is not bool:
        arrays.append(np.asarray(x, jax.dtypes.canonicalize_dtype(float)))
        return None
    if isinstance(x, jax.Array):
        arrays.append(x)
        return None
    if isinstance(x, _CONSTANTS):
        return "constant", kind, x
    if isinstance(x, MethodType):
        return "method", x.__func__, _split(x.__self__, arrays, False)
    is_ours = kind.__module__.startswith("bnncore.")
    if kind is dict:
        items = cast("dict[str, object]", x).items()
        return "dict", kind, tuple((k, _split(v, arrays, traces_numbers)) for k, v in items)
    if isinstance(x, tuple | list) and (is_ours or kind in (tuple, list)):
        return "items", kind, tuple(_split(v, arrays, traces_numbers and not is_ours) for v in x)
    if is_ours:
        return "object", kind, _split(vars(x), arrays, False)
    raise _ForeignError


def _join(form: Any, arrays: Iterator[jax.Array]) -> Any:
    """Undo `_split`."""
    if form is None:
        return next(arrays)
    case, kind, content = form
    if case == "constant":
        return content
    if case == "method":
        return MethodType(kind, _join(content, arrays))
    if case == "dict":
        return {key: _join(own, arrays) for key, own in content}
    if case == "items":
        return getattr(kind, "_make", kind)([_join(own, arrays) for own in content])
    joined = object.__new__(kind)
    vars(joined).update(_join(content, arrays))
    return joined


@jax.tree_util.register_static
class _Form(tuple[Hashable]):
    """The form of a program's result, which JAX keeps with the program."""


@functools.lru_cache(maxsize=256)
def _program(
    function: Callable[..., object], form: Hashable, types: tuple[Any, ...], room: int
) -> Callable[..., Any] | None:
    """The compiled function, or None if it cannot be traced or is too large for `room` entries."""

    def traced(*arrays: jax.Array) -> tuple[_Form, list[jax.Array], jax.Array | None]:
        arguments, settings = _join(form, iter(arrays))
        conditions, results = list[jax.Array](), list[jax.Array]()
        _local.trace = jax.extend.core.get_opaque_trace_state(), conditions
        try:
            own = _split(function(*arguments, **settings), results, False)
        finally:
            del _local.trace
        flags = [x.reshape(-1) for x in conditions]
        return _Form([own]), results, jnp.concat(flags).all() if flags else None

    traced.__name__ = function.__name__
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
    try:
        size = entries(jax.jit(traced).trace(*shapes).jaxpr.jaxpr)
    except (BnnError, _ForeignError, jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return None  # the eager run raises ours again, and JAX's come from reading a tracer
    return quick_jit(traced, size) if size <= min(room, _ENTRIES) else None


def _are_plain(arrays: list[Any]) -> bool:
    """Whether these arrays are small, and are all on one device."""
    own = [x for x in arrays if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) for x in own):
        return False
    devices = {device for x in own for device in x.devices()}
    return len(devices) == 1 and sum(x.size for x in own) <= _ENTRIES


def speculate(
    function: Callable[..., T], arguments: tuple[object, ...], settings: Mapping[str, object]
) -> T:
    """`Primitives.speculate`."""
    found, failure = None, None
    try:
        found = _attempt(function, arguments, settings) if is_eager() else None
    except Exception as error:  # if the arguments are the cause, the eager run says so plainly
        failure = repr(error)
    result = function(*arguments, **settings) if found is None else cast("T", found[0])
    if failure:
        warn(f"A step runs slowly, since JAX {jax.__version__} could not compile it: {failure}")
    return result


def _attempt(
    function: Callable[..., object], arguments: tuple[object, ...], settings: Mapping[str, object]
) -> tuple[object] | None:
    """The program's result, if there is a program and its assumptions held."""
    arrays: list[Any] = []
    try:
        parts = _split(arguments, arrays, True), _split(settings, arrays, False)
    except (_ForeignError, OverflowError):
        return None
    if not _are_plain(arrays):
        return None
    room = capacity(next(x for x in arrays if isinstance(x, jax.Array)))
    program = _program(function, ("items", tuple, parts), tuple(map(jax.typeof, arrays)), room)
    if program is None:
        return None
    (form,), results, held = program(*arrays)
    return (_join(form, iter(results)),) if held is None or held else None
