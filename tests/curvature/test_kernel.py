"""structure="kernel" against dense algebra."""

import pickle

import numpy as np
import pytest
import torch
from at_defaults import close, exact_covariance, fit, fit_jax, randn
from torch import nn

import bnncore
from bnn_adapters.torch import attach
from bnncore import LaplaceApproximation, LayerJacobian, Summary
from bnncore.extend import Kernel

PRIORS = {"once": 0.5, "twice": 2.0, "dense": 1.0, "head": 3.0}


def layers(rows, seed):
    normal = np.random.default_rng(seed).standard_normal
    return {
        "once": LayerJacobian(normal((rows, 5)), normal((rows, 3, 4))),
        "twice": LayerJacobian(normal((rows, 2, 3)), normal((rows, 3, 2, 2))),
        "dense": normal((rows, 3, 7)),
        "head": LayerJacobian(normal((rows, 4))),
    }, normal((rows, 3))


def whole(jacobians):
    once, twice, dense, head = jacobians.values()
    parts = (
        np.einsum("nco,ni->ncoi", once.gradients, once.activations),
        np.einsum("ncto,nti->ncoi", twice.gradients, twice.activations),
        dense,
        np.einsum("co,ni->ncoi", np.eye(3), head.activations),
    )
    return np.concatenate([x.reshape(3 * len(dense), -1) for x in parts], axis=1)


def posterior_of(rows, structure, prior):
    jacobians, outputs = layers(rows, 0)
    summary = Summary.of(jacobians, outputs, outputs + 1, structure=structure, noise_variance=0.3)
    return LaplaceApproximation.from_summary(np.cos(np.arange(45)), summary, prior_precision=prior)


@pytest.mark.parametrize("prior", [0.7, PRIORS, np.linspace(1, 2, 45)], ids=type)
@pytest.mark.parametrize(("rows", "structure"), [(8, "kernel"), (40, "kernel"), (40, Kernel(70))])
def test_it_equals_dense_algebra_where_the_basis_spans_the_rows(rows, structure, prior, tmp_path):
    bnncore.save(tmp_path / "file", posterior_of(rows, structure, prior))
    posterior, full = bnncore.load(tmp_path / "file"), posterior_of(rows, "full", prior)
    diagonal = np.repeat([*PRIORS.values()], [20, 6, 7, 12]) if prior is PRIORS else prior
    fitted, (new, outputs) = whole(layers(rows, 0)[0]), layers(5, 1)
    precision = fitted.T @ fitted / 0.3 + diagonal * np.eye(45)
    covariance = np.linalg.inv(precision)
    wanted = whole(new) @ covariance @ whole(new).T
    close(posterior.predict(new, outputs).variance.ravel(), wanted.diagonal(), 1e-10)
    close(posterior.predict(new, outputs, joint=True).covariance, wanted, 1e-10)
    close(posterior.covariance(), covariance, 1e-10)
    close(posterior.marginal_variances(), covariance.diagonal(), 1e-10)
    close(posterior.precision @ np.eye(45), precision, 1e-10)
    close(posterior.precision.diagonal(), precision.diagonal(), 1e-10)
    close(posterior.precision.log_det(), np.linalg.slogdet(precision)[1], 1e-10)
    close(np.cov(posterior.sample(40_000, rng=0).T), covariance, 0.04)
    for how in ({}, {"per_layer": True}, {"validation": [(new, outputs, outputs + 2)]}):
        found, wanted = (own.tune(**how).predict(new, outputs) for own in (posterior, full))
        close(found.total_variance, wanted.total_variance, 1e-5)


def test_rows_may_come_in_another_form_than_those_of_the_fit():
    posterior, (new, outputs) = posterior_of(8, "kernel", 0.7), layers(5, 1)
    dense = new | {"once": whole(new)[:, :20].reshape(5, 3, 20)}
    close(posterior.predict(dense, outputs).variance, posterior.predict(new, outputs).variance)


def test_a_small_basis_keeps_the_curvature_inside_its_span_and_the_prior_outside():
    x = np.random.default_rng(0).standard_normal((200, 30))
    summary = Summary.of(x, np.zeros(200), np.zeros(200), structure=Kernel(10))
    basis = summary.curvature[0].basis[0].gradients[:, 0]
    places = [np.abs(x - row).sum(1).argmin() for row in basis]
    assert np.diff(np.sort(places)).max() < 45  # they are spread over all rows
    projection = np.linalg.pinv(basis) @ basis
    wanted = np.linalg.inv(projection @ x.T @ x @ projection + np.eye(30))
    close(LaplaceApproximation.from_summary(x[0], summary).covariance(), wanted)


def network():
    torch.manual_seed(0)
    body = nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.LayerNorm(9), nn.Linear(9, 6), nn.Tanh()
    return nn.Sequential(*body, nn.Linear(6, 3)).double(), randn(12, 2, 4), randn(4, 2, 4, seed=1)


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
def test_a_network_is_exact_from_an_iterator_and_after_saving(likelihood, tmp_path):
    model, x, new = network()
    y = randn(12, 3) if likelihood == "regression" else torch.arange(12) % 3
    loader = zip(x.split(5), y.split(5), strict=True)
    laplace = fit(model, loader, likelihood, subset="all", structure="kernel")
    names = [name for name, _ in model.named_parameters()]
    wanted = exact_covariance(model, x, new, names, likelihood)
    bnncore.save(tmp_path / "file", laplace)
    copies = attach(bnncore.load(tmp_path / "file"), model), pickle.loads(pickle.dumps(laplace))
    for own in (laplace, *copies):
        close(own.predict(new, joint=True).covariance, wanted)
    functions = laplace.sample_functions(4000, rng=0)(new).flatten(1)
    close(functions.T.cov(), wanted, 0.1)
    full = fit(model, [(x, y)], likelihood, subset="all", structure="full")
    close(laplace.predict(new).log_prob(y[:4]), full.predict(new).log_prob(y[:4]))
    if likelihood == "classification":
        drawn = (own.predict(new, samples=20_000, rng=0).probs for own in (laplace, full))
        close(*drawn, 0.03)


def test_variances_are_differentiable_in_the_inputs_and_the_evidence_in_the_prior():
    model, x, new = network()
    prior, found = torch.tensor(2.0, dtype=torch.float64, requires_grad=True), []
    for structure in ("kernel", "full"):
        laplace = fit(model, [(x, randn(12, 3))], subset="all", structure=structure)
        variance = laplace.predict(new.requires_grad_()).variance.sum()
        evidence = laplace.with_prior(prior).log_marginal_likelihood()
        found.append([*torch.autograd.grad(variance, new), *torch.autograd.grad(evidence, prior)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("structure", ["kernel", Kernel(25)])
def test_jax_in_float32(structure):
    rng = np.random.default_rng(0)
    x, params = rng.standard_normal((40, 4), np.float32), {"w": np.ones((4, 2), np.float32)}
    laplace = fit_jax(lambda p, x: x @ p["w"], params, [(x, x[:, :2])], structure=structure)
    wanted = np.diag(x @ np.linalg.solve(x.T @ x + np.eye(4), x.T))
    close(laplace.predict(x).variance[:, 0], wanted, 1e-4)


def test_a_wide_network_equals_the_gaussian_process_of_its_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 600), nn.Tanh(), nn.Linear(600, 1)).double()
    x, new = randn(10, 300), randn(2, 300, seed=1)
    laplace = fit(model, [(x, randn(10))], subset="all", structure="kernel")
    gradients = (torch.autograd.grad(model(row), model.parameters()) for row in (*x, *new))
    rows = torch.stack([nn.utils.parameters_to_vector(own) for own in gradients])
    k = rows @ rows.T
    wanted = k[10:, 10:] - k[10:, :10] @ torch.linalg.solve(
        k[:10, :10] + torch.eye(10), k[:10, 10:]
    )
    close(laplace.predict(new).variance[:, 0], wanted.diagonal())


def test_a_variance_that_float32_cannot_resolve_is_refused():
    x = np.random.default_rng(0).standard_normal((5, 20), np.float32)
    summary = Summary.of(x, x[:, 0], x[:, 1], structure="kernel", noise_variance=1e-6)
    with pytest.raises(bnncore.NotPositiveDefiniteError, match="float64 or a larger prior"):
        LaplaceApproximation.from_summary(x[0], summary)


def test_it_does_not_add_and_names_bad_input():
    summary = posterior_of(8, "kernel", 1.0).summary
    with pytest.raises(bnncore.InvalidValueError, match="does not add"):
        summary + summary
    with pytest.raises(bnncore.InvalidValueError, match="basis"):
        Kernel(0)
    with pytest.raises(bnncore.InvalidValueError, match="NaN"):
        Summary.of(np.full((2, 3), np.nan), np.zeros(2), np.zeros(2), structure="kernel")
