"""Outputs at many positions, each of which depends on the chosen layers only at its own.

So it is with a tagger whose logits are scaled, or whose layers see one token at a time. Each
position is then a row, and one backward pass serves them all.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.jacobians.base import DenseJacobian, Jacobian, SummedJacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.indexed import IndexedJacobian
from bnncore.posterior.run import Jacobians
from bnncore.typing import Array


def _by_position(jacobian: Jacobian) -> Array | None:
    """What a Jacobian has of the gradient at each position, ``(n, k, t, features)``."""
    if isinstance(jacobian, SummedJacobian):
        return jacobian.terms()
    is_plain = getattr(jacobian, "positions", None) is None
    return (
        jacobian.g
        if isinstance(jacobian, FactoredJacobian | IndexedJacobian) and is_plain
        else None
    )


def are_apart(along: Callable[[Array], Jacobians], outputs: Array, epsilon: float) -> bool:
    """Whether scaling a direction by position scales each layer's gradient there by the same."""
    np, rng, (n, *middle, c) = numpy(), numpy().random.default_rng(0), outputs.shape
    t = math.prod(middle)
    u, scales = rng.standard_normal((n, 1, t, c)), rng.uniform(1, 2, (n, 1, t, 1))
    directions = np.concatenate([u, u * scales], axis=1).reshape(n, 2, *middle, c)
    for own in along(move_like(directions, outputs)).values():
        if (terms := _by_position(own)) is None or terms.shape[2] != t:
            return False
        g = backend_of(terms).to_host(terms)
        slack = 200 * epsilon * abs(g).max((1, 2, 3), keepdims=True)
        if not (abs(g[:, 1:] - scales * g[:, :1]) <= slack).all():
            return False
    return True


def as_rows(jacobian: Any) -> Jacobian:
    """A layer's Jacobian with a row for each of its positions."""
    terms = jacobian.terms() if isinstance(jacobian, SummedJacobian) else jacobian.g
    assert terms is not None
    xp, (n, k, t, out) = backend_of(terms).xp, terms.shape
    g = xp.reshape(xp.permute_dims(terms, (0, 2, 1, 3)), (n * t, k, 1, out))
    if isinstance(jacobian, SummedJacobian):
        return DenseJacobian(g[:, :, 0, :])
    arrays = {name: x for name, x in vars(jacobian).items() if hasattr(x, "shape") and name != "g"}
    rest = {name: xp.reshape(x, (n * t, 1, *x.shape[2:])) for name, x in arrays.items()}
    found: Jacobian = replace(jacobian, g=g, **rest)
    return found
