"""The derivatives of predictions, held to finite differences."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import bnncore
from bnncore import Prediction

WIDTHS = {"regression": 1, "student_t": 1, "gamma": 2, "two_part": 3, "bounded": 2}


def leaf(x):
    return torch.tensor(x, dtype=torch.float64, requires_grad=True)


def draws_for(name):
    return leaf(np.random.default_rng(0).normal(0.3, 0.2, (2, 1, WIDTHS[name])))


def mixture(name, draws):
    return Prediction.from_draws(draws, 0.5 * (name == "regression"), likelihood=name)


@pytest.mark.parametrize("name", WIDTHS)
def test_a_quantile_has_two_derivatives(name):
    def quantile(draws):
        return mixture(name, draws).quantile(0.6)

    assert gradcheck(quantile, draws_for(name), eps=1e-4)
    assert gradgradcheck(quantile, draws_for(name), eps=1e-4, atol=1e-4, fast_mode=True)


@pytest.mark.parametrize(
    "result",
    [
        lambda x: mixture("gamma", x * draws_for("gamma")).quantile(0.6),
        lambda x: mixture("gamma", draws_for("gamma")).crps(x),
    ],
)
def test_a_third_derivative_is_marked_as_unknown(result):
    found = [result(x := leaf([0.7]))]
    for _ in range(3):
        found += torch.autograd.grad(found[-1], x, create_graph=True)
    assert [bool(own.isnan()) for own in found] == [False, False, False, True]


@pytest.mark.parametrize("name", ["gamma", "two_part", "bounded"])
def test_the_slope_of_the_crps_in_its_target_is_twice_the_cdf_less_one(name):
    prediction, y = mixture(name, draws_for(name)), leaf([0.7])
    (slope,) = torch.autograd.grad(prediction.crps(y), y)
    torch.testing.assert_close(slope, 2 * prediction.cdf(y).detach() - 1)


@pytest.mark.parametrize("name", ["gamma", "two_part", "bounded"])
def test_the_crps_of_a_target_at_the_end_of_the_support_has_a_gradient(name):
    y = torch.zeros(1, dtype=torch.float64)
    assert gradcheck(lambda x: mixture(name, x).crps(y), draws_for(name), eps=1e-4, atol=1e-4)


@pytest.mark.parametrize("moment", ["target_mean", "total_variance"])
@pytest.mark.parametrize("bound", [0.0, 1.0])
def test_a_clipped_gaussian_is_smooth_where_its_mean_is_on_a_bound(bound, moment):
    assert gradcheck(lambda x: getattr(mixture("bounded", x), moment), leaf([[[bound, 0.0]]]))


def test_a_prediction_outlives_the_buffer_of_its_draws():
    prediction = Prediction.from_draws(buffer := np.zeros((4, 3)), likelihood="poisson")
    buffer += 1
    assert prediction.target_mean.tolist() == [1, 1, 1]


def test_jax_takes_no_slope_that_is_not_asked_for(jax):
    std = jax.numpy.array([1, 1e-14], "float32")
    found = jax.jacfwd(lambda mean: bnncore.gaussian_kl(mean, std, prior_std=std))(0 * std + 1)
    np.testing.assert_allclose(found, [1, 1e28], 1e-6)
    shared = jax.grad(lambda own: bnncore.gaussian_kl(jax.numpy.ones(100), own))(2.0)
    assert shared == pytest.approx(100 * (2 - 1 / 2))


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_the_kls_slopes_hold_in_any_unit(jax, unit):
    def kl(mean, std, prior_mean, prior_std):
        return bnncore.gaussian_kl(mean, std, prior_mean=prior_mean, prior_std=prior_std)

    found = jax.grad(kl, range(4))(*(jax.numpy.full(1, unit * k, "float32") for k in (2, 3, 1, 1)))
    np.testing.assert_allclose(np.ravel(found) * unit, [1, 3 - 1 / 3, -1, -9], 1e-5)


def test_a_prediction_outlives_the_buffer_of_its_noise():
    posterior = bnncore.LaplaceApproximation.fit([0.0], [[1.0]], [0.0])
    prediction = posterior.predict(
        np.zeros((2, 1)), np.zeros(2), noise_variance=(noise := np.ones(2))
    )
    noise += 1
    assert prediction.total_variance.tolist() == [1, 1]
