"""The operations that the Array API standard lacks, each with a portable default."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeAlias, TypeVar

import array_api_compat
import array_api_extra as xpx

from bnncore.backend.cholesky_update import add_row
from bnncore.backend.erfc import erfc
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

    def __init__(self, name: str, xp: Namespace[A]) -> None:
        self.name = name
        self.xp = xp

    # Arrays and devices

    def plain(self, x: object, name: str) -> A:
        """Turn an argument into an ordinary dense array, or raise an error if it cannot be one.

        Parameters
        ----------
        x
            The argument as the caller gave it.
        name
            The argument's name, for error messages.

        Returns
        -------
        An array of this backend, with the same values.
        """
        return x  # type: ignore[return-value]  # a backend is only given its own arrays

    def device(self, x: A) -> Device:
        """Find the ``device=`` argument that puts a new array beside `x`.

        Parameters
        ----------
        x
            An array of any shape.

        Returns
        -------
        The device, or None if the library places new arrays by itself.
        """
        return array_api_compat.device(x)

    def find_device(self, device: Device) -> Device:
        """Find the device that a name or a device object stands for.

        Parameters
        ----------
        device
            A device, a name such as ``"cuda:0"``, or None for the default device.

        Returns
        -------
        The library's own object for that device.
        """
        info = self.xp.__array_namespace_info__()
        if device is None:
            return info.default_device()
        for known in info.devices():
            if device is known or str(device) == str(known) or repr(device) in str(known):
                return known
        raise BackendError(f"{self.name} has no device {device!r}; it has {info.devices()}.")

    def to_device(self, x: A, device: Device) -> A:
        """Move an array within its library, so that gradients still flow to it.

        Parameters
        ----------
        x
            An array of any shape and dtype.
        device
            What `find_device` gave.

        Returns
        -------
        The same values on that device. It may be `x` itself.
        """
        return array_api_compat.to_device(x, device)  # type: ignore[no-any-return]

    def default_float(self) -> DType:
        """Find the floating dtype to which integer inputs are converted.

        Returns
        -------
        The library's default floating dtype.
        """
        return xpx.default_dtype(self.xp)  # type: ignore[arg-type]  # it asks for a module

    def from_host(self, x: HostArray | float, dtype: DType, device: Device) -> A:
        """Make an array from a NumPy array or a Python number.

        Parameters
        ----------
        x
            The values.
        dtype, device
            The dtype and device of the result.

        Returns
        -------
        An array of this backend, with the shape of `x`.
        """
        return self.xp.asarray(x, dtype=dtype, device=device)

    def to_host(self, x: A) -> HostArray:
        """Bring an array to the host.

        Parameters
        ----------
        x
            An array of any shape.

        Returns
        -------
        A NumPy array with the same shape and values.
        """
        return self._host().xp.from_dlpack(self.xp.asarray(x, device=self.find_device(None)))

    def readable(self, x: A) -> bool:
        """Tell whether Python may look at the values of an array, as ``bool(x)`` does.

        Parameters
        ----------
        x
            An array of any shape.

        Returns
        -------
        False under a tracer, such as ``jit`` or ``vmap``, and otherwise True.
        """
        return True

    def is_symbolic(self, size: int) -> bool:
        """Tell whether a size stands for many, as the rows do in an export for any batch size.

        Parameters
        ----------
        size
            The length of an axis, or a product of such lengths.

        Returns
        -------
        True if comparing it with a number would fail, or would tie a compiled program to it.
        """
        return False

    def all_true(self, x: A) -> bool:
        """Tell whether a condition holds everywhere.

        Parameters
        ----------
        x
            A `readable` array of booleans, of any shape.

        Returns
        -------
        True if every entry is true.
        """
        return bool(self.xp.all(x) if x.ndim else x)

    def all_finite(self, x: A) -> bool:
        """Tell whether an array is free of NaN and infinity.

        Parameters
        ----------
        x
            A `readable` array of any shape.

        Returns
        -------
        True if every entry is finite.
        """
        return self.all_true(self.xp.isfinite(x))

    def constant(self, x: A) -> A:
        """Cut an array off from automatic differentiation.

        Parameters
        ----------
        x
            An array of any shape.

        Returns
        -------
        The values of `x`, through which no gradient flows.
        """
        return x

    def differentiable(self, function: Callable[[A], T], smooth: Callable[[A], T], x: A) -> T:
        """Compute ``function(x)``, with the derivatives of ``smooth(x)``.

        `smooth` relies on `constant`, so a backend with automatic differentiation must override
        both of these primitives or neither.

        Parameters
        ----------
        function
            The fast form, whose derivatives may fail at a singular matrix.
        smooth
            A slower form of the same function, whose derivatives hold there too.
        x
            The matrix.

        Returns
        -------
        The result of either form.
        """
        return function(x)

    # Linear algebra

    def transpose(self, x: A) -> A:
        """Swap the last two axes. The core calls this wherever it would use ``.mT``.

        Parameters
        ----------
        x
            Matrices of shape ``(..., m, n)``.

        Returns
        -------
        Their transposes, of shape ``(..., n, m)``.
        """
        try:
            return x.mT  # type: ignore[attr-defined, no-any-return]
        except AttributeError:
            return self.xp.matrix_transpose(x)

    def matmul(self, a: A, b: A) -> A:
        """Compute ``a @ b`` in the full precision of the dtype.

        Parameters
        ----------
        a, b
            Matrices of shapes ``(..., m, k)`` and ``(..., k, n)``.

        Returns
        -------
        Their products, of shape ``(..., m, n)``.
        """
        return self.xp.matmul(a, b)

    def gram(self, x: A, plus: A | None = None) -> A:
        """Compute the Gram matrix ``x'x + plus``.

        Parameters
        ----------
        x
            A matrix of shape ``(n, d)``.
        plus
            A symmetric matrix of shape ``(d, d)`` to add, or None.

        Returns
        -------
        A symmetric matrix of shape ``(d, d)``, with both halves filled.
        """
        xp, half = self.xp, x.shape[1] // 2
        if self.is_symbolic(x.shape[0] * x.shape[1]) or min(x.shape) <= _GRAM_SPLIT_SIZE:
            product = self.matmul(self.transpose(x), x)
        else:
            left, right = x[:, :half], x[:, half:]
            corner = self.matmul(self.transpose(right), left)
            top = xp.concat([self.gram(left), self.transpose(corner)], axis=1)
            bottom = xp.concat([corner, self.gram(right)], axis=1)
            product = xp.concat([top, bottom], axis=0)
        return product if plus is None else product + plus

    def pool_rows(self, x: A) -> A:
        """Merge all axes but the last, for a sum over them. The rows may come in any order.

        Parameters
        ----------
        x
            An array of shape ``(..., d)``.

        Returns
        -------
        A matrix with ``d`` columns, in the order that needs no copy if there is one.
        """
        return x if x.ndim == 2 else self.xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))

    def with_ones(self, x: A) -> A:
        """Append a column of ones.

        Parameters
        ----------
        x
            An array of shape ``(..., d)``.

        Returns
        -------
        An array ``(..., d + 1)``, which is quickest to make if it lies in memory as `x` does.
        """
        ones = self.xp.ones((*x.shape[:-1], 1), dtype=x.dtype, device=self.device(x))
        return self.xp.concat([x, ones], axis=-1)

    def sum_squares(self, x: A) -> A:
        """Sum the squares along the last axis.

        Parameters
        ----------
        x
            An array of shape ``(..., d)``.

        Returns
        -------
        The sums, of shape ``(...)``.
        """
        return self.xp.sum(x * x, axis=-1)

    def sum_by_index(self, x: A, indices: A, count: int) -> A:
        """Add up the rows that have the same index.

        The standard cannot write to an index, so the default takes ``n count d`` steps.

        Parameters
        ----------
        x
            A matrix of shape ``(n, d)``.
        indices
            Integers from 0 to ``count - 1``, of shape ``(n,)``.
        count
            The number of sums.

        Returns
        -------
        The sums, of shape ``(count, d)``.
        """
        xp, step = self.xp, max(1, _MATCHES // max(1, x.shape[0]))
        slots = xp.arange(count, dtype=indices.dtype, device=self.device(x))[:, None]
        bands = (slots[k : min(k + step, count), :] for k in range(0, max(1, count), step))
        return xp.concat([self.matmul(xp.astype(band == indices, x.dtype), x) for band in bands])

    def cholesky(self, a: A, shift: A | None = None) -> A:
        """Factor ``a + diag(shift)``, reading only the lower half of `a`.

        A matrix that is not positive definite must not raise. It leaves NaN on the diagonal, and
        the core then finds the pivot.

        Parameters
        ----------
        a
            Symmetric matrices of shape ``(..., d, d)``.
        shift
            What to add to the diagonal, of shape ``()`` or ``(d,)``, or None.

        Returns
        -------
        The lower Cholesky factors, of shape ``(..., d, d)``.
        """
        xp = self.xp
        if shift is not None:
            a = a + shift * xp.eye(a.shape[-1], dtype=a.dtype, device=self.device(a))
        # The standard names no exception. Where the library does, any other is a device's fault.
        failure = getattr(xp.linalg, "LinAlgError", (ValueError, RuntimeError))
        try:
            return xp.linalg.cholesky(a)
        except failure:
            return xp.full_like(a, xp.nan)

    def cholesky_update(self, lower: A, rows: A) -> A:
        """Add rows to a matrix that is held as its Cholesky factor, in ``k d^2`` steps.

        Parameters
        ----------
        lower
            A lower triangle ``(d, d)`` with a positive diagonal.
        rows
            ``(k, d)``.

        Returns
        -------
        The lower factor of ``lower lower' + rows' rows``, with a positive diagonal.
        """
        for index in range(rows.shape[0]):
            lower = add_row(self, lower, rows[index, :])
        return lower

    def solve_triangular(self, lower: A, b: A, transpose: bool = False) -> A:
        """Solve ``lower x = b``, or ``lower' x = b``.

        Parameters
        ----------
        lower
            Lower triangles of shape ``(..., d, d)``.
        b
            Right-hand sides of shape ``(..., d, k)``, with the same leading axes.
        transpose
            Whether to solve with the transpose of `lower`.

        Returns
        -------
        The solutions, of shape ``(..., d, k)``.
        """
        xp = self.xp
        # LU never pivots on an upper triangle, so `solve` is then plain back substitution.
        if transpose:
            return xp.linalg.solve(self.transpose(lower), b)
        return xp.flip(xp.linalg.solve(xp.flip(lower, axis=(-2, -1)), xp.flip(b, axis=-2)), axis=-2)

    def invert_triangular(self, lower: A) -> A:
        """Invert lower triangular matrices.

        Parameters
        ----------
        lower
            Lower triangles of shape ``(..., d, d)``.

        Returns
        -------
        Their inverses, of the same shape.
        """
        eye = self.xp.eye(lower.shape[-1], dtype=lower.dtype, device=self.device(lower))
        return self.solve_triangular(lower, self.xp.broadcast_to(eye, lower.shape))

    def qr_triangle(self, x: A) -> A:
        """Compute the ``R`` of a reduced QR factorisation.

        Parameters
        ----------
        x
            A matrix of shape ``(n, d)``.

        Returns
        -------
        An upper triangle of shape ``(min(n, d), d)``.
        """
        return self.xp.linalg.qr(x)[1]

    def eigh(self, a: A) -> tuple[A, A]:
        """Compute the eigenvalues and eigenvectors of symmetric matrices.

        Parameters
        ----------
        a
            Symmetric matrices of shape ``(..., d, d)``.

        Returns
        -------
        The ascending eigenvalues ``(..., d)``, and the eigenvectors in columns ``(..., d, d)``.
        """
        values, vectors = self.xp.linalg.eigh(a)
        return values, vectors

    def eigvalsh(self, a: A) -> A:
        """Compute the eigenvalues of a symmetric matrix.

        Parameters
        ----------
        a
            A symmetric matrix of shape ``(d, d)``.

        Returns
        -------
        The ascending eigenvalues, of shape ``(d,)``.
        """
        return self.xp.linalg.eigvalsh(a)

    def svd(self, x: A) -> tuple[A, A]:
        """Compute the singular values and right singular vectors of a matrix.

        Parameters
        ----------
        x
            A matrix of shape ``(n, d)``.

        Returns
        -------
        The descending values ``(k,)`` and the vectors in rows ``(k, d)``, with ``k = min(n, d)``.
        """
        _, values, vectors = self.xp.linalg.svd(x, full_matrices=False)
        return values, vectors

    # Elementwise functions

    def multiply_add(self, a: A, b: A, plus: A) -> A:
        """Compute ``plus + a * b``, in one pass if the library can.

        Parameters
        ----------
        a, b, plus
            Arrays of one shape.

        Returns
        -------
        The result, in that shape.
        """
        return plus + a * b

    def erfc(self, x: A) -> A:
        """Compute the complementary error function, with relative accuracy in the tail.

        Parameters
        ----------
        x
            An array of any shape.

        Returns
        -------
        The function's values, in the shape of `x`.
        """
        return erfc(self.xp, x)

    def softplus(self, x: A) -> A:
        """Compute ``log(1 + exp(x))``, with relative accuracy and with the gradient 1/2 at 0.

        Parameters
        ----------
        x
            An array of any shape.

        Returns
        -------
        The function's values, in the shape of `x`.
        """
        return self.xp.logaddexp(x, self.xp.zeros_like(x))

    def sigmoid(self, x: A) -> A:
        """Compute ``1 / (1 + exp(-x))``, with relative accuracy and without overflow.

        Parameters
        ----------
        x
            An array of any shape.

        Returns
        -------
        The function's values, in the shape of `x`.
        """
        return self.xp.exp(-self.softplus(-x))

    # Random numbers and compilation

    def streams(self, rng: Rng, count: int, like: A) -> Sequence[Rng]:
        """Split a source of randomness into several.

        Parameters
        ----------
        rng
            An integer seed, the library's own generator or key, or None for unseeded draws.
        count
            The number of streams.
        like
            An array on the device where the draws will be made.

        Returns
        -------
        `count` values for ``rng``, whose draws are independent when they are taken in order.
        """
        return self._host().streams(rng, count, like)

    def normal(self, rng: Rng, shape: tuple[int, ...], like: A) -> A:
        """Draw standard normal numbers.

        Parameters
        ----------
        rng
            An integer seed, the library's own generator or key, or None for unseeded draws.
        shape
            The shape of the result.
        like
            An array whose dtype and device the result takes.

        Returns
        -------
        The draws.
        """
        host = self._host()
        draws = host.normal(rng, shape, host.xp.zeros(()))
        return self.from_host(draws, like.dtype, self.device(like))

    def compiles_by_shape(self) -> bool:
        """Say whether every new shape costs a compilation, so that arrays should not grow.

        Returns
        -------
        False, unless the library is like JAX.
        """
        return False

    def one_thread(self) -> AbstractContextManager[object]:
        """Ask for one thread, during many steps that are too short to share out.

        Threads wait for each other in every step, and wait long if other work has their cores.

        Returns
        -------
        A context that leaves every setting as it found it. The default limits the BLAS of NumPy
        and SciPy, which other libraries, such as JAX, call too.
        """
        host = self._host()
        return nullcontext() if host is self else host.one_thread()

    def fused(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function in a way that lets a compiler turn it into one program.

        Parameters
        ----------
        function
            A pure function of arrays and records, defined at the top level of a module.
        arguments
            Its arguments.

        Returns
        -------
        ``function(*arguments)``.
        """
        return function(*arguments)

    def speculate(self, function: Callable[..., T], /, *arguments: object, **settings: object) -> T:
        """Like `fused`, for a function that tests its values with `all_true` and `all_finite`.

        A compiler may assume that every test passes, if it calls the function again as it stands
        when one does not. So a test should be worded for the usual case to be the true one.

        Parameters
        ----------
        function
            A function that is defined at the top level of a module, changes nothing and gives no
            warning. It may raise.
        arguments
            Its arguments. A number among them, or in their tuples, lists and dicts, may arrive as
            an array ``()`` of the default floating dtype, so that one program serves all values.
        settings
            Its keyword arguments, whose numbers arrive as they are.

        Returns
        -------
        ``function(*arguments, **settings)``.
        """
        return function(*arguments, **settings)

    def scan(self, step: Step[T, A], state: T, inputs: tuple[A, ...]) -> tuple[T, tuple[A, ...]]:
        """Run ``state, outputs = step(state, slices)`` along the first axis of `inputs`.

        Parameters
        ----------
        step
            A pure function that is defined at the top level of a module, so that a compiled form
            can be cached under it. Its `slices` and `outputs` are tuples of arrays.
        state
            The state before the first step.
        inputs
            Arrays of shape ``(n, ...)``, from which each step gets one slice.

        Returns
        -------
        The last state, and each of the outputs stacked into an array of shape ``(n, ...)``.
        """
        outputs = []
        for index in range(inputs[0].shape[0]):
            state, output = step(state, tuple(x[index, ...] for x in inputs))
            outputs.append(output)
        return state, tuple(self.xp.stack(column) for column in zip(*outputs, strict=True))
