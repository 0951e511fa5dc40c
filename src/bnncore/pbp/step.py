"""One assumed-density update (sections 3.1 to 3.4), with bounds that keep a batch stable."""

from collections.abc import Sequence

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.layers.moments import Moments
from bnncore.maths.linalg import add_up
from bnncore.pbp.derivatives import Gradients, LayerTrace, forward, gradients, output_change
from bnncore.typing import Array

# A row of a batch may move its own prediction by this many of that prediction's deviations.
_LARGEST_MOVE = 2.0


@record(noise_shape="c", noise_rate="c", skipped="")
class Belief:
    """The posterior in training: each layer's ``(m, v)``, the means and variances of its weights.

    `noise_shape` and `noise_rate` give the Gamma over each output's noise precision. `skipped`
    counts the weight updates that were skipped because they were invalid.
    """

    layers: tuple[Moments[Array], ...]
    noise_shape: Array
    noise_rate: Array
    skipped: Array

    @property
    def noise_variance(self) -> Array:
        return self.noise_rate / (self.noise_shape - 1)


def gamma_change(
    shape: Array, rate: Array, residual: Array, variance: Array
) -> tuple[Array, Array]:
    """What matching moments adds to a Gamma over a precision ``p``, after ``N(r; 0, v + 1 / p)``.

    The paper's ratios ``Z_1 / Z`` and ``Z Z_2 / Z_1^2`` approach 1 as the shape grows, so their
    logarithms are worked out as differences. An update that would leave no valid Gamma is 0.
    """
    xp = backend_of(residual).xp
    half_square, logs = 0.5 * residual * residual, []
    for k in (shape, shape + 1):
        lower, drop = variance + rate / k, rate / (k * (k - 1))
        relative = drop / lower
        logs.append(0.5 * xp.log1p(relative) - half_square * relative / (lower + drop))
    first, second = logs[0], logs[1] - logs[0]
    zero = xp.zeros_like(first)
    # For a gross outlier the paper's Gaussian stand-in for Student's t grows the rate
    # exponentially in r^2. Such a row gets the conjugate update, which is exact as r grows.
    outlier = first < -1
    tame = ~outlier & (second < 1)
    excess = (shape + 1) * xp.expm1(xp.where(tame, second, zero))
    valid = tame & (excess > -1) & (excess < shape - 1)
    excess, first = xp.where(valid, excess, zero), xp.where(valid, first, zero)
    return (
        xp.where(outlier, zero + 0.5, -shape * excess / (1 + excess)),
        xp.where(outlier, half_square, rate * xp.expm1(-first - xp.log1p(excess))),
    )


def _combine_rows(v: Array, gradient: Gradients, count: Array) -> tuple[Array, Array, Array]:
    """The move of a layer's means, its new variances, and where the update is valid.

    For one row these are the paper's ``v dm`` and ``v - v^2 (dm^2 - 2 dv)``. Rows that narrow a
    weight add their precisions, each taken as that of the mean row. Rows that widen it add their
    variances: negative precisions could sum to nearly none, and the move would have no limit.
    """
    xp = backend_of(v).xp
    gain = v * (gradient.mean_squared - 2 * gradient.variance)
    kept = 1 - xp.where(gain > 0, gain / count, gain)
    divisor = kept + gain
    valid = (kept > 0) & (divisor > 0)
    step = v / xp.where(valid, divisor, xp.full_like(v, xp.inf))
    return step * gradient.mean, xp.where(valid, step * kept, v), valid


def _overshoot(
    tape: Sequence[LayerTrace],
    by_layer: Sequence[Gradients],
    moves: Sequence[Array],
    precision: Array,
) -> Array:
    """The length of the `moves`, in units of the length that suits their batch best.

    With the outputs linear in the means, a fraction ``t`` of the moves adds
    ``t slope - t^2 curvature / 2`` to ``log Z``, which is greatest at ``slope / curvature``.
    """
    xp = backend_of(precision).xp
    slope = add_up(xp.sum(g.mean * move) for g, move in zip(by_layer, moves, strict=True))
    change = output_change(tape, moves)
    return xp.sum(precision * change * change) / xp.where(slope > 0, slope, xp.ones_like(slope))


def _update_noise(
    belief: Belief, residual: Array, variance: Array, mask: Array
) -> tuple[Array, Array]:
    xp = backend_of(residual).xp
    changes = gamma_change(belief.noise_shape, belief.noise_rate, residual, variance)
    shape = belief.noise_shape + xp.sum(mask * changes[0], axis=0)
    rate = belief.noise_rate + xp.sum(mask * changes[1], axis=0)
    valid = (shape > 1) & (rate > 0)
    return xp.where(valid, shape, belief.noise_shape), xp.where(valid, rate, belief.noise_rate)


def update(belief: Belief, rows: tuple[Array, ...]) -> tuple[Belief, tuple[Array, ...]]:
    """The belief after the `rows` ``(x, y, mask)``, where a mask of 0 marks padding.

    One row gets the paper's update. A batch's update is bounded, and also gives its overshoot.
    """
    x, y, mask = rows
    xp, batched = backend_of(x).xp, x.shape[0] > 1
    tape, mean, variance = forward(belief.layers, x)
    residual, precision = y - mean, mask / (variance + belief.noise_variance)
    d_mean = residual * precision
    if batched:
        # A row moves its own prediction by variance * d_mean, and the slopes on the tape are
        # averages over the belief, so they say nothing about weights far outside it.
        limit = _LARGEST_MOVE / xp.sqrt(variance)
        d_mean = xp.maximum(-limit, xp.minimum(d_mean, limit))
    by_layer, count = gradients(tape, d_mean, 0.5 * (d_mean * d_mean - precision)), xp.sum(mask)
    combined = (_combine_rows(layer.v, g, count) for layer, g in zip(tape, by_layer, strict=True))
    moves, variances, valid = zip(*combined, strict=True)

    report: tuple[Array, ...] = ()
    if batched:
        # Similar rows each correct the same error, and together they can overshoot it many times.
        overshoot = _overshoot(tape, by_layer, moves, precision)
        fraction = 1 / xp.maximum(overshoot, xp.ones_like(overshoot))
        moves, report = tuple(fraction * move for move in moves), (overshoot,)
    means = (layer.m + move for layer, move in zip(tape, moves, strict=True))
    skipped = sum((xp.sum(xp.astype(~flags, x.dtype)) for flags in valid), belief.skipped)
    shape, rate = _update_noise(belief, residual, variance, mask)
    return Belief(tuple(zip(means, variances, strict=True)), shape, rate, skipped), report
