"""torch's primitives, on the CPU and CUDA."""

# torch.linalg and torch.special declare no types, so the signatures here supply them.
# mypy: no-warn-return-any

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bnn_adapters.torch.precision import in_full_precision
from bnncore.backend import Primitives, backend_of
from bnncore.backend.entrywise import Formula, in_blocks
from bnncore.backend.inputs import check_seed
from bnncore.backend.threads import thread_pools
from bnncore.backend.triangles import substitute
from bnncore.errors import BackendError
from bnncore.typing import Device, DType, HostArray, Rng

T = TypeVar("T")
_BLOCK = 2**16  # entries for each thread, whose temporaries stay in its cache
# NumPy's adapter may have looked before torch was loaded.
_libraries = functools.cache(thread_pools)
FORWARD_MODE = threading.Lock()
"""torch has one forward mode for the whole process, so threads take turns with it."""


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context in which products on `like`'s device keep their dtype."""
    kind = like.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def _transformed() -> bool:
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def untransformed() -> bool:
    """Whether this is eager code with, at most, reverse-mode autograd around it."""
    if _transformed():
        return False
    # Another thread may leave its forward mode between the first two readings.
    return forward_ad._current_level < 0 or FORWARD_MODE.locked() or forward_ad._current_level < 0


def widened(x: Tensor) -> Tensor:
    """`x` in float32 if it is in half precision."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def fixed_draws(*shape: int) -> Tensor:
    """Normal draws that are the same each time, and leave the global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _untracked(*arrays: Tensor | None) -> bool:
    """Whether nothing records these arrays, so that a temporary may be changed in place."""
    return untransformed() and not any(x is not None and x.requires_grad for x in arrays)


def _band_edges(x: Tensor, by_columns: bool) -> list[int]:
    """More bands save more of the products, but each takes time to start and to mirror."""
    rows, size = x.shape
    most = max(size // (32 if x.is_cpu else 256), 2 if by_columns and size >= 24 else 1)
    bands = min(most, rows // 64, 16, round(size * math.sqrt(rows / 2**24)))
    if bands > 1:  # a wider band would not stay in the cache while it is mirrored
        bands = max(bands, size // 256)
    return [0, *(16 * round(size * k / bands / 16) for k in range(1, bands)), size]


def _add_product(plus: Tensor, left: Tensor, right: Tensor, out: Tensor) -> None:
    """Put ``plus + left' right`` in `out`. Threads share a tall, thin one best by its rows."""
    runs = min(64, len(left) // 2048) if left.is_cpu and max(out.shape) <= 256 else 0
    if runs > 1:
        rest = len(left) % runs
        a, b = (x[rest:].unflatten(0, (runs, -1)) for x in (left, right))
        plus, left, right = (a.mT @ b).sum(0).add_(plus), left[:rest], right[:rest]
    torch.addmm(plus, left.mT, right, out=out)


def _add_gram(plus: Tensor, x: Tensor) -> Tensor:
    """torch has no syrk: multiply the lower half alone, a band at a time, and mirror it.

    The bands are rows of the result. For a tall float32 `x` that lies by columns, as patches do,
    MKL is up to a quarter faster on the result's columns, and gains even from narrow bands.
    """
    product, is_tall = x.new_empty(plus.shape), len(x) >= x.shape[1]
    by_columns = x.is_cpu and x.dtype == torch.float32 and x.stride(0) == 1 and is_tall
    for start, stop in itertools.pairwise(_band_edges(x, by_columns)):
        band = slice(start, stop)
        if by_columns:
            _add_product(plus[start:, band], x[:, start:], x[:, band], product[start:, band])
            product[band, stop:] = product[stop:, band].mT
        else:
            _add_product(plus[band, :stop], x[:, band], x[:, :stop], product[band, :stop])
            product[:start, band] = product[band, :start].mT
    return product


def _solve(lower: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, b, upper=False)


def _solve_transposed(lower: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower.mT, b, upper=True)


def _recorded(*arrays: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in arrays)


def _in_blocks(function: Callable[..., Sequence[Tensor]], *arrays: Tensor) -> tuple[Tensor, ...]:
    if max(map(Tensor.numel, arrays)) <= _BLOCK or _recorded(*arrays):
        return tuple(function(*arrays))
    ops = backend_of(arrays[0])
    return in_blocks(ops.xp, function, arrays, ops._block(arrays[0]))


class _BySlopes(torch.autograd.Function):
    """A formula whose graph is one node, in place of dozens that each keep arrays."""

    @staticmethod
    def forward(context: Any, formula: Formula, *arrays: Tensor) -> tuple[Tensor, ...]:
        values, context.slopes = _in_blocks(formula.values, *arrays), formula.slopes
        context.save_for_backward(*arrays, *values)
        return values

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = context.saved_tensors, context.needs_input_grad[1:]
        wanted = [k for k, own in enumerate(needed) if own]
        entries = torch.broadcast_tensors(*saved)[0].shape
        given = tuple(x.expand(entries) for x in given)  # a sum's gradient is each entry's

        def pulled(*arrays: Tensor) -> list[Tensor]:
            slopes = list(itertools.islice(context.slopes(*arrays[: len(saved)]), wanted[-1] + 1))
            terms = (map(torch.mul, slopes[k], arrays[len(saved) :]) for k in wanted)
            return [functools.reduce(torch.add, own) for own in terms]

        # Batched gradients, as of vmap, cannot be written into a plain result.
        whole = _transformed() or any(map(torch._C._functorch.is_legacy_batchedtensor, given))
        found = iter(pulled(*saved, *given) if whole else _in_blocks(pulled, *saved, *given))
        return None, *(
            next(found).sum_to_size(x.shape) if own else None
            for x, own in zip(saved, needed, strict=False)
        )


class TorchPrimitives(Primitives[Tensor]):
    """torch's own linear algebra, special functions and generators."""

    def plain(self, x: object, name: str) -> Tensor:
        if not isinstance(x, Tensor):
            raise BackendError(f"{name} must be a tensor, not {type(x).__name__}.")
        if hasattr(x, "device_mesh"):
            raise BackendError(f"{name} is a DTensor. Pass its full_tensor().")
        if x.layout != torch.strided:
            raise BackendError(f"{name} has layout {x.layout}; call to_dense() on it.")
        return x

    def device(self, x: Tensor) -> Device:
        return x.device

    def find_device(self, device: Device) -> Device:
        try:
            return torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:  # a CPU build asserts if given CUDA
            raise BackendError(f"torch cannot use device {device!r}: {error}") from error

    def default_float(self) -> DType:
        return torch.get_default_dtype()

    def from_host(self, x: HostArray | float, dtype: DType, device: Device) -> Tensor:
        if isinstance(x, float):
            return torch.full((), x, dtype=dtype, device=device)
        return torch.from_numpy(x.copy()).to(dtype=dtype, device=device)

    def to_host(self, x: Tensor) -> HostArray:
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)

    def readable(self, x: Tensor) -> bool:
        if _transformed() or x.is_meta:
            return False
        return not (x.is_cuda and torch.cuda.is_current_stream_capturing())

    def is_symbolic(self, size: int) -> bool:
        if torch.compiler.is_dynamo_compiling():  # there a symbol passes for an int
            return not torch.fx.experimental.symbolic_shapes.has_static_value(size)
        return isinstance(size, torch.SymInt)

    def all_true(self, x: Tensor) -> bool:
        return bool(x.all() if x.ndim else x)

    def all_finite(self, x: Tensor) -> bool:
        # A finite sum proves it in one pass with no temporary. A sum that overflows proves nothing.
        return math.isfinite(x.sum().item()) or super().all_finite(x)

    @contextlib.contextmanager
    def one_thread(self) -> Iterator[None]:
        # OpenMP's limit belongs to the calling thread. torch.set_num_threads would also change
        # the default of any thread that starts meanwhile, for good.
        torch.get_num_threads()  # a thread's first use of torch sets its limit
        with super().one_thread(), _libraries().select(user_api="openmp").limit(limits=1):
            yield

    def constant(self, x: Tensor) -> Tensor:
        return x.detach()

    def differentiable(
        self, function: Callable[[Tensor], T], smooth: Callable[[Tensor], T], x: Tensor
    ) -> T:
        tracked = (
            (x.requires_grad and torch.is_grad_enabled())
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        )
        return smooth(x) if tracked else function(x)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return in_full_precision(torch.matmul, a, b)

    def gram(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        if not _untracked(x, plus) or x.numel() < 2**14:
            return super().gram(x, plus)
        plus = x.new_zeros(()).expand(x.shape[1], x.shape[1]) if plus is None else plus
        return in_full_precision(_add_gram, plus, x)

    def with_ones(self, x: Tensor) -> Tensor:
        if not untransformed():
            return super().with_ones(x)
        if x.stride(-1) <= 1:
            return torch.constant_pad_nd(x, (0, 1), 1)
        features = x.movedim(-1, 0)  # they are outermost in memory, and stay so
        return torch.cat([features, x.new_ones(1, *features.shape[1:])]).movedim(0, -1)

    def pool_rows(self, x: Tensor) -> Tensor:
        if x.ndim > 2 and untransformed():
            x = x.permute(*sorted(range(x.ndim - 1), key=x.stride, reverse=True), -1)
        return super().pool_rows(x)

    def sum_squares(self, x: Tensor) -> Tensor:
        if _untracked(x):  # the norm makes no temporary, but has no second derivative at 0
            return torch.linalg.vector_norm(x, dim=-1).square_()
        return super().sum_squares(x)

    def cholesky(self, a: Tensor, shift: Tensor | None = None) -> Tensor:
        if a.ndim == 2 and shift is not None and _untracked(a, shift):
            lower = a.mT.clone(memory_format=torch.contiguous_format).mT
            pivots = lower.diagonal().add_(shift)
            info = torch.empty((), dtype=torch.int32, device=a.device)
            torch.linalg.cholesky_ex(lower, out=(lower, info))
            pivots.masked_fill_(info.bool(), math.nan)
            return lower
        if shift is not None:
            a = a + torch.diag_embed(shift.expand(a.shape[-1]))
        lower, info = torch.linalg.cholesky_ex(a)
        return torch.where((info == 0)[..., None, None], lower, math.nan)

    def solve_triangular(self, lower: Tensor, b: Tensor, transpose: bool = False) -> Tensor:
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():  # it has no solver
            return substitute(self, lower, b, transpose)
        # A blocked solve is made of products, and shares cuBLAS's mode with them.
        return in_full_precision(_solve_transposed if transpose else _solve, lower, b)

    def qr_triangle(self, x: Tensor) -> Tensor:
        return torch.linalg.qr(x, mode="r" if _untracked(x) else "reduced").R  # gradients need Q

    def eigh(self, a: Tensor) -> tuple[Tensor, Tensor]:
        if a.dtype != torch.float32 or not self.readable(a):
            return super().eigh(a)
        # The float32 solver can fail to converge on a Gram matrix with many zero columns, as dead
        # units give. The same matrix then goes through in float64.
        with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            values, vectors = super().eigh(a)
            if self.all_finite(vectors):
                return values, vectors
        values, vectors = super().eigh(a.double())
        return values.float(), vectors.float()

    def multiply_add(self, a: Tensor, b: Tensor, plus: Tensor) -> Tensor:
        return torch.addcmul(plus, a, b)

    def sum_by_index(self, x: Tensor, indices: Tensor, count: int) -> Tensor:
        return x.new_zeros(count, x.shape[1]).index_add(0, indices, x)

    def _is_at_hand(self, x: Tensor) -> bool:
        return untransformed() and x.is_cpu and not torch._C._is_tracing()

    def _block(self, like: Tensor) -> int:
        return _BLOCK * torch.get_num_threads() if self._is_at_hand(like) else super()._block(like)

    def _entrywise(self, formula: Formula, *arrays: Tensor) -> tuple[Tensor, ...]:
        if not untransformed() or forward_ad._current_level >= 0 or torch._C._is_tracing():
            return formula.values(*arrays)
        if _recorded(*arrays):
            saved = _BySlopes.apply(formula, *arrays)  # type: ignore[no-untyped-call]
            return tuple(map(torch.clone, saved))  # the caller may write to these
        return _in_blocks(formula.values, *arrays)

    def _patched(
        self,
        values: Sequence[Tensor],
        mask: Tensor,
        function: Callable[..., Sequence[Tensor]],
        *arrays: Tensor,
        least: int = 0,
    ) -> Sequence[Tensor]:
        if not self._is_at_hand(mask) or mask.numel() < least or _recorded(*values, *arrays):
            return super()._patched(values, mask, function, *arrays)
        if not mask.count_nonzero():
            return values
        index = mask.reshape(-1).nonzero()[:, 0]
        pairs = zip(values, function(*(x.take(index) for x in arrays)), strict=True)
        # torch refuses put_ if it is told to be deterministic.
        return [x.reshape(-1).index_copy_(0, index, own).view(x.shape) for x, own in pairs]

    def _kernel(self, name: str, *arrays: Tensor) -> Callable[..., Tensor] | None:
        # SciPy's have no derivatives, and torch has no incomplete beta function.
        if not self._is_at_hand(arrays[0]) or any(x.requires_grad for x in arrays):
            return None
        own: Any = self._host()._kernel(name)
        return lambda *x, **more: torch.as_tensor(own(*map(self.to_host, x), **more), device="cpu")

    def erfc(self, x: Tensor) -> Tensor:
        return torch.special.erfc(x)

    def softplus(self, x: Tensor) -> Tensor:
        # The default threshold, 20, is an error of 2e-9 in float64.
        return torch.nn.functional.softplus(x, threshold=40.0)

    def sigmoid(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)

    def streams(self, rng: Rng, count: int, like: Tensor) -> Sequence[torch.Generator | None]:
        if isinstance(rng, torch.Generator):
            if rng.device.type != like.device.type:
                raise BackendError(f"rng is on {rng.device}, and cannot draw on {like.device}.")
        elif rng is not None:
            rng = torch.Generator(like.device).manual_seed(check_seed(rng, "a torch.Generator"))
        return [rng] * count

    def normal(self, rng: Rng, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if rng is None:  # torch.compile does not trace generator=
            return torch.randn(shape, dtype=like.dtype, device=like.device)
        generator = self.streams(rng, 1, like)[0]
        return torch.randn(shape, dtype=like.dtype, device=like.device, generator=generator)
