"""What an adapter supplies so that the core can fit a framework's model."""

import contextlib
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import DirectJacobian
from bnncore.maths.linalg import transpose
from bnncore.typing import Array


class Part(NamedTuple):
    """One layer of a posterior: a weight with or without its bias, or any single parameter.

    `kind` is ``"matrix"`` for a weight ``(out, ...)`` that can have Kronecker factors,
    ``"transposed"`` for one that is stored ``(in, out)``, and otherwise ``"other"``. Where the
    parameters hold several layers along their first axis, `depth` says which of them this is, and
    `shapes` leaves that axis out.
    """

    name: str
    kind: str
    parameters: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    depth: int | None = None

    @classmethod
    def other(cls, name: str, parameter: Array) -> "Part":
        """A parameter that has no Kronecker factors."""
        return cls(name, "other", (name,), (tuple(parameter.shape),))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def pack(self, named: Mapping[str, Array]) -> Array:
        """Join this part's arrays ``(..., *shape)``, by parameter name, into ``(..., size)``."""
        arrays = [named[name] for name in self.parameters]
        if self.depth is not None:
            pairs = zip(arrays, self.shapes, strict=True)
            arrays = [x[(..., self.depth, *[slice(None)] * len(shape))] for x, shape in pairs]
        xp, shape = backend_of(arrays[0]).xp, self.shapes[0]
        lead = tuple(arrays[0].shape[: arrays[0].ndim - len(shape)])
        weight = transpose(arrays[0]) if self.kind == "transposed" else arrays[0]
        if len(arrays) == 2:
            out = math.prod(self.shapes[1])
            weight = xp.reshape(weight, (*lead, out, math.prod(shape) // out))
            weight = xp.concat([weight, xp.reshape(arrays[1], (*lead, out, 1))], axis=-1)
        return xp.reshape(weight, (*lead, self.size))

    def unpack(self, flat: Array) -> dict[str, Array]:
        """Undo `pack`, giving arrays ``(..., *shape)`` for this part's `shapes`."""
        xp, lead, shape, bias = backend_of(flat).xp, tuple(flat.shape[:-1]), self.shapes[0], []
        if len(self.shapes) == 2:
            out = math.prod(self.shapes[1])
            joined = xp.reshape(flat, (*lead, out, self.size // out))
            flat, bias = joined[..., :-1], [xp.reshape(joined[..., -1], (*lead, *self.shapes[1]))]
        if self.kind == "transposed":
            weight = transpose(xp.reshape(flat, (*lead, *shape[::-1])))
        else:
            weight = xp.reshape(flat, (*lead, *shape))
        return dict(zip(self.parameters, [weight, *bias], strict=True))


@dataclass(frozen=True)
class Linearization:
    """A model's outputs for some rows, and the way to its Jacobians.

    ``pullback(directions)`` takes ``(n, k, *outputs.shape[1:])`` and gives each part's Jacobian
    of those ``k`` combinations of the outputs. Where the outputs are the only part's own,
    `direct` is its Jacobian, and nothing is propagated backwards. `epsilon` is the precision that
    the model works in, and `squashed` says that it ends in a softmax or a sigmoid.
    """

    outputs: Array
    pullback: Callable[[Array], dict[str, Jacobian]]
    direct: DirectJacobian | None
    epsilon: float
    squashed: bool


class Tap(ABC):
    """A model, seen through the parameters that were chosen.

    Attributes
    ----------
    parts
        The layout of the posterior: that of a saved one, or else what `prepare` finds. A tap gives
        the Jacobian of any part, in factors where it can.
    row_cost, output_cost
        The numbers that a row needs, and that it needs more for each output.
    """

    parts: tuple[Part, ...] = ()
    row_cost = output_cost = 0

    @abstractmethod
    def state(self) -> Mapping[str, Array]:
        """All of the model's parameters and buffers, in its own order."""

    @abstractmethod
    def convert(self, value: Any, name: str) -> Any:
        """Inputs, targets or weights as the framework's arrays, on the model's device."""

    @abstractmethod
    def leaves(self, inputs: Any) -> Mapping[str, Array]:
        """The arrays in the inputs, by name. The first one's length is the number of rows."""

    @abstractmethod
    def take(self, inputs: Any, rows: slice | list[int]) -> Any:
        """Some rows of the inputs."""

    @abstractmethod
    def prepare(self, inputs: Any) -> None:
        """The first time, look at the model with these inputs, and find its parts."""

    @abstractmethod
    def outputs(self, inputs: Any) -> Array:
        """The model's own outputs, with no shortcut."""

    @abstractmethod
    def linearize(self, inputs: Any, differentiable: bool) -> Linearization:
        """The outputs and Jacobians of some rows, with any shortcut in them checked."""

    def copy(self, value: Any) -> Any:
        """What `convert` gave, safe from later writes to its source."""
        return value

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        """A context for using the model, which leaves it as it was."""
        return contextlib.nullcontext()

    def tracks(self, inputs: Any) -> bool:
        """Whether a prediction must be differentiable in these inputs."""
        return False

    def require_unchanged(self, thorough: bool = False) -> None:
        """Raise if a mutable model has changed since it was tapped. It is called often."""
        return

    @property
    def parameter_names(self) -> list[str]:
        """The names of the chosen parameters."""
        return list(dict.fromkeys(name for part in self.parts for name in part.parameters))

    def count_rows(self, inputs: Any) -> int:
        """The number of rows in the inputs."""
        return count_rows(self.leaves(inputs))

    def unfactor(self, names: Sequence[str]) -> None:
        """Make each of these parameters, and any that shares a part with one, a part of its own."""
        state, parts = self.state(), dict[str, Part]()
        for part in self.parts:
            if set(part.parameters).isdisjoint(names):
                parts[part.name] = part
            else:
                parts |= {name: Part.other(name, state[name]) for name in part.parameters}
        self.parts = tuple(parts.values())

    def weights(self) -> Array:
        """The chosen parameters as one vector, part by part."""
        state = self.state()
        flat = [part.pack(state) for part in self.parts]
        return backend_of(flat[0]).xp.concat(flat)


def count_rows(leaves: Mapping[str, Array]) -> int:
    """The length of the first of the inputs' arrays that has one."""
    for leaf in leaves.values():
        if leaf.ndim:
            return int(leaf.shape[0])
    raise ShapeError("The inputs hold no array with an axis of rows.")


def with_row_axis(outputs: Array, rows: int) -> Array:
    """Check a model's outputs. For one row, put back the axis that a ``squeeze()`` took away."""
    if tuple(outputs.shape[:1]) == (rows,):
        return outputs
    if rows == 1:
        return outputs[None, ...]
    raise ShapeError(
        f"The model gave outputs of shape {tuple(outputs.shape)} for {rows} rows. Inputs and "
        "outputs must have the rows on their first axis."
    )


def require_arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """After a `TypeError` from a model, explain it if the inputs did not fit its signature."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except ValueError:  # not every callable has a signature
        return
    except TypeError as error:
        raise ShapeError(
            f"The inputs do not fit the model's arguments: {error}. Put several inputs in a tuple "
            "of their own, so that a batch is ((x, t), y); a third item of a batch is its "
            "sample_weight. A JAX function gets that tuple whole, as apply(params, inputs)."
        ) from error


def select(subset: Any, names: Sequence[str], separator: str) -> list[str]:
    """Those of `names` that `subset` gives, by themselves or through a module that holds them."""
    wanted = [subset] if isinstance(subset, str) or not hasattr(subset, "__iter__") else subset
    chosen = set()
    for item in wanted:
        found = {name for name in names if name == item or name.startswith(f"{item}{separator}")}
        if not found:
            import difflib

            close = difflib.get_close_matches(str(item), names, n=5, cutoff=0.3) or list(names[:5])
            raise InvalidValueError(
                f'subset has the unknown name {item!r}. Give "last_layer", "all", or names of '
                f"modules or parameters such as {close}."
            )
        chosen |= found
    if not chosen:
        raise InvalidValueError("subset is empty.")
    return [name for name in names if name in chosen]
