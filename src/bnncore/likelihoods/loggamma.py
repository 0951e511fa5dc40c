"""The logarithm of a gamma variable, which Poisson counts and Student's t both rest on."""

import math

from bnncore.backend import backend_of
from bnncore.maths.integration import negligible_nats
from bnncore.maths.linalg import epsilon
from bnncore.typing import Array

_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_SHIFT = 9


def exp_remainder(x: Array) -> Array:
    """``exp(x) - 1 - x``, with a series where that cancels."""
    xp = backend_of(x).xp
    near = xp.abs(x) < epsilon(x) ** 0.25
    return xp.where(near, x * x * (0.5 + x * (1 / 6 + x / 24)), xp.expm1(x) - x)


def stirling_error(x: Array) -> Array:
    """``log Gamma(x + 1) - log(sqrt(2 pi x) (x / e)^x)`` for positive `x` (Loader, 2000).

    Densities that are written with it have no large terms that cancel.
    """
    ops = backend_of(x)
    xp, small = ops.xp, x < _SHIFT
    # The series needs a large argument, so a small one first climbs by the recurrence.
    rungs = x[..., None] + xp.arange(_SHIFT, dtype=x.dtype, device=ops.device(x))
    climb = xp.sum((rungs + 0.5) * xp.log1p(1 / rungs) - 1, axis=-1)
    inverse, series = 1 / xp.where(small, x + _SHIFT, x), xp.zeros_like(x)
    for coefficient in _STIRLING:
        series = series * inverse * inverse + coefficient
    return series * inverse + xp.where(small, climb, xp.zeros_like(x))


def log_gamma_density(u: Array, shape: Array) -> Array:
    """The log density of ``u = log(G / shape)``, where ``G`` is gamma with this `shape`."""
    peak = 0.5 * backend_of(u).xp.log(shape / math.tau) - stirling_error(shape)
    return peak - shape * exp_remainder(u)


def reach(shape: Array) -> tuple[Array, Array]:
    """How far below and above 0 the function ``exp(-shape exp_remainder(u))`` matters."""
    ops = backend_of(shape)
    xp, drop = ops.xp, negligible_nats(shape) / ops.constant(shape)
    return (drop + xp.sqrt(drop) * xp.sqrt(drop + 8)) / 2, xp.log1p(drop + xp.sqrt(2 * drop))
