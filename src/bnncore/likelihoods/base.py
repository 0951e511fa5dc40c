"""Likelihoods: what a batch adds to the posterior, apart from the Jacobian."""

from abc import ABC, abstractmethod
from typing import ClassVar

from bnncore.arrays.inputs import Call, accept, check_option, same_shape
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.root import OutputHessian
from bnncore.likelihoods.classes import (
    centred_probit_log_probs,
    expected_log,
    indicators,
    outcome_log_probs,
    outcomes,
    probit_log_probs,
)
from bnncore.likelihoods.prediction import sum_by_row
from bnncore.maths.special import LOG_2PI, log_sigmoid, log_softmax
from bnncore.typing import Array


class Likelihood(ABC):
    """The Gauss-Newton matrix is the stored curvature divided by `noise_scale`."""

    name: ClassVar[str]

    @abstractmethod
    def check_targets(self, call: Call, name: str, targets: Array, shape: tuple[int, ...]) -> Array:
        """Check the targets, and give them the outputs' shape."""

    @abstractmethod
    def hessian(self, outputs: Array, weight: Array | None) -> OutputHessian:
        """The Hessian in the outputs, times `noise_scale`."""

    @abstractmethod
    def totals(self, outputs: Array, targets: Array, weight: Array | None) -> Array:
        """Three sums that add over batches. The first counts the observations."""

    @abstractmethod
    def log_likelihood(self, totals: Array, normalized: bool) -> Array:
        """The log-likelihood of all the data, with or without its normaliser."""

    def centred_classes(self, shape: tuple[int, ...]) -> int | None:
        """For outputs of this shape, the number of logits that predictions centre together."""
        return None

    def noise_scale(self, like: Array) -> Array:
        """The common factor of the noise, which can change without reading the data again."""
        ops = backend_of(like)
        return ops.from_host(1.0, like.dtype, ops.device(like))


def _by_row(x: Array, weight: Array | None) -> Array:
    xp = backend_of(x).xp
    return xp.sum(x if weight is None else weight * sum_by_row(x))


@record(noise_variance="...")
class Gaussian(Likelihood):
    """Gaussian noise, shared or by output. A row's weight divides its noise variance.

    The totals are the count, and the sums of ``p r^2`` and ``log p`` for the precisions ``p``
    relative to `noise_scale`.
    """

    name: ClassVar[str] = "regression"
    noise_variance: Array

    def noise_scale(self, like: Array) -> Array:
        return backend_of(like).xp.mean(self.noise_variance)

    def precision(self, outputs: Array, weight: Array | None) -> Array:
        """Each observation's precision, relative to `noise_scale`."""
        xp = backend_of(outputs).xp
        precision = xp.ones_like(outputs) * (self.noise_scale(outputs) / self.noise_variance)
        if weight is None:
            return precision
        return precision * xp.reshape(weight, (outputs.shape[0], *[1] * (outputs.ndim - 1)))

    def check_outputs(self, count: int) -> None:
        """Refuse a noise by output for another number of outputs."""
        if self.noise_variance.ndim and tuple(self.noise_variance.shape) != (count,):
            raise ShapeError(
                f"noise_variance has shape {tuple(self.noise_variance.shape)}, but must be one "
                f"number or one for each of the {count} outputs. For a noise that differs "
                "by row, use sample_weight."
            )

    def check_targets(self, call: Call, name: str, targets: Array, shape: tuple[int, ...]) -> Array:
        self.check_outputs(shape[-1])
        return same_shape(call.xp, name, call.finite(name, targets), "the outputs", shape)

    def hessian(self, outputs: Array, weight: Array | None) -> OutputHessian:
        if self.noise_variance.ndim == 0:
            return OutputHessian(weight=weight)
        return OutputHessian(
            backend_of(outputs).xp.sqrt(self.precision(outputs, None)), None, weight
        )

    def totals(self, outputs: Array, targets: Array, weight: Array | None) -> Array:
        xp, precision = backend_of(outputs).xp, self.precision(outputs, weight)
        seen = precision != 0  # a row of weight 0 is no observation
        terms = (
            xp.astype(seen, outputs.dtype),
            precision * (targets - outputs) ** 2,
            xp.log(xp.where(seen, precision, xp.ones_like(precision))),
        )
        return xp.stack([xp.sum(term) for term in terms])

    def log_likelihood(self, totals: Array, normalized: bool) -> Array:
        scale = self.noise_scale(totals)
        fit = -0.5 * totals[1] / scale
        if not normalized:
            return fit
        return fit + 0.5 * (totals[2] - totals[0] * (LOG_2PI + backend_of(totals).xp.log(scale)))


class Classes(Likelihood):
    """The outputs are logits. A row's weight counts it that many times.

    The totals are the count, the negative log-likelihood and 0.
    """

    binary: ClassVar[bool]

    def check_targets(self, call: Call, name: str, targets: Array, shape: tuple[int, ...]) -> Array:
        return indicators(call, name, targets, shape, self.binary)

    def totals(self, outputs: Array, targets: Array, weight: Array | None) -> Array:
        xp = backend_of(outputs).xp
        logs = expected_log(outcomes(targets, self.binary), outcome_log_probs(outputs, self.binary))
        count = _by_row(xp.ones_like(logs), weight)
        return xp.stack([count, -_by_row(logs, weight), xp.zeros_like(count)])

    def log_likelihood(self, totals: Array, normalized: bool) -> Array:
        return -totals[1]

    def log_probs(self, mean: Array, variance: Array) -> Array:
        """Log-probabilities for Gaussian logits. See `centred_classes` for the `variance`."""
        if self.centred_classes(mean.shape):
            return backend_of(mean).fused(centred_probit_log_probs, mean, variance)
        return probit_log_probs(mean, variance, self.binary)


@record(static=("link",))
class Categorical(Classes):
    """One class of several, by softmax.

    Parameters
    ----------
    link
        How the logits' means and variances become probabilities. ``"centred_probit"`` first
        subtracts the logits' mean, which softmax ignores. ``"probit"`` takes them as they are.
    """

    name: ClassVar[str] = "classification"
    binary: ClassVar[bool] = False
    link: str = "centred_probit"

    def __post_init__(self) -> None:
        check_option("link", self.link, ("centred_probit", "probit"))

    def centred_classes(self, shape: tuple[int, ...]) -> int | None:
        return None if self.link == "probit" else shape[-1]

    def hessian(self, outputs: Array, weight: Array | None) -> OutputHessian:
        root = backend_of(outputs).xp.exp(0.5 * log_softmax(outputs))
        return OutputHessian(root, root * root, weight)


@record()
class Bernoulli(Classes):
    """One logit for each independent label."""

    name: ClassVar[str] = "binary"
    binary: ClassVar[bool] = True

    def hessian(self, outputs: Array, weight: Array | None) -> OutputHessian:
        root = backend_of(outputs).xp.exp(0.5 * (log_sigmoid(outputs) + log_sigmoid(-outputs)))
        return OutputHessian(root, None, weight)


LIKELIHOODS = (Gaussian.name, Categorical.name, Bernoulli.name)


def make_likelihood(call: Call, given: str | Likelihood, noise: Array) -> Likelihood:
    """The likelihood of that name, or that object. Only regression has a noise other than 1."""
    xp = call.xp
    name = (
        given.name
        if isinstance(given, Likelihood)
        else check_option("likelihood", given, LIKELIHOODS)
    )
    if given != Gaussian.name:
        unit = xp.all(noise == 1)
        if call.reads(unit) and not bool(unit):
            other = "a Gaussian that has its own" if name == Gaussian.name else f'"{name}"'
            raise InvalidValueError(f'noise_variance is for "regression", not for {other}.')
    if isinstance(given, Gaussian):
        _, (noise,) = accept(noise_variance=given.noise_variance, like=noise)
    if name == Gaussian.name:
        # The product copies, so that the caller may go on to change their array.
        noise = call.positive("noise_variance", noise) * 1
        return Gaussian(xp.reshape(noise, ()) if tuple(noise.shape) == (1,) else noise)
    if isinstance(given, Likelihood):
        return given
    return Bernoulli() if name == Bernoulli.name else Categorical()
