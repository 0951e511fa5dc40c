"""Checks of drawing from posteriors, and of merging, tuning, converting and saving them."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from scipy import optimize, stats

import bnncore as bnn
from bnn_conformance.case import normal
from bnn_conformance.checks.draws import assert_standard_normal
from bnn_conformance.checks.dtypes import once_if_compiled
from bnn_conformance.target import Target

_STRUCTURES = ["full", "qr", "diag", "kron", "lowrank", "kernel"]
_PRIOR = 0.5


def _layer(on: Target, rows: slice) -> tuple[bnn.LayerJacobian, Any, Any]:
    a, g, outputs, targets = (
        on.array(x[rows])
        for x in (normal(1, 9, 3), normal(2, 9, 2, 2), normal(3, 9, 2), normal(4, 9, 2))
    )
    return bnn.LayerJacobian(a, g), outputs, targets


def _posterior(
    on: Target, structure: str, rows: int = 9, **settings: Any
) -> bnn.LaplaceApproximation:
    summary = bnn.Summary.of(*_layer(on, slice(rows)), structure=structure, rank=3, **settings)
    return bnn.LaplaceApproximation.from_summary(
        on.array(normal(5, 6)), summary, prior_precision=_PRIOR
    )


def _assert_drawn_from(draws: Any, mean: Any, covariance: Any) -> None:
    scale = np.sqrt(np.diag(covariance))
    allowed = 6 * np.sqrt(2 / len(draws))  # six standard errors
    assert np.abs((draws.mean(axis=0) - mean) / scale).max() < allowed, (
        "The draws have a wrong mean."
    )
    assert np.abs((np.cov(draws.T) - covariance) / np.outer(scale, scale)).max() < allowed, (
        "The draws have a wrong covariance: the primitive normal must give independent N(0, 1)."
    )


class PosteriorChecks:
    """Posteriors can be sampled, merged, tuned, converted and saved."""

    def test_seeds(self, on: Target) -> None:
        once_if_compiled(on)
        posterior, before = _posterior(on, "full"), pickle.dumps(np.random.get_state())
        first, again, other = (on.host(posterior.sample(4, rng=seed)) for seed in (7, 7, 8))
        advice = "Mend the primitives streams and normal: the seed in rng is ignored."
        assert np.array_equal(first, again), f"One seed gave two different draws. {advice}"
        assert not np.array_equal(first, other), f"Two seeds gave the same draws. {advice}"
        a, b = (on.host(posterior.sample(4, rng=s)) for s in on.ops.streams(7, 2, posterior.mean))
        assert not np.array_equal(a, b), (
            "Mend the primitive streams: two of its streams gave the same draws."
        )
        after = pickle.dumps(np.random.get_state())
        assert before == after, "A draw changed NumPy's global generator."

    @pytest.mark.parametrize("rows", [2, 9])
    @pytest.mark.parametrize("structure", _STRUCTURES)
    def test_weight_draws(self, on: Target, structure: str, rows: int) -> None:
        once_if_compiled(on)
        posterior = _posterior(on, structure, rows, noise_variance=0.25)
        draws = on.host(posterior.sample(40_000, rng=0))
        _assert_drawn_from(draws, on.host(posterior.mean), on.host(posterior.covariance()))

    def test_a_million_whitened_draws(self, on: Target) -> None:
        once_if_compiled(on)
        posterior = _posterior(on, "full")
        offsets = on.host(posterior.sample(180_000, rng=0)) - on.host(posterior.mean)
        whitening = np.linalg.cholesky(np.linalg.inv(on.host(posterior.covariance())))
        assert_standard_normal(offsets @ whitening, "Mend any failing primitives first.")

    def test_function_draws_of_a_singular_covariance(self, on: Target) -> None:
        once_if_compiled(on)
        test = normal(6, 3, 6)[[0, 1, 0, 2]] * [[1], [1e-4], [1], [1]]
        prediction = _posterior(on, "full").predict(
            on.array(test), on.array(test[:, 0]), joint=True
        )
        draws = on.host(prediction.sample(40_000, rng=0))
        _assert_drawn_from(draws, on.host(prediction.mean), on.host(prediction.covariance))
        assert np.abs(draws[:, 0] - draws[:, 2]).max() < 200 * on.epsilon * np.abs(draws).max()

    @pytest.mark.parametrize("structure", _STRUCTURES[:-2])
    def test_batches_add(self, on: Target, structure: str) -> None:
        once_if_compiled(on)
        first, second = (
            bnn.Summary.of(*_layer(on, rows), structure=structure)
            for rows in (slice(1), slice(1, 2))
        )
        summary = (first + second).add(*_layer(on, slice(2, 2))).add(*_layer(on, slice(2, 9)))
        whole = _posterior(on, structure)
        merged = bnn.LaplaceApproximation.from_summary(whole.mean, summary, prior_precision=_PRIOR)
        on.assert_close(merged.covariance(), on.host(whole.covariance()), 30)
        on.assert_close(
            merged.log_marginal_likelihood(), on.host(whole.log_marginal_likelihood()), 30
        )

    @pytest.mark.parametrize("rows", [2, 9])
    @pytest.mark.parametrize("structure", _STRUCTURES)
    def test_tune_reaches_the_maximum(self, on: Target, structure: str, rows: int) -> None:
        once_if_compiled(on)
        posterior = _posterior(on, structure, rows)
        # The covariance has the eigenvalues 1 / (value + prior), since the noise variance is 1.
        values = (1 / np.linalg.eigvalsh(on.host(posterior.covariance())) - _PRIOR).clip(0)
        residuals, weights = (normal(4, 9, 2) - normal(3, 9, 2))[:rows], normal(5, 6)

        def loss(logs: Any) -> Any:
            prior, noise = np.exp(logs)
            densities = (
                stats.norm.logpdf(residuals, 0, noise**0.5).sum()
                + stats.norm.logpdf(weights, 0, prior**-0.5).sum()
            )
            return np.log(values / noise + prior).sum() / 2 - densities

        best = np.exp(
            optimize.minimize(loss, [0, 0], method="Nelder-Mead", options={"xatol": 1e-7}).x
        )
        tuned = posterior.tune()
        np.testing.assert_allclose(
            [on.host(tuned.prior_precision), on.host(tuned.noise_variance)], best, rtol=1e-3
        )

    @pytest.mark.parametrize("structure", _STRUCTURES)
    def test_held_out_tuning_beats_a_grid(self, on: Target, structure: str) -> None:
        once_if_compiled(on)
        posterior, (jacobian, outputs, targets) = (
            _posterior(on, structure, 4),
            _layer(on, slice(4, 9)),
        )

        def score(candidate: bnn.LaplaceApproximation) -> float:
            return float(on.host(candidate.predict(jacobian, outputs).log_prob(targets)).mean())

        grid = [
            posterior.with_prior(p, noise_variance=s)
            for p in (0.03, 1, 30, 1e9)
            for s in (0.3, 1, 3)
        ]
        assert (
            score(posterior.tune(validation=[(jacobian, outputs, targets)]))
            > max(map(score, grid)) - 2e-3
        )

    @pytest.mark.parametrize("likelihood", ["classification", "binary"])
    def test_leave_one_out_softens_a_fit_of_noise(self, on: Target, likelihood: str) -> None:
        once_if_compiled(on)
        x, new = normal(1, 20, 30), normal(3, 400, 30)
        signs = np.sign(normal(2, 20))
        weight = 6 * np.outer([1, -1], np.linalg.lstsq(x, signs, rcond=None)[0])
        labels = (x @ weight.T > 0) * 1.0
        batch = bnn.LayerJacobian(on.array(x)), on.array(x @ weight.T), on.array(labels)
        summary = bnn.Summary.of(*batch, likelihood=likelihood, structure="kron")
        posterior = bnn.LaplaceApproximation.from_summary(on.array(weight), summary)
        tuned = posterior.tune(leave_one_out=[batch])
        found = tuned.predict(bnn.LayerJacobian(on.array(new)), on.array(new @ weight.T))
        assert isinstance(found, bnn.ClassPrediction)
        # New labels are coin tosses, on which no forecast can lose less than log 2.
        plain = np.logaddexp(0, new @ weight.T * (1 if likelihood == "binary" else 2)).mean()
        assert -np.log(on.host(found.probs)).mean() < 1.5 * np.log(2) < plain / 2

    def test_noise_interval_and_density(self, on: Target) -> None:
        once_if_compiled(on)
        jacobian, outputs, targets = _layer(on, slice(9))
        prediction = _posterior(on, "full", noise_variance=0.25).predict(jacobian, outputs)
        gaussian = stats.norm(normal(3, 9, 2), np.sqrt(on.host(prediction.variance) + 0.25))
        on.assert_close(prediction.total_variance, gaussian.var())
        on.assert_close(
            prediction.log_prob(targets), gaussian.logpdf(normal(4, 9, 2)).sum(axis=1), 4
        )
        for found, wanted in zip(prediction.interval(0.9), gaussian.interval(0.9), strict=True):
            on.assert_close(found, wanted, 4)

    @pytest.mark.parametrize("structure", ["full", "kron"])
    def test_changing_the_dtype(self, on: Target, structure: str) -> None:
        if "float64" in on.opened.lacks:
            pytest.skip("the backend lacks float64")
        once_if_compiled(on)
        other = replace(on, dtype_name="float64" if on.dtype_name == "float32" else "float32")
        posterior = _posterior(on, structure)
        converted = bnn.convert(posterior, dtype=other.dtype, device=on.opened.device)
        for own, fitted in (
            (converted, posterior),
            (converted.with_prior(3), posterior.with_prior(3)),
        ):
            wanted = on.host(fitted.covariance())
            np.testing.assert_allclose(other.host(own.covariance()), wanted, atol=1e-5)
        with pytest.raises(bnn.InvalidValueError, match="Half precision"):
            bnn.convert(posterior, dtype="float16")

    def test_gradients_pass_a_conversion_and_stop_where_asked(self, on: Target) -> None:
        def variances(column: Any) -> Any:
            posterior = bnn.LaplaceApproximation.fit(column[0, :], column, column[:, 0])
            moved = bnn.convert(posterior, dtype="float32", device=on.opened.device)
            kept = bnn.convert(moved, dtype=on.dtype).covariance()
            return on.ops.xp.sum(kept + 10 * bnn.stop_gradient(posterior).covariance())

        (gradient,) = on.transform("grad")(variances)(on.array([[1.0], [2.0]]))
        # The variance is 1 / (1 + j'j), whose gradient is -2 j / 36.
        np.testing.assert_allclose(
            on.host(gradient),
            [[-2 / 36], [-4 / 36]],
            rtol=1e-5,
            err_msg="The primitive constant must stop gradients, and to_device must pass them.",
        )

    @pytest.mark.parametrize("structure", _STRUCTURES)
    def test_save_and_load(self, on: Target, structure: str, tmp_path: Path) -> None:
        once_if_compiled(on)
        posterior, (jacobian, outputs, _) = _posterior(on, structure), _layer(on, slice(9))
        bnn.save(tmp_path / "file", posterior)
        loaded = bnn.load(tmp_path / "file", backend=on.ops.name, device=on.opened.device)
        on.assert_close(
            loaded.predict(jacobian, outputs).variance,
            on.host(posterior.predict(jacobian, outputs).variance),
            condition=30 if structure == "kernel" else 1,  # it subtracts from the prior's variance
        )
