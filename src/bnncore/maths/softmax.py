"""Labels and probabilities of classes: one of several (softmax), or each for itself (sigmoid)."""

import math
from typing import cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, same_shape
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.maths.axes import mean_first
from bnncore.maths.linalg import nan_unless
from bnncore.maths.special import log_mean_exp, log_sigmoid, log_softmax
from bnncore.typing import A, Array

_MASKED = 500.0  # nats below the likeliest class; masks are -1e4 and lower


def require_classes(shape: tuple[int, ...]) -> int:
    """The number of classes in outputs of this shape, which must be at least two."""
    if len(shape) < 2 or shape[-1] < 2:
        raise ShapeError(
            f"Classification needs two or more logits per row, but the outputs have shape "
            f'{tuple(shape)}. For one logit, use likelihood="binary".'
        )
    return shape[-1]


def check_labels(call: Call[A], name: str, labels: A, shape: tuple[int, ...], binary: bool) -> A:
    """Check labels against outputs of that shape: indices ``(...)``, or shares ``(..., c)``."""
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
    rule = f"class labels in the range 0 to {classes - 1}"
    return call.require(name, labels, _are_indices(labels, classes), rule)


def _are_indices(labels: A, classes: int) -> A:
    whole = labels == backend_of(labels).xp.floor(labels)
    return cast("A", (labels >= 0) & (labels < classes) & whole)


def at_labels(values: Array, labels: Array) -> Array:
    """The entries of `values` ``(..., c)`` at the class indices ``(...)``, or NaN at a bad one."""
    ops, (*lead, classes) = backend_of(values), values.shape
    xp, valid = ops.xp, _are_indices(labels, classes)
    starts = xp.reshape(classes * xp.arange(math.prod(lead), device=ops.device(values)), (*lead,))
    index = starts + xp.astype(xp.where(valid, labels, xp.zeros_like(labels)), starts.dtype)
    found = xp.take(xp.reshape(values, (-1,)), xp.reshape(index, (-1,)), axis=0)
    return nan_unless(valid, xp.reshape(found, (*lead,)))


def label_log_probs(labels: Array, log_probs: Array, shape: tuple[int, ...], binary: bool) -> Array:
    """The log-probability of each of the checked `labels` for outputs of this `shape`.

    `log_probs` is laid out as `outcome_log_probs` is, and may have further leading axes.
    """
    if labels.ndim < len(shape):
        return backend_of(labels).fused(at_labels, log_probs, labels)
    return expected_log(outcomes(labels, binary), log_probs)


def label_residuals(labels: Array, probs: Array) -> Array:
    """The indicators of the checked `labels` less the probabilities `probs` ``(..., c)``."""
    if labels.ndim == probs.ndim:
        return labels - probs
    ops = backend_of(probs)
    index = ops.xp.arange(probs.shape[-1], dtype=labels.dtype, device=ops.device(labels))
    valid = _are_indices(labels, probs.shape[-1])[..., None]
    return nan_unless(valid, ops.xp.where(labels[..., None] == index, 1 - probs, -probs))


def precise_residuals(labels: Array, probs: Array) -> Array:
    """`label_residuals` of `probs` that sum to 1. A confident class's follows from the others'."""
    xp, residuals, confident = backend_of(probs).xp, label_residuals(labels, probs), probs > 0.75
    others = xp.where(confident, xp.zeros_like(residuals), residuals)
    return xp.where(confident, -xp.sum(others, axis=-1, keepdims=True), residuals)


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
    """The probit approximation for the logits less their mean, whose `variance` this is."""
    xp = backend_of(mean).xp
    mean = mean - xp.max(mean, axis=-1, keepdims=True)
    centre = xp.sum(class_shares(mean) * mean, axis=-1, keepdims=True)
    return probit_log_probs(mean - centre, variance, False)


def average_draws(logits: Array, binary: bool) -> tuple[Array, Array]:
    """The log of the mean probabilities, and the mean entropy, over draws on the first axis."""
    log_probs = outcome_log_probs(logits, binary)
    # The mean rounds a confident class to 1, and normalising it again restores the difference.
    return log_softmax(log_mean_exp(log_probs)), mean_first(entropy(log_probs))


def probabilities_error() -> InvalidValueError:
    return InvalidValueError(
        "The model's outputs are probabilities, or their logarithms, but the likelihood takes "
        "logits, and would squash them a second time. Leave out the last softmax or sigmoid."
    )


def require_logits(outputs: Array, epsilon: float, squashed: bool) -> None:
    """Refuse outputs ``(..., c)`` that sum to 1, or that their tap knows to be `squashed`."""
    ops = backend_of(outputs)
    if ops.readable(outputs) and outputs.shape[-1] > 1:
        host = ops.to_host(outputs)
        squashed |= host.min() >= 0 and abs(host.sum(axis=-1) - 1).max() <= 4 * epsilon
    if squashed:
        raise probabilities_error()
