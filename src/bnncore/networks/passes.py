"""Passes over a model's data, in runs of rows and of outputs that bound the memory."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from bnncore.arrays.inputs import accept, same_shape
from bnncore.arrays.memory import CHUNK, chunks
from bnncore.backend import backend_of
from bnncore.errors import BnnError, InvalidValueError, located
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.classes import class_shares
from bnncore.maths.linalg import concat, epsilon, transpose
from bnncore.networks.checks import require_logits
from bnncore.networks.stream import SEVERAL_INPUTS, split_batch
from bnncore.networks.tap import Linearization, Tap, unit_directions
from bnncore.posterior.batch import iterate
from bnncore.posterior.run import Jacobians, Outputs, Run
from bnncore.typing import Array, Rng

OUTPUTS_AT_ONCE = 16


def _budget(tap: Tap) -> int:
    """A run must be large beside the curvature, which is touched once per run."""
    return max(4 * CHUNK, 4 * sum(part.size for part in tap.parts))


def _signs(x: Array) -> Array:
    return 2 * backend_of(x).xp.astype(x > 0, x.dtype) - 1


def _is_recorded(x: object) -> bool:
    """Whether `x` is an array with values, whose history automatic differentiation is keeping."""
    if not hasattr(x, "shape"):
        return False
    array = cast("Array", x)
    ops = backend_of(array)
    return ops.readable(array) and ops.differentiable(lambda _: False, lambda _: True, array)


@dataclass(frozen=True)
class NetworkRun(Run):
    """Some `rows` of a model's batch. For a direct layer, each position is a row of `outputs`."""

    tap: Tap
    rows: slice
    linear: Linearization

    def _units(self, shape: tuple[int, ...], some: slice) -> Array:
        """Directions ``(n, k, *shape)`` that each pick one of some entries."""
        return unit_directions(shape, some, self.outputs)

    def _some(self, count: int, outputs: int = 1) -> Iterator[slice]:
        """Runs of `count` items that have so many `outputs` each."""
        cost = self.outputs.shape[0] * self.tap.output_cost * outputs
        return chunks(count, cost, 2 * _budget(self.tap))

    def _along(self, directions: Array) -> Jacobians:
        """The Jacobians of these combinations ``(n, k, ...)`` of the outputs."""
        shape = (*directions.shape[:2], *self.shape[1:])
        return self.linear.pullback(backend_of(directions).xp.reshape(directions, shape))

    def in_parts(self, classes: int | None) -> Iterator[Outputs]:
        if self.linear.direct is not None:
            yield self.whole(classes)
            return
        xp, (n, *shape), group = backend_of(self.outputs).xp, self.outputs.shape, classes or 1
        by_set = xp.reshape(self.outputs, (n, -1, group))
        for sets in self._some(by_set.shape[1], group):
            span = slice(sets.start * group, sets.stop * group)
            if len(parts := list(self._some(group))) == 1:
                yield Outputs.of(
                    self._along(self._units(tuple(shape), span)), by_set[:, sets, :], classes
                )
            else:
                yield from (self._part_of_set(span, some) for some in parts)

    def _part_of_set(self, span: slice, some: slice) -> Outputs:
        """Some logits of a set that is too large to come at once, and then the set's mean."""
        xp, (n, *shape) = backend_of(self.outputs).xp, self.outputs.shape
        size, count = math.prod(shape), some.stop - some.start
        shares = xp.reshape(class_shares(self.outputs), (n, size))
        zeros = xp.zeros_like(shares)
        mean = xp.concat([zeros[:, : span.start], shares[:, span], zeros[:, span.stop :]], axis=1)
        units = self._units((size,), slice(span.start + some.start, span.start + some.stop))
        only_last = xp.concat([zeros[:, :count], 1 + zeros[:, :1]], axis=1)
        jacobians = self._along(xp.concat([units, mean[:, None, :]], axis=1))
        return Outputs(jacobians, count, Centre(count + 1, only_last))

    def jacobians(self) -> Jacobians:
        if self.linear.direct is not None:
            return {self.tap.parts[0].name: self.linear.direct}
        shape = tuple(self.outputs.shape[1:])
        return self._along(self._units(shape, slice(math.prod(shape))))

    def _root_shape(self, root: Root) -> tuple[int, ...]:
        """The shape of the columns of one row's `root`."""
        return (*self.outputs.shape[1:-1], root.rank(self.outputs.shape[-1]))

    def _late_root(self, root: Root) -> Root | None:
        """The root for the outputs' own Jacobians, if it is not applied before the pullback.

        An eager pullback keeps no graph, and would lose the root's derivative in a noise.
        """
        if self.linear.direct is not None:
            return root
        if not any(map(_is_recorded, vars(root).values())):
            return None
        late = root if self.outputs.ndim == 2 else root.flattened()
        if late is None:
            raise InvalidValueError(
                f"With outputs of shape {self.shape}, the curvature cannot be differentiated in "
                "this likelihood's own arrays. Detach them."
            )
        return late

    def under(self, root: Root) -> Iterator[tuple[Jacobians, Root]]:
        if late := self._late_root(root):
            yield self.jacobians(), late
            return
        shape = self._root_shape(root)
        for some in self._some(math.prod(shape)):
            yield self._along(root.directions(self._units(shape, some))), Root(weight=root.weight)

    def sampled(self, root: Root, samples: int, rng: Rng) -> Iterator[tuple[Jacobians, Root]]:
        """`under`, with so many random directions per row in place of all outputs, without bias."""
        if late := self._late_root(root):
            yield self.jacobians(), late
            return
        ops, slices = backend_of(self.outputs), list(self._some(samples))
        for some, stream in zip(slices, ops.streams(rng, len(slices), self.outputs), strict=True):
            shape = (self.outputs.shape[0], some.stop - some.start, *self._root_shape(root))
            signs = _signs(ops.normal(stream, shape, self.outputs)) / math.sqrt(samples)
            yield self._along(root.directions(signs)), Root(weight=root.weight)

    def vectors_at_once(self, count: int) -> Iterator[slice]:
        """Runs of so many vectors, whose products fit in the memory."""
        cost = self.outputs.shape[0] * self.tap.output_cost + math.prod(self.shape)
        return chunks(count, cost, 2 * _budget(self.tap))

    def times(self, vectors: Array) -> Array:
        """``J v``, ``(k, *outputs.shape)``, for `vectors` ``(k, d)``."""
        ops, shape = backend_of(vectors), (vectors.shape[0], *self.outputs.shape)
        if shape[0] == 0:
            return ops.xp.zeros(shape, dtype=vectors.dtype, device=ops.device(vectors))
        if self.linear.direct is not None:
            return ops.xp.permute_dims(self.linear.direct.times(transpose(vectors)), (2, 0, 1))
        slices = self.vectors_at_once(shape[0])
        changes = concat([self.tap.times(self.linear, vectors[own, :]) for own in slices], axis=0)
        return ops.xp.reshape(changes, shape)

    def transpose_times(self, directions: Array) -> Array:
        """``J'u`` summed over the rows, ``(k, d)``, for `directions` ``(k, *outputs.shape)``."""
        xp, direct = backend_of(directions).xp, self.linear.direct
        if direct is not None:
            return transpose(direct.transpose_times(xp.permute_dims(directions, (1, 2, 0))))
        shape = directions.shape[0], *self.shape
        return self.tap.transpose_times(self.linear, xp.reshape(directions, shape))


def same_misfit(old: Array, new: Array, model_epsilon: float) -> bool:
    """Whether the likelihood's totals in two passes differ by no more than a new order causes."""
    count, before, now = (float(backend_of(x).to_host(x)) for x in (new[0], old[1], new[1]))
    slack = math.sqrt(max(model_epsilon, epsilon(new))) * abs(before) + model_epsilon * count
    return not abs(now - before) > slack


def explain(tap: Tap, inputs: object, name: str, result: Array) -> None:
    """Refuse a result that is not finite, and blame the inputs if they are not."""
    call, (result,) = accept(result=result)
    finite = call.xp.isfinite(result)
    if call.reads(finite) and not bool(call.xp.all(finite)):
        for label, leaf in tap.leaves(inputs).items():
            call.finite(label, accept(leaf=leaf)[1][0])
        call.finite(name, result)


def runs(
    tap: Tap, inputs: object, outputs: int | None = OUTPUTS_AT_ONCE, differentiable: bool = False
) -> Iterator[NetworkRun]:
    """Linearise the inputs in runs of rows that leave room for so many outputs; None is one run."""
    cost = 0 if outputs is None else tap.row_cost + outputs * tap.output_cost
    for rows in chunks(tap.count_rows(inputs), cost, _budget(tap)):
        linear = tap.linearize(tap.take(inputs, rows), differentiable)
        call, (values,) = accept(outputs=linear.outputs)
        explain(tap, inputs, "The model's output", values)
        shape = tuple(values.shape)
        if linear.direct is not None:
            values = call.xp.reshape(values, linear.direct.shape[:2])
        yield NetworkRun(values[:, None] if values.ndim == 1 else values, shape, tap, rows, linear)


def labelled_runs(
    tap: Tap, batches: Iterable[object], likelihood: Likelihood, outputs: int = OUTPUTS_AT_ONCE
) -> Iterator[tuple[NetworkRun, Array, Array | None]]:
    """Each run of each batch, with its checked targets and weights."""
    first = True
    for index, batch in enumerate(iterate(batches)):
        try:
            for run, targets, weight in _labelled(tap, batch, likelihood, outputs):
                if first and likelihood.takes_logits:
                    require_logits(run.outputs, run.linear.epsilon, run.linear.squashed)
                first = False
                yield run, targets, weight
        except BnnError as error:
            raise located(error, f"batch {index}") from None


def _checked_targets(
    tap: Tap, batch: object, likelihood: Likelihood, shape: tuple[int, ...], like: Array
) -> tuple[Array, Array | None]:
    """A batch's targets for outputs of that shape, and its weights."""
    _, targets, weight = split_batch(batch)
    try:
        call, (targets, weight) = accept(
            targets=tap.convert(targets, "targets"),
            sample_weight=None if weight is None else tap.convert(weight, "sample_weight"),
            like=like,
        )
        targets = likelihood.check_targets(call, "targets", call.ops.constant(targets), shape)
        if weight is None:
            return targets, None
        weight = call.non_negative("sample_weight", call.ops.constant(weight))
        return targets, same_shape(call.xp, "sample_weight", weight, "the rows", shape[:1])
    except BnnError as error:
        if weight is not None and isinstance(batch, tuple | list):
            error.args = (f"{error.args[0]} {SEVERAL_INPUTS}",)
        raise


def _labelled(
    tap: Tap, batch: object, likelihood: Likelihood, outputs: int
) -> Iterator[tuple[NetworkRun, Array, Array | None]]:
    inputs = tap.convert(split_batch(batch)[0], "inputs")
    count = tap.count_rows(inputs)
    if count == 0:
        return
    tap.prepare(inputs)
    for run in runs(tap, inputs, outputs):
        if run.rows.start == 0:
            shape = (count, *(run.shape[1:] or (1,)))
            targets, weight = _checked_targets(tap, batch, likelihood, shape, run.outputs)
        # A direct layer has made each position a row.
        xp, lead = backend_of(targets).xp, run.outputs.shape[:-1]
        own = None if weight is None else weight[run.rows]
        if own is not None:
            repeats = lead[0] // own.shape[0]
            own = xp.reshape(xp.broadcast_to(own[:, None], (own.shape[0], repeats)), (-1,))
        yield (
            run,
            xp.reshape(targets[run.rows, ...], (*lead, *targets.shape[len(shape) - 1 :])),
            own,
        )
