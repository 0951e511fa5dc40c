"""The marginal likelihood of a network, differentiated in its priors and its noise."""

import math

import numpy as np
import pytest
import torch
import unit_level
from torch import nn
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_adapters.torch.distributed import _tracking

STRUCTURES = ["kron", "diag", "full", "qr", "lowrank"]
PRIORS = [0.7, 2.5]


def problem(dtype=torch.float64):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return model.to(dtype), torch.randn(20, 3).to(dtype), torch.randn(20, 2).to(dtype)


def dense_evidence(structure, priors, noise):
    """From the dense Hessian, by autograd, for a noise of shape () or (2,)."""
    model, x, y = problem()
    layers = [torch.cat([m.weight, m.bias[:, None]], 1).detach() for m in model[::2]]

    def ones(a):
        return torch.cat([a, torch.ones_like(a[:, :1])], 1)

    def network(first, second):
        return ones(torch.tanh(ones(x) @ first.T)) @ second.T

    roots = [
        j / noise.sqrt().expand(2)[:, None, None]
        for j in torch.autograd.functional.jacobian(network, tuple(layers))
    ]
    rows = torch.cat([j.reshape(40, -1) for j in roots], 1)
    curvature = rows.T @ rows
    if structure == "diag":
        curvature = curvature.diag().diag()
    if structure == "kron":  # the Jacobian in a bias is the gradient at the layer's output
        inputs = ones(x), ones(torch.tanh(ones(x) @ layers[0].T))
        pairs = zip((j[..., -1].reshape(40, -1) for j in roots), inputs, strict=True)
        curvature = torch.block_diag(*(torch.kron(g.T @ g, a.T @ a / 20) for g, a in pairs))
    diagonal = torch.cat([p.expand(w.numel()) for p, w in zip(priors, layers, strict=True)])
    weights, normal = torch.cat([w.flatten() for w in layers]), torch.distributions.Normal
    joint = normal(network(*layers), noise.sqrt()).log_prob(y).sum()
    joint = joint + normal(0, diagonal**-0.5).log_prob(weights).sum()
    return joint + (26 * math.log(math.tau) - torch.logdet(curvature + diagonal.diag())) / 2


def with_gradients(function, noise, dtype=torch.float64):
    priors, noise = (torch.tensor(x, dtype=dtype, requires_grad=True) for x in (PRIORS, noise))
    value = function(priors, noise)
    found = value.detach(), *torch.autograd.grad(value, (priors, noise))
    return np.concatenate([x.flatten() for x in found])


def expected(structure, noise):
    return with_gradients(lambda priors, noise: dense_evidence(structure, priors, noise), noise)


def fit(model, x, y, structure, **settings):
    batches = [(x[:12], y[:12]), (x[12:], y[12:])]
    return fit_laplace(
        model, batches, likelihood="regression", subset="all", structure=structure, **settings
    )


def by_layer(priors):
    return {"0": priors[0], "2": priors[1]}


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-8), (torch.float32, 2e-3)])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_with_prior_after_the_weights_have_moved_on(structure, dtype, rtol, monkeypatch):
    model, x, y = problem(dtype)
    laplace = fit(model, x, y, structure)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)
    if structure == "kron":
        monkeypatch.delattr(bnncore.backend.Primitives, "eigh")

    def evidence(priors, noise):
        return laplace.with_prior(by_layer(priors), noise_variance=noise).log_marginal_likelihood()

    wanted = expected(structure, 0.3)
    for _ in range(2):  # the first backward pass must free nothing that the second needs
        np.testing.assert_allclose(with_gradients(evidence, 0.3, dtype), wanted, rtol=rtol)


@pytest.mark.parametrize("noise", [0.3, [0.3, 0.8]])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_tensors_given_to_the_fit(structure, noise):
    model, x, y = problem()

    def evidence(priors, noise):
        laplace = fit(
            model, x, y, structure, prior_precision=by_layer(priors), noise_variance=noise
        )
        laplace.log_marginal_likelihood().backward(inputs=[*model.parameters()], retain_graph=True)
        return laplace.log_marginal_likelihood()

    found = with_gradients(evidence, noise)
    np.testing.assert_allclose(found, expected(structure, noise), rtol=1e-7)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_one_prior_for_all_layers():
    prior, noise = (torch.tensor(x, dtype=torch.float64) for x in (0.7, 0.3))
    prior.requires_grad_()
    found = fit(*problem(), "kron").with_prior(prior, noise_variance=noise)
    values = found.log_marginal_likelihood(), dense_evidence("kron", [prior, prior], noise)
    torch.testing.assert_close(*(torch.autograd.grad(value, prior) for value in values))


def test_a_noise_for_each_output_keeps_its_gradient_at_several_positions():
    model, x, y = problem()

    def evidence(noise):
        laplace = fit(model, x.reshape(10, 2, 3), y.reshape(10, 2, 2), "kron", noise_variance=noise)
        return laplace.log_marginal_likelihood()

    noise = torch.tensor([0.3, 0.8], dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(evidence(noise), evidence(noise.detach()))
    assert torch.autograd.gradcheck(evidence, noise)


def test_the_noise_after_a_reduction_over_ranks():
    def evidence(priors, noise):
        posterior = fit(*problem(), "kron", noise_variance=noise.detach()).posterior
        return posterior.from_summary(
            posterior.mean, _tracking(posterior.summary, noise), prior_precision=by_layer(priors)
        ).log_marginal_likelihood()

    np.testing.assert_allclose(with_gradients(evidence, 0.3), expected("kron", 0.3))
    several = with_gradients(evidence, [0.3, 0.8])
    np.testing.assert_allclose(several[:3], expected("kron", [0.3, 0.8])[:3])
    assert np.isnan(several[3:]).all()


def fit_in_jax(jax, structure, **settings):
    model, x, y = problem()
    params = {name: x.numpy() for name, x in model.state_dict().items()}

    def apply(p, x):
        return jax.numpy.tanh(x @ p["0.weight"].T + p["0.bias"]) @ p["2.weight"].T + p["2.bias"]

    settings |= {"likelihood": "regression", "subset": "all", "structure": structure}
    return unit_level.fit_jax(apply, params, [(x.numpy(), y.numpy())], **settings)


def assert_right_in_jax(jax, evidence, structure, noise):
    def of_arrays(priors, noise):
        return evidence({"0.weight": priors[0], "2.weight": priors[1]}, noise)

    found = jax.jit(jax.value_and_grad(of_arrays, (0, 1)))(np.array(PRIORS), np.array(noise))
    found = np.concatenate([x.ravel() for x in jax.tree.leaves(found)])
    np.testing.assert_allclose(found, expected(structure, noise), rtol=1e-7)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_with_prior_under_jit(jax, structure):
    posterior = bnncore.to_backend(fit(*problem(), structure).posterior, "jax")

    def evidence(priors, noise):
        priors = by_layer(list(priors.values()))
        return posterior.with_prior(priors, noise_variance=noise).log_marginal_likelihood()

    if structure == "kron":
        assert "eigh" not in str(jax.make_jaxpr(evidence)({"0": 1.0, "2": 1.0}, 1.0))

    assert_right_in_jax(jax, evidence, structure, 0.3)


def test_tracers_given_to_the_fit(jax):
    def evidence(priors, noise):
        laplace = fit_in_jax(jax, "diag", prior_precision=priors, noise_variance=noise)
        return laplace.log_marginal_likelihood()

    assert_right_in_jax(jax, evidence, "diag", [0.3, 0.8])
