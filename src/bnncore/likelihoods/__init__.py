"""The objects that ``likelihood=`` takes in place of a name."""

from bnncore.likelihoods.bernoulli import Bernoulli
from bnncore.likelihoods.bounded import Bounded
from bnncore.likelihoods.categorical import Categorical
from bnncore.likelihoods.gamma import Gamma
from bnncore.likelihoods.gaussian import Gaussian
from bnncore.likelihoods.heteroscedastic import Heteroscedastic
from bnncore.likelihoods.negative_binomial import NegativeBinomial
from bnncore.likelihoods.poisson import Poisson
from bnncore.likelihoods.student import StudentT
from bnncore.likelihoods.two_part import TwoPart

__all__ = [
    "Bernoulli",
    "Bounded",
    "Categorical",
    "Gamma",
    "Gaussian",
    "Heteroscedastic",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
    "TwoPart",
]
