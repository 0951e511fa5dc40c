"""From the uses in one forward pass to the parts of a posterior and their Jacobians.

The core combines the uses of whole parameters. Two things are added here. A slice of a parameter
counts as a parameter of its own. And where a use takes a tensor that was computed from parameters,
each row's gradient in that tensor goes back through the computation, which has no rows itself.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import Node

from bnn_adapters.torch.primitives import widened
from bnn_adapters.torch.tap.graph import Graph, stacked_gradients
from bnn_adapters.torch.tap.uses import Source, Use
from bnn_adapters.torch.tap.views import WeightView, runs
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.networks.part import Part
from bnncore.networks.uses import LayerUses

ByIndex = Callable[[int], Tensor]


class Layering:
    """The `recorded` uses, as they bear on a model's `outputs`.

    The outputs of `uses` have rows, and all rows share those of `shared`. `graph` leads back to the
    computed tensors that uses take, and the `computed` parameters reach those outside any use.
    """

    def __init__(
        self, recorded: Sequence[Use], outputs: Tensor, chosen: Mapping[str, Tensor]
    ) -> None:
        self._recorded, self._outputs, self._chosen = recorded, outputs, chosen
        sources = [own for use in recorded for own in use.sources if own.is_computed]
        self.graph = Graph(outputs, stops=[own.tensor for own in sources])
        self._sources = [own for own in sources if own.tensor in self.graph]
        behind = Graph(*(own.tensor for own in self._sources))
        self.computed = behind.reached(chosen) if sources else set()
        self.uses, self.shared = list[Use](), list[Use]()
        for use in recorded:
            # Inside torch.func there may be no graph to say which uses reach the outputs.
            kept = (use.is_plain and use.reads_data) or outputs.grad_fn is None
            has_rows = kept or use.term in self.graph
            if (has_rows or use.term in behind) and not self._joins(use):
                (self.uses if has_rows else self.shared).append(use)
        every = self.every = [*self.uses, *self.shared]
        self._core = LayerUses(
            [use.match for use in every],
            [use.weight and use.weight.label for use in every],
            [use.bias and use.bias.label for use in every],
        )

    @functools.cached_property
    def _readers(self) -> Counter[Node | None]:
        return Graph(self._outputs).readers()

    def _places(self, view: WeightView) -> tuple[Tensor, Tensor] | None:
        """The places of a use's output and of a view that has all of it, and alone reads it."""
        own, moved = view._replace(moves=()).places(), view.places()
        if own is None or moved is None or own.numel() != moved.numel():
            return None
        if view.summed:  # the sum may have a gradient although the use has none
            term, readers = self._recorded[int(view.source)].term, self._readers
            if not readers[term.grad_fn] or any(readers[node] > 1 for node in view.nodes):
                return None
        return own, moved

    def _joins(self, added: Use) -> bool:
        """Make a bias that is added after a layer its own, if the output had no other reader."""
        view, bias = added.follows, added.weight
        if view is None or bias is None or bias.is_computed or isinstance(view.source, str):
            return False
        use = self._recorded[view.source]
        if use.bias or not use.match.is_dense_layer or not (places := self._places(view)):
            return False
        axes = (own.match.layout.feature_axes for own in (use, added))
        before, after = (runs(*pair) for pair in zip(places, axes, strict=True))
        if before == after:
            use.bias, use.is_plain = bias._replace(scale=bias.scale / view.scale), False
        return before == after

    def output_axis(self, use: Use, view: WeightView | None) -> int | None:
        """The axis of a use's features, if the outputs are this `view` of its positions in order.

        It is never the axis of rows, and outputs with no other axis count as having a last one.
        """
        if view is None or isinstance(view.source, str) or self._recorded[view.source] is not use:
            return None
        axes, outputs = use.match.layout.feature_axes, self._outputs
        if view.scale * use.gain != 1:
            return None
        if not (view.moves or view.summed) and axes == (-1,) and len(view.shape) > 1:
            return outputs.ndim - 1  # the usual case, which every batch meets
        if (places := self._places(view)) is None:
            return None
        own, moved = places
        moved = moved.view(outputs.shape)  # a single row may have been given its axis back
        moved = moved[:, None] if moved.ndim == 1 else moved
        features = [axis % own.ndim for axis in axes]
        wanted = runs(own, [*(k for k in range(own.ndim) if k not in features), *features])
        # With one feature, several axes may fit.
        for axis in (*(features if own.shape == moved.shape else ()), *reversed(range(moved.ndim))):
            order = [*(k for k in range(moved.ndim) if k != axis), axis]
            if axis and moved.shape[axis] == use.features and runs(moved, order) == wanted:
                return axis
        return None

    @property
    def indirect(self) -> set[str]:
        """The parameters whose uses can only be seen with autograd's graph."""
        unusual = (use for use in self.every if not use.is_plain or use in self.shared)
        return self.computed | {own.name for use in unusual for own in use.sources}

    @property
    def shared_size(self) -> int:
        """How many numbers each row's gradients in the shared and the computed tensors have."""
        tensors = (*(use.term for use in self.shared), *(own.tensor for own in self._sources))
        return sum(x.numel() for x in tensors)

    @functools.cached_property
    def _pieces(self) -> dict[str, dict[str, Source]]:
        """For each parameter, the slices of it that are used, or it whole, by their labels."""
        found: dict[str, dict[str, Source]] = {}
        for own in (own for use in self.every for own in use.sources):
            found.setdefault(own.name, {})[own.label] = own
        return found

    def _tiles(self, name: str) -> list[Source]:
        """The slices of a parameter in their order, if they hold each of its entries once."""
        pieces, stop = sorted(self._pieces.get(name, {}).values(), key=lambda x: x.start or 0), 0
        for own in pieces:
            if own.start != stop:
                return []
            stop += own.shape[0]
        return pieces if pieces and stop == len(self._chosen[name]) else []

    def parts(self, elsewhere: Collection[str]) -> tuple[Part, ...]:
        """Group the parameters. One is cut up only if a slice of it gets Kronecker factors."""
        irregular = {*elsewhere, *self.computed}
        tiles = {
            name: own for name in self._chosen.keys() - irregular if (own := self._tiles(name))
        }
        while True:
            arrays, slices = dict[str, Tensor](), dict[str, Source]()
            for name, parameter in self._chosen.items():
                cut = {x.label: x for x in tiles.get(name, ())}
                slices |= cut
                arrays |= {key: parameter[: x.shape[0]] for key, x in cut.items()} or {
                    name: parameter
                }
            loose = [own for own in self._pieces.values() if not own.keys() <= arrays.keys()]
            labels = {key for own in loose for x in own.values() for key in (x.name, x.label)}
            parts = [_cut(part, slices) for part in self._core.parts(arrays, irregular | labels)]
            factored = {name for part in parts if part.kind != "other" for name in part.parameters}
            if tiles.keys() <= factored:
                return tuple(parts)
            tiles = {name: own for name, own in tiles.items() if name in factored}

    def _labelled(self, part: Part) -> Part | None:
        """A part under the labels of its slices; None if other uses reach the same entries."""
        labels = []
        for name, start, shape in part.members:
            labels.append(Part.label(name, start, shape))
            others = (x for key, x in self._pieces.get(name, {}).items() if key != labels[-1])
            if name in self.computed or any(
                start is None or x.start is None or -x.shape[0] < x.start - start < shape[0]
                for x in others
            ):
                return None
        return part._replace(parameters=tuple(labels), starts=None) if part.starts else part

    def has_factors(self, part: Part) -> bool:
        """Whether a part is one layer in these uses."""
        own = self._labelled(part)
        return own is not None and self._core.has_factors(own)

    def jacobians(
        self,
        parts: Iterable[Part],
        inputs: ByIndex,
        gradients: ByIndex,
        zeros: Tensor,
        differentiable: bool,
    ) -> dict[str, Jacobian]:
        """The parts' Jacobians, from arguments as for `LayerUses.jacobian`.

        `inputs` is asked for `every` use, and `gradients` only for those that have rows.
        """
        found = _Pullback(self, inputs, gradients, zeros, differentiable)
        return {part.name: found.jacobian(part) for part in parts}


@dataclass
class _Pullback:
    """One call of `Layering.jacobians`.

    Closures that call each other would be a cycle, and keep the pass until a garbage collection.
    """

    layers: Layering
    inputs: ByIndex
    gradients: ByIndex
    zeros: Tensor
    differentiable: bool
    _totals: dict[str, Tensor] = field(default_factory=dict)

    def jacobian(self, part: Part) -> Jacobian:
        if own := self.layers._labelled(part):
            return self._by_uses(own)
        return DenseJacobian(part.pack({name: self._whole(name) for name in part.parameters}))

    def _by_uses(self, part: Part) -> Jacobian:
        return self.layers._core.jacobian(part, self.inputs, self._any_gradients, self.zeros)

    def _dense(self, own: Source) -> Tensor:
        found = self._by_uses(Part(own.label, "other", (own.label,), (own.shape,))).dense()
        return torch.reshape(torch.as_tensor(found), (*self.zeros.shape, *own.shape))

    @functools.cached_property
    def _pulled(self) -> dict[int | str, Tensor]:
        """Each row's gradients ``(n k, ...)`` at the shared uses and in the computed parameters."""
        layers = self.layers
        ends: dict[int | str, Tensor] = {name: layers._chosen[name] for name in layers.computed}
        ends |= {k: use.term for k, use in enumerate(layers.shared, len(layers.uses))}
        found = stacked_gradients(
            [own.tensor for own in layers._sources],
            list(ends.values()),
            [self._dense(own).flatten(0, 1) for own in layers._sources],
            self.differentiable,
        )
        return dict(zip(ends, found, strict=True))

    def _any_gradients(self, index: int) -> Tensor:
        if index < len(self.layers.uses):
            return self.gradients(index)
        found = self.layers.every[index].by_position(self._pulled[index])
        return torch.unflatten(found, 0, self.zeros.shape)

    def _whole(self, name: str) -> Tensor:
        if name not in self._totals:
            layers = self.layers
            total = self.zeros.new_zeros(*self.zeros.shape, *layers._chosen[name].shape)
            for own in layers._pieces.get(name, {}).values():
                into = total if own.start is None else total.narrow(2, own.start, own.shape[0])
                into += self._dense(own)
            if name in layers.computed:
                total = total + widened(self._pulled[name]).view_as(total)
            self._totals[name] = total
        return self._totals[name]


def _cut(part: Part, slices: Mapping[str, Source]) -> Part:
    """A part under the names of the parameters whose `slices` it has."""
    if slices.keys().isdisjoint(part.parameters):
        return part
    names = tuple(slices[key].name if key in slices else key for key in part.parameters)
    starts = tuple(slices[key].start if key in slices else None for key in part.parameters)
    return part._replace(parameters=names, starts=starts)
