"""A posterior belongs to one function. The same weights under another one are refused."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from at_defaults import close, fit, fit_jax, randn
from language_models import hugging_face, tokens
from positions import seeded
from torch import nn

import bnn_adapters.jax
import bnncore
from bnn_adapters.torch import attach
from bnncore import InvalidValueError

X, Y = randn(12, 3), randn(12, 2, seed=1)
GAIN = 1.0


def reloaded(laplace, folder):
    bnncore.save(folder / "posterior", laplace)
    return bnncore.load(folder / "posterior")


def network(middle):
    return seeded(lambda: nn.Sequential(nn.Linear(3, 4), middle, nn.Linear(4, 2)))


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize(
    ("fitted", "other"),
    [
        (nn.GELU(), nn.SiLU()),
        (nn.LeakyReLU(0.01), nn.LeakyReLU(0.2)),
        (nn.LayerNorm(4), nn.LayerNorm(4, eps=0.1)),
        (nn.GroupNorm(1, 4), nn.GroupNorm(2, 4)),
    ],
    ids=["activation", "slope", "epsilon", "groups"],
)
def test_attach_refuses_the_same_weights_under_another_function(fitted, other, subset, tmp_path):
    laplace = fit(network(fitted), [(X, Y)], subset=subset)
    saved = reloaded(laplace, tmp_path)
    close(attach(saved, network(fitted)).predict(X).variance, laplace.predict(X).variance)
    with pytest.raises(InvalidValueError):
        attach(saved, network(other)).predict(X)


@pytest.mark.parametrize(("scale", "other"), [(10, nn.ReLU6()), (1000, nn.Hardtanh(0, 500))])
def test_attach_refuses_a_function_that_differs_only_at_the_size_of_the_data(
    scale, other, tmp_path
):
    saved = reloaded(fit(network(nn.ReLU()), [(scale * X, Y)]), tmp_path)
    assert not torch.allclose(network(other)(scale * X), network(nn.ReLU())(scale * X))
    with pytest.raises(InvalidValueError, match="its outputs are not"):
        attach(saved, network(other))


def test_attach_allows_for_rounding_where_a_large_column_stands_beside_a_wave(tmp_path):
    class Wave(nn.Module):
        def __init__(self, rounding):
            super().__init__()
            self.gain, self.head = 1 + rounding, seeded(lambda: nn.Linear(2, 2)).float()

        def forward(self, x):
            return self.head(torch.stack([x[:, 0] / 1e6, (self.gain * x[:, 1]).sin()], 1))

    x = X.float() * torch.tensor([1e6, 1, 1])
    laplace = fit(Wave(0), [(x, Y.float())])
    again = attach(reloaded(laplace, tmp_path), Wave(2.0**-22))
    torch.testing.assert_close(again.predict(x).mean, laplace.predict(x).mean)


def test_attach_takes_the_same_function_however_it_is_written(tmp_path):
    class ByHand(nn.Module):
        def forward(self, x):
            return x / (1 + (-x).exp())

    laplace = fit(network(nn.SiLU()), [(X, Y)])
    again = attach(reloaded(laplace, tmp_path), network(ByHand()))
    close(again.predict(X).variance, laplace.predict(X).variance)


def test_attach_refuses_a_language_model_with_another_configuration(tmp_path):
    ids, other = tokens(), hugging_face("gpt2")
    laplace = fit(hugging_face("gpt2"), [{"input_ids": ids, "labels": ids}], "classification")
    saved = reloaded(laplace, tmp_path)
    close(attach(saved, other).predict(ids).variance, laplace.predict(ids).variance)
    other.transformer.h[0].mlp.act = nn.Tanh()
    with pytest.raises(InvalidValueError):
        attach(saved, other).predict(ids)


def in_jax(jax, activation):
    params = {"a": jax.numpy.asarray(randn(3, 4)), "b": jax.numpy.asarray(randn(4, 2))}
    return (lambda p, x: activation(x @ p["a"]) @ p["b"]), params


def test_attach_refuses_the_same_weights_under_another_function_in_jax(jax, tmp_path):
    x = X.numpy()
    laplace = fit_jax(*in_jax(jax, jax.nn.gelu), [(x, Y.numpy())])
    saved = reloaded(laplace, tmp_path)
    again = bnn_adapters.jax.attach(saved, *in_jax(jax, jax.nn.gelu))
    close(again.predict(x).variance, laplace.predict(x).variance)
    with pytest.raises(InvalidValueError):
        bnn_adapters.jax.attach(saved, *in_jax(jax, jax.nn.silu)).predict(x)


@pytest.mark.parametrize("kind", ["numbers", "tokens", "JAX"])
def test_a_file_holds_no_training_row(kind, tmp_path, request):
    if kind == "tokens":
        x, types = tokens(rows=12, length=6, words=200), ["<i8", "<i4", "u1", "<f4", "<f8"]
        layers = nn.Embedding(200, 2), nn.Flatten(), nn.Linear(12, 2)
        laplace = fit(nn.Sequential(*layers).double(), [(x, Y)])
    else:
        x, types = randn(12, 3, seed=5), ["<f8", "<f4", "<f2"]
        if kind == "JAX":
            jax = request.getfixturevalue("jax")
            laplace = fit_jax(*in_jax(jax, jax.nn.gelu), [(x.numpy(), Y.numpy())])
        else:
            laplace = fit(network(nn.Tanh()), [(x, Y)])
    bnncore.save(tmp_path / "posterior", laplace)
    content = (tmp_path / "posterior").read_bytes()
    for row in x.numpy():
        assert not any(row.astype(dtype).tobytes() in content for dtype in types)
        assert ",".join(map(str, row.tolist())).encode() not in content.replace(b" ", b"")


class Configured(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(3, 4), nn.Linear(4, 2)
        self.config = SimpleNamespace(inner=SimpleNamespace(gain=1.0), name="first")
        self.options, self.gains, self.array = {"gain": 1.0}, [1.0], np.ones(1)

    def forward(self, x):
        gain = self.config.inner.gain * self.options["gain"] * self.gains[0] * float(self.array[0])
        return self.head((gain * self.gain * GAIN * self.trunk(x)).tanh())


CHANGES = {
    "config object": lambda model, patch: patch.setattr(model.config.inner, "gain", 1.1),
    "dict": lambda model, patch: model.options.update(gain=1.1),
    "list": lambda model, patch: model.gains.insert(0, 1.1),
    "NumPy array": lambda model, patch: model.array.fill(1.1),
    "class attribute": lambda model, patch: patch.setattr(Configured, "gain", 1.1),
    "global": lambda model, patch: patch.setitem(globals(), "GAIN", 1.1),
    "attribute": lambda model, patch: patch.setattr(model, "gain", 1.1),
    "new hook": lambda model, patch: model.trunk.register_forward_hook(lambda m, x, y: 1.1 * y),
}


@pytest.mark.parametrize("call", ["predict", "save", "attached predict"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_setting_is_refused(change, call, monkeypatch, tmp_path):
    model = seeded(Configured)
    laplace = fit(model, [(X, Y)])
    if call == "attached predict":
        laplace = attach(reloaded(laplace, tmp_path), model)
    laplace.predict(X)
    CHANGES[change](model, monkeypatch)
    with pytest.raises(InvalidValueError, match="changed"):
        reloaded(laplace, tmp_path) if call == "save" else laplace.predict(X)


def test_a_setting_that_the_function_ignores_may_change():
    model = seeded(Configured)
    laplace = fit(model, [(X, Y)])
    wanted = laplace.predict(X).variance
    model.config.name, model.options["epoch"], model.note = "second", 3, "fitted"
    close(laplace.predict(X).variance, wanted)


@pytest.mark.parametrize("call", ["predict", "save"])
def test_a_changed_setting_is_refused_in_jax(jax, call, tmp_path):
    options = {"gain": 1.0}
    model = in_jax(jax, lambda h: jax.numpy.tanh(options["gain"] * h))
    laplace = fit_jax(*model, [(X.numpy(), Y.numpy())])
    options["gain"] = 1.1
    with pytest.raises(InvalidValueError, match="changed"):
        reloaded(laplace, tmp_path) if call == "save" else laplace.predict(X[:5].numpy())


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_cast_of_a_language_model_is_no_false_alarm(kind, tmp_path):
    model, ids = hugging_face(kind).float(), tokens(length=55)
    laplace = fit(model, [{"input_ids": ids, "labels": ids}], "classification")
    wanted = laplace.predict(ids).variance
    model.double()
    laplace = bnncore.convert(laplace, dtype="float64")
    close(laplace.predict(ids).mean, model(ids).logits)
    close(attach(reloaded(laplace, tmp_path), model).predict(ids).variance, wanted, 1e-3)


def test_a_cast_is_no_false_alarm_where_float32_rounds_the_outputs_coarsely():
    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", torch.logspace(0, 4, 4), persistent=False)

        def forward(self, x):
            return (x * self.frequencies).sin()

    model = network(Waves()).float()
    laplace = fit(model, [(X.float(), Y.float())])
    model.double()
    laplace = bnncore.convert(laplace, dtype="float64")
    close(laplace.predict(X).mean, model(X))


@pytest.mark.filterwarnings("error")
def test_a_model_of_positive_inputs_is_saved_and_known_again(tmp_path):
    def logged(scale):
        model = network(nn.Tanh())
        model.register_forward_pre_hook(lambda _, x: scale * x[0].log())
        return model

    saved = reloaded(fit(logged(1), [(X.exp(), Y)]), tmp_path)
    close(attach(saved, logged(1)).predict(X.exp()).mean, logged(1)(X.exp()))
    with pytest.raises(InvalidValueError, match="its outputs are not"):
        attach(saved, logged(2))
