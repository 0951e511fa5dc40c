"""From a sample of training rows, on one worker or several, to the error on unseen rows."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.errors import NoOptimumError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import DirectJacobian
from bnncore.operators.layout import layer_spans
from bnncore.posterior.level import classes, regression
from bnncore.posterior.level.sample import KnownJacobians, Piece, Rows, Sample
from bnncore.posterior.level.tangents import Tangents, Weights
from bnncore.posterior.run import Run
from bnncore.posterior.summary import Summary
from bnncore.typing import Array, HostArray

T = TypeVar("T")
_BASIS_ROWS = 1000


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


class Estimate(NamedTuple):
    """What the kernel of so many `rows` and `layers` says of unseen rows.

    A regression's outputs have this squared `error` there, beside the `training` one. The kernel's
    own posterior has that share of it as `noise`, under this multiple of the `prior`. A classifier's
    logits are too large by the factor `softening`.
    """

    rows: int
    layers: int
    training: tuple[float, ...] = ()
    error: tuple[float, ...] = ()
    noise: float = 1.0
    prior: float = 1.0
    softening: float = 1.0


def _joined(parts: Sequence[Any]) -> Any:
    return type(parts[0])(*map(numpy().concatenate, zip(*parts, strict=True)))


@dataclass
class Estimator:
    """A worker's `sample`, and the `weights` of the kernel's layers, which may be the `whole` model.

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

    @property
    def is_regression(self) -> bool:
        return self.sample.likelihood._level == "noise"

    def pieces(self, limit: float) -> Iterator[Piece]:
        """This worker's share of about `limit` rows."""
        return self.sample.drawn(math.ceil(limit * self.sample.count / self.count))

    def observe(self, rows: Rows) -> tuple[Any, ...]:
        """What the estimate needs of some rows, with the directions of their Jacobians last."""
        if not self.is_regression:
            return classes.observe(rows, self.sample.likelihood.is_separable)
        if not self.by_output:
            n, _, c = rows.outputs.shape
            outputs, targets = (x.reshape(n, -1, 1) for x in rows[:2])
            rows = Rows(outputs, targets, rows.weight.repeat(c, axis=1), *rows[3:])
        return regression.observe(rows, self.channels)

    def _tangents(self, limit: float, kept: list[Any]) -> tuple[Any, Tangents] | None:
        """This worker's rows and their Jacobians. What only it needs of them is `kept`."""
        found, directions = [], len(self.channels) if self.is_regression else 1

        def jacobians(pieces: Iterable[Piece]) -> Iterator[Any]:
            for source, rows in pieces:
                shared, *own, along = self.observe(rows)
                found.append(shared)
                kept.extend(own)
                yield from source.along(rows.outputs, along, None)

        if self.sample.count == 0:
            return None
        size = math.ceil(min(limit, self.count)) * directions
        tangents = Tangents.of(jacobians(self.pieces(limit)), self.weights, size)
        return _joined(found), tangents

    def estimate(self) -> Estimate:
        """The same on every worker. A costly model or many outputs get fewer rows."""
        shrink = len(self.channels) ** (-1 / 3) if self.is_regression else 1
        limit = min(self.sample.limit, max(2**27 / (self.cost or 1), self.count / 8, 400)) * shrink
        limit, kept = min(self.team.gather(lambda: limit)), list[Any]()
        parts = self.team.gather(lambda: self._tangents(limit, kept))
        rows = _joined([part[0] for part in parts if part])
        tangents = Tangents.joined([part[1] for part in parts if part])
        if self.is_regression:
            found = self._regression(
                rows, tangents, math.ceil(min(_BASIS_ROWS * shrink, limit / 2))
            )
        else:
            sizes = [len(part[0].slope) if part else 0 for part in parts]
            found = self._classes(rows, tangents, kept, sizes)
        return self.team.gather(lambda: found)[0]

    def _regression(self, rows: regression.Observed, tangents: Tangents, basis: int) -> Estimate:
        np, rows, pairs = numpy(), rows.relative(), enumerate(self.channels)
        error, noise, prior = np.transpose(
            [regression.estimate(rows, tangents, k, channel, basis) for k, channel in pairs]
        )
        errors = regression.for_all_outputs(rows, self.channels, error)
        if not errors.all():
            raise NoOptimumError(
                "The outputs and the targets are all 0, so they show no noise. Pass noise_variance=."
            )
        training = np.average(rows.squares, axis=0, weights=rows.copies)
        sizes = len(rows.copies), len(tangents.layers)
        share = float(np.mean(noise[error > 0] / error[error > 0])) if error.any() else 1.0
        figures = tuple(training.tolist()), tuple(errors.tolist())
        return Estimate(*sizes, *figures, share, float(np.exp(np.log(prior).mean())))

    def _classes(
        self,
        rows: classes.Margins,
        tangents: Tangents,
        kept: list[classes.Labels],
        sizes: list[int],
    ) -> Estimate:
        np, fall = numpy(), classes.falls(rows, tangents)
        start = sum(sizes[: self.team.rank])

        def own_losses() -> tuple[HostArray, bool]:
            ends = start + np.cumsum([0, *(len(own.weight) for own in kept)])
            spans = list(map(slice, ends[:-1], ends[1:]))
            pairs = list(zip(kept, spans, strict=True))
            sums = sum(classes.losses(own, rows.copies[k], fall[k]) for own, k in pairs)
            return sums, all(own.weight.shape[1] == 1 for own in kept)

        sums, single = zip(*self.team.gather(own_losses), strict=True)
        # With fewer layers, rows or labels than the network has learnt by, falls are too short.
        may_sharpen = self.whole and all(single) and len(fall) == self.count
        softening = classes.softening(sum(sums), may_sharpen)
        return Estimate(len(fall), len(tangents.layers), softening=softening)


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
