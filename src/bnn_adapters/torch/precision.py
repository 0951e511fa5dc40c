"""The switches that torch has only for the whole process, each behind one counted guard.

Most keep float32 whole, where a kernel would round it to TF32 or bfloat16. Those flags form a tree
(all backends, one backend, one operation), and reading one gives the value that it inherits. Two
older flags must agree with that tree, or reading them raises.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# The public properties call these two, and cost ten times as much.
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_FULL = ("none", "ieee")
_BACKENDS = {"cpu": "mkldnn", "xpu": "mkldnn", "cuda": "cuda"}
_LOCK = threading.RLock()


class _Switch:
    """A change of flags that lasts from the first thread's entry to the last one's exit."""

    def __init__(self, change: Callable[[ExitStack], object]) -> None:
        self._change, self._undo, self.users = change, ExitStack(), 0

    def __enter__(self) -> None:
        with _LOCK:
            if not self.users:
                with ExitStack() as undo:
                    self._change(undo)
                    self._undo = undo.pop_all()
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with _LOCK:
            self.users -= 1
            if not self.users:
                self._undo.close()


def _own(backend: str, operation: str) -> str:
    """A flag's own value, which shows only while those above it say nothing."""
    value = _get(backend, operation)
    above = ("generic" if operation == "all" else backend, "all")
    if backend == "generic" or value == "none" or value != _get(*above):
        return value
    with ExitStack() as undo:
        _put(undo, "generic", "all", "none")
        _put(undo, *above, "none")
        return _get(backend, operation)


def _put(undo: ExitStack, backend: str, operation: str, value: str) -> None:
    undo.callback(_set, backend, operation, _own(backend, operation))
    _set(backend, operation, value)


def _full_products(undo: ExitStack) -> None:
    old = "highest"
    with contextlib.suppress(RuntimeError):  # the caller uses the new flags
        old = torch.get_float32_matmul_precision()
    _put(undo, "cuda", "matmul", "ieee")
    _put(undo, "mkldnn", "matmul", "ieee")
    if old != "highest":
        undo.callback(torch.set_float32_matmul_precision, old)
        torch.set_float32_matmul_precision("highest")


def _full_layers(backend: str, undo: ExitStack) -> None:
    old = False
    with contextlib.suppress(RuntimeError):
        old = backend == "cuda" and torch.backends.cudnn.allow_tf32
    undo.enter_context(_PRODUCTS)
    # cuDNN's flags start in a state that no call brings back, so they are overruled from above.
    _put(undo, backend, "all", "ieee")
    explicit = [operation for operation in ("conv", "rnn") if _get(backend, operation) != "ieee"]
    for operation in explicit:
        _put(undo, backend, operation, "ieee")
    if old and len(explicit) == 2:
        _assign(undo, "allow_tf32", False)


def _assign(undo: ExitStack, name: str, value: bool) -> None:
    """Turn one of cuDNN's switches over."""
    undo.callback(setattr, torch.backends.cudnn, name, not value)
    setattr(torch.backends.cudnn, name, value)


def _cudnn_off(undo: ExitStack) -> None:
    if torch.backends.cudnn.enabled:
        _assign(undo, "enabled", False)


_PRODUCTS, _NO_CUDNN = _Switch(_full_products), _Switch(_cudnn_off)
PLAIN_ATTENTION = _Switch(lambda undo: undo.enter_context(sdpa_kernel(SDPBackend.MATH)))
"""Fused attention has neither a forward nor a second derivative."""
EAGER = _Switch(lambda undo: undo.enter_context(torch.compiler.set_stance("force_eager")))
_LAYERS = {name: _Switch(functools.partial(_full_layers, name)) for name in ("mkldnn", "cuda")}


def _rounds_products(kind: str) -> bool:
    """Whether the caller lets products round on this kind of device."""
    with _LOCK:  # while another thread has the flags switched, they say nothing of the caller
        backend = _BACKENDS.get(kind)
        return backend is not None and (_PRODUCTS.users > 0 or _get(backend, "matmul") not in _FULL)


# This is `torch.compiler.assume_constant_result`, without its second of importing the compiler.
_rounds_products._dynamo_marked_constant = True  # type: ignore[attr-defined]


def in_full_precision(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """``product(a, b)``, untouched by autocast and by TF32."""
    kind = "cpu" if a.is_cpu else a.device.type  # making a device object takes longer
    if kind != "meta" and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return in_full_precision(product, a, b)
    if a.dtype != torch.float32 or not _rounds_products(kind):
        return product(a, b)
    if torch.compiler.is_compiling():  # a graph cannot switch a flag
        return product(a.double(), b.double()).float()
    with _PRODUCTS:
        return product(a, b)


def _is_recurrent(module: nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule) and module.original_name
    return isinstance(module, nn.RNNBase) or scripted in ("RNN", "LSTM", "GRU")


@contextlib.contextmanager
def exact_passes(parameters: Iterable[Tensor], modules: Sequence[nn.Module] = ()) -> Iterator[None]:
    """A context in which a model runs in full float32, and its `modules` have every derivative.

    cuDNN's recurrent kernels have no backward pass in eval mode, and no second derivative.
    """
    backends = {_BACKENDS.get(x.device.type) for x in parameters}
    with ExitStack() as stack:
        with _LOCK:
            for backend, switch in _LAYERS.items():
                flags = (_get(backend, operation) for operation in ("matmul", "conv", "rnn"))
                rounds = _PRODUCTS.users or any(flag not in _FULL for flag in flags)
                if backend in backends and rounds:
                    stack.enter_context(switch)
        if "cuda" in backends and any(map(_is_recurrent, modules)):
            stack.enter_context(_NO_CUDNN)
        yield
