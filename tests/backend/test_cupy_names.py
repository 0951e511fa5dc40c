"""What can be checked of the CuPy adapter without a GPU: its calls exist in the real package.

This runs no kernel, and says nothing about CuPy's results.
"""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

import bnncore

cupy = pytest.importorskip(
    "cupy", reason="CuPy is not installed; the nox session cupy_names has it"
)


def calls(path, root):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            parts = ast.unparse(node.func).split("(")[0].split(".")
            if root in parts[:-1] and "(" not in ast.unparse(node.func):
                yield parts[parts.index(root) + 1 :], node


def check(obj, names, call):
    for name in names:
        obj = getattr(obj, name)
    keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
    if inspect.isfunction(obj) and not any(isinstance(a, ast.Starred) for a in call.args):
        inspect.signature(obj).bind(*call.args, **dict.fromkeys(keywords))


def test_the_adapters_calls_bind():
    from bnn_adapters.cupy import primitives

    found = [
        (getattr(primitives, root), *call)
        for root in ("cupy", "cupyx")
        for call in calls(Path(primitives.__file__), root)
    ]
    assert len(found) > 15
    for call in found:
        check(*call)
    assert (
        "standard_normal(self, size=None, dtype=" in cupy.random.Generator.standard_normal.__doc__
    )
    assert callable(cupy.cuda.Stream.is_capturing)
    assert hasattr(cupy.ndarray, "mT")
    xp = bnncore.backend.get_backend("cupy").xp
    assert xp.linalg.LinAlgError is cupy.linalg.LinAlgError, "the portable Cholesky catches this"


def test_the_cores_calls_bind_in_cupys_namespace():
    xp = bnncore.backend.get_backend("cupy").xp
    found = [
        call for path in Path(bnncore.__file__).parent.rglob("*.py") for call in calls(path, "xp")
    ]
    assert len(found) > 300
    for call in found:
        check(xp, *call)


def test_clip_is_cupys_own(monkeypatch):
    monkeypatch.setattr(cupy, "clip", lambda x, low, high: np.clip(x, low, high))
    xp = bnncore.backend.get_backend("cupy").xp
    assert xp.clip(np.arange(3.0), max=1.0).tolist() == [0, 1, 1]


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_a_factor_reaches_the_solver_in_fortran_order(monkeypatch, order, transpose):
    """SciPy stands in for CuPy's solver, which has the same flags."""
    ops = bnncore.backend.get_backend("cupy")

    def solve(a, b, **flags):
        assert a.flags.f_contiguous
        return scipy.linalg.solve_triangular(a, b, **flags)

    monkeypatch.setattr("cupyx.scipy.linalg.solve_triangular", solve)
    lower, b = np.array([[2.0, 0], [3, 5]], order=order), np.array([[1.0], [7]])
    found = ops.solve_triangular(lower, b, transpose)
    np.testing.assert_allclose((lower.T if transpose else lower) @ found, b)


def test_products_are_widened_where_cupy_would_use_tf32(monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")
    a = np.float32([[2**25, 1, -(2**25)]])
    found = bnncore.backend.get_backend("cupy").matmul(a, np.ones((3, 1), np.float32))
    assert (found.item(), found.dtype) == (1, np.float32)


def test_installed_is_not_usable():
    if cupy.is_available():
        pytest.skip("there is a GPU")
    status = bnncore.backends()["cupy"]
    assert not status.usable
    assert "CUDA" in status.reason
