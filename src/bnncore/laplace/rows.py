"""Joining the Jacobians of rows that went through a model one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import array_api_extra as xpx

from bnncore.backend import Array, backend_of
from bnncore.laplace.jacobian import Dense, Factored, Jacobian


@dataclass(frozen=True)
class Ragged(Factored):
    """Factors of rows with `positions` ``(n,)`` of their own each, and zeros after them."""

    positions: Array


def stack_rows(rows: Sequence[Jacobian]) -> Jacobian:
    """One Jacobian from those of single rows, in factors if they all are."""
    ops = backend_of(rows[0].like)
    xp, factored = ops.xp, [row for row in rows if isinstance(row, Factored)]
    if len(factored) < len(rows):
        return Dense(xp.concat([row.dense() for row in rows], axis=0))
    counts = [row.a.shape[1] for row in factored]

    def padded(x: Array) -> Array:
        missing = max(counts) - x.shape[-2]
        return xpx.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, missing), (0, 0)], xp=xp) if missing else x

    a = xp.concat([padded(row.a) for row in factored], axis=0)
    g = xp.concat([padded(row.g) for row in factored], axis=0)
    return Ragged(a, g, xp.asarray(counts, dtype=a.dtype, device=ops.device(a)))
