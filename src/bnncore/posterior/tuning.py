"""Turning a search for the prior and the noise into a new posterior."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any

from bnncore.arrays.transfer import map_arrays
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError, NoOptimumError, NotPositiveDefiniteError, warn
from bnncore.jacobians.base import spans_of
from bnncore.likelihoods.base import Classes, Gaussian
from bnncore.maths.decompositions import widened
from bnncore.posterior import leave_one_out
from bnncore.posterior import prior as priors
from bnncore.posterior.evidence import Share, maximize
from bnncore.posterior.heldout import HeldOut, Ranking, Search, rank_by_validation
from bnncore.posterior.summary import Summary
from bnncore.typing import Array

if TYPE_CHECKING:
    from bnncore.posterior.approximation import LaplaceApproximation

_SEARCHES = 8


def _start(posterior: LaplaceApproximation) -> priors.Prior:
    """The prior whose multiples are searched."""
    prior, xp = posterior.prior_precision, backend_of(posterior.mean).xp
    if not isinstance(prior, dict) and prior.ndim == 0:
        return xp.ones_like(prior)
    if not all(bool(xp.all(own > 0)) for own in priors.by_layer(prior, posterior.summary.layers)):
        raise InvalidValueError(
            "tune multiplies prior_precision, which has zeros; start from a positive one."
        )
    return prior


def _rescaled(
    posterior: LaplaceApproximation, prior: priors.Prior, multipliers: list[float], noise: float
) -> LaplaceApproximation:
    likelihood = posterior.summary.likelihood
    return posterior.with_prior(
        priors.scaled(prior, posterior.summary.layers, multipliers),
        noise_variance=likelihood.noise_variance * noise
        if isinstance(likelihood, Gaussian)
        else None,
    )


def _require_resolved(summary: Summary) -> None:
    """Refuse to tune a layer whose share of the one block may have been dropped as rounding."""
    (block,), sizes = summary.curvature, [size for _, size in summary.layers]
    missing, squares = block.missing(), block.diagonal()
    for (name, _), span in zip(summary.layers, spans_of(sizes), strict=True):
        if missing is not None and bool(backend_of(missing).xp.mean(squares[span]) < 100 * missing):
            raise NoOptimumError(
                f"The curvature of layer {name!r} is lost in the rounding of the other layers'. "
                'Use per_layer=False, or fit with structure="diag".'
            )


def by_evidence(
    posterior: LaplaceApproximation, per_layer: bool, noise: bool
) -> LaplaceApproximation:
    """The posterior at the maximum of the marginal likelihood."""
    for _ in range(_SEARCHES):
        tuned = _search(posterior, per_layer, noise)
        triples = zip(posterior.summary.curvature, posterior.factors, tuned.factors, strict=True)
        if not any(block.is_refined(before, after) for block, before, after in triples):
            return tuned
        posterior = tuned
    raise NoOptimumError("The curvature has too few digits to place the optimum. Use float64.")


def _search(posterior: LaplaceApproximation, per_layer: bool, noise: bool) -> LaplaceApproximation:
    """The maximum, for the eigenvalues that the posterior's factors know."""
    summary, mean, prior = posterior.summary, posterior.mean, _start(posterior)
    ops, layers, blocks = backend_of(mean), summary.layers, len(summary.curvature)
    scale = summary.likelihood.noise_scale(mean)

    def read(x: Array) -> float:
        return float(ops.to_host(x))

    energies = {
        f"the weights of layer {name!r}": read(energy)
        for (name, _), energy in zip(layers, priors.energies(prior, layers, mean), strict=True)
    }
    if not per_layer or len(layers) == 1:
        energies = {"the weights": math.fsum(energies.values())}
    data = None
    if noise and isinstance(summary.likelihood, Gaussian):
        data = read(summary.totals[0]), read(summary.totals[1] / scale)

    # Shares near 0 or 1 need more digits than float32 has, so they are found in float64.
    tolerance = 1e-8
    if len(energies) > blocks:
        # Layers that share a block have no eigenvalues of their own: factor again at each step.
        _require_resolved(summary)
        work, start = posterior, prior
        if mean.dtype != ops.xp.float64:
            # These steps converge only linearly, so the last is much shorter than the error left.
            (work, start), tolerance = map_arrays(widened, (posterior, prior)), 2e-5

        def shares(multipliers: list[float], precision: float) -> list[Share]:
            trial = _rescaled(work, start, multipliers, 1 / precision)
            t = (
                1
                - priors.for_blocks(trial.prior_precision, layers, 1)[0]
                * trial.marginal_variances()
            )
            return [Share.of([t[span]]) for span in spans_of([size for _, size in layers])]
    else:
        triples = zip(
            summary.curvature,
            priors.for_blocks(prior, layers, blocks),
            posterior.factors,
            strict=True,
        )
        spectra = [
            widened(block.eigenvalues(own, factor)) / read(scale) for block, own, factor in triples
        ]
        groups = [spectra] if len(energies) == 1 else [[values] for values in spectra]

        def shares(multipliers: list[float], precision: float) -> list[Share]:
            return [
                Share.of([values / (values + multiplier / precision) for values in group])
                for group, multiplier in zip(groups, multipliers, strict=True)
            ]

    multipliers, precision = maximize(shares, energies, data, tolerance)
    return _rescaled(posterior, prior, multipliers, 1 / precision)


def _energy(posterior: LaplaceApproximation, prior: priors.Prior) -> float:
    """``w' P w``."""
    total = sum(priors.energies(prior, posterior.summary.layers, posterior.mean))
    return float(backend_of(total).to_host(total))


def _warn_if_underconfident(tuned: LaplaceApproximation) -> None:
    """Warn if the posterior's variance at least doubles a classifier's loss on its own rows.

    To second order it adds half the number of well-determined parameters, and at the marginal
    likelihood's maximum that number is ``w' P w``.
    """
    summary, ops = tuned.summary, backend_of(tuned.mean)
    determined, loss = _energy(tuned, tuned.prior_precision), float(ops.to_host(summary.totals[1]))
    if (block := summary.curvature[0]).structure == "lowrank":
        # The directions that were cut keep the prior's variance. Count as many as were kept.
        prior = priors.for_blocks(tuned.prior_precision, summary.layers, 1)[0]
        values = ops.to_host(block.eigenvalues(prior, tuned.factors[0]))
        determined += float(values.min()) * min(len(values), block.size - len(values))
    if determined / 2 > loss:
        layers = [repr(name) for name, _ in summary.layers]
        names = ", ".join(layers[:3]) + (f" and {len(layers) - 3} more" if len(layers) > 3 else "")
        warn(
            "The marginal likelihood's prior may leave this classifier underconfident: the "
            f"variance of {names} adds about {determined / 2:.3g} nats to "
            f"a training loss of {loss:.3g}. Use tune(validation=...) with held-out rows, or "
            "tune(leave_one_out=...) with the training batches."
        )


def _rank_left_out(
    posterior: LaplaceApproximation, search: Search, batches: Iterable[HeldOut], noise: bool
) -> Ranking:
    """Leave-one-out tuning starts from the marginal likelihood's prior, or else from its own."""
    summary, ops, unit = (
        posterior.summary,
        backend_of(posterior.mean),
        _energy(posterior, _start(posterior)),
    )
    start = posterior
    with contextlib.suppress(NoOptimumError, NotPositiveDefiniteError):
        start = by_evidence(posterior, False, noise)
    multiplier = (_energy(start, start.prior_precision) / unit if unit else 0.0) or 1.0
    if isinstance(summary.likelihood, Classes):
        # Where the curvature has vanished, count at least one parameter as determined.
        weakest = max(multiplier, 1 / unit) if unit else multiplier
        count = float(ops.to_host(summary.totals[0]))
        return leave_one_out.rank_classes(search, batches, weakest, count)
    new, old = (p.summary.likelihood.noise_scale(p.mean) for p in (start, posterior))
    structure = summary.curvature[0].structure
    trained = multiplier * float(ops.to_host(new / old))
    return leave_one_out.rank_regression(search, batches, trained, structure, noise)


def tune(
    posterior: LaplaceApproximation,
    validation: Iterable[Any] | None,
    left_out: Iterable[Any] | None,
    read: Callable[[Iterable[Any]], Generator[HeldOut, None, None]],
    per_layer: bool,
    noise: bool,
) -> LaplaceApproximation:
    """The tuned posterior. `read` turns either kind of batches into labelled Jacobians."""
    summary, batches = posterior.summary, left_out if validation is None else validation
    if batches is None:
        tuned = by_evidence(posterior, per_layer, noise)
        if isinstance(summary.likelihood, Classes):
            _warn_if_underconfident(tuned)
        return tuned
    if validation is not None and left_out is not None:
        raise InvalidValueError("Give tune either validation or leave_one_out, not both.")
    if per_layer:
        raise InvalidValueError(
            "Tuning on batches searches one multiplier. Call tune(per_layer=True) first; "
            "validation= or leave_one_out= then scales those priors together."
        )
    prior, noise = _start(posterior), noise and isinstance(summary.likelihood, Gaussian)
    own = priors.for_blocks(prior, summary.layers, len(summary.curvature))
    spectra = [
        block.spectrum(*pair)
        for block, *pair in zip(summary.curvature, own, posterior.factors, strict=True)
    ]
    search = Search(spectra, summary.likelihood, posterior.mean)
    with contextlib.closing(read(batches)) as rows:  # a model is put back as it was, at once
        if left_out is None:
            ranking = rank_by_validation(search, rows, noise)
        else:
            ranking = _rank_left_out(posterior, search, rows, noise)
    for multiplier, scale in ranking:
        # A prior below the rounding error of the curvature has a score but no posterior.
        with contextlib.suppress(NotPositiveDefiniteError):
            return _rescaled(posterior, prior, [multiplier], scale)
    raise NoOptimumError("No candidate prior gives a posterior that can be factored.")
