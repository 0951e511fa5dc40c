"""One recorded forward pass, and the Jacobians that follow from it."""

import functools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from bnn_adapters.torch.inputs import DEVICE_ERRORS
from bnn_adapters.torch.primitives import fixed_draws, widened
from bnn_adapters.torch.tap.graph import gradients
from bnn_adapters.torch.tap.layering import Layering
from bnn_adapters.torch.tap.orders import RowOrders
from bnn_adapters.torch.tap.recorder import Recorder
from bnn_adapters.torch.tap.uses import Use
from bnncore import InvalidValueError
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import DirectJacobian
from bnncore.maths.linalg import project, with_ones
from bnncore.networks.calling import with_row_axis
from bnncore.networks.checks import GradientCheck
from bnncore.networks.part import Part
from bnncore.rules.book import RuleMatch

_PROJECTIONS = 4
SMALL_PASS = 2**23
"""Up to so many entries, a pass may take more rows or directions at once than it was asked to."""


def _split_rows(x: Tensor, rows: int, interleaved: bool) -> Tensor:
    """``(k, positions, features)`` as ``(rows, k, positions / rows, features)``."""
    if interleaved:
        return torch.unflatten(x, 1, (x.shape[1] // rows, rows)).permute(2, 0, 1, 3)
    return torch.unflatten(x, 1, (rows, x.shape[1] // rows)).transpose(0, 1)


def _few_features(x: Tensor) -> Tensor:
    """A few random mixes of the last axis of `x` ``(k, positions, features)``, for a test."""
    if x.shape[-1] <= 4 * _PROJECTIONS:
        return x
    mix = fixed_draws(_PROJECTIONS, x.shape[-1]).to(x)
    mixed = project(mix, x.flatten(0, 1).T).T  # quicker than x @ mix.T
    return torch.unflatten(mixed, 0, x.shape[:2])


def _packed(parts: Collection[Part], names: list[str], found: list[Tensor]) -> dict[str, Tensor]:
    """Each part's gradients, from some that add up wherever their `names` are the same."""
    totals: dict[str, Tensor] = {}
    for name, x in zip(names, found, strict=True):
        totals[name] = totals[name] + x if name in totals else widened(x)
    return {part.name: part.pack(totals) for part in parts}


class Forward:
    """A model's `outputs` for some `inputs`, with what the recorder saw on the way."""

    pulled: tuple[Tensor, Tensor] | None = None  # a random u and J'u, once a test has needed them

    def __init__(
        self,
        inputs: object,
        outputs: Tensor,
        rows: int,
        recorder: Recorder,
        chosen: Mapping[str, Tensor],
        differentiable: bool,
    ) -> None:
        self._view, outputs = recorder.view_of(outputs), with_row_axis(outputs, rows)
        self.inputs, self.outputs, self.rows = inputs, outputs, rows
        self.layers = Layering(recorder.uses, outputs, chosen)
        self.uses, self.differentiable = self.layers.uses, differentiable
        self.merges_rows, self.transformed = recorder.merges_rows, recorder.transformed
        self.calls, self.trail = hash(tuple(recorder.calls)), recorder.trail
        self.lengths = recorder.lengths
        self._recorder, self._chosen, self._graph = recorder, chosen, self.layers.graph
        self._untrusted = [use for use in self.layers.every if not use.match.trusted]
        self.elsewhere = self._graph.reached(chosen)  # by another way than the recorded uses
        kinds = [torch.finfo(d) for d in {outputs.dtype, *recorder.dtypes} if d.is_floating_point]
        self.epsilon = max(kind.eps for kind in kinds)  # of the narrowest dtype on the way
        self.smallest = max(kind.tiny for kind in kinds) ** 0.5  # safe from underflow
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

    @property
    def entries(self) -> int | None:
        """The numbers that the pass holds, if it is simple enough for that to be known."""
        entries = self._recorder.entries
        return None if entries is None or self.transformed or self.looks_at_data else entries

    def gradient(self, direction: Tensor) -> dict[str, Tensor]:
        """The gradient of ``sum(direction * outputs)``, in a pass that watched no uses."""
        found = self._gradients(list(self._chosen.values()), direction[:, None], False, False)
        return {name: x[0] for name, x in zip(self._chosen, found, strict=True)}

    def _require_graph(self, available: bool) -> None:
        if not available:
            raise InvalidValueError(
                f"Inside this torch.func transform, autograd cannot reach {list(self._chosen)}. "
                "Predict whole batches outside it, with inputs that require a gradient if you "
                "need one."
            )

    def _gradients(
        self, variables: list[Tensor], directions: Tensor, differentiable: bool, at_uses: bool
    ) -> list[Tensor]:
        """The gradients in the `variables`, after those at each use's output if `at_uses`."""
        uses = self.uses if at_uses else []
        variables = [*(use.term for use in uses), *variables]
        axes = [use.match.layout.feature_axes for use in uses]
        self._require_graph(self.outputs.requires_grad or not self.transformed)
        count = directions.shape[1]
        batched = at_uses and count > 1 and not torch.is_anomaly_enabled()
        batched = batched and self.entries is not None and count * self.entries <= SMALL_PASS
        try:
            return gradients(self.outputs, variables, directions, differentiable, axes, batched)
        except DEVICE_ERRORS:
            raise
        except RuntimeError as error:
            raise InvalidValueError(
                f"torch cannot differentiate the model's outputs in {list(self._chosen)}: {error}"
            ) from error

    def _layer_inputs(self, index: int) -> Tensor:
        """What a use's weight multiplies, ``(1, positions, features)``.

        It is not kept, since a convolution's patches can be many times the rest of the pass.
        """
        with torch.set_grad_enabled(self.differentiable):
            x = self.layers.every[index].inputs()[None]
        return x if self.differentiable else x.detach()

    def output_gradients(self, directions: Tensor) -> list[Tensor]:
        """The gradients ``(k, positions, features)`` at each use's output."""
        found = self._gradients([], directions, self.differentiable, True)
        return [use.by_position(g) for use, g in zip(self.uses, found, strict=True)]

    def untrusted_rule(self, part: Part) -> RuleMatch | None:
        """A call that uses the part, and whose rule is not built in."""
        for use in self._untrusted:
            if any(source.name in part.parameters for source in use.sources):
                return use.match
        return None

    def is_direct(self, parts: Sequence[Part]) -> bool:
        """Whether the outputs are those of the only layer, but for a cast, a view or other terms.

        Nothing then follows the layer, and each position is a row of its own.
        """
        return (
            not self.elsewhere
            and len(self.layers.every) == len(self.uses) == len(parts) == 1
            and self.uses[0].match.is_dense_layer
            and self.layers.has_factors(parts[0])
            and self.feature_axis is not None
        )

    @functools.cached_property
    def feature_axis(self) -> int | None:
        """The axis of the only layer's features, if the outputs are that layer's own."""
        return self.layers.output_axis(self.uses[0], self._view)

    def direct(self, part: Part) -> DirectJacobian:
        """The Jacobian of a part that `is_direct`."""
        inputs = self._layer_inputs(0)[0, :, None, :]
        with_bias = len(part.parameters) == 2
        return DirectJacobian(with_ones(inputs) if with_bias else inputs, self.uses[0].features)

    def by_rules(
        self, parts: Collection[Part], gradients: list[Tensor], orders: RowOrders, zeros: Tensor
    ) -> dict[str, Jacobian]:
        """The parts' Jacobians from the `output_gradients`. `zeros` has the shape ``(n, k)``."""

        def inputs(index: int) -> Tensor:
            x = self._layer_inputs(index)
            if index >= len(self.uses):  # all rows share it
                return x.expand(len(zeros), -1, -1)
            return _split_rows(x, len(zeros), orders[index])[:, 0]

        def by_row(index: int) -> Tensor:
            return _split_rows(gradients[index], len(zeros), orders[index])

        return self.layers.jacobians(parts, inputs, by_row, zeros, self.differentiable)

    def by_autograd(self, parts: Collection[Part], directions: Tensor) -> dict[str, Jacobian]:
        """The parts' Jacobians ``(1, k, d)``, summed over the rows, with no guess about uses."""
        found = self._parameter_gradients(parts, directions, self.differentiable)
        return {name: DenseJacobian(x[None]) for name, x in found.items()}

    def transpose_times(
        self, parts: Collection[Part], directions: Tensor, differentiable: bool
    ) -> Tensor:
        """Autograd's own gradients ``(k, d)`` in all `parts`, for `directions` ``(k, n, ...)``."""
        found = self._parameter_gradients(parts, directions.transpose(0, 1), differentiable)
        return torch.cat(list(found.values()), dim=1)

    def _parameter_gradients(
        self, parts: Collection[Part], directions: Tensor, differentiable: bool
    ) -> dict[str, Tensor]:
        """Each part's gradients ``(k, d)``, through the parameters and their stand-ins."""
        self._require_graph(not self.transformed)
        leaves = self._leaves(parts, self._chosen)
        found = self._gradients([leaf for _, leaf in leaves], directions, differentiable, False)
        return _packed(parts, [name for name, _ in leaves], found)

    def _leaves(self, parts: Collection[Part], own: Collection[str]) -> list[tuple[str, Tensor]]:
        """The stand-ins of the parts' parameters, and those parameters that are among `own`."""
        names = dict.fromkeys(name for part in parts for name in part.parameters)
        stand_ins = self._recorder.stand_ins
        leaves = [(name, self._chosen[name]) for name in names if name in own]
        return leaves + [(name, stand_ins[name]) for name in names if name in stand_ins]

    def _check(self, directions: Tensor) -> GradientCheck[Tensor]:
        draws = fixed_draws(*directions.shape[:2]).to(directions)
        return GradientCheck.of(directions.detach(), draws, self.smallest)

    def unexplained(
        self, parts: Collection[Part], jacobians: Mapping[str, Jacobian], directions: Tensor
    ) -> list[Part]:
        """The parts whose finished `jacobians` along `directions` differ from autograd's."""
        check = self._check(directions)
        found = self._parameter_gradients(parts, check.mix(directions), False)
        with torch.no_grad():
            failed = check.unexplained(
                {part.name: jacobians[part.name] for part in parts},
                {name: gradient[0] for name, gradient in found.items()},
                self.epsilon**0.5,
            )
        return [part for part in parts if part.name in failed]

    def examine(
        self, directions: Tensor, gradients: list[Tensor], parts: Collection[Part]
    ) -> tuple[RowOrders | None, list[str], bool]:
        """Test the `output_gradients` of some directions with one more backward pass.

        Gives the orders of the rows (None if they cannot be told apart), the parameters with a use
        that was not seen, and whether every row put every use to the test.
        """
        # The pass's direction mixes the others with weights that differ by row. So a position's
        # gradient is the same mix of `gradients` only under the weights of its own row. Summed
        # against the layers' inputs, those gradients must give autograd's own in `parts`.
        check = self._check(directions)
        leaves = self._leaves(parts, self.layers.computed)
        found = self._gradients([leaf for _, leaf in leaves], check.mix(directions), False, True)
        mixed = [use.by_position(x) for use, x in zip(self.uses, found, strict=False)]
        wanted = _packed(parts, [name for name, _ in leaves], found[len(mixed) :])
        with torch.no_grad():
            mixes = [_few_features(x) for x in mixed]
            triples = zip(self.uses, map(_few_features, gradients), mixes, strict=True)
            orders = [self._row_order(*triple, check) for triple in triples]
            # With the whole batch as one row, the uses are tested even if the orders are unknown.
            in_turn, zeros = (False,) * len(mixed), directions.new_zeros(1, 1)
            failed = GradientCheck(zeros + 1).unexplained(
                self.by_rules(parts, mixed, in_turn, zeros),
                {name: gradient[0] for name, gradient in wanted.items()},
                self.epsilon**0.5,
            )
        unseen = [name for part in parts if part.name in failed for name in part.parameters]
        if None in orders:
            return None, unseen, False
        idle = ~check.weights.any(1)
        thorough = not idle.all() and all(
            (_split_rows(x, self.rows, bool(order)).any((1, 2, 3)) | idle).all()
            for x, order in zip(mixes, orders, strict=True)
            if x.numel()
        )
        return tuple(map(bool, orders)), unseen, thorough

    def _row_order(
        self, use: Use, gradients: Tensor, mixed: Tensor, check: GradientCheck[Tensor]
    ) -> bool | None:
        """Whether a use's rows are interleaved; None if neither order explains its gradients."""
        if self.rows == 1 or use.positions == 0:
            return False
        if use.positions % self.rows:
            return None
        both = gradients, mixed
        by_shape = use.term.ndim > 2 and len(use.term) != self.rows == use.term.shape[1]
        for interleaved in (by_shape, not by_shape):
            by_row, mixed_by_row = (_split_rows(x, self.rows, interleaved) for x in both)
            if check.explains_rows(by_row, mixed_by_row, self.epsilon):
                return interleaved
        return None
