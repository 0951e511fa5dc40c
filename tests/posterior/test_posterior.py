"""The Laplace posterior's identities, on NumPy alone. Per-backend values are in conformance."""

import tracemalloc

import numpy as np
import pytest
from scipy import stats

import bnncore as bnn

Laplace = bnn.LaplaceApproximation


def problem(seed, rows, size):
    rng = np.random.default_rng(seed)
    return rng.standard_normal(size), rng.standard_normal((rows, size)), rng.standard_normal(rows)


def peak(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
@pytest.mark.parametrize(("rows", "size"), [(30, 5), (5, 30), (300, 280)])
def test_marginal_likelihood_of_a_linear_model_is_exact(rows, size, solver):
    _, x, y = problem(0, rows, size)
    mode = np.linalg.solve(x.T @ x / 0.3 + 2 * np.eye(size), x.T @ y / 0.3)
    residuals = y - x @ mode
    posterior = Laplace.fit(
        mode, x, residuals, prior_precision=2, noise_variance=0.3, solver=solver
    )
    exact = stats.multivariate_normal(cov=x @ x.T / 2 + 0.3 * np.eye(rows)).logpdf(y)
    assert posterior.log_marginal_likelihood() == pytest.approx(exact, rel=1e-11)
    normalisers = -rows / 2 * np.log(2 * np.pi * 0.3) + size / 2 * np.log(2 / (2 * np.pi))
    assert posterior.log_marginal_likelihood(normalized=False) == pytest.approx(
        exact - normalisers, rel=1e-11
    )


def test_a_whole_weight_repeats_a_row_and_zero_drops_it():
    w, j, r = problem(1, 6, 3)
    weighted = Laplace.fit(w, j, r, sample_weight=[2, 0, 1, 1, 1, 1])
    np.testing.assert_allclose(
        weighted.covariance(), Laplace.fit(w, j[[0, 0, 2, 3, 4, 5]], r).covariance()
    )
    kept = [0, 2, 3, 4, 5]
    dropped = Laplace.fit(w, j[kept], r[kept], sample_weight=[2, 1, 1, 1, 1])
    assert weighted.log_marginal_likelihood() == pytest.approx(dropped.log_marginal_likelihood())


def test_a_wide_fit_allows_an_unpenalised_bias():
    w, j, r = problem(2, 3, 6)
    for tiny in (0, 1e-30):
        prior = np.array([tiny, 1, 1, 1, 1, 1])
        found = Laplace.fit(w, j, r, prior_precision=prior).covariance()
        np.testing.assert_allclose(found, np.linalg.inv(j.T @ j + np.diag(prior)), atol=1e-12)
    with pytest.raises(bnn.NotPositiveDefiniteError) as caught:
        Laplace.fit(w, j, r, prior_precision=0)
    assert caught.value.index == 3


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
def test_no_rows_leave_the_prior(solver):
    posterior = Laplace.fit([1, 2], np.ones((0, 2)), [], prior_precision=4, solver=solver)
    np.testing.assert_allclose(posterior.covariance(), np.eye(2) / 4)
    assert posterior.predict(np.ones((0, 2)), []).variance.shape == (0,)


def test_variance_rises_in_a_gap():
    def features(x):
        return np.exp(-((x[:, None] - np.linspace(-3, 3, 25)) ** 2) / 0.3)

    x = np.r_[np.linspace(-3, -1, 40), np.linspace(1, 3, 40)]
    posterior = Laplace.fit(np.ones(25), features(x), np.zeros(80), noise_variance=0.01)
    left, gap, right = posterior.predict(features(np.array([-2, 0, 2])), np.zeros(3)).variance
    assert gap > 100 * max(left, right)


def test_streaming_memory_does_not_grow():
    w, j, r = problem(3, 200, 150)

    def streamed(count):
        return lambda: Laplace.fit_batches(w, ((j + 0, r) for _ in range(count)))

    assert peak(streamed(100)) < 1.05 * peak(streamed(10))


def test_a_refilled_buffer_and_update():
    w, j, r = problem(4, 6, 9)
    buffer = np.empty((2, 9))

    def batches():
        for start in (0, 2):
            buffer[:] = j[start : start + 2]
            yield buffer, r[start : start + 2]

    posterior = Laplace.fit_batches(w, batches()).update(j[4:], r[4:])
    np.testing.assert_allclose(
        posterior.covariance(), np.linalg.inv(j.T @ j + np.eye(9)), atol=1e-13
    )
    with pytest.raises(bnn.InvalidValueError, match=r"In batch 1: jacobian.*NaN"):
        Laplace.fit_batches(w, [(j, r), (j * np.nan, r)])
    with pytest.raises(bnn.ShapeError, match="empty"):
        Laplace.fit_batches(w, [])
    with pytest.raises(bnn.ShapeError, match="in a list"):
        Laplace.fit_batches(w, (j, r))


def test_noise_by_output_and_by_row():
    rng = np.random.default_rng(5)
    j, r = rng.standard_normal((5, 2, 3)), rng.standard_normal((5, 2))
    posterior = Laplace.fit(np.ones(3), j, r, noise_variance=[1, 4])
    tuned = posterior.tune()
    assert tuned.noise_variance[1] == pytest.approx(4 * tuned.noise_variance[0])
    again = Laplace.fit(
        np.ones(3), j, r, noise_variance=tuned.noise_variance, prior_precision=tuned.prior_precision
    )
    assert tuned.log_marginal_likelihood() == pytest.approx(again.log_marginal_likelihood())
    prediction = posterior.predict(j, r, noise_variance=np.arange(5))
    np.testing.assert_allclose(
        prediction.total_variance - prediction.variance, np.c_[range(5), range(5)], atol=1e-14
    )
    with pytest.raises(bnn.InvalidValueError, match="multiple of the fitted"):
        posterior.with_prior(1, noise_variance=[1, 1])
    with pytest.raises(bnn.ShapeError, match="each of the 1 outputs"):
        posterior.predict(j[:2, 0], r[:2, 0])
    with pytest.raises(bnn.ShapeError, match="sample_weight"):
        Laplace.fit(np.ones(3), j, r, noise_variance=np.ones(5))


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_tune_works_at_any_scale(scale):
    w, j, r = problem(6, 40, 5)
    plain, scaled = Laplace.fit(w, j, r).tune(), Laplace.fit(w * scale, j, r * scale).tune()
    assert scaled.prior_precision * scale**2 == pytest.approx(plain.prior_precision)
    assert scaled.noise_variance / scale**2 == pytest.approx(plain.noise_variance)
    assert Laplace.fit(w, j, r, noise_variance=3).tune(noise=False).noise_variance == 3


def test_tuning_without_an_optimum_changes_nothing():
    w, j, r = problem(7, 8, 3)
    with pytest.raises(bnn.NoOptimumError, match="curvature is zero"):
        Laplace.fit(w, 0 * j, r).tune()
    posterior = Laplace.fit(w, j, r)
    with np.errstate(all="ignore"), pytest.raises(bnn.NoOptimumError, match="No candidate"):
        posterior.tune(validation=[(j * 1e200, r, r + 1)])
    assert (posterior.prior_precision, posterior.noise_variance) == (1, 1)


@pytest.mark.parametrize("structure", ["full", "qr", "diag", "kron", "lowrank"])
@pytest.mark.parametrize("rows", [6, 60])
def test_one_prior_a_layer_is_a_maximum(structure, rows):
    rng = np.random.default_rng(8)
    network = bnn.MLP((rng.standard_normal((4, 3)), 3 * rng.standard_normal((1, 5))), "gelu")
    outputs, jacobian = network.linearize(rng.standard_normal((rows, 2)))
    summary = bnn.Summary.of(
        jacobian, outputs, outputs + rng.standard_normal((rows, 1)), structure=structure, rank=5
    )
    best = Laplace.from_summary(dict(zip("01", network.layers, strict=True)), summary).tune(
        per_layer=True
    )
    for factor in (0.99, 1.01):
        others = [
            best.with_prior(best.prior_precision | {k: factor * best.prior_precision[k]})
            for k in "01"
        ]
        others.append(
            best.with_prior(best.prior_precision, noise_variance=factor * best.noise_variance)
        )
        assert all(
            other.log_marginal_likelihood() < best.log_marginal_likelihood() for other in others
        )


def test_kronecker_is_exact_for_one_example_and_for_linear_regression():
    rng = np.random.default_rng(9)
    for a, g, weight in (
        (rng.standard_normal((1, 3)), rng.standard_normal((1, 4, 2)), np.ones(1)),
        (rng.standard_normal((200, 3)), np.tile(np.eye(2), (200, 1, 1)), rng.uniform(size=200)),
    ):
        zeros = np.zeros(g.shape[:2])
        summary = bnn.Summary.of(
            bnn.LayerJacobian(a, g), zeros, zeros, structure="kron", sample_weight=weight
        )
        jacobian = np.einsum("nco,ni->ncoi", g, a).reshape(
            *g.shape[:2], 6
        )  # a 2 x 3 weight, by rows
        exact = np.einsum("n,nci,ncj->ij", weight, jacobian, jacobian)
        np.testing.assert_allclose(summary.curvature[0].matrix(), exact, atol=1e-11)


def test_a_singular_kronecker_factor_needs_a_prior():
    a = problem(0, 50, 2)[1][:, [0, 1, 0]].astype(np.float32)
    summary = bnn.Summary.of(bnn.LayerJacobian(a), a[:, 0], a[:, 1], structure="kron")
    with pytest.raises(bnn.NotPositiveDefiniteError, match="larger prior"):
        Laplace.from_summary(a[0], summary, prior_precision=1e-10)


@pytest.mark.parametrize("structure", ["kron", "diag"])
def test_thousands_of_outputs_take_megabytes(structure):
    rng = np.random.default_rng(10)
    a, logits = (rng.standard_normal((20, size), dtype=np.float32) for size in (128, 3100))

    def summarize():
        return bnn.Summary.of(
            bnn.LayerJacobian(a),
            logits,
            range(20),
            likelihood="classification",
            structure=structure,
        )

    assert peak(summarize) < (20e6 if structure == "diag" else 250e6)
    posterior = Laplace.from_summary(np.ones(3100 * 128, np.float32), summarize())
    assert peak(lambda: posterior.predict(bnn.LayerJacobian(a[:1]), logits[:1])) < 20e6


def test_low_rank_finds_the_leading_eigenvalues():
    basis = np.linalg.qr(problem(0, 200, 200)[1])[0]
    values = 1000 * 0.7 ** np.arange(200)
    curvature = bnn.LowRankCurvature.from_products(
        lambda v: (basis * values) @ (basis.T @ v), np.ones(200), rank=8
    )
    np.testing.assert_allclose(np.linalg.svd(curvature.rows)[1] ** 2, values[:8], rtol=1e-3)
    with pytest.raises(bnn.InvalidValueError, match="does not add"):
        curvature + curvature


@pytest.mark.parametrize(
    "other", [{"structure": "diag"}, {"noise_variance": 2}, {"likelihood": "binary"}]
)
def test_unlike_summaries_do_not_add(other):
    _, j, r = problem(0, 5, 3)
    with pytest.raises(bnn.BnnError, match=r"Cannot add|noise_variance"):
        bnn.Summary.of(j, r, r > 0) + bnn.Summary.of(j, r, r > 0, **other)


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
def test_a_wide_fit_that_rounding_would_ruin_is_refused(solver):
    for j, prior in ((np.vander(np.arange(1, 6), 12), 1), (1e4 * problem(0, 5, 12)[1], 1e-6)):
        single = j.astype(np.float32)
        with pytest.raises(bnn.NotPositiveDefiniteError, match="float64"):
            Laplace.fit(single[0], single, single[:, 0], prior_precision=prior, solver=solver)
        variance = (
            Laplace.fit(j[0], j, j[:, 0], prior_precision=prior, solver=solver)
            .predict(j, j[:, 0])
            .variance
        )
        assert ((variance > 0.5) & (variance < 1 + 1e-6)).all()
