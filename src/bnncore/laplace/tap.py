"""What an adapter supplies so that the core can fit a framework's model."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bnncore.backend import Array, backend_of
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.laplace.jacobian import Direct, Jacobian

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Part(NamedTuple):
    """One layer of a posterior: a weight with or without its bias, or any single parameter.

    `kind` is ``"matrix"`` for a weight ``(out, ...)`` that can have Kronecker factors,
    ``"transposed"`` for one that is stored ``(in, out)``, and otherwise ``"other"``.
    """

    name: str
    kind: str
    parameters: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def pack(self, arrays: Sequence[Array]) -> Array:
        """Join arrays ``(..., *shape)``, one a parameter, into ``(..., size)``."""
        xp, shape = backend_of(arrays[0]).xp, self.shapes[0]
        lead = tuple(arrays[0].shape[: arrays[0].ndim - len(shape)])
        weight = arrays[0].mT if self.kind == "transposed" else arrays[0]
        if len(arrays) == 2:
            out = self.shapes[1][0]
            weight = xp.reshape(weight, (*lead, out, math.prod(shape) // out))
            weight = xp.concat([weight, arrays[1][..., None]], axis=-1)
        return xp.reshape(weight, (*lead, self.size))

    def unpack(self, flat: Array) -> dict[str, Array]:
        """Undo `pack`."""
        xp, lead, shape, bias = backend_of(flat).xp, tuple(flat.shape[:-1]), self.shapes[0], []
        if len(self.shapes) == 2:
            out = self.shapes[1][0]
            joined = xp.reshape(flat, (*lead, out, self.size // out))
            flat, bias = joined[..., :-1], [joined[..., -1]]
        if self.kind == "transposed":
            weight = xp.reshape(flat, (*lead, *shape[::-1])).mT
        else:
            weight = xp.reshape(flat, (*lead, *shape))
        return dict(zip(self.parameters, [weight, *bias], strict=True))


@dataclass(frozen=True)
class Linearization:
    """A model's outputs for some rows, and the way to its Jacobians.

    ``pullback(directions)`` takes ``(n, k, *outputs.shape[1:])`` and gives each part's Jacobian
    of those ``k`` combinations of the outputs. Where the outputs are the only part's own,
    `direct` is its Jacobian, and nothing is propagated backwards.
    """

    outputs: Array
    pullback: Callable[[Array], dict[str, Jacobian]]
    direct: Direct | None = None


class Tap(ABC):
    """A model, seen through the parameters that were chosen.

    Attributes
    ----------
    parts
        Empty until `prepare` has seen some inputs.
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
    def take(self, inputs: Any, rows: slice) -> Any:
        """Some rows of the inputs."""

    @abstractmethod
    def prepare(self, inputs: Any) -> None:
        """The first time, look at the model with these inputs and `settle` its parts."""

    @abstractmethod
    def linearize(self, inputs: Any, differentiable: bool) -> Linearization | None:
        """None where the rows cannot be told apart inside the model, and must come one by one."""

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        """A context for using the model, which leaves it as it was."""
        return contextlib.nullcontext()

    def tracks(self, inputs: Any) -> bool:
        """Whether a prediction must be differentiable in these inputs."""
        return False

    def require_unchanged(self, thorough: bool = False) -> None:
        """Raise if a mutable model has changed since it was tapped. It is called often."""
        return

    def settle(self, parts: Sequence[Part]) -> None:
        """Set the parts, or confirm those of a saved posterior."""
        if self.parts and set(self.parts) != set(parts):
            names = sorted({part.name for part in set(self.parts) ^ set(parts)})
            raise InvalidValueError(
                f"The model does not match the posterior: it uses {names} in another way."
            )
        self.parts = self.parts or tuple(parts)

    def weights(self) -> Array:
        """The chosen parameters as one vector, part by part."""
        state = self.state()
        flat = [part.pack([state[name] for name in part.parameters]) for part in self.parts]
        return backend_of(flat[0]).xp.concat(flat)


def split_batch(batch: Any) -> tuple[Any, Any, Any]:
    """``(inputs, targets, sample_weight)`` of a tuple or a dict."""
    if isinstance(batch, Mapping):
        keys = [key for key in TARGET_KEYS if key in batch]
        if not keys:
            raise ShapeError(
                f"A batch has the keys {list(batch)}, but its targets need one of {TARGET_KEYS}."
            )
        return without_targets(batch), batch[keys[0]], batch.get("sample_weight")
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ShapeError(
            "Each batch must be (inputs, targets), (inputs, targets, sample_weight) or a dict, "
            f"not this {type(batch).__name__}. Put a single batch in a list."
        )
    return batch[0], batch[1], batch[2] if len(batch) == 3 else None


def without_targets(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs in a dict."""
    target = next((key for key in TARGET_KEYS if key in batch), None)
    return {key: value for key, value in batch.items() if key not in (target, "sample_weight")}


def select(subset: Any, names: Sequence[str], separator: str) -> list[str]:
    """Those of `names` that `subset` gives, by themselves or through a module that holds them."""
    wanted = [subset] if isinstance(subset, str) else list(subset)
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
