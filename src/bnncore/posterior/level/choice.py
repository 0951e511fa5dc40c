"""The prior, the noise and the temperature under which a posterior has the estimated error."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.errors import NotPositiveDefiniteError
from bnncore.posterior.heldout import Sweep, Tunable
from bnncore.posterior.level.estimate import Estimate, Estimator
from bnncore.posterior.level.tangents import Weights
from bnncore.posterior.prior import DiagonalPrior
from bnncore.posterior.summary import Summary
from bnncore.typing import Array, HostArray

P = TypeVar("P", bound=Tunable)
Numbers: TypeAlias = float | tuple[float, ...]

_SWEPT_ROWS = 256
MULTIPLES = tuple(10 ** (k / 4) for k in range(41))
# The least share of a regression's error that is noise. Only exact curvature over the kernel's own
# layers knows which rows the rest belongs to.
_NOISE_IF_EXACT, NOISE = 0.2, 0.75
# The share of a classifier's softening that its variance may take, and what it may always add.
# The variance grows with the features' length, so more of it softens the surest rows most.
_VARIANCE, _SPARE = 0.15, 0.01


@record(static=("prior_precision", "noise_variance", "estimate", "scales"))
class Level:
    """A prior (a number, or one by layer), a noise, a temperature, and their `Estimate`.

    It holds no training row. Without an estimate, it stands for the marginal likelihood's maximum.
    """

    prior_precision: Numbers
    noise_variance: Numbers | None = None
    temperature: float = 1.0
    estimate: tuple[Any, ...] | None = None
    scales: tuple[float, ...] = ()  # those of named outputs

    def prior(self, summary: Summary) -> float | dict[str, float]:
        own = self.prior_precision
        return dict(zip(dict(summary.layers), own, strict=True)) if isinstance(own, tuple) else own

    def has_prior(self, prior: DiagonalPrior) -> bool:
        return are_close(as_numbers(prior), self.prior_precision)

    def noise(self, summary: Summary) -> Array | None:
        """An exact multiple of the summary's noise, as ``with_prior`` needs it."""
        if (fitted := summary.likelihood.observation_noise()) is None:
            return None
        mean = float(numpy().mean(self.noise_variance))
        return fitted * (mean / summary.likelihood.curvature_scale(fitted))

    def applied(self, posterior: P, noise: bool = True) -> P:
        summary = posterior.summary
        return posterior.with_prior(
            self.prior(summary),
            noise_variance=self.noise(summary) if noise else None,
            temperature=self.temperature,
        )

    def scaled(self, prior: float, noise: float = 1.0) -> "Level":
        own = None if self.noise_variance is None else _times(self.noise_variance, noise)
        return replace(
            self, prior_precision=_times(self.prior_precision, prior), noise_variance=own
        )


def _times(numbers: Numbers, factor: float) -> Numbers:
    return tuple(x * factor for x in numbers) if isinstance(numbers, tuple) else numbers * factor


def as_numbers(x: Any) -> Numbers:
    """An array's entries, or those of a prior by layer."""
    if isinstance(x, dict):
        return tuple(float(backend_of(own).to_host(own)) for own in x.values())
    found = backend_of(x).to_host(x).tolist()
    return tuple(found) if isinstance(found, list) else float(found)


def are_close(a: Numbers, b: Numbers | None) -> bool:
    np = numpy()
    return b is not None and np.shape(a) == np.shape(b) and bool(np.allclose(a, b, 1e-5, 0))


def weakest_prior(
    weights: Mapping[str, Weights], ratios: Numbers | None, by_layer: bool
) -> Numbers:
    """The prior of which the weights are a typical draw. It keeps any `ratios` between layers."""
    np = numpy()
    variances, sizes = np.transpose([(own.variance, own.flat.size) for own in weights.values()])
    if by_layer and len(weights) > 1 and variances.any() and ratios is None:
        return tuple(
            (1 / np.where(variances > 0, variances, variances[variances > 0].min())).tolist()
        )
    ratios = 1.0 if ratios is None else ratios
    return _times(ratios, 1 / (float(np.average(variances * ratios, weights=sizes)) or 1.0))


def factorable(level: Level, make: Callable[[Level], P], step: float) -> tuple[P, Level]:
    """The posterior at the weakest such prior that is not lost in the curvature's rounding."""
    for _ in range(round(30 / math.log10(step))):
        try:
            return make(level), level
        except NotPositiveDefiniteError:
            level = level.scaled(step)
    return make(level), level


def _variances(estimator: Estimator, posterior: Tunable) -> tuple[HostArray, HostArray]:
    """Sampled rows' variances ``(n, k, multiples)`` along their directions, and their curvatures.

    The first are those without the row itself, or infinity where the curvature cannot say.
    """
    np, sweep = numpy(), Sweep(posterior, posterior.prior_precision)

    def own() -> list[tuple[HostArray, HostArray]]:
        found, multiples = [], move_like(np.array(MULTIPLES), posterior.mean)
        for source, rows in estimator.pieces(_SWEPT_ROWS, 2 / 3):
            seen, *_, directions = estimator.observe(rows)
            runs = source.along(rows.outputs, directions, posterior.mean)
            parts = (sweep.variances(jacobians, multiples) for jacobians in runs)
            variance = np.concatenate([backend_of(x).to_host(x) for x in parts]).astype(float)
            if estimator.is_regression:
                found.append((variance, seen.weight * estimator.repeats))
            else:
                lengths = np.square(directions).sum((1, 2, 3), dtype=float)
                live = lengths > 0
                lengths = lengths[live]
                found.append(
                    (variance[live] / lengths[:, None, None], seen.curvature[live] * lengths)
                )
        return found

    parts = [pair for worker in estimator.team.gather(own) for pair in worker]
    variance, curvature = map(np.concatenate, zip(*parts, strict=True))
    return variance, curvature


def _left_out(variance: HostArray, leverage: HostArray) -> HostArray:
    np = numpy()
    return np.divide(variance, 1 - leverage, out=np.full_like(variance, np.inf), where=leverage < 1)


def first(suits: HostArray) -> int:
    return int(suits.argmax()) if suits.any() else len(suits) - 1


def _totals(
    noises: Numbers, found: Estimate, estimator: Estimator, posterior: Tunable
) -> tuple[HostArray, ...]:
    """Some outputs' noise and error ``(c, 1)``, and the noise plus each multiple's variance."""
    np, (variance, weight) = numpy(), _variances(estimator, posterior)
    noise, error = (
        np.broadcast_to(x, estimator.outputs)[estimator.channels, None]
        for x in (noises, found.error)
    )
    left_out = _left_out(variance, variance * weight[:, None, None] / noise)
    return noise, error, np.sqrt(noise + left_out).mean(0) ** 2


def _stays_within(noise: HostArray, error: HostArray, total: HostArray) -> HostArray:
    # Where the outputs' noises are not in the ratios of their errors, they share one account.
    return (total / noise).max(0) * noise.mean() <= error.mean()


def _for_regression(
    level: Level, found: Estimate, estimator: Estimator, posterior: Tunable
) -> Level:
    """The weakest prior under which noise and variance stay within the error, scaled to meet it."""
    noise, error, total = _totals(level.noise_variance or 0.0, found, estimator, posterior)
    index = first(_stays_within(noise, error, total))
    scale = float((error / noise).mean() / (total[:, index, None] / noise).mean())
    scale = scale if math.isfinite(scale) and scale > 0 else 1.0
    return level.scaled(MULTIPLES[index] / scale, scale)


def options(
    found: Estimate, estimator: Estimator, posterior: Tunable, fitted: Array | None
) -> tuple[HostArray, HostArray]:
    """Which multiples of the prior suit, and their temperatures or factors of a `fitted` noise.

    A classifier's variance may do only part of the softening. The rest is temperature.
    """
    np = numpy()
    if fitted is not None:
        noise, error, total = _totals(as_numbers(fitted), found, estimator, posterior)
        return _stays_within(noise, error, total), np.maximum(
            1 + ((error - total) / noise).mean(0), 1
        )
    variance, curvature = _variances(estimator, posterior)
    added = math.pi / 8 * _left_out(variance, variance * curvature[:, None, None])[:, 0]
    added = np.mean(added, axis=0) if len(added) else np.zeros(len(MULTIPLES))
    square = found.softening**2
    suits = added <= _VARIANCE * max(square - 1, 0) + _SPARE * square
    return suits, np.sqrt(np.maximum(square - added, min(square, 1)))


def _for_classes(level: Level, found: Estimate, estimator: Estimator, posterior: Tunable) -> Level:
    suits, temperatures = options(found, estimator, posterior, None)
    return replace(
        level.scaled(MULTIPLES[index := first(suits)]), temperature=float(temperatures[index])
    )


def choose(
    estimator: Estimator,
    found: Estimate,
    summary: Summary,
    make: Callable[[Level], P],
    ratios: Numbers | None = None,
) -> tuple[P, Level]:
    """The posterior that `make` gives of a `summary` at the chosen level, and that level."""
    weights = estimator.sample.own_weights()
    prior = weakest_prior(weights, ratios, estimator.is_regression)
    level, settle = Level(prior, estimate=tuple(found)), _for_classes
    if (fitted := summary.likelihood.observation_noise()) is not None:
        is_exact = summary._is_exact(False) or summary.block_structures[0]._is_projection
        is_exact = is_exact and len(summary.curvature) == 1 and len(weights) >= found.layers
        share = max(found.noise, _NOISE_IF_EXACT if is_exact else NOISE)
        mean = float(numpy().mean(noise := as_numbers(fitted)))
        noise = _times(noise, share * float(numpy().mean(found.error)) / mean)
        level = replace(level, noise_variance=noise).scaled(found.prior if is_exact else 1.0)
        settle = _for_regression
    start, level = factorable(level, make, 10.0)
    level = settle(level, found, estimator, start)
    return factorable(estimator.team.gather(lambda: level)[0], lambda x: x.applied(start), 10**0.25)
