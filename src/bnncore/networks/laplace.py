"""The Laplace posterior of a framework's model."""

import hashlib
import math
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from bnncore.arrays.inputs import accept
from bnncore.arrays.transfer import to_backend
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.base import Jacobian, spans_of
from bnncore.likelihoods.prediction import Prediction
from bnncore.maths.linalg import transpose
from bnncore.networks.passes import Run, explain, labelled_runs, runs
from bnncore.networks.stream import without_targets
from bnncore.networks.tap import Part, Tap
from bnncore.posterior import predictive, tuning
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.heldout import HeldOut
from bnncore.posterior.prior import Prior
from bnncore.posterior.summary import Summary
from bnncore.typing import Array


def fingerprint(tap: Tap) -> tuple[tuple[str, str], ...]:
    """The shape, dtype and a digest of each of the model's arrays."""
    hosts = ((name, backend_of(x).to_host(x)) for name, x in tap.state().items())
    return tuple(
        (name, f"{x.shape} {x.dtype} {hashlib.sha256(x.tobytes()).hexdigest()[:16]}")
        for name, x in hosts
    )


@record(static=("parts", "fingerprint"))
class DetachedLaplace:
    """A network's posterior without its model, as `load` gives it. See ``attach``."""

    posterior: LaplaceApproximation
    parts: tuple[tuple[Any, ...], ...]
    fingerprint: tuple[tuple[str, str], ...]

    @property
    def parameter_names(self) -> list[str]:
        """The names of the parameters that it covers."""
        return list(dict.fromkeys(name for part in self.parts for name in Part(*part).parameters))

    def attached(self, tap: Tap) -> "NetworkLaplace":
        """Join it to a model, which must have the arrays that it had when it was saved."""
        saved, found = dict(self.fingerprint), dict(fingerprint(tap))
        for name in saved | found:
            if saved.get(name) != found.get(name):
                raise InvalidValueError(
                    f"The model does not match the posterior: {name!r} is "
                    f"{found.get(name, 'missing')}, "
                    f"but was {saved.get(name, 'missing')} (shape, dtype, digest). Load the "
                    "weights "
                    "that the posterior was fitted at."
                )
        tap.parts = tuple(Part(*part) for part in self.parts)
        like = tap.state()[self.parameter_names[0]]
        ops = backend_of(like)
        return NetworkLaplace(to_backend(self.posterior, ops.name, device=ops.device(like)), tap)


def require_detached(saved: Any) -> DetachedLaplace:
    """Refuse to attach anything but a network's posterior."""
    if not isinstance(saved, DetachedLaplace):
        raise InvalidValueError(
            f"saved must be a network's posterior as load gives it, not {type(saved).__name__}."
        )
    return saved


class NetworkLaplace:
    """A posterior over some of a model's parameters, as ``fit_laplace`` returns it.

    Printing it shows which parameters got which structure. Flat vectors (`mean`, `sample`,
    `covariance`) follow the model's own order of parameters.

    Attributes
    ----------
    posterior
        The `LaplaceApproximation`, in which a layer's bias is the last column of its weight.
    """

    def __init__(self, posterior: LaplaceApproximation, tap: Tap) -> None:
        prior = posterior.prior_precision
        if not isinstance(prior, dict) and prior.ndim:
            raise ShapeError(
                "A model's prior_precision is one number, or a dict with one for each of "
                f"{[part.name for part in tap.parts]}; not one a parameter."
            )
        self.posterior, self._tap = posterior, tap

    @classmethod
    def from_summary(
        cls, tap: Tap, summary: Summary | None, prior_precision: Any
    ) -> "NetworkLaplace":
        """The posterior at the tapped model's weights."""
        if summary is None:
            raise ShapeError(
                "The loader is empty: it gave no rows. An iterator can be read only once."
            )
        posterior = LaplaceApproximation.from_summary(
            tap.weights(), summary, prior_precision=prior_precision
        )
        return cls(posterior, tap)

    @property
    def prior_precision(self) -> Prior:
        """One number, or a dict with one a layer."""
        return self.posterior.prior_precision

    @property
    def noise_variance(self) -> Array | None:
        """One number or one an output; None for classes."""
        return self.posterior.noise_variance

    @property
    def structures(self) -> dict[str, str]:
        """The structure that each parameter got. Those that are not in it are held fixed."""
        blocks, parts = self.posterior.summary.curvature, self._tap.parts
        return {
            name: blocks[index % len(blocks)].structure
            for index, part in enumerate(parts)
            for name in part.parameters
        }

    def __str__(self) -> str:
        structures, parts = self.structures, self._tap.parts
        lines = [f"Laplace posterior ({self.posterior.summary.likelihood.name}) over:"]
        lines += [
            f"  {structures[p.parameters[0]]:8}{p.size:>12,}  {', '.join(p.parameters)}"
            for p in parts
        ]
        return "\n".join(lines)

    def _named(self, flat: Array) -> dict[str, Array]:
        xp, parts, named = backend_of(flat).xp, self._tap.parts, dict[str, Array]()
        stacks: dict[str, list[Array]] = {}
        for part, span in zip(parts, spans_of([part.size for part in parts]), strict=True):
            for name, x in part.unpack(flat[..., span]).items():
                if part.depth is None:
                    named[name] = x
                else:
                    stacks.setdefault(name, []).append(x)
        named |= {name: xp.stack(layers, axis=flat.ndim - 1) for name, layers in stacks.items()}
        return {name: named[name] for name in self._tap.state() if name in named}

    def _reordered(self, flat: Array) -> Array:
        xp, lead = backend_of(flat).xp, flat.shape[:-1]
        parts = self._named(flat).values()
        return xp.concat(
            [xp.reshape(x, (*lead, math.prod(x.shape[len(lead) :]))) for x in parts], axis=-1
        )

    @property
    def mean(self) -> Array:
        """The chosen parameters as one vector."""
        return self._reordered(self.posterior.mean)

    def covariance(self) -> Array:
        """Their dense covariance."""
        return self._reordered(transpose(self._reordered(self.posterior.covariance())))

    def sample(self, count: int, *, rng: Any) -> Array:
        """Draws of them, ``(count, d)``."""
        return self._reordered(self.posterior.sample(count, rng=rng))

    def sample_parameters(self, count: int, *, rng: Any) -> dict[str, Array]:
        """Draws by parameter name, each ``(count, *shape)``."""
        return self._named(self.posterior.sample(count, rng=rng))

    def log_marginal_likelihood(self, *, normalized: bool = True) -> Array:
        """As `LaplaceApproximation.log_marginal_likelihood`."""
        return self.posterior.log_marginal_likelihood(normalized=normalized)

    def with_prior(self, prior_precision: Any, *, noise_variance: Any = None) -> "NetworkLaplace":
        """A posterior with another prior (a number, or a dict by layer) and, if given, noise."""
        posterior = self.posterior.with_prior(prior_precision, noise_variance=noise_variance)
        return NetworkLaplace(posterior, self._tap)

    def tune(
        self,
        *,
        validation: Iterable[Any] | None = None,
        leave_one_out: Iterable[Any] | None = None,
        per_layer: bool = False,
        noise: bool = True,
    ) -> "NetworkLaplace":
        """As `LaplaceApproximation.tune`, with loaders like the training one for its batches."""
        if validation is not None or leave_one_out is not None:
            self._tap.require_unchanged()
        posterior = tuning.tune(
            self.posterior, validation, leave_one_out, self._held_out, per_layer, noise
        )
        return NetworkLaplace(posterior, self._tap)

    def _held_out(self, batches: Iterable[Any]) -> Generator[HeldOut, None, None]:
        likelihood = self.posterior.summary.likelihood
        with self._tap.evaluating():
            for run, targets, weight in labelled_runs(self._tap, batches, likelihood):
                classes = likelihood.centred_classes(run.outputs.shape)
                yield HeldOut(run.jacobians(classes), run.outputs, targets, weight)

    def predict(
        self,
        x: Any,
        *,
        joint: bool = False,
        noise_variance: Any = None,
        samples: int | None = None,
        rng: Any = None,
    ) -> Prediction:
        """The predictive distribution for one batch of inputs, in the shape of the model's outputs.

        The arguments are those of `LaplaceApproximation.predict`.
        """
        tap, factors, likelihood = (
            self._tap,
            self.posterior.factors,
            self.posterior.summary.likelihood,
        )
        self._tap.require_unchanged()
        binary = samples is not None and predictive.check_monte_carlo(likelihood, samples, rng)
        call, (noise,) = accept(noise_variance=noise_variance, like=self.posterior.mean)
        xp, tracked = call.xp, tap.tracks(x)
        means, variances, draws, covariance = [], [], [], None
        with tap.evaluating():
            inputs = tap.convert(without_targets(x) if isinstance(x, Mapping) else x, "x")
            if tap.count_rows(inputs) == 0:
                raise ShapeError("x has no rows.")
            tap.prepare(inputs)
            for run in runs(
                tap, inputs, differentiable=tracked, **({"outputs": None} if joint else {})
            ):
                means.append(accept(outputs=run.linear.outputs)[1][0])
                if joint:
                    predictive.reserve_joint(means[-1])
                classes = likelihood.centred_classes(run.outputs.shape) if samples is None else None
                whole = run.whole(classes) if joint or samples is not None else None
                found = predictive.variances(factors, [whole] if whole else run.jacobians(classes))
                variances.append(xp.reshape(found, (*means[-1].shape, found.shape[-1])))
                if whole and joint:  # there is only one run
                    covariance = predictive.joint_covariance(factors, whole.jacobians)
                if whole and samples is not None:
                    rng, stream = call.ops.streams(rng, 2, run.outputs)
                    draws.append(
                        _draws(self.posterior, run, whole.jacobians, binary, samples, stream)
                    )
        mean, variance = xp.concat(means, axis=0), xp.concat(variances, axis=0)
        explain(tap, inputs, "The predictive variance", variance[..., 0])
        joined = predictive.concat_draws(draws) if draws else None
        return predictive.prediction(call, likelihood, mean, variance, covariance, noise, joined)

    def detach(self) -> DetachedLaplace:
        """The posterior with a fingerprint in place of the model: what `save` writes."""
        self._tap.require_unchanged(thorough=True)
        return DetachedLaplace(
            self.posterior, tuple(map(tuple, self._tap.parts)), fingerprint(self._tap)
        )


def _draws(
    posterior: LaplaceApproximation,
    run: Run,
    jacobians: Mapping[str, Jacobian],
    binary: bool,
    samples: int,
    rng: Any,
) -> tuple[Array, Array]:
    xp, shape = backend_of(run.outputs).xp, tuple(run.linear.outputs.shape)
    log_probs, entropy = predictive.monte_carlo(
        posterior.factors, jacobians, run.outputs, binary, samples, rng
    )
    if binary:
        return xp.reshape(log_probs, (*shape, 2)), xp.reshape(entropy, shape)
    return xp.reshape(log_probs, shape), xp.reshape(entropy, shape[:-1])
