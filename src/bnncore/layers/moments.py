"""The forward pass of a network whose weights have a mean and a variance."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from bnncore.backend.inputs import accept, check_integer
from bnncore.errors import BatchShapeError, ShapeError
from bnncore.maths.linalg import with_ones
from bnncore.maths.moments import propagate_linear, propagate_relu
from bnncore.typing import A, Array, Rng

GAMMA_PRIOR = 6.0
"""The shape and the rate of the priors on the noise precision and the weights' precision."""

PRIOR_VARIANCE = GAMMA_PRIOR / (GAMMA_PRIOR - 1)

Moments: TypeAlias = tuple[A, A]
"""A mean and a variance of the same shape."""


class MomentLayer(Protocol):
    """A ``ProbLinear`` of any backend."""

    @property
    def m(self) -> Array: ...
    @property
    def v(self) -> Array: ...


class MomentNet(Protocol):
    """A ``PBPNet`` of any backend."""

    @property
    def layer_sizes(self) -> Sequence[int]: ...
    @property
    def layers(self) -> Sequence[MomentLayer]: ...


def check_sizes(layer_sizes: Sequence[int]) -> tuple[int, ...]:
    """Check the widths of the layers, from the input to the output."""
    if not hasattr(layer_sizes, "__len__") or len(layer_sizes) < 2:
        raise ShapeError(f"layer_sizes needs an input and an output size, not {layer_sizes!r}.")
    return tuple(check_integer("Each of layer_sizes", size) for size in layer_sizes)


def initial_moments(inputs: int, outputs: int, like: A, rng: Rng) -> Moments[A]:
    """The prior's variance, and small random means that tell the units apart."""
    call, (widened,) = accept(dtype=like)  # half precision is drawn in float32
    mean = call.ops.normal(rng, (outputs, inputs + 1), widened) / math.sqrt(inputs + 1)
    return call.result(mean), call.result(call.xp.full_like(mean, PRIOR_VARIANCE))


def layer_scale(weight: Array) -> float:
    """The factor ``1 / sqrt(d)`` on a layer's outputs, where ``d`` counts its inputs and bias."""
    return 1 / math.sqrt(weight.shape[1])


def propagate(layers: Sequence[Moments[A]], x: A) -> Moments[A]:
    """`forward_moments` without checks."""
    (m, v), *later = layers
    mean, variance = propagate_linear(with_ones(x), None, m, v, layer_scale(m))
    for m, v in later:
        mean, variance = propagate_relu(mean, variance)
        mean, variance = propagate_linear(with_ones(mean), variance, m, v, layer_scale(m))
    return mean, variance


def forward_moments(layers: Sequence[Moments[A]], x: A) -> Moments[A]:
    """The outputs' mean and variance for `x` ``(batch, in)``, from each layer's ``(m, v)``."""
    width = layers[0][0].shape[1] - 1
    if x.ndim != 2 or x.shape[0] == 0 or x.shape[1] != width:
        raise BatchShapeError(
            f"x must have shape (batch, {width}) with at least one row, but has {tuple(x.shape)}."
        )
    call, (x,) = accept(x=x, like=layers[0][0], any_rows=True)
    checked = []
    for m, v in layers:
        _, (m, v) = accept(m=m, v=v, like=x)
        checked.append((m, call.variance("v", v)))
    mean, variance = call.ops.fused(propagate, checked, call.finite("x", x))
    return call.result(mean), call.result(variance)
