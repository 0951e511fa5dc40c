"""The prediction of targets whose distribution is not Gaussian."""

import math
from dataclasses import replace
from typing import Self, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.memory import chunks
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError
from bnncore.maths.axes import move_axis, sum_by_row
from bnncore.maths.linalg import add_up, concat, diagonal, epsilon, quiet
from bnncore.maths.special import safe_sqrt
from bnncore.predictions import marginals
from bnncore.predictions.base import (
    Prediction,
    choose_members,
    draw_shape,
    read_targets,
    tail_chance,
)
from bnncore.predictions.marginals import Family, Marginals
from bnncore.typing import A, Array, ArrayLike, Rng


def _drawn(family: Family, outputs: Array, normal: Array) -> Array:
    return family.draw_targets(outputs, normal)


def correlated(covariance: Array, normal: Array) -> Array:
    """Standard normals ``(..., p)`` as draws with a semidefinite `covariance` ``(..., p, p)``."""
    xp, deviations, terms = backend_of(normal).xp, safe_sqrt(diagonal(covariance)), []
    for k in range(normal.shape[-1]):  # a column of the Cholesky factor, which only rounding limits
        pivot = safe_sqrt(xp.abs(covariance[..., k, k : k + 1]))
        column = covariance[..., k] / xp.where(pivot == 0, xp.ones_like(pivot), pivot)
        column = xp.minimum(xp.maximum(column, -deviations), deviations)
        terms.append(column * normal[..., k : k + 1])
        covariance = covariance - column[..., None] * column[..., None, :]
    return add_up(terms)


@record(static=("columns",))
class TargetPrediction(Prediction[A]):
    """The distribution of targets under a likelihood such as `~bnncore.likelihoods.Poisson`.

    `mean`, `variance` and `sample` are those of the model's outputs. All else is about the targets:
    `noise_variance` is their variance given the outputs, averaged over the outputs.

    Attributes
    ----------
    likelihood
        The likelihood.
    member_means
        ``(s, *targets.shape, p)``: the ``p`` outputs behind each target, in each of ``s`` Monte
        Carlo passes. A Laplace posterior has one member.
    member_covariances
        ``(1, *targets.shape, p, p)`` from a Laplace posterior, and None for passes.
    """

    likelihood: Family = None  # type: ignore[assignment]
    member_means: A = None  # type: ignore[assignment]
    member_covariances: A | None = None

    @property
    def _marginals(self) -> Marginals:
        return Marginals.of(self.likelihood, self.member_means, self.member_covariances)

    def _shaped(self, x: Array) -> A:
        return cast("A", backend_of(x).xp.reshape(x, self.target_shape))

    def _with_last_axis_at(self, axis: int) -> Self:
        moved, covariances = super()._with_last_axis_at(axis), self.member_covariances
        if self.target_shape == tuple(self.mean.shape):
            return replace(
                moved,
                member_means=move_axis(self.member_means, -2, axis + 1),
                member_covariances=None
                if covariances is None
                else move_axis(covariances, -3, axis + 1),
            )
        if self.covariance is not None:
            raise InvalidValueError(
                "With joint=True, the outputs of one target must be on the model's last axis."
            )
        return moved

    def _flat(self, y: ArrayLike[A], check_values: bool) -> tuple[Call[A], Array]:
        call, values = read_targets(self, "y", y)
        name = f'Under the likelihood "{self.likelihood.name}", y'
        own = self.likelihood.check_values(call, name, values) if check_values else values
        return call, call.xp.reshape(own, (math.prod(self.target_shape),))

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of the targets."""
        return tuple(self.member_means.shape[1:-1])

    @property
    def discrete(self) -> bool:
        """Whether the targets are counts."""
        return self.likelihood.discrete

    @property
    def target_mean(self) -> A:
        """The mean of a new observation."""
        if (power := self.likelihood.tail_power()) <= 1:
            raise InvalidValueError(
                f"A target has no mean, since its tails fall only by the power {power:g} (the "
                "degrees of freedom). Use interval, or the mean of the outputs."
            )
        own = self._marginals
        means = self.likelihood.target_mean(own.means, own.dense_covariances())
        return self._shaped(own.average(means))

    @property
    def total_variance(self) -> A:
        """The variance of a new observation."""
        own = self._marginals
        members = own.means, own.dense_covariances()
        explained = self.likelihood.target_variances(*members)[1]
        if own.means.shape[0] > 1:
            means = self.likelihood.target_mean(*members)
            explained = explained + (means - own.average(means)) ** 2
        return self._shaped(own.average(explained)) + self.noise_variance

    def interval(self, level: float = 0.95) -> tuple[A, A]:
        ends = self.likelihood._interval(self._marginals, tail_chance(level))
        return self._shaped(ends[0, :]), self._shaped(ends[1, :])

    def log_prob(self, y: ArrayLike[A]) -> A:
        _, flat = self._flat(y, True)
        return sum_by_row(self._shaped(self._marginals.in_runs(marginals.log_prob, flat)))

    def cdf(self, y: ArrayLike[A]) -> A:
        call, flat = self._flat(y, False)
        xp, flat, (low, high) = call.xp, flat[None, :], self.likelihood.support
        at = xp.floor(xp.abs(flat)) if self.discrete else flat
        found = self._marginals.in_runs(marginals.tail, at, -xp.ones_like(flat))
        outside = (flat < low) | (flat >= high)
        is_one = (found > 1) & (found < 1 + 16 * epsilon(found))  # but for the weights' rounding
        found = xp.where(is_one, xp.ones_like(found), found)
        return self._shaped(xp.where(outside, xp.astype(flat >= high, flat.dtype), found))

    def crps(self, y: ArrayLike[A]) -> A:
        if (power := self.likelihood.tail_power()) < 0.7:
            raise InvalidValueError(
                f"The targets' tails fall only by the power {power:g} (the degrees of freedom). "
                "The CRPS is infinite up to 0.5, and out of reach below 0.7. Use log_prob."
            )
        own, (call, flat) = self._marginals, self._flat(y, self.discrete)
        if self.member_covariances is None and self.likelihood.has_distances():
            return self._shaped(own.in_runs(marginals.known_crps, flat))
        inside = call.xp.clip(flat, *self.likelihood.support)
        scores = own.in_runs(marginals.crps, inside, cost=2) + call.xp.abs(flat - inside)
        scores = self._shaped(scores)
        rule = "within reach (the posterior is so wide that its far tails decide: use log_prob)"
        return call.require("The CRPS", scores, call.xp.isfinite(scores), rule)

    def sample_targets(self, count: int, *, rng: Rng) -> A:
        ops, shape = backend_of(self.mean), draw_shape(self, count)
        xp, width, size = ops.xp, self.member_means.shape[-1], math.prod(shape)
        first, second = ops.streams(rng, 2, self.mean)
        outputs: Array
        if self.covariance is not None:
            outputs = self.sample(count, rng=first)
        elif self.member_covariances is None:
            columns = [self.member_means[..., k] for k in range(width)]
            outputs = xp.stack(choose_members(columns, count, first), axis=-1)
        else:
            normal = ops.normal(first, (*shape, width), self.mean)
            outputs = self.member_means + correlated(self.member_covariances, normal)
        outputs, noise = (
            xp.reshape(outputs, (size, width)),
            ops.normal(second, (size, 2), self.mean),
        )
        with quiet(noise):
            parts = [
                ops.fused(_drawn, self.likelihood, outputs[some, :], noise[some, :])
                for some in chunks(size, 32, marginals.run_entries(noise))
            ]
        return xp.reshape(concat(parts, axis=0), shape)
