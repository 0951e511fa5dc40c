"""NIST's certified linear regressions."""

import re

import numpy as np
import pytest

import bnncore


def read(path):
    text = path.read_text()
    deviations = [float(x) for x in re.findall(r"^\s*B\d+\s+\S+\s+(\S+)", text, re.MULTILINE)]
    noise = float(re.search(r"Residual\s+Standard Deviation\s+(\S+)", text)[1]) ** 2
    x = np.loadtxt(text.splitlines()[60:])[:, 1:]
    design = x ** np.arange(len(deviations)) if x.shape[1] == 1 else np.c_[np.ones(len(x)), x]
    return design, noise, deviations


def fit(design, noise, solver, backend="numpy"):
    design = bnncore.to_backend(design, backend)
    return bnncore.LaplaceApproximation.fit(
        design[0], design, design[:, 0], prior_precision=0, noise_variance=noise, solver=solver
    )


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize(
    ("name", "digits"), [("Norris", 12), ("Pontius", 12), ("Longley", 11), ("Filip", 7)]
)
def test_certified_deviations(data, jax, backend, name, digits):
    design, noise, certified = read(data / "nist" / f"{name}.dat")
    found = np.sqrt(np.diag(np.asarray(fit(design, noise, "qr", backend).covariance())))
    print(f"{name} on {backend}: {-np.log10(np.abs(found / certified - 1).max()):.1f} digits")
    np.testing.assert_allclose(found, certified, rtol=10.0**-digits)


def test_filip_through_cholesky_is_refused(data):
    design, noise, _ = read(data / "nist" / "Filip.dat")
    with pytest.raises(bnncore.NotPositiveDefiniteError, match='solver="qr"'):
        fit(design, noise, "cholesky")
