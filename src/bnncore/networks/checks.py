"""Tests of the guesses that a tap makes about a model.

A Jacobian for each row exists only if the rows do not affect each other. Factored Jacobians also
assume that every use of a weight was seen, and that each position was given to the right row.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.maths.linalg import transpose
from bnncore.networks.tap import Tap
from bnncore.typing import Array

_COMPARED_OUTPUTS = 4096


def _table(outputs: Array) -> Array:
    """Outputs on the host as ``(rows, columns)``, thinned out if there are very many."""
    flat = backend_of(outputs).to_host(outputs).reshape(outputs.shape[0], -1)
    return flat[:, :: 1 + flat.shape[1] // _COMPARED_OUTPUTS].astype(float)


def require_independent(
    tap: Tap, inputs: Any, outputs: Array, rows: Sequence[int], apart: Array, epsilon: float
) -> bool:
    """Refuse a model whose `outputs` at `rows` differ from `apart`, computed without the others.

    `epsilon` is the precision that the model works in. The result says whether the test could
    have failed, which it cannot if all rows are alike.
    """
    table = _table(outputs)
    host = table.__array_namespace__()  # NumPy, without the wait for its adapter's SciPy
    if not host.isfinite(table).all():
        return False  # the caller reports that, with its cause
    by_column, largest = host.ptp(table, axis=0), host.abs(table).max(axis=0)
    spread = by_column + host.median(host.abs(table - host.median(table)))
    # Measured against the spread, an offset that all outputs share cannot hide a difference.
    rounding = math.sqrt(epsilon) * spread + min(32 * epsilon, 0.03) * largest
    gaps = host.abs(_table(apart) - table[list(rows)])
    if not (gaps <= rounding).all():
        # Another batch size takes other kernels, whose rounding a model can amplify. Batches of
        # the same size tell that from a real dependence.
        if not (host.abs(_table(tap.outputs(inputs)) - table) <= rounding).all():
            raise chance_error()
        row = rows[int(host.argmax((gaps - rounding).max(axis=1)))]
        among_copies = _table(tap.outputs(tap.take(inputs, [row] * len(table))))[row]
        amplified = 0.02 * spread + math.sqrt(epsilon) * host.maximum(largest, 1)
        if not (host.abs(among_copies - table[row]) <= rounding).all() or (gaps > amplified).any():
            raise InvalidValueError(
                "A row's outputs depend on the other rows in its batch, or on its place among "
                f"them, so it has no Jacobian of its own in {tap.parameter_names}. The usual "
                "causes are BatchNorm on the batch's own statistics, dropout with a fixed key, and "
                "a sequence layer that takes the rows for time. Give the model in its form for "
                "inference."
            )
    return bool(by_column.any())


def chance_error() -> InvalidValueError:
    """The refusal of a model that gives two results for one input."""
    return InvalidValueError(
        "The model's outputs depend on chance or on earlier calls, even in eval mode, so it has no "
        "single Jacobian. Switch its randomness off: for example, pass training=self.training to "
        "F.dropout, and call set_sampling(model, False) on Bayesian layers."
    )


def random_weights(directions: Array, draws: Array, least: float) -> Array:
    """Weights ``(n, k)`` that make `directions` ``(n, k, ...)`` alike in size but for `draws`.

    A direction whose entries are all below `least` is lost to underflow, and gets the weight 0.
    """
    xp = backend_of(directions).xp
    size = xp.max(xp.abs(xp.reshape(directions, (*draws.shape, -1))), axis=-1)
    return (draws + xp.sign(draws)) / xp.where(size > least, size, xp.full_like(size, math.inf))


def combine(weights: Array, x: Array) -> Array:
    """The sum of `x` ``(n, k, ...)`` over its second axis under `weights`: ``(n, 1, ...)``."""
    xp = backend_of(x).xp
    weights = xp.reshape(weights, (*weights.shape, *[1] * (x.ndim - 2)))
    return xp.sum(weights * x, axis=1, keepdims=True)


def same_rows(found: Array, wanted: Array, epsilon: float) -> bool:
    """Whether two arrays ``(n, ...)`` agree to rounding, with each row on its own scale."""
    xp = backend_of(found).xp
    gaps, sizes = (
        xp.max(xp.abs(xp.reshape(x, (x.shape[0], -1))), axis=1) for x in (found - wanted, wanted)
    )
    return not bool(xp.any(gaps > math.sqrt(epsilon) * sizes + 4 * epsilon * xp.max(sizes)))


def _terms_norm(jacobian: Jacobian) -> float:
    """The size of the terms in a sum over a Jacobian's rows, and so the scale of its rounding."""
    ops = backend_of(jacobian.like)
    if isinstance(jacobian, FactoredJacobian):
        squares = ops.sum_squares(jacobian.g) * ops.sum_squares(jacobian.a)[:, None, :]
    else:
        squares = ops.sum_squares(jacobian.dense())
    return math.sqrt(float(ops.xp.sum(squares)))


def unexplained(
    jacobians: Mapping[str, Jacobian], gradients: Mapping[str, Array], tolerance: float
) -> list[str]:
    """The names whose gradient ``(d,)`` is not the sum of the rows of its Jacobian ``(n, 1, d)``.

    A gradient that is 0 but for rounding, as that of a bias before a norm, is judged on the scale
    of the others.
    """
    sizes = {name: _terms_norm(jacobian) for name, jacobian in jacobians.items()}
    floor, failed = tolerance**2 * max(sizes.values(), default=0.0), []
    for name, jacobian in jacobians.items():
        ops, gradient = backend_of(jacobian.like), gradients[name]
        ones = ops.xp.ones(
            (*jacobian.shape[:2], 1), dtype=gradient.dtype, device=ops.device(gradient)
        )
        gap = _terms_norm(DenseJacobian(transpose(jacobian.transpose_times(ones)) - gradient))
        if gap > tolerance * (sizes[name] + _terms_norm(DenseJacobian(gradient[None, :]))) + floor:
            failed.append(name)
    return failed


def require_logits(outputs: Array, epsilon: float, squashed: bool) -> None:
    """Refuse a classifier's `outputs` ``(..., c)`` if they are probabilities.

    `squashed` says that the model is known to end in a softmax or a sigmoid.
    """
    ops, summing = backend_of(outputs), False
    if ops.readable(outputs) and outputs.shape[-1] > 1:
        host = ops.to_host(outputs)
        summing = host.min() >= 0 and abs(host.sum(axis=-1) - 1).max() <= 4 * epsilon
    if squashed or summing:
        raise InvalidValueError(
            "The model's outputs are probabilities, but the likelihood takes logits, and would "
            "squash them a second time. Leave out the model's last softmax or sigmoid."
        )
