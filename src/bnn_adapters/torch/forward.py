"""One recorded forward pass, and the Jacobians that follow from it."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bnn_adapters.torch.graph import Graph, gradients
from bnn_adapters.torch.primitives import widened
from bnn_adapters.torch.recorder import Recorder
from bnn_adapters.torch.uses import Use
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import DirectJacobian, FactoredJacobian
from bnncore.maths.linalg import project, with_ones
from bnncore.networks import checks
from bnncore.networks.tap import Part

Layouts = tuple[bool, ...]
"""For each use, whether its rows are interleaved, as in ``(time, batch)``, or follow each other."""


_PROJECTIONS = 4


def _normal(*shape: int) -> Tensor:
    """Draws that are the same each time, and leave the global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _split_rows(x: Tensor, rows: int, interleaved: bool) -> Tensor:
    """``(k, positions, features)`` as ``(rows, k, positions / rows, features)``."""
    if interleaved:
        return torch.unflatten(x, 1, (x.shape[1] // rows, rows)).permute(2, 0, 1, 3)
    return torch.unflatten(x, 1, (rows, x.shape[1] // rows)).transpose(0, 1)


def _summed(name: str, use: Use, a: Tensor | None, g: Tensor) -> Tensor:
    """What a use adds to the dense Jacobian ``(n, k, size)`` of its weight or its bias."""
    if name == use.bias or a is None:
        return g.sum(2)
    return FactoredJacobian(a, g).dense() if use.is_map else (g * a[:, None]).sum(2)


class Forward:
    """A model's `outputs` for some `inputs`, with what the recorder saw on the way.

    Attributes
    ----------
    elsewhere
        The chosen parameters that reach the outputs by another way than the recorded uses.
    epsilon, least
        The precision of the narrowest dtype on the way, and a size that is safe from underflow.
    """

    def __init__(
        self,
        inputs: Any,
        outputs: Tensor,
        recorder: Recorder,
        chosen: Mapping[str, Tensor],
        differentiable: bool,
    ) -> None:
        self.inputs, self.outputs, self.rows = inputs, outputs, len(outputs)
        self.uses, self.differentiable = recorder.uses, differentiable
        self.merges_rows, self.transformed = recorder.merges_rows, recorder.transformed
        self.calls = hash(tuple(recorder.calls))
        self._recorder, self._chosen, self._graph = recorder, chosen, Graph(outputs)
        self._inputs: dict[int, Tensor] = {}
        self.elsewhere = self._graph.reached(chosen)
        kinds = [torch.finfo(d) for d in {outputs.dtype, *recorder.dtypes} if d.is_floating_point]
        self.epsilon = max(kind.eps for kind in kinds)
        self.least = max(kind.tiny for kind in kinds) ** 0.5
        if outputs.is_cuda and torch.float32 in recorder.dtypes:
            self.epsilon = max(self.epsilon, 2.0**-10)  # products there may be in TF32
        if lost := recorder.inside_functions - self._graph.given_to_functions(chosen):
            raise InvalidValueError(
                f"{sorted(lost)} are used inside an autograd.Function that does not take them as "
                "arguments, so autograd cannot give their Jacobian. If that is activation "
                "checkpointing, pass use_reentrant=False or switch it off."
            )

    @functools.cached_property
    def looks_at_data(self) -> bool:
        """Whether other values of the same shape could put the rows in other places."""
        return self._recorder.reads_data or self._graph.may_reorder()

    def without_gradient(self) -> list[str]:
        """The chosen parameters that the model uses, but only with gradients off."""
        reached = self.elsewhere | self._graph.reached(self._recorder.stand_ins)
        return [name for name in self._chosen if name in self._recorder.ungraphed - reached]

    def _require_graph(self, available: bool) -> None:
        if not available:
            raise InvalidValueError(
                f"Inside this torch.func transform, autograd cannot reach {list(self._chosen)}. "
                "Predict whole batches outside it, with inputs that require a gradient if you "
                "need one."
            )

    def _gradients(
        self, variables: list[Tensor], directions: Tensor, differentiable: bool
    ) -> list[Tensor]:
        self._require_graph(self.outputs.requires_grad or not self.transformed)
        try:
            return gradients(self.outputs, variables, directions, differentiable)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InvalidValueError(
                f"torch cannot differentiate the model's outputs in {list(self._chosen)}: {error}"
            ) from error

    def _layer_inputs(self, index: int) -> Tensor:
        """What a use's weight multiplies, ``(1, positions, features)``."""
        if index not in self._inputs:
            with torch.set_grad_enabled(self.differentiable):
                x = self.uses[index].inputs()[None]
            self._inputs[index] = x if self.differentiable else x.detach()
        return self._inputs[index]

    def output_gradients(self, directions: Tensor) -> list[Tensor]:
        """The gradients ``(k, positions, features)`` at each use's output."""
        found = self._gradients([use.term for use in self.uses], directions, self.differentiable)
        return [use.by_position(g) for use, g in zip(self.uses, found, strict=True)]

    def direct(self, parts: Sequence[Part]) -> DirectJacobian | None:
        """The Jacobian, if the outputs are those of the only layer, untouched.

        It rests on no guess: nothing follows the layer, and each position is a row of its own.
        """
        if self.elsewhere or len(self.uses) != 1 or len(parts) != 1 or not self._factors(parts[0]):
            return None
        (use,), own, outputs = self.uses, self.uses[0].output, self.outputs
        same_axis = outputs.shape[-1] == use.features if outputs.ndim > 1 else use.features == 1
        whole = outputs.numel() == own.numel() and outputs.is_contiguous() and own.is_contiguous()
        reshaped = outputs._base is own and outputs.requires_grad and same_axis and whole
        if use.channel != -1 or own._version != use.version or not (outputs is own or reshaped):
            return None
        a = self._layer_inputs(0)[0, :, None, :]
        return DirectJacobian(with_ones(a) if len(parts[0].parameters) == 2 else a, use.features)

    def _factors(self, part: Part) -> bool:
        """Whether every use of the part's parameters is a linear map with just these."""
        weight, *bias = part.parameters
        return part.kind == "matrix" and all(
            use.is_map and use.weight == weight and bias in ([], [use.bias])
            for use in self.uses
            if use.weight in part.parameters or use.bias in part.parameters
        )

    def factored(self, part: Part, g: list[Tensor], layouts: Layouts, blank: Tensor) -> Jacobian:
        """A part's Jacobian from the `output_gradients`. `blank` is zeros of shape ``(n, k)``."""

        def pair(index: int, with_inputs: bool) -> Any:
            own = _split_rows(g[index], len(blank), layouts[index])
            if not with_inputs:
                return None, own
            return _split_rows(self._layer_inputs(index), len(blank), layouts[index])[:, 0], own

        if not self._factors(part):
            totals = {}
            for name, shape in zip(part.parameters, part.shapes, strict=True):
                total = blank[..., None].expand(-1, -1, torch.Size(shape).numel())
                for index, use in enumerate(self.uses):
                    if name == use.weight:
                        total = total + _summed(name, use, *pair(index, True))
                    if name == use.bias:
                        total = total + _summed(name, use, *pair(index, False))
                totals[name] = total.reshape(*blank.shape, *shape)
            return DenseJacobian(part.pack(totals))
        name, out = part.parameters[0], part.shapes[0][0]
        pairs = [pair(index, True) for index, use in enumerate(self.uses) if use.weight == name]
        if not pairs:  # a layer that these rows did not reach
            a = blank.new_zeros(len(blank), 0, part.size // out)
            return FactoredJacobian(a, blank.new_zeros(*blank.shape, 0, out))
        a, own = pairs[0]
        if len(pairs) > 1:
            a, own = torch.cat([a for a, _ in pairs], 1), torch.cat([g for _, g in pairs], 2)
        return FactoredJacobian(with_ones(a) if len(part.parameters) == 2 else a, own)

    def by_autograd(self, parts: Sequence[Part], directions: Tensor) -> dict[str, Jacobian]:
        """The parts' Jacobians ``(1, k, d)``, summed over the rows, with no guess about uses."""
        self._require_graph(not self.transformed)
        names, stand_ins = [n for p in parts for n in p.parameters], self._recorder.stand_ins
        leaves = [(name, self._chosen[name]) for name in names]
        leaves += [(name, stand_ins[name]) for name in names if name in stand_ins]
        found = self._gradients([leaf for _, leaf in leaves], directions, self.differentiable)
        totals: dict[str, Tensor] = {}
        for (name, _), x in zip(leaves, found, strict=True):
            totals[name] = totals[name] + x if name in totals else widened(x)
        return {part.name: DenseJacobian(part.pack(totals)[None]) for part in parts}

    def examine(
        self, directions: Tensor, g: list[Tensor], parts: Collection[Part]
    ) -> tuple[Layouts | None, list[str], bool]:
        """Test the `output_gradients` `g` of some directions with one more backward pass.

        Its direction mixes the others with weights that differ by row. So a position's gradient
        is the same mix of `g` only under the weights of the row that the position belongs to.
        Summed against the layers' inputs, those gradients must give autograd's own in `parts`.

        Returns the layouts (None if the rows cannot be told apart), the parameters that have a
        use which was not seen, and whether every row put every use to the test.
        """
        draws = _normal(*directions.shape[:2])
        weights = checks.random_weights(directions, draws.to(directions), self.least)
        stand_ins = {n: self._recorder.stand_ins[n] for part in parts for n in part.parameters}
        variables = [*(use.term for use in self.uses), *stand_ins.values()]
        found = self._gradients(variables, checks.combine(weights, directions), False)
        mixed = [use.by_position(x) for use, x in zip(self.uses, found, strict=False)]
        named = dict(zip(stand_ins, found[len(mixed) :], strict=True))
        with torch.no_grad():
            layouts = [
                self._layout(*triple, weights) for triple in zip(self.uses, g, mixed, strict=True)
            ]
            as_one_row = (False,) * len(mixed), weights.new_zeros(1, 1)
            failed = checks.unexplained(
                {part.name: self.factored(part, mixed, *as_one_row) for part in parts},
                {part.name: widened(part.pack(named))[0] for part in parts},
                self.epsilon**0.5,
            )
        unseen = [name for part in parts if part.name in failed for name in part.parameters]
        if None in layouts:
            return None, unseen, False
        idle = ~weights.any(1)
        thorough = not idle.all() and all(
            (_split_rows(x, self.rows, bool(layout)).flatten(1).any(1) | idle).all()
            for x, layout in zip(mixed, layouts, strict=True)
            if x.numel()
        )
        return tuple(map(bool, layouts)), unseen, thorough

    def _layout(self, use: Use, g: Tensor, mixed: Tensor, weights: Tensor) -> bool | None:
        """Whether a use's rows are interleaved; None if neither order explains its gradients."""
        if self.rows == 1 or use.positions == 0:
            return False
        if use.positions % self.rows:
            return None
        if use.features > _PROJECTIONS:  # a few random mixes of the features show as much
            mix = _normal(use.features, _PROJECTIONS).to(g)
            g, mixed = project(g, mix), project(mixed, mix)
        by_shape = use.term.ndim > 2 and len(use.term) != self.rows == use.term.shape[1]
        for interleaved in (by_shape, not by_shape):
            found = checks.combine(weights, _split_rows(g, self.rows, interleaved))
            if checks.same_rows(found, _split_rows(mixed, self.rows, interleaved), self.epsilon):
                return interleaved
        return None
