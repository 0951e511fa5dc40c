"""Input as people have it, on NumPy alone."""

import pickle

import numpy as np
import pandas as pd
import pytest

import bnncore as bnn

fit = bnn.LaplaceApproximation.fit
J = np.array([[1, 2], [3, 5], [0, -1]])
W, R = np.array([1.0, -1.0]), np.array([0.5, 0.0, -1.0])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "dress",
    [
        np.ndarray.tolist,
        lambda x: tuple(map(tuple, x)),
        pd.DataFrame,
        lambda x: pd.DataFrame(x).convert_dtypes(),
        np.asfortranarray,
        np.matrix,
        np.ma.masked_array,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.int8),
        lambda x: x[::-1][::-1],
    ],
)
def test_any_table_gives_the_same_posterior(dress):
    posterior = fit(W[:, None], dress(J), pd.Series(R))
    np.testing.assert_allclose(posterior.covariance(), np.linalg.inv(J.T @ J + np.eye(2)))
    assert type(posterior.predict(dress(J), R[:, None]).variance) is np.ndarray
    assert posterior.predict(dress(J), R[:, None]).variance.shape == (3,)


@pytest.mark.parametrize(
    ("jacobian", "error", "words"),
    [
        (np.ma.masked_equal(J, 5), bnn.InvalidValueError, r"masked entry at \(1, 1\)"),
        (J + 0j, bnn.InvalidValueError, "real numbers"),
        (pd.DataFrame({"a": [1, 2, 3], "b": ["x", "y", "z"]}), bnn.InvalidValueError, "'x' at"),
        (
            pd.DataFrame({"a": [1, 2, 3], "b": pd.array([1, None, 2])}),
            bnn.InvalidValueError,
            "row 1, column 1",
        ),
        ([[1, 2], [3], [4, 5]], bnn.ShapeError, "not rectangular"),
        (J[:, 0], bnn.ShapeError, r"\(n, d\)"),
        (None, bnn.ShapeError, "jacobian"),
        (J * 1e200, bnn.InvalidValueError, "overflowed"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_bad_tables_are_named(jacobian, error, words):
    with pytest.raises(error, match=words):
        fit(W, jacobian, R)


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (bnn.ShapeError, ValueError),
        (bnn.InvalidValueError, ValueError),
        (bnn.NotPositiveDefiniteError, ValueError),
        (bnn.BackendError, TypeError),
        (bnn.TooLargeError, MemoryError),
        (bnn.FormatError, ValueError),
    ],
)
def test_errors_are_builtins_too(error, builtin):
    assert issubclass(error, bnn.BnnError)
    assert issubclass(error, builtin)


def test_the_failing_pivot_crosses_processes():
    with pytest.raises(bnn.NotPositiveDefiniteError) as caught:
        bnn.cholesky([[1, 2], [2, 1]])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.index, str(copy)) == (1, str(caught.value))


def test_a_posterior_keeps_none_of_the_callers_arrays():
    w, j, prior = np.ones(3), np.array([[1.0, 2, 3]]), np.ones(3)
    posterior = fit(w, j, [0.0], prior_precision=prior)
    before = posterior.covariance(), posterior.log_marginal_likelihood()
    for x in (w, j, prior):
        x *= 7
    np.testing.assert_array_equal(
        posterior.with_prior(posterior.prior_precision).covariance(), before[0]
    )
    assert posterior.log_marginal_likelihood() == before[1]


def test_published_small_values():
    nll = bnn.gaussian_nll(np.float32([0]), np.float32([2]), std=np.float64(0.1))
    assert nll.dtype == np.float32
    assert nll == pytest.approx(198.616, abs=1e-3)
    assert bnn.gaussian_nll(0, 0, std=1) == pytest.approx(0.918939, abs=1e-6)
    assert bnn.gaussian_kl(np.ones(3), 1) + bnn.gaussian_kl(np.ones((5, 1)), np.ones(5)) == 4
    assert fit([0], [1, 2, 3], [0, 0, 0]).covariance()[0, 0] == pytest.approx(1 / 15)


def test_relu_moments_pass_nan_on():
    for moments in (
        bnn.relu_moments(np.nan, 1.0),
        bnn.relu_moments(1.0, np.nan),
        bnn.relu_moments(np.nan, 0.0),
    ):
        assert np.isnan(moments[0])


def test_a_factor_is_reused():
    a = np.array([[4.0, 2], [2, 3]])
    factor = bnn.CholeskyFactor.of(np.stack([a, 2 * a, 4 * a]))
    np.testing.assert_allclose(
        factor.solve(np.ones((3, 2))), np.outer([1, 0.5, 0.25], [1 / 8, 2 / 8])
    )
    np.testing.assert_allclose(factor.inverse()[0], np.array([[3, -2], [-2, 4]]) / 8)
    np.testing.assert_allclose(factor.log_det(), np.log([8, 32, 128]))
    with pytest.raises(bnn.ShapeError, match="one matrix or a stack of vectors"):
        bnn.cholesky_solve(np.stack([a, a]), a)


def test_the_limit_is_settable_and_says_what_fits(memory_limit):
    rows = np.ones((400, 400))
    with pytest.raises(bnn.TooLargeError, match=r"\(400, 400\).*\(362, 362\) would fit"):
        fit(rows[0], rows, rows[0])
    with pytest.raises(bnn.TooLargeError, match="joint=False"):
        fit(W, J, R).predict(np.ones((400, 2)), np.ones(400), joint=True)
