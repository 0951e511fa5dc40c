"""Fitting and training with each likelihood, and with a log density alone."""

import importlib

import numpy as np
import pytest
import torch
import unit_level
from extensions import Counts, as_diagonal, variant
from scipy import special, stats
from torch import distributions, nn
from torch_models import brute_force

import bnn_adapters.torch as bnn
import bnncore
from bnn_conformance.extensions import check_likelihood
from bnncore import InvalidValueError, LaplaceApproximation, ShapeError, Summary, metrics
from bnncore.likelihoods import Gaussian, Heteroscedastic, Poisson, StudentT

RNG = np.random.default_rng(0)
J, F, W = RNG.normal(size=(9, 2, 4)), RNG.normal(size=(9, 2)) / 2, RNG.normal(size=4)
# Each likelihood, SciPy's distribution of its targets, and its Fisher information.
KNOWN = {
    "poisson": (Poisson(), lambda f: stats.poisson(np.exp(f)), np.exp),
    "student_t": (StudentT(3, 0.5), lambda f: stats.t(3, f, 0.5), lambda f: 4 / 6 / 0.25 + 0 * f),
    "heteroscedastic": (
        Heteroscedastic(),
        lambda f: stats.norm(f[..., 0], np.exp(f[..., 1])),
        lambda f: np.stack([np.exp(-2 * f[..., 1]), 2 + 0 * f[..., 1]], axis=-1),
    ),
}


def log_density(name, f, y):
    own = KNOWN[name][1](f)
    return own.logpmf(y) if name == "poisson" else own.logpdf(y)


def targets(name, f=F):
    if name in KNOWN:
        return KNOWN[name][1](f).rvs(random_state=1)
    return {"regression": f[::-1], "classification": f.argmin(-1), "binary": 1.0 * (f < 0.2)}[name]


def fitted(j, f, y, likelihood, **options):
    return LaplaceApproximation.from_summary(
        W, Summary.of(j, f, y, likelihood=likelihood, **options)
    )


@pytest.mark.parametrize("name", KNOWN)
def test_each_passes_the_check_and_has_every_constant(name):
    likelihood, known, _ = KNOWN[name]
    y = targets(name)
    check_likelihood(likelihood, F[:3], y[:3], draw=lambda f, rng: known(f).rvs(random_state=rng))
    found = bnncore.negative_log_likelihood(F.tolist(), y.tolist(), likelihood=likelihood)
    assert found == pytest.approx(-log_density(name, F, y).sum(), rel=1e-13)
    assert type(Summary.of(J, F, y, likelihood=name).likelihood) is type(likelihood)


def test_an_impossible_count_has_no_probability():
    y = np.array([[-1], [0.5], [2.5], [2]])
    np.testing.assert_allclose(Poisson().log_prob(0 * y, y), stats.poisson.logpmf(y[:, 0], 1))


def test_the_check_finds_a_wrong_gradient():
    wrong = variant(Counts, gradient=lambda self, f, y: np.exp(f) - y)
    with pytest.raises(AssertionError, match="opposite sign"):
        check_likelihood(wrong, F, targets("poisson"), saves=False)


@pytest.mark.parametrize(
    ("likelihood", "f", "y", "error", "words"),
    [
        ("poisson", F, F, InvalidValueError, "whole numbers from 0 up"),
        ("poisson", F, 0 * F - 1, InvalidValueError, r"has -1 at \(0, 0\)"),
        ("student_t", F, F * np.nan, InvalidValueError, "finite"),
        ("heteroscedastic", F, F, ShapeError, r"must have \(9,\)"),
        ("heteroscedastic", F[:, :1], F[:, 0], ShapeError, "two outputs for each target"),
        (lambda f, y: -f, F, F, InvalidValueError, "LogDensity"),
    ],
)
def test_impossible_targets_are_refused(likelihood, f, y, error, words):
    with pytest.raises(error, match=words):
        Summary.of(J[:, : f.shape[1]], f, y, likelihood=likelihood)


@pytest.mark.parametrize("settings", [{"degrees": 0}, {"scale": -1}, {"degrees": np.inf}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(InvalidValueError, match=next(iter(settings))):
        StudentT(**settings)


@pytest.mark.parametrize("name", [*KNOWN, "classification", "binary", "regression"])
def test_what_a_weight_means(name):
    weight, y = np.array([2, 0, 3, 1, 1, 1, 2, 1, 1]), targets(name)
    rows = np.repeat(np.arange(9), weight)
    weighted = fitted(J, F, y, name, sample_weight=weight)
    repeated = fitted(J[rows], F[rows], y[rows], name)
    np.testing.assert_allclose(weighted.covariance(), repeated.covariance(), atol=1e-12)
    loss = bnncore.negative_log_likelihood(F, y, likelihood=name, sample_weight=weight)
    repeated_loss = bnncore.negative_log_likelihood(F[rows], y[rows], likelihood=name)
    seen = weight > 0
    if name == "regression":
        wanted = -stats.norm.logpdf(y[seen], F[seen], weight[seen, None] ** -0.5).sum()
    else:
        wanted = repeated_loss
    assert loss == pytest.approx(wanted)
    gap = weighted.log_marginal_likelihood() - repeated.log_marginal_likelihood()
    assert gap == pytest.approx(repeated_loss - wanted, abs=1e-10)


@pytest.mark.parametrize("name", [*KNOWN, "classification", "binary", "regression"])
def test_the_closed_form_gradient_of_the_loss_is_autograds(name):
    f, y, weight = torch.tensor(F, requires_grad=True), targets(name).copy(), np.arange(9.0)
    bnncore.negative_log_likelihood(
        f, torch.tensor(y), likelihood=name, sample_weight=torch.tensor(weight)
    ).backward()
    found = bnncore.negative_log_likelihood_gradient(F, y, likelihood=name, sample_weight=weight)
    np.testing.assert_allclose(found, f.grad, atol=1e-11)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double(), torch.randn(
        12, 3
    ).double()


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("structure", ["full", "qr", "diag", "kron", "lowrank"])
@pytest.mark.parametrize("name", KNOWN)
def test_a_network_predicts_with_its_outputs_covariance(name, structure, subset, tmp_path):
    (model, x), (likelihood, _, fisher) = network(), KNOWN[name]
    with torch.no_grad():
        model[2].bias[0] += 1000 * (name == "heteroscedastic")  # far from the log deviation
    parameters = {k: v for k, v in model.named_parameters() if subset == "all" or k[0] == "2"}
    f, j = (own.numpy() for own in brute_force(model, x, parameters))
    y = torch.tensor(targets(name, f))
    laplace = unit_level.fit_torch(
        model, [(x, y)], likelihood=likelihood, structure=structure, subset=subset
    )
    if structure in ("full", "qr"):
        precision = np.einsum("nci,ncb,nbj->ij", j, as_diagonal(fisher(f)), j) + np.eye(j.shape[2])
        np.testing.assert_allclose(laplace.covariance(), np.linalg.inv(precision), atol=1e-10)
    bnncore.save(tmp_path / "file", laplace)
    prediction = bnn.attach(bnncore.load(tmp_path / "file"), model).predict(x)
    covariance = np.einsum("nci,ij,nbj->ncb", j, laplace.covariance().numpy(), j)
    if name != "heteroscedastic":
        covariance = np.einsum("ncc->nc", covariance)[..., None, None]
    np.testing.assert_allclose(prediction.member_covariances[0], covariance, atol=1e-10)
    assert prediction.likelihood.__dict__ == likelihood.__dict__
    assert prediction.target_shape == y.shape


@pytest.mark.parametrize("name", KNOWN)
def test_validation_finds_the_best_predictive_density(name):
    # Both outputs move together, so a search that ignored their covariance would choose otherwise.
    rng = np.random.default_rng(3)
    j = np.repeat(rng.normal(size=(40, 1, 4)), 2, axis=1) / 2
    f = np.full((40, 2), 6.0 * (name == "poisson"))
    y = targets(name, f + j[..., 0] * 2)
    posterior = fitted(0 * j, f, y, KNOWN[name][0])
    tuned = posterior.tune(validation=[(j, f, y)])

    def score(factor):
        own = tuned.with_prior(prior_precision=tuned.prior_precision * factor)
        return own.predict(j, f).log_prob(y).sum()

    assert score(1) > max(score(10**0.2), score(10**-0.2))


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_monte_carlo_mixes_the_likelihood_over_the_passes(jax, backend):
    adapter, passes = importlib.import_module(f"bnn_adapters.{backend}"), J.transpose(2, 0, 1)

    def predict(likelihood, **options):
        remaining = iter([bnncore.to_backend(own, backend) for own in passes])
        model = lambda *_, **__: next(remaining)  # noqa: E731
        if backend == "torch":
            model, forward = bnn.BayesianLinear(2, 2), model
            model.forward = forward
        x = bnncore.to_backend(F, backend)
        return adapter.predict_monte_carlo(
            model, x, rng=0, samples=4, likelihood=likelihood, **options
        )

    def check(prediction, y, logs):
        wanted = (special.logsumexp(logs, axis=0) - np.log(4)).reshape(9, -1).sum(1)
        np.testing.assert_allclose(
            prediction.log_prob(bnncore.to_backend(1.0 * y, backend)), wanted
        )

    classes, probs = predict("classification"), special.softmax(passes, axis=-1)
    np.testing.assert_allclose(classes.probs, probs.mean(0))
    np.testing.assert_allclose(
        metrics.entropy_parts(classes).data, special.entr(probs).sum(-1).mean(0)
    )
    for name in ["poisson"] if backend == "jax" else KNOWN:
        check(predict(KNOWN[name][0]), targets(name), log_density(name, passes, targets(name)))
    if backend == "jax":
        return
    for prediction in (predict("regression", noise_variance=0.25), predict(Gaussian(0.25))):
        check(prediction, F, stats.norm.logpdf(F, passes, 0.5))
    np.testing.assert_allclose(predict("binary").probs, special.expit(passes).mean(0))
    y = targets("poisson")
    check(predict(Counts()), y, (y * passes - np.exp(passes)).sum(-1))
    with pytest.raises(InvalidValueError, match="needs a noise"):
        predict("regression")
    with pytest.raises(InvalidValueError, match="noise_variance is for"):
        predict("poisson", noise_variance=1.0)


def student(f):
    return distributions.StudentT(3.0, f, 0.5)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("poisson", lambda f, y: distributions.Poisson(f.exp()).log_prob(y)),
        ("classification", lambda f, y: distributions.Categorical(logits=f).log_prob(y.long())),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_torch_function_gives_the_built_in_posterior(name, function, mode):
    (model, x), y = network(), torch.tensor(targets(name, np.resize(F, (12, 2))))
    with mode():
        found, wanted = (
            unit_level.fit_torch(model, [(x, y)], likelihood=own, subset="all")
            for own in (function, name)
        )
    torch.testing.assert_close(found.predict(x).variance, wanted.predict(x).variance)
    torch.testing.assert_close(found.log_marginal_likelihood(), wanted.log_marginal_likelihood())
    check_likelihood(bnn.LogDensity(function), torch.tensor(F), y[:9], saves=False)


@pytest.mark.parametrize("column", [False, True])
@pytest.mark.parametrize("index", [..., (..., 0)])
def test_a_function_of_one_output_takes_a_column_or_a_vector(column, index):
    j, f, y = map(torch.tensor, (J[:, 0], F[:, 0], F[:, 1:] if column else F[:, 1]))
    summary = Summary.of(j, f, y, likelihood=bnn.LogDensity(lambda f, y: -((f[index] - y) ** 2)))
    np.testing.assert_allclose(summary.curvature[0].matrix(), 2 * J[:, 0].T @ J[:, 0])
    assert summary.totals[1] == pytest.approx(((F[:, 0] - F[:, 1]) ** 2).sum())


ONE_TARGET_PER_ROW = {
    "vector": lambda f, y: f[..., 0] - y,
    "indexed column": lambda f, y: f[..., 0] - y[..., 0],
    "summed column": lambda f, y: (f[..., :1] - y).sum(-1),
    "indexed product": lambda f, y: (f[..., :1] - y)[..., 0],
    "widened vector": lambda f, y: (f[..., :1] - y[..., None]).sum(-1),
}


@pytest.mark.parametrize("shape", [(2, 1), (2, 2), (5, 2), (3, 2, 2)])
@pytest.mark.parametrize("style", ONE_TARGET_PER_ROW)
def test_one_target_per_row_meets_its_own_row_however_the_density_is_written(style, shape):
    def density(outputs, targets):
        return -(ONE_TARGET_PER_ROW[style](outputs, targets) ** 2)

    class Plain(bnncore.extend.Likelihood):
        log_prob, fisher_root = staticmethod(density), None

    f, y = torch.randn(shape).double(), torch.randn(shape[:-1]).double()
    for likelihood in Plain(), bnn.LogDensity(density):
        for targets in y, y[..., None]:
            loss = bnncore.negative_log_likelihood(f, targets, likelihood=likelihood)
            assert torch.isclose(loss, ((f[..., 0] - y) ** 2).sum())


def test_a_density_takes_targets_with_a_spare_last_axis_as_the_built_in_ones_do():
    f, y = torch.randn(3, 3), torch.randn(3, 3)
    squares = bnn.LogDensity(lambda f, y: -((f - y) ** 2))
    loss = bnncore.negative_log_likelihood(f, y[..., None], likelihood=squares)
    assert torch.isclose(loss, ((f - y) ** 2).sum())


def test_summaries_of_different_log_densities_do_not_add():
    def summary(function):
        ones = torch.ones(2, 1)
        return Summary.of(ones, 0 * ones, ones, likelihood=bnn.LogDensity(function))

    first = summary(lambda f, y: -((f - y) ** 2))
    assert (first + summary(lambda f, y: -((f - y) ** 2))).totals[1] == 4
    with pytest.raises(InvalidValueError, match="different log densities"):
        first + summary(lambda f, y: -9 * (f - y) ** 2)


def test_a_hessian_that_is_indefinite_is_refused_and_a_sampler_mends_it():
    j, f, y = map(torch.tensor, (J, F, F + 2 * (np.arange(18).reshape(9, 2) == 5)))
    function, state = (lambda f, y: student(f).log_prob(y)), torch.get_rng_state()
    with pytest.raises(InvalidValueError, match=r"1 of 9 rows.*sample="):
        Summary.of(j, f, y, likelihood=bnn.LogDensity(function))
    density = bnn.LogDensity(function, lambda f: student(f).sample(), samples=2000)
    found = Summary.of(j, f, y, likelihood=density).curvature[0].matrix()
    wanted = 4 / 6 / 0.25 * np.einsum("nci,ncj->ij", J, J)
    np.testing.assert_allclose(found, wanted, atol=0.02 * wanted.max())
    assert torch.equal(torch.get_rng_state(), state)


def test_the_evidence_is_differentiable_in_what_a_function_closes_over():
    j, f, w = map(torch.tensor, (J[:, 0], F[:, 0], W))

    def evidence(precision):
        density = bnn.LogDensity(lambda f, y: -precision * (f - y) ** 2)
        summary = Summary.of(j, f, f + 1, likelihood=density)
        return LaplaceApproximation.from_summary(w, summary).log_marginal_likelihood()

    assert torch.autograd.gradcheck(evidence, torch.tensor(2.0).double().requires_grad_())


def test_a_networks_fit_keeps_no_graph_of_what_a_function_closes_over():
    (model, x), precision = network(), nn.Parameter(torch.ones(()))
    batches = [(x, model(x).detach() + 1)]
    laplace = unit_level.fit_torch(
        model, batches, likelihood=lambda f, y: -precision * (f - y) ** 2
    )
    assert not laplace.update(batches).log_marginal_likelihood().requires_grad


def test_a_jax_function_under_jit(jax):
    from bnn_adapters.jax import LogDensity

    def curvature(density, y):
        return jax.jit(lambda *x: Summary.of(*x, likelihood=density).curvature[0].matrix())(J, F, y)

    def counts(f, y):
        return y * f - jax.numpy.exp(f)

    wanted, y = np.einsum("nci,nc,ncj->ij", J, np.exp(F), J), targets("poisson")
    np.testing.assert_allclose(curvature(LogDensity.wrap(counts), y), wanted)
    cauchy = LogDensity(lambda f, y: -jax.numpy.log1p((f - y) ** 2))
    assert np.isnan(curvature(cauchy, y)).all()
    drawn = LogDensity(cauchy.function, lambda f, key: f + jax.random.cauchy(key, f.shape))
    wanted = np.einsum("nci,ncj->ij", J, J) / 2
    np.testing.assert_allclose(curvature(drawn, y), wanted, atol=0.05 * wanted.max())
