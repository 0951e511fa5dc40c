"""Refining the prior by expectation propagation after each pass (section 3.5)."""

import math
from dataclasses import replace

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.layers.moments import GAMMA_PRIOR, PRIOR_VARIANCE
from bnncore.maths.layout import spans_of
from bnncore.pbp.step import Belief, gamma_change
from bnncore.typing import Array

_LEAST_PRECISION = 1e-6  # a smaller precision from the data says nothing about the prior

Gamma = tuple[Array, Array]
Weights = tuple[Array, ...]
"""The mean, variance, site precision, site shape and site rate of some weights."""
_SHAPE, _RATE = 3, 4  # the positions of the last two in that tuple


@record(shape="", rate="", site_precision="w", site_shape="w", site_rate="w")
class WeightPrior:
    """Expectation propagation on the prior: a Gamma (`shape`, `rate`) over the weights' precision.

    Each weight's prior factor, its site, contributes a precision about zero for that weight, and a
    shape and a rate for the Gamma.
    """

    shape: Array
    rate: Array
    site_precision: Array
    site_shape: Array
    site_rate: Array

    @classmethod
    def initial(cls, belief: Belief) -> "WeightPrior":
        xp = backend_of(belief.skipped).xp
        zeros = xp.zeros_like(_flattened(belief, 0))
        gamma = xp.full_like(belief.skipped, GAMMA_PRIOR)
        return cls(gamma, gamma, zeros + 1 / PRIOR_VARIANCE, zeros, zeros)


def _flattened(belief: Belief, moment: int) -> Array:
    """All the weights' means (moment 0) or variances (moment 1) as one vector."""
    xp = backend_of(belief.skipped).xp
    return xp.concat([xp.reshape(layer[moment], (-1,)) for layer in belief.layers])


def _match_sites(gamma: Gamma, weights: Weights) -> Weights:
    """Take some weights' prior factors out of the posterior, and match them again."""
    m, v, site_precision, site_shape, site_rate = weights
    xp, (shape, rate) = backend_of(m).xp, gamma
    precision, cavity_shape, cavity_rate = (
        1 / v - site_precision,
        shape - site_shape,
        rate - site_rate,
    )
    valid = (precision > _LEAST_PRECISION) & (cavity_shape > 1) & (cavity_rate > 0)
    precision, cavity_shape, cavity_rate = (
        xp.where(valid, x, xp.full_like(x, 2.0)) for x in (precision, cavity_shape, cavity_rate)
    )
    changes = gamma_change(cavity_shape, cavity_rate, m / (v * precision), 1 / precision)
    prior_precision = (cavity_shape - 1) / cavity_rate
    new_v = 1 / (precision + prior_precision)
    new = (m * new_v / v, new_v, prior_precision, *changes)
    return tuple(xp.where(valid, x, old) for x, old in zip(new, weights, strict=True))


def _refine_one(gamma: Gamma, weight: Weights) -> tuple[Gamma, Weights]:
    """The paper's step for one weight. It is skipped if it would leave no valid Gamma."""
    xp, (shape, rate), new = backend_of(gamma[0]).xp, gamma, _match_sites(gamma, weight)
    new_shape, new_rate = (
        shape + (new[_SHAPE] - weight[_SHAPE]),
        rate + (new[_RATE] - weight[_RATE]),
    )
    valid = (new_shape > 1) & (new_rate > 0)
    gamma = xp.where(valid, new_shape, shape), xp.where(valid, new_rate, rate)
    return gamma, tuple(xp.where(valid, x, old) for x, old in zip(new, weight, strict=True))


def _refine_all(gamma: Gamma, weights: Weights) -> tuple[Gamma, Weights]:
    """Take every weight's step at once, with damping that leaves the fixed points where they are.

    Each weight corrects the Gamma as if no other did, so their sum can overshoot. Only so much of
    it is taken that the prior variance ``rate / (shape - 1)`` at most doubles or halves, and that
    ``shape - 1`` at most halves. The Gamma then stays valid.
    """
    xp, (shape, rate), new = backend_of(gamma[0]).xp, gamma, _match_sites(gamma, weights)
    d_shape, d_rate = new[_SHAPE] - weights[_SHAPE], new[_RATE] - weights[_RATE]
    shape_growth, rate_growth = xp.sum(d_shape) / (shape - 1), xp.sum(d_rate) / rate
    doubling, halving = rate_growth - 2 * shape_growth, shape_growth - 2 * rate_growth
    fraction = 1 / xp.max(xp.stack([xp.ones_like(shape), doubling, halving, -2 * shape_growth]))
    d_shape, d_rate = fraction * d_shape, fraction * d_rate
    gamma = shape + xp.sum(d_shape), rate + xp.sum(d_rate)
    return gamma, (*new[:_SHAPE], weights[_SHAPE] + d_shape, weights[_RATE] + d_rate)


def refine(belief: Belief, prior: WeightPrior, sequential: bool) -> tuple[Belief, WeightPrior]:
    """Sweep over the weights, either one at a time as in the paper, or all at once."""
    ops = backend_of(belief.skipped)
    xp, gamma = ops.xp, (prior.shape, prior.rate)
    weights = (
        _flattened(belief, 0),
        _flattened(belief, 1),
        prior.site_precision,
        prior.site_shape,
        prior.site_rate,
    )
    if sequential:
        gamma, results = ops.scan(_refine_one, gamma, weights)
    else:
        gamma, results = _refine_all(gamma, weights)
    m, v, *sites = results
    shapes = [layer[0].shape for layer in belief.layers]
    pairs = zip(spans_of([math.prod(shape) for shape in shapes]), shapes, strict=True)
    layers = tuple(
        (xp.reshape(m[span], shape), xp.reshape(v[span], shape)) for span, shape in pairs
    )
    return replace(belief, layers=layers), WeightPrior(*gamma, *sites)
