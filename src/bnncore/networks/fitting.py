"""From a tapped model and its batches to a summary."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bnncore.arrays.inputs import accept, check_integer, check_option
from bnncore.arrays.progress import progress_bar
from bnncore.backend import backend_of
from bnncore.curvature.base import Curvature
from bnncore.curvature.full import reserve_full
from bnncore.curvature.lowrank import LowRankCurvature
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import DenseJacobian, join
from bnncore.jacobians.root import OutputHessian
from bnncore.likelihoods.base import Gaussian, Likelihood, make_likelihood
from bnncore.maths.linalg import epsilon
from bnncore.networks.passes import labelled_runs
from bnncore.networks.stream import Stream, split_batch
from bnncore.networks.tap import Tap
from bnncore.posterior.predictive import Jacobians
from bnncore.posterior.prior import read_prior
from bnncore.posterior.summary import COUPLED, Summary, gather
from bnncore.typing import Array

STRUCTURES = ("kron", "diag", *COUPLED)


@dataclass(frozen=True)
class Settings:
    """The arguments of ``fit_laplace`` that are the same in every framework."""

    likelihood: str | Likelihood
    structure: str
    prior_precision: Any
    noise_variance: Any
    rank: int
    output_samples: int | None
    rng: Any
    progress: bool

    def __post_init__(self) -> None:
        check_option("structure", self.structure, STRUCTURES)
        check_integer("rank", self.rank)
        if self.output_samples is not None:
            check_integer("output_samples", self.output_samples)


class _Fit:
    """One fit: its passes over the data, and the likelihood sums of the last of them."""

    def __init__(self, tap: Tap, batches: Stream, settings: Settings, weights: Array) -> None:
        self.tap, self.batches, self.settings, self.rng = tap, batches, settings, settings.rng
        given, noise = settings.likelihood, self._array(settings.noise_variance)
        if isinstance(given, Gaussian):
            given = Gaussian(self._array(given.noise_variance))
        call, (noise,) = accept(noise_variance=noise, like=weights)
        self.likelihood: Likelihood = make_likelihood(call, given, noise)
        self.totals: Array = None
        self.rows: int | None = None

    def _array(self, noise: Any) -> Any:
        if isinstance(noise, int | float):
            return noise
        noise = self.tap.convert(noise, "noise_variance")
        return backend_of(noise).constant(noise)

    def roots(self) -> Iterator[tuple[Jacobians, OutputHessian, bool]]:
        """One pass. The flag marks more outputs of the rows before."""
        samples, totals, rows = self.settings.output_samples, 0.0, 0
        batches = progress_bar(self.batches, "Laplace", self.settings.progress)
        for run, targets, weight in labelled_runs(self.tap, batches, self.likelihood):
            totals = totals + self.likelihood.totals(run.outputs, targets, weight)
            rows, precision = rows + run.rows.stop - run.rows.start, run.linear.epsilon
            stream = None
            if samples is not None:
                self.rng, stream = backend_of(targets).streams(self.rng, 2, targets)
            hessian = self.likelihood.hessian(run.outputs, weight)
            for index, (jacobians, own) in enumerate(run.roots(hessian, samples, stream)):
                yield jacobians, own, index > 0
        if self.rows is not None and (rows != self.rows or self._differ(totals, precision)):
            raise InvalidValueError(
                f"This fit reads the loader twice, but its second pass ({rows} rows) differs from "
                f"the first ({self.rows} rows). Pass a list of batches, or a loader that gives "
                "the same rows each time, in any order."
            )
        self.totals, self.rows = totals, rows

    def _differ(self, totals: Array, precision: float) -> bool:
        """Whether a pass has another misfit than the last, by more than a new order can cause."""
        ops = backend_of(totals)
        count, old, new = (float(ops.to_host(x)) for x in (totals[0], self.totals[1], totals[1]))
        return abs(new - old) > math.sqrt(max(precision, epsilon(totals))) * old + precision * count

    def summed(self) -> tuple[Curvature, ...]:
        """The curvature. It starts again if a layer turns out to have no Kronecker factors."""
        structure, parts = self.settings.structure, self.tap.parts
        structures = [structure]
        if structure not in COUPLED:
            structures = ["diag" if part.kind == "other" else structure for part in parts]
        curvature, unfactored = None, set[str]()
        for jacobians, hessian, again in self.roots():
            for part, own in zip(parts, structures, strict=False):
                if own == "kron" and isinstance(jacobians[part.name], DenseJacobian):
                    unfactored.update(part.parameters)
            if not unfactored:
                curvature = gather(structures, curvature, jacobians, hessian, again)
            elif not self.batches.repeats:
                raise InvalidValueError(
                    f"For some inputs, {sorted(unfactored)} have no Kronecker factors, and the fit "
                    "cannot start again on an iterator. Pass a list of batches or a loader, or use "
                    "another structure."
                )
        if unfactored:
            self.tap.unfactor(sorted(unfactored))
            return self.summed()
        assert curvature is not None
        return curvature

    def product(self, vectors: Array) -> Array:
        total = 0.0
        for jacobians, hessian, _ in self.roots():
            root = join(list(jacobians.values())).scaled(hessian)
            total = total + root.transpose_times(root.times(vectors))
        return total


def _layers(tap: Tap) -> tuple[tuple[str, int], ...]:
    return tuple((part.name, part.size) for part in tap.parts)


def summarize_model(tap: Tap, batches: Iterable[Any], settings: Settings) -> Summary | None:
    """The summary of all the batches, or None if they hold no rows."""
    with tap.evaluating():
        stream = Stream(batches)
        for batch in stream.peek():
            inputs = tap.convert(split_batch(batch)[0], "inputs")
            if tap.count_rows(inputs):
                tap.prepare(inputs)
                break
        else:
            return None
        call, (weights,) = accept(weights=tap.weights())
        read_prior(settings.prior_precision, _layers(tap), weights, True)  # before a long pass
        if settings.structure in ("full", "qr"):
            reserve_full(weights.shape[0], weights)
        fit = _Fit(tap, stream, settings, weights)
        if settings.structure != "lowrank":
            curvature = fit.summed()
        else:
            stream.keep(tap)
            curvature = (
                LowRankCurvature.from_products(
                    fit.product, weights, rank=settings.rank, rng=settings.rng
                ),
            )
    layers = _layers(tap)
    names = [name for name, _ in layers] if len(curvature) == len(layers) else ["the model"]
    for name, block in zip(names, curvature, strict=True):
        rule = "finite (look for infinity in the inputs, or use float64)"
        call.require(
            f"The curvature of {name}", block.witness(), call.xp.isfinite(block.witness()), rule
        )
    return Summary(layers, curvature, fit.likelihood, fit.totals)
