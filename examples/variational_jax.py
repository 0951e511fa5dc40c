"""Train a variational network in JAX, with optax."""

import functools

import diabetes
import jax
import optax

import bnn_adapters.jax as bnn
import bnncore

model = {
    "hidden": bnn.BayesianLinear(10, 16, 0.3, rng=0),
    "output": bnn.BayesianLinear(16, 1, 0.3, rng=1),
    "likelihood": bnn.GaussianLikelihood(0.0),
}
optimizer = optax.adam(0.01)


@jax.jit
def forward(model, x, key):
    first, second = jax.random.split(key)
    return model["output"](jax.nn.relu(model["hidden"](x, rng=first)), rng=second)


def loss(model, x, y, key):
    nll, kl = model["likelihood"](forward(model, x, key), y), bnn.total_kl(model)
    return bnncore.negative_elbo(nll, kl, batch_size=len(x), dataset_size=len(diabetes.x)).loss


@jax.jit
def step(model, state, x, y, key):
    updates, state = optimizer.update(jax.grad(loss)(model, x, y, key), state)
    return optax.apply_updates(model, updates), state


state = optimizer.init(model)
for index, rows in enumerate(diabetes.batches):
    model, state = step(model, state, diabetes.x[rows], diabetes.y[rows], jax.random.key(index))

noise, test_x = model["likelihood"].get_noise_sigma() ** 2, jax.numpy.asarray(diabetes.test_x)
diabetes.report(
    bnn.predict_monte_carlo(functools.partial(forward, model), test_x, rng=0, noise_variance=noise)
)
