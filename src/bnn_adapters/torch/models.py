"""Whole models with variational layers in them."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bnn_adapters.torch.inputs import require_module, run_model
from bnn_adapters.torch.layers import BayesianConv2d, BayesianLinear, BayesianModule
from bnn_adapters.torch.primitives import widened
from bnncore.arrays.inputs import check_integer, check_number
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError, warn
from bnncore.likelihoods.prediction import Prediction
from bnncore.models.layers import require_layers
from bnncore.networks.tap import select

M = TypeVar("M", bound=nn.Module)

# These read their linear layers' weights themselves, and would never call a replacement.
_READS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


@contextlib.contextmanager
def switched(objects: Iterable[Any], attribute: str, value: bool) -> Iterator[None]:
    """Set a flag on each object, and put its own value back afterwards, also after an error."""
    changed = [obj for obj in objects if getattr(obj, attribute) != value]
    try:
        for obj in changed:
            setattr(obj, attribute, value)
        yield
    finally:
        for obj in changed:
            setattr(obj, attribute, not value)


def _bayesian(model: nn.Module) -> list[BayesianModule]:
    layers = require_module(model).modules()
    return require_layers([layer for layer in layers if isinstance(layer, BayesianModule)])


def total_kl(model: nn.Module) -> Tensor:
    """The KL divergence of all of a model's Bayesian layers, each once."""
    return torch.stack([layer.kl_divergence() for layer in _bayesian(model)]).sum()


def set_sampling(model: M, sampling: bool) -> M:
    """Switch `sampling` in all of a model's Bayesian layers, and return the model."""
    for layer in _bayesian(model):
        layer.sampling = bool(sampling)
    return model


def _converted(layer: Any, prior_sigma: float, rho: float) -> BayesianModule:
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
    """A copy of `model` whose chosen ``nn.Linear`` and ``nn.Conv2d`` layers are Bayesian.

    The means start at the trained weights, and the deviations at `init_sigma`. `subset` is
    ``"all"``, or names of layers or of modules that hold them. Subclasses, convolutions that pad
    with other than zeros, and the layers inside ``nn.MultiheadAttention`` and
    ``nn.TransformerEncoderLayer`` cannot be replaced, and stay as they are. A `BnnWarning` lists
    the trainable parameters within `subset` that are left out.
    """
    init_sigma = check_number("init_sigma", init_sigma, above=0)
    rho = init_sigma + math.log(-math.expm1(-init_sigma))
    root = nn.ModuleDict({"model": copy.deepcopy(require_module(model))})
    closed = {
        inner
        for outer in root.modules()
        if isinstance(outer, _READS_WEIGHTS)
        for inner in outer.modules()
    }
    found = {
        name: layer
        for name, layer in root["model"].named_modules(remove_duplicate=False)
        if type(layer) in (nn.Linear, nn.Conv2d)
        and getattr(layer, "padding_mode", "zeros") == "zeros"
        and isinstance(layer.weight, nn.Parameter)
        and layer not in closed
    }
    if not found:
        raise InvalidValueError("model has no nn.Linear or nn.Conv2d that can be replaced.")
    subset = subset if isinstance(subset, str) else list(subset)
    names = list(found) if subset == "all" else select(subset, list(found), ".")
    replaced = {found[name]: _converted(found[name], prior_sigma, rho) for name in names}
    for name, layer in found.items():
        if layer in replaced:
            root.set_submodule(f"model.{name}".rstrip("."), replaced[layer])
    _warn_of_fixed_parameters(root["model"], subset)
    return root["model"]


def predict_monte_carlo(
    model: nn.Module, x: Any, *, rng: Any = None, samples: int = 100, noise_variance: Any = 0.0
) -> Prediction:
    """The mean and variance of `samples` passes, in eval mode with sampling on, without gradients.

    The noise is kept apart from the model's variance. Without `rng`, the draws come from torch's
    global generator.
    """
    layers = _bayesian(model)
    (rng,) = backend_of(layers[0].w_mu).streams(rng, 1, layers[0].w_mu)

    def with_rng(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {"rng": rng} | kwargs

    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.enter_context(switched(model.modules(), "training", False))
        stack.enter_context(switched(layers, "sampling", True))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(with_rng, with_kwargs=True))
        draws = [widened(run_model(model, x)) for _ in range(check_integer("samples", samples, 2))]
    return Prediction.from_draws(torch.stack(draws), noise_variance)
