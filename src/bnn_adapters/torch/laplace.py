"""The Laplace posterior of a trained torch model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack, overload

from torch import Tensor, distributed, nn

from bnn_adapters.torch.density import Density, LogDensity
from bnn_adapters.torch.distributed import fit_shards
from bnn_adapters.torch.tap.interface import TorchTap
from bnn_adapters.torch.tap.whole import WholeTorchTap
from bnncore import DetachedLaplace, InvalidValueError, NetworkLaplace
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.networks.fitting import Settings
from bnncore.networks.interface import FitOptions, fit_model, read_options
from bnncore.networks.laplace import require_detached
from bnncore.rules.book import Rules


@overload
def fit_laplace(
    model: nn.Module,
    loader: Iterable[object],
    *,
    likelihood: LikelihoodLike | Density,
    subset: str | Sequence[str] = ...,
    group: "distributed.ProcessGroup | None" = ...,
    rules: Rules = ...,
    **options: Unpack[FitOptions],
) -> NetworkLaplace[Tensor]: ...


@overload
def fit_laplace(
    model: nn.Module,
    loader: Iterable[object],
    *,
    likelihood: Mapping[str, LikelihoodLike | Density],
    subset: str | Sequence[str] = ...,
    rules: Rules = ...,
    **options: Unpack[FitOptions],
) -> Any: ...  # its results are dicts
def fit_laplace(
    model: nn.Module,
    loader: Iterable[object],
    *,
    likelihood: LikelihoodLike | Density | Mapping[str, LikelihoodLike | Density],
    subset: str | Sequence[str] = "last_layer",
    group: "distributed.ProcessGroup | None" = None,
    rules: Rules = (),
    **options: Unpack[FitOptions],
) -> NetworkLaplace[Tensor]:
    """Fit a Laplace posterior, with the Gauss-Newton matrix summed over the examples.

    A private copy of the model is evaluated in eval mode. The model itself is never touched.

    Parameters
    ----------
    model
        The trained model. It maps inputs with ``n`` rows to outputs ``(n, ...)``.
    loader
        Batches ``(inputs, targets)`` or ``(inputs, targets, sample_weight)``, or dicts with the
        targets under ``"labels"``. A ``sample_weight`` is by row, or by position.
    likelihood
        ``"regression"``, ``"classification"``, ``"binary"`` or another name; an object from
        `bnncore.likelihoods`; or a function for `LogDensity`. For a model that returns a dict, a
        dict of those.
    subset
        ``"last_layer"`` (each that is the last to touch some output), ``"all"``, or names of
        modules or parameters. Frozen parameters are left out.
    group
        A ``torch.distributed`` group, such as ``torch.distributed.group.WORLD``. Each rank then
        gives its own shard, and all get the same posterior.
    rules
        Further `~bnncore.extend.LayerRule` objects, which are tried before the built-in ones.
    options
        ``structure``, ``prior_precision``, ``noise_variance`` and more: see
        `~bnncore.networks.interface.FitOptions`.

    Returns
    -------
    The posterior, which keeps a reference to the model.

    Examples
    --------
    >>> import torch
    >>> model, x, y = nn.Linear(3, 2), torch.randn(20, 3), torch.randn(20, 2)
    >>> fit_laplace(model, [(x, y)], likelihood="regression").predict(x[:5]).variance.shape
    torch.Size([5, 2])
    """

    own = LogDensity.wrap(likelihood)

    def read() -> tuple[TorchTap, Settings]:
        if isinstance(own, Mapping):
            raise InvalidValueError("Named outputs cannot be fitted with group=.")
        tap = TorchTap(model, subset, rules=rules)
        return tap, read_options(tap, own, options)

    if group is None:
        taps = (kind(model, subset, rules=rules) for kind in (TorchTap, WholeTorchTap))
        return fit_model(taps, loader, own, options)
    return fit_shards(model, read, loader, group)


def attach(
    saved: DetachedLaplace,
    model: nn.Module,
    *,
    rules: Rules = (),
    unpack: Callable[[Any], object] | None = None,
) -> NetworkLaplace[Tensor]:
    """Join a loaded posterior to its model again.

    Parameters
    ----------
    saved
        What `bnncore.load` gave.
    model
        The model. It is refused if its weights differ from those that the posterior was fitted at.
    rules
        The layer rules of the fit. Without them, predictions are the same but slower.
    unpack
        That of the fit, if later loaders need it.

    Returns
    -------
    The posterior, ready to predict.
    """
    names = require_detached(saved).parameter_names
    kind = WholeTorchTap if saved.readout.whole else TorchTap
    return saved.attached(kind(model, names, [*names, *saved.dormant], rules), unpack)
