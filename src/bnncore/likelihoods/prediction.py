"""Predictive distributions of real-valued outputs."""

import math
from dataclasses import field
from statistics import NormalDist
from typing import Any

from bnncore.arrays.inputs import (
    Call,
    accept,
    broadcastable,
    check_integer,
    check_number,
    column_names,
    same_shape,
)
from bnncore.arrays.memory import reserve
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, ShapeError, warn
from bnncore.maths.gaussian import log_density
from bnncore.maths.linalg import diagonal, epsilon, transpose
from bnncore.maths.special import log_mean_exp, normal_cdf, safe_sqrt
from bnncore.typing import Array


def sum_by_row(x: Array) -> Array:
    """Sum over all axes but the first."""
    return x if x.ndim < 2 else backend_of(x).xp.sum(x, axis=tuple(range(1, x.ndim)))


def covariance_root(covariance: Array) -> Array:
    """``R`` with ``R R' = covariance``, for matrices that may be singular."""
    ops = backend_of(covariance)
    xp = ops.xp
    # In units of correlation, a point of small variance is not lost beside one of large.
    deviation = safe_sqrt(diagonal(covariance))
    unit = xp.where(deviation == 0, xp.ones_like(deviation), deviation)
    values, vectors = ops.eigh(covariance / unit[..., :, None] / unit[..., None, :])
    # The most negative eigenvalue shows how large rounding is. Keeping those of that size would
    # put noise of sqrt(epsilon) between the draws at two identical inputs.
    rounding = 4 * epsilon(values) * values[..., -1:] + 2 * xp.abs(
        xp.where(values[..., :1] < 0, values[..., :1], xp.zeros_like(values[..., :1]))
    )
    values = xp.where(values <= rounding, xp.zeros_like(values), values)
    return deviation[..., :, None] * vectors * safe_sqrt(values)[..., None, :]


def _warn_of_two_meanings(size: int) -> None:
    warn(
        f"noise_variance has {size} entries, and the prediction has {size} rows and {size} "
        "outputs, so it could be either's. It is taken as one per output. Pass the shape (n, 1) "
        "for one per row, or (1, c) for one per output."
    )


# torch.compile cannot trace a warning. With this mark, it makes the call once while it compiles.
_warn_of_two_meanings._dynamo_marked_constant = True  # type: ignore[attr-defined]


def noise_for_rows(call: Call, noise: Array, shape: tuple[int, ...]) -> Array:
    """Check a caller's noise variance: one number, or one per output, row or element."""
    noise = call.non_negative("noise_variance", noise)
    if len(shape) == 2 and tuple(noise.shape) == (shape[0],):
        if shape[0] != shape[1]:
            return noise[:, None]
        if shape[0] > 1:
            _warn_of_two_meanings(int(shape[0]))
    return broadcastable(call.xp, "noise_variance", noise, "the prediction", shape)


def _tail(level: float) -> float:
    return (1 - check_number("level", level, above=0, below=1)) / 2


@record(static=("columns",))
class Prediction:
    """A Gaussian predictive distribution.

    Attributes
    ----------
    mean, variance
        ``(n,)`` or ``(n, c)``. The variance is the model's own, without noise.
    noise_variance
        The observation noise, in a shape that broadcasts to `mean`.
    covariance
        After ``joint=True``, the model's covariance between all outputs of all rows, as
        ``(n c, n c)`` with a row's outputs side by side. Otherwise None.
    columns
        The outputs' names, if an estimator was fitted on a data frame of targets. A frame with
        these names is then matched to the outputs by name.
    """

    mean: Array
    variance: Array
    noise_variance: Array
    covariance: Array | None = None
    columns: tuple[str, ...] | None = field(default=None, kw_only=True)

    @staticmethod
    def from_draws(draws: Any, noise_variance: Any = 0.0, *, check: bool = True) -> "Prediction":
        """The Gaussian with the mean and unbiased variance of `draws` ``(s, n, ...)``."""
        call, (draws, noise) = accept(draws=draws, noise_variance=noise_variance, check=check)
        if draws.ndim < 2 or draws.shape[0] < 2:
            raise ShapeError(
                f"draws must have shape (draws, rows, ...) with at least 2 draws, "
                f"but has {tuple(draws.shape)}."
            )
        mean = call.xp.mean(draws, axis=0)
        variance = call.xp.sum((draws - mean) ** 2, axis=0) / (draws.shape[0] - 1)
        return Prediction(mean, variance, noise_for_rows(call, noise, mean.shape))

    @property
    def total_variance(self) -> Array:
        """The variance of a new observation: the model's plus the noise."""
        return self.variance + self.noise_variance

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """``(lower, upper)``: the central interval of a new observation, noise included."""
        half = -NormalDist().inv_cdf(_tail(level)) * safe_sqrt(self.total_variance)
        return self.mean - half, self.mean + half

    def log_prob(self, y: Any) -> Array:
        """The log density of each row of `y`, noise included, summed over its outputs."""
        call, y = read_targets(self, "y", y)
        variance = self.total_variance
        variance = call.require("total_variance", variance, variance != 0, "above 0 for a density")
        return sum_by_row(log_density(y - self.mean, variance))

    def sample(self, count: int, *, rng: Any) -> Array:
        """Function draws without noise, ``(count, *mean.shape)``. Needs ``joint=True``."""
        if self.covariance is None:
            raise InvalidValueError("Function draws need a covariance: predict with joint=True.")
        ops, shape = (
            backend_of(self.mean),
            (check_integer("count", count, 0), self.covariance.shape[0]),
        )
        reserve("The draws", shape, self.mean, "Draw fewer at a time")
        draws = ops.normal(rng, shape, self.mean)
        if shape[1]:
            draws = ops.matmul(draws, transpose(covariance_root(self.covariance)))
        return self.mean + ops.xp.reshape(draws, (shape[0], *self.mean.shape))


def read_targets(prediction: Prediction, name: str, given: Any) -> tuple[Call, Array]:
    """Targets, checked and laid out as the prediction's outputs are."""
    call, (y,) = accept(like=prediction.mean, check=True, **{name: given})
    y = same_shape(call.xp, name, call.finite(name, y), "the prediction", prediction.mean.shape)
    found, wanted = column_names(given) or (), prediction.columns or ()
    if found != wanted and sorted(found) == sorted(set(wanted)):
        y = call.xp.stack([y[:, found.index(column)] for column in wanted], axis=1)
    return call, y


@record(static=("columns",))
class MixturePrediction(Prediction):
    """An equal mixture of Gaussians, which `interval` and `log_prob` use.

    `member_means` and `member_variances` (with noise) are ``(members, *mean.shape)``.
    """

    member_means: Array = None
    member_variances: Array = None

    @classmethod
    def of(cls, means: Array, variances: Array, noise: Array) -> "MixturePrediction":
        """Mix members from their means, model variances and noise variances, stacked alike."""
        xp = backend_of(means).xp
        mean = xp.mean(means, axis=0)
        variance = xp.mean(variances + (means - mean) ** 2, axis=0)
        return cls(mean, variance, xp.mean(noise, axis=0), None, means, variances + noise)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """``(lower, upper)``: the mixture's own central interval, noise included."""
        tail = _tail(level)
        return self._quantile(self.member_means, tail), -self._quantile(-self.member_means, tail)

    def log_prob(self, y: Any) -> Array:
        """The mixture's log density of each row of `y`, summed over its outputs."""
        _, y = read_targets(self, "y", y)
        return sum_by_row(log_mean_exp(log_density(y - self.member_means, self.member_variances)))

    def _quantile(self, means: Array, tail: float) -> Array:
        """Bisect between the members' own quantiles, which enclose the mixture's."""
        xp = backend_of(means).xp
        deviations = xp.sqrt(self.member_variances)
        own = means + NormalDist().inv_cdf(tail) * deviations
        low, high = xp.min(own, axis=0), xp.max(own, axis=0)
        for _ in range(round(-math.log2(epsilon(means)))):
            middle = 0.5 * (low + high)
            below = xp.mean(normal_cdf((middle - means) / deviations), axis=0) < tail
            low, high = xp.where(below, middle, low), xp.where(below, high, middle)
        return 0.5 * (low + high)
