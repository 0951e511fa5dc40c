"""The objects that ``likelihood=`` takes in place of a name."""

from bnncore.likelihoods.base import Bernoulli, Categorical, Gaussian

__all__ = ["Bernoulli", "Categorical", "Gaussian"]
