"""What is particular to torch: modules, devices, autocast and the compiler."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import bnncore
from bnn_adapters import torch as bnn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    return nn.Sequential(
        bnn.BayesianLinear(3, 5), nn.Tanh(), nn.Dropout(), bnn.BayesianLinear(5, 2, bias=False)
    )


def test_backends_and_devices_do_not_mix():
    x = torch.ones(2, 2)
    with pytest.raises(
        bnncore.BackendError, match="gradients belongs to numpy but activations to torch"
    ):
        bnncore.kfac_factors(x, np.ones((2, 2)))
    with pytest.raises(bnncore.BackendError, match="meta"):
        bnncore.kfac_factors(x, x.to("meta"))
    assert bnncore.kfac_factors(x, x.double())[0].dtype == torch.float64


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("structure", ["full", "qr", "diag", "kron"])
def test_nothing_is_made_on_the_default_device_or_read(rows, structure):
    a, out = torch.ones(rows, 3, device="meta"), torch.ones(rows, 2, device="meta")
    layer = bnncore.LayerJacobian(a, bias=True)
    summary = bnncore.Summary.of(
        layer, out, out[:, 0], likelihood="classification", structure=structure
    )
    posterior = bnncore.LaplaceApproximation.from_summary(torch.ones(8, device="meta"), summary)
    results = (
        posterior.covariance(),
        posterior.log_marginal_likelihood(),
        posterior.predict(layer, out).probs,
    )
    assert all(x.is_meta for x in results)


def test_autocast_does_not_narrow_the_core():
    j = torch.randn(400, 300)
    exact = torch.linalg.inv(j.double().T @ j.double() + torch.eye(300))
    with torch.autocast("cpu", torch.bfloat16):
        found = bnncore.LaplaceApproximation.fit(j[0], j, j[:, 0]).covariance()
    torch.testing.assert_close(found, exact.float(), atol=1e-6, rtol=0)


def test_a_seed_leaves_the_global_generator_alone():
    posterior = bnncore.LaplaceApproximation.fit(torch.ones(2), torch.eye(2), torch.ones(2))
    layer, before = bnn.BayesianLinear(2, 2), torch.get_rng_state()
    assert torch.equal(
        posterior.sample(3, rng=5), posterior.sample(3, rng=torch.Generator().manual_seed(5))
    )
    layer(torch.ones(2), rng=1)
    assert torch.equal(before, torch.get_rng_state())
    layer(torch.ones(2))
    assert not torch.equal(before, torch.get_rng_state())


def test_the_first_call_of_a_process_may_be_compiled():
    code = (
        "import torch, bnncore; f = torch.compile(bnncore.cholesky_log_det, fullgraph=True, "
        "backend='eager');"
        "assert f(torch.eye(2)) == 0"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_layers_are_real_modules():
    model = network()
    assert list(model.state_dict()) == [
        "0.w_mu",
        "0.w_rho",
        "0.b_mu",
        "0.b_rho",
        "3.w_mu",
        "3.w_rho",
    ]
    twin = network()
    twin.load_state_dict(copy.deepcopy(model).state_dict())
    assert (
        bnn.total_kl(twin)
        == bnn.total_kl(model)
        == model[0].kl_divergence() + model[3].kl_divergence()
    )
    assert model.to(torch.float64)(torch.ones(4, 6, 3, dtype=torch.int64)).dtype == torch.float64
    assert bnn.BayesianLinear(3, 2, device="meta")(torch.ones(3, device="meta")).is_meta
    half = model.to(torch.bfloat16)
    assert (half(torch.ones(1, 3)).dtype, bnn.total_kl(half).dtype) == (
        torch.bfloat16,
        torch.float32,
    )


def test_autocast_keeps_a_small_variance():
    layer = bnn.BayesianLinear(4, 1, bias=False)
    nn.init.zeros_(layer.w_mu)
    nn.init.constant_(layer.w_rho, -9.2)
    with torch.autocast("cpu", torch.float16):
        out = layer(torch.ones(1, 4), noise=torch.ones(1, 1))
    assert out.dtype == torch.float16
    assert out.item() == pytest.approx(2 * np.exp(-9.2), rel=2e-3)


def test_a_training_step_compiles_whole():
    layer, likelihood = bnn.BayesianLinear(3, 2), bnn.GaussianLikelihood()
    x, y, noise = torch.randn(4, 3), torch.randn(4, 2), torch.randn(4, 2)

    def loss(noise):
        nll = likelihood(layer(x, noise=noise), y)
        return bnncore.negative_elbo(nll, bnn.total_kl(layer), batch_size=4, dataset_size=9).loss

    parameters = [*layer.parameters(), likelihood.log_sigma]
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(f(noise), parameters) for f in (compiled, loss))
    )
    assert compiled(None) != compiled(None)


def test_two_steps_have_the_gradients_of_finite_differences():
    layer, x, noise = (
        bnn.BayesianLinear(3, 2, dtype=torch.float64),
        torch.randn(4, 3).double(),
        torch.randn(4, 2).double(),
    )
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)

    def loss(*_):
        return layer(x, noise=noise).square().sum() + layer.kl_divergence()

    for _ in range(2):
        assert torch.autograd.gradcheck(loss, tuple(layer.parameters()))
        assert torch.autograd.gradgradcheck(loss, tuple(layer.parameters()))
        loss().backward()
        optimizer.step()


def test_zero_inputs_without_a_bias_have_finite_gradients():
    layer, x = bnn.BayesianLinear(3, 2, bias=False), torch.zeros(4, 3, requires_grad=True)
    out = layer(x)
    assert not out.any()
    assert all(g.isfinite().all() for g in torch.autograd.grad(out.sum(), [x, *layer.parameters()]))


def test_convolution_has_the_moments_of_drawn_weights():
    layer, x = (
        bnn.BayesianConv2d(2, 4, 3, stride=2, padding=1, groups=2).double(),
        torch.randn(1, 2, 5, 5).double(),
    )
    nn.init.normal_(layer.w_rho)
    mean = layer(x, noise=torch.zeros(1, 4, 3, 3))
    slopes = torch.func.jacrev(lambda w, b: nn.functional.conv2d(x, w, b, 2, 1, groups=2), (0, 1))(
        layer.w_mu, layer.b_mu
    )
    parts = [
        (slope * rho.exp().log1p()).square().flatten(4).sum(4)
        for slope, rho in zip(slopes, (layer.w_rho, layer.b_rho), strict=True)
    ]
    torch.testing.assert_close(layer(x, noise=torch.ones_like(mean)) - mean, sum(parts).sqrt())


def test_a_trained_model_turns_bayesian():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(
        nn.Conv2d(1, 1, 3, padding="same"), nn.Flatten(), shared, nn.ReLU(), shared, nn.Linear(4, 1)
    )
    x = torch.randn(3, 1, 2, 2)
    bayesian = bnn.make_bayesian(model, ["0", "2"], init_sigma=0.02)
    assert [hasattr(bayesian[k], "weight_rho") for k in (0, 2, 5)] == [True, True, False]
    assert bayesian[2] is bayesian[4]
    assert not hasattr(model[0], "weight_rho")
    torch.testing.assert_close(nn.functional.softplus(bayesian[2].bias_rho), torch.full((4,), 0.02))
    torch.testing.assert_close(bnn.set_sampling(bayesian, False)(x), model(x))
    with pytest.raises(bnncore.InvalidValueError, match="unknown name 'head'"):
        bnn.make_bayesian(model, "head")
    with pytest.raises(bnncore.InvalidValueError, match="no Bayesian layer"):
        bnn.total_kl(model)


def test_monte_carlo_prediction():
    model, x = nn.Sequential(bnn.BayesianLinear(3, 2), nn.Dropout()), torch.randn(4, 3)
    bnn.set_sampling(model, False)
    prediction = bnn.predict_monte_carlo(model, x, samples=3000, rng=0, noise_variance=0.25)
    exact = np.log1p(np.exp(-3)) ** 2 * (1 + x.square().sum(1, keepdim=True))
    torch.testing.assert_close(prediction.variance, exact.expand(4, 2), rtol=0.1, atol=0)
    torch.testing.assert_close(
        prediction.total_variance - prediction.variance, torch.full((4, 2), 0.25)
    )
    assert torch.equal(
        *(bnn.predict_monte_carlo(model, x, samples=2, rng=1).mean for _ in range(2))
    )
    assert (model.training, model[0].sampling, len(model[0]._forward_pre_hooks)) == (True, False, 0)


def test_a_convolutions_variance_is_not_negative_by_rounding():
    layer = bnn.BayesianConv2d(16, 16, 3, padding=1, bias=False, rng=0)
    x = torch.zeros(32, 16, 16, 16)
    x[..., 5:11, 5:11] = torch.rand(32, 16, 6, 6, generator=torch.Generator().manual_seed(0))
    sigma = nn.functional.softplus(layer.w_rho.detach().double())
    wanted = nn.functional.conv2d(x.double() ** 2, sigma**2, padding=1).sqrt()
    wanted += nn.functional.conv2d(x.double(), layer.w_mu.detach().double(), padding=1)
    with torch.backends.mkldnn.flags(enabled=False):  # a Winograd kernel then takes over
        found = layer(x, noise=torch.ones_like(x))
        found.sum().backward()
        x[0, 0, 0, 0] = torch.nan
        assert layer(x)[0, :, 0, 0].isnan().all()
    torch.testing.assert_close(found.double(), wanted, atol=5e-3, rtol=0)
    assert layer.w_rho.grad.isfinite().all()
