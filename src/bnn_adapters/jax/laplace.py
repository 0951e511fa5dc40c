"""The Laplace posterior of a trained JAX model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, cast

import jax

from bnn_adapters.jax.density import Density, LogDensity
from bnn_adapters.jax.tap import JaxTap
from bnncore import DetachedLaplace, NetworkLaplace
from bnncore.curvature.choice import StructureLike
from bnncore.extend import Array, fit_tap
from bnncore.jacobians.rulebook import Rules
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.networks.laplace import require_detached
from bnncore.posterior.prior import PriorLike, WeightsLike


def fit_laplace(
    apply: Callable[..., object],
    params: object,
    batches: Iterable[object],
    *,
    likelihood: LikelihoodLike | Density,
    structure: StructureLike | None = None,
    subset: str | Sequence[str] = "last_layer",
    prior_precision: PriorLike[Array] | None = None,
    prior_mean: object = 0.0,
    noise_variance: float | Sequence[float] | Array | None = None,
    rank: int = 50,
    output_samples: int | None = None,
    rng: object = 0,
    progress: bool = True,
    rules: Rules = (),
    class_axis: int | None = None,
    ignore_index: int | None = -100,
    class_weight: Sequence[float] | Array | None = None,
    shift_labels: bool | None = None,
    output_position: int | Literal["last"] | None = None,
    output_classes: Sequence[int] | Array | None = None,
) -> NetworkLaplace[jax.Array]:
    """Fit a Laplace posterior to ``apply(params, inputs)``, which maps a batch to its outputs.

    Dense layers get Kronecker blocks, and all other leaves diagonal ones.

    Parameters
    ----------
    apply
        The model, in its form for inference. It maps ``n`` rows to outputs ``(n, ...)``.
    params
        Any pytree. A leaf's name is its path, such as ``"params/Dense_0/kernel"``.
    batches
        Batches ``(inputs, targets)`` or ``(inputs, targets, sample_weight)``, or dicts with the
        targets under ``"labels"``.
    subset
        ``"last_layer"``, ``"all"``, or the names of leaves or of their parents.
    likelihood, structure, prior_precision, noise_variance, rank, output_samples, rng, progress
        As in `bnn_adapters.torch.fit_laplace`.
    prior_mean
        One number, a flat vector in the order of the posterior's ``mean``, or a pytree like
        `params`.
    rules
        Further `~bnncore.extend.LayerRule` objects. An operation is a primitive, or a function
        under ``jax.jit``, and is known by its name.
    class_axis, ignore_index, class_weight, shift_labels, output_position, output_classes
        As in `bnn_adapters.torch.fit_laplace`.

    Returns
    -------
    The posterior.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> params, x, y = {"w": jnp.ones((3, 2))}, jnp.eye(3), jnp.ones((3, 2))
    >>> fit_laplace(lambda p, x: x @ p["w"], params, [(x, y)], likelihood="regression").structures
    {'w': 'kron'}
    """
    laplace = fit_tap(
        JaxTap(apply, params, subset, rules),
        batches,
        likelihood=LogDensity.wrap(likelihood),
        structure=structure,
        prior_precision=prior_precision,
        prior_mean=cast("WeightsLike[Array]", prior_mean),
        noise_variance=noise_variance,
        rank=rank,
        output_samples=output_samples,
        rng=rng,
        progress=progress,
        class_axis=class_axis,
        ignore_index=ignore_index,
        class_weight=class_weight,
        shift_labels=shift_labels,
        output_position=output_position,
        output_classes=output_classes,
    )
    return cast("NetworkLaplace[jax.Array]", laplace)


def attach(
    saved: DetachedLaplace, apply: Callable[..., object], params: object, *, rules: Rules = ()
) -> NetworkLaplace[jax.Array]:
    """Join a loaded posterior to its model again.

    Parameters
    ----------
    saved
        What `bnncore.load` gave.
    apply, params
        The model. It is refused if `params` differ from those that the posterior was fitted at.
    rules
        The layer rules of the fit. Without them, predictions are the same but slower.

    Returns
    -------
    The posterior, ready to predict.
    """
    names = require_detached(saved).parameter_names
    return saved.attached(JaxTap(apply, params, names, rules))
