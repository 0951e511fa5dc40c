"""What the Array API standard lacks, each with a portable default in standard calls."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import array_api_compat
import array_api_extra as xpx

from bnncore.backend.erfc import erfc
from bnncore.errors import BackendError

Array: TypeAlias = Any
Step: TypeAlias = Callable[[Any, tuple[Array, ...]], tuple[Any, tuple[Array, ...]]]

_GRAM_LEAF = 256  # below this many columns, one product beats saving half of the work


def _host() -> "Primitives":
    from bnncore.backend.registry import get_backend  # the registry imports this module

    return get_backend("numpy")


class Primitives:
    """One backend: its `name`, its namespace `xp`, and the primitives.

    An adapter subclasses this and overrides what its library does better. Arguments are float32
    or float64 arrays of one dtype and device, and must not be changed.
    """

    def __init__(self, name: str, xp: Any) -> None:
        self.name = name
        self.xp = xp

    # Arrays and devices

    def plain(self, x: Any, name: str) -> Array:
        """Return the argument `name` as an ordinary dense array, or raise."""
        return x

    def device(self, x: Array) -> Any:
        """The ``device=`` that puts a new array beside `x`; None where there is none."""
        return array_api_compat.device(x)

    def find_device(self, device: Any) -> Any:
        """The device that a name or device object stands for; the default for None."""
        info = self.xp.__array_namespace_info__()
        if device is None:
            return info.default_device()
        for known in info.devices():
            if device is known or str(device) == str(known) or repr(device) in str(known):
                return known
        raise BackendError(f"{self.name} has no device {device!r}; it has {info.devices()}.")

    def default_float(self) -> Any:
        """The dtype that integers become."""
        return xpx.default_dtype(self.xp)

    def from_host(self, x: Any, dtype: Any, device: Any) -> Array:
        """Make an array from a NumPy array or a Python number."""
        return self.xp.asarray(x, dtype=dtype, device=device)

    def to_host(self, x: Array) -> Array:
        """Return the values of `x` as a NumPy array."""
        return _host().xp.from_dlpack(self.xp.asarray(x, device=self.find_device(None)))

    def readable(self, x: Array) -> bool:
        """Whether ``bool(x)`` may be taken: false under a tracer."""
        return True

    def all_finite(self, x: Array) -> bool:
        """Whether a readable `x` is free of NaN and infinity."""
        return bool(self.xp.all(self.xp.isfinite(x)))

    def constant(self, x: Array) -> Array:
        """`x`, cut off from automatic differentiation."""
        return x

    def differentiable(
        self, function: Callable[[Array], Any], smooth: Callable[[Array], Any], x: Array
    ) -> Any:
        """``function(x)``, with the derivatives of ``smooth(x)``.

        `smooth` is a slower form of it, whose derivatives hold at singular matrices too. It needs
        `constant`, so a backend with automatic differentiation overrides both or neither.
        """
        return function(x)

    # Linear algebra

    def matmul(self, a: Array, b: Array) -> Array:
        """``a @ b`` in the full precision of the dtype."""
        return self.xp.matmul(a, b)

    def gram(self, x: Array, plus: Array | None = None) -> Array:
        """``x'x + plus`` for a matrix `x` and a symmetric `plus`, with both halves filled."""
        xp, half = self.xp, x.shape[1] // 2
        if min(x.shape) <= _GRAM_LEAF:
            product = self.matmul(x.mT, x)
        else:
            left, right = x[:, :half], x[:, half:]
            corner = self.matmul(right.mT, left)
            top = xp.concat([self.gram(left), corner.mT], axis=1)
            bottom = xp.concat([corner, self.gram(right)], axis=1)
            product = xp.concat([top, bottom], axis=0)
        return product if plus is None else product + plus

    def sum_squares(self, x: Array) -> Array:
        """The sum of squares along the last axis."""
        return self.xp.sum(x * x, axis=-1)

    def cholesky(self, a: Array, shift: Array | None = None) -> Array:
        """The lower factor of ``a + diag(shift)``, read from the lower half; `a` may be a stack.

        `shift` is one number or one a column. A failure must not raise: it leaves NaN on the
        diagonal, and the core finds the pivot.
        """
        xp = self.xp
        if shift is not None:
            a = a + shift * xp.eye(a.shape[-1], dtype=a.dtype, device=self.device(a))
        try:
            return xp.linalg.cholesky(a)
        except (ValueError, RuntimeError):  # the standard does not name the exception
            return xp.full_like(a, xp.nan)

    def solve_triangular(self, lower: Array, b: Array, transpose: bool = False) -> Array:
        """Solve ``lower x = b``, or ``lower' x = b``: ``(..., d, d)`` and ``(..., d, k)``."""
        xp = self.xp
        # LU never pivots on an upper triangle, so `solve` is then plain back substitution.
        if transpose:
            return xp.linalg.solve(lower.mT, b)
        return xp.flip(xp.linalg.solve(xp.flip(lower, axis=(-2, -1)), xp.flip(b, axis=-2)), axis=-2)

    def invert_triangular(self, lower: Array) -> Array:
        """The inverse of a lower triangle, or of a stack of them."""
        eye = self.xp.eye(lower.shape[-1], dtype=lower.dtype, device=self.device(lower))
        return self.solve_triangular(lower, self.xp.broadcast_to(eye, lower.shape))

    def qr_triangle(self, x: Array) -> Array:
        """The ``R`` of the reduced QR factorisation of a matrix."""
        return self.xp.linalg.qr(x)[1]

    def eigh(self, a: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues, and eigenvectors in columns, of symmetric matrices."""
        values, vectors = self.xp.linalg.eigh(a)
        return values, vectors

    def eigvalsh(self, a: Array) -> Array:
        """Ascending eigenvalues of a symmetric matrix."""
        return self.xp.linalg.eigvalsh(a)

    def svd(self, x: Array) -> tuple[Array, Array]:
        """Descending singular values, and right singular vectors in rows, of a matrix."""
        _, values, vectors = self.xp.linalg.svd(x, full_matrices=False)
        return values, vectors

    # Special functions

    def erfc(self, x: Array) -> Array:
        """The complementary error function, with relative accuracy in the tail."""
        return erfc(self.xp, x)

    def softplus(self, x: Array) -> Array:
        """``log(1 + exp(x))``, with relative accuracy and the gradient 1/2 at 0."""
        return self.xp.logaddexp(x, self.xp.zeros_like(x))

    def sigmoid(self, x: Array) -> Array:
        """``1 / (1 + exp(-x))``, with relative accuracy and no overflow."""
        return self.xp.exp(-self.softplus(-x))

    # Random numbers and compilation

    def streams(self, rng: Any, count: int, like: Array) -> Sequence[Any]:
        """`count` values of ``rng`` whose draws, taken in order, are independent."""
        return _host().streams(rng, count, like)

    def normal(self, rng: Any, shape: tuple[int, ...], like: Array) -> Array:
        """Standard normal draws with the dtype and device of `like`.

        `rng` is an integer seed, the library's own generator, or None for unseeded draws.
        """
        host = _host()
        draws = host.normal(rng, shape, host.xp.zeros(()))
        return self.from_host(draws, like.dtype, self.device(like))

    def fused(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """``function(*arguments)``, which a compiler may turn into one program.

        `function` is a module-level pure function of arrays and records.
        """
        return function(*arguments)

    def scan(self, step: Step, state: Any, inputs: tuple[Array, ...]) -> tuple[Any, Any]:
        """Run ``state, outputs = step(state, slices)`` along the first axis of `inputs`.

        Returns the last state and the stacked outputs. `step` is a module-level pure function,
        so a compiled form may be cached under it.
        """
        outputs = []
        for index in range(inputs[0].shape[0]):
            state, output = step(state, tuple(x[index, ...] for x in inputs))
            outputs.append(output)
        return state, tuple(self.xp.stack(column) for column in zip(*outputs, strict=True))
