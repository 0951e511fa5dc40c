"""Distances, scores and quantiles of equal mixtures of Gaussians."""

import math

from bnncore.backend import backend_of
from bnncore.backend.memory import chunks
from bnncore.maths.axes import mean_first
from bnncore.maths.decompositions import is_tracked
from bnncore.maths.linalg import add_up, concat, epsilon
from bnncore.maths.special import is_zero, normal_cdf, normal_quantile, safe_sqrt
from bnncore.typing import A

_MOST_STEPS = 2200  # so many bisections resolve any two numbers


def mean_distance(mean: A, deviation: A, *, added: bool = False) -> A:
    """``E |X|`` for a Gaussian ``X``, for arrays that broadcast together. `deviation` may be 0.

    With `added`, it is only what the mean adds, which stays small when the deviation is large.
    """
    xp, certain = backend_of(mean).xp, is_zero(deviation)
    z = mean / xp.where(certain, xp.ones_like(deviation), deviation)
    bump = deviation * math.sqrt(2 / math.pi) * (xp.expm1 if added else xp.exp)(-0.5 * z * z)
    return xp.where(certain, xp.abs(mean), mean * (1 - 2 * normal_cdf(-z)) + bump)


def distance_on_grid(means: A, deviations: A) -> A | None:
    """``E |X - X'| = 2 int F (1 - F)``, if that takes fewer points than the mixtures have members.

    The trapezoid rule has all its digits at a step of half the least deviation.
    """
    ops, count = backend_of(means), means.shape[0]
    if count <= 36 or not (
        ops.readable(means) and ops.readable(deviations) and 0 not in means.shape
    ):
        return None
    xp, centred = ops.xp, means - ops.constant(mean_first(means))
    low, high = (
        ops.constant(x)
        for x in (
            xp.min(centred - 9 * deviations, axis=0),
            xp.max(centred + 9 * deviations, axis=0),
        )
    )
    least = ops.constant(xp.min(deviations, axis=0))
    if not ops.all_true(2 * (high - low) < count * least):
        return None
    points = math.ceil(float(ops.to_host(xp.max(2 * (high - low) / least))))
    step = (high - low) / points
    shares = (
        mean_first(normal_cdf((low + k * step - centred) / deviations)) for k in range(1, points)
    )
    return 2 * step * add_up(share * (1 - share) for share in shares)


def mixture_crps(means: A, variances: A, y: A) -> A:
    """The CRPS of `y` under equal mixtures of Gaussians, whose members are on the first axis.

    It is ``E |X - y| - E |X - X'| / 2``, in closed form (Grimit and others, 2006).
    """
    xp, count = backend_of(y).xp, means.shape[0]
    means, variances = xp.broadcast_arrays(means, variances)

    def pairs(some: slice) -> A:
        both = safe_sqrt(variances[some, None, ...] + variances)
        return xp.sum(mean_distance(means[some, None, ...] - means, both), axis=(0, 1))

    deviations = safe_sqrt(variances)
    single = 2 / math.sqrt(math.pi) * deviations[0, ...]
    if (spread := single if count == 1 else distance_on_grid(means, deviations)) is None:
        spread = add_up(map(pairs, chunks(count, math.prod(means.shape)))) / count**2
    return mean_first(mean_distance(y - means, deviations)) - spread / 2


def _enclosure(means: A, deviations: A, chance: float) -> tuple[A, A]:
    """Points on both sides of a lower quantile, which a member that is far away does not move.

    The lower tail is at least ``k p / s`` at the ``k``-th least of the members' ``p``-quantiles,
    and at most ``(k - 1 + (s - k + 1) p) / s``.
    """
    xp, count = backend_of(means).xp, means.shape[0]

    def least(rank: int, own: float) -> A:
        return xp.sort(means + normal_quantile(own) * deviations, axis=0)[rank, ...]

    below, above = math.ceil(mass := count * chance) - 1, math.floor(mass)
    return least(below, (mass - below) / (count - below)), least(above, mass / (above + 1))


def _mixture_quantile(means: A, deviations: A, chance: float) -> A:
    """Newton's method on the log of the lower tail, with bisection where that leaves the bounds."""
    ops, eps = backend_of(means), epsilon(means)
    xp, fixed = ops.xp, (ops.constant(means), ops.constant(deviations))

    def tail(x: A, means: A, rates: A) -> tuple[A, A, A]:
        """The log of the tail over the `chance`, whether it rises enough for a step, its slope."""
        z = (x - means) * rates
        share = xp.clip(mean_first(normal_cdf(z)) / chance, min=eps**2)
        slope = mean_first(xp.exp(-0.5 * z * z) * rates) / (math.sqrt(math.tau) * chance * share)
        rises = slope > 128 * float(xp.finfo(x.dtype).smallest_normal)  # or the step overflows
        return xp.log(share), rises, xp.where(rises, slope, xp.ones_like(slope))

    (low, high), rates = _enclosure(*fixed, chance), 1 / fixed[1]
    x, short = (low + high) / 2, math.sqrt(eps) / 4 * xp.min(fixed[1], axis=0)
    for _ in range(_MOST_STEPS if ops.readable(x) else round(-math.log2(eps))):
        excess, rises, slope = tail(x, fixed[0], rates)
        low, high = xp.where(excess < 0, x, low), xp.where(excess < 0, high, x)
        # Between two members the tail may be flat, and only a short step can be the last.
        is_last = rises & (xp.abs(step := excess / slope) <= short + eps * xp.abs(x))
        stays = (xp.abs(excess) <= 8 * eps) | (high - low <= eps * xp.abs(x))
        inside = is_last | (rises & (x - step > low) & (x - step < high))
        x = xp.where(stays & ~is_last, x, xp.where(inside, x - step, (low + high) / 2))
        if ops.readable(done := is_last | stays) and ops.all_true(done | xp.isnan(excess)):
            break
    is_found = (done | (xp.abs(excess) < math.sqrt(eps))) & xp.isfinite(excess)
    x = xp.where(is_found, x, xp.full_like(x, math.nan))
    for _ in range(2 * (is_tracked(means) or is_tracked(deviations))):  # each adds a derivative
        excess, rises, slope = tail(x, means, 1 / deviations)
        x = xp.where(rises, x - (excess - ops.constant(excess)) / slope, x)
    return x


def mixture_interval(means: A, deviations: A, chance: float) -> tuple[A, A]:
    """The points beyond which mixtures of Gaussians ``(members, n, ...)`` have this `chance`."""
    ops, rows = backend_of(means), means.shape[1]
    runs = list(chunks(rows, math.prod(means.shape) // max(rows, 1), ops._block(means) // 2))

    def ends(sign: float) -> A:
        parts = ((sign * means[:, k, ...], deviations[:, k, ...]) for k in runs)
        return sign * concat([_mixture_quantile(*own, chance) for own in parts], axis=0)

    return ends(1.0), ends(-1.0)
