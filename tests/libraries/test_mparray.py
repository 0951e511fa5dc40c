"""mparray computes in any precision, and has no adapter, linalg, fft or working DLPack."""

import mpmath
import numpy as np
import pytest
from scipy.linalg import invhilbert

import bnncore

xp = pytest.importorskip("mparray")


def test_a_hilbert_matrix_is_inverted_to_thirty_digits():
    with mpmath.workdps(50):
        k = xp.arange(8, dtype=xp.float64)
        found, wanted = (
            bnncore.cholesky_inverse(1 / (k[:, None] + k + 1)),
            invhilbert(8, exact=True),
        )
        errors = [found[i, j] / int(wanted[i, j]) - 1 for i, j in np.ndindex(8, 8)]
        assert max(abs(float(error)) for error in errors) < 1e-30


def test_the_pivot_of_an_indefinite_matrix_is_named():
    with pytest.raises(bnncore.NotPositiveDefiniteError, match="pivot 1"):
        bnncore.cholesky(xp.asarray([[1.0, 2.0, 0.0], [2.0, 1.0, 0.0], [0.0, 0.0, 1.0]]))


def test_what_needs_an_extension_goes_through_the_host():
    draws = np.random.default_rng(0).normal(size=(20, 2, 1))
    found = bnncore.effective_sample_size(xp.asarray(draws))
    assert float(found[0]) == pytest.approx(bnncore.effective_sample_size(draws)[0])
    j = xp.asarray(draws[:, :, 0])
    covariance = bnncore.LaplaceApproximation.fit(j[0, :], j, j[:, 0], solver="qr").covariance()
    wanted = np.linalg.inv(draws[:, :, 0].T @ draws[:, :, 0] + np.eye(2))
    np.testing.assert_allclose(bnncore.to_backend(covariance, "numpy"), wanted)
