"""Whole models with variational layers in them."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bnn_adapters.torch.density import Density, LogDensity
from bnn_adapters.torch.inputs import require_module, run_model
from bnn_adapters.torch.layers import BayesianConv2d, BayesianLinear, BayesianModule
from bnn_adapters.torch.primitives import widened
from bnncore.arrays.inputs import check_integer, check_number
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError, warn
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.likelihoods.prediction import Prediction
from bnncore.maths.special import inverse_softplus
from bnncore.models.sampling import require_layers, summarize_passes
from bnncore.networks.tap import select
from bnncore.typing import ArrayLike, Rng

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)

# These read their linear layers' weights themselves, and would never call a replacement.
_READS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


@contextlib.contextmanager
def switched(objects: Iterable[object], attribute: str, value: bool) -> Iterator[None]:
    """Set a flag on each object, and restore its own value afterwards, even after an error."""
    changed = [obj for obj in objects if getattr(obj, attribute) != value]
    try:
        for obj in changed:
            setattr(obj, attribute, value)
        yield
    finally:
        for obj in changed:
            setattr(obj, attribute, not value)


def _bayesian_layers(model: nn.Module) -> list[BayesianModule]:
    layers = require_module(model).modules()
    return require_layers([layer for layer in layers if isinstance(layer, BayesianModule)])


def total_kl(model: nn.Module) -> Tensor:
    """Sum the KL divergences of all Bayesian layers in a model. A shared layer counts once.

    Parameters
    ----------
    model
        A module that has at least one Bayesian layer in it.

    Returns
    -------
    One number, as a tensor through which gradients flow.
    """
    return torch.stack([layer.kl_divergence() for layer in _bayesian_layers(model)]).sum()


def set_sampling(model: M, sampling: bool) -> M:
    """Switch `sampling` in all Bayesian layers of a model, in place.

    Parameters
    ----------
    model
        A module that has at least one Bayesian layer in it.
    sampling
        Whether the layers draw their outputs, or give their mean.

    Returns
    -------
    The same model.
    """
    for layer in _bayesian_layers(model):
        layer.sampling = bool(sampling)
    return model


def _converted(layer: Any, prior_sigma: float, rho: float) -> BayesianModule:
    """A Bayesian layer whose means are the parameters of an ``nn.Linear`` or ``nn.Conv2d``."""
    shared: dict[str, Any] = {
        "prior_sigma": prior_sigma,
        "bias": layer.bias is not None,
        "device": "meta",
    }
    new: BayesianModule
    if isinstance(layer, nn.Linear):
        new = BayesianLinear(layer.in_features, layer.out_features, **shared)
    else:
        geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
        new = BayesianConv2d(layer.in_channels, layer.out_channels, *geometry, **shared)
    new.w_mu, new.w_rho = layer.weight, nn.Parameter(torch.full_like(layer.weight, rho))
    if layer.bias is not None:
        new.b_mu, new.b_rho = layer.bias, nn.Parameter(torch.full_like(layer.bias, rho))
    return new.train(layer.training)


def _warn_of_fixed_parameters(model: nn.Module, subset: str | Sequence[str]) -> None:
    """List the trainable parameters within `subset` that are in no Bayesian layer."""
    wanted = [subset] if isinstance(subset, str) else subset
    prefixes = "" if subset == "all" else tuple(f"{name}." for name in wanted)
    fixed = {
        parameter: name
        for prefix, module in model.named_modules(remove_duplicate=False)
        if not isinstance(module, BayesianModule)
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if parameter.requires_grad and name.startswith(prefixes)
    }
    if fixed:
        warn(
            "make_bayesian replaces only plain nn.Linear and nn.Conv2d layers, so these trainable "
            f"parameters get no distribution, and add no variance: {', '.join(fixed.values())}. "
            "If that is meant, name the layers to replace in subset. If not, use fit_laplace, "
            "which can cover every parameter."
        )


def make_bayesian(
    model: nn.Module,
    subset: str | Sequence[str] = "all",
    *,
    prior_sigma: float = 1.0,
    init_sigma: float = 0.01,
) -> nn.Module:
    """Copy a model, and replace its ``nn.Linear`` and ``nn.Conv2d`` layers by Bayesian ones.

    Some layers cannot be replaced, and stay as they are: subclasses, convolutions that pad with
    anything but zeros, and the layers inside ``nn.MultiheadAttention`` and
    ``nn.TransformerEncoderLayer``. A `BnnWarning` lists the trainable parameters within `subset`
    that are left out.

    Parameters
    ----------
    model
        The model, which is not changed.
    subset
        ``"all"``, or the names of the layers to replace, or of modules that hold them.
    prior_sigma
        The standard deviation of the prior ``N(0, prior_sigma^2)`` on each weight.
    init_sigma
        The initial standard deviation of each weight. The means start at the model's weights.

    Returns
    -------
    The copy with its Bayesian layers.

    Examples
    --------
    >>> model = make_bayesian(nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)), ["2"])
    >>> [type(layer).__name__ for layer in model]
    ['Linear', 'ReLU', 'BayesianLinear']
    """
    init_sigma = check_number("init_sigma", init_sigma, above=0)
    rho = inverse_softplus(init_sigma)
    root = nn.ModuleDict({"model": copy.deepcopy(require_module(model))})
    read_directly = {
        inner
        for outer in root.modules()
        if isinstance(outer, _READS_WEIGHTS)
        for inner in outer.modules()
    }
    replaceable = {
        name: layer
        for name, layer in root["model"].named_modules(remove_duplicate=False)
        if type(layer) in (nn.Linear, nn.Conv2d)
        and getattr(layer, "padding_mode", "zeros") == "zeros"
        and isinstance(layer.weight, nn.Parameter)
        and layer not in read_directly
    }
    if not replaceable:
        raise InvalidValueError("model has no nn.Linear or nn.Conv2d that can be replaced.")
    subset = subset if isinstance(subset, str) else list(subset)
    names = list(replaceable) if subset == "all" else select(subset, list(replaceable), ".")
    replaced = {
        replaceable[name]: _converted(replaceable[name], prior_sigma, rho) for name in names
    }
    for name, layer in replaceable.items():
        if layer in replaced:
            root.set_submodule(f"model.{name}".rstrip("."), replaced[layer])
    _warn_of_fixed_parameters(root["model"], subset)
    return root["model"]


def predict_monte_carlo(
    model: nn.Module,
    x: object,
    *,
    rng: Rng = None,
    samples: int = 100,
    noise_variance: ArrayLike[Tensor] = 0.0,
    likelihood: LikelihoodLike | Density | None = None,
) -> Prediction[torch.Tensor]:
    """Predict by running a model with Bayesian layers many times.

    The passes run in eval mode, with sampling on and without gradients. The model's own settings
    are restored afterwards.

    Parameters
    ----------
    model
        A module that has at least one Bayesian layer in it.
    x
        The model's inputs, usually a tensor of shape ``(n, ...)``.
    rng
        An integer seed or a ``torch.Generator``. The default is torch's global generator.
    samples
        The number of passes, which is at least 2.
    noise_variance
        The variance of the observation noise, as a number or an array that broadcasts to the
        outputs. The prediction keeps it apart from the model's variance.
    likelihood
        A name or an object, as for ``fit_laplace``. The prediction is then the equal mixture of
        that likelihood over the passes. Only ``"regression"`` takes a `noise_variance`.

    Returns
    -------
    A `Prediction` with the mean and the variance of the passes, in the shape of the outputs.
    Without a likelihood it is Gaussian, and for classes it is a `ClassPrediction`.

    Examples
    --------
    >>> predict_monte_carlo(BayesianLinear(3, 2), torch.ones(5, 3), rng=0).variance.shape
    torch.Size([5, 2])
    """
    layers = _bayesian_layers(model)
    (rng,) = backend_of(layers[0].w_mu).streams(rng, 1, layers[0].w_mu)

    def with_rng(
        layer: nn.Module, args: T, kwargs: dict[str, object]
    ) -> tuple[T, dict[str, object]]:
        return args, {"rng": rng} | kwargs

    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.enter_context(switched(model.modules(), "training", False))
        stack.enter_context(switched(layers, "sampling", True))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(with_rng, with_kwargs=True))
        draws = [widened(run_model(model, x)) for _ in range(check_integer("samples", samples, 2))]
    own = None if likelihood is None else LogDensity.wrap(likelihood)
    return summarize_passes(torch.stack(draws), noise_variance, own)
