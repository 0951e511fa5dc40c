"""Regression with Gaussian noise."""

import math
from dataclasses import replace
from typing import ClassVar, Self, cast, final

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, copy, same_shape
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood, Moments
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.likelihoods.search import Ranking, ScoredRows, Search, candidate_sums, finite_losses
from bnncore.maths.gaussian import log_density
from bnncore.maths.linalg import epsilon
from bnncore.maths.special import is_zero
from bnncore.predictions.base import Prediction, noise_for_rows
from bnncore.predictions.mixture import MixturePrediction
from bnncore.typing import A, Array, ArrayLike, HostArray

_SCALES = tuple(2 ** (k / 4) for k in range(-60, 61))
_HAS_ITS_OWN = 'noise_variance is for "regression", not for a Gaussian that has its own.'


def weighted_totals(squares: A, precision: A, axis: tuple[int, ...] | None = None) -> A:
    """The totals ``(..., 3)`` of squared residuals, each with its relative `precision`."""
    xp = backend_of(squares).xp
    seen = xp.logical_not(is_zero(precision))  # a weight of 0 is no observation
    logs = xp.log(xp.where(seen, precision, xp.ones_like(precision)))
    terms = xp.astype(seen, squares.dtype), precision * squares, logs
    return xp.stack([xp.sum(term, axis=axis) for term in terms], axis=-1)


def log_likelihood(totals: A, noise: A, normalized: bool) -> A:
    """That of the `totals` ``(..., 3)``, whose precisions are relative to the `noise` ``(...)``."""
    deviance = totals[..., 1] / noise
    if normalized:
        volume = totals[..., 0] * backend_of(noise).xp.log(math.tau * noise) - totals[..., 2]
        deviance = deviance + volume
    return -0.5 * deviance


@final
@record(noise_variance="...")
class Gaussian(Likelihood):
    """Gaussian noise around the outputs, which ``likelihood="regression"`` stands for.

    A row's weight divides its noise variance. The totals are the count, and the sums of ``p r^2``
    and of ``log p``, for the residuals ``r`` and the precisions ``p`` times `curvature_scale`.

    Parameters
    ----------
    noise_variance
        One number, or one per output. None takes the ``noise_variance=`` of the call that fits.
    """

    name: ClassVar[str] = "regression"
    _level = "noise"
    noise_variance: ArrayLike[Array] | None = None

    def observation_noise(self) -> Array:
        # Only a prepared likelihood is asked, and it holds an array.
        return self.noise_variance  # type: ignore[return-value]

    @property
    def is_separable(self) -> bool:
        return self.observation_noise().ndim == 0

    def _noise_like(self, outputs: A) -> A:
        given = 1.0 if self.noise_variance is None else self.noise_variance
        return accept(noise_variance=given, like=outputs)[1][0]  # type: ignore[return-value]

    def log_prob(self, outputs: A, targets: A) -> A:
        logs = log_density(targets - outputs, self._noise_like(outputs))
        return backend_of(outputs).xp.sum(logs, axis=-1)

    def fisher_root(self, outputs: A, targets: A) -> Root:
        xp = backend_of(outputs).xp
        return DiagonalRoot(xp.ones_like(outputs) / xp.sqrt(self._noise_like(outputs)))

    def gradient(self, outputs: A, targets: A) -> A:
        return (targets - outputs) / self._noise_like(outputs)

    def _prepared(self, call: Call, noise: Array) -> Self:
        if self.noise_variance is not None:
            unit = noise == 1
            if call.reads(unit) and not call.ops.all_true(unit):
                raise InvalidValueError(_HAS_ITS_OWN)
            noise = self.observation_noise()
        return self._of(copy(call.positive("noise_variance", noise)))

    @classmethod
    def _of(cls, noise: Array) -> Self:
        """The likelihood of a checked `noise`."""
        return cls(noise[0] if tuple(noise.shape) == (1,) else noise)

    def _check_outputs(self, count: int) -> None:
        noise = self.observation_noise()
        if noise.ndim and tuple(noise.shape) != (count,):
            raise ShapeError(
                f"noise_variance has shape {tuple(noise.shape)}, but must be one number or one "
                f"for each of the {count} outputs. For a noise that differs by row, use "
                "sample_weight."
            )

    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A:
        self._check_outputs(shape[-1])
        return same_shape(call.xp, name, call.finite(name, targets), "the outputs", shape)

    def _merged(self, call: Call, other: Likelihood) -> Likelihood:
        if not isinstance(other, Gaussian):
            return super()._merged(call, other)
        own, theirs = self.observation_noise(), other.observation_noise()
        if own.shape != theirs.shape:
            raise ShapeError("Cannot add summaries whose noise_variance differs in shape.")
        same = call.xp.abs(own - theirs) <= 8 * epsilon(own) * own
        call.require("The second noise_variance", theirs, same, "that of the first summary")
        return self

    def curvature_scale(self, like: A) -> A:
        noise = self.observation_noise()
        return backend_of(like).xp.mean(noise) if noise.ndim else cast("A", noise)

    def with_noise(self, call: Call, noise: Array) -> Self:
        old, new = self.observation_noise(), Gaussian()._prepared(call, noise).observation_noise()
        if new.shape != old.shape:
            raise ShapeError(
                f"noise_variance has shape {tuple(noise.shape)}, but was fitted with "
                f"{tuple(old.shape)}. Fit again to change that."
            )
        ratio = new / old
        alike = call.xp.abs(ratio / call.xp.mean(ratio) - 1) < 16 * epsilon(ratio)
        rule = "a multiple of the fitted one (or fit again)"
        return replace(self, noise_variance=call.require("noise_variance", new, alike, rule))

    def _precision(self, outputs: Array, weight: Array | None) -> Array:
        """Each observation's precision, times `curvature_scale`."""
        xp, relative = (
            backend_of(outputs).xp,
            self.curvature_scale(outputs) / self.observation_noise(),
        )
        precision = xp.ones_like(outputs) * relative
        if weight is None:
            return precision
        return precision * xp.reshape(weight, (outputs.shape[0], *[1] * (outputs.ndim - 1)))

    def stored_root(self, call: Call, outputs: Array, targets: Array) -> Root:
        if self.observation_noise().ndim == 0:
            return Root()
        return DiagonalRoot(call.xp.sqrt(self._precision(outputs, None)))

    def totals(
        self, call: Call[Array], outputs: Array, targets: Array, weight: Array | None
    ) -> Array:
        return self._totals_of(call, targets - outputs, weight)

    def _totals_of(self, call: Call[Array], residuals: Array, weight: Array | None) -> Array:
        xp, squares = call.xp, residuals * residuals
        if weight is None and self.observation_noise().ndim == 0:  # every precision is 1
            zero = call.ops.from_host(0.0, squares.dtype, call.ops.device(squares))[()]
            return xp.stack([zero + math.prod(residuals.shape), xp.sum(squares), zero])
        return weighted_totals(squares, self._precision(residuals, weight))

    def log_likelihood(self, totals: Array, normalized: bool) -> Array:
        return log_likelihood(totals, self.curvature_scale(totals), normalized)

    def _improved(self, totals: Array, gain: Array) -> Array:
        return backend_of(totals).xp.stack([totals[0], totals[1] - 2 * gain, totals[2]])

    def predict(self, call: Call[A], moments: Moments[A], noise: A | None) -> Prediction[A]:
        mean = moments.mean
        if noise is None:
            self._check_outputs(mean.shape[-1] if mean.ndim > 1 else 1)
        own = (
            self.observation_noise()
            if noise is None
            else noise_for_rows(call, copy(noise), mean.shape)
        )
        return Prediction(mean, moments.variance, own, moments.covariance)  # type: ignore[arg-type]

    def predict_from_draws(self, call: Call[A], draws: A, noise: A | None) -> Prediction[A]:
        if noise is not None and self.noise_variance is not None:
            raise InvalidValueError(_HAS_ITS_OWN)
        if noise is None and self.noise_variance is None:
            raise InvalidValueError(
                'With "regression", each pass needs a noise: give a noise_variance above 0. For '
                "the moments of the passes alone, leave the likelihood out."
            )
        own = call.positive("noise_variance", self._noise_like(draws) if noise is None else noise)
        if noise is None and own.ndim == 1 and draws.ndim > 2:  # its own are one per output
            own = own[None, :]
        own = noise_for_rows(call, own, draws.shape[1:])
        zeros = call.xp.zeros_like(draws)
        mixture = MixturePrediction.of(draws, zeros, zeros + own)
        return replace(mixture, noise_variance=copy(own))

    def _row_precision(self, rows: ScoredRows) -> Array:
        return self._precision(rows.outputs, rows.weight) / self.curvature_scale(rows.outputs)

    def _best_scales(self, search: Search, multipliers: list[float]) -> list[tuple[float, float]]:
        # Beside other heads, the noise changes by itself, and so has no closed form.
        scales, sums = _SCALES if search.tunes_noise else (1.0,), 0.0
        for rows in search.rows(multipliers):
            precision, residuals = self._row_precision(rows), rows.targets - rows.outputs
            xp = backend_of(precision).xp
            ones = xp.ones_like(precision)
            own = (
                _sums(
                    precision,
                    residuals,
                    xp.where(precision > 0, x + precision * rows.variance, ones),
                )
                for x in scales
            )
            sums += numpy().stack([(misfit + volume) / 2 for _, misfit, volume in own])
        return [(x.min(), scales[x.argmin()]) for x in numpy().transpose(sums)]

    def _rank_validation(self, search: Search) -> Ranking:
        multipliers, sums = [1.0, *search.whole_range()], 0.0
        for rows in search.rows(multipliers):
            precision = self._row_precision(rows)
            sums += _sums(precision, rows.targets - rows.outputs, 1 + precision * rows.variance)
        losses, scales = _losses(sums, search.tunes_noise)
        ranked = sorted((loss, multipliers[k] / scales[k], scales[k]) for k, loss in losses.items())
        return [(multiplier, scale) for _, multiplier, scale in ranked]


def _sums(precision: Array, residual: Array, inflation: Array) -> HostArray:
    """The count, misfit and volume of residuals whose variance is ``inflation / precision``."""
    xp = backend_of(inflation).xp
    count = xp.astype(precision != 0, inflation.dtype) * xp.ones_like(inflation)
    return candidate_sums(count, precision * residual**2 / inflation, xp.log(inflation))


def _losses(sums: HostArray, tunes_noise: bool) -> tuple[dict[int, float], list[float]]:
    """Each candidate's negative log-likelihood but for a constant, and its noise's multiplier.

    Scaling the noise by s and the prior by 1 / s scales every variance by s, so each candidate's
    best noise is known in closed form.
    """
    losses, scales = [], []
    for count, misfit, volume in sums.T.tolist():
        scales.append(scale := misfit / count if tunes_noise else 1.0)
        losses.append(
            (misfit / scale + volume + count * math.log(scale)) / 2 if scale > 0 else math.nan
        )
    return finite_losses(losses), scales
