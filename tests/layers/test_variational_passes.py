"""A pass of variational layers is one network, and predicting leaves the model alone."""

import copy
import dataclasses
import importlib
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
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


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_trace_that_jax_reuses_draws_anew_in_each_pass(jax, as_argument):
    adapter, x = adapter_and_ones("jax", 4, 3)
    layer = adapter.BayesianLinear(3, 200, dtype=x.dtype, rng=0)
    pooled = jax.checkpoint(lambda own, x, key: (own or layer)(x, rng=key).mean(0)[None])

    def forward(x, key):
        return pooled(layer if as_argument else None, x, key)

    found = adapter.predict_monte_carlo(forward, x, rng=0, samples=20).variance
    assert float(found.mean()) == pytest.approx(4 * VARIANCE, rel=0.12)


def test_a_portable_prediction_draws_while_sampling_is_off():
    adapter, x = adapter_and_ones("numpy", 1, 3)
    layer = adapter.set_sampling(adapter.BayesianLinear(3, 200, rng=0), False)
    found = adapter.predict_monte_carlo(lambda x, rng: layer(x, rng=rng), x, rng=0, samples=20)
    assert found.variance.mean() == pytest.approx(4 * VARIANCE, rel=0.12)
    assert not layer.sampling


def test_a_pruned_layer_that_is_called_twice_is_drawn_once_at_its_present_mean():
    layer = prune.identity(bnn.BayesianLinear(3, 200), "w_mu")
    nn.init.ones_(layer.w_mu_orig)
    model = Calling(layer, USES["pair"][0])
    found = bnn.predict_monte_carlo(model, torch.ones(1, 3), rng=0, samples=20)
    assert found.mean.mean() == pytest.approx(3, abs=0.01)
    assert found.variance.mean() == pytest.approx(3 * VARIANCE, rel=0.12)


class Merging(nn.Linear):
    """As a LoRA layer does, it adds its update to its frozen weight while it is in eval mode."""

    def __init__(self):
        super().__init__(3, 200, bias=False)
        self.requires_grad_(False)
        self.update = nn.Parameter(torch.randn(200, 3))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.update if mode else self.update
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight + self.update if self.training else self.weight).T


@pytest.mark.parametrize("training", [False, True])
def test_weights_that_eval_mode_merges_are_drawn_first(training):
    plain, x = Merging(), torch.ones(1, 3)
    model = bnn.make_bayesian(plain, init_sigma=0.1).train(training)
    state = copy.deepcopy(model.state_dict())
    found = bnn.predict_monte_carlo(model, x, rng=0, samples=20)
    assert found.variance.mean() == pytest.approx(3 * 0.1**2, rel=0.12)
    assert_close(found.mean, plain(x), atol=0.2, rtol=0)
    assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_a_prediction_draws_a_weight_that_is_found_without_its_name():
    plain = Calling(nn.Linear(3, 200), lambda layer, x: x @ next(layer.parameters()).T)
    model = bnn.make_bayesian(plain, init_sigma=0.1)
    found = bnn.predict_monte_carlo(model, torch.ones(1, 3), rng=0, samples=20)
    assert found.variance.mean() == pytest.approx(3 * 0.1**2, rel=0.12)


def test_an_unseeded_prediction_follows_the_global_generator_and_leaves_it():
    (model, x), means = training_model(), []
    for seed in (1, 1, 2):
        state = torch.manual_seed(seed).get_state()
        means.append(bnn.predict_monte_carlo(model, x, samples=2).mean)
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(means[0], means[1]) and not torch.equal(means[0], means[2])


def test_layers_with_tied_parameters_share_a_draw_and_a_kl_term():
    layers = nn.ModuleList(bnn.BayesianLinear(3, 2, bias=False) for _ in range(2))
    layers[1].w_mu, layers[1].w_rho = layers[0].w_mu, layers[0].w_rho
    model = Calling(layers, lambda layers, x: layers[0](x) - layers[1](x))
    assert not bnn.predict_monte_carlo(model, torch.ones(1, 3), samples=2).variance.any()
    assert_close(bnn.total_kl(model), layers[0].kl_divergence())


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

    original = weakref.ref(look)  # a closure would get the copy
    model[1].register_forward_hook(lambda *_: seen.append(original()()))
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


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_model_may_write_to_its_inputs_and_reuse_a_buffer(backend):
    own, ones = (
        importlib.import_module(f"bnn_adapters.{backend}"),
        bnncore.to_backend(np.ones((1, 2)), backend),
    )
    layer, buffer = own.BayesianLinear(2, 2, rng=0, dtype=ones.dtype), 0 * ones

    def in_place(layer, x):
        x += layer(x)
        buffer[...] = x
        return buffer

    def predict(function):
        model = Calling(layer, function) if backend == "torch" else lambda x, _: function(layer, x)
        found = own.predict_monte_carlo(model, ones, rng=0, samples=5)
        return found.mean.tolist(), found.variance.tolist()

    assert predict(in_place) == predict(lambda layer, x: x + layer(x))
    assert ones.tolist() == [[1, 1]]


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_tokens_stay_integers(backend):
    own, (table, tokens) = (
        importlib.import_module(f"bnn_adapters.{backend}"),
        map(
            importlib.import_module(f"{backend}.numpy".removeprefix("numpy.")).asarray,
            (np.eye(3), [2, 0]),
        ),
    )
    layer = own.BayesianLinear(3, 1, rng=0)
    found = own.predict_monte_carlo(
        lambda x, rng: layer(table[x], rng=rng), tokens, rng=0, samples=20
    )
    np.testing.assert_allclose(found.mean[:, 0], layer.w_mu[0, tokens] + layer.b_mu, atol=0.06)


@dataclasses.dataclass(slots=True)
class Slotted:
    layer: object


def test_every_layer_is_found_whatever_holds_it(jax):
    from flax.core import freeze

    from bnn_adapters import jax as own

    layers = [own.BayesianLinear(2, 2, rng=seed) for seed in range(9)]
    frozen = freeze({str(k): {"dense": layer} for k, layer in enumerate(layers[:6])})
    model = frozen, Slotted(layers[6]), deque([layers[7]]), jax.tree_util.Partial(print, layers[8])
    assert own.total_kl(model) == pytest.approx(sum(x.kl_divergence() for x in layers))
    switched = own.set_sampling(model, False)
    assert not any(x["dense"].sampling for x in switched[0].values())
    assert not switched[1].layer.sampling and all(layer.sampling for layer in layers)
