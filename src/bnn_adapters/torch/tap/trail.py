"""What a pass takes from outside itself, and how it is given something else instead."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.inputs import map_tensors
from bnn_adapters.torch.primitives import untransformed
from bnn_adapters.torch.private import PrivateCopy
from bnn_adapters.torch.tap.guard import SAMPLE, digest


class Trail:
    """The arguments of the calls in one pass through a private copy of a `model`.

    `touched` names the `parameters` that a call has taken. `own` is `PrivateCopy.tensors`.
    """

    def __init__(self, copy: PrivateCopy) -> None:
        self.model, self.parameters = copy.model, dict(copy.model.named_parameters())
        self.is_scripted, self.touched = copy.is_scripted, set[str]()
        self.own, self._names = copy.tensors, {id(p): k for k, p in self.parameters.items()}
        self._known = {id(x) for x in copy.saved_buffers}  # the guard reads those
        self._settings, self._constants = list[str](), list[Tensor]()

    def read(self, x: Any) -> Any:
        """Note an argument. Code that holds the user's own tensors gets the copy's instead."""
        if isinstance(x, Tensor):
            x = self.own.get(id(x), x)
            if name := self._names.get(id(x)):
                self.touched.add(name)
                self._settings.append(name)
            elif id(x) not in self._known and x.grad_fn is None and untransformed():
                self._known.add(id(x))
                self._constants.append(x)
        elif type(x) in (list, tuple):
            return type(x)(map(self.read, x))
        else:
            self._settings.append(repr(x))
        return x

    def made(self, result: object) -> None:
        """Note that some tensors are the pass's own."""
        self._known.update(map(id, result if isinstance(result, tuple | list) else (result,)))

    def signature(self) -> int:
        """A hash of the numbers, options and unsaved tensors that the calls have taken."""
        return hash((*self._settings, repr([digest(x, SAMPLE) for x in self._constants])))


class Substitution(TorchFunctionMode):
    """Gives each call other tensors in place of some, `by_id`.

    A table's padding entry has no gradient, so it stays as it is, or as it is in the table `held`.
    """

    def __init__(self, by_id: Mapping[int, Tensor], held: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._by_id, self._held = by_id, held

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        named = {key: self._replaced(x) for key, x in (kwargs or {}).items()}
        result = func(*map(self._replaced, args), **named)
        if func is functional.embedding and (index := named.get("padding_idx")) is not None:
            indices, table = args
            entry = self._held.get(id(table), table).detach()[index]
            return torch.where((indices == index % len(table))[..., None], entry, result)
        return result

    def _replaced(self, value: Any) -> Any:
        if isinstance(value, list | tuple | dict) and not isinstance(value, torch.Size):
            return map_tensors(lambda x: self._by_id.get(id(x), x), value)
        return self._by_id.get(id(value), value)
