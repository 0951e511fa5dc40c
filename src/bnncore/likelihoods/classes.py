"""Predictive distributions of classes: one of several (softmax), or each for itself (sigmoid)."""

import math

from bnncore.arrays.inputs import Call, accept, same_shape
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.likelihoods.prediction import Prediction, sum_by_row
from bnncore.maths.special import log_mean_exp, log_sigmoid, log_softmax
from bnncore.typing import A, Array, ArrayLike

_MASKED = 500.0  # nats below the likeliest class; masks are -1e4 and lower


def require_classes(shape: tuple[int, ...]) -> int:
    """The number of classes in outputs of this shape, which must be at least two."""
    if len(shape) < 2 or shape[-1] < 2:
        raise ShapeError(
            f"Classification needs two or more logits per row, but the outputs have shape "
            f'{tuple(shape)}. For one logit, use likelihood="binary".'
        )
    return shape[-1]


def indicators(call: Call[A], name: str, labels: A, shape: tuple[int, ...], binary: bool) -> A:
    """Check labels against outputs of that shape, and give them as weights in that shape."""
    xp = call.xp
    if binary:
        labels = same_shape(xp, name, labels, "the outputs", shape)
        return call.require(name, labels, (labels >= 0) & (labels <= 1), "from 0 to 1")
    classes = require_classes(shape)
    if tuple(labels.shape) == tuple(shape):
        labels = call.non_negative(name, labels)
        total = xp.sum(labels, axis=-1, keepdims=True)
        rule = "1 (or give class indices)"
        return labels / call.require(
            f"Each row sum of {name}", total, xp.abs(total - 1) < 0.01, rule
        )
    labels = same_shape(xp, name, labels, "the outputs", shape[:-1])
    valid = (labels >= 0) & (labels < classes) & (labels == xp.floor(labels))
    labels = call.require(name, labels, valid, f"class labels in the range 0 to {classes - 1}")
    index = xp.arange(classes, dtype=labels.dtype, device=call.ops.device(labels))
    # The last term carries on the NaN that stands for a bad label under a tracer.
    return xp.astype(labels[..., None] == index, labels.dtype) + 0 * labels[..., None]


def outcome_log_probs(logits: A, binary: bool) -> A:
    """Log-probabilities on the last axis. Binary logits gain an axis for no and yes."""
    if binary:
        return backend_of(logits).xp.stack([log_sigmoid(-logits), log_sigmoid(logits)], axis=-1)
    return log_softmax(logits)


def outcomes(weights: A, binary: bool) -> A:
    """Indicators or probabilities, laid out as `outcome_log_probs` is."""
    return backend_of(weights).xp.stack([1 - weights, weights], axis=-1) if binary else weights


def expected_log(weights: Array, log_probs: A) -> A:
    """``sum(weights * log_probs)`` over the last axis, where ``0 log 0`` is 0."""
    xp = backend_of(log_probs).xp
    return xp.sum(weights * xp.where(weights == 0, xp.zeros_like(log_probs), log_probs), axis=-1)


def entropy(log_probs: A) -> A:
    """The entropy, in nats, of the distributions on the last axis."""
    return -expected_log(backend_of(log_probs).xp.exp(log_probs), log_probs)


def probit_log_probs(mean: Array, variance: Array, binary: bool) -> Array:
    """MacKay's (1992) probit approximation: each logit shrinks with its own variance."""
    return outcome_log_probs(mean / backend_of(mean).xp.sqrt(1 + (math.pi / 8) * variance), binary)


def class_shares(logits: Array) -> Array:
    """Each logit's share in their mean. All are equal, but a masked class has none."""
    xp = backend_of(logits).xp
    possible = xp.astype(xp.max(logits, axis=-1, keepdims=True) - logits < _MASKED, logits.dtype)
    return possible / xp.sum(possible, axis=-1, keepdims=True)


def centred_probit_log_probs(mean: Array, variance: Array) -> Array:
    """Apply the probit approximation to the logits less their mean.

    Like softmax, it ignores any shift of all logits.

    Parameters
    ----------
    mean, variance
        The logits' means, and the variances of the centred logits, ``(..., c)``.

    Returns
    -------
    The classes' log-probabilities, ``(..., c)``.
    """
    xp = backend_of(mean).xp
    mean = mean - xp.max(mean, axis=-1, keepdims=True)
    centre = xp.sum(class_shares(mean) * mean, axis=-1, keepdims=True)
    return probit_log_probs(mean - centre, variance, False)


def average_draws(logits: Array, binary: bool) -> tuple[Array, Array]:
    """The log of the mean probabilities, and the mean entropy, over draws on the first axis."""
    log_probs = outcome_log_probs(logits, binary)
    return log_mean_exp(log_probs), backend_of(logits).xp.mean(entropy(log_probs), axis=0)


@record(static=("binary", "columns"))
class ClassPrediction(Prediction[A]):
    """Class probabilities. `mean`, `variance`, `interval` and `sample` are those of the logits.

    Attributes
    ----------
    log_probs
        ``(n, c)``; for a binary likelihood ``(n, ..., 2)``, of no and yes.
    data_entropy
        After Monte Carlo, the mean entropy of the draws. Otherwise None.
    """

    log_probs: A = None  # type: ignore[assignment]
    data_entropy: A | None = None
    binary: bool = False

    @property
    def probs(self) -> A:
        """The probability of each class or, for a binary likelihood, of yes. Shaped as `mean`."""
        xp = backend_of(self.log_probs).xp
        return xp.exp(self.log_probs[..., 1] if self.binary else self.log_probs)

    @property
    def target_mean(self) -> A:
        """The mean of a new label's indicators, which is `probs`."""
        return self.probs

    def _members(self) -> tuple[A, A]:
        raise InvalidValueError(
            "cdf, crps and sample_targets are for real values and counts. For classes, use probs, "
            "log_loss or brier_score."
        )

    def log_prob(self, y: ArrayLike[A]) -> A:
        """Compute the log-probability of new labels.

        Parameters
        ----------
        y
            Class indices ``(n, ...)``, or probabilities in the shape of `mean`.

        Returns
        -------
        ``(n,)``: each row is summed over its labels.
        """
        call, (y,) = accept(y=y, like=self.mean)
        weights = outcomes(indicators(call, "y", y, self.mean.shape, self.binary), self.binary)
        return sum_by_row(expected_log(weights, self.log_probs))
