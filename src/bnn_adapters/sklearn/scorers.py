"""Scorers of whole predictive distributions, for ``scoring=`` in searches and cross-validation."""

from typing import Any

from sklearn.pipeline import Pipeline

from bnncore import metrics
from bnncore.errors import InvalidValueError
from bnncore.predictions.base import Prediction


def _distribution(estimator: Any, X: Any) -> Prediction:
    if isinstance(estimator, Pipeline):
        inputs = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return _distribution(estimator[-1], inputs)
    if hasattr(estimator, "best_estimator_"):
        return _distribution(estimator.best_estimator_, X)
    if not hasattr(estimator, "predict_distribution"):
        raise InvalidValueError(
            f"{type(estimator).__name__} has no predict_distribution. This scorer takes one of "
            "bnncore's estimators, or a pipeline or a search that ends in one."
        )
    prediction: Prediction = estimator.predict_distribution(X)
    return prediction


def neg_log_loss(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Score by the mean log-likelihood of the targets. Higher is better.

    Parameters
    ----------
    estimator
        A fitted regressor or classifier, or a pipeline or a search that ends in one.
    X, y, sample_weight
        The rows, their targets and their weights.

    Returns
    -------
    Minus `bnncore.metrics.log_loss`.
    """
    return -float(metrics.log_loss(_distribution(estimator, X), y, sample_weight=sample_weight))


def neg_crps(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Score a regressor by its continuous ranked probability score. Higher is better.

    Unlike a log loss, it also compares likelihoods with different supports.

    Parameters
    ----------
    estimator, X, y, sample_weight
        As for `neg_log_loss`.

    Returns
    -------
    Minus `bnncore.metrics.crps`.
    """
    return -float(metrics.crps(_distribution(estimator, X), y, sample_weight=sample_weight))
