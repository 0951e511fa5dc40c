"""The complementary error function, written in Array API calls alone."""

import math

from bnncore.typing import A, Namespace

_STEP = 0.5  # the rule's own error is exp(-(pi / step)^2) = 7e-18
_NODES = tuple(((k + 0.5) * _STEP) ** 2 for k in range(13))


def erfc(xp: Namespace[A], x: A) -> A:
    """Compute ``erfc(x)`` by applying the midpoint rule to an integral.

    For ``t = |x|``, ``erfc(t) = (2 t / pi) exp(-t^2) int_0^inf exp(-u^2) / (u^2 + t^2) du``.
    The poles at ``u = +-it`` add a residue while ``t < pi / step``. Every term is positive, so
    the tail keeps its relative accuracy.
    """
    zero = xp.zeros_like(x)
    t = xp.where(x < 0, -x, x)
    t = xp.where(t > 30, zero + 30, t)  # erfc(30) is 0 in float64, and inf * 0 would be NaN
    total = zero
    for node in reversed(_NODES):
        total = total + math.exp(-node) / (node + t * t)
    decay = xp.exp(t * (-2 * math.pi / _STEP))
    residue = xp.where(t < math.pi / _STEP, 2 * decay / (1 + decay), zero)
    upper = (2 * _STEP / math.pi) * t * total * xp.exp(-t * t) + residue
    return xp.where(x < 0, 2 - upper, upper)
