"""The objects that ``likelihood=`` takes in place of a name."""

from bnncore.laplace.likelihoods import Bernoulli, Categorical, Gaussian

__all__ = ["Bernoulli", "Categorical", "Gaussian"]
