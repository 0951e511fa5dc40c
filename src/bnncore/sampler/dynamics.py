"""One step of microcanonical Langevin dynamics (Robnik et al., 2023), for all chains at once.

A chain moves at constant speed, and the gradient only turns it. There is no Metropolis test. The
bias is instead kept small by holding down the error in the energy, which exact dynamics conserve.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.maths.linalg import epsilon
from bnncore.typing import A, Array

Density: TypeAlias = Callable[[A], tuple[A, A]]
"""Maps positions ``(chains, d)`` to their log densities ``(chains,)`` and gradients."""

# The outer kicks' share of a step in the minimal-norm integrator (Omelyan et al., 2003).
_OUTER = 0.1931833275037836
# In units of the allowed squared error: the most that counts in tuning, and the most that is kept.
_LARGE_ERROR, _DIVERGENCE = 10.0, 1e5
_HASTE = 0.1
# How many times the energy's error can exceed what the gradients show of it, as at a kink.
_UNSEEN = 10.0


@record(position="c d", velocity="c d", gradient="c d", log_density="c", step_size="c")
class ChainState(Generic[A]):
    """Where some chains are, and how they are tuned.

    Attributes
    ----------
    position, log_density, gradient
        ``(chains, d)``, and the log density ``(chains,)`` with its gradient there.
    velocity
        Unit vectors, ``(chains, d)``.
    step_size, scale
        ``(chains,)`` and ``(chains, d)``. A step moves by about ``step_size * scale * velocity``.
    memory
        The number of steps over which a velocity is forgotten, ``(chains,)``.
    """

    position: A
    log_density: A
    gradient: A
    velocity: A
    step_size: A
    scale: A
    memory: A


@record(energy_error="c", rejected="c")
class StepInfo(Generic[A]):
    """What happened in one step.

    Attributes
    ----------
    energy_error
        The change in each chain's energy, ``(chains,)``.
    rejected
        1 for a chain that stayed where it was, because that error was huge or not finite, else 0.
    """

    energy_error: A
    rejected: A


def unit(vectors: A) -> A:
    """Scale each row to length 1."""
    ops = backend_of(vectors)
    return vectors / ops.xp.sqrt(ops.sum_squares(vectors))[:, None]


def rounding(log_density: A) -> A:
    """How far rounding may move the difference of two log densities of about this size."""
    return 4 * epsilon(log_density) * backend_of(log_density).xp.abs(log_density)


def _kick(velocity: A, force: A, time: A) -> tuple[A, A]:
    """Turn towards a constant force for so long. The second result is the kinetic energy gained."""
    ops, freedom = backend_of(force), force.shape[1] - 1
    xp, norm = ops.xp, ops.xp.sqrt(ops.sum_squares(force))
    divisor = xp.where(norm > 0, norm, xp.ones_like(norm))
    cosine, turn = xp.sum(velocity * force, axis=1) / divisor, time * norm / freedom
    # The paper's cosh and sinh, times exp(-turn), so that a huge force cannot overflow them.
    rise = -xp.expm1(-turn)
    along = rise * (2 - rise * (1 - cosine)) / divisor
    turned = along[:, None] * force + (2 * (1 - rise))[:, None] * velocity
    return unit(turned), freedom * (turn + xp.log1p((cosine - 1) * rise * (1 - rise / 2)))


def _integrate(density: Density[A], state: ChainState[A]) -> tuple[ChainState[A], A, A]:
    """The state after one step with no noise, the kinetic energy gained, and the force's work."""
    time, scale, position = state.step_size, state.scale, state.position
    forces, headings = [scale * state.gradient], []
    velocity, energy = _kick(state.velocity, forces[0], _OUTER * time)
    stride = (0.5 * time)[:, None] * scale
    for share in (1 - 2 * _OUTER, _OUTER):
        position = position + stride * velocity
        log_density, gradient = density(position)
        forces.append(scale * gradient)
        headings.append(velocity)
        velocity, gain = _kick(velocity, forces[-1], share * time)
        energy = energy + gain
    moved = ChainState(position, log_density, gradient, velocity, time, scale, state.memory)
    # Simpson's rule along the parabola through the three positions. It is exact for a Gaussian.
    (start, middle, end), (first, second) = forces, headings
    work = (first + second) * (start + 4 * middle + end) + 2 * (second - first) * (end - start)
    return moved, energy, time / 12 * backend_of(time).xp.sum(work, axis=1)


def _unless(rejected: Array, old: ChainState[A], new: ChainState[A], noise: A) -> ChainState[A]:
    """The `new` state, except in the `rejected` chains, whose velocities are left to be scaled."""
    xp, rows = backend_of(noise).xp, rejected[:, None]
    # Turning back from where there is no density keeps the distribution. After any other
    # divergence it would only retrace a long path, so the chain takes a new direction.
    turned = xp.where(xp.isfinite(new.log_density)[:, None], noise, -old.velocity)
    return replace(
        new,
        position=xp.where(rows, old.position, new.position),
        log_density=xp.where(rejected, old.log_density, new.log_density),
        gradient=xp.where(rows, old.gradient, new.gradient),
        velocity=xp.where(rows, turned, new.velocity),
    )


def advance(
    density: Density[A], state: ChainState[A], noise: A, tolerance: A | float, rate: A | float
) -> tuple[ChainState[A], StepInfo[A]]:
    """Take one step, with the standard normal `noise` ``(chains, d)``.

    The step size changes at the `rate`, so that the energy's squared error comes to average
    `tolerance` for each dimension.
    """
    ops, size = backend_of(noise), noise.shape[1]
    xp, (new, kinetic, work) = ops.xp, _integrate(density, state)
    change, blur = new.log_density - state.log_density, rounding(state.log_density)
    error = kinetic - change
    # A chain that gains more than it could in equilibrium is still on its way there, and may hurry.
    climb = xp.maximum(change - blur - 3 * size, xp.zeros_like(change))
    allowed = xp.sqrt(tolerance * size + (_HASTE * climb) ** 2)
    # No step is short enough to get below the rounding of the log density. The work is the same
    # change as the gradients show it, which no constant blurs, so it bounds the error that counts.
    measured = xp.abs(error)
    excess = (xp.minimum(measured, _UNSEEN * xp.abs(kinetic - work)) / allowed) ** 2
    rejected = ~((excess < _DIVERGENCE) & (measured - blur < math.sqrt(_DIVERGENCE) * allowed))
    new = _unless(rejected, state, new, noise)
    excess = xp.where(
        rejected | (excess > _LARGE_ERROR), xp.full_like(excess, _LARGE_ERROR), excess
    )
    strength = xp.sqrt(xp.expm1(2 / state.memory)) / math.sqrt(size)
    new = replace(
        new,
        velocity=unit(new.velocity + strength[:, None] * noise),
        step_size=state.step_size * xp.exp(rate * (1 - excess)),
    )
    return new, StepInfo(error, xp.astype(rejected, error.dtype))
