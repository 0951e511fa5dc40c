"""From a posterior's factors and some Jacobians to a prediction."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from bnncore.arrays.inputs import Call, check_integer
from bnncore.arrays.memory import capacity, chunks, reserve
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import DirectJacobian, Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.likelihoods.base import Classes, Gaussian, Likelihood
from bnncore.likelihoods.classes import ClassPrediction, average_draws, class_shares
from bnncore.likelihoods.prediction import Prediction, covariance_root, noise_for_rows
from bnncore.maths.linalg import as_matrix, concat, transpose
from bnncore.operators.factor import Factor
from bnncore.posterior.summary import by_block
from bnncore.typing import Array

Jacobians = Mapping[str, Jacobian]


class Outputs(NamedTuple):
    """The Jacobians of `size` outputs, and their `centre` if predictions need one.

    Where they are only some of a set of logits, one more output follows them: the set's mean.
    """

    jacobians: Jacobians
    size: int
    centre: Centre | None

    @classmethod
    def of(cls, jacobians: Jacobians, outputs: Array, classes: int | None) -> "Outputs":
        """From the Jacobians of all `outputs`, to be centred in sets of `classes`."""
        ops, size = backend_of(outputs), math.prod(outputs.shape[1:])
        if not classes:
            return cls(jacobians, size, None)
        # No mask can have cut a direct layer's output off from what all logits share.
        if any(isinstance(jacobian, DirectJacobian) for jacobian in jacobians.values()):
            return cls(jacobians, size, Centre(classes))
        shares = ops.xp.reshape(ops.fused(class_shares, outputs), (outputs.shape[0], size))
        return cls(jacobians, size, Centre(classes, shares))

    def rows(self, rows: slice) -> "Outputs":
        jacobians = {name: jacobian.rows(rows) for name, jacobian in self.jacobians.items()}
        return Outputs(jacobians, self.size, self.centre and self.centre.rows(rows))


def variances(factors: Sequence[Factor], runs: Iterable[Outputs]) -> Array:
    """The marginal variances ``(n, c, 1)``; with a centre, also those of the centred logits."""
    parts = []
    for jacobians, size, centre in runs:
        pairs = zip(factors, by_block(jacobians, len(factors)), strict=True)
        total: Array = sum(factor.variances_of(jacobian, centre) for factor, jacobian in pairs)
        parts.append(total[:, :size, :])
    return concat(parts, axis=1)


def joint_covariance(factors: Sequence[Factor], jacobians: Jacobians) -> Array:
    """The covariance between all outputs of all rows, ``(n c, n c)``."""
    total = None
    for factor, jacobian in zip(factors, by_block(jacobians, len(factors)), strict=True):
        for root in factor.roots(jacobian, joint=True):
            total = backend_of(root).gram(transpose(as_matrix(root)), total)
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
    check_integer("samples", samples)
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
    pairs = list(zip(factors, by_block(jacobians, len(factors)), strict=True))
    # Factored blocks keep their roots small; a dense block's are as wide as its parameters.
    widths = [
        max(c, min(f.size, 2**16)) for f, j in pairs if f.sampler(j.rows(slice(0, 0))) is None
    ]
    if widths:
        reserve("One row's covariance of the logits", (c, c), mean, "Leave samples out", 0)
    # Draws take many elementwise passes, which are quicker on arrays that stay in the cache.
    runs, results = list(chunks(n, c * max([4 * samples, *widths]))), []
    for rows, stream in zip(runs, ops.streams(rng, len(runs), mean), strict=True):
        part = mean[rows, ...]
        own = [(factor, jacobian.rows(rows)) for factor, jacobian in pairs]
        offsets = _offsets(own, (samples, part.shape[0], c), stream, mean)
        results.append(
            average_draws(part + ops.xp.reshape(offsets, (samples, *part.shape)), binary)
        )
    return concat_draws(results)


def _offsets(
    pairs: Sequence[tuple[Factor, Jacobian]], shape: tuple[int, int, int], rng: Any, like: Array
) -> Array:
    """Draws ``(samples, n, c)`` of each row's outputs about their mean.

    A narrow root takes normals of its own. Wide ones are summed into each row's covariance, whose
    own root costs ``c^3``.
    """
    ops, (samples, n, c), total, covariance = backend_of(like), shape, 0.0, None

    def normal(*shape: int) -> Array:
        nonlocal rng
        rng, stream = ops.streams(rng, 2, like)
        return ops.normal(stream, shape, like)

    def drawn(root: Array) -> Array:
        product = ops.matmul(normal(n, samples, root.shape[2]), transpose(root))
        return ops.xp.permute_dims(product, (1, 0, 2))

    for factor, jacobian in pairs:
        if sampler := factor.sampler(jacobian):
            total = total + sampler(normal(*shape))
            continue
        for root in factor.roots(jacobian, joint=False):
            if root.shape[2] <= c:
                total = total + drawn(root)
            else:
                product = ops.matmul(root, transpose(root))
                covariance = product if covariance is None else covariance + product
    return total if covariance is None else total + drawn(covariance_root(covariance))


def concat_draws(parts: Sequence[tuple[Array, Array]]) -> Draws:
    """Join the results of runs of rows."""
    xp = backend_of(parts[0][0]).xp
    return Draws(*(xp.concat(column, axis=0) for column in zip(*parts, strict=True)))


def prediction(
    call: Call,
    likelihood: Likelihood,
    mean: Array,
    variances: Array,
    covariance: Array | None,
    noise: Array | None,
    draws: Draws | None,
) -> Prediction:
    """Put the moments of the outputs through the likelihood. `variances` is from `variances`."""
    variance = call.xp.reshape(variances[..., 0], mean.shape)
    if isinstance(likelihood, Gaussian):
        if noise is None:
            likelihood.check_outputs(mean.shape[-1] if mean.ndim > 1 else 1)
            return Prediction(mean, variance, likelihood.noise_variance, covariance)
        return Prediction(mean, variance, noise_for_rows(call, noise * 1, mean.shape), covariance)
    assert isinstance(likelihood, Classes)
    if noise is not None:
        raise InvalidValueError(f'noise_variance is for "regression", not "{likelihood.name}".')
    binary, no_noise = likelihood.binary, 0 * likelihood.noise_scale(mean)
    linked = call.xp.reshape(variances[..., -1], mean.shape)
    log_probs, entropy = draws or (likelihood.log_probs(mean, linked), None)
    return ClassPrediction(mean, variance, no_noise, covariance, log_probs, entropy, binary)
