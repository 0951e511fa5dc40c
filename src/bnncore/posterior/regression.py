"""Summaries of a regression that is given as weights, a Jacobian and residuals."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Literal, ParamSpec, TypeAlias, TypeVar, cast

from bnncore.arrays.inputs import accept, check_option
from bnncore.errors import NotPositiveDefiniteError, ShapeError, TooLargeError
from bnncore.operators.base import USE_DIAGONAL, USE_QR
from bnncore.posterior.batch import ONLY_LAYER, JacobianLike, read_batch
from bnncore.posterior.summary import Summary, summarize
from bnncore.typing import A, Array, ArrayLike

Solver: TypeAlias = Literal["cholesky", "qr"] | str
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


def summarize_first(
    weights: ArrayLike[A],
    jacobian: JacobianLike[Array],
    residuals: ArrayLike[Array],
    weight: ArrayLike[Array] | None,
    noise: ArrayLike[Array],
    solver: str,
    check: bool,
) -> tuple[A, Summary]:
    """The weights as an array, and the summary of a regression's first batch."""
    structure = SOLVERS[check_option("solver", solver, SOLVERS)]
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
    zeros = batch.call.xp.zeros_like(batch.outputs)
    return cast("A", arrays["weights"]), summarize(
        batch, "residuals", zeros, weight, "regression", noise, structure
    )


def summarize_next(
    summary: Summary,
    jacobian: JacobianLike[Array],
    residuals: ArrayLike[Array],
    weight: ArrayLike[Array] | None,
    check: bool,
) -> Summary:
    """The summary with a further batch in it."""
    batch, arrays = read_batch(
        jacobian,
        "residuals",
        layers=summary.layers,
        like=summary.totals,
        residuals=residuals,
        sample_weight=weight,
        check=check,
    )
    zeros = batch.call.xp.zeros_like(batch.outputs)
    return summary.extended(batch, "residuals", zeros, arrays["sample_weight"])
