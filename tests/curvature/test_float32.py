"""float32 posteriors whose eigenvalues span more digits than float32 has."""

import numpy as np
import pytest
from scipy import optimize

import bnncore

Laplace = bnncore.LaplaceApproximation
STRUCTURES = ["full", "qr", "diag", "kron", "lowrank"]


def to(backend, x):
    return bnncore.to_backend(np.float32(x), backend)


def features(rows, size):
    """Smooth features, whose eigenvalues fall steadily to 0."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (rows, 2))
    hidden = np.tanh(x @ rng.standard_normal((2, size - 1)) / 2 + rng.standard_normal(size - 1))
    return np.float32(np.c_[hidden, np.ones(rows)])


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(("size", "rank"), [(41, 50), (120, 90)])
def test_low_rank_keeps_its_small_eigenvalues(backend, size, rank):
    j = features(5000, size)
    zeros, wide = to(backend, np.zeros(5000)), j.astype(float)
    summary = bnncore.Summary.of(
        to(backend, j), zeros, zeros, structure="lowrank", rank=rank, noise_variance=1e-4
    )
    found = Laplace.from_summary(zeros[:size], summary).predict(to(backend, j), zeros).variance
    wanted = np.sum(wide.T * np.linalg.solve(wide.T @ wide / 1e-4 + np.eye(size), wide.T), axis=0)
    np.testing.assert_allclose(found, wanted, rtol=0.01)


@pytest.mark.parametrize("size", [12, 200])
def test_low_rank_refuses_a_prior_below_the_rounding_of_its_products(size):
    j = features(500, size)
    gram = j.T @ j
    curvature = bnncore.LowRankCurvature.from_products(lambda v: gram @ v, j[0], rank=60)
    found = np.linalg.svd(curvature.rows)[1] ** 2
    wanted = np.linalg.eigvalsh(gram.astype(float))[::-1][: len(found)]
    np.testing.assert_allclose(found, wanted, atol=2e-6 * wanted[0])
    if size > 60:
        summary = bnncore.Summary.of(j, j[:, 0], j[:, 0])
        summary = bnncore.Summary(summary.layers, (curvature,), summary.likelihood, summary.totals)
        with pytest.raises(bnncore.NotPositiveDefiniteError):
            Laplace.from_summary(j[0], summary, prior_precision=1e-9 * wanted[0])


def problem(spread, rows, size=40):
    """Correlated columns in no order of scale, the larger ones mostly in the first half."""
    rng = np.random.default_rng(1)
    scales = spread ** np.r_[rng.uniform(0, 1, size // 2), rng.uniform(0, 0.2, size // 2)]
    scales[[3, size - 3]] = spread, 1
    j = (rng.standard_normal((rows, size)) + rng.standard_normal((rows, 1))) * scales / spread**0.5
    weights, residuals = rng.standard_normal(size) * spread**0.5 / 10, rng.standard_normal(rows)
    return [np.float32(x).astype(float) for x in (j, weights, residuals)]


def fitted(convert, structure, j, weights, residuals, layers=1):
    parts = np.split(j, layers, axis=1)
    ones = convert(np.ones((len(j), 1)))
    jacobian = {str(k): bnncore.LayerJacobian(convert(a), ones) for k, a in enumerate(parts)}
    summary = bnncore.Summary.of(
        jacobian, convert(0 * residuals), convert(residuals), structure=structure
    )
    prior = 1e-3 * (j**2).sum()
    return Laplace.from_summary(convert(weights), summary, prior_precision=prior), jacobian


def precision_root(structure, j, prior, noise, layers):
    """The triangle of the posterior precision, by QR in float64."""
    if structure == "diag":
        return np.diag(np.sqrt((j**2).sum(axis=0) / noise + prior))
    if structure == "kron":
        owner = np.repeat(range(layers), j.shape[1] // layers)
        j = np.concatenate([j * (owner == k) for k in range(layers)])
    return np.linalg.qr(np.r_[j / noise**0.5, np.diag(prior**0.5)], mode="r")


@pytest.mark.parametrize(
    ("backend", "spread"), [("numpy", 1e4), ("numpy", 1e6), ("torch", 1e5), ("jax", 1e4)]
)
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_tuning_with_columns_far_apart(structure, layers, backend, spread):
    j, weights, residuals = problem(spread, 200)
    posterior, jacobian = fitted(lambda x: to(backend, x), structure, j, weights, residuals, layers)
    tuned = posterior.tune(per_layer=layers > 1)

    def parts(logs):
        prior, noise = np.repeat(np.exp(logs[1:]), 40 // layers), np.exp(logs[0])
        return prior, noise, precision_root(structure, j, prior, noise, layers)

    def loss(logs):
        prior, noise, root = parts(logs)
        energy = residuals @ residuals / noise + 200 * np.log(noise) + prior @ weights**2
        return energy - np.log(prior).sum() + np.log(np.diag(root) ** 2).sum()

    priors = tuned.prior_precision.values() if layers > 1 else [tuned.prior_precision]
    found = np.array([float(x) for x in (tuned.noise_variance, *priors)])
    best = optimize.minimize(loss, np.log(found) + 0.3, method="Powell", tol=1e-10).x
    np.testing.assert_allclose(found, np.exp(best), rtol=0.01)
    variance = (np.linalg.solve(parts(best)[2].T, j.T) ** 2).sum(axis=0)
    found = tuned.predict(jacobian, to(backend, residuals)).variance
    np.testing.assert_allclose(found, variance, rtol=0.01)


@pytest.mark.parametrize("rows", [10, 300])
@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_tuning_a_singular_problem_is_right_or_refused(structure, classes, rows):
    rng = np.random.default_rng(1)
    a, outputs = np.float32(rng.standard_normal((2, rows, 15))), np.zeros((rows, classes))
    a[..., 5] = 0
    weights = rng.standard_normal(30 * classes)
    targets = rng.integers(0, 3, rows) * 1.0

    def tuned(dtype, structure, scales):
        summary = bnncore.Summary.of(
            {str(k): bnncore.LayerJacobian(dtype(a[k] * np.float32(scales[k]))) for k in (0, 1)},
            dtype(outputs),
            dtype(targets),
            likelihood="regression" if classes == 1 else "classification",
            structure=structure,
            rank=100,
        )
        posterior = Laplace.from_summary(weights, summary, prior_precision=scales[0] ** 2)
        return list(posterior.tune(per_layer=True).prior_precision.values())

    for scales in ((1e4, 1), (1e2, 1e-2), (1, 1e-6))[rows < 30 :]:
        wanted = tuned(np.float64, structure if structure in ("kron", "diag") else "qr", scales)
        try:
            found = tuned(np.float32, structure, scales)
        except (bnncore.NotPositiveDefiniteError, bnncore.NoOptimumError):
            # Softmax leaves null directions among the large columns, and a sketch has its limit.
            assert classes > 1 or (structure, scales) == ("lowrank", (1, 1e-6))
        else:
            np.testing.assert_allclose(found, wanted, rtol=0.01)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_held_out_tuning_with_columns_far_apart(structure):
    j, weights, residuals = problem(1e4, 300)
    gaps = 1.5 * residuals[60:]
    results = []
    for convert in (np.float32, np.float64):
        posterior, _ = fitted(convert, structure, j[:60], weights, residuals[:60])
        held = [({"0": convert(j[60:])}, convert(0 * gaps), convert(gaps))]
        tuned = posterior.tune(validation=held, noise=False)
        results.append(tuned.prior_precision)
    np.testing.assert_allclose(*results, rtol=0.01)
