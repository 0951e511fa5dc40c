"""The high-precision array library: every operation agrees with NumPy's, and keeps its digits."""

from fractions import Fraction

import array_api_compat.numpy as np_api
import mpmath
import numpy as np
import pytest
import scipy.special

from bnn_conformance.comparison.machine import Machine
from bnn_conformance.reference import kernels
from bnn_conformance.reference.arrays import Traced, apply, constant, namespace
from bnn_conformance.reference.scalars import ELEMENTWISE
from bnn_conformance.reference.tape import Tape, leaves, walk

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 2, 4, 3))
SQUARE = RNG.standard_normal((2, 3, 3))
POSITIVE = A.mT @ A
LOWER = np.linalg.cholesky(POSITIVE)
V, INDEX = A[0, 0], np.array([2, 0, 1])
EDGES = np.array([-np.inf, -800, -2.5, -1, -0.3, 0, 1e-9, 0.3, 1, 2.5, 800, np.inf, np.nan])
FLOAT = np.dtype("float64")


def each(names, *args, **kwargs):
    return [(name, args, kwargs) for name in names.split()]


CALLS = [
    *each("abs negative positive square isfinite isinf isnan signbit", EDGES),
    *each("add subtract multiply maximum minimum", EDGES[:, None], EDGES),
    *each("equal not_equal less less_equal greater greater_equal", EDGES[:, None], EDGES),
    *each("add maximum pow floor_divide remainder divide logaddexp", INDEX, 2),
    *each("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", INDEX, 1),
    *each("logical_and logical_or logical_xor", A > 0, B > 0),
    *each("bitwise_invert logical_not sum mean any all count_nonzero", A > 0),
    *each("sqrt max sum mean", INDEX),
    *each("max min sum prod mean var std", A),
    *each("max min sum prod mean var std", A, axis=(0, -1), keepdims=True),
    *each("max min", EDGES),
    *each("var std", A, axis=1, correction=1),
    *each("sum", INDEX, dtype=FLOAT),
    *each("argmax argmin argsort sort cumulative_sum cumulative_prod diff flip unstack", A, axis=1),
    *each("sort argsort", V, descending=True),
    *each("cumulative_sum", V, include_initial=True),
    *each("nonzero unique_all unique_counts unique_inverse unique_values", np.sign(np.sort(V))),
    *each("clip", EDGES, -1, 0.5),
    *each("clip", A, max=B),
    *each("searchsorted", np.sort(V), B[0, 0]),
    *each("where", A > 0, A, 0.0),
    *each(
        "tril triu matrix_transpose linalg.matrix_transpose linalg.diagonal linalg.trace", SQUARE
    ),
    *each("asarray ones_like zeros_like", A),
    *each("zeros_like asarray", INDEX, dtype=FLOAT),
    *each("astype", INDEX, FLOAT),
    *each("astype", 3 * A, np.dtype("int32")),
    *each("astype", A, np.dtype("bool")),
    *each("arange eye ones zeros", 3, dtype=FLOAT),
    *each("linspace", 0, 1, 5),
    *each("full", (2,), 0.5, dtype=FLOAT),
    *each("full_like", A, 0.5),
    *each("concat stack", [A, B]),
    *each("broadcast_arrays", A, V),
    *each("meshgrid linalg.outer linalg.cross vecdot linalg.vecdot matmul", V, B[0, 0]),
    *each("broadcast_to", V, (2, 3)),
    *each("reshape tile", A, (8, 3)),
    *each("permute_dims", A, (2, 0, 1)),
    *each("moveaxis", A, 0, 1),
    *each("expand_dims squeeze", A[:1], axis=0),
    *each("repeat roll", A, 2),
    *each("take take_along_axis getitem", V, INDEX),
    *each("setitem", V, slice(1, None), 4.0),
    *each("matmul linalg.matmul primitive.matmul", A, SQUARE),
    *each("tensordot linalg.tensordot", A[0], SQUARE[0], axes=1),
    *each(
        "linalg.cholesky linalg.eigh linalg.eigvalsh primitive.eigh primitive.cholesky", POSITIVE
    ),
    *each("linalg.cholesky", POSITIVE, upper=True),
    *each("linalg.det linalg.slogdet linalg.inv linalg.qr linalg.svd", SQUARE),
    *each("linalg.det linalg.matrix_rank", np.ones((3, 3))),
    *each("linalg.qr linalg.svdvals linalg.pinv linalg.matrix_rank linalg.norm", A),
    *each("linalg.qr linalg.svd linalg.pinv", A.mT),
    *each("linalg.svd", A, full_matrices=False),
    *each("linalg.qr", A, mode="complete"),
    *each("linalg.solve", SQUARE, V),
    *each("linalg.solve", SQUARE, A.mT),
    *(("linalg.matrix_power", (SQUARE, n), {}) for n in (-2, 0, 3)),
    *(("linalg.vector_norm", (A,), {"ord": p, "axis": 1}) for p in (0, 1, 2, -1, np.inf, -np.inf)),
    *(("linalg.matrix_norm", (A,), {"ord": p}) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf)),
    *each("primitive.cholesky", POSITIVE[0], abs(V)),
    *each("primitive.cholesky", -POSITIVE[0]),
    *each("primitive.eigvalsh", POSITIVE[0]),
    *each("primitive.cholesky_update", LOWER[0], B[0]),
    *each("primitive.gram", A[0], POSITIVE[1]),
    *each("primitive.invert_triangular", LOWER),
    *each("primitive.solve_triangular", LOWER, B.mT, True),
    *each("primitive.multiply_add", A, B, A),
    *each("primitive.qr_triangle primitive.svd primitive.sum_squares", A[0]),
    *each("primitive.erfc primitive.sigmoid primitive.softplus", EDGES),
]
for name in ELEMENTWISE:
    function = getattr(scipy.special, name[8:]) if "." in name else getattr(np_api, name)
    if getattr(function, "nin", 1) == 1:
        CALLS += each(name, EDGES)
    else:
        ordinary = (
            abs(A[0]) if "." in name else np.array([-np.inf, -2.5, 0, 0.75, 3, np.nan])[:, None]
        )
        CALLS += each(name, ordinary, abs(V) if "." in name else ordinary.T)


@pytest.fixture
def tape():
    tape = Tape(50, Machine.open("numpy", "float64"))
    with np.errstate(all="ignore"), tape.running():
        yield tape


def traced(x):
    return constant(x, FLOAT) if isinstance(x, np.ndarray) else x


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS, ids=[call[0] for call in CALLS])
def test_an_operation_agrees_with_numpy(tape, name, args, kwargs):
    found = leaves(apply(name, *walk(traced, args), **walk(traced, kwargs)))
    wanted = leaves(kernels.in_float64(name)(*args, **kwargs))
    if name == "linalg.svd" or kwargs.get("mode"):  # the vectors of a null space have any sign
        found, wanted = [abs(x) for x in found], [abs(x) for x in wanted]
    for x, y in zip(found, wanted, strict=True):
        assert isinstance(x, Traced) and (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(x.value.floats(), y, rtol=1e-12, atol=1e-300)


def test_every_operation_is_tried():
    assert kernels.NAMES - {call[0] for call in CALLS} == {"empty", "empty_like"}


def exactly(x):
    sign, mantissa, exponent, _ = x.value.exact.item()._mpf_
    return (-1) ** sign * mantissa * Fraction(2) ** exponent


@pytest.mark.parametrize(
    "passage",
    [
        lambda xp, x: xp.asarray(x, dtype=xp.float32),
        lambda xp, x: xp.asarray([x, x])[0],
        lambda xp, x: xp.astype(x, xp.bfloat16),
        lambda xp, x: xp.sum(x[None], dtype=xp.float32),
        lambda xp, x: xp.full((2,), x, dtype=xp.float64)[0],
        lambda xp, x: xp.full_like(x, x),
        lambda xp, x: xp.linspace(0, x, 3)[2],
        lambda xp, x: xp.log(xp.exp(x)),
        lambda xp, x: xp.sum(xp.asarray([1])) / 3,
        lambda xp, x: np.sqrt(np.float32(1) * x * x),
        lambda xp, x: xp.linalg.eigvalsh(x * xp.eye(2))[0],
        lambda xp, x: xp.linalg.solve(3 * xp.eye(2), xp.ones(2))[0],
    ],
)
def test_no_digits_are_lost_on_the_way(tape, passage):
    third = traced(np.ones(())) / 3
    assert abs(exactly(passage(namespace, third)) - Fraction(1, 3)) < 1e-49


def test_the_callers_precision_is_left_alone(tape):
    assert mpmath.mp.dps == 15
