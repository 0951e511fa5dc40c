"""The rules of weights that act entry by entry, and so have no Kronecker factors."""

import math
from collections.abc import Mapping
from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.rules.base import LayerCall, LayerRule, WeightLayout
from bnncore.typing import Array

_RUNNING = ("input", "running_mean", "running_var", "weight", "bias")


class _ScaleRule(LayerRule):
    """A weight with one entry per feature, which multiplies that feature of the `inputs`."""

    def jacobian(self, inputs: Array, gradients: Array, layout: WeightLayout) -> Jacobian:
        return DenseJacobian(backend_of(inputs).xp.sum(gradients * inputs[:, None, ...], axis=2))


class NormalisationRule(_ScaleRule):
    """``normalised * weight + bias``, entry by entry, however the input was normalised."""

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "batch_norm": _RUNNING,
        "instance_norm": _RUNNING,
        "group_norm": ("input", "num_groups", "weight", "bias"),
        "layer_norm": ("input", "normalized_shape", "weight", "bias"),
        "rms_norm": ("input", "normalized_shape", "weight"),
    }

    def layout(self, call: LayerCall) -> WeightLayout:
        weight = call.arguments.get("weight")
        shape = tuple((call.arguments["bias"] if weight is None else weight).shape)
        channels_first = "normalized_shape" not in call.arguments
        return WeightLayout(shape, "other", (1,) if channels_first else (*range(-len(shape), 0),))

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        # With a scale of 1 and a shift of 0, the operation itself gives the normalised input.
        weight, bias = call.arguments["weight"], call.arguments.get("bias")
        xp = backend_of(weight).xp
        call = call.changed(weight=xp.ones_like(weight))
        if bias is not None:
            call = call.changed(bias=xp.zeros_like(bias))
        return layout.by_position(call.run())


class PreluRule(_ScaleRule):
    """``max(input, 0) + weight * min(input, 0)``, with one slope in all or one per channel."""

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {"prelu": ("input", "weight")}

    def layout(self, call: LayerCall) -> WeightLayout:
        shape = tuple(call.arguments["weight"].shape)
        return WeightLayout(shape, "other", () if shape in ((), (1,)) else (1,))

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        x: Array = call.arguments["input"]
        xp = backend_of(x).xp
        negative: Array = xp.where(x > 0, xp.zeros_like(x), x)
        return layout.by_position(negative)


class BroadcastRule(LayerRule):
    """``broadcast_to(weight, shape)``. Each repetition of the weight is a position."""

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {"broadcast": ("weight", "shape")}

    def layout(self, call: LayerCall) -> WeightLayout:
        shape = tuple(call.arguments["weight"].shape)
        axes = tuple(axis for axis in range(-len(shape), 0) if shape[axis] != 1)
        return WeightLayout(shape, "other", axes)

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        weight, positions = call.arguments["weight"], math.prod(call.arguments["shape"])
        ops, shape = backend_of(weight), (positions // math.prod(layout.shape), 1)
        ones: Array = ops.xp.ones(shape, dtype=weight.dtype, device=ops.device(weight))
        return ones

    def jacobian(self, inputs: Array, gradients: Array, layout: WeightLayout) -> Jacobian:
        return DenseJacobian(backend_of(gradients).xp.sum(gradients, axis=2))
