"""A prior that is learnt while a JAX model trains."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

import bnncore
from bnn_adapters.jax.trees import named_leaves, trained
from bnncore.backend.records import record


@record(tag="bnn_adapters.jax.LearntPrior")
class LearntPrior(bnncore.LearntPrior[jax.Array]):
    """`bnncore.LearntPrior` for a ``model`` that is a pytree of parameters.

    The leaves that ``subset="all"`` leaves out, such as running statistics, get no prior.

    Examples
    --------
    >>> params = {"layer": {"w": jnp.ones((3, 2))}}
    >>> prior = LearntPrior.of(params, precision=4.0)
    >>> float(jax.jit(LearntPrior.penalty)(prior, params))
    12.0
    """

    @staticmethod
    def _parameters(model: object) -> Mapping[str, jax.Array]:
        leaves = named_leaves(model).items()
        return {
            name: jnp.asarray(x)
            for name, x in leaves
            if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        }

    @classmethod
    def _trained(cls, model: object) -> Mapping[str, jax.Array]:
        floats = cls._parameters(model)
        names, doubtful = trained(model, list(floats))
        return {name: floats[name] for name in names if name not in doubtful}
