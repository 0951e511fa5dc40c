"""Special functions that are built on the primitives."""

import math
from collections.abc import Sequence
from statistics import NormalDist

from bnncore.backend import backend_of
from bnncore.maths.axes import by_rows, mean_first
from bnncore.typing import A

LOG_2PI = math.log(2 * math.pi)


def normal_cdf(z: A) -> A:
    """The standard normal distribution function, with relative accuracy in the lower tail."""
    return 0.5 * backend_of(z).erfc(z * -math.sqrt(0.5))


def normal_quantile(chance: float) -> float:
    """The number below which a standard normal falls with this `chance`."""
    return NormalDist().inv_cdf(chance)


# torch.compile cannot trace the standard library's C. With this mark, it calls it as it compiles.
normal_quantile._dynamo_marked_constant = True  # type: ignore[attr-defined]


def continued_fraction(u: A, denominators: Sequence[float]) -> A:
    """``u / (d_1 + u / (d_2 + ...))``."""
    value = u / denominators[-1]
    for denominator in reversed(denominators[:-1]):
        value = u / (value + denominator)
    return value


def inverse_softplus(y: float) -> float:
    """The ``x`` for which ``log(1 + exp(x))`` is the positive number `y`."""
    return y + math.log(-math.expm1(-y))  # log(expm1(y)) would overflow for a large y


def log_sigmoid(x: A) -> A:
    """``log(1 / (1 + exp(-x)))`` of each element."""
    return -backend_of(x).softplus(-x)


def log_softmax(x: A) -> A:
    """Log-probabilities ``(..., c)`` from logits ``(..., c)``."""
    return by_rows(_log_softmax, x) if x.ndim > 1 else _log_softmax(x)


def _log_softmax(x: A) -> A:
    xp = backend_of(x).xp
    shifted = x - xp.max(x, axis=-1, keepdims=True)
    # The largest terms are exactly 1. Left in, they would round the others away.
    ones = xp.astype(is_zero(shifted), x.dtype)
    others, tops = (xp.sum(own, axis=-1, keepdims=True) for own in (xp.exp(shifted) - ones, ones))
    return shifted - xp.log1p(others + (tops - 1))


def log_mean_exp(x: A) -> A:
    """``log(mean(exp(x)))`` over the first axis, with no overflow: ``(s, ...)`` to ``(...)``."""
    xp = (ops := backend_of(x)).xp
    top = xp.max(ops.constant(x), axis=0)
    top = xp.where(xp.isfinite(top), top, xp.zeros_like(top))  # inf - inf would be NaN
    return top + xp.log(mean_first(xp.exp(x - top)))


def safe_log(x: A) -> A:
    """``log(x)``, but minus infinity at 0, with no warning and a gradient of 0 there.

    An entry below 0 is taken for a 0 that rounding has moved.
    """
    xp, none = backend_of(x).xp, x <= 0
    return xp.where(none, xp.full_like(x, -math.inf), xp.log(xp.where(none, xp.ones_like(x), x)))


def is_zero(x: A) -> A:
    """``x == 0``, which mypy mistakes for a comparison that can never hold."""
    return x == 0  # type: ignore[comparison-overlap, no-any-return]


def safe_sqrt(x: A) -> A:
    """The square root of an array with no negative entry, with a finite gradient at 0."""
    xp = backend_of(x).xp
    zero = xp.astype(is_zero(x), x.dtype)
    return xp.sqrt(x + zero) - zero
