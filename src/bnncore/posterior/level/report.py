"""A posterior's level in words."""

import math
from typing import Any

from bnncore.backend import backend_of
from bnncore.likelihoods.logits import LogitLikelihood
from bnncore.posterior.heldout import Tunable
from bnncore.posterior.level.choice import Level, Numbers, are_close, as_numbers
from bnncore.posterior.level.estimate import Estimate
from bnncore.posterior.matrices import Precision


def _text(numbers: Numbers) -> str:
    own = numbers if isinstance(numbers, tuple) else (numbers,)
    if len(own) > 6:
        return f"{min(own):.3g} to {max(own):.3g}"
    return ", ".join(f"{x:.3g}" for x in own)


def _source(level: Level) -> list[str]:
    if level.estimate is None:
        return ["Chosen by the marginal likelihood."]
    found = Estimate(*level.estimate)
    name, figures = "log loss", (found.error, found.training)
    if level.noise_variance is not None:
        name, figures = "RMSE", (tuple(map(math.sqrt, x)) for x in figures)  # type: ignore[assignment]
    unseen, training = map(_text, figures)
    return [
        f"Chosen by the tangent kernel of {found.rows:,} training rows and {found.layers} layers.",
        f"It estimates the network's {name} on unseen rows as {unseen} (on those rows: {training}).",
    ]


def describe(posterior: Tunable, temperature: float, level: Level | None) -> list[str]:
    """Lines that give the prior, the noise and the temperature, and which the `level` has chosen."""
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
    if isinstance(likelihood, LogitLikelihood):
        values["temperature"] = temperature
    chosen = [name for name, x in values.items() if are_close(x, getattr(level, name, None))]
    chosen = [] if chosen == ["temperature"] else chosen
    lines = [f"{k}: {_text(x)}{' (chosen)' if k in chosen else ''}" for k, x in values.items()]
    return lines + (_source(level) if level and chosen else [])
