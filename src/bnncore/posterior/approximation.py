"""The Laplace posterior: weights, a summary of the data, and a prior."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any, Generic, Literal, Self, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, check_integer, check_number, refuse_stack
from bnncore.backend.memory import reserve
from bnncore.backend.records import record
from bnncore.errors import (
    BnnError,
    InvalidValueError,
    ShapeError,
    located,
)
from bnncore.factors.base import Factor
from bnncore.factors.blocks import BlockFactor
from bnncore.likelihoods.base import Likelihood, Moments
from bnncore.likelihoods.temperature import tempered
from bnncore.maths.laplace import log_evidence
from bnncore.maths.linalg import average
from bnncore.posterior import predictive, regression, streaming, tuning
from bnncore.posterior import prior as priors
from bnncore.posterior.batch import Batch, JacobianLike, iterate, read_batch, unpack
from bnncore.posterior.linear_map import LinearMap
from bnncore.posterior.matrices import BlockMatrix, Precision, Prior, PriorLike
from bnncore.posterior.mode import step_to_mode, with_sound_totals
from bnncore.posterior.prior import WeightsLike, with_prior_blocks
from bnncore.posterior.regression import Solver, summarize_first, summarize_next
from bnncore.posterior.run import Labelled
from bnncore.posterior.stack import LaplaceStack
from bnncore.posterior.summary import Summary, merged
from bnncore.predictions.base import Prediction
from bnncore.typing import A, Array, ArrayLike, MaybeNone, Rng


@record(mean="d")
class LaplaceApproximation(Generic[A]):
    """A Gaussian ``N(mean, H^-1)`` over the weights, where ``H`` is curvature plus prior.

    Make one with `fit`, `fit_batches` or `from_summary`. It is immutable.

    Attributes
    ----------
    mean
        The weights, ``(d,)``.
    prior_precision
        One number, one per parameter, a dict with one per layer, or an earlier `precision`.
    summary
        The `Summary` of the data. Changing the prior never reads them again.
    factors
        The factorisation of each block of ``H``.
    prior_mean
        One number or ``(d,)``. None stands for 0.
    temperature
        What divides the logits behind a prediction's ``probs`` and ``log_prob``.

    Examples
    --------
    >>> posterior = LaplaceApproximation.fit([0.5], [[1], [2], [3]], [0.1, 0.0, -0.1])
    >>> round(1 / float(posterior.covariance()[0, 0]), 9)
    15.0
    """

    mean: A
    prior_precision: Prior[A]
    summary: Summary
    factors: tuple[Factor, ...]
    prior_mean: A | None = None
    temperature: float = 1.0

    @classmethod
    def fit(
        cls,
        weights: ArrayLike[A],
        jacobian: JacobianLike[A],
        residuals: ArrayLike[A],
        *,
        prior_precision: PriorLike[A] = 1.0,
        prior_mean: WeightsLike[A] = 0.0,
        noise_variance: ArrayLike[A] = 1.0,
        solver: Solver = "cholesky",
        sample_weight: ArrayLike[A] | None = None,
        check: bool = True,
    ) -> "LaplaceApproximation[A]":
        """Fit the posterior of a regression: ``H = J'J / noise_variance + prior_precision I``.

        Parameters
        ----------
        weights, jacobian, residuals
            ``(d,)``, ``(n, d)`` and ``(n,)``; with several outputs ``(n, c, d)`` and ``(n, c)``.
            A residual is the target less the model's output. With further axes in front of all
            three, the result is a `LaplaceStack` of separate posteriors.
        prior_precision
            One number, one per parameter, or an earlier posterior's `precision`. It may be 0 where
            the Jacobian has full rank.
        prior_mean
            One number, or ``(d,)``.
        noise_variance
            One number, or one per output.
        solver
            ``"cholesky"``, or ``"qr"``, which never forms ``J'J`` and keeps twice the digits.
        sample_weight
            ``(n,)``: scales each row's precision.
        check
            False skips the checks that read values, and a failure then comes out as NaN.

        Returns
        -------
        The posterior, on the backend and in the widest dtype of the arrays.
        """
        if regression.is_stack(weights, jacobian):
            if solver != "cholesky" or isinstance(prior_precision, Mapping | LinearMap):
                raise InvalidValueError(
                    'A stack of weights takes only solver="cholesky", and arrays for its prior.'
                )
            prior = {"prior_precision": prior_precision, "prior_mean": prior_mean}
            data = {"weights": weights, "jacobian": jacobian, "residuals": residuals}
            settings = prior | {"noise_variance": noise_variance}
            return LaplaceStack._fit(check, settings, sample_weight, **data)  # type: ignore[return-value]
        given = prior_precision, sample_weight, noise_variance, solver, check
        parts: Any = backend_of(weights).speculate(
            regression.fit, *given, data=(weights, jacobian, residuals)
        )
        mean, own, summary, factors = parts
        centre = priors.read_prior_mean(prior_mean, summary.layers, mean, check)
        return cls(mean, own, summary, factors, centre)

    @classmethod
    def fit_batches(
        cls,
        weights: ArrayLike[A],
        batches: Iterable[object],
        *,
        prior_precision: PriorLike[A] = 1.0,
        prior_mean: WeightsLike[A] = 0.0,
        noise_variance: ArrayLike[A] = 1.0,
        solver: Solver = "cholesky",
        check: bool = True,
    ) -> "LaplaceApproximation[A]":
        """Fit the posterior of a regression, in memory that does not grow with the rows.

        Parameters
        ----------
        batches
            Tuples ``(jacobian, residuals)``, with or without a third ``sample_weight``. They are
            read once.
        weights, prior_precision, prior_mean, noise_variance, solver, check
            As for `fit`.

        Returns
        -------
        The posterior that `fit` would give for all the rows at once.
        """
        summary, index = None, 0
        for batch in batches:
            try:
                jacobian, residuals, weight = unpack(batch, "jacobian", "residuals")
                if summary is None:
                    given = weight, noise_variance, solver, check
                    summary = backend_of(weights).speculate(
                        summarize_first, *given, data=(weights, jacobian, residuals)
                    )
                    del given
                else:
                    summary = summarize_next(summary, jacobian, residuals, weight, check, True)
            except BnnError as error:
                raise located(error, f"batch {index}") from None
            index += 1  # noqa: SIM113 (enumerate would hold on to the batch)
            del batch, jacobian, residuals, weight  # or they would outlive the making of the next
        if summary is None:
            raise ShapeError("batches is empty. An iterator can be read only once.")
        mean = cast("A", summary.weights)
        return cls.from_summary(
            mean, summary, prior_precision=prior_precision, prior_mean=prior_mean, check=check
        )

    @classmethod
    def from_summary(
        cls,
        weights: WeightsLike[A],
        summary: Summary,
        *,
        prior_precision: PriorLike[A] = 1.0,
        prior_mean: WeightsLike[A] = 0.0,
        check: bool = True,
    ) -> "LaplaceApproximation[A]":
        """Make the posterior for any structure and likelihood.

        Parameters
        ----------
        weights
            A flat vector ``(d,)`` in the order of the summary's layers, or a mapping from their
            names to arrays ``(out, in)``, with any bias as the last column.
        summary
            The curvature and the likelihood's sums at those weights.
        prior_precision
            One number, one per parameter, a mapping with one per layer, or the `precision` of an
            earlier posterior with the same layers and structure.
        prior_mean
            One number, or in either form of `weights`.
        check
            False skips the checks that read values, and a failure then comes out as NaN.

        Returns
        -------
        The posterior, on the backend and in the dtype of the summary.
        """
        like = cast("A", summary.totals)
        centre = priors.read_prior_mean(prior_mean, summary.layers, like, check)
        parts = backend_of(like).speculate(_start, weights, summary, prior_precision, check)
        return cls(*parts, centre)

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        sizes = self.summary.layout.sizes
        if sizes != [factor.size for factor in self.factors] or sum(sizes) != self.mean.shape[0]:
            raise ShapeError(f"The blocks have sizes {sizes}, unlike the factors or the weights.")
        call, _ = accept(like=self.mean)
        priors.read_prior(call, self.prior_precision, self.summary.layers, self.mean)
        _check_temperature(self.summary.likelihood, self.temperature)
        if self.prior_mean is not None:
            priors.read_prior_mean(self.prior_mean, self.summary.layers, self.mean, True)

    @property
    def _deviation(self) -> A:
        """The weights less the prior's mean."""
        refuse_stack(self.mean, 1)
        return self.mean if self.prior_mean is None else self.mean - self.prior_mean

    @property
    def curvature(self) -> BlockMatrix[A]:
        """The Gauss-Newton matrix in its fitted structure, with ``@`` and ``diagonal()``."""
        refuse_stack(self.mean, 1)
        noise = self.summary.likelihood.curvature_scale(self.mean)
        return BlockMatrix(self.summary.layers, self.summary.curvature, noise, None)

    @property
    def prior(self) -> BlockMatrix[A]:
        """The prior's precision, with ``@`` and ``diagonal()``."""
        refuse_stack(self.mean, 1)
        if isinstance(self.prior_precision, Precision):
            return self.prior_precision
        ops = backend_of(self.mean)
        one = ops.from_host(1.0, self.mean.dtype, ops.device(self.mean))
        return BlockMatrix(self.summary.layers, (), one, self.prior_precision)

    @property
    def precision(self) -> Precision[A]:
        """``H``, with ``@``, ``diagonal()``, ``solve(v)``, ``log_det()`` and ``inverse()``."""
        own = self.curvature
        blocks, shift = with_prior_blocks(own.blocks, own.scale, self.prior_precision)
        return Precision(own.layers, blocks, own.scale, shift, self.factors)

    @property
    def noise_variance(self) -> A | MaybeNone:
        """One number, or one per output. It is None unless the likelihood is a regression."""
        return self.summary.likelihood.observation_noise()

    def predict(
        self,
        jacobian: JacobianLike[A],
        mean: ArrayLike[A],
        *,
        joint: bool = False,
        noise_variance: ArrayLike[A] | None = None,
        samples: int | None = None,
        rng: Rng = None,
        check: bool = True,
    ) -> Prediction[A]:
        """Predict with the linearised model.

        Parameters
        ----------
        jacobian, mean
            The model's Jacobian at the new rows, in any form that `Summary.of` takes, and its
            outputs there, ``(n,)`` or ``(n, c)``.
        joint
            Also give the covariance between the points, for function draws.
        noise_variance
            The noise of these rows: one number, or one per output, per row or per element.
        samples, rng
            For classes: average over this many draws of the logits, in place of the probit
            approximation.
        check
            False skips the checks that read values.

        Returns
        -------
        A `Prediction` or, for classes, a `ClassPrediction`.

        Examples
        --------
        >>> posterior = LaplaceApproximation.fit([0.5], [[1], [1], [1]], [0.1, 0.0, -0.1])
        >>> posterior.predict([[2.0]], [1.0]).variance.round(9).tolist()
        [1.0]
        """
        given = self, jacobian, mean, noise_variance, joint, check
        if samples is None:
            call, moments, noise = backend_of(self.mean).speculate(_moments, *given)
        else:
            call, moments, noise = _moments(*given, samples, rng)
        centred = cast("A", tempered(moments.centred_variance, self.temperature))
        return self.summary.likelihood.predict(
            call, moments._replace(centred_variance=centred), noise
        )

    def _read(
        self,
        jacobian: JacobianLike[Array],
        check: bool,
        any_rows: bool = False,
        **named: ArrayLike[Array] | None,
    ) -> tuple[Batch, dict[str, Array]]:
        layers, outputs = self.summary.layers, next(iter(named))
        return read_batch(
            jacobian,
            outputs,
            layers=layers,
            like=self.mean,
            check=check,
            any_rows=any_rows,
            **named,
        )

    def _smooth_factors(self, samples: int | None = None) -> list[tuple[Factor, ...]]:
        """As for `Precision`. Draws are not linear in the covariance, so `samples` get one set."""
        refuse_stack(self.mean, 1)
        forms = (factor.diagonal_form() for factor in self.factors)
        has_sides = any(form and form[0].kronecker_vectors() for form in forms)
        return self.precision._smooth_factors() if has_sides and samples is None else [self.factors]

    def covariance(self) -> A:
        """Form the dense covariance.

        Returns
        -------
        ``H^-1``, ``(d, d)``.
        """
        sets, size = self._smooth_factors(), self.mean.shape[0]
        reserve("The covariance", (size, size), self.mean, "Use predict or sample", 0)
        return cast("A", average([BlockFactor(own).covariance(self.mean) for own in sets]))

    def marginal_variances(self) -> A:
        """Compute each weight's variance, without forming the covariance.

        Returns
        -------
        The diagonal of ``H^-1``, ``(d,)``.
        """
        return cast("A", average([BlockFactor(own).marginals() for own in self._smooth_factors()]))

    def log_marginal_likelihood(self, *, normalized: bool = True, check: bool = True) -> A:
        """Compute the Laplace estimate of the evidence, which is exact for a linear model's mode.

        Parameters
        ----------
        normalized
            False drops the normalisers of the likelihood and of the prior. That form allows a
            prior of 0, but cannot compare priors.
        check
            False skips the checks that read values.

        Returns
        -------
        ``log p(data | w) + log prior(w) + (d/2) log 2 pi - (1/2) log det H``, of shape ``()``.
        """
        return cast("A", backend_of(self.mean).speculate(_evidence, self, normalized, check))

    def with_prior(
        self,
        prior_precision: PriorLike[A],
        *,
        prior_mean: WeightsLike[A] | None = None,
        noise_variance: ArrayLike[A] | None = None,
        temperature: float = 1.0,
        check: bool = True,
    ) -> Self:
        """Change the prior, and the noise if one is given, without reading the data.

        Parameters
        ----------
        prior_precision, prior_mean
            As for `from_summary`. If no mean is given, it stays as it is.
        noise_variance
            In the shape that it was fitted with. A noise that differs by output is part of the
            curvature, and may only be scaled as a whole.
        temperature
            For classes. An earlier one is dropped, since it was chosen with the earlier prior.
        check
            False skips the checks that read values.

        Returns
        -------
        A new posterior.
        """
        summary, mean, centre = self.summary, self.mean, self.prior_mean
        temperature = _check_temperature(summary.likelihood, temperature)
        if prior_mean is not None:
            centre = priors.read_prior_mean(prior_mean, summary.layers, mean, check)
        prior, likelihood, factors = backend_of(mean).speculate(
            _under_prior, replace(self, temperature=1.0), prior_precision, noise_variance, check
        )
        if noise_variance is not None:
            summary = replace(summary, likelihood=likelihood)
        return type(self)(mean, prior, summary, factors, centre, temperature)

    def update(
        self,
        jacobian: JacobianLike[A],
        residuals: ArrayLike[A],
        *,
        sample_weight: ArrayLike[A] | None = None,
        check: bool = True,
    ) -> Self:
        """Add rows to the posterior of a regression, at the same weights.

        With full curvature, one row costs ``d^2`` steps. Follow it with `at_mode` for recursive
        least squares.

        Parameters
        ----------
        jacobian, residuals, sample_weight, check
            As for `fit`. The residuals are those at this posterior's `mean`. One row may also be a
            vector ``(d,)`` with one number.

        Returns
        -------
        A new posterior.

        Examples
        --------
        >>> posterior = LaplaceApproximation.fit([0.0], [[1.0]], [3.0]).at_mode()
        >>> posterior.update([[1.0]], 6.0 - posterior.mean).at_mode().mean.round(9).tolist()
        [3.0]
        """
        if self.noise_variance is None:
            raise InvalidValueError(
                "update takes residuals, so it is for regression. Use summary.add and from_summary."
            )
        fresh = summarize_next(self.summary, jacobian, residuals, sample_weight, check, False)
        return self._with_rows(fresh, check)

    def _with_rows(self, fresh: Summary, check: bool) -> Self:
        call, _ = accept(like=self.mean, check=check)
        total = merged(self.summary, fresh, self.summary.likelihood)
        factors = streaming.factor_more(
            call, self.factors, fresh, total, self.prior_precision, self.mean
        )
        return replace(self, summary=total, factors=factors)

    def at_mode(self, *, check: bool = True) -> Self:
        """Move the mean by one Gauss-Newton step.

        That is the exact mode for a linear Gaussian model. Otherwise it is the mode of the
        quadratic approximation at the first weights. Approximate curvature is refused.

        Parameters
        ----------
        check
            False skips the checks that read values, and a failure then comes out as NaN.

        Returns
        -------
        A new posterior with the same precision. Give `predict` and `update` the model's outputs at
        its new `mean`.
        """
        call, _ = accept(like=cast("Array", self.mean), check=check)
        prior = cast("BlockMatrix[Array]", self.prior)
        mean, summary = step_to_mode(
            call, self.summary, BlockFactor(self.factors), prior, self.mean, self._deviation
        )
        return replace(self, mean=cast("A", mean), summary=summary)

    def tune(
        self,
        *,
        validation: Iterable[object] | None = None,
        leave_one_out: Iterable[object] | None = None,
        method: Literal["evidence"] | None = None,
        per_layer: bool = False,
        noise: bool = True,
    ) -> Self:
        """Choose the prior and the noise at the fixed weights, by default by marginal likelihood.

        A prior with several entries keeps their ratios, and so does the noise. Where there is no
        finite optimum, the error is a `NoOptimumError`.

        Parameters
        ----------
        validation
            Batches ``(jacobian, outputs, targets)``, with or without a fourth ``sample_weight``.
            Their log-likelihood is maximised, for classes over the `temperature` too.
        leave_one_out
            The *training* batches, in the same form. Their tangent kernel estimates the error on
            unseen rows, which sets the level as it does by default for a network.
        method
            ``"evidence"`` is the marginal likelihood, which is also the default without batches.
        per_layer
            Give each layer a prior of its own (marginal likelihood only).
        noise
            False keeps the noise as it is.

        Returns
        -------
        A new posterior.
        """
        refuse_stack(self.mean, 1)
        call, _ = accept(like=cast("Array", self.mean))
        call.ops.speculate(with_sound_totals, call, self.summary, noise)
        given = validation, leave_one_out, self._labelled, method, per_layer, noise
        return tuning.tune(self, *given)[0]

    def _labelled(self, batches: Iterable[object]) -> Generator[Labelled, None, None]:
        for item in iterate(batches):
            jacobian, outputs, targets, weight = unpack(item, "jacobian", "outputs", "targets")
            batch, arrays = self._read(
                jacobian, True, outputs=outputs, targets=targets, sample_weight=weight
            )
            batch.require_finite()
            likelihood = self.summary.likelihood
            yield batch.labelled(likelihood, "targets", arrays["targets"], arrays["sample_weight"])

    def sample(self, count: int, *, rng: Rng) -> A:
        """Draw weights.

        Parameters
        ----------
        count
            The number of draws.
        rng
            An integer seed, or the backend's generator or key.

        Returns
        -------
        ``(count, d)``.
        """
        return self.mean + self._offsets(count, rng)

    def _offsets(self, count: int, rng: Rng) -> A:
        """The draws less their mean. Subtracting it would cancel a narrow posterior's digits."""
        refuse_stack(self.mean, 1)
        factor = BlockFactor(self.factors)
        shape = check_integer("count", count, 0), factor.draw_size
        reserve("The draws", shape, self.mean, "Draw fewer at a time")
        return cast("A", factor.color(backend_of(self.mean).normal(rng, shape, self.mean)))


def _check_temperature(likelihood: Likelihood, temperature: float) -> float:
    if check_number("temperature", temperature, 0) != 1 and likelihood._level != "temperature":
        raise InvalidValueError(f'temperature is for classes, not for "{likelihood.name}".')
    return float(temperature)


# The work of some of the methods above, in the form that `Primitives.speculate` takes.


def _start(
    weights: WeightsLike[A], summary: Summary, precision: PriorLike[A], check: bool
) -> tuple[A, Prior[A], Summary, tuple[Factor, ...]]:
    refuse_stack(summary.totals, 1)
    mean = priors.read_weights("weights", weights, summary.layers, summary.totals, check)
    call, _ = accept(like=mean, check=check)
    prior = priors.read_prior(call, precision, summary.layers, mean)
    return mean, prior, *streaming.start(call, summary._placed(call, mean), prior, mean)


def _under_prior(
    old: LaplaceApproximation[A], precision: PriorLike[A], noise: ArrayLike[A] | None, check: bool
) -> tuple[Prior[A], Likelihood, tuple[Factor, ...]]:
    summary, mean = old.summary, old.mean
    call, (checked,) = accept(noise_variance=noise, like=mean, check=check)
    if noise is not None:
        summary = replace(summary, likelihood=summary.likelihood.with_noise(call, checked))
    prior = priors.read_prior(call, precision, summary.layers, mean)
    # An earlier posterior becomes part of the blocks, whose decompositions then change.
    same_blocks = not any(isinstance(own, Precision) for own in (prior, old.prior_precision))
    previous = old.factors if same_blocks else None
    return prior, summary.likelihood, streaming.factor_afresh(call, summary, prior, mean, previous)


def _moments(
    posterior: LaplaceApproximation[A],
    jacobian: JacobianLike[A],
    mean: ArrayLike[A],
    noise: ArrayLike[A] | None,
    joint: bool,
    check: bool,
    samples: int | None = None,
    rng: Rng = None,
) -> tuple[Call[A], Moments[A], A | None]:
    refuse_stack(posterior.mean, 1)
    batch, arrays = posterior._read(
        jacobian, check, not joint and samples is None, mean=mean, noise_variance=noise
    )
    batch.require_finite()
    likelihood, layout = posterior.summary.likelihood, posterior.summary.layout
    sets = posterior._smooth_factors(samples)
    moments = predictive.moments(
        likelihood, layout, sets, [batch], joint, samples, rng, posterior.temperature
    )
    return cast("Call[A]", batch.call), moments, cast("A | None", arrays["noise_variance"])


def _evidence(posterior: LaplaceApproximation[A], normalized: bool, check: bool) -> A:
    prior, deviation = posterior.prior_precision, posterior._deviation
    call = Call(backend_of(deviation), deviation.dtype, check)
    summary = with_sound_totals(cast("Call[Array]", call), posterior.summary)
    if isinstance(prior, Precision):
        penalty = call.xp.sum(deviation * (prior @ deviation))
        penalty = penalty - prior.log_det() if normalized else penalty
    else:
        penalty = priors.deviance(call, prior, summary.layers, deviation, normalized)
    fit = summary.likelihood.log_likelihood(summary.totals, normalized)
    log_det = BlockFactor(posterior.factors).log_det()
    return cast("A", log_evidence(fit, penalty, log_det, deviation.shape[0], normalized))
