"""Choosing the prior by held-out log-likelihood, in one pass over the validation data."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bnncore.arrays.memory import CHUNK, chunks
from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.errors import NoOptimumError, ShapeError
from bnncore.jacobians.base import DirectJacobian
from bnncore.likelihoods.base import Classes, Gaussian, Likelihood
from bnncore.likelihoods.classes import expected_log, outcomes
from bnncore.maths.linalg import concat
from bnncore.operators.eigenbasis import Spectrum
from bnncore.posterior.predictive import Outputs
from bnncore.posterior.summary import by_block
from bnncore.typing import Array

# Priors relative to the largest eigenvalue, five a decade. At the top the variance vanishes,
# which is the plain network with no correction.
_DECADES = (*(k / 5 for k in range(-50, 16)), 4, 5, 6, 8, 12, 16)


Ranking = list[tuple[float, float]]
"""Multipliers of the prior precision and of the noise variance, the best pair first."""


class HeldOut(NamedTuple):
    """Some labelled rows. `jacobians` may come in runs of outputs."""

    jacobians: Iterable[Outputs]
    outputs: Array
    targets: Array
    weight: Array | None


class Rows(NamedTuple):
    """Some labelled rows, with the outputs' `variance` ``(k, n, ...)`` under each of ``k`` priors.

    It is that of the centred logits where the likelihood predicts with those. `direct` says that
    the outputs are the only layer's own.
    """

    variance: Array
    outputs: Array
    targets: Array
    weight: Array | None
    direct: bool

    def weighted(self, x: Array) -> Array:
        """Each row of `x` ``(k, n, ...)`` times its weight."""
        if self.weight is None:
            return x
        return x * backend_of(x).xp.reshape(self.weight, (x.shape[1], *[1] * (x.ndim - 2)))


class Search:
    """A search over multiples of a prior, in the bases where each of them is diagonal."""

    def __init__(self, spectra: Sequence[Spectrum], likelihood: Likelihood, like: Array) -> None:
        self.spectra, self.likelihood, self._like = spectra, likelihood, like
        self._noise = likelihood.noise_scale(like)

    def whole_range(self) -> list[float]:
        """Multipliers from far below the curvature to far above it."""
        ops = backend_of(self._like)
        tops = (ops.xp.max(b.eigenvalues() / prior) / self._noise for b, prior in self.spectra)
        largest = max(float(ops.to_host(top)) for top in tops)
        return [min((largest or 1.0) * 10.0**decade, 1e30) for decade in _DECADES]

    def _variances(self, grid: Array, outputs: Outputs) -> Array:
        """``(n, c, candidates)``."""
        total: Array = 0.0
        blocks = by_block(outputs.jacobians, len(self.spectra))
        for (basis, prior), jacobian in zip(self.spectra, blocks, strict=True):
            values = basis.eigenvalues() / self._noise
            jacobian = jacobian.centred(outputs.centre) if outputs.centre else jacobian
            parts = [
                basis.weigh(jacobian, 1 / (values + grid[some, None] * prior))
                for some in chunks(grid.shape[0], values.shape[0], 8 * CHUNK)
            ]
            total = total + concat(parts, axis=-1)
        return total[:, : outputs.size, :]

    def _rows(self, batch: HeldOut, grid: Array) -> Iterator[Rows]:
        xp, (n, *shape), parts = backend_of(grid).xp, batch.outputs.shape, []
        size = math.prod(shape)

        def pieces(start: int, variance: Array, direct: bool) -> Iterator[Rows]:
            for some in chunks(variance.shape[0], size * grid.shape[0], CHUNK // 4):
                rows = slice(start + some.start, start + some.stop)
                outputs, targets = batch.outputs[rows, ...], batch.targets[rows, ...]
                own = xp.permute_dims(variance[some, ...], (2, 0, 1))
                weight = None if batch.weight is None else batch.weight[rows]
                yield Rows(xp.reshape(own, (-1, *outputs.shape)), outputs, targets, weight, direct)

        for some in batch.jacobians:
            if some.size < size:  # the rows of such a batch are already few
                parts.append(self._variances(grid, some))
                continue
            direct = [type(jacobian) for jacobian in some.jacobians.values()] == [DirectJacobian]
            for rows in chunks(n, size * grid.shape[0], 4 * CHUNK):
                yield from pieces(rows.start, self._variances(grid, some.rows(rows)), direct)
        if parts:
            yield from pieces(0, concat(parts, axis=1), False)

    def rows(
        self, batches: Iterable[HeldOut], multipliers: list[float], name: str
    ) -> Iterator[Rows]:
        """All rows of the batches called `name`, in runs that bound the memory."""
        ops, host, empty = backend_of(self._like), numpy(), True
        grid = ops.from_host(host.asarray(multipliers), self._like.dtype, ops.device(self._like))
        for batch in batches:
            if batch.outputs.shape[0] and (batch.weight is None or ops.xp.any(batch.weight > 0)):
                empty = False
                yield from self._rows(batch, grid)
        if empty:
            raise ShapeError(
                f"{name} is empty: it gave no rows. An iterator can be read only once."
            )


def totals(*terms: Array) -> Array:
    """Each term ``(k, ...)`` summed for each candidate, in float64 on the host."""
    ops = backend_of(terms[0])
    sums = ops.xp.stack([ops.xp.sum(term, axis=tuple(range(1, term.ndim))) for term in terms])
    return ops.to_host(sums).astype(float)


def gaussian_totals(precision: Array, residual: Array, inflation: Array) -> Array:
    """The count, misfit and volume of residuals whose variance is ``inflation / precision``."""
    xp = backend_of(inflation).xp
    count = xp.astype(precision != 0, inflation.dtype) * xp.ones_like(inflation)
    return totals(count, precision * residual**2 / inflation, xp.log(inflation))


def gaussian_losses(sums: Array, tune_noise: bool) -> dict[int, tuple[float, float]]:
    """By candidate, the negative log-likelihood but for a constant, and the noise's multiplier.

    Scaling the noise by s and the prior by 1 / s scales every variance by s, so each candidate's
    best noise is known in closed form.
    """
    found = {}
    for index, (count, misfit, volume) in enumerate(sums.T.tolist()):
        scale = misfit / count if tune_noise else 1.0
        if math.isfinite(misfit + volume) and scale > 0:
            found[index] = (misfit / scale + volume + count * math.log(scale)) / 2, scale
    return require_scores(found)


def require_scores(found: dict[int, tuple[float, float]]) -> dict[int, tuple[float, float]]:
    """Refuse a search in which no candidate has a score."""
    if not found:
        raise NoOptimumError(
            "No candidate prior gives a finite held-out log-likelihood: the Jacobians overflow or "
            "hold NaN, or the residuals are all zero."
        )
    return found


def rank_by_validation(search: Search, batches: Iterable[HeldOut], tune_noise: bool) -> Ranking:
    """The candidates in order of the batches' log-likelihood."""
    likelihood, multipliers, sums = search.likelihood, [1.0, *search.whole_range()], 0.0
    for rows in search.rows(batches, multipliers, "validation"):
        xp, variance = backend_of(rows.variance).xp, rows.variance
        if isinstance(likelihood, Gaussian):
            precision = likelihood.precision(rows.outputs, rows.weight)
            precision, residual = (
                precision / likelihood.noise_scale(variance),
                rows.targets - rows.outputs,
            )
            sums = sums + gaussian_totals(precision, residual, 1 + precision * variance)
        else:
            assert isinstance(likelihood, Classes)
            log_probs = likelihood.log_probs(rows.outputs, variance)
            loss = -2 * expected_log(outcomes(rows.targets, likelihood.binary), log_probs)
            sums = sums + totals(xp.ones_like(loss), rows.weighted(loss), xp.zeros_like(loss))
    scores = gaussian_losses(sums, tune_noise)
    ranked = sorted((loss, multipliers[k] / scale, scale) for k, (loss, scale) in scores.items())
    return [(multiplier, scale) for _, multiplier, scale in ranked]
