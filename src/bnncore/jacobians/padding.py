"""Finding the positions of a layer that only pad their row."""

from collections.abc import Sequence

from bnncore.backend import backend_of
from bnncore.typing import Array


def kept_positions(gradients: Array, masks: Sequence[Array]) -> Array | None:
    """1 for each of a layer's positions ``(n, t)`` that counts, 0 for padding; None if unknown.

    `masks` ``(n, length)`` mark padded or ignored positions, which repeat with each call of a
    layer. An ignored token may still be context for others, so a marked position is padding only if
    the `gradients` ``(n, k, t, out)`` vanish there.
    """
    xp, t, marked = backend_of(gradients).xp, gradients.shape[2], None
    for mask in masks:
        if t and t % mask.shape[1] == 0:
            own = xp.concat([mask] * (t // mask.shape[1]), axis=1)
            marked = own if marked is None else xp.logical_or(marked, own)
    if marked is None:
        return None
    reached = xp.any(gradients != 0, axis=(1, 3))
    return xp.astype(xp.logical_or(xp.logical_not(marked), reached), gradients.dtype)
