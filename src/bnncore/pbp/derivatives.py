"""Closed-form derivatives of the outputs' moments in the weights' moments (section 3.3)."""

from collections.abc import Sequence
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.layers.moments import Moments, layer_scale
from bnncore.maths.linalg import transpose, with_ones
from bnncore.maths.moments import propagate_linear, unit_relu
from bnncore.typing import Array


class Slopes(NamedTuple):
    """The derivatives of a ReLU's mean and variance in its input's mean and variance."""

    mean_in_mean: Array
    mean_in_variance: Array
    variance_in_mean: Array
    variance_in_variance: Array


class LayerTrace(NamedTuple):
    """The means and variances of a layer's weights (`m`, `v`) and inputs (`a`, `a_var`).

    `slopes` are those of the ReLU that gave the inputs. The first layer has no `a_var` or `slopes`.
    """

    m: Array
    v: Array
    a: Array
    a_var: Array | None
    slopes: Slopes | None


class Gradients(NamedTuple):
    """Sums over the rows of ``d log Z / dm``, of its square, and of ``d log Z / dv``."""

    mean: Array
    mean_squared: Array
    variance: Array


def forward(layers: Sequence[Moments[Array]], x: Array) -> tuple[list[LayerTrace], Array, Array]:
    """Run the network, and return each layer's trace with the outputs' mean and variance."""
    xp, ((m, v), *later) = backend_of(x).xp, layers
    tape = [LayerTrace(m, v, with_ones(x), None, None)]
    mean, variance = propagate_linear(tape[0].a, None, m, v, layer_scale(m))
    for m, v in later:
        deviation = xp.sqrt(variance)
        cdf, pdf, unit_mean, unit_variance = unit_relu(mean / deviation)
        mean, variance = deviation * unit_mean, variance * unit_variance
        slopes = Slopes(cdf, 0.5 * pdf / deviation, 2 * mean * (1 - cdf), cdf - unit_mean * pdf)
        a, a_var = with_ones(mean), xp.concat([variance, xp.zeros_like(variance[:, :1])], axis=1)
        tape.append(LayerTrace(m, v, a, a_var, slopes))
        mean, variance = propagate_linear(a, a_var, m, v, layer_scale(m))
    return tape, mean, variance


def gradients(tape: Sequence[LayerTrace], d_mean: Array, d_variance: Array) -> list[Gradients]:
    """Each layer's gradients of ``log Z``, from those in the outputs' moments ``(rows, out)``."""
    ops, result = backend_of(d_mean), []
    for m, v, a, a_var, slopes in reversed(tape):
        scale, square = layer_scale(m), a * a
        dm, dv = scale * d_mean, (scale * scale) * d_variance
        # A row's gradient in the weight means is dm a' + 2 m * (dv a_var').
        total, squared = ops.matmul(transpose(dm), a), ops.matmul(transpose(dm * dm), square)
        if slopes is None or a_var is None:  # the first layer
            result.append(Gradients(total, squared, ops.matmul(transpose(dv), square)))
            break
        cross = ops.matmul(transpose(dm * dv), a * a_var) + m * ops.matmul(
            transpose(dv * dv), a_var * a_var
        )
        total = total + 2 * m * ops.matmul(transpose(dv), a_var)
        result.append(
            Gradients(total, squared + 4 * m * cross, ops.matmul(transpose(dv), square + a_var))
        )
        m, v = m[:, :-1], v[:, :-1]
        d_a = ops.matmul(dm, m) + a[:, :-1] * ops.matmul(2 * dv, v)
        d_a_var = ops.matmul(dv, m * m + v)
        d_mean = d_a * slopes.mean_in_mean + d_a_var * slopes.variance_in_mean
        d_variance = d_a * slopes.mean_in_variance + d_a_var * slopes.variance_in_variance
    return result[::-1]


def output_change(tape: Sequence[LayerTrace], moves: Sequence[Array]) -> Array:
    """To first order, how the outputs' means change when each layer's `m` makes its move."""
    ops = backend_of(moves[0])
    # The first layer's variance does not depend on its means, so it does not change.
    d_mean, d_variance = ops.matmul(tape[0].a, layer_scale(tape[0].m) * transpose(moves[0])), None
    later = zip(tape[1:], moves[1:], strict=True)
    for depth, ((m, v, a, a_var, slopes), move) in enumerate(later, start=2):
        assert a_var is not None and slopes is not None  # only the first layer lacks them
        scale = layer_scale(m)
        direct = ops.matmul(a, scale * transpose(move))
        d_a = slopes.mean_in_mean * d_mean
        if d_variance is not None:
            d_a = d_a + slopes.mean_in_variance * d_variance
        if depth < len(tape):  # a variance matters only to the ReLU above it
            d_a_var = slopes.variance_in_mean * d_mean
            if d_variance is not None:
                d_a_var = d_a_var + slopes.variance_in_variance * d_variance
            d_variance = (scale * scale) * (
                ops.matmul(a_var, 2 * transpose(m * move))
                + ops.matmul(a[:, :-1] * d_a, 2 * transpose(v[:, :-1]))
                + ops.matmul(d_a_var, transpose((m * m + v)[:, :-1]))
            )
        d_mean = direct + ops.matmul(d_a, scale * transpose(m[:, :-1]))
    return d_mean
