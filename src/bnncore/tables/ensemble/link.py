"""From the outputs of a table's network to those that a likelihood takes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple, Self, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.pickles import stored
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.jacobians.root import Root
from bnncore.likelihoods import Categorical
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.linalg import transpose
from bnncore.predictions.base import Prediction
from bnncore.typing import A, Array, HostArray


@stored
class Positive(NamedTuple):
    """The logarithm of ``(unit (floor + softplus(x)))^power``, which extrapolates gently."""

    floor: float
    unit: float = 1.0
    power: float = 1.0

    def at(self, x: A) -> tuple[A, Callable[[], A]]:
        """That logarithm, and a function that computes its slope."""
        ops = backend_of(x)
        soft = ops.softplus(x)
        value = soft + self.floor
        logarithm = self.power * ops.xp.log(self.unit * value)
        return logarithm, lambda: -self.power * ops.xp.expm1(-soft) / value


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

    @property
    def _scalar(self) -> ScalarLikelihood:
        """The likelihood, where it is not one of classes."""
        return cast("ScalarLikelihood", self.likelihood)

    def standardised(self, y: HostArray) -> tuple["Link", HostArray]:
        """The link of the standardised targets, and those targets."""
        if self.likelihood.takes_logits:  # with indicators, a step takes no lookup
            return self, (y[:, None] == numpy().arange(self.width)).astype(float)
        y = (y - self.centre) / self.unit
        own = self._scalar._in_units(self.centre, self.unit, y)
        return replace(self, likelihood=own, centre=0.0, unit=1.0), y

    def _linked(self, outputs: A, log_exposure: A | None) -> tuple[list[A], list[Callable[[], A]]]:
        """The likelihood's outputs for the standardised targets, and their slopes."""
        xp, columns = backend_of(outputs).xp, (outputs[..., k] for k in range(self.width))
        pairs = [
            (x, partial(xp.ones_like, x)) if own is None else Positive(*own).at(x)
            for x, own in zip(columns, self.outputs, strict=True)
        ]
        values, slopes = map(list, zip(*pairs, strict=True))
        if log_exposure is not None:
            values[0] = values[0] + log_exposure
        return values, slopes

    def _at(self, outputs: Array, targets: Array) -> tuple[Array, Array, Array]:
        """The likelihood's outputs, their slopes, and the targets in the shape that it takes."""
        y, exposure = (targets[..., 0], targets[..., 1]) if self.is_exposed else (targets, None)
        values, slopes = self._linked(outputs, exposure)
        y = y[..., None] if self.width == 1 else y
        return _stacked(values), _stacked([slope() for slope in slopes]), y

    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A:
        return targets  # the estimator has checked them in their own units

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return self.log_prob_and_gradient(outputs, targets)[0]

    def gradient(self, outputs: Array, targets: Array) -> Array:
        return self.log_prob_and_gradient(outputs, targets)[1]

    def log_prob_and_gradient(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        if (own := self._scalar).takes_logits:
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
        return cast("A", self._scalar.target_mean(outputs, 0 * outputs[:1, :1, :, None]))

    def mixture(self, outputs: A) -> Prediction[A]:
        """The equal mixture over the `restored` outputs. Its `mean` is that of a real target."""
        if self.likelihood.takes_logits:
            return Prediction.from_draws(outputs, likelihood=self.likelihood, check=False)
        return self._scalar._mixture_of_targets(outputs, self.means(outputs))
