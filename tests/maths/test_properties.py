"""Seeded properties over random shapes and dtypes."""

import mpmath
import numpy as np
import pytest

import bnncore as bnn

pytestmark = [
    pytest.mark.parametrize("seed", range(20)),
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
]


def positive_definite(rng, shape, dtype):
    x = rng.standard_normal((*shape, shape[-1] + 3))
    return (x @ x.mT + np.eye(shape[-1])).astype(dtype)


def test_inverse_times_matrix(seed, dtype):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 7, rng.integers(1, 4)))
    a = positive_definite(rng, shape, dtype)
    inverse, log_det = bnn.cholesky_inverse(a), bnn.cholesky_log_det(a)
    assert (inverse.dtype, log_det.dtype, log_det.shape) == (dtype, dtype, shape[:-1])
    slack = 500 * np.finfo(dtype).eps
    np.testing.assert_allclose(inverse @ a, np.broadcast_to(np.eye(shape[-1]), a.shape), atol=slack)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(a)[1], atol=slack)


def test_kl_of_similar_deviations_is_right_to_the_last_digits(seed, dtype):
    std = np.random.default_rng(seed).uniform(0.75, 4 / 3, 50).astype(dtype)
    with mpmath.workdps(40):
        wanted = [float((r * r - 1) / 2 - mpmath.log(r)) for r in map(mpmath.mpf, std.tolist())]
    found = bnn.gaussian_kl(0, std, reduction="none")
    np.testing.assert_allclose(found, wanted, rtol=2.5 * np.finfo(dtype).eps)


def test_kl_is_never_negative(seed, dtype):
    rng = np.random.default_rng(seed)
    prior = np.exp(rng.normal(0, 5, 200)).astype(dtype)
    std = prior * np.exp(rng.standard_normal(200) * 10.0 ** rng.uniform(-17, 0, 200)).astype(dtype)
    assert (bnn.gaussian_kl(0, std, prior_std=prior, reduction="none") >= 0).all()
    a, mean = positive_definite(rng, (3, 4), dtype), np.zeros((3, 4), dtype)
    assert (bnn.gaussian_kl_full(mean, a * dtype(1 + 10.0**-seed), prior_covariance=a) >= 0).all()
    assert (bnn.gaussian_kl_full(mean, a, prior_covariance=a) < np.finfo(dtype).eps ** 3).all()


def test_relu_moments_are_bounded_and_mirror(seed, dtype):
    rng = np.random.default_rng(seed)
    mean, variance = (
        rng.normal(0, 5, (7, 9)).astype(dtype),
        np.exp(rng.normal(0, 3, (7, 9))).astype(dtype),
    )
    first, second = bnn.relu_moments(mean, variance)
    assert first.dtype == second.dtype == dtype
    assert ((first >= np.maximum(mean, 0)) & (second >= 0) & (second <= variance)).all()
    np.testing.assert_allclose(
        first - bnn.relu_moments(-mean, variance)[0], mean, atol=200 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
def test_batches_in_any_split(seed, dtype, solver):
    rng = np.random.default_rng(seed)
    rows, outputs, size = rng.integers(1, [20, 4, 25])
    j, r = (
        rng.standard_normal((rows, outputs, size)).astype(dtype),
        rng.standard_normal((rows, outputs)).astype(dtype),
    )
    weight, cuts = rng.uniform(0, 2, rows), np.sort(rng.integers(0, rows + 1, 3))
    batches = zip(*(np.split(x, cuts) for x in (j, r, weight)), strict=True)
    posterior = bnn.LaplaceApproximation.fit_batches(np.ones(size, dtype), batches, solver=solver)
    exact = np.linalg.inv(np.einsum("n,nci,ncj->ij", weight, j, j) + np.eye(size))
    assert posterior.covariance().dtype == posterior.sample(2, rng=0).dtype == dtype
    np.testing.assert_allclose(posterior.covariance(), exact, atol=500 * np.finfo(dtype).eps)
    np.testing.assert_allclose(
        posterior.factors[0].solve(j[0, 0]), exact @ j[0, 0], atol=2000 * np.finfo(dtype).eps
    )
