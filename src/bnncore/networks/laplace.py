"""The Laplace posterior of a framework's model."""

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from operator import length_hint
from typing import Any, Generic, Literal, cast

from bnncore.backend import backend_of
from bnncore.backend.pickles import stored
from bnncore.backend.records import record
from bnncore.backend.transfer import to_backend
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.likelihoods.heads import Heads
from bnncore.maths.linalg import transpose
from bnncore.networks import head_levels
from bnncore.networks.fingerprint import fingerprint, require_fingerprint
from bnncore.networks.fitting import EMPTY_LOADER, Settings, summarize_more
from bnncore.networks.functions import NetworkFunctions
from bnncore.networks.gauss_newton import GaussNewton
from bnncore.networks.heads import Head
from bnncore.networks.labelled import labelled_runs
from bnncore.networks.level import ModelSample
from bnncore.networks.order import ParameterOrder
from bnncore.networks.part import Part
from bnncore.networks.predicting import Request, finish
from bnncore.networks.priors import mean_by_layer, precision_by_layer
from bnncore.networks.readout import ALL_OUTPUTS, Readout
from bnncore.networks.stream import is_loader
from bnncore.networks.tap import Tap
from bnncore.networks.witness import Witness
from bnncore.posterior import tuning
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.heldout import QUICKER_TUNING
from bnncore.posterior.level.choice import Level
from bnncore.posterior.level.report import describe
from bnncore.posterior.linear_map import LinearMap
from bnncore.posterior.matrices import BlockMatrix, Precision, Prior, PriorLike
from bnncore.posterior.prior import WeightsLike
from bnncore.posterior.run import Labelled
from bnncore.posterior.slow import SlowWork
from bnncore.predictions.base import Prediction
from bnncore.typing import A, ArrayLike, MaybeNone, Rng

_NO_ESTIMATE = (
    "The fit made no estimate of the error on unseen rows, since it was given its prior. Fit "
    "without one, or pass validation= (held-out batches), leave_one_out= (the training batches) or "
    'method="evidence".'
)


@record(static=("parts", "fingerprint", "is_causal", "witness", "dormant"))
class DetachedLaplace:
    """A network's posterior without its model, as `load` gives it. See ``attach``.

    Attributes
    ----------
    posterior
        The `LaplaceApproximation`.
    parts
        The parameters that each of its layers stands for.
    fingerprint
        The name, shape, dtype and digest of each of the model's arrays.
    readout
        The fit's choice of outputs, and how it reads labels.
    is_causal
        Only in format 2: whether labels that equal the model's tokens are shifted.
    witness
        The form of the model's inputs, and some of its outputs for made-up rows of that form.
    heads_only, dormant
        Whether the subset is ``"last_layer"``, and the parameters for it that no row has used.
    level
        What the fit chose of the prior, the noise and the temperature, if it chose any.
    """

    posterior: LaplaceApproximation
    parts: tuple[tuple[Any, ...], ...]
    fingerprint: tuple[tuple[str, str], ...]
    readout: Readout = ALL_OUTPUTS
    is_causal: bool | None = None
    witness: tuple[Any, ...] | None = None
    heads_only: bool = False
    dormant: tuple[str, ...] = ()
    level: Level | None = None

    @property
    def parameter_names(self) -> list[str]:
        """The names of the parameters that it covers."""
        return list(dict.fromkeys(name for part in self.parts for name in Part(*part).parameters))

    def attached(self, tap: Tap, unpack: Callable[[Any], object] | None = None) -> "NetworkLaplace":
        """Join the posterior to its model again.

        Parameters
        ----------
        tap
            The tapped model, which must have the arrays that it had when the posterior was saved.
        unpack
            As for the fit.

        Returns
        -------
        The posterior, on the model's backend and device.
        """
        require_fingerprint(tap, dict(self.fingerprint))
        tap.parts, tap.readout = tuple(Part(*part) for part in self.parts), self.readout
        tap._is_causal, tap._dormant = self.is_causal, frozenset(self.dormant)
        tap._unpack = unpack
        tap._subset = "last_layer" if self.heads_only else "all"
        if self.witness is not None:
            with tap.evaluating():
                tap._witness = Witness.from_file(self.witness).confirmed(tap, moved=True)
        like = tap.state()[self.parameter_names[0]]
        ops = backend_of(like)
        posterior = to_backend(self.posterior, ops.name, device=ops.device(like))
        return NetworkLaplace(posterior, tap, self.level)


def _by_name(noise: Any, names: Mapping[str, object]) -> list[Any]:
    if noise is not None and not (isinstance(noise, Mapping) and noise.keys() <= names.keys()):
        raise InvalidValueError(
            f"noise_variance must be a dict with some of {list(names)} as keys."
        )
    return [(noise or {}).get(name) for name in names]


def require_detached(saved: object) -> DetachedLaplace:
    """Refuse to attach anything but a network's posterior."""
    if not isinstance(saved, DetachedLaplace):
        raise InvalidValueError(
            f"saved must be a network's posterior as load gives it, not {type(saved).__name__}."
        )
    return saved


@stored
class NetworkLaplace(Generic[A]):
    """A posterior over some of a model's parameters, as ``fit_laplace`` returns it.

    Printing it shows which parameters got which structure, and what was chosen of its level. Flat
    vectors (`mean`, `sample`, `covariance`) follow the model's own order of parameters.

    Attributes
    ----------
    posterior
        The `LaplaceApproximation`, in which a layer's bias is the last column of its weight.
    """

    def __init__(
        self, posterior: LaplaceApproximation[A], tap: Tap, level: Level | None = None
    ) -> None:
        prior = posterior.prior_precision
        if not isinstance(prior, dict | Precision) and prior.ndim:
            raise ShapeError(
                "A model's prior_precision is one number, or a dict with one for each of "
                f"{[part.name for part in tap.parts]}; not one per parameter."
            )
        self.posterior, self._tap, self._level = posterior, tap, level

    @property
    def prior_precision(self) -> Prior[A]:
        """One number, a dict with one per layer, or an earlier posterior's `precision`."""
        prior = self.posterior.prior_precision
        return replace(prior, order=self._order) if isinstance(prior, Precision) else prior

    @property
    def prior_mean(self) -> A | None:
        """One number, or ``(d,)`` in the order of `mean`. None stands for 0."""
        centre = self.posterior.prior_mean
        return centre if centre is None or centre.ndim == 0 else self._order.to_model(centre)

    @property
    def curvature(self) -> BlockMatrix[A]:
        """The fitted curvature in the order of `mean`, with ``@`` and ``diagonal()``."""
        return replace(self.posterior.curvature, order=self._order)

    @property
    def prior(self) -> BlockMatrix[A]:
        """The prior's precision in the order of `mean`, with ``@`` and ``diagonal()``."""
        return replace(self.posterior.prior, order=self._order)

    @property
    def precision(self) -> Precision[A]:
        """Their sum, which also has ``solve(vectors)``, ``log_det()`` and ``inverse()``."""
        return replace(self.posterior.precision, order=self._order)

    @property
    def noise_variance(self) -> A | MaybeNone:
        """One number, or one per output. It is None unless the likelihood is a regression."""
        if heads := self._heads:
            noises = {name: own.likelihood.observation_noise() for name, own in heads.items()}
            return cast("A", {name: x for name, x in noises.items() if x is not None})
        return self.posterior.noise_variance

    @property
    def temperature(self) -> float:
        """The divisor of the logits behind ``probs`` and ``log_prob``: 1 if a prior was given."""
        if heads := self._heads:
            return cast(
                float,
                {k: own.temperature for k, own in heads.items() if own.likelihood.takes_logits},
            )
        return self.posterior.temperature

    @property
    def _heads(self) -> dict[str, Head]:
        """The named outputs, if there are any. What differs between them is then a dict."""
        names, joint = self._tap.readout.heads, cast(Heads, self.posterior.summary.likelihood)
        return dict(zip(names, Head.all_of(joint), strict=True)) if names else {}

    @property
    def structures(self) -> dict[str, str]:
        """The structure that each parameter got. Those that are not in it are held fixed.

        A name that ends in ``-diag`` has a Kronecker factor that was too large to be held whole.
        """
        summary = self.posterior.summary
        blocks = summary.layout.group({part.name: part for part in self._tap.parts})
        triples = zip(blocks, summary.block_structures, summary.curvature, strict=True)
        return {
            name: f"{structure.name}-diag" if curvature.reduced else structure.name
            for parts, structure, curvature in triples
            for part in parts
            for name in part.parameters
        }

    def __str__(self) -> str:
        structures, parts = self.structures, self._tap.parts
        lines = [f"Laplace posterior ({self.posterior.summary.likelihood.name}) over:"]
        width = max(8, *map(len, structures.values()))
        lines += [
            f"  {structures[p.parameters[0]]:{width}}{p.size:>12,}  "
            + ", ".join(Part.label(*member) for member in p.members)
            for p in parts
        ]
        lines += describe(self.posterior, self.posterior.temperature, self._level)
        lines += [f"{name}: {head}" for name, head in self._heads.items()]
        return "\n".join(lines)

    @property
    def _order(self) -> ParameterOrder:
        return ParameterOrder.of(self._tap)

    @property
    def mean(self) -> A:
        """The chosen parameters as one vector, ``(d,)``."""
        return self._order.to_model(self.posterior.mean)

    def covariance(self) -> A:
        """Form the dense covariance of the chosen parameters.

        Returns
        -------
        ``(d, d)``, in the order of `mean`.
        """
        return self._order.to_model(transpose(self._order.to_model(self.posterior.covariance())))

    def sample(self, count: int, *, rng: Rng) -> A:
        """Draw the chosen parameters as flat vectors.

        Parameters
        ----------
        count
            The number of draws.
        rng
            An integer seed, or the backend's generator or key.

        Returns
        -------
        ``(count, d)``, in the order of `mean`.
        """
        return self._order.to_model(self.posterior.sample(count, rng=rng))

    def sample_parameters(self, count: int, *, rng: Rng) -> dict[str, A]:
        """Draw the chosen parameters in their own shapes.

        Parameters
        ----------
        count, rng
            As for `sample`.

        Returns
        -------
        Arrays ``(count, *shape)``, by parameter name.
        """
        return self._order.named(self.posterior.sample(count, rng=rng))

    def sample_functions(self, count: int, *, rng: Rng) -> Callable[[object], A]:
        """Draw whole functions of the linearised model, ``f(x) + J(x) (w - mean)``.

        The weights ``w`` are those that `sample` gives for the same `count` and `rng`.

        Parameters
        ----------
        count, rng
            As for `sample`.

        Returns
        -------
        A callable that maps one batch of inputs, in the form that the fit took, to the outputs
        ``(count, *outputs.shape)`` without noise. It evaluates the same functions at every call,
        is differentiable in the inputs, and refuses a model that has changed.
        """
        return NetworkFunctions.draw(self._tap, self.posterior, count, rng)

    def gauss_newton(self, batches: Iterable[object], *, prior: bool = False) -> LinearMap[A]:
        """Give the exact Gauss-Newton matrix of some data, without forming it.

        It is under the fitted likelihood and noise, whichever structure was fitted. Each product
        reads all the batches once.

        Parameters
        ----------
        batches
            As for the fit, with any sample weights. A loader must give the same rows in each pass.
            An iterator's batches are copied and kept.
        prior
            Whether to add the prior's precision, which gives the matrix that `precision`
            approximates.

        Returns
        -------
        A `LinearMap` ``(d, d)`` in the order of `mean`, which multiplies with ``@``.
        """
        likelihood, plus = self.posterior.summary.likelihood, self.prior if prior else None
        return GaussNewton(self._tap, batches, likelihood, self.posterior.mean, plus)

    def log_marginal_likelihood(self, *, normalized: bool = True) -> A:
        """Compute the Laplace estimate of the evidence.

        Parameters
        ----------
        normalized
            As for `LaplaceApproximation.log_marginal_likelihood`.

        Returns
        -------
        Its logarithm, of shape ``()``.
        """
        return self.posterior.log_marginal_likelihood(normalized=normalized)

    def with_prior(
        self,
        prior_precision: PriorLike[A],
        *,
        prior_mean: WeightsLike[A] | None = None,
        noise_variance: ArrayLike[A] | None = None,
        temperature: float = 1.0,
    ) -> "NetworkLaplace[A]":
        """Change the prior, and the noise if one is given, without reading the data.

        Parameters
        ----------
        prior_precision
            One number, a mapping with one per layer, or the `precision` of an earlier posterior
            over the same parameters and with the same structure.
        prior_mean
            One number, a flat vector in the order of `mean`, or a mapping from parameter names to
            arrays. For JAX, it may be a pytree like the parameters. If none is given, it stays as
            it is.
        noise_variance, temperature
            As for `LaplaceApproximation.with_prior`.

        Returns
        -------
        A new posterior for the same model.
        """
        tap, like = self._tap, self.posterior.mean
        posterior = self.posterior.with_prior(
            precision_by_layer(tap, prior_precision),
            prior_mean=None if prior_mean is None else mean_by_layer(tap, prior_mean, like),
            noise_variance=noise_variance,
            temperature=temperature,
        )
        if self._heads:
            if temperature != 1 or noise_variance is not None:
                raise InvalidValueError(
                    "For named outputs, change a noise or a temperature by tune or a new fit."
                )
            posterior = head_levels.without_temperatures(posterior)
        return NetworkLaplace(posterior, tap, self._level)

    def update(
        self,
        batches: Iterable[object],
        *,
        output_samples: int | None = None,
        rng: Rng = 0,
        progress: bool = True,
    ) -> "NetworkLaplace[A]":
        """Add more data, at the same weights and under the same prior and noise.

        Parameters
        ----------
        batches
            Further batches, in the form that the fit took.
        output_samples, rng, progress
            As for the fit.

        Returns
        -------
        A new posterior for the same model, which equals a fit on all the batches.
        """
        self._tap.require_unchanged()
        summary = self.posterior.summary
        settings = Settings(
            summary.likelihood,
            summary.block_structures[0],
            1.0,
            1.0,
            1,
            output_samples,
            rng,
            progress,
        )
        fresh = summarize_more(self._tap, batches, summary, settings)
        if fresh is None:
            raise ShapeError(EMPTY_LOADER)
        return NetworkLaplace(self.posterior._with_rows(fresh, True), self._tap, self._level)

    def tune(
        self,
        *,
        validation: Iterable[object] | None = None,
        leave_one_out: Iterable[object] | None = None,
        method: Literal["evidence"] | None = None,
        per_layer: bool = False,
        noise: bool = True,
    ) -> "NetworkLaplace[A]":
        """Choose the prior, the noise and the temperature at the fixed weights.

        With no arguments it follows the fit's default: the estimate of the error on unseen rows
        that the fit made or, for likelihoods that have none, the marginal likelihood.

        Parameters
        ----------
        validation
            Held-out batches, in the form that the fit took, whose log-likelihood is maximised.
        leave_one_out
            The training batches, from which the default's estimate is made anew.
        method
            ``"evidence"`` maximises the marginal likelihood.
        per_layer
            Give each layer a prior of its own, by the marginal likelihood.
        noise
            False keeps the noise as it is.

        Returns
        -------
        A new posterior for the same model.
        """
        posterior, tap, level = self.posterior, self._tap, self._level
        likelihood, prior = posterior.summary.likelihood, posterior.prior_precision
        is_odd = isinstance(prior, Precision) or not (validation is None or leave_one_out is None)
        if (heads := self._heads) and not (method or per_layer or is_odd):  # it is refused below
            tap.require_unchanged()
            if validation is not None or leave_one_out is not None:
                posterior, new = head_levels.tune(posterior, tap, validation, leave_one_out, noise)
                return NetworkLaplace(posterior, tap, new or level)
            if level is not None and level.scales:
                return NetworkLaplace(head_levels.applied(level, posterior), tap, level)
            if any(own.likelihood._level for own in heads.values()):
                raise InvalidValueError(_NO_ESTIMATE)
        if validation is not None or leave_one_out is not None:
            tap.require_unchanged()
        elif method is None and not per_layer and likelihood._level:
            if level is None:
                raise InvalidValueError(_NO_ESTIMATE)
            return NetworkLaplace(level.applied(posterior, noise), tap, level)
        elif level and isinstance(prior, dict) and level.has_prior(prior):
            posterior = posterior.with_prior(max(prior.values()))  # the user set no such ratios
        with tap.evaluating():
            given = validation, leave_one_out, self._labelled, method, per_layer, noise
            posterior, new = tuning.tune(posterior, *given, ModelSample(tap, likelihood))
        return NetworkLaplace(posterior, tap, new or level)

    def _labelled(self, batches: Iterable[object]) -> Generator[Labelled, None, None]:
        likelihood, slow = (
            self.posterior.summary.likelihood,
            SlowWork(QUICKER_TUNING, length_hint(batches)),
        )
        with self._tap.evaluating():
            for run in labelled_runs(self._tap, batches, likelihood, slow=slow):
                yield Labelled(*run)

    def predict(
        self,
        x: object,
        *,
        joint: bool = False,
        noise_variance: ArrayLike[A] | None = None,
        samples: int | None = None,
        weight_samples: int | None = None,
        rng: Rng = None,
        progress: bool = True,
    ) -> Prediction[A]:
        """Predict with the linearised model.

        Parameters
        ----------
        x
            One batch of inputs, in the form that the fit took. Or a loader, whose batches need no
            targets, and of which only one is held at a time.
        progress
            False hides a loader's progress bar, which a terminal shows after two seconds.
        joint, noise_variance, samples, rng
            As for `LaplaceApproximation.predict`.
        weight_samples
            Estimate the variances from this many draws of the weights, without bias, and at a cost
            that does not grow with the number of outputs. The mean stays exact. Each variance has
            the relative error ``sqrt(2 / weight_samples)``. It needs `rng`.

        Returns
        -------
        A `Prediction` or, for classes, a `ClassPrediction`, in the shape of the model's outputs.
        For named outputs, a dict of them.
        """

        def predict() -> "Prediction[A]":
            posterior, tap, named = self.posterior, self._tap, self._heads
            tap.require_unchanged()
            heads = [*named.values()] or [Head(posterior.summary.likelihood, posterior.temperature)]
            noises = [noise_variance] if not named else _by_name(noise_variance, named)
            request = Request(posterior, tap, heads, joint, samples, weight_samples, rng)
            moments, tokens = request.loader(x, progress) if is_loader(x) else request.batch(x)
            triples = zip(heads, moments, noises, strict=True)
            found = [finish(tap, head, own, tokens, noise) for head, own, noise in triples]
            return cast(
                "Prediction[A]", dict(zip(named, found, strict=True)) if named else found[0]
            )

        return self._tap._eagerly(predict)

    def detach(self) -> DetachedLaplace:
        """Part the posterior from its model.

        Returns
        -------
        The posterior with a fingerprint in place of the model, which is what `save` writes.
        """
        tap, witness = self._tap, None
        tap.require_unchanged(thorough=True)
        with tap.evaluating():
            if tap._witness and tap._confirmed_now():
                witness = tap._witness.for_file(tap)
        model = tuple(map(tuple, tap.parts)), fingerprint(tap), tap.readout, tap._is_causal
        heads_only = isinstance(tap._subset, str) and tap._subset == "last_layer"
        return DetachedLaplace(
            self.posterior, *model, witness, heads_only, tuple(sorted(tap._dormant)), self._level
        )
