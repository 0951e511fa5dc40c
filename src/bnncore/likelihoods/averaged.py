"""Likelihoods that are written for known outputs, and averaged over uncertain ones."""

from bnncore.backend import backend_of
from bnncore.backend.memory import reserve
from bnncore.likelihoods.quadrature import POINTS, weighted_points
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.linalg import identity
from bnncore.predictions.marginals import Marginals
from bnncore.predictions.targets import correlated
from bnncore.typing import Array


class AveragedLikelihood(ScalarLikelihood):
    """A `ScalarLikelihood` that is written for known outputs, and so ignores each `covariance`.

    Uncertain outputs become a weighted mixture over 128 fixed points, which reach five deviations.
    """

    def _members(self, marginals: Marginals) -> Marginals:
        _, means, covariances, _ = marginals
        if covariances is None:
            return marginals
        reserve("The outputs' points", (POINTS, *means.shape[1:]), means, "Pass fewer rows")
        normal, weights = weighted_points(means)
        return Marginals(self, means + correlated(covariances, normal[:, None, :]), None, weights)

    def _covariance(self, variance: Array, centred: Array | None) -> Array:
        if self._width < 3:
            return super()._covariance(variance, centred)
        xp, ones = backend_of(variance).xp, identity(3, variance)
        if centred is None:
            return ones * variance[..., None]
        # Three centred outputs sum to 0, so their variances give those of their differences.
        own = variance - 3 * centred + xp.sum(centred, axis=-1, keepdims=True) / 2
        return ones * variance[..., None] + (1 - ones) * (own[..., None] + own[..., None, :]) / 2

    def _scores(self, mean: Array, covariance: Array, targets: Array) -> Array:
        score, priors = super()._scores, range(covariance.shape[0])  # all would fill the memory
        return backend_of(mean).xp.stack([score(mean, covariance[k, ...], targets) for k in priors])
