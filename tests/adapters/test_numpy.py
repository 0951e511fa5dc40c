"""NumPy's shorter ways give what NumPy's own functions do."""

import itertools

import numpy as np
import pytest

from bnncore.backend import get_backend

OPS, RNG = get_backend("numpy"), np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
def test_the_namespace(dtype):
    x = (3 * RNG.standard_normal((4, 3, 2))).astype(dtype).T
    calls = [("stack", [x, x], {"axis": k}) for k in (0, 2)] + [("stack", [x[0, 0, 0]] * 2, {})]
    for name, axis, keepdims in itertools.product(
        ["sum", "max"], [None, -1, (0, 2)], [False, True]
    ):
        calls.append((name, x, {"axis": axis, "keepdims": keepdims}))
    for name, given, options in [*calls, ("reshape", x, {"shape": (-1, 4)})]:
        found, wanted = (getattr(xp, name)(given, **options) for xp in (OPS.xp, np))
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert OPS.xp.fft is np.fft


@pytest.mark.parametrize("size", [0, 1, 1023, 1024])
def test_one_false_entry_is_found(size):
    flags = np.ones(2 * size, bool)
    flags[1::2] = False
    assert OPS.all_true(flags[::2])
    flags[-2:] = False
    assert OPS.all_true(flags[::2]) is (size == 0)


@pytest.mark.parametrize("order", ["C", "F", "strided"])
def test_a_large_matrix_times_a_vector(order):
    a, v = RNG.standard_normal((1200, 500)), RNG.standard_normal((1200, 2))
    a = a[::2] if order == "strided" else np.asarray(a[:600], order=order)
    np.testing.assert_allclose(OPS.matmul(a, v[:500, :1]), a @ v[:500, :1], atol=1e-11)
    np.testing.assert_allclose(OPS.matmul(v[::2, :1].T, a), v[::2, :1].T @ a, atol=1e-11)
