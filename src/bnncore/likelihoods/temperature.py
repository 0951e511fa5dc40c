"""Temperatures that divide a classifier's logits, and the search for the best of them."""

import math

from bnncore.backend.registry import numpy
from bnncore.typing import Array, HostArray

TEMPERATURES = (0.125, *(2 ** (k / 2) for k in range(-4, 9)), 32)


def tempered(variance: Array, temperature: float) -> Array:
    """The variance under which the probit approximation also divides the logits by `temperature`.

    It takes ``mean / sqrt(1 + pi variance / 8)``, and so a temperature is a constant variance.
    """
    return variance if temperature == 1 else variance + (temperature**2 - 1) * 8 / math.pi


def least_loss(losses: HostArray) -> tuple[float, float]:
    """The least loss and its temperature, by interpolating the `losses` at the `TEMPERATURES`."""
    np, best = numpy(), int(losses.argmin())
    if not (losses > 0).all() or best in (0, len(losses) - 1):
        return float(losses[best]), float(TEMPERATURES[best])
    near, logs = slice(max(best - 2, 0), best + 3), np.log2(TEMPERATURES)
    fine = np.linspace(logs[best - 1], logs[best + 1], 129)
    curve = np.polyval(np.polyfit(logs[near], np.log(losses[near]), len(logs[near]) - 1), fine)
    return float(np.exp(curve.min())), float(2 ** fine[curve.argmin()])
