"""What users of version 0.1.0 could keep, and numbers that show whether it still means the same.

The objects are built and observed with names that are public in that version.
"""

import copy

import numpy as np
import torch
from torch import nn

import bnn_adapters.numpy as portable
import bnn_adapters.torch as bnn
import bnncore

GRID = np.arange(1.0, 25).reshape(12, 2)
X, LABELS = np.sin(GRID**2), np.arange(12) % 3
Y = np.cos(3 * X[:, 0]) + X[:, 1]
IMAGES = np.cos(np.arange(64.0) ** 2).reshape(2, 2, 4, 4)


def network():
    layers = np.cos(GRID[:3, [0, 1, 0]] * [1, 2, 3]), np.sin(GRID[:6].reshape(3, 4))
    return bnncore.MLP(layers, "tanh")


def summary(structure, likelihood="classification", rows=12):
    outputs, jacobian = network().linearize(X[:rows])
    targets = LABELS[:rows] if likelihood == "classification" else np.eye(3)[LABELS[:rows]]
    return bnncore.Summary.of(
        jacobian, outputs, targets, likelihood=likelihood, structure=structure, rank=4
    )


def posterior(*arguments):
    return bnncore.LaplaceApproximation.from_summary(
        network().weights, summary(*arguments), prior_precision=0.5
    )


def plain_model():
    return nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 3)).double()


def network_posterior(subset, dtype=torch.float64):
    model = plain_model().to(dtype)
    return bnn.fit_laplace(model, [(X, LABELS)], likelihood="classification", subset=subset)


def stale_network_posterior():
    model = plain_model()
    laplace = bnn.fit_laplace(model, [(X, LABELS)], likelihood="classification")
    model[0].bias.data += 1
    return laplace


def observe_prediction(found):
    numbers = [found.mean, found.variance, found.total_variance]
    return [*numbers, found.probs] if isinstance(found, bnncore.ClassPrediction) else numbers


def observe_posterior(obj):
    outputs, jacobian = network().linearize(X)
    later = obj.with_prior(3.0).log_marginal_likelihood()
    return [*observe_prediction(obj.predict(jacobian, outputs)), obj.covariance(), later]


def observe_summary(obj):
    outputs, jacobian = network().linearize(X[:2])
    merged = obj.add(jacobian, outputs, LABELS[:2])
    return observe_posterior(bnncore.LaplaceApproximation.from_summary(network().weights, merged))


def observe_estimator(obj):
    found = obj.predict(X)
    return [*observe_prediction(found), found.log_prob(Y)]


def observe_network_posterior(obj):
    return [*observe_prediction(obj.predict(X)), obj.mean, obj.log_marginal_likelihood()]


def observe_layer(x):
    def observe(layer):
        mean = bnn.set_sampling(copy.deepcopy(layer), False)(torch.tensor(x))
        return [mean, layer(torch.tensor(x), noise=mean.cos()), layer.kl_divergence()]

    return observe


def observe_model(model):
    return [bnn.total_kl(model), bnn.set_sampling(model, False)(torch.tensor(X))]


DOUBLE = {"dtype": torch.float64}
# Each entry is a function that builds the object, and one that lists arrays which depend on it.
MODULES_WITH_STATE = {
    "linear": (lambda: bnn.BayesianLinear(2, 3, 0.5, **DOUBLE), observe_layer(X)),
    "linear_without_bias": (
        lambda: bnn.BayesianLinear(2, 3, bias=False, **DOUBLE),
        observe_layer(X),
    ),
    "convolution": (
        lambda: bnn.BayesianConv2d(2, 2, 3, 2, 1, groups=2, **DOUBLE),
        observe_layer(IMAGES),
    ),
    "noise": (
        lambda: bnn.GaussianLikelihood(full=True, **DOUBLE),
        lambda noise: [noise(torch.tensor(X[:, 0]), torch.tensor(Y))],
    ),
    "prob_linear": (lambda: bnn.ProbLinear(2, 3), lambda layer: [layer.m, layer.v]),
    "pbp_net": (lambda: bnn.PBPNet([2, 3, 1]), lambda net: net.forward_moments(X)),
    "bayesian_model": (lambda: bnn.make_bayesian(plain_model()), observe_model),
    "bayesian_head": (lambda: bnn.make_bayesian(plain_model(), ["3"]), observe_model),
}
PICKLES = {
    "full": (lambda: posterior("full", "regression"), observe_posterior),
    "rows": (lambda: posterior("full", "classification", 2), observe_posterior),
    "qr": (lambda: posterior("qr", "binary"), observe_posterior),
    "diag": (lambda: posterior("diag"), observe_posterior),
    "kron": (lambda: posterior("kron"), observe_posterior),
    "lowrank": (lambda: posterior("lowrank"), observe_posterior),
    "summary": (lambda: summary("kron"), observe_summary),
    "mlp": (network, lambda mlp: [mlp(X)]),
    "factor": (lambda: bnncore.CholeskyFactor.of(X.T @ X), lambda factor: [factor.inverse()]),
    "pbp": (
        lambda: bnncore.ProbabilisticBackpropagation([2, 3, 1]).fit(X, Y, 2),
        observe_estimator,
    ),
    "regressor": (
        lambda: bnncore.LaplaceRegressor(3, members=2, steps=11).fit(X, Y),
        observe_estimator,
    ),
    "mixture": (
        lambda: bnncore.LaplaceRegressor(3, members=2, steps=3).fit(X, Y).predict(X),
        lambda found: [found.log_prob(Y), *found.interval(0.9)],
    ),
    "classes": (
        lambda: posterior("diag").predict(*network().linearize(X)[::-1]),
        observe_prediction,
    ),
    "elbo": (lambda: bnncore.negative_elbo(Y[0], Y[1] ** 2, batch_size=2, dataset_size=8), list),
    "numpy_linear": (
        lambda: portable.BayesianLinear(2, 3, rng=0),
        lambda layer: [layer(X, noise=np.cos(GRID[:, [0, 1, 0]])), layer.kl_divergence()],
    ),
    "numpy_noise": (portable.GaussianLikelihood, lambda noise: [noise.forward(X[:, 0], Y)]),
    "numpy_pbp_net": (
        lambda: portable.PBPNet([2, 3, 1], rng=0),
        lambda net: net.forward_moments(X),
    ),
    "network": (lambda: network_posterior("all"), observe_network_posterior),
    "network_head": (lambda: network_posterior("last_layer"), observe_network_posterior),
    "network_bfloat16": (
        lambda: network_posterior("last_layer", torch.bfloat16),
        lambda laplace: [laplace.mean, laplace.predict(X).probs.shape],  # its rounding may differ
    ),
    "detached": (
        lambda: network_posterior("last_layer").detach(),
        lambda saved: [saved.posterior.covariance()],
    ),
}
# Observers for the files in tests/saved/version-1, whose network is `network`.
FILES = dict.fromkeys(
    ("full", "rows", "qr", "qr_wide", "diag", "kron", "lowrank"), observe_posterior
)
FILES |= {
    "summary": observe_summary,
    "mlp": PICKLES["mlp"][1],
    "pbp": observe_estimator,
    "regressor": observe_estimator,
}


def numbers(arrays):
    arrays = [x.detach() if isinstance(x, torch.Tensor) else x for x in arrays]
    return np.concatenate([np.ravel(x) for x in arrays])
