"""The model itself on a few rows, and tests of a program's Jacobians against its gradients."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from bnn_adapters.jax.compiling import compiled, evaluate
from bnn_adapters.jax.tap.program import Named, Program
from bnncore import BnnError, InvalidValueError
from bnncore.jacobians.base import Jacobian
from bnncore.networks.checks import GradientCheck
from bnncore.networks.part import Part
from bnncore.networks.witness import Evaluation, Function
from bnncore.typing import Array, HostArray

CHECKED_ROWS = 4


def _check_of(directions: jax.Array, rows: int) -> tuple[GradientCheck[Array], HostArray]:
    """A check of the first `rows`, and the direction ``(rows, ...)`` whose gradient it needs.

    Its sums are on the host, where their many small shapes need no compiling.
    """
    some = np.asarray(directions)[:rows]
    draws = np.random.default_rng(0).standard_normal(some.shape[:2]).astype(some.dtype)
    check = GradientCheck[Array].of(some, draws, math.sqrt(np.finfo(some.dtype).tiny))
    return check, np.asarray(check.mix(some))[:, 0]


@contextlib.contextmanager
def differentiating(names: Sequence[str]) -> Iterator[None]:
    """Name the chosen leaves if JAX cannot take a gradient."""
    try:
        yield
    except BnnError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise InvalidValueError(
            f"JAX cannot differentiate the outputs in {names}: {error}"
        ) from error


def _gradient(
    model: ClosedJaxpr, free: Named, leaves: Named, inputs: object, direction: jax.Array
) -> Named:
    outputs, backward = jax.vjp(lambda free: evaluate(model, leaves | free, inputs), free)
    found: Named = backward(direction.astype(outputs.dtype))[0]
    return found


def as_function(
    model: ClosedJaxpr, leaves: Named, chosen: Sequence[str], inputs: object, epsilon: float
) -> Function:
    """A `model` that was traced on these `inputs`, as a function of its leaves."""
    forward = compiled(evaluate, model, with_gradient=False)
    backward = functools.cache(lambda: compiled(_gradient, model, with_gradient=True))

    def function(values: Mapping[str, HostArray]) -> Evaluation:
        own = leaves | {k: np.asarray(x, leaves[k].dtype) for k, x in values.items()}

        def gradient(direction: HostArray) -> dict[str, HostArray]:
            free = {name: own[name] for name in chosen}
            with differentiating(chosen):
                found = backward()(free, own, inputs, direction)
            return {name: np.asarray(x, direction.dtype) for name, x in found.items()}

        return Evaluation(np.asarray(forward(own, inputs)), gradient, epsilon)

    return function


def unexplained(
    model: Evaluation,
    parts: Sequence[Part],
    directions: jax.Array,
    jacobians: Mapping[str, Jacobian],
) -> list[str]:
    """The parts whose `jacobians` differ from autodiff on the `model` itself, for the first rows.

    The rows cannot be confused under ``vmap``, so a few of them show all that can be wrong.
    """
    check, direction = _check_of(directions, CHECKED_ROWS)
    whole = np.zeros_like(model.outputs)  # a short batch was filled up with copies
    whole[: len(direction)] = direction
    named = model.gradient(whole)
    return check.unexplained(
        jacobians,
        {part.name: part.pack(named) for part in parts},
        model.epsilon**0.25,  # the two passes round apart, and a ReLU near 0 may then switch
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
    check, direction = _check_of(directions, len(directions))
    found = program.gradient(leaves, inputs, jax.device_put(direction))
    gradients = {name: np.asarray(x) for name, x in found.items()}
    own = {name: jacobians[name] for name in gradients}
    failed = check.unexplained(own, gradients, math.sqrt(program.epsilon))
    for part in (part for part in program.untrusted if part.name in failed):
        program.untrusted[part].warn_unexplained(part.parameters)
    return failed
