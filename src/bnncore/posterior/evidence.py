"""Maximising the marginal likelihood at fixed weights.

With the prior multiplied by ``e^a`` and the noise precision by ``e^b``, twice the log marginal
likelihood is, up to a constant,

    N b - e^b S - e^a E - sum log(1 + l e^(b - a))

for the count ``N``, the misfit ``S``, the prior energy ``E``, and the eigenvalues ``l`` of the
curvature relative to the prior. It is concave in ``(a, b)``, so Newton's method finds its maximum.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.errors import NoOptimumError
from bnncore.typing import Array

_RANGE = 300.0  # of a logarithm; a multiplier beyond it is running off to 0 or infinity


class Share(NamedTuple):
    """``sum t`` and ``sum t (1 - t)``, for the data's shares ``t`` in a group's precisions.

    The first is MacKay's number of well-determined parameters.
    """

    determined: float
    slope: float

    @classmethod
    def of(cls, parts: Iterable[Array]) -> "Share":
        sums = [(_total(t), _total(t * (1 - t))) for t in parts]
        return cls(*map(math.fsum, zip(*sums, strict=True)))


def _total(x: Array) -> float:
    ops = backend_of(x)
    return float(ops.to_host(ops.xp.sum(x)))


def maximize(
    shares: Callable[[list[float], float], list[Share]],
    energies: dict[str, float],
    data: tuple[float, float] | None,
    tolerance: float,
) -> tuple[list[float], float]:
    """The multipliers of each group's prior precision, and of the noise precision.

    `shares` takes such multipliers. `energies` has each group's ``E`` under a name for errors.
    `data` is ``(N, S)``, or None to keep the noise.
    """
    for name, energy in energies.items():
        if energy == 0:
            raise _no_optimum(
                f"{name} are all zero or at the prior's mean, so a larger prior precision is "
                "always better"
            )
    if data is not None and data[1] <= 0:
        raise _no_optimum("the residuals are all zero, so a smaller noise is always better")
    a, b = [0.0] * len(energies), 0.0
    for _ in range(1000):
        groups = shares([math.exp(x) for x in a], math.exp(b))
        prior_terms = [math.exp(x) * energy for x, energy in zip(a, energies.values(), strict=True)]
        for name, group in zip(energies, groups, strict=True):
            if not math.isfinite(group.determined):
                raise _no_optimum("no candidate gives a finite score")
            if group.determined <= 0:
                raise _no_optimum(f"the data say nothing about {name}: the curvature is zero")
        gradients = [g.determined - e for g, e in zip(groups, prior_terms, strict=True)]
        stiffness = [g.slope + e for g, e in zip(groups, prior_terms, strict=True)]
        step_b = 0.0
        if data is not None:  # the Hessian is an arrow: eliminate the priors
            misfit = math.exp(b) * data[1]
            rows = list(zip(groups, gradients, prior_terms, stiffness, strict=True))
            force = data[0] - misfit + sum(g.slope * f / k - g.determined for g, f, _, k in rows)
            step_b = force / (misfit + sum(g.slope * e / k for g, _, e, k in rows))
        steps = [
            (f + g.slope * step_b) / k for g, f, k in zip(groups, gradients, stiffness, strict=True)
        ]
        length = max(abs(step_b), *(max(abs(s), abs(s - step_b)) for s in steps))
        # No term's third derivative exceeds its second, so this damping always ascends.
        damping = math.log1p(length) / length if length else 1.0
        a, b = [x + damping * s for x, s in zip(a, steps, strict=True)], b + damping * step_b
        if length < tolerance:
            return [math.exp(x) for x in a], math.exp(b)
        if not max(abs(x) for x in (*a, b)) < _RANGE:
            break
    raise _no_optimum("the search ran off without converging")


def _no_optimum(reason: str) -> NoOptimumError:
    return NoOptimumError(
        f"The marginal likelihood has no finite optimum: {reason}. Choose a prior with with_prior, "
        "or tune on validation data."
    )
