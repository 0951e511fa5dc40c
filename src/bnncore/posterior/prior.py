"""Priors: a mean, and a precision that is diagonal or is that of an earlier posterior."""

import math
import numbers
from collections.abc import Mapping
from typing import TypeAlias, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, copy, refuse_stack
from bnncore.errors import BnnError, InvalidValueError, ShapeError, located
from bnncore.maths.layout import Layers
from bnncore.maths.linalg import add_up, nan_unless
from bnncore.posterior import diagonal_prior
from bnncore.posterior.diagonal_prior import DiagonalPrior
from bnncore.posterior.linear_map import LinearMap
from bnncore.posterior.matrices import BlockMatrix, Precision
from bnncore.posterior.summary import Summary
from bnncore.typing import A, Array, ArrayLike

Prior: TypeAlias = DiagonalPrior[A] | Precision[A]
WeightsLike: TypeAlias = ArrayLike[A] | Mapping[str, ArrayLike[A]]
"""A flat vector, or a mapping from names to arrays."""
PriorLike: TypeAlias = WeightsLike[A] | Precision[A]
"""One number, one per parameter, a mapping with one per layer, or a posterior's ``precision``."""


def read_prior(prior: PriorLike[A], layers: Layers, mean: A, check: bool) -> Prior[A]:
    """Check a prior precision, and give it the dtype and device of the weights."""
    if not isinstance(prior, Precision):
        if isinstance(prior, LinearMap) or hasattr(prior, "precision"):
            raise InvalidValueError(
                "To use a posterior as the prior, pass prior_precision=posterior.precision and "
                "prior_mean=posterior.mean."
            )
        return diagonal_prior.read(prior, layers, mean, check)
    accept(prior_precision=prior.scale, like=mean)
    if prior._like.dtype != mean.dtype:
        raise InvalidValueError(
            f"prior_precision is in {prior.scale.dtype}, but the fit in {mean.dtype}."
        )
    if prior.layers != layers or prior.order is not None:
        advice = " Pass laplace.posterior.precision." if prior.layers == layers else ""
        raise ShapeError(
            f"prior_precision is over the layers {dict(prior.layers)}, but the fit is over "
            f"{dict(layers)}, in their own order.{advice}"
        )
    return prior


def read_weights(name: str, given: WeightsLike[A], layers: Layers, like: Array, check: bool) -> A:
    """A flat vector, from one or from a mapping by layer, with the dtype and device of `like`."""
    if not isinstance(given, Mapping):
        named, sizes = {name: given}, [sum(size for _, size in layers)]
    elif set(given) == set(dict(layers)):
        named, sizes = {f"{name}[{n!r}]": given[n] for n, _ in layers}, [s for _, s in layers]
    else:
        raise ShapeError(
            f"{name} has the keys {list(given)}, but the layers are {list(dict(layers))}."
        )
    call, arrays = accept(like=cast("A", like), check=check, **named)
    parts = []
    for label, x, size in zip(named, arrays, sizes, strict=True):
        if x is None or math.prod(x.shape) != size:
            found = None if x is None else tuple(x.shape)
            raise ShapeError(f"{label} has shape {found}, but the Jacobian has {size} columns.")
        x = call.finite(label, x)
        parts.append(x if x.ndim == 1 else call.xp.reshape(x, (-1,)))
    return call.xp.concat(parts)


def read_prior_mean(given: WeightsLike[A], layers: Layers, mean: A, check: bool) -> A | None:
    """One number or a flat vector. None stands for a plain 0, which costs nothing."""
    if isinstance(given, numbers.Real) and given == 0:
        return None
    if isinstance(given, numbers.Real) or getattr(given, "shape", None) == ():
        call, (number,) = accept(prior_mean=cast("A", given), like=mean, check=check)
        return copy(call.finite("prior_mean", number))
    return read_weights("prior_mean", given, layers, mean, check)


def as_matrix(prior: Prior[A], layers: Layers, like: A) -> BlockMatrix[A]:
    """The prior's precision, to multiply with."""
    if isinstance(prior, Precision):
        return prior
    ops = backend_of(like)
    return BlockMatrix(layers, (), ops.from_host(1.0, like.dtype, ops.device(like)), prior)


def with_curvature(prior: Prior[A], summary: Summary, like: A) -> BlockMatrix[A]:
    """The posterior's precision, before it is factored."""
    refuse_stack(like, 1)
    noise = summary.likelihood.curvature_scale(like)
    if not isinstance(prior, Precision):
        return BlockMatrix(summary.layers, summary.curvature, noise, prior)
    advice = "Fit with the structure of the posterior that is the prior."
    if len(prior.blocks) != len(summary.curvature):
        raise ShapeError(
            f"The prior has {len(prior.blocks)} blocks, but the fit {len(summary.curvature)}. "
            + advice
        )
    try:
        pairs = zip(summary.curvature, prior.blocks, strict=True)
        blocks = tuple(own.stacked(earlier.scaled(noise / prior.scale)) for own, earlier in pairs)
    except BnnError as error:
        if [type(own) for own in summary.curvature] == [type(own) for own in prior.blocks]:
            raise located(error, "the earlier posterior that is the prior") from None
        raise ShapeError(f"{error} {advice}") from None
    return BlockMatrix(summary.layers, blocks, noise, prior.shift)


def deviance(prior: Prior[A], layers: Layers, deviation: A, normalized: bool, check: bool) -> A:
    """-2 times the log density at `deviation` from the mean, but for ``d log 2 pi``."""
    call, _ = accept(like=deviation, check=check)
    if isinstance(prior, Precision):
        value = call.xp.sum(deviation * (prior @ deviation))
        return value - prior.log_det() if normalized else value
    value = add_up(diagonal_prior.energies(prior, layers, deviation))
    if normalized:
        rule = "above 0 for a normalised marginal likelihood (or pass normalized=False)"
        for (_, size), own in zip(layers, diagonal_prior.by_layer(prior, layers), strict=True):
            proper = own > 0.0
            own = call.require("prior_precision", own, proper, rule)
            logs = call.xp.log(own if check else nan_unless(proper, own))
            value = value - (call.xp.sum(logs) if logs.ndim else size * logs)
    return value
