"""The level of a posterior with named outputs: one prior, and a noise or temperature for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.errors import BnnError, located
from bnncore.likelihoods.heads import Heads
from bnncore.likelihoods.search import finite_losses
from bnncore.maths.layout import spans_of
from bnncore.networks.heads import Head
from bnncore.networks.labelled import labelled_runs
from bnncore.networks.level import ModelSample, layer_weights
from bnncore.networks.passes import NetworkRun
from bnncore.networks.stream import Stream
from bnncore.networks.tap import Tap
from bnncore.posterior import prior as priors
from bnncore.posterior import tuning
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.heldout import QUICKER_TUNING, HeldOutSearch, Sweep
from bnncore.posterior.level import choice
from bnncore.posterior.level.choice import Level
from bnncore.posterior.level.estimate import ALONE, Estimate, Estimator
from bnncore.posterior.run import Labelled
from bnncore.posterior.slow import SlowWork

Posterior: TypeAlias = LaplaceApproximation[Any]


def _with_scales(posterior: Posterior, scales: Sequence[float]) -> Posterior:
    likelihood: Any = posterior.summary.likelihood
    summary = replace(posterior.summary, likelihood=replace(likelihood, scales=tuple(scales)))
    return replace(posterior, summary=summary)


def without_temperatures(posterior: Posterior) -> Posterior:
    joint: Any = posterior.summary.likelihood
    pairs = zip(joint.members, joint.scales, strict=True)
    return _with_scales(posterior, [1.0 if own.takes_logits else scale for own, scale in pairs])


def _by_head(run: NetworkRun, targets: Any, joint: Heads) -> Iterator[Labelled]:
    for head, (y, weight) in zip(Head.all_of(joint), targets, strict=True):
        tap, outputs = head.view(run.tap), run.outputs[:, head.span]
        view = run.view._replace(classes=tap.readout.classes)
        own = replace(run, outputs=outputs, shape=tuple(outputs.shape), tap=tap, view=view)
        yield (
            Labelled(own, y, weight)
            if weight.ndim == 1
            else Labelled(own.by_output(), y[..., None], weight)
        )


class Estimates:
    """What training `batches` say of each head's error, and which layers each head `reaches`."""

    def __init__(self, tap: Tap, joint: Heads, batches: Iterable[object]) -> None:
        samples = {
            k: ModelSample(head.view(tap), head.likelihood)
            for k, head in enumerate(Head.all_of(joint))
            if head.likelihood._level
        }
        self.tap, self.count = tap, len(joint.members)
        self.reaches: Any = None
        for run, targets, _ in labelled_runs(tap, batches, joint, 1):
            self.reaches = _reaches(run, joint) if self.reaches is None else self.reaches
            for k, labelled in enumerate(_by_head(run, targets, joint)):
                if k in samples:
                    samples[k].add(labelled)
        self.found: dict[int, tuple[Estimator, Estimate]] = {}
        for k, sample in samples.items():
            try:
                self.found[k] = sample.estimate(ALONE)
            except BnnError as error:
                raise located(error, f"output {joint.names[k]!r}") from None

    def noise(self, index: int, with_variance: bool) -> list[float]:
        """A regression head's noise: its error, less the share that the variance may take."""
        return [x * (choice.NOISE if with_variance else 1) for x in self.found[index][1].error]

    def level(
        self, make: Callable[[Level], Posterior], noises: Sequence[int]
    ) -> tuple[Posterior, Level]:
        """The posterior under the weakest priors that suit all heads. Only `noises` change."""
        np, count, reaches = numpy(), self.count, self.reaches
        prior = choice.weakest_prior(layer_weights(self.tap), None, True)
        start, level = choice.factorable(Level(prior), make, 10.0)
        joint: Any = start.summary.likelihood
        steps, scales = np.zeros(count, int), np.ones((count, len(choice.MULTIPLES)))
        for k, (estimator, found) in self.found.items():
            noise = joint.members[k].observation_noise()
            suits, scales[k] = choice.options(found, estimator, start, noise)
            steps[k] = choice.first(suits)
            if noise is not None and k not in noises:  # it was given
                steps[k], scales[k] = steps[k] * suits.any(), joint.scales[k]
        steps[:] = steps.max() if (reaches.sum(0) > 1).any() else steps
        multiples = np.array(choice.MULTIPLES)[(reaches * steps[:, None]).max(0)]
        level = Level(
            tuple((multiples * level.prior_precision).tolist()),
            scales=tuple(scales[range(count), steps].tolist()),
        )
        return applied(level, start), level


def applied(level: Level, posterior: Posterior) -> Posterior:
    return _with_scales(posterior.with_prior(level.prior(posterior.summary)), level.scales)


def _reaches(run: NetworkRun, joint: Heads) -> Any:
    """Whether each head depends on each part, ``(heads, parts)``."""
    np = numpy()
    directions = np.zeros((len(joint.spans), *run.outputs.shape))
    for own, span in zip(directions, joint.spans, strict=True):
        own[:, span] = np.random.default_rng(0).standard_normal(own[:, span].shape)
    slopes = backend_of(run.outputs).to_host(
        run.transpose_times(move_like(directions, run.outputs))
    )
    return np.stack([slopes[:, span].any(1) for span in spans_of(p.size for p in run.tap.parts)], 1)


def _by_validation(
    posterior: Posterior, tap: Tap, batches: Iterable[object], noise: bool
) -> Posterior:
    """The multiple of the prior, and each head's scale, at which held-out rows are likeliest."""
    joint: Any = posterior.summary.likelihood
    prior, slow = tuning.start(posterior), SlowWork(QUICKER_TUNING)
    sweep, stream, scales = Sweep(posterior, prior), Stream(batches), []
    losses: Any = 0.0
    stream.keep(tap)
    for k, head in enumerate(Head.all_of(joint)):
        found = labelled_runs(tap, stream, joint)
        rows = (list(_by_head(run, targets, joint))[k] for run, targets, _ in found)
        own = head.likelihood  # with its present noise, and at a temperature of 1
        name, summary = (
            f"validation for {joint.names[k]!r}",
            replace(posterior.summary, likelihood=own),
        )
        search = HeldOutSearch(summary, sweep, rows, name, noise, slow)
        multipliers = [1.0, *search.whole_range()[::-3]]
        table = numpy().array(own._best_scales(search, multipliers))
        losses += table[:, 0]
        scales.append(table[:, 1] * (1 if own.takes_logits else joint.scales[k]))
    ranked = finite_losses(losses.tolist())

    def candidate(k: int) -> Posterior:
        scaled = priors.scaled(prior, posterior.summary.layers, [multipliers[k]])
        return _with_scales(posterior.with_prior(scaled), [float(own[k]) for own in scales])

    return tuning.first_factorable(candidate, sorted(ranked, key=ranked.__getitem__))


def tune(
    posterior: Posterior, tap: Tap, validation: Any, left_out: Any, noise: bool
) -> tuple[Posterior, Level | None]:
    """The posterior that held-out batches choose, or else the training batches, with its level."""
    summary: Any = posterior.summary
    with tap.evaluating():
        if validation is not None:
            return _by_validation(posterior, tap, validation, noise), None
        found = Estimates(tap, summary.likelihood, left_out)
        noises = range(found.count * noise)
        return found.level(lambda level: posterior.with_prior(level.prior(summary)), noises)
