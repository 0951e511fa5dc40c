"""The one way from draws of a model's outputs to a prediction."""

import numbers
from typing import Any

from bnncore.backend.inputs import accept, copy
from bnncore.errors import ShapeError
from bnncore.likelihoods.choice import LikelihoodLike, likelihood_beside
from bnncore.maths.axes import mean_first, move_axis, sum_first
from bnncore.maths.linalg import epsilon, stack
from bnncore.maths.softmax import require_logits
from bnncore.predictions.base import Prediction, in_layout, noise_for_rows
from bnncore.predictions.labels import Scoring


def _stacked(draws: Any) -> Any:
    """One array, also from a list with one for each member."""
    if not (isinstance(draws, list | tuple) and all(hasattr(x, "shape") for x in draws) and draws):
        return draws
    if len(shapes := {tuple(x.shape) for x in draws}) > 1:
        raise ShapeError(f"The draws must all have one shape, but have {sorted(shapes)}.")
    return stack(accept(check=False, **{f"draws[{k}]": x for k, x in enumerate(draws)})[1])


def from_draws(
    given: Any, noise: Any, likelihood: LikelihoodLike | None, class_axis: int, check: bool
) -> Prediction[Any]:
    """`Prediction.from_draws`. With a likelihood, a `noise` of 0 stands for none."""
    if likelihood is not None and isinstance(noise, numbers.Real) and noise == 0:
        noise = None
    call, (draws, noise) = accept(draws=_stacked(given), noise_variance=noise, check=check)
    if draws.ndim < 2 or draws.shape[0] < 1 + (likelihood is None):
        raise ShapeError(
            "draws must have shape (draws, rows, ...), with at least 2 draws or a likelihood, but "
            f"has {tuple(draws.shape)}."
        )
    draws = call.finite("draws of the model's output", draws)
    if likelihood is None:
        mean = mean_first(draws)
        variance = sum_first((draws - mean) ** 2) / (draws.shape[0] - 1)
        return Prediction(mean, variance, noise_for_rows(call, noise, mean.shape))
    axis, own = Scoring(class_axis).axis(draws.shape[1:]), likelihood_beside(likelihood, draws)
    draws = move_axis(draws, 1 + axis, -1) if draws.ndim > 3 else draws
    if own.takes_logits and check:
        require_logits(draws[0, ...], epsilon(draws), False)
    draws = draws if own.takes_logits else copy(draws)  # it keeps them, and a buffer may be reused
    return in_layout(
        lambda moved: own.predict_from_draws(call, draws, moved), noise, draws.ndim - 1, axis
    )
