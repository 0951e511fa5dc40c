"""From the calls that use a model's parameters to its parts and their Jacobians."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from bnncore.backend import backend_of
from bnncore.jacobians.base import Jacobian, SummedJacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.tied import add_jacobians
from bnncore.maths.linalg import add_up, as_matrix, concat, with_ones
from bnncore.networks.part import Part
from bnncore.rules.base import WeightLayout
from bnncore.rules.book import RuleMatch
from bnncore.typing import Array

_ByCall: TypeAlias = Callable[[int], Array]


def _is_same(layout: WeightLayout, other: WeightLayout) -> bool:
    return layout.kind == other.kind and layout.split == other.split


@dataclass(frozen=True)
class LayerUses:
    """The calls in one forward pass that a rule accepted, in the order in which they ran.

    Parameters
    ----------
    matches
        Each call with its rule.
    weights, biases
        The name of each call's weight and bias; None where that is no chosen parameter.
    """

    matches: Sequence[RuleMatch]
    weights: Sequence[str | None]
    biases: Sequence[str | None]

    def of(self, names: Collection[str]) -> list[int]:
        """Find the calls that use some parameters.

        Parameters
        ----------
        names
            The parameters' names.

        Returns
        -------
        The indices of the calls that have one of them as their weight or their bias.
        """
        return sorted({index for name in names for index in self._indices.get(name, ())})

    @functools.cached_property
    def _indices(self) -> dict[str | None, list[int]]:
        indices: dict[str | None, list[int]] = {}
        for index, names in enumerate(zip(self.weights, self.biases, strict=True)):
            for name in names:
                indices.setdefault(name, []).append(index)
        return indices

    def parts(self, chosen: Mapping[str, Array], elsewhere: Collection[str]) -> tuple[Part, ...]:
        """Group parameters into parts.

        A weight that all its calls use as a matrix forms a layer, together with the bias that is
        always beside it. Every other parameter is a part of its own.

        Parameters
        ----------
        chosen
            The parameters by name.
        elsewhere
            The names of those that the model also uses outside these calls.

        Returns
        -------
        The parts, in the order of `chosen`.
        """
        parts, joined = {}, set[str]()
        for name, parameter in chosen.items():
            parts[name], own = Part.other(name, parameter), self.of([name])
            if not own or name in elsewhere:
                continue
            bias = self.biases[own[0]]
            # A tied table that keeps the order in which it is stored needs no transposed copies.
            layout = min((self.matches[index].layout for index in own), key=lambda x: x.kind)
            for names in ([(name, bias)] if bias and bias not in elsewhere else []) + [(name,)]:
                shapes = tuple(tuple(chosen[member].shape) for member in names)
                layer = Part(
                    name.removesuffix(".weight"), layout.kind, names, shapes, split=layout.split
                )
                if self.has_factors(layer):
                    parts[name] = layer
                    joined.update(names[1:])
                    break
        return tuple(part for name, part in parts.items() if name not in joined)

    def has_factors(self, part: Part) -> bool:
        """Decide whether a part is one layer in these calls.

        Parameters
        ----------
        part
            The part.

        Returns
        -------
        Whether it is a matrix, and every call that uses it has just its weight and its bias. A
        weight without a bias may also be used as its transpose.
        """
        (weight, *bias), own = part.parameters, self.of(part.parameters)
        layouts = [self.matches[index].layout for index in own]
        return part.kind != "other" and all(
            (_is_same(layout, part.layout) or (not bias and layout.is_transpose_of(part.layout)))
            and layout.groups == layouts[0].groups
            and self.weights[index] == weight
            and bias in ([], [self.biases[index]])
            for index, layout in zip(own, layouts, strict=True)
        )

    def jacobian(
        self,
        part: Part,
        inputs: Callable[[int], Array],
        gradients: Callable[[int], Array],
        zeros: Array,
    ) -> Jacobian:
        """Add up what the calls contribute to a part's Jacobian.

        Parameters
        ----------
        part
            The part.
        inputs, gradients
            For the index of a call, they give its inputs ``(n, t, width)`` and the gradients at
            its output ``(n, k, t, features)``.
        zeros
            An array of zeros ``(n, k)``.

        Returns
        -------
        The Jacobian ``(n, k, part.size)``, which is in factors if the part `has_factors`.
        """
        if not self.has_factors(part):
            terms = partial(self._by_position, part, inputs, gradients)
            return SummedJacobian(self._packed(part, inputs, gradients, zeros), terms)
        own = self.of(part.parameters)
        if not own:  # these rows did not reach the layer, so it has no positions
            xp, out = backend_of(zeros).xp, part.layout.matrix_shape[0]
            return FactoredJacobian(
                xp.broadcast_to(zeros[:, :0, None], (zeros.shape[0], 0, part.size // out)),
                xp.broadcast_to(zeros[..., None, None], (*zeros.shape, 1, out))[:, :, :0, :],
            )
        # Calls that use a weight in the same way count as more positions of one call.
        alike: dict[tuple[object, bool], list[int]] = {}
        for index in own:
            match = self.matches[index]
            way = type(match.rule).jacobian, match.layout.kind != part.kind
            alike.setdefault(way, []).append(index)
        uses = []
        for (_, transposed), calls in alike.items():
            a = concat([inputs(index) for index in calls], axis=1)
            g = concat([gradients(index) for index in calls], axis=2)
            a = with_ones(a) if len(part.parameters) == 2 else a
            uses.append((self.matches[calls[0]].jacobian(a, g, part.size), transposed))
        out = part.layout.matrix_shape[0]
        return add_jacobians(uses, (out, part.size // out))

    def _packed(self, part: Part, inputs: _ByCall, gradients: _ByCall, zeros: Array) -> Array:
        shapes = zip(part.parameters, part.shapes, strict=True)
        return part.pack({k: self._dense(k, own, inputs, gradients, zeros) for k, own in shapes})

    def _by_position(self, part: Part, inputs: _ByCall, gradients: _ByCall) -> Array | None:
        """The terms ``(n, k, t, size)`` of a vector that one call uses."""
        own = self.of(part.parameters)
        if len(own) != 1 or part.size > (g := gradients(own[0])).shape[3]:
            return None
        xp, (n, k, t, features) = backend_of(g).xp, g.shape
        g = xp.reshape(xp.permute_dims(g, (0, 2, 1, 3)), (n * t, k, 1, features))
        terms = self._packed(
            part, lambda index: as_matrix(inputs(index))[:, None, :], lambda _: g, g[:, :, 0, 0]
        )
        return xp.permute_dims(xp.reshape(terms, (n, t, k, part.size)), (0, 2, 1, 3))

    def _dense(
        self,
        name: str,
        shape: tuple[int, ...],
        inputs: _ByCall,
        gradients: _ByCall,
        zeros: Array,
    ) -> Array:
        """One parameter's Jacobian ``(n, k, *shape)``."""
        xp, full_shape, terms = backend_of(zeros).xp, (*zeros.shape, *shape), []
        for index in self.of([name]):
            match = self.matches[index]
            if self.weights[index] == name:
                flat = match.jacobian(inputs(index), gradients(index), math.prod(shape)).dense()
                alone = Part(name, match.layout.kind, (name,), (shape,), split=match.layout.split)
                terms.append(alone.unpack(flat)[name])
            if self.biases[index] == name:
                terms.append(xp.reshape(xp.sum(gradients(index), axis=2), full_shape))
        if terms:
            return add_up(terms)
        return xp.broadcast_to(xp.reshape(zeros, (*zeros.shape, *[1] * len(shape))), full_shape)
