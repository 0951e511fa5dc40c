"""A torch function that the model called, with its arguments."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})
_READS_FIRST_ONLY = CASTS | {"view_as", "reshape_as", "expand_as"}
_ALIASES = {"radd": "add", "rmul": "mul", "truediv": "div", "rtruediv": "rdiv"}


class Call(NamedTuple):
    """One call. Its `name` is the same for the function, the method and the in-place method."""

    name: str
    func: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]

    @classmethod
    def of(cls, func: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> "Call":
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name.strip("_")
        return cls(_ALIASES.get(name, name), func, args, kwargs)

    def run(self) -> object:
        return self.func(*self.args, **self.kwargs)

    @property
    def operation(self) -> str:
        """The name that a layer rule knows it by. A custom operator's own ends in its overload."""
        return str(getattr(self.func, "__name__", "")).partition(".")[0]

    @property
    def in_place(self) -> bool:
        """Whether it writes to its first argument."""
        return self.operation == f"{self.name}_" or self.name == "setitem"

    def operands(self) -> list[Tensor]:
        """The tensors whose values it reads, and not just their dtype or shape."""
        if self.name.startswith("new_"):
            return []
        found: list[Tensor] = []
        reads_first = self.name in _READS_FIRST_ONLY
        for x in self.args[:1] if reads_first else (*self.args, *self.kwargs.values()):
            if isinstance(x, Tensor):
                found.append(x)
            elif isinstance(x, list | tuple):
                found += [item for item in x if isinstance(item, Tensor)]
        return found

    def replaced(self, old: Tensor, new: Tensor) -> "Call":
        """The same call with another tensor wherever it has `old`."""

        def own(x: object) -> object:
            if isinstance(x, list | tuple) and any(item is old for item in x):
                return [new if item is old else item for item in x]
            return new if x is old else x

        kwargs = {key: own(x) for key, x in self.kwargs.items()}
        return self._replace(args=[own(x) for x in self.args], kwargs=kwargs)


@contextlib.contextmanager
def in_place_of(call: Call) -> Iterator[None]:
    """A context for work that replaces a call, but may save other tensors for the backward pass.

    A checkpoint runs the model's own code again, and matches what that saves by its order. So
    there the call runs once as it is, and the work keeps its tensors to itself.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or hooks[0] is Tensor.detach:
        yield
        return
    first = call.operands()[0]
    (call.replaced(first, first.clone()) if call.in_place else call).run()
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield
