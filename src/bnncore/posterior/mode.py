"""One Gauss-Newton step, and the summary at the weights that it leads to."""

from dataclasses import replace

from bnncore.backend.inputs import Call
from bnncore.curvature.blocks import BlockOperator
from bnncore.errors import InvalidValueError
from bnncore.factors.base import Factor
from bnncore.maths.linalg import epsilon, nan_unless
from bnncore.posterior.matrices import BlockMatrix
from bnncore.posterior.summary import Summary
from bnncore.typing import Array

# Rounding may move the mode by this share of the weights, or else by this many deviations.
_SHARE, _DEVIATIONS = 0.01, 0.1


def _solve(
    call: Call[Array], factor: Factor, slopes: tuple[Array, Array], lengths: Array, mean: Array
) -> Array:
    """``H^-1`` times the sum of the `slopes`, unless their rounding would decide it.

    A factor can be accurate where ``H`` is too ill-conditioned for this: the prior's variance
    magnifies the rounding of the gradient in the directions that the data leave open. `lengths`
    is the root of the diagonal of ``H``, which makes the test independent of the columns' units.
    """
    ops, xp = call.ops, call.xp
    irregular = xp.sin(
        xp.arange(1, mean.shape[0] + 1, dtype=mean.dtype, device=ops.device(mean)) * 2.4
    )
    rounding = epsilon(mean) * irregular * ops.constant(xp.abs(slopes[0]) + xp.abs(slopes[1]))
    solutions = factor.solve(xp.stack([slopes[0] + slopes[1], rounding], axis=1))
    step, error = solutions[:, 0], solutions[:, 1]
    size = xp.max(lengths * (xp.abs(mean) + xp.abs(step)))
    lost = (xp.max(lengths * xp.abs(error)) > _SHARE * size) & (
        xp.sum(error * rounding) > _DEVIATIONS**2
    )
    if call.reads(lost) and bool(lost):
        wider = "" if mean.dtype == xp.float64 else "float64 or "
        raise InvalidValueError(
            "The step to the mode is lost in rounding, because the precision is too "
            f"ill-conditioned. It needs {wider}a larger prior_precision."
        )
    return nan_unless(~lost, step)


def with_sound_totals(call: Call[Array], summary: Summary, tunes_noise: bool = False) -> Summary:
    """Refuse a log-likelihood that is mostly the rounding of the one before a step.

    At a fixed noise, an error below the noise is harmless even then.
    """
    lost = call.xp.isnan(summary.totals[1])
    if summary.rounding is not None and summary.likelihood.observation_noise() is not None:
        harmless = 0.0 if tunes_noise else summary.likelihood.curvature_scale(summary.totals)
        error = summary.rounding
        lost = lost | ((error > harmless) & (error > _SHARE * summary.totals[1]))
    return summary._required(
        call,
        call.xp.logical_not(lost),
        "The log-likelihood is not known: it is NaN, or at_mode came from so far away that the sum "
        "of squares was lost in rounding. Summarise the data again at the posterior's mean.",
    )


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
    xp, noise = call.xp, summary.likelihood.curvature_scale(mean)
    curvature = BlockOperator(tuple(block.operator() for block in summary.curvature))
    lengths = xp.sqrt(call.ops.constant(curvature.diagonal() / noise + prior.diagonal()))
    step = _solve(call, factor, (summary.gradient / noise, -(prior @ deviation)), lengths, mean)
    change = (curvature @ step[:, None])[:, 0]
    gain = xp.sum(step * (summary.gradient - 0.5 * change))
    totals = summary.likelihood._improved(summary.totals, gain)
    # The errors of many steps are independent, so their squares add.
    error = epsilon(totals) * (xp.abs(summary.totals[1]) + xp.abs(gain))
    error = call.ops.constant(
        error if summary.rounding is None else xp.sqrt(summary.rounding**2 + error**2)
    )
    mean, gradient = mean + step, summary.gradient - change
    return mean, replace(summary, totals=totals, gradient=gradient, weights=mean, rounding=error)
