"""Cholesky factors and what follows from them."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bnncore.arrays.inputs import Call, accept, check_axes, first_false
from bnncore.backend import Primitives, backend_of
from bnncore.backend.records import record
from bnncore.errors import NotPositiveDefiniteError, ShapeError
from bnncore.typing import A, Array


def epsilon(x: Array) -> float:
    """The spacing of `x`'s working dtype at 1, as a Python float, which widens nothing."""
    return 2.0**-52 if x.dtype == backend_of(x).xp.float64 else 2.0**-23


def rounding_level(x: Array) -> float:
    """The relative size below which a pivot of the matrix `x` is rounding error."""
    return (16 + math.sqrt(x.shape[-1])) * epsilon(x)


def transpose(x: A) -> A:
    """`x` with its last two axes swapped."""
    return backend_of(x).transpose(x)


def add_up(terms: Iterable[A]) -> A:
    """The sum of one or more arrays."""
    return functools.reduce(operator.add, terms)


def diagonal(x: Array) -> Array:
    """The diagonals of a stack of matrices."""
    return backend_of(x).xp.linalg.diagonal(x)


def identity(size: int, like: Array) -> Array:
    """The identity matrix with the dtype and device of `like`."""
    ops = backend_of(like)
    return ops.xp.eye(size, dtype=like.dtype, device=ops.device(like))


def with_ones(x: Array) -> Array:
    """Append the column of ones that a bias multiplies."""
    ops = backend_of(x)
    ones = ops.xp.ones((*x.shape[:-1], 1), dtype=x.dtype, device=ops.device(x))
    return ops.xp.concat([x, ones], axis=-1)


def as_matrix(x: Array) -> Array:
    """Merge all axes but the last."""
    if x.ndim == 2:  # reshaping copies in some libraries
        return x
    return backend_of(x).xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def concat(parts: Sequence[Array], axis: int) -> Array:
    """Join arrays. A single one is not copied."""
    return parts[0] if len(parts) == 1 else backend_of(parts[0]).xp.concat(list(parts), axis=axis)


def project(x: Array, matrix: Array) -> Array:
    """``x @ matrix`` for any leading axes, as one product."""
    ops = backend_of(x)
    if x.ndim == 2:
        return ops.matmul(x, matrix)
    return ops.xp.reshape(ops.matmul(as_matrix(x), matrix), (*x.shape[:-1], matrix.shape[1]))


def nan_unless(sound: Array, x: Array) -> Array:
    """`x` where `sound` holds, else NaN: how a failure shows when values cannot be read."""
    xp = backend_of(x).xp
    one = xp.ones_like(sound, dtype=x.dtype)
    return x * xp.where(sound, one, one * math.nan)


def semidefinite(values: Array) -> Array:
    """The eigenvalues of a Gram matrix, without the rounding errors that fall below 0.

    One that is too negative to be rounding becomes NaN, and fails whatever uses it.
    """
    xp = backend_of(values).xp
    floor = -math.sqrt(epsilon(values)) * xp.max(values, axis=-1, keepdims=True)
    return nan_unless(values >= floor, xp.where(values < 0, xp.zeros_like(values), values))


def _try_factor(ops: Primitives, a: Array, shift: Array, level: float) -> tuple[Array, Array]:
    lower = ops.cholesky(a, shift)
    pivots = diagonal(lower)
    sound = (pivots > 0) & (pivots < math.inf)
    if level:
        sound = sound & (pivots * pivots > level * (diagonal(a) + shift))
    return lower, ops.xp.all(sound, axis=-1)


def _failing_pivot(ops: Primitives, a: Array, shift: Array, level: float) -> int | None:
    """Bisect on the leading minors, which gives one index whatever status a library reports."""

    def passes(size: int) -> bool:
        part = shift if shift is None or shift.ndim == 0 else shift[:size]
        return bool(_try_factor(ops, a[:size, :size], part, level)[1])

    good, bad = 0, a.shape[-1]
    if passes(bad):
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if passes(middle) else (good, middle)
    return good


def factor(call: Call, a: Array, explain: Callable[[str], str], shift: Array = None) -> Array:
    """The lower factor of ``a + diag(shift)``: an error on failure, or NaN if none can be raised.

    With a `shift` the matrix is a posterior precision, and a pivot at rounding level relative to
    its own column fails too.
    """
    ops, xp = call.ops, call.xp
    level = 0.0 if shift is None else rounding_level(a)
    lower, sound = _try_factor(ops, a, shift, level)
    if not call.reads(sound):
        return nan_unless(sound[..., None, None], lower)
    if bool(xp.all(sound)):
        return lower
    stack = xp.reshape(a, (-1, *a.shape[-2:]))
    # A library may fail a whole stack for one member, so look from the first suspect on.
    for member in range(first_false(ops, xp.reshape(sound, (-1,)))[0], stack.shape[0]):
        index = _failing_pivot(ops, stack[member, ...], shift, level)
        if index is not None:
            break
    index = a.shape[-1] - 1 if index is None else index
    place = f"pivot {index}" + (f" of matrix {member} in the stack" if a.ndim > 2 else "")
    raise NotPositiveDefiniteError(explain(place), index)


def factor_argument(call: Call, name: str, a: Array) -> Array:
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


def log_det_from_factor(lower: Array) -> Array:
    """``log det(L L')``."""
    xp = backend_of(lower).xp
    return 2 * xp.sum(xp.log(diagonal(lower)), axis=-1)


def solve_from_factor(lower: Array, b: Array) -> Array:
    """``(L L')^-1 b`` for matrices `b`."""
    ops = backend_of(lower)
    return ops.solve_triangular(lower, ops.solve_triangular(lower, b), transpose=True)


def inverse_from_factor(lower: Array) -> Array:
    """``(L L')^-1``."""
    ops = backend_of(lower)
    root = ops.invert_triangular(lower)
    return ops.gram(root) if root.ndim == 2 else ops.matmul(transpose(root), root)


def _solve(call: Call, lower: Array, b: Array) -> Array:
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
class CholeskyFactor:
    """A matrix ``(..., d, d)`` factored once, to be used many times. `lower` is the factor."""

    lower: Array

    @classmethod
    def of(cls, a: Any, *, check: bool = True) -> "CholeskyFactor":
        """Factor a symmetric positive-definite matrix, or a stack of them."""
        call, (a,) = accept(a=a, check=check)
        return cls(factor_argument(call, "a", a))

    def solve(self, b: Any, *, check: bool = True) -> Array:
        """``a^-1 b`` for `b` of shape ``(d,)``, ``(..., d, k)``, or one vector a matrix."""
        call, (b,) = accept(b=b, like=self.lower, check=check)
        return _solve(call, self.lower, call.finite("b", b))

    def inverse(self) -> Array:
        """``a^-1``."""
        return inverse_from_factor(self.lower)

    def log_det(self) -> Array:
        """``log det a``, one number a matrix."""
        return log_det_from_factor(self.lower)


def cholesky(a: Any, *, check: bool = True) -> Array:
    """The lower factor ``L`` of ``a = L L'``, for symmetric positive-definite ``(..., d, d)``.

    >>> cholesky([[4, 2], [2, 10]]).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    call, (a,) = accept(a=a, check=check)
    return call.result(factor_argument(call, "a", a))


def cholesky_solve(a: Any, b: Any, *, check: bool = True) -> Array:
    """``a^-1 b``, from the matrix `a` (not its factor). `b` is as in `CholeskyFactor.solve`."""
    call, (a, b) = accept(a=a, b=b, check=check)
    return call.result(_solve(call, factor_argument(call, "a", a), call.finite("b", b)))


def cholesky_inverse(a: Any, *, check: bool = True) -> Array:
    """The inverse of the symmetric positive-definite matrix `a` (not its factor).

    >>> (8 * cholesky_inverse([[4, 2], [2, 3]])).round(12).tolist()
    [[3.0, -2.0], [-2.0, 4.0]]
    """
    call, (a,) = accept(a=a, check=check)
    return call.result(inverse_from_factor(factor_argument(call, "a", a)))


def cholesky_log_det(a: Any, *, check: bool = True) -> Array:
    """The log-determinant of the symmetric positive-definite matrix `a` (not its factor)."""
    call, (a,) = accept(a=a, check=check)
    return call.result(log_det_from_factor(factor_argument(call, "a", a)))


def kfac_factors(activations: Any, gradients: Any, *, check: bool = True) -> tuple[Array, Array]:
    """The two Kronecker factors ``(a'a / n, g'g / n)`` of ``(n, in)`` and ``(n, out)`` rows.

    These are means: their Kronecker product is ``n`` times smaller than the summed curvature.
    """
    call, (a, g) = accept(activations=activations, gradients=gradients, check=check)
    check_axes("activations", a, "rows", "inputs")
    check_axes("gradients", g, "rows", "outputs")
    rows = a.shape[0]
    if rows != g.shape[0] or 0 in (*a.shape, *g.shape):
        raise ShapeError(
            f"activations {tuple(a.shape)} and gradients {tuple(g.shape)} need the same number "
            "of rows, and at least one row and column."
        )
    a, g = call.finite("activations", a), call.finite("gradients", g)
    return call.result(call.ops.gram(a) / rows), call.result(call.ops.gram(g) / rows)
