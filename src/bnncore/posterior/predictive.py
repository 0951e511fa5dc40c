"""The one path from a posterior's factors and some runs to the moments of a prediction."""

import math
from collections.abc import Iterable, Sequence

from bnncore.backend import backend_of
from bnncore.backend.inputs import check_integer
from bnncore.backend.memory import capacity, chunks, reserve
from bnncore.errors import InvalidValueError
from bnncore.factors.base import Factor
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.joined import by_block
from bnncore.likelihoods.base import ONLY_CLASSES, Likelihood, Moments
from bnncore.maths.decompositions import covariance_root
from bnncore.maths.layout import Layout
from bnncore.maths.linalg import add_up, as_matrix, average, concat, reshape, transpose
from bnncore.posterior.run import Jacobians, Outputs, Run
from bnncore.typing import Array, Rng

Pairs = Sequence[tuple[Factor, Jacobian]]


def moments(
    likelihood: Likelihood,
    layout: Layout,
    sets: Sequence[Sequence[Factor]],
    runs: Iterable[Run],
    joint: bool = False,
    samples: int | None = None,
    rng: Rng = None,
    temperature: float = 1.0,
) -> Moments:
    """The moments of all runs' outputs, under the mean covariance of some `sets` of factors.

    With `joint`, there must be only one run, and with `samples` only one set, whose draws of the
    logits are divided by the `temperature`.
    """
    covariance = None
    if samples is not None:
        _check_samples(likelihood, samples, rng)

    def paired(factors: Sequence[Factor], jacobians: Jacobians) -> Pairs:
        return list(zip(factors, by_block(layout, jacobians), strict=True))

    means, spreads, averages = [], [], []
    for run in runs:
        ops = backend_of(run.outputs)
        means.append(reshape(run.outputs, run.shape))
        if joint:
            _reserve_joint(means[-1])
        classes = likelihood._centred_classes(run.outputs.shape) if samples is None else None
        whole = run.whole(classes) if joint or samples is not None else None
        parts = [whole] if whole else run.in_parts(classes)
        found = [ops.speculate(_variances, sets, some, layout=layout) for some in parts]
        spreads.append([reshape(x, run.shape) for x in _concat_columns(found, axis=1)])
        if whole and joint:
            covariance = average([_joint_covariance(paired(own, whole.jacobians)) for own in sets])
        if whole and samples is not None:
            rng, stream = ops.streams(rng, 2, run.outputs)
            pairs = paired(sets[0], whole.jacobians)
            averages.append(_monte_carlo(likelihood, pairs, run, samples, stream, temperature))
    joined = _concat_columns(spreads)
    # This concat copies, so that the caller may go on to change their outputs.
    mean = ops.xp.concat(means, axis=0)
    return Moments(mean, joined[0], joined[-1], covariance, _concat_columns(averages) or None)


def _variances(sets: Sequence[Sequence[Factor]], outputs: Outputs, layout: Layout) -> list[Array]:
    """The variances ``(n, c)`` of the outputs and, if they have a centre, of the centred ones."""
    blocks = by_block(layout, outputs.jacobians)
    pairs = (zip(factors, blocks, strict=True) for factors in sets)
    total = average([add_up([x.variances(f, outputs.centre) for f, x in own]) for own in pairs])
    return [total[:, : outputs.size, k] for k in range(total.shape[-1])]


def _concat_columns(rows: Sequence[Sequence[Array]], axis: int = 0) -> tuple[Array, ...]:
    return tuple(concat(column, axis) for column in zip(*rows, strict=True))


def _joint_covariance(pairs: Pairs) -> Array:
    """The covariance between all outputs of all rows, ``(n c, n c)``."""
    total = None
    for factor, jacobian in pairs:
        for root in jacobian.roots(factor, joint=True):
            total = backend_of(root).gram(transpose(as_matrix(root)), total)
    assert total is not None
    return total


def _reserve_joint(outputs: Array) -> None:
    """Refuse a joint covariance of these outputs that would pass the memory limit."""
    size = math.prod(outputs.shape)
    one_row_fits = math.prod(outputs.shape[1:]) ** 2 <= capacity(outputs)
    advice = "Predict fewer rows, or use joint=False" if one_row_fits else "Use joint=False"
    reserve("The joint covariance", (size, size), outputs, advice, 0)


def _check_samples(likelihood: Likelihood, samples: int, rng: Rng) -> None:
    check_integer("samples", samples)
    if not likelihood.takes_logits:
        raise InvalidValueError(ONLY_CLASSES)
    if rng is None:
        raise InvalidValueError("samples= needs rng=: an integer seed, a generator or a key.")


def _monte_carlo(
    likelihood: Likelihood, pairs: Pairs, run: Run, samples: int, rng: Rng, temperature: float
) -> list[Array]:
    """Average over outputs that are drawn with their full covariance within each row."""
    mean = run.outputs
    ops, n, c = backend_of(mean), mean.shape[0], math.prod(mean.shape[1:])
    # Factored blocks keep their roots small; a dense block's are as wide as its parameters.
    widths = [
        factor.draw_size
        for factor, jacobian in pairs
        if jacobian.rows(slice(0, 0)).sampler(factor) is None
    ]
    if any(width >= c for width in widths):
        reserve("One row's covariance of the logits", (c, c), mean, "Leave samples out", 0)
    reserve("One row's draws of the logits", (samples, c), mean, "Use fewer samples")

    # Draws take many elementwise passes, which are quicker on arrays that stay in the cache.
    def cut(widths: Iterable[int]) -> list[slice]:
        return list(chunks(n, c * max([4 * samples, *(min(x, max(c, 2**16)) for x in widths)])))

    slices, results = cut(widths), []
    if len(slices) > 2:  # one row shows how wide the roots really are
        firsts = ((factor, own.rows(slice(1))) for factor, own in pairs)
        roots = (own.roots(factor, False) for factor, own in firsts if not own.sampler(factor))
        slices = cut(root.shape[2] for each in roots for root in each)
    for rows, stream in zip(slices, ops.streams(rng, len(slices), mean), strict=True):
        part = mean[rows, ...]
        own = [(factor, jacobian.rows(rows)) for factor, jacobian in pairs]
        offsets = _offsets(own, (samples, part.shape[0], c), stream, mean)
        draws = part + reshape(offsets, (samples, *part.shape))
        results.append(
            likelihood._average_draws(draws if temperature == 1 else draws / temperature)
        )
    # An average has the outputs' leading axes, and then either fewer axes or more.
    return [
        reshape(x, (*run.shape, *x.shape[mean.ndim :]) if x.ndim >= mean.ndim else run.shape[:-1])
        for x in _concat_columns(results)
    ]


def _offsets(pairs: Pairs, shape: tuple[int, int, int], rng: Rng, like: Array) -> Array:
    """Draws ``(samples, n, c)`` of each row's outputs about their mean.

    A narrow root takes normals of its own. Wide ones are summed into each row's covariance, whose
    own root costs ``c^3``.
    """
    ops, (samples, n, c), total, covariance = backend_of(like), shape, None, None

    def normal(*shape: int) -> Array:
        nonlocal rng
        rng, stream = ops.streams(rng, 2, like)
        return ops.normal(stream, shape, like)

    def drawn(root: Array) -> Array:
        product = ops.matmul(normal(n, samples, root.shape[2]), transpose(root))
        return ops.xp.permute_dims(product, (1, 0, 2))

    def plus(total: Array | None, term: Array) -> Array:
        return term if total is None else total + term

    for factor, jacobian in pairs:
        if sampler := jacobian.sampler(factor):
            total = plus(total, sampler(normal(*shape)))
            continue
        for root in jacobian.roots(factor, joint=False):
            if root.shape[2] <= c:
                total = plus(total, drawn(root))
            else:
                covariance = plus(covariance, ops.matmul(root, transpose(root)))
    if covariance is not None:
        total = plus(total, drawn(covariance_root(covariance)))
    assert total is not None
    return total
