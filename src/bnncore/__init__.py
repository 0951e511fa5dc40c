"""The mathematics of Bayesian neural networks, written once against the Array API standard."""

from bnncore import likelihoods, metrics
from bnncore.backend import backends
from bnncore.classes import ClassPrediction
from bnncore.errors import (
    BackendError,
    BatchShapeError,
    BnnError,
    BnnWarning,
    FormatError,
    InvalidValueError,
    NoOptimumError,
    NotFittedError,
    NotPositiveDefiniteError,
    ShapeError,
    TooLargeError,
)
from bnncore.gaussian import gaussian_kl, gaussian_kl_full, gaussian_nll
from bnncore.laplace.batch import LayerJacobian
from bnncore.laplace.curvature import LowRankCurvature
from bnncore.laplace.network import DetachedLaplace, NetworkLaplace
from bnncore.laplace.posterior import LaplaceApproximation
from bnncore.laplace.summary import Summary
from bnncore.layers import layer_classes
from bnncore.linalg import (
    CholeskyFactor,
    cholesky,
    cholesky_inverse,
    cholesky_log_det,
    cholesky_solve,
    kfac_factors,
)
from bnncore.memory import set_memory_limit
from bnncore.mlp import MLP
from bnncore.moments import linear_moments, relu_moments
from bnncore.pbp.trainer import ProbabilisticBackpropagation
from bnncore.prediction import MixturePrediction, Prediction
from bnncore.regressor.estimator import LaplaceRegressor
from bnncore.storage import load, save
from bnncore.transfer import to_backend
from bnncore.variational import Elbo, negative_elbo

__version__ = "0.1.0"

__all__ = [
    "MLP",
    "BackendError",
    "BatchShapeError",
    "BnnError",
    "BnnWarning",
    "CholeskyFactor",
    "ClassPrediction",
    "DetachedLaplace",
    "Elbo",
    "FormatError",
    "InvalidValueError",
    "LaplaceApproximation",
    "LaplaceRegressor",
    "LayerJacobian",
    "LowRankCurvature",
    "MixturePrediction",
    "NetworkLaplace",
    "NoOptimumError",
    "NotFittedError",
    "NotPositiveDefiniteError",
    "Prediction",
    "ProbabilisticBackpropagation",
    "ShapeError",
    "Summary",
    "TooLargeError",
    "backends",
    "cholesky",
    "cholesky_inverse",
    "cholesky_log_det",
    "cholesky_solve",
    "gaussian_kl",
    "gaussian_kl_full",
    "gaussian_nll",
    "kfac_factors",
    "layer_classes",
    "likelihoods",
    "linear_moments",
    "load",
    "metrics",
    "negative_elbo",
    "relu_moments",
    "save",
    "set_memory_limit",
    "to_backend",
]
