"""The layers of NumPy and JAX as whole models."""

import types

import numpy as np
import optax
import pytest

import bnn_adapters.numpy as bnn
import bnncore


def test_backward_equals_finite_differences():
    rng = np.random.default_rng(0)
    layer, likelihood = bnn.BayesianLinear(3, 2, 0.7, rng=rng), bnn.GaussianLikelihood(-0.3)
    x, y, noise = (
        rng.standard_normal((5, 3)),
        rng.standard_normal((5, 2)),
        rng.standard_normal((5, 2)),
    )
    of_likelihood, upstream = likelihood.backward(layer(x, noise=noise), y)
    of_layer, _ = layer.backward(x, upstream, noise=noise)
    of_layer = {name: of_layer[name] + g for name, g in layer.kl_gradients().items()}
    for owner, gradients in ((layer, of_layer), (likelihood, of_likelihood)):
        for name, value in owner.parameters().items():
            direction, losses = rng.standard_normal(np.shape(value)), []
            for step in (1e-6, -1e-6, 0):
                setattr(owner, name, value + step * direction)
                losses.append(likelihood(layer(x, noise=noise), y) + layer.kl_divergence())
            assert np.sum(gradients[name] * direction) == pytest.approx(
                (losses[0] - losses[1]) / 2e-6, rel=1e-6
            )
    with pytest.raises(bnncore.InvalidValueError, match="noise="):
        layer.backward(x, upstream)


@pytest.mark.parametrize("shapes", [[(7, 1)], [(1, 2), (1, 2)], [(3, 1), (1, 2)]])
def test_eight_unit_weights_have_a_kl_of_four(shapes):
    layers = [bnn.BayesianLinear(*shape) for shape in shapes]
    for layer in layers:
        for name, value in layer.parameters().items():
            setattr(
                layer, name, np.full_like(value, 1 if name.endswith("mu") else np.log(np.e - 1))
            )
    model = types.SimpleNamespace(stack=layers, again={"first": layers[0]})
    assert bnn.total_kl(model) == pytest.approx(4)
    assert not any(layer.sampling for layer in bnn.set_sampling(model, False).stack)


def test_the_elbo_of_batches_averages_to_that_of_the_data():
    nll = np.arange(12.0)
    losses = [
        bnncore.negative_elbo(part.sum(), 30.0, batch_size=4, dataset_size=12).loss
        for part in np.split(nll, 3)
    ]
    assert np.mean(losses) == pytest.approx((nll.sum() + 30) / 12)
    with pytest.raises(bnncore.ShapeError, match="summed"):
        bnncore.negative_elbo(nll, 30.0, batch_size=12, dataset_size=12)


def test_jax_layers_train_under_jit_with_optax(jax):
    import bnn_adapters.jax as bnn

    x = jax.random.normal(jax.random.key(0), (200, 2))
    y = x @ np.array([2.0, -1.0]) + 0.3 * jax.random.normal(jax.random.key(1), (200,))
    model = {
        "layer": bnn.BayesianLinear(2, 1, rng=jax.random.key(2)),
        "noise": bnn.GaussianLikelihood(),
    }
    optimizer = optax.adam(optax.cosine_decay_schedule(0.2, 1500))

    def loss(model, key):
        return model["noise"](model["layer"](x, rng=key), y) + bnn.total_kl(model)

    @jax.jit
    def step(model, state, key):
        updates, state = optimizer.update(jax.grad(loss)(model, key), state)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for key in jax.random.split(jax.random.key(3), 1500):
        model, state = step(model, state, key)
    np.testing.assert_allclose(model["layer"].w_mu, [[2, -1]], atol=0.08)
    assert model["noise"].get_noise_sigma() == pytest.approx(0.3, abs=0.05)
    assert (bnn.set_sampling(model, False)["layer"].sampling, model["layer"].sampling) == (
        False,
        True,
    )
    with pytest.raises(bnncore.InvalidValueError, match="a key"):
        model["layer"](x)
    net = bnn.PBPNet([2, 3, 1])
    np.testing.assert_allclose(jax.jit(lambda net: net(x))(net), net(x))


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_a_laplace_posterior_leaves_out_the_rhos_of_jax_layers(jax, subset):
    import bnn_adapters.jax as bnn

    layer = bnn.set_sampling(bnn.BayesianLinear(3, 1, rng=0), False)
    x = jax.random.normal(jax.random.key(1), (9, 3))
    models = [
        (lambda p, x: p["head"](x), {"head": layer}),
        (lambda p, x: x @ p["w"].T + p["b"], {"w": layer.w_mu, "b": layer.b_mu}),
    ]
    options = {"likelihood": "regression", "subset": subset, "structure": "full"}
    found, wanted = (
        bnn.fit_laplace(*model, [(x, x[:, :1])], **options).log_marginal_likelihood()
        for model in models
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-5)
