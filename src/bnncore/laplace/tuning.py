"""Turning a search for the prior and the noise into a new posterior."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from bnncore.backend import Array, backend_of
from bnncore.errors import InvalidValueError, NoOptimumError, NotPositiveDefiniteError
from bnncore.laplace import prior as priors
from bnncore.laplace.curvature.decompositions import widened
from bnncore.laplace.evidence import Share, maximize
from bnncore.laplace.heldout import HeldOut, rank_candidates
from bnncore.laplace.jacobian import spans_of
from bnncore.laplace.likelihoods import Gaussian
from bnncore.laplace.summary import Summary
from bnncore.transfer import map_arrays

if TYPE_CHECKING:
    from bnncore.laplace.posterior import LaplaceApproximation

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


def by_validation(
    posterior: LaplaceApproximation, validation: Iterable[HeldOut], per_layer: bool, noise: bool
) -> LaplaceApproximation:
    """The posterior with the best held-out log-likelihood."""
    if per_layer:
        raise InvalidValueError(
            "Held-out tuning searches one multiplier. Call tune(per_layer=True) first, then "
            "tune(validation=...) scales those priors together."
        )
    summary, prior = posterior.summary, _start(posterior)
    own = priors.for_blocks(prior, summary.layers, len(summary.curvature))
    spectra = [
        block.spectrum(*pair)
        for block, *pair in zip(summary.curvature, own, posterior.factors, strict=True)
    ]
    noise = noise and isinstance(summary.likelihood, Gaussian)
    for multiplier, scale in rank_candidates(
        spectra, summary.likelihood, validation, posterior.mean, noise
    ):
        # A prior below the rounding error of the curvature has a score but no posterior.
        with contextlib.suppress(NotPositiveDefiniteError):
            return _rescaled(posterior, prior, [multiplier], scale)
    raise NoOptimumError("No candidate prior gives a posterior that can be factored.")
