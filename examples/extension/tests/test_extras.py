"""The example's extensions pass bnncore's checks, and serve a whole fit by their names."""

import numpy as np
import torch
from bnncore_extras import Bilinear, Gamma, Unitwise
from torch import nn

import bnncore
from bnn_adapters.torch import attach, fit_laplace
from bnn_conformance.extensions import check_layer_rule, check_likelihood, check_structure


def test_the_likelihood():
    def draw(outputs, rng):
        return rng.gamma(3.0, np.exp(outputs) / 3.0)

    rng = np.random.default_rng(0)
    outputs = rng.standard_normal((5, 2))
    check_likelihood(Gamma(3.0), outputs, draw(outputs, rng), draw=draw)


def test_the_structure():
    check_structure(Unitwise())
    check_structure(Unitwise(), like=torch.zeros((), dtype=torch.float64))


def test_the_rule():
    torch.manual_seed(0)
    arguments = (torch.randn(shape).double() for shape in [(5, 3), (5, 4), (2, 3, 4), (2,)])
    check_layer_rule(Bilinear(), nn.functional.bilinear, *arguments)


def test_they_fit_tune_predict_save_and_load(tmp_path):
    torch.manual_seed(0)
    model, x = (
        nn.Bilinear(3, 4, 2).double(),
        (torch.randn(40, 3).double(), torch.randn(40, 4).double()),
    )
    batches = [(x, torch.distributions.Gamma(2.0, 2.0 / model(*x).detach().exp()).sample())]
    laplace = fit_laplace(model, batches, likelihood="gamma", structure="unitwise").tune()
    assert laplace.structures == {"weight": "unitwise", "bias": "unitwise"}

    # Each output has its own weights and the curvature 2, so this structure is exact here.
    features = nn.functional.pad((x[0][:, :, None] * x[1][:, None, :]).flatten(1), (0, 1), value=1)
    precision = 2 * features.T @ features + laplace.prior_precision * torch.eye(13)
    wanted = (features @ precision.inverse() * features).sum(1, keepdim=True).expand(-1, 2)
    bnncore.save(tmp_path / "posterior", laplace)
    loaded = attach(bnncore.load(tmp_path / "posterior"), model)
    for own in (laplace, loaded):
        torch.testing.assert_close(own.predict(x).variance, wanted)
    assert loaded.tune(validation=batches).prior_precision > 0
