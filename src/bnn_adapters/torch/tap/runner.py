"""Running a private copy of a model under the recorder."""

import contextlib
import sys
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from bnn_adapters.torch.inputs import (
    DEVICE_ERRORS,
    call_model,
    map_tensors,
    member,
    named_tensors,
    run_model,
    tensors_in,
)
from bnn_adapters.torch.precision import EAGER, PLAIN_ATTENTION, exact_passes
from bnn_adapters.torch.primitives import untransformed
from bnn_adapters.torch.private import PrivateCopy
from bnn_adapters.torch.tap.forward import Forward
from bnn_adapters.torch.tap.recorder import InnerDerivative, Recorder
from bnn_adapters.torch.tap.trail import Substitution, Trail
from bnncore.backend.pickles import stored
from bnncore.networks.calling import count_rows
from bnncore.networks.whole import Whole
from bnncore.rules.book import RuleBook


def detached(x: Tensor) -> Tensor:
    """`x` without its history. It still requires a gradient, which the model may take."""
    return x.detach().requires_grad_() if x.requires_grad and untransformed() else x.detach()


@stored
class Runner:
    """A model, and what has been learnt about how to call it.

    Of the `chosen` parameters, the `unwatched` have a use that the recorder cannot see or whose
    rule was wrong, and the `indirect` have uses that it cannot follow inside ``torch.func``.
    """

    heads: tuple[str, ...] = ()  # as in the tap's readout

    def __init__(self, model: nn.Module, rules: RuleBook) -> None:
        self.model, self._rules = model, rules
        self.chosen: Collection[str] = ()
        self.unwatched, self.indirect, self._shared = set[str](), set[str](), set[str]()
        self.narrows = self._differentiates = False  # narrows: floating inputs to half precision

    def anew(self) -> "Runner":
        """A runner of the same model and rules that has learnt nothing yet."""
        runner = Runner(self.model, self._rules)
        runner.heads = self.heads
        return runner

    @property
    def like(self) -> Tensor:
        """The model's first floating-point parameter."""
        return next(p for p in self.model.parameters() if p.is_floating_point())

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The context in which all other methods must be called."""
        exact = exact_passes(self.model.parameters(), list(self.model.modules()))
        # Unless the compiler is imported, nothing is compiled.
        eager = EAGER if "torch._dynamo" in sys.modules else contextlib.nullcontext()
        with torch.inference_mode(False), torch.enable_grad(), exact, eager:
            yield

    def copy(self, free: Collection[str], values: Mapping[str, Tensor] | None = None) -> Trail:
        """A copy of the model for one pass, which builds a graph for the `free` parameters.

        A model that takes derivatives itself may need the whole graph.
        """
        trail = Trail(PrivateCopy(self.model, values))
        for name, p in trail.parameters.items():
            p.requires_grad = name in free or (self._differentiates and p.requires_grad)
        return trail

    def take(self, inputs: object, rows: slice | list[int]) -> object:
        """Select some rows. An input that all rows share stays whole, even if it is that long."""
        named = named_tensors(inputs)
        count = count_rows(named)
        self._shared |= {name for name, x in named.items() if x.shape[:1] != (count,)}
        by_row = {id(x) for name, x in named.items() if name not in self._shared}
        return map_tensors(lambda x: x[rows] if id(x) in by_row else x, inputs)

    def arguments(self, inputs: object) -> object:
        """A copy of the inputs for the model, whose first activation may work in place."""
        dtype = self.like.dtype if self.narrows else None
        return map_tensors(
            lambda x: x.to(dtype if x.is_floating_point() else None, copy=True), inputs
        )

    def adapt(self, inputs: object) -> None:
        """A model in half precision may need that of its inputs, or be harmed by it."""
        self.narrows = self.narrows or (self.like.itemsize < 4 and not self.accepts(inputs))

    def accepts(self, inputs: object) -> bool:
        """Whether the model runs on these inputs."""
        try:
            run_model(PrivateCopy(self.model).model, self.arguments(inputs), self.heads)
        except DEVICE_ERRORS:
            raise
        except (RuntimeError, IndexError):
            return False
        return True

    def attempt(self, inputs: object) -> tuple[Tensor | None, float | None]:
        """The outputs and the loss that the model gives for these inputs, if it takes them."""
        model = self.copy(()).model
        try:
            self.adapt(inputs)
            result = call_model(model, self.arguments(inputs))
        except DEVICE_ERRORS:
            raise
        except Exception:  # it may need labels, or have no use for them
            return None, None
        logits, loss = (member(result, name) for name in ("logits", "loss"))
        losses = [x for x in tensors_in(loss) if x.ndim == 0 or loss is not result]
        outputs = logits.detach() if isinstance(logits, Tensor) and logits.ndim else None
        return outputs, float(losses[0].detach().sum()) if losses else None

    def run(
        self,
        inputs: object,
        watch: bool,
        differentiable: bool = False,
        values: Mapping[str, Tensor] | None = None,
    ) -> Forward:
        """Run the model once, and record the uses of the chosen parameters if `watch` is true.

        `values` stand in for the parameters of those names.
        """
        rows = 0 if isinstance(inputs, Whole) else count_rows(named_tensors(inputs))
        trail = self.copy(self.chosen, values)
        inputs = inputs if differentiable else map_tensors(detached, inputs)
        arguments, chosen = self.arguments(inputs), {k: trail.parameters[k] for k in self.chosen}
        watched = chosen.keys() - self.unwatched if watch else ()
        recorder = Recorder(
            trail, arguments, chosen, watched, rows, self._differentiates, self._rules
        )
        try:
            with contextlib.ExitStack() as stack:
                if differentiable or self._differentiates:
                    stack.enter_context(PLAIN_ATTENTION)
                if values:
                    pairs = self.model.named_parameters()
                    held = {id(trail.parameters[name]): p for name, p in pairs}
                    stack.enter_context(Substitution({}, held))
                with recorder:
                    outputs = run_model(trail.model, arguments, self.heads)
        except InnerDerivative as found:
            self.unwatched.update(found.names)
            self._differentiates = True
            return self.run(inputs, watch, differentiable, values)
        if isinstance(inputs, Whole):
            rows = len(outputs) if outputs.ndim else 1
        return Forward(inputs, outputs, rows, recorder, chosen, differentiable)
