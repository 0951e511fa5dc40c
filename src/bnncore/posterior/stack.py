"""Many small regressions at once, whose posteriors lie along some leading axes ``...``."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Generic, Self

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, check_integer, copy
from bnncore.backend.memory import reserve, short_runs
from bnncore.backend.records import TAGS, record
from bnncore.backend.transfer import map_arrays
from bnncore.curvature.full import Full, FullCurvature
from bnncore.errors import InvalidValueError, NotPositiveDefiniteError, ShapeError
from bnncore.factors.triangular import TriangularFactor
from bnncore.likelihoods.gaussian import Gaussian, log_likelihood, weighted_totals
from bnncore.maths import cholesky
from bnncore.maths.axes import move_axis
from bnncore.maths.laplace import (
    log_det_precision,
    log_evidence,
    predictive_variances,
    singular,
    whitened,
)
from bnncore.maths.linalg import add_up, diagonal, identity, nan_unless, transpose
from bnncore.posterior import mode
from bnncore.posterior.batch import ONLY_LAYER
from bnncore.posterior.prior import deviance
from bnncore.posterior.summary import Summary
from bnncore.predictions.base import Prediction
from bnncore.predictions.stack import StackPrediction
from bnncore.typing import A, Array, ArrayLike, Rng


def _broadcast(name: str, x: Any, shape: tuple[int, ...]) -> Any:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ShapeError(f"{name} has shape {tuple(x.shape)}, which does not broadcast to {shape}.")
    return backend_of(x).xp.broadcast_to(x, shape)


def _by_member(name: str, x: Any, stack: tuple[int, ...], size: int) -> Any:
    """A setting as ``(..., 1)`` or ``(..., size)``. One that has the shape ``...`` is by member."""
    if tuple(x.shape) == stack and math.prod(stack) > 1:
        if stack[-1] == size > 1:
            raise ShapeError(
                f"{name} has the shape {stack} of the stack, which could also be read along each "
                f"member. Pass {(*stack, 1)} for one per member, or {(1, *stack)} for the other."
            )
        x = x[..., None]
    return _broadcast(name, x, (*stack, size if x.ndim and x.shape[-1] != 1 else 1))


@record(mean="... d", gram="... d d", gradient="... d", totals="... 3", lower="... d d")
class LaplaceStack(Generic[A]):
    """The posteriors that `LaplaceApproximation.fit` gives for weights ``(..., d)``.

    Its methods are those of `LaplaceApproximation`, and their arrays have the axes ``...`` first.
    For any other, take a member: ``stack[k]`` is a `LaplaceApproximation`.

    Attributes
    ----------
    mean
        The weights, ``(..., d)``.
    prior_precision, prior_mean, noise
        Each member's, with a last axis of length 1, or of one entry per parameter or output.
    gram, gradient, totals, rounding
        As in a `Summary`.
    lower
        The Cholesky factors of the precisions times the mean noise.

    Examples
    --------
    >>> from bnncore import LaplaceApproximation
    >>> stack = LaplaceApproximation.fit([[0.0], [0.0]], [[[1.0]], [[2.0]]], [[4.0], [5.0]])
    >>> stack.at_mode().mean.round(9).tolist()
    [[2.0], [2.0]]
    """

    mean: A
    prior_precision: A
    prior_mean: A
    noise: A
    gram: A
    gradient: A
    totals: A
    rounding: A
    lower: A

    @classmethod
    def _fit(cls, check: bool, settings: dict[str, Any], weight: Any, **data: Any) -> Self:
        call, (mean, jacobian, residuals) = accept(check=check, **data)
        xp, mean, stack = call.xp, copy(call.finite("weights", mean)), tuple(mean.shape[:-1])
        reserve("The stack's curvature", (*mean.shape, mean.shape[-1]), mean, "Fit fewer at a time")
        zeros, outputs = xp.zeros_like(mean), residuals.shape[len(stack) + 1 :] or (1,)
        gram, totals = (
            zeros[..., None] * zeros[..., None, :],
            xp.stack([zeros[..., 0]] * 3, axis=-1),
        )
        noise = xp.ones((*stack, outputs[0]), dtype=mean.dtype, device=call.ops.device(mean))
        empty = cls(mean, zeros, zeros, noise, gram, zeros, totals, zeros[..., 0], gram)
        return empty._with(call, **settings)._added(call, jacobian, residuals, weight)

    def _with(self, call: Call[A], prior_precision: Any, prior_mean: Any, **more: Any) -> Self:
        """The stack under other settings, before it is factored."""
        stack, size = tuple(self.mean.shape[:-1]), self.mean.shape[-1]
        prior = call.setting("prior_precision", prior_precision, self.mean, zero=True)
        changes = {"prior_precision": _by_member("prior_precision", prior, stack, size)}
        if prior_mean is not None:
            _, (centre,) = accept(prior_mean=prior_mean, like=self.mean)
            centre = copy(call.finite("prior_mean", centre))
            changes["prior_mean"] = _by_member("prior_mean", centre, stack, size)
        for name, given in more.items():
            noise = call.setting(name, given, self.mean)
            changes["noise"] = _by_member(name, noise, stack, self.noise.shape[-1])
        return replace(self, **changes)

    def _rows(self, call: Call[A], name: str, jacobian: Any, values: Any) -> tuple[Any, Any]:
        """The checked Jacobian ``(..., n, c, d)``, and the `values` ``(..., n, c)``."""
        stack, size = tuple(self.mean.shape[:-1]), self.mean.shape[-1]
        rest, noises = tuple(values.shape[len(stack) :]), self.noise.shape[-1]
        if tuple(values.shape[: len(stack)]) != stack or len(rest) > 2:
            raise ShapeError(
                f"{name} has shape {tuple(values.shape)}, but for weights {(*stack, size)} it must "
                f"be {stack}, followed by the axes of the rows and of any outputs."
            )
        if tuple(jacobian.shape[-1 - len(rest) :]) != (*rest, size):
            raise ShapeError(
                f"jacobian has shape {tuple(jacobian.shape)}, but must end in {(*rest, size)} to "
                f"match {name} and the weights."
            )
        jacobian = _broadcast("jacobian", call.finite("jacobian", jacobian), (*values.shape, size))
        n, c = (*rest, 1, 1)[:2]
        if noises not in (1, c):
            raise ShapeError(f"{name} has {c} outputs, but there is a noise for each of {noises}.")
        values = call.xp.reshape(call.finite(name, values), (*stack, n, c))
        return call.xp.reshape(jacobian, (*stack, n, c, size)), values

    @property
    def _scale(self) -> A:
        """Each member's mean noise, ``(..., 1)``."""
        return backend_of(self.noise).xp.mean(self.noise, axis=-1, keepdims=True)

    def _added(self, call: Call[A], jacobian: A, residuals: A, weight: Any) -> Self:
        ops, xp, (j, r) = call.ops, call.xp, self._rows(call, "residuals", jacobian, residuals)
        *stack, n, c, size = j.shape
        precision = xp.ones_like(r) * (self._scale / self.noise)[..., None, :]
        if weight is not None:
            _, (weight,) = accept(sample_weight=weight, like=self.mean)
            weight = call.non_negative("sample_weight", weight)
            weight = weight[..., None] if residuals.ndim == len(stack) else weight
            precision = precision * _broadcast("sample_weight", weight, (*stack, n))[..., None]
        j = xp.reshape(j, (*stack, n * c, size))
        r, precision = (xp.reshape(x, (*stack, n * c, 1)) for x in (r, precision))
        left, runs = transpose(j * precision), short_runs(n * c, r)
        gram, gradient = (
            add_up(ops.matmul(left[..., rows], x[..., rows, :]) for rows in runs) for x in (j, r)
        )
        totals = self.totals + weighted_totals(r * r, precision, axis=(-2, -1))
        sums = self.gram + gram, self.gradient + gradient[..., 0]
        return replace(self, gram=sums[0], gradient=sums[1], totals=totals)._factored(call)

    def _factored(self, call: Call[A]) -> Self:
        shift = self._scale * self.prior_precision
        shifted = self.gram + shift[..., None] * identity(self.mean.shape[-1], self.mean)
        zero = call.ops.from_host(0.0, shift.dtype, call.ops.device(shift))
        try:
            return replace(self, lower=cholesky.factor(call, shifted, singular, zero))
        except NotPositiveDefiniteError as error:
            advice = "It needs a larger prior_precision, or more digits."
            raise NotPositiveDefiniteError(f"{error} {advice}", error.index) from None

    @property
    def noise_variance(self) -> A:
        """Each member's noise, ``(...)``, or ``(..., c)`` if it differs by output."""
        return self.noise[..., 0] if self.noise.shape[-1] == 1 else self.noise

    def update(
        self,
        jacobian: ArrayLike[A],
        residuals: ArrayLike[A],
        *,
        sample_weight: ArrayLike[A] | None = None,
        check: bool = True,
    ) -> Self:
        """Add rows ``(..., n, d)``, or one row ``(..., d)``. A weight of 0 leaves a row out."""
        call, arrays = accept(jacobian=jacobian, residuals=residuals, like=self.mean, check=check)
        return self._added(call, arrays[0], arrays[1], sample_weight)

    def with_prior(
        self,
        prior_precision: ArrayLike[A],
        *,
        prior_mean: ArrayLike[A] | None = None,
        check: bool = True,
    ) -> Self:
        """Change the prior without reading the data."""
        call, _ = accept(like=self.mean, check=check)
        return self._with(call, prior_precision, prior_mean)._factored(call)

    def at_mode(self, *, check: bool = True) -> Self:
        """Move each mean by one Gauss-Newton step."""
        call: Call[Array] = accept(like=self.mean, check=check)[0]  # type: ignore[assignment]
        scale, prior = self._scale, self.prior_precision

        def solve(b: Any) -> Any:
            return scale[..., None] * cholesky.solve_from_factor(self.lower, b)

        slopes = self.gradient / scale, prior * (self.prior_mean - self.mean)
        step: Any = mode.solve_step(
            call, solve, slopes, diagonal(self.gram) / scale + prior, self.mean
        )
        change: Any = call.ops.matmul(self.gram, step[..., None])[..., 0]
        gain, error = mode.gain_of(step, self.gradient, change, self.totals, self.rounding)
        totals: Any = self.totals - 2 * gain[..., None] * identity(3, gain)[1, :]
        mean, gradient = self.mean + step, self.gradient - change
        return replace(self, mean=mean, gradient=gradient, totals=totals, rounding=error)

    def predict(
        self,
        jacobian: ArrayLike[A],
        mean: ArrayLike[A],
        *,
        joint: bool = False,
        noise_variance: ArrayLike[A] | None = None,
        check: bool = True,
    ) -> Prediction[A]:
        """Predict at outputs `mean` ``(..., n)`` or ``(..., n, c)``.

        The `jacobian` may lack the axes ``...``, if all members share it. A `noise_variance`
        broadcasts to `mean`.
        """
        call, (given, mean, noise) = accept(
            jacobian=jacobian, mean=mean, noise_variance=noise_variance, like=self.mean, check=check
        )
        xp, (j, outputs), covariance = call.xp, self._rows(call, "mean", given, mean), None
        *stack, n, c, size = j.shape
        white = whitened(self.lower, xp.reshape(j, (*stack, n * c, size)))
        variance = xp.reshape(predictive_variances(self._scale, white), mean.shape)
        if joint:
            reserve("The joint covariances", (*stack, n * c, n * c), mean, "Use joint=False", 0)
            covariance = self._scale[..., None] * call.ops.matmul(white, transpose(white))
        if noise is None:
            noise = xp.reshape(xp.zeros_like(outputs) + self.noise[..., None, :], mean.shape)
        noise = copy(call.non_negative("noise_variance", noise))
        noise = _broadcast("noise_variance", noise, mean.shape)
        return StackPrediction(copy(mean), variance, copy(noise), covariance, axes=len(stack))

    def covariance(self) -> A:
        """Form the covariances, ``(..., d, d)``."""
        return self._scale[..., None] * cholesky.inverse_from_factor(self.lower)

    def marginal_variances(self) -> A:
        """Compute each weight's variance, ``(..., d)``."""
        return diagonal(self.covariance())

    def log_marginal_likelihood(self, *, normalized: bool = True, check: bool = True) -> A:
        """Compute each member's evidence, ``(...)``."""
        call, _ = accept(like=self.mean, check=check)
        scale, size = self._scale[..., 0], self.mean.shape[-1]
        sound = mode.are_known(self.totals, self.rounding, scale)
        if call.reads(sound) and not call.ops.all_true(sound):
            raise InvalidValueError(mode.LOST)
        fit = log_likelihood(nan_unless(sound[..., None], self.totals), scale, normalized)
        prior, deviation = call.xp.broadcast_arrays(
            self.prior_precision, self.mean - self.prior_mean
        )
        penalty = deviance(call, prior, ((ONLY_LAYER, size),), deviation, normalized)
        log_det = log_det_precision(self.lower, scale)
        return log_evidence(fit, penalty, log_det, size, normalized)

    def sample(self, count: int, *, rng: Rng) -> A:
        """Draw weights ``(count, ..., d)``, independently for each member."""
        ops, shape = backend_of(self.mean), (*self.mean.shape, check_integer("count", count, 0))
        reserve("The draws", shape[::-1], self.mean, "Draw fewer at a time")
        columns = ops.solve_triangular(self.lower, ops.normal(rng, shape, self.mean), True)
        return self.mean + ops.xp.sqrt(self._scale) * move_axis(columns, -1, 0)

    def __len__(self) -> int:
        return int(self.mean.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Any:
        """A smaller stack, or one member as a `LaplaceApproximation`."""
        keys = index if isinstance(index, tuple) else (index,)
        if len(keys) >= self.mean.ndim:
            raise ShapeError(f"The stack has {self.mean.ndim - 1} axes, not {len(keys)}.")
        take: Any = operator.itemgetter((*keys, ...))
        part = map_arrays(take, self)
        return part if part.mean.ndim > 1 else part._alone()

    def _alone(self) -> Any:
        """The posterior of a stack that has no axes. Its class imports this module."""
        prior, centre, noise = (
            x[0] if x.shape[0] == 1 else x
            for x in (self.prior_precision, self.prior_mean, self.noise)
        )
        layers, curvature = ((ONLY_LAYER, self.mean.shape[0]),), (FullCurvature(self.gram),)
        sums = self.totals, (Full(),), self.gradient, self.mean, self.rounding
        summary, factor = Summary(layers, curvature, Gaussian(noise), *sums), self._scale[0]
        factors = (TriangularFactor(self.lower, factor),)
        return TAGS["bnncore.LaplaceApproximation"](self.mean, prior, summary, factors, centre)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A stack of posteriors has no {name}. Take a member, as in stack[0].")
