"""Between the order of a posterior's layers and the model's own order of parameters."""

import math
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.pickles import stored
from bnncore.maths.layout import spans_of
from bnncore.networks.part import Part
from bnncore.networks.tap import Tap
from bnncore.typing import A


@stored
class ParameterOrder(NamedTuple):
    """A tap's `parts`, and the name and shape of each chosen parameter in the model's order.

    In the layers' order, a bias is the last column of its weight. All methods act on the last axis.
    """

    parts: tuple[Part, ...]
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, tap: Tap) -> "ParameterOrder":
        """Read the order of a model's parameters.

        Parameters
        ----------
        tap
            A tap whose parts are known.

        Returns
        -------
        Its order.
        """
        chosen = set(tap.parameter_names)
        shapes = tuple((name, tuple(x.shape)) for name, x in tap.state().items() if name in chosen)
        return cls(tap.parts, shapes)

    def named(self, by_layer: A) -> dict[str, A]:
        """Split vectors into the parameters' own shapes.

        Parameters
        ----------
        by_layer
            ``(..., d)``, in the layers' order, which is that of `Tap.weights`.

        Returns
        -------
        An array ``(..., *shape)`` for the name of each parameter.
        """
        xp, named, stacks = backend_of(by_layer).xp, dict[str, A](), dict[str, list[A]]()
        slices = dict[str, dict[int, A]]()
        for part, span in zip(self.parts, spans_of(part.size for part in self.parts), strict=True):
            own = part.unpack(by_layer[..., span])
            for name, start, _ in part.members:
                if start is not None:
                    slices.setdefault(name, {})[start] = own[name]
                elif part.depth is None:
                    named[name] = own[name]
                else:
                    stacks.setdefault(name, []).append(own[name])
        for name, pieces in slices.items():
            named[name] = xp.concat([pieces[k] for k in sorted(pieces)], axis=by_layer.ndim - 1)
        named |= {name: xp.stack(own, axis=by_layer.ndim - 1) for name, own in stacks.items()}
        return {name: named[name] for name, _ in self.shapes}

    def packed(self, named: dict[str, A]) -> A:
        """Undo `named`.

        Parameters
        ----------
        named
            An array ``(..., *shape)`` for the name of each parameter.

        Returns
        -------
        ``(..., d)``, in the layers' order.
        """
        parts = [part.pack(named) for part in self.parts]
        return backend_of(parts[0]).xp.concat(parts, axis=-1)

    def to_model(self, by_layer: A) -> A:
        """Put vectors into the model's order.

        Parameters
        ----------
        by_layer
            ``(..., d)``, in the layers' order.

        Returns
        -------
        ``(..., d)``, in the model's order.
        """
        xp, named, lead = backend_of(by_layer).xp, self.named(by_layer), by_layer.shape[:-1]
        flat = [xp.reshape(named[name], (*lead, math.prod(shape))) for name, shape in self.shapes]
        return xp.concat(flat, axis=-1)

    def to_layers(self, flat: A) -> A:
        """Undo `to_model`.

        Parameters
        ----------
        flat
            ``(..., d)``, in the model's order.

        Returns
        -------
        ``(..., d)``, in the layers' order.
        """
        xp, lead = backend_of(flat).xp, flat.shape[:-1]
        pairs = zip(
            self.shapes, spans_of(math.prod(shape) for _, shape in self.shapes), strict=True
        )
        return self.packed(
            {name: xp.reshape(flat[..., span], (*lead, *shape)) for (name, shape), span in pairs}
        )
