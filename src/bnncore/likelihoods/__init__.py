"""The objects that ``likelihood=`` takes in place of a name."""

from bnncore.likelihoods.bernoulli import Bernoulli
from bnncore.likelihoods.categorical import Categorical
from bnncore.likelihoods.gaussian import Gaussian
from bnncore.likelihoods.heteroscedastic import Heteroscedastic
from bnncore.likelihoods.poisson import Poisson
from bnncore.likelihoods.student import StudentT

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Heteroscedastic", "Poisson", "StudentT"]
