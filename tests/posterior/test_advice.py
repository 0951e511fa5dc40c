"""Each piece of advice in an error works when it is followed where the error came from."""

import re

import dask.array as da
import numpy as np
import pytest
import torch
import unit_level

import bnn_adapters.dask
import bnn_adapters.torch
import bnncore

Laplace = bnncore.LaplaceApproximation


def by_fit(j, **settings):
    return Laplace.fit(j[0], j, j[:, 0], **settings)


def by_batches(j, **settings):
    return Laplace.fit_batches(j[0], [(j, j[:, 0])], **settings)


def by_dask(j, **settings):
    return bnn_adapters.dask.fit_laplace(j[0], da.asarray(j), j[:, 0], **settings)


def by_summary(j, prior_precision=1.0, **settings):
    summary = bnncore.Summary.of(bnncore.LayerJacobian(j), j[:, 0], j[:, 0], **settings)
    return Laplace.from_summary(j[0], summary, prior_precision=prior_precision)


def by_model(j, structure="full", **settings):
    x = torch.tensor(j)
    model = torch.nn.Linear(j.shape[1], 1, bias=False, dtype=x.dtype)
    return unit_level.fit_torch(
        model, [(x, x[:, :1])], likelihood="regression", structure=structure, **settings
    )


def by_kron_model(j, structure="kron", **settings):
    return by_model(j, structure, **settings)


ENTRIES = [by_fit, by_batches, by_dask, by_summary, by_model, by_kron_model]
TWINS = np.float32([[1, 1], [2, 2], [3, 3]])


def message(error, call, *arguments, **settings):
    with pytest.raises(error) as caught:
        call(*arguments, **settings)
    return str(caught.value)


def arguments_in(text):
    return [{name: value} for name, value in re.findall(r'(\w+)="(\w+)"', text)]


@pytest.mark.parametrize("entry", ENTRIES)
def test_advice_for_a_singular_matrix(entry):
    text = message(bnncore.NotPositiveDefiniteError, entry, TWINS, prior_precision=1e-7)
    assert "either float64 or a larger prior_precision" in text
    by_solver, by_structure = arguments_in(text)
    argument = by_solver if entry in (by_fit, by_batches, by_dask) else by_structure
    for posterior, prior in (
        (entry(TWINS, prior_precision=1e-7, **argument), 1e-7),
        (entry(TWINS.astype(float), prior_precision=1e-7), 1e-7),
        (entry(TWINS, prior_precision=1.0), 1),
    ):
        wanted = (1 / prior + 1 / (28 + prior)) / 2
        assert float(posterior.covariance()[0, 0]) == pytest.approx(wanted, rel=1e-2)


@pytest.mark.parametrize("entry", ENTRIES)
def test_only_a_prior_is_advised_for_a_dead_column(entry):
    j = TWINS * np.float32([1, 0])
    text = message(bnncore.NotPositiveDefiniteError, entry, j, prior_precision=0)
    assert text.endswith("Use a prior_precision above 0.")
    assert float(entry(j, prior_precision=0.5).covariance()[1, 1]) == pytest.approx(2)


def test_a_fitted_posterior_advises_both_spellings():
    text = message(bnncore.NotPositiveDefiniteError, by_fit(TWINS).with_prior, 1e-7)
    for entry, argument in zip((by_fit, by_summary), arguments_in(text), strict=True):
        entry(TWINS, **argument).with_prior(1e-7)


def follow_the_limit(text, call):
    previous = bnncore.set_memory_limit(int(re.search(r"set_memory_limit\((\d+)\)", text)[1]))
    try:
        call()
    finally:
        bnncore.set_memory_limit(previous)


@pytest.mark.parametrize("rows", [350, 500])
@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry is not by_kron_model])
def test_advice_for_too_large_a_fit(memory_limit, entry, rows):
    j = np.random.default_rng(0).standard_normal((rows, 400))
    text = message(bnncore.TooLargeError, entry, j)
    assert arguments_in(text)[0] == {"structure": "diag"}
    assert "on arrays, by Summary.of and from_summary" in text
    assert "kron" not in text or "for a network or a LayerJacobian" in text
    (entry if entry is by_model else by_summary)(j, structure="diag")
    follow_the_limit(text, lambda: entry(j))


def test_kronecker_curvature_fits_where_it_is_advised(memory_limit):
    x, model = torch.ones(2, 400).double(), torch.nn.Linear(400, 400).double()

    def fit(structure):
        unit_level.fit_torch(model, [(x, x)], likelihood="regression", structure=structure)

    assert 'structure="kron"' in message(bnncore.TooLargeError, fit, "full")
    fit("kron")


def test_advice_for_a_wide_fit_without_a_prior(memory_limit):
    j = np.eye(2, 400)
    for solver in ("cholesky", "qr"):
        text = message(bnncore.TooLargeError, by_fit, j, prior_precision=0, solver=solver)
        assert "Use a prior_precision above 0" in text
        by_fit(j, prior_precision=0.1, solver=solver)


@pytest.mark.parametrize("size", [4000, 13_000])
def test_a_smaller_rank_is_advised_only_if_one_fits(memory_limit, size):
    j = np.eye(2, size)
    text = message(bnncore.TooLargeError, by_summary, j, structure="lowrank")
    ranks = re.findall(r"rank of at most (-?\d+)", text)
    assert ranks == (["22"] if size == 4000 else [])
    for rank in ranks:
        by_summary(j, structure="lowrank", rank=int(rank))
    follow_the_limit(text, lambda: by_summary(j, structure="lowrank"))


def test_one_row_too_large(memory_limit):
    def summarize(width, outputs, units=1):
        layer = bnncore.LayerJacobian(np.ones((8, 2, width)), np.ones((8, outputs, 2, units)))
        zeros = np.zeros((8, outputs))
        return bnncore.Summary.of(layer, zeros, zeros, structure="diag")

    assert (
        summarize(400, 1, 400).curvature[0].values == 32
    ).all()  # it goes in bands of the weight
    text = message(bnncore.TooLargeError, summarize, 3000, 50)
    assert "not even one row" in text
    assert "fewer" not in text
    follow_the_limit(text, lambda: summarize(3000, 50))


@pytest.mark.parametrize(("outputs", "fewer"), [(300, True), (400, False)])
def test_advice_for_too_large_a_prediction(memory_limit, outputs, fewer):
    logits = np.zeros((2, outputs))
    layer, first = (bnncore.LayerJacobian(np.ones((rows, 1))) for rows in (2, 1))
    summary = bnncore.Summary.of(
        layer, logits, [0, 1], likelihood="classification", structure="diag"
    )
    posterior = Laplace.from_summary(logits[0], summary)
    text = message(bnncore.TooLargeError, posterior.predict, layer, logits, joint=True)
    assert ("fewer rows" in text) == fewer
    assert "joint=False" in text
    posterior.predict(layer, logits, joint=False)
    if fewer:
        posterior.predict(first, logits[:1], joint=True)
    else:
        inner = bnncore.LayerJacobian(np.ones((1, 1)), np.ones((1, outputs, outputs)))
        text = message(
            bnncore.TooLargeError, posterior.predict, inner, logits[:1], samples=2, rng=0
        )
        assert "Leave samples out" in text
        posterior.predict(inner, logits[:1])
        assert "Use predict or sample" in message(bnncore.TooLargeError, posterior.covariance)
        posterior.sample(1, rng=0)
