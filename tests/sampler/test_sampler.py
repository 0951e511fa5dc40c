"""The sampler, against known moments, blackjax's integrator, and autograd."""

import math
from dataclasses import replace

import array_api_strict
import numpy as np
import pytest
import torch
from scipy import special

import bnncore
from bnncore import MCLMC, MLP, NetworkDensity
from bnncore.backend import backend_of

SILENT = pytest.mark.filterwarnings("error::bnncore.BnnWarning")


def gaussian(mean, deviation):
    def density(x):
        z = (x - mean) / deviation
        return -0.5 * backend_of(x).xp.sum(z * z, axis=1), -z / deviation

    return density


def normals(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def assert_moments(chains, mean, variance, within=0.1):
    draws = bnncore.to_backend(chains.draws, "numpy")
    assert np.abs((draws.mean(axis=(0, 1)) - mean) / np.sqrt(variance)).max() < within
    np.testing.assert_allclose(draws.var(axis=(0, 1)), variance, rtol=within)


SCALES = np.logspace(-4, 4, 9)
KNOWN = {
    "scales": (gaussian(0.0, SCALES), 0.0, SCALES**2),
    "far": (gaussian(1000.0, 1.0), 1000.0, 1.0),
    "skewed": (
        lambda x: (np.sum(2 * x - np.exp(x), axis=1), 2 - np.exp(x)),
        special.digamma(2),
        special.polygamma(1, 2),
    ),
    "corner": (lambda x: (-np.sum(np.abs(x), axis=1), -np.sign(x)), 0.0, 2.0),
}


@SILENT
@pytest.mark.parametrize("name", KNOWN)
def test_known_moments(name):
    density, mean, variance = KNOWN[name]
    assert_moments(MCLMC(density).sample(normals(192, 9), 500, rng=0, thin=2), mean, variance)


@SILENT
def test_chains_turn_back_where_there_is_no_density():
    def half(x):
        return np.where((x > 0).all(axis=1), -0.5 * np.sum(x * x, axis=1), -np.inf), -x

    chains = MCLMC(half).sample(np.ones((128, 2)), rng=0, warm_up=400)
    assert (chains.draws > 0).all() and chains.rejected.min() > 0
    assert_moments(chains, math.sqrt(2 / math.pi), 1 - 2 / math.pi)


def test_the_bias_follows_the_tolerance():
    def bias(tolerance):
        sampler = MCLMC(gaussian(0.0, 1.0), tolerance=tolerance)
        return abs(sampler.sample(normals(32, 100), 400, rng=0, warm_up=400).draws.var() - 1)

    assert bias(1e-4) < 0.02 < 0.04 < bias(0.1)


@SILENT
@pytest.mark.parametrize("backend", ["torch", "jax", "strict"])
@pytest.mark.long
def test_other_backends_in_float32(backend):
    start = normals(128, 3).astype("float32")
    start = (
        array_api_strict.asarray(start, device=array_api_strict.Device("device1"))
        if backend == "strict"
        else bnncore.to_backend(start, backend)
    )
    chains = MCLMC(lowered(gaussian(3.0, 0.5), 1e7)).sample(start, 100, rng=0, warm_up=140)
    assert type(chains.draws) is type(start) and chains.draws.dtype == start.dtype
    assert_moments(chains, 3.0, 0.25)
    assert float(chains.effective_sample_size[0]) > 1000


def test_a_step_is_that_of_blackjax(jax):
    integrators = pytest.importorskip("blackjax.mcmc.integrators")
    jnp, scale = jax.numpy, np.linspace(0.5, 2, 6)

    def log_density(x):
        return jnp.sum(2 * x - jnp.exp(x)) - (x[0] * x[1]) ** 2

    sampler = MCLMC(jax.vmap(jax.value_and_grad(log_density)), tolerance=1.0, memory=1e30)
    state = sampler.init(jnp.asarray(normals(1, 6)), rng=0)
    state = replace(state, step_size=jnp.full(1, 0.7), scale=jnp.asarray(scale[None]))
    ours, info = jax.jit(sampler.step)(state, rng=jax.random.key(0), rate=0.0)
    start = integrators.new_integrator_state(log_density, state.position[0], state.velocity[0])
    theirs, kinetic = integrators.isokinetic_mclachlan(log_density, scale**2)(start, 0.7)
    np.testing.assert_allclose(ours.position[0], theirs.position, rtol=1e-12)
    np.testing.assert_allclose(ours.velocity[0], theirs.momentum, rtol=1e-10)
    error = kinetic - theirs.logdensity + start.logdensity
    np.testing.assert_allclose(info.energy_error[0], error, rtol=1e-8)


def test_steps_are_pure_and_tune_the_step_size():
    sampler, rng = MCLMC(gaussian(0.0, 1.0), tolerance=1e-3), np.random.default_rng(0)
    state = first = sampler.init(normals(50, 20), rng=0)
    before = first.position.copy()
    for rate in [0.05] * 100 + [0.005] * 200:
        state, _ = sampler.step(state, rng=rng, rate=rate)
    errors = []
    for _ in range(100):
        state, info = sampler.step(state, rng=rng, rate=0)
        errors.append(info.energy_error)
    assert 0.5e-3 < np.mean(np.square(errors)) / 20 < 2e-3
    np.testing.assert_array_equal(first.position, before)
    once, twice = (sampler.step(first, rng=1)[0].velocity for _ in range(2))
    np.testing.assert_array_equal(once, twice)


@SILENT
@pytest.mark.parametrize("structure", ["full", "kron", "lowrank"])
def test_a_laplace_posterior_preconditions_a_correlated_one(structure):
    x = normals(200, 1) + 0.01 * normals(200, 4)[::-1]
    y, line = x.sum(axis=1), MLP.of([np.zeros((1, 4))], [np.zeros(1)])
    design = np.c_[x, np.ones(200)]
    covariance = np.linalg.inv(design.T @ design / 0.01 + np.eye(5))
    mean = covariance @ design.T @ y / 0.01
    summary = bnncore.Summary.of(
        line.linearize(x)[1], design @ mean, y, structure=structure, noise_variance=0.01, rank=5
    )
    laplace = bnncore.LaplaceApproximation.from_summary(mean, summary)
    sampler = MCLMC(NetworkDensity.of(line, x, y, noise_variance=0.01))
    assert_moments(
        sampler.sample(laplace, 400, rng=0, warm_up=200, chains=32), mean, np.diag(covariance)
    )


def test_chains_that_disagree_are_reported():
    def two_peaks(x):
        return gaussian(20 * np.sign(x) * [1, 0], 1.0)(x)

    with pytest.warns(bnncore.BnnWarning, match="R-hat is .* in coordinate 0"):
        MCLMC(two_peaks).sample([[-20, 0], [20, 0]], 100, rng=0, warm_up=100)


@pytest.mark.parametrize(("narrow", "wide"), [(4, 4), (1, 63)])
def test_chains_in_a_narrow_mode_are_kept_and_reported(narrow, wide):
    def with_a_needle(x):
        needle = x[:, :1] > 50
        return gaussian(100 * needle, np.where(needle, 1e-6, 1.0))(x)

    start = np.repeat([[100.0, 100], [0, 0]], [narrow, wide], axis=0)
    with pytest.warns(bnncore.BnnWarning, match="disagree.*never met"):
        draws = MCLMC(with_a_needle).sample(start, 400, rng=0, warm_up=400).draws
    assert draws.shape == (400, narrow + wide, 2)
    assert draws[:, :narrow].std() == pytest.approx(1e-6, rel=0.2)


def test_a_chain_that_cannot_move_is_refused():
    def with_a_point(x):
        log_density, gradient = gaussian(0.0, 1.0)(x)
        return np.where((x[:, 0] < 8) | (x == 9).all(axis=1), log_density, -np.inf), gradient

    with pytest.raises(bnncore.InvalidValueError, match=r"chains \[1\] of 3 stalled"):
        MCLMC(with_a_point).sample([[0, 0], [9, 9], [1, 0]], 20, rng=0, warm_up=100)


def test_a_spread_that_the_dtype_cannot_hold_is_refused():
    with pytest.raises(bnncore.InvalidValueError, match=r"stalled.*float64"):
        MCLMC(gaussian(1e7, 1.0)).sample(np.full((4, 3), 1e7, "float32"), 20, rng=0, warm_up=100)


def lowered(density, constant, factor=1.0):
    def changed(x):
        log_density, gradient = density(x)
        return log_density - constant, factor * gradient

    return changed


@SILENT
@pytest.mark.parametrize("constant", [1e7, 1e10])
@pytest.mark.parametrize("name", ["normal", "skewed", "corner"])
def test_a_large_constant_in_float32_changes_nothing(name, constant):
    density, mean, variance = KNOWN.get(name, (gaussian(0.0, 1.0), 0.0, 1.0))
    sampler = MCLMC(lowered(density, constant))
    chains = sampler.sample(normals(192, 3).astype("float32"), 200, rng=0, warm_up=200, thin=8)
    assert_moments(chains, mean, variance)


@SILENT
def test_a_regression_of_heavy_rows_in_float32():
    x, y = normals(100, 2), normals(300)[200:]
    design, weight = np.c_[x, np.ones(100)], np.full(100, 1e5)
    covariance = np.linalg.inv(1e5 * design.T @ design + np.eye(3))
    line = MLP.of([np.zeros((1, 2), "float32")], [np.zeros(1, "float32")])
    sampler = MCLMC(NetworkDensity.of(line, x, y, sample_weight=weight))
    chains = sampler.sample(np.zeros((32, 3), "float32"), 400, rng=0, warm_up=300)
    assert chains.log_density.max() < -1e7
    assert_moments(chains, covariance @ design.T @ (weight * y), np.diag(covariance))


@pytest.mark.parametrize("constant", [0.0, 1e5, 1e7])
@pytest.mark.parametrize("factor", [2.0, 1.1, 0.0, -1.0, np.array([1, 1, 2], "float32")])
def test_a_wrong_gradient_is_refused_under_any_constant(factor, constant):
    sampler = MCLMC(lowered(gaussian(0.0, 1.0), constant, factor))
    with pytest.raises(bnncore.InvalidValueError, match="does not match"):
        sampler.sample(normals(4, 3).astype("float32"), rng=0)


def test_a_wrong_gradient_is_refused_in_a_coordinate_that_a_narrow_one_hides():
    sampler = MCLMC(lowered(gaussian(0.0, np.array([1e-3, 1e3])), 0.0, np.array([1, 2])))
    with pytest.raises(bnncore.InvalidValueError, match="does not match"):
        sampler.sample(np.zeros((4, 2)), 20, rng=0, warm_up=300)


def test_a_term_that_the_gradient_lacks_is_refused_under_a_constant():
    sampler = MCLMC(lambda x: (np.sum(2 * x - np.exp(x), axis=1) - 1e7, 1 - np.exp(x)))
    with pytest.raises(bnncore.InvalidValueError, match="does not match"):
        sampler.sample(normals(8, 5).astype("float32"), 20, rng=0, warm_up=100)


def test_a_gradient_that_rounding_leaves_unchecked_is_refused():
    def bounded(x):
        return np.where((abs(x) < 2).all(axis=1), -0.5 * np.sum(x * x, axis=1), -np.inf), -2 * x

    with pytest.raises(bnncore.InvalidValueError, match=r"cannot be checked.*float64"):
        MCLMC(lowered(bounded, 1e7)).sample(np.zeros((4, 2), "float32"), rng=0)


@pytest.mark.filterwarnings("ignore:The chains disagree")
@pytest.mark.parametrize(
    "density",
    [
        lambda x: (np.sum(np.cos(20 * x) - x * x / 2, axis=1), -x - 20 * np.sin(20 * x)),
        lambda x: (-np.sum(np.log1p(x * x), axis=1), -2 * x / (1 + x * x)),
        lambda x: (np.where((x > 0).all(axis=1), -np.sum(x, axis=1), -1e30), -np.ones_like(x)),
    ],
    ids=["ripples", "heavy tails", "a finite wall"],
)
def test_a_right_gradient_of_an_awkward_density_passes(density):
    for seed in range(5):
        MCLMC(density).sample(np.ones((1, 3)), 20, rng=seed, warm_up=20)


@pytest.mark.parametrize(
    ("density", "start", "words"),
    [
        (lambda x: (-0.5 * np.sum(x * x, axis=1), -2 * x), normals(4, 3), "does not match"),
        (lambda x: -np.sum(x * x, axis=1), normals(4, 3), "must return the log densities"),
        (lambda x: (np.sum(x * x), x), normals(4, 3), "must return the log densities"),
        (gaussian(np.zeros(3), 1.0), normals(4, 3).astype("float32"), "dtypes"),
        (lambda x: (np.full(len(x), -np.inf), x), normals(4, 3), "log density at the start"),
        (gaussian(0.0, 1.0), normals(4, 1), "two dimensions"),
        (gaussian(0.0, 1.0), normals(4), r"\(chains, d\)"),
        (gaussian(0.0, 1.0), [[0, math.nan]], "NaN"),
    ],
)
def test_errors_name_the_cause(density, start, words):
    with pytest.raises(bnncore.BnnError, match=words):
        MCLMC(density).sample(start, rng=0)


D = torch.distributions
DENSITIES = {
    "regression": (1, lambda o, y: D.Normal(o[:, 0], 1.0).log_prob(y)),
    "heteroscedastic": (2, lambda o, y: D.Normal(o[:, 0], o[:, 1].exp()).log_prob(y)),
    "student_t": (1, lambda o, y: D.StudentT(4.0, o[:, 0]).log_prob(y)),
    "poisson": (1, lambda o, y: D.Poisson(o[:, 0].exp()).log_prob(y)),
    "classification": (3, lambda o, y: D.Categorical(logits=o).log_prob(y)),
    "binary": (1, lambda o, y: D.Bernoulli(logits=o[:, 0]).log_prob(y)),
}


@pytest.mark.parametrize("rows", [3, 20_000])
@pytest.mark.parametrize("likelihood", DENSITIES)
def test_a_networks_density_is_that_of_autograd(likelihood, rows):
    (width, log_prob), rng = DENSITIES[likelihood], np.random.default_rng(0)
    shapes = [(5, 2), (4, 5), (width, 4)]
    network = MLP.of(
        *zip(*((np.zeros(s), np.zeros(s[0])) for s in shapes), strict=True), activation="tanh"
    )
    x, y, weight = rng.normal(size=(rows, 2)), rng.integers(2, size=rows), rng.random(rows)
    weights = 0.5 * rng.normal(size=(3, len(network.weights)))
    prior = rng.random(weights.shape[1])
    density = NetworkDensity.of(
        network, x, y, likelihood=likelihood, prior_precision=prior, sample_weight=weight
    )
    for own, value, gradient in zip(weights, *density(weights), strict=True):
        w, a = torch.tensor(own, requires_grad=True), torch.tensor(x)
        for layer, (o, i) in zip(w.split([o * (i + 1) for o, i in shapes]), shapes, strict=True):
            outputs = a @ layer.view(o, -1)[:, :i].T + layer.view(o, -1)[:, i]
            a = outputs.tanh()
        logs = log_prob(outputs, torch.tensor(y).double())
        total = torch.tensor(weight) @ logs - torch.tensor(prior) @ w**2 / 2
        assert value == pytest.approx(total.item(), rel=1e-7)
        np.testing.assert_allclose(gradient, torch.autograd.grad(total, w)[0], rtol=1e-9, atol=1e-9)


def test_a_density_that_turns_autograd_on_leaves_no_graph():
    def density(x):
        value = -0.5 * (x.requires_grad_() ** 2).sum(1)
        return value, torch.autograd.grad(value.sum(), x)[0]

    start = torch.zeros(4, 2)
    draws = MCLMC(density).sample(start, 5, rng=0, warm_up=5, check=False).draws
    assert not draws.requires_grad and not start.requires_grad


def test_a_density_outlives_the_buffers_of_its_data():
    x, y, weight = np.ones((3, 1)), np.ones(3), np.ones(3)
    density = NetworkDensity.of(MLP.of([[[0.0]]], [[0.0]]), x, y, sample_weight=weight)
    before = density(np.ones((1, 2)))
    for buffer in x, y, weight:
        buffer += 1
    np.testing.assert_equal(density(np.ones((1, 2))), before)
