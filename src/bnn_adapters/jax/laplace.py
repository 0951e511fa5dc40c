"""The Laplace posterior of a trained JAX model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bnn_adapters.jax.tap import JaxTap
from bnncore.likelihoods.base import Likelihood
from bnncore.networks.fitting import Settings, summarize_model
from bnncore.networks.laplace import DetachedLaplace, NetworkLaplace, require_detached


def fit_laplace(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    *,
    likelihood: str | Likelihood,
    structure: str = "kron",
    subset: str | Sequence[str] = "last_layer",
    prior_precision: Any = 1.0,
    noise_variance: Any = 1.0,
    rank: int = 50,
    output_samples: int | None = None,
    rng: Any = 0,
    progress: bool = True,
) -> NetworkLaplace:
    """Fit a Laplace posterior to ``apply(params, inputs)``, which maps a batch to its outputs.

    The arguments are those of `bnn_adapters.torch.fit_laplace`. `params` is any pytree, and a
    leaf's name is its path, such as ``"params/Dense_0/kernel"``. Dense layers get Kronecker
    blocks, and all other leaves diagonal ones.
    """
    settings = Settings(
        likelihood, structure, prior_precision, noise_variance, rank, output_samples, rng, progress
    )
    tap = JaxTap(apply, params, subset)
    return NetworkLaplace.from_summary(
        tap, summarize_model(tap, batches, settings), prior_precision
    )


def attach(saved: DetachedLaplace, apply: Callable[..., Any], params: Any) -> NetworkLaplace:
    """Join a loaded posterior to its model again. Other `params` than it had are refused."""
    names = require_detached(saved).parameter_names
    return saved.attached(JaxTap(apply, params, names))
