"""Diagonal prior precisions: one number, one per parameter, or a mapping with one per layer."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_axes, same_shape
from bnncore.errors import InvalidValueError
from bnncore.maths.layout import Layers, Layout, layer_spans, spans_of
from bnncore.typing import A, ArrayLike

DiagonalPrior: TypeAlias = A | dict[str, A]


def read(
    prior: ArrayLike[A] | Mapping[str, ArrayLike[A]], layers: Layers, mean: A, check: bool
) -> DiagonalPrior[A]:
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
            result[name] = call.kept(call.non_negative(label, value))
        return result
    call, (given,) = accept(prior_precision=prior, like=mean, check=check)
    if given is None:
        raise InvalidValueError(
            "prior_precision must be a number, an array or a mapping, not None."
        )
    given = call.kept(call.non_negative("prior_precision", given))
    if given.ndim == 0:
        return given
    if tuple(given.shape) == (1,):
        return call.xp.reshape(given, ())
    return same_shape(call.xp, "prior_precision", given, "the weights", mean.shape)


def _cut(flat: A, layers: Layers) -> list[A]:
    return [flat] if len(layers) == 1 else [flat[span] for span in layer_spans(layers).values()]


def by_layer(prior: DiagonalPrior[A], layers: Layers) -> list[A]:
    """Each layer's prior: a number, or one per parameter."""
    if isinstance(prior, dict):
        return [prior[name] for name, _ in layers]
    return _cut(prior, layers) if prior.ndim else [prior] * len(layers)


def by_block(prior: DiagonalPrior[A], layout: Layout) -> list[A]:
    """Each block's prior: a number, or one per parameter."""
    if not isinstance(prior, dict):
        return [prior[span] if prior.ndim else prior for span in spans_of(layout.sizes)]
    xp = backend_of(next(iter(prior.values()))).xp
    return [
        prior[block[0][0]]
        if len(block) == 1
        else xp.concat([xp.broadcast_to(prior[name], (size,)) for name, size in block])
        for block in layout.blocks
    ]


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


def energies(prior: DiagonalPrior[A], layers: Layers, mean: A) -> list[A]:
    """``w' P w`` of each layer, for the weights less the prior's mean."""
    xp, pairs = backend_of(mean).xp, zip(by_layer(prior, layers), _cut(mean, layers), strict=True)
    return [xp.sum(own * (part * part)) for own, part in pairs]
