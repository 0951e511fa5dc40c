"""Which of a model's outputs a posterior is about, and how they are laid out for a likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_integer
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.factored import DirectJacobian
from bnncore.maths.axes import move_axis, with_axes
from bnncore.predictions.labels import IGNORED, Scoring, read_class_weight
from bnncore.typing import Array, ArrayLike, HostArray

Position: TypeAlias = int | Literal["last"] | None
MASKS = ("decoder_attention_mask", "attention_mask")
"""The names of inputs that are 0 at padding. The first that is there belongs to the outputs."""


def attention_masks(inputs: object) -> list[Array]:
    """The masks ``(n, t)`` among a model's inputs, as booleans that are true at real tokens."""
    named = inputs if isinstance(inputs, Mapping) else {}
    return [named[name] != 0 for name in MASKS if getattr(named.get(name), "ndim", 0) == 2]


@record(
    static=(
        "ignore_index",
        "class_weight",
        "shift_labels",
        "position",
        "classes",
        "inputs",
        "own_shifts",
        "heads",
    )
)
class Readout:
    """The arguments of ``fit_laplace`` about outputs and labels, and what the fit has settled.

    Attributes
    ----------
    axis_in_doubt
        Whether `class_axis` is only the default, which no labels have confirmed yet.
    decodes
        Whether the model is an encoder-decoder.
    inputs
        The names of the model's inputs that would otherwise be taken for targets or weights.
    own_shifts
        The values of `shift_labels` that reproduce the model's own loss, if that was asked.
    whole
        Whether each batch goes through the model whole, and its rows are those of the outputs.
    heads
        The names of the model's outputs, which the tap lays side by side, if it returns a dict.
    """

    class_axis: int = -1
    ignore_index: int | None = IGNORED
    class_weight: tuple[float, ...] | None = None
    shift_labels: bool | None = None
    position: Position = None
    classes: tuple[int, ...] | None = None
    axis_in_doubt: bool = False
    decodes: bool = False
    inputs: tuple[str, ...] = ()
    own_shifts: tuple[bool, ...] | None = None
    whole: bool = False
    heads: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        class_axis: int | None = None,
        ignore_index: int | None = IGNORED,
        class_weight: ArrayLike[Array] | None = None,
        shift_labels: bool | None = None,
        output_position: Position = None,
        output_classes: Sequence[int] | Array | None = None,
    ) -> "Readout":
        """Check these arguments of `fit_tap`."""
        axis = -1 if class_axis is None else class_axis
        scoring = Scoring(axis, ignore_index, read_class_weight(class_weight))
        if not isinstance(shift_labels, bool | None):
            raise InvalidValueError(
                f"shift_labels must be True, False or None, not {shift_labels!r}."
            )
        if isinstance(output_position, str) and output_position != "last":
            raise InvalidValueError(
                f'output_position must be "last" or an integer, not {output_position!r}.'
            )
        if not isinstance(output_position, str | None):
            output_position = check_integer("output_position", output_position, -(2**31))
        return cls(
            int(axis),
            None if ignore_index is None else int(ignore_index),
            scoring.class_weight,
            shift_labels,
            output_position,
            None if output_classes is None else _read_classes(output_classes),
            class_axis is None,
        )

    @property
    def scoring(self) -> Scoring:
        """How labels meet the chosen outputs. At one position, the classes are all that is left."""
        axis = self.class_axis if self.position is None else -1
        return Scoring(axis, self.ignore_index, self.class_weight)

    @property
    def count(self) -> int | None:
        """The number of chosen outputs in a row, if that does not depend on the model."""
        return len(self.classes) if self.classes and self.position is not None else None

    def view(self, inputs: object, outputs: Array) -> "OutputView":
        """The map from a model's `outputs` for some `inputs` to the chosen ones."""
        shape = tuple(outputs.shape)
        axis, positions = Scoring(self.class_axis).axis(shape), None
        if self.classes is not None and (len(shape) < 2 or max(self.classes) >= shape[axis]):
            raise ShapeError(
                f"output_classes has the index {max(self.classes)}, but the outputs have shape "
                f"{shape}, with the classes on axis {axis}."
            )
        if self.position is not None:
            if len(shape) != 3:
                raise ShapeError(
                    f"output_position needs outputs with one axis of positions, but they have "
                    f"shape {shape}."
                )
            positions = _positions(self.position, inputs, outputs, shape[3 - axis])
        return OutputView(shape, axis, positions, self.classes)


ALL_OUTPUTS = Readout()
"""The defaults."""


def _read_classes(given: Sequence[int] | Array) -> tuple[int, ...]:
    values = numpy().asarray(given.tolist() if hasattr(given, "tolist") else given)
    values = values[:, 0] if values.shape[1:] == (1,) else values  # as a tokenizer gives them
    if values.ndim != 1 or values.dtype.kind not in "iu" or values.size == 0 or values.min() < 0:
        raise InvalidValueError(f"output_classes must be a list of indices, not {given!r:.80}.")
    if len(set(values.tolist())) < len(values):
        raise InvalidValueError(f"output_classes has an index twice: {values.tolist()!r:.80}.")
    return tuple(values.tolist())


def _positions(position: int | str, inputs: object, outputs: Array, length: int) -> Array:
    """The chosen position in each row, ``(n,)``."""
    ops, rows = backend_of(outputs), outputs.shape[0]
    xp, device = ops.xp, ops.device(outputs)
    if isinstance(position, int):
        if not -length <= position < length:
            raise ShapeError(f"output_position is {position}, but there are {length} positions.")
        return 0 * xp.arange(rows, device=device) + position % length
    masks = attention_masks(inputs)
    has_own = not isinstance(inputs, Mapping) or "decoder_input_ids" not in inputs
    if not masks or tuple(masks[0].shape) != (rows, length) or not (has_own or len(masks) > 1):
        raise ShapeError(
            'output_position="last" finds each row\'s last token by a mask of shape '
            f"{(rows, length)}, so the inputs must be a dict with an attention_mask (or a "
            "decoder_attention_mask). If no row is padded at its end, use output_position=-1."
        )
    index = xp.arange(length, device=device)
    last = xp.max(xp.where(masks[0], index, xp.zeros_like(index) - 1), axis=1)
    call, (counts,) = accept(last=last + 1, like=outputs)
    call.require("A row's attention_mask", counts, counts > 0, "1 for at least one token")
    return last


def _take(x: Array, indices: Sequence[int] | HostArray, axis: int) -> Array:
    ops = backend_of(x)
    index = ops.from_host(numpy().asarray(indices), ops.xp.int32, ops.device(x))
    return ops.xp.take(x, index, axis=axis)


class OutputView(NamedTuple):
    """The linear map from a model's outputs to the chosen ones, which have their classes last.

    Attributes
    ----------
    shape, axis
        The shape of the model's outputs, and the place of the classes in it.
    positions, classes
        The indices of one position in each row and of the classes; None stands for all.
    """

    shape: tuple[int, ...]
    axis: int
    positions: Array | None
    classes: tuple[int, ...] | None

    @property
    def arranged(self) -> tuple[int, ...]:
        """The model's shape with the classes last."""
        shape, axis = self.shape, self.axis
        return (*shape[:axis], *shape[axis + 1 :], *shape[axis : axis + 1])

    def _flat_positions(self, positions: Array) -> Array:
        ops = backend_of(positions)
        starts = self.arranged[1] * ops.xp.arange(self.shape[0], device=ops.device(positions))
        return starts + positions

    def _at_positions(self, positions: Array) -> Array:
        """``(n, t)``: 1 at each row's chosen position."""
        ops = backend_of(positions)
        index = ops.xp.arange(self.arranged[1], device=ops.device(positions))
        return ops.xp.astype(positions[:, None] == index, positions.dtype)

    def unread(self) -> list[Array]:
        """A mask ``(n, t)`` of the positions that are left out, if any are."""
        return [] if self.positions is None else [self._at_positions(self.positions) == 0]

    def chosen(self, x: Array) -> Array:
        """The chosen entries of `x` ``(..., *shape)``."""
        xp, lead = backend_of(x).xp, x.ndim - len(self.shape)
        if self.classes is not None:
            x = _take(x, self.classes, lead + self.axis)
        if len(self.shape) > 2:
            x = move_axis(x, lead + self.axis, -1)
        if self.positions is None:
            return x
        flat = xp.reshape(x, (*x.shape[:lead], -1, x.shape[-1]))
        return xp.take(flat, self._flat_positions(self.positions), axis=lead)

    def spread(self, directions: Array) -> Array:
        """The transpose: `directions` ``(n, k, ...)`` in the model's outputs, with zeros added."""
        ops, (n, k), arranged = backend_of(directions), directions.shape[:2], self.arranged
        xp, middle = ops.xp, arranged[1:-1] if self.positions is None else (1,)
        if self.positions is not None or self.classes is not None:
            directions = xp.reshape(directions, (n, k, *middle, -1))
        if self.positions is not None:
            picks = xp.astype(self._at_positions(self.positions), directions.dtype)
            directions = directions * with_axes(picks[:, None, :], 4)
        if self.classes is not None:
            padded = xp.concat([directions, xp.zeros_like(directions[..., :1])], axis=-1)
            source = numpy().full(arranged[-1], len(self.classes))
            source[list(self.classes)] = range(len(self.classes))
            directions = _take(padded, source, padded.ndim - 1)
        directions = xp.reshape(directions, (n, k, *arranged[1:]))
        return move_axis(directions, -1, self.axis + 1) if len(arranged) > 2 else directions

    def direct(self, jacobian: DirectJacobian | None, axis: int | None) -> DirectJacobian | None:
        """The chosen outputs' Jacobian, if they are all the features of a last layer on `axis`."""
        if jacobian is None or self.classes is not None:
            return None
        if len(self.shape) > 2 and (-1 if axis is None else axis) % len(self.shape) != self.axis:
            return None
        if self.positions is None:
            return jacobian
        xp, rows = backend_of(jacobian.a).xp, self._flat_positions(self.positions)
        return replace(jacobian, a=xp.take(jacobian.a, rows, axis=0))
