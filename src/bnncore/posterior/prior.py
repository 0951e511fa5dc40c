"""Prior precisions: one number, one a parameter, or a mapping with one a layer."""

from collections.abc import Mapping
from typing import Any

from bnncore.arrays.inputs import accept, check_axes, copy, same_shape
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import spans_of
from bnncore.posterior.batch import Layers
from bnncore.typing import Array

Prior = Array | dict[str, Array]


def read_prior(prior: Any, layers: Layers, mean: Array, check: bool) -> Prior:
    """Check a prior precision, and give it the dtype and device of the weights."""
    if isinstance(prior, Mapping):
        if set(prior) != set(dict(layers)):
            raise InvalidValueError(
                f"prior_precision has the keys {list(prior)}, but the layers are "
                f"{list(dict(layers))}."
            )
        named = {f"prior_precision[{name!r}]": prior[name] for name, _ in layers}
        call, values = accept(like=mean, check=check, **named)
        result = {}
        for (name, _), label, value in zip(layers, named, values, strict=True):
            check_axes(label, value)
            result[name] = copy(call.non_negative(label, value))
        return result
    call, (prior,) = accept(prior_precision=prior, like=mean, check=check)
    if prior is None:
        raise InvalidValueError(
            "prior_precision must be a number, an array or a mapping, not None."
        )
    prior = copy(call.non_negative("prior_precision", prior))
    if tuple(prior.shape) in ((), (1,)):
        return call.xp.reshape(prior, ())
    return same_shape(call.xp, "prior_precision", prior, "the weights", mean.shape)


def by_layer(prior: Prior, layers: Layers) -> list[Array]:
    """Each layer's prior: a number, or one a parameter."""
    if isinstance(prior, dict):
        return [prior[name] for name, _ in layers]
    return [prior[span] if prior.ndim else prior for span in spans_of([size for _, size in layers])]


def for_blocks(prior: Prior, layers: Layers, blocks: int) -> list[Array]:
    """Each block's prior."""
    if blocks == len(layers):
        return by_layer(prior, layers)
    if not isinstance(prior, dict):
        return [prior]
    xp = backend_of(prior[layers[0][0]]).xp
    return [xp.concat([xp.broadcast_to(prior[name], (size,)) for name, size in layers])]


def scaled(prior: Prior, layers: Layers, multipliers: list[float]) -> Prior:
    """The prior times one multiplier, or times one a layer."""
    if len(multipliers) == 1:
        if not isinstance(prior, dict):
            return prior * multipliers[0]
        multipliers = multipliers * len(layers)
    parts = [own * m for own, m in zip(by_layer(prior, layers), multipliers, strict=True)]
    if parts[0].ndim:
        return backend_of(parts[0]).xp.concat(parts)
    return dict(zip(dict(layers), parts, strict=True))


def energies(prior: Prior, layers: Layers, mean: Array) -> list[Array]:
    """``w' P w`` of each layer."""
    xp, spans = backend_of(mean).xp, spans_of([size for _, size in layers])
    pairs = zip(by_layer(prior, layers), spans, strict=True)
    return [xp.sum(own * mean[span] ** 2) for own, span in pairs]
