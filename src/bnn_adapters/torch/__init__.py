"""Bayesian layers as torch modules, and the Laplace posterior of any torch model."""

from bnn_adapters.torch import migrations as _migrations
from bnn_adapters.torch.density import LogDensity
from bnn_adapters.torch.distributed import all_reduce
from bnn_adapters.torch.laplace import attach, fit_laplace
from bnn_adapters.torch.layers.conversion import make_bayesian
from bnn_adapters.torch.layers.convolutions import (
    BayesianConv1d,
    BayesianConv3d,
    BayesianConvTranspose1d,
    BayesianConvTranspose2d,
    BayesianConvTranspose3d,
)
from bnn_adapters.torch.layers.models import one_draw, predict_monte_carlo, set_sampling, total_kl
from bnn_adapters.torch.layers.pbp import PBPNet, ProbLinear
from bnn_adapters.torch.layers.variational import BayesianConv2d, BayesianLinear, GaussianLikelihood
from bnn_adapters.torch.learning import LearntPrior
from bnn_adapters.torch.serving import to_module
from bnncore.backend.registry import announce_records as _announce_records

_migrations.forward_old_paths()
_announce_records()

__all__ = [
    "BayesianConv1d",
    "BayesianConv2d",
    "BayesianConv3d",
    "BayesianConvTranspose1d",
    "BayesianConvTranspose2d",
    "BayesianConvTranspose3d",
    "BayesianLinear",
    "GaussianLikelihood",
    "LearntPrior",
    "LogDensity",
    "PBPNet",
    "ProbLinear",
    "all_reduce",
    "attach",
    "fit_laplace",
    "make_bayesian",
    "one_draw",
    "predict_monte_carlo",
    "set_sampling",
    "to_module",
    "total_kl",
]
