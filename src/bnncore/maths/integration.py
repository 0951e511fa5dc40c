"""Integrals over one variable, with a fixed number of points so that they can be traced."""

import math
from collections.abc import Callable, Sequence

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.maths.linalg import epsilon
from bnncore.maths.special import log_mean_exp, safe_log
from bnncore.typing import Array

_CELLS, _ZOOMS = 12, 3
_RULES: dict[int, tuple[tuple[float, ...], ...]] = {}


def negligible_nats(like: Array) -> float:
    """How many nats below its peak a log integrand in the dtype of `like` can be ignored."""
    return 4 - math.log(epsilon(like))


def _unit_rule(order: int) -> tuple[tuple[float, ...], ...]:
    """The points and the weights of the Gauss-Legendre rule from 0 to 1."""
    if order not in _RULES:
        nodes, shares = numpy().polynomial.legendre.leggauss(order)
        _RULES[order] = tuple(((nodes + 1) / 2).tolist()), tuple((shares / 2).tolist())
    return _RULES[order]


# With this mark, torch.compile takes the rule as a constant, and does not trace NumPy.
_unit_rule._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _legendre(low: Array, high: Array, order: int) -> tuple[Array, Array]:
    """Points and weights ``(..., pieces * order)`` on pieces with the ends ``(..., pieces)``."""
    ops = backend_of(low)
    rule = ops.xp.asarray(_unit_rule(order), dtype=low.dtype, device=ops.device(low))
    points, weights = rule[0, :], rule[1, :]
    length, shape = (high - low)[..., None], (*low.shape[:-1], low.shape[-1] * order)
    return (
        ops.xp.reshape(low[..., None] + length * points, shape),
        ops.xp.reshape(length * weights, shape),
    )


def _pieces(edges: Sequence[Array]) -> tuple[Array, Array]:
    xp = backend_of(edges[0]).xp
    first, *inner, last = xp.broadcast_arrays(*edges)
    cuts = xp.stack(
        [first, *(xp.minimum(xp.maximum(x, first), last) for x in inner), last], axis=-1
    )
    cuts = xp.sort(cuts, axis=-1) if len(inner) > 1 else cuts
    return cuts[..., :-1], cuts[..., 1:]


def quadrature_rule(edges: Sequence[Array], order: int) -> tuple[Array, Array]:
    """Make a Gauss-Legendre rule on each piece of an interval.

    Parameters
    ----------
    edges
        Arrays that broadcast to ``(...)``. The first and the last are the interval's ends. The
        others, in any order, are where it is cut; those outside it have no effect.
    order
        The number of points on each piece.

    Returns
    -------
    The points and their weights, each ``(..., (len(edges) - 1) * order)``.
    """
    return _legendre(*_pieces(edges), order)


def _narrowed(
    log_integrand: Callable[[Array], Array], low: Array, high: Array
) -> tuple[Array, Array]:
    """Shrink each piece to the part where the integrand is not negligible."""
    ops, depth = backend_of(low), negligible_nats(low)
    xp = ops.xp
    steps = xp.arange(_CELLS + 1, dtype=low.dtype, device=ops.device(low))
    for _ in range(_ZOOMS):
        cell = (high - low) / _CELLS
        grid = low[..., None] + cell[..., None] * steps
        flat = xp.reshape(grid, (*low.shape[:-1], low.shape[-1] * (_CELLS + 1)))
        logs = xp.reshape(ops.constant(log_integrand(flat)), grid.shape)
        top = xp.max(logs, axis=-1)
        kept = logs >= top[..., None] - depth
        first = xp.min(xp.where(kept, grid, high[..., None]), axis=-1)
        last = xp.max(xp.where(kept, grid, low[..., None]), axis=-1)
        low, high = xp.maximum(low, first - cell), xp.minimum(high, last + cell)
    # A piece that adds nothing may overflow, which would spoil a gradient. It is emptied, and
    # moved to the best piece.
    best = xp.max(top, axis=-1, keepdims=True)
    middle = xp.where(top == best, (low + high) / 2, xp.full_like(low, -math.inf))
    middle, idle = xp.max(middle, axis=-1, keepdims=True), top < best - 2 * depth
    return xp.where(idle, middle, low), xp.where(idle, middle, high)


def log_integral(
    log_integrand: Callable[[Array], Array], edges: Sequence[Array], *, search: bool = False
) -> Array:
    """Compute the logarithm of an integral, from the logarithm of its integrand.

    Parameters
    ----------
    log_integrand
        A function from points ``(..., m)`` to values in that shape.
    edges
        As for `quadrature_rule`. Cut where the integrand has a peak or changes its form. No
        gradient flows through them, so the integrand must be negligible at both ends.
    search
        Whether to look first for the part of each piece that matters. It finds a peak that is some
        hundreds of times narrower than its piece.

    Returns
    -------
    ``(...)``.
    """
    ops = backend_of(edges[0])
    low, high = _pieces([ops.constant(edge) for edge in edges])
    points, weights = _legendre(
        *(_narrowed(log_integrand, low, high) if search else (low, high)), 32
    )
    terms = log_integrand(points) + safe_log(weights)
    last = terms.ndim - 1
    return log_mean_exp(ops.xp.permute_dims(terms, (last, *range(last)))) + math.log(
        terms.shape[-1]
    )
