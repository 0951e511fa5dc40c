"""Bayesian layers as pytrees, and the Laplace posterior of any JAX model."""

from bnn_adapters.jax.density import LogDensity
from bnn_adapters.jax.laplace import attach, fit_laplace
from bnn_adapters.jax.layers.convolutions import (
    BayesianConv1d,
    BayesianConv2d,
    BayesianConv3d,
    BayesianConvTranspose1d,
    BayesianConvTranspose2d,
    BayesianConvTranspose3d,
)
from bnn_adapters.jax.layers.variational import (
    BayesianLinear,
    GaussianLikelihood,
    PBPNet,
    ProbLinear,
    predict_monte_carlo,
    set_sampling,
)
from bnn_adapters.jax.learning import LearntPrior
from bnncore.backend.pickles import forward_paths as _forward_paths
from bnncore.backend.registry import announce_records as _announce_records
from bnncore.layers.monte_carlo import total_kl

_forward_paths(__name__, "convolutions layers tap")  # which older pickles name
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
    "attach",
    "fit_laplace",
    "predict_monte_carlo",
    "set_sampling",
    "total_kl",
]
