"""The special functions of count distributions, on any backend, for the authors of likelihoods."""

import math

from bnncore.backend import backend_of
from bnncore.likelihoods.loggamma import gamma_tail, stirling_error
from bnncore.likelihoods.negative_binomial import beta_below
from bnncore.maths.special import safe_log
from bnncore.typing import Array


def log_gamma(x: Array) -> Array:
    """Compute the logarithm of the gamma function. ``log_gamma(k + 1)`` is that of ``k!``.

    Parameters
    ----------
    x
        Positive numbers.

    Returns
    -------
    The logarithms. Near their zeros at 1 and 2, only the absolute error is small.
    """
    return (x - 0.5) * backend_of(x).xp.log(x) - x + 0.5 * math.log(math.tau) + stirling_error(x)


def incomplete_gamma(a: Array, x: Array, side: Array) -> Array:
    """Compute a tail of a gamma variable ``G``, which is the regularised incomplete function.

    A Poisson count of rate ``x`` is at most ``k`` just when ``G > x`` for ``a = k + 1``.

    Parameters
    ----------
    a, x, side
        The positive shape, the positive point, and -1 or 1. They broadcast.

    Returns
    -------
    ``P(G <= x)`` where `side` is -1, and ``P(G > x)`` where it is 1. In float64 it has at least
    seven digits.
    """
    return gamma_tail(backend_of(x).xp.log(x / a), a, side)


def incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    """Compute the lower tail of a beta variable ``B``, the regularised incomplete function.

    It gives the tails of binomial and negative binomial counts.

    Parameters
    ----------
    a, b, x
        The two positive shapes, and a point strictly between 0 and 1. They broadcast.

    Returns
    -------
    ``P(B <= x)``. The upper tail is ``incomplete_beta(b, a, 1 - x)``.
    """
    return beta_below(safe_log(x * b / ((1 - x) * a)), a, b)
