"""What an adapter supplies so that the core can fit a framework's model."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeVar, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import copy
from bnncore.backend.memory import CHUNK, chunks
from bnncore.backend.pickles import stored
from bnncore.backend.registry import is_symbolic
from bnncore.errors import BackendError, InvalidValueError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import DirectJacobian
from bnncore.jacobians.joined import JoinedJacobian
from bnncore.maths.linalg import concat, epsilon, stack, transpose
from bnncore.networks.calling import count_rows
from bnncore.networks.part import Part
from bnncore.networks.readout import ALL_OUTPUTS
from bnncore.networks.witness import Function, Witness, few_rows
from bnncore.typing import A, Array

T = TypeVar("T")


@dataclass(frozen=True)
class Linearization:
    """A model's outputs for some rows, and the way to its Jacobians.

    Parameters
    ----------
    outputs
        The outputs ``(n, ...)``.
    pullback
        Takes directions ``(n, k, *outputs.shape[1:])``, which are ``k`` combinations of each row's
        outputs. It gives the Jacobian ``(n, k, part.size)`` of those combinations for the name of
        each part, in the order of `Tap.parts`. It may be called several times.
    direct
        The Jacobian, if there is only one part and the outputs are its own. Nothing is then
        propagated backwards.
    epsilon
        The precision that the model works in. If it is left out, it is that of the outputs.
    squashed
        Whether the model is known to end in a softmax or a sigmoid.
    saved
        Whatever the tap's own `Tap.times` and `Tap.transpose_times` need of this pass.
    feature_axis
        The axis of the outputs that holds the last layer's features, if that is known. Without
        it, those of `direct` are on the last axis.
    """

    outputs: Array
    pullback: Callable[[Any], dict[str, Jacobian]]
    direct: DirectJacobian | None = None
    epsilon: float = 0.0
    squashed: bool = False
    saved: Any = None
    feature_axis: int | None = None

    def __post_init__(self) -> None:
        if not self.epsilon:
            object.__setattr__(self, "epsilon", epsilon(self.outputs))


class LeftOutError(InvalidValueError):
    """Some `inputs` need parameters that belong to the subset, but that no earlier rows did."""

    inputs: object

    @classmethod
    def of(cls, names: Sequence[str], inputs: object) -> "LeftOutError":
        error = cls(
            f"These rows use {list(names)[:8]}, which no earlier rows did, so the posterior lacks "
            "them. Fit on a list of batches or a loader, with rows that use them."
        )
        error.inputs = inputs
        return error


def unit_directions(shape: tuple[int, ...], some: slice, like: A) -> A:
    """Directions ``(n, k, *shape)`` that each pick one of some entries, for the rows of `like`."""
    ops = backend_of(like)
    xp, index = ops.xp, ops.xp.arange(math.prod(shape), device=ops.device(like))
    units = xp.reshape(xp.astype(index[some, None] == index, like.dtype), (1, -1, *shape))
    return xp.broadcast_to(units, (like.shape[0], *units.shape[1:]))


@stored
class Tap(ABC):
    """A model, seen through the parameters that were chosen.

    A subclass writes `state`, `outputs` and `linearize`. The other methods have defaults for a
    model whose inputs are one array with the rows on its first axis.

    Attributes
    ----------
    parts
        The blocks of the posterior: those of a saved one, or else what `prepare` finds. A tap gives
        the Jacobian of any part, in factors where it can.
    row_cost, output_cost
        How many numbers a row needs in memory, and how many more it needs for each output. The
        core splits large batches by them.
    readout
        Which outputs count, and how labels meet them. The core sets it, and applies it.
    """

    parts: tuple[Part, ...] = ()
    row_cost = output_cost = 0
    readout = ALL_OUTPUTS
    _mixes_positions = False  # whether some run has shown that
    _unpack: Callable[[Any], object] | None = None
    _witness: Witness | None = None
    _is_causal: bool | None = None  # from format 2: whether to shift labels that are the tokens
    # The built-in taps find these: the positions in a row of each part that is a last layer, the
    # parameters that no pass has needed yet, and those of them that were used to no effect.
    _last_layers: Mapping[str, int] = MappingProxyType({})
    _dormant: frozenset[str] = frozenset()
    _unreached: Sequence[str] = ()
    _subset: object = None

    @abstractmethod
    def state(self) -> Mapping[str, Array]:
        """List the model's arrays.

        Returns
        -------
        All of its parameters and buffers by name, in its own order.
        """

    @abstractmethod
    def outputs(self, inputs: Any) -> Array:
        """Run the model, with no shortcut.

        Parameters
        ----------
        inputs
            ``n`` rows, as `convert` or `take` gave them.

        Returns
        -------
        The outputs ``(n, ...)``.
        """

    @abstractmethod
    def linearize(self, inputs: Any, differentiable: bool) -> Linearization:
        """Run the model, and keep what its Jacobians need.

        Parameters
        ----------
        inputs
            ``n`` rows, as `convert` or `take` gave them.
        differentiable
            Whether the results must be differentiable in the inputs. It is true only if `tracks`
            says so.

        Returns
        -------
        The outputs and the way to their Jacobians, with any shortcut in them checked.
        """

    def times(self, linear: Linearization, vectors: Array) -> Array:
        """Compute ``J v``: how the outputs change along some directions in the parameters.

        The default pulls back every output. Override it if the framework has a forward mode, whose
        cost does not grow with the number of outputs.

        Parameters
        ----------
        linear
            What `linearize` gave. If that is differentiable in the inputs, the result must be too.
        vectors
            ``(k, d)``, in the order of `weights`, with ``k`` at least 1.

        Returns
        -------
        The changes ``(k, n, ...)``, in the dtype of `vectors`.
        """
        xp, (n, *shape) = backend_of(vectors).xp, linear.outputs.shape
        size, like, parts = math.prod(shape), xp.zeros_like(linear.outputs, dtype=vectors.dtype), []
        for some in chunks(size, n * max(size, self.output_cost), 4 * CHUNK):
            jacobians = linear.pullback(unit_directions(tuple(shape), some, like))
            parts.append(JoinedJacobian(list(jacobians.values())).times(transpose(vectors)))
        changes = xp.permute_dims(concat(parts, axis=1), (2, 0, 1))
        return xp.reshape(changes, (vectors.shape[0], n, *shape))

    def transpose_times(self, linear: Linearization, directions: Array) -> Array:
        """Compute ``J'u``: the gradients of ``sum(u * outputs)``, summed over the rows.

        The default pulls back each direction. Override it if the framework can give that sum
        without each row's own gradient.

        Parameters
        ----------
        linear
            What `linearize` gave.
        directions
            ``(k, n, ...)``, with ``k`` at least 1.

        Returns
        -------
        The gradients ``(k, d)``, in the order of `weights` and the dtype of `directions`.
        """
        ops, (k, n), columns = backend_of(directions), directions.shape[:2], []
        ones = ops.xp.ones((n, 1, 1), dtype=directions.dtype, device=ops.device(directions))
        for index in range(k):
            jacobians = linear.pullback(directions[index, ...][:, None, ...])
            columns.append(JoinedJacobian(list(jacobians.values())).transpose_times(ones)[:, 0])
        return stack(columns)

    def prepare(self, inputs: Any) -> None:
        """Look at the model before a batch is used, and set `parts` if they are still empty.

        The default makes each floating-point array in `state` a part without Kronecker factors.

        Parameters
        ----------
        inputs
            A batch with at least one row.
        """
        floats = self._floating_state()
        self.parts = self.parts or tuple(Part.other(name, x) for name, x in floats.items())
        self.output_cost = self.output_cost or sum(p.size for p in self.parts if p.kind == "other")

    def convert(self, value: object, name: str) -> Any:
        """Turn what a user gave into the framework's arrays.

        Parameters
        ----------
        value
            Inputs, targets, sample weights or a noise variance.
        name
            What it is called in errors. Inputs are called ``"inputs"`` or ``"x"``.

        Returns
        -------
        The value on the model's device. The default gives one array, which takes the dtype of the
        parameters if it holds floating-point numbers.
        """
        like = next(iter(self._floating_state().values()))
        ops, source = backend_of(like), backend_of(cast(Array, value))
        array = source.plain(value, name)
        if source.name != ops.name:
            array = ops.xp.asarray(source.to_host(array), device=ops.device(like))
        differs = ops.xp.isdtype(array.dtype, "real floating") and array.dtype != like.dtype
        return ops.xp.astype(array, like.dtype) if differs else array

    def by_name(self, values: object) -> object:
        """Name the arrays in a container of the same form as the model's parameters.

        Parameters
        ----------
        values
            What a user gave as ``prior_mean``.

        Returns
        -------
        A mapping with the names of `state`. Anything that is no such container comes back as it
        is, which is all that the default does.
        """
        return values

    def aliases(self) -> Mapping[str, Sequence[str]]:
        """List the other names by which users know the parameters, as a tied weight has two.

        Returns
        -------
        Further names for some of those in `state`. The default has none.
        """
        return {}

    def leaves(self, inputs: Any) -> Mapping[str, Array]:
        """List the arrays in the inputs.

        Parameters
        ----------
        inputs
            What `convert` gave.

        Returns
        -------
        The arrays, under names for errors. The length of the first one is the number of rows.
        """
        return {"inputs": inputs}

    def take(self, inputs: Any, rows: slice | list[int]) -> Any:
        """Select some rows.

        Parameters
        ----------
        inputs
            What `convert` gave.
        rows
            A slice, or a list of indices that may repeat.

        Returns
        -------
        Inputs of the same form that hold those rows.
        """
        if isinstance(rows, slice):
            return inputs[rows, ...]
        ops = backend_of(inputs)
        return ops.xp.take(inputs, ops.xp.asarray(rows, device=ops.device(inputs)), axis=0)

    def copy(self, value: Any) -> object:
        """Protect a batch from a loader that fills the same buffers again.

        Parameters
        ----------
        value
            What `convert` gave.

        Returns
        -------
        The same values, safe from later writes to their source.
        """
        return copy(value)

    def rows_at_once(self, batches: object, inputs: object, outputs: int) -> int:
        """Say how far a fit may join small batches, to pay what every pass costs less often.

        Parameters
        ----------
        batches
            The caller's loader. It would be read ahead, so it must be of a kind that can change
            neither the model nor an earlier batch.
        inputs
            Those of one of its batches, before `convert`. Only single arrays are ever joined.
        outputs
            How many backward passes each row takes at a time, at most.

        Returns
        -------
        A number of rows whose passes need little memory. The default, 0, joins nothing.
        """
        return 0

    def evaluating(self) -> contextlib.AbstractContextManager[object]:
        """Put the model into its form for inference.

        Returns
        -------
        The context in which the core uses the model. It must leave the model as it was.
        """
        return contextlib.nullcontext()

    def tracks(self, inputs: object) -> bool:
        """Decide whether a prediction must be differentiable in its inputs.

        Parameters
        ----------
        inputs
            The inputs as the user gave them.

        Returns
        -------
        The value of ``differentiable`` for `linearize`.
        """
        return False

    def require_unchanged(self, thorough: bool = False) -> None:
        """Raise an `InvalidValueError` if the model has changed since it was tapped.

        The default does nothing, which is right for a model that cannot change.

        Parameters
        ----------
        thorough
            Whether to read everything, as before saving. Each prediction makes the quick check.
        """
        return

    def converted(self, convert: Callable[[Array], Array]) -> "Tap":
        """Follow the posterior to another dtype or device, for `bnncore.convert`.

        The default gives the tap itself, which is right if `state` shows the model as its user has
        since moved it. The core refuses a result whose weights are not beside the posterior.

        Parameters
        ----------
        convert
            What was done to each of the posterior's arrays. A tap that holds the model's arrays
            itself does the same to them.

        Returns
        -------
        A tap with the same `parts`.
        """
        return self

    @property
    def parameter_names(self) -> list[str]:
        """The names of the chosen parameters."""
        return list(dict.fromkeys(name for part in self.parts for name in part.parameters))

    def count_rows(self, inputs: object) -> int:
        """Count the rows.

        Parameters
        ----------
        inputs
            What `convert` gave.

        Returns
        -------
        The length of the first of its `leaves`.
        """
        return count_rows(self.leaves(inputs))

    def unfactor(self, names: Sequence[str]) -> None:
        """Give up the Kronecker factors of some parameters.

        Parameters
        ----------
        names
            Each of these, and each parameter that shares a part with one, becomes its own part.
        """
        state, parts, lost, before = self.state(), dict[str, Part](), set(names), set[str]()
        while lost != before:  # a parameter that is cut into slices is in several parts
            before = set(lost)
            lost.update(*(p.parameters for p in self.parts if before.intersection(p.parameters)))
        for part in self.parts:
            if lost.isdisjoint(part.parameters):
                parts[part.name] = part
            else:
                parts |= {name: Part.other(name, state[name]) for name in part.parameters}
        self.parts = tuple(parts.values())

    def weights(self) -> Array:
        """Gather the chosen parameters.

        Returns
        -------
        One vector ``(d,)`` that holds each part as `Part.pack` orders it.
        """
        state = self.state()
        flat = [part.pack(state) for part in self.parts]
        ops = backend_of(flat[0])
        if len(devices := {str(ops.device(x)) for x in flat} - {"None"}) > 1:
            raise BackendError(
                f"The chosen weights are on the devices {sorted(devices)}. Move the model to one, "
                "or choose a subset that is on one."
            )
        return ops.xp.concat(flat)

    def _few_of(self, inputs: Any) -> Any:
        count = self.count_rows(inputs)
        return inputs if is_symbolic(count) else self.take(inputs, few_rows(count))

    def _function(self, inputs: Any) -> Function | None:
        """The model on these rows at other weights. Without it, Jacobians are taken on trust."""
        return None

    def _weight_names(self) -> list[str]:
        """The names of all floating-point parameters, chosen or not."""
        return list(self._floating_state())

    def _trainable_sizes(self) -> dict[str, int]:
        """The number of entries in each parameter that ``subset="all"`` could take."""
        return {name: math.prod(x.shape) for name, x in self._floating_state().items()}

    def _over_all(self) -> "Tap | None":
        """A new tap of the same model over all those parameters, if one can be made."""
        return None

    def _goes_by_row(self) -> bool:
        """Whether some Jacobians take a pass for each row."""
        return False

    def _eagerly(self, function: Callable[[], T]) -> T:
        """Call a prediction, which a framework may have to keep from its compiler."""
        return function()

    def _result(self, inputs: Any) -> object:
        """What the model returns, or something of the same form and shapes."""
        return self.outputs(inputs)

    def _takes_labels(self) -> bool:
        return False

    def _attempt(self, inputs: Any) -> tuple[Array | None, float | None]:
        """The outputs and the loss of a model that `_takes_labels`, if it gives them."""
        return None, None

    def _include(self, inputs: Any) -> None:
        """Add the parts whose lack raised a `LeftOutError` for these `inputs`."""
        raise NotImplementedError

    def _require_named(self) -> None:
        """After a fit, refuse a name in the subset that has not reached the outputs."""
        return

    def _confirmed_now(self) -> bool:
        """Refuse a changed function, and say whether it could be tested."""
        return bool(self._witness and self._witness.confirmed(self))

    def _floating_state(self) -> dict[str, Array]:
        state = self.state().items()
        floats = {k: x for k, x in state if backend_of(x).xp.isdtype(x.dtype, "real floating")}
        if not floats:
            raise InvalidValueError(f"{type(self).__name__}.state() has no floating-point array.")
        return floats
