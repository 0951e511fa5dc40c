"""Which of a torch model's parameters a subset stands for, as far as the rows have shown."""

from abc import abstractmethod
from collections.abc import Collection, Sequence

import torch
from torch import nn

from bnn_adapters.torch.layers.parameters import drawn_parameters, require_no_pass, rho_ids
from bnn_adapters.torch.tap.forward import Forward
from bnn_adapters.torch.tap.runner import Runner
from bnn_adapters.torch.tap.survey import Survey, by_any_name
from bnncore import InvalidValueError
from bnncore.networks.calling import select
from bnncore.networks.tap import LeftOutError, Tap

_ROUTED_ROWS = 256


class Choosing(Tap):
    """A parameter that has not reached the outputs is dormant, and joins once some rows need it."""

    _model: nn.Module
    _runner: Runner
    _trainable: Collection[str]
    _surveyed: frozenset[object] = frozenset()

    @abstractmethod
    def _measure(self, probe: object, names: Sequence[str]) -> Forward:
        """Choose these parameters, and find their parts and the costs from some rows."""

    def _is(self, *words: str) -> bool:
        return isinstance(self._subset, str) and self._subset in words

    def _only_trainable(self, names: Collection[str]) -> frozenset[str]:
        if names and set(names).isdisjoint(self._trainable):
            raise InvalidValueError(
                f"subset={self._subset!r} has no trainable parameter: {sorted(names)[:4]} are "
                "frozen (requires_grad is False), and frozen parameters are left out."
            )
        return frozenset(names).intersection(self._trainable)

    def _choose(self, probe: object, inputs: object) -> None:
        """Make the first choice, from a `probe` of the first batch's `inputs`."""
        model = self._model
        require_no_pass(drawn_parameters(model), "A Laplace posterior")
        for name, module in model.named_modules() if self._is("last_layer") else ():
            own = module.parameters(recurse=False)
            if isinstance(module, torch.jit.ScriptModule) and any(p.ndim > 1 for p in own):
                raise InvalidValueError(
                    f"{name or 'The model'!r} is TorchScript, inside which no last layer can be "
                    "found. Pass the model that it was made from, or name the layer as subset."
                )
        rhos = rho_ids(model)  # the prior would count them as weights
        weights = {name for name, p in model.named_parameters() if id(p) not in rhos}
        aliases, every = by_any_name(model), self._is("all", "last_layer")
        named = aliases if every else select(self._subset, list(aliases), ".")
        self._dormant = self._only_trainable(weights.intersection(map(aliases.get, named)))
        found = Survey.of(self._runner, probe, self._trainable)
        if found.reads_data and self._dormant - found.reached:  # other rows may take other ways
            probe = self.take(inputs, slice(_ROUTED_ROWS))
            found = Survey.of(self._runner, probe, self._trainable)
        if self._is("last_layer") and not self._only_trainable(found.last):
            raise InvalidValueError(
                "No last layer was found; give its parameters' names as subset."
            )
        if not self._wanted(found) & found.reached:
            raise InvalidValueError(
                f"The model's outputs have no gradient in {sorted(self._wanted(found))[:8]}, so "
                "every variance would be 0. Give a subset with layers that run and reach the "
                "outputs, and take any detach or no_grad out of their way."
            )
        self._include(probe, found)

    def _wanted(self, found: Survey) -> frozenset[str]:
        return self._dormant & found.last if self._is("last_layer") else self._dormant

    def _include(self, inputs: object, found: Survey | None = None) -> None:
        found = found or Survey.of(self._runner, inputs, self._trainable)
        wanted = self._wanted(found)
        names = {*self.parameter_names, *(wanted & found.reached)}
        self._unreached = sorted(wanted & found.touched - found.reached)
        self._dormant -= found.reached
        run = self._measure(inputs, [k for k, _ in self._model.named_parameters() if k in names])
        self._surveyed |= {(run.calls, self._dormant & run.trail.touched)}
        last = dict(self._last_layers)
        for part in (part for part in self.parts if found.last.intersection(part.parameters)):
            own = (use for use in run.uses if use.weight and use.weight.name in part.parameters)
            positions = sum(use.positions for use in own) if part.kind != "other" else 0
            last[part.name] = -(-positions // run.rows)
        self._last_layers = last

    def _require_chosen(self, run: Forward) -> None:
        """Refuse a pass that needs a dormant parameter."""
        key = run.calls, self._dormant & run.trail.touched
        if key[1] and key not in self._surveyed and not run.transformed:
            found = Survey.of(self._runner, self.copy(run.inputs), self._trainable)
            if needed := self._wanted(found) & found.reached:
                raise LeftOutError.of(sorted(needed), self.copy(run.inputs))
            self._surveyed |= {key}

    def _require_named(self) -> None:
        if not self._is("all", "last_layer"):
            aliases = by_any_name(self._model)
            idle = set(self._trainable).difference(self.parameter_names)
            select(self._subset, list(aliases), ".", {x for x in aliases if aliases[x] not in idle})
