"""Monte Carlo predictions average over the posterior, by expectations that share none of its code.

Conformance checks the same for posteriors without a network, on every backend.
"""

import importlib

import numpy as np
import pytest
import torch
from torch_models import MODELS, brute_force, make

import bnncore
from bnn_adapters.torch import fit_laplace

DRAWS = 8000

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("name", MODELS)
def test_a_networks_class_probabilities_average_over_its_weights(name):
    model, x = make(name)
    outputs, jacobian = brute_force(
        model, x, [k for k, _ in model.named_parameters() if "spare" not in k]
    )
    laplace = fit_laplace(
        model,
        [(x[:2], outputs[:2].argmax(-1))],
        likelihood="classification",
        subset="all",
        prior_precision=0.01,
    )
    rng = np.random.default_rng(0)
    root = np.linalg.cholesky(laplace.covariance().numpy())
    offsets = torch.tensor(root @ rng.standard_normal((len(root), DRAWS)))
    wanted = (outputs[..., None] + jacobian @ offsets).softmax(-2).mean(-1)
    allowed = 4.5 * 0.5 * (2 / DRAWS) ** 0.5  # a probability has a deviation of at most 1/2
    assert (wanted - outputs.softmax(-1)).abs().max() > 1.5 * allowed, "the test is too easy"
    found = laplace.predict(x, samples=DRAWS, rng=0).probs
    torch.testing.assert_close(found, wanted, atol=allowed, rtol=0)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.long
def test_a_variational_layer_predicts_the_moments_of_its_own_weights(jax, backend):
    adapter, draws = importlib.import_module(f"bnn_adapters.{backend}"), 600
    layer = adapter.BayesianLinear(2, 2, rng=0)
    means = {"w_mu": [[1.0, -2], [0, 3]], "b_mu": [10.0, -10]}
    deviations = {"w_rho": [[3.0, 2], [1, 0.5]], "b_rho": [12.0, 1]}
    rhos = {name: np.log(np.expm1(values)) for name, values in deviations.items()}
    for name, values in (means | rhos).items():
        delattr(layer, name)
        setattr(layer, name, bnncore.to_backend(np.array(values), backend))
    x = bnncore.to_backend(np.array([[1.0, 2]]), backend)
    forward = layer if backend == "torch" else lambda x, rng: layer(x, rng=rng)
    found = adapter.predict_monte_carlo(forward, x, rng=0, samples=draws, noise_variance=0.25)
    # 9 + 4 * 4 + 144, and 1 + 4 / 4 + 1
    mean, variance = np.array([[7, -4]]), np.array([[169, 3]])
    assert (np.abs(np.asarray(found.mean) - mean) < 4 * np.sqrt(variance / draws)).all()
    np.testing.assert_allclose(found.variance, variance, rtol=4 * (2 / draws) ** 0.5)
    np.testing.assert_allclose(found.total_variance - found.variance, 0.25)
