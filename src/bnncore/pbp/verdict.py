"""Telling a fit that has gone wrong from one that has merely learnt little."""

from collections.abc import Sequence

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.backend.memory import chunks
from bnncore.errors import InvalidValueError
from bnncore.layers.moments import Moments
from bnncore.maths.axes import mean_first
from bnncore.pbp.derivatives import forward
from bnncore.pbp.step import Belief
from bnncore.typing import Array

_DIVERGED_RATIO = 3.0  # a multiple of the baseline's error


def _absolute_errors(layers: Sequence[Moments[Array]], x: Array, y: Array) -> Array:
    return backend_of(x).xp.abs(y - forward(layers, x)[1])


def _errors(belief: Belief, x: Array, y: Array) -> Array:
    ops = backend_of(x)
    # Once glibc has freed arrays this large, it stops giving a step's arrays back to the system.
    # Smaller runs make the training that follows a third slower on NumPy.
    runs = chunks(x.shape[0], max(m.shape[0] for m, _ in belief.layers), 2**19)
    parts = [ops.fused(_absolute_errors, belief.layers, x[rows, :], y[rows, :]) for rows in runs]
    return ops.xp.concat(parts, axis=0)


def _root_mean_square(x: Array) -> Array:
    """The root mean square of each column, scaled first so that the squares cannot overflow."""
    xp = backend_of(x).xp
    scale = 1 + xp.max(xp.abs(x), axis=0)
    return scale * xp.sqrt(mean_first((x / scale) ** 2))


def baseline_error(belief: Belief, x: Array, y: Array) -> Array:
    """For each output, an RMSE on the standardised `x` and `y` that is reached with no training.

    It is the largest of the targets' deviation, the RMSE of predicting their mean, and that of
    `belief`. So pure noise, a short fit and rows unlike the first ones all come near it.
    """
    ops = backend_of(x)
    xp, errors = ops.xp, [ops.fused(_root_mean_square, a) for a in (y, _errors(belief, x, y))]
    return xp.max(xp.stack([xp.ones_like(errors[0]), *errors]), axis=0)


def _relative_errors(belief: Belief, x: Array, y: Array, baseline: Array) -> Array:
    """The RMSE of a usable belief over the `baseline`, for each output."""
    call, _ = accept(like=x)
    for m, v in belief.layers:
        call.finite("After training, the weight means", m)
        call.positive("After training, the weight variances", v)
    errors = call.finite("After training, the predictions", _errors(belief, x, y)) / baseline
    return call.ops.fused(_root_mean_square, errors)


def check_fit(belief: Belief, x: Array, y: Array, baseline: Array) -> None:
    """Refuse a `belief` that is unusable, or far worse on its training rows than `baseline`."""
    ops = backend_of(x)
    ratios = ops.to_host(ops.speculate(_relative_errors, belief, x, y, baseline))
    if ratios.max() > _DIVERGED_RATIO:
        raise InvalidValueError(
            "Training diverged, and the model is left as it was: on its own training rows, the "
            f"RMSE of output {ratios.argmax()} is at least {ratios.max():.3g} times that of "
            "predicting the mean. Look for outliers and long tails in x and y, and remove or "
            "transform them, or try another seed. A stream must start with enough rows to show "
            "the scale of x and y."
        )
