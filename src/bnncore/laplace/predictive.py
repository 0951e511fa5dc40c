"""From a posterior's factors and some Jacobians to a prediction."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bnncore.backend import Array, backend_of
from bnncore.classes import ClassPrediction, average_draws, probit_log_probs
from bnncore.errors import InvalidValueError
from bnncore.inputs import Call, whole
from bnncore.laplace.factors import Factor
from bnncore.laplace.jacobian import Jacobian
from bnncore.laplace.likelihoods import Classes, Gaussian, Likelihood
from bnncore.laplace.summary import by_block
from bnncore.linalg import as_matrix
from bnncore.memory import capacity, chunks, reserve
from bnncore.prediction import Prediction, covariance_root, noise_for_rows

Jacobians = Mapping[str, Jacobian]


def variances(factors: Sequence[Factor], jacobians: Jacobians) -> Array:
    """The marginal variances, ``(n, c)``."""
    pairs = zip(factors, by_block(jacobians, len(factors)), strict=True)
    return sum(factor.variance(jacobian) for factor, jacobian in pairs)


def joint_covariance(factors: Sequence[Factor], jacobians: Jacobians) -> Array:
    """The covariance between all outputs of all rows, ``(n c, n c)``."""
    total = None
    for factor, jacobian in zip(factors, by_block(jacobians, len(factors)), strict=True):
        for root in factor.roots(jacobian, joint=True):
            total = backend_of(root).gram(as_matrix(root).mT, total)
    return total


def reserve_joint(outputs: Array) -> None:
    """Refuse a joint covariance of these outputs that would pass the memory limit."""
    size = math.prod(outputs.shape)
    one_row_fits = math.prod(outputs.shape[1:]) ** 2 <= capacity(outputs)
    advice = "Predict fewer rows, or use joint=False" if one_row_fits else "Use joint=False"
    reserve("The joint covariance", (size, size), outputs, advice, 0)


class Draws(NamedTuple):
    """Class probabilities by Monte Carlo, as `ClassPrediction` holds them."""

    log_probs: Array
    data_entropy: Array


def check_monte_carlo(likelihood: Likelihood, samples: int, rng: Any) -> bool:
    """Check a request for Monte Carlo, and say whether the classes are binary."""
    whole("samples", samples)
    if not isinstance(likelihood, Classes):
        raise InvalidValueError(
            "samples= is for class probabilities. For draws of a regression, predict with "
            "joint=True and call sample."
        )
    if rng is None:
        raise InvalidValueError("samples= needs rng=: an integer seed, a generator or a key.")
    return likelihood.binary


def monte_carlo(
    factors: Sequence[Factor],
    jacobians: Jacobians,
    mean: Array,
    binary: bool,
    samples: int,
    rng: Any,
) -> Draws:
    """Average over logits that are drawn with their full covariance within each row."""
    ops, n, c = backend_of(mean), mean.shape[0], math.prod(mean.shape[1:])
    reserve("One row's covariance of the logits", (c, c), mean, "Leave samples out", 0)
    pairs = list(zip(factors, by_block(jacobians, len(factors)), strict=True))
    # Factored blocks keep their roots small; a dense block's are as wide as its parameters.
    runs = list(chunks(n, c * max(c, samples, *(min(f.size, 2**16) for f in factors))))
    results = []
    for rows, stream in zip(runs, ops.streams(rng, len(runs), mean), strict=True):
        covariance = sum(
            ops.matmul(root, root.mT)
            for factor, jacobian in pairs
            for root in factor.roots(jacobian.rows(rows), joint=False)
        )
        part = mean[rows, ...]
        noise = ops.normal(stream, (part.shape[0], samples, c), mean)
        offsets = ops.xp.permute_dims(ops.matmul(noise, covariance_root(covariance).mT), (1, 0, 2))
        results.append(
            average_draws(part + ops.xp.reshape(offsets, (samples, *part.shape)), binary)
        )
    return concat_draws(results)


def concat_draws(parts: Sequence[tuple[Array, Array]]) -> Draws:
    """Join the results of runs of rows."""
    xp = backend_of(parts[0][0]).xp
    return Draws(*(xp.concat(column, axis=0) for column in zip(*parts, strict=True)))


def prediction(
    call: Call,
    likelihood: Likelihood,
    mean: Array,
    variance: Array,
    covariance: Array | None,
    noise: Array | None,
    draws: Draws | None,
) -> Prediction:
    """Put the moments of the outputs through the likelihood."""
    variance = call.xp.reshape(variance, mean.shape)
    if isinstance(likelihood, Gaussian):
        if noise is None:
            likelihood.check_outputs(mean.shape[-1] if mean.ndim > 1 else 1)
            return Prediction(mean, variance, likelihood.noise_variance, covariance)
        return Prediction(mean, variance, noise_for_rows(call, noise * 1, mean.shape), covariance)
    assert isinstance(likelihood, Classes)
    if noise is not None:
        raise InvalidValueError(f'noise_variance is for "regression", not "{likelihood.name}".')
    binary, no_noise = likelihood.binary, 0 * likelihood.noise_scale(mean)
    log_probs, entropy = draws or (probit_log_probs(mean, variance, binary), None)
    return ClassPrediction(mean, variance, no_noise, covariance, log_probs, entropy, binary)
