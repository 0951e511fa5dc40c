"""`compare`: its errors are right, and it blames the right line for the right reason."""

import doctest
import inspect
import math
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import jax
import jax.scipy.special
import numpy as np
import pytest
import scipy.special
import torch
from array_api_compat import array_namespace, is_jax_array, is_torch_array

import bnn_conformance
import bnncore
from bnn_adapters.numpy.primitives import NumPyPrimitives
from bnn_conformance import assert_accurate, compare, special

BACKENDS = ["numpy", "torch", "jax"]
RNG = np.random.default_rng(0)
TABLE, NOISE = RNG.standard_normal((12, 3)), RNG.standard_normal(12)
pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")


def assert_blamed(blame, function, operation, cause, mark="# here"):
    lines, first = inspect.getsourcelines(function)
    line = first + next(index for index, text in enumerate(lines) if mark in text)
    found = (blame.file, blame.line, blame.operation, blame.cause)
    assert found == (__file__, line, operation, cause)


def variance(x, stable):
    xp = x.__array_namespace__()
    mean = xp.mean(x)
    if stable:
        return xp.sqrt(xp.mean((x - mean) ** 2))
    squares = xp.mean(x * x)
    spread = squares - mean * mean  # here
    return xp.sqrt(spread)


def roots(a, b, c, stable):
    root = (b * b - 4 * a * c) ** 0.5
    far = (-b - root) / (2 * a)
    if stable:
        return c / (a * far), far
    top = -b + root  # here
    return top / (2 * a), far


def versine(x, stable):
    xp = array_namespace(x)
    if stable:
        return 2 * (xp.sin(x / 2) / x) ** 2
    cosine = xp.cos(x)
    top = 1 - cosine  # here
    return top / x**2


def softmax(x, stable):
    xp = array_namespace(x)
    x = x - xp.max(x) if stable else x
    weights = xp.exp(x)  # here
    total = xp.sum(weights)
    return {"probs": weights / total}


def softplus(x, stable):
    xp = array_namespace(x)
    if stable:
        return xp.log1p(xp.exp(x))
    inner = 1 + xp.exp(x)
    return xp.log(inner)  # here


def least_squares(a, b, stable):
    xp = array_namespace(a, b)
    if stable:
        q, r = xp.linalg.qr(a)
        return xp.linalg.solve(r, q.mT @ b)
    gram = a.mT @ a
    solution = xp.linalg.solve(gram, a.mT @ b)  # here
    return 2 * solution


POWERS = np.vander(np.linspace(0, 1, 12), 5)
CLASSICS = {
    variance: ("subtract", [1e4 + NOISE]),
    roots: ("add", [1.0, [1e3, 3e5], 1.1]),
    versine: ("subtract", [np.geomspace(1e-6, 1, 12)]),
    softmax: ("exp", [1000 + NOISE]),
    softplus: ("log", [np.linspace(-25, 3, 12)]),
    least_squares: ("solve", [POWERS, POWERS @ NOISE[:5]]),
}


@pytest.mark.parametrize("function", CLASSICS, ids=lambda function: function.__name__)
def test_a_classic_formula_is_blamed_and_its_stable_form_passes(function):
    operation, arguments = CLASSICS[function]
    report = compare(function, *arguments, False, backends=BACKENDS)
    assert len(report.errors) == 6 and not report.ok
    for key, error in report.errors.items():
        assert error > report.tolerances[key[1]] / 10
        assert_blamed(report.blame(*key), function, operation, "formula")
    assert_accurate(function, *arguments, True, backends=BACKENDS)


def test_an_error_is_that_of_exact_arithmetic_on_the_rounded_inputs():
    x = np.array([1e-3, 0.1, 7.3])
    report = compare(
        lambda x: (1 + x) * (1 + x) - 1,
        x,
        backends="numpy",
        dtypes=["float16", "float32", "float64"],
    )
    for (backend, dtype), error in report.errors.items():
        rounded = x.astype(dtype)
        exact = [(1 + Fraction(float(v))) ** 2 - 1 for v in rounded]
        found = (1 + rounded) * (1 + rounded) - 1
        errors = [float(abs(Fraction(float(f)) / e - 1)) for f, e in zip(found, exact, strict=True)]
        assert report.entry_errors(backend, dtype)[0] == pytest.approx(errors, rel=1e-9, abs=0)
        assert error == pytest.approx(max(errors), rel=1e-9, abs=0)


def test_a_loss_that_does_not_reach_the_result_is_not_blamed():
    def function(x):
        xp = array_namespace(x)
        unused = (1 + x * 1e-9) - 1
        slight = (1 + x * 1e-8) - 1
        lost = (300 + x) - 300  # here
        return xp.where(x > 0, lost, unused) + slight

    report = compare(function, [0.011, 0.013], backends="numpy", dtypes="float32")
    assert_blamed(report.blame("numpy", "float32"), function, "subtract", "formula")


def test_a_formula_that_cancels_fifty_digits_does_not_pass_for_agreeing_with_itself():
    report = compare(softplus, [-200.0], False, backends="numpy", dtypes="float64")
    assert report.errors == {("numpy", "float64"): 1}
    assert report.references == {("numpy", "float64"): "400 digits"}


def test_a_result_of_zero_has_an_absolute_error():
    assert_accurate(lambda x: array_namespace(x).sum(x - x.mean()), NOISE, backends="numpy")


def test_a_narrower_dtype_inside_is_blamed():
    def function(x):
        xp = array_namespace(x)
        narrow = xp.astype(x, xp.float32)  # here
        return xp.astype(narrow * narrow, x.dtype) + 1

    report = compare(function, NOISE, backends="torch", dtypes="float64")
    assert_blamed(report.blame("torch", "float64"), function, "astype", "formula")


def test_assignments_and_views():
    def function(x):
        xp = array_namespace(x)
        out = xp.zeros((2, 12), dtype=x.dtype)
        row = out[1]
        out[0, :] = (1e4 + x) - 1e4  # here
        out[0, 1:] += x[1:]
        row += x
        out[1][0] = 5
        return out, row

    report = compare(function, NOISE, backends=["numpy", "torch"], dtypes="float32")
    first, row = report.entry_errors("torch", "float32")
    assert first[0].max() > 1e-4 and not first[1].any() and not row.any()
    assert_blamed(report.blame("torch", "float32"), function, "subtract", "formula")


def erfcx(x):
    return special(x).erfcx(x)  # here


def ndtr(x):
    if is_jax_array(x):
        return jax.scipy.special.ndtr(x)
    if is_torch_array(x):
        return torch.special.ndtr(x)  # here
    return scipy.special.ndtr(x)


@pytest.mark.parametrize(
    ("function", "backend", "dtype", "sweep"),
    [
        (erfcx, "jax", "float32", np.linspace(9, 10, 41)),
        (erfcx, "jax", "float64", np.linspace(26, 27, 41)),
        (ndtr, "torch", "float32", np.linspace(-40, 0, 41)),
        (ndtr, "torch", "float64", np.linspace(-40, 0, 41)),
    ],
)
def test_an_upstream_fault_is_located(function, backend, dtype, sweep):
    report = compare(function, sweep, backends=BACKENDS, dtypes=dtype)
    with jax.enable_x64():
        rounded = sweep.astype(dtype)
        found = np.asarray(function(bnncore.to_backend(rounded, backend)))
    wanted = function(rounded.astype(float))
    wrong = (abs(found - wanted) > report.tolerances[dtype] * wanted) & (
        wanted > np.finfo(dtype).tiny
    )
    if not wrong.any():
        pytest.skip(f"this version of {backend} has mended it")
    assert [key for key, error in report.errors.items() if error > 1e-4] == [(backend, dtype)]
    assert (wrong == (report.entry_errors(backend, dtype)[0] > report.tolerances[dtype])).all()
    assert f"from {sweep[wrong].min():.6g} to {sweep[wrong].max():.6g}" in str(report)
    assert_blamed(report.blame(backend, dtype), function, function.__name__, "kernel")


def test_an_adapters_bad_kernel_is_told_from_a_bad_matrix(monkeypatch):
    def log_det(x, shift):
        return bnncore.cholesky_log_det(x.mT @ x + shift * array_namespace(x).eye(3, dtype=x.dtype))

    def blame(x, shift):
        return compare(log_det, x, shift, backends="numpy", dtypes="float32").blame(
            "numpy", "float32"
        )

    assert blame(TABLE, 1.0).cause == "rounding"
    ill = blame(1 + TABLE / 300, 0.0)
    good = NumPyPrimitives.cholesky
    monkeypatch.setattr(NumPyPrimitives, "cholesky", lambda *args: good(*args) * 1.001)
    bad = blame(TABLE, 1.0)
    assert (ill.operation, ill.cause) == ("cholesky", "formula")
    assert (bad.operation, bad.cause) == ("cholesky", "kernel")
    assert bad.file.endswith("cholesky.py")


def fit(jacobian, residuals, solver):
    posterior = bnncore.LaplaceApproximation.fit(
        jacobian[0, :], jacobian, residuals, noise_variance=0.25, solver=solver
    )
    prediction = posterior.predict(jacobian, residuals)
    return prediction, posterior.log_marginal_likelihood(), posterior.sample(2, rng=1)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (bnncore.gaussian_kl, [NOISE, np.exp(NOISE)]),
        (bnncore.relu_moments, [3 * NOISE, np.ones(12)]),
        (fit, [TABLE, NOISE, "cholesky"]),
        (fit, [TABLE, NOISE, "qr"]),
        (lambda x: array_namespace(x).linalg.eigh(x.mT @ x), [TABLE]),
        (lambda x: array_namespace(x).linalg.svd(x, full_matrices=False), [TABLE]),
    ],
)
def test_bnncores_functions_and_vectors_of_any_sign(function, arguments):
    report = compare(function, *arguments, backends=["numpy", "torch", "strict"])
    assert report.ok, report
    assert set(report.references.values()) == {"50 digits"}
    assert all(error > 0 for error in report.errors.values())


def test_large_inputs_fall_back_to_float64_and_say_so():
    x = 1e4 + RNG.standard_normal(300_000)
    with pytest.warns(bnncore.BnnWarning, match="float64, because the inputs are too large"):
        report = compare(variance, x, False, backends="numpy")
        with pytest.raises(AssertionError, match="no more digits than float64"):
            assert_accurate(variance, x, True, backends="numpy")
        assert_accurate(variance, x, True, backends="numpy", dtypes="float32")
    assert "too large" in str(report)
    assert_blamed(report.blame("numpy", "float32"), variance, "subtract", "formula")


def test_a_function_that_leaves_the_standard_falls_back_and_says_why():
    def function(x):
        if is_torch_array(x):
            return 1 - torch.erf(x)  # here
        return scipy.special.erfc(np.asarray(x))

    with pytest.warns(bnncore.BnnWarning, match="numpy's float64, because the reference cannot"):
        report = compare(function, [5.0], backends="torch", dtypes="float32")
    assert report.errors["torch", "float32"] == 1
    assert_blamed(report.blame("torch", "float32"), function, "erf", "untraced")
    with pytest.raises(NotImplementedError):
        compare(function, [5.0], backends="torch", digits=30)


def test_a_backend_that_raises_has_an_infinite_error():
    def function(x):
        y = 2 * x
        y[0] = 1  # here
        return y

    report = compare(function, NOISE, backends=["numpy", "jax"], dtypes="float32")
    assert report.errors == {("numpy", "float32"): 0, ("jax", "float32"): math.inf}
    assert_blamed(report.blame("jax", "float32"), function, "function", "exception")
    assert "immutable" in str(report)


def test_nothing_is_left_changed():
    x = NOISE.copy()
    before = set(bnncore.backends()), jax.config.jax_enable_x64

    def function(x):
        x *= 2
        return x.__array_namespace__().abs(x)

    assert_accurate(function, x)
    assert (x == NOISE).all() and not hasattr(torch.Tensor, "__array_namespace__")
    assert (set(bnncore.backends()), jax.config.jax_enable_x64) == before


def test_inputs_as_people_have_them():
    def pick(x, index, times, scale):
        return array_namespace(x).take(x, index, axis=0) * scale / times

    table = pytest.importorskip("pandas").DataFrame(TABLE)
    for x in (table, torch.tensor(TABLE, requires_grad=True), TABLE.tolist()):
        assert 0 < max(compare(pick, x, [2, 0], 3, 0.1, backends="torch").errors.values()) < 1e-6
    assert compare(lambda x: x / 3, [1, 2], backends="numpy").errors["numpy", "float32"] > 1e-9
    half = compare(lambda x: x / 3, [1, 2], backends=["torch", "jax"], dtypes="bfloat16")
    assert list(half.errors.values()) == pytest.approx([2**-9] * 2)


def test_the_range_of_a_dtype_is_no_error_but_a_reference_of_nan_is_no_pass():
    assert_accurate(lambda x: array_namespace(x).exp(x), [-1e3, -100, 0, 100, 1e3], backends="jax")
    assert not compare(lambda x: x**0.5, [-1.0], backends="numpy").ok


@pytest.mark.parametrize(
    ("function", "argument", "options", "words"),
    [
        (abs, 1.0, {"backends": ["nope"]}, "no backend 'nope'"),
        (abs, 1.0, {"backends": ["json"]}, "no Array API namespace"),
        (abs, 1.0, {"backends": ["numpy@cuda"]}, "no device 'cuda'"),
        (abs, 1.0, {"backends": []}, "one name or more"),
        (abs, 1.0, {"dtypes": [np.float32]}, "as strings"),
        (abs, 1.0, {"dtypes": ["int8"]}, "must be one of"),
        (abs, 1.0, {"dtypes": ["bfloat16"]}, "'numpy' has no bfloat16"),
        (abs, 1.0, {"tolerance": math.nan}, "tolerance must be"),
        (abs, [1j], {}, "real numbers"),
        (abs, ["a"], {}, "real numbers"),
        (abs, 1, {}, "an array of numbers or a float"),
        (abs, [], {}, "no array or number"),
        (lambda x: None, 1.0, {}, "no array or number"),
        (lambda x: object(), 1.0, {}, "result is a"),
        (lambda x: x * 1j, [1.0], {}, "complex128"),
        ("abs", 1.0, {}, "callable"),
    ],
)
def test_refusals(function, argument, options, words):
    with pytest.raises(bnncore.BnnError, match=words):
        compare(function, argument, **{"backends": "numpy"} | options)


def test_the_command(tmp_path):
    (tmp_path / "own.py").write_text("def f(x, y):\n    z = x + y\n    return z - y\n")
    np.save(tmp_path / "y.npy", np.full(5, 1e4))

    def run(*words):
        command = [sys.executable, "-m", "bnn_conformance", "compare", *words, "--backend=numpy"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    bad, good = run("own.py:f", "linspace:-1:1.1:5", "y.npy"), run("own:f", "[1, 2]", "-0.5")
    assert (bad.returncode, good.returncode) == (1, 0)
    assert "own.py:3: subtract loses" in bad.stdout
    refused = run("own:f", "1:2", "1")
    assert (refused.returncode, "linspace:START" in refused.stderr) == (2, True)


@pytest.mark.parametrize("name", ["interface", "machine"])
def test_docstring_examples(name):
    result = doctest.testmod(getattr(bnn_conformance.comparison, name))
    assert result.attempted and not result.failed


def test_the_sign_of_a_zero_is_kept():
    def signs(x):
        xp = array_namespace(x)
        zero = -x * 0
        return xp.atan2(zero, -xp.ones_like(x)), xp.copysign(x, zero), 1 / zero, xp.sqrt(zero)

    assert_accurate(signs, [2.0, -3.0], backends=["numpy", "torch"])


def test_a_changed_dtype_is_reported():
    report = compare(lambda x: x + array_namespace(x).ones(1), [0.5], backends=["numpy"])
    assert list(report.changed_dtypes) == [("numpy", "float32")]
    assert "has changed to float64" in str(report)


@pytest.mark.long
def test_scipy_and_scikit_learn_can_be_compared():
    script = Path(__file__).parents[2] / "examples/compare_libraries.py"
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    rows = dict(line.split(maxsplit=1) for line in run.stdout.splitlines())
    assert len(rows) >= 30
    assert "50 digits" in rows["special.logsumexp"] and "loses" not in rows["special.logsumexp"]
    assert "loses digits" in rows["metrics.mean_gamma_deviance"]
