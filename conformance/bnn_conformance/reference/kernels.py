"""Every operation of the reference by its name, in many digits or in float64, and what it costs.

A name is a path from the namespace, such as ``"exp"`` or ``"linalg.solve"``. bnncore's primitives
are under ``"primitive."``.
"""

import functools
import math
import operator
from collections.abc import Sequence

import array_api_compat.numpy as np_api
import numpy as np
import scipy.special

from bnn_conformance.reference import matrices
from bnn_conformance.reference.scalars import (
    ELEMENTWISE,
    Kernel,
    Raw,
    divide,
    each,
    is_negative,
    lift,
    maximum,
    minimum,
    mp,
    sqrt,
    with_signed_zeros,
)
from bnncore.backend import get_backend

REARRANGING = """
broadcast_arrays broadcast_to concat expand_dims flip getitem linalg.diagonal
linalg.matrix_transpose matrix_transpose meshgrid moveaxis permute_dims repeat reshape roll setitem
squeeze stack take take_along_axis tile tril triu unstack where
""".split()  # noqa: SIM905
CREATING = """
arange asarray astype empty empty_like eye full full_like linspace ones ones_like zeros zeros_like
""".split()  # noqa: SIM905
# NumPy's own function is right for these, on arrays of objects too.
_INHERITED = """
abs add all any argmax argmin argsort bitwise_and bitwise_invert bitwise_left_shift bitwise_or
bitwise_right_shift bitwise_xor count_nonzero cumulative_prod cumulative_sum diff equal greater
greater_equal less less_equal linalg.cross linalg.outer linalg.trace logical_and logical_not
logical_or logical_xor multiply negative nonzero not_equal positive searchsorted sort square
subtract unique_all unique_counts unique_inverse unique_values
""".split()  # noqa: SIM905
_PRODUCTS = ["matmul", "tensordot", "vecdot", "linalg.matmul", "linalg.tensordot", "linalg.vecdot"]
_KEEP_INTEGERS = """
ceil clip floor floor_divide max maximum min minimum pow prod remainder round sign sum trunc
""".split()  # noqa: SIM905


def _mean(x: Raw, axis: Raw = None, keepdims: bool = False, correction: float = 0) -> Raw:
    total = np.sum(x, axis=axis, keepdims=keepdims)
    return divide(total, x.size / max(np.size(total), 1) - correction)


def _var(x: Raw, axis: Raw = None, keepdims: bool = False, correction: float = 0) -> Raw:
    return _mean(np.square(x - _mean(x, axis, keepdims=True)), axis, keepdims, correction)


def _reduction(reduce: Kernel) -> Kernel:
    """NumPy gives a Python ``int`` for no objects, or for integers that are taken as objects."""
    return lambda *args, **kwargs: np.asarray(reduce(*args, **kwargs), dtype=object)


def _clip(x: Raw, min: Raw = None, max: Raw = None) -> Raw:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _test(predicate: Kernel) -> Kernel:
    return lambda x: each(predicate)(x).astype(bool)


def _setitem(x: Raw, key: Raw, value: Raw) -> Raw:
    x = x.copy()
    x[key] = value[()] if isinstance(value, np.ndarray) else value
    return x


def _gram(x: Raw, plus: Raw = None) -> Raw:
    return x.mT @ x + (0 if plus is None else plus)


def _cholesky(a: Raw, shift: Raw = None) -> Raw:
    return matrices.cholesky(a if shift is None else a + shift * np.eye(a.shape[-1], dtype=int))


def _solve_triangular(lower: Raw, b: Raw, transpose: bool = False) -> Raw:
    return matrices.solve(lift(np.tril(lower).mT if transpose else np.tril(lower)), b)


PRIMITIVES: dict[str, Kernel] = {
    "cholesky": _cholesky,
    "cholesky_update": lambda lower, rows: _cholesky(_gram(rows, lower @ lower.mT)),
    "eigh": matrices.eigh,
    "eigvalsh": matrices.LINALG["eigvalsh"],
    "erfc": ELEMENTWISE["special.erfc"],
    "gram": _gram,
    "invert_triangular": lambda lower: np.tril(matrices.inv(lower)),
    "matmul": np.matmul,
    "multiply_add": lambda a, b, plus: plus + a * b,
    "qr_triangle": lambda x: matrices.qr(x).R,
    "sigmoid": ELEMENTWISE["special.expit"],
    "softplus": lambda x: ELEMENTWISE["logaddexp"](x, 0),
    "solve_triangular": _solve_triangular,
    "sum_squares": lambda x: np.sum(x * x, axis=-1),
    "svd": lambda x: matrices.svd(x, full_matrices=False)[1:],
}
_OWN: dict[str, Kernel] = {
    **ELEMENTWISE,
    **{f"linalg.{name}": kernel for name, kernel in matrices.LINALG.items()},
    **{f"primitive.{name}": kernel for name, kernel in PRIMITIVES.items()},
    "clip": _clip,
    "empty": np_api.zeros,
    "empty_like": np_api.zeros_like,
    "isfinite": _test(mp.isfinite),
    "isinf": _test(mp.isinf),
    "isnan": _test(mp.isnan),
    "max": functools.partial(matrices.extreme, maximum),
    "maximum": maximum,
    "mean": _mean,
    "min": functools.partial(matrices.extreme, minimum),
    "minimum": minimum,
    "prod": _reduction(np.prod),
    "signbit": _test(is_negative),
    "std": lambda *args, **kwargs: sqrt(_var(*args, **kwargs)),
    "sum": _reduction(np.sum),
    "var": _var,
}
NAMES = frozenset([*_OWN, *REARRANGING, *CREATING, *_INHERITED, *_PRODUCTS])


def in_float64(name: str) -> Kernel:
    """NumPy's or SciPy's function for an operation."""
    group, _, last = name.rpartition(".")
    if name in ("getitem", "setitem"):
        return operator.getitem if name == "getitem" else _setitem
    owners = {"linalg": np_api.linalg, "special": scipy.special, "primitive": get_backend("numpy")}
    kernel: Kernel = getattr(owners.get(group, np_api), last)
    return kernel


def in_digits(name: str, floating: bool) -> Kernel:
    """The function for arrays of mpmath numbers. `floating` says whether any operand is real."""
    is_own = name in _OWN and (floating or name not in _KEEP_INTEGERS)
    kernel = _OWN[name] if is_own else in_float64(name)
    is_signed = name in ELEMENTWISE or name in ("add", "multiply", "negative", "subtract")
    return with_signed_zeros(kernel, in_float64(name)) if is_signed else kernel


def mixes(name: str) -> bool:
    """Whether it is a matrix operation, which is accurate only relative to the largest entry."""
    group, _, last = name.rpartition(".")
    apart = "diagonal matrix_transpose outer erfc sigmoid softplus multiply_add sum_squares"
    grouped = group in ("linalg", "primitive") and last not in apart.split() and "norm" not in last
    return name in _PRODUCTS or grouped


def cost(name: str, shapes: Sequence[tuple[int, ...]]) -> float:
    """Estimate an operation's work on operands of these shapes, in additions of two numbers."""
    sizes, last = [math.prod(shape) for shape in shapes] or [1], name.rpartition(".")[2]
    if name in REARRANGING or name in CREATING:
        return max(sizes) / 16
    if last in ("matmul", "tensordot") and len(shapes) == 2:
        return 2.0 * max(sizes[0] * (shapes[1][-1] if shapes[1][1:] else 1), sizes[1])
    if mixes(name) and last != "vecdot":
        width = shapes[0][-1] if last == "gram" else min(shapes[0][-2:])
        iterates = "eig" in last or "svd" in last or last in ("pinv", "matrix_rank")
        return sum(sizes) * width * (12.0 if iterates else 2.0)
    if last == "outer":
        return math.prod(sizes)
    try:
        size = math.prod(np.broadcast_shapes(*shapes))
    except ValueError:  # not an elementwise operation
        size = max(sizes)
    slow = name.startswith("special.") or last in ("erfc", "softplus", "logaddexp")
    return size * (50.0 if slow else 6.0 if name in ELEMENTWISE else 1.0)
