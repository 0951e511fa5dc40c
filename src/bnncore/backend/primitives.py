"""The operations that the Array API standard lacks, each with a portable default."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Generic, TypeAlias, TypeVar

import array_api_compat
import array_api_extra as xpx

from bnncore.backend.cholesky_update import add_row
from bnncore.backend.entrywise import Formula
from bnncore.backend.erfc import erfc
from bnncore.backend.triangles import substitute, upper_factor
from bnncore.errors import BackendError
from bnncore.typing import A, Device, DType, HostArray, Namespace, Rng

T = TypeVar("T")
Step: TypeAlias = Callable[[T, tuple[A, ...]], tuple[T, tuple[A, ...]]]
"""``Step[T, A]`` is the body of a `Primitives.scan` over a state of class ``T``."""

# Up to this size, one plain product is faster than splitting it to save half of the work.
_GRAM_SPLIT_SIZE = 256
_MATCHES = 2**22  # the pairs of indices that are compared at a time


class Primitives(Generic[A]):
    """One backend: its `name`, its namespace `xp`, and the primitives.

    An adapter subclasses this and overrides what its library does better. Arguments are float32
    or float64 arrays of one dtype and device, and must not be changed.

    Parameters
    ----------
    name
        The name of the backend.
    xp
        Its Array API namespace.

    Examples
    --------
    >>> from bnncore.backend import get_backend
    >>> ops = get_backend("numpy")
    >>> ops.gram(ops.xp.ones((3, 2))).tolist()
    [[3.0, 3.0], [3.0, 3.0]]
    """

    _host: "Callable[[], Primitives]"  # gives NumPy's backend; the registry sets it
    _has_open_shapes = False  # whether a length may be None

    def __init__(self, name: str, xp: Namespace[A]) -> None:
        self.name = name
        self.xp = xp

    # Arrays and devices

    def plain(self, x: object, name: str) -> A:
        """The caller's `x` as an ordinary dense array, or an error that calls it `name`."""
        return x  # type: ignore[return-value]  # a backend is only given its own arrays

    def device(self, x: A) -> Device:
        """The ``device=`` that puts a new array beside `x`; None if the library places it."""
        return array_api_compat.device(x)

    def find_device(self, device: Device) -> Device:
        """The library's own object for a device, a name such as ``"cuda:0"``, or None (default)."""
        info = self.xp.__array_namespace_info__()
        if device is None:
            return info.default_device()
        for known in info.devices():
            if device is known or str(device) == str(known) or repr(device) in str(known):
                return known
        raise BackendError(f"{self.name} has no device {device!r}; it has {info.devices()}.")

    def to_device(self, x: A, device: Device) -> A:
        """`x` on a device from `find_device`, with gradients flowing to it. It may be `x`."""
        return array_api_compat.to_device(x, device)  # type: ignore[no-any-return]

    def default_float(self) -> DType:
        """The library's default floating dtype, to which integer inputs are converted."""
        return xpx.default_dtype(self.xp)  # type: ignore[arg-type]  # it asks for a module

    def from_host(self, x: HostArray | float, dtype: DType, device: Device) -> A:
        """An array with the shape and values of a NumPy array or a Python number."""
        return self.xp.asarray(x, dtype=dtype, device=device)

    def to_host(self, x: A) -> HostArray:
        """A NumPy array with the shape and values of `x`."""
        host = self._host().xp
        with suppress(AttributeError, BufferError, TypeError):
            return host.from_dlpack(x, device="cpu")
        if not self.readable(x):
            raise BackendError(f"This call reads values, which a lazy array of {self.name} lacks.")
        # Without DLPack, the standard gives the entries only one at a time.
        kinds = {"bool": bool, "float32": float, "float64": float, "float16": float}
        name = next((n for n in kinds if x.dtype == getattr(self.xp, n, n)), "int64")
        entries = self.xp.reshape(x, (-1,))
        values = [kinds.get(name, int)(entries[k]) for k in range(entries.shape[0])]
        return host.reshape(host.asarray(values, dtype=name), x.shape)

    def _on_host(self, name: str, function: Callable[..., Any], *arrays: A) -> Any:
        """NumPy's `function`, in place of the one of that `name` which the library lacks."""
        if not all(map(self.readable, arrays)):
            raise BackendError(
                f"{self.name} lacks {name}, and NumPy cannot stand in for it on a lazy array."
            )
        found, dtype, device = (
            function(*map(self.to_host, arrays)),
            arrays[0].dtype,
            self.device(arrays[0]),
        )
        if isinstance(found, tuple):
            return tuple(self.from_host(own, dtype, device) for own in found)
        return self.from_host(found, dtype, device)

    def _decompose(self, name: str, x: A, **options: object) -> Any:
        """The function of this `name` in ``linalg``, through the host if the library lacks it."""
        if hasattr(self.xp, "linalg") and hasattr(self.xp.linalg, name):
            return getattr(self.xp.linalg, name)(x, **options)
        own = functools.partial(getattr(self._host().xp.linalg, name), **options)
        return self._on_host(f"linalg.{name}", own, x)

    def readable(self, x: A) -> bool:
        """Whether Python may look at the values of `x`: False under ``jit``, ``vmap`` and such."""
        return True

    def is_symbolic(self, size: int) -> bool:
        """Whether a length, or a product of lengths, stands for many, as in an export.

        Comparing it with a number would then fail, or would tie a compiled program to it.
        """
        return size is None

    def all_true(self, x: A) -> bool:
        """Whether every entry of a `readable` array of booleans is true."""
        return bool(self.xp.all(x) if x.ndim else x)

    def all_finite(self, x: A) -> bool:
        """Whether a `readable` array is free of NaN and infinity."""
        return self.all_true(self.xp.isfinite(x))

    def constant(self, x: A) -> A:
        """The values of `x`, through which no gradient flows."""
        return x

    def differentiable(self, function: Callable[[A], T], smooth: Callable[[A], T], x: A) -> T:
        """``function(x)``, with the derivatives of a `smooth` form that hold at a singular `x`.

        `smooth` relies on `constant`, so a backend with autodiff must override both or neither.
        """
        return function(x)

    # Linear algebra

    def transpose(self, x: A) -> A:
        """``(..., m, n)`` to ``(..., n, m)``. The core calls this in place of ``.mT``."""
        try:
            return x.mT  # type: ignore[attr-defined, no-any-return]
        except AttributeError:
            return self.xp.matrix_transpose(x)

    def diagonal(self, x: A) -> A:
        """The diagonals ``(..., min(m, n))`` of ``(..., m, n)``."""
        if hasattr(self.xp, "linalg"):
            return self.xp.linalg.diagonal(x)
        *stack, m, n = x.shape
        return self.xp.reshape(x, (*stack, m * n))[..., : min(m, n) * n : n + 1]

    def matmul(self, a: A, b: A) -> A:
        """``(..., m, k) @ (..., k, n)``, in the full precision of the dtype."""
        return self.xp.matmul(a, b)

    def gram(self, x: A, plus: A | None = None) -> A:
        """``x'x + plus`` with both halves filled, for ``(n, d)`` and a symmetric ``(d, d)``."""
        xp, half = self.xp, x.shape[1] // 2
        if any(map(self.is_symbolic, x.shape)) or min(x.shape) <= _GRAM_SPLIT_SIZE:
            product = self.matmul(self.transpose(x), x)
        else:
            left, right = x[:, :half], x[:, half:]
            corner = self.matmul(self.transpose(right), left)
            top = xp.concat([self.gram(left), self.transpose(corner)], axis=1)
            bottom = xp.concat([corner, self.gram(right)], axis=1)
            product = xp.concat([top, bottom], axis=0)
        return product if plus is None else product + plus

    def pool_rows(self, x: A) -> A:
        """``(..., d)`` to ``(rows, d)`` for a sum, so in any order of rows that saves a copy."""
        return x if x.ndim == 2 else self.xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))

    def with_ones(self, x: A) -> A:
        """``(..., d)`` to ``(..., d + 1)`` with ones last, best laid out in memory as `x` is."""
        ones = self.xp.ones_like(x[..., :1] if x.shape[-1] else self.xp.sum(x, axis=-1)[..., None])
        return self.xp.concat([x, ones], axis=-1)

    def sum_squares(self, x: A) -> A:
        """The sums of squares along the last axis: ``(..., d)`` to ``(...)``."""
        return self.xp.sum(x * x, axis=-1)

    def sum_by_index(self, x: A, indices: A, count: int) -> A:
        """Sums ``(count, d)`` of the rows ``(n, d)`` by their `indices` ``(n,)`` in ``[0, count)``.

        The standard cannot write to an index, so the default takes ``n count d`` steps.
        """
        xp, step = self.xp, max(1, _MATCHES // max(1, x.shape[0]))
        slots = xp.arange(count, dtype=indices.dtype, device=self.device(x))[:, None]
        bands = (slots[k : min(k + step, count), :] for k in range(0, max(1, count), step))
        return xp.concat([self.matmul(xp.astype(band == indices, x.dtype), x) for band in bands])

    def cholesky(self, a: A, shift: A | None = None) -> A:
        """The lower factors of ``a + diag(shift)``, from the lower half of `a` ``(..., d, d)``.

        `shift` is ``()`` or ``(d,)``. A matrix that is not positive definite must not raise: it
        leaves NaN on the diagonal, and the core then finds the pivot.
        """
        xp = self.xp
        if shift is not None:
            a = a + shift * xp.eye(a.shape[-1], dtype=a.dtype, device=self.device(a))
        if not hasattr(xp, "linalg"):
            return self.transpose(upper_factor(self, self.transpose(a)))
        # The standard names no exception. Where the library does, any other is a device's fault.
        failure = getattr(xp.linalg, "LinAlgError", (ValueError, RuntimeError))
        try:
            return xp.linalg.cholesky(a)
        except failure:
            return xp.full_like(a, xp.nan)

    def cholesky_update(self, lower: A, rows: A) -> A:
        """The lower factor of ``lower lower' + rows' rows``, in ``k d^2`` steps.

        `rows` is ``(k, d)``. `lower` and the result are ``(d, d)``, with a positive diagonal.
        """
        for index in range(rows.shape[0]):
            lower = add_row(self, lower, rows[index, :])
        return lower

    def solve_triangular(self, lower: A, b: A, transpose: bool = False) -> A:
        """Solve ``lower x = b``, or ``lower' x = b`` with `transpose`.

        `lower` is ``(..., d, d)``. `b` and ``x`` are ``(..., d, k)``, with the same leading axes.
        """
        xp = self.xp
        if not hasattr(xp, "linalg"):
            return substitute(self, lower, b, transpose)
        # LU never pivots on an upper triangle, so `solve` is then plain back substitution.
        if transpose:
            return xp.linalg.solve(self.transpose(lower), b)
        return xp.flip(xp.linalg.solve(xp.flip(lower, axis=(-2, -1)), xp.flip(b, axis=-2)), axis=-2)

    def invert_triangular(self, lower: A) -> A:
        """The inverses of lower triangles ``(..., d, d)``."""
        eye = self.xp.eye(lower.shape[-1], dtype=lower.dtype, device=self.device(lower))
        return self.solve_triangular(lower, self.xp.broadcast_to(eye, lower.shape))

    def qr_triangle(self, x: A) -> A:
        """The upper triangle ``(min(n, d), d)`` of a reduced QR factorisation of ``(n, d)``."""
        triangle: A = self._decompose("qr", x)[1]
        return triangle

    def eigh(self, a: A) -> tuple[A, A]:
        """Ascending eigenvalues ``(..., d)`` and column vectors of symmetric ``(..., d, d)``."""
        values, vectors = self._decompose("eigh", a)
        return values, vectors

    def eigvalsh(self, a: A) -> A:
        """The ascending eigenvalues ``(d,)`` of a symmetric ``(d, d)``."""
        values: A = self._decompose("eigvalsh", a)
        return values

    def svd(self, x: A) -> tuple[A, A]:
        """The descending singular values ``(k,)`` and the right vectors in rows ``(k, d)``.

        `x` is ``(n, d)``, and ``k = min(n, d)``.
        """
        _, values, vectors = self._decompose("svd", x, full_matrices=False)
        return values, vectors

    # Elementwise functions

    def multiply_add(self, a: A, b: A, plus: A) -> A:
        """``plus + a * b`` for arrays of one shape, in one pass if the library can."""
        return plus + a * b

    def erfc(self, x: A) -> A:
        """The complementary error function of each entry, with relative accuracy in the tail."""
        return erfc(self.xp, x)

    def _kernel(self, name: str, *arrays: A) -> Callable[..., A] | None:
        """A distribution's tail, in place of the core's integral, if it serves these `arrays`."""
        return None

    def softplus(self, x: A) -> A:
        """``log(1 + exp(x))``, with relative accuracy and with the gradient 1/2 at 0."""
        return self.xp.logaddexp(x, self.xp.zeros_like(x))

    def sigmoid(self, x: A) -> A:
        """``1 / (1 + exp(-x))``, with relative accuracy and without overflow."""
        return self.xp.exp(-self.softplus(-x))

    # Random numbers and compilation

    def streams(self, rng: Rng, count: int, like: A) -> Sequence[Rng]:
        """`count` values for ``rng``, whose draws are independent when they are taken in order.

        `rng` is as for `normal`, and the draws will be made on the device of `like`.
        """
        return self._host().streams(rng, count, like)

    def normal(self, rng: Rng, shape: tuple[int, ...], like: A) -> A:
        """Standard normal draws of this `shape`, with the dtype and device of `like`.

        `rng` is an integer seed, the library's own generator or key, or None for unseeded draws.
        """
        host = self._host()
        draws = host.normal(rng, shape, host.xp.zeros(()))
        return self.from_host(draws, like.dtype, self.device(like))

    def compiles_by_shape(self) -> bool:
        """Whether every new shape costs a compilation, as in JAX, so arrays should not grow."""
        return False

    def one_thread(self) -> AbstractContextManager[object]:
        """A context for many short steps, in which threads would mostly wait for each other.

        It must leave every setting as it found it. The default limits the BLAS of NumPy and SciPy,
        which other libraries, such as JAX, call too.
        """
        host = self._host()
        return nullcontext() if host is self else host.one_thread()

    def _lasting(self) -> Callable[[A], bool]:
        """A test of whether an array is outside every trace that begins after this call."""
        return self.readable

    def _is_at_hand(self, x: A) -> bool:
        """Whether the values of `x` can be read with no wait, and without changing a trace."""
        return False

    def _block(self, like: A) -> int:
        """The entries to work on at a time: few if a cache rewards that, and each step is cheap."""
        return 2**62

    def _entrywise(self, formula: Formula, *arrays: A) -> tuple[A, ...]:
        """A `formula` of arrays that broadcast. An adapter may cut them up, and use its slopes."""
        return formula.values(*arrays)

    def _patched(
        self,
        values: Sequence[A],
        mask: A,
        function: Callable[..., Sequence[A]],
        *arrays: A,
        least: int = 0,
    ) -> Sequence[A]:
        """The `values`, with those of ``function(*arrays)`` where the `mask` holds.

        All have one shape. `function` must be safe everywhere, but may be run on only some entries,
        and the `values` may be overwritten. Picking those pays only among `least` entries or more.
        """
        return [self.xp.where(mask, *pair) for pair in zip(function(*arrays), values, strict=True)]

    def fused(self, function: Callable[..., T], *arguments: object) -> T:
        """``function(*arguments)``, which a compiler may turn into one program.

        `function` is a pure function of arrays and records, defined at the top level of a module.
        """
        return function(*arguments)

    def speculate(self, function: Callable[..., T], /, *arguments: object, **settings: object) -> T:
        """Like `fused`, for a `function` that tests values. It may raise, but must not warn.

        A compiler may assume that `all_true` and `all_finite` pass, if it calls the function again
        when one does not. Numbers in `arguments`, but not in `settings`, may arrive as arrays.
        """
        return function(*arguments, **settings)

    def scan(self, step: Step[T, A], state: T, inputs: tuple[A, ...]) -> tuple[T, tuple[A, ...]]:
        """Run ``state, outputs = step(state, slices)`` along the first axis of `inputs`.

        Returns the last state, and each output stacked to ``(n, ...)``. `step` is pure and defined
        at the top level of a module, so that a compiled form can be cached under it.
        """
        outputs = []
        for index in range(inputs[0].shape[0]):
            state, output = step(state, tuple(x[index, ...] for x in inputs))
            outputs.append(output)
        return state, tuple(self.xp.stack(column) for column in zip(*outputs, strict=True))
