"""Choosing the prior by an estimate of each training row's likelihood without that row."""

import math
from collections.abc import Iterable

from bnncore.backend import backend_of
from bnncore.likelihoods.base import Classes, Gaussian
from bnncore.likelihoods.classes import class_shares, expected_log, outcome_log_probs, outcomes
from bnncore.maths.linalg import epsilon, nan_unless
from bnncore.posterior.heldout import (
    HeldOut,
    Ranking,
    Rows,
    Search,
    gaussian_losses,
    gaussian_totals,
    require_scores,
    totals,
)
from bnncore.typing import Array

_NAME = "leave_one_out"
# Above the marginal likelihood's prior, five a decade. At the top the variance vanishes.
_DECADES = (*(k / 5 for k in range(61)), 14, 16, 20)
_TIE = 0.01


def _class_totals(likelihood: Classes, rows: Rows) -> Array:
    """The left-out losses of the labels and of uniform labels, and the number of observations."""
    xp, binary = backend_of(rows.variance).xp, likelihood.binary
    probs = xp.exp(outcome_log_probs(rows.outputs, binary))
    residual = rows.targets - (probs[..., 1] if binary else probs)
    if classes := likelihood.centred_classes(rows.outputs.shape):
        # Centred logits sum to 0, so they covary: V r = v r c / (c - 1) if they do so evenly.
        residual = residual * (classes / (classes - 1))
    weight = None if rows.weight is None else xp.clip(rows.weight, max=1.0)  # one copy leaves
    left_out = rows.outputs - rows._replace(weight=weight).weighted(rows.variance * residual)
    log_probs = likelihood.log_probs(left_out, rows.variance)
    uniform = xp.full_like(log_probs, 0.5) if binary else class_shares(rows.outputs)
    own, even = (-expected_log(x, log_probs) for x in (outcomes(rows.targets, binary), uniform))
    seen = xp.astype(rows.weighted(xp.ones_like(own)) > 0, own.dtype)
    return totals(rows.weighted(own), rows.weighted(even), seen)


def rank_classes(
    search: Search, batches: Iterable[HeldOut], weakest: float, count: float
) -> Ranking:
    """The candidates from `weakest` up, for a classifier that was fitted to `count` observations.

    Taking a row out moves its logits by a Newton step, ``-V r``. That alone misses the errors of a
    network whose features have learnt each row by heart. But N rows support no error rate below
    about 1 / N, so the labels also get the two extra observations of Laplace's rule of succession.
    """
    assert isinstance(search.likelihood, Classes)
    multipliers = [min(weakest * 10.0**decade, 1e30) for decade in _DECADES]
    runs = search.rows(batches, multipliers, _NAME)
    sums: Array = sum(_class_totals(search.likelihood, rows) for rows in runs)
    own, even, seen = sums
    losses = (own + even * 2 / max(count, seen[0])).tolist()
    scores = require_scores({k: (x, 1.0) for k, x in enumerate(losses) if math.isfinite(x)})
    # Of the priors that are as good as the best, the weakest leaves the most variance.
    tied = (1 + _TIE) * min(scores.values())[0]
    return [(multipliers[k], 1.0) for k in sorted(scores, key=lambda k: max(losses[k], tied))]


def rank_regression(
    search: Search, batches: Iterable[HeldOut], trained: float, structure: str, tune_noise: bool
) -> Ranking:
    """The candidates, for weights that are near the mode under the multiplier `trained`.

    Without its row, a residual and its variance both grow by ``1 / (1 - h)``, for the leverage
    ``h``. Approximate curvature does not hold the row's own direction, and can give leverages
    above 1. It stands for the other rows, and the factor is then ``1 + h``.
    """
    likelihood, multipliers, sums = search.likelihood, [trained, *search.whole_range()], 0.0
    assert isinstance(likelihood, Gaussian)
    for rows in search.rows(batches, multipliers, _NAME):
        precision = likelihood.precision(rows.outputs, rows.weight)
        precision = precision / likelihood.noise_scale(precision)
        leverage = precision * rows.variance
        inflation = 1 + leverage
        if structure in ("full", "qr") or (structure == "kron" and rows.direct):
            # A candidate that interpolates a row to rounding gets no score.
            inflation = 1 / nan_unless(1 - leverage > math.sqrt(epsilon(leverage)), 1 - leverage)
        residual = (rows.targets - rows.outputs) * inflation[0, ...]
        sums = sums + gaussian_totals(precision, residual, inflation)
    scores = gaussian_losses(sums, tune_noise)
    # Training rows say little about the variance. Within a standard error of the best score, the
    # prior nearest to the trained one wins.
    tied = min(scores.values())[0] + math.sqrt(sums[0, 0] / 2)  # type: ignore[index]
    order = sorted(
        scores, key=lambda k: (max(scores[k][0], tied), abs(math.log(multipliers[k] / trained)))
    )
    return [(multipliers[k] / scores[k][1], scores[k][1]) for k in order]
