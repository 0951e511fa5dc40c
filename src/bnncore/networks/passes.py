"""Passes over a model's data, in runs of rows and of outputs that bound the memory."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.backend.memory import CHUNK, chunks, reserve
from bnncore.backend.registry import is_symbolic
from bnncore.errors import InvalidValueError
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.factored import DirectJacobian
from bnncore.jacobians.root import Root
from bnncore.maths.axes import by_rows, move_axis, row_weights
from bnncore.maths.linalg import concat, transpose
from bnncore.maths.softmax import class_shares
from bnncore.networks.positions import are_apart, as_rows
from bnncore.networks.readout import OutputView, attention_masks
from bnncore.networks.tap import Linearization, Tap, unit_directions
from bnncore.posterior.run import Jacobians, Outputs, Run
from bnncore.posterior.slow import SlowWork
from bnncore.typing import Array, Rng

OUTPUTS_AT_ONCE = 16
_MANY_OUTPUTS = 32  # with fewer, no option saves enough to be worth a warning
_OTHER_AXIS = "The last layer has its features on axis {0}: with class_axis={0}, it needs none."


def _budget(tap: Tap) -> int:
    """A run must be large beside the curvature, which is touched once per run."""
    return max(4 * CHUNK, min(4 * sum(part.size for part in tap.parts), 16 * CHUNK))


def _signs(x: Array) -> Array:
    return 2 * backend_of(x).xp.astype(x > 0, x.dtype) - 1


def _units(like: Array, shape: tuple[int, ...], ends: tuple[int | None, int]) -> Array:
    return unit_directions(shape, slice(*ends), like)


def _directions(root: Root, z: Array, scale: Array | None) -> Array:
    return root.directions(z if scale is None else z * scale[:, None, ..., None])


def _is_recorded(x: object) -> bool:
    """Whether `x` is an array with values, whose history automatic differentiation is keeping."""
    if not hasattr(x, "shape"):
        return False
    array = cast("Array", x)
    ops = backend_of(array)
    return ops.readable(array) and ops.differentiable(lambda _: False, lambda _: True, array)


def _split(root: Root) -> tuple[Array | None, Array | None]:
    """A root's weights as those of the rows, and the square roots of the rest by position."""
    if root.weight is None or root.weight.ndim == 1:
        return root.weight, None
    xp, rows = backend_of(root.weight).xp, row_weights(root.weight)
    shape = rows.shape[0], *[1] * (root.weight.ndim - 1)
    divisor = xp.reshape(xp.where(rows > 0, rows, xp.ones_like(rows)), shape)
    return rows, xp.sqrt(root.weight / divisor)


@dataclass(frozen=True)
class NetworkRun(Run):
    """The chosen outputs of some `rows` of a batch, with their classes last.

    Attributes
    ----------
    inputs, linear, view
        These rows, the model's pass over them, and the way from its outputs to the chosen ones.
    direct
        The Jacobian of a last layer that needs no backward pass. Each position is then a row of
        `outputs`.
    slow, siblings
        What warns of many backward passes, and how many runs like this one the batch has.
    is_split
        Whether each position is a row of `outputs` although it needs a backward pass.
    """

    tap: Tap
    rows: slice
    inputs: object
    linear: Linearization
    view: OutputView
    direct: DirectJacobian | None
    slow: SlowWork | None
    siblings: float
    is_split: bool = False

    def by_output(self) -> "NetworkRun":
        """The same run with each output as a position of its own, so that it can have a weight."""
        outputs = backend_of(self.outputs).xp.reshape(self.outputs, (*self.shape, 1))
        return replace(self, outputs=outputs, direct=None, is_split=False)

    def _units(self, shape: tuple[int, ...], some: slice) -> Array:
        """Directions ``(n, k, *shape)`` that each pick one of some entries."""
        ops, ends = backend_of(self.outputs), (some.start, some.stop)
        return ops.speculate(_units, self.outputs, shape=shape, ends=ends)

    @property
    def _output_cost(self) -> int:
        """The numbers that one direction needs. A later batch may be longer than the first."""
        return max(self.shape[0] * self.tap.output_cost, math.prod(self.view.shape))

    def _some(self, count: int, outputs: int = 1) -> Iterator[slice]:
        """Runs of `count` items that have so many `outputs` each."""
        return chunks(count, self._output_cost * outputs, 2 * _budget(self.tap))

    def _announced(self, slices: Iterable[slice], count: int) -> Iterable[slice]:
        """These `slices` of `count` outputs, after a warning if they will take minutes."""
        if self.slow is None or count < _MANY_OUTPUTS or is_symbolic(self.shape[0]):
            return slices
        axis, hint = self.linear.feature_axis, ""
        if axis is not None and self.view.direct(self.linear.direct, self.view.axis) is not None:
            hint = "" if axis % len(self.view.shape) == self.view.axis else _OTHER_AXIS.format(axis)
        work = f"A backward pass for each of {count:,} outputs per row"
        steps = self.shape[0] * sum(part.size for part in self.tap.parts)
        self.slow.expect(count * self.siblings * steps, work, hint)
        return slices

    def _along(self, directions: Array) -> Jacobians:
        """The Jacobians of these combinations ``(n, k, ...)`` of the outputs."""
        if not self.is_split:
            return self.along_rows(directions)
        xp, (_, k, c) = backend_of(directions).xp, directions.shape
        by_row = move_axis(xp.reshape(directions, (*self.shape[:-1], k, c)), -2, 1)
        return {name: as_rows(own) for name, own in self.along_rows(by_row).items()}

    def along_rows(self, directions: Array) -> Jacobians:
        """The same for the model's own rows, whatever those of `outputs` are."""
        return self.linear.pullback(self.view.spread(directions))

    def split(self) -> "NetworkRun":
        """The run with each position as a row, if they are apart. A tap remembers if not."""
        ops, tap, epsilon = backend_of(self.outputs), self.tap, self.linear.epsilon
        is_open = self.direct is None and not tap._mixes_positions and epsilon < 1e-6
        if not (is_open and ops.readable(self.outputs) and math.prod(self.shape[1:-1]) > 1):
            return self
        if not are_apart(self.along_rows, self.outputs, epsilon):
            tap._mixes_positions = True
            return self
        return replace(
            self, outputs=ops.xp.reshape(self.outputs, (-1, self.shape[-1])), is_split=True
        )

    def in_parts(self, classes: int | None) -> Iterator[Outputs]:
        if self.direct is not None:
            yield self.whole(classes)
            return
        xp, (n, *shape), group = backend_of(self.outputs).xp, self.outputs.shape, classes or 1
        flat, parts = xp.reshape(self.outputs, (n, -1)), list(self._some(group))
        spans = (
            slice(sets.start * group + some.start, (sets.stop - 1) * group + some.stop)
            for sets in self._some(flat.shape[1] // group, group)
            for some in parts
        )
        for span in self._announced(spans, math.prod(shape)):
            if len(parts) > 1:
                yield self._part_of_set(span, group)
            else:
                jacobians = self._along(self._units(tuple(shape), span))
                yield Outputs.of(jacobians, flat[:, span], classes)

    def _part_of_set(self, span: slice, group: int) -> Outputs:
        """Some logits of a set that is too large to come at once, and then the set's mean."""
        xp, (n, *shape) = backend_of(self.outputs).xp, self.outputs.shape
        size, count, start = math.prod(shape), span.stop - span.start, span.start // group * group
        shares = class_shares(xp.reshape(self.outputs, (n, size))[:, start : start + group])
        zeros = xp.zeros_like(xp.reshape(self.outputs, (n, size)))
        mean = xp.concat([zeros[:, :start], shares, zeros[:, start + group :]], axis=1)
        only_last = xp.concat([zeros[:, :count], 1 + zeros[:, :1]], axis=1)
        jacobians = self._along(xp.concat([self._units((size,), span), mean[:, None, :]], axis=1))
        return Outputs(jacobians, count, Centre(count + 1, only_last))

    def jacobians(self) -> Jacobians:
        if self.direct is not None:
            return {self.tap.parts[0].name: self.direct}
        shape = tuple(self.outputs.shape[1:])
        size, advice = (math.prod(shape), math.prod(self.view.shape[1:])), "Add weight_samples=8"
        reserve("The directions of all of a row's outputs", size, self.outputs, advice, 0)
        return self._along(self._units(shape, slice(math.prod(shape))))

    def _root_shape(self, root: Root) -> tuple[int, ...]:
        """The shape of the columns of one row's `root`."""
        return (*self.outputs.shape[1:-1], root.rank(self.outputs.shape[-1]))

    def _late(self, root: Root) -> tuple[Jacobians, Root] | None:
        """The outputs' own Jacobians with their root, if it is not applied before the pullback.

        An eager pullback keeps no graph, and would lose the root's derivative in a noise.
        """
        if self.direct is not None:
            return self.jacobians(), root
        if not any(map(_is_recorded, vars(root).values())):
            return None
        late = root if self.outputs.ndim == 2 else root.flattened()
        if late is None:
            raise InvalidValueError(
                f"With outputs of shape {self.shape}, the curvature cannot be differentiated in "
                "this likelihood's own arrays. Detach them."
            )
        shape = tuple(self.outputs.shape[1:])
        units = self._units(shape, slice(math.prod(shape)))
        ((jacobians, rest),) = self._gathered([units], replace(Root(), weight=root.weight), True)
        return jacobians, replace(late, weight=rest.weight)

    def _padding(self, scale: Array | None) -> list[Array]:
        """Masks ``(n, t)`` of the positions that may be padding, if there are any."""
        ops, n = backend_of(self.outputs), self.shape[0]
        masks = [
            ops.xp.logical_not(mask) for mask in attention_masks(self.inputs) if mask.shape[0] == n
        ]
        if scale is not None and scale.ndim < len(self.shape):
            masks.append(ops.xp.reshape(scale == 0, (n, -1)))
        elif scale is not None:  # the weights are by output
            masks += [
                ops.xp.reshape(x, (n, -1)) for x in (scale == 0, ops.xp.all(scale == 0, axis=-1))
            ]
        found = [mask for mask in masks if not ops.readable(mask) or bool(ops.xp.any(mask))]
        return found + self.view.unread()

    def _gathered(
        self, columns: Iterable[Array], root: Root, covering: bool
    ) -> Iterator[tuple[Jacobians, Root]]:
        """The Jacobians along ``R z`` for each ``z`` in `columns`, with the rows' weights.

        `covering` says that the first of them reaches every output that counts.
        """
        rows, scale = _split(root)

        def along(z: Array) -> Jacobians:
            return self._along(backend_of(z).speculate(_directions, root, z, scale))

        for index, z in enumerate(columns):
            jacobians = along(z)
            if index == 0 and not self.is_split and (masks := self._padding(scale)):
                ops = backend_of(z)
                probe = jacobians if covering else along(ops.normal(0, z[:, :1, ...].shape, z))
                jacobians = {
                    k: own.without_padding(masks, probe[k]) for k, own in jacobians.items()
                }
            yield jacobians, Root(weight=rows)

    def under(self, root: Root) -> Iterator[tuple[Jacobians, Root]]:
        if late := self._late(root):
            yield late
            return
        ops, shape, weight = backend_of(self.outputs), self._root_shape(root), root.weight
        xp, n, count, order = ops.xp, self.shape[0], math.prod(shape), None
        if weight is not None and weight.ndim > 1 and ops.readable(weight):
            # Each row takes its own labelled positions first, and the ignored ones need no pass.
            ignored = xp.astype(xp.reshape(weight == 0, (n, -1)), weight.dtype)
            order = xp.argsort(ignored)
            count = shape[-1] * max(1, int(xp.max(xp.sum(1 - ignored, axis=1))))

        def columns(some: slice) -> Array:
            if order is None:
                return self._units(shape, some)
            index = xp.arange(some.start, some.stop, device=ops.device(order))
            turn = xp.floor_divide(index, shape[-1])
            places = index + (xp.take(order, turn, axis=1) - turn) * shape[-1]
            units = places[..., None] == xp.arange(math.prod(shape), device=ops.device(order))
            return xp.reshape(xp.astype(units, self.outputs.dtype), (n, -1, *shape))

        slices = list(self._some(count))
        yield from self._gathered(
            map(columns, self._announced(slices, count)), root, len(slices) == 1
        )

    def sampled(self, root: Root, samples: int, rng: Rng) -> Iterator[tuple[Jacobians, Root]]:
        """`under`, with so many random directions per row in place of all outputs, without bias."""
        if late := self._late(root):
            yield late
            return
        ops, slices = backend_of(self.outputs), list(self._some(samples))

        def columns(some: slice, stream: Rng) -> Array:
            shape = (self.outputs.shape[0], some.stop - some.start, *self._root_shape(root))
            draws = ops.normal(stream, shape, self.outputs)
            return by_rows(lambda x: _signs(x) / math.sqrt(samples), draws)

        streams = ops.streams(rng, len(slices), self.outputs)
        yield from self._gathered(map(columns, slices, streams), root, True)

    def vectors_at_once(self, count: int) -> Iterator[slice]:
        """Runs of so many vectors, whose products fit in the memory and share one forward pass."""
        cost = math.prod(self.view.shape) if self.tap.readout.whole else self._output_cost
        return chunks(count, cost, 4 * _budget(self.tap))

    def times(self, vectors: Array) -> Array:
        """``J v``, ``(k, *outputs.shape)``, for `vectors` ``(k, d)``."""
        ops, shape = backend_of(vectors), (vectors.shape[0], *self.outputs.shape)
        if shape[0] == 0:
            return ops.xp.zeros(shape, dtype=vectors.dtype, device=ops.device(vectors))
        if self.direct is not None:
            return ops.xp.permute_dims(self.direct.times(transpose(vectors)), (2, 0, 1))
        slices = self.vectors_at_once(shape[0])
        changes = [self.view.chosen(self.tap.times(self.linear, vectors[own, :])) for own in slices]
        return ops.xp.reshape(concat(changes, axis=0), shape)

    def transpose_times(self, directions: Array) -> Array:
        """``J'u`` summed over the rows, ``(k, d)``, for `directions` ``(k, *outputs.shape)``."""
        if self.direct is not None:
            return transpose(self.direct.transpose_times(move_axis(directions, 0, -1)))
        directions = backend_of(directions).xp.reshape(directions, (-1, *self.shape))
        spread = self.view.spread(move_axis(directions, 0, 1))
        return self.tap.transpose_times(self.linear, move_axis(spread, 0, 1))


def explain(tap: Tap, inputs: object, name: str, result: Array) -> None:
    """Refuse a result that is not finite, and blame the inputs if they are not."""
    call, (result,) = accept(result=result)
    if call.reads(result) and not call.ops.all_finite(result):
        for label, leaf in tap.leaves(inputs).items():
            call.finite(label, accept(leaf=leaf)[1][0])
        call.finite(name, result)


def runs(
    tap: Tap,
    inputs: object,
    outputs: int | None = OUTPUTS_AT_ONCE,
    differentiable: bool = False,
    slow: SlowWork | None = None,
) -> Iterator[NetworkRun]:
    """Linearise the inputs in runs of rows that leave room for so many outputs; None is one run."""
    count, cost = tap.count_rows(inputs), 0
    if outputs is not None:
        cost = tap.row_cost + min(outputs, tap.readout.count or outputs) * tap.output_cost
    for rows in chunks(count, cost, _budget(tap)):
        own = tap.take(inputs, rows)
        linear = tap.linearize(own, differentiable)
        view = tap.readout.view(own, linear.outputs)
        call, (values,) = accept(outputs=view.chosen(linear.outputs))
        explain(tap, inputs, "The model's output", values)
        shape, direct = tuple(values.shape), view.direct(linear.direct, linear.feature_axis)
        direct = None if tap.readout.heads else direct
        if direct is not None:
            values = call.xp.reshape(values, direct.shape[:2])
        values = values[:, None] if values.ndim == 1 else values
        siblings = 1.0 if is_symbolic(count) else count / shape[0]
        run = NetworkRun(values, shape, tap, rows, own, linear, view, direct, slow, siblings)
        yield run.split() if outputs == OUTPUTS_AT_ONCE and not tap.readout.whole else run
