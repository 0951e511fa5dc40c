"""The portable layers, registered as pytrees whose leaves are their parameters."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax

from bnncore.backend import Array
from bnncore.errors import InvalidValueError
from bnncore.models import layers

T = TypeVar("T")
L = TypeVar("L", bound=layers.Layer)


def _pytree(cls: type[L]) -> type[L]:
    names = cls.parameter_names or ("layers",)

    def flatten(layer: L) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(layer, name)) for name in names]
        return children, tuple(sorted(item for item in vars(layer).items() if item[0] not in names))

    def unflatten(settings: Any, children: Iterable[Any]) -> L:
        layer = object.__new__(cls)
        vars(layer).update(settings, **dict(zip(names, children, strict=True)))
        return layer

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


@_pytree
class BayesianLinear(layers.BayesianLinear):
    """`bnncore.layers.BayesianLinear` as a pytree. A draw needs a key, or the noise itself."""

    backend = "jax"

    def forward(self, x: Any, *, rng: Any = None, noise: Any = None) -> Array:
        if self.sampling and rng is None and noise is None:
            # An unseeded draw would be frozen into a jitted function.
            raise InvalidValueError("While sampling, the layer needs rng= (a key) or noise=.")
        return super().forward(x, rng=rng, noise=noise)


@_pytree
class GaussianLikelihood(layers.GaussianLikelihood):
    """`bnncore.layers.GaussianLikelihood` as a pytree."""

    backend = "jax"


@_pytree
class ProbLinear(layers.ProbLinear):
    """`bnncore.layers.ProbLinear` as a pytree."""

    backend = "jax"


@_pytree
class PBPNet(layers.PBPNet):
    """`bnncore.layers.PBPNet` as a pytree. It is float64 by default only if x64 is on."""

    backend = "jax"
    layer_class = ProbLinear


def set_sampling(model: T, sampling: bool) -> T:
    """A copy of the pytree `model` with `sampling` switched in all of its Bayesian layers."""
    copy: T = jax.tree.map(lambda leaf: leaf, model)
    return layers.set_sampling(copy, sampling)
