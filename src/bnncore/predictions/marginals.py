"""The predictive distributions of single targets: their tails, quantiles and CRPS."""

import math
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple, Protocol

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.memory import CHUNK, chunks
from bnncore.maths.axes import mean_first, with_axes
from bnncore.maths.decompositions import is_tracked, undefined
from bnncore.maths.integration import quadrature_rule
from bnncore.maths.inversion import find_zero
from bnncore.maths.linalg import add_up, concat, epsilon, nan_unless, quiet
from bnncore.maths.special import log_mean_exp
from bnncore.typing import A, Array

_POINTS = 160  # about how many an integral takes
_EXACT_COUNTS = 32
_CRPS_CUTS = (0.6, 1.2, 1.8, 2.6, 4.0, 7.0, 13.0, 24.0)


def run_entries(like: Array) -> int:
    """Small runs stay in the cache. A tracer would compile each of them, so it gets large ones."""
    return CHUNK // 32 if backend_of(like).readable(like[..., :0]) else 16 * CHUNK


class Family(Protocol):
    """What a prediction asks of a `ScalarLikelihood`, which documents these methods."""

    name: ClassVar[str]
    discrete: ClassVar[bool]
    _has_kernel: ClassVar[bool]

    @property
    def support(self) -> tuple[float, float]: ...
    def _members(self, marginals: "Marginals") -> "Marginals": ...
    def _interval(self, marginals: "Marginals", chance: float) -> Array: ...
    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array: ...
    def target_tail(
        self, mean: Array, covariance: Array | None, y: Array, side: Array
    ) -> Array: ...
    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]: ...
    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]: ...
    def target_mean(self, mean: Array, covariance: Array) -> Array: ...
    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]: ...
    def draw_targets(self, outputs: Array, normal: Array) -> Array: ...
    def target_distance(self, outputs: Array, y: Array) -> Array: ...
    def pair_distance(self, first: Array, second: Array) -> Array: ...
    def has_distances(self) -> bool: ...
    def _quick_spread(self, outputs: Array) -> Array | None: ...
    def tail_power(self) -> float: ...
    def check_values(self, call: Call[A], name: str, targets: A) -> A: ...


class Marginals(NamedTuple):
    """The distributions of ``n`` targets, each a mixture over ``s`` members.

    A member's ``p`` outputs are Gaussian, with the `means` ``(s, n, p)`` and the `covariances`
    ``(s, n, p, p)``. Outputs that are known have None for those. The members' `weights` ``(s,)``
    have a mean of 1, and are None if they are equal.
    """

    family: Family
    means: Array
    covariances: Array | None
    weights: Array | None = None

    @classmethod
    def of(cls, family: Family, means: Array, covariances: Array | None) -> "Marginals":
        """Flatten the axes between the members' and the outputs'."""
        xp, (s, *shape, p) = backend_of(means).xp, means.shape
        flat = (s, math.prod(shape), p)
        own = None if covariances is None else xp.reshape(covariances, (*flat, p))
        return family._members(cls(family, xp.reshape(means, flat), own))

    def average(self, x: Array) -> Array:
        """The mean over the members, which are on the first axis."""
        return mean_first(x if self.weights is None else x * with_axes(self.weights, x.ndim))

    def dense_covariances(self) -> Array:
        """The covariances, with zeros for known outputs."""
        if self.covariances is not None:
            return self.covariances
        xp, shape = backend_of(self.means).xp, self.means.shape
        return xp.broadcast_to(xp.zeros_like(self.means)[..., None], (*shape, shape[-1]))

    def changed(self, change: Callable[[Array], Array]) -> "Marginals":
        """Apply a function to both arrays."""
        own = None if self.covariances is None else change(self.covariances)
        return Marginals(self.family, change(self.means), own, self.weights)

    def in_runs(self, function: Callable[..., Array], *arrays: Array, cost: int = 1) -> Array:
        """``function(marginals, *arrays)`` on runs of targets, which are on the last axes.

        Each target takes `cost` integrals for each member.
        """
        (s, n, _), parts = self.means.shape, []
        is_quick = self.covariances is None and self.family._has_kernel
        points = (
            4 if is_quick and backend_of(self.means)._kernel("gamma_tail", self.means) else _POINTS
        )
        with quiet(self.means):
            for some in chunks(n, s * cost * points, run_entries(self.means)):
                part = self.changed(lambda x, some=some: x[:, some, ...])  # type: ignore[misc]
                parts.append(function(part, *(x[..., some] for x in arrays)))
        return concat(parts, axis=-1)


def _log_prob(marginals: Marginals, y: Array) -> Array:
    family, means, covariances, weights = marginals
    logs = family.target_log_prob(means, covariances, y)
    if weights is not None:
        logs = logs + with_axes(backend_of(y).xp.log(weights), logs.ndim)
    return log_mean_exp(logs)


def log_prob(marginals: Marginals, y: Array) -> Array:
    """The log density or log-probability of each target ``(n,)``."""
    return backend_of(y).fused(_log_prob, marginals, y)


def _tail(marginals: Marginals, y: Array, side: Array) -> Array:
    family, means, covariances, _ = marginals.changed(lambda x: x[:, None, ...])
    return marginals.average(family.target_tail(means, covariances, y, side))


def tail(marginals: Marginals, y: Array, side: Array) -> Array:
    """``P(Y <= y)`` where `side` is -1 and ``P(Y > y)`` where it is 1. Both are ``(k, n)``."""
    return backend_of(y).fused(_tail, marginals, y, side)


def _compress(x: Array) -> Array:
    """A scale on which heavy tails are short. Infinity goes to a number that still expands."""
    xp = backend_of(x).xp
    size = xp.clip(xp.log1p(xp.abs(x)), max=_longest(x))
    return xp.where(x < 0, -size, size)  # xp.sign fails under torch.vmap


def _longest(like: Array) -> float:
    return 0.8 * math.log(float(backend_of(like).xp.finfo(like.dtype).max))


def _expand(t: Array) -> Array:
    xp = backend_of(t).xp
    size = xp.expm1(xp.abs(t))
    return xp.where(t < 0, -size, size)


class _Shortfall(NamedTuple):
    """How far a tail is from `chance`, as a difference of logits that increases with the target."""

    marginals: Marginals
    centre: Array
    width: Array
    chance: Array
    side: Array

    def target(self, x: Array) -> Array:
        return self.centre + self.width * _expand(x)

    def count_above(self, x: Array) -> Array:
        return backend_of(x).xp.ceil(self.target(x))

    def __call__(self, x: Array) -> Array:
        xp, eps = backend_of(x).xp, epsilon(x)
        found = _tail(self.marginals, self.target(x), self.side)
        ratio = xp.clip(found / self.chance, min=eps**2)
        return self.side * xp.log(xp.clip((1 - found) / (1 - self.chance), min=eps) / ratio)


def _enclose(marginals: Marginals, chance: Array, side: Array) -> tuple[_Shortfall, Array, Array]:
    xp, members = backend_of(chance).xp, (marginals.means, marginals.dense_covariances())
    centres, widths = marginals.family.target_scale(*members)
    centre, width = marginals.average(centres), marginals.average(widths)
    low, high = marginals.family.target_bounds(*members, xp.log(3 / chance[0, ...]))
    ends = (xp.min(low, axis=0) - centre) / width, (xp.max(high, axis=0) - centre) / width
    first, last = (xp.broadcast_to(_compress(x), side.shape) for x in ends)
    return _Shortfall(marginals, centre, width, chance, side), first, last


def _ends(marginals: Marginals, chance: Array) -> tuple[Array, Array]:
    """The points ``(2, n)`` beyond which each tail has this `chance`, and their sides."""
    ops = backend_of(chance)
    xp, ones = ops.xp, ops.xp.ones_like(chance)
    side = xp.stack([-ones, ones])
    fixed = marginals.changed(ops.constant)
    gap, low, high = ops.fused(_enclose, fixed, chance[None, ...], side)
    t = find_zero(gap, low, high, gap.count_above if marginals.family.discrete else None)
    t = xp.where(t - low < 8 * epsilon(t), low, t)  # so an amount too small to resolve is about 0
    # The search stops short of overflow, so a point that is at its limit lies beyond it.
    t = xp.where(xp.abs(t) >= _longest(t), t * math.inf, t)
    return gap.target(t), side


def _with_gradient(marginals: Marginals, ends: Array, side: Array) -> Array:
    """The same `ends`, with the derivatives that keep their tails constant, to the second order."""
    ops = backend_of(ends)
    xp, fixed = ops.xp, marginals.changed(lambda x: ops.constant(x)[:, None, ...])
    density = xp.exp(_log_prob(fixed, ends))
    is_free = (density > 0) & (ends > marginals.family.support[0])
    for _ in range(2):  # each of Newton's steps adds an order
        found = _tail(marginals, ends, side)
        move = side * (found - ops.constant(found)) / density
        ends = ends + xp.where(is_free, move, xp.zeros_like(move))
    return ends + undefined(3, is_free, move)


def interval(marginals: Marginals, chance: Array) -> Array:
    """The ends ``(2, n)`` of intervals that leave at most `chance` ``(n,)`` on each side."""
    ops, (ends, side) = backend_of(chance), _ends(marginals, chance)
    if marginals.family.discrete:  # the tails are smooth in a count that is taken as real
        return 0 - ops.xp.floor(-ends)
    has_gradient = any(x is not None and is_tracked(x) for x in marginals[1:3])
    return ops.fused(_with_gradient, marginals, ends, side) if has_gradient else ends


def _squared_error(
    marginals: Marginals, y: Array, centre: Array, width: Array, start: Array
) -> Array:
    """``int (F(x) - [x >= y])^2 dx`` from `start` to the support's end. All points lie between.

    With ``Q`` for the tail on the far side from the centre, that is ``|y - centre|``, plus the
    integral of ``Q^2``, less that of ``2 Q`` between the centre and `y`.
    """
    ops = backend_of(y)
    xp, most = ops.xp, ops.xp.full_like(y, 40.0)
    first = xp.maximum(_compress((start - centre) / width), -most)
    stop = marginals.family.support[1]
    last = xp.minimum(_compress((stop - centre) / width), most)
    target = _compress((ops.constant(y) - centre) / width)
    cuts = [xp.full_like(y, sign * cut) for cut in _CRPS_CUTS for sign in (-1, 1)]
    t, weights = map(ops.transpose, quadrature_rule([first, 0 * most, target, *cuts, last], 10))
    side = 2 * xp.astype(t > 0, t.dtype) - 1
    x = xp.maximum(centre + width * _expand(t), start)
    beyond = _tail(marginals, x, side)
    between = xp.astype(side * (target - t) > 0, t.dtype)
    terms = weights * xp.exp(xp.abs(t)) * beyond
    total = xp.abs(ops.constant(y) - centre) + width * xp.sum(
        terms * (beyond - 2 * between), axis=0
    )
    # The range is too short for a tail that still counts at its end.
    is_short = width * (terms * beyond)[-1, :] >= 1e-6 * (total + width)
    return nan_unless(~is_short | (last < most), total)


def _real_crps(marginals: Marginals, y: Array, ends: Array) -> Array:
    ops, (family, means, *_), low, high = backend_of(y), marginals, ends[0, ...], ends[1, ...]
    xp, width = ops.xp, (high - low) / 2
    if family.support[0] == 0:  # both quartiles may be 0
        size = marginals.average(family.target_mean(means, marginals.dense_covariances()))
        width = xp.where(low > 0, width, xp.maximum(width, ops.constant(size)))
    centre = xp.clip((low + high) / 2, *family.support)
    score = _squared_error(marginals, y, centre, width, xp.full_like(y, family.support[0]))
    if not is_tracked(y):
        return score
    # The integral takes `y` as fixed. The slope in it is 2 F - 1.
    fixed = ops.constant(y)
    below = _tail(marginals, (y + fixed)[None, :] / 2, -xp.ones_like(y)[None, :])[0, :]
    return score + (y - fixed) * (2 * below - 1) + undefined(3, xp.isfinite(y), y - fixed)


def _count_crps(marginals: Marginals, y: Array, ends: Array) -> Array:
    """Sum over the first counts. Beyond them, the Euler-Maclaurin formula gives the sum."""
    ops, (low, high) = backend_of(y), (ends[0, ...], ends[1, ...])
    xp, start = ops.xp, ops.xp.full_like(y, _EXACT_COUNTS - 0.5)
    step = xp.maximum(y - 0.5, start)
    first = xp.arange(_EXACT_COUNTS + 2, dtype=y.dtype, device=ops.device(y))[:, None] + 0 * y
    counts = xp.concat([first, step + (first[:4, :] - 1.5)], axis=0)
    cdf = _tail(marginals, counts, -xp.ones_like(counts))
    head = xp.sum(((cdf - xp.astype(counts >= y, y.dtype)) ** 2)[:_EXACT_COUNTS, :], axis=0)

    def correction(h: Array) -> Array:
        slope = h[2, :] - h[1, :]
        return slope / 24 - (h[3, :] - h[0, :] - 3 * slope) * (17 / 5760)

    centre = xp.maximum((low + high) / 2, start)
    rest = _squared_error(marginals, step, centre, (high - low) / 2 + 2, start)
    return head + rest + correction(cdf[-8:-4, :] ** 2) - 2 * correction(cdf[-4:, :])


def _mean_distance(family: Family, outputs: Array, y: Array) -> Array:
    return mean_first(family.target_distance(outputs, y))


def _pairs(family: Family, some: Array, outputs: Array) -> Array:
    return family.pair_distance(some[:, None, ...], outputs)


def pair_distances(family: Family, outputs: Array) -> Iterator[Array]:
    """Those of all pairs of `outputs` ``(s, n, p)``, as ``(s, s, n)`` in runs of the first axis."""
    ops, (s, n, _) = backend_of(outputs), outputs.shape
    for some in chunks(s, s * n * _POINTS, 2 * run_entries(outputs)):
        yield ops.fused(_pairs, family, outputs[some, ...], outputs)


def known_crps(marginals: Marginals, y: Array) -> Array:
    """``E |Y - y| - E |Y - Y'| / 2`` for known outputs, whose mixture may have many peaks."""
    ops, (family, outputs, *_) = backend_of(y), marginals
    if (spread := family._quick_spread(outputs)) is None:
        sums = (ops.xp.sum(x, axis=(0, 1)) for x in pair_distances(family, outputs))
        spread = add_up(sums) / outputs.shape[0] ** 2
    return ops.fused(_mean_distance, family, outputs, y) - spread / 2


def crps(marginals: Marginals, y: Array) -> Array:
    """The CRPS of each target ``(n,)`` from its tails. It is NaN if they are too heavy."""
    ops = backend_of(y)
    ends, _ = _ends(marginals, ops.xp.full_like(y, 0.25))
    score = _count_crps if marginals.family.discrete else _real_crps

    def scored(part: Marginals, y: Array, ends: Array) -> Array:
        return ops.fused(score, part, y, ends)

    return marginals.in_runs(scored, y, ends, cost=_POINTS)
