"""One summary a chunk of rows, added up in a tree."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import dask.array as da
from dask.delayed import delayed

from bnncore import (
    BnnError,
    InvalidValueError,
    LaplaceApproximation,
    LayerJacobian,
    ShapeError,
    Summary,
)
from bnncore.backend.inputs import check_option
from bnncore.curvature.choice import StructureLike, find_structures
from bnncore.errors import located
from bnncore.likelihoods.choice import LikelihoodLike, find_likelihood
from bnncore.posterior.batch import JacobianLike, read_batch
from bnncore.posterior.matrices import PriorLike
from bnncore.posterior.prior import WeightsLike
from bnncore.posterior.regression import SOLVERS, Solver
from bnncore.posterior.stages import for_sending, in_stages
from bnncore.posterior.summary import continued
from bnncore.typing import A, ArrayLike

Lazy: TypeAlias = da.Array | ArrayLike
"""A Dask array, or what Dask can make one of."""
_FAN_IN = 4


def _arrays(jacobian: JacobianLike) -> list[Lazy]:
    if isinstance(jacobian, Mapping):
        return [x for part in jacobian.values() for x in _arrays(part)]
    if isinstance(jacobian, LayerJacobian):
        return [x for x in (jacobian.activations, jacobian.gradients) if x is not None]
    return [jacobian]


def _sized(name: str, given: Lazy) -> da.Array:
    x: da.Array = da.asarray(given)
    if any(map(math.isnan, x.shape)):
        raise InvalidValueError(
            f"{name} has chunks of unknown size; call compute_chunk_sizes() on it."
        )
    return x


def _filled(jacobian: JacobianLike, arrays: Iterator[ArrayLike]) -> JacobianLike:
    """The same layout around other arrays, which are taken from an iterator."""
    if isinstance(jacobian, Mapping):
        return {name: _filled(part, arrays) for name, part in jacobian.items()}
    if isinstance(jacobian, LayerJacobian):
        a = next(arrays)
        return replace(
            jacobian, activations=a, gradients=None if jacobian.gradients is None else next(arrays)
        )
    return next(arrays)


def _summarize_chunk(
    summarize: Callable[..., Summary], layout: JacobianLike, start: int, *chunks: ArrayLike
) -> Summary:
    outputs, targets, weight, *arrays = chunks
    try:
        return summarize(_filled(layout, iter(arrays)), outputs, targets, sample_weight=weight)
    except BnnError as error:
        raise located(error, f"the chunk that starts at row {start}") from None


def _further(
    earlier: Summary,
    jacobian: JacobianLike,
    outputs: ArrayLike,
    targets: ArrayLike,
    sample_weight: ArrayLike | None,
) -> Summary:
    """A chunk's summary in a later pass."""
    batch, arrays = read_batch(
        jacobian,
        "outputs",
        layers=earlier.layers,
        outputs=outputs,
        targets=targets,
        like=earlier.totals,
        sample_weight=sample_weight,
    )
    return for_sending(
        continued(earlier, batch, "targets", arrays["targets"], arrays["sample_weight"], keep=False)
    )


def _total(*summaries: Summary) -> Summary:
    return functools.reduce(operator.add, summaries)


def summarize(
    jacobian: JacobianLike,
    outputs: Lazy,
    targets: Lazy,
    *,
    likelihood: LikelihoodLike = "regression",
    structure: StructureLike = "full",
    noise_variance: ArrayLike = 1.0,
    sample_weight: Lazy | None = None,
) -> Summary:
    """Summarise Dask arrays on the current client or scheduler.

    A worker holds a chunk and a few summaries at a time, and only the total comes back.

    Parameters
    ----------
    jacobian, outputs, targets, sample_weight
        As for `bnncore.Summary.of`. All are cut into the row chunks of the first Jacobian array.
    likelihood, structure, noise_variance
        As for `bnncore.Summary.of`. With ``"ekfac"`` the arrays are computed twice, and
        ``"lowrank"`` is refused.

    Returns
    -------
    The summary of all rows, in the arrays that the chunks hold.
    """
    # Names are resolved here, since a worker may lack the plugin that offers them.
    likelihood, structure = find_likelihood(likelihood), find_structures(structure, "full")
    arrays = [_sized("jacobian", x) for x in _arrays(jacobian)]
    heights = arrays[0].chunks[0] if arrays and arrays[0].ndim else ()
    if sum(heights) == 0:
        raise ShapeError("jacobian has no rows.")

    def blocks(name: str, given: Lazy | None) -> list[object]:
        if given is None or (name == "sample_weight" and isinstance(given, int | float)):
            return [given] * len(heights)
        x = _sized(name, given)
        if x.shape[:1] != (sum(heights),):
            raise ShapeError(
                f"{name} has shape {x.shape}, but the jacobian has {sum(heights)} rows."
            )
        # Optimised one by one, arrays with a common source would each compute it again.
        rows = x.rechunk((heights, *[-1] * (x.ndim - 1)))
        return list(rows.to_delayed(optimize_graph=False).ravel())

    columns = [
        blocks("outputs", outputs),
        blocks("targets", targets),
        blocks("sample_weight", sample_weight),
    ]
    columns += [blocks("A part of jacobian", x) for x in arrays]
    layout = _filled(jacobian, iter([0] * len(arrays)))

    def total(of: Callable[..., Summary]) -> Summary:
        task = delayed(functools.partial(_summarize_chunk, of, layout), name="summarize")
        level, start = [], 0
        for height, chunks in zip(heights, zip(*columns, strict=True), strict=True):
            if height:
                level.append(task(start, *chunks))
            start += height
        while len(level) > 1:
            level = [
                delayed(_total)(*level[k : k + _FAN_IN]) for k in range(0, len(level), _FAN_IN)
            ]
        summary: Summary = level[0].compute()
        return summary

    of = functools.partial(Summary.of, likelihood=likelihood, noise_variance=noise_variance)
    return in_stages(
        structure,
        lambda own: total(functools.partial(of, structure=own)),
        lambda earlier: total(functools.partial(_further, earlier)),
    )


def fit_laplace(
    weights: ArrayLike[A],
    jacobian: JacobianLike,
    residuals: Lazy,
    *,
    prior_precision: PriorLike[A] = 1.0,
    prior_mean: WeightsLike[A] = 0.0,
    noise_variance: ArrayLike[A] = 1.0,
    solver: Solver = "cholesky",
    sample_weight: Lazy | None = None,
) -> LaplaceApproximation[A]:
    """Fit the posterior of a regression whose Jacobian is a Dask array.

    Parameters
    ----------
    weights
        ``(d,)``, as a plain array.
    jacobian, residuals, sample_weight
        ``(n, d)`` or ``(n, c, d)``, ``(n,)`` or ``(n, c)``, and ``(n,)``.
    prior_precision, prior_mean, noise_variance, solver
        As for `bnncore.LaplaceApproximation.fit`.

    Returns
    -------
    The posterior, in the arrays that the chunks hold.
    """
    residuals = _sized("residuals", residuals)
    summary = summarize(
        jacobian,
        da.zeros_like(residuals),
        residuals,
        structure=SOLVERS[check_option("solver", solver, SOLVERS)].name,
        noise_variance=noise_variance,
        sample_weight=sample_weight,
    )
    return LaplaceApproximation.from_summary(
        weights, summary, prior_precision=prior_precision, prior_mean=prior_mean
    )
