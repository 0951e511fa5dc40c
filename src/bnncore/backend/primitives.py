"""What the Array API standard lacks, each with a portable default in standard calls."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import array_api_compat
import array_api_extra as xpx

from bnncore.backend.erfc import erfc
from bnncore.errors import BackendError
from bnncore.typing import A, Device, DType, HostArray, Namespace, Rng

T = TypeVar("T")
Step: TypeAlias = Callable[[Any, tuple[Any, ...]], tuple[Any, tuple[Any, ...]]]

_GRAM_LEAF = 256  # below this many columns, one product beats saving half of the work


class Primitives(Generic[A]):
    """One backend: its `name`, its namespace `xp`, and the primitives.

    An adapter subclasses this and overrides what its library does better. Arguments are float32
    or float64 arrays of one dtype and device, and must not be changed.
    """

    _host: "Callable[[], Primitives]"  # gives NumPy's backend; the registry sets it

    def __init__(self, name: str, xp: Namespace[A]) -> None:
        self.name = name
        self.xp = xp

    # Arrays and devices

    def plain(self, x: Any, name: str) -> A:
        """Return the argument `name` as an ordinary dense array, or raise."""
        return x

    def device(self, x: A) -> Device:
        """The ``device=`` that puts a new array beside `x`; None where there is none."""
        return array_api_compat.device(x)

    def find_device(self, device: Device) -> Device:
        """The device that a name or device object stands for; the default for None."""
        info = self.xp.__array_namespace_info__()
        if device is None:
            return info.default_device()
        for known in info.devices():
            if device is known or str(device) == str(known) or repr(device) in str(known):
                return known
        raise BackendError(f"{self.name} has no device {device!r}; it has {info.devices()}.")

    def default_float(self) -> DType:
        """The dtype that integers become."""
        return xpx.default_dtype(self.xp)

    def from_host(self, x: HostArray | float, dtype: DType, device: Device) -> A:
        """Make an array from a NumPy array or a Python number."""
        return self.xp.asarray(x, dtype=dtype, device=device)

    def to_host(self, x: A) -> HostArray:
        """Return the values of `x` as a NumPy array."""
        return self._host().xp.from_dlpack(self.xp.asarray(x, device=self.find_device(None)))

    def readable(self, x: A) -> bool:
        """Whether ``bool(x)`` may be taken: false under a tracer."""
        return True

    def all_finite(self, x: A) -> bool:
        """Whether a readable `x` is free of NaN and infinity."""
        return bool(self.xp.all(self.xp.isfinite(x)))

    def constant(self, x: A) -> A:
        """`x`, cut off from automatic differentiation."""
        return x

    def differentiable(self, function: Callable[[A], T], smooth: Callable[[A], T], x: A) -> T:
        """``function(x)``, with the derivatives of ``smooth(x)``.

        `smooth` is a slower form of it, whose derivatives hold at singular matrices too. It needs
        `constant`, so a backend with automatic differentiation overrides both or neither.
        """
        return function(x)

    # Linear algebra

    def transpose(self, x: A) -> A:
        """`x` with its last two axes swapped. The core uses this wherever it would use ``.mT``."""
        try:
            return x.mT  # type: ignore[attr-defined, no-any-return]
        except AttributeError:
            return self.xp.matrix_transpose(x)

    def matmul(self, a: A, b: A) -> A:
        """``a @ b`` in the full precision of the dtype."""
        return self.xp.matmul(a, b)

    def gram(self, x: A, plus: A | None = None) -> A:
        """``x'x + plus`` for a matrix `x` and a symmetric `plus`, with both halves filled."""
        xp, half = self.xp, x.shape[1] // 2
        if min(x.shape) <= _GRAM_LEAF:
            product = self.matmul(self.transpose(x), x)
        else:
            left, right = x[:, :half], x[:, half:]
            corner = self.matmul(self.transpose(right), left)
            top = xp.concat([self.gram(left), self.transpose(corner)], axis=1)
            bottom = xp.concat([corner, self.gram(right)], axis=1)
            product = xp.concat([top, bottom], axis=0)
        return product if plus is None else product + plus

    def sum_squares(self, x: A) -> A:
        """The sum of squares along the last axis."""
        return self.xp.sum(x * x, axis=-1)

    def cholesky(self, a: A, shift: A | None = None) -> A:
        """The lower factor of ``a + diag(shift)``, read from the lower half; `a` may be a stack.

        `shift` is one number or one per column. A failure must not raise: it leaves NaN on the
        diagonal, and the core finds the pivot.
        """
        xp = self.xp
        if shift is not None:
            a = a + shift * xp.eye(a.shape[-1], dtype=a.dtype, device=self.device(a))
        try:
            return xp.linalg.cholesky(a)
        except (ValueError, RuntimeError):  # the standard does not name the exception
            return xp.full_like(a, xp.nan)

    def solve_triangular(self, lower: A, b: A, transpose: bool = False) -> A:
        """Solve ``lower x = b``, or ``lower' x = b``: ``(..., d, d)`` and ``(..., d, k)``."""
        xp = self.xp
        # LU never pivots on an upper triangle, so `solve` is then plain back substitution.
        if transpose:
            return xp.linalg.solve(self.transpose(lower), b)
        return xp.flip(xp.linalg.solve(xp.flip(lower, axis=(-2, -1)), xp.flip(b, axis=-2)), axis=-2)

    def invert_triangular(self, lower: A) -> A:
        """The inverse of a lower triangle, or of a stack of them."""
        eye = self.xp.eye(lower.shape[-1], dtype=lower.dtype, device=self.device(lower))
        return self.solve_triangular(lower, self.xp.broadcast_to(eye, lower.shape))

    def qr_triangle(self, x: A) -> A:
        """The ``R`` of the reduced QR factorisation of a matrix."""
        return self.xp.linalg.qr(x)[1]

    def eigh(self, a: A) -> tuple[A, A]:
        """Ascending eigenvalues, and eigenvectors in columns, of symmetric matrices."""
        values, vectors = self.xp.linalg.eigh(a)
        return values, vectors

    def eigvalsh(self, a: A) -> A:
        """Ascending eigenvalues of a symmetric matrix."""
        return self.xp.linalg.eigvalsh(a)

    def svd(self, x: A) -> tuple[A, A]:
        """Descending singular values, and right singular vectors in rows, of a matrix."""
        _, values, vectors = self.xp.linalg.svd(x, full_matrices=False)
        return values, vectors

    # Special functions

    def erfc(self, x: A) -> A:
        """The complementary error function, with relative accuracy in the tail."""
        return erfc(self.xp, x)

    def softplus(self, x: A) -> A:
        """``log(1 + exp(x))``, with relative accuracy and the gradient 1/2 at 0."""
        return self.xp.logaddexp(x, self.xp.zeros_like(x))

    def sigmoid(self, x: A) -> A:
        """``1 / (1 + exp(-x))``, with relative accuracy and no overflow."""
        return self.xp.exp(-self.softplus(-x))

    # Random numbers and compilation

    def streams(self, rng: Rng, count: int, like: A) -> Sequence[Rng]:
        """`count` values of ``rng`` whose draws, taken in order, are independent."""
        return self._host().streams(rng, count, like)

    def normal(self, rng: Rng, shape: tuple[int, ...], like: A) -> A:
        """Standard normal draws with the dtype and device of `like`.

        `rng` is an integer seed, the library's own generator, or None for unseeded draws.
        """
        host = self._host()
        draws = host.normal(rng, shape, host.xp.zeros(()))
        return self.from_host(draws, like.dtype, self.device(like))

    def fused(self, function: Callable[..., T], *arguments: object) -> T:
        """``function(*arguments)``, which a compiler may turn into one program.

        `function` is a module-level pure function of arrays and records.
        """
        return function(*arguments)

    def scan(self, step: Step, state: T, inputs: tuple[A, ...]) -> tuple[T, tuple[A, ...]]:
        """Run ``state, outputs = step(state, slices)`` along the first axis of `inputs`.

        Returns the last state and the stacked outputs. `step` is a module-level pure function,
        so a compiled form may be cached under it.
        """
        outputs = []
        for index in range(inputs[0].shape[0]):
            state, output = step(state, tuple(x[index, ...] for x in inputs))
            outputs.append(output)
        return state, tuple(self.xp.stack(column) for column in zip(*outputs, strict=True))
