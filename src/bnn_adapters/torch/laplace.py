"""The Laplace posterior of a trained torch model."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from bnn_adapters.torch.distributed import share_buffers, summarize_shards
from bnn_adapters.torch.tap import TorchTap
from bnncore.likelihoods.base import Likelihood
from bnncore.networks.fitting import Settings, summarize_model
from bnncore.networks.laplace import DetachedLaplace, NetworkLaplace, require_detached


def fit_laplace(
    model: nn.Module,
    loader: Iterable[Any],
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
    group: Any = None,
) -> NetworkLaplace:
    """Fit a Laplace posterior, with the Gauss-Newton matrix summed over the examples.

    The model is evaluated in eval mode, and is left as it was.

    Parameters
    ----------
    loader
        Batches ``(inputs, targets)`` or ``(inputs, targets, sample_weight)``, or dicts with the
        targets under ``"labels"``.
    likelihood
        ``"regression"``, ``"classification"`` or ``"binary"``, or an object from
        `bnncore.likelihoods`.
    structure
        ``"kron"``, ``"diag"``, ``"full"``, ``"qr"`` or ``"lowrank"`` (of this `rank`).
    subset
        ``"last_layer"`` (the last one that runs), ``"all"``, or names of modules or parameters.
        Frozen parameters are left out.
    output_samples
        Propagate this many random directions a row in place of every output. They and the
        low-rank sketch come from `rng`.
    progress
        Show a progress bar once the fit has taken two seconds.
    group
        A ``torch.distributed`` group, such as ``torch.distributed.group.WORLD``. Each rank then
        gives its own shard, and all get the same posterior.
    """
    settings = Settings(
        likelihood, structure, prior_precision, noise_variance, rank, output_samples, rng, progress
    )
    if group is not None:
        share_buffers(model)
    tap = TorchTap(model, subset)
    if group is None:
        summary = summarize_model(tap, loader, settings)
    else:
        summary = summarize_shards(tap, loader, settings, group)
    return NetworkLaplace.from_summary(tap, summary, prior_precision)


def attach(saved: DetachedLaplace, model: nn.Module) -> NetworkLaplace:
    """Join a loaded posterior to its model again. Other weights than it had are refused."""
    names = require_detached(saved).parameter_names
    return saved.attached(TorchTap(model, names, trainable=names))
