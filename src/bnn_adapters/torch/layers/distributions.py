"""Which parameters of a model have a distribution: as they are chosen, and as a checkpoint says."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from bnn_adapters.torch.layers.parameters import DrawnParameters, Turns, drawn_parameters
from bnn_adapters.torch.layers.variational import BayesianModule
from bnncore.backend.pickles import stored

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_LAYER_NAMES = {"w_mu": "weight", "w_rho": "weight_rho", "b_mu": "bias", "b_rho": "bias_rho"}


def plain_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """The full name, the module and the own name of each parameter that is no mean and no rho."""
    drawn = {part.module: part.fixed_rows for part in drawn_parameters(model)}
    for prefix, module in model.named_modules(remove_duplicate=False):
        taken = {key for name in drawn.get(module, ()) for key in (name, f"{name}_rho")}
        for name, p in module.named_parameters(recurse=False, remove_duplicate=False):
            if name not in taken and not isinstance(module, BayesianModule):
                yield f"{prefix}.{name}".lstrip("."), module, name, p


def add_distributions(
    model: nn.Module, chosen: Collection[Tensor], prior_sigma: float, rho: float, paired: bool
) -> None:
    """Give the `chosen` parameters a rho, in place. If `paired`, each rho follows its mean."""
    plain = [entry[1:] for entry in plain_parameters(model) if entry[3] in chosen]
    rhos = {p: nn.Parameter(torch.full_like(p, rho)) for p in chosen}
    # A padding row is never trained, unless another layer, such as a tied head, trains it.
    padding: dict[Tensor, int | None] = {}
    for module, name, p in plain:
        row = module.padding_idx if isinstance(module, _EMBEDDINGS) and name == "weight" else None
        padding[p] = row if padding.get(p, row) == row else None
    owners = {module for module, _, _ in plain}
    parts = {part.module: part for part in drawn_parameters(model)}
    turns = parts[model].turns if model in parts else Turns()
    for module in model.modules():
        if module not in parts and not owners.isdisjoint(module.modules()):
            parts[module] = DrawnParameters(module, prior_sigma, turns)
            module.register_load_state_dict_pre_hook(CheckpointHook())
    for module, name, p in plain:
        module.register_parameter(f"{name}_rho", rhos[p])
        parts[module].fixed_rows[name], parts[module].prior_sigma = padding[p], prior_sigma
        if isinstance(module, _EMBEDDINGS):
            module.sparse = False  # the KL divergence has a gradient in every row
    for module in owners if paired else ():
        own, rho_of = module._parameters, {name: f"{name}_rho" for name in parts[module].fixed_rows}
        for name in [name for name in own if name not in rho_of.values()]:
            own.update({key: own.pop(key) for key in (name, rho_of.get(name)) if key})


@stored
class CheckpointHook:
    """`_follow_checkpoint`, in a form that a pickle need not name by its module."""

    def __call__(self, model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        _follow_checkpoint(model, state, prefix)


def _follow_checkpoint(model: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
    """Before a state is loaded, give the model the distributions that the state has.

    Earlier releases stored linear layers and convolutions under the names of `BayesianLinear`,
    never tied their rhos, and gave other parameters no distribution. An empty rho says that.
    """
    modules = model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False)
    starts = {f"{name}.".lstrip("."): module for name, module in modules}
    renamed = {
        start + new: state.pop(start + old)
        for start, module in starts.items()
        for old, new in _LAYER_NAMES.items()
        if start + old in state and not hasattr(module, old) and hasattr(module, "weight")
    }
    state.update(renamed)
    plain = plain_parameters(model)
    frozen = {p for key, _, _, p in plain if f"{prefix}{key}_rho" in state and not p.requires_grad}
    if frozen:
        add_distributions(model, frozen, drawn_parameters(model)[0].prior_sigma, 0.0, True)
    parts = {part.module: part for part in drawn_parameters(model)}
    stored: dict[tuple[nn.Module, str], Tensor] = {}
    for start, module in starts.items():
        for name in parts[module].fixed_rows if module in parts else ():
            if renamed and start + name in state:
                state.setdefault(f"{start}{name}_rho", torch.empty(0))
            if f"{start}{name}_rho" in state:
                stored[module, name] = state[f"{start}{name}_rho"]
    loaded: dict[Tensor, Tensor] = {}
    # Of rhos that are no longer tied, one that is not empty stays with the user's optimiser.
    for (module, name), value in sorted(stored.items(), key=lambda item: -item[1].numel()):
        mean, rho = module.get_parameter(name), module.get_parameter(f"{name}_rho")
        if rho in loaded and (renamed or not torch.equal(loaded[rho].to(value), value)):
            module.register_parameter(f"{name}_rho", rho := nn.Parameter(rho.detach().clone()))
            parts[module].apart += (name,)
        loaded[rho] = value
        if value.shape != rho.shape and value.shape in ((0,), mean.shape):
            rho.data, rho.grad = rho.new_zeros(value.shape), None
            rho.requires_grad_(value.numel() > 0)
