"""Overdispersed counts: Poisson counts whose rate is a gamma variable."""

from typing import ClassVar, final

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.likelihoods.dispersed import DispersedLikelihood
from bnncore.likelihoods.loggamma import (
    digamma_gap,
    exp_remainder,
    gamma_draw,
    log_gamma_density,
    reach,
    tail_rule,
)
from bnncore.likelihoods.poisson import Poisson
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.maths.integration import negligible_nats, quadrature_rule
from bnncore.maths.special import safe_sqrt
from bnncore.typing import A, Array


def _log_blend(t: Array, a: Array, b: Array) -> Array:
    """``log((a exp(t) + b) / (a + b))``."""
    xp, share = backend_of(t).xp, a / (a + b)
    near = xp.log1p(share * xp.expm1(xp.clip(t, -1.0, 1.0)))
    top = xp.clip(t, min=0.0)
    return xp.where(
        xp.abs(t) < 1, near, top + xp.log((a * xp.exp(t - top) + b * xp.exp(-top)) / (a + b))
    )


def _log_beta_density(t: Array, a: Array, b: Array) -> Array:
    """The log density of ``t = logit(B) - log(a / b)``, where ``B`` is beta with `a` and `b`."""
    first = log_gamma_density(-_log_blend(-t, b, a), a)
    second = log_gamma_density(-_log_blend(t, a, b), b)
    return first + second - log_gamma_density(0 * a, a + b)


def beta_below(t: Array, a: Array, b: Array) -> Array:
    """The probability that this variable is at most `t`."""
    ops = backend_of(t)
    xp, (t, a, b) = ops.xp, ops.xp.broadcast_arrays(t, a, b)
    if kernel := ops._kernel("beta_below", t, a, b):
        return kernel(t, a, b)
    # The smaller tail is integrated. Above the mode, it is the lower one with the roles swapped.
    above = t > 0
    t, a, b = xp.where(above, -t, t), xp.where(above, b, a), xp.where(above, a, b)
    fixed = [ops.constant(x) for x in (t, a, b)]
    slope = fixed[1] * xp.abs(xp.expm1(-_log_blend(-fixed[0], fixed[2], fixed[1])))
    length = xp.minimum(reach(a)[0] + reach(b)[1], negligible_nats(t) / slope)
    steps, weights = tail_rule(length)
    logs = _log_beta_density(t[..., None] - steps, a[..., None], b[..., None])
    smaller = xp.sum(weights * xp.exp(logs), axis=-1)
    return xp.where(above, 1 - smaller, smaller)


def _dispersion_information(mean: Array, shape: Array) -> Array:
    """The Fisher information of the log dispersion, for the mean ``m`` and the shape ``r``.

    It is ``r^2 E[trigamma(r) - trigamma(r + y)] - r m / (r + m)``. With the counts' generating
    function, that is an integral over ``log s``.
    """
    ops = backend_of(mean)
    xp, r, m = ops.xp, shape[..., None], mean[..., None]
    knee, end = -xp.log(ops.constant(shape + mean)), -xp.log(ops.constant(shape))
    edges = [knee - 12, knee - 3, knee, (knee + end) / 2, 0 * end, end - 2, end + 1, end + 4]
    logs, weights = quadrature_rule(edges, 12)
    s = xp.exp(logs)
    lost = -xp.expm1(-s)
    terms = xp.expm1(-m * s) - s / lost * xp.expm1(-r * xp.log1p(m / r * lost))
    found = shape * xp.sum(weights * r * s * xp.exp(-r * s) * terms, axis=-1)
    return xp.abs(found)  # near a Poisson law it is 0 but for rounding


@final
@record(static=("dispersion",))
class NegativeBinomial(DispersedLikelihood):
    """Overdispersed counts, which ``likelihood="negative_binomial"`` stands for.

    The variance is ``mean + dispersion * mean^2``. For an exposure, add its logarithm to the log
    mean.

    Parameters
    ----------
    dispersion
        With a number, the outputs are log means in the targets' shape. By default the outputs
        ``(..., 2)`` are a log mean and a log dispersion, and the targets are ``(...)``.

    Examples
    --------
    >>> import numpy as np
    >>> logs = NegativeBinomial(1.0).log_prob(np.zeros((2, 1)), np.array([[0.0], [2.0]]))
    >>> np.exp(logs).round(6).tolist()
    [0.5, 0.125]
    """

    name: ClassVar[str] = "negative_binomial"
    discrete: ClassVar[bool] = True
    dispersion: float | None = None

    def fisher_root(self, outputs: A, targets: A) -> DiagonalRoot:
        xp, (log_mean, shape) = backend_of(outputs).xp, self._read(self._by_target(outputs))
        root = xp.exp(-xp.logaddexp(-log_mean, -xp.log(shape)) / 2)
        if self.dispersion is not None:
            return DiagonalRoot(root)
        other = safe_sqrt(_dispersion_information(xp.exp(log_mean), shape))
        return DiagonalRoot(self._by_output(root, other))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        xp, (log_mean, shape) = backend_of(outputs).xp, self._read(self._by_target(outputs))
        mean = xp.exp(log_mean)
        excess = (targets - mean) / (shape + mean)
        far = xp.log((shape + targets) / (shape + mean))
        u = xp.where(excess > -0.5, xp.log1p(xp.clip(excess, min=-0.5)), far)
        gaps = digamma_gap(shape + targets) - digamma_gap(shape)
        return self._by_output(shape * excess, shape * (exp_remainder(u) + gaps))

    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        ops, (log_mean, shape) = backend_of(y), self._read(mean)
        xp, count = ops.xp, ops.xp.clip(y, min=1.0)
        some = _log_beta_density(xp.log(count) - log_mean, shape, count) - xp.log(count)
        return xp.where(y < 1, -shape * ops.softplus(log_mean - xp.log(shape)), some)

    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        xp, (log_mean, shape) = backend_of(y).xp, self._read(mean)
        t, upper = xp.log1p(y) - log_mean, side > 0
        a, b = xp.where(upper, y + 1, shape), xp.where(upper, shape, y + 1)
        return beta_below(xp.where(upper, -t, t), a, b)

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        log_mean, shape = self._read(mean)
        known, (below, above) = 0 * covariance, reach(shape, nats)
        low, high = ((log_mean + step)[..., None] for step in (-below, above))
        bounds = Poisson().target_bounds
        return bounds(low, known, nats)[0], bounds(high, known, nats)[1]

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        return Poisson().target_scale(mean, covariance)

    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        own = self.target_mean(mean, covariance)
        return own + own * own / self._read(mean)[1], 0 * own

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        xp, (log_mean, shape) = backend_of(outputs).xp, self._read(outputs)
        log_rate = xp.clip(log_mean + gamma_draw(shape, normal[..., 1]), min=-80.0)
        return Poisson().draw_targets(log_rate[..., None], normal)
