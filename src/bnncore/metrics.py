"""Scores that tell whether a predictive distribution is any good.

The class metrics take a `ClassPrediction`, or probabilities: ``(n, c)`` with one class a row, or
``(n,)`` for yes against no. Pass ``binary=True`` for several independent labels a row.
"""

import math
from typing import Any, NamedTuple

from bnncore.arrays.inputs import accept, check_integer
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.likelihoods.classes import ClassPrediction, entropy, expected_log, indicators, outcomes
from bnncore.likelihoods.prediction import Prediction, read_targets, sum_by_row
from bnncore.typing import Array

__all__ = [
    "Entropy",
    "Reliability",
    "brier_score",
    "calibration_error",
    "entropy_parts",
    "interval_coverage",
    "log_loss",
    "reliability",
]


class Entropy(NamedTuple):
    """Each row's predictive entropy in nats: ``total = data + model``."""

    total: Array
    data: Array
    model: Array


class Reliability(NamedTuple):
    """For each bin of confidence: its rows' `count`, mean `confidence` and `accuracy`.

    An empty bin has 0 for all three.
    """

    count: Array
    confidence: Array
    accuracy: Array


def _paired(probs: Any, labels: Any, binary: bool) -> tuple[Array, Array, bool]:
    """Probabilities and labels, both with the outcomes on the last axis."""
    if isinstance(probs, ClassPrediction):
        probs, binary = probs.probs, probs.binary
    call, (probs, labels) = accept(probs=probs, labels=labels)
    if probs.ndim == 0 or probs.shape[0] == 0:
        raise ShapeError(f"probs needs at least one row, but has shape {tuple(probs.shape)}.")
    binary = binary or probs.ndim == 1 or probs.shape[-1] == 1
    valid = (probs >= 0) & (probs <= 1 + 1e-6)
    probs = outcomes(call.require("probs", probs, valid, "from 0 to 1 (not logits)"), binary)
    total = call.xp.sum(probs, axis=-1)
    rule = "1 (pass binary=True for independent labels)"
    call.require("Each row sum of probs", total, call.xp.abs(total - 1) < 0.01, rule)
    shape = probs.shape[:-1] if binary else probs.shape
    return probs, outcomes(indicators(call, "labels", labels, shape, binary), binary), binary


def log_loss(probs: Any, labels: Any, *, binary: bool = False) -> Array:
    """The mean negative log-probability of a row. It also takes any `Prediction`.

    >>> round(float(log_loss([[0.5, 0.5], [0.5, 0.5]], [0, 1])), 4)
    0.6931
    """
    if isinstance(probs, Prediction):
        return -backend_of(probs.mean).xp.mean(probs.log_prob(labels))
    probs, labels, _ = _paired(probs, labels, binary)
    xp = backend_of(probs).xp
    logs = xp.log(xp.where(probs > 0, probs, xp.ones_like(probs)))
    logs = xp.where(probs <= 0, xp.full_like(probs, -math.inf), logs)
    return -xp.mean(sum_by_row(expected_log(labels, logs)))


def brier_score(probs: Any, labels: Any, *, binary: bool = False) -> Array:
    """The mean over rows of the squared error, summed over the classes or the binary labels."""
    probs, labels, binary = _paired(probs, labels, binary)
    errors = (probs - labels) ** 2
    return backend_of(probs).xp.mean(sum_by_row(errors[..., 1] if binary else errors))


def reliability(probs: Any, labels: Any, *, bins: int = 15, binary: bool = False) -> Reliability:
    """The numbers of a reliability diagram of the likeliest outcome, in equal bins ``(a, b]``."""
    probs, labels, _ = _paired(probs, labels, binary)
    ops = backend_of(probs)
    xp, device, bins = ops.xp, ops.device(probs), check_integer("bins", bins)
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


def calibration_error(probs: Any, labels: Any, *, bins: int = 15, binary: bool = False) -> Array:
    """The expected calibration error: the gap in `reliability`, weighted by each bin's count."""
    count, confidence, accuracy = reliability(probs, labels, bins=bins, binary=binary)
    xp = backend_of(count).xp
    return xp.sum(count * xp.abs(confidence - accuracy)) / xp.sum(count)


def interval_coverage(prediction: Prediction, targets: Any, *, level: float = 0.95) -> Array:
    """The share of the targets that lie in the prediction's central interval."""
    lower, upper = prediction.interval(level)
    call, targets = read_targets(prediction, "targets", targets)
    return call.xp.mean(call.xp.astype((lower <= targets) & (targets <= upper), lower.dtype))


def entropy_parts(prediction: ClassPrediction) -> Entropy:
    """Split each row's entropy into the data's part and the model's (the mutual information)."""
    if not isinstance(prediction, ClassPrediction) or prediction.data_entropy is None:
        raise InvalidValueError(
            "entropy_parts needs class probabilities by Monte Carlo: predict with samples= "
            "and rng=."
        )
    total, data = sum_by_row(entropy(prediction.log_probs)), sum_by_row(prediction.data_entropy)
    return Entropy(total, data, total - data)
