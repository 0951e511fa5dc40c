"""Corrected Kronecker curvature is the exact diagonal in the eigenbasis of the plain one."""

import numpy as np
import pytest
import torch
from extensions import Counts
from torch import nn

import bnncore
from bnn_adapters.torch import attach, fit_laplace
from bnncore import LaplaceApproximation, LayerJacobian, Summary


def corrected(kron, exact):
    basis = np.linalg.eigh(kron)[1]
    return basis * np.diag(basis.T @ exact @ basis) @ basis.T


@pytest.mark.parametrize("positions", [0, 1, 3, 40])
@pytest.mark.parametrize("likelihood", ["classification", "binary", Counts()])
def test_arrays(likelihood, positions):
    rng = np.random.default_rng(0)
    a, g = rng.normal(size=(30, positions or 1, 4)), rng.normal(size=(30, 3, positions, 2))
    layer = LayerJacobian(a, g) if positions else LayerJacobian(a[:, 0])
    batch = layer, 3 * rng.normal(size=(30, 3)), np.eye(3)[rng.integers(3, size=30)]
    settings = {"likelihood": likelihood, "sample_weight": rng.random(30)}
    found, kron, exact = (
        Summary.of(*batch, structure=own, **settings).curvature[0].matrix()
        for own in ("ekfac", "kron", "full")
    )
    np.testing.assert_allclose(found, corrected(kron, exact), atol=1e-10 * exact.max())
    assert np.linalg.norm(found - exact) < np.linalg.norm(kron - exact)


def test_a_confident_classifier_keeps_its_small_curvature_in_float32():
    rng = np.random.default_rng(0)
    a, labels = rng.normal(size=(50, 4)), rng.integers(3, size=50)
    logits = 25 * np.eye(3)[labels] + rng.normal(size=(50, 3))
    narrow, wide = (
        Summary.of(
            LayerJacobian(a.astype(dtype)),
            logits.astype(dtype),
            labels,
            likelihood="classification",
            structure="ekfac",
        )
        .curvature[0]
        .matrix()
        for dtype in (np.float32, np.float64)
    )
    np.testing.assert_allclose(narrow, wide, atol=1e-4 * wide.max())


def test_many_classes_need_no_matrix_per_row(memory_limit):
    rng = np.random.default_rng(0)
    layer, logits = LayerJacobian(rng.normal(size=(200, 5))), rng.normal(size=(200, 150))
    ekfac, diag = (
        Summary.of(layer, logits, [0] * 200, likelihood="classification", structure=own)
        for own in ("ekfac", "diag")
    )
    np.testing.assert_allclose(ekfac.curvature[0].values.sum(), diag.curvature[0].values.sum())


def test_what_cannot_be_right_is_refused():
    layer, y = LayerJacobian(np.ones((4, 2))), np.ones(4)
    summary = Summary.of(layer, y, y, structure="ekfac")
    posterior = LaplaceApproximation.from_summary(np.ones(2), summary)
    for words, call in {
        "does not add": lambda: summary + summary,
        "basis of its own": lambda: posterior.with_prior(posterior.precision),
        "for a whole layer": lambda: posterior.with_prior([1, 2]),
        "singular": lambda: posterior.with_prior(0),
        "pass a LayerJacobian": lambda: Summary.of(np.ones((4, 2)), y, y, structure="ekfac"),
        "must be finite": lambda: Summary.of(
            LayerJacobian(np.full((4, 2), np.nan)), y, y, structure="ekfac"
        ),
    }.items():
        with pytest.raises(bnncore.BnnError, match=words):
            call()


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 3)
    x, y = torch.randn(30, 1, 3, 3).double(), torch.randint(3, (30,))
    return nn.Sequential(*layers).double(), list(zip(x.split(8), y.split(8), strict=True))


def test_a_network_fits_tunes_predicts_and_saves(tmp_path, monkeypatch):
    model, batches = network()
    settings = {"likelihood": "classification", "subset": "all"}
    kron, full = (
        fit_laplace(model, batches, structure=own, **settings) for own in ("kron", "full")
    )
    monkeypatch.setattr("bnncore.networks.passes._budget", lambda tap: 1)  # one output at a time
    laplace = fit_laplace(model, iter(batches), structure="ekfac", **settings)
    monkeypatch.undo()
    assert [laplace.structures[f"{k}.weight"] for k in (0, 3, 4)] == ["ekfac", "diag", "ekfac"]
    exact, start = full.posterior.summary.curvature[0].matrix().numpy(), 0
    blocks = zip(laplace.posterior.summary.curvature, kron.posterior.summary.curvature, strict=True)
    for found, plain in blocks:
        span, start = slice(start, start + found.size), start + found.size
        wanted = corrected(plain.matrix().numpy(), exact[span, span])
        np.testing.assert_allclose(found.matrix(), wanted, atol=1e-9)
    tuned = laplace.tune(validation=batches)
    bnncore.save(tmp_path / "file", tuned)
    x = batches[0][0]
    loaded = attach(bnncore.load(tmp_path / "file"), model)
    torch.testing.assert_close(loaded.predict(x).probs, tuned.predict(x).probs)


def test_it_agrees_with_curvlinops():
    curvlinops = pytest.importorskip("curvlinops")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    batches = [(torch.randn(40, 3).double(), torch.randint(3, (40,)))]
    theirs = curvlinops.EKFACLinearOperator(
        model,
        nn.CrossEntropyLoss(reduction="sum"),
        list(model.parameters()),
        batches,
        fisher_type="type-2",
        separate_weight_and_bias=False,
    )
    ours = fit_laplace(model, batches, likelihood="classification", structure="ekfac", subset="all")
    eye = torch.eye(31).double()
    torch.testing.assert_close(ours.curvature @ eye, theirs @ eye)
