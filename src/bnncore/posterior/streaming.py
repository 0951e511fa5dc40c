"""Factoring a posterior as its rows arrive, without starting afresh for each."""

import contextlib
from dataclasses import replace

from bnncore.backend.inputs import Call, refuse_stack
from bnncore.backend.memory import capacity
from bnncore.errors import NotPositiveDefiniteError
from bnncore.factors.base import Factor
from bnncore.posterior.matrices import Prior
from bnncore.posterior.prior import factor_precision
from bnncore.posterior.summary import Summary
from bnncore.typing import A, Array

FIXED_SIZE = 2048
"""Up to this many parameters, a first row may be held in arrays of their final size."""


def factor_afresh(
    call: Call[A],
    summary: Summary,
    prior: Prior[A],
    like: A,
    previous: tuple[Factor, ...] | None = None,
) -> tuple[Factor, ...]:
    """The factors of the summary's curvature plus the prior."""
    refuse_stack(like, 1)
    noise = summary.likelihood.curvature_scale(like)
    return factor_precision(call, summary.layers, summary.curvature, noise, prior, previous)


def _rows(summary: Summary) -> Array | None:
    """The rows whose Gram matrix is all of the curvature, if it is held so."""
    return summary.curvature[0].operator().root() if summary._is_exact(False) else None


def factor_more(
    call: Call[A],
    factors: tuple[Factor, ...],
    fresh: Summary,
    total: Summary,
    prior: Prior[A],
    like: A,
) -> tuple[Factor, ...]:
    """The factors for `total`, from the `factors` that it had before `fresh` was added."""
    rows = _rows(fresh)
    if rows is None:
        return factor_afresh(call, total, prior, like)
    if factors[0].updates_cheaply(rows.shape[0]) and (updated := factors[0].updated(call, rows)):
        return (updated,)
    try:
        return factor_afresh(call, total, prior, like)
    except NotPositiveDefiniteError:
        # A weak prior can be lost in the sum J'J, and still be there in the factor.
        if updated := factors[0].updated(call, rows):
            return (updated,)
        raise


def start(
    call: Call[A], summary: Summary, prior: Prior[A], like: A, first_row: bool = False
) -> tuple[Summary, tuple[Factor, ...]]:
    """A new posterior's summary and factors.

    Few rows are normally held as they are, in arrays that grow. Where each new shape is compiled
    anew, the `first_row` of a stream gets the final shapes, so that a ``scan`` can carry them.
    """
    size = like.shape[0]
    rows = _rows(summary) if call.ops.compiles_by_shape() and size <= FIXED_SIZE else None
    if rows is None or size * size > capacity(like) or not (first_row or rows.shape[0] <= 1):
        return summary, factor_afresh(call, summary, prior, like)
    fixed = replace(summary, curvature=(summary.curvature[0].fixed_shape(),))
    with contextlib.suppress(NotPositiveDefiniteError):  # the prior alone may be improper
        (empty,) = factor_afresh(call, 0.0 * fixed, prior, like)
        if rows.shape[0] < size and (factor := empty.updated(call, rows)):
            return fixed, (factor,)
    return fixed, factor_afresh(call, fixed, prior, like)
