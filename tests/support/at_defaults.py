"""Fits at a prior and a noise of 1, and their right answers by dense algebra in float64."""

import copy

import numpy as np
import torch

import bnn_adapters.jax
import bnn_adapters.torch


def _settings(likelihood, options):
    noise = {"noise_variance": 1.0} if likelihood == "regression" else {}
    return {"likelihood": likelihood, "prior_precision": 1.0} | noise | options


def fit(model, batches, likelihood="regression", **options):
    return bnn_adapters.torch.fit_laplace(model, batches, **_settings(likelihood, options))


def fit_jax(apply, params, batches, likelihood="regression", **options):
    return bnn_adapters.jax.fit_laplace(apply, params, batches, **_settings(likelihood, options))


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def close(found, wanted, tolerance=1e-8):
    """Equal in shape, and to within a share of the largest entry."""
    found, wanted = (
        np.asarray(x.detach().double() if torch.is_tensor(x) else x) for x in (found, wanted)
    )
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def parameters_of(model, *layers):
    """The names of these layers' parameters."""
    starts = tuple(f"{layer}." for layer in layers)
    return [name for name, _ in model.named_parameters() if name.startswith(starts)]


def linearised(model, inputs, names):
    """The outputs of a copy in eval mode, and their Jacobian ``(outputs, d)`` by autograd."""
    model = copy.deepcopy(model).double().eval()
    if isinstance(inputs, dict):
        result = model(**inputs)
    else:
        result = model(inputs.double() if inputs.is_floating_point() else inputs)
    outputs, chosen = getattr(result, "logits", result), list(map(model.get_parameter, names))
    gradients = (
        torch.autograd.grad(one, chosen, retain_graph=True, materialize_grads=True)
        for one in outputs.flatten()
    )
    rows = [torch.cat([part.flatten() for part in parts]) for parts in gradients]
    return outputs.detach(), torch.stack(rows)


def exact_covariance(model, train, new, names, likelihood="regression", weights=1.0):
    """The covariance of all the outputs at `new`. The `weights` broadcast to the outputs."""
    outputs, jacobian = linearised(model, train, names)
    if likelihood == "classification":
        p = outputs.softmax(-1)
        hessians = p.diag_embed() - p[..., None] * p[..., None, :]
    elif likelihood == "binary":
        hessians = (outputs.sigmoid() * (-outputs).sigmoid()).diag_embed()
    else:
        hessians = torch.ones_like(outputs).diag_embed()
    hessians = (weights * torch.ones_like(outputs))[..., None] * hessians
    curvature = jacobian.T @ torch.block_diag(*hessians.flatten(0, -3)) @ jacobian
    at_new = linearised(model, new, names)[1]
    return at_new @ torch.linalg.solve(curvature + torch.eye(len(curvature)), at_new.T)


def assert_exact(laplace, model, train, new, names, tolerance=1e-8, **options):
    """The variances at `new` are those of dense algebra over the named parameters."""
    wanted = exact_covariance(model, train, new, names, **options).diagonal()
    close(laplace.predict(new).variance.reshape(-1), wanted, tolerance)


def fitted_loss(laplace):
    """The summed loss of the fit's rows: what is left of the evidence without the prior's terms."""
    rest = (laplace.mean @ laplace.mean + laplace.precision.log_det()) / 2
    return -float(laplace.log_marginal_likelihood() + rest)
