"""Which layers are the last, and which structure they get when none is asked for."""

import numpy as np
import pytest
import torch
from at_defaults import assert_exact, close, exact_covariance, fit, fit_jax, parameters_of, randn
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch_models import Custom, batches

# A row's three positions are alike, which is what a Kronecker block of a shared layer misses.
X, NEW = randn(24, 1, 3) + 0.2 * randn(24, 3, 3, seed=1), 2 * randn(4, 3, 3, seed=2)


def network(head, width=4, outputs=2):
    torch.manual_seed(0)
    return Custom(
        lambda m, x: head(m, m.trunk(x).tanh(), x),
        trunk=nn.Linear(3, width),
        a=nn.Linear(width, outputs),
        b=nn.Linear(width, outputs),
        inner=nn.Linear(width, width),
        skip=nn.Linear(3, outputs),
    ).double()


def data_for(model, likelihood="regression"):
    outputs = model(X).detach()
    targets = {"regression": outputs + 1, "classification": outputs.argmin(-1)}[likelihood]
    return batches(10, X, targets)


def assigned(m, h, x):
    outputs = h.new_zeros(len(h), 4)
    outputs[:, ::2], outputs[:, 1::2] = m.a(h[:, 0]), m.b(h[:, 1])
    return outputs


JOINED = {
    "cat": lambda m, h, x: torch.cat([m.a(h[:, 0]), m.b(h[:, 1])], 1),
    "stack": lambda m, h, x: torch.stack([m.a(h[:, 0]), m.b(h[:, 1])], 1),
    "assignment": assigned,
    "at two depths": lambda m, h, x: torch.cat([m.a(h[:, 0]), m.b(m.inner(h[:, 1]).tanh())], 1),
    "where by row": lambda m, h, x: torch.where(x[:, 0, :1] > 0, m.a(h[:, 0]), m.b(h[:, 0])),
    "one is positive": lambda m, h, x: torch.cat([m.a(h[:, 0]), m.b(h[:, 0]).exp()], 1),
}


@pytest.mark.parametrize("name", JOINED)
def test_every_head_is_a_last_layer(name):
    model = network(JOINED[name])
    laplace = fit(model, data_for(model), structure="full")
    assert set(laplace.structures) == set(parameters_of(model, "a", "b"))
    assert_exact(laplace, model, X, NEW, parameters_of(model, "a", "b"))


@pytest.mark.parametrize("name", ["cat", "stack", "assignment", "at two depths"])
def test_separate_heads_of_a_regression_are_exact_by_default(name):
    model = network(JOINED[name])
    assert_exact(fit(model, data_for(model)), model, X, NEW, parameters_of(model, "a", "b"))


def test_a_head_that_feeds_another_is_last_for_its_own_outputs():
    def chained(m, h, x):
        first = m.inner(h[:, 0])
        return torch.cat([first, m.a(first.tanh())], 1)

    model = network(chained)
    laplace = fit(model, data_for(model), structure="full")
    assert_exact(laplace, model, X, NEW, parameters_of(model, "a", "inner"))


def dueling(m, h, x):
    advantage = m.a(h[:, 0])
    return m.b(h[:, 0])[:, :1] + advantage - advantage.mean(1, keepdim=True)


SHARED = {
    "two calls": (lambda m, h, x: m.a(h[:, 0]) - m.a(h[:, 1]), ["a"]),
    "a pair in one call": (lambda m, h, x: m.a(h[:, :2]).diff(dim=1)[:, 0], ["a"]),
    "mean": (lambda m, h, x: m.a(h).mean(1), ["a"]),
    "maximum": (lambda m, h, x: m.a(h).amax(1), ["a"]),
    "weighted sum": (lambda m, h, x: (x[..., :1].softmax(1) * m.a(h)).sum(1), ["a"]),
    "summed heads": (lambda m, h, x: m.a(h[:, 0]) + m.b(h[:, 1]), ["a", "b"]),
    "wide and deep": (lambda m, h, x: m.a(h[:, 0]) + m.skip(x[:, 0]), ["a", "skip"]),
    "dueling": (dueling, ["a", "b"]),
}


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
@pytest.mark.parametrize("name", SHARED)
def test_small_shared_or_summed_heads_are_exact_by_default(name, likelihood):
    head, layers = SHARED[name]
    model = network(head)
    laplace = fit(model, data_for(model, likelihood), likelihood)
    assert_exact(laplace, model, X, NEW, parameters_of(model, *layers), likelihood=likelihood)


def test_a_pooled_convolution_is_exact_by_default():
    torch.manual_seed(0)
    layers = nn.Conv1d(3, 4, 1), nn.Tanh(), nn.Conv1d(4, 2, 2), nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(*layers, nn.Flatten()).double()
    assert_exact(fit(model, data_for(model)), model, X, NEW, parameters_of(model, "2"))


def plain(m, h, x):
    return m.a(h[:, 0])


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
    ],
    ids=["weight_norm", "spectral_norm", "positive"],
)
def test_a_parametrised_head_keeps_its_bias_and_is_exact_by_default(wrap):
    model = network(plain)
    wrap(model.a)
    laplace = fit(model.eval(), data_for(model))
    assert set(laplace.structures) == set(parameters_of(model, "a"))
    assert_exact(laplace, model, X, NEW, parameters_of(model, "a"))


def test_a_large_shared_head_is_corrected():
    model = network(SHARED["mean"][0], width=1500, outputs=12)
    assert fit(model, data_for(model)).structures == {"a.weight": "ekfac", "a.bias": "ekfac"}


@pytest.mark.parametrize("name", ["two calls", "mean"])
def test_kron_stays_kron_when_it_is_asked_for(name):
    model = network(SHARED[name][0])
    assert fit(model, data_for(model), structure="kron").structures["a.weight"] == "kron"


@pytest.mark.parametrize(
    "head",
    [plain, lambda m, h, x: m.a(h.mean(1)), lambda m, h, x: m.a(h)],
    ids=["one position", "pooled before it", "an output at each position"],
)
def test_a_plain_head_stays_kron(head):
    model = network(head)
    laplace = fit(model, data_for(model))
    assert laplace.structures == {"a.weight": "kron", "a.bias": "kron"}
    assert_exact(laplace, model, X, NEW, parameters_of(model, "a"))


def test_an_update_of_a_shared_head_stays_exact():
    model = network(SHARED["two calls"][0])
    first, *rest = data_for(model)
    assert_exact(fit(model, [first]).update(rest), model, X, NEW, parameters_of(model, "a"))


@pytest.mark.parametrize("name", ["cat", "two calls", "mean", "summed heads"])
def test_heads_are_exact_by_default_in_jax(jax, name):
    jnp = jax.numpy
    head, layers = SHARED.get(name) or (JOINED[name], ["a", "b"])
    twin = network(head)
    params = {
        key: {"w": jnp.asarray(layer.weight.detach().T), "b": jnp.asarray(layer.bias.detach())}
        for key, layer in twin.named_children()
    }

    def apply(p, x):
        def dense(key, h):
            return h @ p[key]["w"] + p[key]["b"]

        h = jnp.tanh(dense("trunk", x))
        return {
            "cat": lambda: jnp.concatenate([dense("a", h[:, 0]), dense("b", h[:, 1])], 1),
            "two calls": lambda: dense("a", h[:, 0]) - dense("a", h[:, 1]),
            "mean": lambda: dense("a", h).mean(1),
            "summed heads": lambda: dense("a", h[:, 0]) + dense("b", h[:, 1]),
        }[name]()

    laplace = fit_jax(apply, params, [(X.numpy(), twin(X).detach().numpy())])
    wanted = exact_covariance(twin, X, NEW, parameters_of(twin, *layers)).diagonal()
    close(np.ravel(laplace.predict(NEW.numpy()).variance), wanted)
