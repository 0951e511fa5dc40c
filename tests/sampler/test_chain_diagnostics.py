"""R-hat and the effective sample sizes, against arviz-stats and known values."""

import math

import array_api_strict
import numpy as np
import pytest
from scipy import signal

import bnncore
from bnncore import effective_sample_size, split_r_hat
from bnncore.sampler import diagnostics


def autoregression(rho, *shape):
    return signal.lfilter([1], [1, -rho], np.random.default_rng(0).standard_normal(shape), axis=0)


def varied(length, chains):
    """Draws ``(length, chains, 2, 4)`` that mix well and badly, with ties and heavy tails."""
    x, first = autoregression(0.6, length, chains, 6), np.arange(chains) == 0
    quantities = [
        autoregression(-0.5, length, chains),
        autoregression(0.99, length, chains),
        x[..., 0] * np.where(first, 0.1, 1),
        x[..., 1] + 3 * first,
        x[..., 2] / x[..., 3],
        np.round(x[..., 4]),
        x[..., 5] > 0.5,
        np.where(first & (chains > 1), 0.25, x[..., 0]),
    ]
    # Few digits, so that float32 holds the draws and their distances from the median exactly.
    return np.round(1024 * np.stack(quantities, axis=-1)).reshape(length, chains, 2, 4)


def ours(draws):
    return split_r_hat(draws), *(effective_sample_size(draws, tail=t) for t in (False, True))


def theirs(draws):
    arviz, axes = (
        pytest.importorskip("arviz_stats.base").array_stats,
        {"chain_axis": 1, "draw_axis": 0},
    )
    return (
        arviz.rhat(draws, method="rank", **axes),
        arviz.ess(draws, method="bulk", **axes),
        arviz.ess(draws, method="tail", prob=(0.05, 0.95), **axes),
    )


@pytest.mark.parametrize("shape", [(1000, 4), (301, 3), (50, 2)])
def test_the_diagnostics_are_those_of_arviz(shape, monkeypatch):
    monkeypatch.setattr(diagnostics, "_ENTRIES", 3 * math.prod(shape))
    np.testing.assert_allclose(ours(varied(*shape)), theirs(varied(*shape)), rtol=1e-9)


def test_one_chain_has_the_sizes_of_arviz_and_its_halves_are_compared():
    draws = varied(400, 1)
    np.testing.assert_allclose(ours(draws)[1:], theirs(draws)[1:], rtol=1e-9)
    assert split_r_hat(draws[..., 0, 0]) < 1.01 < 1.5 < split_r_hat(np.arange(400.0)[:, None])


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax", "strict"])
def test_each_backend_in_float32(backend):
    draws = varied(101, 4).astype("float32")
    given = (
        array_api_strict.asarray(draws, device=array_api_strict.Device("device1"))
        if backend == "strict"
        else bnncore.to_backend(draws, backend)
    )
    for found, wanted in zip(ours(given), theirs(draws.astype(float)), strict=True):
        assert type(found) is type(given) and found.dtype == given.dtype
        np.testing.assert_allclose(bnncore.to_backend(found, "numpy"), wanted, rtol=1e-4)


@pytest.mark.parametrize("rho", [-0.3, 0.0, 0.9])
def test_the_effective_size_of_an_autoregression(rho):
    draws, wanted = 1e6 + autoregression(rho, 5001, 8, 2), 40_000 * (1 - rho) / (1 + rho)
    np.testing.assert_allclose(effective_sample_size(draws), wanted, rtol=0.15)


@pytest.mark.parametrize("values", [[0.1, 0.1], [0.1, 0.7]])
def test_chains_that_never_moved(values):
    assert ours(np.tile(values, (9, 1))) == (math.inf, 0, 0)


def test_draws_that_are_all_as_far_from_their_median():
    assert split_r_hat(np.tile([[1, -1], [-1, 1]], (50, 1))) == pytest.approx(math.sqrt(49 / 50))


@pytest.mark.parametrize("length", range(4, 12))
def test_a_few_draws_that_disagree_are_worth_few(length):
    r_hat, bulk, tail = ours(autoregression(0, length, 2) + np.array([0, 100]))
    assert r_hat > 1.3 and 0 < bulk < 2 * length and 0 < tail < math.inf


@pytest.mark.parametrize("diagnostic", [split_r_hat, effective_sample_size])
@pytest.mark.parametrize(
    ("draws", "words"),
    [
        (np.full((8, 2), math.nan), "NaN"),
        (np.ones((3, 2)), "at least 4 draws"),
        (np.ones(8), "For one chain"),
    ],
)
def test_errors_name_the_cause(diagnostic, draws, words):
    with pytest.raises(bnncore.BnnError, match=words):
        diagnostic(draws)
