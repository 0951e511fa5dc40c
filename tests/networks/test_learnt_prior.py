"""Learning the prior and the noise during training."""

import numpy as np
import pytest
import torch
import unit_level
from scipy import optimize, stats
from torch import nn
from unit_level import fit_torch as fit_laplace

import bnn_adapters.jax
import bnncore
from bnn_adapters.torch import LearntPrior
from bnncore import InvalidValueError, ShapeError


class TwoGroups(nn.Module):
    """A linear model whose second group of inputs matters less."""

    def __init__(self):
        super().__init__()
        self.strong, self.weak = nn.Linear(3, 1), nn.Linear(4, 1, bias=False)

    def forward(self, x):
        return (self.strong(x[:, :3]) + self.weak(x[:, 3:]))[:, 0]


@pytest.fixture
def case():
    torch.manual_seed(0)
    x = torch.randn(60, 7).double()
    y = x @ torch.tensor([2, -3, 1, 0.2, -0.3, 0.1, 0.2]).double() + 0.4 * torch.randn(60)
    model = TwoGroups().double()

    def fit(**settings):
        settings = {"subset": "all", "structure": "full"} | settings
        return fit_laplace(model, [(x, y)], likelihood="regression", **settings)

    return model, x, y, fit


def test_the_loop_ends_at_the_maximum_of_the_exact_evidence(case):
    model, x, y, fit = case
    prior = LearntPrior.of(model)
    for _ in range(12):
        optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

        def closure(prior=prior):
            model.zero_grad()
            loss = ((model(x) - y) ** 2).sum() / (2 * prior.noise_variance) + prior.penalty(model)
            loss.backward()
            return loss

        optimizer.step(closure)
        prior, laplace = prior.update(fit(), rate=1)

    def loss(logs):
        strong, weak, noise = np.exp(logs)
        a, b = x[:, :3].numpy(), x[:, 3:].numpy()
        covariance = (a @ a.T + 1) / strong + b @ b.T / weak + noise * np.eye(60)
        return -stats.multivariate_normal.logpdf(y, cov=covariance)

    best = optimize.minimize(loss, np.zeros(3))
    found = [*prior.precisions.values(), prior.noise_variance]
    np.testing.assert_allclose(found, np.exp(best.x)[[0, 0, 1, 2]], rtol=5e-3)
    assert float(laplace.log_marginal_likelihood()) == pytest.approx(-best.fun, abs=1e-3)


def test_a_damped_step_starts_from_the_prior_and_not_from_the_fit(case):
    model, _, _, fit = case
    start = LearntPrior.of(model, precision=3.0, noise_variance=0.5)
    tracked = torch.tensor(40.0, requires_grad=True)
    prior, laplace = start.update(fit(prior_precision=tracked, noise_variance=tracked), rate=0.5)
    best = fit().tune(per_layer=True)
    wanted = (3 * best.prior_precision["weak"]) ** 0.5, (0.5 * best.noise_variance) ** 0.5
    torch.testing.assert_close((prior.precisions["weak.weight"], prior.noise_variance), wanted)
    torch.testing.assert_close((laplace.prior_precision["weak"], laplace.noise_variance), wanted)
    assert not prior.noise_variance.requires_grad
    assert start.update(fit(), noise=False)[0].noise_variance == 0.5


def test_parameters_outside_the_fit_keep_their_precision_and_frozen_ones_have_none(case):
    model, _, _, fit = case
    model.strong.bias.requires_grad_(False)
    prior, _ = LearntPrior.of(model, precision=3.0).update(fit(subset="weak"))
    assert list(prior.precisions) == ["strong.weight", "weak.weight"]
    assert prior.precisions["strong.weight"] == 3 != prior.precisions["weak.weight"]


def test_a_checkpoint_and_half_precision(tmp_path):
    model = nn.Linear(400, 200, bias=False).half()
    nn.init.ones_(model.weight)
    bnncore.save(tmp_path / "prior", LearntPrior.of(model, precision=4.0))
    assert bnncore.load(tmp_path / "prior", backend="torch").penalty(model) == 160_000


def test_refusals(case):
    model, _, _, fit = case
    prior = LearntPrior.of(model)
    for call, error, words in [
        (lambda: LearntPrior.of(model, precision=0), InvalidValueError, "positive"),
        (lambda: LearntPrior.of(nn.ReLU()), InvalidValueError, "no trainable"),
        (lambda: bnncore.LearntPrior.of(model), InvalidValueError, "of its adapter"),
        (lambda: prior.penalty(model.weak), ShapeError, "does not have"),
        (lambda: prior.update(fit(), rate=1.5), InvalidValueError, "at most 1"),
        (lambda: prior.update(fit().posterior), InvalidValueError, "fit_laplace"),
        (lambda: prior.update(fit(prior_mean=1.0)), InvalidValueError, "prior_mean"),
        (lambda: LearntPrior.of(model.weak).update(fit()), ShapeError, "The fit covers"),
    ]:
        with pytest.raises(error, match=words):
            call()
    nn.init.zeros_(model.weak.weight)
    with pytest.raises(bnncore.NoOptimumError, match=r"'weak' are all zero.*subset"):
        prior.update(fit())


def test_stacked_layers_in_a_compiled_penalty(jax):
    rng = np.random.default_rng(0)
    stack = rng.normal(size=(2, 2, 2)) * np.array([0.3, 1.0])[:, None, None]
    params = {"params": {"w": stack}, "batch_stats": {"shift": np.ones(2)}}

    def apply(p, x):
        x = x + p["batch_stats"]["shift"]
        return jax.lax.scan(lambda h, w: (h @ w, None), x, p["params"]["w"])[0]

    x = rng.normal(size=(8, 2))
    laplace = unit_level.fit_jax(apply, params, [(x, x)], likelihood="regression", subset="all")
    prior, _ = bnn_adapters.jax.LearntPrior.of(params).update(laplace, rate=1)
    wanted = np.array(list(laplace.tune(per_layer=True).prior_precision.values()))
    gradient = jax.jit(jax.grad(lambda p, prior: prior.penalty(p)))(params, prior)
    np.testing.assert_allclose(gradient["params"]["w"], wanted[:, None, None] * stack, rtol=1e-6)
    assert wanted[0] > 2 * wanted[1] and not gradient["batch_stats"]["shift"].any()
