"""Warnings and progress bars: when they appear, and what they say."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import bnn_adapters.torch as bnn
import bnncore

pytestmark = pytest.mark.filterwarnings("error::bnncore.errors.BnnWarning")
JACOBIAN, OUTPUTS = np.arange(12.0).reshape(2, 2, 3), np.zeros((2, 2))


def test_a_noise_vector_with_two_meanings_is_refused():
    posterior = bnncore.LaplaceApproximation.fit(np.ones(3), JACOBIAN, OUTPUTS)
    x = torch.ones(2, 3)
    laplace = bnn.fit_laplace(nn.Linear(3, 2), [(x, x[:, :2])], likelihood="regression")
    layer = bnn.BayesianLinear(3, 2)
    for predict in (
        lambda noise: posterior.predict(JACOBIAN, OUTPUTS, noise_variance=noise),
        lambda noise: bnncore.Prediction.from_draws(np.ones((3, 2, 2)), noise),
        lambda noise: laplace.predict(x, noise_variance=torch.tensor(noise)),
        lambda noise: bnn.predict_monte_carlo(layer, x, noise_variance=torch.tensor(noise)),
    ):
        with pytest.raises(bnncore.ShapeError, match=r"noise_variance.*\(n, 1\).*\(1, c\)"):
            predict([1.0, 4.0])
        for prediction, wanted in (
            (predict([[1.0, 4.0]]), [[1, 4], [1, 4]]),
            (predict([[1.0], [4.0]]), [[1, 1], [4, 4]]),
        ):
            assert np.broadcast_to(prediction.noise_variance, (2, 2)).tolist() == wanted


def test_a_fitted_noise_has_one_meaning():
    posterior = bnncore.LaplaceApproximation.fit(
        np.ones(3), JACOBIAN, OUTPUTS, noise_variance=[1, 4]
    )
    assert posterior.predict(JACOBIAN, OUTPUTS).noise_variance.tolist() == [1, 4]
    own = bnncore.likelihoods.Gaussian(torch.tensor([1.0, 4.0]))
    drawn = bnn.predict_monte_carlo(bnn.BayesianLinear(3, 2), torch.ones(2, 3), likelihood=own)
    assert drawn.noise_variance.expand(2, 2).tolist() == [[1, 4], [1, 4]]


@pytest.mark.parametrize(
    ("terminal", "variable", "progress", "shown"),
    [
        (True, "", True, True),
        (True, "", False, False),
        (True, "1", True, False),
        (False, "", True, False),
    ],
)
def test_progress_bars_are_for_terminals(monkeypatch, terminal, variable, progress, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("bnncore.backend.progress.DELAY", 0)
    monkeypatch.setenv("TQDM_DISABLE", variable)
    bnncore.LaplaceRegressor(2, members=1, steps=2).fit([1, 2], [1, 2], progress=progress)
    assert bool(stream.getvalue()) == shown
