"""Between the order of a posterior's layers and the model's own order of parameters."""

import math
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.networks.tap import Part, Tap
from bnncore.operators.layout import spans_of
from bnncore.typing import A


class ParameterOrder(NamedTuple):
    """A tap's `parts`, and the name and shape of each chosen parameter in the model's order.

    In the layers' order, a bias is the last column of its weight. All methods act on the last axis.
    """

    parts: tuple[Part, ...]
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, tap: Tap) -> "ParameterOrder":
        """The order of a tap whose parts are known."""
        chosen = set(tap.parameter_names)
        shapes = tuple((name, tuple(x.shape)) for name, x in tap.state().items() if name in chosen)
        return cls(tap.parts, shapes)

    def named(self, by_layer: A) -> dict[str, A]:
        """Arrays ``(..., *shape)`` by parameter name, from vectors in the layers' order."""
        xp, named, stacks = backend_of(by_layer).xp, dict[str, A](), dict[str, list[A]]()
        for part, span in zip(self.parts, spans_of(part.size for part in self.parts), strict=True):
            for name, x in part.unpack(by_layer[..., span]).items():
                if part.depth is None:
                    named[name] = x
                else:
                    stacks.setdefault(name, []).append(x)
        named |= {name: xp.stack(own, axis=by_layer.ndim - 1) for name, own in stacks.items()}
        return {name: named[name] for name, _ in self.shapes}

    def packed(self, named: dict[str, A]) -> A:
        """Vectors in the layers' order, from arrays ``(..., *shape)`` by parameter name."""
        parts = [part.pack(named) for part in self.parts]
        return backend_of(parts[0]).xp.concat(parts, axis=-1)

    def to_model(self, by_layer: A) -> A:
        """Vectors in the model's order, from vectors in the layers' order."""
        xp, named, lead = backend_of(by_layer).xp, self.named(by_layer), by_layer.shape[:-1]
        flat = [xp.reshape(named[name], (*lead, math.prod(shape))) for name, shape in self.shapes]
        return xp.concat(flat, axis=-1)

    def to_layers(self, flat: A) -> A:
        """Vectors in the layers' order, from vectors in the model's order."""
        xp, lead = backend_of(flat).xp, flat.shape[:-1]
        pairs = zip(
            self.shapes, spans_of(math.prod(shape) for _, shape in self.shapes), strict=True
        )
        return self.packed(
            {name: xp.reshape(flat[..., span], (*lead, *shape)) for (name, shape), span in pairs}
        )
