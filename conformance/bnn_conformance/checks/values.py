"""Checks that each case has the right values, dtype and device, and leaves its inputs alone."""

from typing import Any

import numpy as np
import pytest

import bnncore
from bnn_conformance.case import Case, as_tuple, expected_slope, normal, worst_error
from bnn_conformance.cases import CASES
from bnn_conformance.target import Target, tolerance


def _for_each_case(flag: str | None = None) -> pytest.MarkDecorator:
    return pytest.mark.parametrize(
        "case", [c for c in CASES if not flag or getattr(c, flag)], ids=str
    )


def _assert_accurate(on: Target, case: Case, outputs: Any, note: str = "") -> None:
    error, cause = worst_error(case, on.dtype_name, outputs)
    allowed = tolerance(on.epsilon, case.condition)
    if not note:
        on.record(
            "error",
            {"function": case.function, "error": error, "tolerance": allowed, "input": cause},
        )
    assert error <= allowed, (
        f"{case.function}{note} is off by {error:.2g} in {on.dtype_name}, where {allowed:.2g} is "
        f"allowed ({cause}). {case.advice}"
    )


class ValueChecks:
    """Each case matches its reference, both as it is and under each transform."""

    @_for_each_case()
    def test_values(self, on: Target, case: Case) -> None:
        inputs = [on.array(x) for x in case.inputs]
        outputs = [on.host(x) for x in as_tuple(case.call(*inputs))]
        for index, (after, before) in enumerate(
            zip(inputs, case.rounded(on.dtype_name), strict=True)
        ):
            assert np.array_equal(on.host(after), before), (
                f"{case.function} changed its input {index}. Copy the array before LAPACK or "
                "anything else overwrites it."
            )
        _assert_accurate(on, case, outputs)

    @_for_each_case("differentiable")
    def test_gradient(self, on: Target, case: Case) -> None:
        grad = on.transform("grad")
        weights, directions, slope = expected_slope(case, on.dtype_name)

        def total(*arrays: Any) -> Any:
            pairs = zip(weights, as_tuple(case.call(*arrays)), strict=True)
            return sum(on.ops.xp.sum(on.array(w) * x) for w, x in pairs)

        gradients = grad(total)(*(on.array(x) for x in case.inputs))
        terms = np.concatenate(
            [(on.host(g) * d).ravel() for g, d in zip(gradients, directions, strict=True)]
        )
        allowed = tolerance(on.epsilon, 10 * case.condition) * np.abs(terms).sum()
        assert abs(terms.sum() - slope) <= allowed, f"The gradient of {case} is wrong."

    @_for_each_case("traceable")
    def test_jit(self, on: Target, case: Case) -> None:
        outputs = on.transform("jit")(case.call)(*(on.array(x) for x in case.inputs))
        _assert_accurate(on, case, [on.host(x) for x in as_tuple(outputs)], " under jit")

    @_for_each_case("traceable")
    def test_vmap(self, on: Target, case: Case) -> None:
        stacks = (on.array(np.stack([2 * np.asarray(x), x])) for x in case.inputs)
        outputs = on.transform("vmap")(case.call)(*stacks)
        _assert_accurate(on, case, [on.host(x)[1] for x in as_tuple(outputs)], " under vmap")

    def test_relu_without_variance(self, on: Target) -> None:
        mean, variance = bnncore.relu_moments(on.array([-2, 0, 3]), on.array([0, 0, 0]))
        assert on.host(mean).tolist() == [0, 0, 3]
        assert on.host(variance).tolist() == [0, 0, 0]

    def test_relu_gradients_are_finite_everywhere(self, on: Target) -> None:
        z, deviation = np.meshgrid([-1e8, -61, -36, -14, -4, -2, 0, 2, 4, 36, 1e8], [1e-7, 1, 1e5])
        mean, variance = np.append(z * deviation, [-1, 0, 1]), np.append(deviation**2, [0, 0, 0])
        grad = on.transform("grad")(
            lambda m, v: sum(on.ops.xp.sum(x) for x in bnncore.relu_moments(m, v))
        )
        for gradient in grad(on.array(mean), on.array(variance)):
            assert np.isfinite(on.host(gradient)).all()

    @pytest.mark.parametrize("transform", ["jit", "vmap"])
    def test_results_leave_a_traced_function(self, on: Target, transform: str) -> None:
        def fit(j: Any) -> Any:
            posterior = bnncore.LaplaceApproximation.fit(j[0, :], j, j[:, 0], noise_variance=0.25)
            return posterior, posterior.predict(j, j[:, 0])

        def stacked(x: Any) -> Any:
            return x[None] if transform == "vmap" else x

        j = normal(1, 6, 3)
        posterior, prediction = on.transform(transform)(fit)(on.array(stacked(j)))
        on.assert_close(posterior.mean, stacked(j[0]))
        on.assert_close(
            prediction.variance,
            stacked(np.diag(j @ np.linalg.solve(4 * j.T @ j + np.eye(3), j.T))),
            30,
        )

    def test_scalars_and_integers_follow_the_arrays(self, on: Target) -> None:
        jacobian = on.ops.from_host(np.array([[1], [2], [3]]), on.ops.xp.int32, on.opened.device)
        posterior = bnncore.LaplaceApproximation.fit(
            on.array([0]),
            jacobian,
            on.array([0, 0, 0]),
            prior_precision=np.float64(1),
            noise_variance=np.int64(1),
        )
        on.assert_close(posterior.covariance(), [[1 / 15]])
        assert bnncore.kfac_factors(jacobian, jacobian)[0].dtype == on.ops.default_float()

    def test_half_precision_is_summed_in_float32(self, on: Target) -> None:
        half = getattr(on.ops.xp, "float16", None)
        if half is None:
            pytest.skip("the backend has no float16")
        rows = on.ops.xp.astype(on.array(np.full((5000, 1), 8)), half)  # the sum is 320,000
        factor, _ = bnncore.kfac_factors(rows, rows)
        root = bnncore.cholesky(factor)
        assert (factor.dtype, root.dtype) == (half, half)
        assert on.ops.to_host(root).tolist() == [[8]]
