"""The Laplace posterior of a trained JAX model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack, overload

import jax

from bnn_adapters.jax.density import Density, LogDensity
from bnn_adapters.jax.tap.interface import JaxTap
from bnn_adapters.jax.tap.whole import WholeJaxTap
from bnncore import DetachedLaplace, NetworkLaplace
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.networks.interface import FitOptions, fit_model
from bnncore.networks.laplace import require_detached
from bnncore.rules.book import Rules


@overload
def fit_laplace(
    apply: Callable[..., object],
    params: object,
    batches: Iterable[object],
    *,
    likelihood: LikelihoodLike | Density,
    subset: str | Sequence[str] = ...,
    rules: Rules = ...,
    **options: Unpack[FitOptions],
) -> NetworkLaplace[jax.Array]: ...


@overload
def fit_laplace(
    apply: Callable[..., object],
    params: object,
    batches: Iterable[object],
    *,
    likelihood: Mapping[str, LikelihoodLike | Density],
    subset: str | Sequence[str] = ...,
    rules: Rules = ...,
    **options: Unpack[FitOptions],
) -> Any: ...  # its results are dicts
def fit_laplace(
    apply: Callable[..., object],
    params: object,
    batches: Iterable[object],
    *,
    likelihood: LikelihoodLike | Density | Mapping[str, LikelihoodLike | Density],
    subset: str | Sequence[str] = "last_layer",
    rules: Rules = (),
    **options: Unpack[FitOptions],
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
    likelihood
        As in `bnn_adapters.torch.fit_laplace`.
    rules
        Further `~bnncore.extend.LayerRule` objects. An operation is a primitive, or a function
        under ``jax.jit``, and is known by its name.
    options
        ``structure``, ``prior_precision``, ``noise_variance`` and more: see
        `~bnncore.networks.interface.FitOptions`.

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
    taps = (kind(apply, params, subset, rules) for kind in (JaxTap, WholeJaxTap))
    return fit_model(taps, batches, LogDensity.wrap(likelihood), options)


def attach(
    saved: DetachedLaplace,
    apply: Callable[..., object],
    params: object,
    *,
    rules: Rules = (),
    unpack: Callable[[Any], object] | None = None,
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
    unpack
        That of the fit, if later loaders need it.

    Returns
    -------
    The posterior, ready to predict.
    """
    names = require_detached(saved).parameter_names
    kind = WholeJaxTap if saved.readout.whole else JaxTap
    return saved.attached(kind(apply, params, names, rules), unpack)


def _from_leaves(model: tuple[Any, Any], leaves: Sequence[Any]) -> NetworkLaplace[Any]:
    laplace = NetworkLaplace.__new__(NetworkLaplace)  # a tracer's stand-ins would fail its checks
    (laplace._tap, laplace._level), (laplace.posterior,) = model, leaves
    return laplace


# The posterior's arrays are traced, and the model is compiled in.
jax.tree_util.register_pytree_node(
    NetworkLaplace, lambda own: ((own.posterior,), (own._tap, own._level)), _from_leaves
)
