"""One prediction for all rows of a loader."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import bnn_adapters.jax
import bnncore
from bnn_adapters.torch import fit_laplace

torch.manual_seed(0)
X, Y, MODEL = torch.randn(23, 4), torch.randint(2, (23,)), torch.nn.Linear(4, 2)
LOADERS = {
    "with targets": lambda: DataLoader(TensorDataset(X, Y), 5),
    "without": lambda: DataLoader(TensorDataset(X), 5),
    "bare": lambda: DataLoader(X, 5),
    "a list": lambda: list(DataLoader(TensorDataset(X, Y), 5)),
    "dicts": lambda: [{"input": x, "labels": y} for x, y in DataLoader(TensorDataset(X, Y), 5)],
    "a generator": lambda: (x.numpy() for x in X.split(11)),
}


@pytest.mark.parametrize("likelihood", ["classification", "heteroscedastic"])
@pytest.mark.parametrize("loader", LOADERS)
def test_it_equals_one_batch(loader, likelihood):
    laplace = fit_laplace(MODEL, [(X, Y)], likelihood=likelihood)
    for options in {}, {"weight_samples": 3, "rng": 0}:
        found, wanted = (laplace.predict(own, **options) for own in (LOADERS[loader](), X))
        assert torch.allclose(found.log_prob(Y), wanted.log_prob(Y), atol=1e-5)


def test_jax_takes_unpack_and_a_loader():
    params, batches = (
        {"w": np.eye(4)[:, :2]},
        [{"a": x.numpy(), "b": y.numpy()} for x, y in LOADERS["a list"]()[:2]],
    )
    laplace = bnn_adapters.jax.fit_laplace(
        lambda p, x: x @ p["w"],
        params,
        batches,
        likelihood="classification",
        unpack=lambda b: (b["a"], b["b"]),
    )
    np.testing.assert_allclose(
        laplace.predict(batches).probs, laplace.predict(X[:10].numpy()).probs
    )


def test_earlier_batches_are_not_held():
    laplace, seen = fit_laplace(MODEL, [(X, Y)], likelihood="classification"), []

    def batches():
        for _ in range(6):
            assert sum(own() is not None for own in seen) <= 1
            seen.append(weakref.ref(x := torch.randn(5, 4)))
            yield x

    assert laplace.predict(batches()).probs.shape == (30, 2)


@pytest.mark.parametrize(
    ("batches", "options", "words"),
    [
        ([], {}, "loader is empty"),
        ([X], {"joint": True}, "all rows at once"),
        ([X, X / 0], {}, "batch 1"),
        ([X[None], X[None, :3]], {}, "Pad them"),
    ],
)
def test_mistakes_are_named(batches, options, words):
    with pytest.raises(bnncore.BnnError, match=words):
        fit_laplace(MODEL, [(X, Y)], likelihood="classification").predict(iter(batches), **options)
