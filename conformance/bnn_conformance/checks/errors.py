"""Checks of the errors that bad input raises, and of NaN where nothing can be raised."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import bnncore as bnn
from bnn_conformance.case import normal, positive_definite
from bnn_conformance.cases.identities import definite, triangles
from bnn_conformance.checks.dtypes import once_if_compiled
from bnn_conformance.target import Target
from bnncore.backend import backend_of
from bnncore.posterior.regression import Solver

_fit = bnn.LaplaceApproximation.fit
_JACOBIAN, _WEIGHTS, _RESIDUALS = normal(1, 6, 3), normal(2, 3), normal(3, 6)
_INDEFINITE = [[1, 2], [2, 1]]


def _is_positive(x: Any) -> bool:
    return backend_of(x).all_true(x > 0)


def _with_entry(x: Any, position: Any, value: float) -> Any:
    x = np.array(x, dtype=float)
    x[position] = value
    return x


_BAD_INPUTS: dict[str, tuple[Callable[..., Any], list[Any], type[Exception], str]] = {
    "not square": (bnn.cholesky, [_JACOBIAN], bnn.ShapeError, r"a must be a square.*\(6, 3\)"),
    "a matrix of NaN": (
        bnn.cholesky,
        [np.full((2, 2), np.nan)],
        bnn.InvalidValueError,
        r"NaN at \(0, 0\)",
    ),
    "an infinite diagonal": (
        bnn.cholesky_log_det,
        [[[1, 0], [0, np.inf]]],
        bnn.InvalidValueError,
        r"infinity at \(1, 1\)",
    ),
    "asymmetric": (bnn.cholesky_inverse, [[[4, 0], [2, 3]]], bnn.InvalidValueError, "symmetric"),
    "a short right side": (bnn.cholesky_solve, [np.eye(3), [1, 2]], bnn.ShapeError, "needs 3 rows"),
    "KFAC without rows": (
        bnn.kfac_factors,
        [np.ones((0, 2)), np.ones((0, 3))],
        bnn.ShapeError,
        "at least one row",
    ),
    "KFAC rows differ": (
        bnn.kfac_factors,
        [_JACOBIAN, _JACOBIAN[:5]],
        bnn.ShapeError,
        "same number",
    ),
    "a negative variance": (
        bnn.relu_moments,
        [[0, 0], [1, -1]],
        bnn.InvalidValueError,
        "variance.*-1 at index 1",
    ),
    "a wrong width": (
        bnn.linear_moments,
        [_JACOBIAN, _JACOBIAN**2, _JACOBIAN.T, _JACOBIAN.T**2],
        bnn.ShapeError,
        "needs 6 columns",
    ),
    "a deviation of 0": (
        bnn.gaussian_kl,
        [[0], [0]],
        bnn.InvalidValueError,
        "std must be positive",
    ),
    "other targets": (
        lambda m, t: bnn.gaussian_nll(m, t, std=1),
        [_RESIDUALS, _RESIDUALS[None]],
        bnn.ShapeError,
        "target has shape",
    ),
    "no parameters": (
        _fit,
        [_WEIGHTS[:0], _JACOBIAN[:, :0], _RESIDUALS],
        bnn.ShapeError,
        "at least one parameter",
    ),
    "too few weights": (
        _fit,
        [_WEIGHTS[:2], _JACOBIAN, _RESIDUALS],
        bnn.ShapeError,
        "3 columns, but there are 2 weights",
    ),
    "too few residuals": (
        _fit,
        [_WEIGHTS, _JACOBIAN, _RESIDUALS[:5]],
        bnn.ShapeError,
        "residuals has shape",
    ),
    "NaN in the Jacobian": (
        _fit,
        [_WEIGHTS, _with_entry(_JACOBIAN, (4, 1), np.nan), _RESIDUALS],
        bnn.InvalidValueError,
        r"jacobian.*NaN at \(4, 1\)",
    ),
    "infinity in a wide Jacobian": (
        _fit,
        [_RESIDUALS, _with_entry(_JACOBIAN.T, (2, 5), np.inf), _WEIGHTS],
        bnn.InvalidValueError,
        r"jacobian.*infinity at \(2, 5\)",
    ),
    "NaN in the residuals": (
        _fit,
        [_WEIGHTS, _JACOBIAN, _with_entry(_RESIDUALS, 2, np.nan)],
        bnn.InvalidValueError,
        "residuals.*index 2",
    ),
    "NaN in the weights": (
        _fit,
        [_with_entry(_WEIGHTS, 1, np.nan), _JACOBIAN, _RESIDUALS],
        bnn.InvalidValueError,
        "weights.*index 1",
    ),
    "a negative prior": (
        lambda *a: _fit(*a, prior_precision=-1),
        [_WEIGHTS, _JACOBIAN, _RESIDUALS],
        bnn.InvalidValueError,
        "prior_precision",
    ),
    "no noise": (
        lambda *a: _fit(*a, noise_variance=0),
        [_WEIGHTS, _JACOBIAN, _RESIDUALS],
        bnn.InvalidValueError,
        "noise_variance",
    ),
    "evidence at prior 0": (
        lambda *a: _fit(*a, prior_precision=0).log_marginal_likelihood(),
        [_WEIGHTS, _JACOBIAN, _RESIDUALS],
        bnn.InvalidValueError,
        "normalized=False",
    ),
    "tuning at zero weights": (
        lambda *a: _fit(*a).tune(),
        [0 * _WEIGHTS, _JACOBIAN, _RESIDUALS],
        bnn.NoOptimumError,
        "no finite optimum",
    ),
    "tuning without residuals": (
        lambda *a: _fit(*a).tune(),
        [_WEIGHTS, _JACOBIAN, 0 * _RESIDUALS],
        bnn.NoOptimumError,
        "residuals are all zero",
    ),
    "a label out of range": (
        lambda a, out, y: bnn.Summary.of(bnn.LayerJacobian(a), out, y, likelihood="classification"),
        [_JACOBIAN, _JACOBIAN, [0, 1, 2, 3, 0, 0]],
        bnn.InvalidValueError,
        "0 to 2, but has 3 at index 3",
    ),
    "a rng of the wrong kind": (
        lambda *a: _fit(*a).sample(1, rng="seed"),
        [_WEIGHTS, _JACOBIAN, _RESIDUALS],
        bnn.BackendError,
        "rng must be",
    ),
}


class ErrorChecks:
    """Bad input raises the same error on every backend, or gives NaN under a tracer."""

    @pytest.mark.parametrize("name", _BAD_INPUTS)
    def test_bad_input(self, on: Target, name: str) -> None:
        once_if_compiled(on)
        call, inputs, error, words = _BAD_INPUTS[name]
        with pytest.raises(error, match=words):
            call(*(on.array(x) for x in inputs))

    @pytest.mark.parametrize("shape", [(1, 1), (65, 65), (1025, 1025), (2, 3, 33, 33)], ids=str)
    def test_failed_factor_holds_nan(self, on: Target, shape: tuple[int, ...]) -> None:
        matrices = _with_entry(
            definite(*shape), (-1,) * len(shape), -1
        )  # only the last pivot fails
        lower = on.host(on.ops.cholesky(on.array(matrices)))
        pivots = np.diag(lower[(-1,) * (len(shape) - 2)])
        assert np.isnan(pivots).any(), (
            "Mend the primitive cholesky: it swallowed a failure. Read the library's status, and "
            "put NaN on the diagonal."
        )

    @pytest.mark.parametrize("size", [17, 257])
    def test_a_factor_ignores_the_upper_half(self, on: Target, size: int) -> None:
        lower = on.ops.cholesky(on.array(np.tril(definite(size, size))))
        on.assert_close(lower, triangles(size, size), 4)

    @pytest.mark.parametrize("shape", [(3,), (1025, 1025), (2, 3, 33, 33)], ids=str)
    def test_one_entry_that_is_not_finite(self, on: Target, shape: tuple[int, ...]) -> None:
        x, advice = np.full(shape, np.finfo(on.dtype_name).max), "Mend the primitive all_finite"
        assert on.ops.all_finite(on.array(x)), f"{advice}: a sum of finite numbers may overflow."
        for index, value in ((0, np.inf), (shape[0] // 2, -np.inf), (-1, np.nan)):
            broken = _with_entry(np.ones(shape), (index,) * len(shape), value)
            assert not on.ops.all_finite(on.array(broken)), f"{advice}: it missed {value}."

    def test_one_condition_that_is_false(self, on: Target) -> None:
        for values in (1.0, -1.0, [[1.0, 2.0]], [[1.0, -2.0]]):
            x, expected = on.array(np.array(values)), bool(np.min(values) > 0)
            assert on.ops.all_true(x > 0) == expected, "Mend the primitive all_true."
            assert on.ops.speculate(_is_positive, x) == expected, "Mend the primitive speculate."

    @pytest.mark.parametrize(
        ("matrix", "index"),
        [
            (_INDEFINITE, 1),
            ([[1, 1], [1, 1]], 1),
            ([[-1]], 0),
            (_with_entry(positive_definite(1, 9), (5, 5), -1), 5),
            ([np.eye(2), _INDEFINITE, -np.eye(2)], 1),
        ],
    )
    def test_failing_pivot(self, on: Target, matrix: Any, index: int) -> None:
        once_if_compiled(on)
        with pytest.raises(bnn.NotPositiveDefiniteError, match=f"pivot {index}") as caught:
            bnn.cholesky(on.array(matrix))
        assert caught.value.index == index

    @pytest.mark.parametrize("solver", ["cholesky", "qr"])
    def test_equal_columns_never_pass(self, on: Target, solver: Solver) -> None:
        once_if_compiled(on)
        for seed in range(12):
            j = normal(seed, 200, 2)[:, [0, 1, 0]]
            with pytest.raises(
                bnn.NotPositiveDefiniteError, match="float64 or a larger prior"
            ) as caught:
                _fit(
                    on.array(_WEIGHTS),
                    on.array(j),
                    on.array(j[:, 0]),
                    prior_precision=on.epsilon**2,
                    solver=solver,
                )
            assert caught.value.index == 2

    @pytest.mark.parametrize("transform", ["jit", "vmap", "check=False"])
    def test_unreadable_failure_is_nan(self, on: Target, transform: str) -> None:
        once_if_compiled(on)
        check = transform != "check=False"

        def failures(a: Any, j: Any) -> Any:
            posterior = _fit(j[0, :], j, j[:, 0], prior_precision=0.0, check=check)
            return (
                bnn.cholesky_log_det(a, check=check),
                bnn.cholesky_inverse(a, check=check),
                posterior.covariance(),
            )

        inputs = [np.array(_INDEFINITE), _JACOBIAN[:, [0, 0]]]
        function = on.transform(transform)(failures) if check else failures
        for result in function(*(on.array(x[None] if transform == "vmap" else x) for x in inputs)):
            assert np.isnan(on.host(result)).all()

    def test_too_large_is_refused(self, on: Target) -> None:
        once_if_compiled(on)
        wide = on.array(np.ones((1, 100_000)))
        posterior = _fit(wide[0, :], wide, wide[:, 0])
        with pytest.raises(bnn.TooLargeError, match=r"GiB.*would fit"):
            posterior.covariance()
