"""Turning a search for the prior and the noise into a new posterior."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable
from operator import length_hint
from typing import TypeVar

from bnncore.backend import backend_of
from bnncore.backend.inputs import check_option
from bnncore.backend.memory import chunks
from bnncore.backend.transfer import map_arrays
from bnncore.errors import InvalidValueError, NoOptimumError, NotPositiveDefiniteError, ShapeError
from bnncore.maths.decompositions import widened
from bnncore.maths.layout import layer_spans
from bnncore.posterior import prior as priors
from bnncore.posterior.evidence import Share, maximize
from bnncore.posterior.heldout import QUICKER_TUNING, HeldOutSearch, Sweep, Tunable, blocks_of
from bnncore.posterior.level.choice import Level, as_numbers, choose
from bnncore.posterior.level.estimate import ALONE, ArraySample, LevelSample
from bnncore.posterior.matrices import Precision
from bnncore.posterior.prior import DiagonalPrior
from bnncore.posterior.run import Labelled
from bnncore.posterior.slow import SlowWork
from bnncore.posterior.summary import Summary
from bnncore.typing import Array

_SEARCHES = 8


T = TypeVar("T")
P = TypeVar("P", bound=Tunable)


def _read(x: Array) -> float:
    return float(backend_of(x).to_host(x))


def start(posterior: Tunable) -> DiagonalPrior:
    """The prior whose multiples are searched."""
    prior, ops = posterior.prior_precision, backend_of(posterior.mean)
    if not isinstance(prior, dict) and prior.ndim == 0:
        return ops.xp.ones_like(prior)
    if not all(ops.all_true(own > 0) for own in priors.by_layer(prior, posterior.summary.layers)):
        raise InvalidValueError(
            "tune multiplies prior_precision, which has zeros; start from a positive one."
        )
    return prior


def _rescaled(posterior: P, prior: DiagonalPrior, multipliers: list[float], noise: float) -> P:
    """The posterior under multiples of a `prior` and of its noise, or for logits a temperature."""
    likelihood = posterior.summary.likelihood
    fitted = likelihood.observation_noise()
    return posterior.with_prior(
        priors.scaled(prior, posterior.summary.layers, multipliers),
        noise_variance=None if fitted is None else fitted * noise,
        temperature=noise if likelihood._level == "temperature" else 1.0,
    )


def _require_resolved(summary: Summary) -> None:
    """Refuse to tune a layer whose share of its block may have been dropped as rounding."""
    for block, layers in zip(summary.curvature, summary.layout.blocks, strict=True):
        if (missing := block.operator().missing()) is None:
            continue
        xp, squares = backend_of(missing).xp, block.operator().diagonal()
        for name, span in layer_spans(layers).items():
            if bool(xp.mean(squares[span]) < 100 * missing):
                raise NoOptimumError(
                    f"The curvature of layer {name!r} is lost in the rounding of the other "
                    'layers\'. Use per_layer=False, or fit with structure="diag".'
                )


def by_evidence(posterior: P, per_layer: bool, noise: bool) -> P:
    """The posterior at the maximum of the marginal likelihood."""
    for _ in range(_SEARCHES):
        tuned = _search(posterior, per_layer, noise)
        triples = zip(posterior.summary.curvature, posterior.factors, tuned.factors, strict=True)
        if not any(block.operator().is_refined(old, new) for block, old, new in triples):
            return tuned
        posterior = tuned
    raise NoOptimumError("The curvature has too few digits to place the optimum. Use float64.")


Shares = Callable[[list[float], float], list[Share]]


def _shares_by_factoring(posterior: Tunable, prior: DiagonalPrior) -> Shares:
    """For layers that share a block, and so have no eigenvalues of their own."""
    layout = posterior.summary.layout

    def shares(multipliers: list[float], precision: float) -> list[Share]:
        trial, found = _rescaled(posterior, prior, multipliers, 1 / precision), []
        for (_, own, factor), layers in zip(
            blocks_of(trial, trial.prior_precision), layout.blocks, strict=True
        ):
            determined = 1 - own * factor.marginals()
            found += [Share.of([determined[span]]) for span in layer_spans(layers).values()]
        return found

    return shares


def _eigenvalues(posterior: Tunable, prior: DiagonalPrior) -> list[Array]:
    return [
        operator.eigenvalues(own, factor) for operator, own, factor in blocks_of(posterior, prior)
    ]


def _shares_by_eigenvalues(posterior: Tunable, prior: DiagonalPrior, per_block: bool) -> Shares:
    scale = _read(posterior.summary.likelihood.curvature_scale(posterior.mean))
    found = backend_of(posterior.mean).speculate(_eigenvalues, posterior, prior)
    entries = 4 * backend_of(posterior.mean)._block(posterior.mean)
    spectra = [
        [widened(values[some]) / scale for some in chunks(values.shape[0], 1, entries)]
        for values in found
    ]
    groups = spectra if per_block else [[piece for own in spectra for piece in own]]

    def shares(multipliers: list[float], precision: float) -> list[Share]:
        return [
            Share.of(values / (values + multiplier / precision) for values in group)
            for group, multiplier in zip(groups, multipliers, strict=True)
        ]

    return shares


def _terms(posterior: Tunable) -> tuple[DiagonalPrior, list[Array], Array, Array]:
    """The prior to start from, each layer's energy under it, the count and the misfit."""
    summary, prior = posterior.summary, start(posterior)
    energies = priors.energies(prior, summary.layers, posterior._deviation)
    misfit = summary.totals[1] / summary.likelihood.curvature_scale(posterior.mean)
    return prior, energies, summary.totals[0], misfit


def _search(posterior: P, per_layer: bool, noise: bool) -> P:
    """The maximum, for the eigenvalues that the posterior's factors know."""
    summary, mean = posterior.summary, posterior.mean
    layers, likelihood = summary.layers, summary.likelihood
    prior, by_layer, count, misfit = backend_of(mean).speculate(_terms, posterior)
    energies = {
        f"the weights of layer {name!r}": _read(energy)
        for (name, _), energy in zip(layers, by_layer, strict=True)
    }
    if not per_layer or len(layers) == 1:
        energies = {"the weights": math.fsum(energies.values())}
    data = None
    if noise and likelihood.observation_noise() is not None:
        data = _read(count), _read(misfit)

    # Shares near 0 or 1 need more digits than float32 has, so they are found in float64.
    tolerance = 1e-8
    if len(energies) > len(summary.curvature):
        _require_resolved(summary)
        work = posterior, prior
        if mean.dtype != backend_of(mean).xp.float64:
            # These steps converge only linearly, so the last is much shorter than the error left.
            work, tolerance = map_arrays(widened, work), 2e-5
        shares = _shares_by_factoring(*work)
    else:
        shares = _shares_by_eigenvalues(posterior, prior, len(energies) > 1)
    multipliers, precision = maximize(shares, energies, data, tolerance)
    return _rescaled(posterior, prior, multipliers, 1 / precision)


def _by_estimate(
    posterior: P, rows: Iterable[Labelled], noise: bool, sample: LevelSample | None
) -> tuple[P, Level]:
    """The default level of a network, from its training `rows`."""
    summary, prior = posterior.summary, start(posterior)
    sample = sample or ArraySample(summary, posterior.mean)
    for labelled in rows:
        sample.add(labelled)
    if not sample.widths:
        raise ShapeError(
            "leave_one_out is empty: it gave no rows. An iterator can be read only once."
        )
    ratios = as_numbers(prior) if isinstance(prior, dict) else None
    estimator, found = sample.estimate(ALONE)
    tuned, level = choose(estimator, found, summary, lambda own: own.applied(posterior), ratios)
    return tuned if noise else level.applied(posterior, noise=False), level


def first_factorable(make: Callable[[T], P], candidates: Iterable[T]) -> P:
    """A prior below the rounding error of the curvature has a score but no posterior."""
    for candidate in candidates:
        with contextlib.suppress(NotPositiveDefiniteError):
            return make(candidate)
    raise NoOptimumError("No candidate prior gives a posterior that can be factored.")


def _by_ranking(posterior: P, search: HeldOutSearch, prior: DiagonalPrior) -> P:
    likelihood = posterior.summary.likelihood
    rank = likelihood._rank_validation if search.name == "validation" else likelihood.rank_left_out
    return first_factorable(lambda x: _rescaled(posterior, prior, [x[0]], x[1]), rank(search))


def tune(
    posterior: P,
    validation: Iterable[object] | None,
    left_out: Iterable[object] | None,
    read: Callable[[Iterable[object]], Generator[Labelled, None, None]],
    method: str | None,
    per_layer: bool,
    noise: bool,
    sample: LevelSample | None = None,
) -> tuple[P, Level | None]:
    """The tuned posterior, and any new level. `read` turns batches into labelled runs."""
    summary, batches = posterior.summary, left_out if validation is None else validation
    if method is not None:
        check_option("method", method, ("evidence",))
    if isinstance(posterior.prior_precision, Precision):
        raise InvalidValueError(
            "tune searches diagonal priors, but this prior is an earlier posterior. Compare "
            "multiples of it with with_prior(factor * earlier.precision)."
        )
    if batches is None:
        return by_evidence(posterior, per_layer, noise), None
    if method is not None or (validation is not None and left_out is not None):
        raise InvalidValueError("Give tune only one of method, validation and leave_one_out.")
    if per_layer:
        raise InvalidValueError(
            "Tuning on batches searches one multiplier. Call tune(per_layer=True) first; "
            "validation= or leave_one_out= then scales those priors together."
        )
    prior, noise = start(posterior), noise and summary.likelihood.observation_noise() is not None
    with contextlib.closing(read(batches)) as rows:  # torch's switches are put back at once
        if left_out is not None and summary.likelihood._level:
            return _by_estimate(posterior, rows, noise, sample)
        name = "validation" if left_out is None else "leave_one_out"
        slow = SlowWork(QUICKER_TUNING, length_hint(batches))
        search = HeldOutSearch(summary, Sweep(posterior, prior), rows, name, noise, slow)
        return _by_ranking(posterior, search, prior), None
