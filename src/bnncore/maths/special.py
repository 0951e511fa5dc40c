"""Special functions that are built on the primitives."""

import math

from bnncore.backend import backend_of
from bnncore.typing import Array

LOG_2PI = math.log(2 * math.pi)


def normal_cdf(z: Array) -> Array:
    """The standard normal distribution function, with relative accuracy in the lower tail."""
    return 0.5 * backend_of(z).erfc(z * -math.sqrt(0.5))


def log_sigmoid(x: Array) -> Array:
    """``log(1 / (1 + exp(-x)))``."""
    return -backend_of(x).softplus(-x)


def log_softmax(x: Array) -> Array:
    """Log-probabilities from logits on the last axis."""
    xp = backend_of(x).xp
    shifted = x - xp.max(x, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def log_mean_exp(x: Array) -> Array:
    """``log(mean(exp(x)))`` over the first axis."""
    xp = backend_of(x).xp
    top = xp.max(x, axis=0)
    top = xp.where(xp.isfinite(top), top, xp.zeros_like(top))  # inf - inf would be NaN
    return top + xp.log(xp.mean(xp.exp(x - top), axis=0))


def safe_sqrt(x: Array) -> Array:
    """The square root, with a finite gradient at 0."""
    xp = backend_of(x).xp
    zero = xp.astype(x == 0, x.dtype)
    return xp.sqrt(x + zero) - zero
