"""A network's prior, from the forms that follow the model's own order of parameters."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from bnncore.backend.inputs import accept, same_shape
from bnncore.backend.transfer import move_like
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.networks.order import ParameterOrder
from bnncore.networks.tap import Tap
from bnncore.posterior.matrices import Precision, PriorLike
from bnncore.posterior.prior import WeightsLike
from bnncore.typing import A, ArrayLike


def _by_part(tap: Tap, prior: Mapping[str, ArrayLike[A]]) -> dict[str, ArrayLike[A]]:
    """The priors under the layers' names, where they were given under their parameters'."""
    found = dict(prior)
    for part in tap.parts:
        if part.name in found or part.depth is not None or not set(part.parameters) <= set(found):
            continue
        first, *others = (found.pop(name) for name in part.parameters)
        if any(other is not first and other != first for other in others):
            raise InvalidValueError(
                f"prior_precision differs for {list(part.parameters)}, but they are one layer. "
                f"Give one number under {part.name!r}."
            )
        found[part.name] = first
    return found


def precision_by_layer(tap: Tap, prior: PriorLike[A]) -> PriorLike[A]:
    """The prior precision, with an earlier network's in the order of its layers."""
    if isinstance(prior, Mapping):
        return _by_part(tap, prior)
    if not isinstance(prior, Precision) or prior.order is None:
        return prior
    earlier = cast("ParameterOrder", prior.order).parts
    if earlier != tap.parts:
        found, wanted = ([(p.parameters, p.shapes) for p in own] for own in (earlier, tap.parts))
        raise ShapeError(
            f"prior_precision is over the parameters {found}, but the fit is over {wanted}. Use "
            "the same subset of a model of the same form."
        )
    return replace(prior, order=None)


def mean_by_layer(tap: Tap, given: WeightsLike[A], like: A) -> WeightsLike[A]:
    """The prior mean in the layers' order, from a number, a flat vector or a mapping by name."""
    if isinstance(given, numbers.Real):
        return given
    order, given = ParameterOrder.of(tap), cast("WeightsLike[A]", tap.by_name(given))

    def read(value: ArrayLike[A], name: str) -> A:
        call, (x,) = accept(like=like, check=True, **{name: move_like(value, like)})
        return call.finite(name, x)

    xp = accept(like=like)[0].xp
    if not isinstance(given, Mapping):
        flat = read(given, "prior_mean")
        if flat.ndim == 0:
            return flat
        return order.to_layers(same_shape(xp, "prior_mean", flat, "the parameters", like.shape))
    if missing := [name for name, _ in order.shapes if name not in given]:
        raise ShapeError(f"prior_mean has the keys {list(given)}, and lacks {missing}.")
    labels = {name: f"prior_mean[{name!r}]" for name, _ in order.shapes}
    return order.packed(
        {
            name: same_shape(xp, labels[name], read(given[name], labels[name]), name, shape)
            for name, shape in order.shapes
        }
    )
