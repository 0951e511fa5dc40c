"""Choosing the prior by held-out log-likelihood, in one pass over the validation data."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bnncore.backend import Array, backend_of, get_backend
from bnncore.classes import expected_log, outcomes, probit_log_probs
from bnncore.errors import NoOptimumError, ShapeError
from bnncore.laplace.likelihoods import Classes, Gaussian, Likelihood
from bnncore.laplace.predictive import Jacobians
from bnncore.laplace.spectral import Spectrum
from bnncore.laplace.summary import by_block
from bnncore.memory import CHUNK, chunks

# Priors relative to the largest eigenvalue, five a decade. At the top the variance vanishes,
# which is the plain network with no correction.
_DECADES = (*(k / 5 for k in range(-50, 16)), 4, 5, 6, 8, 12, 16)


class HeldOut(NamedTuple):
    """Some validation rows. `jacobians` may come in runs of outputs."""

    jacobians: Iterable[Jacobians]
    outputs: Array
    targets: Array
    weight: Array | None


def _variances(
    spectra: Sequence[Spectrum], noise: Array, grid: Array, jacobians: Jacobians
) -> Array:
    """``(n, c, candidates)``."""
    xp, total = backend_of(grid).xp, 0.0
    for (basis, prior), jacobian in zip(spectra, by_block(jacobians, len(spectra)), strict=True):
        values = basis.eigenvalues() / noise
        parts = [
            basis.weigh(jacobian, 1 / (values + grid[some, None] * prior))
            for some in chunks(grid.shape[0], values.shape[0], 8 * CHUNK)
        ]
        total = total + xp.concat(parts, axis=-1)
    return total


def _sums(likelihood: Likelihood, rows: HeldOut, variance: Array) -> Array:
    """For each candidate a count, and the two sums that its log-likelihood needs."""
    xp, weight = backend_of(variance).xp, rows.weight
    if isinstance(likelihood, Gaussian):
        precision = likelihood.precision(rows.outputs, weight) / likelihood.noise_scale(variance)
        inflation = 1 + precision * variance
        count = xp.astype(precision != 0, variance.dtype) * xp.ones_like(variance)
        terms = [
            count,
            precision * (rows.targets - rows.outputs) ** 2 / inflation,
            xp.log(inflation),
        ]
    else:
        assert isinstance(likelihood, Classes)
        log_probs = probit_log_probs(rows.outputs, variance, likelihood.binary)
        loss = -2 * expected_log(outcomes(rows.targets, likelihood.binary), log_probs)
        count = xp.ones_like(loss)
        if weight is not None:
            count = count * xp.reshape(weight, (weight.shape[0], *[1] * (loss.ndim - 2)))
        terms = [count, count * loss, xp.zeros_like(loss)]
    return xp.stack([xp.sum(term, axis=tuple(range(1, term.ndim))) for term in terms])


def rank_candidates(
    spectra: Sequence[Spectrum],
    likelihood: Likelihood,
    validation: Iterable[HeldOut],
    like: Array,
    tune_noise: bool,
) -> list[tuple[float, float]]:
    """Multipliers of the prior precision and of the noise variance, the best pair first."""
    ops, host = backend_of(like), get_backend("numpy").xp
    xp, noise = ops.xp, likelihood.noise_scale(like)
    largest = max(
        float(ops.to_host(xp.max(b.eigenvalues() / prior) / noise)) for b, prior in spectra
    )
    multipliers = [1.0, *(min((largest or 1.0) * 10.0**decade, 1e30) for decade in _DECADES)]
    grid = ops.from_host(host.asarray(multipliers), like.dtype, ops.device(like))
    sums = host.zeros((3, len(multipliers)))
    for rows in validation:
        parts = [_variances(spectra, noise, grid, jacobians) for jacobians in rows.jacobians]
        variance = xp.permute_dims(xp.concat(parts, axis=1), (2, 0, 1))
        variance = xp.reshape(variance, (len(multipliers), *rows.outputs.shape))
        sums = sums + ops.to_host(_sums(likelihood, rows, variance))
    if sums[0, 0] == 0:
        raise ShapeError("validation is empty: it gave no rows.")
    scored = []
    for multiplier, (count, misfit, volume) in zip(multipliers, sums.T.tolist(), strict=True):
        # Scaling the noise by s and the prior by 1 / s scales every variance by s, so each
        # candidate's best noise is known in closed form.
        scale = misfit / count if tune_noise else 1.0
        if math.isfinite(misfit + volume) and scale > 0:
            scored.append(
                (misfit / scale + volume + count * math.log(scale), multiplier / scale, scale)
            )
    if not scored:
        raise NoOptimumError(
            "No candidate prior gives a finite held-out log-likelihood: the validation Jacobians "
            "overflow or hold NaN, or the residuals are all zero."
        )
    return [(multiplier, scale) for _, multiplier, scale in sorted(scored)]
