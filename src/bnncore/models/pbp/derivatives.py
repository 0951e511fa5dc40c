"""Closed-form derivatives of the outputs' moments in the weights' moments (section 3.3)."""

from collections.abc import Sequence
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.maths.linalg import transpose
from bnncore.maths.moments import propagate_linear, unit_relu
from bnncore.models.pbp.network import Moments, layer_scale, with_bias
from bnncore.typing import Array


class Slopes(NamedTuple):
    """The derivatives of a ReLU's mean and variance in its input's mean and variance."""

    mean_in_mean: Array
    mean_in_variance: Array
    variance_in_mean: Array
    variance_in_variance: Array


class Visit(NamedTuple):
    """A layer's weights ``(m, v)``, its inputs' mean `a` and variance `av`, and the slopes of the
    ReLU that gave them. The first layer's `av` and `slopes` are None."""

    m: Array
    v: Array
    a: Array
    av: Array
    slopes: Slopes | None


class Gradients(NamedTuple):
    """Sums over the rows of ``d log Z / dm``, of its square, and of ``d log Z / dv``."""

    mean: Array
    mean_squared: Array
    variance: Array


def forward(layers: Sequence[Moments], x: Array) -> tuple[list[Visit], Array, Array]:
    """What the derivatives need of each layer, and the outputs' mean and variance."""
    xp, tape = backend_of(x).xp, list[Visit]()
    mean, variance, slopes = x, None, None
    for m, v in layers:
        if variance is not None:
            deviation = xp.sqrt(variance)
            cdf, pdf, unit_mean, unit_variance = unit_relu(mean / deviation)
            mean, variance = deviation * unit_mean, variance * unit_variance
            slopes = Slopes(cdf, 0.5 * pdf / deviation, 2 * mean * (1 - cdf), cdf - unit_mean * pdf)
        a, av = with_bias(mean, variance)
        tape.append(Visit(m, v, a, av, slopes))
        mean, variance = propagate_linear(a, av, m, v, layer_scale(m))
    return tape, mean, variance


def gradients(tape: Sequence[Visit], d_mean: Array, d_variance: Array) -> list[Gradients]:
    """Each layer's gradients of ``log Z``, from those in the outputs' moments ``(rows, out)``."""
    ops, result = backend_of(d_mean), []
    for m, v, a, av, slopes in reversed(tape):
        scale, square = layer_scale(m), a * a
        dm, dv = scale * d_mean, (scale * scale) * d_variance
        # A row's gradient in the weight means is dm a' + 2 m * (dv av').
        total, squared = ops.matmul(transpose(dm), a), ops.matmul(transpose(dm * dm), square)
        if slopes is None:
            result.append(Gradients(total, squared, ops.matmul(transpose(dv), square)))
            break
        cross = ops.matmul(transpose(dm * dv), a * av) + m * ops.matmul(transpose(dv * dv), av * av)
        total = total + 2 * m * ops.matmul(transpose(dv), av)
        result.append(
            Gradients(total, squared + 4 * m * cross, ops.matmul(transpose(dv), square + av))
        )
        m, v = m[:, :-1], v[:, :-1]
        d_a = ops.matmul(dm, m) + a[:, :-1] * ops.matmul(2 * dv, v)
        d_av = ops.matmul(dv, m * m + v)
        d_mean = d_a * slopes.mean_in_mean + d_av * slopes.variance_in_mean
        d_variance = d_a * slopes.mean_in_variance + d_av * slopes.variance_in_variance
    return result[::-1]


def output_change(tape: Sequence[Visit], moves: Sequence[Array]) -> Array:
    """To first order, how far the outputs' means go when each layer's `m` goes by its move."""
    ops, d_mean, d_variance = backend_of(moves[0]), None, None
    for depth, ((m, v, a, av, slopes), move) in enumerate(zip(tape, moves, strict=True), 1):
        scale = layer_scale(m)
        direct = ops.matmul(a, scale * transpose(move))
        if slopes is None:  # the first layer's variance does not depend on its means
            d_mean = direct
            continue
        d_a = slopes.mean_in_mean * d_mean
        if d_variance is not None:
            d_a = d_a + slopes.mean_in_variance * d_variance
        if depth < len(tape):  # a variance matters only to the ReLU above it
            d_av = slopes.variance_in_mean * d_mean
            if d_variance is not None:
                d_av = d_av + slopes.variance_in_variance * d_variance
            d_variance = (scale * scale) * (
                ops.matmul(av, 2 * transpose(m * move))
                + ops.matmul(a[:, :-1] * d_a, 2 * transpose(v[:, :-1]))
                + ops.matmul(d_av, transpose((m * m + v)[:, :-1]))
            )
        d_mean = direct + ops.matmul(d_a, scale * transpose(m[:, :-1]))
    return d_mean
