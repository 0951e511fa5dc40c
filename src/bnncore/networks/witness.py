"""A few rows and their outputs, by which a model is later known to be the same function.

A file must hold no training row. So its witness has only the form of the inputs, from which the
same made-up rows can be built anywhere.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.pickles import stored
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError
from bnncore.typing import HostArray

_KEPT_OUTPUTS = 256
_CPU = 1  # in DLPack
_CHANGED = (
    "The model has changed since the fit: its weights are the same, but its outputs are not. Look "
    "for another activation, setting or hook, or fit again."
)


class Evaluation(NamedTuple):
    """A model's `outputs`, its precision, and the `gradient` of ``sum(u * outputs)`` by name."""

    outputs: HostArray
    gradient: Callable[[HostArray], Mapping[str, HostArray]]
    epsilon: float


Function: TypeAlias = Callable[[Mapping[str, HostArray]], Evaluation]
"""A model on some rows, as a function of other values for some of its parameters."""


class Model(Protocol):
    def convert(self, value: object, name: str) -> Any: ...
    def _function(self, inputs: Any) -> Function | None: ...


def few_rows(count: int, wanted: int = 4) -> list[int]:
    """The indices of some rows, spread over a batch and in their order."""
    return [k * (count - 1) // (wanted - 1) for k in range(wanted)]


def _form(x: Any, reach: float | None) -> tuple[Any, ...]:
    """What is left of some inputs without their data. Of whole numbers, only 0 and 1 are kept.

    Other numbers go up to `reach` times the power of two above theirs, or to 1 if it is None.
    On a GPU they stay within 1, since the model may make indices of them.
    """
    if isinstance(x, Mapping):
        return "dict", *((key, _form(item, reach)) for key, item in x.items())
    if isinstance(x, tuple | list):
        return "tuple", *(_form(item, reach) for item in x)
    if not hasattr(x, "shape"):
        return "constant", x if isinstance(x, bool | int | float) else None
    host = backend_of(x).to_host(x)
    if host.dtype.kind in "biu":
        return "array", host.shape, host.dtype.name, min(int(host.max(initial=0)), 2)
    _, power = math.frexp(abs(host[numpy().isfinite(host)]).max(initial=0))
    largest = reach * 2.0 ** min(power, 100) if reach and x.__dlpack_device__()[0] == _CPU else 1
    return "array", host.shape, "float32", largest


def _made_up(form: tuple[Any, ...], cautious: bool) -> object:
    """Inputs of this `form`. No index is above 1, since one out of range would stop a GPU."""
    np, (kind, *content) = numpy(), form
    if kind == "dict":
        return {key: _made_up(item, cautious) for key, item in content}
    if kind == "tuple":
        return tuple(_made_up(item, cautious) for item in content)
    if kind == "constant":
        return content[0]
    shape, dtype, largest = content
    index = np.arange(math.prod(shape), dtype=np.int64).reshape(shape) % 1021
    shares = ((389 * index**2 + 631 * index + 97) % 1021 + 0.5) / 1021
    if dtype == "float32":
        # The rows grow to the data's size, where a clip or a saturation may first show.
        sizes = np.geomspace(1, largest, shape[0]) if shape else largest
        values = shares if cautious else ((2 * shares - 1).T * sizes).T
    elif dtype == "bool":  # a mask may mark the padding, or the rest
        values = np.full(shape, not cautious)
    else:
        values = np.full(shape, min(largest, 1)) if cautious or largest < 2 else shares < 0.5
    return np.asarray(values, dtype)


@stored
class Witness(NamedTuple):
    """Some `inputs`, a sample of a model's `outputs` for them, and the model's precision."""

    inputs: Any
    outputs: tuple[float, ...]
    epsilon: float

    @classmethod
    def of(cls, inputs: object, outputs: HostArray, epsilon: float) -> "Witness":
        flat = outputs.reshape(-1)
        return cls(inputs, tuple(flat[:: len(flat) // _KEPT_OUTPUTS | 1].tolist()), epsilon)

    @classmethod
    def taken(cls, model: Model, inputs: object) -> "Witness | None":
        """The model's answers now. It is None if they cannot be read, as under a tracer."""
        inputs = model.convert(inputs, "inputs")
        function = model._function(inputs)
        found = function and function({})
        return found and cls.of(inputs, found.outputs, found.epsilon)

    def confirmed(self, model: Model, moved: bool = False) -> "Witness | None":
        """The witness taken anew, if the `model` still agrees. A `moved` one rounds otherwise."""
        try:
            now = self.taken(model, self.inputs)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidValueError(_CHANGED) from error
        if now is not None:
            np = numpy()
            before, after = np.array(self.outputs), np.array(now.outputs)
            power = 0.3 if moved or now.epsilon != self.epsilon else 0.6
            slack = max(now.epsilon, self.epsilon) ** power
            if before.shape != after.shape or not np.allclose(
                after, before, slack, slack * np.median(abs(before))
            ):
                raise InvalidValueError(_CHANGED)
        return now

    def for_file(self, model: Model) -> tuple[Any, ...] | None:
        """The witness as plain values and no data, if the model takes made-up rows."""
        for reach, cautious in (2.0, False), (None, False), (None, True):
            try:
                found = self.taken(model, _made_up(form := _form(self.inputs, reach), cautious))
                if not (found and all(map(math.isfinite, found.outputs))):
                    continue
                if reach:  # such rows are of no use where they magnify rounding
                    nearby = _made_up(_form(self.inputs, reach * (1 + 2.0**-18)), cautious)
                    found._replace(inputs=nearby).confirmed(model, moved=True)
            except Exception:  # the model's own code may object in any way
                continue
            return tuple(found._replace(inputs=(form, cautious)))
        return None

    @classmethod
    def from_file(cls, stored: tuple[Any, ...]) -> "Witness":
        """Undo `for_file`."""
        return cls(_made_up(*stored[0]), *stored[1:])
