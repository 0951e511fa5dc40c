"""Running a model in eval mode under the recorder, and leaving it as it was."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bnn_adapters.torch.forward import Forward
from bnn_adapters.torch.inputs import map_tensors, named_tensors, run_model
from bnn_adapters.torch.models import switched
from bnn_adapters.torch.precision import exact_passes
from bnn_adapters.torch.primitives import untransformed
from bnn_adapters.torch.recorder import InnerDerivative, Recorder
from bnncore import InvalidValueError
from bnncore.extend import RuleBook, count_rows

# A model's flags are switched while it is used, so threads take turns with it.
_LOCKS: "weakref.WeakKeyDictionary[nn.Module, threading.RLock]" = weakref.WeakKeyDictionary()
_LATE = (
    "A prediction that is differentiable in its inputs cannot go through activation "
    "checkpointing, which would run the model again after its eval mode and requires_grad flags "
    "were put back. Switch checkpointing off, or call model.eval() and freeze all parameters "
    "outside subset."
)


def detached(x: Tensor) -> Tensor:
    """`x` without its history. It still requires a gradient, which the model may take."""
    return x.detach().requires_grad_() if x.requires_grad and untransformed() else x.detach()


class Runner:
    """A model, and what has been learnt about how to call it.

    Attributes
    ----------
    like
        Its first parameter.
    chosen
        The parameters that a graph is built for.
    unwatched
        Those of them that have a use which the recorder cannot see, or whose rule was wrong.
    indirect
        Those of them whose uses the recorder cannot follow inside ``torch.func``.
    narrows
        Whether floating inputs must be narrowed to the model's half precision.
    """

    def __init__(self, model: nn.Module, rules: RuleBook) -> None:
        self.model, self.like, self._rules = model, next(model.parameters()), rules
        self.chosen: dict[str, Tensor] = {}
        self.unwatched, self.indirect = set[str](), set[str]()
        self.narrows = self._switched = self._differentiates = self._is_scripted = False
        self._shared: set[str] = set()
        self._flags = contextlib.ExitStack()

    def anew(self) -> "Runner":
        """A runner of the same model and rules that has learnt nothing yet."""
        return Runner(self.model, self._rules)

    def turn(self) -> contextlib.AbstractContextManager[object]:
        """A context in which no other thread is inside `evaluating`."""
        return _LOCKS.setdefault(self.model, threading.RLock())

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model in eval mode. All other methods must be called inside this context."""
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(self.turn())
            parameters, modules = list(self.model.parameters()), list(self.model.modules())
            self.like, self._switched = parameters[0], any(m.training for m in modules)
            self._is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in modules)
            enter(torch.inference_mode(False))
            enter(torch.enable_grad())
            enter(exact_passes(parameters, modules))
            enter(switched(modules, "training", False))
            for parameter in (p for p in parameters if p.is_leaf):  # it may call backward()
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            # Inside the model, too, no rank may wait for another that has fewer batches.
            parallel = [m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel)]
            enter(switched(parallel, "broadcast_buffers", False))
            enter(switched(parallel, "require_backward_grad_sync", False))
            if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled
                enter(torch.compiler.set_stance("force_eager"))
            enter(self._flags)
            # Loading a state_dict may have put new objects in the parameters' places.
            self.choose(list(self.chosen))
            yield

    def choose(self, names: Collection[str]) -> None:
        """Until `evaluating` ends, build a graph for these parameters and for no others.

        A checkpoint must find the same flags when the backward pass runs it again. A model that
        takes derivatives itself may need the whole graph.
        """
        self._flags.close()
        parameters = dict(self.model.named_parameters())
        self.chosen = {name: parameters.pop(name) for name in names}
        others = list(parameters.values()) if names and not self._differentiates else []
        self._switched |= any(p.requires_grad for p in others)
        self._switched |= not all(p.requires_grad for p in self.chosen.values())
        self._flags.enter_context(switched(others, "requires_grad", False))
        self._flags.enter_context(switched(self.chosen.values(), "requires_grad", True))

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

    def accepts(self, inputs: object) -> bool:
        """Whether the model runs on these inputs."""
        try:
            run_model(self.model, self.arguments(inputs))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):
            return False
        return True

    def run(self, inputs: object, watch: bool, differentiable: bool = False) -> Forward:
        """Run the model once, and record the uses of the chosen parameters if `watch` is true."""
        rows = count_rows(named_tensors(inputs))
        inputs = inputs if differentiable else map_tensors(detached, inputs)
        arguments, watched = self.arguments(inputs), self.chosen.keys() - self.unwatched
        data = [x for x in named_tensors(arguments).values() if x.shape[:1] == (rows,)]
        recorder = Recorder(
            self.chosen, watched if watch else (), rows, self._differentiates, self._rules, data
        )
        try:
            with contextlib.ExitStack() as stack:
                # Fused kernels have no second derivative.
                if differentiable or self._differentiates:
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                if differentiable and self._switched:
                    stack.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(_LATE))
                with recorder:
                    outputs = run_model(self.model, arguments)
        except InnerDerivative as found:
            self.unwatched.update(found.names)
            self._differentiates = True
            self.choose(list(self.chosen))
            return self.run(inputs, watch, differentiable)
        except RuntimeError as error:
            if _LATE in str(error):
                raise InvalidValueError(_LATE) from error
            raise
        if self._is_scripted:  # the recorder does not see inside
            recorder.entries = None
        return Forward(inputs, outputs, rows, recorder, self.chosen, differentiable)
