from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

import bnncore
from bnncore import LaplaceRegressor
from bnncore.backend import get_backend
from bnncore.tables.regressor.member import Trainer

RNG = np.random.default_rng(0)
X = RNG.standard_normal((400, 3))
Y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + 0.1 * RNG.standard_normal(400)
BEST = 0.88  # the true model's expected log-likelihood


def small(hidden=(25,)):
    return LaplaceRegressor(hidden, members=2)


@pytest.mark.parametrize(
    "dress",
    [
        lambda x: x,
        lambda x: np.c_[x, np.full(len(x), 0.1), x[:, 0]],
        lambda x: x * [1e-6, 1e9, 1] + [0, 1e12, 0],
        pd.DataFrame,
    ],
)
def test_awkward_columns_cost_little(dress):
    prediction = small().fit(dress(X[:200]), Y[:200]).predict(dress(X[200:]))
    assert prediction.log_prob(Y[200:]).mean() > BEST - 0.35
    assert bnncore.metrics.interval_coverage(prediction, Y[200:]) > 0.9


def test_relevance_is_the_slope():
    relevance = small().fit(np.c_[X, np.ones(400)], Y).relevance
    np.testing.assert_allclose(relevance * Y.std(), [np.sqrt(2), 0.5, 0, 0], atol=0.1)


def test_a_constant_target():
    prediction = small().fit(X[:50], np.full(50, 7.3)).predict(X[50:])
    np.testing.assert_allclose(prediction.mean, 7.3, atol=1e-3)
    assert np.isfinite(prediction.log_prob(np.full(350, 7.3))).all()


def test_fewer_rows_than_inputs():
    x = np.random.default_rng(1).standard_normal((220, 40))
    y = 3 * x[:, 0] + 0.3 * X[:220, 0]
    prediction = LaplaceRegressor().fit(x[:20], y[:20]).predict(x[20:])
    assert np.std(prediction.mean - y[20:]) < 0.5 * y.std()
    assert bnncore.metrics.interval_coverage(prediction, y[20:]) > 0.8


def test_float32_with_almost_no_noise():
    x = X.astype(np.float32)
    prediction = small().fit(x[:300], np.abs(x[:300, 0])).predict(x[300:])
    assert prediction.variance.dtype == np.float32
    assert np.median(np.abs(prediction.mean - np.abs(x[300:, 0]))) < 5e-3


def test_two_layers_and_two_outputs():
    y = np.c_[Y, 100 * X[:, 2] + 20 * np.random.default_rng(2).standard_normal(400)]
    prediction = small((6, 6)).fit(X[:300], y[:300]).predict(X[300:])
    assert (prediction.mean.shape, prediction.log_prob(y[300:]).shape) == ((100, 2), (100,))
    np.testing.assert_allclose(np.sqrt(prediction.noise_variance), [[0.1, 20]], rtol=0.25)


def test_backends_agree(jax):
    def mean(name):
        x, y = (bnncore.to_backend(a[:80], name) for a in (X, Y))
        return LaplaceRegressor(5, members=1, steps=14).fit(x, y).predict(x).mean

    for name in ("torch", "jax"):
        np.testing.assert_allclose(mean(name), mean("numpy"), atol=1e-8)


def test_refusals():
    frame = pd.DataFrame(X[:30], columns=list("abc"))
    model = LaplaceRegressor(3, members=1, steps=2).fit(frame, Y[:30])
    state = model.state
    with pytest.raises(bnncore.InvalidValueError, match="fitted with"):
        model.predict(frame.rename(columns={"c": "d"}))
    frame.loc[4, "c"] = None
    with pytest.raises(bnncore.InvalidValueError, match="row 4, column 2"):
        model.fit(frame, Y[:30])
    assert model.state is state
    with pytest.raises(bnncore.TooLargeError, match="fewer hidden units"):
        LaplaceRegressor((500, 500)).fit(X, Y)
    with pytest.raises(bnncore.NotFittedError):
        small().predict(X)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_overlapping_fits_leave_the_number_of_threads_as_it_was(backend, monkeypatch):
    def threads():
        return {own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"}

    x, seen, step = get_backend(backend).xp.linspace(0, 1, 20)[:, None], set(), Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *own: (seen.update(threads()), step(*own)))
    models = [bnncore.LaplaceRegressor((3,), members=1, steps=steps) for steps in (4, 12)]
    bnncore.cholesky(np.eye(1))  # which loads SciPy's BLAS
    controller = ThreadpoolController().select(user_api="blas")
    before = [own.num_threads for own in controller.lib_controllers]
    try:
        controller.limit(limits=2)
        models[0].fit(x, x)
        assert seen == {1} and threads() == {2}
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda model: model.fit(x, x), models))
        assert threads() == {2}
    finally:
        controller.limit(limits=max(before))


def test_one_thread_in_torch_is_the_calling_threads_alone():
    usual = torch.get_num_threads()
    with threadpool_limits(2, "openmp"), ThreadPoolExecutor(1) as pool:
        with get_backend("torch").one_thread():
            assert torch.get_num_threads() == 1
            assert pool.submit(torch.get_num_threads).result() == usual
        assert torch.get_num_threads() == 2
