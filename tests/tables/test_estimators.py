"""The scikit-learn estimators, on tables whose truth is known."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bnncore
from bnn_adapters.sklearn import BayesianClassifier, BayesianRegressor, base
from bnncore.tables.ensemble.fitted import Problem
from bnncore.tables.ensemble.link import Link
from bnncore.tables.ensemble.support import NAMES, Targets, link_for

TINY = {"hidden_layer_sizes": 8, "n_chains": 2, "n_steps": 40, "n_draws": 20, "random_state": 0}
SMALL = {"hidden_layer_sizes": (12, 12), "n_chains": 2, "n_steps": 600, "random_state": 0}
GRID = np.linspace(-1.8, 1.8, 50)[:, None]


def inputs(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(-2, 2, (rows, 1)), rng


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def known_failures(estimator):
    check = "check_sample_weight_equivalence_on_dense_data"
    return {check: "it takes weights to be counts"} if estimator.weighting == "relative" else {}


@parametrize_with_checks(
    [BayesianRegressor(**TINY), BayesianClassifier(weighting="counts", **TINY)],
    expected_failed_checks=known_failures,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_search_over_a_pipeline():
    x, rng = inputs(90)
    pipeline = make_pipeline(StandardScaler(), BayesianRegressor(**TINY))
    search = GridSearchCV(pipeline, {"bayesianregressor__n_steps": np.array([1, 200])}, cv=2)
    search.fit(x, np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=90))
    assert search.best_params_ == {"bayesianregressor__n_steps": 200} and search.best_score_ > 0.8


@pytest.mark.parametrize("method", ["sampling", "laplace"])
def test_noise_that_varies_is_found_in_the_targets_units(method):
    x, rng = inputs(800)

    def noise(x):
        return 50 + 100 * (x[:, 0] + 2)

    y = 1e6 + 1000 * np.sin(x[:, 0]) + noise(x) * rng.normal(size=800)
    model = BayesianRegressor(method=method, likelihood="heteroscedastic", **SMALL).fit(x, y)
    mean, deviation = model.predict(GRID, return_std=True)
    own, data = model.predict_uncertainty(GRID)
    assert rms((mean - 1e6 - 1000 * np.sin(GRID[:, 0])) / noise(GRID)) < 0.25
    assert rms(np.sqrt(data) / noise(GRID) - 1) < 0.15
    np.testing.assert_allclose(own + data, deviation**2)
    assert model.predict_uncertainty([[8.0]])[0] > 10 * own.mean()


def test_a_table_with_more_columns_than_rows():
    x = np.random.default_rng(0).normal(size=(260, 81))
    x, y = x[:, 1:], 2 * x[:, 1] + 0.5 * x[:, 0]
    assert BayesianRegressor(random_state=0).fit(x[:60], y[:60]).score(x[60:], y[60:]) > 0.6


def test_student_t_ignores_gross_outliers():
    x, rng = inputs()
    y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=400)
    y[:12] += 1e4
    model = BayesianRegressor(likelihood="student_t", **SMALL).fit(x, y)
    assert rms(model.predict(GRID) - np.sin(2 * GRID[:, 0])) < 0.05


@pytest.mark.parametrize("size", [1.0, 1e4])
def test_counts(size):
    x, rng = inputs()
    model = BayesianRegressor(likelihood="poisson", **SMALL | {"n_steps": 1500})
    model.fit(x, rng.poisson(size * np.exp(1 + x[:, 0])))
    rate = size * np.exp(1 + GRID[:, 0])
    assert rms((model.predict(GRID) - rate) / np.sqrt(rate)) < 0.3
    assert rms(model.predict_quantiles(GRID, 0.9) / stats.poisson.ppf(0.9, rate) - 1) < 0.3
    with pytest.raises(bnncore.InvalidValueError, match=r"counts .* at index 1"):
        model.fit(x[:3], [3, 1.5, 0])


def test_grades_bound_the_noise():
    x, _ = inputs(200)
    y = np.floor(x[:, 0]) * 10
    y[0] = 3.3  # a stray value, as an imputed one is
    assert Targets.of(y, np.ones(200)).resolution() == 10
    model = BayesianRegressor(likelihood="heteroscedastic", **SMALL).fit(x, y)
    assert np.log(0.09) < model.predict_distribution(x).log_prob(y).max() <= np.log(1 / 10)
    exact = model.set_params(resolution=0).fit(x, y)
    assert exact.predict_distribution(x).log_prob(y).max() > np.log(5 / 10)


def test_constant_noise_by_sampling():
    x, rng = inputs()
    y = x[:, 0] + (0.1 + 0.4 * (x[:, 0] > 0)) * rng.normal(size=400)
    model = BayesianRegressor(likelihood="regression", **SMALL).fit(x, y)
    data = model.predict_uncertainty(GRID)[1]
    assert np.ptp(data) < 1e-12 and data[0] == pytest.approx(0.13, rel=0.25)


@pytest.mark.parametrize("likelihood", ["heteroscedastic", "student_t"])
def test_a_mixture_is_that_of_scipy(likelihood):
    own = link_for(likelihood, np.arange(3.0), np.ones(3)).likelihood
    link = Link(own, (None, (0.1, 1.0, 1.0)), centre=5.0, unit=2.0)
    draws = np.random.default_rng(0).normal(size=(3, 1, 2))
    means, scales = 5 + 2 * draws[:, 0, 0], 2 * (0.1 + np.log1p(np.exp(draws[:, 0, 1])))
    law = stats.t(4, means, scales) if likelihood == "student_t" else stats.norm(means, scales)
    own = link.mixture(link.restored(draws, None))
    for y in (-40.0, 4.0, 9.0):
        assert own.log_prob([y]) == pytest.approx(special.logsumexp(law.logpdf(y), b=1 / 3))
        assert own.cdf([y]) == pytest.approx(law.cdf(y).mean(), rel=1e-10, abs=0)
    for chance in (1e-6, 0.3, 0.5, 0.99):
        assert law.cdf(own.quantile(chance)).mean() == pytest.approx(chance, rel=1e-8)
    assert own.mean == pytest.approx(means.mean()) and own.variance == pytest.approx(means.var())
    assert own.total_variance == pytest.approx(means.var() + law.var().mean())
    below = integrate.quad(lambda y: law.cdf(y).mean() ** 2, -np.inf, 4)[0]
    above = integrate.quad(lambda y: law.sf(y).mean() ** 2, 4, np.inf)[0]
    assert own.crps([4.0]) == pytest.approx(below + above, rel=1e-5)
    drawn = own.sample_targets(4000, rng=0)[:, 0]
    assert stats.kstest(drawn, lambda y: law.cdf(y[:, None]).mean(axis=1)).pvalue > 0.01


def link_of(name, y):
    if name == "classification":
        return Link.of_classes(3)
    exposure = 1 + y if name == "negative_binomial" else None
    return link_for(name, y, np.ones(len(y)), exposure=exposure)


@pytest.mark.parametrize("name", [*NAMES, "classification"])
def test_the_posteriors_gradient_is_that_of_autograd(name):
    import torch

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(9, 2)), np.arange(9.0) % 3 + (name == "gamma")
    link = link_of(name, y)
    exposure = 1 + rng.random(9) if link.is_exposed else None
    problem = Problem.of(x, y, rng.random(9), link, (4, 3), "torch", None, exposure)
    position = problem.posterior().starts(2, rng).double().numpy()
    position = torch.tensor(position + 0.3 * rng.normal(size=position.shape), requires_grad=True)
    value, gradient = bnncore.convert(problem.posterior(), dtype="float64")(position)
    torch.testing.assert_close(gradient, torch.autograd.grad(value.sum(), position)[0])


@pytest.mark.parametrize("name", ["heteroscedastic", "student_t", "poisson", "bounded", "two_part"])
def test_the_curvature_is_the_variance_of_the_gradient(name):
    y = np.arange(9.0) % 3
    link = link_of(name, y).standardised(y)[0]
    outputs = np.array([[0.3, -0.5, 0.4]])[:, : link.width]
    y = link.mixture(link.restored(outputs[None], None)).sample_targets(100_000, rng=0)[:, 0]
    gradients = link.gradient(np.repeat(outputs, len(y), axis=0), y)
    root = link.fisher_root(outputs, y[:1])
    squares = root.scale[0] ** 2 if hasattr(root, "scale") else np.square(root[0]).sum(1)
    np.testing.assert_allclose(squares, gradients.var(axis=0), rtol=0.05)


@pytest.mark.parametrize("method", ["sampling", "laplace"])
def test_probabilities_of_named_classes(method):
    x, rng = inputs(800)
    y = np.where(rng.random(800) < special.expit(2 * x[:, 0]), "yes", "no")
    model = BayesianClassifier(method=method, **SMALL).fit(x, y)
    assert model.classes_.tolist() == ["no", "yes"] and model.predict([[1.5]]) == ["yes"]
    probs, draws = model.predict_proba(GRID), model.sample_proba(GRID)
    assert rms(probs[:, 1] - special.expit(2 * GRID[:, 0])) < 0.05
    np.testing.assert_allclose(draws.mean(axis=0), probs)
    own, data = model.predict_uncertainty(GRID)
    np.testing.assert_allclose(data, stats.entropy(draws, axis=2).mean(axis=0))
    np.testing.assert_allclose(own + data, stats.entropy(probs, axis=1))
    lower, upper = model.predict_interval(GRID, 0.8)
    assert np.mean((lower <= draws) & (draws <= upper)) == pytest.approx(0.8, abs=0.01)


def frame(rows=300):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "size": pd.array(rng.integers(50, size=rows), dtype="Int64"),
            "colour": rng.choice(["red", "green", None], rows),
            "code": pd.Categorical(rng.choice([7, 3, 5], rows)),
            "flag": rng.random(rows) < 0.5,
            "empty": np.nan,
        }
    )
    table.loc[::5, "size"] = pd.NA
    y = (table["size"] / 25).fillna(4).astype(float) + 2 * (table.colour == "red")
    return table, (y - table.colour.isna() + (table.code == 5) + table.flag).to_numpy(float)


def test_frames_with_categories_and_gaps():
    table, y = frame()
    noise = 0.1 * np.random.default_rng(1).normal(size=250)
    model = BayesianRegressor(**SMALL).fit(table[:250], y[:250] + noise)
    assert rms(model.predict(table[250:]) - y[250:]) < 0.15
    with pytest.warns(bnncore.BnnWarning, match=r"'colour' .* \['blue'\]"):
        model.predict(table[:2].assign(colour="blue"))
    as_floats = table[:9].astype({"code": float, "size": float})
    np.testing.assert_array_equal(model.predict(as_floats), model.predict(table[:9]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"size": np.inf}, "'size' of X has infinity"),
        ({"size": [f"{k}%" for k in range(30)]}, "'size' of X seems to hold numbers"),
    ],
)
def test_a_failed_fit_names_the_column_and_changes_nothing(change, words):
    table, y = frame(30)
    model = BayesianRegressor(**TINY).fit(table, y)
    before = model.predict(table)
    with pytest.raises(bnncore.InvalidValueError, match=words):
        model.fit(table.assign(**change).drop(columns="flag"), y)
    np.testing.assert_array_equal(model.predict(table), before)


def test_identifiers_are_pointed_out():
    x = pd.DataFrame({"name": [f"customer {k}" for k in range(81)]})
    with pytest.warns(bnncore.BnnWarning, match="'name' of X has 81 categories"):
        BayesianRegressor(**TINY).fit(x, np.arange(81))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": "mcmc"}, "method must be one of"),
        ({"likelihood": "cauchy"}, "likelihood must be one of"),
        ({"likelihood": "gamma"}, "y must be above 0"),
        ({"weighting": "survey"}, "weighting must be one of"),
        ({"bounds": 100}, "bounds must be a pair"),
        ({"bounds": (0, 1)}, "y must be from 0 to 1"),
        ({"bounds": (-2, 2), "likelihood": "student_t"}, "bounds is for"),
        ({"exposure": "years"}, "exposure must name a column"),
        ({"exposure": 0}, "exposure, column 0 of X, must be above 0"),
        ({"method": "pbp", "likelihood": "student_t"}, "only constant Gaussian noise"),
        ({"method": "pbp", "weighting": "counts"}, "whole numbers as sample_weight"),
        ({"hidden_layer_sizes": ()}, "hidden_layer_sizes"),
        ({"n_steps": 0}, "n_steps"),
        ({"resolution": -1}, "resolution"),
        ({"backend": "tensorflow"}, "no backend"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(bnncore.BnnError, match=words):
        BayesianRegressor(**TINY | settings).fit(GRID, GRID[:, 0], np.full(50, 0.5))


def test_a_long_table_gets_laplace(monkeypatch):
    model = BayesianRegressor(**TINY)
    assert model.fit(GRID, GRID[:, 0]).method_ == "sampling"
    assert model.diagnostics_.step_size.shape == (2,)
    monkeypatch.setattr(base, "_MOST_SAMPLED", 100)
    assert model.fit(GRID, GRID[:, 0]).method_ == "laplace" and model.diagnostics_ is None


def test_jobs_change_nothing():
    x, rng = inputs(3000)
    model, y = BayesianRegressor(**TINY), rng.normal(size=3000)
    serial, parallel = (clone(model).set_params(n_jobs=n).fit(x, y).predict(GRID) for n in (1, 2))
    np.testing.assert_array_equal(serial, parallel)


@pytest.mark.parametrize("backend", ["torch", pytest.param("jax", marks=pytest.mark.long)])
def test_fitting_on_another_backend(backend):
    x, rng = inputs(600)
    model = BayesianRegressor(backend=backend, **TINY | {"n_steps": 100})
    mean = model.fit(x, x[:, 0] + 0.3 * rng.normal(size=600)).predict(GRID)
    assert type(mean) is np.ndarray and rms(mean - GRID[:, 0]) < 0.1


KINDS = {
    "sampling": BayesianRegressor(likelihood="student_t", **TINY),
    "laplace": BayesianRegressor(method="laplace", **TINY),
    "linearised": BayesianRegressor(method="laplace", likelihood="poisson", **TINY),
    "bounded": BayesianRegressor(bounds=(0, None), **TINY),
    "amounts": BayesianRegressor(method="laplace", likelihood="two_part", **TINY),
    "pbp": BayesianRegressor(method="pbp", **TINY),
    "classes": BayesianClassifier(**TINY | {"hidden_layer_sizes": (4, 4)}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_pickles_and_files_give_the_same_estimator(kind, tmp_path):
    table, y = frame(100)
    y = np.where(y > 3, "high", "low") if kind == "classes" else np.round(y + 1)
    model = clone(KINDS[kind]).fit(table, y)
    assert model.score(table, y) > 0.7
    bnncore.save(tmp_path / "model", model)
    for other in (
        pickle.loads(pickle.dumps(model)),
        bnncore.load(tmp_path / "model", backend="torch"),
    ):
        assert type(other) is type(model) and other.get_params() == model.get_params()
        np.testing.assert_array_equal(other.predict(table), model.predict(table))
        np.testing.assert_allclose(
            other.predict_uncertainty(table), model.predict_uncertainty(table)
        )
        assert other.feature_names_in_.tolist() == list(table)


def test_a_file_opens_where_nothing_has_been_imported(tmp_path):
    model = BayesianClassifier(**TINY).fit(GRID, GRID[:, 0] > 0)
    bnncore.save(tmp_path / "model", model)
    code = "import bnncore; print(bnncore.load('model').predict([[-1], [1]]).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed == "[False, True]\n"
