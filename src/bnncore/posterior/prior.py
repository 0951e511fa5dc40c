"""Priors: a mean, and a precision that is diagonal or is that of an earlier posterior."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, check_axes, copy, same_shape
from bnncore.curvature.base import Curvature
from bnncore.curvature.operator import remedies
from bnncore.errors import InvalidValueError, NotPositiveDefiniteError, ShapeError
from bnncore.factors.base import Factor
from bnncore.maths.layout import Layers, Layout, layer_spans, spans_of
from bnncore.maths.linalg import add_up, nan_unless
from bnncore.posterior.linear_map import AS_PRIOR, LinearMap
from bnncore.typing import A, Array, ArrayLike

_PROPER = "above 0 for a normalised marginal likelihood (or pass normalized=False)"
Matrix = TypeVar("Matrix", bound=LinearMap[Any])
DiagonalPrior: TypeAlias = A | dict[str, A]
"""One number, one per parameter, or a dict with one per layer."""
WeightsLike: TypeAlias = ArrayLike[A] | Mapping[str, ArrayLike[A]]
"""A flat vector, or a mapping from names to arrays."""


def read_prior(
    call: Call[A], prior: WeightsLike[A] | Matrix, layers: Layers, mean: A
) -> DiagonalPrior[A] | Matrix:
    """Check a prior precision, and give it the dtype and device of the weights."""
    if isinstance(prior, LinearMap):
        return prior._as_prior(layers, mean)
    if not isinstance(prior, float) and hasattr(prior, "precision"):
        raise InvalidValueError(AS_PRIOR)
    if not isinstance(prior, Mapping):
        given = call.setting("prior_precision", prior, mean, zero=True)
        if tuple(given.shape) in ((), (1,)):
            return given[0] if given.ndim else given
        return same_shape(call.xp, "prior_precision", given, "the weights", mean.shape)
    if set(prior) != set(dict(layers)):
        raise InvalidValueError(
            f"prior_precision has the keys {list(prior)}, but the layers are {list(dict(layers))}."
        )
    result = {}
    for name, _ in layers:
        result[name] = call.setting(label := f"prior_precision[{name!r}]", prior[name], mean, True)
        check_axes(label, result[name])
    return result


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
    if isinstance(given, (float, numbers.Real)) and given == 0:
        return None
    if isinstance(given, numbers.Real) or getattr(given, "shape", None) == ():
        call, (number,) = accept(prior_mean=cast("A", given), like=mean, check=check)
        return copy(call.finite("prior_mean", number))
    return read_weights("prior_mean", given, layers, mean, check)


def _cut(flat: A, layers: Layers) -> list[A]:
    return [flat] if len(layers) == 1 else [flat[span] for span in layer_spans(layers).values()]


def by_layer(prior: DiagonalPrior[A], layers: Layers) -> list[A]:
    """Each layer's prior: a number, or one per parameter."""
    if isinstance(prior, dict):
        return [prior[name] for name, _ in layers]
    return _cut(prior, layers) if prior.ndim else [prior] * len(layers)


def joined(prior: DiagonalPrior[A], layers: Layers) -> A:
    """The prior of some `layers` together: a number, or one per parameter."""
    if not isinstance(prior, dict):
        return prior
    if len(layers) == 1:
        return prior[layers[0][0]]
    xp = backend_of(prior[layers[0][0]]).xp
    return xp.concat([xp.broadcast_to(prior[name], (size,)) for name, size in layers])


def by_block(prior: DiagonalPrior[A], layers: Layers, blocks: Sequence[Curvature]) -> list[A]:
    """Each block's prior: a number, or one per parameter."""
    if not isinstance(prior, dict) and prior.ndim == 0:
        return [prior] * len(blocks)
    sizes = [block.size for block in blocks]
    if isinstance(prior, dict):
        return [joined(prior, own) for own in Layout.of(layers, sizes).blocks]
    return [prior[span] for span in spans_of(sizes)]


def with_prior_blocks(
    blocks: tuple[Curvature, ...], noise: A, prior: DiagonalPrior[A] | LinearMap[A]
) -> tuple[tuple[Curvature, ...], DiagonalPrior[A]]:
    """The `blocks` with those of an earlier posterior that is the `prior`, and what is diagonal."""
    return prior._joined_to(blocks, noise) if isinstance(prior, LinearMap) else (blocks, prior)


def factor_precision(
    call: Call[A],
    layers: Layers,
    curvature: tuple[Curvature, ...],
    noise: A,
    prior: DiagonalPrior[A] | LinearMap[A],
    previous: tuple[Factor, ...] | None = None,
) -> tuple[Factor, ...]:
    """The factors of ``H = curvature / noise + prior``, block by block.

    `previous` are the factors of the same blocks under another prior, whose work may be reused.
    """
    blocks, diagonal = with_prior_blocks(curvature, noise, prior)
    shifts, factors = by_block(diagonal, layers, blocks), []
    for block, shift, earlier in zip(blocks, shifts, previous or [None] * len(blocks), strict=True):
        operator = block.operator()
        try:
            factors.append(operator.factorize(call, shift, noise, earlier))
        except NotPositiveDefiniteError as error:
            advice = remedies(call, operator, shift)
            raise NotPositiveDefiniteError(f"{error} {advice}", error.index) from None
    return tuple(factors)


def scaled(
    prior: DiagonalPrior[A], layers: Layers, multipliers: Sequence[float | A]
) -> DiagonalPrior[A]:
    """The prior times one multiplier, or times one per layer."""
    if len(multipliers) == 1:
        if not isinstance(prior, dict):
            return prior * multipliers[0]
        multipliers = [*multipliers] * len(layers)
    parts = [own * m for own, m in zip(by_layer(prior, layers), multipliers, strict=True)]
    if parts[0].ndim:
        return backend_of(parts[0]).xp.concat(parts)
    return dict(zip(dict(layers), parts, strict=True))


def _energy(precision: A, deviation: A) -> A:
    return backend_of(deviation).xp.sum(precision * (deviation * deviation), axis=-1)


def energies(prior: DiagonalPrior[A], layers: Layers, mean: A) -> list[A]:
    """``w' P w`` of each layer, for the weights less the prior's mean."""
    return list(map(_energy, by_layer(prior, layers), _cut(mean, layers)))


def deviance(
    call: Call[A], prior: DiagonalPrior[A], layers: Layers, deviation: A, normalized: bool
) -> A:
    """-2 times the log density at `deviation` ``(..., d)`` from the mean, but for the constant."""
    xp, terms = call.xp, []
    for own, part in zip(by_layer(prior, layers), _cut(deviation, layers), strict=True):
        terms.append(_energy(own, part))
        if normalized:
            own = call.require("prior_precision", own, proper := own > 0.0, _PROPER)
            logs = xp.log(own if call.check else nan_unless(proper, own))
            terms[-1] = terms[-1] - (xp.sum(logs, axis=-1) if logs.ndim else part.shape[-1] * logs)
    return add_up(terms)
