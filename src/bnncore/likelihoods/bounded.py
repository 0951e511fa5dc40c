"""Real values between two bounds, either of which may be taken."""

import math
from typing import Any, ClassVar, final

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, check_number
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError
from bnncore.likelihoods.averaged import AveragedLikelihood
from bnncore.likelihoods.base import Moments
from bnncore.likelihoods.heteroscedastic import Heteroscedastic, unless_blurred
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.mixtures import mixture_interval
from bnncore.maths.special import LOG_2PI, is_zero, normal_cdf, safe_sqrt
from bnncore.predictions.base import Prediction
from bnncore.predictions.marginals import Marginals
from bnncore.typing import A, Array, HostArray

_LATENT = Heteroscedastic()
_FAR, _TAIL = 40.0, 10.0  # in deviations: where nothing is left, and where a fraction takes over


def _log_density(z: Array) -> Array:
    return -0.5 * (z * z + LOG_2PI)


def _size(room: Array) -> Array:
    """``|room|``, with the slope at 0 that it has inside the bounds."""
    return backend_of(room).xp.where(room < 0, -room, room)


def _beyond(z: Array) -> tuple[Array, Array]:
    """``log P(Z > z)`` for a standard normal, and the density at `z` over that probability."""
    xp = backend_of(z).xp
    near, far = xp.clip(z, max=_TAIL), xp.clip(z, min=_TAIL)
    hazard, log_near = far, xp.log(normal_cdf(-near))
    for depth in range(10, 0, -1):
        hazard = far + depth / hazard
    logs = xp.where(z < _TAIL, log_near, _log_density(far) - xp.log(hazard))
    return logs, xp.where(z < _TAIL, xp.exp(_log_density(near) - log_near), hazard)


@final
@record(static=("low", "high"))
class Bounded(AveragedLikelihood):
    """A Gaussian that is clipped to two bounds (Tobin, 1958), as ``likelihood="bounded"`` is.

    The outputs ``(..., 2)`` are the mean and the log deviation before the clipping, and the targets
    are ``(...)``. `log_prob` is a probability at a bound, and a density between them.

    Parameters
    ----------
    low, high
        The bounds. None is no bound.

    Examples
    --------
    >>> import numpy as np
    >>> np.exp(Bounded(0, 100).log_prob(np.zeros((1, 2)), np.zeros(1))).tolist()
    [0.5]
    """

    name: ClassVar[str] = "bounded"
    paired_outputs: ClassVar[bool] = True
    _has_kernel: ClassVar[bool] = True
    low: float | None = 0.0
    high: float | None = 1.0

    def __post_init__(self) -> None:
        for name, none in ("low", -math.inf), ("high", math.inf):
            given = getattr(self, name)
            own = None if given in (None, none) else check_number(name, given, -math.inf)
            object.__setattr__(self, name, own)
        if self.support[0] >= self.support[1]:
            raise InvalidValueError(f"low must be below high, but they are {self.support}.")

    @property
    def support(self) -> Any:
        low, high = self.low, self.high
        return -math.inf if low is None else low, math.inf if high is None else high

    def _in_units(self, centre: float, unit: float, y: HostArray) -> ScalarLikelihood:
        low, high = ((bound - centre) / unit for bound in self.support)
        return Bounded(low, high) if y.min() <= low or y.max() >= high else _LATENT

    def _clipped(self, x: Array) -> Array:
        """A value on a bound counts as inside. `clip`'s gradient there differs by library."""
        xp, (low, high) = backend_of(x).xp, self.support
        return xp.where(x < low, xp.full_like(x, low), xp.where(x > high, xp.full_like(x, high), x))

    def _residuals(self, outputs: Array, y: Array) -> tuple[Array, Array, Array]:
        """The standardised residual, 1 over the deviation, and -1 or 1 at a bound and else 0."""
        xp, (low, high) = backend_of(y).xp, self.support
        inverse = xp.exp(-outputs[..., 1])
        side = xp.astype(y >= high, y.dtype) - xp.astype(y <= low, y.dtype)
        return (y - outputs[..., 0]) * inverse, inverse, side

    def _ends(self, outputs: Array) -> list[tuple[float, Array]]:
        """The side of each bound that there is, and the bound's standardised residual."""
        xp, pairs = backend_of(outputs).xp, ((-1.0, self.low), (1.0, self.high))
        inverse = xp.exp(-outputs[..., 1])
        return [
            (side, xp.clip((bound - outputs[..., 0]) * inverse, -_FAR, _FAR))
            for side, bound in pairs
            if bound is not None
        ]

    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        z, _, side = self._residuals(mean, y)
        inside = _LATENT.target_log_prob(mean, None, y)
        return backend_of(y).xp.where(side == 0, inside, _beyond(side * z)[0])

    def gradient(self, outputs: Array, targets: Array) -> Array:
        xp, (z, inverse, side) = backend_of(outputs).xp, self._residuals(outputs, targets)
        pull = xp.where(side == 0, z, side * _beyond(side * z)[1])
        return xp.stack([pull * inverse, pull * z - (1 - xp.abs(side))], axis=-1)

    def fisher_root(self, outputs: A, targets: A) -> Array:
        xp = backend_of(outputs).xp
        first, both, second = (xp.full_like(outputs[..., 0], x) for x in (1.0, 0.0, 2.0))
        for side, z in self._ends(outputs):  # what the clipping takes from diag(1, 2)
            logs, hazard = _beyond(side * z)
            mass, density = xp.exp(logs), xp.exp(_log_density(z))
            own = density * (hazard - side * z)
            first = first + own - mass
            both = both + z * own - side * density
            second = second + z * (z * own - side * density) - 2 * mass
        pivot = safe_sqrt(xp.abs(first))  # far beyond a bound, all three are 0 but for rounding
        most = safe_sqrt(xp.abs(second))
        slope = both / xp.where(is_zero(pivot), xp.ones_like(pivot), pivot)
        slope = xp.minimum(xp.maximum(slope, -most), most)
        rest = safe_sqrt((most - slope) * (most + slope))
        entries = [pivot * xp.exp(-outputs[..., 1]), 0 * pivot, slope, rest]
        return xp.reshape(xp.stack(entries, axis=-1), (*outputs.shape, 2))

    def predict(self, call: Call[A], moments: Moments[A], noise: A | None) -> Prediction[A]:
        self._target_shape(moments.mean.shape)
        centred = call.ops.speculate(unless_blurred, call, moments)
        return super().predict(call, moments._replace(centred_variance=centred), noise)

    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        return _LATENT.target_tail(mean, None, y, side)

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        return _LATENT.target_bounds(mean, covariance, nats)

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        return _LATENT.target_scale(mean, covariance)

    def _interval(self, marginals: Marginals, chance: float) -> Array:
        if marginals.weights is not None:
            return self._clipped(super()._interval(marginals, chance))
        xp, outputs = backend_of(marginals.means).xp, marginals.means
        ends = mixture_interval(outputs[..., 0], xp.exp(outputs[..., 1]), chance)
        return self._clipped(xp.stack(ends))

    def _overshoots(self, outputs: Array) -> list[tuple[Array, Array, Array, float]]:
        """For each bound: the mean's room to it in deviations, and the tail that it cuts off.

        That is the tail away from the mean. It comes as its probability, its mean overshoot, and
        the direction in which that moves the target from the clipped mean.
        """
        xp, found = backend_of(outputs).xp, []
        for side, z in self._ends(outputs):
            t = _size(side * z)
            tail = normal_cdf(-t)
            found.append((side * z, tail, xp.exp(_log_density(t)) - t * tail, -side))
        return found

    def target_mean(self, mean: Array, covariance: Array) -> Array:
        shift = sum(direction * beyond for *_, beyond, direction in self._overshoots(mean))
        deviation = backend_of(mean).xp.exp(mean[..., 1])
        return self._clipped(self._clipped(mean[..., 0]) + deviation * shift)

    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        xp, parts = backend_of(mean).xp, self._overshoots(mean)
        zero = xp.zeros_like(mean[..., 0])
        outside = sum((xp.where(room < 0, -room, zero) for room, *_ in parts), zero)
        square, shift = xp.astype(outside == 0, zero.dtype), zero
        for room, tail, beyond, direction in parts:  # the second moment about the clipped mean
            own = tail - _size(room) * beyond
            square = square + xp.where(room < 0, own, -own - 2 * (room - outside) * beyond)
            shift = shift + direction * beyond
        return xp.exp(2 * mean[..., 1]) * xp.abs(square - shift * shift), zero

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        return self._clipped(_LATENT.draw_targets(outputs, normal))
