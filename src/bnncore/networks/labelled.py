"""A model's batches as runs with checked targets and weights."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.errors import BnnError, InvalidValueError, ShapeError, located
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.heads import Heads
from bnncore.maths.axes import with_axes
from bnncore.maths.linalg import epsilon
from bnncore.maths.softmax import require_logits
from bnncore.networks.alignment import aligned
from bnncore.networks.joining import in_groups, joined
from bnncore.networks.passes import OUTPUTS_AT_ONCE, NetworkRun, runs
from bnncore.networks.stream import SEVERAL_INPUTS, Batch, model_inputs, read_batch
from bnncore.networks.tap import Tap
from bnncore.posterior.batch import iterate
from bnncore.posterior.slow import SlowWork
from bnncore.predictions.labels import Outcome, Scored, Scoring
from bnncore.typing import Array

_LabelledRun: TypeAlias = tuple[NetworkRun, Array, Array | None]
_CHOSEN = " With output_classes, a label is an index into that list."
_VOID = " If that value marks a missing label, pass it as ignore_index."


class Pass(NamedTuple):
    """The number of rows in a pass over some batches, if it is known, and the totals."""

    rows: int | None
    totals: Array

    def _require_same(self, later: "Pass", model_epsilon: float, reader: str) -> None:
        """Refuse a `later` pass whose misfit differs by more than a new order can cause."""
        ops = backend_of(later.totals)
        if not ops.readable(later.totals):
            return
        (earlier, before, _), (count, now, _) = (ops.to_host(x.totals) for x in (self, later))
        rounding = math.sqrt(max(model_epsilon, epsilon(later.totals)))
        slack = rounding * abs(before) + model_epsilon * count
        if (
            self.rows != later.rows
            or abs(now - before) > slack
            or abs(count - earlier) > rounding * count
        ):
            raise passes_differ(reader, self, later.rows)


def passes_differ(reader: str, first: Pass | None, rows: int | None) -> InvalidValueError:
    """The refusal of a later pass of so many `rows`. `reader` says why there is one."""
    before, now = ("" if n is None else f" ({n} rows)" for n in (first and first.rows, rows))
    return InvalidValueError(
        f"{reader}, but its second pass{now} differs from the first{before}. Pass a list of "
        "batches, or a loader that gives the same rows each time, in any order."
    )


def labelled_runs(
    tap: Tap,
    batches: Iterable[object],
    likelihood: Likelihood,
    outputs: int = OUTPUTS_AT_ONCE,
    slow: SlowWork | None = None,
    source: object = None,
) -> Iterator[_LabelledRun]:
    """Each run of each batch, with its checked targets, and its weights by row or by position.

    Given the caller's own loader as `source`, small batches may be joined. If that fails, they are
    taken as they came: the model may need that, and an error then names the batch and the row as
    the caller knows them.
    """
    first, doubt = True, None

    def read(run: NetworkRun, batch: Batch, count: int) -> Scored:
        nonlocal doubt
        shape = count, *run.shape[1:]
        if tap.readout.heads:
            return cast(Heads, likelihood).read(
                tap.readout.scoring, batch.targets, batch.weight, count, run.outputs
            )
        scored = _read_targets(run, batch, shape, likelihood)
        if tap.readout.axis_in_doubt:
            doubt = _other_axis(tap, batch, shape, likelihood)
            tap.readout = replace(tap.readout, axis_in_doubt=doubt is not None)
        if likelihood.takes_logits and not likelihood.is_separable:
            return aligned(tap, scored, batch, shape)
        return scored

    def labelled(given: object, share: float = 1.0) -> Iterator[_LabelledRun]:
        nonlocal first
        batch, scored = read_batch(tap, given), None
        if (count := tap.count_rows(batch.inputs)) == 0:
            return
        inputs = model_inputs(tap, batch.inputs, batch.targets)
        tap.prepare(inputs)
        if tap.readout.whole:
            scored = read(next(runs(tap, inputs, None)), batch, count)
            inputs, scored = _only_labelled(tap, inputs, scored)
        for run in runs(tap, inputs, outputs, slow=slow):
            scored = scored or read(run, batch, count)
            if first and likelihood.takes_logits:
                require_logits(run.outputs, run.linear.epsilon, run.linear.squashed)
            first = False
            yield _beside(replace(run, siblings=run.siblings * share), scored)

    seen, joins = 0, True
    for group in in_groups(tap, iterate(batches), source, outputs):
        start, seen = seen, seen + len(group)
        if joins and not first and len(group) > 1:
            try:
                found = list(labelled(joined(group), 1 / len(group)))
            except Exception:
                joins = False
            else:
                yield from found
                continue
        for index, batch in enumerate(group, start):
            try:
                yield from labelled(batch)
            except BnnError as error:
                raise located(error, f"batch {index}") from None
    if doubt is not None:
        raise doubt


def _only_labelled(tap: Tap, inputs: object, scored: Scored) -> tuple[object, Scored]:
    """A whole batch without its rows of weight 0, each of which would cost passes."""
    if scored.weight is None or not (ops := backend_of(scored.weight)).readable(scored.weight):
        return inputs, scored
    weight = ops.to_host(scored.weight)
    rows = weight.reshape(len(weight), -1).any(1).nonzero()[0].tolist() or [0]
    index = ops.xp.asarray(rows, device=ops.device(scored.weight))
    return tap.take(inputs, rows), Scored(
        *(ops.xp.take(x, index, axis=0) for x in (scored.targets, scored.weight))
    )


def _read_targets(
    run: NetworkRun, batch: Batch, chosen: tuple[int, ...], likelihood: Likelihood
) -> Scored:
    """The targets and weights of a batch with this first `run`, and `chosen` outputs."""
    readout, shape = run.tap.readout, [chosen[0], *(chosen[1:] or (1,))]
    shape.insert(readout.scoring.axis(chosen), shape.pop())  # the targets have the model's layout
    outcome = Outcome(likelihood.check_targets, likelihood.takes_logits, likelihood.is_separable)
    if readout.shift_labels and not (outcome.is_class and not outcome.is_separable):
        raise InvalidValueError('shift_labels is for "classification".')
    try:
        call, (targets, given) = accept(
            targets=batch.targets, sample_weight=batch.weight, like=run.outputs
        )
        given = None if given is None else call.ops.constant(given)
        read = readout.scoring, call, "targets", call.ops.constant(targets), given
        return call.ops.speculate(Scoring.read, *read, shape=tuple(shape), outcome=outcome)
    except BnnError as error:
        if batch.weight is not None and not isinstance(batch.inputs, dict):
            error.args = (f"{error.args[0]} {SEVERAL_INPUTS}",)
        if outcome.is_class and "range" in error.args[0]:
            error.args = (error.args[0] + (_VOID if readout.classes is None else _CHOSEN),)
        raise


def _other_axis(
    tap: Tap, batch: Batch, shape: tuple[int, ...], likelihood: Likelihood
) -> ShapeError | None:
    """The refusal of targets that fit the last axis and another, if no other batch decides."""
    targets = tuple(batch.targets.shape)
    others = [k for k in tap.readout.scoring.other_axes(shape, targets) if shape[k] > 1]
    if likelihood.is_separable or tap.readout.own_shifts or not others:
        return None
    return ShapeError(
        f"The outputs have shape {shape}, so the targets {targets} fit classes on axis {others[0]} "
        f"as well as on the last. Pass class_axis={others[0]} or class_axis=-1."
    )


def _beside(run: NetworkRun, scored: Scored) -> _LabelledRun:
    """A run with its own rows of a batch's targets and weights, laid out as its outputs are."""
    if isinstance(scored.targets, tuple):  # those of several heads, with their weights
        own: Any = tuple((y[run.rows, ...], w[run.rows, ...]) for y, w in scored.targets)
        return run, own, None
    xp, axes = backend_of(scored.targets).xp, max(len(run.shape), 2) - 1
    targets, weight = (None if x is None else x[run.rows, ...] for x in scored)
    assert targets is not None
    if weight is not None and weight.ndim > axes:
        return run.by_output(), targets[..., None], weight
    lead = run.outputs.shape[:-1]
    if weight is not None and (run.direct is not None or run.is_split):  # each position is a row
        weight = xp.broadcast_to(with_axes(weight, axes), targets.shape[:axes])
        weight = xp.reshape(weight, lead)
    return run, xp.reshape(targets, (*lead, *targets.shape[axes:])), weight
