"""The mean of a function over all pairs of a mixture's members, in time that is linear in them."""

import math
from collections.abc import Callable

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.maths.axes import mean_first
from bnncore.maths.linalg import epsilon, stack, transpose
from bnncore.typing import Array


def _chebyshev_means(u: Array, count: int) -> Array:
    """The means ``(n, count)`` of the first Chebyshev polynomials at `u` ``(s, n)`` in [-1, 1]."""
    terms, means = (u, backend_of(u).xp.ones_like(u)), []
    for _ in range(count):
        means.append(mean_first(terms[1]))
        terms = terms[1], 2 * u * terms[1] - terms[0]
    return transpose(stack(means))


def interpolated_mean(table: Callable[[Array], Array], x: Array) -> Array | None:
    """The mean ``(n,)`` of a symmetric ``f(x_i, x_j)`` over the pairs in each column of `x`.

    `table` gives ``f`` for all pairs ``(m, m, n)`` of some points ``(m, n)``. Its Chebyshev series
    is taken with more and more terms, until the last are rounding beside its values. If that would
    take nearly as many points as there are members, the result is None.
    """
    ops, np = backend_of(x), numpy()
    if not ops.readable(x) or 0 in x.shape:
        return None
    xp, fixed, count = ops.xp, ops.constant(x), 16
    low, high = xp.min(fixed, axis=0), xp.max(fixed, axis=0)
    # Over a shorter range, the series' slopes would be lost in the rounding of its values.
    centre, half = (low + high) / 2, xp.clip((high - low) / 2, min=2.0**-4)
    while 3 * count <= 2 * x.shape[0]:
        angles = math.pi * (np.arange(count) + 0.5) / count
        cosines = 2 / count * np.cos(np.arange(count)[:, None] * angles)
        cosines[0] /= 2
        nodes, basis = (ops.from_host(y, x.dtype, ops.device(x)) for y in (np.cos(angles), cosines))
        values = xp.permute_dims(table(centre + half * nodes[:, None]), (2, 0, 1))
        series = ops.matmul(basis, ops.matmul(values, transpose(basis)))
        means = _chebyshev_means((x - centre) / half, count)
        mean: Array = xp.sum(means * ops.matmul(series, means[..., None])[..., 0], axis=1)
        size = xp.max(xp.abs(values), axis=(1, 2))
        last, middle = (
            xp.max(xp.abs(series[:, k - 3 : k, :]), axis=(1, 2)) for k in (count, count - 6)
        )
        # Terms that are small and have stopped falling are the error of an integral in ``f``.
        is_level = (last <= 1e-7 * size) & (10 * last >= middle)
        if ops.all_true((last <= epsilon(x) ** 0.8 * size) | is_level):
            return mean
        count *= 2
    return None
