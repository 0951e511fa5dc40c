"""The layers for CuPy: the portable ones, trained through their closed-form gradients."""

from bnncore.models import layers
from bnncore.models.layers import predict_monte_carlo, set_sampling, total_kl

__all__ = [
    "BayesianLinear",
    "GaussianLikelihood",
    "PBPNet",
    "ProbLinear",
    "predict_monte_carlo",
    "set_sampling",
    "total_kl",
]


class BayesianLinear(layers.BayesianLinear):
    backend = "cupy"


class GaussianLikelihood(layers.GaussianLikelihood):
    backend = "cupy"


class ProbLinear(layers.ProbLinear):
    backend = "cupy"


class PBPNet(layers.PBPNet):
    backend = "cupy"
    layer_class = ProbLinear
