"""A pass of variational layers is one network, and predicting leaves the model alone."""

import copy
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnn_adapters.torch as bnn
import bnncore

VARIANCE = np.log1p(np.exp(-3)) ** 2  # of each weight of a new layer
BACKENDS = ["numpy", "torch", "jax"]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Calling(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def adapter_and_ones(backend, *shape):
    ones = bnncore.to_backend(np.ones(shape, np.float32), backend)
    return importlib.import_module(f"bnn_adapters.{backend}"), ones


@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, "Linear") for backend in BACKENDS]
    + [(backend, name) for backend in BACKENDS[1:] for name in ("Conv1d", "ConvTranspose1d")],
)
def test_the_positions_of_a_row_share_a_layers_weights(jax, backend, name):
    adapter, x = adapter_and_ones(backend, 1, 3, 3)
    sizes = (3, 2000) if name == "Linear" else (3, 2000, 1)
    layer = getattr(adapter, f"Bayesian{name}")(*sizes, dtype=x.dtype, rng=0)
    drawn = layer(x, rng=1)
    offsets = bnncore.to_backend(drawn - adapter.set_sampling(layer, False)(x), "numpy")
    pooled = offsets.mean(1 if name == "Linear" else 2)
    assert np.mean(pooled**2) == pytest.approx(4 * VARIANCE, rel=0.12)


USES = {
    # Each takes rows of ones. The number is the sum of the squared slopes in the weights and bias.
    "pair": (lambda layer, x: layer(3 * x[:1]) - layer(2 * x[:1]), 3),
    "rows_pooled": (lambda layer, x: layer(x).mean(0)[None], 4),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prediction_draws_each_layer_once_in_a_pass(jax, backend, use):
    (adapter, x), (function, slopes) = adapter_and_ones(backend, 5, 3), USES[use]
    layer = adapter.BayesianLinear(3, 200, dtype=x.dtype, rng=0)

    def forward(x, rng):
        streams = iter(jax.random.split(rng) if backend == "jax" else [rng, rng])
        return function(lambda x: layer(x, rng=next(streams)), x)

    model = {"numpy": forward, "torch": Calling(layer, function), "jax": jax.jit(forward)}[backend]
    if backend == "jax":
        model(x, jax.random.key(0))  # it has been compiled in training
    found = adapter.predict_monte_carlo(model, x, rng=0, samples=20).variance
    assert float(found.mean()) == pytest.approx(slopes * VARIANCE, rel=0.12)


@pytest.mark.parametrize("stacked", [False, True])
def test_jax_loops_share_a_layers_draw_and_a_stack_of_layers_does_not(jax, stacked):
    adapter, x = adapter_and_ones("jax", 4, 1, 3)
    layer = adapter.BayesianLinear(3, 200, dtype=x.dtype, rng=0)
    stack = jax.tree.map(lambda p: jax.numpy.stack([p] * 4), layer)

    def forward(x, key):
        keys = jax.random.split(key, 4)
        if stacked:
            return jax.vmap(lambda layer, x, key: layer(x, rng=key))(stack, x, keys).mean(0)
        return jax.lax.map(lambda step: layer(step[0], rng=step[1]), (x, keys)).mean(0)

    found = adapter.predict_monte_carlo(forward, x, rng=0, samples=20).variance
    assert float(found.mean()) == pytest.approx(VARIANCE if stacked else 4 * VARIANCE, rel=0.12)


def test_layers_with_tied_parameters_share_a_draw():
    layers = nn.ModuleList(bnn.BayesianLinear(3, 2, bias=False) for _ in range(2))
    layers[1].w_mu, layers[1].w_rho = layers[0].w_mu, layers[0].w_rho
    model = Calling(layers, lambda layers, x: layers[0](x) - layers[1](x))
    assert not bnn.predict_monte_carlo(model, torch.ones(1, 3), samples=2).variance.any()


class Tempered(nn.Sequential):
    scale = 5.0

    def train(self, mode=True):
        self.scale = 5.0 if mode else 1.0
        return super().train(mode)

    def forward(self, x):
        return self.scale * super().forward(x)


def training_model():
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), bnn.BayesianLinear(6, 2)
    return bnn.make_bayesian(Tempered(*layers)), 3 + torch.randn(16, 4)


def test_a_prediction_uses_the_models_own_eval_mode_and_never_changes_the_model():
    (model, x), seen = training_model(), []
    bnn.set_sampling(model, False)
    wanted, state = copy.deepcopy(model).eval()(x), copy.deepcopy(model.state_dict())

    def look():
        hooks = sum(len(m._forward_pre_hooks) for m in model.modules())
        flags = all(m.training for m in model.modules()), model[3].sampling, model.scale
        return *flags, hooks, type(model[0].weight), type(model[3].w_mu)

    model[1].register_forward_hook(lambda *_, look=look: seen.append(look()))
    found = bnn.predict_monte_carlo(model, x, rng=0, samples=100)
    assert set(seen) == {(True, False, 5.0, 0, nn.Parameter, nn.Parameter)}
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert ((found.mean - wanted).abs() < 0.5 * found.variance.sqrt()).all()


def test_eight_threads_that_predict_and_use_the_model_get_one_threads_results():
    model, x = training_model()
    model[1].eval(), model[2].eval(), bnn.set_sampling(model[3], False)

    def work(seed):
        with bnn.one_draw(model, rng=seed):
            own = model(x)
        return own, bnn.predict_monte_carlo(model, x, rng=seed, samples=5).variance

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(work, range(32)))
    assert_close(found, [work(seed) for seed in range(32)], atol=0, rtol=0)


def test_a_prediction_does_not_wait_for_another_threads_pass_or_take_its_draw():
    model, x = bnn.make_bayesian(nn.Sequential(nn.Linear(3, 2))), torch.ones(1, 3)
    wanted, found = bnn.predict_monte_carlo(model, x, rng=0, samples=3).mean, []
    thread = threading.Thread(
        target=lambda: found.append(bnn.predict_monte_carlo(model, x, rng=0, samples=3).mean)
    )
    with bnn.one_draw(model, rng=1):
        held = model(x)
        thread.start()
        thread.join(20)
        assert_close(found, [wanted])
        assert torch.equal(model(x), held)
