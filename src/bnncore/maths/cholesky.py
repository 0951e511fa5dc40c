"""Cholesky factors and what follows from them."""

import math
from collections.abc import Callable
from typing import Generic

from bnncore.backend import Primitives, backend_of
from bnncore.backend.inputs import Call, accept, first_false
from bnncore.backend.records import record
from bnncore.errors import NotPositiveDefiniteError, ShapeError
from bnncore.maths.linalg import diagonal, epsilon, nan_unless, rounding_level, transpose
from bnncore.typing import A, ArrayLike


def _try_factor(ops: Primitives[A], a: A, shift: A | None, level: float) -> tuple[A, A]:
    """The factors, and for each of their pivots whether it is acceptable."""
    lower = ops.cholesky(a, shift)
    pivots = ops.diagonal(lower)
    if level:  # this also fails for a pivot of 0, of NaN or of infinity
        return lower, pivots * pivots > level * (ops.diagonal(a) + shift)
    return lower, (pivots > 0) & (pivots < math.inf)


def _failing_pivot(ops: Primitives[A], a: A, shift: A | None, level: float) -> int | None:
    """Find the failing pivot by bisecting the leading minors, in the same way on every library."""

    def passes(size: int) -> bool:
        part = shift if shift is None or shift.ndim == 0 else shift[:size]
        return ops.all_true(_try_factor(ops, a[:size, :size], part, level)[1])

    good, bad = 0, a.shape[-1]
    if passes(bad):
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if passes(middle) else (good, middle)
    return good


def factor(call: Call[A], a: A, explain: Callable[[str], str], shift: A | None = None) -> A:
    """Compute the lower Cholesky factor of ``a + diag(shift)``.

    A failure raises an error with the message from `explain`, or gives NaN if the values cannot be
    read. With a `shift`, the matrix is a posterior precision, and a pivot also fails if it is no
    larger than the rounding error of its own column.
    """
    ops, xp = call.ops, call.xp
    level = 0.0 if shift is None else rounding_level(a)
    lower, sound = _try_factor(ops, a, shift, level)
    if call.reads(sound) and ops.all_true(sound):
        return lower
    sound = xp.all(sound, axis=-1)
    if not call.reads(sound):
        return nan_unless(sound[..., None, None], lower)
    stack = xp.reshape(a, (-1, *a.shape[-2:]))
    # A library may fail a whole stack for one member, so look from the first suspect on.
    for member in range(first_false(ops, xp.reshape(sound, (-1,)))[0], stack.shape[0]):
        index = _failing_pivot(ops, stack[member, ...], shift, level)
        if index is not None:
            break
    index = a.shape[-1] - 1 if index is None else index
    place = f"pivot {index}" + (f" of matrix {member} in the stack" if a.ndim > 2 else "")
    raise NotPositiveDefiniteError(explain(place), index)


def factor_argument(call: Call[A], name: str, a: A) -> A:
    """Check that an argument is finite, square and symmetric, and factor it."""
    xp = call.xp
    if a is None or a.ndim < 2 or a.shape[-1] != a.shape[-2] or a.shape[-1] == 0:
        found = None if a is None else tuple(a.shape)
        raise ShapeError(
            f"{name} must be a square matrix or a stack of them, not of shape {found}."
        )
    if call.check:
        a = call.finite(name, a)
        root = xp.sqrt(xp.abs(diagonal(a)))
        # Halves that were computed apart differ by rounding on the scale of their diagonal.
        slack = math.sqrt(epsilon(a)) if a.dtype == call.dtype else 2.0**-6
        symmetric = xp.abs(a - transpose(a)) <= (slack * root)[..., :, None] * root[..., None, :]
        a = call.require(name, a, symmetric, "symmetric (pass the matrix, not its factor)")
    return factor(
        call, a, lambda place: f"{name} is not positive definite: {place} is not above zero."
    )


def log_det_from_factor(lower: A) -> A:
    """Compute ``log det(L L')`` from the factor ``L``."""
    ops = backend_of(lower)
    return 2.0 * ops.xp.sum(ops.xp.log(ops.diagonal(lower)), axis=-1)


def solve_from_factor(lower: A, b: A) -> A:
    """Compute ``(L L')^-1 b`` from the factor ``L``, for matrices `b`."""
    ops = backend_of(lower)
    return ops.solve_triangular(lower, ops.solve_triangular(lower, b), transpose=True)


def inverse_from_factor(lower: A) -> A:
    """Compute ``(L L')^-1 = (L^-1)' L^-1`` from the factor ``L``."""
    ops = backend_of(lower)
    root = ops.invert_triangular(lower)
    return ops.gram(root) if root.ndim == 2 else ops.matmul(transpose(root), root)


def _solve(call: Call[A], lower: A, b: A) -> A:
    xp, size = call.xp, lower.shape[-1]
    stacked = lower.ndim > 2 and tuple(b.shape) == tuple(lower.shape[:-1])
    if stacked and b.ndim == 2 and b.shape[0] == size:
        raise ShapeError(
            f"b of shape {tuple(b.shape)} could be one matrix or a stack of vectors; "
            "pass b[None] or b[..., None]."
        )
    vector = b.ndim == 1 or (stacked and b.shape[-2] != size)
    right = b[..., None] if vector else b
    pairs = zip(reversed(lower.shape[:-2]), reversed(right.shape[:-2]), strict=False)
    if right.ndim < 2 or right.shape[-2] != size or any(1 not in p and p[0] != p[1] for p in pairs):
        raise ShapeError(
            f"b has shape {tuple(b.shape)}, which does not fit matrices of shape "
            f"{tuple(lower.shape)}: it needs {size} rows, and stack axes that broadcast."
        )
    stack = xp.broadcast_arrays(lower[..., :1, :1], right[..., :1, :1])[0].shape[:-2]
    solution = solve_from_factor(
        xp.broadcast_to(lower, (*stack, size, size)),
        xp.broadcast_to(right, (*stack, *right.shape[-2:])),
    )
    return solution[..., 0] if vector else solution


@record(lower="... d d")
class CholeskyFactor(Generic[A]):
    """A matrix that is factored once, to be used many times. Make one with `of`.

    Attributes
    ----------
    lower
        The lower factor ``L`` of ``a = L L'``, of shape ``(..., d, d)``.

    Examples
    --------
    >>> factored = CholeskyFactor.of([[4.0, 2.0], [2.0, 10.0]])
    >>> factored.solve([6.0, 12.0]).tolist()
    [1.0, 1.0]
    """

    lower: A

    @classmethod
    def of(cls, a: ArrayLike[A], *, check: bool = True) -> "CholeskyFactor[A]":
        """Factor a matrix, or a stack of them.

        Parameters
        ----------
        a
            Symmetric positive-definite matrices of shape ``(..., d, d)``, not their factors.
        check
            Whether to check the values, as in `cholesky`.

        Returns
        -------
        The factored matrices.
        """
        call, (a,) = accept(a=a, check=check)
        return cls(factor_argument(call, "a", a))

    def solve(self, b: ArrayLike[A], *, check: bool = True) -> A:
        """Solve ``a x = b``.

        Parameters
        ----------
        b
            One vector ``(d,)``, matrices ``(..., d, k)``, or one vector per matrix ``(..., d)``.
        check
            Whether to refuse NaN and infinity in `b`.

        Returns
        -------
        ``a^-1 b``, in the shape of `b` with the leading axes broadcast against those of ``a``.
        """
        call, (b,) = accept(b=b, like=self.lower, check=check)
        return _solve(call, self.lower, call.finite("b", b))

    def inverse(self) -> A:
        """Invert the matrix.

        Returns
        -------
        ``a^-1``, of shape ``(..., d, d)``.
        """
        return inverse_from_factor(self.lower)

    def log_det(self) -> A:
        """Compute the logarithm of the determinant.

        Returns
        -------
        ``log det a``, of shape ``(...)``, which is one number per matrix.
        """
        return log_det_from_factor(self.lower)


def cholesky(a: ArrayLike[A], *, check: bool = True) -> A:
    """Compute the Cholesky factor of a matrix, or of a stack of them.

    Parameters
    ----------
    a
        Symmetric positive-definite matrices of shape ``(..., d, d)``.
    check
        Whether to check the values. With False, a matrix that cannot be factored gives NaN and
        not an error, and a GPU is never waited for.

    Returns
    -------
    The lower triangle ``L`` with ``a = L L'``, of shape ``(..., d, d)``.

    Raises
    ------
    NotPositiveDefiniteError
        If a matrix is not positive definite. No jitter is ever added.

    Examples
    --------
    >>> cholesky([[4, 2], [2, 10]]).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    call, (a,) = accept(a=a, check=check)
    return call.result(factor_argument(call, "a", a))


def cholesky_solve(a: ArrayLike[A], b: ArrayLike[A], *, check: bool = True) -> A:
    """Solve ``a x = b`` by a Cholesky factorisation.

    Parameters
    ----------
    a
        Symmetric positive-definite matrices of shape ``(..., d, d)``, not their factors.
    b
        One vector ``(d,)``, matrices ``(..., d, k)``, or one vector per matrix ``(..., d)``.
    check
        Whether to check the values. With False, a matrix that cannot be factored gives NaN and
        not an error, and a GPU is never waited for.

    Returns
    -------
    ``a^-1 b``, in the shape of `b` with the leading axes broadcast against those of `a`.

    Examples
    --------
    >>> cholesky_solve([[4, 2], [2, 10]], [6, 12]).tolist()
    [1.0, 1.0]
    """
    call, (a, b) = accept(a=a, b=b, check=check)
    return call.result(_solve(call, factor_argument(call, "a", a), call.finite("b", b)))


def cholesky_inverse(a: ArrayLike[A], *, check: bool = True) -> A:
    """Invert a matrix by a Cholesky factorisation.

    Parameters
    ----------
    a
        Symmetric positive-definite matrices of shape ``(..., d, d)``, not their factors.
    check
        Whether to check the values. With False, a matrix that cannot be factored gives NaN and
        not an error, and a GPU is never waited for.

    Returns
    -------
    ``a^-1``, of shape ``(..., d, d)``.

    Examples
    --------
    >>> (8 * cholesky_inverse([[4, 2], [2, 3]])).round(12).tolist()
    [[3.0, -2.0], [-2.0, 4.0]]
    """
    call, (a,) = accept(a=a, check=check)
    return call.result(inverse_from_factor(factor_argument(call, "a", a)))


def cholesky_log_det(a: ArrayLike[A], *, check: bool = True) -> A:
    """Compute the logarithm of a determinant by a Cholesky factorisation.

    Parameters
    ----------
    a
        Symmetric positive-definite matrices of shape ``(..., d, d)``, not their factors.
    check
        Whether to check the values. With False, a matrix that cannot be factored gives NaN and
        not an error, and a GPU is never waited for.

    Returns
    -------
    ``log det a``, of shape ``(...)``, which is one number per matrix.

    Examples
    --------
    >>> round(float(cholesky_log_det([[4, 2], [2, 3]])), 4)  # log 8
    2.0794
    """
    call, (a,) = accept(a=a, check=check)
    return call.result(log_det_from_factor(factor_argument(call, "a", a)))
