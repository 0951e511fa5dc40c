"""One Gauss-Newton step, and the summary at the weights that it leads to."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.curvature.blocks import BlockOperator
from bnncore.errors import InvalidValueError
from bnncore.factors.base import Factor
from bnncore.maths.linalg import epsilon, nan_unless
from bnncore.posterior.matrices import BlockMatrix
from bnncore.posterior.summary import Summary
from bnncore.typing import A, Array

# Rounding may move the mode by this share of the weights, or else by this many deviations.
_SHARE, _DEVIATIONS = 0.01, 0.1


LOST = (
    "The log-likelihood is not known: it is NaN, or at_mode came from so far away that the sum "
    "of squares was lost in rounding. Summarise the data again at the posterior's mean."
)


def solve_step(
    call: Call[A], solve: Callable[[A], A], slopes: tuple[A, A], diagonal: A, mean: A
) -> A:
    """``H^-1`` times the sum of the `slopes` ``(..., d)``, unless their rounding would decide it.

    A factor can be accurate where ``H`` is too ill-conditioned for this: the prior's variance
    magnifies the rounding of the gradient in the directions that the data leave open. The
    `diagonal` of ``H`` makes the test independent of the columns' units.
    """
    ops, xp, lengths = call.ops, call.xp, call.xp.sqrt(call.ops.constant(diagonal))
    irregular = xp.sin(
        xp.arange(1, mean.shape[-1] + 1, dtype=mean.dtype, device=ops.device(mean)) * 2.4
    )
    rounding = epsilon(mean) * irregular * ops.constant(xp.abs(slopes[0]) + xp.abs(slopes[1]))
    solutions = solve(xp.stack([slopes[0] + slopes[1], rounding], axis=-1))
    step, error = solutions[..., 0], solutions[..., 1]
    size = xp.max(lengths * (xp.abs(mean) + xp.abs(step)), axis=-1)
    lost = (xp.max(lengths * xp.abs(error), axis=-1) > _SHARE * size) & (
        xp.sum(error * rounding, axis=-1) > _DEVIATIONS**2
    )
    if call.reads(lost) and bool(xp.any(lost)):
        wider = "" if mean.dtype == xp.float64 else "float64 or "
        raise InvalidValueError(
            "The step to the mode is lost in rounding, because the precision is too "
            f"ill-conditioned. It needs {wider}a larger prior_precision."
        )
    return nan_unless(~lost[..., None], step)


def gain_of(step: A, gradient: A, change: A, totals: A, rounding: A | None) -> tuple[A, A]:
    """What a `step` that `change`s the gradient adds to the log-likelihood, and all rounding."""
    ops = backend_of(step)
    xp, gain = ops.xp, ops.xp.sum(step * (gradient - 0.5 * change), axis=-1)
    error = epsilon(totals) * (xp.abs(totals[..., 1]) + xp.abs(gain))
    # The errors of many steps are independent, so their squares add.
    return gain, ops.constant(error if rounding is None else xp.sqrt(rounding**2 + error**2))


def are_known(totals: A, rounding: A, harmless: A) -> Any:
    """Whether the misfit is neither NaN nor mostly the `rounding` of the one before a step."""
    return rounding <= backend_of(totals).xp.maximum(harmless, _SHARE * totals[..., 1])


def with_sound_totals(call: Call[Array], summary: Summary, tunes_noise: bool = False) -> Summary:
    """Refuse totals unless they `are_known`. At a fixed noise, an error below it is harmless."""
    likelihood, totals, rounding = summary.likelihood, summary.totals, summary.rounding
    if rounding is None or likelihood.observation_noise() is None:
        return summary._required(call, call.xp.logical_not(call.xp.isnan(totals[..., 1])), LOST)
    harmless = 0 * rounding if tunes_noise else likelihood.curvature_scale(rounding)
    return summary._required(call, are_known(totals, rounding, harmless), LOST)


def step_to_mode(
    call: Call[Array],
    summary: Summary,
    factor: Factor,
    prior: BlockMatrix[Array],
    mean: Array,
    deviation: Array,
) -> tuple[Array, Summary]:
    """The new weights and their summary. `deviation` is `mean` less that of the `prior`."""
    if summary.gradient is None:
        raise InvalidValueError(
            "at_mode needs the gradient of the log-likelihood, which this summary lacks. It is "
            "gathered from Jacobians that are given as arrays, under a likelihood with the method "
            "gradient, and files of format version 1 do not have it."
        )
    if not summary._is_exact(summary.direct):
        raise InvalidValueError(
            "at_mode needs exact curvature, since the step of an approximation can go far past "
            'the mode. Fit with structure="full" or "qr", in one block over all layers.'
        )
    noise = summary.likelihood.curvature_scale(mean)
    curvature = BlockOperator(tuple(block.operator() for block in summary.curvature))
    slopes = summary.gradient / noise, -(prior @ deviation)
    step = solve_step(
        call, factor.solve, slopes, curvature.diagonal() / noise + prior.diagonal(), mean
    )
    change = (curvature @ step[:, None])[:, 0]
    gain, error = gain_of(step, summary.gradient, change, summary.totals, summary.rounding)
    totals = summary.likelihood._improved(summary.totals, gain)
    mean, gradient = mean + step, summary.gradient - change
    return mean, replace(summary, totals=totals, gradient=gradient, weights=mean, rounding=error)
