"""From a tapped model and its batches to a summary."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import length_hint
from typing import cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, check_integer
from bnncore.backend.progress import progress_bar
from bnncore.curvature.base import Structure
from bnncore.curvature.choice import (
    REST,
    StructureLike,
    covers,
    find_structures,
    plan_blocks,
    require_additive,
)
from bnncore.errors import InvalidValueError
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.choice import LikelihoodLike, make_likelihood
from bnncore.likelihoods.heads import Heads
from bnncore.maths.layout import Layers, Layout
from bnncore.networks.alignment import ask_model
from bnncore.networks.differences import examine
from bnncore.networks.heads import Head
from bnncore.networks.labelled import Pass, labelled_runs, passes_differ
from bnncore.networks.last_layers import suited_structures
from bnncore.networks.passes import OUTPUTS_AT_ONCE, NetworkRun
from bnncore.networks.priors import mean_by_layer, precision_by_layer
from bnncore.networks.stream import RESERVED_KEYS, Stream, model_inputs
from bnncore.networks.tap import LeftOutError, Tap
from bnncore.posterior.fitting import Plan, fit
from bnncore.posterior.level.sample import Sample
from bnncore.posterior.matrices import PriorLike
from bnncore.posterior.prior import WeightsLike, read_prior
from bnncore.posterior.run import Jacobians, Labelled, Run
from bnncore.posterior.slow import SlowWork
from bnncore.posterior.summary import Summary
from bnncore.typing import Array, ArrayLike, Rng

EMPTY_LOADER = "The loader is empty: it gave no rows. An iterator can be read only once."
READS_TWICE = "This fit reads the loader twice"
_QUICKER = (
    "output_samples=1 estimates the curvature without bias in one pass per row. To keep only some "
    "outputs, use output_position= or output_classes=."
)


@dataclass(frozen=True)
class Settings:
    """The `FitOptions` that are not about reading the outputs, and a `sample` to fill."""

    likelihood: LikelihoodLike
    structure: StructureLike | None = None
    prior_precision: PriorLike | None = None
    noise_variance: ArrayLike[Array] | None = None
    rank: int = 50
    output_samples: int | None = None
    rng: Rng = 0
    progress: bool = True
    prior_mean: WeightsLike[Array] = 0.0
    sample: Sample | None = None

    def __post_init__(self) -> None:
        check_integer("rank", self.rank)
        self._structures({})
        if self.output_samples is not None:
            check_integer("output_samples", self.output_samples)

    @property
    def _has_default(self) -> bool:
        """Whether the structure of some layers is left to the fit."""
        given = self.structure
        return given is None or (isinstance(given, Mapping) and REST not in given)

    def _structures(self, suited: Mapping[str, str]) -> dict[str, Structure]:
        """The structure for each key. Layers that the caller has left open get the `suited` one."""
        given = {} if self.structure is None else self.structure
        if isinstance(given, Mapping):
            left = {k: v for k, v in suited.items() if not any(covers(key, k) for key in given)}
            given = {**left, **given}
        found = find_structures(given, "kron")
        return {key: own.with_rank(self.rank) for key, own in found.items()}


class _FactorsLostError(Exception):
    """Some layers that were to be gathered from Kronecker factors turned out to have none."""


@dataclass(frozen=True)
class _FittedRun(Run):
    """A model's run as a `_Reader` hands it to the driver."""

    reader: "_Reader"
    source: NetworkRun

    def jacobians(self) -> Jacobians:
        return self.source.jacobians()

    def under(self, root: Root) -> Iterator[tuple[Jacobians, Root]]:
        return self.reader.roots(self.source, root)


class _Reader:
    """The passes of one fit over a model's batches, and the checks between them."""

    def __init__(self, tap: Tap, batches: Stream, settings: Settings, plan: Plan) -> None:
        self.tap, self.batches, self.settings, self.plan = tap, batches, settings, plan
        self.rng, self.rows, self.epsilon = settings.rng, 0, 0.0
        self.first_pass: Pass | None = None
        self.slow = SlowWork(_QUICKER, length_hint(batches) * plan.passes)
        self.unfactored = set[str]()
        pairs = zip(plan.layout.blocks, plan.structures, strict=True)
        names = {name for block, own in pairs if own.for_dense() is not own for name, _ in block}
        self.needs_factors = [part for part in tap.parts if part.name in names]

    def summary(self, like: Array) -> Summary:
        """Run the driver over the batches."""
        (call, _), plan, rng = accept(like=like), self.plan, self.settings.rng
        sums = fit(call, plan, self.read, like, rng=rng, after_pass=self.require_same_pass)
        structures = tuple(plan.structures)
        summary = Summary(
            _layers(self.tap), sums.curvature, plan.likelihood, sums.totals, structures
        )
        call.ops.speculate(_require_finite, call, summary)
        return summary

    def read(self) -> Iterator[Labelled]:
        """One pass. It reads to the end before it reports lost factors, so as to find them all."""
        self.rows = 0
        batches = progress_bar(self.batches, "Laplace", self.settings.progress)
        at_once = min(self.settings.output_samples or OUTPUTS_AT_ONCE, OUTPUTS_AT_ONCE)
        likelihood, source = self.plan.likelihood, self.batches.source
        found = labelled_runs(self.tap, batches, likelihood, at_once, self.slow, source)
        if sample := self.settings.sample if self.first_pass is None else None:
            sample.clear()
        for run, targets, weight in found:
            if sample:
                sample.add(Labelled(run, targets, weight))
            self.rows, self.epsilon = self.rows + run.shape[0], run.linear.epsilon
            yield Labelled(_FittedRun(run.outputs, run.shape, self, run), targets, weight)
        if self.rows == 0:  # the loader gave rows before, to an earlier pass or an earlier reader
            raise passes_differ(READS_TWICE, self.first_pass, 0)
        if self.unfactored:
            raise _FactorsLostError

    def roots(self, run: NetworkRun, root: Root) -> Iterator[tuple[Jacobians, Root]]:
        """`Run.under`, with the sampled directions that the settings ask for."""
        if self.settings.output_samples is None:
            found = run.under(root)
        else:
            self.rng, stream = backend_of(run.outputs).streams(self.rng, 2, run.outputs)
            found = run.sampled(root, self.settings.output_samples, stream)
        for index, (jacobians, rest) in enumerate(found):
            for part in self.needs_factors:
                if jacobians[part.name].weight_shape is None:
                    self.unfactored.update(part.parameters)
            if not self.unfactored:
                yield jacobians, replace(rest, continued=True) if index else rest
            elif not self.batches.repeats:
                raise InvalidValueError(
                    f"For some inputs, {sorted(self.unfactored)} have no Kronecker factors, and "
                    "the fit cannot start again on an iterator. Pass a list of batches or a "
                    "loader, or use another structure."
                )

    def require_same_pass(self, totals: Array) -> None:
        """Refuse a pass whose misfit differs from the last by more than a new order can cause."""
        own = Pass(self.rows, totals)
        if self.first_pass is not None:
            self.first_pass._require_same(own, self.epsilon, READS_TWICE)
        self.first_pass = self.first_pass or own


def _layers(tap: Tap) -> Layers:
    return tuple((part.name, part.size) for part in tap.parts)


def _blocks(tap: Tap, structures: Mapping[str, Structure]) -> tuple[Layout, tuple[Structure, ...]]:
    aliases = tap.aliases()
    names = [
        [part.name, *(x for name in part.parameters for x in (name, *aliases.get(name, ())))]
        for part in tap.parts
    ]
    factored = [part.kind != "other" for part in tap.parts]
    return plan_blocks(structures, _layers(tap), factored, names)


def _require_finite(call: Call, summary: Summary) -> None:
    rule = "finite (look for infinity in the inputs, or use float64)"
    for layers, block in zip(summary.layout.blocks, summary.curvature, strict=True):
        name, probe = layers[0][0] if len(layers) == 1 else "the model", block.operator().probe()
        call.require(f"The curvature of {name}", probe, call.xp.isfinite(probe), rule)


def likelihood_for(tap: Tap, settings: Settings, like: Array) -> Likelihood:
    """The checked likelihood, beside `like`. A noise that is still to be chosen is 1."""

    def convert(value: object, name: str) -> ArrayLike[Array] | None:
        if value is None or isinstance(value, int | float):
            return value
        return cast("Array", tap.convert(value, name))

    given = 1.0 if settings.noise_variance is None else settings.noise_variance
    call, (noise,) = accept(noise_variance=convert(given, "noise_variance"), like=like)
    return make_likelihood(call, settings.likelihood, noise, convert)._as_constant()


def _summarize(tap: Tap, stream: Stream, settings: Settings, inputs: object) -> Summary:
    """Test the model on a first batch's `inputs`, and read all batches."""
    _, (weights,) = accept(weights=tap.weights())
    if settings.prior_precision is not None:  # it is checked before the long pass
        by_layer = precision_by_layer(tap, settings.prior_precision)
        read_prior(accept(like=weights)[0], by_layer, _layers(tap), weights)
    mean_by_layer(tap, settings.prior_mean, weights)
    joint = cast(Heads, settings.likelihood)  # whose members, if it has any, are already checked
    likelihood = joint if tap.readout.heads else likelihood_for(tap, settings, weights)
    witness = examine(tap, inputs, likelihood.takes_logits, likelihood.is_separable)
    for head in Head.all_of(joint) if tap.readout.heads else ():
        if head.likelihood.takes_logits:
            examine(head.view(tap), inputs, True, head.likelihood.is_separable)
    while True:
        plan = Plan(likelihood, *_blocks(tap, settings._structures(suited(tap, inputs, settings))))
        for own, size in zip(plan.structures, plan.layout.sizes, strict=True):
            own.require_room(size, weights)
        if plan.passes > 1:
            stream.keep(tap)
        reader = _Reader(tap, stream, settings, plan)
        try:
            summary = reader.summary(weights)
        except _FactorsLostError:
            tap.unfactor(sorted(reader.unfactored))
        except LeftOutError as error:
            if not stream.repeats:
                raise
            tap._include(error.inputs)
            return _summarize(tap, stream, settings, error.inputs)
        else:
            tap._require_named()
            tap._witness = witness
            return summary


def suited(tap: Tap, inputs: object, settings: Settings) -> dict[str, str]:
    """The structures that suit the last layers, if the caller has left any open."""
    return suited_structures(tap, inputs) if settings._has_default else {}


def summarize_more(
    tap: Tap, batches: Iterable[object], earlier: Summary, settings: Settings
) -> Summary | None:
    """The summary of further batches under the settings of an `earlier` one; None if empty."""
    plan = Plan(earlier.likelihood, earlier.layout, earlier.block_structures)
    require_additive(plan.structures)
    with tap.evaluating():
        stream = Stream(batches)
        if stream.first(tap) is None:
            return None
        reader = _Reader(tap, stream, settings, plan)
        try:
            return reader.summary(earlier.totals)
        except _FactorsLostError:
            raise InvalidValueError(
                f"For these inputs, {sorted(reader.unfactored)} have no Kronecker factors to add "
                "to those of the fit. Fit again on all the batches."
            ) from None


def first_inputs(tap: Tap, stream: Stream) -> object | None:
    """Show the tap the first batch that has rows, and give its inputs if there is one."""
    if (batch := stream.first(tap)) is None:
        return None
    if not tap.parts:
        ask_model(tap, batch)
    names = batch.inputs if isinstance(batch.inputs, Mapping) else ()
    tap.readout = replace(tap.readout, inputs=tuple(key for key in RESERVED_KEYS if key in names))
    inputs = model_inputs(tap, batch.inputs, batch.targets)
    tap.prepare(inputs)
    return inputs


def summarize_model(tap: Tap, stream: Stream, settings: Settings) -> Summary | None:
    """Summarise a tapped model on all its batches. It is None if they hold no rows."""
    with tap.evaluating():
        inputs = first_inputs(tap, stream)
        return None if inputs is None else _summarize(tap, stream, settings, inputs)
