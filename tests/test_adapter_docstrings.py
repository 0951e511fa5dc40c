"""The examples in the docstrings of the adapters run, and print what they show."""

import doctest
import importlib

import pytest


@pytest.mark.parametrize(
    "name",
    [
        "torch.layers.conversion",
        "torch.layers.convolutions",
        "jax.layers.convolutions",
        "torch.laplace",
        "torch.layers.variational",
        "torch.layers.models",
        "torch.layers.pbp",
        "jax.laplace",
        "jax.layers.variational",
        "sklearn.classifier",
        "sklearn.regressor",
    ],
)
def test_examples(name):
    result = doctest.testmod(importlib.import_module(f"bnn_adapters.{name}"))
    assert result.attempted and not result.failed
