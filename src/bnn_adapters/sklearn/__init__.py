"""Bayesian neural networks for tables, as scikit-learn estimators. Install ``bnncore[sklearn]``."""

from bnn_adapters.sklearn import migrations  # noqa: F401
from bnn_adapters.sklearn.classifier import BayesianClassifier
from bnn_adapters.sklearn.regressor import BayesianRegressor
from bnn_adapters.sklearn.scorers import neg_crps, neg_log_loss

__all__ = ["BayesianClassifier", "BayesianRegressor", "neg_crps", "neg_log_loss"]
