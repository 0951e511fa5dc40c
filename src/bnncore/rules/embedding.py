"""The rule of a table from which each position takes one entry."""

from collections.abc import Mapping
from typing import ClassVar

from bnncore.backend import backend_of
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.indexed import IndexedJacobian
from bnncore.rules.base import LayerCall, LayerRule, WeightLayout
from bnncore.typing import Array


class EmbeddingRule(LayerRule):
    """``weight[input]``, for a table ``(entries, out)`` and integers of any shape.

    The entry ``padding_idx`` has no gradient. With ``max_norm`` the call changes its table, and
    with ``scale_grad_by_freq`` its gradient depends on the batch, so those are declined.
    """

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "embedding": (
            "input",
            "weight",
            "padding_idx",
            "max_norm",
            "norm_type",
            "scale_grad_by_freq",
        )
    }

    def layout(self, call: LayerCall) -> WeightLayout | None:
        given, shape = call.arguments, tuple(call.arguments["weight"].shape)
        plain = given.get("max_norm") is None and not given.get("scale_grad_by_freq")
        return WeightLayout(shape, "transposed") if plain and len(shape) == 2 else None

    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        indices: Array = call.arguments["input"][..., None]
        if (padding := call.arguments.get("padding_idx")) is None:
            return indices
        xp = backend_of(indices).xp
        return xp.where(indices == padding % layout.shape[0], xp.full_like(indices, -1), indices)

    def jacobian(self, inputs: Array, gradients: Array, layout: WeightLayout) -> Jacobian:
        return IndexedJacobian.of(inputs[..., 0], gradients, layout.shape[0])
