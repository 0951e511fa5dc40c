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


def _for_each_matrix(function: Any, a: Any) -> Any:
    if a.ndim > 2:
        return np.array([_for_each_matrix(function, member) for member in a], dtype=object)
    result = function(mp.matrix(a.tolist()))
    return np.array(result.tolist(), dtype=object) if hasattr(result, "tolist") else result


def inverse(a: Any) -> Any:
    """Invert matrices.

    Parameters
    ----------
    a
        Square matrices ``(..., d, d)``.

    Returns
    -------
    Their inverses ``(..., d, d)``.
    """
    return _for_each_matrix(mp.inverse, a)


def cholesky(a: Any) -> Any:
    """Factor matrices as ``L L'``.

    Parameters
    ----------
    a
        Positive definite matrices ``(..., d, d)``.

    Returns
    -------
    The lower triangles ``L``, ``(..., d, d)``.
    """
    return _for_each_matrix(mp.cholesky, a)


def log_det(a: Any) -> Any:
    """Take the logarithms of determinants.

    Parameters
    ----------
    a
        Positive definite matrices ``(..., d, d)``.

    Returns
    -------
    One number for each matrix, ``(...)``.
    """
    return log(_for_each_matrix(mp.det, a))


def eigenvalues(a: Any) -> Any:
    """Find the eigenvalues of a matrix.

    Parameters
    ----------
    a
        A symmetric matrix ``(d, d)``.

    Returns
    -------
    The eigenvalues ``(d,)``, in ascending order.
    """
    return _for_each_matrix(lambda m: mp.eigsy(m, eigvals_only=True), a)[:, 0]


def eigenvectors(a: Any) -> Any:
    """Find the eigenvectors of a matrix.

    Parameters
    ----------
    a
        A symmetric matrix ``(d, d)``.

    Returns
    -------
    The eigenvectors, in the columns of ``(d, d)``.
    """
    return _for_each_matrix(lambda m: mp.eigsy(m)[1], a)


def softplus(x: Any) -> Any:
    """Compute ``log(1 + exp(x))``.

    Parameters
    ----------
    x
        An array of any shape.

    Returns
    -------
    An array of the same shape.
    """
    return log1p(exp(x))


def relu_moments(mean: Any, variance: Any) -> tuple[Any, Any]:
    """Pass independent Gaussians through ``max(x, 0)``.

    Parameters
    ----------
    mean, variance
        The moments of the inputs, in any one shape.

    Returns
    -------
    The mean and the variance of the outputs, in that shape.
    """
    deviation = sqrt(variance)
    z = mean / deviation
    first = mean * cdf(z) + deviation * pdf(z)
    second = (mean * mean + variance) * cdf(z) + mean * deviation * pdf(z)
    return first, second - first * first


def linear_moments(m: Any, v: Any, weight_m: Any, weight_v: Any, scale: Any) -> tuple[Any, Any]:
    """Multiply independent inputs and weights, by ``Var(xw) = E[x^2] E[w^2] - (E[x] E[w])^2``.

    Parameters
    ----------
    m, v
        The means and variances of the inputs, ``(n, in)``.
    weight_m, weight_v
        The means and variances of the weights, ``(out, in)``.
    scale
        A number that multiplies the outputs.

    Returns
    -------
    The mean and the variance of the outputs, each ``(n, out)``.
    """
    second = (m * m + v) @ (weight_m * weight_m + weight_v).T
    return scale * (m @ weight_m.T), scale**2 * (second - (m * m) @ (weight_m * weight_m).T)


def kl(mean: Any, std: Any, prior_mean: Any, prior_std: Any) -> Any:
    """Find the KL divergence of independent Gaussians from their priors.

    Parameters
    ----------
    mean, std
        The means and standard deviations.
    prior_mean, prior_std
        Those of the priors, in shapes that broadcast.

    Returns
    -------
    The divergence of each element.
    """
    return log(prior_std / std) + (std**2 + (mean - prior_mean) ** 2) / (2 * prior_std**2) - 0.5


def kl_full(mean: Any, covariance: Any, prior_mean: Any, prior: Any) -> Any:
    """Find the KL divergence of a multivariate Gaussian from its prior.

    Parameters
    ----------
    mean, covariance
        Its moments, ``(d,)`` and ``(d, d)``.
    prior_mean, prior
        The mean and the covariance of the prior.

    Returns
    -------
    The divergence, which is one number.
    """
    shift, precision = mean - prior_mean, inverse(prior)
    spread = np.trace(precision @ covariance) - len(mean) + log_det(prior) - log_det(covariance)
    return (spread + shift @ precision @ shift) / 2


def log_normal(residual: Any, variance: Any) -> Any:
    """Evaluate the log density of a Gaussian.

    Parameters
    ----------
    residual
        The distances from the mean.
    variance
        The variances, in a shape that broadcasts.

    Returns
    -------
    The log density of each element.
    """
    return -(residual**2 / variance + log(variance) + LOG_2PI) / 2


def posterior(
    curvature: Any, prior: Any, weights: Any, log_likelihood: Any, test: Any
) -> tuple[Any, ...]:
    """Form a Laplace posterior by inverting its dense precision.

    Parameters
    ----------
    curvature
        The Gauss-Newton matrix ``(d, d)``.
    prior
        The prior precision, as one number or ``(d,)``.
    weights
        The mean of the posterior, ``(d,)``.
    log_likelihood
        The log-likelihood of the data at those weights.
    test
        The Jacobian ``(..., d)`` of the outputs to predict.

    Returns
    -------
    The covariance of the weights, the log marginal likelihood, the variances ``(...)`` of the
    outputs, their joint covariance, and the variances ``(d,)`` of the weights.
    """
    prior = prior * np.ones(len(weights), dtype=object)
    precision = curvature + np.diag(prior)
    covariance, rows = inverse(precision), test.reshape(-1, len(weights))
    evidence = (
        log_likelihood
        + log_normal(weights, 1 / prior).sum()
        + (len(weights) * LOG_2PI - log_det(precision)) / 2
    )
    joint = rows @ covariance @ rows.T
    return covariance, evidence, np.diag(joint).reshape(test.shape[:-1]), joint, np.diag(covariance)
