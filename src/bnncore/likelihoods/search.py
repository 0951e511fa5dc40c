"""What a likelihood is given when it ranks candidate priors on labelled rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from bnncore.backend import backend_of
from bnncore.errors import NoOptimumError
from bnncore.typing import Array, HostArray

Ranking: TypeAlias = list[tuple[float, float]]
"""Multipliers of the prior precision and of the noise (for logits, a temperature), best first."""


class ScoredRows(NamedTuple):
    """Some labelled rows, and the variance of their outputs under each of ``k`` priors.

    Attributes
    ----------
    variance
        ``(k, n, ..., c)``. It is that of the centred logits if the likelihood predicts with those.
    outputs, targets, weight
        ``(n, ..., c)``, the checked targets, and ``(n,)`` or None.
    plain_variance
        For a likelihood with ``paired_outputs``, the variance without centring. Otherwise None.
    """

    variance: Array
    outputs: Array
    targets: Array
    weight: Array | None
    plain_variance: Array | None = None

    def weighted(self, x: Array) -> Array:
        """Return each row of `x` ``(k, n, ...)`` times its weight."""
        if self.weight is None:
            return x
        return x * backend_of(x).xp.reshape(self.weight, (x.shape[1], *[1] * (x.ndim - 2)))


class Search(ABC):
    """A search over multiples of a prior, which reads the labelled batches once.

    Attributes
    ----------
    totals
        The likelihood's totals of the training rows.
    tunes_noise
        Whether the noise may change too.
    """

    totals: Array
    tunes_noise: bool

    @abstractmethod
    def whole_range(self) -> list[float]:
        """Return multipliers from far below the curvature to far above it."""

    @abstractmethod
    def rows(self, multipliers: list[float]) -> Iterator[ScoredRows]:
        """Yield all rows, with their variances under these `multipliers`."""


def candidate_sums(*terms: Array) -> HostArray:
    """For terms ``(k, ...)``, their sums ``(terms, k)`` for each prior, in float64 on the host."""
    ops = backend_of(terms[0])
    sums = ops.xp.stack([ops.xp.sum(term, axis=tuple(range(1, term.ndim))) for term in terms])
    return ops.to_host(sums).astype(float)


def finite_losses(losses: list[float]) -> dict[int, float]:
    """The finite losses by their index. A search in which no candidate has one is refused."""
    found = {index: loss for index, loss in enumerate(losses) if math.isfinite(loss)}
    if not found:
        raise NoOptimumError(
            "No candidate prior gives a finite held-out log-likelihood: the Jacobians overflow or "
            "hold NaN, or the residuals are all zero."
        )
    return found
