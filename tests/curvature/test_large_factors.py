"""A Kronecker factor that is too large keeps only its diagonal."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import bnncore
from bnn_adapters.torch import fit_laplace
from bnncore import LaplaceApproximation, LayerJacobian, Summary
from bnncore.extend import CorrectedKronecker, Kronecker

close = np.testing.assert_allclose
SHAPES = [(6, 3), (3, 6), (6, 5)]  # the largest whole factor has 4 rows


def problem(out, width, positions):
    """A batch, its settings, and its dense Jacobian."""
    rng = np.random.default_rng(0)
    a, c = rng.normal(size=(20, positions or 1, width)), 3 if positions else out
    g = rng.normal(size=(20, c, positions, out)) if positions else None
    layer = LayerJacobian(a, g) if positions else LayerJacobian(a[:, 0])
    g = g if positions else np.broadcast_to(np.eye(c)[:, None], (20, c, 1, c))
    batch = layer, rng.normal(size=(20, c)), rng.integers(c, size=20)
    settings = {"likelihood": "classification", "sample_weight": rng.random(20)}
    return batch, settings, np.einsum("ncto,nti->ncoi", g, a).reshape(20, c, -1)


def wanted_matrix(batch, settings, corrected):
    whole = Summary.of(*batch, structure="kron", **settings).curvature[0]
    sides = [x if len(x) <= 4 else np.diag(np.diag(x)) for x in (whole.outputs, whole.inputs)]
    if not corrected:
        return np.kron(*sides) / whole.count
    basis = np.kron(*(np.linalg.eigh(x)[1] for x in sides))
    exact = Summary.of(*batch, **settings).curvature[0].matrix()
    return basis * np.diag(basis.T @ exact @ basis) @ basis.T


@pytest.mark.filterwarnings("ignore:.*underconfident")
@pytest.mark.parametrize("positions", [0, 1, 3, 40])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", [Kronecker, CorrectedKronecker])
def test_the_posterior_equals_dense_algebra(kind, shape, positions, tmp_path):
    batch, settings, jacobian = problem(*shape, positions)
    summary = Summary.of(*batch, structure=kind(largest_factor=4), **settings)
    size, wanted = jacobian.shape[2], wanted_matrix(batch, settings, kind is CorrectedKronecker)
    posterior = LaplaceApproximation.from_summary(np.ones(size), summary, prior_precision=0.5)
    bnncore.save(tmp_path / "file", posterior)
    posterior, precision = bnncore.load(tmp_path / "file"), wanted + 0.5 * np.eye(size)
    covariance = np.linalg.inv(precision)
    close(summary.curvature[0].matrix(), wanted, atol=1e-10)
    close(posterior.precision @ np.eye(size), precision, atol=1e-10)
    close(posterior.precision.diagonal(), np.diag(precision))
    close(posterior.precision.log_det(), np.linalg.slogdet(precision)[1])
    close(posterior.precision.solve(np.eye(size)), covariance, atol=1e-12)
    close(posterior.marginal_variances(), np.diag(covariance))
    variance = np.einsum("ncd,de,nce->nc", jacobian, covariance, jacobian)
    found, dense = (posterior.predict(own, batch[1]) for own in (batch[0], jacobian))
    close(found.variance, variance)
    close(found.probs, dense.probs)
    narrow = bnncore.convert(posterior, dtype="float32")
    close(narrow.predict(*batch[:2]).variance, variance, rtol=1e-4)
    values, prior = np.linalg.eigvalsh(wanted), posterior.tune().prior_precision
    close((values / (values + prior)).sum(), prior * size, rtol=1e-6)  # MacKay's condition


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_draws_have_the_covariance(shape):
    batch, settings, jacobian = problem(*shape, 0)
    summary = Summary.of(*batch, structure=Kronecker(largest_factor=4), **settings)
    posterior = LaplaceApproximation.from_summary(np.zeros(jacobian.shape[2]), summary)
    weights = posterior.sample(20_000, rng=0)
    close(np.cov(weights.T), posterior.covariance(), atol=0.03)
    drawn = np.exp(batch[1][:2] + np.einsum("ncd,sd->snc", jacobian[:2], weights))
    layer = LayerJacobian(batch[0].activations[:2])
    found = posterior.predict(layer, batch[1][:2], samples=20_000, rng=1).probs
    close(found, (drawn / drawn.sum(-1, keepdims=True)).mean(0), atol=0.01)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sums_and_earlier_posteriors(shape):
    batch, settings, jacobian = problem(*shape, 2)
    summary, zeros = (
        Summary.of(*batch, structure=Kronecker(largest_factor=4), **settings),
        np.zeros(jacobian.shape[2]),
    )
    twice = 2 * wanted_matrix(batch, settings, False)
    for total in (summary + summary, 2 * summary, summary.add(*batch, settings["sample_weight"])):
        assert total.curvature[0].reduced
        close(total.curvature[0].matrix(), twice, atol=1e-10)
    whole = Summary.of(*batch, structure="kron", **settings)
    for own in (summary, whole):
        prior = LaplaceApproximation.from_summary(zeros, own).precision
        later = LaplaceApproximation.from_summary(zeros, summary, prior_precision=prior)
        close(later.covariance(), np.linalg.inv(twice + np.eye(len(zeros))), atol=1e-12)
    with pytest.raises(bnncore.ShapeError, match="largest_factor"):
        summary + whole


@pytest.mark.parametrize("structure", ["kron", "ekfac"])
def test_the_memory_limit_counts_and_the_name_says_so(structure, memory_limit):
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 513)), torch.ones(1, 2)
    settings = {"likelihood": "regression", "subset": "all", "output_samples": 1}
    laplace = fit_laplace(model, [(x, model(x))], structure=structure, **settings)
    assert list(laplace.structures.values()) == [structure] * 2 + [f"{structure}-diag"] * 2


@pytest.mark.parametrize("structure", ["kron", "ekfac", "diag", "lowrank"])
def test_many_classes_need_no_square_array(structure):
    rng, classes = np.random.default_rng(0), 10_001
    batch = LayerJacobian(rng.normal(size=(3, 2))), rng.normal(size=(3, classes)), [0, 1, 2]
    tracemalloc.start()
    try:
        summary = Summary.of(*batch, likelihood="classification", structure=structure, rank=2)
        posterior = LaplaceApproximation.from_summary(np.ones(2 * classes), summary)
        if structure != "lowrank":
            posterior.predict(*batch[:2])
            posterior.predict(*batch[:2], samples=2, rng=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < classes**2 / 2


@pytest.mark.parametrize("kind", [Kronecker, CorrectedKronecker])
@pytest.mark.parametrize("largest", [0, 1e4, None, True])
def test_the_largest_factor_is_a_positive_integer(kind, largest):
    with pytest.raises(bnncore.InvalidValueError, match="largest_factor must be an integer"):
        kind(largest_factor=largest)
