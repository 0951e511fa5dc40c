"""The rule of a dense layer."""

from collections.abc import Mapping
from typing import ClassVar

from bnncore.rules.base import LayerCall, LayerRule, WeightLayout
from bnncore.typing import Array


class LinearRule(LayerRule):
    """``input @ weight.T + bias``, for a weight ``(out, in)`` and any number of leading axes."""

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {"linear": ("input", "weight", "bias")}

    def layout(self, call: LayerCall) -> WeightLayout | None:
        return super().layout(call) if call.arguments["weight"].ndim == 2 else None

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        x: Array = call.arguments["input"]
        return x
