"""Textbook formulas on NumPy arrays of mpmath numbers. None of this uses bnncore."""

from typing import Any

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 70

lift = np.vectorize(mp.mpf, otypes=[object])
exp, log, sqrt, erfc, log1p, cdf, pdf = (
    np.vectorize(f, otypes=[object])
    for f in (mp.exp, mp.log, mp.sqrt, mp.erfc, mp.log1p, mp.ncdf, mp.npdf)
)
LOG_2PI = mp.log(2 * mp.pi)


def _each(function: Any, a: Any) -> Any:
    if a.ndim > 2:
        return np.array([_each(function, member) for member in a], dtype=object)
    result = function(mp.matrix(a.tolist()))
    return np.array(result.tolist(), dtype=object) if hasattr(result, "tolist") else result


def inverse(a: Any) -> Any:
    return _each(mp.inverse, a)


def cholesky(a: Any) -> Any:
    return _each(mp.cholesky, a)


def log_det(a: Any) -> Any:
    return log(_each(mp.det, a))


def eigenvalues(a: Any) -> Any:
    return _each(lambda m: mp.eigsy(m, eigvals_only=True), a)[:, 0]


def softplus(x: Any) -> Any:
    return log1p(exp(x))


def relu_moments(mean: Any, variance: Any) -> tuple[Any, Any]:
    deviation = sqrt(variance)
    z = mean / deviation
    first = mean * cdf(z) + deviation * pdf(z)
    second = (mean * mean + variance) * cdf(z) + mean * deviation * pdf(z)
    return first, second - first * first


def linear_moments(m: Any, v: Any, weight_m: Any, weight_v: Any, scale: Any) -> tuple[Any, Any]:
    """From ``Var(xw) = E[x^2] E[w^2] - (E[x] E[w])^2``."""
    second = (m * m + v) @ (weight_m * weight_m + weight_v).T
    return scale * (m @ weight_m.T), scale**2 * (second - (m * m) @ (weight_m * weight_m).T)


def kl(mean: Any, std: Any, prior_mean: Any, prior_std: Any) -> Any:
    return log(prior_std / std) + (std**2 + (mean - prior_mean) ** 2) / (2 * prior_std**2) - 0.5


def kl_full(mean: Any, covariance: Any, prior_mean: Any, prior: Any) -> Any:
    shift, precision = mean - prior_mean, inverse(prior)
    spread = np.trace(precision @ covariance) - len(mean) + log_det(prior) - log_det(covariance)
    return (spread + shift @ precision @ shift) / 2


def log_normal(residual: Any, variance: Any) -> Any:
    return -(residual**2 / variance + log(variance) + LOG_2PI) / 2


def posterior(curvature: Any, prior: Any, weights: Any, fit: Any, test: Any) -> tuple[Any, ...]:
    """Covariance, marginal likelihood, and the variances and joint covariance of `test` rows."""
    prior = prior * np.ones(len(weights), dtype=object)
    precision = curvature + np.diag(prior)
    covariance, rows = inverse(precision), test.reshape(-1, len(weights))
    evidence = (
        fit
        + log_normal(weights, 1 / prior).sum()
        + (len(weights) * LOG_2PI - log_det(precision)) / 2
    )
    joint = rows @ covariance @ rows.T
    return covariance, evidence, np.diag(joint).reshape(test.shape[:-1]), joint, np.diag(covariance)
