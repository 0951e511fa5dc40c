"""The Laplace posterior: weights, a summary of the data, and a prior."""

import math
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

from bnncore.arrays.inputs import accept, check_integer
from bnncore.arrays.memory import reserve
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.curvature.base import remedies
from bnncore.errors import (
    BnnError,
    InvalidValueError,
    NotPositiveDefiniteError,
    ShapeError,
    located,
)
from bnncore.jacobians.base import spans_of
from bnncore.likelihoods.base import Gaussian, make_likelihood
from bnncore.likelihoods.prediction import Prediction
from bnncore.maths.linalg import epsilon, nan_unless
from bnncore.maths.special import LOG_2PI
from bnncore.networks.stream import iterate
from bnncore.operators.factor import Factor
from bnncore.posterior import predictive, tuning
from bnncore.posterior import prior as priors
from bnncore.posterior.batch import Batch, Layers, read_batch, unpack
from bnncore.posterior.heldout import HeldOut
from bnncore.posterior.regression import is_fitted, summarize_first, summarize_next, takes_solver
from bnncore.posterior.summary import Summary
from bnncore.typing import Array


@record(mean="d")
class LaplaceApproximation:
    """A Gaussian ``N(mean, H^-1)`` over the weights, with ``H`` = curvature + prior.

    Make one with `fit`, `fit_batches` or `from_summary`. It is immutable.

    >>> posterior = LaplaceApproximation.fit([0.5], [[1], [2], [3]], [0.1, 0.0, -0.1])
    >>> round(1 / float(posterior.covariance()[0, 0]), 9)
    15.0

    Attributes
    ----------
    mean
        The weights, ``(d,)``.
    prior_precision
        One number, one a parameter, or a dict with one a layer.
    summary
        The `Summary` of the data. Changing the prior never reads them again.
    """

    mean: Array
    prior_precision: priors.Prior
    summary: Summary
    factors: tuple[Factor, ...]

    @classmethod
    @takes_solver
    def fit(
        cls,
        weights: Any,
        jacobian: Any,
        residuals: Any,
        *,
        prior_precision: Any = 1.0,
        noise_variance: Any = 1.0,
        solver: str = "cholesky",
        sample_weight: Any = None,
        check: bool = True,
    ) -> "LaplaceApproximation":
        """The posterior of a regression: ``H = J'J / noise_variance + prior_precision I``.

        Parameters
        ----------
        weights, jacobian, residuals
            ``(d,)``, ``(n, d)`` and ``(n,)``; with several outputs ``(n, c, d)`` and ``(n, c)``.
        prior_precision
            One number or one a parameter. It may be 0 where the Jacobian has full rank.
        noise_variance
            One number or one an output.
        solver
            ``"cholesky"``, or ``"qr"``, which never forms ``J'J`` and keeps twice the digits.
        sample_weight
            ``(n,)``: scales each row's precision.
        check
            False skips the checks that read values, and a failure then comes out as NaN.
        """
        weights, summary = summarize_first(
            weights, jacobian, residuals, sample_weight, noise_variance, solver, check
        )
        return cls.from_summary(weights, summary, prior_precision=prior_precision, check=check)

    @classmethod
    @takes_solver
    def fit_batches(
        cls,
        weights: Any,
        batches: Iterable[Any],
        *,
        prior_precision: Any = 1.0,
        noise_variance: Any = 1.0,
        solver: str = "cholesky",
        check: bool = True,
    ) -> "LaplaceApproximation":
        """`fit`, from batches ``(jacobian, residuals)``, with or without a third ``sample_weight``.

        The batches are read once, in memory that does not grow with their number.
        """
        summary, index = None, 0
        for batch in batches:
            try:
                jacobian, residuals, weight = unpack(batch, "jacobian", "residuals")
                if summary is None:
                    weights, summary = summarize_first(
                        weights, jacobian, residuals, weight, noise_variance, solver, check
                    )
                else:
                    summary = summarize_next(summary, jacobian, residuals, weight, check)
            except BnnError as error:
                raise located(error, f"batch {index}") from None
            index += 1  # noqa: SIM113 (enumerate would hold on to the batch)
            del batch, jacobian, residuals, weight  # or they would outlive the making of the next
        if summary is None:
            raise ShapeError("batches is empty. An iterator can be read only once.")
        return cls.from_summary(weights, summary, prior_precision=prior_precision, check=check)

    @classmethod
    def from_summary(
        cls, weights: Any, summary: Summary, *, prior_precision: Any = 1.0, check: bool = True
    ) -> "LaplaceApproximation":
        """The posterior for any structure and likelihood.

        `weights` is a flat vector in the order of the summary's layers, or a mapping from their
        names to arrays: ``(out, in)``, with a bias as the last column.
        """
        mean = _flat_weights(weights, summary.layers, summary.totals, check)
        return cls._factored(mean, prior_precision, summary, None, check)

    @classmethod
    def _factored(
        cls,
        mean: Array,
        prior: Any,
        summary: Summary,
        previous: tuple[Factor, ...] | None,
        check: bool,
    ) -> "LaplaceApproximation":
        call, _ = accept(like=mean, check=check)
        prior = priors.read_prior(prior, summary.layers, mean, check)
        noise, blocks = summary.likelihood.noise_scale(mean), summary.curvature
        own = priors.for_blocks(prior, summary.layers, len(blocks))
        factors = []
        for index, block in enumerate(blocks):
            earlier = None if previous is None else previous[index]
            try:
                factors.append(block.factor(call, own[index], noise, earlier))
            except NotPositiveDefiniteError as error:
                advice = remedies(call, block, own[index])
                raise NotPositiveDefiniteError(f"{error} {advice}", error.index) from None
        return cls(mean, prior, summary, tuple(factors))

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        sizes = [block.size for block in self.summary.curvature]
        if sizes != [factor.size for factor in self.factors] or sum(sizes) != self.mean.shape[0]:
            raise ShapeError(f"The blocks have sizes {sizes}, unlike the factors or the weights.")
        priors.read_prior(self.prior_precision, self.summary.layers, self.mean, True)

    @property
    def noise_variance(self) -> Array | None:
        """One number or one an output; None for classes."""
        likelihood = self.summary.likelihood
        return likelihood.noise_variance if isinstance(likelihood, Gaussian) else None

    def predict(
        self,
        jacobian: Any,
        mean: Any,
        *,
        joint: bool = False,
        noise_variance: Any = None,
        samples: int | None = None,
        rng: Any = None,
        check: bool = True,
    ) -> Prediction:
        """The linearised predictive distribution, from the model's Jacobian and outputs (`mean`).

        Parameters
        ----------
        joint
            Also give the covariance between the points, for function draws.
        noise_variance
            The noise of these rows: one number, or one an output, a row or an element.
        samples, rng
            For classes: average over this many draws of the logits, in place of the probit
            approximation.
        """
        batch, arrays = self._read(jacobian, check, mean=mean, noise_variance=noise_variance)
        likelihood, mean = (
            self.summary.likelihood,
            batch.call.xp.reshape(batch.outputs * 1, batch.shape),
        )
        if joint:
            predictive.reserve_joint(mean)
        batch.require_finite()
        classes = likelihood.centred_classes(batch.outputs.shape) if samples is None else None
        whole = predictive.Outputs.of(batch.jacobians, batch.outputs, classes)
        variance = predictive.variances(self.factors, [whole])
        covariance = predictive.joint_covariance(self.factors, batch.jacobians) if joint else None
        draws = None
        if samples is not None:
            binary = predictive.check_monte_carlo(likelihood, samples, rng)
            draws = predictive.monte_carlo(
                self.factors, batch.jacobians, mean, binary, samples, rng
            )
        noise = arrays["noise_variance"]
        return predictive.prediction(
            batch.call, likelihood, mean, variance, covariance, noise, draws
        )

    def _read(self, jacobian: Any, check: bool, **named: Any) -> tuple[Batch, dict[str, Array]]:
        layers, outputs = self.summary.layers, next(iter(named))
        return read_batch(jacobian, outputs, layers=layers, like=self.mean, check=check, **named)

    def covariance(self) -> Array:
        """``H^-1`` as a dense ``(d, d)`` matrix."""
        ops, size = backend_of(self.mean), self.mean.shape[0]
        reserve("The covariance", (size, size), self.mean, "Use predict or sample", 0)
        if len(self.factors) == 1:
            return self.factors[0].covariance(self.mean)
        bands, xp = [], ops.xp
        for factor, span in zip(
            self.factors, spans_of([f.size for f in self.factors]), strict=True
        ):
            zeros = xp.zeros(
                (factor.size, size), dtype=self.mean.dtype, device=ops.device(self.mean)
            )
            parts = [
                zeros[:, : span.start],
                factor.covariance(self.mean),
                zeros[:, : size - span.stop],
            ]
            bands.append(xp.concat(parts, axis=1))
        return xp.concat(bands, axis=0)

    def marginal_variances(self) -> Array:
        """The diagonal of `covariance`, ``(d,)``, without forming it."""
        return backend_of(self.mean).xp.concat([factor.marginals() for factor in self.factors])

    def log_marginal_likelihood(self, *, normalized: bool = True, check: bool = True) -> Array:
        """``log p(data | w) + log N(w; 0, 1 / prior) + (d/2) log 2 pi - (1/2) log det H``.

        It is exact for a linear model at its mode. ``normalized=False`` drops the normalisers of
        the two densities; that form cannot compare priors.
        """
        call, _ = accept(like=self.mean, check=check)
        xp, summary, prior = call.xp, self.summary, self.prior_precision
        value = summary.likelihood.log_likelihood(summary.totals, normalized) - 0.5 * (
            sum(priors.energies(prior, summary.layers, self.mean))
            + sum(factor.log_det() for factor in self.factors)
        )
        if not normalized:
            return value + 0.5 * self.mean.shape[0] * LOG_2PI
        rule = "above 0 for a normalised marginal likelihood (or pass normalized=False)"
        for (_, size), own in zip(
            summary.layers, priors.by_layer(prior, summary.layers), strict=True
        ):
            own = nan_unless(own > 0, call.require("prior_precision", own, own > 0, rule))
            value = value + 0.5 * size * xp.mean(xp.log(own))
        return value

    @is_fitted
    def with_prior(
        self, prior_precision: Any, *, noise_variance: Any = None, check: bool = True
    ) -> "LaplaceApproximation":
        """A posterior with another prior and, if given, another noise.

        A noise that differs by output is part of the curvature, and may only be scaled as a whole.
        """
        summary = self.summary
        if noise_variance is not None:
            call, (noise,) = accept(noise_variance=noise_variance, like=self.mean, check=check)
            new, old = make_likelihood(call, summary.likelihood.name, noise), summary.likelihood
            if isinstance(new, Gaussian) and isinstance(old, Gaussian):
                if new.noise_variance.shape != old.noise_variance.shape:
                    raise ShapeError(
                        f"noise_variance has shape {tuple(noise.shape)}, but was fitted with "
                        f"{tuple(old.noise_variance.shape)}. Fit again to change that."
                    )
                ratio = new.noise_variance / old.noise_variance
                alike = call.xp.abs(ratio / call.xp.mean(ratio) - 1) < 16 * epsilon(ratio)
                rule = "a multiple of the fitted one (or fit again)"
                new = Gaussian(call.require("noise_variance", new.noise_variance, alike, rule))
                summary = replace(summary, likelihood=new)
        return self._factored(self.mean, prior_precision, summary, self.factors, check)

    @is_fitted
    def update(
        self, jacobian: Any, residuals: Any, *, sample_weight: Any = None, check: bool = True
    ) -> "LaplaceApproximation":
        """The posterior of a regression with more rows, at the same weights."""
        if self.noise_variance is None:
            raise InvalidValueError(
                "update takes residuals, so it is for regression. Use summary.add and from_summary."
            )
        summary = summarize_next(self.summary, jacobian, residuals, sample_weight, check)
        return self._factored(self.mean, self.prior_precision, summary, None, check)

    def tune(
        self,
        *,
        validation: Iterable[Any] | None = None,
        leave_one_out: Iterable[Any] | None = None,
        per_layer: bool = False,
        noise: bool = True,
    ) -> "LaplaceApproximation":
        """A posterior with the best prior and noise, at the fixed weights.

        A prior with several entries keeps their ratios, and so does the noise. Where there is no
        finite optimum, the error is a `NoOptimumError`. Where the marginal likelihood's prior may
        leave a classifier underconfident, there is a `BnnWarning`.

        Parameters
        ----------
        validation
            Batches ``(jacobian, outputs, targets)``, with or without a fourth ``sample_weight``.
            Their log-likelihood is maximised in place of the marginal likelihood.
        leave_one_out
            The *training* batches, in the same form. An estimate of their log-likelihood, had each
            row been left out of the training, is maximised in place of the marginal likelihood.
        per_layer
            Give each layer a prior of its own (marginal likelihood only).
        noise
            False keeps the noise as it is.
        """
        return tuning.tune(self, validation, leave_one_out, self._held_out, per_layer, noise)

    def _held_out(self, validation: Iterable[Any]) -> Generator[HeldOut, None, None]:
        for item in iterate(validation):
            jacobian, outputs, targets, weight = unpack(item, "jacobian", "outputs", "targets")
            batch, arrays = self._read(
                jacobian, True, outputs=outputs, targets=targets, sample_weight=weight
            )
            batch.require_finite()
            likelihood, shape = self.summary.likelihood, batch.outputs.shape
            targets = likelihood.check_targets(batch.call, "targets", arrays["targets"], shape)
            yield HeldOut(
                [
                    predictive.Outputs.of(
                        batch.jacobians, batch.outputs, likelihood.centred_classes(shape)
                    )
                ],
                batch.outputs,
                targets,
                batch.sample_weight(arrays["sample_weight"]),
            )

    def sample(self, count: int, *, rng: Any) -> Array:
        """Draws of the weights, ``(count, d)``. `rng` is an integer seed, a generator or a key."""
        ops, count = backend_of(self.mean), check_integer("count", count, 0)
        sizes = [factor.draw_size for factor in self.factors]
        reserve("The draws", (count, sum(sizes)), self.mean, "Draw fewer at a time")
        draws = ops.normal(rng, (count, sum(sizes)), self.mean)
        pairs = zip(self.factors, spans_of(sizes), strict=True)
        return self.mean + ops.xp.concat([f.color(draws[:, span]) for f, span in pairs], axis=1)


def _flat_weights(weights: Any, layers: Layers, like: Array, check: bool) -> Array:
    if not isinstance(weights, Mapping):
        named, sizes = {"weights": weights}, [sum(size for _, size in layers)]
    elif set(weights) == set(dict(layers)):
        named, sizes = {f"weights[{n!r}]": weights[n] for n, _ in layers}, [s for _, s in layers]
    else:
        raise ShapeError(
            f"weights has the keys {list(weights)}, but the layers are {list(dict(layers))}."
        )
    call, arrays = accept(like=like, check=check, **named)
    for name, x, size in zip(named, arrays, sizes, strict=True):
        if math.prod(x.shape) != size:
            raise ShapeError(
                f"{name} has shape {tuple(x.shape)}, but the Jacobian has {size} columns."
            )
    parts = [
        call.xp.reshape(call.finite(name, x), (-1,)) for name, x in zip(named, arrays, strict=True)
    ]
    return call.xp.concat(parts)
