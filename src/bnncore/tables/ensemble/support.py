"""The likelihood that suits a regression's targets, and its link."""

import math
from dataclasses import replace
from typing import NamedTuple

from bnncore.backend.inputs import accept
from bnncore.backend.memory import chunks
from bnncore.backend.registry import numpy
from bnncore.likelihoods import Bounded, Gamma, Heteroscedastic, NegativeBinomial, Poisson, TwoPart
from bnncore.likelihoods.scalar import ScalarLikelihood
from bnncore.maths.special import normal_cdf
from bnncore.tables.ensemble.fitted import Ensemble
from bnncore.tables.ensemble.link import Link, Positive
from bnncore.tables.ensemble.student import ScaledStudentT
from bnncore.tables.scaling import Scaling
from bnncore.typing import HostArray

COUNTS, AMOUNTS = ("poisson", "negative_binomial"), ("gamma", "two_part")
CONSTANT_NOISE = "regression"
_UNBOUNDED: dict[str, ScalarLikelihood] = {
    **{own.name: own for own in (Poisson(), NegativeBinomial(), Gamma(), TwoPart())},
    "heteroscedastic": Heteroscedastic(),
    CONSTANT_NOISE: Heteroscedastic(),
    "student_t": ScaledStudentT(),
}
NAMES = *_UNBOUNDED, "bounded"
Bounds = tuple[float | None, float | None]

# In units of the targets' spread. Below it, data with no noise would make the steps too short.
_LEAST_NOISE = 1e-3
_LEAST_MEAN = 1e-12
_SKEWED, _PILE, _UNLIKELY = 1.0, 0.05, 0.05


class Targets(NamedTuple):
    """The distinct `values` of a target, in order, and the `counts` of their rows."""

    values: HostArray
    counts: HostArray

    @classmethod
    def of(cls, y: HostArray, weight: HostArray) -> "Targets":
        values, inverse = numpy().unique(y, return_inverse=True)
        return cls(values, numpy().bincount(inverse, weight))

    def among(self, mask: HostArray) -> "Targets":
        return Targets(self.values[mask], self.counts[mask])

    def mean(self, x: HostArray) -> float:
        return float(numpy().average(x, weights=self.counts))

    def quantile(self, chance: float) -> float:
        given = {"weights": self.counts, "method": "inverted_cdf"}
        return float(numpy().quantile(self.values, chance, **given))

    def moments(self) -> tuple[float, float, float]:
        """The mean, the deviation and the skewness."""
        size = float(abs(self.values).max()) or 1.0  # powers of the raw values could overflow
        centred = self.values / size - (mean := self.mean(self.values / size))
        deviation = math.sqrt(self.mean(centred**2))
        return size * mean, size * deviation, self.mean((centred / (deviation or 1)) ** 3)

    def resolution(self) -> float:
        """The spacing of the values: 1 for grades, and tiny if none is repeated.

        It is the lower quartile of the gaps. A gap counts as often as the rarer of its two ends
        occurs, so a few stray values between the grades do not change it.
        """
        if len(self.values) < 2:
            return 0.0
        rarer = numpy().minimum(self.counts[1:], self.counts[:-1])
        return Targets(numpy().diff(self.values), rarer).quantile(0.25)

    def is_pile(self, end: int) -> bool:
        """Whether many rows share the value at that `end`, as they do at a limit."""
        return bool(self.counts[end] >= max(3, _PILE * self.counts.sum()))

    def bounds(self) -> Bounds:
        """0, 1 and 100 where the values come near them, and else an end that many rows share."""
        (least, most), deviation = self.values[[0, -1]].tolist(), self.moments()[1]
        low = 0.0 if 0 <= least < deviation else least if self.is_pile(0) else None
        for top in 1.0, 100.0:
            is_near = top - most <= deviation / 2 and top - self.quantile(0.9) <= 2 * deviation
            if least >= 0 and most <= top and is_near:
                return 0.0, top
        return low, most if self.is_pile(-1) else None

    def are_counts(self) -> bool:
        """Whether they are whole numbers from 0 or 1 up, and not amounts that were rounded."""
        values, positive = self.values, self.among(self.values > 0)
        if not (0 <= values[0] <= 1 and (values == values.round()).all()):
            return False
        zeros, small = (
            self.counts[0] * (values[0] == 0),
            positive.counts[positive.values <= 3].sum(),
        )
        return bool(positive.quantile(0.5) <= 10 or zeros <= 10 * small)


def suitable(y: HostArray, weight: HostArray) -> str:
    """The name of the likelihood whose support is that of the targets."""
    own = Targets.of(y, weight)
    if len(own.values) < 2:
        return "heteroscedastic"
    (low, high), (mean, deviation, skewness), least = own.bounds(), own.moments(), own.values[0]
    is_share = least >= 0 and high in (1, 100)
    # Grades have less spread than Poisson counts have, unless they are mostly 0.
    # Without a top grade, the variance may fall short by three of its standard errors.
    shortfall = 3 * math.sqrt(2 / own.counts.sum()) if high is None else 0
    is_spread = deviation**2 >= (1 - shortfall) * mean
    if not is_share and own.are_counts() and (is_spread or skewness > _SKEWED):
        return "negative_binomial"
    if not is_share and least == 0 and own.is_pile(0) and (high is None or skewness > _SKEWED):
        return "two_part"
    if least >= 0 and high is None and skewness > _SKEWED:
        return "gamma" if least > 0 else "two_part"
    return "heteroscedastic" if low is None and high is None else "bounded"


def _is_inside_by_chance(model: Ensemble, x: HostArray, y: HostArray, weight: HostArray) -> bool:
    """Whether the targets could well lie inside a bounded `model`'s bounds if it had none.

    Without a pile at an end, the fit is all but that of the unclipped Gaussian. The bounds are then
    evident only if that is unlikely to keep every row inside: a posterior predictive check.
    """
    targets, (low, high) = Targets.of(y, weight), model.head._scalar.support
    if targets.is_pile(0) or targets.is_pile(-1):
        return False
    chances = numpy().ones(model.count)  # under each draw
    for rows in chunks(len(y), model.count, 2**17):
        outputs = model.head.restored(model.outputs(x[rows]), None)
        mean, deviation = outputs[..., 0], numpy().exp(outputs[..., 1])
        inside = normal_cdf((high - mean) / deviation) - normal_cdf((low - mean) / deviation)
        chances *= (inside ** weight[rows]).prod(axis=1)
        if chances.mean() < _UNLIKELY:
            return False
    return True


def without_chance_bounds(
    model: Ensemble, x: HostArray, y: HostArray, weight: HostArray
) -> Ensemble:
    """A bounded `model`, which loses its bounds unless the rows make them evident."""
    if not _is_inside_by_chance(model, x, y, weight):
        return model
    return replace(model, head=replace(model.head, likelihood=Heteroscedastic()))


def _real_link(name: str, own: ScalarLikelihood, y: HostArray, step: float) -> Link:
    scaling = Scaling.of(y, y)
    centre, unit = float(scaling.y_mean[0]), float(scaling.y_scale[0])
    low, median, high = numpy().quantile(y, [0.1, 0.5, 0.9]).tolist()
    if name == "student_t" and high - low > _LEAST_NOISE**2 * abs(median):
        centre, unit = median, (high - low) / 2.563  # outliers would inflate the deviation
    outputs = None, Positive(max(step / unit, _LEAST_NOISE))
    return Link(own, outputs, centre, unit, 1 if name == CONSTANT_NOISE else 2)


def link_for(
    name: str,
    y: HostArray,
    weight: HostArray,
    resolution: float | None = None,
    bounds: Bounds | None = None,
    exposure: HostArray | None = None,
) -> Link:
    """The link of that likelihood for these targets, which it checks. What is None is found."""
    targets = Targets.of(y, weight)
    likelihood = Bounded(*(bounds or targets.bounds())) if name == "bounded" else _UNBOUNDED[name]
    likelihood.check_values(accept(like=y, check=True)[0], "y", y)
    if name in AMOUNTS and targets.values[-1] > 0:
        targets = targets.among(targets.values > 0)
    # At this scale a Gaussian's peak is 1 / resolution, so no value has a probability above 1.
    step = (targets.resolution() if resolution is None else resolution) / math.sqrt(math.tau)
    if name not in (*COUNTS, *AMOUNTS):
        return _real_link(name, likelihood, y, step)
    mean, deviation, _ = targets.moments()
    size = math.hypot(mean, deviation) or 1 / len(y)
    if name in COUNTS:
        rate = size / (1 if exposure is None else numpy().average(exposure, weights=weight))
        outputs = Positive(_LEAST_MEAN, float(rate)), Positive(_LEAST_NOISE**2)
        width, is_exposed = likelihood._width, exposure is not None
        return Link(likelihood, outputs[:width], varying=width, is_exposed=is_exposed)
    # The dispersion is the square of the deviation over the mean.
    spread = min(deviation / (mean or 1), 1) or _LEAST_NOISE
    floor = max(min(step / (targets.quantile(0.5) or 1) / spread, 0.5), _LEAST_NOISE)
    amounts = Positive(_LEAST_MEAN), Positive(floor, spread, 2.0), None
    return Link(likelihood, amounts[: likelihood._width], unit=size, varying=likelihood._width)
