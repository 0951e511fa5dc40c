"""One summary a chunk of rows, added up in a tree."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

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
from bnncore.arrays.inputs import check_option
from bnncore.errors import located
from bnncore.likelihoods.base import Likelihood
from bnncore.posterior.regression import SOLVERS, takes_solver

_FAN_IN = 4


def _arrays(jacobian: Any) -> list[Any]:
    if isinstance(jacobian, Mapping):
        return [x for part in jacobian.values() for x in _arrays(part)]
    if isinstance(jacobian, LayerJacobian):
        return [x for x in (jacobian.activations, jacobian.gradients) if x is not None]
    return [jacobian]


def _filled(jacobian: Any, arrays: Any) -> Any:
    """The same layout around other arrays, which are taken from an iterator."""
    if isinstance(jacobian, Mapping):
        return {name: _filled(part, arrays) for name, part in jacobian.items()}
    if isinstance(jacobian, LayerJacobian):
        a = next(arrays)
        return replace(
            jacobian, activations=a, gradients=None if jacobian.gradients is None else next(arrays)
        )
    return next(arrays)


def _summarize_chunk(layout: Any, settings: dict[str, Any], start: int, *chunks: Any) -> Summary:
    outputs, targets, weight, *arrays = chunks
    try:
        return Summary.of(
            _filled(layout, iter(arrays)), outputs, targets, sample_weight=weight, **settings
        )
    except BnnError as error:
        raise located(error, f"the chunk that starts at row {start}") from None


def _total(*summaries: Summary) -> Summary:
    return functools.reduce(operator.add, summaries)


def summarize(
    jacobian: Any,
    outputs: Any,
    targets: Any,
    *,
    likelihood: str | Likelihood = "regression",
    structure: str = "full",
    noise_variance: Any = 1.0,
    sample_weight: Any = None,
) -> Summary:
    """`bnncore.Summary.of` for Dask arrays, computed on the current client or scheduler.

    All arguments are cut into the row chunks of the first Jacobian array. A worker holds a chunk
    and a few summaries at a time, and only the total comes back.
    """
    check_option("structure", structure, ("full", "qr", "diag", "kron"))
    arrays = [da.asarray(x) for x in _arrays(jacobian)]
    heights = arrays[0].chunks[0]
    if any(height != height for height in heights):
        raise InvalidValueError(
            "jacobian has chunks of unknown size; call compute_chunk_sizes() on it."
        )
    if sum(heights) == 0:
        raise ShapeError("jacobian has no rows.")

    def blocks(name: str, x: Any) -> list[Any]:
        if x is None:
            return [None] * len(heights)
        x = da.asarray(x)
        if x.shape[:1] != (sum(heights),):
            raise ShapeError(
                f"{name} has shape {x.shape}, but the jacobian has {sum(heights)} rows."
            )
        return list(x.rechunk((heights, *[-1] * (x.ndim - 1))).to_delayed().ravel())

    columns = [
        blocks("outputs", outputs),
        blocks("targets", targets),
        blocks("sample_weight", sample_weight),
    ]
    columns += [blocks("A part of jacobian", x) for x in arrays]
    settings = {"likelihood": likelihood, "structure": structure, "noise_variance": noise_variance}
    layout = _filled(jacobian, iter([0] * len(arrays)))
    task = delayed(functools.partial(_summarize_chunk, layout, settings), name="summarize")
    level, start = [], 0
    for height, chunks in zip(heights, zip(*columns, strict=True), strict=True):
        if height:
            level.append(task(start, *chunks))
        start += height
    while len(level) > 1:
        level = [delayed(_total)(*level[k : k + _FAN_IN]) for k in range(0, len(level), _FAN_IN)]
    total: Summary = level[0].compute()
    return total


@takes_solver
def fit_laplace(
    weights: Any,
    jacobian: Any,
    residuals: Any,
    *,
    prior_precision: Any = 1.0,
    noise_variance: Any = 1.0,
    solver: str = "cholesky",
    sample_weight: Any = None,
) -> LaplaceApproximation:
    """`bnncore.LaplaceApproximation.fit` for a Dask `jacobian`. `weights` is a plain array."""
    residuals = da.asarray(residuals)
    summary = summarize(
        jacobian,
        da.zeros_like(residuals),
        residuals,
        structure=SOLVERS[check_option("solver", solver, SOLVERS)],
        noise_variance=noise_variance,
        sample_weight=sample_weight,
    )
    return LaplaceApproximation.from_summary(weights, summary, prior_precision=prior_precision)
