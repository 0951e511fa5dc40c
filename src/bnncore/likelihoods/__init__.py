"""The objects that ``likelihood=`` takes in place of a name."""

from bnncore.likelihoods.bernoulli import Bernoulli
from bnncore.likelihoods.categorical import Categorical
from bnncore.likelihoods.gaussian import Gaussian

__all__ = ["Bernoulli", "Categorical", "Gaussian"]
