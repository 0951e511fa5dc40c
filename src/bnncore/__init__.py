"""The mathematics of Bayesian neural networks, written once against the Array API standard."""

from bnncore import extend, likelihoods, metrics
from bnncore.arrays.memory import set_memory_limit
from bnncore.arrays.transfer import to_backend
from bnncore.backend import backends
from bnncore.backend.pickles import _restore as _restore
from bnncore.backend.registry import announce_records as _announce_records
from bnncore.conversion import convert, stop_gradient
from bnncore.curvature.lowrank import LowRankCurvature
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
from bnncore.likelihoods.class_prediction import ClassPrediction
from bnncore.likelihoods.loss import negative_log_likelihood, negative_log_likelihood_gradient
from bnncore.likelihoods.mixture import MixturePrediction
from bnncore.likelihoods.prediction import Prediction
from bnncore.likelihoods.targets import TargetPrediction
from bnncore.maths.cholesky import (
    CholeskyFactor,
    cholesky,
    cholesky_inverse,
    cholesky_log_det,
    cholesky_solve,
)
from bnncore.maths.gaussian import gaussian_kl, gaussian_kl_full, gaussian_nll
from bnncore.maths.linalg import kfac_factors
from bnncore.maths.moments import linear_moments, relu_moments
from bnncore.maths.variational import Elbo, negative_elbo
from bnncore.models.layers import layer_classes
from bnncore.models.mlp import MLP
from bnncore.models.pbp.trainer import ProbabilisticBackpropagation
from bnncore.models.regressor.estimator import LaplaceRegressor
from bnncore.models.regressor.functions import RegressorFunctions
from bnncore.models.sampler.chains import Chains
from bnncore.models.sampler.density import NetworkDensity
from bnncore.models.sampler.diagnostics import effective_sample_size, split_r_hat
from bnncore.models.sampler.dynamics import ChainState, StepInfo
from bnncore.models.sampler.interface import MCLMC
from bnncore.networks.laplace import DetachedLaplace, NetworkLaplace
from bnncore.networks.learning import LearntPrior
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.batch import LayerJacobian
from bnncore.posterior.summary import Summary
from bnncore.storage.files import load, save
from bnncore.storage.migrations import forward_old_paths as _forward_old_paths

__version__ = "0.1.0"

_forward_old_paths()
_announce_records()

__all__ = [
    "MCLMC",
    "MLP",
    "BackendError",
    "BatchShapeError",
    "BnnError",
    "BnnWarning",
    "ChainState",
    "Chains",
    "CholeskyFactor",
    "ClassPrediction",
    "DetachedLaplace",
    "Elbo",
    "FormatError",
    "InvalidValueError",
    "LaplaceApproximation",
    "LaplaceRegressor",
    "LayerJacobian",
    "LearntPrior",
    "LowRankCurvature",
    "MixturePrediction",
    "NetworkDensity",
    "NetworkLaplace",
    "NoOptimumError",
    "NotFittedError",
    "NotPositiveDefiniteError",
    "Prediction",
    "ProbabilisticBackpropagation",
    "RegressorFunctions",
    "ShapeError",
    "StepInfo",
    "Summary",
    "TargetPrediction",
    "TooLargeError",
    "backends",
    "cholesky",
    "cholesky_inverse",
    "cholesky_log_det",
    "cholesky_solve",
    "convert",
    "effective_sample_size",
    "extend",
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
    "negative_log_likelihood",
    "negative_log_likelihood_gradient",
    "relu_moments",
    "save",
    "set_memory_limit",
    "split_r_hat",
    "stop_gradient",
    "to_backend",
]
