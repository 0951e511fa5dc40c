"""The posterior of a regression that is given as weights, a Jacobian and residuals."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from bnncore.backend.inputs import accept, check_option, copy
from bnncore.curvature.base import Structure
from bnncore.curvature.full import Full
from bnncore.curvature.qr import QR
from bnncore.factors.base import Factor
from bnncore.jacobians.joined import JoinedJacobian
from bnncore.likelihoods.gaussian import Gaussian
from bnncore.posterior import streaming
from bnncore.posterior.batch import Batch, JacobianLike, LayerJacobian, read_batch
from bnncore.posterior.matrices import Prior, PriorLike
from bnncore.posterior.prior import factor_precision, read_prior
from bnncore.posterior.summary import Summary, continued
from bnncore.typing import Array, ArrayLike

Solver: TypeAlias = Literal["cholesky", "qr"]
SOLVERS: dict[str, Structure] = {"cholesky": Full(), "qr": QR()}
Data: TypeAlias = tuple[ArrayLike[Array], JacobianLike[Array], ArrayLike[Array]]
"""The weights, the Jacobian and the residuals. The widest of them sets the dtype."""


class _Rows(NamedTuple):
    """Checked arguments. The outputs of the `batch` are the residuals."""

    mean: Array
    batch: Batch
    weight: Array | None
    likelihood: Gaussian
    structure: Structure


def fit(
    precision: PriorLike[Array],
    weight: ArrayLike[Array] | None,
    noise_variance: ArrayLike[Array],
    solver: Solver,
    check: bool,
    data: Data,
) -> tuple[Array, Prior[Array], Summary, tuple[Factor, ...]]:
    """The mean, the prior, the summary, and the factor of ``H = J'J / noise + prior``."""
    rows = _read(weight, noise_variance, solver, check, data)
    call, mean, summary = rows.batch.call, rows.mean, _summarize(rows)
    curvature, noise = summary.curvature, rows.likelihood.curvature_scale(mean)
    prior = read_prior(call, precision, summary.layers, mean)
    if call.ops.compiles_by_shape() and rows.batch.shape[0] <= 1:
        return mean, prior, *streaming.start(call, summary, prior, mean, first_row=True)
    return mean, prior, summary, factor_precision(call, summary.layers, curvature, noise, prior)


def _summarize(rows: _Rows) -> Summary:
    """All that the posterior needs of the Jacobian ``J`` and the residuals ``r``."""
    mean, batch, weight, likelihood, structure = rows
    call, r, parts = batch.call, batch.outputs, list(batch.by_layer.values())
    j = parts[0] if len(parts) == 1 else JoinedJacobian(parts)
    root, slopes = likelihood.stored_root(call, r, r), r
    if weight is not None or not root.is_identity:  # each entry of r has its own precision
        batch.require_finite()
        root, slopes = replace(root, weight=weight), r * likelihood._precision(r, weight)
    gram = structure._added(None, j, root, None)  # J'J
    if call.check:
        batch.explain(gram.operator().probe())
    gradient, totals = j._gradient(slopes), likelihood._totals_of(call, r, weight)  # J'r, r'r
    zero = call.ops.from_host(0.0, r.dtype, call.ops.device(r))[()]
    return Summary(batch.layers, (gram,), likelihood, totals, (structure,), gradient, mean, zero)


def _read(
    weight: ArrayLike[Array] | None, noise: ArrayLike[Array], solver: str, check: bool, data: Data
) -> _Rows:
    structure = SOLVERS[check_option("solver", solver, SOLVERS)]
    weights, jacobian, residuals = data
    batch, arrays = read_batch(
        jacobian, "residuals", weights=weights, residuals=residuals, check=check
    )
    call, mean = batch.call, batch.call.finite("weights", arrays["weights"])
    mean = copy(mean if mean.ndim == 1 else call.xp.reshape(mean, (-1,)))
    likelihood = Gaussian._of(call.setting("noise_variance", noise, mean))
    likelihood._check_outputs(batch.outputs.shape[1])
    if weight is not None:
        own, (weight,) = accept(sample_weight=weight, like=mean, check=check)
        weight = replace(batch, call=own).row_weights(weight)
    return _Rows(mean, batch, weight, likelihood, structure)


def is_stack(weights: ArrayLike[Array], jacobian: JacobianLike[Array]) -> bool:
    """Whether the weights have leading axes, and are not one vector as a column or a row."""
    if getattr(weights, "ndim", 2) < 2 or isinstance(jacobian, Mapping | LayerJacobian):
        return False
    arrays = accept(weights=weights, jacobian=jacobian)[1]
    own, theirs = (list(getattr(x, "shape", ())) for x in arrays)
    return len(theirs) > len(own) > 1 and theirs[-1] == own[-1] > 0


def summarize_first(
    weight: ArrayLike[Array] | None, noise: ArrayLike[Array], solver: str, check: bool, data: Data
) -> Summary:
    """The summary of a first batch, which holds the weights."""
    return _summarize(_read(weight, noise, solver, check, data))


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
    at_zero = replace(batch, outputs=batch.call.xp.zeros_like(batch.outputs))
    return continued(summary, at_zero, "residuals", batch.outputs, arrays["sample_weight"], keep)
