"""Regression with heavy-tailed noise.

Student's t is a Gaussian whose precision is multiplied by a gamma variable. With a Gaussian output
added, it is still such a mixture, so each integral here is over that variable's logarithm.
"""

import functools
import math
from typing import ClassVar, TypeAlias, final

from bnncore.backend import backend_of, get_backend
from bnncore.backend.inputs import check_number
from bnncore.backend.records import record
from bnncore.likelihoods.loggamma import exp_remainder, log_gamma_density, reach
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.integration import log_integral, negligible_nats, quadrature_rule
from bnncore.maths.mixtures import mean_distance
from bnncore.maths.special import normal_cdf, safe_log
from bnncore.typing import A, Array, HostArray

_Rule: TypeAlias = tuple[HostArray, HostArray]  # deviations, and their weights


def _log_peak(degrees: float) -> float:
    """The log density of a standard t at 0."""
    if degrees > 200:  # the difference of two log gammas would cancel
        series = -1 / (4 * degrees) + 1 / (24 * degrees**3) - 1 / (20 * degrees**5)
        return series - 0.5 * math.log(math.tau)
    ratio = math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)
    return ratio - 0.5 * math.log(math.pi * degrees)


def _log1p_square(x: Array) -> Array:
    """``log(1 + x^2)``, for an `x` whose square may overflow."""
    xp = backend_of(x).xp
    large = xp.where(xp.abs(x) > 1, xp.abs(x), xp.ones_like(x))
    return 2 * xp.log(large) + xp.log1p(xp.where(xp.abs(x) > 1, 1 / large, x) ** 2)


@functools.lru_cache(maxsize=16)
def _deviation_rules(degrees: float) -> tuple[_Rule, _Rule, float]:
    """Gaussian mixtures for a standard t and for the difference of two, and the CRPS at 0.

    The distances in a CRPS are measured from their values at 0, which are infinite up to 1 degree.
    """
    host, shape = get_backend("numpy").xp, degrees / 2
    below, above = map(float, reach(host.asarray(shape)))
    step = 0.55 / math.sqrt(1 + shape)
    u = step * host.arange(-math.ceil(below / step), math.ceil(above / step))
    one, deviations = host.exp(-shape * exp_remainder(u)), host.exp(-u / 2)
    one = one / host.sum(one)
    # The precisions of two have a sum that is gamma and a share that is beta, here by its logit.
    count = math.ceil(2 * (below + math.sqrt(below)) / step)
    shares = -host.log1p(host.sinh(step / 2 * host.arange(-count, count))[:, None] ** 2)
    two = host.sum(host.exp(shape * (shares - 2 * exp_remainder(u - shares))), axis=0)
    first, second = deviations[:, None], deviations
    at_zero = first * second / (first + second + host.hypot(first, second))
    score = math.sqrt(2 / math.pi) * float(one @ at_zero @ one)
    return (deviations, one), (math.sqrt(2) * deviations, two / host.sum(two)), score


@final
@record()
class StudentT(ScalarLikelihood):
    """Student's t noise around the outputs, which ``likelihood="student_t"`` stands for.

    The targets have the outputs' shape. The curvature is the Fisher information,
    ``(degrees + 1) / ((degrees + 3) scale^2)``, since the Hessian is negative at an outlier.

    Parameters
    ----------
    degrees
        The degrees of freedom, a positive number. A target has a mean only above 1, and a finite
        variance only above 2.
    scale
        The noise's scale, a positive number in the units of the targets. ``tune`` leaves it alone.

    Examples
    --------
    >>> import numpy as np
    >>> StudentT(3.0, scale=0.5).gradient(np.zeros((1, 1)), np.full((1, 1), 0.5)).tolist()
    [[2.0]]
    """

    name: ClassVar[str] = "student_t"
    _has_kernel: ClassVar[bool] = True
    degrees: float = 4.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        for name in ("degrees", "scale"):
            object.__setattr__(self, name, check_number(name, getattr(self, name), above=0))

    def fisher_root(self, outputs: A, targets: A) -> DiagonalRoot:
        root = math.sqrt((self.degrees + 1) / (self.degrees + 3)) / self.scale
        return DiagonalRoot(backend_of(outputs).xp.full_like(outputs, root))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        t = (targets - outputs) / self.scale
        return (self.degrees + 1) / self.scale * t / (self.degrees + t * t)

    def _mixture(self, mean: Array, covariance: Array, y: Array) -> tuple[Array, ...]:
        """The residual, the output's log variance and the knee, in units of the scale.

        Below the knee, the noise is wider than both the residual and the output.
        """
        xp, t = backend_of(mean).xp, (y - mean[..., 0]) / self.scale
        log_variance = safe_log(covariance[..., 0, 0]) - 2 * math.log(self.scale)
        knee = backend_of(t).constant(-xp.logaddexp(_log1p_square(t), log_variance))
        return t[..., None], log_variance[..., None], knee

    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        xp, degrees = backend_of(mean).xp, self.degrees
        drop = _log1p_square((y - mean[..., 0]) / (self.scale * math.sqrt(degrees)))
        if covariance is None:
            return _log_peak(degrees) - math.log(self.scale) - (degrees + 1) / 2 * drop
        t, log_variance, knee = self._mixture(mean, covariance, y)
        shape = xp.full_like(knee, degrees / 2)

        def log_integrand(u: Array) -> Array:
            log_total = xp.logaddexp(log_variance, -u)
            normal = -0.5 * ((t * xp.exp(-0.5 * log_total)) ** 2 + log_total + math.log(math.tau))
            return normal + log_gamma_density(u, shape[..., None])

        # There can be two peaks: near 0 if the output explains the residual, and `far` below it if
        # the noise does.
        (below, above), top = reach(shape), math.log1p(1 / degrees)
        far = top - drop
        edges = [far - below, knee - 6, knee, far, far / 2, 0 * far, above + top]
        return log_integral(log_integrand, edges, search=True) - math.log(self.scale)

    def _known_tail(self, t: Array) -> Array:
        """``P(T > t)``. With ``T = sqrt(degrees) sinh(w)``, the density is ``cosh(w)^-degrees``."""
        ops, degrees = backend_of(t), self.degrees
        if kernel := ops._kernel("student_above", t):
            return kernel(t, degrees=degrees)
        xp, x = ops.xp, ops.xp.where(t < 0, -t, t) / math.sqrt(degrees)
        log_cosh = 0.5 * _log1p_square(x)
        tanh = x * xp.exp(-log_cosh)
        # From there on, cosh grows by the factor cosh(s) + tanh sinh(s).
        drop = negligible_nats(t) / degrees
        most = xp.full_like(x, drop + math.log1p(math.sqrt(-math.expm1(-2 * drop))))
        length = xp.minimum(most, drop / xp.abs(ops.constant(tanh)))
        cuts = xp.clip(length / 4, max=2.0), xp.clip(length / 2, max=10.0)
        s, weights = quadrature_rule([0 * length, *cuts, length], 14)
        if degrees > 4:  # the steps are small, and the other form would cancel
            up, down = xp.expm1(s), xp.expm1(-s)
            growth = xp.log1p((tanh[..., None] * (up - down) - up * down) / 2)
        else:  # the steps are large, and the other form would overflow
            growth = s + xp.log1p(xp.expm1(-2 * s) * (1 - tanh[..., None]) / 2)
        peak = _log_peak(degrees) + 0.5 * math.log(degrees) - degrees * log_cosh
        smaller = xp.exp(peak) * xp.sum(weights * xp.exp(-degrees * growth), axis=-1)
        return xp.where(t < 0, 1 - smaller, smaller)

    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        if covariance is None:
            return self._known_tail(side * (y - mean[..., 0]) / self.scale)
        xp, (t, log_variance, knee) = backend_of(mean).xp, self._mixture(mean, covariance, y)
        shape = xp.full_like(knee, self.degrees / 2)
        below, above = reach(shape)
        cuts = knee - 8, knee, knee + 4, -below, -xp.clip(below / 3, max=5.0), 0 * knee
        u, weights = quadrature_rule([knee - below, *cuts, above], 20)
        weights = weights * xp.exp(log_gamma_density(u, shape[..., None]))
        z = -side[..., None] * t * xp.exp(-0.5 * xp.logaddexp(log_variance, -u))
        return xp.sum(weights * normal_cdf(z), axis=-1) / xp.sum(weights, axis=-1)

    def _radius(self, nats: Array) -> Array:
        """The length that a t vector in two dimensions exceeds with probability ``exp(-nats)``."""
        xp, power = backend_of(nats).xp, nats / self.degrees
        return self.scale * xp.exp(power) * xp.sqrt(-self.degrees * xp.expm1(-2 * power))

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        span = backend_of(mean).xp.sqrt(2 * nats * covariance[..., 0, 0]) + self._radius(nats)
        return mean[..., 0] - span, mean[..., 0] + span

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        return mean[..., 0], backend_of(mean).xp.sqrt(covariance[..., 0, 0]) + self.scale

    def tail_power(self) -> float:
        return self.degrees

    def target_mean(self, mean: Array, covariance: Array) -> Array:
        return mean[..., 0]

    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        degrees, own = self.degrees, covariance[..., 0, 0]
        noise = self.scale**2 * degrees / (degrees - 2) if degrees > 2 else math.inf
        return backend_of(mean).xp.full_like(own, noise), own

    def _added_distance(self, gap: Array, rule: _Rule) -> Array:
        ops = backend_of(gap)
        deviations, weights = (ops.from_host(x, gap.dtype, ops.device(gap)) for x in rule)
        added = mean_distance(gap[..., None] / self.scale, deviations, added=True)
        return self.scale * ops.xp.sum(weights * added, axis=-1)

    def target_distance(self, outputs: Array, y: Array) -> Array:
        one, _, score = _deviation_rules(self.degrees)
        return self._added_distance(y - outputs[..., 0], one) + self.scale * score

    def pair_distance(self, first: Array, second: Array) -> Array:
        return self._added_distance(
            first[..., 0] - second[..., 0], _deviation_rules(self.degrees)[1]
        )

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        # Bailey's (1994) polar method: a normal pair keeps its direction, and gets a new length.
        xp, square = backend_of(normal).xp, normal[..., 0] ** 2 + normal[..., 1] ** 2
        cosine = normal[..., 0] / xp.sqrt(xp.where(square == 0, xp.ones_like(square), square))
        return outputs[..., 0] + cosine * self._radius(square / 2)
