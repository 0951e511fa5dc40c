"""The manual's count likelihood, the special functions, and the check of predictions."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from bnn_conformance.extensions import check_likelihood
from bnn_conformance.extensions.predictions import check_predictions
from bnncore import InvalidValueError, Prediction, likelihoods
from bnncore.extend import (
    AveragedLikelihood,
    DiagonalRoot,
    incomplete_beta,
    incomplete_gamma,
    log_gamma,
    record,
)

MANUAL = (Path(__file__).parents[2] / "docs/extending.md").read_text()
OUTPUTS = np.array([[1.2], [-0.5], [2.0]])


@pytest.fixture(scope="module")
def zero_inflated():
    blocks, names = re.findall(r"^```python\n(.*?)^```", MANUAL, re.M | re.S), {"__name__": "own"}
    for block in blocks[:3]:
        exec(block, names)
    return names["ZeroInflated"]


def test_its_density_is_what_scipy_gives(zero_inflated):
    y, law = np.array([0.0, 1.0, 9.0]), stats.poisson(np.exp(OUTPUTS[:, 0]))
    wanted = np.log(0.3 * (y == 0) + 0.7 * law.pmf(y))
    np.testing.assert_allclose(zero_inflated().log_prob(OUTPUTS, y[:, None]), wanted)


@pytest.mark.parametrize(
    ("method", "change", "words"),
    [
        ("target_tail", lambda tail: 1 - tail, "target_tail"),
        ("target_tail", lambda tail: tail**1.2, "target_tail"),
        ("target_mean", lambda mean: -mean, "target_tail|target_mean"),
        ("target_mean", lambda mean: 1.2 * mean, "target_mean"),
        ("target_variances", lambda pair: (2 * pair[0], pair[1]), "total_variance"),
    ],
)
def test_wrong_tails_and_moments_fail_the_check(zero_inflated, method, change, words):
    def wrong(self, *arguments):
        return change(getattr(zero_inflated(), method)(*arguments))

    own = record(type("Wrong", (zero_inflated,), {method: wrong, "__module__": __name__}))()
    rng = np.random.default_rng(0)

    def draw(f, rng):
        return rng.poisson(np.exp(f)) * (rng.random(f.shape) > 0.3)

    with pytest.raises(AssertionError, match=words):
        check_likelihood(own, OUTPUTS, draw(OUTPUTS, rng), draw=draw, saves=False)


@pytest.mark.parametrize("y", [-1.0, 0.5])
def test_a_discrete_likelihood_takes_only_counts(zero_inflated, y):
    prediction = Prediction.from_draws(OUTPUTS[None], likelihood=zero_inflated())
    with pytest.raises(InvalidValueError, match="counts"):
        prediction.log_prob(np.full(3, y))


@record
class Power(AveragedLikelihood):
    """Shares whose cdf is ``y^a``. These formulas give nonsense outside the support."""

    support = 0.0, 1.0

    def target_log_prob(self, mean, covariance, y):
        return mean[..., 0] + special.xlogy(np.expm1(mean[..., 0]), y)

    def target_tail(self, mean, covariance, y, side):
        return (side > 0) - side * abs(y) ** np.exp(mean[..., 0])

    def target_mean(self, mean, covariance):
        return special.expit(mean[..., 0])

    def target_variances(self, mean, covariance):
        own = self.target_mean(mean, covariance)
        return own * (1 - own) / (np.exp(mean[..., 0]) + 2), 0 * own

    def fisher_root(self, outputs, targets):
        return DiagonalRoot(np.ones_like(outputs))


def test_a_declared_support_bounds_the_prediction():
    check_predictions(Power(), OUTPUTS)
    prediction = Prediction.from_draws(OUTPUTS[None], likelihood=Power())
    law, y = stats.powerlaw(np.exp(OUTPUTS)), np.array([[-3.0], [0.3], [2.0]])
    np.testing.assert_allclose(prediction.cdf(y), law.cdf(y))
    np.testing.assert_allclose(prediction.interval(0.999), law.interval(0.999), 1e-6, 1e-12)
    x = np.linspace(-3, 2, 500_001)
    wanted = integrate.trapezoid((law.cdf(x) - (x >= y)) ** 2, x)
    np.testing.assert_allclose(prediction.crps(y).ravel(), wanted, atol=2e-5)
    with pytest.raises(InvalidValueError, match='likelihood "Power", y must be from 0 to 1'):
        prediction.log_prob(y)


def test_the_check_asks_for_a_support_that_is_missing():
    class Unlimited(Power):
        support = 0.0, np.inf

    with pytest.raises(AssertionError, match="declare it"):
        check_predictions(Unlimited(), OUTPUTS)


@pytest.mark.parametrize(
    ("likelihood", "width"),
    [
        (likelihoods.NegativeBinomial(), 2),
        (likelihoods.Gamma(), 2),
        (likelihoods.TwoPart(), 3),
        (likelihoods.Bounded(), 2),
    ],
)
def test_the_built_in_predictions_pass_the_check(likelihood, width):
    check_predictions(likelihood, np.array([[0.4, -0.8, -0.5]])[:, :width])


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_the_special_functions(array):
    a, x = (own.ravel() for own in np.meshgrid(np.geomspace(0.05, 3e3, 23), [0.3, 0.97, 1.0, 1.6]))
    np.testing.assert_allclose(log_gamma(array(a)), special.gammaln(a), 1e-13, 1e-13)
    for side, tail in (-1, special.gammainc), (1, special.gammaincc):
        found = incomplete_gamma(array(a), array(a * x), array(side + 0 * a))
        np.testing.assert_allclose(found, tail(a, a * x), 1e-7, 1e-300)
    b, x = a[::-1].copy() + 3 * x, x / 2
    np.testing.assert_allclose(
        incomplete_beta(array(a), array(b), array(x)), special.betainc(a, b, x), 1e-8, 1e-280
    )
