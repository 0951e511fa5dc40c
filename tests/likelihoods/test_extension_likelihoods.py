"""A likelihood from outside needs two methods, and gives what dense algebra gives."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from extensions import Counts, Mixed, Spread, as_diagonal, variant
from scipy import stats
from torch import nn
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_conformance.extensions import check_likelihood
from bnncore import LaplaceApproximation, LayerJacobian, Summary, extend
from bnncore.likelihoods import Bernoulli, Categorical, Gaussian

RNG = np.random.default_rng(0)
MIXING = RNG.standard_normal((3, 2))


def problem(name, shape):
    """A likelihood, targets for outputs ``(*shape, c)``, and its curvature written by hand."""
    rng = np.random.default_rng(1)
    return {
        "counts": (Counts(), 3, rng.poisson(2, (*shape, 3)), lambda f: as_diagonal(np.exp(f))),
        "spread": (
            Spread(),
            2,
            rng.standard_normal(shape),
            lambda f: as_diagonal(np.stack([np.exp(-2 * f[..., 1]), 2 + 0 * f[..., 1]], -1)),
        ),
        "mixed": (
            Mixed(MIXING),
            3,
            rng.standard_normal((*shape, 2)),
            lambda f: np.broadcast_to(MIXING @ MIXING.T, (*f.shape, 3)),
        ),
    }[name]


NAMES = ["counts", "spread", "mixed"]


@pytest.mark.parametrize("structure", ["full", "qr", "diag", "lowrank"])
@pytest.mark.parametrize("name", NAMES)
def test_arrays_give_the_dense_posterior_and_evidence(name, structure):
    likelihood, c, y, curvature = problem(name, (9,))
    rng = np.random.default_rng(2)
    j, f, w, weight = (
        rng.normal(size=(9, c, 5)),
        rng.normal(size=(9, c)),
        rng.normal(size=5),
        rng.random(9),
    )
    summary = Summary.of(j, f, y, likelihood=likelihood, structure=structure, sample_weight=weight)
    posterior = LaplaceApproximation.from_summary(w, summary, prior_precision=2.0)
    exact = np.einsum("n,nci,ncb,nbj->ij", weight, j, curvature(f), j)
    precision = (np.diag(np.diag(exact)) if structure == "diag" else exact) + 2 * np.eye(5)
    prediction = posterior.predict(j, f)
    np.testing.assert_array_equal(prediction.mean, f)
    variance = np.einsum("nci,ij,ncj->nc", j, np.linalg.inv(precision), j)
    np.testing.assert_allclose(prediction.variance, variance, rtol=1e-9)
    evidence = weight @ likelihood.log_prob(f, y) + stats.norm(0, 0.5**0.5).logpdf(w).sum()
    evidence += 2.5 * np.log(2 * np.pi) - 0.5 * np.linalg.slogdet(precision)[1]
    np.testing.assert_allclose(posterior.log_marginal_likelihood(), evidence, rtol=1e-9)
    tuned = posterior.tune()
    for factor in (0.98, 1.02):
        near = tuned.with_prior(tuned.prior_precision * factor)
        assert near.log_marginal_likelihood() < tuned.log_marginal_likelihood()
    assert tuned.noise_variance is None


@pytest.mark.parametrize("positions", [(), (4,)])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize("name", NAMES)
def test_networks_give_the_curvature_of_brute_force(name, structure, subset, positions):
    torch.manual_seed(0)
    likelihood, c, y, curvature = problem(name, (7, *positions))
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, c)).double()
    x, weight = torch.randn(7, *positions, 2).double(), torch.rand(7).double()
    batches = [(x[:3], y[:3], weight[:3]), (x[3:], y[3:], weight[3:])]
    laplace = fit_laplace(model, batches, likelihood=likelihood, structure=structure, subset=subset)
    named = {k: v.detach() for k, v in model.named_parameters() if k in laplace.structures}
    parts = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, x))(named).values()
    j = (
        torch.cat(
            [
                part.reshape(7, -1, c, named_part.numel())
                for part, named_part in zip(parts, named.values(), strict=True)
            ],
            -1,
        )
        .detach()
        .numpy()
    )
    f = model(x).detach().numpy().reshape(7, -1, c)
    exact = np.einsum("n,ntci,ntcb,ntbj->ij", weight.numpy(), j, curvature(f), j)
    precision = (np.diag(np.diag(exact)) if structure == "diag" else exact) + np.eye(len(exact))
    np.testing.assert_allclose(laplace.covariance(), np.linalg.inv(precision), atol=1e-10)
    assert laplace.tune(validation=batches).predict(x).variance.shape == (7, *positions, c)


def test_a_dense_root_gives_the_kronecker_factors_of_the_built_in_one():
    def root(self, outputs, targets):
        p = np.exp(outputs) / np.exp(outputs).sum(-1, keepdims=True)
        return as_diagonal(np.sqrt(p)) - p[..., :, None] * np.sqrt(p)[..., None, :]

    a, g, f = RNG.normal(size=(8, 2, 4)), RNG.normal(size=(8, 3, 2, 5)), RNG.normal(size=(8, 3))
    jacobian, y = (
        {"inner": LayerJacobian(a, g), "last": LayerJacobian(a[:, 0])},
        np.eye(3)[[0, 1] * 4],
    )
    found, wanted = (
        Summary.of(jacobian, f, y, likelihood=own, structure="kron", sample_weight=np.arange(8))
        for own in (variant(Counts, fisher_root=root), "classification")
    )
    for own, theirs in zip(found.curvature, wanted.curvature, strict=True):
        np.testing.assert_allclose(own.matrix(), theirs.matrix(), atol=1e-11)


@pytest.mark.parametrize("column", [False, True])
def test_one_output_serves_either_spelling_of_the_density(column):
    def indexed(self, outputs, targets):
        return targets * outputs[..., 0] - np.exp(outputs[..., 0])

    j, f, y = RNG.normal(size=(6, 2)), RNG.normal(size=6), RNG.poisson(2, 6)
    for likelihood in (Counts(), variant(Counts, log_prob=indexed)):
        summary = Summary.of(j, f, y[:, None] if column else y, likelihood=likelihood)
        np.testing.assert_allclose(-summary.totals[1], np.sum(y * f - np.exp(f)))


def test_validation_finds_the_prior_that_quadrature_prefers():
    rng = np.random.default_rng(3)
    x, truth = rng.normal(size=(420, 12)) / 3, rng.normal(size=12)
    y, w = rng.poisson(np.exp(x @ truth)), truth + rng.normal(size=12) / 2
    summary = Summary.of(x[:20], x[:20] @ w, y[:20], likelihood=Counts())
    posterior = LaplaceApproximation.from_summary(w, summary)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def score(own):
        prediction = own.predict(x[20:], x[20:] @ w)
        rates = np.exp(prediction.mean + np.sqrt(prediction.variance) * nodes[:, None])
        return np.log(weights @ stats.poisson(rates).pmf(y[20:]) / weights.sum()).sum()

    scores = [score(posterior.with_prior(10**k)) for k in np.arange(-2, 4, 0.1)]
    tuned = posterior.tune(validation=[(x[20:], x[20:] @ w, y[20:])])
    assert score(tuned) > max(scores) - 0.5 > max(scores[0], scores[-1]) + 5


def fitted(likelihood, y=(1, 2, 0), **settings):
    j, f = np.arange(6.0).reshape(3, 2), np.zeros(3)
    summary = Summary.of(j, f, y, likelihood=likelihood, **settings)
    return LaplaceApproximation.from_summary(np.ones(2), summary), j, f


def test_what_two_methods_cannot_give_is_refused(tmp_path):
    posterior, j, f = fitted(Counts())
    prediction = posterior.predict(j, f, joint=True)
    assert prediction.sample(2, rng=0).shape == (2, 3)
    for words, call in {
        "no interval": prediction.interval,
        "no log_prob": lambda: prediction.log_prob([1, 2, 0]),
        "no total_variance": lambda: prediction.total_variance,
        "no estimate for leaving": lambda: posterior.tune(leave_one_out=[(j, f, [1, 2, 0])]),
        "samples= is for class": lambda: posterior.predict(j, f, samples=5, rng=0),
        'not for "Counts"': lambda: posterior.with_prior(1.0, noise_variance=2.0),
        "it is for regression": lambda: posterior.update(j, f),
        "bnncore.extend.record": lambda: bnncore.save(tmp_path / "file", posterior),
    }.items():
        with pytest.raises(bnncore.InvalidValueError, match=words):
            call()
    with pytest.raises(AttributeError, match="Only a prediction of classes"):
        _ = prediction.probs


@pytest.mark.parametrize(
    ("likelihood", "words"),
    [
        (
            variant(Counts, log_prob=lambda self, f, y: y * f),
            r"log_prob must give the shape \(3,\)",
        ),
        (
            variant(Counts, log_prob=lambda self, f, y: f[..., 0] * np.nan),
            "log_prob must be finite",
        ),
        (variant(Counts, fisher_root=lambda self, f, y: np.exp(f)), "return DiagonalRoot"),
        (
            variant(Counts, fisher_root=lambda self, f, y: f[..., None] * np.nan),
            "root must be finite",
        ),
        (variant(Counts, fisher_root=lambda self, f, y: extend.DiagonalRoot(f[:, 0])), "must give"),
        (Counts, r"Pass an instance: Counts\(...\)"),
        ("counts", "must be one of .*'binary'.* or a bnncore.extend.Likelihood"),
    ],
)
def test_errors_name_the_method(likelihood, words):
    with pytest.raises(bnncore.BnnError, match=words):
        fitted(likelihood)


def test_a_constant_root_is_told_from_a_diagonal_of_the_same_shape():
    j, mixing, f = RNG.normal(size=(3, 3, 2)), *RNG.normal(size=(2, 3, 3))
    found = Summary.of(j, f, f, likelihood=Mixed(mixing)).curvature[0].matrix()
    np.testing.assert_allclose(found, np.einsum("nci,cb,nbj->ij", j, mixing @ mixing.T, j))
    with pytest.raises(bnncore.ShapeError, match="return DiagonalRoot"):
        Summary.of(j, f, f, likelihood=variant(Counts, fisher_root=lambda self, f, y: np.exp(f)))


def test_a_built_in_likelihood_cannot_be_changed_by_a_subclass():
    with pytest.raises(bnncore.InvalidValueError, match="closed forms would ignore"):
        variant(Gaussian, log_prob=Counts.log_prob)


def test_summaries_add_only_under_the_same_settings():
    j, f, y = RNG.normal(size=(4, 3, 2)), RNG.normal(size=(4, 3)), RNG.normal(size=(4, 2))
    first, second, other = (Summary.of(j, f, y, likelihood=Mixed(m * MIXING)) for m in (1, 1, 2))
    np.testing.assert_allclose((first + second).totals, first.add(j, f, y).totals)
    with pytest.raises(bnncore.InvalidValueError, match="differs in mixing"):
        first + other
    with pytest.raises(bnncore.InvalidValueError, match='"Mixed" and "Counts"'):
        first + Summary.of(j, f, np.ones((4, 3)), likelihood=Counts())


@pytest.mark.parametrize("name", ["counts", "mixed"])
def test_plain_and_record_likelihoods_trace(name, jax):
    likelihood, c, y, _ = problem(name, (6,))
    j, f = RNG.normal(size=(6, c, 4)), RNG.normal(size=(6, c))

    def posterior(j, f, y, likelihood):
        return LaplaceApproximation.from_summary(
            j[0, 0], Summary.of(j, f, y, likelihood=likelihood)
        )

    own = bnncore.to_backend(likelihood, "jax")
    traced = jax.jit(lambda *arrays: posterior(*arrays, own))(j, f, y)
    np.testing.assert_allclose(traced.covariance(), posterior(j, f, y, likelihood).covariance())


def test_plugins_offer_names():
    def plugin(**names):
        return SimpleNamespace(bnncore_likelihoods=extend.hookimpl(lambda: names))

    extend.register(
        "first", plugin(counts=Counts, binary=Counts(), mixed=Mixed, odd=3, twice=Counts)
    )
    extend.register("second", plugin(twice=Spread))
    try:
        assert type(fitted("counts")[0].summary.likelihood) is Counts
        assert type(fitted("binary", (1, 0, 0))[0].summary.likelihood) is Bernoulli
        for name, words in {
            "twice": r"\['first', 'second'\] all offer",
            "mixed": "cannot be made from its name alone",
            "odd": "Plugin 'first' offers 3",
            "unknown": "must be one of .*'counts'",
        }.items():
            with pytest.raises(bnncore.BnnError, match=words):
                fitted(name)
    finally:
        extend.unregister("first")
        extend.unregister("second")


def test_built_in_densities_are_those_of_scipy():
    f, y = RNG.normal(size=(2, 4, 3)), RNG.integers(3, size=(2, 4))
    p = np.exp(f) / np.exp(f).sum(-1, keepdims=True)
    wanted = np.log(np.take_along_axis(p, y[..., None], -1)[..., 0])
    np.testing.assert_allclose(Categorical().log_prob(f, y), wanted)
    np.testing.assert_allclose(Categorical().log_prob(f, np.eye(3)[y]), wanted)
    yes = np.eye(3)[y]
    wanted = stats.bernoulli(1 / (1 + np.exp(-f))).logpmf(yes).sum(-1)
    np.testing.assert_allclose(Bernoulli().log_prob(f, yes), wanted)
    wanted = stats.norm(f, [1, 2, 3]).logpdf(yes).sum(-1)
    np.testing.assert_allclose(Gaussian([1, 4, 9]).log_prob(f, yes), wanted)


F3, F2 = (
    np.random.default_rng(4).normal(size=(5, 3)),
    np.random.default_rng(5).normal(size=(5, 2)) / 2,
)
COUNTS = np.random.default_rng(6).poisson(2, (5, 3))


def draw_spread(outputs, rng):
    return rng.normal(outputs[:, 0], np.exp(outputs[:, 1]))


def test_right_likelihoods_pass_the_check():
    check_likelihood(Gaussian(), F3, COUNTS)
    check_likelihood(Gaussian([0.5, 1, 3]), F3, COUNTS)
    check_likelihood(Categorical(), F3, [0, 2, 1, 1, 0])
    check_likelihood(Bernoulli(), torch.tensor(F3), torch.tensor(COUNTS > 1))
    check_likelihood(Mixed(MIXING), F3, F2)
    check_likelihood(Counts(), F3, COUNTS, draw=lambda f, rng: rng.poisson(np.exp(f)), saves=False)
    check_likelihood(Spread(), F2, F3[:, 0], draw=draw_spread, saves=False)


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"fisher_root": lambda self, f, y: as_diagonal(np.exp(f))}, "return the root, not"),
        ({"fisher_root": lambda self, f, y: as_diagonal(np.exp(f / 2)) * 1.01}, "1.02 times"),
        ({"fisher_root": lambda self, f, y: np.exp(f / 2)[..., None]}, "Only the diagonal"),
        ({"log_prob": lambda self, f, y: np.sum(y * f - np.exp(f), axis=1)}, "axis of positions"),
        (
            {"log_prob": lambda self, f, y: np.sum(y * f - np.exp(f), -1) / len(f)},
            "first row alone",
        ),
        ({"log_prob": lambda self, f, y: np.sum(y * f - np.exp(f))}, "must give the shape"),
        ({"log_likelihood": lambda self, totals, normalized: totals[1]}, "Check totals"),
        ({"curvature_scale": lambda self, like: np.asarray(2.0)}, "Check stored_root"),
        ({"predictive_log_prob": lambda self, f, v, y: v.sum(-1)}, "must be log_prob"),
    ],
)
def test_the_check_finds_a_broken_likelihood(methods, words):
    with pytest.raises(AssertionError, match=words):
        check_likelihood(variant(Counts, **methods), F3, COUNTS, saves=False)


def test_the_check_averages_over_drawn_targets():
    def unit_root(self, f, y):
        return as_diagonal(np.stack([np.exp(-f[..., 1]), np.ones_like(y)], -1))

    def unnormalised(self, f, y):
        return Spread().log_prob(f, y) + f[..., 1]

    for likelihood, draw, words in [
        (Spread(), None, "pass draw="),
        (variant(Spread, fisher_root=unit_root), draw_spread, "not the Fisher information"),
        (variant(Spread, log_prob=unnormalised), draw_spread, "lacks a term"),
        (Spread(), draw_spread, "Pass saves=False"),
    ]:
        with pytest.raises(AssertionError, match=words):
            check_likelihood(likelihood, F2, F3[:, 0], draw=draw)
