"""How targets meet a model's outputs: the axis of the classes, padding, weights and the shift."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, check_integer
from bnncore.backend.registry import numpy
from bnncore.errors import BnnError, InvalidValueError, ShapeError
from bnncore.maths.axes import move_axis, with_axes
from bnncore.typing import A, Array, ArrayLike

IGNORED = -100
SHIFT_ADVICE = (
    "Pass shift_labels=True if each position predicts the label of the next, as with Hugging "
    "Face's batches, or shift_labels=False if it predicts its own."
)
Shape = tuple[int, ...]


class Outcome(NamedTuple):
    """What scoring needs to know of a likelihood. `check` is its `Likelihood.check_targets`.

    The flags say whether the targets are labels of classes, and whether each output has its own.
    """

    check: Callable[[Call[Array], str, Array, Shape], Array]
    is_class: bool
    is_separable: bool


class Scored(NamedTuple):
    """Checked targets, with their weights by row, by position or by output; None stands for 1."""

    targets: Array
    weight: Array | None

    def weighted(self, x: Array) -> Array:
        """Each score in `x` ``(n, ...)`` times its weight. One of weight 0 may be infinite."""
        if self.weight is None:
            return x
        xp, weight = backend_of(x).xp, with_axes(self.weight, x.ndim)
        return weight * xp.where(weight == 0, xp.zeros_like(x), x)

    def by_position(self) -> tuple[Array, Array]:
        """The targets ``(n, t, ...)``, and a weight ``(n, t)`` for each position."""
        first = self.targets if self.targets.ndim == 2 else self.targets[..., 0]
        return self.targets, self.weighted(backend_of(first).xp.ones_like(first))

    def are_tokens(self, tokens: Array, ahead: int) -> bool:
        """Whether most labels are the token so far `ahead`, where the next differs from theirs."""
        arrays = tokens, *self.likeliest().by_position()
        if not all(backend_of(x).readable(x) for x in arrays):
            return False
        np, (own, labels, weights) = numpy(), (backend_of(x).to_host(x) for x in arrays)
        telling = (weights > 0) & (np.diff(own, append=-1) != 0)
        telling[:, own.shape[1] - ahead :] = False
        return bool(2 * (labels == np.roll(own, -ahead, 1))[telling].sum() > telling.sum())

    def shifted(self, shape: Shape, tokens: Array | None = None) -> "Scored":
        """Each position's next target, for outputs of this `shape`. The last position has none.

        Labels that are already the next of these `tokens` are refused.
        """
        if tokens is not None and self.are_tokens(tokens, 1):
            raise InvalidValueError(
                "The model's own loss shifts the labels, but these are the next tokens already. "
                f"Give the tokens themselves, or fit again. {SHIFT_ADVICE}"
            )
        if len(shape) != 3:
            raise ShapeError(f"shift_labels needs outputs (n, t, c), but they have shape {shape}.")
        xp, (targets, weight) = backend_of(self.targets).xp, self.by_position()
        weight = xp.concat([weight[:, 1:], 0 * weight[:, :1]], axis=1)
        return Scored(xp.roll(targets, -1, axis=1), weight)

    def shifted_if(self, condition: Array, shape: Shape) -> "Scored":
        """`shifted` if the `condition` ``()`` holds, which need not be readable."""
        xp, shifted = backend_of(condition).xp, self.shifted(shape).by_position()
        pairs = zip(shifted, self.by_position(), strict=True)
        return Scored(*(xp.where(condition, *pair) for pair in pairs))

    def likeliest(self) -> "Scored":
        """The targets of outputs ``(n, t, c)`` as class indices, if they are probabilities."""
        if self.targets.ndim == 2:
            return self
        xp = backend_of(self.targets).xp
        return Scored(xp.astype(xp.argmax(self.targets, axis=-1), self.targets.dtype), self.weight)

    def equal_to(self, tokens: Array) -> Array:
        """Whether all targets that count are likeliest at these `tokens`, as an array ``()``."""
        targets, weight = self.likeliest().by_position()
        return backend_of(tokens).xp.all((targets == tokens) | (weight == 0))


def read_class_weight(given: ArrayLike[Array] | None) -> tuple[float, ...] | None:
    """The weights of the classes as plain numbers."""
    if given is None:
        return None
    if isinstance(given, dict | str):
        raise InvalidValueError(
            f"class_weight must be a list or an array with one number per class, not {given!r}."
        )
    call, (weights,) = accept(class_weight=given)
    if weights.ndim != 1:
        raise ShapeError(f"class_weight must be a vector, but has shape {tuple(weights.shape)}.")
    return tuple(call.ops.to_host(call.non_negative("class_weight", weights)).tolist())


def read_weight(call: Call[A], weight: A, shape: Shape, is_separable: bool) -> A:
    """Sample weights in the shape of the rows, of the positions or, if they may, of the outputs."""
    forms = {"row": shape[:1], "position": shape[:-1]} | ({"output": shape} if is_separable else {})
    for form in forms.values():
        if tuple(weight.shape) in (form, (*form, 1)):
            return backend_of(weight).xp.reshape(call.non_negative("sample_weight", weight), form)
    distinct = {tuple(form): unit for unit, form in reversed(forms.items())}
    wanted = " or ".join(f"{form} for each {unit}" for form, unit in sorted(distinct.items()))
    raise ShapeError(f"sample_weight has shape {tuple(weight.shape)}, but must have {wanted}.")


def _times(weight: Array | None, more: Array) -> Array:
    if weight is None:
        return more
    count = max(weight.ndim, more.ndim)
    return with_axes(weight, count) * with_axes(more, count)


@dataclass(frozen=True)
class Scoring:
    """The arguments of these names, which ``fit_laplace`` and the metrics share."""

    class_axis: int = -1
    ignore_index: int | None = IGNORED
    class_weight: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if check_integer("class_axis", self.class_axis, -32) == 0:
            raise InvalidValueError("class_axis cannot be 0, which is the axis of the rows.")
        if self.ignore_index is not None:
            check_integer("ignore_index", self.ignore_index, -(2**63))

    def axis(self, shape: Shape) -> int:
        """The place of the classes in outputs of this shape, counted from 0."""
        count = max(len(shape), 2)  # a vector of outputs is a column
        if not -count < self.class_axis < count:
            raise ShapeError(
                f"class_axis is {self.class_axis}, but the outputs have shape {tuple(shape)}, with "
                "the rows on the first axis."
            )
        return self.class_axis % count

    def other_axes(self, shape: Shape, targets: Shape) -> list[int]:
        """The other axes of outputs of this `shape` that index `targets` would fit as well."""
        places = (k for k in range(1, len(shape)) if k != self.axis(shape))
        forms = {
            k: ((*shape[:k], *shape[k + 1 :]), (*shape[:k], 1, *shape[k + 1 :])) for k in places
        }
        return [k for k, own in forms.items() if tuple(targets) in own]

    def read(
        self,
        call: Call,
        name: str,
        targets: Array,
        weight: Array | None,
        shape: Shape,
        outcome: Outcome,
    ) -> Scored:
        """Check targets and sample weights against outputs of this `shape` ``(n, ..., c)``.

        They are in the model's own layout, and come back with the classes last. An ignored label
        becomes 0, with the weight 0.
        """
        if len(shape) == 1:
            targets, weight = self.read(call, name, targets, weight, (*shape, 1), outcome)
            return Scored(targets[:, 0], weight)
        axis = self.axis(shape)
        own_shape = (*shape[:axis], *shape[axis + 1 :], shape[axis])

        def laid_out(x: Array) -> Array:
            return move_axis(x, axis, -1) if x.ndim == len(shape) else x

        try:
            checked, seen = self._checked(call, name, laid_out(targets), own_shape, outcome)
        except BnnError as error:
            error.args = (error.args[0] + self._advice(shape, targets, outcome),)
            raise
        if weight is not None:
            weight = read_weight(call, laid_out(weight), own_shape, outcome.is_separable)
        if seen is not None:
            weight = _times(weight, seen)
        if self.class_weight is not None:
            checked, by_class = self._by_class(checked, own_shape, outcome)
            weight = _times(weight, by_class)
        if weight is not None and weight.ndim == len(shape) and own_shape[-1] == 1:
            weight = weight[..., 0]
        return Scored(checked, weight)

    def _checked(
        self, call: Call[Array], name: str, targets: Array, shape: Shape, outcome: Outcome
    ) -> tuple[Array, Array | None]:
        """The checked targets and, if some may be ignored, 1 for each of the others."""
        xp, seen = call.xp, None
        if not outcome.is_class:
            if self.ignore_index not in (None, IGNORED) or self.class_weight is not None:
                raise InvalidValueError(
                    "ignore_index and class_weight are for labels of classes. To leave other "
                    "targets out, give a sample_weight of 0 at their positions."
                )
        elif self.ignore_index is not None and (outcome.is_separable or targets.shape != shape):
            seen = targets != self.ignore_index
            readable = call.ops.readable(seen)
            # Weights by output cost the shortcuts, so a tracer does not get them on a guess.
            if call.ops.all_true(seen) if readable else outcome.is_separable and shape[-1] > 1:
                seen = None
            else:
                targets = xp.where(seen, targets, xp.zeros_like(targets))
        targets = outcome.check(call, name, targets, shape)
        if seen is None:
            return targets, None
        lead = shape if outcome.is_separable else shape[:-1]
        return targets, xp.reshape(xp.astype(seen, targets.dtype), lead)

    def _advice(self, shape: Shape, targets: Array, outcome: Outcome) -> str:
        if len(shape) < 3:
            return ""
        axes = self.other_axes(shape, targets.shape)
        if outcome.is_separable:
            axes = [k for k in axes if shape[k] == 1 and targets.ndim < len(shape)]
        elif tuple(targets.shape) == tuple(shape):
            xp, others = backend_of(targets).xp, set(range(1, len(shape))) - {self.axis(shape)}
            axes = [k for k in others if bool(xp.all(xp.abs(xp.sum(targets, axis=k) - 1) < 0.01))]
        if not axes:
            return ""
        return (
            f" The outputs have shape {tuple(shape)}, and the targets fit classes on axis "
            f"{axes[0]}: pass class_axis={axes[0]}."
        )

    def _by_class(self, targets: Array, shape: Shape, outcome: Outcome) -> tuple[Array, Array]:
        """The targets and their weights, under which each class's term has the class's weight."""
        ops, classes = backend_of(targets), 2 if outcome.is_separable else shape[-1]
        xp, host = ops.xp, numpy().asarray(self.class_weight)
        if len(host) != classes:
            raise ShapeError(
                f"class_weight has {len(host)} entries, but there are {classes} classes"
                + (": no and yes." if outcome.is_separable else ".")
            )
        weights = ops.from_host(host, targets.dtype, ops.device(targets))
        if outcome.is_separable:
            shares = targets * weights[1]
            divisor = total = shares + (1 - targets) * weights[0]
        elif targets.ndim == len(shape):
            shares = targets * weights
            total = xp.sum(shares, axis=-1)
            divisor = total[..., None]
        else:
            index = xp.astype(xp.reshape(targets, (-1,)), xp.int32)
            return targets, xp.reshape(xp.take(weights, index, axis=0), targets.shape)
        ones = xp.ones_like(divisor)
        return xp.where(divisor > 0, shares / xp.where(divisor > 0, divisor, ones), targets), total
