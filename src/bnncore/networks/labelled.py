"""A model's batches as runs with checked targets and weights."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from bnncore.arrays.forecast import Forecast
from bnncore.arrays.inputs import accept
from bnncore.backend import backend_of
from bnncore.errors import BnnError, InvalidValueError, ShapeError, located, warn
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.scoring import Outcome, Scored, Scoring
from bnncore.maths.axes import with_axes
from bnncore.maths.linalg import epsilon
from bnncore.networks.causal import Shifts
from bnncore.networks.checks import require_logits
from bnncore.networks.joining import in_groups, joined
from bnncore.networks.passes import OUTPUTS_AT_ONCE, NetworkRun, runs
from bnncore.networks.stream import SEVERAL_INPUTS, split_batch
from bnncore.networks.tap import Tap
from bnncore.posterior.batch import iterate
from bnncore.typing import Array

_LabelledRun: TypeAlias = tuple[NetworkRun, Array, Array | None]
_CHOSEN = " With output_classes, a label is an index into that list."
_VOID = " If that value marks a missing label, pass it as ignore_index."


class Pass(NamedTuple):
    """The number of rows in a pass over some batches, if it is known, and the totals."""

    rows: int | None
    totals: Array

    def require_same(self, later: "Pass", model_epsilon: float, reader: str) -> None:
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
    forecast: Forecast | None = None,
    source: object = None,
) -> Iterator[_LabelledRun]:
    """Each run of each batch, with its checked targets, and its weights by row or by position.

    Given the caller's own loader as `source`, small batches may be joined. If that fails, they are
    taken as they came: the model may need that, and an error then names the batch and the row as
    the caller knows them.
    """
    first, shifts = True, Shifts(tap)

    def labelled(batch: object, share: float = 1.0) -> Iterator[_LabelledRun]:
        nonlocal first
        inputs = tap.convert(split_batch(batch)[0], "inputs")
        if (count := tap.count_rows(inputs)) == 0:
            return
        tap.prepare(inputs)
        for run in runs(tap, inputs, outputs, forecast=forecast):
            if run.rows.start == 0:
                scored = _read_targets(run, batch, count, likelihood, first)
                if likelihood.takes_logits and not likelihood.is_separable:
                    shape = count, *run.shape[1:]
                    scored = shifts.applied(scored, inputs, shape, run.linear.epsilon)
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
    shifts.require_decided()


def _read_targets(
    run: NetworkRun, batch: object, count: int, likelihood: Likelihood, first: bool
) -> Scored:
    """The targets and weights of a batch of `count` rows, whose first run this is."""
    (_, targets, weight), tap = split_batch(batch), run.tap
    scoring, shape = tap.readout.scoring, [count, *(run.shape[1:] or (1,))]
    shape.insert(scoring.axis(run.shape), shape.pop())  # the targets are in the model's layout
    outcome = Outcome(likelihood.check_targets, likelihood.takes_logits, likelihood.is_separable)
    if tap.readout.shift_labels and not (outcome.is_class and not outcome.is_separable):
        raise InvalidValueError('shift_labels is for "classification".')
    try:
        call, (targets, given) = accept(
            targets=tap.convert(targets, "targets"),
            sample_weight=None if weight is None else tap.convert(weight, "sample_weight"),
            like=run.outputs,
        )
        given = None if given is None else call.ops.constant(given)
        targets = call.ops.constant(targets)
        if first and not outcome.is_separable and scoring.class_axis == -1:
            _require_class_axis(
                run, tuple(shape), scoring.other_axes(tuple(shape), targets.shape), targets
            )
        read = scoring, call, "targets", targets, given
        return call.ops.speculate(Scoring.read, *read, shape=tuple(shape), outcome=outcome)
    except BnnError as error:
        if weight is not None and isinstance(batch, tuple | list):
            error.args = (f"{error.args[0]} {SEVERAL_INPUTS}",)
        if outcome.is_class and "range" in error.args[0]:
            error.args = (error.args[0] + (_VOID if tap.readout.classes is None else _CHOSEN),)
        raise


def _require_class_axis(
    run: NetworkRun, shape: tuple[int, ...], others: list[int], targets: Array
) -> None:
    """Say so if the targets fit both the last axis, which is only assumed, and `others`."""
    last, known = len(shape) - 1, run.linear.feature_axis
    known = last if known is None and run.linear.direct is not None else known
    others = [axis for axis in others if shape[axis] > 1]
    if (
        not others
        or tuple(targets.shape) not in (shape[:-1], (*shape[:-1], 1))
        or known in (-1, last)
    ):
        return
    found = f"The outputs have shape {shape}, so the targets {tuple(targets.shape)} fit classes"
    if known in others:
        raise ShapeError(
            f"{found} on the last axis, but also on axis {known}, where the model's last layer has "
            f"its features. Pass class_axis={known} or, for the last axis, class_axis={last}."
        )
    warn(
        f"{found} on axis {others[0]} as well as on the last axis, which is taken. Pass "
        f"class_axis={others[0]} or class_axis={last} to say which is meant."
    )


def _beside(run: NetworkRun, scored: Scored) -> _LabelledRun:
    """A run with its own rows of a batch's targets and weights, laid out as its outputs are."""
    xp, axes = backend_of(scored.targets).xp, max(len(run.shape), 2) - 1
    targets, weight = (None if x is None else x[run.rows, ...] for x in scored)
    assert targets is not None
    if weight is not None and weight.ndim > axes:
        return run.by_output(), targets[..., None], weight
    lead = run.outputs.shape[:-1]
    if weight is not None and run.direct is not None:  # it has made each position a row
        weight = xp.broadcast_to(with_axes(weight, axes), targets.shape[:axes])
        weight = xp.reshape(weight, lead)
    return run, xp.reshape(targets, (*lead, *targets.shape[axes:])), weight
