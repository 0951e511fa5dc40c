"""What a network's outputs mean, for each kind of target in a table."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Self

from bnncore.arrays.inputs import Call, accept
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.categorical import Categorical
from bnncore.likelihoods.classes import label_residuals
from bnncore.likelihoods.heteroscedastic import Heteroscedastic
from bnncore.likelihoods.mixture import MixturePrediction
from bnncore.likelihoods.poisson import Poisson
from bnncore.likelihoods.prediction import Prediction
from bnncore.likelihoods.roots import DiagonalRoot, SoftmaxRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.linalg import transpose
from bnncore.maths.special import log_softmax
from bnncore.models.ensemble.student import ScaledStudentT
from bnncore.models.tables.scaling import Scaling
from bnncore.typing import A, Array, HostArray

# In units of the targets' spread. Below it, data with no noise would make the steps too short.
_LEAST_NOISE = 1e-3
_LEAST_RATE = 1e-12
_AMPLE_ROWS, _LEAST_ROOM = 20, 1 / 16


def resolution_of(y: HostArray, weight: HostArray) -> float:
    """The spacing of the values that a target takes: 1 for grades, and tiny if none is repeated.

    It is the lower quartile of the gaps. A gap counts as often as the rarer of its two ends occurs,
    so a few stray values between the grades do not change it.
    """
    host = numpy()
    values, inverse = host.unique(y, return_inverse=True)
    counts = host.bincount(inverse, weight)
    if len(values) < 2:
        return 0.0
    weights = host.minimum(counts[1:], counts[:-1])
    return float(host.quantile(host.diff(values), 0.25, weights=weights, method="inverted_cdf"))


def _log_positive(x: A, floor: float) -> tuple[A, A]:
    """``log(floor + softplus(x))`` and its slope. Unlike ``exp``, softplus extrapolates gently."""
    ops = backend_of(x)
    soft = ops.softplus(x)
    value = soft + floor
    return ops.xp.log(value), -ops.xp.expm1(-soft) / value


def _with_moments_of(means: A, likelihood: ScalarLikelihood, draws: A) -> Prediction[A]:
    """The mixture over the `draws`, whose mean and variance are those of the targets' `means`."""
    call, _ = accept(like=draws)
    mixture = likelihood.predict_from_draws(call, draws, None)
    return replace(mixture, mean=call.xp.mean(means, axis=0), variance=call.xp.var(means, axis=0))


class Head(Likelihood):
    """A likelihood of targets that have been brought to a standard size, and the way back."""

    stall_advice: ClassVar[str] = 'Try method="laplace".'

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of the network's outputs."""

    @property
    def varying(self) -> int:
        """How many of the first outputs depend on the inputs."""
        return self.width

    def room(self, rows_per_input: float) -> float:
        """The share of its full freedom that the prior leaves. Few rows cannot tame it all."""
        return min(max(rows_per_input / _AMPLE_ROWS, _LEAST_ROOM), 1.0)

    @abstractmethod
    def log_prob_and_gradient(self, outputs: Array, targets: Array) -> tuple[Array, Array]: ...

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return self.log_prob_and_gradient(outputs, targets)[0]

    def gradient(self, outputs: Array, targets: Array) -> Array:
        return self.log_prob_and_gradient(outputs, targets)[1]

    def identified(self, outputs: A) -> A:
        """The outputs, less whatever the likelihood cannot see."""
        return outputs

    @abstractmethod
    def standardised(self, y: HostArray) -> HostArray:
        """The targets as `log_prob` takes them."""

    @abstractmethod
    def mixture(self, draws: A) -> Prediction[A]:
        """The prediction in the targets' own units, from draws ``(s, n, width)`` of the outputs."""


@record()
class RealHead(Head):
    """A location and a scale, which never falls below the `floor`.

    The targets are ``centre + unit * y``. The noise is Student's if it is `robust`, and else
    Gaussian. If it is `constant`, its scale does not depend on the inputs.
    """

    name: ClassVar[str] = "real"
    stall_advice: ClassVar[str] = (
        "The targets may have next to no noise somewhere: give them a larger resolution."
    )
    centre: float
    unit: float
    floor: float
    robust: bool = False
    constant: bool = False

    @classmethod
    def of(
        cls,
        y: HostArray,
        weight: HostArray,
        resolution: float | None,
        *,
        robust: bool = False,
        constant: bool = False,
    ) -> Self:
        """The head for these targets, whose resolution is found from them if it is None."""
        scaling = Scaling.of(y, y)
        centre, unit = float(scaling.y_mean[0]), float(scaling.y_scale[0])
        low, median, high = numpy().quantile(y, [0.1, 0.5, 0.9]).tolist()
        if robust and high - low > _LEAST_NOISE**2 * abs(median):
            centre, unit = median, (high - low) / 2.563  # outliers would inflate the deviation
        # At this floor a Gaussian's peak is 1 / resolution, so no value gets more than certainty.
        step = resolution_of(y, weight) if resolution is None else resolution
        floor = max(step / unit / math.sqrt(math.tau), _LEAST_NOISE)
        return cls(centre, unit, floor, robust, constant)

    @property
    def width(self) -> int:
        return 2

    @property
    def varying(self) -> int:
        return 1 if self.constant else 2

    @property
    def _family(self) -> Heteroscedastic | ScaledStudentT:
        return ScaledStudentT() if self.robust else Heteroscedastic()

    def _linked(self, outputs: A) -> tuple[A, A]:
        """The locations and log scales, and their slopes in the outputs."""
        xp, (log_scale, slope) = backend_of(outputs).xp, _log_positive(outputs[..., 1], self.floor)
        pairs = (outputs[..., 0], log_scale), (xp.ones_like(slope), slope)
        values, slopes = (transpose(xp.stack(pair, axis=-2)) for pair in pairs)
        return values, slopes

    def standardised(self, y: HostArray) -> HostArray:
        return (y - self.centre) / self.unit

    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A:
        return self._family.check_targets(call, name, targets, shape)

    def log_prob_and_gradient(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        family, (values, slopes) = self._family, self._linked(outputs)
        logs = family.target_log_prob(values, None, targets)
        return logs, slopes * family.gradient(values, targets)

    def fisher_root(self, outputs: Array, targets: Array) -> DiagonalRoot:
        values, slopes = self._linked(outputs)
        return self._family.fisher_root(values, targets).map(lambda root: root * slopes)

    def mixture(self, draws: A) -> Prediction[A]:
        xp, means = backend_of(draws).xp, self.centre + self.unit * draws[..., 0]
        log_scales = _log_positive(draws[..., 1], self.floor)[0] + math.log(self.unit)
        if not self.robust:
            return MixturePrediction.of(means, xp.zeros_like(means), xp.exp(2 * log_scales))
        return _with_moments_of(means, ScaledStudentT(), xp.stack([means, log_scales], axis=-1))


@record()
class CountHead(Head):
    """A Poisson rate, in units of the counts' typical size."""

    name: ClassVar[str] = "poisson"
    unit: float

    @classmethod
    def of(cls, y: HostArray) -> Self:
        """The head for these counts."""
        return cls(max(math.sqrt(float((y * y).mean())), 1 / len(y)))

    @property
    def width(self) -> int:
        return 1

    def _linked(self, outputs: A) -> tuple[A, A]:
        log_rate, slope = _log_positive(outputs, _LEAST_RATE)
        return log_rate + math.log(self.unit), slope

    def standardised(self, y: HostArray) -> HostArray:
        return y

    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A:
        return Poisson().check_targets(call, name, targets, shape)

    def log_prob_and_gradient(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        log_rate, slope = self._linked(outputs)
        return Poisson().log_prob(log_rate, targets), slope * Poisson().gradient(log_rate, targets)

    def fisher_root(self, outputs: Array, targets: Array) -> DiagonalRoot:
        log_rate, slope = self._linked(outputs)
        return Poisson().fisher_root(log_rate, targets).map(lambda root: root * slope)

    def mixture(self, draws: A) -> Prediction[A]:
        log_rates = self._linked(draws[..., 0])[0]
        return _with_moments_of(backend_of(draws).xp.exp(log_rates), Poisson(), log_rates)


@record()
class ClassHead(Head):
    """A logit for each class. The targets are indicators, with which a step takes no lookup."""

    name: ClassVar[str] = "classification"
    classes: int

    @property
    def width(self) -> int:
        return self.classes

    def room(self, rows_per_input: float) -> float:
        return 1.0  # a wild logit is still a probability, and averages out

    def identified(self, outputs: A) -> A:
        return outputs - backend_of(outputs).xp.mean(outputs, axis=-1, keepdims=True)

    def standardised(self, y: HostArray) -> HostArray:
        return (y[:, None] == numpy().arange(self.classes)).astype(float)

    def log_prob_and_gradient(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        xp, logs = backend_of(outputs).xp, log_softmax(outputs)
        return xp.sum(targets * logs, axis=-1), label_residuals(targets, xp.exp(logs))

    def fisher_root(self, outputs: Array, targets: Array) -> SoftmaxRoot:
        return Categorical().fisher_root(outputs, targets)

    def mixture(self, draws: A) -> Prediction[A]:
        return Categorical().predict_from_draws(accept(like=draws)[0], draws, None)
