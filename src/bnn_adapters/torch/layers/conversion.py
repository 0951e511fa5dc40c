"""Making a Bayesian copy of a plain model."""

import copy
from collections.abc import Collection, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from bnn_adapters.torch.inputs import require_module
from bnn_adapters.torch.layers.distributions import add_distributions, plain_parameters
from bnn_adapters.torch.layers.parameters import drawn_parameters, require_no_pass, start_afresh
from bnn_adapters.torch.layers.variational import BayesianModule
from bnncore.backend.inputs import check_number
from bnncore.errors import InvalidValueError
from bnncore.maths.special import inverse_softplus
from bnncore.networks.calling import select


def _chosen(model: nn.Module, subset: str | Sequence[str]) -> set[Tensor]:
    """The parameters in `subset` that have no distribution yet."""
    plain = {full: p for full, _, _, p in plain_parameters(model)}
    if subset == "all" and not any(p.requires_grad for p in model.parameters()):
        chosen = {p for p in plain.values() if p.is_floating_point()}
    elif subset in ("all", "all_parameters"):
        chosen = {p for p in plain.values() if p.requires_grad}
    else:
        chosen = {plain[name] for name in select(subset, list(plain), ".")}
    if not chosen:
        raise InvalidValueError(
            "model has no trainable parameter that is not Bayesian already. A frozen one gets a "
            "distribution only if subset names it."
        )
    return chosen


def _require_drawable(model: nn.Module, chosen: Collection[Tensor], prior_sigma: float) -> None:
    """Refuse a model in which some code would go on reading a mean in place of its draw."""
    plain = [entry for entry in plain_parameters(model) if entry[3] in chosen]
    bayesian = {p for m in model.modules() if isinstance(m, BayesianModule) for p in m.parameters()}
    priors = {part.module: part.prior_sigma for part in drawn_parameters(model) if part.fixed_rows}
    for full, module, name, p in plain:
        if isinstance(p, nn.UninitializedParameter):
            problem = "has no shape yet. Run the model once first"
        elif not p.is_floating_point() or p.layout != torch.strided:
            problem = "is not a dense array of real numbers. Leave it out of subset"
        elif isinstance(module, torch.jit.ScriptModule):
            problem = "is inside TorchScript. Pass the model that it was made from"
        elif p in bayesian:
            problem = "is tied to a layer that is Bayesian already. Convert the plain model"
        elif hasattr(module, f"{name}_rho"):
            problem = f"needs the name {name}_rho, which its module uses. Rename that attribute"
        elif priors.get(module, prior_sigma) != prior_sigma:
            problem = f"must share its module's prior. Pass prior_sigma={priors[module]}"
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


def _rebound(x: Any, copies: dict[int, Any]) -> Any:
    """`x`, or if it is a closure over objects that have `copies`, a closure over those."""
    if isinstance(x, MethodType):
        return MethodType(_rebound(x.__func__, copies), _rebound(x.__self__, copies))
    if id(x) not in copies and isinstance(x, FunctionType) and x.__closure__:
        copies[id(x)], cells = x, list(x.__closure__)  # a cycle ends here
        copies[id(copies)].append(x)  # as deepcopy does, so that its identity stays taken
        for index, cell in enumerate(x.__closure__):
            old = None if cell == CellType() else cell.cell_contents
            if (new := _rebound(old, copies)) is not old:
                cells[index] = CellType(new)
                own = FunctionType(x.__code__, x.__globals__, None, x.__defaults__, tuple(cells))
                own.__kwdefaults__, own.__dict__ = x.__kwdefaults__, dict(vars(x))
                copies[id(x)] = own
    return copies.get(id(x), x)


def _copied(model: nn.Module) -> nn.Module:
    """A deep copy that keeps the parameters' hooks, and whose closures refer to the copy."""
    # deepcopy refuses a computed tensor, such as the weight that the hook of prune leaves behind.
    tensors = (x for m in model.modules() for x in vars(m).values() if isinstance(x, Tensor))
    copies: dict[int, Any] = {id(x): x.detach().clone() for x in tensors if not x.is_leaf}
    new = copy.deepcopy(model, copies)
    for module in new.modules():
        hooks = [value for key, value in vars(module).items() if key.endswith("_hooks")]
        for holder in (vars(module), *(x for x in hooks if isinstance(x, dict))):
            holder.update({k: _rebound(x, copies) for k, x in holder.items() if callable(x)})
    for old, own in zip(model.parameters(), new.parameters(), strict=True):
        for hook in (old._backward_hooks or {}).values():
            own.register_hook(_rebound(hook, copies))
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            own.register_post_accumulate_grad_hook(_rebound(hook, copies))
    return new


def make_bayesian(
    model: nn.Module,
    subset: str | Sequence[str] = "all",
    *,
    prior_sigma: float = 1.0,
    init_sigma: float = 0.01,
) -> nn.Module:
    """Copy a model, and give some or all of its parameters a Gaussian distribution.

    A chosen parameter keeps its name and becomes a mean, and ``<name>_rho`` is registered beside
    it. The modules keep their classes and their hooks. Each call of the model draws every weight
    once, however often and wherever it is used. A linear layer draws its outputs instead where
    that provably gives each row the same distribution. The padding row of an embedding stays
    fixed, unless the embedding is tied to a layer that trains that row.

    Parameters
    ----------
    model
        The model, which is not changed. What is Bayesian in it already keeps its distribution.
    subset
        ``"all"`` or ``"all_parameters"`` for every trainable parameter, or the names of modules or
        parameters, which may be frozen. In a model that is wholly frozen, ``"all"`` takes all.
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
    >>> list(model.state_dict())
    ['0.weight', '0.bias', '2.weight', '2.weight_rho', '2.bias', '2.bias_rho']
    """
    rho = inverse_softplus(check_number("init_sigma", init_sigma, above=0))
    prior_sigma = check_number("prior_sigma", prior_sigma, above=0)
    require_no_pass(drawn_parameters(require_module(model)), "make_bayesian")
    subset = subset if isinstance(subset, str) else list(subset)
    _require_drawable(model, _chosen(model, subset), prior_sigma)
    model = _copied(model)
    # A stored optimiser knows the parameters by their order, which is all that the two differ in.
    add_distributions(model, _chosen(model, subset), prior_sigma, rho, subset != "all_parameters")
    for part in drawn_parameters(model):
        part.is_root = part.module is model
    return start_afresh(model)
