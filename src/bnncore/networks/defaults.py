"""A network's fit from end to end, in which a prior or a noise that was not given is chosen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.backend.progress import progress_bar
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.choice import find_likelihood
from bnncore.likelihoods.heads import Heads
from bnncore.networks.fitting import (
    EMPTY_LOADER,
    Settings,
    first_inputs,
    likelihood_for,
    summarize_model,
)
from bnncore.networks.head_levels import Estimates
from bnncore.networks.heads import named_outputs
from bnncore.networks.labelled import labelled_runs
from bnncore.networks.laplace import NetworkLaplace
from bnncore.networks.level import ModelSample, has_channels
from bnncore.networks.priors import mean_by_layer, precision_by_layer
from bnncore.networks.stream import Stream
from bnncore.networks.tap import LeftOutError, Tap
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.level.choice import Level, as_numbers, choose
from bnncore.posterior.level.estimate import ALONE, Team
from bnncore.posterior.level.sample import TRACED
from bnncore.posterior.run import Labelled
from bnncore.posterior.summary import Summary
from bnncore.posterior.tuning import by_evidence

Summarize = Callable[[Tap, Stream, Settings], Summary | None]


def _chooses_noise(likelihood: Likelihood, settings: Settings) -> bool:
    is_open = likelihood._level == "noise" and likelihood.observation_noise() is None
    return is_open and settings.noise_variance is None


def _has_several_noises(tap: Tap, stream: Stream, settings: Settings) -> bool | None:
    """Whether a regression has several outputs, by its first batch. It is None without one."""
    if first_inputs(tap, stream) is None or (batch := stream.first(tap)) is None:
        return None
    if math.prod(getattr(batch.targets, "shape", ())[1:]) == 1:
        return False
    likelihood = likelihood_for(tap, settings, accept(weights=tap.weights())[1][0])
    run = next(labelled_runs(tap, [batch], likelihood))[0]
    return run.outputs.shape[-1] > 1 and has_channels(tap, run.outputs.shape[-1])


def _read_ahead(tap: Tap, stream: Stream, settings: Settings, sample: ModelSample) -> None:
    """Fill the sample in a pass of its own."""
    if stream.first(tap) is None:
        return
    stream.keep(tap)
    likelihood = likelihood_for(tap, settings, accept(weights=tap.weights())[1][0])
    batches = progress_bar(stream, "Noise", settings.progress)
    sample.clear()
    try:
        for run in labelled_runs(tap, batches, likelihood, 1, source=stream.source):
            sample.add(Labelled(*run))
    except LeftOutError as error:
        tap._include(error.inputs)
        _read_ahead(tap, stream, settings, sample)


def _posterior(
    tap: Tap, summary: Summary, settings: Settings, prior: Any, noise: Any = None
) -> LaplaceApproximation[Any]:
    weights = tap.weights()
    if noise is not None:
        call, (noise,) = accept(noise_variance=noise, like=summary.totals)
        summary = replace(summary, likelihood=summary.likelihood.with_noise(call, noise))
    return LaplaceApproximation.from_summary(
        weights,
        summary,
        prior_precision=precision_by_layer(tap, prior),
        prior_mean=mean_by_layer(tap, settings.prior_mean, weights),
    )


def _required(summary: Summary | None) -> Summary:
    if summary is None:
        raise ShapeError(EMPTY_LOADER)
    return summary


def _by_evidence(tap: Tap, summary: Summary, settings: Settings) -> NetworkLaplace[Any]:
    if not backend_of(summary.totals).readable(summary.totals):
        raise InvalidValueError(TRACED)
    best = by_evidence(_posterior(tap, summary, settings, 1.0), False, noise=False)
    return NetworkLaplace(best, tap, Level(as_numbers(best.prior_precision)))


def _likelihoods(tap: Tap, members: Sequence[Settings]) -> tuple[Likelihood, ...]:
    like = accept(weights=tap.weights())[1][0]
    return tuple(likelihood_for(tap, member, like) for member in members)


def _read_heads(tap: Tap, stream: Stream, members: Sequence[Settings]) -> Heads:
    if (inputs := first_inputs(tap, stream)) is None:
        raise ShapeError(EMPTY_LOADER)
    names = tap.readout.heads
    shapes = tuple(tuple(x.shape[1:]) for x in named_outputs(tap._result(inputs), names))
    return Heads(_likelihoods(tap, members), names, shapes, (1.0,) * len(names))


def fit_heads(
    tap: Tap, settings: Settings, stream: Stream, members: list[Settings]
) -> NetworkLaplace[Any]:
    """`fit_with` for named outputs, whose `members` each have a likelihood and a noise."""
    prior, given = settings.prior_precision, [find_likelihood(own.likelihood) for own in members]
    noises = [k for k, own in enumerate(given) if _chooses_noise(own, members[k])]
    with tap.evaluating():
        joint, found = _read_heads(tap, stream, members), None
        if noises or (prior is None and any(own._level for own in given)):
            stream.keep(tap)  # the noises are inside the curvature, so they must come first
            found = Estimates(tap, joint, progress_bar(stream, "Noise", settings.progress))
            for k in noises:
                members[k] = replace(members[k], noise_variance=found.noise(k, prior is None))
            joint = replace(joint, members=_likelihoods(tap, members))
        summary = _required(summarize_model(tap, stream, replace(settings, likelihood=joint)))
        if prior is not None:
            return NetworkLaplace(_posterior(tap, summary, settings, prior), tap)
        if found is None:
            return _by_evidence(tap, summary, settings)
        posterior, level = found.level(
            lambda x: _posterior(tap, summary, settings, x.prior(summary)), noises
        )
    return NetworkLaplace(posterior, tap, level)


def fit_with(
    tap: Tap,
    settings: Settings,
    stream: Stream,
    summarize: Summarize = summarize_model,
    team: Team = ALONE,
) -> NetworkLaplace[Any]:
    """`fit_tap`, for a tap that has its readout. `summarize` sums the rows of all the `team`."""
    likelihood, prior = (
        team.run(lambda: find_likelihood(settings.likelihood)),
        settings.prior_precision,
    )
    chooses_noise = _chooses_noise(likelihood, settings)
    if not (chooses_noise or (prior is None and likelihood._level)):
        summary = _required(summarize(tap, stream, settings))
        if prior is None:
            return team.run(lambda: _by_evidence(tap, summary, settings))
        return team.run(lambda: NetworkLaplace(_posterior(tap, summary, settings, prior), tap))

    with tap.evaluating():
        sample, found = ModelSample(tap, likelihood), None
        several = team.gather(lambda: chooses_noise and _has_several_noises(tap, stream, settings))
        if any(several) and False not in several:
            # The ratios of the outputs' noises are inside the curvature, so they must come first.
            team.run(lambda: _read_ahead(tap, stream, settings, sample))
            found = sample.estimate(team)
            noise = list(found[1].error) if found[0].by_output else None
            summary = _required(summarize(tap, stream, replace(settings, noise_variance=noise)))
        else:
            summary = _required(summarize(tap, stream, replace(settings, sample=sample)))
        estimator, estimate = found or sample.estimate(team)

        def make(level: Level) -> LaplaceApproximation[Any]:
            return _posterior(tap, summary, settings, level.prior(summary), level.noise(summary))

        posterior, level = choose(estimator, estimate, summary, make)

    def as_given() -> LaplaceApproximation[Any]:
        if prior is not None:  # its variance is unknown, so the noise is the whole error
            error = float(numpy().mean(estimate.error)) / float(numpy().mean(level.noise_variance))
            return _posterior(tap, summary, settings, prior, level.scaled(1, error).noise(summary))
        if likelihood._level == "noise" and not chooses_noise:
            return _posterior(tap, summary, settings, level.prior(summary))
        return posterior

    return NetworkLaplace(team.run(as_given), tap, level)
