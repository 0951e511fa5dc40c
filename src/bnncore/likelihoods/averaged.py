"""Likelihoods that are written for known outputs, and averaged over uncertain ones."""

import math
from dataclasses import replace

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.memory import reserve
from bnncore.likelihoods.base import Likelihood, Moments
from bnncore.likelihoods.quadrature import POINTS, standard_points
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.linalg import diagonal, identity, quiet
from bnncore.maths.special import safe_sqrt
from bnncore.predictions import marginals
from bnncore.predictions.base import Prediction
from bnncore.predictions.marginals import Marginals
from bnncore.typing import A, Array


def _spread(mean: Array, covariance: Array) -> Array:
    """Points ``(POINTS, ..., p)`` with about this `mean` and semidefinite `covariance`."""
    xp, normal, points = backend_of(mean).xp, standard_points(mean), mean
    reserve("The outputs' points", (POINTS, *covariance.shape[:-1]), mean, "Pass fewer rows")
    deviations = safe_sqrt(diagonal(covariance))
    for k in range(mean.shape[-1]):  # a column of the Cholesky factor, which only rounding limits
        pivot = safe_sqrt(xp.abs(covariance[..., k, k : k + 1]))
        column = covariance[..., k] / xp.where(pivot == 0, xp.ones_like(pivot), pivot)
        column = xp.minimum(xp.maximum(column, -deviations), deviations)
        points = points + column * xp.reshape(normal[:, k], (POINTS, *[1] * column.ndim))
        covariance = covariance - column[..., None] * column[..., None, :]
    return points


class AveragedLikelihood(ScalarLikelihood):
    """A `ScalarLikelihood` that is written for known outputs, and so ignores each `covariance`.

    Uncertain outputs become a mixture over 128 fixed points, which puts a probability within about
    0.01 of the exact one.
    """

    def _covariance(self, variance: Array, centred: Array | None) -> Array:
        if self._width < 3:
            return super()._covariance(variance, centred)
        xp, ones = backend_of(variance).xp, identity(3, variance)
        if centred is None:
            return ones * variance[..., None]
        # Three centred outputs sum to 0, so their variances give those of their differences.
        own = variance - 3 * centred + xp.sum(centred, axis=-1, keepdims=True) / 2
        return ones * variance[..., None] + (1 - ones) * (own[..., None] + own[..., None, :]) / 2

    def predict(self, call: Call[A], moments: Moments[A], noise: A | None) -> Prediction[A]:
        plain = Likelihood.predict(self, call, moments, noise)
        self._target_shape(moments.mean.shape)
        covariance = self._covariance(moments.variance, moments.centred_variance)
        points = _spread(self._by_target(moments.mean), covariance)
        with quiet(points):
            own = self.predict_from_draws(
                call, call.xp.reshape(points, (POINTS, *moments.mean.shape)), None
            )
        return replace(own, mean=plain.mean, variance=plain.variance, covariance=plain.covariance)

    def _scores(self, mean: Array, covariance: Array, targets: Array) -> Array:
        xp, scores = backend_of(mean).xp, []
        flat = xp.reshape(targets, (math.prod(targets.shape),))
        for k in range(covariance.shape[0]):  # the candidate priors
            own = Marginals.of(self, _spread(self._by_target(mean), covariance[k, ...]), None)
            scores.append(xp.reshape(own.in_runs(marginals.log_prob, flat), targets.shape))
        return self._summed(xp.stack(scores))
