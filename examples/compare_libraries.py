"""Hold functions of SciPy, scikit-learn and array-api-extra to 50 digits, on NumPy and torch."""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported

import warnings
from functools import partial

import array_api_extra as xpx
import numpy as np
import sklearn
from scipy import integrate, special, stats
from sklearn import metrics, preprocessing
from sklearn.metrics import pairwise

from bnn_conformance import compare

sklearn.set_config(array_api_dispatch=True)
warnings.simplefilter("ignore")  # the table says where the reference has no more than float64
rng = np.random.default_rng(0)
x, y = rng.normal(size=(2, 40))
table, shares = rng.normal(size=(12, 4)), rng.dirichlet(np.ones(40), 2)
tails, far = np.linspace(-12, 3, 31), 1000 + table
CASES = {
    "special.logsumexp": (special.logsumexp, [0.0, -20.0]),
    "special.softmax": (special.softmax, 10 * x),
    "special.log_softmax": (special.log_softmax, [0.0, -20.0, -25.0]),
    "special.ndtr": (special.ndtr, tails),
    "special.log_ndtr": (special.log_ndtr, tails),
    "special.erfc": (special.erfc, -tails / 2),
    "special.expit": (special.expit, 5 * tails),
    "special.logit": (special.logit, shares[0]),
    "special.gammaln": (special.gammaln, 50 * shares[0]),
    "special.xlogy": (special.xlogy, *shares),
    "special.entr": (special.entr, shares[0]),
    "stats.gmean": (stats.gmean, shares[0]),
    "stats.hmean": (stats.hmean, shares[0]),
    "stats.skew": (stats.skew, 1000 + x),
    "stats.kurtosis": (stats.kurtosis, 1000 + x),
    "stats.moment": (partial(stats.moment, order=4), x),
    "stats.sem": (stats.sem, 1000 + x),
    "stats.variation": (stats.variation, 1000 + x),
    "stats.zscore": (stats.zscore, x),
    "stats.entropy": (stats.entropy, shares[0]),
    "stats.circmean": (stats.circmean, x),
    "stats.circvar": (stats.circvar, x / 1000),
    "stats.kstat": (stats.kstat, 1000 + x),
    "integrate.trapezoid": (integrate.trapezoid, x),
    "integrate.simpson": (integrate.simpson, x),
    "metrics.mean_squared_error": (metrics.mean_squared_error, x, y),
    "metrics.mean_absolute_error": (metrics.mean_absolute_error, x, y),
    "metrics.r2_score": (metrics.r2_score, x, x + y),
    "metrics.explained_variance_score": (metrics.explained_variance_score, x, x + y),
    "metrics.mean_poisson_deviance": (metrics.mean_poisson_deviance, 1000 + x, 1000 + y),
    "metrics.mean_gamma_deviance": (metrics.mean_gamma_deviance, 1000 + x, 1000 + y),
    "pairwise.euclidean_distances": (pairwise.euclidean_distances, far[:6], far[6:]),
    "pairwise.cosine_similarity": (pairwise.cosine_similarity, table),
    "pairwise.rbf_kernel": (pairwise.rbf_kernel, far[:6], far[6:]),
    "preprocessing.normalize": (preprocessing.normalize, table),
    "xpx.cov": (xpx.cov, far),
    "xpx.sinc": (xpx.sinc, 1 + x / 1000),
    "xpx.kron": (xpx.kron, table, table),
}

for name, (function, *arguments) in CASES.items():
    report = compare(function, *arguments, backends=["numpy", "torch"])
    worst = {
        dtype: max(report.errors[own, dtype] for own in ("numpy", "torch"))
        for dtype in report.tolerances
    }
    verdict = "loses digits" if any(worst[k] > report.tolerances[k] for k in worst) else ""
    changed = "changes the dtype" if report.changed_dtypes else ""
    reference = report.references["numpy", "float32"].partition(",")[0]
    print(
        f"{name:34}{worst['float32']:9.0e}{worst['float64']:9.0e}  {reference:16}", verdict, changed
    )
