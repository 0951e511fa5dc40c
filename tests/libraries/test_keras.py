"""One network has the same variances in Keras on both backends, in Flax and in torch."""

import importlib.util
import os
import subprocess
import sys

import flax.linen
import jax
import numpy as np
import pytest
import torch
from torch import nn

import bnn_adapters.jax
import bnn_adapters.torch

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="Keras is missing")
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 6, 6, 2)), RNG.integers(3, size=20)
WEIGHTS = [0.4 * RNG.normal(size=shape) for shape in [(2, 3, 2, 4), 4, (4, 3), 3]]
SETTINGS = {"likelihood": "classification", "subset": "all", "prior_precision": 1.0}
# Keras reads its backend once, on import, so each runs in a process of its own.
SCRIPT = f"""
import keras, numpy as np, bnncore
from keras import layers

x, y, *weights = np.load("given.npz").values()
model = keras.Sequential([
    keras.Input((6, 6, 2)), layers.Conv2D(4, (2, 3), activation="tanh"), layers.Dropout(0.5),
    layers.GlobalAveragePooling2D(), layers.Dense(3),
])
model.set_weights(weights)
model.save("model.keras")
if keras.backend.backend() == "torch":
    from bnn_adapters.torch import attach, fit_laplace
    parts = lambda model: [model]
else:
    from bnn_adapters.jax import attach, fit_laplace
    def parts(model):
        state = [own.value for own in model.non_trainable_variables]
        apply = lambda params, x: model.stateless_call(params, state, x)[0]
        return apply, [own.value for own in model.trainable_variables]

x = x.astype("float32")
laplace = fit_laplace(*parts(model), [(x, y)], **{SETTINGS})
assert set(laplace.structures.values()) == {{"kron"}}
bnncore.save("posterior", laplace)
loaded = bnncore.load("posterior", backend=keras.backend.backend())
again = attach(loaded, *parts(keras.saving.load_model("model.keras")))
np.save("found", [np.asarray(own.predict(x).variance) for own in (laplace, again)])
"""


class Mean(nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


@pytest.fixture(scope="module")
def in_torch():
    model = nn.Sequential(nn.Conv2d(2, 4, (2, 3)), nn.Tanh(), Mean(), nn.Linear(4, 3)).double()
    for own, value in zip(model.parameters(), WEIGHTS, strict=True):
        own.data = torch.tensor(value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T)
    x = X.transpose(0, 3, 1, 2)
    return bnn_adapters.torch.fit_laplace(model, [(x, Y)], **SETTINGS).predict(x).variance.numpy()


def test_flax_agrees_with_torch(in_torch):
    layers = [flax.linen.Conv(4, (2, 3), padding="VALID"), jax.nn.tanh, lambda x: x.mean((1, 2))]
    model = flax.linen.Sequential([*layers, flax.linen.Dense(3)])
    kernel, bias, head, offset = WEIGHTS
    own = {
        "layers_0": {"kernel": kernel, "bias": bias},
        "layers_3": {"kernel": head, "bias": offset},
    }
    laplace = bnn_adapters.jax.fit_laplace(model.apply, {"params": own}, [(X, Y)], **SETTINGS)
    np.testing.assert_allclose(laplace.predict(X).variance, in_torch, 1e-6)


@pytest.mark.parametrize("backend", ["torch", pytest.param("jax", marks=pytest.mark.long)])
def test_keras_agrees_with_torch_also_after_a_reload(backend, in_torch, tmp_path):
    np.savez(tmp_path / "given.npz", X, Y, *WEIGHTS)
    settings = {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=os.environ | settings, check=True
    )
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), [in_torch] * 2, 1e-6)
