"""A posterior's level in words."""

import math
from typing import Any

from bnncore.backend import backend_of
from bnncore.posterior.heldout import Tunable
from bnncore.posterior.level.choice import Level, Numbers, are_close, as_numbers
from bnncore.posterior.level.estimate import Estimate
from bnncore.posterior.matrices import Precision


def as_text(numbers: Numbers) -> str:
    own = numbers if isinstance(numbers, tuple) else (numbers,)
    if len(own) > 6:
        return f"{min(own):.3g} to {max(own):.3g}"
    return ", ".join(f"{x:.3g}" for x in own)


def _source(level: Level) -> list[str]:
    if level.scales:
        return ["Chosen by the tangent kernel of the training rows, for each output."]
    if level.estimate is None:
        return ["Chosen by the marginal likelihood."]
    found = Estimate(*level.estimate)
    layers = f"{found.layers} layer{'s' * (found.layers > 1)}"
    source = f"Chosen by the tangent kernel of {found.rows:,} training rows and {layers}."
    if not found.error:
        return [
            source,
            f"It estimates that unseen rows need the logits over {found.softening:.3g}.",
        ]
    unseen, training = (as_text(tuple(map(math.sqrt, x))) for x in (found.error, found.training))
    return [source, f"It estimates the RMSE on unseen rows as {unseen} (in training: {training})."]


def describe(posterior: Tunable, temperature: float, level: Level | None) -> list[str]:
    """Lines that give the prior, the noise and the temperature, and which the `level` chose."""
    likelihood, prior = posterior.summary.likelihood, posterior.prior_precision
    values: dict[str, Any] = {} if isinstance(prior, Precision) else {"prior_precision": prior}
    if (noise := likelihood.observation_noise()) is not None:
        values["noise_variance"] = noise
    arrays = (
        x for own in values.values() for x in (own.values() if isinstance(own, dict) else [own])
    )
    if not all(backend_of(x).readable(x) for x in arrays):
        return []
    values = {name: as_numbers(x) for name, x in values.items()}
    if likelihood._level == "temperature":
        values["temperature"] = temperature
    chosen = [name for name, x in values.items() if are_close(x, getattr(level, name, None))]
    chosen = [] if chosen == ["temperature"] else chosen
    lines = [f"{k}: {as_text(x)}{' (chosen)' if k in chosen else ''}" for k, x in values.items()]
    return lines + (_source(level) if level and chosen else [])
