"""The mean of any density over outputs that are independent Gaussians."""

import math
import operator
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

from bnncore.backend import backend_of
from bnncore.backend.memory import CHUNK, chunks
from bnncore.backend.registry import numpy
from bnncore.maths.special import log_mean_exp, safe_sqrt
from bnncore.typing import Array

POINTS, _LATTICE = 128, (1, 49, 35)


def _hypercube(width: int) -> Any:
    host = numpy()
    strata = host.asarray([NormalDist().inv_cdf((k + 0.5) / POINTS) for k in range(POINTS)])
    columns = host.tile((strata / strata.std())[:, None], (1, width))
    shuffled = host.random.default_rng(0).permuted(columns, axis=0)
    for k, step in enumerate(_LATTICE[:width]):
        shuffled[:, k] = columns[(step * host.arange(POINTS) + step // 2) % POINTS, k]
    return shuffled


def _weighted(width: int) -> Any:
    """Points of twice the deviation, and in a last column the weights that make them standard."""
    host, points = numpy(), 2 * _hypercube(width)
    weights = host.exp(-3 / 8 * (points * points).sum(1))
    points = points - host.average(points, 0, weights)
    lower = host.linalg.cholesky(points.T * weights @ points / weights.sum())
    return host.column_stack([host.linalg.solve(lower, points.T).T, weights / weights.mean()])


for _table in _hypercube, _weighted:  # as `normal_quantile` is
    _table._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _standard_points(like: Array) -> Array:
    """A fixed Latin hypercube of standard normals ``(POINTS, c)``, for outputs ``(..., c)``.

    Its first three columns are a lattice, which is far more even than a shuffle.
    """
    ops = backend_of(like)
    return ops.from_host(_hypercube(operator.index(like.shape[-1])), like.dtype, ops.device(like))


def weighted_points(like: Array) -> tuple[Array, Array]:
    """The same for up to three outputs, with weights ``(POINTS,)`` whose mean is 1.

    Points of equal weight end at 2.7 deviations, and so would cut a prediction's tails off.
    """
    ops = backend_of(like)
    table = ops.from_host(_weighted(operator.index(like.shape[-1])), like.dtype, ops.device(like))
    return table[:, :-1], table[:, -1]


def log_expectation(
    log_prob: Callable[[Array, Array], Array], mean: Array, variance: Array, targets: Array
) -> Array:
    """``log E exp log_prob(f, targets)`` for ``f ~ N(mean, variance)``, as ``(k, n, ...)``.

    `mean` is ``(n, ..., c)`` and `variance` is ``(k, n, ..., c)``. The points are laid along the
    rows, so `log_prob` sees as many axes as it does in a fit.
    """
    xp, deviation, points = backend_of(mean).xp, safe_sqrt(variance), _standard_points(mean)
    points = xp.reshape(points, (POINTS, *[1] * mean.ndim, mean.shape[-1]))

    def along_rows(x: Array, count: int, shape: tuple[int, ...]) -> Array:
        return xp.reshape(xp.broadcast_to(x, (count, variance.shape[0], *shape)), (-1, *shape[1:]))

    parts = []
    # The weakest candidates reach outputs that overflow. They get no score, which is no fault.
    with numpy().errstate(all="ignore"):
        for some in chunks(POINTS, math.prod(variance.shape), CHUNK // 4):
            count = some.stop - some.start
            outputs = along_rows(mean + deviation * points[some, ...], count, mean.shape)
            logs = log_prob(outputs, along_rows(targets, count, targets.shape))
            share = math.log(count / POINTS)
            parts.append(log_mean_exp(xp.reshape(logs, (count, *variance.shape[:-1]))) + share)
        return log_mean_exp(xp.stack(parts)) + math.log(len(parts))
