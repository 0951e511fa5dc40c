"""Outputs whose classes are not on the last axis, and the metrics on positions."""

import numpy as np
import pytest
import torch
from positions import (
    assert_fits,
    covariance,
    pixels,
    seeded,
)
from sklearn import metrics as scikit
from torch.nn import functional
from torch.testing import assert_close
from torch_models import backward_passes
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_adapters.torch import attach, make_bayesian, predict_monte_carlo
from bnncore import InvalidValueError, ShapeError, metrics

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")
SUBSETS = pytest.mark.parametrize("subset", ["last_layer", "all"])


def images(height=2, width=4):
    torch.manual_seed(2)
    return torch.randn(2, 2, height, width).double(), torch.randint(3, (2, height, width))


def fit(model, batch, likelihood="classification", subset="all", **options):
    options = {"structure": "full", "class_axis": 1} | options
    return fit_laplace(model, [batch], likelihood=likelihood, subset=subset, **options)


class ChannelsLast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).movedim(1, -1)


@SUBSETS
@pytest.mark.parametrize("size", [(2, 4), (3, 3)])
def test_a_segmentation_has_the_curvature_of_its_loss_and_keeps_its_layout(subset, size, tmp_path):
    model, (x, labels) = seeded(pixels), images(*size)
    labels[0, 0, :2] = 255
    laplace = fit(model, (x, labels), subset=subset, ignore_index=255)
    loss = torch.nn.CrossEntropyLoss(ignore_index=255, reduction="sum")
    assert_fits(laplace, model, x, lambda logits: loss(logits, labels))
    bnncore.save(tmp_path / "posterior", laplace)
    laplace = attach(bnncore.load(tmp_path / "posterior"), model)

    values, joint = covariance(laplace, model, x)
    prediction = laplace.predict(x)
    assert_close(prediction.mean, values)
    assert_close(prediction.variance.flatten(), joint.diagonal())
    assert_close(laplace.predict(x, joint=True).covariance, joint)
    assert_close(prediction.probs.sum(1), torch.ones(2, *size).double())
    assert_close(prediction.entropy, torch.special.entr(prediction.probs).sum(1))
    wanted = functional.nll_loss(prediction.log_probs, labels, ignore_index=255)
    assert_close(metrics.log_loss(prediction, labels, per_position=True), wanted)
    options = {"class_axis": -3, "ignore_index": 255, "per_position": True}
    assert_close(metrics.log_loss(prediction.probs, labels[:, None], **options), wanted)
    drawn = laplace.predict(x, weight_samples=3000, rng=0)
    assert_close(drawn.variance, prediction.variance, rtol=0.15, atol=0)
    assert laplace.sample_functions(5, rng=0)(x).shape == (5, 2, 3, *size)


@SUBSETS
@pytest.mark.parametrize(
    ("likelihood", "outputs", "options"),
    [
        ("classification", 3, {}),
        ("binary", 1, {}),
        ("binary", 3, {}),
        ("regression", 3, {"noise_variance": [0.5, 1.0, 2.0]}),
        ("poisson", 3, {}),
        ("heteroscedastic", 2, {}),
    ],
)
def test_every_likelihood_gives_what_it_does_with_the_channels_last(
    likelihood, outputs, options, subset
):
    model, (x, y) = seeded(pixels, outputs), images()
    own_targets = likelihood not in ("classification", "heteroscedastic")
    y = torch.randint(2, (2, outputs, 2, 4)) if own_targets else y
    last_y, weight = y.movedim(1, -1) if own_targets else y, torch.rand(2, 2, 4)
    options = options | {"structure": "diag", "subset": subset}
    first = fit(model, (x, y, weight), likelihood, **options)
    last = fit(ChannelsLast(model), (x, last_y, weight), likelihood, class_axis=3, **options)
    assert_close(first.log_marginal_likelihood(), last.log_marginal_likelihood())
    pairs = (first, y), (last, last_y)
    assert_close(*(own.tune(validation=[(x, t, weight)]).prior_precision for own, t in pairs))
    one, other = first.predict(x), last.predict(x)
    assert_close(one.variance, other.variance.movedim(-1, 1))
    assert_close(one.log_prob(y), other.log_prob(last_y))
    means = other.target_mean
    assert_close(one.target_mean, means.movedim(-1, 1) if means.ndim == 4 else means)


def test_weight_draws_keep_the_correlation_of_paired_outputs():
    model, (x, y) = seeded(pixels, 2), images()
    laplace = fit(model, (x, y), "heteroscedastic")
    drawn = laplace.predict(x, weight_samples=6000, rng=0).member_covariances
    exact = laplace.predict(x).member_covariances
    assert_close(drawn, exact, rtol=0, atol=0.06 * exact.max())


def test_a_last_convolution_needs_no_backward_pass(monkeypatch):
    model, batch = seeded(pixels), images(16, 16)
    calls = backward_passes(monkeypatch)
    laplace = fit(model, batch, subset="last_layer", structure="kron")
    assert laplace.predict(batch[0]).variance.shape == (2, 3, 16, 16)
    assert len(calls) == 1  # it checks the gradient on a few rows


def test_targets_that_fit_another_axis_say_so():
    model, (x, labels) = seeded(pixels), images()
    shares = torch.rand(2, 3, 2, 4).softmax(1)
    for targets in labels, shares:
        with pytest.raises((ShapeError, InvalidValueError), match="pass class_axis=1"):
            fit(model, (x, targets), class_axis=-1)
    with pytest.raises(ShapeError, match="pass class_axis=1"):
        fit(seeded(pixels, 1), (x, labels % 2), "binary", class_axis=-1)
    with pytest.raises(InvalidValueError, match="as class_axis"):
        metrics.log_loss(shares, labels)


@SUBSETS
def test_sizes_that_agree_by_chance_are_never_taken_in_silence(subset):
    model, batch = seeded(pixels), images(3, 3)
    for own in model, ChannelsLast(model):
        with pytest.raises(ShapeError, match="class_axis=1 or class_axis=-1"):
            fit(own, batch, subset=subset, class_axis=None)
    first = fit(model, batch, subset=subset)
    last = fit(ChannelsLast(model), batch, subset=subset, class_axis=-1)
    assert_close(first.covariance(), last.covariance())


def test_monte_carlo_passes_take_a_class_axis():
    model, (x, labels) = make_bayesian(seeded(pixels), "all_parameters"), images()
    options = {"rng": 0, "samples": 3, "likelihood": "classification"}
    first = predict_monte_carlo(model, x, class_axis=1, **options)
    last = predict_monte_carlo(ChannelsLast(model), x, **options)
    assert_close(first.probs, last.probs.movedim(-1, 1))
    assert_close(metrics.brier_score(first, labels), metrics.brier_score(last, labels))
    assert_close(*(metrics.entropy_parts(own, per_position=True) for own in (first, last)))


def test_the_metrics_on_positions_are_scikit_learns_on_the_labelled_ones():
    rng = np.random.default_rng(0)
    probs, weight = rng.dirichlet(np.ones(3), (4, 6)), rng.uniform(0.1, 2, (4, 6))
    labels, by_class = (
        np.where(rng.random((4, 6)) < 0.3, -100, rng.integers(3, size=(4, 6))),
        [1, 2, 5],
    )
    kept = labels >= 0
    flat = labels[kept], probs[kept]
    total = weight[kept] * np.take(by_class, labels[kept])
    options = {"sample_weight": weight, "class_weight": by_class}
    found = metrics.log_loss(probs, labels, per_position=True, **options)
    assert found == pytest.approx(scikit.log_loss(*flat, sample_weight=total))
    found = metrics.brier_score(probs, labels, per_position=True, **options)
    assert found == pytest.approx(scikit.brier_score_loss(*flat, sample_weight=total))
    right = probs[kept].argmax(1) == labels[kept]
    gap = abs(np.average(probs[kept].max(1) - right, weights=total))
    assert metrics.calibration_error(probs, labels, bins=1, **options) == pytest.approx(gap)
    assert metrics.reliability(probs, labels).count.sum() == kept.sum()
    by_row = scikit.log_loss(*flat, normalize=False) / 4
    assert metrics.log_loss(probs, labels) == pytest.approx(by_row)


def test_ignored_rows_and_impossible_padding_leave_the_metrics_alone():
    assert metrics.log_loss([[0.5, 0.5], [0.0, 1.0]], [0, -100]) == pytest.approx(np.log(2))
    with pytest.raises(InvalidValueError, match="all are ignored"):
        metrics.log_loss([[0.5, 0.5]], [-100])


def test_a_regressions_metrics_take_weights():
    prediction = bnncore.Prediction(np.zeros((2, 2)), np.ones((2, 2)), np.zeros(()))
    y, weight = np.array([[0.0, 9.0], [9.0, 9.0]]), [[3, 1], [0, 0]]
    assert metrics.interval_coverage(prediction, y, sample_weight=weight) == 0.75
    scores = prediction.crps(y)
    assert metrics.crps(prediction, y, sample_weight=weight) == pytest.approx(
        np.average(scores, weights=weight)
    )
    assert metrics.log_loss(prediction, y, sample_weight=[1, 0]) == -prediction.log_prob(y)[0]
