"""The logarithm of a gamma variable, on which counts, amounts and Student's t all rest."""

import math
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.maths.integration import negligible_nats, quadrature_rule
from bnncore.maths.inversion import find_zero
from bnncore.maths.linalg import epsilon
from bnncore.maths.special import normal_cdf
from bnncore.typing import Array

_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def exp_remainder(x: Array) -> Array:
    """``exp(x) - 1 - x``, with a series where that cancels."""
    xp = backend_of(x).xp
    near = xp.abs(x) < epsilon(x) ** 0.25
    return xp.where(near, x * x * (0.5 + x * (1 / 6 + x / 24)), xp.expm1(x) - x)


def _shift(x: Array) -> int:
    """The least argument at which Stirling's series has all the digits of the dtype."""
    return 9 if epsilon(x) < 1e-10 else 5


def _rungs(x: Array) -> Array:
    """``x``, ``x + 1`` and so on, on a new first axis. A series takes over beyond the last."""
    ops = backend_of(x)
    steps = ops.xp.arange(_shift(x), dtype=x.dtype, device=ops.device(x))
    return x + ops.xp.reshape(steps, (-1, *[1] * x.ndim))


def _series(inverse: Array, order: int) -> Array:
    """The size of that derivative of Stirling's series, at ``1 / inverse``."""
    terms = len(_STIRLING) if epsilon(inverse) < 1e-10 else 3
    square, series = inverse * inverse, 0 * inverse
    for k in range(terms, 0, -1):
        series = series * square + _STIRLING[-k] * math.perm(2 * k - 2 + order, order)
    return series * inverse ** (order + 1)


def stirling_error(x: Array) -> Array:
    """``log Gamma(x + 1) - log(sqrt(2 pi x) (x / e)^x)`` for positive `x` (Loader, 2000).

    Densities that are written with it have no large terms that cancel.
    """
    xp, small, rungs = backend_of(x).xp, x < _shift(x), _rungs(x)
    # The series needs a large argument, so a small one first climbs by the recurrence.
    climb = xp.sum((rungs + 0.5) * xp.log1p(1 / rungs) - 1, axis=0)
    series = _series(1 / xp.where(small, x + _shift(x), x), 0)
    return series + xp.where(small, climb, xp.zeros_like(x))


def log_gamma_density(u: Array, shape: Array) -> Array:
    """The log density of ``u = log(G / shape)``, where ``G`` is gamma with this `shape`."""
    peak = 0.5 * backend_of(u).xp.log(shape / math.tau) - stirling_error(shape)
    return peak - shape * exp_remainder(u)


def digamma_gap(x: Array) -> Array:
    """``log x - digamma(x)`` for positive `x`."""
    xp, inverse = backend_of(x).xp, 1 / (x + _shift(x))
    return (
        inverse / 2 + _series(inverse, 1) + xp.sum(1 / _rungs(x), axis=0) - xp.log1p(_shift(x) / x)
    )


def trigamma_gap(x: Array) -> Array:
    """``trigamma(x) - 1 / x`` for positive `x`."""
    inverse, rungs = 1 / (x + _shift(x)), _rungs(x)
    climb = backend_of(x).xp.sum(1 / rungs / rungs / (rungs + 1), axis=0)
    return inverse * inverse / 2 + _series(inverse, 2) + climb


def reach(shape: Array, nats: Array | None = None) -> tuple[Array, Array]:
    """How far below and above 0 ``exp(-shape exp_remainder(u))`` falls by so many `nats`.

    By default, it is then negligible.
    """
    ops = backend_of(shape)
    xp, drop = ops.xp, (negligible_nats(shape) if nats is None else nats) / ops.constant(shape)
    return (drop + xp.sqrt(drop) * xp.sqrt(drop + 8)) / 2, xp.log1p(drop + xp.sqrt(2 * drop))


def tail_rule(length: Array) -> tuple[Array, Array]:
    """Steps and weights over a tail of this `length`, whose form changes near its start."""
    xp = backend_of(length).xp
    cuts = xp.clip(length / 4, max=2.0), xp.clip(length / 2, max=12.0)
    return quadrature_rule([0 * length, *cuts, length], 16)


def gamma_tail(u: Array, shape: Array, side: Array) -> Array:
    """The probability that ``log(G / shape)`` is below `u` where `side` is -1, and else above."""
    ops = backend_of(u)
    xp, (u, shape, side) = ops.xp, ops.xp.broadcast_arrays(u, shape, side)
    if kernel := ops._kernel("gamma_tail", u, shape):
        return kernel(u, shape, side)
    above, fixed = u > 0, ops.constant(u)
    length = xp.where(above, reach(shape * xp.exp(fixed))[1], reach(shape)[0])
    slope = ops.constant(shape) * xp.abs(xp.expm1(fixed))
    steps, weights = tail_rule(xp.minimum(length, negligible_nats(fixed) / slope))
    points = u[..., None] + xp.where(above[..., None], steps, -steps)
    smaller = xp.sum(weights * xp.exp(log_gamma_density(points, shape[..., None])), axis=-1)
    return xp.where(above == (side > 0), smaller, 1 - smaller)


class _TailGap(NamedTuple):
    """The log ratio of a gamma variable's tail and a standard normal's at `z`, which rises."""

    shape: Array
    z: Array

    def __call__(self, x: Array) -> Array:
        xp = backend_of(x).xp
        side = 2 * xp.astype(self.z > 0, x.dtype) - 1
        ratio = gamma_tail(x, self.shape, side) / normal_cdf(-side * self.z)
        return -side * xp.log(xp.clip(ratio, min=epsilon(x)))


def gamma_draw(shape: Array, z: Array) -> Array:
    """``log(G / shape)`` at the same quantile as the standard normal `z`. It has no gradient."""
    ops = backend_of(z)
    below, above = reach(shape, z * z / 2 + 2)
    return find_zero(_TailGap(ops.constant(shape), z), -below, above)
