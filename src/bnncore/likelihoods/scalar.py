"""What the likelihoods of single real numbers and counts share."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, same_shape
from bnncore.errors import ShapeError
from bnncore.likelihoods.base import Likelihood, Moments
from bnncore.likelihoods.search import ScoredRows
from bnncore.maths.linalg import concat, quiet
from bnncore.maths.pairs import interpolated_mean
from bnncore.maths.special import normal_cdf, safe_sqrt
from bnncore.predictions import marginals
from bnncore.predictions.base import Prediction
from bnncore.predictions.marginals import Marginals, interval
from bnncore.predictions.targets import TargetPrediction
from bnncore.typing import A, Array, HostArray


def _known_log_prob(likelihood: "ScalarLikelihood", outputs: Array, targets: Array) -> Array:
    return likelihood.target_log_prob(outputs, None, targets)


def _pair_covariance(variance: Array, centred: Array) -> Array:
    """The covariance of two outputs, from their variances and those of the centred outputs."""
    xp = backend_of(variance).xp
    # Each centred output is a share of the outputs' difference, and the shares add up to 1.
    of_difference = xp.sum(safe_sqrt(centred), axis=-1) ** 2
    covariance = (xp.sum(variance, axis=-1) - of_difference) / 2
    # Only rounding can put the correlation beyond 1.
    most = safe_sqrt(variance[..., 0]) * safe_sqrt(variance[..., 1])
    return xp.minimum(xp.maximum(covariance, -most), most)


class ScalarLikelihood(Likelihood):
    """A likelihood of single numbers, whose methods give a whole `~bnncore.TargetPrediction`.

    Each target depends on one output or, with `paired_outputs`, on two. In the methods, `mean`
    ``(..., p)`` and `covariance` ``(..., p, p)`` are the Gaussian distribution of those ``p``
    outputs. Where a `covariance` may be None, that means that they are known. The leading axes of
    all arguments broadcast, also those of `y` and `side`. To leave the integrals over the outputs
    to the library, subclass `AveragedLikelihood`. A subclass must be declared with `record`.

    Attributes
    ----------
    discrete
        Whether the targets are counts. `target_tail` must then be smooth in a real `y` from 0 up.
    """

    discrete: ClassVar[bool] = False
    _has_kernel: ClassVar[bool] = False  # whether a backend may need no integral for known outputs

    @property
    def _width(self) -> int:
        """The number of outputs for each target."""
        return 1 + self.paired_outputs

    @property
    def support(self) -> tuple[float, float]:
        """The least and the largest target. The other methods need be right only between them."""
        return 0.0 if self.discrete else -math.inf, math.inf

    def _members(self, marginals: Marginals) -> Marginals:
        """The same distributions, with members that the methods below can take."""
        return marginals

    def _noise(self, means: Array, covariances: Array | None) -> Array:
        """Each target's variance given the outputs, averaged over those."""
        own = Marginals.of(self, means, covariances)
        variances = own.average(self.target_variances(own.means, own.dense_covariances())[0])
        return backend_of(means).xp.reshape(variances, means.shape[1:-1])

    def _interval(self, marginals: Marginals, chance: float) -> Array:
        """The ends ``(2, n)`` of intervals that leave at most `chance` on each side."""
        chances = backend_of(marginals.means).xp.full_like(marginals.means[0, :, 0], chance)
        return marginals.in_runs(interval, chances, cost=2)

    @abstractmethod
    def target_log_prob(self, mean: Array, covariance: Array | None, y: Array) -> Array:
        """Return the log density of each target `y`."""

    @abstractmethod
    def target_tail(self, mean: Array, covariance: Array | None, y: Array, side: Array) -> Array:
        """Return ``P(Y <= y)`` where `side` is -1, and ``P(Y > y)`` where it is 1."""

    def target_bounds(self, mean: Array, covariance: Array, nats: Array) -> tuple[Array, Array]:
        """Return two points, beyond each of which lies a probability below ``3 exp(-nats)``.

        The default is Chebyshev's inequality, which needs a finite variance.
        """
        xp, (centre, deviation) = backend_of(mean).xp, self._centre_and_spread(mean, covariance)
        span = deviation * xp.exp(nats / 2)
        return xp.clip(centre - span, *self.support), xp.clip(centre + span, *self.support)

    def _centre_and_spread(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        within, between = self.target_variances(mean, covariance)
        return self.target_mean(mean, covariance), safe_sqrt(within + between)

    def target_scale(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        """Return the origin and the unit in which to search for a quantile."""
        centre, deviation = self._centre_and_spread(mean, covariance)
        return (0 * centre, 0 * centre + 1) if self.discrete else (centre, deviation)

    @abstractmethod
    def target_mean(self, mean: Array, covariance: Array) -> Array:
        """Return the mean of each target."""

    @abstractmethod
    def target_variances(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        """Return the mean of a target's variance given the outputs, and its mean's variance."""

    def draw_targets(self, outputs: Array, normal: Array) -> Array:
        """Return a target for each row of `outputs` ``(m, p)``, from normals ``(m, 2)``.

        The default inverts `target_tail` at the first normal. A compound law may use both.
        """
        xp, z = backend_of(normal).xp, normal[:, 0]
        ends = interval(Marginals(self, outputs[None, ...], None), normal_cdf(-xp.abs(z)))
        return xp.where(z < 0, ends[0, :], ends[1, :])

    def target_distance(self, outputs: Array, y: Array) -> Array:
        """Return ``E |Y - y|`` for a target at known `outputs`, less any constant."""
        raise NotImplementedError

    def pair_distance(self, first: Array, second: Array) -> Array:
        """Return ``E |Y - Y'|`` for targets at two known outputs, less twice that constant."""
        raise NotImplementedError

    def _quick_spread(self, outputs: Array) -> Array | None:
        """The mean `pair_distance` ``(n,)`` of `outputs` ``(s, n, p)``, if it needs no pairs."""

        def table(points: Array) -> Array:
            return concat(list(marginals.pair_distances(self, points[..., None])), axis=0)

        return None if self.paired_outputs else interpolated_mean(table, outputs[..., 0])

    def has_distances(self) -> bool:
        """Say whether the class has those two optional methods.

        They give the CRPS of a mixture over draws. Without them it is integrated from the tails,
        which is less exact if the mixture has many peaks.
        """
        return type(self).pair_distance is not ScalarLikelihood.pair_distance

    def tail_power(self) -> float:
        """Return the power of `y` by which a tail falls. Moments exist below this order."""
        return math.inf

    def check_values(self, call: Call[A], name: str, targets: A) -> A:
        """Return the finite `targets`. Refuse those outside the `support`, or that are no count."""
        low, high = self.support
        if self.discrete:
            whole = (targets >= 0) & (targets == call.xp.floor(targets))
            targets = call.require(name, targets, whole, "counts (whole numbers from 0 up)")
        if low > (0 if self.discrete else -math.inf) or high < math.inf:
            inside = (targets >= low) & (targets <= high)
            rule = "at least {0:g}" if high == math.inf else "from {0:g} to {1:g}"
            rule = rule.format(low, high) if call.reads(inside) else ""  # else it is unseen
            targets = call.require(name, targets, inside, rule)
        return targets

    @property
    def is_separable(self) -> bool:
        return not self.paired_outputs

    def _target_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not self.paired_outputs:
            return tuple(shape)
        if len(shape) < 2 or shape[-1] != self._width:
            raise ShapeError(
                f'"{self.name}" needs {("two", "three")[self._width - 2]} outputs for each target, '
                f"on the last axis, but the outputs have shape {tuple(shape)}."
            )
        return tuple(shape[:-1])

    def _by_target(self, outputs: Array) -> Array:
        return outputs if self.paired_outputs else outputs[..., None]

    def _summed(self, logs: Array) -> Array:
        return logs if self.paired_outputs else backend_of(logs).xp.sum(logs, axis=-1)

    def _covariance(self, variance: Array, centred: Array | None) -> Array:
        if not self.paired_outputs:
            return variance[..., None, None]
        xp, first, second = backend_of(variance).xp, variance[..., 0], variance[..., 1]
        both = 0 * first if centred is None else _pair_covariance(variance, centred)
        return xp.reshape(xp.stack([first, both, both, second], axis=-1), (*variance.shape, 2))

    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A:
        wanted = self._target_shape(shape)
        targets = same_shape(call.xp, name, call.finite(name, targets), "the outputs", wanted)
        return self.check_values(call, name, targets)

    def log_prob(self, outputs: A, targets: A) -> A:
        ops, wanted = backend_of(outputs), self._target_shape((1, *outputs.shape))[1:]
        y = same_shape(
            ops.xp, "targets", ops.xp.astype(targets, outputs.dtype), "the outputs", wanted
        )
        return cast(
            "A", self._summed(ops.fused(_known_log_prob, self, self._by_target(outputs), y))
        )

    def _centred_classes(self, shape: tuple[int, ...]) -> int | None:
        self._target_shape(shape)
        return self._width if self.paired_outputs else None

    def predict(self, call: Call[A], moments: Moments[A], noise: A | None) -> Prediction[A]:
        plain = super().predict(call, moments, noise)
        self._target_shape(moments.mean.shape)
        means = self._by_target(moments.mean)[None, ...]
        covariances = self._covariance(moments.variance, moments.centred_variance)[None, ...]
        with quiet(means):
            fields = plain.mean, plain.variance, self._noise(means, covariances), plain.covariance
        members = {"member_means": means, "member_covariances": covariances}
        return TargetPrediction(*fields, likelihood=self, **members)  # type: ignore[arg-type]

    def predict_from_draws(self, call: Call[A], draws: A, noise: A | None) -> Prediction[A]:
        plain = super().predict_from_draws(call, draws, noise)
        self._target_shape(draws.shape[1:])
        means = self._by_target(draws)
        fields = plain.mean, plain.variance, self._noise(means, None), None
        return TargetPrediction(*fields, likelihood=self, member_means=means)  # type: ignore[arg-type]

    def _in_units(self, centre: float, unit: float, y: HostArray) -> "ScalarLikelihood":
        """The likelihood for a fit to the targets `y`, which were shifted and then divided."""
        return self

    def _mixture_of_targets(self, draws: A, means: A) -> Prediction[A]:
        """The mixture over `draws` ``(s, n, p)``, whose `mean` is that of the targets' `means`."""
        xp, draws = backend_of(draws).xp, draws if self.paired_outputs else draws[..., 0]
        own = Prediction.from_draws(draws, likelihood=self, check=False)
        return replace(own, mean=xp.mean(means, axis=0), variance=xp.var(means, axis=0))

    def _scores(self, mean: Array, covariance: Array, targets: Array) -> Array:
        xp, shape = backend_of(mean).xp, covariance.shape[:-2]
        means = xp.broadcast_to(self._by_target(mean), covariance.shape[:-1])
        own = Marginals.of(self, means[None, ...], covariance[None, ...])
        logs = own.in_runs(marginals.log_prob, xp.reshape(xp.broadcast_to(targets, shape), (-1,)))
        return self._summed(xp.reshape(logs, shape))

    def predictive_log_prob(self, mean: Array, variance: Array, targets: Array) -> Array:
        return self._scores(mean, self._covariance(variance, None), targets)

    def _validation_log_prob(self, rows: ScoredRows) -> Array:
        plain = rows.variance if rows.plain_variance is None else rows.plain_variance
        covariance = self._covariance(plain, rows.variance)
        return self._scores(rows.outputs, covariance, rows.targets)
