"""The layers for NumPy: the portable ones, trained through their closed-form gradients."""

from bnncore.models.layers import (
    BayesianLinear,
    GaussianLikelihood,
    PBPNet,
    ProbLinear,
    predict_monte_carlo,
    set_sampling,
    total_kl,
)

__all__ = [
    "BayesianLinear",
    "GaussianLikelihood",
    "PBPNet",
    "ProbLinear",
    "predict_monte_carlo",
    "set_sampling",
    "total_kl",
]
