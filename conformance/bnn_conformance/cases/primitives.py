"""Cases for each primitive alone, so that a failure names the one to mend."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from bnn_conformance import exact
from bnn_conformance.case import Case, normal, positive_definite
from bnncore.backend import backend_of
from bnncore.typing import Array, HostArray

_MATRIX = positive_definite(1, 6)
_LOWER = np.linalg.cholesky(_MATRIX)
_STACK = np.stack([_MATRIX, positive_definite(2, 6)])
_DUTIES = {
    "cholesky": "return the lower factor L of a + diag(shift) = L L', with a zero upper half",
    "cholesky_update": "return the lower factor of lower lower' + rows' rows",
    "eigh": "return ascending values, with vectors in columns",
    "eigvalsh": "return ascending values",
    "erfc": "be accurate near 0, keep its relative accuracy in the tail, which 1 - erf loses",
    "gram": "return x'x + plus with both halves filled",
    "invert_triangular": "return the inverse, off the diagonal too",
    "matmul": "return a @ b",
    "multiply_add": "return plus + a * b",
    "pool_rows": "keep each row whole, and once",
    "qr_triangle": "return the upper R",
    "scan": "run the steps in order, stack their outputs",
    "sigmoid": "keep its relative accuracy",
    "softplus": "keep its relative accuracy on both sides",
    "solve_triangular": "solve lower x = b, and lower' x = b only if transpose is true",
    "sum_by_index": "add up the rows that have each index, give zeros for an index with none",
    "sum_squares": "sum the squares of the last axis",
    "svd": "return descending values, with right vectors in rows",
    "transpose": "swap the last two axes only",
    "with_ones": "put a 1 after the entries of the last axis",
}


def advice_for(name: str) -> str:
    """What to do when a primitive, or a function such as ``"xp.exp"``, gives wrong values."""
    if name.startswith("xp."):
        return f"Mend {name}, or replace it in the adapter's namespace."
    duty = _DUTIES.get(name, "keep the values")
    return (
        f"Mend the primitive {name}: it must {duty}, and compute in the full precision of the "
        "inputs' dtype."
    )


def primitive_call(name: str) -> Callable[..., Array]:
    """The primitive of this name, in the backend of its first argument."""
    return lambda x, *rest: getattr(backend_of(x), name)(x, *rest)


def _case(
    name: str, label: str, reference: Any, inputs: Any, condition: float = 1.0, **more: Any
) -> Case:
    call = more.pop("call", primitive_call(name))
    return Case(
        f"primitive {name}", label, call, reference, inputs, condition, advice_for(name), **more
    )


def _positive_qr_triangle(x: Any) -> Any:
    upper = backend_of(x).qr_triangle(x)
    pivots = backend_of(x).diagonal(upper)[:, None]
    return upper * (pivots / abs(pivots))


def _from_eigenpairs(a: Any) -> Any:
    ops = backend_of(a)
    values, vectors = ops.eigh(a)
    return values, ops.matmul(vectors * values, ops.transpose(vectors))


def _from_singular_pairs(x: Any) -> Any:
    ops = backend_of(x)
    values, vectors = ops.svd(x)
    return values, ops.matmul(ops.transpose(vectors) * values**2, vectors)


def _exact_update(lower: HostArray, rows: HostArray) -> object:
    return exact.cholesky(lower @ lower.T + rows.T @ rows)


def sum_by_index(x: Array) -> Array:
    """The sums of the rows into 50 slots, of which the last few stay empty."""
    ops = backend_of(x)
    indices = ops.from_host(_slots(x.shape[0]), ops.xp.int32, ops.device(x))
    return ops.sum_by_index(x, indices, 50)


def _slots(rows: int) -> HostArray:
    return np.arange(rows) ** 2 % 47


def exact_sum_by_index(x: HostArray) -> HostArray:
    """What `sum_by_index` should give."""
    return np.stack([x[_slots(len(x)) == slot].sum(axis=0) for slot in range(50)])


def _pooled(x: Array) -> Array:
    """A Gram matrix, which does not show the order of the rows."""
    ops = backend_of(x)
    return ops.gram(ops.pool_rows(ops.xp.permute_dims(x, (2, 1, 0))))


def _with_ones_permuted(x: Array) -> Array:
    ops = backend_of(x)
    return ops.with_ones(ops.xp.permute_dims(x, (1, 2, 0)))


def exact_with_ones(x: HostArray) -> HostArray:
    """What the primitive ``with_ones`` should give."""
    return np.insert(x, x.shape[-1], 1, axis=-1)


def _step(total: Array, slices: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
    total = 0.5 * total + slices[0]
    return total, (total,)


def _scanned(x: Array) -> tuple[Array, Array]:
    last, (totals,) = backend_of(x).scan(_step, x[0, :], (x,))
    return last, totals


def _exact_scan(x: HostArray) -> tuple[HostArray, HostArray]:
    _, *totals = itertools.accumulate(x, lambda total, row: total / 2 + row, initial=x[0])
    return totals[-1], np.stack(totals)


def _same(x: Array) -> Array:
    return x


def _passed_on(x: Array) -> tuple[Array, ...]:
    ops = backend_of(x)
    return (
        ops.plain(x, "x"),
        ops.to_device(x, ops.device(x)),
        ops.constant(x),
        ops.fused(_same, x),
        ops.differentiable(_same, _same, x),
    )


CASES = [
    _case(
        "transpose",
        "2 x 3 x 4",
        lambda x: x.transpose(0, 2, 1),
        [normal(1, 2, 3, 4)],
    ),
    _case("matmul", "7 x 5 by 5 x 3", np.matmul, [normal(1, 7, 5), normal(2, 5, 3)]),
    _case("matmul", "a stack by one matrix", np.matmul, [normal(1, 2, 7, 5), normal(2, 5, 3)]),
    _case(
        "multiply_add",
        "9 x 4",
        lambda a, b, plus: plus + a * b,
        [normal(k, 9, 4) for k in range(3)],
    ),
    _case("gram", "9 x 4", lambda x: x.T @ x, [normal(1, 9, 4)]),
    _case("gram", "one column", lambda x: x.T @ x, [normal(1, 9, 1)]),
    _case("gram", "onto a matrix", lambda x, p: x.T @ x + p, [normal(1, 3, 6), _MATRIX]),
    _case(
        "pool_rows",
        "4 x 3 x 2, permuted",
        lambda x: x.reshape(2, -1) @ x.reshape(2, -1).T,
        [normal(1, 2, 3, 4)],
        call=_pooled,
    ),
    _case("with_ones", "5 x 3", exact_with_ones, [normal(1, 5, 3)]),
    _case(
        "with_ones",
        "3 x 4 x 2, permuted",
        lambda x: exact_with_ones(x.transpose(1, 2, 0)),
        [normal(1, 2, 3, 4)],
        call=_with_ones_permuted,
    ),
    _case(
        "sum_squares",
        "2 x 3 x 5",
        lambda x: (x * x).sum(-1),
        [normal(1, 2, 3, 5)],
    ),
    _case("cholesky_update", "two rows onto 6 x 6", _exact_update, [_LOWER, normal(1, 2, 6)], 10),
    _case(
        "sum_by_index",
        "30 rows into 50 sums",
        exact_sum_by_index,
        [normal(1, 30, 3)],
        call=sum_by_index,
    ),
    _case(
        "cholesky_update",
        "seven rows onto 6 x 6",
        _exact_update,
        [_LOWER, normal(1, 7, 6)],
        10,
        differentiable=False,
        transforms=(),
    ),
    _case("cholesky", "dense 6 x 6", exact.cholesky, [_MATRIX], 10),
    _case("cholesky", "a stack", exact.cholesky, [_STACK], 10),
    _case(
        "cholesky",
        "shifted",
        lambda a, s: exact.cholesky(a + np.diag(s)),
        [_MATRIX, np.arange(1, 7)],
        10,
    ),
    _case(
        "solve_triangular",
        "dense",
        lambda a, b: exact.inverse(a) @ b,
        [_LOWER, normal(3, 6, 4)],
        4,
    ),
    _case(
        "solve_triangular",
        "transposed",
        lambda a, b: exact.inverse(a).T @ b.T,
        [_LOWER, normal(3, 4, 6)],
        4,
        call=lambda a, b: backend_of(a).solve_triangular(a, backend_of(b).transpose(b), True),
    ),
    _case(
        "solve_triangular",
        "a stack",
        lambda a, b: exact.inverse(a) @ b,
        [np.linalg.cholesky(_STACK), normal(3, 2, 6, 1)],
        4,
    ),
    _case(
        "invert_triangular",
        "dense",
        exact.inverse,
        [_LOWER],
        4,
    ),
    _case(
        "qr_triangle",
        "9 x 4",
        lambda x: exact.cholesky(x.T @ x).T,
        [normal(4, 9, 4)],
        4,
        call=_positive_qr_triangle,
    ),
    _case(
        "eigh",
        "dense",
        lambda a: (exact.eigenvalues(a), a),
        [_MATRIX],
        4,
        call=_from_eigenpairs,
        differentiable=False,
    ),
    _case(
        "eigvalsh",
        "dense",
        exact.eigenvalues,
        [_MATRIX],
        4,
        differentiable=False,
    ),
    _case(
        "svd",
        "3 x 7",
        lambda x: (exact.sqrt(exact.eigenvalues(x @ x.T))[::-1], x.T @ x),
        [normal(5, 3, 7)],
        4,
        call=_from_singular_pairs,
        differentiable=False,
    ),
    _case(
        "erfc",
        "-4 to 2",
        exact.erfc,
        [np.linspace(-4, 2, 49)],
        2,
        elementwise=True,
    ),
    # The relative condition number of erfc grows as x^2.
    *(
        _case(
            "erfc",
            f"{low} to {high}",
            exact.erfc,
            [np.linspace(low, high, 181)],
            high**2 / 4,
            elementwise=True,
            differentiable=False,
        )
        for low, high in ((2, 10), (10, 27))
    ),
    _case(
        "sigmoid",
        "-80 to 800",
        lambda x: 1 / (1 + exact.exp(-x)),
        [[-80, -20, -1, 0, 2, 30, 800]],
        4,
        elementwise=True,
    ),
    _case(
        "softplus",
        "-80 to 800",
        exact.softplus,
        [[-80, -40, -20, -5, -1, 0, 1e-3, 1, 15, 21, 30, 45, 90, 800]],
        elementwise=True,
    ),
    # A compiled loop may run in segments, as JAX's does in those of 32 steps.
    _case("scan", "70 steps", _exact_scan, [normal(1, 70, 2)], call=_scanned),
    _case(
        "plain, to_device, constant, fused and differentiable",
        "9 x 4",
        lambda x: (x,) * 5,
        [normal(1, 9, 4)],
        0,
        call=_passed_on,
        differentiable=False,
    ),
]
