import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch_models import (
    MODELS,
    Custom,
    backward_passes,
    batches,
    brute_force,
    gauss_newton,
    make,
    targets_for,
)
from unit_level import fit_torch as fit_laplace

import bnncore

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-8, atol=1e-10)


def fitted(name, likelihood="classification", size=3, **settings):
    model, x = make(name)
    y = targets_for(
        likelihood, brute_force(model, x, [next(iter(dict(model.named_parameters())))])[0]
    )
    return fit_laplace(model, batches(size, x, y), likelihood=likelihood, **settings), model, x, y


@pytest.mark.parametrize(
    ("structure", "likelihood", "size", "subset"),
    [
        ("full", "classification", 3, "all"),
        ("full", "regression", 7, "last_layer"),
        ("diag", "binary", 1, "all"),
        ("diag", "classification", 4, "last_layer"),
        ("diag", "regression", 7, "all"),
        ("lowrank", "classification", 4, "all"),
        ("lowrank", "binary", 4, "last_layer"),
    ],
)
@pytest.mark.parametrize("name", MODELS)
def test_posteriors_equal_brute_force(name, structure, likelihood, size, subset):
    laplace, model, x, y = fitted(
        name, likelihood, size, structure=structure, subset=subset, prior_precision=0.5
    )
    names = [name for name, _ in model.named_parameters() if name in laplace.structures]
    assert subset != "all" or names == [k for k, _ in model.named_parameters() if "spare" not in k]
    outputs, jacobian = brute_force(model, x, names)
    curvature = gauss_newton(likelihood, outputs, jacobian, y)
    curvature = curvature.diag().diag() if structure == "diag" else curvature
    covariance = torch.linalg.inv(curvature + 0.5 * torch.eye(len(curvature)))
    close(laplace.mean, torch.cat([model.get_parameter(name).flatten() for name in names]))
    close(laplace.covariance(), covariance)
    joint = jacobian.flatten(0, -2) @ covariance @ jacobian.flatten(0, -2).T
    prediction = laplace.predict(x)
    close(prediction.mean, outputs)
    close(prediction.variance, joint.diag().reshape(outputs.shape))
    close(laplace.predict(x, joint=True).covariance, joint)


@pytest.mark.parametrize("name", MODELS)
def test_kronecker_ignores_batch_sizes_and_predicts_from_its_covariance(name):
    laplace, model, x, _ = fitted(name, subset="all", size=7)
    close(fitted(name, subset="all", size=1)[0].covariance(), laplace.covariance())
    names = [name for name, _ in model.named_parameters() if name in laplace.structures]
    _, jacobian = brute_force(model, x, names)
    close(laplace.predict(x).variance, ((jacobian @ laplace.covariance()) * jacobian).sum(-1))


def test_kronecker_blocks_are_exact_for_one_example():
    model, x = make("mlp", rows=1)
    loader = [(x, torch.tensor([1]))]
    for layer in ("0", "2"):
        kron, full = (
            fit_laplace(model, loader, likelihood="classification", subset=[layer], structure=s)
            for s in ("kron", "full")
        )
        close(kron.covariance(), full.covariance())
        close(kron.log_marginal_likelihood(), full.log_marginal_likelihood())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(3, 2), (3,)), (nn.Linear(3, 2), (4, 3)), (nn.Conv2d(2, 3, 2), (2, 4, 4))],
)
def test_kronecker_is_exact_for_weighted_linear_regression(layer, shape):
    x, weight = torch.randn(200, *shape).double(), torch.rand(200)
    loader = batches(64, x, layer.double()(x).detach(), weight)
    kron, full = (
        fit_laplace(layer, loader, likelihood="regression", structure=s) for s in ("kron", "full")
    )
    close(kron.covariance(), full.covariance())


def test_small_runs_of_rows_and_outputs_change_nothing(monkeypatch):
    wanted = fitted("conv2d", subset="all")[0]
    monkeypatch.setattr("bnncore.networks.passes._budget", lambda tap: 1)
    found, _, x, _ = fitted("conv2d", subset="all")
    close(found.covariance(), wanted.covariance())
    variance = found.predict(x).variance
    monkeypatch.undo()
    close(variance, wanted.predict(x).variance)


def test_each_parameter_gets_a_stated_treatment():
    laplace = fitted("attention", subset="all")[0]
    kron = {name for name, structure in laplace.structures.items() if structure == "kron"}
    assert set(laplace.structures) - kron == {
        f"block.{layer}.{p}" for layer in ("norm1", "norm2") for p in ("weight", "bias")
    }
    assert "diag" in next(line for line in str(laplace).splitlines() if "norm1.weight" in line)
    tied = fitted("tied", structure="kron")[0]
    assert tied.structures == {"embed.weight": "kron", "head.bias": "diag"}
    assert set(fitted("residual sequence")[0].structures) == {"head.weight", "head.bias"}
    assert set(fitted("mlp", subset="0.bias")[0].structures) == {"0.bias"}


@pytest.mark.parametrize(
    ("name", "backward"), [("mlp", False), ("sequence out", False), ("temperature", True)]
)
def test_only_what_follows_the_last_layer_needs_a_backward_pass(monkeypatch, name, backward):
    _, model, x, y = fitted(name)
    calls = backward_passes(monkeypatch)
    fit_laplace(model, [(x, y)], likelihood="classification").predict(x)
    assert (len(calls) > 1) == backward  # one checks the gradient on a few rows


def test_frozen_parameters_are_left_out():
    model = Custom(
        lambda m, x: m.base(x) + m.up(m.down(x)),
        base=nn.Linear(4, 3),
        down=nn.Linear(4, 1, False),
        up=nn.Linear(1, 3, False),
    )
    model.base.requires_grad_(False)
    loader = [(torch.randn(5, 4), torch.randn(5, 3))]
    assert fit_laplace(model, loader, likelihood="regression", subset="all").structures == {
        "down.weight": "kron",
        "up.weight": "kron",
    }
    with pytest.raises(bnncore.InvalidValueError, match="frozen"):
        fit_laplace(model, loader, likelihood="regression", subset="base")


def test_the_model_is_left_as_it_was_also_after_an_error():
    model, x = make("conv2d")
    model[3].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)

    def snapshot():
        flags = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
            for m in model.modules()
        ]
        grads = [
            (p.requires_grad, None if p.grad is None else p.grad.tolist())
            for p in model.parameters()
        ]
        return (
            flags,
            grads,
            [v.tolist() for v in model.state_dict().values()],
            torch.get_rng_state().tolist(),
        )

    before, y = snapshot(), torch.zeros(7)
    for subset in ("all", "last_layer"):
        fit_laplace(model, [(x, y)], likelihood="classification", subset=subset).predict(x)
        with pytest.raises(RuntimeError):
            fit_laplace(model, [(x, y), (x[:, :1], y)], likelihood="classification", subset=subset)
        assert snapshot() == before


@pytest.mark.parametrize(
    ("name", "subset"),
    [("mlp", "last_layer"), ("residual sequence", "all"), ("used outside", "all")],
)
def test_predictions_are_differentiable_in_the_inputs(name, subset):
    laplace, _, x, _ = fitted(name, subset=subset)
    assert not laplace.predict(x).variance.requires_grad
    assert torch.autograd.gradcheck(
        lambda x: laplace.predict(x).probs, x[:2].clone().requires_grad_()
    )
    with torch.inference_mode():
        found = laplace.predict(x + 0).variance
    close(found, laplace.predict(x).variance)


def test_batches_as_people_have_them():
    torch.manual_seed(0)
    model, x, y = (
        nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)),
        torch.randint(5, (6, 2)),
        torch.randn(6),
    )

    def result(model, loader):
        laplace = fit_laplace(model, loader, likelihood="regression", subset="all")
        return laplace.covariance(), laplace.log_marginal_likelihood()

    wanted = result(model, [(x.float(), y[:, None])])
    for loader in (
        [(x, y)],
        iter([(x[:0], y[:0]), (x.double().numpy(), y.tolist())]),
        [{"features": x, "labels": y}],
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=4),
    ):
        torch.testing.assert_close(result(model, loader), wanted)
    flat = Custom(lambda m, batch: m.net(batch["a"] + batch["b"]).squeeze(-1), net=model)
    torch.testing.assert_close(result(flat, [{"a": x, "b": 0 * x, "y": y}]), wanted)
    half = fit_laplace(
        copy.deepcopy(model).bfloat16(), [(x, y)], likelihood="regression", subset="all"
    )
    torch.testing.assert_close(half.covariance(), wanted[0], atol=0.05, rtol=0)


def test_sampled_outputs_are_unbiased():
    exact, sampled = (
        fitted("mlp", subset="all", structure="diag", output_samples=k)[0] for k in (None, 600)
    )
    torch.testing.assert_close(sampled.covariance(), exact.covariance(), rtol=0.06, atol=0)


def test_held_out_tuning_reads_once_and_never_loses_to_the_plain_network():
    laplace, model, x, _ = fitted("mlp", subset="all")
    tuned = laplace.tune(validation=iter([(x, model(x).argmax(1))]))
    labels = model(x).argmax(1)
    assert tuned.predict(x).log_prob(labels).mean() >= -nn.functional.cross_entropy(
        model(x), labels
    )
    assert laplace.prior_precision == 1
    assert set(laplace.tune(per_layer=True).prior_precision) == {"0", "2"}
    assert {k: v.shape for k, v in laplace.sample_parameters(2, rng=0).items()} == {
        "0.weight": (2, 5, 4),
        "0.bias": (2, 5),
        "2.weight": (2, 3, 5),
    }


def test_errors_name_their_cause():
    _, model, x, y = fitted("mlp")
    holed = x.index_put((torch.tensor(2), torch.tensor(1)), torch.tensor(np.nan).double())
    for loader, settings, words in (
        ([], {}, "loader is empty"),
        ([(x, y + 3)], {}, "range 0 to 2"),
        ([(x, y[:3])], {}, "targets has shape"),
        ([(x, y)], {"subset": ["fc"]}, "unknown name 'fc'"),
        ([(x, y), (holed, y)], {}, r"In batch 1: inputs.*NaN at \(2, 1\)"),
        ([(x, y)], {"structure": "kfac"}, "structure must be one of"),
        ([(x, y)], {"noise_variance": 2}, "noise_variance is for"),
        ([{"x": x}], {}, "labels"),
        ((x, y), {}, "in a list"),
    ):
        with pytest.raises(bnncore.BnnError, match=words):
            fit_laplace(model, loader, likelihood="classification", **settings)
    with pytest.raises(bnncore.TooLargeError, match=r"90,300 parameters.*GiB.*would fit.*kron"):
        fit_laplace(
            nn.Linear(300, 300),
            [(torch.ones(1, 300), y[:1])],
            likelihood="classification",
            structure="full",
        )
    mixing = nn.Sequential(nn.Linear(4, 3), Custom(lambda m, h: h - h.mean(0))).double()
    with pytest.raises(bnncore.InvalidValueError, match="other rows"):
        fit_laplace(mixing, [(x, y)], likelihood="classification")
    with pytest.raises(bnncore.ShapeError, match="not one per parameter"):
        fitted("mlp", structure="diag")[0].with_prior(torch.ones(15).double())
    unstable = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3)).double()
    with pytest.raises(bnncore.InvalidValueError, match="other rows"):
        fit_laplace(unstable, [(x, y)], likelihood="classification")


def test_changed_weights_are_noticed_and_equal_ones_are_not(tmp_path):
    laplace, model, x, _ = fitted("mlp")
    wanted, state = laplace.predict(x).variance, copy.deepcopy(model.state_dict())
    for change, use in (
        (lambda: nn.init.zeros_(model[0].weight), lambda: laplace.predict(x)),
        (lambda: model[2].weight.data.mul_(1.1), lambda: laplace.predict(x)),
        (lambda: model[0].weight.data.mul_(1.1), lambda: bnncore.save(tmp_path / "file", laplace)),
    ):
        change()
        with pytest.raises(bnncore.InvalidValueError, match="changed since the fit"):
            use()
        model.load_state_dict(copy.deepcopy(state), assign=True)
        close(laplace.predict(x).variance, wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_full_agrees_with_laplace_torch(likelihood):
    peer = pytest.importorskip("laplace")
    _, model, x, y = fitted("mlp", likelihood)
    own = bnncore.likelihoods.Categorical("probit") if likelihood != "regression" else likelihood
    laplace = fit_laplace(
        model, [(x, y)], likelihood=own, structure="full", subset="all", prior_precision=0.7
    )
    theirs = peer.Laplace(model, likelihood, "all", "full", prior_precision=0.7)
    theirs.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=4))
    torch.testing.assert_close(laplace.covariance(), theirs.posterior_covariance)
    torch.testing.assert_close(
        laplace.log_marginal_likelihood(), theirs.log_marginal_likelihood().detach().double()
    )
    if likelihood == "classification":
        torch.testing.assert_close(laplace.predict(x).probs, theirs(x))
