"""Whether chains agree, and how many independent draws they are worth (Vehtari et al., 2021).

The private functions take ``(quantities, chains, draws)``, so that sorts run along memory.
"""

import math
from collections.abc import Callable
from statistics import NormalDist

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.backend.memory import chunks
from bnncore.backend.registry import numpy
from bnncore.errors import ShapeError
from bnncore.maths.linalg import concat
from bnncore.typing import A, ArrayLike

LEAST_DRAWS = 4
_TAILS = 0.05, 0.95
_ENTRIES = 2**20  # ranked at once, which takes some ten arrays of that size


def _each_quantity(statistic: Callable[[A, A], A], draws: ArrayLike[A], unmoved: float) -> A:
    """Apply ``statistic(chains, scores)``, where `scores` has those of the ranks 1, 1.5, 2, ..."""
    call, (x,) = accept(draws=draws)
    if x.ndim < 2 or x.shape[0] < LEAST_DRAWS or 0 in x.shape:
        raise ShapeError(
            f"draws must have shape (draws, chains, ...) with at least {LEAST_DRAWS} draws, but "
            f"has {tuple(x.shape)}. For one chain, pass draws[:, None]."
        )
    xp, (length, chains, *shape) = call.xp, x.shape
    x = xp.permute_dims(xp.reshape(call.finite("draws", x), (length, chains, -1)), (2, 1, 0))
    count, quantile = length // 2 * 2 * chains, NormalDist().inv_cdf
    table = [quantile((twice / 2 - 3 / 8) / (count + 1 / 4)) for twice in range(2, 2 * count + 1)]
    scores = call.ops.from_host(numpy().asarray(table), x.dtype, call.ops.device(x))
    spans = chunks(x.shape[0], count, _ENTRIES)
    parts = [call.ops.fused(statistic, x[some, ...], scores) for some in spans]
    found, moved = concat(parts, axis=0), xp.any(x != x[..., :1], axis=(1, 2))
    return xp.reshape(xp.where(moved, found, xp.full_like(found, unmoved)), tuple(shape))


def _halves(x: A) -> A:
    """Each half of each chain as a chain of its own. An odd middle draw is left out."""
    half = x.shape[2] // 2
    return backend_of(x).xp.concat([x[..., :half], x[..., -half:]], axis=1)


def _in_order(x: A) -> A:
    """Each quantity's draws from all chains, sorted, ``(quantities, 1, all)``."""
    xp = backend_of(x).xp
    ordered: A = xp.sort(xp.reshape(x, (x.shape[0], 1, -1)), axis=-1, stable=False)
    return ordered


def _rank_normalised(x: A, scores: A) -> A:
    """Replace each draw by the normal score of its rank in all chains. Ties get their mean rank."""
    xp, count = backend_of(x).xp, x.shape[1] * x.shape[2]
    pooled = xp.reshape(x, (-1, count))
    order = xp.argsort(pooled, stable=False)
    ordered = xp.take_along_axis(pooled, order, axis=1)
    # Number the runs of equal draws through all quantities, so that one search finds their ends.
    rises = xp.astype(ordered[:, 1:] != ordered[:, :-1], order.dtype)
    starts = xp.concat([xp.ones_like(order[:, :1]), rises], axis=1)
    runs = xp.cumulative_sum(xp.reshape(starts, (-1,)))
    first, last = xp.searchsorted(runs, runs), xp.searchsorted(runs, runs, side="right") - 1
    found = xp.reshape(xp.take(scores, first % count + last % count, axis=0), pooled.shape)
    return xp.reshape(xp.take_along_axis(found, xp.argsort(order, stable=False), axis=1), x.shape)


def _variances(x: A) -> tuple[A, A]:
    """The paper's ``W`` and ``var+``: the variance within a chain, and that over all chains."""
    xp, length = backend_of(x).xp, x.shape[2]
    # Less their first, equal numbers have a variance of exactly 0.
    within, means = xp.mean(xp.var(x - x[..., :1], axis=2), axis=1), xp.mean(x, axis=2)
    between = xp.var(means - means[:, :1], axis=1, correction=1)
    return within * (length / (length - 1)), within + between


def _r_hat(x: A, scores: A) -> A:
    """The larger R-hat of the draws' ranks, and of the ranks of their distances from the median."""
    xp, x, squares = backend_of(x).xp, _halves(x), []
    ordered, middle = _in_order(x), x.shape[1] * x.shape[2] // 2
    median = xp.mean(ordered[..., middle - 1 : middle + 1], axis=2, keepdims=True)
    for values in (x, xp.abs(x - median)):
        within, pooled = _variances(_rank_normalised(values, scores))
        ratio = pooled / xp.where(within > 0, within, xp.ones_like(within))
        squares.append(xp.where((within <= 0) & (pooled > 0), xp.full_like(ratio, math.inf), ratio))
    return xp.sqrt(xp.maximum(*squares))


def _autocovariance(x: A) -> A:
    """That of centred draws ``(m, chains, length)`` at each lag, averaged over the chains."""
    xp, length = backend_of(x).xp, x.shape[2]
    power = xp.mean(xp.abs(xp.fft.rfft(x, n=2 * length)) ** 2, axis=1)
    spectrum = xp.astype(power, xp.result_type(power.dtype, xp.complex64))
    covariance: A = xp.fft.irfft(spectrum, n=2 * length) / length
    return covariance


def _size(x: A) -> A:
    """The effective sample size for a mean, by Geyer's (1992) initial monotone sequence."""
    xp, (_, chains, length), (within, pooled) = backend_of(x).xp, x.shape, _variances(x)
    centred, varies = x - xp.mean(x, axis=2, keepdims=True), pooled > 0
    ops, is_own = backend_of(x), hasattr(xp, "fft")
    covariance = (
        _autocovariance(centred) if is_own else ops._on_host("fft", _autocovariance, centred)
    )
    lost = (within[:, None] - covariance) / xp.where(varies, pooled, xp.ones_like(pooled))[:, None]
    correlation = xp.concat([xp.ones_like(lost[:, :1]), 1 - lost[:, 1:]], axis=1)
    count = max((length - 3) // 2, 1)  # the longest lags rest on too few draws
    pairs = correlation[:, 0 : 2 * count : 2] + correlation[:, 1 : 2 * count : 2]
    for shift in (2**level for level in range((count - 1).bit_length())):  # a running minimum
        pairs = xp.minimum(pairs, xp.concat([pairs[:, :shift], pairs[:, :-shift]], axis=1))
    kept = xp.sum(xp.astype(pairs > 0, xp.int32), axis=1, keepdims=True)
    # The mean of the sums up to the last odd lag and up to the next is steadier than either.
    following = xp.clip(xp.take_along_axis(correlation, 2 * kept, axis=1)[:, 0], min=0.0)
    time = 2 * xp.sum(xp.clip(pairs, min=0.0), axis=1) - 1 + following
    # Draws that alternate can take the sum to 0. Its noise sets the least that is believed.
    time = xp.clip(time, min=min(1.0, 1 / math.log10(chains * length)))
    return chains * length / xp.where(varies, time, xp.ones_like(time))


def _bulk_size(x: A, scores: A) -> A:
    """The effective sample size of the draws' ranks."""
    return _size(_rank_normalised(_halves(x), scores))


def _tail_size(x: A, _: A) -> A:
    """The lesser effective sample size of being at or below each of two outer quantiles."""
    xp, ordered = backend_of(x).xp, _in_order(x)
    quantiles = (ordered[..., int(share * (ordered.shape[2] - 1)), None] for share in _TAILS)
    return xp.minimum(*(_size(_halves(xp.astype(x <= q, x.dtype))) for q in quantiles))


def split_r_hat(draws: ArrayLike[A]) -> A:
    """Compare the spread of all draws with the spread within each half of each chain.

    This is the rank-normalised, folded split R-hat of Vehtari et al. (2021). It sees chains that
    differ in location or in spread, however heavy their tails are.

    Parameters
    ----------
    draws
        ``(draws, chains, ...)``, in the order in which they were made.

    Returns
    -------
    A ratio of deviations for each quantity, ``(...)``. It is below about 1.01 if long chains agree,
    and above 1.1 they clearly do not. It is infinite for a quantity that no chain has moved.

    Examples
    --------
    >>> import numpy as np
    >>> draws = np.random.default_rng(0).standard_normal((1000, 4))
    >>> [round(float(split_r_hat(x)), 1) for x in (draws, draws * [0.1, 1, 1, 1])]
    [1.0, 1.3]
    """
    return _each_quantity(_r_hat, draws, math.inf)


def effective_sample_size(draws: ArrayLike[A], *, tail: bool = False) -> A:
    """Estimate how many independent draws would be as informative as these are.

    These are the bulk and tail sizes of Vehtari et al. (2021). Halves of chains that disagree count
    as correlated.

    Parameters
    ----------
    draws
        ``(draws, chains, ...)``, in the order in which they were made.
    tail
        Whether the count is for the 5% and 95% quantiles, whichever has fewer. By default it is for
        the centre of the distribution.

    Returns
    -------
    A count for each quantity, ``(...)``. It is 0 for a quantity that no chain has moved.

    Examples
    --------
    >>> import numpy as np
    >>> independent = np.random.default_rng(0).standard_normal((1000, 4))
    >>> round(float(effective_sample_size(np.repeat(independent, 5, axis=0))), -3)
    4000.0
    """
    return _each_quantity(_tail_size if tail else _bulk_size, draws, 0.0)
