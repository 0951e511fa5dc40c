"""Subtracting the logits' mean from whatever is linear in them."""

import math
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.typing import Array


class Centre(NamedTuple):
    """The mean of each set of `classes` outputs, with each output's share ``(n, c)`` in it.

    Without `shares`, they are equal.
    """

    classes: int
    shares: Array | None = None

    def rows(self, rows: slice) -> "Centre":
        """The centre of some rows."""
        return self if self.shares is None else Centre(self.classes, self.shares[rows, ...])

    def subtract(self, x: Array) -> Array:
        """`x` ``(n, c, ...)`` for the centred outputs."""
        ops, (n, c, *rest) = backend_of(x), x.shape
        if c == self.classes:
            return ops.fused(_less_mean, x, self.shares)
        sets = n * c // self.classes, self.classes
        shares = None if self.shares is None else ops.xp.reshape(self.shares, sets)
        return ops.xp.reshape(_less_mean(ops.xp.reshape(x, (*sets, *rest)), shares), x.shape)


def with_centred(x: Array, centre: Centre | None) -> list[Array]:
    """`x` and, if there is a `centre`, its centred form."""
    return [x, centre.subtract(x)] if centre else [x]


def _less_mean(x: Array, shares: Array | None) -> Array:
    ops = backend_of(x)
    if shares is None:
        return x - ops.xp.mean(x, axis=1, keepdims=True)
    mean = ops.matmul(
        shares[:, None, :], ops.xp.reshape(x, (*shares.shape, math.prod(x.shape[2:])))
    )
    return x - ops.xp.reshape(mean, (x.shape[0], 1, *x.shape[2:]))
