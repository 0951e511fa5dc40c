"""The forward pass of a network whose weights have a mean and a variance."""

import math
from collections.abc import Sequence
from typing import Any

from bnncore.arrays.inputs import accept, check_integer
from bnncore.backend import backend_of
from bnncore.errors import BatchShapeError, ShapeError
from bnncore.maths.linalg import with_ones
from bnncore.maths.moments import propagate_linear, propagate_relu
from bnncore.typing import Array

GAMMA_PRIOR = 6.0
"""The shape and the rate of the priors on the noise precision and the weights' precision."""

PRIOR_VARIANCE = GAMMA_PRIOR / (GAMMA_PRIOR - 1)

Moments = tuple[Array, Array]


def check_sizes(layer_sizes: Sequence[int]) -> tuple[int, ...]:
    """The widths from the input to the output."""
    if not hasattr(layer_sizes, "__len__") or len(layer_sizes) < 2:
        raise ShapeError(f"layer_sizes needs an input and an output size, not {layer_sizes!r}.")
    return tuple(check_integer("Each of layer_sizes", size) for size in layer_sizes)


def initial_moments(inputs: int, outputs: int, like: Array, rng: Any) -> Moments:
    """The prior's variance, and small random means that tell the units apart."""
    call, (work,) = accept(dtype=like)
    mean = call.ops.normal(rng, (outputs, inputs + 1), work) / math.sqrt(inputs + 1)
    return call.result(mean), call.result(call.xp.full_like(mean, PRIOR_VARIANCE))


def with_bias(mean: Array, variance: Array | None) -> tuple[Array, Array | None]:
    """Append an input of 1 that has no variance."""
    if variance is None:
        return with_ones(mean), None
    xp = backend_of(mean).xp
    return with_ones(mean), xp.concat([variance, xp.zeros_like(variance[:, :1])], axis=1)


def layer_scale(weight: Array) -> float:
    """``1 / sqrt(d)``, with the bias counted in ``d``."""
    return 1 / math.sqrt(weight.shape[1])


def propagate(layers: Sequence[Moments], x: Array) -> Moments:
    """`forward_moments` without checks."""
    mean, variance = x, None
    for index, (m, v) in enumerate(layers):
        if index:
            mean, variance = propagate_relu(mean, variance)
        mean, variance = propagate_linear(*with_bias(mean, variance), m, v, layer_scale(m))
    return mean, variance


def forward_moments(layers: Sequence[Moments], x: Array) -> Moments:
    """The outputs' mean and variance for `x` ``(batch, in)``, from each layer's ``(m, v)``."""
    width = layers[0][0].shape[1] - 1
    if x.ndim != 2 or x.shape[0] == 0 or x.shape[1] != width:
        raise BatchShapeError(
            f"x must have shape (batch, {width}) with at least one row, but has {tuple(x.shape)}."
        )
    call, (x,) = accept(x=x, like=layers[0][0])
    checked = []
    for m, v in layers:
        _, (m, v) = accept(m=m, v=v, like=x)
        checked.append((m, call.variance("v", v)))
    mean, variance = call.ops.fused(propagate, checked, call.finite("x", x))
    return call.result(mean), call.result(variance)
