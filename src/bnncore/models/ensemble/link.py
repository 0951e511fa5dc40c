"""From the outputs of a table's network to those that a likelihood takes."""

import math
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self, cast

from bnncore.arrays.inputs import Call, accept
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.jacobians.root import Root
from bnncore.likelihoods import Bounded, Categorical, Heteroscedastic
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.mixture import MixturePrediction
from bnncore.likelihoods.prediction import Prediction
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.linalg import transpose
from bnncore.typing import A, Array, HostArray


class Positive(NamedTuple):
    """The logarithm of ``(unit (floor + softplus(x)))^power``, which extrapolates gently."""

    floor: float
    unit: float = 1.0
    power: float = 1.0

    def at(self, x: A) -> tuple[A, A]:
        """That logarithm, and its slope."""
        ops = backend_of(x)
        soft = ops.softplus(x)
        value = soft + self.floor
        slope = -self.power * ops.xp.expm1(-soft) / value
        return self.power * ops.xp.log(self.unit * value), slope


def _stacked(parts: list[A]) -> A:
    """On a last axis that is the slowest in memory, as a network's outputs are."""
    return transpose(backend_of(parts[0]).xp.stack(parts, axis=-2))


@record(static=("outputs",))
class Link(Likelihood):
    """A `likelihood` of the targets ``centre + unit * y``, whose network sees ``y``.

    Each of the `outputs` is `Positive`, or None if it is taken as it is. If the first is positive
    it is a mean, and otherwise a location with a scale after it, or a logit. Only the first few
    are `varying` with the inputs. If it `is_exposed`, a target comes with its log exposure.
    """

    name: ClassVar[str] = "link"
    likelihood: Likelihood
    outputs: tuple[tuple[float, float, float] | None, ...]
    centre: float = 0.0
    unit: float = 1.0
    varying: int = 0
    is_exposed: bool = False

    @classmethod
    def of_classes(cls, count: int) -> Self:
        return cls(Categorical(), (None,) * count, varying=count)

    @property
    def width(self) -> int:
        """The number of the network's outputs."""
        return len(self.outputs)

    def standardised(self, y: HostArray) -> tuple["Link", HostArray]:
        """The link of the standardised targets, and those targets."""
        host, own = numpy(), self.likelihood
        if own.takes_logits:  # with indicators, a step takes no lookup
            return self, (y[:, None] == host.arange(self.width)).astype(float)
        y = (y - self.centre) / self.unit
        if isinstance(own, Bounded):
            low, high = ((bound - self.centre) / self.unit for bound in own._support)
            own = Bounded(low, high) if y.min() <= low or y.max() >= high else Heteroscedastic()
        return replace(self, likelihood=own, centre=0.0, unit=1.0), y

    def _linked(self, outputs: A, log_exposure: A | None) -> tuple[list[A], list[A]]:
        """The likelihood's outputs for the standardised targets, and their slopes."""
        xp, columns = backend_of(outputs).xp, (outputs[..., k] for k in range(self.width))
        pairs = [
            (x, xp.ones_like(x)) if own is None else Positive(*own).at(x)
            for x, own in zip(columns, self.outputs, strict=True)
        ]
        values, slopes = map(list, zip(*pairs, strict=True))
        if log_exposure is not None:
            values[0] = values[0] + log_exposure
        return values, slopes

    def _at(self, outputs: Array, targets: Array) -> tuple[Array, Array, Array]:
        """The likelihood's outputs, their slopes, and the targets in the shape that it takes."""
        y, exposure = (targets[..., 0], targets[..., 1]) if self.is_exposed else (targets, None)
        values, slopes = map(_stacked, self._linked(outputs, exposure))
        return values, slopes, y[..., None] if self.width == 1 else y

    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A:
        return targets  # the estimator has checked them in their own units

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return self.log_prob_and_gradient(outputs, targets)[0]

    def gradient(self, outputs: Array, targets: Array) -> Array:
        return self.log_prob_and_gradient(outputs, targets)[1]

    def log_prob_and_gradient(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        if not isinstance(own := self.likelihood, ScalarLikelihood):
            return cast("tuple[Array, Array]", own.log_prob_and_gradient(outputs, targets))
        values, slopes, y = self._at(outputs, targets)
        logs = own.target_log_prob(values, None, y[..., 0] if self.width == 1 else y)
        return logs, slopes * own.gradient(values, y)

    def fisher_root(self, outputs: Array, targets: Array) -> Array | Root:
        if self.likelihood.takes_logits:
            return self.likelihood.fisher_root(outputs, targets)
        values, slopes, y = self._at(outputs, targets)
        root = self.likelihood.fisher_root(values, y)
        if isinstance(root, DiagonalRoot):
            return DiagonalRoot(root.scale * slopes)
        return root * slopes[..., None]

    def restored(self, draws: A, log_exposure: A | None) -> A:
        """The likelihood's outputs in the targets' own units, from the network's ``(s, n, c)``."""
        if self.likelihood.takes_logits:
            return draws
        values, is_mean = self._linked(draws, log_exposure)[0], self.outputs[0] is not None
        values[not is_mean] = values[not is_mean] + math.log(self.unit)
        if not is_mean:
            values[0] = self.centre + self.unit * values[0]
        return _stacked(values)

    def means(self, outputs: A) -> A:
        """The targets' means ``(s, n)`` at the `restored` outputs."""
        own, known = cast("ScalarLikelihood", self.likelihood), 0 * outputs[:1, :1, :, None]
        return cast("A", own.target_mean(outputs, known))

    def mixture(self, outputs: A) -> Prediction[A]:
        """The equal mixture over the `restored` outputs. Its `mean` is that of a real target."""
        (call, _), own = accept(like=outputs), self.likelihood
        if own.takes_logits:
            return own.predict_from_draws(call, outputs, None)
        xp, means = call.xp, self.means(outputs)
        if isinstance(own, Heteroscedastic):
            return MixturePrediction.of(means, xp.zeros_like(means), xp.exp(2 * outputs[..., 1]))
        mixture = own.predict_from_draws(call, outputs if self.width > 1 else outputs[..., 0], None)
        return replace(mixture, mean=xp.mean(means, axis=0), variance=xp.var(means, axis=0))
