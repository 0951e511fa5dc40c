"""The Laplace approximation of a regression (MacKay, 1992), with the Gauss-Newton matrix.

At weights ``w`` with the Jacobian ``J``, the posterior is ``N(w, H^-1)``, where

    H = J'J / noise + diag(prior) = L L' / noise.

Another likelihood scales the rows of ``J`` by the square root of its curvature, with a noise of 1.
"""

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.maths import cholesky
from bnncore.maths.linalg import add_up, transpose
from bnncore.maths.special import LOG_2PI
from bnncore.typing import A


def gauss_newton(jacobian: A, earlier: A | None = None) -> A:
    """``J'J`` for rows ``(n, d)``, plus that of `earlier` rows."""
    return backend_of(jacobian).gram(jacobian, plus=earlier)


def precision_factor(call: Call[A], gauss_newton: A, prior: A, noise: A) -> A:
    """The fit: the Cholesky factor ``L`` of ``J'J + noise diag(prior)``."""
    return cholesky.factor(call, gauss_newton, singular, shift=noise * prior)


def whitened(lower: A, jacobian: A) -> A:
    """``L^-1 j`` for each row ``j`` of a new `jacobian` ``(m, d)``."""
    return transpose(backend_of(jacobian).solve_triangular(lower, transpose(jacobian)))


def predictive_variances(noise: A, *parts: A) -> A:
    """The prediction: ``j' H^-1 j = noise |L^-1 j|^2``. The `parts` hold `whitened` rows."""
    return noise * add_up([backend_of(part).sum_squares(part) for part in parts])


def log_det_precision(lower: A, noise: A) -> A:
    """``log det H``."""
    return cholesky.log_det_from_factor(lower) - lower.shape[-1] * backend_of(lower).xp.log(noise)


def log_evidence(fit: A, penalty: A, log_det: A, size: int, normalized: bool) -> A:
    """``log p(data | w) + log prior(w) + (d/2) log 2 pi - (1/2) log det H``.

    `fit` is the first term. `penalty` is ``w'P w - log det P`` for the prior precision ``P``: -2
    times the second term, but for a constant that cancels the third if the prior is `normalized`.
    """
    value = fit - 0.5 * (penalty + log_det)
    return value if normalized else value + 0.5 * size * LOG_2PI


def singular(place: str) -> str:
    """The message for a failed pivot of a posterior precision. Its caller adds the advice."""
    return (
        f"The posterior precision is singular to working precision at {place}: in some direction, "
        "curvature and prior together are lost in rounding."
    )
