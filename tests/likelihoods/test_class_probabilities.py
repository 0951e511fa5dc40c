"""Class probabilities ignore what all logits share, and tuning a classifier does no silent harm."""

import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from saved_objects import LABELS, NETWORK, X
from scipy import special
from sklearn.datasets import load_digits
from torch import nn
from torch_models import Custom, brute_force, make
from unit_level import fit_torch as fit_laplace

import bnncore
from bnncore import LaplaceApproximation, LayerJacobian, Summary
from bnncore.likelihoods import Bernoulli, Categorical, Gaussian
from bnncore.metrics import log_loss

STRUCTURES = ["full", "qr", "diag", "kron", "lowrank"]


def by_definition(logits, jacobian, covariance):
    jacobian, logits = jacobian - jacobian.mean(-2, True), logits - logits.mean(-1, True)
    variance = (jacobian @ covariance * jacobian).sum(-1)
    return (logits / (1 + torch.pi / 8 * variance).sqrt()).softmax(-1)


@pytest.mark.parametrize("budget", [None, 0.5, 1, 1.5])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("name", ["mlp", "sequence out", "conv1d"])
def test_the_probit_takes_centred_logits(monkeypatch, name, structure, subset, budget):
    model, x = make(name, rows=9)
    y = torch.randint(3, model(x).shape[:-1])
    laplace = fit_laplace(
        model, [(x, y)], likelihood="classification", structure=structure, subset=subset
    )
    tuned = laplace.tune(validation=[(x, y)]).prior_precision
    if budget:  # outputs then come one, two or three at a time, and a set has three
        monkeypatch.setattr("bnncore.posterior.heldout.CHUNK", 200)
        monkeypatch.setattr(
            "bnncore.networks.passes._budget", lambda tap: int(budget * tap.output_cost) + 1
        )
    names = [name for name, _ in model.named_parameters() if name in laplace.structures]
    logits, jacobian = brute_force(model, x, names)
    covariance = laplace.covariance()
    for rows in (slice(9), slice(1)):
        found = laplace.predict(x[rows])
        torch.testing.assert_close(found.probs, by_definition(logits, jacobian, covariance)[rows])
        torch.testing.assert_close(found.variance, (jacobian @ covariance * jacobian).sum(-1)[rows])
    torch.testing.assert_close(laplace.tune(validation=[(x, y)]).prior_precision, tuned)


@pytest.mark.parametrize("structure", ["full", "diag", "kron"])
def test_a_shift_of_all_logits_changes_nothing(structure):
    net, x = make("mlp", rows=20)
    y, shift = torch.randint(3, (20,)), nn.Linear(4, 1).double()
    nn.init.zeros_(shift.weight)
    shifted = Custom(lambda m, x: m.net(x) + m.shift(x) + 7, net=net, shift=shift)

    def probs(model, likelihood):
        laplace = fit_laplace(
            model, [(x, y)], likelihood=likelihood, structure=structure, subset="all"
        )
        return laplace.predict(x).probs

    torch.testing.assert_close(probs(shifted, "classification"), probs(net, "classification"))
    assert (
        probs(shifted, Categorical("probit")) - probs(net, Categorical("probit"))
    ).abs().max() > 0.01


def test_masked_classes_do_not_move_the_centre():
    net, x = make("mlp", rows=20)
    loader, mask = [(x, torch.randint(2, (20,)))], torch.tensor([False, False, True])
    found = []
    for fill in (-1e4, -1e9, torch.finfo(torch.float32).min):
        model = Custom(lambda m, x, fill=fill: m.net(x).masked_fill(mask, fill), net=net)
        laplace = fit_laplace(model, loader, likelihood="classification")
        found.append(laplace.tune(leave_one_out=loader).predict(x).probs)
        drawn = laplace.predict(x, samples=20_000, rng=0).probs
        torch.testing.assert_close(laplace.predict(x).probs, drawn, atol=0.02, rtol=0)
    torch.testing.assert_close(found[1:], found[:-1])


@pytest.mark.parametrize("budget", [None, 1])
def test_masked_classes_change_nothing_for_the_others(monkeypatch, budget):
    net, x = make("mlp", rows=6)
    loader, shift = [(x, torch.randint(3, (6,)))], nn.Linear(4, 1).double()
    nn.init.zeros_(shift.weight)
    wanted = fit_laplace(net, loader, likelihood="classification", subset="all").predict(x).probs
    if budget:
        monkeypatch.setattr("bnncore.networks.passes._budget", lambda tap: budget)
    padded = Custom(
        lambda m, x: nn.functional.pad(m.net(x) + m.shift(x), (0, 4), value=-1e9),
        net=net,
        shift=shift,
    )
    found = fit_laplace(padded, loader, likelihood="classification", subset="all").predict(x).probs
    torch.testing.assert_close(found, nn.functional.pad(wanted, (0, 4)))


def test_saved_files_keep_their_formula(tmp_path):
    logits, jacobian = NETWORK.linearize(X)
    old = bnncore.load(Path(__file__).parents[1] / "saved/version-1/kron.safetensors")
    new = Summary.of(jacobian, logits, LABELS, likelihood="classification", structure="kron")
    bnncore.save(tmp_path / "file", old.with_prior(2.0, noise_variance=1))
    merged = (
        LaplaceApproximation.from_summary(old.mean, s)
        for s in (new + old.summary, old.summary + new)
    )
    for posterior in (old, bnncore.load(tmp_path / "file"), *merged):
        found = posterior.predict(jacobian, logits)
        wanted = special.softmax(logits / np.sqrt(1 + np.pi / 8 * found.variance), axis=1)
        np.testing.assert_allclose(found.probs, wanted, rtol=1e-12)
    bnncore.save(tmp_path / "file", new)
    assert bnncore.load(tmp_path / "file").likelihood.link == "centred_probit"


def test_likelihoods_as_objects():
    model, x = make("mlp")
    y = torch.rand(7, 3).double()
    for given, name, noise in (
        (Gaussian([1, 2, 3]), "regression", [1, 2, 3]),
        (Gaussian(0.5), "regression", 0.5),
        (Bernoulli(), "binary", 1),
    ):
        found = fit_laplace(model, [(x, y)], likelihood=given)
        wanted = fit_laplace(model, [(x, y)], likelihood=name, noise_variance=noise)
        assert found.log_marginal_likelihood() == wanted.log_marginal_likelihood()
    with pytest.raises(bnncore.InvalidValueError, match="has its own"):
        fit_laplace(model, [(x, y)], likelihood=Gaussian(0.5), noise_variance=2)
    with pytest.raises(bnncore.InvalidValueError, match="link must be one of"):
        Categorical("logit")


def head(classes, rows, structure="kron"):
    rng = np.random.default_rng(0)
    x, weight = (
        rng.standard_normal((rows, 8), np.float32),
        rng.standard_normal((classes, 8), np.float32),
    )
    batch = LayerJacobian(x), x @ weight.T, rng.integers(classes, size=rows)
    summary = Summary.of(*batch, likelihood="classification", structure=structure)
    return LaplaceApproximation.from_summary(weight, summary), batch


@pytest.mark.long
def test_tuning_on_one_large_batch_needs_bounded_memory():
    posterior, batch = head(300, 4000, "diag")
    tracemalloc.start()
    try:
        posterior.tune(validation=[batch])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < batch[1].nbytes * 73, "as much as one array of all logits for all candidates"


@pytest.mark.parametrize("structure", ["kron", "diag"])
def test_draws_for_many_classes_factor_no_covariance(monkeypatch, structure):
    posterior, (jacobian, logits, _) = head(40, 3, structure)
    covariance = posterior.predict(jacobian, logits, joint=True).covariance[:40, :40]
    draws = np.random.default_rng(0).multivariate_normal(logits[0], covariance, 40_000, tol=1e-3)
    monkeypatch.delattr("bnncore.posterior.predictive.covariance_root")
    found = posterior.predict(jacobian, logits, samples=40_000, rng=1).probs[0]
    np.testing.assert_allclose(found, special.softmax(draws, axis=1).mean(0), atol=0.008)
    assert np.abs(found - special.softmax(logits[0])).max() > 0.05


def digits(decay, rows):
    torch.manual_seed(1)
    x, y = (
        torch.tensor(a)[np.random.default_rng(1).permutation(1797)]
        for a in load_digits(return_X_y=True)
    )
    x, model = x.float() / 16, nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.03, weight_decay=decay / rows)
    for _ in range(600):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[:rows]), y[:rows]).backward()
        optimizer.step()
    return model, [(x[:rows], y[:rows])], (x[rows:], y[rows:])


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize(("decay", "rows", "bound"), [(0, 200, 0.9), (4, 900, 1.02)])
def test_leave_one_out_helps_an_overfitted_classifier_and_spares_another(
    decay, rows, bound, subset
):
    model, loader, (x, y) = digits(decay, rows)
    laplace = fit_laplace(model, loader, likelihood="classification", subset=subset)
    with warnings.catch_warnings(action="error"):
        tuned = laplace.tune(leave_one_out=iter(loader))
    assert log_loss(tuned.predict(x), y) < bound * nn.functional.cross_entropy(model(x), y)
    assert model.training


@pytest.mark.filterwarnings("error")
def test_the_marginal_likelihood_changes_little_on_plenty_of_rows():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2000, 5)), rng.standard_normal((3, 5))
    labels = np.argmax(x @ weight.T + rng.gumbel(size=(2000, 3)), axis=1)
    summary = Summary.of(LayerJacobian(x), x @ weight.T, labels, likelihood="classification")
    tuned = LaplaceApproximation.from_summary(weight, summary).tune()
    np.testing.assert_allclose(
        tuned.predict(LayerJacobian(x), x @ weight.T).probs,
        special.softmax(x @ weight.T, axis=1),
        atol=0.01,
    )


@pytest.mark.parametrize("structure", ["full", "qr", "kron"])
def test_leave_one_out_gives_a_linear_model_its_error_on_new_rows(structure):
    rng = np.random.default_rng(0)
    x, truth, weight = rng.standard_normal((120, 60)), rng.standard_normal(60), np.ones(120)
    weight[::2] = 4
    y = x @ truth + rng.standard_normal(120) / np.sqrt(weight)
    w = np.linalg.solve(x.T * weight @ x + np.eye(60), x.T * weight @ y)
    batch = LayerJacobian(x), x @ w, y, weight
    summary = Summary.of(*batch[:3], structure=structure, sample_weight=weight)
    tuned = LaplaceApproximation.from_summary(w, summary).tune(leave_one_out=[batch])
    new = rng.standard_normal((2000, 60))
    found = tuned.predict(LayerJacobian(new), new @ w).total_variance.mean()
    assert 0.9 < np.sqrt(found / (1 / weight.mean() + np.sum((w - truth) ** 2))) < 1.3


def test_bad_requests_to_tune():
    posterior, batch = head(3, 10)
    for arguments, words in (
        ({"leave_one_out": [batch], "validation": [batch]}, "only one of"),
        ({"leave_one_out": [batch], "per_layer": True}, "one multiplier"),
        ({"leave_one_out": iter([])}, "leave_one_out is empty"),
        ({"leave_one_out": [(*batch, np.zeros(10))]}, "No row has a label and a weight"),
        ({"leave_one_out": True}, "iterable of batches"),
    ):
        with pytest.raises(bnncore.BnnError, match=words):
            posterior.tune(**arguments)
