"""What both estimators for tables do with awkward columns, units and data frames."""

import numpy as np
import pandas as pd
import pytest

import bnncore
from bnncore.models.tables.scaling import Scaling

PBP = bnncore.ProbabilisticBackpropagation
RNG = np.random.default_rng(0)
X = RNG.standard_normal((200, 2))
NOISE = 0.1 * RNG.standard_normal(200)
Y = X[:, 0] - X[:, 1] + NOISE
STEPS = np.arange(200)


def fit_pbp(x, y):
    widths = [a.shape[1] if a.ndim == 2 else 1 for a in (x, y)]
    return PBP([widths[0], 10, widths[1]]).fit(x, y, 10)


def fit_regressor(x, y):
    return bnncore.LaplaceRegressor(5, members=1, steps=20).fit(x, y)


@pytest.fixture(params=[fit_pbp, fit_regressor])
def fit(request):
    return request.param


@pytest.mark.parametrize("value", [0.3, -1e12 / 3, 1e20 / 3])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_column_constant_to_rounding_is_constant(fit, value, dtype):
    x, y = np.c_[X, np.full(200, value)].astype(dtype), Y.astype(dtype)
    x[7, 2] = np.nextafter(x[7, 2], dtype(np.inf))
    zeros = x * dtype([1, 1, 0])
    model, wanted = fit(x, y), fit(zeros, y).predict(zeros).mean
    for rows in (x.astype(np.float32), np.c_[X, np.full(200, value)]):
        np.testing.assert_allclose(model.predict(rows).mean, wanted, atol=1e-5)


def test_a_frames_column_is_rounded_as_its_own_dtype():
    frame = pd.DataFrame({"a": X[:, 0], "b": np.float32(0.3), "c": 2**52 + STEPS % 2})
    frame.loc[7, "b"] = np.nextafter(np.float32(0.3), np.float32(1))
    np.testing.assert_allclose(Scaling.of(frame, Y).inputs(frame).std(axis=0), [1, 0, 1])


@pytest.mark.parametrize("origin", [1_700_000_000, -(10**15), 1_700_000_000 * 10**9])
def test_wide_inputs_are_centred_before_they_are_narrowed(fit, origin, tmp_path):
    y = np.float32(np.sin(STEPS / 40) + NOISE)
    bnncore.save(tmp_path / "file", fit(origin + STEPS, y))
    model, wanted = bnncore.load(tmp_path / "file"), fit(np.float32(STEPS), y).predict(STEPS).mean
    found = model.predict(origin + STEPS).mean
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, wanted, atol=0.02)
    if abs(origin) < 2**53:
        np.testing.assert_allclose(model.predict(origin + STEPS * 1.0).mean, found, atol=1e-5)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integers_at_the_top_of_their_range(backend, dtype):
    top = (np.iinfo(dtype).max - STEPS).astype(dtype)
    if (backend, dtype) == ("torch", np.uint32):
        top = top.astype(np.int64)
    x, y = (bnncore.to_backend(a, backend) for a in (top, np.float32(Y)))
    wanted = (STEPS.mean() - STEPS) / STEPS.std()
    np.testing.assert_allclose(Scaling.of(x, y).data(x, y)[0][:, 0], wanted, atol=1e-5)
    np.testing.assert_allclose(Scaling.of(y, x).data(y, x)[1][:, 0], wanted, atol=1e-5)


def test_partial_fit_centres_wide_inputs_too():
    y = np.float32(np.sin(STEPS / 40) + NOISE)
    found, wanted = (
        fit_pbp(x, y).partial_fit(x * 1.0, y).predict(x).mean for x in (10**9 + STEPS, STEPS)
    )
    np.testing.assert_allclose(found, wanted, atol=1e-3)


@pytest.mark.parametrize("value", [3e-6, 0, -3e-12, 7.3, 1e25])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("roundings", [0, 1])
def test_a_constant_target_of_any_size(fit, value, dtype, roundings):
    y = np.full(200, value, dtype)
    y[3] *= 1 + roundings * np.finfo(dtype).eps
    prediction = fit(X.astype(dtype), y).predict(X)
    size = abs(value) or 1e-12
    assert np.sqrt(prediction.total_variance).max() < 1e-3 * size
    assert np.abs(prediction.mean - value).max() < 1e-3 * size
    assert np.isfinite(prediction.log_prob(np.full(200, value))).all()


def test_a_constant_target_gets_its_scale_when_it_varies():
    scaling = Scaling.of(X, np.zeros((200, 2)))
    later = np.c_[1e-6 * Y, np.zeros(200)]
    revised = scaling.revised(X, later)
    np.testing.assert_allclose(revised.data(X, later)[1][:, 0], Y / np.abs(Y).max())
    assert revised.y_constant == (False, True)


def test_a_stream_may_start_with_a_constant_target():
    model = PBP([2, 10, 1]).partial_fit(X[:5], np.zeros(5)).partial_fit(X, Y, 20)
    assert np.std(model.predict(X).mean - Y) < 0.3


def test_frames_are_matched_by_name(fit, tmp_path):
    x, y = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame({"u": Y, "v": 100 * X[:, 0]})
    bnncore.save(tmp_path / "file", fit(x, y))
    model, plain = bnncore.load(tmp_path / "file"), fit(X, y.to_numpy())
    if fit is fit_pbp:
        model.partial_fit(x[["b", "a"]], y[["v", "u"]])
        plain.partial_fit(X, y.to_numpy())
        with pytest.raises(bnncore.InvalidValueError, match=r"y has the columns \('u', 'w'\)"):
            model.partial_fit(x, y.rename(columns={"v": "w"}))
    np.testing.assert_allclose(model.predict(x[["b", "a"]]).mean, plain.predict(X).mean, atol=1e-4)
    prediction = model.predict(x)
    np.testing.assert_allclose(
        prediction.log_prob(y[["v", "u"]]), prediction.log_prob(y.to_numpy())
    )
    with pytest.raises(bnncore.InvalidValueError, match="fitted with"):
        model.predict(x[["a", "a"]])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.nan, float),
        (np.inf, float),
        ("many", object),
        (None, object),
        (pd.NA, object),
        (pd.NA, "Float64"),
    ],
)
def test_an_error_about_a_cell_names_its_column(fit, value, dtype):
    clean = pd.DataFrame(X, columns=["age", "dose"])
    frame = clean.astype({"dose": dtype})
    frame.loc[4, "dose"] = value
    model = fit(clean, Y)
    for call in (
        lambda: fit(frame, Y),
        lambda: fit(X, frame),
        lambda: fit(X, frame["dose"]),
        lambda: model.predict(frame[["dose", "age"]]),
        lambda: model.predict(clean).log_prob(frame["dose"]),
        lambda: bnncore.LaplaceApproximation.fit([1, 1], frame, Y),
        lambda: bnncore.LaplaceApproximation.fit([1, 1], X, frame["dose"]),
        lambda: bnncore.Summary.of(X, Y, Y, sample_weight=frame["dose"].where(STEPS == 4, 1)),
    ):
        with pytest.raises(bnncore.InvalidValueError, match=r"(row|index) 4.*'dose'"):
            call()
