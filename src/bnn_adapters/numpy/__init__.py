"""The layers for NumPy: the portable ones, trained through their closed-form gradients."""

from typing import TYPE_CHECKING

from bnncore.layers.monte_carlo import predict_monte_carlo, set_sampling, total_kl

if TYPE_CHECKING:  # these are the portable classes themselves, which hold NumPy arrays by default
    from numpy import ndarray

    from bnncore import layers

    class BayesianLinear(layers.BayesianLinear[ndarray]): ...

    class GaussianLikelihood(layers.GaussianLikelihood[ndarray]): ...

    class PBPNet(layers.PBPNet[ndarray]): ...

    class ProbLinear(layers.ProbLinear[ndarray]): ...
else:
    from bnncore.layers import BayesianLinear, GaussianLikelihood, PBPNet, ProbLinear

__all__ = [
    "BayesianLinear",
    "GaussianLikelihood",
    "PBPNet",
    "ProbLinear",
    "predict_monte_carlo",
    "set_sampling",
    "total_kl",
]
