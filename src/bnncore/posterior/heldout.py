"""The variances of labelled rows under many candidate priors, in one pass over the rows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self

from bnncore.backend import backend_of
from bnncore.backend.memory import CHUNK, chunks
from bnncore.backend.registry import numpy
from bnncore.curvature.operator import Operator
from bnncore.errors import ShapeError
from bnncore.factors.base import Factor
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.factored import DirectJacobian
from bnncore.jacobians.joined import by_block
from bnncore.likelihoods.search import ScoredRows, Search
from bnncore.maths.axes import move_axis
from bnncore.maths.linalg import add_up, concat
from bnncore.posterior import prior as priors
from bnncore.posterior.prior import DiagonalPrior
from bnncore.posterior.run import Jacobians, Labelled, Outputs
from bnncore.posterior.slow import SlowWork
from bnncore.posterior.summary import Summary
from bnncore.typing import Array, ArrayLike

# Priors relative to the largest eigenvalue, five per decade. At the top the variance vanishes,
# which is the plain network with no correction.
_DECADES = (*(k / 5 for k in range(-50, 16)), 4, 5, 6, 8, 12, 16)
_MANY_OUTPUTS = 1000
QUICKER_TUNING = (
    "tune() with no batches reads no data. To keep only some of a model's outputs, fit with "
    "output_position= or output_classes=."
)


class Tunable(Protocol):
    """What tuning asks of a posterior."""

    @property
    def mean(self) -> Array: ...
    @property
    def prior_precision(self) -> DiagonalPrior: ...
    @property
    def _deviation(self) -> Array: ...
    @property
    def summary(self) -> Summary: ...
    @property
    def factors(self) -> tuple[Factor, ...]: ...
    def with_prior(
        self,
        prior_precision: DiagonalPrior,
        *,
        noise_variance: ArrayLike | None = None,
        temperature: float = 1.0,
    ) -> Self: ...


def blocks_of(posterior: Tunable, prior: DiagonalPrior) -> list[tuple[Operator, Array, Factor]]:
    """Each block's curvature, its part of `prior`, and its factor."""
    summary = posterior.summary
    operators = [block.operator() for block in summary.curvature]
    own = priors.by_block(prior, summary.layers, summary.curvature)
    return list(zip(operators, own, posterior.factors, strict=True))


class Sweep:
    """A posterior under any multiple of a `prior`, in bases where each of those is diagonal."""

    def __init__(self, posterior: Tunable, prior: DiagonalPrior) -> None:
        noise = posterior.summary.likelihood.curvature_scale(posterior.mean)
        blocks = blocks_of(posterior, prior)
        self._layout = posterior.summary.layout
        self._blocks = [operator._sweep(own, factor, noise) for operator, own, factor in blocks]

    def largest(self) -> float:
        """The curvature's largest eigenvalue, relative to the prior."""
        ops = backend_of(self._blocks[0][0])
        return max(float(ops.to_host(ops.xp.max(values))) for values, _ in self._blocks)

    def variances(
        self, jacobians: Jacobians, multiples: Array, centre: Centre | None = None
    ) -> Array:
        """``(n, c, multiples)``."""
        pairs = zip(self._blocks, by_block(self._layout, jacobians), strict=True)
        return add_up(
            under(x.centred(centre) if centre else x, multiples) for (_, under), x in pairs
        )


@dataclass
class HeldOutSearch(Search):
    """A search on some `batches`, which errors call by their `name`."""

    summary: Summary
    sweep: Sweep
    batches: Iterable[Labelled]
    name: str
    tunes_noise: bool
    slow: SlowWork

    def __post_init__(self) -> None:
        self.totals, self._layout = self.summary.totals, self.summary.layout

    def whole_range(self) -> list[float]:
        largest = self.sweep.largest() or 1.0
        return [min(largest * 10.0**decade, 1e30) for decade in _DECADES]

    def _variances(self, grid: Array, outputs: Outputs) -> Array:
        """``(n, c, candidates)``."""
        return self.sweep.variances(outputs.jacobians, grid, outputs.centre)[:, : outputs.size, :]

    def _both_variances(self, grid: Array, outputs: Outputs) -> Array:
        """`_variances`, which for paired outputs are followed by those without centring."""
        parts = [self._variances(grid, outputs)]
        if self.summary.likelihood.paired_outputs:
            parts.append(self._variances(grid, outputs._replace(centre=None)))
        return concat(parts, axis=-1)

    def _rows(self, batch: Labelled, grid: Array) -> Iterator[ScoredRows]:
        xp, run, parts = backend_of(grid).xp, batch.run, []
        n, size = run.outputs.shape[0], math.prod(run.outputs.shape[1:])

        outputs, targets, weight = batch.flat()
        each = outputs.shape[0] // n  # the number of flat rows that stand for one of the run's

        def pieces(start: int, variance: Array) -> Iterator[ScoredRows]:
            count, k = variance.shape[0] * each, grid.shape[0]
            variance = xp.reshape(variance, (count, *outputs.shape[1:], variance.shape[2]))
            for some in chunks(count, size // each * k, CHUNK // 4):
                rows = slice(start * each + some.start, start * each + some.stop)
                own = move_axis(variance[some, ...], -1, 0)
                yield ScoredRows(
                    own[:k, ...],
                    outputs[rows, ...],
                    targets[rows, ...],
                    None if weight is None else weight[rows],
                    own[k:, ...] if own.shape[0] > k else None,
                )

        for some in run.in_parts(self.summary.likelihood._centred_classes(run.outputs.shape)):
            if some.size < size:  # the rows of such a batch are already few
                parts.append(self._both_variances(grid, some))
                continue
            direct = [type(jacobian) for jacobian in some.jacobians.values()] == [DirectJacobian]
            # Each run of rows makes the variances of all the weights anew for every candidate.
            slices = chunks(n, size * grid.shape[0], max(4 * CHUNK, 2 * sum(self._layout.sizes)))
            if direct and size >= _MANY_OUTPUTS:
                work = f"Scoring {grid.shape[0]} priors on {size:,} outputs per label"
                steps = grid.shape[0] * sum(self._layout.sizes)
                self.slow.expect(n * steps, work)
            for rows in slices:
                yield from pieces(rows.start, self._both_variances(grid, some.rows(rows)))
        if parts:
            yield from pieces(0, concat(parts, axis=1))

    def rows(self, multipliers: list[float]) -> Iterator[ScoredRows]:
        like, empty = self.totals, True
        ops = backend_of(like)
        grid = ops.from_host(numpy().asarray(multipliers), like.dtype, ops.device(like))
        for batch in self.batches:
            count, weight = batch.run.outputs.shape[0], batch.weight
            if count and (weight is None or bool(ops.xp.any(weight > 0))):
                empty = False
                yield from self._rows(batch, grid)
        if empty:
            raise ShapeError(
                f"{self.name} is empty: it gave no rows. An iterator can be read only once."
            )
