"""From a tapped model and its batches to a summary."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bnncore.backend import Array, backend_of
from bnncore.errors import InvalidValueError
from bnncore.inputs import accept, option, whole
from bnncore.laplace.curvature import Curvature, LowRankCurvature
from bnncore.laplace.curvature.full import reserve_full
from bnncore.laplace.hessian import OutputHessian
from bnncore.laplace.jacobian import Dense, Jacobian, join
from bnncore.laplace.likelihoods import Likelihood, make_likelihood
from bnncore.laplace.passes import labelled_runs, row_count
from bnncore.laplace.prior import read_prior
from bnncore.laplace.summary import COUPLED, Summary, gather
from bnncore.laplace.tap import Tap, split_batch
from bnncore.progress import progress_bar

STRUCTURES = ("kron", "diag", *COUPLED)


@dataclass(frozen=True)
class Settings:
    """The arguments of ``fit_laplace`` that are the same in every framework."""

    likelihood: str
    structure: str
    prior_precision: Any
    noise_variance: Any
    rank: int
    output_samples: int | None
    rng: Any
    progress: bool

    def __post_init__(self) -> None:
        option("structure", self.structure, STRUCTURES)
        whole("rank", self.rank)
        if self.output_samples is not None:
            whole("output_samples", self.output_samples)


class _Fit:
    """One fit: its passes over the data, and the likelihood sums of the last of them."""

    def __init__(
        self, tap: Tap, batches: Iterable[Any], settings: Settings, weights: Array
    ) -> None:
        self.tap, self.batches, self.settings, self.rng = tap, batches, settings, settings.rng
        noise = settings.noise_variance
        noise = noise if isinstance(noise, int | float) else tap.convert(noise, "noise_variance")
        call, (noise,) = accept(noise_variance=noise, like=weights)
        self.likelihood: Likelihood = make_likelihood(
            call, settings.likelihood, call.ops.constant(noise)
        )
        self.totals: Array = None

    def roots(self) -> Iterator[tuple[dict[str, Jacobian], OutputHessian, bool]]:
        """One pass. The flag marks more outputs of the rows before."""
        samples, self.totals = self.settings.output_samples, 0.0
        batches = progress_bar(self.batches, "Laplace", self.settings.progress)
        for run, targets, weight in labelled_runs(self.tap, batches, self.likelihood):
            self.totals = self.totals + self.likelihood.totals(run.outputs, targets, weight)
            stream = None
            if samples is not None:
                self.rng, stream = backend_of(targets).streams(self.rng, 2, targets)
            hessian = self.likelihood.hessian(run.outputs, weight)
            for index, (jacobians, own) in enumerate(run.roots(hessian, samples, stream)):
                yield jacobians, own, index > 0

    def summed(self) -> tuple[Curvature, ...]:
        structure, parts = self.settings.structure, self.tap.parts
        structures = [structure]
        if structure not in COUPLED:
            structures = ["diag" if part.kind == "other" else structure for part in parts]
        curvature = None
        for jacobians, hessian, again in self.roots():
            for part, own in zip(parts, structures, strict=False):
                if own == "kron" and isinstance(jacobians[part.name], Dense):
                    raise InvalidValueError(
                        f"For some inputs, {part.parameters} are used outside their layer, so they "
                        "have no Kronecker factors. Put such rows first, or use another structure."
                    )
            curvature = gather(structures, curvature, jacobians, hessian, again)
        assert curvature is not None
        return curvature

    def product(self, vectors: Array) -> Array:
        total = 0.0
        for jacobians, hessian, _ in self.roots():
            root = join(list(jacobians.values())).scaled(hessian)
            total = total + root.transpose_times(root.times(vectors))
        return total


class _Resumed:
    """Batches whose first ones have been looked at, with the length that a progress bar wants."""

    def __init__(self, seen: list[Any], rest: Iterator[Any], source: Any) -> None:
        self.seen, self.rest, self.source = seen, rest, source

    def __iter__(self) -> Iterator[Any]:
        yield from self.seen
        yield from self.rest

    def __len__(self) -> int:
        return len(self.source)


def summarize_model(tap: Tap, batches: Iterable[Any], settings: Settings) -> Summary | None:
    """The summary of all the batches, or None if they hold no rows."""
    with tap.evaluating():
        rest, seen = iter(batches), []
        for batch in rest:
            seen.append(batch)
            inputs = tap.convert(split_batch(batch)[0], "inputs")
            if row_count(tap, inputs):
                tap.prepare(inputs)
                break
        else:
            return None
        call, (weights,) = accept(weights=tap.weights())
        layers = tuple((part.name, part.size) for part in tap.parts)
        read_prior(settings.prior_precision, layers, weights, True)  # before a long pass
        if settings.structure in ("full", "qr"):
            reserve_full(weights.shape[0], weights)
        if settings.structure != "lowrank":
            fit = _Fit(tap, _Resumed(seen, rest, batches), settings, weights)
            curvature = fit.summed()
        else:  # it takes two passes, and an iterator gives only one
            fit = _Fit(tap, [*seen, *rest] if rest is batches else batches, settings, weights)
            curvature = (
                LowRankCurvature.from_products(
                    fit.product, weights, rank=settings.rank, rng=settings.rng
                ),
            )
    names = [name for name, _ in layers] if len(curvature) == len(layers) else ["the model"]
    for name, block in zip(names, curvature, strict=True):
        rule = "finite (look for infinity in the inputs, or use float64)"
        call.require(
            f"The curvature of {name}", block.witness(), call.xp.isfinite(block.witness()), rule
        )
    return Summary(layers, curvature, fit.likelihood, fit.totals)
