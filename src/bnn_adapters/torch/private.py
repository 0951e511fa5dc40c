"""A private copy of a model, so that the user's own is never touched.

``copy.deepcopy`` would not do: it fails on locks and process groups, copies whatever data hang on
the model, and leaves a closure pointing at the original.
"""

import copy
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnn_adapters.torch.inputs import tensors_in, unwrapped
from bnncore.errors import InvalidValueError

T = TypeVar("T")
_ATOMS, _PLAIN = {type(None), bool, int, float, str}, {dict, OrderedDict, list, set}
_REGISTRIES = frozenset(vars(nn.Module()))  # torch's own containers of tensors, modules and hooks
# How far references to the model are looked for, in links and in a container's entries.
_DEEPEST, _LONGEST = 4, 4096
_MOST_CLONED = 2**22  # entries; a larger buffer is shared like a weight, which it probably is


class _Unsharing(TorchFunctionMode):
    """Gives a tensor its own memory before a call can write to it, as merging LoRA weights does."""

    def __init__(self, shared: Sequence[Tensor]) -> None:
        super().__init__()
        self._shared = {id(x) for x in shared}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if not getattr(func, "__self__", func).__name__.startswith("requires_grad"):
            for x in (x for x in tensors_in([args, kwargs]) if id(x) in self._shared):
                self._shared.remove(id(x))
                x.data = x.data.clone()
        return func(*args, **(kwargs or {}))


class OnlyTheCopy(TorchFunctionMode):
    """Refuses a pass that reaches a `drawing` or training module of the user's own `model`."""

    def __init__(self, model: nn.Module, drawing: Sequence[nn.Module]) -> None:
        super().__init__()
        self._owners = {
            id(x): name
            for name, module in model.named_modules()
            if module.training or module in drawing
            for x in (*module.parameters(False), *module.buffers(False))
        }

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for x in tensors_in([args, kwargs]):
            if id(x) in self._owners:
                raise InvalidValueError(
                    f"The model reaches its module {self._owners[id(x)]!r} from outside, as "
                    "through a global variable, so a copy cannot stand in for it. Reach it as an "
                    "attribute of self."
                )
        return func(*args, **(kwargs or {}))


def _entries(x: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a dict, a sequence, or an object's attributes."""
    if isinstance(x, dict | list | tuple):
        pairs = x.items() if isinstance(x, dict) else enumerate(x)
        return list(pairs) if len(x) <= _LONGEST else []
    return list(vars(x).items()) if hasattr(x, "__dict__") else []


def _write(x: Any, changes: Mapping[Any, Any]) -> None:
    """Set some `_entries`, unseen by a subclass that watches writes."""
    for key, value in changes.items():
        if isinstance(x, list):
            list.__setitem__(x, key, value)
        else:
            dict.__setitem__(x if isinstance(x, dict) else vars(x), key, value)


def _shell(x: T) -> T:
    """Another object with the same attributes, made without any of its class's own code."""
    new = object.__new__(type(x))
    vars(new).update(vars(x))
    return new


def _is_value(x: object) -> bool:
    """Whether `x` is mutable and compares by value, as containers and configurations do."""
    by_value = type(x).__hash__ is None and hasattr(x, "__dict__")
    return by_value or isinstance(x, dict | list | set)


class PrivateCopy:
    """A copy of a module tree in its own ``eval()`` mode, whose parameters share their memory.

    The modules have their own containers, configurations and buffers. Any other object is shared,
    unless it refers to the tree, as a hook, a closure or a helper may. `values` stand in for the
    parameters of those names.
    """

    def __init__(self, model: nn.Module, values: Mapping[str, Tensor] | None = None) -> None:
        named = dict(model.named_parameters()) if values else {}
        self._given = {id(named[name]): x for name, x in (values or {}).items()}
        self._seen: dict[int, tuple[object, Any]] = {}  # an original keeps its identity taken
        self.tensors: dict[int, Tensor] = {}  # the copy's, by the identities of the user's
        modules = list(model.modules())
        plain = (m for m in modules if not isinstance(m, torch.jit.ScriptModule))
        shells = [self._note(module, _shell(module)) for module in plain]
        with torch._C._DisableFuncTorch(), torch.inference_mode(False):
            pending = [entry for shell in shells for entry in self._fill(shell)]
            for module in (m for m in modules if id(m) not in self._seen):
                self._script(module)
        for holder, key, value in pending:
            _write(holder, {key: self._mapped(value, _DEEPEST)})
        for shell in shells:
            vars(shell).pop("_compiled_call_impl", None)
            if (inner := unwrapped(shell)) is not shell:  # parallel or compiled: only pass calls on
                vars(shell)["forward"] = inner
            if isinstance(shell, nn.Embedding | nn.EmbeddingBag) and shell.max_norm is not None:
                for table in shell.parameters():  # a lookup renormalises it in place
                    table.data = table.data.clone()
        self.model: nn.Module = self._mapped(model)
        self.is_scripted = len(shells) < len(modules)
        self.saved_buffers = [
            x
            for m in shells
            for k, x in m._buffers.items()
            if k not in m._non_persistent_buffers_set
        ]
        with _Unsharing(list(self.tensors.values())):
            self.model.eval()

    def _fill(self, shell: nn.Module) -> Iterator[tuple[object, object, object]]:
        """Give a module its own tensors and containers, and list what may refer to the tree."""
        attributes = vars(shell)
        for name, x in attributes.items():
            if type(x) in _ATOMS:
                continue
            if name in _REGISTRIES and type(x) in _PLAIN and not x:  # as nearly all are
                attributes[name] = type(x)()
            elif isinstance(x, Tensor):
                attributes[name] = self._tensor(x)
            elif id(x) in self._seen or not (type(x) in _PLAIN or _is_value(x)):
                yield shell, name, x
            else:
                attributes[name] = own = x.copy() if type(x) in _PLAIN else copy.copy(x)
                self._seen[id(x)] = x, own
                for key, item in _entries(own) if type(x) not in _PLAIN or x else ():
                    if isinstance(item, Tensor):
                        _write(own, {key: self._tensor(item)})
                    elif type(item) not in _ATOMS:
                        yield own, key, item

    def _note(self, original: object, new: T) -> T:
        self._seen[id(original)] = original, new
        return new

    def _tensor(self, x: Tensor) -> Tensor:
        """A parameter's alias, or a clone of another tensor, which a pass may write to."""
        if nn.parameter.is_lazy(x) or id(x) in self._seen:
            return self.tensors.get(id(x), x)
        new, is_parameter = self._given.get(id(x), x).data, isinstance(x, nn.Parameter)
        if new.is_inference() or not (is_parameter or x.numel() > _MOST_CLONED):
            new = new.clone()
        if type(new) is not type(x):
            new = Tensor._make_subclass(type(x), new)
        new.requires_grad = is_parameter and x.requires_grad
        vars(new).update(vars(x))
        self.tensors[id(x)] = self._note(x, new)
        return new

    def _script(self, module: nn.Module) -> None:
        """TorchScript keeps its attributes in C++, which only a deep copy reaches."""
        with torch.no_grad():
            copied = copy.deepcopy(module)
        for old, new in zip(module.modules(), copied.modules(), strict=True):
            self._note(old, new)
            for name, parameter in old.named_parameters(recurse=False):
                setattr(new, name, self._tensor(parameter))

    def _mapped(self, x: Any, depth: int = 0) -> Any:
        """`x`, or a copy that refers to the new tree wherever `x` refers to the old one."""
        if id(x) in self._seen:
            return self._seen[id(x)][1]
        if depth == 0 or type(x) in _ATOMS:
            return x
        new = self._note(x, x)  # a cycle ends here
        if isinstance(x, FunctionType):
            new = self._function(x, depth - 1)
        elif isinstance(x, MethodType):
            new = MethodType(self._mapped(x.__func__, depth), self._mapped(x.__self__, depth))
            new = x if new == x else new
        elif isinstance(x, functools.partial):
            parts = x.func, x.args, x.keywords, vars(x)
            if (state := self._rebuilt(parts, depth)) is not parts:
                new = copy.copy(x)
                new.__setstate__(state)  # type: ignore[attr-defined]
        else:
            new = self._rebuilt(x, depth - 1)
        return self._note(x, new)

    def _rebuilt(self, x: Any, depth: int) -> Any:
        """`_mapped`, for a container or for an object with attributes."""
        kind: Any = type(x)
        is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
        pairs = _entries(x) if is_plain or isinstance(x, dict | list | tuple) else ()
        changes = {k: new for k, old in pairs if (new := self._mapped(old, depth)) is not old}
        if not changes:
            return x
        if isinstance(x, tuple):
            return tuple.__new__(type(x), [changes.get(k, item) for k, item in enumerate(x)])
        _write(new := copy.copy(x) if isinstance(x, dict | list) else _shell(x), changes)
        return new

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        """A closure over the new tree."""
        cells = list(function.__closure__ or ())
        for index, cell in enumerate(cells):
            if cell != CellType():
                own = self._mapped(cell.cell_contents, depth)
                cells[index] = cell if own is cell.cell_contents else CellType(own)
        defaults = function.__defaults__, function.__kwdefaults__
        mapped = self._rebuilt(defaults, depth + 1)
        if mapped is defaults and all(map(operator.is_, cells, function.__closure__ or ())):
            return function
        new = FunctionType(function.__code__, function.__globals__, None, mapped[0], tuple(cells))
        new.__kwdefaults__, new.__dict__ = mapped[1], vars(function)
        return new
