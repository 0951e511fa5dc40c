"""A batch's arrays are freed when it is done, and do not wait for a garbage collection."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from unit_level import fit_torch

import bnncore

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((7, 2, 5)), RNG.standard_normal((7, 3))
OPTIONS = {"likelihood": "regression", "subset": "all"}


@pytest.fixture(autouse=True)
def _without_collection():
    gc.disable()
    yield
    gc.enable()


def in_torch(request):
    head = nn.utils.parametrizations.weight_norm(nn.Linear(12, 3))
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), head).double()

    def live():
        return sum(type(x) is torch.Tensor and x.shape[:1] == (len(X),) for x in gc.get_objects())

    return lambda *given, **options: fit_torch(model, *given, **options), live


def in_jax(request):
    from unit_level import fit_jax as fit_laplace

    jax = request.getfixturevalue("jax")
    params = {"w": RNG.standard_normal((10, 4)), "o": RNG.standard_normal((4, 3))}

    def apply(p, x):
        return jax.numpy.tanh(x.reshape(-1, 10) @ p["w"]) @ p["o"]

    def live():
        return sum(x.shape[:1] == (len(X),) for x in jax.live_arrays())

    return lambda *given, **options: fit_laplace(apply, params, *given, **options), live


@pytest.mark.parametrize("structure", ["kron", "diag"])
@pytest.mark.parametrize("framework", [in_torch, in_jax])
def test_fits_and_predictions_keep_no_earlier_batch(request, framework, structure):
    (fit, live), counts = framework(request), []

    def batches():
        for index in range(8):
            counts.extend([live()] if index in (3, 7) else [])
            yield X + index, Y

    before = live()
    laplace = fit(batches(), structure=structure, **OPTIONS)
    assert before < counts[0] == counts[1]
    laplace.predict(X)
    before = live()
    for shift in range(3):
        laplace.predict(X + shift)
    assert live() == before


def test_saving_keeps_no_array(tmp_path):
    posterior = bnncore.LaplaceApproximation.fit(X[0, 0], X[:, 0], Y[:, 0])
    bnncore.save(tmp_path / "file", posterior)
    factor = weakref.ref(posterior.factors[0].lower)
    del posterior
    assert factor() is None
