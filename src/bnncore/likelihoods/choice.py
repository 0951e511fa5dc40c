"""From the argument ``likelihood=`` to the object that a fit uses."""

from collections.abc import Callable
from typing import Literal, TypeAlias, cast

from bnncore.backend.choices import choose
from bnncore.backend.inputs import Call, accept, copy
from bnncore.backend.records import RECORDS, flatten, unflatten
from bnncore.errors import InvalidValueError
from bnncore.likelihoods.base import Likelihood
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
from bnncore.typing import Array, ArrayLike

LikelihoodLike: TypeAlias = Literal["regression", "classification", "binary"] | str | Likelihood
"""A built-in name, a name that a plugin offers, or an object."""
Convert: TypeAlias = Callable[[object, str], ArrayLike[Array] | None]

_DEFAULTS = (
    Gaussian(),
    Categorical(),
    Bernoulli(),
    Poisson(),
    StudentT(),
    Heteroscedastic(),
    NegativeBinomial(),
    Gamma(),
    TwoPart(),
    Bounded(),
)
_BUILT_IN = {own.name: own for own in _DEFAULTS}


def _beside(value: object, name: str, like: Array, convert: Convert | None) -> object:
    """An array, or a record's arrays, with the backend, the device and the dtype of `like`."""
    if type(value) not in RECORDS:
        given = cast("Array", convert(value, name) if convert else value)
        return copy(accept(like=like, check=True, **{name: given})[1][0])
    children, context = flatten(value)
    if not children:
        return value
    pairs = zip(children, context[1], strict=True)
    return unflatten(context, [_beside(x, own, like, convert) for x, own in pairs])


def find_likelihood(given: LikelihoodLike) -> Likelihood:
    """The likelihood of that name, or that object."""
    if callable(given) and not isinstance(given, type | Likelihood):
        raise InvalidValueError(
            "likelihood is a function, which needs a framework to differentiate it. Wrap it in "
            "LogDensity from bnn_adapters.torch or bnn_adapters.jax."
        )
    return choose("likelihood", given, Likelihood, _BUILT_IN, "bnncore_likelihoods")  # type: ignore[type-abstract]


def likelihood_beside(
    given: LikelihoodLike, like: Array, convert: Convert | None = None
) -> Likelihood:
    """That likelihood, with its arrays beside `like`. A tap may `convert` them first."""
    likelihood = find_likelihood(given)
    if type(likelihood) not in RECORDS:
        return likelihood
    return cast("Likelihood", _beside(likelihood, "likelihood", like, convert))


def make_likelihood(
    call: Call, given: LikelihoodLike, noise: Array | None, convert: Convert | None = None
) -> Likelihood:
    """The checked likelihood, with its arrays beside `noise`. A tap may `convert` them first."""
    if noise is None:
        raise InvalidValueError("noise_variance must be a number or an array, not None.")
    return likelihood_beside(given, noise, convert)._prepared(call, noise)
