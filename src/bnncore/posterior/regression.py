"""Summaries of a regression that is given as weights, a Jacobian and residuals."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Literal, ParamSpec, TypeAlias, TypeVar, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_option
from bnncore.curvature.operator import USE_DIAGONAL, USE_QR
from bnncore.errors import NotPositiveDefiniteError, ShapeError, TooLargeError
from bnncore.posterior.batch import ONLY_LAYER, Batch, JacobianLike, LayerJacobian, read_batch
from bnncore.posterior.summary import Summary, continued, summarize
from bnncore.typing import A, Array, ArrayLike

Solver: TypeAlias = Literal["cholesky", "qr"]
SOLVERS = {"cholesky": "full", "qr": "qr"}
P = ParamSpec("P")
T = TypeVar("T")


def _advising(use_qr: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Reword the advice in errors, for a function that takes no ``structure=``."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def advised(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except (NotPositiveDefiniteError, TooLargeError) as error:
                message = error.args[0].replace(USE_QR, use_qr)
                summarize = 'Use from_summary on a Summary.of with structure="diag"'
                error.args = (message.replace(USE_DIAGONAL, summarize), *error.args[1:])
                raise

        return advised

    return decorate


takes_solver = _advising('fit with solver="qr"')
is_fitted = _advising(
    'fit again by QR (structure="qr", or solver="qr" in LaplaceApproximation.fit)'
)


def _at_zero(batch: Batch) -> Batch:
    """A batch that was read with residuals for its outputs: the targets of outputs of 0."""
    zeros = batch.call.xp.zeros_like(batch.outputs)
    return Batch(zeros, batch.shape, batch.by_layer, batch.call, batch.sources)


def summarize_first(
    weights: ArrayLike[A],
    jacobian: JacobianLike[Array],
    residuals: ArrayLike[Array],
    weight: ArrayLike[Array] | None,
    noise: ArrayLike[Array],
    solver: str,
    check: bool,
) -> tuple[A, Summary, int]:
    """The weights as an array, the summary of a regression's first batch, and its rows."""
    structure = SOLVERS[check_option("solver", solver, SOLVERS)]
    # The widest array sets the dtype, so only the settings may turn from numbers into arrays.
    return backend_of(weights).speculate(
        _summarize_first, weight, noise, structure, check, data=(weights, jacobian, residuals)
    )


def _summarize_first(
    weight: ArrayLike[Array] | None,
    noise: ArrayLike[Array],
    structure: str,
    check: bool,
    data: tuple[ArrayLike[A], JacobianLike[Array], ArrayLike[Array]],
) -> tuple[A, Summary, int]:
    weights, jacobian, residuals = data
    shape = accept(weights=weights)[1][0].shape
    if len(shape) > 2 or (len(shape) == 2 and 1 not in shape) or 0 in shape:
        raise ShapeError(
            f"weights must be a vector of at least one parameter, not of shape {tuple(shape)}."
        )
    batch, arrays = read_batch(
        jacobian,
        "residuals",
        layers=None if isinstance(jacobian, Mapping) else ((ONLY_LAYER, math.prod(shape)),),
        weights=weights,
        residuals=residuals,
        check=check,
    )
    summary = summarize(
        _at_zero(batch), "residuals", batch.outputs, weight, "regression", noise, structure
    )
    return cast("A", arrays["weights"]), summary, batch.outputs.shape[0]


def summarize_next(
    summary: Summary,
    jacobian: JacobianLike[Array],
    residuals: ArrayLike[Array],
    weight: ArrayLike[Array] | None,
    check: bool,
    keep: bool,
) -> Summary:
    """The summary of a further batch, with the rows of `summary` if it is to `keep` them."""
    if isinstance(residuals, numbers.Real) or getattr(residuals, "shape", None) == ():  # one row
        residuals = accept(residuals=residuals, like=summary.totals)[1][0][None]
        if not isinstance(jacobian, Mapping | LayerJacobian):
            _, (row,) = accept(jacobian=jacobian, like=summary.totals)
            jacobian = row[None, :] if row.ndim == 1 else row
    batch, arrays = read_batch(
        jacobian,
        "residuals",
        layers=summary.layers,
        like=summary.totals,
        residuals=residuals,
        sample_weight=weight,
        check=check,
    )
    weight = arrays["sample_weight"]
    return continued(summary, _at_zero(batch), "residuals", batch.outputs, weight, keep)
