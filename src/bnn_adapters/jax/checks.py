"""Tests of a program's Jacobians against autodiff's own gradients."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from bnn_adapters.jax.compiling import evaluate, run_traced
from bnn_adapters.jax.program import Named, Program
from bnncore.extend import Array, GradientCheck, Jacobian, Part

CHECKED_ROWS = 4


def _check_of(
    directions: jax.Array, rows: int, count: int
) -> tuple[GradientCheck[Array], jax.Array]:
    """A check of the first `rows`, and the direction ``(count, ...)`` whose gradient it needs.

    Its sums are on the host, where their many small shapes need no compiling.
    """
    some = np.asarray(directions)[:rows]
    draws = np.random.default_rng(0).standard_normal(some.shape[:2]).astype(some.dtype)
    check = GradientCheck[Array].of(some, draws, math.sqrt(np.finfo(some.dtype).tiny))
    direction = np.zeros((count, *some.shape[2:]), some.dtype)
    direction[:rows] = check.mix(some)[:, 0]
    return check, jax.device_put(direction)


def _gradient(
    model: ClosedJaxpr, free: Named, leaves: Named, inputs: object, direction: jax.Array
) -> Named:
    """The gradient in the `free` leaves, along a direction that is 0 after the checked rows.

    Those rows take the others' places, since an infinite gradient there, times 0, would be NaN.
    """
    inputs = jax.tree.map(lambda x: jnp.resize(x[:CHECKED_ROWS], x.shape), inputs)
    outputs, backward = jax.vjp(lambda free: evaluate(model, leaves | free, inputs), free)
    found: Named = backward(direction.astype(outputs.dtype))[0]
    return found


def unexplained(
    model: ClosedJaxpr,
    leaves: Named,
    inputs: object,
    parts: Sequence[Part],
    directions: jax.Array,
    jacobians: Mapping[str, Jacobian],
    epsilon: float,
) -> list[str]:
    """The parts whose `jacobians` differ, for the first rows, from autodiff on the `model` itself.

    It was traced on the `inputs`, which start with those rows. The rows cannot be confused under
    ``vmap``, so a few of them show all that can be wrong.
    """
    check, direction = _check_of(directions, CHECKED_ROWS, len(jax.tree.leaves(inputs)[0]))
    free = {name: leaves[name] for part in parts for name in part.parameters}
    found = run_traced(_gradient, model, free, leaves, inputs, direction, with_gradient=True)
    named = {name: np.asarray(x, directions.dtype) for name, x in found.items()}
    return check.unexplained(
        jacobians,
        {part.name: part.pack(named) for part in parts},
        epsilon**0.25,  # the two passes round apart, and a ReLU near 0 may then switch
    )


def wrong_rules(
    program: Program,
    leaves: Named,
    inputs: object,
    directions: jax.Array,
    jacobians: Mapping[str, Jacobian],
) -> list[str]:
    """The parts for which a rule that is not built in differs from autodiff.

    Such a rule could be wrong for only some data, so it is tested on every row.
    """
    if not program.untrusted:
        return []
    check, direction = _check_of(directions, len(directions), len(directions))
    found = program.gradient(leaves, inputs, direction)
    gradients = {name: np.asarray(x) for name, x in found.items()}
    own = {name: jacobians[name] for name in gradients}
    failed = check.unexplained(own, gradients, math.sqrt(program.epsilon))
    for part in (part for part in program.untrusted if part.name in failed):
        program.untrusted[part].warn_unexplained(part.parameters)
    return failed
