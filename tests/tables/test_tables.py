"""The estimators on tables as people have them: odd targets, untidy columns, weights and labels."""

import datetime
import functools

import numpy as np
import pandas as pd
import polars
import pytest
from sklearn.ensemble import BaggingClassifier
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_estimators import SMALL, TINY, rms

import bnncore
from bnn_adapters.sklearn import BayesianClassifier, BayesianRegressor, neg_crps, neg_log_loss
from bnn_adapters.sklearn.columns import Columns
from bnncore import metrics
from bnncore.tables.ensemble.support import suitable

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")


def simulated(kind, rows=1300):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 4))
    line, noise = 0.7 * x[:, 0], rng.normal(size=rows)
    is_paid = rng.logistic(size=rows) < x[:, 1] - 0.9
    return x, {
        "heteroscedastic": line + noise,
        "gamma": 100 * np.exp(line + 1.2 * noise),
        "two_part": is_paid * np.round(rng.gamma(2, 40 * np.exp(line)), 2),
        "negative_binomial": rng.poisson(rng.gamma(1, 6 * np.exp(line))),
        "bounded": np.clip(85 + 30 * line + 20 * noise, 0, 100),
    }[kind]


@pytest.mark.parametrize("kind", ["gamma", "two_part", "negative_binomial", "bounded"])
def test_the_default_keeps_to_the_support_covers_and_has_the_right_mean(kind):
    x, y = simulated(kind)
    model = BayesianRegressor(n_draws=60, **SMALL | {"n_chains": 8}).fit(x[:300], y[:300])
    assert model.likelihood_ == kind
    far = np.concatenate([x[300:400], 100 * x[:20]])
    for values in model.sample_y(far, 20), np.array(model.predict_interval(far, 0.999)):
        assert values.min() >= 0 and values.max() <= (100 if kind == "bounded" else 1e7)
        assert (values == values.round()).all() == (kind == "negative_binomial")
    prediction = model.predict_distribution(x[300:])
    assert 0.85 < metrics.interval_coverage(prediction, y[300:], level=0.9, fractional=True) < 0.95
    np.testing.assert_allclose(model.predict(x[300:]), prediction.target_mean)
    assert model.predict(x[:300]).mean() == pytest.approx(y[:300].mean(), rel=0.02)
    linear = BayesianRidge().fit(x[:300], y[:300]).predict(x[300:])
    assert rms(prediction.mean - y[300:]) < 1.03 * rms(linear - y[300:])


def targets():
    rng = np.random.default_rng(0)
    return {
        "heteroscedastic": [
            rng.normal(size=300),
            rng.normal(450, 17, 300),
            rng.normal(2000, 9, 300).round(),
            -rng.exponential(size=300),
            np.zeros(300),
        ],
        "bounded": [
            rng.beta(2, 2, 300),
            rng.integers(2, size=300),
            rng.integers(1, 6, 300),
            rng.integers(101, size=300),
            np.minimum(rng.normal(40, 9, 300), 50),
        ],
        "gamma": [rng.lognormal(12, 0.6, 300).round(), rng.exponential(1e-9, 300)],
        "two_part": [(rng.random(300) < 0.4) * rng.gamma(1, 900, 300).round()],
        "negative_binomial": [rng.poisson(0.1, 300), rng.geometric(0.05, 300) - 1],
    }


@pytest.mark.parametrize("kind", targets())
def test_the_likelihood_follows_the_support(kind):
    assert {suitable(y.astype(float), np.ones(300)) for y in targets()[kind]} == {kind}


@pytest.mark.parametrize(("rate", "rows"), [(1, 1000), (3, 200), (2, 5000)])
def test_poisson_counts_are_counts_although_half_of_all_samples_have_too_little_spread(rate, rows):
    samples = np.random.default_rng(0).poisson(rate, (100, rows)).astype(float)
    assert 30 < np.sum(samples.var(1) < samples.mean(1)) < 70
    assert sum(suitable(y, np.ones(rows)) == "negative_binomial" for y in samples) >= 98


@pytest.mark.parametrize("method", ["sampling", "auto"])
def test_targets_that_are_positive_by_chance_get_no_bound(method, monkeypatch, tmp_path):
    monkeypatch.setattr("bnn_adapters.sklearn.base._MOST_SAMPLED", 0)
    x, y = simulated("heteroscedastic", 200)
    y = y - y.min() + 0.1
    assert suitable(y, np.ones(200)) == "bounded"
    bnncore.save(tmp_path / "model", BayesianRegressor(**SMALL | {"method": method}).fit(x, y))
    model = bnncore.load(tmp_path / "model")
    named = BayesianRegressor(likelihood="heteroscedastic", **SMALL | {"method": method}).fit(x, y)
    assert model.likelihood_ == "heteroscedastic"
    scores = [own.predict_distribution(x).log_prob(y - 1) for own in (model, named)]
    np.testing.assert_array_equal(*scores)
    stated = BayesianRegressor(bounds=(0, None), **TINY).fit(x, y)
    assert stated.sample_y(x, 200).min() == 0


def test_targets_that_were_scaled_to_the_unit_interval_get_no_bound():
    x, y = simulated("heteroscedastic", 200)
    y = (y - y.min()) / np.ptp(y)
    assert suitable(y, np.ones(200)) == "bounded"
    assert BayesianRegressor(**SMALL).fit(x, y).likelihood_ == "heteroscedastic"


@pytest.mark.parametrize("top", [1, 7, 100])
def test_a_bound_at_which_the_density_stops_is_kept(top):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    model = BayesianRegressor(**SMALL).fit(x, rng.uniform(0, top, 300))
    draws = model.sample_y(x, 20)
    assert draws.min() == 0 and (draws.max() == top) == (top != 7)


def test_counts_are_proportional_to_their_exposure(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"years": rng.uniform(0.1, 8, 400), "risk": rng.normal(size=400)})
    rate = np.exp(0.5 * table.risk)
    model = BayesianRegressor(exposure="years", **SMALL).fit(table, rng.poisson(table.years * rate))
    yearly = model.predict(table.assign(years=1))
    assert model.likelihood_ == "negative_binomial" and rms(yearly / rate - 1) < 0.12
    bnncore.save(tmp_path / "model", model)
    np.testing.assert_allclose(
        bnncore.load(tmp_path / "model").predict(table), table.years * yearly
    )


@pytest.mark.parametrize("signal", [0.0, 1.0])
@pytest.mark.parametrize("kind", ["zeros", "wide"])
def test_noise_is_not_learnt(kind, signal):
    def ratio(rng):
        x = rng.normal(size=(700, 8)) if kind == "zeros" else rng.random((700, 300)) < 0.1
        y = signal * x[:, :8].sum(1) + rng.normal(size=700)
        y = np.where(y > 0.7, rng.choice([1, 2, 3, 7, 12], 700), 0) if kind == "zeros" else y
        found, linear = (
            rms(model.fit(x[:120], y[:120]).predict(x[120:]) - y[120:])
            for model in (BayesianRegressor(**SMALL), BayesianRidge())
        )
        return found / linear

    # Such short chains differ by a few per cent between processors.
    assert np.mean([ratio(np.random.default_rng(seed)) for seed in range(3)]) < 1.05


def houses(rows=250):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "area": rng.uniform(500, 3000, rows).round(1),
            "sold": pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D"),
            "town": rng.choice(["Ayr", "Ely", "New Deer"], rows),
            "band": pd.Categorical(rng.integers(3, size=rows)),
            "heat": 21.7,
        }
    )
    days = (table.sold - table.sold.min()).dt.days
    y = table.area / 10 + days / 9 + 60 * (table.town == "Ely") + rng.normal(0, 8, rows)
    return table, y.to_numpy()


@functools.cache
def fitted(method="sampling"):
    table, y = houses()
    settings = SMALL if method == "sampling" else TINY
    return (
        BayesianRegressor(method=method, **settings).fit(table[:200], y[:200]),
        table[200:],
        y[200:],
    )


def test_dates_are_learnt():
    model, table, y = fitted()
    assert rms(model.predict(table) - y) < 11


def in_polars(table, dtype):
    columns = {name: list(table[name]) for name in table}
    kinds = {"sold": dtype, "town": polars.Categorical}
    frame = polars.DataFrame(columns | {"sold": table.sold.to_numpy("datetime64[ms]")}).cast(kinds)
    return frame.cast({"band": polars.String}).cast({"band": polars.Categorical})


def spelt(pattern):
    return lambda table: table.assign(sold=table.sold.dt.strftime(pattern))


FORMS = {
    "seconds": lambda table: table.astype({"sold": "datetime64[s]"}),
    "a time zone": lambda t: t.assign(sold=t.sold.dt.tz_localize("UTC").dt.tz_convert("EST")),
    "date objects": lambda table: table.assign(sold=table.sold.dt.date),
    "polars dates": lambda table: in_polars(table, polars.Date),
    "polars times": lambda table: in_polars(table, polars.Datetime("ns")),
    **{own: spelt(own) for own in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y")},
    "numbers as text": lambda table: table.assign(area=[f" {x} " for x in table.area]),
    "case and spaces": lambda table: table.assign(
        town=[x.upper() if k % 3 else f" {x.lower()}" for k, x in enumerate(table.town)]
    ),
    "codes as text": lambda t: t.assign(band=pd.Categorical([f"{x}.0" for x in t.band])),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_column_in_another_form_gives_the_same_model(form):
    table, y = houses(40)
    other = FORMS[form](table)
    clean, found = (BayesianRegressor(**TINY).fit(own, y) for own in (table, other))
    for predicted in found.predict(other), found.predict(table), clean.predict(other):
        np.testing.assert_allclose(predicted, clean.predict(table), rtol=1e-6)
    np.testing.assert_allclose(found.predict(other[3:4]), clean.predict(table[3:4]), rtol=1e-6)


@pytest.mark.parametrize("spelling", ["Cafe\u0301", "\uff23af\u00e9"], ids=["decomposed", "wide"])
def test_equivalent_unicode_is_one_category(spelling):
    clean, y = pd.DataFrame({"shop": ["Caf\u00e9", "Bar"] * 6}), np.arange(12.0) % 2 + 0.5
    mixed = clean.assign(shop=[spelling, *clean.shop[1:]])
    first, second = (BayesianRegressor(**TINY).fit(x, y) for x in (clean, mixed))
    for predicted in first.predict(mixed), second.predict(clean):
        np.testing.assert_allclose(predicted, first.predict(clean), rtol=1e-6)


@pytest.mark.parametrize("marker", ["?", "", "N/A", None])
def test_a_marker_among_numbers_is_a_gap(marker):
    table, y = houses(40)
    clean, marked = (table.assign(area=[gap, *table.area[1:]]) for gap in (np.nan, marker))
    first, second = (BayesianRegressor(**TINY).fit(x, y).predict(x) for x in (clean, marked))
    np.testing.assert_allclose(first, second, rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([f"{k},234" for k in range(12)], "'0,234' is neither"),
        ([f"${k}" for k in range(12)], "is neither"),
        ([*range(11), "twelve"], "'twelve' is neither"),
        ([*(f"2020-01-{k}" for k in range(10, 21)), "soon"], "'soon' is neither"),
        ([f"{k}/03/2020" for k in range(1, 13)], "day and month"),
        (["13/01/2020", "01/13/2020"] * 6, "day and month"),
        (["AA", "Aa", "aa"] * 4, "one category or several"),
    ],
)
def test_an_ambiguous_column_is_refused_by_name_unless_it_is_declared(values, words):
    table, model = pd.DataFrame({"odd": values}), BayesianRegressor(**TINY)
    with pytest.raises(bnncore.InvalidValueError, match=f"'odd' .*{words}"):
        model.fit(table, np.arange(12.0))
    model.fit(table.astype("category"), np.arange(12.0))
    assert len(model.state.columns.categories[0]) == len(set(values))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sold": 18000}, "'sold' of X must hold dates"),
        ({"sold": "03/04/2020"}, "'sold' of X has dates whose day and month"),
        ({"area": datetime.date(2020, 1, 1)}, "'area' of X must hold real numbers"),
        ({"area": "1,234"}, "'area' of X must hold real numbers"),
    ],
)
def test_a_column_that_changes_its_kind_is_refused(change, words):
    model, table, _ = fitted()
    with pytest.raises(bnncore.InvalidValueError, match=words):
        model.predict(table.assign(**change))


@pytest.mark.parametrize("method", ["sampling", "laplace"])
@pytest.mark.parametrize("column", ["area", "town", "sold"])
def test_a_new_gap_widens_the_interval(column, method):
    model, table, y = fitted(method)
    gapped = table.assign(**{column: table[column].where(np.arange(50) < 10)})
    lower, upper = model.predict_interval(gapped)
    assert np.mean(((lower < y) & (y < upper))[10:]) > 0.87
    np.testing.assert_allclose(lower[:10], model.predict_interval(table[:10])[0])
    np.testing.assert_allclose(model.predict(gapped[-1:]), model.predict(gapped)[-1:])


def test_a_constant_column_teaches_nothing():
    table, y = houses(60)
    table["heat"] = np.where(np.arange(60) % 2, 21.7, float(np.float32(21.7)))
    for method in "sampling", "pbp":
        model = BayesianRegressor(method=method, **TINY).fit(table.assign(empty=np.nan), y)
        before, after = ({"empty": np.nan}, {"heat": 21.8, "empty": 5.0})
        np.testing.assert_array_equal(*(model.predict(table.assign(**x)) for x in (before, after)))


def test_a_wild_value_gives_a_bounded_prediction_and_a_wide_interval():
    model, table, y = fitted()
    mean, deviation = model.predict(table.assign(area=table.area * 1e4), return_std=True)
    assert (abs(mean) < 10 * y.max()).all()
    assert deviation.min() > 5 * model.predict(table, return_std=True)[1].mean()


def test_weights_are_relative_unless_they_are_counts():
    (x, y), weights = simulated("heteroscedastic", 60), np.arange(60) % 4

    def predicted(rows, weight, **settings):
        model = BayesianRegressor(**TINY | settings).fit(x[rows], y[rows], weight)
        return model.predict(x, return_std=True)

    every, repeated = np.arange(60), np.arange(60).repeat(weights)
    np.testing.assert_array_equal(predicted(every, 10.0), predicted(every, None))
    np.testing.assert_array_equal(predicted(every, 4096 * weights), predicted(every, weights))
    counted = predicted(every, weights, weighting="counts")
    np.testing.assert_array_equal(counted, predicted(repeated, None))


def test_survey_weights_do_not_overfit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 5))
    y = rng.logistic(size=1200) < x[:, 0]
    model = BayesianClassifier(**SMALL).fit(x[:400], y[:400], rng.lognormal(8, 0.6, 400))
    truth = log_loss(y[400:], 1 / (1 + np.exp(-x[400:, 0])))
    assert log_loss(y[400:], model.predict_proba(x[400:])) < truth + 0.05


@pytest.mark.parametrize("classes", [[1, 2, 3], ["low", "mid", "top"], [-100, 0, 7]])
def test_the_metrics_take_a_classifiers_own_labels(classes):
    x, y = simulated("heteroscedastic", 60)
    y = np.array(classes)[np.digitize(y, [-0.5, 0.5])]
    model = BayesianClassifier(**TINY).fit(x, y)
    prediction, wanted = model.predict_distribution(x), log_loss(y, model.predict_proba(x))
    for labels in y, y.tolist(), pd.Series(y, dtype="category"):
        assert metrics.log_loss(prediction, labels) == pytest.approx(wanted)
    assert neg_log_loss(model, x, y) == pytest.approx(prediction.log_prob(y).mean())
    with pytest.raises(bnncore.InvalidValueError, match="5, which is none of the classes"):
        metrics.brier_score(prediction, [5] * 60)


def test_a_class_of_weight_zero_stays():
    x, y = simulated("heteroscedastic", 60)[0], np.minimum(np.arange(60) % 59, 2)[::-1] % 3
    model = BayesianClassifier(**TINY).fit(x, y, y != 1)
    assert model.classes_.tolist() == [0, 1, 2] and model.predict_proba(x)[:, 1].mean() < 0.1
    bag = BaggingClassifier(BayesianClassifier(**TINY), 4, random_state=0).fit(x, y)
    np.testing.assert_allclose(bag.predict_proba(x).sum(1), 1)


def test_the_scorers_work_through_a_pipeline():
    (x, y), train, test = simulated("two_part", 90), np.arange(60), np.arange(60, 90)
    pipeline = make_pipeline(StandardScaler(), BayesianRegressor(**TINY))
    scoring = {"log": neg_log_loss, "crps": neg_crps}
    found = cross_validate(pipeline, x, y, cv=[(train, test)], scoring=scoring, error_score="raise")
    scaler, model = pipeline.fit(x[train], y[train])
    prediction = model.predict_distribution(scaler.transform(x[test]))
    assert found["test_log"] == pytest.approx(prediction.log_prob(y[test]).mean())
    assert found["test_crps"] == pytest.approx(-prediction.crps(y[test]).mean())
    with pytest.raises(bnncore.InvalidValueError, match="no predict_distribution"):
        neg_crps(BayesianRidge().fit(x, y), x, y)


def test_a_signal_in_small_differences_between_columns_is_found(tmp_path):
    """As in a spectrum, whose columns nearly all measure the same level."""
    rng = np.random.default_rng(0)
    level, faint = rng.normal(size=(400, 1)), rng.normal(size=(400, 3))
    x = level + 0.003 * faint @ rng.normal(size=(3, 20)) + 1e-5 * rng.normal(size=(400, 20))
    y = faint[:, 0] + 0.1 * rng.normal(size=400)
    model = BayesianRegressor(n_steps=400, random_state=0).fit(x[:200], y[:200])
    assert rms(model.predict(x[200:]) - y[200:]) < 0.15
    bnncore.save(tmp_path / "file", model)
    np.testing.assert_array_equal(bnncore.load(tmp_path / "file").predict(x), model.predict(x))
    wild = x[:1] + np.eye(20)[:1]  # a thousand deviations away along the faint components
    assert abs(model.predict(wild)) < 50


def read_column(texts):
    table = [np.array(texts, dtype=object)]
    return Columns.of(table, np.ones(len(texts)), ["'x'"], [False]).read(table)[0][:, 0]


@pytest.mark.parametrize(
    "form", ["%a %d/%m/%Y", "%H:%M %d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%Y-%m-%dT%H:%M:%S.%f+00:00"]
)
def test_a_date_is_read_in_one_order_wherever_it_stands(form):
    days = np.arange(18628, 18993, 5)
    np.testing.assert_array_equal(read_column(pd.to_datetime(days, unit="D").strftime(form)), days)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [(["21-03-25", "21-11-02"], "first or last"), (["03/25/55", "03/25/80"], "no century")],
)
def test_a_year_of_two_digits_with_two_readings_is_refused(texts, cause):
    with pytest.raises(bnncore.InvalidValueError, match=cause):
        read_column(texts)


def test_durations_as_text_become_days():
    found = read_column(["2 days", "1 day, 12:00:00", "-1 days +06:00:00", "06:00:00", "NaT"])
    np.testing.assert_array_equal(found, [2, 1.5, -0.75, 0.25, np.nan])


@pytest.mark.parametrize("count", [2, 40])
def test_a_new_gap_among_categories_mixes_whole_categories(count):
    rng, codes = np.random.default_rng(0), np.arange(400) % count
    y = 10 * rng.permutation(np.linspace(-1, 1, count))[codes] + 0.5 * rng.normal(size=400)
    table = pd.DataFrame({"x": rng.normal(size=400), "town": [f"town {k}" for k in codes]})
    model = BayesianRegressor(likelihood="heteroscedastic", **SMALL).fit(table, y)
    deviation = model.predict(table[:5].assign(town=None), return_std=True)[1]
    np.testing.assert_allclose(deviation, y.std(), rtol=0.25)


def test_an_exposure_that_is_a_label_and_another_number_is_refused():
    table = pd.DataFrame(np.ones((9, 2)), columns=[1, 2])
    with pytest.raises(bnncore.InvalidValueError, match="the label of one column"):
        BayesianRegressor(exposure=1, **TINY).fit(table, np.arange(9))
    assert BayesianRegressor(exposure=2, **TINY).fit(table, np.arange(9)).state.exposure == 1


def test_timestamps_keep_an_estimator_from_float32():
    seconds = np.linspace(0, 600, 30)[:, None]
    small, large = (BayesianRegressor(**TINY).fit(k + seconds, seconds[:, 0]) for k in (0, 1.7e9))
    narrowed = bnncore.convert(small, dtype="float32")
    np.testing.assert_allclose(narrowed.predict(seconds), small.predict(seconds), atol=0.01)
    with pytest.raises(bnncore.InvalidValueError, match="timestamps"):
        bnncore.convert(large, dtype="float32")


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1, 0, 2]])
def test_columns_with_numbers_for_labels_keep_their_order(order):
    x, y = simulated("heteroscedastic", 40)
    frame = pd.DataFrame(x)[order]
    model = BayesianRegressor(method="laplace", n_steps=5, hidden_layer_sizes=3).fit(frame, y)
    np.testing.assert_array_equal(model.predict(frame), model.predict(x[:, order]))
    with pytest.raises(bnncore.InvalidValueError, match="in the order 2, 0, 1, 3, but the fit"):
        model.predict(frame[[2, 0, 1, 3]])
