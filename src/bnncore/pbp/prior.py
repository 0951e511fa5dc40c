"""Refining the prior by expectation propagation after each pass (section 3.5)."""

import math
from dataclasses import replace

from bnncore.backend import Array, backend_of
from bnncore.backend.records import record
from bnncore.laplace.jacobian import spans_of
from bnncore.pbp.network import GAMMA_PRIOR, PRIOR_VARIANCE
from bnncore.pbp.step import Belief, gamma_change

_INFORMED = 1e-6  # a smaller precision from the data says nothing about the prior


@record(shape="", rate="", site_precision="w", site_shape="w", site_rate="w")
class WeightPrior:
    """The Gamma over the weights' precision, and what each weight's prior factor puts into the
    posterior: a precision about zero, a shape and a rate."""

    shape: Array
    rate: Array
    site_precision: Array
    site_shape: Array
    site_rate: Array

    @classmethod
    def initial(cls, belief: Belief) -> "WeightPrior":
        xp = backend_of(belief.skipped).xp
        zeros = xp.zeros_like(_flat(belief, 0))
        gamma = xp.full_like(belief.skipped, GAMMA_PRIOR)
        return cls(gamma, gamma, zeros + 1 / PRIOR_VARIANCE, zeros, zeros)


def _flat(belief: Belief, moment: int) -> Array:
    xp = backend_of(belief.skipped).xp
    return xp.concat([xp.reshape(layer[moment], (-1,)) for layer in belief.layers])


def _refine_sites(
    gamma: tuple[Array, Array], weights: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    """Take some weights' prior factors out of the posterior, and match them again."""
    m, v, site_precision, site_shape, site_rate = weights
    xp, (shape, rate) = backend_of(m).xp, gamma
    precision, own_shape, own_rate = 1 / v - site_precision, shape - site_shape, rate - site_rate
    valid = (precision > _INFORMED) & (own_shape > 1) & (own_rate > 0)
    precision, own_shape, own_rate = (
        xp.where(valid, x, xp.full_like(x, 2.0)) for x in (precision, own_shape, own_rate)
    )
    changes = gamma_change(own_shape, own_rate, m / (v * precision), 1 / precision)
    prior_precision = (own_shape - 1) / own_rate
    new_v = 1 / (precision + prior_precision)
    new = (m * new_v / v, new_v, prior_precision, *changes)
    new = tuple(xp.where(valid, x, old) for x, old in zip(new, weights, strict=True))
    new_shape, new_rate = shape + xp.sum(new[3] - site_shape), rate + xp.sum(new[4] - site_rate)
    valid = (new_shape > 1) & (new_rate > 0)
    gamma = xp.where(valid, new_shape, shape), xp.where(valid, new_rate, rate)
    return gamma, tuple(xp.where(valid, x, old) for x, old in zip(new, weights, strict=True))


def refine(belief: Belief, prior: WeightPrior, sequential: bool) -> tuple[Belief, WeightPrior]:
    """One sweep over the weights: one at a time, as in the paper, or all at once."""
    ops = backend_of(belief.skipped)
    xp, layout = ops.xp, (-1, 1) if sequential else (1, -1)
    weights = (
        _flat(belief, 0),
        _flat(belief, 1),
        prior.site_precision,
        prior.site_shape,
        prior.site_rate,
    )
    gamma, results = ops.scan(
        _refine_sites, (prior.shape, prior.rate), tuple(xp.reshape(x, layout) for x in weights)
    )
    m, v, *sites = (xp.reshape(x, (-1,)) for x in results)
    shapes = [layer[0].shape for layer in belief.layers]
    pairs = zip(spans_of([math.prod(shape) for shape in shapes]), shapes, strict=True)
    layers = tuple(
        (xp.reshape(m[span], shape), xp.reshape(v[span], shape)) for span, shape in pairs
    )
    return replace(belief, layers=layers), WeightPrior(*gamma, *sites)
