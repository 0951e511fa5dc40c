"""One assumed-density update from some rows, with closed-form gradients (sections 3.1 to 3.4)."""

from typing import Any, NamedTuple

from bnncore.backend import Array, backend_of
from bnncore.backend.records import record
from bnncore.moments import propagate_linear, unit_relu
from bnncore.pbp.network import Moments, layer_scale, with_bias


@record(noise_shape="c", noise_rate="c", skipped="")
class Belief:
    """Each layer's ``(m, v)``, each output's Gamma over its noise precision, and a count of the
    weight updates that were skipped as invalid."""

    layers: tuple[Moments, ...]
    noise_shape: Array
    noise_rate: Array
    skipped: Array

    @property
    def noise_variance(self) -> Array:
        return self.noise_rate / (self.noise_shape - 1)


class Gradients(NamedTuple):
    """Sums over the rows of ``d log Z / dm``, of its square, and of ``d log Z / dv``."""

    mean: Array
    mean_squared: Array
    variance: Array


def gamma_change(
    shape: Array, rate: Array, residual: Array, variance: Array
) -> tuple[Array, Array]:
    """What matching moments adds to a Gamma over a precision ``p``, after ``N(r; 0, v + 1 / p)``.

    The paper's ratios ``Z_1 / Z`` and ``Z Z_2 / Z_1^2`` near 1 as the shape grows, so their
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


def gradients(
    belief: Belief, x: Array, y: Array, mask: Array
) -> tuple[list[Gradients], Array, Array]:
    """Each layer's gradients of ``log Z``, and the rows' residuals and predictive variances."""
    ops, tape = backend_of(x), list[Any]()
    xp, mean, variance = ops.xp, x, None
    for index, (m, v) in enumerate(belief.layers):
        slopes: Any = None
        if index:  # the ReLU, and the slopes of its two moments in the two below
            deviation = xp.sqrt(variance)
            cdf, pdf, unit_mean, unit_variance = unit_relu(mean / deviation)
            mean, variance = deviation * unit_mean, variance * unit_variance
            slopes = cdf, 0.5 * pdf / deviation, 2 * mean * (1 - cdf), cdf - unit_mean * pdf
        a, av = with_bias(mean, variance)
        tape.append((a, av, slopes))
        mean, variance = propagate_linear(a, av, m, v, layer_scale(m))

    residual, precision = y - mean, mask / (variance + belief.noise_variance)
    d_mean = residual * precision
    d_variance = 0.5 * (d_mean * d_mean - precision)
    result = []
    for (m, v), (a, av, slopes) in zip(belief.layers[::-1], tape[::-1], strict=True):
        scale, square = layer_scale(m), a * a
        dm, dv = scale * d_mean, (scale * scale) * d_variance
        # A row's gradient in the weight means is dm a' + 2 m * (dv av').
        total, squared = ops.matmul(dm.mT, a), ops.matmul((dm * dm).mT, square)
        if slopes is None:
            result.append(Gradients(total, squared, ops.matmul(dv.mT, square)))
            break
        cross = ops.matmul((dm * dv).mT, a * av) + m * ops.matmul((dv * dv).mT, av * av)
        total = total + 2 * m * ops.matmul(dv.mT, av)
        result.append(Gradients(total, squared + 4 * m * cross, ops.matmul(dv.mT, square + av)))
        m, v = m[:, :-1], v[:, :-1]
        d_a = ops.matmul(dm, m) + a[:, :-1] * ops.matmul(2 * dv, v)
        d_av = ops.matmul(dv, m * m + v)
        d_mean, d_variance = d_a * slopes[0] + d_av * slopes[2], d_a * slopes[1] + d_av * slopes[3]
    return result[::-1], residual, variance


def update(belief: Belief, rows: tuple[Array, ...]) -> tuple[Belief, tuple[Array, ...]]:
    """The belief after the `rows` ``(x, y, mask)``, where a mask of 0 marks padding.

    For one row this is the paper's ``m + v dm`` and ``v - v^2 (dm^2 - 2 dv)``. Several rows add
    their precisions, each taken as that of the batch's mean row.
    """
    x, y, mask = rows
    xp = backend_of(x).xp
    by_layer, residual, variance = gradients(belief, x, y, mask)
    count, layers, skipped = xp.sum(mask), [], belief.skipped
    for (m, v), gradient in zip(belief.layers, by_layer, strict=True):
        gain = v * (gradient.mean_squared - 2 * gradient.variance)
        kept = 1 - gain / count
        divisor = kept + gain
        valid = (kept > 0) & (divisor > 0)
        step = v / xp.where(valid, divisor, xp.ones_like(v))
        layers.append(
            (xp.where(valid, m + step * gradient.mean, m), xp.where(valid, step * kept, v))
        )
        skipped = skipped + xp.sum(xp.astype(~valid, v.dtype))

    changes = gamma_change(belief.noise_shape, belief.noise_rate, residual, variance)
    shape = belief.noise_shape + xp.sum(mask * changes[0], axis=0)
    rate = belief.noise_rate + xp.sum(mask * changes[1], axis=0)
    valid = (shape > 1) & (rate > 0)
    shape, rate = (
        xp.where(valid, shape, belief.noise_shape),
        xp.where(valid, rate, belief.noise_rate),
    )
    return Belief(tuple(layers), shape, rate, skipped), ()
