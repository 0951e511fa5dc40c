"""Predictive distributions of real-valued outputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Generic, Self

from bnncore.backend import backend_of
from bnncore.backend.inputs import (
    Call,
    accept,
    broadcastable,
    check_integer,
    check_number,
    column_names,
    copy,
    same_shape,
)
from bnncore.backend.memory import reserve
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.maths.axes import mean_first, move_axis, sum_by_row
from bnncore.maths.decompositions import covariance_root
from bnncore.maths.gaussian import log_density
from bnncore.maths.linalg import transpose
from bnncore.maths.mixtures import mixture_crps
from bnncore.maths.special import is_zero, normal_cdf, normal_quantile, safe_sqrt
from bnncore.typing import A, ArrayLike, Rng

if TYPE_CHECKING:
    from bnncore.likelihoods.choice import LikelihoodLike


def noise_for_rows(call: Call[A], noise: A, shape: tuple[int, ...]) -> A:
    """A caller's noise variance, checked and in a form that broadcasts to a prediction's `shape`.

    It may be one number, or one per output, per row or per element.
    """
    noise = copy(call.non_negative("noise_variance", noise))
    if len(shape) == 2 and tuple(noise.shape) == (shape[0],):
        if shape[0] != shape[1]:
            return noise[:, None]
        if shape[0] > 1:
            raise ShapeError(
                "noise_variance is a vector, and the prediction has as many rows as outputs, so "
                "it could be either's. Pass the shape (n, 1) for one per row, or (1, c) for one "
                "per output."
            )
    return broadcastable(call.xp, "noise_variance", noise, "the prediction", shape)


def tail_chance(level: float) -> float:
    """The probability on each side of a central interval."""
    return (1 - check_number("level", level, above=0, below=1)) / 2


@record(static=("columns",))
class Prediction(Generic[A]):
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

    mean: A
    variance: A
    noise_variance: A
    covariance: A | None = None
    columns: tuple[str, ...] | None = field(default=None, kw_only=True)

    @staticmethod
    def from_draws(
        draws: ArrayLike[A] | Sequence[A],
        noise_variance: ArrayLike[A] = 0.0,
        *,
        likelihood: "LikelihoodLike | None" = None,
        class_axis: int = -1,
        check: bool = True,
    ) -> "Prediction[A]":
        """Predict from draws of a model's outputs: of an ensemble, of dropout or of a sampler.

        Parameters
        ----------
        draws
            ``(s, n, ...)``, or a list of arrays ``(n, ...)``. For classes, they are logits.
        noise_variance
            One number, or one per output, per row or per element. Of the likelihoods, only
            ``"regression"`` takes it.
        likelihood
            A name or an object, as for ``fit_laplace``.
        class_axis
            The axis of one draw that the `likelihood` takes for its last.
        check
            False skips the checks that read values.

        Returns
        -------
        The equal mixture of the `likelihood` over the draws. Without one, the Gaussian with their
        mean and unbiased variance.

        Examples
        --------
        >>> Prediction.from_draws([[1.0], [3.0]], noise_variance=0.5).total_variance.tolist()
        [2.5]
        """
        from bnncore.likelihoods.draws import from_draws  # which needs this class

        return from_draws(draws, noise_variance, likelihood, class_axis, check)

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of the targets, which is that of `mean` unless each takes several outputs."""
        return tuple(self.mean.shape)

    @property
    def discrete(self) -> bool:
        """Whether the targets are counts."""
        return False

    @property
    def target_mean(self) -> A:
        """The mean of a new observation."""
        self._require_targets("target_mean")
        return self.mean

    @property
    def total_variance(self) -> A:
        """The variance of a new observation: the model's plus the noise."""
        self._require_targets("total_variance")
        return self.variance + self.noise_variance

    @property
    def probs(self) -> A:
        """The probabilities of the classes. Only a `ClassPrediction` has them."""
        raise AttributeError(
            "Only a prediction of classes has probs, log_probs and entropy: fit with "
            '"classification" or "binary" as the likelihood.'
        )

    @property
    def log_probs(self) -> A:
        """The log-probabilities of the classes. Only a `ClassPrediction` has them."""
        return self.probs

    @property
    def entropy(self) -> A:
        """The entropy of each label. Only a `ClassPrediction` has it."""
        return self.probs

    def interval(self, level: float = 0.95) -> tuple[A, A]:
        """Compute the central interval of a new observation, with the noise.

        Parameters
        ----------
        level
            The probability inside it, between 0 and 1.

        Returns
        -------
        ``(lower, upper)``, each in the targets' shape. For counts they are whole numbers, which
        belong to the interval, and it holds at least `level`.
        """
        self._require_targets("interval")
        deviations = -normal_quantile(tail_chance(level))
        return backend_of(self.mean).speculate(_around_mean, self, deviations)

    def quantile(self, chance: float) -> A:
        """Compute the least value that a new observation stays at or below with some probability.

        Parameters
        ----------
        chance
            That probability, between 0 and 1. 0.5 gives the median.

        Returns
        -------
        The values, in the targets' shape.
        """
        chance = check_number("chance", chance, above=1e-15, below=1)
        return self.interval(abs(1 - 2 * chance) or 1e-300)[chance > 0.5]

    def log_prob(self, y: ArrayLike[A]) -> A:
        """Compute the log density of new observations, with the noise.

        Parameters
        ----------
        y
            The targets, in the shape `target_shape`.

        Returns
        -------
        ``(n,)``: each row is summed over its outputs.
        """
        self._require_targets("log_prob")
        call, y = read_targets(self, "y", y)
        variance = self.total_variance
        nonzero = ~(variance <= 0)  # NaN passes through, as in any arithmetic
        variance = call.require("total_variance", variance, nonzero, "above 0 for a density")
        return sum_by_row(log_density(y - self.mean, variance))

    def cdf(self, y: ArrayLike[A]) -> A:
        """Compute the probability that a new observation is at most `y`.

        Parameters
        ----------
        y
            Finite numbers, in the shape `target_shape`.

        Returns
        -------
        The probabilities, in that shape.
        """
        _, y = read_targets(self, "y", y)
        means, variances = self._members()
        xp, certain = backend_of(y).xp, is_zero(variances)
        smooth = normal_cdf((y - means) / xp.sqrt(variances + xp.astype(certain, y.dtype)))
        return mean_first(xp.where(certain, xp.astype(y >= means, y.dtype), smooth))

    def crps(self, y: ArrayLike[A]) -> A:
        """Compute the continuous ranked probability score of each new observation.

        Parameters
        ----------
        y
            The targets, in the shape `target_shape`.

        Returns
        -------
        The scores, in that shape and in the targets' units. Lower is better.
        """
        return mixture_crps(*self._members(), read_targets(self, "y", y)[1])

    def sample_targets(self, count: int, *, rng: Rng) -> A:
        """Draw new observations, with the noise.

        After ``joint=True``, the targets of one draw share a function. Otherwise each target is
        drawn by itself.

        Parameters
        ----------
        count
            The number of draws.
        rng
            An integer seed, or the backend's generator or key.

        Returns
        -------
        ``(count, *target_shape)``, in the dtype of `mean`.
        """
        ops, members, shape = backend_of(self.mean), self._members(), draw_shape(self, count)
        first, second = ops.streams(rng, 2, self.mean)
        if self.covariance is None:
            mean, variance = choose_members(members, count, first)
        else:
            mean, variance = self.sample(count, rng=first), self.noise_variance
        return mean + safe_sqrt(variance) * ops.normal(second, shape, self.mean)

    def _with_last_axis_at(self, axis: int) -> Self:
        """The prediction for a model that has the last axis of these outputs in another place."""
        ops, shape, covariance = backend_of(self.mean), tuple(self.mean.shape), self.covariance
        xp, noise = ops.xp, self.noise_variance
        if noise.ndim and self.target_shape == shape:
            noise = xp.reshape(noise, (*[1] * (len(shape) - noise.ndim), *noise.shape))
            noise = move_axis(noise, -1, axis)
        if covariance is not None:
            places = xp.reshape(xp.arange(math.prod(shape), device=ops.device(self.mean)), shape)
            order = xp.reshape(move_axis(places, -1, axis), (-1,))
            covariance = xp.take(xp.take(covariance, order, axis=0), order, axis=1)
        mean, variance = move_axis(self.mean, -1, axis), move_axis(self.variance, -1, axis)
        return replace(
            self, mean=mean, variance=variance, noise_variance=noise, covariance=covariance
        )

    def _require_targets(self, what: str) -> None:
        """Refuse `what` was asked for, unless the targets' distribution is known."""

    def _members(self) -> tuple[A, A]:
        """The means and variances ``(members, ...)`` of the Gaussians whose mixture this is."""
        self._require_targets("cdf, crps or sample_targets")
        return self.mean[None, ...], self.total_variance[None, ...]

    def sample(self, count: int, *, rng: Rng) -> A:
        """Draw functions, without the noise. The prediction must be made with ``joint=True``.

        Parameters
        ----------
        count
            The number of draws.
        rng
            An integer seed, or the backend's generator or key.

        Returns
        -------
        ``(count, *mean.shape)``.
        """
        if self.covariance is None:
            raise InvalidValueError(
                "This prediction has no covariance between its rows, so it cannot draw functions. "
                "For a Laplace posterior, predict with joint=True. An estimator has its own "
                "sample_functions(count, rng=...) or sample(count, rng=...). With variational "
                "layers, each run of the model is a draw."
            )
        ops = backend_of(self.mean)
        count, (*stack, size) = check_integer("count", count, 0), self.covariance.shape[:-1]
        reserve("The draws", (count, *stack, size), self.mean, "Draw fewer at a time")
        draws = ops.normal(rng, (*stack, count, size), self.mean)
        if size:
            draws = ops.matmul(draws, transpose(covariance_root(self.covariance)))
        return self.mean + ops.xp.reshape(move_axis(draws, -2, 0), (count, *self.mean.shape))


def _around_mean(prediction: Prediction[A], deviations: float | A) -> tuple[A, A]:
    spread = safe_sqrt(prediction.total_variance)
    half = spread * accept(deviations=deviations, like=spread)[1][0]
    return prediction.mean - half, prediction.mean + half


@record()
class OutputPrediction(Prediction[A]):
    """The distribution of a model's outputs, from a likelihood that does not predict targets.

    It has `mean`, `variance` and `sample`, and refuses what would need the targets' distribution.
    """

    def _require_targets(self, what: str) -> None:
        raise InvalidValueError(
            f"This likelihood gives only the mean and variance of the model's outputs, so there is "
            f"no {what} for the targets. Pass draws of the outputs (joint=True, then sample) "
            "through the likelihood, or give its class a predict method."
        )


def in_layout(
    predict: Callable[[A | None], Prediction[A]], noise: A | None, axes: int, axis: int
) -> Prediction[A]:
    """`predict` with a caller's `noise`, for a model whose outputs have their classes on `axis`.

    `predict` works on outputs that have so many `axes`, with the classes last.
    """
    if axis >= axes - 1:
        return predict(noise)
    if noise is not None and noise.ndim > 1:  # a vector has one entry per class, as in the fit
        noise = backend_of(noise).xp.reshape(noise, (*[1] * (axes - noise.ndim), *noise.shape))
        noise = move_axis(noise, axis, -1)
    return predict(noise)._with_last_axis_at(axis)


def draw_shape(prediction: Prediction, count: int) -> tuple[int, ...]:
    """The shape of so many draws of the targets, if they fit in memory."""
    shape = (check_integer("count", count, 0), *prediction.target_shape)
    reserve("The draws", shape, prediction.mean, "Draw fewer at a time")
    return shape


def choose_members(arrays: Sequence[A], count: int, rng: Rng) -> list[A]:
    """For each entry of `count` draws, take a random member from the arrays' first axis."""
    ops, (members, *shape) = backend_of(arrays[0]), arrays[0].shape
    if members == 1:
        return [ops.xp.broadcast_to(x, (count, *shape)) for x in arrays]
    xp, size = ops.xp, math.prod(shape)
    position = xp.arange(size, device=ops.device(arrays[0]))
    uniform = normal_cdf(ops.normal(rng, (count, size), arrays[0]))
    chosen = xp.astype(xp.clip(xp.floor(uniform * members), max=members - 1.0), position.dtype)
    index = xp.reshape(chosen * size + position, (count * size,))
    flat = (xp.reshape(x, (members * size,)) for x in arrays)
    return [xp.reshape(xp.take(x, index, axis=0), (count, *shape)) for x in flat]


def read_targets(prediction: Prediction[A], name: str, given: ArrayLike[A]) -> tuple[Call[A], A]:
    """Targets, checked and laid out as the prediction's are."""
    call, (y,) = accept(
        like=prediction.mean, check=True, any_rows=type(prediction) is Prediction, **{name: given}
    )
    y = same_shape(call.xp, name, call.finite(name, y), "the prediction", prediction.target_shape)
    found, wanted = column_names(given) or (), prediction.columns or ()
    if found != wanted and sorted(found) == sorted(set(wanted)):
        y = call.xp.stack([y[:, found.index(column)] for column in wanted], axis=1)
    return call, y
