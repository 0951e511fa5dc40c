"""A torch module that takes each batch whole."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bnn_adapters.torch.primitives import widened
from bnn_adapters.torch.tap.forward import Forward
from bnn_adapters.torch.tap.interface import TorchTap
from bnncore.networks.checks import require_repeatable
from bnncore.networks.order import ParameterOrder
from bnncore.networks.part import Part
from bnncore.networks.whole import Whole, WholeBatches, WholePass


class WholeTorchTap(WholeBatches, TorchTap):
    def prepare(self, inputs: Any) -> None:
        if self._runner.chosen:
            return
        self._runner.adapt(inputs)
        require_repeatable(self, inputs, self._pass(inputs).epsilon)
        if self.parts:
            self._measure(inputs, self.parameter_names)
        else:
            self._choose(inputs, inputs)

    def _measure(self, probe: object, names: Sequence[str]) -> Forward:
        self._runner.chosen, state = names, self.state()
        self.parts = tuple(Part.other(name, state[name]) for name in names)
        self.output_cost = self._size
        return self._runner.run(probe, False)

    def _run(self, inputs: Whole, differentiable: bool) -> WholePass:
        run, order = self._runner.run(inputs, False, differentiable), ParameterOrder.of(self)
        if self.parts:
            self._require_chosen(run)

        def kept(x: Tensor) -> Tensor:
            return widened(x if differentiable else x.detach())

        def times(vectors: Tensor) -> Tensor | None:
            changes = self._derivatives.times(run, order, vectors)
            return None if changes is None else kept(changes)

        def transpose_times(directions: Tensor) -> Tensor:
            return kept(run.transpose_times(order.parts, directions, differentiable))

        return WholePass(kept(run.outputs), run.epsilon, times, transpose_times)
