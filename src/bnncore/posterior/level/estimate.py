"""From a sample of training rows, on one worker or several, to the error on unseen rows."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from bnncore.backend import backend_of
from bnncore.backend.pickles import stored
from bnncore.backend.registry import numpy
from bnncore.errors import NoOptimumError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import DirectJacobian
from bnncore.maths.layout import layer_spans, spans_of
from bnncore.posterior.level import classes, regression
from bnncore.posterior.level.sample import KnownJacobians, Piece, Rows, Sample
from bnncore.posterior.level.tangents import Tangents, Weights
from bnncore.posterior.run import Run
from bnncore.posterior.summary import Summary
from bnncore.typing import Array, HostArray

T = TypeVar("T")


class Team:
    """The workers that hold the rows. This one is alone."""

    rank = 0

    def run(self, action: Callable[[], T]) -> T:
        """Run an action on every worker. If it fails on one, it fails on all."""
        return action()

    def gather(self, action: Callable[[], T]) -> list[T]:
        """`run`, which gives each worker the results of all."""
        return [action()]


ALONE = Team()


@stored
class Estimate(NamedTuple):
    """What the kernel of so many `rows` and `layers` says of unseen rows.

    A regression's outputs have this squared `error` there, beside the `training` one. The kernel's
    own posterior has that share of it as `noise`, under this multiple of the `prior`. A
    classifier's logits are too large by the factor `softening`.
    """

    rows: int
    layers: int
    training: tuple[float, ...] = ()
    error: tuple[float, ...] = ()
    noise: float = 1.0
    prior: float = 1.0
    softening: float = 1.0


class _Observed(NamedTuple):
    """All workers' `rows`, and what this one has `kept` of its own, which `start` there."""

    rows: Any
    tangents: Tangents
    kept: list[Any]
    start: int


def _joined(parts: Sequence[Any]) -> Any:
    return type(parts[0])(*map(numpy().concatenate, zip(*parts, strict=True)))


@dataclass
class Estimator:
    """A worker's `sample`, and the `weights` of the kernel's layers: the `whole` model, or less.

    A row's pass `costs` so many numbers. Without `by_output`, all outputs share one error.
    """

    sample: "LevelSample"
    weights: Mapping[str, Weights]
    whole: bool
    cost: int = 0
    by_output: bool = True
    team: Team = ALONE

    def __post_init__(self) -> None:
        own = self.sample.count, self.sample.widths, self.by_output, self.whole
        counts, widths, by_output, whole = zip(*self.team.gather(lambda: own), strict=True)
        self.count, self.whole = sum(counts), all(whole)
        if self.count == 0:
            raise NoOptimumError(
                "No row has a label and a weight above 0, so there is nothing to choose the prior "
                "by. Pass prior_precision=."
            )
        widths_seen = set[int]().union(*widths)
        self.by_output = all(by_output) and len(widths_seen) == 1
        self.outputs = widths_seen.pop() if self.by_output else 1
        # Beyond these, the outputs' errors are interpolated.
        spread = numpy().linspace(0, self.outputs - 1, min(self.outputs, regression.MOST_OUTPUTS))
        self.channels = spread.round().astype(int)
        self.repeats = 1.0  # how often a regression's row recurs, once `estimate` has counted

    @property
    def is_regression(self) -> bool:
        return self.sample.likelihood._level == "noise"

    def pieces(self, limit: float, hard: float) -> Iterator[Piece]:
        """This worker's share of about `limit` rows."""
        return self.sample.drawn(math.ceil(limit * self.sample.count / self.count), hard)

    def observe(self, rows: Rows) -> tuple[Any, ...]:
        """What the estimate needs of some rows, with the directions of their Jacobians last."""
        if not self.is_regression:
            return classes.by_margins(rows, self.sample.likelihood.is_separable)
        if not self.by_output:
            n, _, c = rows.outputs.shape
            outputs, targets = (x.reshape(n, -1, 1) for x in rows[:2])
            rows = Rows(outputs, targets, rows.weight.repeat(c, axis=1), *rows[3:])
        return regression.observe(rows, self.channels)

    def _observed(
        self, observe: Callable[[Rows], tuple[Any, ...]], limit: float, hard: float = 0.0
    ) -> _Observed:
        """Take the Jacobians of all workers' rows. What `observe` gives first is shared."""
        kept, weights = list[Any](), self.weights
        if not self.is_regression:  # training moves all weights alike, and logits have no units
            weights = {k: Weights(own.flat, 1.0, numpy().ones(1)) for k, own in weights.items()}
        size = math.ceil(min(limit, self.count)) * (len(self.channels) if self.is_regression else 2)

        def own() -> tuple[Any, Tangents] | None:
            found, parts = [], []
            for source, rows in self.pieces(limit, hard) if self.sample.count else ():
                shared, *private, directions = observe(rows)
                found.append(shared)
                kept.extend(private)
                jacobians = source.along(rows.outputs, directions, None)
                parts += [Tangents.of(some, weights, size) for some in jacobians]
            return (_joined(found), Tangents.joined(parts)) if found else None

        every = self.team.gather(own)
        start = sum(len(part[0][0]) for part in every[: self.team.rank] if part)
        rows, tangents = zip(*filter(None, every), strict=True)
        return _Observed(_joined(rows), Tangents.joined(tangents), kept, start)

    def estimate(self) -> Estimate:
        """The same on every worker. A costly model gets fewer rows."""
        limit = min(self.sample.limit, max(2**27 / (self.cost or 1), self.count / 8, 400))
        limit = min(self.team.gather(lambda: limit))
        found = self._regression(limit) if self.is_regression else self._classes(limit)
        return self.team.gather(lambda: found)[0]

    def _regression(self, limit: float) -> Estimate:
        limit *= len(self.channels) ** (-1 / 3)  # each output has a kernel of its own
        rows, tangents, *_ = self._observed(self.observe, limit)
        rows, self.repeats = rows.merged(tangents.marks())
        np, rows, pairs = numpy(), rows.relative(), enumerate(self.channels)
        error, noise, prior = np.transpose(
            [regression.estimate(rows, tangents, *pair, math.ceil(limit / 2)) for pair in pairs]
        )
        errors = regression.for_all_outputs(rows, self.channels, error)
        if not errors.all():
            raise NoOptimumError(
                "All outputs and targets are 0, so they show no noise. Pass noise_variance=."
            )
        training = np.average(rows.squares, axis=0, weights=rows.copies)
        sizes = len(rows.copies), len(tangents.layers)
        share = float(np.mean(noise[error > 0] / error[error > 0])) if error.any() else 1.0
        figures = tuple(training.tolist()), tuple(errors.tolist())
        return Estimate(*sizes, *figures, share, float(np.exp(np.log(prior).mean())))

    def _classes(self, limit: float) -> Estimate:
        rows, tangents, kept, start = self._observed(self.observe, 0.75 * limit, hard=2 / 3)
        fall, layers, by_ridge = classes.falls(rows, tangents), len(tangents.layers), None
        del tangents
        # One layer learns no features, so its own margins are the better guide.
        if layers > 1 and not any(self.team.gather(lambda: self.sample.has_positions)):
            labels = partial(classes.by_labels, binary=self.sample.likelihood.is_separable)
            by_ridge = classes.by_ridge_regression(*self._observed(labels, limit / 2)[:2])
        fall = (1.0 if by_ridge is None else classes.STEP_WITH_RIDGE) * fall[start:, None, None]

        def own_tally() -> HostArray:
            pairs = zip(kept, spans_of(len(own.weight) for own in kept), strict=True)
            return sum(classes.tally(own, own.logits - fall[k] * own.shift) for own, k in pairs)

        softening = classes.softening(sum(self.team.gather(own_tally)), by_ridge, self.whole)
        return Estimate(len(rows.slope), layers, softening=softening)


class LevelSample(Sample):
    """A sample that knows the weights of its rows' layers."""

    @abstractmethod
    def own_weights(self) -> Mapping[str, Weights]:
        """Those of the posterior's layers."""

    @abstractmethod
    def estimate(self, team: Team) -> tuple[Estimator, Estimate]: ...


class ArraySample(LevelSample):
    """Rows that come with their Jacobians in the layers of a `summary`, at these flat `weights`."""

    def __init__(self, summary: Summary, weights: Array) -> None:
        super().__init__(summary.likelihood)
        flat = backend_of(weights).to_host(weights)
        self._flat = {name: flat[span] for name, span in layer_spans(summary.layers).items()}
        self._weights: dict[str, Weights] = {}

    def hold(self, run: Run) -> KnownJacobians:
        def weights(name: str, own: Jacobian) -> Weights:
            outputs = own.weight_shape and own.weight_shape[0]
            return Weights.of(self._flat[name], outputs, isinstance(own, DirectJacobian))

        jacobians = run.jacobians()
        self._weights = self._weights or {k: weights(k, own) for k, own in jacobians.items()}
        return KnownJacobians(jacobians)

    def own_weights(self) -> Mapping[str, Weights]:
        return self._weights

    def estimate(self, team: Team) -> tuple[Estimator, Estimate]:
        # The Jacobians may be those of only some layers.
        estimator = Estimator(self, self.own_weights(), whole=False, team=team)
        return estimator, estimator.estimate()
