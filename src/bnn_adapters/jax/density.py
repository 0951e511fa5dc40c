"""A likelihood from a log density that is written in JAX."""

from collections.abc import Callable
from typing import ClassVar, TypeAlias

import jax

from bnncore.likelihoods.derived import DerivedLikelihood

Density: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]


class LogDensity(DerivedLikelihood[jax.Array]):
    """A likelihood whose curvature and gradient come from ``jax.grad``.

    Without `sample`, the curvature is the Hessian at the targets. If that is not positive
    semidefinite, a fit is refused, or gives NaN under a tracer. Its posteriors predict the outputs
    only. To save them, declare a subclass with `~bnncore.extend.record`, and give it `function` as
    a method.

    Parameters
    ----------
    function
        ``function(outputs, targets)`` gives the log density, not a loss. The outputs are
        ``(..., c)``, and the result is ``(...)``, or ``(..., c)`` to be summed. The targets arrive
        in the outputs' dtype.
    sample
        ``sample(outputs, key)`` draws a target for each row. The curvature is then the Fisher
        information.
    samples
        The number of draws per row that estimate the Fisher information.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> counts = LogDensity(lambda f, y: y * f - jnp.exp(f))
    >>> counts.gradient(jnp.zeros((1, 1)), jnp.full((1, 1), 3.0)).tolist()
    [[2.0]]
    """

    backend: ClassVar[str] = "jax"

    def __init__(
        self,
        function: Density,
        sample: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
        *,
        samples: int = 256,
    ) -> None:
        super().__init__(function, sample, samples)

    def _differentiate(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        gradient: jax.Array = jax.grad(function)(x)
        return gradient

    def _draw(self, outputs: jax.Array, seed: int) -> jax.Array:
        assert self.sample is not None
        return self.sample(outputs, jax.random.key(seed))
