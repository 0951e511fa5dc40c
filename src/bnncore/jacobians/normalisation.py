"""The rule of the scale and shift that end a normalisation layer."""

from collections.abc import Mapping
from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.rules import LayerCall, LayerRule, WeightLayout
from bnncore.typing import Array

_RUNNING = ("input", "running_mean", "running_var", "weight", "bias")


class NormalisationRule(LayerRule):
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

    def jacobian(self, inputs: Array, gradients: Array, layout: WeightLayout) -> Jacobian:
        return DenseJacobian(backend_of(inputs).xp.sum(gradients * inputs[:, None, ...], axis=2))
