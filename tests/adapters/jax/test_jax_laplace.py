import flax.linen as flax
import numpy as np
import pytest
import torch
from torch import nn
from unit_level import fit_jax as fit_laplace
from unit_level import fit_torch

import bnncore
from bnn_adapters.jax import attach

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((9, 4, 2)), RNG.integers(0, 3, 9)
LOADER = [(X[:5], Y[:5]), (X[5:], Y[5:])]


class Net(flax.Module):
    temperature: float | None = None

    @flax.compact
    def __call__(self, x):
        head = flax.Dense(3, param_dtype=float, name="a_head")
        x = flax.tanh(
            flax.Dense(5, param_dtype=float, bias_init=flax.initializers.normal(1), name="first")(x)
        )
        x = flax.LayerNorm(param_dtype=float, epsilon=1e-5, name="norm")(x)
        x = head(x.reshape(len(x), -1))
        return x if self.temperature is None else x / self.temperature


def twin(params, temperature):
    model = nn.Sequential(
        nn.Linear(2, 5), nn.Tanh(), nn.LayerNorm(5), nn.Flatten(), nn.Linear(20, 3)
    ).double()
    for index, name in ((0, "first"), (4, "a_head")):
        model[index].weight.data = torch.tensor(np.array(params["params"][name]["kernel"]).T)
        model[index].bias.data = torch.tensor(np.array(params["params"][name]["bias"]))
    if temperature:
        model.register_forward_hook(lambda module, args, output: output / temperature)
    return model


@pytest.mark.parametrize(
    ("subset", "temperature"), [("last_layer", None), ("last_layer", 2.0), ("all", None)]
)
@pytest.mark.parametrize("structure", ["kron", "diag", "full", "lowrank"])
def test_flax_equals_torch(jax, structure, subset, temperature):
    net = Net(temperature)
    params = net.init(jax.random.key(0), X)
    settings = {"likelihood": "classification", "structure": structure, "subset": subset}
    ours = fit_laplace(jax.jit(net.apply), params, LOADER, **settings).tune(method="evidence")
    theirs = fit_torch(twin(params, temperature), LOADER, **settings).tune(method="evidence")
    assert sorted(ours.structures.values()) == sorted(theirs.structures.values())
    np.testing.assert_allclose(
        ours.log_marginal_likelihood(), theirs.log_marginal_likelihood(), rtol=1e-9
    )
    np.testing.assert_allclose(
        ours.predict(X[:5]).variance, theirs.predict(X[:5]).variance, rtol=1e-7
    )


def test_any_pytree_equals_brute_force(jax):
    from jax.flatten_util import ravel_pytree

    def apply(p, x):
        h = jax.numpy.tanh(x["left"] @ p["twice"][0].T + p["twice"][1])
        h = (h @ p["twice"][0].T + p["twice"][1]) * p["scale"] + x["right"]
        return (h @ p["tied"] * p["tied"].sum()).sum(1)

    shapes = {"twice": [(2, 2), (2,)], "scale": (), "tied": (2, 1)}
    params = jax.tree.map(RNG.standard_normal, shapes, is_leaf=lambda s: isinstance(s, tuple))
    inputs = {"left": X, "right": X[::-1]}
    flat, unravel = ravel_pytree(params)
    jacobian = jax.jacobian(lambda w: apply(unravel(w), inputs))(flat)[:, 0]
    laplace = fit_laplace(
        apply, params, [(inputs, Y)], likelihood="regression", structure="full", subset="all"
    )
    np.testing.assert_allclose(laplace.mean, flat)
    np.testing.assert_allclose(
        laplace.covariance(), np.linalg.inv(jacobian.T @ jacobian + np.eye(9)), atol=1e-10
    )
    kron = fit_laplace(
        apply, params, [(inputs, Y)], likelihood="regression", subset=["twice", "tied"]
    )
    assert kron.structures == {"tied": "diag", "twice/0": "kron", "twice/1": "kron"}


def test_prediction_under_grad_and_jit_and_after_loading(jax, tmp_path):
    net = Net()
    params = net.init(jax.random.key(0), X)
    laplace = fit_laplace(net.apply, params, LOADER, likelihood="classification", subset="all")

    def total(x):
        return laplace.predict(x).variance.sum()

    slope = (total(X * (1 + 1e-6)) - total(X * (1 - 1e-6))) / 2e-6
    assert (jax.jit(jax.grad(total))(X) * X).sum() == pytest.approx(float(slope), rel=1e-6)
    bnncore.save(tmp_path / "file", laplace)
    saved = bnncore.load(tmp_path / "file")
    assert attach(saved, net.apply, params).predict(X).variance.sum() == pytest.approx(
        float(total(X)), rel=1e-12
    )
    with pytest.raises(bnncore.InvalidValueError, match="does not match"):
        attach(saved, net.apply, net.init(jax.random.key(1), X))


def test_a_posterior_is_an_argument_of_a_jitted_function():
    import jax

    from bnn_adapters.jax import fit_laplace

    x, traces = np.random.default_rng(0).normal(size=(20, 3)).astype("f"), []
    laplace = fit_laplace(
        lambda p, x: x @ p,
        x[:3, :2],
        [(x, x[:, 0] > 0)],
        likelihood="classification",
        prior_precision=1.0,
    )
    variance = jax.jit(lambda laplace, x: traces.append(1) or laplace.predict(x).variance)
    for own in laplace, laplace.with_prior(3.0):
        np.testing.assert_allclose(variance(own, x), own.predict(x).variance, 1e-5)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("new", "jit", "other"),
    [
        (X[:3], False, "sin"),
        (X[:3], False, "arccosh"),  # it gives NaN
        (X[:5, :3], False, "sin"),
        (X[:5, :3], True, "sin"),
    ],
)
def test_a_changed_function_is_named_as_the_cause_when_it_is_traced_again(jax, new, jit, other):
    activation = [jax.numpy.tanh]
    laplace = fit_laplace(
        lambda p, x: activation[0](x.mean(1)) @ p, X[0].T, LOADER, likelihood="classification"
    )
    predict = (jax.jit if jit else lambda f: f)(lambda x: laplace.predict(x).mean)
    activation[0] = getattr(jax.numpy, other)
    for _ in range(2):
        with pytest.raises(bnncore.InvalidValueError, match="has changed since the fit"):
            predict(new)
    activation[0] = jax.numpy.tanh
    np.testing.assert_allclose(predict(new), np.tanh(new.mean(1)) @ X[0].T, 1e-12)
