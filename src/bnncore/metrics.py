"""Scores that tell whether a predictive distribution is any good.

The class metrics take a `ClassPrediction`, or probabilities: ``(n, ..., c)`` if each row or
position has one of ``c`` classes, or ``(n,)`` if each row is a yes or a no. Pass ``binary=True`` if
each row has several independent labels.
"""

import math
from typing import Generic, NamedTuple, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_integer
from bnncore.backend.memory import chunks
from bnncore.backend.pickles import stored
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.maths.axes import move_axis, row_weights, sum_by_row, with_axes
from bnncore.maths.linalg import epsilon
from bnncore.maths.softmax import (
    at_labels,
    label_log_probs,
    label_residuals,
    outcomes,
    precise_residuals,
)
from bnncore.maths.special import safe_log
from bnncore.predictions.base import Prediction, read_targets, tail_chance
from bnncore.predictions.classes import ClassPrediction, class_outcome
from bnncore.predictions.labels import (
    IGNORED,
    Scored,
    Scoring,
    read_class_weight,
    read_weight,
)
from bnncore.predictions.targets import TargetPrediction
from bnncore.typing import A, Array, ArrayLike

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


@stored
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


@stored
class Reliability(NamedTuple, Generic[A]):
    """The numbers behind a reliability diagram. An empty bin has 0 for all three.

    Attributes
    ----------
    count
        The weighted number of predictions in each bin of confidence, of shape ``(bins,)``.
    confidence
        The mean probability that they give to their most likely outcome.
    accuracy
        The fraction of them whose most likely outcome is the true one.
    """

    count: A  # type: ignore[assignment]  # it hides the method tuple.count
    confidence: A
    accuracy: A


class _Labelled(NamedTuple):
    """Checked probabilities or their `logs`, with the outcomes on the last axis, and the labels."""

    probs: Array
    logs: Array | None
    scored: Scored
    binary: bool

    @property
    def labels(self) -> Array:
        """Class indices, or shares in the shape of `probs`."""
        return outcomes(self.scored.targets, self.binary)


def _read(
    probs: ArrayLike[A] | Prediction[A],
    labels: ArrayLike[A],
    binary: bool,
    sample_weight: ArrayLike[A] | None,
    class_weight: ArrayLike[A] | None,
    class_axis: int | None,
    ignore_index: int | None,
) -> _Labelled:
    by_class = read_class_weight(class_weight)
    if isinstance(probs, Prediction):
        if not isinstance(probs, ClassPrediction):
            raise InvalidValueError("This score needs a prediction of classes.")
        ignored = probs.ignore_index if ignore_index is None else ignore_index
        scoring, shape = Scoring(probs.class_axis, ignored, by_class), probs.mean.shape
        if class_axis is not None and Scoring(class_axis).axis(shape) != scoring.axis(shape):
            raise InvalidValueError(
                f"class_axis is {class_axis}, but this prediction was made with "
                f"{probs.class_axis}. Give class_axis to the fit."
            )
        logs, scored = probs._scored(scoring, "labels", labels, sample_weight)
        return _Labelled(backend_of(logs).xp.exp(logs), logs, scored, probs.binary)
    scoring = Scoring(
        -1 if class_axis is None else class_axis,
        IGNORED if ignore_index is None else ignore_index,
        by_class,
    )
    call, (probs, labels, weight) = accept(probs=probs, labels=labels, sample_weight=sample_weight)
    if probs.ndim == 0 or probs.shape[0] == 0:
        raise ShapeError(f"probs needs at least one row, but has shape {tuple(probs.shape)}.")
    shape, valid = tuple(probs.shape), (probs >= 0) & (probs <= 1 + 1e-6)
    probs = call.require("probs", probs, valid, "from 0 to 1 (not logits)")
    probs = move_axis(probs, scoring.axis(shape), -1)
    binary = binary or probs.ndim == 1 or probs.shape[-1] == 1
    probs = outcomes(probs, binary)
    total = call.xp.sum(probs, axis=-1)
    rule = "1 (pass binary=True for independent labels"
    rule += ", or the classes' place as class_axis)" if len(shape) > 2 else ")"
    call.require("Each row sum of probs", total, call.xp.abs(total - 1) < 0.01, rule)
    scored = scoring.read(call, "labels", labels, weight, shape, class_outcome(binary))
    return _Labelled(probs, None, scored, binary)


def _mean(scores: Array, scored: Scored, per_position: bool) -> Array:
    """The weighted mean of the rows' summed `scores` ``(n, ...)``, or of the single scores."""
    call, _ = accept(like=scores)
    xp = call.xp
    if scored.weight is None:
        return xp.mean(scores if per_position else sum_by_row(scores))
    weights = scored.weighted(xp.ones_like(scores)) if per_position else row_weights(scored.weight)
    total = xp.sum(weights)
    total = call.require("The labels' total weight", total, total > 0, "above 0 (all are ignored)")
    return xp.sum(scored.weighted(scores)) / total


def _weighted_mean(scores: A, sample_weight: ArrayLike[A] | None) -> A:
    """The mean of a regression's `scores`, which are by row or in the targets' shape."""
    call, (weight,) = accept(sample_weight=sample_weight, like=scores)
    own = None if weight is None else read_weight(call, weight, with_axes(scores, 2).shape, True)
    return cast("A", _mean(scores, Scored(scores, own), True))


def log_loss(
    probs: ArrayLike[A] | Prediction[A],
    labels: ArrayLike[A],
    *,
    binary: bool = False,
    sample_weight: ArrayLike[A] | None = None,
    class_weight: ArrayLike[A] | None = None,
    class_axis: int | None = None,
    ignore_index: int | None = None,
    per_position: bool = False,
) -> A:
    """Compute the mean negative log-probability of a row.

    Parameters
    ----------
    probs
        Any `Prediction`, or probabilities of shape ``(n, ..., c)`` or ``(n,)``.
    labels
        The true classes of shape ``(n, ...)``, or labels from 0 to 1 in the shape of `probs`. For
        the prediction of a regression, these are the targets.
    binary
        Whether the ``c`` columns are independent yes-or-no labels, and not classes.
    sample_weight, class_weight
        Weights by row or by position, and by class, as in ``fit_laplace``. The mean is divided by
        the rows' weights, and a row weighs the mean of those of its weights that are above 0.
    class_axis, ignore_index
        The axis of the classes, and the label that marks padding. The defaults are those of the
        prediction's fit, and otherwise -1 and -100.
    per_position
        Average over the labels that count, as a language model's own loss does. The default sums
        over each row's labels.

    Returns
    -------
    The loss in nats, as one number. Lower is better.

    Examples
    --------
    >>> round(float(log_loss([[0.5, 0.5], [0.5, 0.5]], [0, 1])), 4)
    0.6931
    >>> round(float(log_loss([[[0.5, 0.5], [0.9, 0.1]]], [[0, -100]])), 4)
    0.6931
    """
    if isinstance(probs, Prediction) and not isinstance(probs, ClassPrediction):
        if per_position or any(x is not None for x in (class_weight, class_axis, ignore_index)):
            raise InvalidValueError("Of the options, a regression takes only sample_weight by row.")
        return _weighted_mean(-probs.log_prob(labels), sample_weight)
    own = _read(probs, labels, binary, sample_weight, class_weight, class_axis, ignore_index)
    xp, logs = backend_of(own.probs).xp, own.logs
    if logs is None:
        logs = safe_log(own.probs)
        if own.binary:  # 1 - p has lost a small p
            other = xp.flip(own.probs, axis=-1)
            logs = xp.where(other < 0.25, xp.log1p(-xp.clip(other, max=0.5)), logs)
    return cast(
        "A", _mean(-label_log_probs(own.labels, logs, logs.shape, False), own.scored, per_position)
    )


def brier_score(
    probs: ArrayLike[A] | Prediction[A],
    labels: ArrayLike[A],
    *,
    binary: bool = False,
    sample_weight: ArrayLike[A] | None = None,
    class_weight: ArrayLike[A] | None = None,
    class_axis: int | None = None,
    ignore_index: int | None = None,
    per_position: bool = False,
) -> A:
    """Compute the mean squared error of the probabilities.

    Each row's error is summed over its classes, or over its binary labels.

    Parameters
    ----------
    probs
        A `ClassPrediction`, or probabilities of shape ``(n, ..., c)`` or ``(n,)``.
    labels, binary, sample_weight, class_weight, class_axis, ignore_index, per_position
        As for `log_loss`.

    Returns
    -------
    The score, as one number. Lower is better.

    Examples
    --------
    >>> float(brier_score([[0.75, 0.25]], [0]))
    0.125
    """
    own = _read(probs, labels, binary, sample_weight, class_weight, class_axis, ignore_index)
    residuals = label_residuals if own.logs is None else precise_residuals
    errors = residuals(own.labels, own.probs) ** 2
    errors = errors[..., 1] if own.binary else backend_of(errors).xp.sum(errors, axis=-1)
    return cast("A", _mean(errors, own.scored, per_position))


def reliability(
    probs: ArrayLike[A] | Prediction[A],
    labels: ArrayLike[A],
    *,
    bins: int = 15,
    binary: bool = False,
    sample_weight: ArrayLike[A] | None = None,
    class_weight: ArrayLike[A] | None = None,
    class_axis: int | None = None,
    ignore_index: int | None = None,
) -> Reliability[A]:
    """Compare confidence with accuracy, in bins of the most likely outcome's probability.

    Parameters
    ----------
    probs
        A `ClassPrediction`, or probabilities of shape ``(n, ..., c)`` or ``(n,)``.
    bins
        The number of bins. They are equally wide, and each includes its upper edge.
    labels, binary, sample_weight, class_weight, class_axis, ignore_index
        As for `log_loss`. Each label counts by its weight.

    Returns
    -------
    The count, the mean confidence and the accuracy of each bin.

    Examples
    --------
    >>> reliability([[0.75, 0.25], [0.75, 0.25]], [0, 1], bins=2).accuracy.tolist()
    [0.0, 0.5]
    """
    own = _read(probs, labels, binary, sample_weight, class_weight, class_axis, ignore_index)
    ops, dtype, truth = backend_of(own.probs), own.probs.dtype, own.labels
    xp, device, bins = ops.xp, ops.device(own.probs), check_integer("bins", bins)
    chosen = xp.astype(xp.argmax(own.probs, axis=-1), dtype)
    correct = at_labels(truth, chosen) if truth.ndim > chosen.ndim else truth == chosen
    weight, confidence, correct = (
        xp.reshape(xp.astype(x, dtype), (-1,))
        for x in (own.scored.weighted(xp.ones_like(chosen)), xp.max(own.probs, axis=-1), correct)
    )
    slots, parts = xp.arange(bins, dtype=dtype, device=device)[:, None], []
    lower, upper = slots / bins, (slots + 1) / bins
    inside = xp.clip(confidence, max=1.0)
    for some in chunks(bins, math.prod(chosen.shape), 2**18):  # NumPy sums a last axis well
        member = weight * xp.astype((inside > lower[some, :]) & (inside <= upper[some, :]), dtype)
        terms = member, member * confidence, member * correct
        parts.append(xp.stack([xp.sum(term, axis=1) for term in terms]))
    sums = xp.concat(parts, axis=1)
    count = sums[0, :]
    means = sums[1:, :] / xp.where(count > 0, count, xp.ones_like(count))
    return cast("Reliability[A]", Reliability(count, means[0, :], means[1, :]))


def calibration_error(
    probs: ArrayLike[A] | Prediction[A],
    labels: ArrayLike[A],
    *,
    bins: int = 15,
    binary: bool = False,
    sample_weight: ArrayLike[A] | None = None,
    class_weight: ArrayLike[A] | None = None,
    class_axis: int | None = None,
    ignore_index: int | None = None,
) -> A:
    """Compute the expected calibration error.

    It is the gap between confidence and accuracy in each bin of `reliability`, weighted by the
    bin's count.

    Parameters
    ----------
    probs, labels, bins, binary, sample_weight, class_weight, class_axis, ignore_index
        As for `reliability`.

    Returns
    -------
    One number from 0 to 1. Lower is better.

    Examples
    --------
    >>> float(calibration_error([[0.75, 0.25], [0.75, 0.25]], [0, 1]))
    0.25
    """
    count, confidence, accuracy = reliability(
        probs,
        labels,
        bins=bins,
        binary=binary,
        sample_weight=sample_weight,
        class_weight=class_weight,
        class_axis=class_axis,
        ignore_index=ignore_index,
    )
    gaps = backend_of(count).xp.abs(confidence - accuracy)
    return cast("A", _mean(gaps, Scored(gaps, count), True))


def _require_prediction(metric: str, given: object) -> None:
    if not isinstance(given, Prediction):
        raise InvalidValueError(
            f"{metric} needs a Prediction, not {type(given).__name__}. Prediction.from_draws "
            "makes one from draws."
        )


def interval_coverage(
    prediction: Prediction[A],
    targets: ArrayLike[A],
    *,
    level: float = 0.95,
    fractional: bool = False,
    sample_weight: ArrayLike[A] | None = None,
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
        the expected coverage of the randomised probability integral transform. It treats a point
        mass, as at 0 or at a bound, in the same way.
    sample_weight
        Weights by row, by position, or in the targets' shape.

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
    _require_prediction("interval_coverage", prediction)
    lower, upper = prediction.interval(level)
    call, values = read_targets(prediction, "targets", targets)
    xp = call.xp
    inside = xp.astype((lower <= values) & (values <= upper), lower.dtype)
    if prediction.discrete:
        values = call.require(
            "targets", values, (values >= 0) & (values == xp.floor(values)), "counts"
        )
    if fractional and isinstance(prediction, TargetPrediction):
        step = 1.0 if prediction.discrete else epsilon(values) * xp.abs(values) + 1e-30
        before, after = prediction.cdf(values - step), prediction.cdf(values)
        tail = tail_chance(level)
        held = xp.clip(after, tail, 1 - tail) - xp.clip(before, tail, 1 - tail)
        at_end = ((values == lower) | (values == upper)) & (after > before)
        inside = xp.where(
            at_end, held / xp.where(at_end, after - before, xp.ones_like(held)), inside
        )
    return _weighted_mean(inside, sample_weight)


def crps(
    prediction: Prediction[A], targets: ArrayLike[A], *, sample_weight: ArrayLike[A] | None = None
) -> A:
    """Compute the mean continuous ranked probability score of the targets.

    A target's score is the integral of ``(F(x) - [x >= y])^2``, for its predictive distribution
    function ``F``. It is the absolute error of a prediction that has no spread.

    Parameters
    ----------
    prediction
        The prediction of real values or of counts.
    targets
        The true values, in the shape ``prediction.target_shape``.
    sample_weight
        Weights by row, by position, or in the targets' shape.

    Returns
    -------
    The mean over all rows and outputs, in the targets' units. Lower is better.

    Examples
    --------
    >>> import numpy as np
    >>> round(float(crps(Prediction(np.zeros(1), np.ones(1), np.zeros(())), [0.0])), 4)
    0.2337
    """
    _require_prediction("crps", prediction)
    return _weighted_mean(prediction.crps(targets), sample_weight)


def entropy_parts(prediction: Prediction[A], *, per_position: bool = False) -> Entropy[A]:
    """Split each row's entropy into the data's part and the model's.

    Parameters
    ----------
    prediction
        Class probabilities by Monte Carlo, as ``predict`` gives with ``samples=`` and ``rng=``.
    per_position
        Give each token or pixel its own values. The default sums over all of a row's positions,
        with any padding.

    Returns
    -------
    The total entropy and its two parts in nats, each of shape ``(n,)`` or that of the labels.
    """
    if not isinstance(prediction, ClassPrediction) or prediction.data_entropy is None:
        raise InvalidValueError(
            "entropy_parts needs class probabilities by Monte Carlo: predict with samples= "
            "and rng=."
        )
    total, data = prediction.entropy, prediction.data_entropy
    if not per_position:
        total, data = sum_by_row(total), sum_by_row(data)
    return Entropy(total, data, total - data)
