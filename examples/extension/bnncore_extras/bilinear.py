"""A layer rule that gives a bilinear layer Kronecker factors.

In torch, it covers ``nn.Bilinear``. In JAX, it covers any function that is named ``bilinear``,
takes the same arguments, and is under ``jax.jit``.
"""

from collections.abc import Mapping
from typing import ClassVar

from bnncore.extend import Array, LayerCall, LayerRule, WeightLayout, backend_of


class Bilinear(LayerRule):
    """``output[o] = sum_ij weight[o, i, j] input1[i] input2[j] + bias[o]``.

    That is a dense layer whose input is the outer product of the two inputs.
    """

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "bilinear": ("input1", "input2", "weight", "bias")
    }

    def layout(self, call: LayerCall) -> WeightLayout | None:
        shape = tuple(call.arguments["weight"].shape)
        return WeightLayout(shape) if len(shape) == 3 else None

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        outer: Array = call.arguments["input1"][..., None] * call.arguments["input2"][..., None, :]
        width = layout.shape[1] * layout.shape[2]
        return backend_of(outer).xp.reshape(outer, (*outer.shape[:-2], width))
