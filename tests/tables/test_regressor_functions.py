"""Functions drawn from a `LaplaceRegressor`, and the optimisation that is built on them."""

import re
import runpy
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from layer_rules import EXAMPLES

import bnncore

RNG = np.random.default_rng(0)
X = RNG.standard_normal((30, 3)) * [1, 100, 0.01] + [0, 500, 0]
Y = np.c_[np.sin(2 * X[:, 0]), 7 + X[:, 1] * X[:, 2]] * [1, 1000] + 0.1 * RNG.standard_normal(
    (30, 2)
)
NEW = X[:4] + X[4:8] * [1, 0.1, 1]


@pytest.fixture(scope="module")
def model():
    frame = pd.DataFrame(X, columns=list("abc"))
    return bnncore.LaplaceRegressor((4, 3), members=3, steps=12).fit(frame, Y)


def test_draws_have_the_covariance_of_the_mixture(model):
    count, scaling = 20_000, model.scaling
    draws, inputs = model.sample_functions(count, rng=0)(NEW), scaling.inputs(NEW)
    for output in range(2):
        members = model.state.members[3 * output : 3 * output + 3]
        means = np.array([member.network(inputs)[:, 0] for member in members])
        jacobians = [member.network.jacobian(inputs)[:, 0] for member in members]
        own = [j @ m.posterior.covariance() @ j.T for j, m in zip(jacobians, members, strict=True)]
        wanted = np.mean(own, axis=0) + np.cov(means.T, bias=True)
        found = (draws[..., output] - scaling.y_mean[output]) / scaling.y_scale[output]
        deviation = np.sqrt(np.diag(wanted))
        assert np.all(np.abs(found.mean(0) - means.mean(0)) < 4 * deviation / count**0.5)
        assert np.all(np.abs(np.cov(found.T) - wanted) < 0.06 * np.outer(deviation, deviation))
    assert np.abs(np.corrcoef(draws[..., 0].T, draws[..., 1].T)[:4, 4:]).max() < 0.04


def test_the_functions_are_the_same_in_any_batch_and_form(model):
    functions = model.sample_functions(3, rng=1)
    values = functions(NEW)
    np.testing.assert_allclose(functions(NEW[2:3].tolist()), values[:, 2:3], rtol=1e-12)
    frame = pd.DataFrame(NEW, columns=list("abc"))[list("cab")]
    np.testing.assert_allclose(functions(frame), values, rtol=1e-12)
    np.testing.assert_allclose(functions.gradient(frame), functions.gradient(NEW)[..., [2, 0, 1]])
    assert functions.gradient(NEW[:0]).shape == (3, 0, 2, 3)
    assert model.sample_functions(0, rng=1)(NEW).shape == (0, 4, 2)
    with pytest.raises(bnncore.InvalidValueError, match="x must be finite"):
        functions(NEW * np.nan)


def test_the_gradient_is_that_of_autodiff(model, jax):
    functions = bnncore.to_backend(model.state, "torch").estimator().sample_functions(3, rng=0)
    x = torch.tensor(NEW)
    wanted = torch.autograd.functional.jacobian(lambda x: functions(x).sum(1), x).movedim(2, 1)
    np.testing.assert_allclose(functions.gradient(x), wanted, rtol=1e-9)

    in_jax = bnncore.to_backend(model.state, "jax").estimator()

    @jax.jit
    def both(key, x):
        functions = in_jax.sample_functions(2, rng=key)
        return functions.gradient(x)[1, :, 0], jax.grad(lambda x: functions(x)[1, :, 0].sum())(x)

    np.testing.assert_allclose(*both(jax.random.key(0), NEW), rtol=1e-9)


def test_a_constant_column_has_a_gradient_too():
    x = torch.tensor(np.c_[X[:, 0], np.full(30, 2.0)])
    model = bnncore.LaplaceRegressor(3, members=1, steps=2).fit(x, x[:, 0].sin())
    functions = model.sample_functions(2, rng=0)
    assert torch.autograd.gradcheck(functions, x[:2].requires_grad_())


def test_a_prediction_that_cannot_draw_says_what_can(model):
    with pytest.raises(bnncore.InvalidValueError, match=r"sample_functions\(count, rng="):
        model.predict(NEW).sample(2, rng=0)
    pbp = bnncore.ProbabilisticBackpropagation([3, 2, 2]).fit(X, Y, 1)
    with pytest.raises(bnncore.InvalidValueError, match=r"or sample\(count, rng="):
        pbp.predict(NEW).sample(2, rng=0)


def test_the_optimisation_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--seeds", "0", "--budgets", "12", "12"])
    example = runpy.run_path(str(EXAMPLES / "bayesian_optimisation.py"), run_name="__main__")
    assert len(re.findall(r"median \d", capsys.readouterr().out)) == 10
    # The published minima have no regret.
    assert example["branin"](np.array([[(np.pi + 5) / 15, 2.275 / 15]])) < 1e-9
    best = np.array([[0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573]])
    assert abs(example["hartmann6"](best)) < 1e-6
    x = np.linspace(0, 1, 12)[:, None]
    draw = example["thompson"](x, (x[:, 0] - 0.5) ** 2, np.random.default_rng(0))
    assert abs(example["descend"](*draw, x[0], 1, np.random.default_rng(0)) - 0.5) < 0.15
