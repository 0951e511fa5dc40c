"""Making a Bayesian copy of a plain model."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bnn_adapters.torch.inputs import require_module
from bnn_adapters.torch.layers import BayesianConv2d, BayesianLinear, BayesianModule
from bnn_adapters.torch.parameters import DrawnParameters, Turns, drawn_parameters, require_no_pass
from bnncore.arrays.inputs import check_number
from bnncore.errors import InvalidValueError, warn
from bnncore.maths.special import inverse_softplus
from bnncore.networks.calling import select

# These read their linear layers' weights themselves, and would never call a replacement.
_READS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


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


def _plain_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """The full name, the module and the own name of each trainable parameter with no rho."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, BayesianModule) and "_drawn_parameters" not in vars(module):
            for name, p in module.named_parameters(recurse=False, remove_duplicate=False):
                if p.requires_grad:
                    yield f"{prefix}.{name}".lstrip("."), module, name, p


def _warn_of_fixed_parameters(model: nn.Module, subset: str | Sequence[str]) -> None:
    """List the trainable parameters within `subset` that are in no Bayesian layer."""
    wanted = [subset] if isinstance(subset, str) else subset
    prefixes = "" if subset == "all" else tuple(f"{name}." for name in wanted)
    fixed = {p: name for name, _, _, p in _plain_parameters(model) if name.startswith(prefixes)}
    if fixed:
        warn(
            "make_bayesian replaces only plain nn.Linear and nn.Conv2d layers, so these trainable "
            f"parameters get no distribution, and add no variance: {', '.join(fixed.values())}. "
            "If that is meant, name the layers to replace in subset. If not, pass "
            'subset="all_parameters", which gives every trainable parameter a distribution.'
        )


def _require_drawable(model: nn.Module) -> None:
    """Refuse a model in which some code would go on reading a mean in place of its draw."""
    plain = list(_plain_parameters(model))
    if not plain:
        raise InvalidValueError("model has no trainable parameter that is not Bayesian already.")
    if drawn_parameters(model):
        raise InvalidValueError(
            'A part of model was made with "all_parameters" already. Convert the whole model in '
            "one call, so that all of it shares one draw."
        )
    bayesian = {
        id(p) for m in model.modules() if isinstance(m, BayesianModule) for p in m.parameters()
    }
    for full, module, name, p in plain:
        if isinstance(p, nn.UninitializedParameter):
            problem = "has no shape yet. Run the model once first"
        elif not p.is_floating_point() or p.layout != torch.strided:
            problem = "is not a dense array of real numbers. Freeze it with requires_grad_(False)"
        elif isinstance(module, torch.jit.ScriptModule):
            problem = "is inside TorchScript. Pass the model that it was made from"
        elif id(p) in bayesian:
            problem = "is tied to a layer that is Bayesian already. Convert the plain model"
        elif hasattr(module, f"{name}_rho"):
            problem = f"needs the name {name}_rho, which its module uses. Rename that attribute"
        else:
            continue
        raise InvalidValueError(f"The parameter {full!r} cannot get a distribution: it {problem}.")
    names = {id(p): full for full, _, _, p in plain}
    for prefix, module in model.named_modules():
        if isinstance(module, nn.DataParallel):
            raise InvalidValueError(
                "nn.DataParallel cannot share a weight draw among its replicas. Convert its "
                ".module, and train that with DistributedDataParallel."
            )
        for key, value in vars(module).items():
            held = list(value.values()) if isinstance(value, dict) else value
            items = held if isinstance(held, list | tuple) else [held]
            found = [names[id(item)] for item in items if id(item) in names]
            if found and key not in ("_parameters", "_flat_weights"):  # an RNN renews its list
                raise InvalidValueError(
                    f"The parameter {found[0]!r} is also kept in {f'{prefix}.{key}'.lstrip('.')!r}"
                    ", where a draw cannot take its place. Keep it in an nn.ParameterList or an "
                    "nn.ParameterDict."
                )


def _with_drawn_parameters(model: nn.Module, prior_sigma: float, rho: float) -> nn.Module:
    """Give every trainable parameter of `model` a rho, in place."""
    plain = list(_plain_parameters(model))
    rhos = {p: nn.Parameter(torch.full_like(p, rho)) for p in {p for _, _, _, p in plain}}
    # A padding row is never trained, unless another layer, such as a tied head, trains it.
    padding: dict[Tensor, int | None] = {}
    for _, module, name, p in plain:
        row = module.padding_idx if isinstance(module, _EMBEDDINGS) and name == "weight" else None
        padding[p] = row if padding.get(p, row) == row else None
    fixed_rows: dict[nn.Module, dict[str, int | None]] = {}
    for _, module, name, p in plain:
        module.register_parameter(f"{name}_rho", rhos[p])
        fixed_rows.setdefault(module, {})[name] = padding[p]
        if isinstance(module, _EMBEDDINGS):
            module.sparse = False  # the KL divergence has a gradient in every row
    turns = Turns()
    for module in model.modules():
        if any(inner in fixed_rows for inner in module.modules()):
            DrawnParameters(module, fixed_rows.get(module, {}), prior_sigma, turns, module is model)
    return model


def make_bayesian(
    model: nn.Module,
    subset: str | Sequence[str] = "all",
    *,
    prior_sigma: float = 1.0,
    init_sigma: float = 0.01,
) -> nn.Module:
    """Copy a model, and give some or all of its parameters a Gaussian distribution.

    With ``"all_parameters"``, every trainable parameter keeps its name and becomes a mean, and
    ``<name>_rho`` is registered beside it. The modules keep their classes. Each call of the model
    draws every weight once, however often and wherever it is used. A linear layer draws its
    outputs instead where that provably gives each row the same distribution. The padding row of
    an embedding stays fixed, unless the embedding is tied to a layer that trains that row.

    Any other `subset` replaces ``nn.Linear`` and ``nn.Conv2d`` layers by Bayesian ones. Some
    layers cannot be replaced, and stay as they are: subclasses, convolutions that pad with
    anything but zeros, and the layers inside ``nn.MultiheadAttention`` and
    ``nn.TransformerEncoderLayer``. A `BnnWarning` lists the trainable parameters within `subset`
    that are left out.

    Parameters
    ----------
    model
        The model, which is not changed.
    subset
        ``"all_parameters"``, ``"all"`` for all layers that can be replaced, or the names of the
        layers to replace, or of modules that hold them.
    prior_sigma
        The standard deviation of the prior ``N(0, prior_sigma^2)`` on each weight.
    init_sigma
        The initial standard deviation of each weight. The means start at the model's weights.

    Returns
    -------
    The Bayesian copy.

    Examples
    --------
    >>> model = make_bayesian(nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)), ["2"])
    >>> [type(layer).__name__ for layer in model]
    ['Linear', 'ReLU', 'BayesianLinear']
    >>> list(make_bayesian(nn.LayerNorm(3), "all_parameters").state_dict())
    ['weight', 'bias', 'weight_rho', 'bias_rho']
    """
    init_sigma = check_number("init_sigma", init_sigma, above=0)
    rho = inverse_softplus(init_sigma)
    require_no_pass(drawn_parameters(require_module(model)), "make_bayesian")
    if isinstance(subset, str) and subset == "all_parameters":
        prior_sigma = check_number("prior_sigma", prior_sigma, above=0)
        _require_drawable(model)
        return _with_drawn_parameters(copy.deepcopy(model), prior_sigma, rho)
    root = nn.ModuleDict({"model": copy.deepcopy(model)})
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
        and not drawn_parameters(layer)
    }
    if not replaceable:
        raise InvalidValueError(
            "model has no nn.Linear or nn.Conv2d that can be replaced. "
            'subset="all_parameters" covers layers of every kind.'
        )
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
