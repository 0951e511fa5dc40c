"""The layers for CuPy: the portable ones, trained through their closed-form gradients."""

from bnncore import layers
from bnncore.layers.monte_carlo import predict_monte_carlo, set_sampling, total_kl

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
    """`bnn_adapters.numpy.BayesianLinear` with CuPy arrays."""

    backend = "cupy"


class GaussianLikelihood(layers.GaussianLikelihood):
    """`bnn_adapters.numpy.GaussianLikelihood` with CuPy arrays."""

    backend = "cupy"


class ProbLinear(layers.ProbLinear):
    """`bnn_adapters.numpy.ProbLinear` with CuPy arrays."""

    backend = "cupy"


class PBPNet(layers.PBPNet):
    """`bnn_adapters.numpy.PBPNet` with CuPy arrays."""

    backend = "cupy"
    layer_class = ProbLinear
