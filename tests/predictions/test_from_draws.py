"""Predictions from any draws, and their plots."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import special, stats

import bnncore
from bnn_adapters.matplotlib import plot_calibration, plot_intervals
from bnncore import Prediction

pytestmark = pytest.mark.usefixtures("jax")  # for float64
RNG = np.random.default_rng(0)
F, Y = RNG.normal(size=(4, 50, 2)), RNG.integers(2, size=50)
A, B = F.transpose(2, 0, 1)
CASES = {
    "classification": (F, special.softmax(F, -1)[:, range(50), Y]),
    "binary": (A, stats.bernoulli(special.expit(A)).pmf(Y)),
    "regression": (A, stats.norm(A, 0.5).pdf(Y)),
    "poisson": (A, stats.poisson(np.exp(A)).pmf(Y)),
    "student_t": (A, stats.t(4, A).pdf(Y)),
    "heteroscedastic": (F, stats.norm(A, np.exp(B)).pdf(Y)),
    "negative_binomial": (F, stats.nbinom(np.exp(-B), special.expit(-A - B)).pmf(Y)),
}
arrays = pytest.mark.parametrize("array", [np.asarray, torch.tensor, jnp.asarray])


@arrays
@pytest.mark.parametrize("likelihood", CASES)
def test_a_list_of_members_gives_their_mixture(likelihood, array):
    (draws, densities), noise = CASES[likelihood], 0.25 * (likelihood == "regression")
    found = Prediction.from_draws(list(map(array, draws)), noise, likelihood=likelihood)
    np.testing.assert_allclose(found.log_prob(array(Y)), np.log(densities.mean(0)))


@pytest.mark.parametrize(
    ("draws", "likelihood", "words"),
    [
        (np.where(F > 2, np.nan, F), None, "draws.*finite"),
        (np.where(F > 2, np.nan, F), "classification", "draws.*finite"),
        (special.softmax(F, -1), "classification", "probabilities"),
        ([F[0], F[1, :3]], None, "one shape"),
        (F[:1], None, "at least 2"),
    ],
)
def test_bad_draws_are_named(draws, likelihood, words):
    with pytest.raises(bnncore.BnnError, match=words):
        Prediction.from_draws(draws, likelihood=likelihood)


@pytest.mark.parametrize(
    "array", [np.asarray, lambda x: torch.tensor(x, requires_grad=True), jnp.asarray]
)
def test_the_plots_show_the_right_numbers(array):
    numbers, classes, intervals = Figure().subplots(3)
    gaussian = Prediction(array(A[0]), array(0 * A[0]), array(1.0))
    levels, shares = plot_calibration(gaussian, B[0], label="$^$", ax=numbers).lines[1].get_data()
    np.testing.assert_allclose(
        shares, (abs(B[0] - A[0])[:, None] < stats.norm.isf((1 - levels) / 2)).mean(0)
    )
    probs = special.softmax(F[0], -1)
    prediction = Prediction.from_draws(array(F[:1]), likelihood="classification")
    points = plot_calibration(prediction, Y, bins=1, ax=classes).lines[1].get_xydata()
    np.testing.assert_allclose(points, [[probs.max(1).mean(), (probs.argmax(1) == Y).mean()]])
    outside = plot_intervals(gaussian, B[0], ax=intervals).collections[-1].get_offsets()[:, 1]
    assert set(outside) == set(B[0][abs(B[0] - A[0]) > 1.96])
    numbers.figure.draw_without_rendering()


def test_what_has_no_single_interval_is_refused():
    ax, both = Figure().subplots(), Prediction.from_draws(F)
    with pytest.raises(bnncore.ShapeError, match="output= from 0 to 1"):
        plot_intervals(both, F[0], ax=ax)
    with pytest.raises(bnncore.InvalidValueError, match="plot_calibration"):
        plot_intervals(Prediction.from_draws(F, likelihood="classification"), Y, ax=ax)
    assert not ax.lines
    np.testing.assert_allclose(
        plot_intervals(both, F[0], output=1, ax=ax).lines[0].get_ydata(), np.sort(B.mean(0))
    )


@pytest.mark.parametrize("spread", [0.3, 100.0])  # by a grid, and by pairs
def test_the_crps_of_many_draws(spread):
    draws, y = 5 + spread * RNG.normal(size=(120, 3)), np.array([4.0, 5.0, 90.0])

    def distance(mean, deviation):
        return stats.foldnorm(abs(mean) / deviation, scale=deviation).mean()

    wanted = (
        distance(y - draws, 0.5).mean(0)
        - distance(draws[:, None] - draws, 0.5**0.5).mean((0, 1)) / 2
    )
    found = Prediction.from_draws(draws, 0.25, likelihood="regression").crps(y)
    np.testing.assert_allclose(found, wanted, 1e-12)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("members", "level"), [(10, 0.8), (40, 0.95), (41, 0.95), (4, 0.5)])
def test_an_interval_holds_its_level_where_members_lie_far_apart(array, dtype, members, level):
    means = np.random.default_rng(0).normal(size=(members, 200)).astype(dtype)
    means[0, :50], means[1, 40:60] = 1e8, -1e16  # members that have diverged
    prediction = Prediction.from_draws(array(means), 1e-4, likelihood="regression")
    for end, side in zip(prediction.interval(level), (-1, 1), strict=True):
        end = np.asarray(end)
        near = [np.nextafter(np.nextafter(end, k * np.inf), k * np.inf) for k in (-1, 1)]
        below, above = (stats.norm(means.astype(float), 0.01).cdf(x).mean(0) for x in near)
        chance = (1 + side * level) / 2
        assert (below < chance + 1e-6).all() and (above > chance - 1e-6).all()


def test_amounts_that_are_too_small_to_resolve_stay_inside_the_interval():
    outputs = np.float32([[[0, 3], [0, 4]]])
    lower, upper = Prediction.from_draws(outputs, likelihood="gamma").interval(0.9)
    law = stats.gamma(np.exp([-3, -4]), scale=np.exp([3, 4]))
    assert (law.cdf(lower) <= 0.05).all()
    np.testing.assert_allclose(law.sf(upper), 0.05, 1e-4)


def test_a_quantile_between_members_moves_with_them_and_is_lost_with_one():
    means = torch.tensor(np.random.default_rng(0).normal(size=(40, 200)), requires_grad=True)
    lower, _ = Prediction.from_draws(means, 0.0025, likelihood="regression").interval(0.95)
    (slopes,) = torch.autograd.grad(lower.sum(), means)
    np.testing.assert_allclose(slopes.sum(0), 1, 1e-9)
    draws = np.array([[0.0], [1.0], [np.nan]])
    lost = Prediction.from_draws(draws, 1.0, likelihood="regression", check=False)
    assert np.isnan(lost.interval()).all()
