"""Distributions on the parameters of any module, which are drawn once in each pass.

A parameter stays where it is and is the mean, and ``<name>_rho`` is registered beside it. The
outermost call of a module is a pass. It puts a draw in each module's ``__dict__``, where Python
looks before it asks the module for a parameter. So all code that reads the attribute, in whichever
module and however often, gets the same draw.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from bnn_adapters.torch.layers.rowwise import single_use_layers
from bnn_adapters.torch.layers.variational import (
    BayesianModule,
    gaussian_kl,
    output_draw,
    weight_draw,
)
from bnncore.backend.pickles import stored
from bnncore.errors import InvalidValueError
from bnncore.typing import Rng


@stored
class Turns:
    """The lock by which threads take turns with one model. A copy of the model gets a new one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __getstate__(self) -> bool:
        return True  # a lock cannot be copied

    def __setstate__(self, state: bool) -> None:
        self.lock = threading.RLock()


def _in_backward() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _require_forward_pass() -> None:
    if _in_backward():
        raise InvalidValueError(
            "Activation checkpointing ran a part of the model again after its weight draw was "
            "gone, so the gradients would be wrong. Run both the forward pass and backward() "
            "inside `with one_draw(model):`, and checkpoint with use_reentrant=False."
        )


@stored
class _Means(dict[str, Any]):
    """A module's parameters, which refuse a checkpointed function that had read their draws."""

    part: "DrawnParameters"

    def __getitem__(self, name: str) -> Any:
        if torch.is_grad_enabled() and name in self.part.fixed_rows and self.part.sampling:
            _require_forward_pass()
        return dict.__getitem__(self, name)


@stored
class DrawnParameters:
    """The distributions of one module's own parameters, and the stand-in for its ``forward``.

    It `is_root` if the module is the whole model: what follows a call of a part is unknown. It is
    `in_pass` once a pass has begun, and `local` if that has left it to this linear layer to draw.
    """

    def __init__(self, module: nn.Module, prior_sigma: float, turns: Turns) -> None:
        self.module, self.prior_sigma, self.turns, self.is_root = module, prior_sigma, turns, False
        self.fixed_rows: dict[str, int | None] = {}  # each parameter's row with no distribution
        self.apart: tuple[str, ...] = ()  # tied means whose distributions are not, as in format 2
        self.in_pass = self.local = False
        self.own_forward: Callable[..., object] | None = vars(module).get("forward")
        means = _Means(module._parameters)
        means.part = self
        vars(module).update(forward=self, _call_impl=self.call_with_hooks, _parameters=means)
        vars(module).update(_drawn_parameters=self, _drawn_sampling=True)

    @property
    def sampling(self) -> bool:
        """Whether to draw. It is kept on the module, where a Laplace posterior sees it change."""
        return bool(self.module._drawn_sampling)

    @sampling.setter
    def sampling(self, value: bool) -> None:
        vars(self.module)["_drawn_sampling"] = value

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """The module's real ``forward``, under the name that ``inspect.signature`` follows."""
        return self.own_forward or MethodType(type(self.module).forward, self.module)

    def __getstate__(self) -> dict[str, object]:
        require_no_pass([self], "Copying or saving the model")  # the copy would keep the draw
        return vars(self) | {"in_pass": False, "local": False}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        vars(self.module)["_call_impl"] = self.call_with_hooks  # earlier releases stored none

    def pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """The name, the mean and the rho of each parameter. An empty rho is no distribution."""
        for name in self.fixed_rows:
            mean, rho = (self.module._parameters.get(key) for key in (name, f"{name}_rho"))
            if mean is None or rho is None or rho.shape not in (mean.shape, (0,)):
                raise InvalidValueError(
                    f"{type(self.module).__name__}.{name} no longer matches {name}_rho. Resize, "
                    "prune or reparametrise a model before make_bayesian, and not after it."
                )
            if rho.numel():
                yield name, mean, rho

    def key(self, name: str) -> int:
        """What tied parameters have in common."""
        return id(self.module._parameters.get(f"{name}_rho" if name in self.apart else name))

    def kl_terms(self) -> dict[int, Tensor]:
        """The KL divergence of each parameter, by its `key`."""
        terms = {}
        for name, mean, rho in self.pairs():
            if (row := self.fixed_rows[name]) is not None:
                mean, rho = (torch.cat([x[:row], x[row + 1 :]]) for x in (mean, rho))
            terms[self.key(name)] = gaussian_kl(mean, rho, self.prior_sigma)
        return terms

    def draw(self, draws: dict[int, Tensor], rng: Rng = None) -> None:
        """Hide the means behind draws. Those of tied parameters are shared through `draws`."""
        for name, mean, rho in self.pairs():
            if (key := self.key(name)) not in draws:
                draw = weight_draw(mean, rho, rng)
                if (row := self.fixed_rows[name]) is not None:
                    draw = torch.cat([draw[:row], mean[row : row + 1], draw[row + 1 :]])
                draws[key] = draw
            vars(self.module)[name] = draws[key]

    def end_pass(self) -> None:
        """Show the means again."""
        self.in_pass = self.local = False
        for name in self.fixed_rows:
            vars(self.module).pop(name, None)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._in_turn(False, args, kwargs)

    def call_with_hooks(self, /, *args: object, **kwargs: object) -> object:
        """Stand in for the module's whole call, so that its own hooks see the draws too."""
        return self._in_turn(True, args, kwargs)

    def _in_turn(self, hooks: bool, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        # The backward pass may run on a thread of torch's, while the caller's holds the lock.
        if torch.compiler.is_compiling() or (self.in_pass and _in_backward()):
            return self._run(hooks, args, kwargs)
        with self.turns.lock:
            return self._run(hooks, args, kwargs)

    def _run(self, hooks: bool, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        parts = [] if self.in_pass else drawn_parameters(self.module)
        try:
            begin_pass(parts, single_use_layers(self.module) if parts and self.is_root else ())
            if hooks:
                return type(self.module)._call_impl(self.module, *args, **kwargs)
            return self._forward(args, kwargs)
        finally:
            for part in parts:
                part.end_pass()

    def _forward(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if self.local:
            x = args[0] if args else kwargs.get("input")
            if isinstance(x, Tensor) and x.ndim == 2 and x.layout == torch.strided:
                rhos = {name: rho for name, _, rho in self.pairs()}
                mean = cast(Tensor, self._plain_forward(x))
                w_rho, b_rho = rhos["weight"], rhos.get("bias")
                return output_draw(x, mean, w_rho, b_rho, functional.linear, None, None)
            self.draw({})  # the positions of a row share the weights
        return self._plain_forward(*args, **kwargs)

    def _plain_forward(self, /, *args: object, **kwargs: object) -> object:
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)  # torch.compile traces this


def drawn_parameters(model: nn.Module) -> list[DrawnParameters]:
    """Those of each module in `model` that has them."""
    return [vars(m)["_drawn_parameters"] for m in model.modules() if "_drawn_parameters" in vars(m)]


def rho_ids(model: nn.Module) -> set[int]:
    """The identities of the rhos, which are parameters but not weights of the model."""
    layers = [m for m in model.modules() if isinstance(m, BayesianModule)]
    rhos = [rho for layer in layers for rho in (layer.w_rho, layer.b_rho)]
    for part in drawn_parameters(model):
        rhos += [part.module._parameters.get(f"{name}_rho") for name in part.fixed_rows]
    return {id(rho) for rho in rhos if rho is not None}


def start_afresh(copy: nn.Module) -> nn.Module:
    """Rid a model's copy of the original's lock, and of a pass that another thread had begun."""
    turns = Turns()
    for part in drawn_parameters(copy):
        part.turns = turns
        part.end_pass()
    return copy


def begin_pass(
    parts: Sequence[DrawnParameters], single_use: Sequence[nn.Module], rng: Rng = None
) -> dict[int, Tensor]:
    """Draw all parameters but those of the `single_use` layers, and give the draws by key."""
    sampled = [part for part in parts if part.sampling and part.fixed_rows]
    if sampled:
        _require_forward_pass()
    draws: dict[int, Tensor] = {}
    for part in parts:
        part.end_pass()
        part.in_pass = True
    for part in sampled:
        plain = part.own_forward is None and part.module in single_use
        part.local = plain and "weight" in [name for name, _, _ in part.pairs()]
        if not part.local:
            part.draw(draws, rng)
    return draws


def require_no_pass(parts: Sequence[DrawnParameters], caller: str) -> None:
    """Refuse a call that needs new draws while this thread holds one."""
    for part in parts:
        if part.in_pass and part.turns.lock.acquire(blocking=False):
            is_own = part.in_pass  # another thread's pass may have just ended
            part.turns.lock.release()
            if is_own:
                raise InvalidValueError(
                    f"{caller} is not possible inside one_draw or the model's forward pass, where "
                    "the weights have been drawn already."
                )
