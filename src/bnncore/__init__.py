"""The mathematics of Bayesian neural networks, written once against the Array API standard."""

from bnncore import extend, likelihoods, metrics
from bnncore.backend import backends
from bnncore.backend.memory import set_memory_limit
from bnncore.backend.pickles import _restore as _restore
from bnncore.backend.registry import announce_records as _announce_records
from bnncore.backend.transfer import to_backend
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
from bnncore.layers import layer_classes
from bnncore.likelihoods.loss import negative_log_likelihood, negative_log_likelihood_gradient
from bnncore.maths.cholesky import (
    CholeskyFactor,
    cholesky,
    cholesky_inverse,
    cholesky_log_det,
    cholesky_solve,
)
from bnncore.maths.gaussian import gaussian_kl, gaussian_kl_full, gaussian_nll
from bnncore.maths.kfac import kfac_factors
from bnncore.maths.moments import linear_moments, relu_moments
from bnncore.maths.variational import Elbo, negative_elbo
from bnncore.networks.laplace import DetachedLaplace, NetworkLaplace
from bnncore.networks.learning import LearntPrior
from bnncore.networks.mlp import MLP
from bnncore.pbp.trainer import ProbabilisticBackpropagation
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.batch import LayerJacobian
from bnncore.posterior.stack import LaplaceStack
from bnncore.posterior.summary import Summary
from bnncore.predictions.base import Prediction
from bnncore.predictions.classes import ClassPrediction
from bnncore.predictions.mixture import MixturePrediction
from bnncore.predictions.targets import TargetPrediction
from bnncore.sampler.chains import Chains
from bnncore.sampler.density import NetworkDensity
from bnncore.sampler.diagnostics import effective_sample_size, split_r_hat
from bnncore.sampler.dynamics import ChainState, StepInfo
from bnncore.sampler.interface import MCLMC
from bnncore.storage.conversion import convert, stop_gradient
from bnncore.storage.files import load, save
from bnncore.storage.migrations import forward_old_paths as _forward_old_paths
from bnncore.tables.regressor.estimator import LaplaceRegressor
from bnncore.tables.regressor.functions import RegressorFunctions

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
    "LaplaceStack",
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
