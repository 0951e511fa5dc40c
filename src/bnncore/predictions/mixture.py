"""The predictive distribution of an ensemble, or of draws of a model."""

from dataclasses import replace
from typing import Self

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.maths.axes import mean_first, move_axis, sum_by_row
from bnncore.maths.gaussian import log_density
from bnncore.maths.mixtures import mixture_interval
from bnncore.maths.special import log_mean_exp
from bnncore.predictions.base import Prediction, read_targets, tail_chance
from bnncore.typing import A, ArrayLike


@record(static=("columns",))
class MixturePrediction(Prediction[A]):
    """An equal mixture of Gaussians, which all methods about the targets use.

    Attributes
    ----------
    member_means, member_variances
        ``(members, *mean.shape)``. The variances include the noise.
    """

    member_means: A = None  # type: ignore[assignment]
    member_variances: A = None  # type: ignore[assignment]

    @classmethod
    def of(cls, means: A, variances: A, noise: A) -> "MixturePrediction[A]":
        """Mix some Gaussian predictions.

        Parameters
        ----------
        means, variances
            ``(members, n, ...)``. The variances are the models' own.
        noise
            The members' noise variances, in a shape that broadcasts to theirs.

        Returns
        -------
        The mixture.
        """
        mean = mean_first(means)
        variance = mean_first(variances + (means - mean) ** 2)
        shared, total = mean_first(noise), variances + noise
        return cls(mean, variance, shared, member_means=means, member_variances=total)

    def interval(self, level: float = 0.95) -> tuple[A, A]:
        means, variances = self._members()
        return mixture_interval(means, backend_of(means).xp.sqrt(variances), tail_chance(level))

    def log_prob(self, y: ArrayLike[A]) -> A:
        _, y = read_targets(self, "y", y)
        return sum_by_row(log_mean_exp(log_density(y - self.member_means, self.member_variances)))

    def _with_last_axis_at(self, axis: int) -> Self:
        means, variances = (move_axis(x, -1, axis + 1) for x in self._members())
        moved = super()._with_last_axis_at(axis)
        return replace(moved, member_means=means, member_variances=variances)

    def _members(self) -> tuple[A, A]:
        means, variances = self.member_means, self.member_variances
        return means, backend_of(means).xp.broadcast_to(variances, means.shape)
