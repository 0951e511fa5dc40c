"""Train a variational network in NumPy, through the layers' closed-form gradients."""

import diabetes
import numpy as np

import bnn_adapters.numpy as bnn

rng = np.random.default_rng(0)
hidden, output = bnn.BayesianLinear(10, 16, 0.3, rng=rng), bnn.BayesianLinear(16, 1, 0.3, rng=rng)
likelihood, mean_squares = bnn.GaussianLikelihood(0.0), {}


def descend(owner, of_nll, of_kl, rows):
    """An RMSprop step on the loss of bnncore.negative_elbo."""
    for name, value in owner.parameters().items():
        gradient = of_nll[name] / len(rows) + of_kl.get(name, 0) / len(diabetes.x)
        square = mean_squares[owner, name] = (
            0.99 * mean_squares.get((owner, name), gradient**2) + 0.01 * gradient**2
        )
        setattr(owner, name, value - 0.01 * gradient / (np.sqrt(square) + 1e-8))


for rows in diabetes.batches:
    x, y = diabetes.x[rows], diabetes.y[rows]
    first, second = rng.standard_normal((len(rows), 16)), rng.standard_normal((len(rows), 1))
    features = np.maximum(hidden(x, noise=first), 0)
    of_likelihood, upstream = likelihood.backward(output(features, noise=second), y)
    of_output, upstream = output.backward(features, upstream, noise=second)
    of_hidden, _ = hidden.backward(x, upstream * (features > 0), noise=first)
    descend(likelihood, of_likelihood, {}, rows)
    descend(output, of_output, output.kl_gradients(), rows)
    descend(hidden, of_hidden, hidden.kl_gradients(), rows)


def forward(x, rng):
    return output(np.maximum(hidden(x, rng=rng), 0), rng=rng)


noise = likelihood.get_noise_sigma() ** 2
diabetes.report(bnn.predict_monte_carlo(forward, diabetes.test_x, rng=0, noise_variance=noise))
