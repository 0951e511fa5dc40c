"""Scores that tell whether a predictive distribution is any good.

The class metrics take a `ClassPrediction`, or probabilities: ``(n, c)`` if each row has one of
``c`` classes, or ``(n,)`` if each row is a yes or a no. Pass ``binary=True`` if each row has
several independent labels.
"""

import math
from typing import Generic, NamedTuple

from bnncore.arrays.inputs import accept, check_integer
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.likelihoods.classes import ClassPrediction, entropy, expected_log, indicators, outcomes
from bnncore.likelihoods.prediction import Prediction, read_targets, sum_by_row, tail_chance
from bnncore.typing import A, ArrayLike

__all__ = [
    "Entropy",
    "Reliability",
    "brier_score",
    "calibration_error",
    "crps",
    "entropy_parts",
    "interval_coverage",
    "log_loss",
    "reliability",
]


class Entropy(NamedTuple, Generic[A]):
    """Each row's predictive entropy in nats, and its two parts.

    Attributes
    ----------
    total
        The entropy of the prediction, of shape ``(n,)``. It is ``data + model``.
    data
        The mean entropy of the single draws, which more training data would not remove.
    model
        The mutual information between the label and the weights.
    """

    total: A
    data: A
    model: A


class Reliability(NamedTuple, Generic[A]):
    """The numbers behind a reliability diagram. An empty bin has 0 for all three.

    Attributes
    ----------
    count
        The number of predictions in each bin of confidence, of shape ``(bins,)``.
    confidence
        The mean probability that they give to their most likely outcome.
    accuracy
        The fraction of them whose most likely outcome is the true one.
    """

    count: A  # type: ignore[assignment]  # it hides the method tuple.count
    confidence: A
    accuracy: A


def _read_outcomes(
    probs: ArrayLike[A] | Prediction[A], labels: ArrayLike[A], binary: bool
) -> tuple[A, A, bool]:
    """The checked probabilities and labels, with the outcomes on the last axis, and `binary`."""
    if isinstance(probs, Prediction):
        if not isinstance(probs, ClassPrediction):
            raise InvalidValueError("This score needs a prediction of classes.")
        binary, probs = probs.binary, probs.probs
    call, (probs, labels) = accept(probs=probs, labels=labels)
    if probs.ndim == 0 or probs.shape[0] == 0:
        raise ShapeError(f"probs needs at least one row, but has shape {tuple(probs.shape)}.")
    binary = binary or probs.ndim == 1 or probs.shape[-1] == 1
    valid = (probs >= 0) & (probs <= 1 + 1e-6)
    probs = call.require("probs", probs, valid, "from 0 to 1 (not logits)")
    probs = outcomes(probs, binary)
    total = call.xp.sum(probs, axis=-1)
    rule = "1 (pass binary=True for independent labels)"
    call.require("Each row sum of probs", total, call.xp.abs(total - 1) < 0.01, rule)
    shape = probs.shape[:-1] if binary else probs.shape
    truth = outcomes(indicators(call, "labels", labels, shape, binary), binary)
    return probs, truth, binary


def log_loss(
    probs: ArrayLike[A] | Prediction[A], labels: ArrayLike[A], *, binary: bool = False
) -> A:
    """Compute the mean negative log-probability of a row.

    Parameters
    ----------
    probs
        Any `Prediction`, or probabilities of shape ``(n, c)`` or ``(n,)``.
    labels
        The true classes of shape ``(n,)``, or labels from 0 to 1 in the shape of `probs`. For the
        prediction of a regression, these are the targets.
    binary
        Whether the ``c`` columns are independent yes-or-no labels, and not classes.

    Returns
    -------
    The loss in nats, as one number. Lower is better.

    Examples
    --------
    >>> round(float(log_loss([[0.5, 0.5], [0.5, 0.5]], [0, 1])), 4)
    0.6931
    """
    if isinstance(probs, Prediction):
        return -backend_of(probs.mean).xp.mean(probs.log_prob(labels))
    probs, labels, _ = _read_outcomes(probs, labels, binary)
    xp = backend_of(probs).xp
    logs = xp.log(xp.where(probs > 0, probs, xp.ones_like(probs)))
    logs = xp.where(probs <= 0, xp.full_like(probs, -math.inf), logs)
    return -xp.mean(sum_by_row(expected_log(labels, logs)))


def brier_score(
    probs: ArrayLike[A] | Prediction[A], labels: ArrayLike[A], *, binary: bool = False
) -> A:
    """Compute the mean squared error of the probabilities.

    Each row's error is summed over its classes, or over its binary labels.

    Parameters
    ----------
    probs
        A `ClassPrediction`, or probabilities of shape ``(n, c)`` or ``(n,)``.
    labels
        The true classes of shape ``(n,)``, or labels from 0 to 1 in the shape of `probs`.
    binary
        Whether the ``c`` columns are independent yes-or-no labels, and not classes.

    Returns
    -------
    The score, as one number. Lower is better.

    Examples
    --------
    >>> float(brier_score([[0.75, 0.25]], [0]))
    0.125
    """
    probs, labels, binary = _read_outcomes(probs, labels, binary)
    errors = (probs - labels) ** 2
    return backend_of(probs).xp.mean(sum_by_row(errors[..., 1] if binary else errors))


def reliability(
    probs: ArrayLike[A] | Prediction[A],
    labels: ArrayLike[A],
    *,
    bins: int = 15,
    binary: bool = False,
) -> Reliability[A]:
    """Compare confidence with accuracy, in bins of the most likely outcome's probability.

    Parameters
    ----------
    probs
        A `ClassPrediction`, or probabilities of shape ``(n, c)`` or ``(n,)``.
    labels
        The true classes of shape ``(n,)``, or labels from 0 to 1 in the shape of `probs`.
    bins
        The number of bins. They are equally wide, and each includes its upper edge.
    binary
        Whether the ``c`` columns are independent yes-or-no labels, and not classes.

    Returns
    -------
    The count, the mean confidence and the accuracy of each bin.

    Examples
    --------
    >>> reliability([[0.75, 0.25], [0.75, 0.25]], [0, 1], bins=2).accuracy.tolist()
    [0.0, 0.5]
    """
    probs, labels, _ = _read_outcomes(probs, labels, binary)
    ops = backend_of(probs)
    xp, device, bins = ops.xp, ops.device(probs), check_integer("bins", bins)
    # array-api-extra's one_hot reads x.device, which the arrays of some libraries lack.
    chosen = xp.argmax(probs, axis=-1)[..., None] == xp.arange(probs.shape[-1], device=device)
    confidence = xp.reshape(xp.max(probs, axis=-1), (-1, 1))
    correct = xp.reshape(xp.sum(labels * xp.astype(chosen, labels.dtype), axis=-1), (-1, 1))
    edges = xp.arange(1, bins, dtype=probs.dtype, device=device) / bins
    index = xp.sum(xp.astype(confidence > edges, probs.dtype), axis=1, keepdims=True)
    member = xp.astype(index == xp.arange(bins, dtype=probs.dtype, device=device), probs.dtype)
    count = xp.sum(member, axis=0)
    divisor = xp.maximum(count, xp.ones_like(count))
    return Reliability(
        count, *(xp.sum(member * x, axis=0) / divisor for x in (confidence, correct))
    )


def calibration_error(
    probs: ArrayLike[A] | Prediction[A],
    labels: ArrayLike[A],
    *,
    bins: int = 15,
    binary: bool = False,
) -> A:
    """Compute the expected calibration error.

    It is the gap between confidence and accuracy in each bin of `reliability`, weighted by the
    bin's count.

    Parameters
    ----------
    probs
        A `ClassPrediction`, or probabilities of shape ``(n, c)`` or ``(n,)``.
    labels
        The true classes of shape ``(n,)``, or labels from 0 to 1 in the shape of `probs`.
    bins
        The number of bins. They are equally wide, and each includes its upper edge.
    binary
        Whether the ``c`` columns are independent yes-or-no labels, and not classes.

    Returns
    -------
    One number from 0 to 1. Lower is better.

    Examples
    --------
    >>> float(calibration_error([[0.75, 0.25], [0.75, 0.25]], [0, 1]))
    0.25
    """
    count, confidence, accuracy = reliability(probs, labels, bins=bins, binary=binary)
    xp = backend_of(count).xp
    return xp.sum(count * xp.abs(confidence - accuracy)) / xp.sum(count)


def interval_coverage(
    prediction: Prediction[A],
    targets: ArrayLike[A],
    *,
    level: float = 0.95,
    fractional: bool = False,
) -> A:
    """Compute the fraction of the targets that lie in the prediction's central interval.

    Parameters
    ----------
    prediction
        The prediction of a regression.
    targets
        The true values, in the shape ``prediction.target_shape``.
    level
        The probability that the interval claims to hold.
    fractional
        An interval of counts holds more than `level`, since it includes its ends. With True, a
        count at an end is covered only by the share of its probability that `level` needs. That is
        the expected coverage of the randomised probability integral transform. It changes nothing
        for real values.

    Returns
    -------
    One number from 0 to 1, which is near `level` for a calibrated model. For counts it is
    higher, unless `fractional`.

    Examples
    --------
    >>> from bnncore import Prediction
    >>> prediction = Prediction.from_draws([[-1.0, -1.0], [1.0, 1.0]])
    >>> float(interval_coverage(prediction, [0.5, 10.0]))
    0.5
    """
    lower, upper = prediction.interval(level)
    call, values = read_targets(prediction, "targets", targets)
    xp = call.xp
    inside = xp.astype((lower <= values) & (values <= upper), lower.dtype)
    if prediction.discrete:
        values = call.require(
            "targets", values, (values >= 0) & (values == xp.floor(values)), "counts"
        )
    if prediction.discrete and fractional:
        tail, before, after = tail_chance(level), prediction.cdf(values - 1), prediction.cdf(values)
        held = xp.clip(after, tail, 1 - tail) - xp.clip(before, tail, 1 - tail)
        at_end = ((values == lower) | (values == upper)) & (after > before)
        inside = xp.where(
            at_end, held / xp.where(at_end, after - before, xp.ones_like(held)), inside
        )
    share: A = xp.mean(inside)
    return share


def crps(prediction: Prediction[A], targets: ArrayLike[A]) -> A:
    """Compute the mean continuous ranked probability score of the targets.

    A target's score is the integral of ``(F(x) - [x >= y])^2``, for its predictive distribution
    function ``F``. It is the absolute error of a prediction that has no spread.

    Parameters
    ----------
    prediction
        The prediction of real values or of counts.
    targets
        The true values, in the shape ``prediction.target_shape``.

    Returns
    -------
    The mean over all rows and outputs, in the targets' units. Lower is better.

    Examples
    --------
    >>> import numpy as np
    >>> round(float(crps(Prediction(np.zeros(1), np.ones(1), np.zeros(())), [0.0])), 4)
    0.2337
    """
    if not isinstance(prediction, Prediction):
        raise InvalidValueError(
            f"crps needs a Prediction, not {type(prediction).__name__}. Prediction.from_draws "
            "makes one from draws."
        )
    return backend_of(prediction.mean).xp.mean(prediction.crps(targets))


def entropy_parts(prediction: Prediction[A]) -> Entropy[A]:
    """Split each row's entropy into the data's part and the model's.

    Parameters
    ----------
    prediction
        Class probabilities by Monte Carlo, as ``predict`` gives with ``samples=`` and ``rng=``.

    Returns
    -------
    The total entropy and its two parts in nats, each of shape ``(n,)``.
    """
    if not isinstance(prediction, ClassPrediction) or prediction.data_entropy is None:
        raise InvalidValueError(
            "entropy_parts needs class probabilities by Monte Carlo: predict with samples= "
            "and rng=."
        )
    total, data = sum_by_row(entropy(prediction.log_probs)), sum_by_row(prediction.data_entropy)
    return Entropy(total, data, total - data)
