"""Positive amounts."""

from typing import ClassVar, final

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.records import record
from bnncore.likelihoods.dispersed import DispersedLikelihood
from bnncore.likelihoods.loggamma import (
    digamma_gap,
    exp_remainder,
    gamma_draw,
    gamma_tail,
    log_gamma_density,
    reach,
    trigamma_gap,
)
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.maths.linalg import epsilon
from bnncore.maths.special import safe_log
from bnncore.typing import A, Array


@final
@record(static=("dispersion",))
class Gamma(DispersedLikelihood):
    """Positive, skewed amounts, which ``likelihood="gamma"`` stands for.

    The variance is the dispersion times the squared mean. Unlike a log-normal fit, this one gives
    the right mean also where the amounts have another distribution.

    Parameters
    ----------
    dispersion
        With a number, the outputs are log means in the targets' shape. By default the outputs
        ``(..., 2)`` are a log mean and a log dispersion, and the targets are ``(...)``.

    Examples
    --------
    >>> import numpy as np
    >>> Gamma(1.0).log_prob(np.zeros((1, 1)), np.full((1, 1), 2.0)).round(6).tolist()
    [-2.0]
    """

    name: ClassVar[str] = "gamma"
    dispersion: float | None = None

    def check_values(self, call: Call[A], name: str, targets: A) -> A:
        return call.require(name, targets, targets > 0, 'above 0 (for zeros, use "two_part")')

    def fisher_root(self, outputs: A, targets: A) -> DiagonalRoot:
        xp, (_, shape) = backend_of(outputs).xp, self._read(self._by_target(outputs))
        return DiagonalRoot(self._by_output(xp.sqrt(shape), shape * xp.sqrt(trigamma_gap(shape))))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        xp, (log_mean, shape) = backend_of(outputs).xp, self._read(self._by_target(outputs))
        u = xp.log(targets) - log_mean
        return self._by_output(shape * xp.expm1(u), shape * (exp_remainder(u) - digamma_gap(shape)))

    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        (log_mean, shape), log_y = self._read(mean), backend_of(y).xp.log(y)
        return log_gamma_density(log_y - log_mean, shape) - log_y

    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        xp, (log_mean, shape), inside = backend_of(y).xp, self._read(mean), y > 0
        u = safe_log(xp.where(inside, y, xp.ones_like(y))) - log_mean
        found = gamma_tail(u, shape, side)
        return xp.where(inside, found, xp.astype(side > 0, y.dtype))

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        xp, (log_mean, shape) = backend_of(mean).xp, self._read(mean)
        below, above = reach(shape, nats)
        return xp.exp(log_mean - below), xp.exp(log_mean + above)

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        own = self.target_mean(mean, covariance)
        return 0 * own, epsilon(own) ** 2 * own  # so small a unit makes the search logarithmic

    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        own = self.target_mean(mean, covariance)
        return own * own / self._read(mean)[1], 0 * own

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        xp, (log_mean, shape) = backend_of(outputs).xp, self._read(outputs)
        amounts = xp.exp(log_mean + gamma_draw(shape, normal[..., 0]))
        return xp.clip(amounts, min=float(xp.finfo(amounts.dtype).smallest_normal))
