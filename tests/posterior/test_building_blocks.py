"""A posterior's matrices, prior mean, mode and updates, against dense algebra."""

from dataclasses import replace

import mpmath
import numpy as np
import pytest
import torch
import unit_level
from extensions import Counts, Shrunk
from scipy import linalg, stats
from scipy.sparse.linalg import aslinearoperator, cg
from torch import nn
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_adapters.torch import attach
from bnncore import LaplaceApproximation, LayerJacobian, Summary

STRUCTURES = ["full", "qr", "diag", "kron", "lowrank", Shrunk()]
each_structure = pytest.mark.parametrize(
    "structure", STRUCTURES, ids=lambda s: getattr(s, "name", s)
)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def layers(seed, rows, structure, **settings):
    """A summary over two layers of 6 and 8 weights."""
    jacobian = {
        "first": LayerJacobian(normal(seed, rows, 2), normal(seed + 1, rows, 2, 3)),
        "last": LayerJacobian(normal(seed + 2, rows, 4)),
    }
    outputs, targets = normal(seed + 3, 2, rows, 2)
    return Summary.of(jacobian, outputs, targets, structure=structure, rank=5, **settings)


def dense(summary):
    noise = summary.likelihood.noise_variance
    return linalg.block_diag(*[block.matrix() for block in summary.curvature]) / noise


@each_structure
@pytest.mark.parametrize("rows", [3, 30])
def test_matrices_multiply_and_solve(structure, rows):
    summary, prior = layers(0, rows, structure, noise_variance=0.3), {"first": 0.5, "last": 2.0}
    posterior = LaplaceApproximation.from_summary(normal(9, 14), summary, prior_precision=prior)
    shift, v = np.diag([0.5] * 6 + [2.0] * 8), normal(8, 14, 3)
    whole = dense(summary) + shift
    pairs = [
        (posterior.curvature, whole - shift),
        (posterior.prior, shift),
        (posterior.precision, whole),
        (0.25 * posterior.precision, whole / 4),
    ]
    for matrix, wanted in pairs:
        np.testing.assert_allclose(matrix @ v, wanted @ v, atol=1e-10)
        np.testing.assert_allclose(matrix @ list(v[:, 0]), wanted @ v[:, 0], atol=1e-10)
        np.testing.assert_allclose(v.T @ matrix, v.T @ wanted, atol=1e-10)
        np.testing.assert_allclose(matrix.diagonal(), np.diag(wanted), atol=1e-10)
        np.testing.assert_allclose(aslinearoperator(matrix).T @ v, wanted @ v, atol=1e-10)
    for matrix, wanted in pairs[2:]:
        np.testing.assert_allclose(matrix.solve(v), np.linalg.solve(wanted, v), atol=1e-10)
        np.testing.assert_allclose(
            matrix.solve(v[:, 0]), np.linalg.solve(wanted, v[:, 0]), atol=1e-10
        )
        np.testing.assert_allclose(matrix.log_det(), np.linalg.slogdet(wanted)[1])
    with pytest.raises(bnncore.ShapeError, match=r"must be \(14,\) or \(14, k\)"):
        posterior.precision @ v.T


@pytest.mark.parametrize("structure", ["kron", "diag", "lowrank"])
def test_structured_matrices_form_no_dense_array(structure, memory_limit):
    a, y = normal(0, 20, 90), normal(1, 20, 40)
    summary = Summary.of(LayerJacobian(a), 0 * y, y, structure=structure, rank=5)
    precision, v = (
        LaplaceApproximation.from_summary(np.ones(3600), summary).precision,
        normal(2, 3600),
    )
    np.testing.assert_allclose(precision.solve(precision @ v), v, atol=1e-9)


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
@pytest.mark.parametrize("rows", [4, 40])
def test_the_mode_and_its_evidence_are_those_of_the_linear_model(rows, solver):
    j, y, start, centre = normal(0, rows, 2, 9), normal(1, rows, 2), normal(2, 9), normal(3, 9)
    prior, noise, weight = np.linspace(0.5, 3, 9), np.array([0.2, 0.7]), np.linspace(0.5, 2, rows)
    settings = {"prior_precision": prior, "prior_mean": centre, "noise_variance": noise}
    posterior = LaplaceApproximation.fit(
        start, j, y - j @ start, solver=solver, sample_weight=weight, **settings
    ).at_mode()
    x, variances = j.reshape(-1, 9), (noise / weight[:, None]).ravel()
    marginal = x / prior @ x.T + np.diag(variances)
    mode = centre + x.T @ np.linalg.solve(marginal, y.ravel() - x @ centre) / prior
    np.testing.assert_allclose(posterior.mean, mode, rtol=1e-10)
    np.testing.assert_allclose(posterior.at_mode().mean, mode, rtol=1e-10)
    evidence = stats.multivariate_normal(x @ centre, marginal).logpdf(y.ravel())
    np.testing.assert_allclose(posterior.log_marginal_likelihood(), evidence, rtol=1e-10)
    # Tuning measures the weights from the prior's mean, so shifting both changes nothing.
    shifted = LaplaceApproximation.from_summary(
        mode - centre, replace(posterior.summary, weights=None), prior_precision=prior
    )
    np.testing.assert_allclose(posterior.tune().prior_precision, shifted.tune().prior_precision)
    np.testing.assert_array_equal(posterior.tune().with_prior(2.0).prior_mean, centre)


@pytest.mark.parametrize("likelihood", ["classification", "binary"])
def test_repeated_steps_reach_the_mode_of_a_classifier(likelihood):
    a, weights = normal(0, 50, 4), np.zeros((3, 4))
    labels = np.eye(3)[normal(1, 50, 3).argmax(1)]
    for _ in range(8):
        summary = Summary.of(LayerJacobian(a), a @ weights.T, labels, likelihood=likelihood)
        posterior = LaplaceApproximation.from_summary(weights, summary, prior_mean=0.3)
        weights = posterior.at_mode().mean.reshape(3, 4)
    w = torch.tensor(weights, requires_grad=True)
    loss = nn.CrossEntropyLoss if likelihood == "classification" else nn.BCEWithLogitsLoss
    fit = loss(reduction="sum")(torch.tensor(a) @ w.T, torch.tensor(labels))
    (fit + 0.5 * ((w - 0.3) ** 2).sum()).backward()
    assert w.grad.abs().max() < 1e-10


def test_a_step_that_cannot_be_right_is_refused():
    j, y = np.ones((5, 8)), np.ones(5)
    row = normal(0, 1, 8).astype(np.float32)
    vague = LaplaceApproximation.fit(
        0 * row[0], row, 1e4 * row[:, 0], prior_precision=1e-7, solver="qr"
    )
    with pytest.raises(bnncore.InvalidValueError, match=r"lost in rounding.*float64 or a larger"):
        vague.at_mode()
    plain = LaplaceApproximation.from_summary(np.zeros(8), Summary.of(j, y, y, likelihood=Counts()))
    with pytest.raises(bnncore.InvalidValueError, match="the method gradient"):
        plain.at_mode()


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
@pytest.mark.parametrize("step", [1, 2, 7])
def test_updates_are_recursive_least_squares(step, solver):
    j, y, prior = normal(0, 84, 40), normal(1, 84), np.linspace(0.5, 2, 40)
    settings = {"prior_precision": prior, "noise_variance": 0.3, "solver": solver}
    posterior = LaplaceApproximation.fit(np.zeros(40), j[:0], y[:0], **settings)
    for stop in range(step, 85, step):
        rows = slice(stop - step, stop)
        posterior = posterior.update(j[rows], y[rows] - j[rows] @ posterior.mean).at_mode()
        precision = j[:stop].T @ j[:stop] / 0.3 + np.diag(prior)
        np.testing.assert_allclose(
            posterior.mean, np.linalg.solve(precision, j[:stop].T @ y[:stop] / 0.3), atol=1e-10
        )
    np.testing.assert_allclose(posterior.covariance(), np.linalg.inv(precision), atol=1e-12)
    np.testing.assert_allclose(posterior.summary.totals[1], np.sum((y - j @ posterior.mean) ** 2))


@pytest.mark.parametrize("rows", [5, 90])
def test_one_more_row_factors_no_large_matrix(rows, monkeypatch):
    j, y = normal(0, rows + 1, 70), normal(1, rows + 1)
    posterior, ops = LaplaceApproximation.fit(j[0], j[1:], y[1:]), bnncore.backend.backend_of(j)
    sizes, cholesky = [], ops.cholesky
    monkeypatch.setattr(
        ops, "cholesky", lambda a, shift: sizes.append(len(a)) or cholesky(a, shift)
    )
    covariance = posterior.update(j[0], y[0]).at_mode().covariance()
    assert max(sizes, default=0) <= 1
    np.testing.assert_allclose(covariance, np.linalg.inv(j.T @ j + np.eye(70)), atol=1e-12)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_an_update_keeps_a_prior_that_the_sum_of_squares_loses(array):
    row = normal(0, 35).astype(np.float32)
    weak = array(np.float32(1e-4) * np.eye(35, dtype=np.float32))
    lower = bnncore.backend.backend_of(weak).cholesky_update(weak, array(row[None]))
    with mpmath.workdps(50):
        x = mpmath.matrix(row.tolist())
        exact = mpmath.cholesky(x * x.T + mpmath.eye(35) * mpmath.mpf(float(np.float32(1e-4))) ** 2)
    np.testing.assert_allclose(lower, np.array(exact.tolist(), dtype=float), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
@pytest.mark.parametrize("first", [0, 1])
def test_scan_carries_a_posterior_from_its_first_row(first, solver, jax):
    j, y = jax.numpy.asarray(normal(0, 12, 2, 5)), jax.numpy.asarray(normal(1, 12, 2))

    def step(posterior, row):
        x, target = row[0][None], row[1][None]
        return posterior.update(x, target - x @ posterior.mean).at_mode(), None

    @jax.jit
    def run(j, y):
        start = LaplaceApproximation.fit(jax.numpy.zeros(5), j[:first], y[:first], solver=solver)
        return jax.lax.scan(step, start, (j[first:], y[first:]))[0]

    x = np.reshape(j, (-1, 5))
    wanted = np.linalg.solve(x.T @ x + np.eye(5), x.T @ np.ravel(y))
    np.testing.assert_allclose(run(j, y).mean, wanted, rtol=1e-11)


@pytest.mark.parametrize("structure", STRUCTURES[:4] + STRUCTURES[5:], ids=str)
@pytest.mark.parametrize("rows", [2, 30])
def test_a_scaled_summary_has_weighted_rows(structure, rows):
    settings = {"likelihood": "binary", "structure": structure}
    batches = [
        (LayerJacobian(normal(k, rows, 5)), normal(k + 1, rows, 2), normal(k + 2, rows, 2) > 0)
        for k in (0, 5)
    ]
    old, new = (Summary.of(*batch, **settings) for batch in batches)
    wanted = Summary.of(*batches[0], sample_weight=0.9, **settings).add(*batches[1])
    for found in (sum([0.9 * old, new]), new + old * np.float64(0.9), np.array(0.9) * old + new):
        np.testing.assert_allclose(
            found.curvature[0].matrix(), wanted.curvature[0].matrix(), atol=1e-12
        )
        np.testing.assert_allclose(found.totals, wanted.totals)
        np.testing.assert_allclose(found.gradient, wanted.gradient, atol=1e-12)
    for factor in (-1, np.nan, [1, 2]):
        with pytest.raises(bnncore.BnnError, match="The factor of a summary"):
            factor * old


@each_structure
@pytest.mark.parametrize("rows", [3, 30])
def test_an_earlier_posterior_is_a_prior(structure, rows, tmp_path):
    old, new = (
        layers(0, rows, structure, noise_variance=0.5),
        layers(5, rows, structure, noise_variance=2.0),
    )
    earlier = LaplaceApproximation.from_summary(normal(8, 14), old, prior_precision=0.7)
    weights, prior = normal(9, 14), dense(old) + 0.7 * np.eye(14)
    settings = {"prior_precision": earlier.precision, "prior_mean": earlier.mean}
    bnncore.save(tmp_path / "file", LaplaceApproximation.from_summary(weights, new, **settings))
    posterior = bnncore.load(tmp_path / "file")
    precision = prior + dense(new)
    if structure == "kron":  # its factors are merged, as those of batches are
        weighted = layers(0, rows, structure, noise_variance=2.0, sample_weight=4.0)
        precision = dense(weighted + new) + 0.7 * np.eye(14)
    np.testing.assert_allclose(posterior.covariance(), np.linalg.inv(precision), atol=1e-11)
    np.testing.assert_allclose(posterior.precision @ weights, precision @ weights, atol=1e-10)
    evidence = stats.multivariate_normal(earlier.mean, np.linalg.inv(prior)).logpdf(weights)
    evidence -= 0.5 * (new.totals[1] / 2 + 2 * rows * np.log(4 * np.pi))
    evidence += 7 * np.log(2 * np.pi) - 0.5 * np.linalg.slogdet(precision)[1]
    np.testing.assert_allclose(posterior.log_marginal_likelihood(), evidence)
    np.testing.assert_allclose(
        posterior.with_prior(1.0).covariance(), np.linalg.inv(dense(new) + np.eye(14)), atol=1e-11
    )
    with pytest.raises(bnncore.InvalidValueError, match="this prior is an earlier posterior"):
        posterior.tune()


def test_a_chain_of_priors_equals_one_fit():
    j, y = normal(0, 30, 6), normal(1, 30)
    whole = LaplaceApproximation.fit(np.zeros(6), j, y, noise_variance=0.4).at_mode()
    prior, evidence = {}, 0.0
    for rows in np.split(np.arange(30), [2, 3, 20]):
        posterior = LaplaceApproximation.fit(
            np.zeros(6), j[rows], y[rows], noise_variance=0.4, **prior
        ).at_mode()
        prior = {"prior_precision": posterior.precision, "prior_mean": posterior.mean}
        evidence += posterior.log_marginal_likelihood()
    np.testing.assert_allclose(posterior.mean, whole.mean)
    np.testing.assert_allclose(evidence, whole.log_marginal_likelihood())
    more = posterior.update(j[:1], y[:1]).covariance()
    np.testing.assert_allclose(more, whole.update(j[:1], y[:1]).covariance())


def test_a_prior_that_does_not_fit_is_refused():
    kron, diag, full = (
        LaplaceApproximation.from_summary(np.ones(14), layers(0, 9, own))
        for own in ("kron", "diag", "full")
    )
    flat = LaplaceApproximation.fit(np.ones(14), normal(0, 3, 14), np.ones(3))
    for prior, words in [
        (diag.precision, "Fit with the structure of the posterior"),
        (full.precision, "The prior has 1 blocks"),
        (flat.precision, "over the layers"),
        (kron, "pass prior_precision=posterior.precision"),
        (kron.curvature, "pass prior_precision=posterior.precision"),
    ]:
        with pytest.raises(bnncore.BnnError, match=words):
            kron.with_prior(prior)
    with pytest.raises(bnncore.ShapeError, match=r"prior_mean has shape \(3,\)"):
        kron.with_prior(1.0, prior_mean=[1, 2, 3])
    with pytest.raises(bnncore.InvalidValueError, match="prior_mean must be finite"):
        kron.with_prior(1.0, prior_mean=np.nan)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 2)).double()
    x, y = torch.randn(2, 18, 2).double()
    return model, list(zip(x.split(6), y.split(6), strict=True))


@pytest.mark.parametrize("structure", ["kron", "diag", "full", "lowrank"])
def test_a_networks_matrices_and_prior_mean_follow_its_own_order(structure):
    model, batches = network()
    settings = {"likelihood": "regression", "subset": "all", "structure": structure}
    centre = {name: torch.randn_like(x) for name, x in model.state_dict().items()}
    flat = torch.cat([x.flatten() for x in centre.values()])
    laplace = fit_laplace(model, batches, prior_precision=2.0, prior_mean=centre, **settings)
    wanted, v = laplace.covariance().inverse(), torch.randn(23, 2).double()
    torch.testing.assert_close(laplace.precision @ v, wanted @ v)
    torch.testing.assert_close(laplace.precision.solve(wanted @ v), v)
    torch.testing.assert_close(laplace.curvature.diagonal(), wanted.diagonal() - 2)
    solution, failed = cg(wanted.numpy(), v[:, 0].numpy(), M=laplace.precision.inverse(), maxiter=2)
    assert not failed
    np.testing.assert_allclose(aslinearoperator(laplace.precision) @ solution, v[:, 0], rtol=1e-6)
    torch.testing.assert_close(laplace.prior_mean, flat)
    plain = laplace.with_prior(2.0, prior_mean=0)
    gain = laplace.log_marginal_likelihood() - plain.log_marginal_likelihood()
    torch.testing.assert_close(
        gain, laplace.mean.square().sum() - (laplace.mean - flat).square().sum()
    )
    again = plain.with_prior(2.0, prior_mean=flat.numpy())
    torch.testing.assert_close(again.log_marginal_likelihood(), laplace.log_marginal_likelihood())


@pytest.mark.parametrize("structure", ["kron", "diag", "full", "qr"])
def test_a_network_takes_more_data(structure, tmp_path):
    model, batches = network()
    settings = {
        "likelihood": "regression",
        "subset": "all",
        "structure": structure,
        "noise_variance": [0.5, 2],
    }
    whole, first = (fit_laplace(model, own, **settings) for own in (batches, batches[:1]))
    bnncore.save(tmp_path / "first", first)
    updated = (
        attach(bnncore.load(tmp_path / "first"), model)
        .update(batches[1:2])
        .update(iter(batches[2:]))
    )
    torch.testing.assert_close(updated.covariance(), whole.covariance())
    torch.testing.assert_close(updated.log_marginal_likelihood(), whole.log_marginal_likelihood())
    prior = {"prior_precision": first.precision, "prior_mean": first.mean}
    bnncore.save(tmp_path / "next", fit_laplace(model, batches[1:], **prior, **settings))
    chained = attach(bnncore.load(tmp_path / "next"), model)
    torch.testing.assert_close(chained.covariance(), whole.covariance())
    torch.testing.assert_close(chained.prior_precision @ first.mean, first.precision @ first.mean)
    with pytest.raises(bnncore.ShapeError, match="loader is empty"):
        first.update([])
    with pytest.raises(bnncore.ShapeError, match="the same subset"):
        fit_laplace(model, batches, **prior, **settings | {"subset": "last_layer"})
    with torch.no_grad():
        model[0].weight += 1
    with pytest.raises(bnncore.InvalidValueError, match="has changed"):
        first.update(batches)


def test_a_jax_prior_mean_is_a_pytree_and_the_precision_traces(jax):
    params, centre = ({"w": normal(k, 3, 2), "b": normal(k + 1, 2)} for k in (0, 2))
    x = normal(4, 8, 3)
    laplace = unit_level.fit_jax(
        lambda p, x: x @ p["w"] + p["b"],
        params,
        [(x, x[:, :2])],
        likelihood="regression",
        prior_mean=centre,
    )
    np.testing.assert_array_equal(
        laplace.prior_mean, np.concatenate([centre["b"], centre["w"].ravel()])
    )
    gradient = jax.jit(jax.grad(lambda w, precision: w @ (precision @ w) / 2))(
        laplace.mean, laplace.precision
    )
    np.testing.assert_allclose(laplace.covariance() @ gradient, laplace.mean)


@pytest.mark.parametrize("wrap", [lambda w: w, lambda w: [w], lambda w: {"layer": ({"w": w},)}])
def test_with_prior_takes_the_same_pytrees_as_the_fit(jax, wrap):
    x, weight, centre = normal(0, 8, 3), normal(1, 3, 2), normal(2, 3, 2)
    given = lambda p, x: x @ jax.tree.leaves(p)[0], wrap(weight), [(x, x[:, :2])]
    plain = unit_level.fit_jax(*given, likelihood="regression")
    for mean in wrap(centre), centre.ravel(), centre.ravel().tolist():
        fitted = unit_level.fit_jax(*given, likelihood="regression", prior_mean=mean)
        for laplace in fitted, plain.with_prior(1.0, prior_mean=mean):
            np.testing.assert_array_equal(laplace.prior_mean, centre.ravel())


def test_a_prior_whose_curvature_does_not_add_is_not_blamed_on_another_structure():
    posterior = LaplaceApproximation.from_summary(np.ones(14), layers(0, 9, "ekfac"))
    with pytest.raises(bnncore.InvalidValueError, match="earlier posterior") as caught:
        posterior.with_prior(posterior.precision)
    assert "Fit with the structure" not in str(caught.value)


@pytest.mark.parametrize("form", [bnncore.LayerJacobian, lambda row: {"weights": row}])
def test_one_residual_may_be_a_number_for_any_form_of_jacobian(form):
    x = normal(0, 5, 3)
    posterior = LaplaceApproximation.fit(np.zeros(3), x[:4], np.ones(4)).update(form(x[4:]), 1.0)
    expected = np.linalg.solve(x.T @ x + np.eye(3), x.sum(axis=0))
    np.testing.assert_allclose(posterior.at_mode().mean, expected)


def test_a_sum_of_squares_that_is_lost_in_a_long_step_gives_no_evidence():
    x = normal(0, 500, 3)
    y = x @ [30.0, -20.0, 10.0] + 0.01 * normal(1, 500)
    x32, y32 = x.astype("float32"), y.astype("float32")
    far = LaplaceApproximation.fit(0 * x32[0], x32, y32, noise_variance=1e-4).at_mode()
    np.testing.assert_allclose(far.mean, np.linalg.lstsq(x, y, rcond=None)[0], rtol=1e-5)
    for refused in far.log_marginal_likelihood, far.tune:
        with pytest.raises(bnncore.InvalidValueError, match="lost in rounding"):
            refused()
    again = LaplaceApproximation.fit(far.mean, x32, y32 - x32 @ far.mean, noise_variance=1e-4)
    residuals = y - x @ far.mean
    assert again.at_mode().tune().noise_variance == pytest.approx(residuals.var(), rel=0.02)
