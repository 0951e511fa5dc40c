"""Float32 keeps its digits in long sums, for confident logits, and where products underflow."""

import copy

import mpmath
import numpy as np
import pytest
import torch
from torch import nn

import bnn_adapters.torch as bnn
import bnncore
from bnncore import LaplaceApproximation, LayerJacobian, Summary, metrics

ROWS = 1_000_000
backends = pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])


def on(backend, values):
    return bnncore.to_backend(np.asarray(values, "float32"), backend)


@backends
def test_the_metrics_of_a_million_rows(backend):
    probs, labels = on(backend, np.full(ROWS, 0.9)), on(backend, np.arange(ROWS) % 1000 < 899)
    for weight in None, on(backend, np.full(ROWS, 0.7)):
        for score, wanted in (
            (metrics.calibration_error, 0.001),
            (metrics.brier_score, 0.899 * 0.01 + 0.101 * 0.81),
            (metrics.log_loss, -0.899 * np.log(0.9) - 0.101 * np.log(0.1)),
        ):
            found = float(score(probs, labels, sample_weight=weight))
            assert found == pytest.approx(wanted, abs=3e-6)


@backends
def test_the_moments_of_a_million_draws(backend):
    draws = on(backend, np.tile([[0.8, 0.8], [1.0, 1.0]], (ROWS // 2, 1)))
    prediction = bnncore.Prediction.from_draws(draws)
    np.testing.assert_allclose(
        [prediction.mean, prediction.variance], [[0.9] * 2, [0.01] * 2], 2e-5
    )


@pytest.mark.parametrize(
    ("backend", "structure"), [("numpy", "diag"), ("numpy", "kron"), ("torch", "diag")]
)
def test_the_curvature_of_a_million_rows(backend, structure):
    x, logits = on(backend, np.full((ROWS, 2), 0.3)), on(backend, np.zeros((ROWS, 3)))
    for jacobian, outputs, likelihood, wanted in (
        (LayerJacobian(x), logits, "classification", 0.09 * 2 / 9),
        (LayerJacobian(x, x[:, None, :]), logits[:, 0], "regression", 0.09**2),
        ({"dense": x, "layer": LayerJacobian(x)}, logits[:, 0], "regression", 0.09),
    ):
        summary = Summary.of(
            jacobian, outputs, logits[:, 0], likelihood=likelihood, structure=structure
        )
        for block in summary.curvature:
            np.testing.assert_allclose(block.operator().diagonal(), wanted * ROWS, rtol=5e-4)


@backends
@pytest.mark.parametrize("logits", [[20, 0, -1], [-3, -2, 60], [5, 5, -30]])
def test_the_loss_of_a_confident_logit_and_its_gradient(backend, logits):
    label = int(np.argmax(logits))
    with mpmath.workdps(60):
        total = sum(map(mpmath.exp, logits))
        loss = float(mpmath.log(total) - logits[label])
        slopes = [[float(mpmath.exp(x) / total - (k == label)) for k, x in enumerate(logits)]]
    outputs, labels = on(backend, [logits]), on(backend, [label])

    def found(outputs, function=bnncore.negative_log_likelihood):
        return function(outputs, labels, likelihood="classification")

    np.testing.assert_allclose(found(outputs), loss, rtol=1e-5)
    gradients = [found(outputs, bnncore.negative_log_likelihood_gradient)]
    if backend != "numpy":
        grad = torch.func.grad if backend == "torch" else __import__("jax").grad
        gradients.append(grad(found)(outputs))
    np.testing.assert_allclose(gradients, [slopes] * len(gradients), rtol=1e-5)


@backends
def test_a_confident_binary_label(backend):
    outputs, labels = on(backend, [[20], [-20]]), on(backend, [[1], [0]])
    found = bnncore.negative_log_likelihood_gradient(outputs, labels, likelihood="binary")
    np.testing.assert_allclose(found, [[-np.exp(-20)], [np.exp(-20)]], rtol=1e-5)
    found = metrics.log_loss(on(backend, [1e-9]), on(backend, [0]))
    np.testing.assert_allclose(found, 1e-9, rtol=1e-5)


@backends
@pytest.mark.parametrize("structure", ["kron", "ekfac", "diag", "full", "qr", "lowrank"])
def test_curvature_that_underflows_leaves_the_prior(backend, structure):
    rng = np.random.default_rng(0)
    a, g = rng.standard_normal((30, 4)), rng.standard_normal((30, 1, 2)) @ rng.random((2, 6))
    zeros = on(backend, np.zeros(30))
    for scale in 1e-17, 1e-19, 1e-20, 1e-21, 1e-22, 3e-23, 1e-30:
        for inputs, gradients in (a, scale * g), (scale * g[:, 0], a[:, None]):
            layer = LayerJacobian(on(backend, inputs), on(backend, gradients))
            layers = {"deep": layer, "last": LayerJacobian(on(backend, a))}
            summary = Summary.of(layers, zeros, zeros + 1, structure=structure)
            posterior = LaplaceApproximation.from_summary(on(backend, np.ones(28)), summary)
            for own in posterior, posterior.tune():
                found = own.marginal_variances()[:24] * own.prior_precision
                np.testing.assert_allclose(found, 1, rtol=1e-3)


def test_a_network_whose_gradients_vanish():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        body = [layer for _ in range(80) for layer in (nn.Linear(16, 16), nn.ReLU())]
        model, x = nn.Sequential(*body, nn.Linear(16, 1)), torch.randn(60, 16)
    settings = {"likelihood": "regression", "subset": "all", "structure": "kron"}
    found, wanted = (
        bnn.fit_laplace(own, [(x, x[:, :1])], prior_precision=1.0, noise_variance=1.0, **settings)
        .predict(x)
        .variance
        for own in (model, copy.deepcopy(model).double())
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-3)
