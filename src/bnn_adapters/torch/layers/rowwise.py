"""Finding the layers whose outputs can be drawn in place of their weights.

Local reparameterisation draws a weight anew for each vector that it multiplies. A row of the
model's outputs keeps its distribution only if it depends on one such product. What a ``forward``
of the user's own does cannot be known beforehand, so only torch's own modules count as proof.
"""

from collections import Counter

from torch import nn

from bnn_adapters.torch.layers.variational import BayesianLinear

_ROW_BY_ROW = (
    *(nn.Linear, BayesianLinear, nn.Identity, nn.Dropout, nn.AlphaDropout, nn.Tanh, nn.Sigmoid),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU),
    *(nn.Mish, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.LogSigmoid),
)


def _is_plain(module: nn.Module) -> bool:
    """Whether no hook and no ``forward`` of the instance's own changes what the class does."""
    own = vars(module).get("forward")
    return not (
        module._forward_hooks or module._forward_pre_hooks or getattr(own, "own_forward", own)
    )


def _keeps_rows_apart(module: nn.Module) -> bool:
    """Whether the module maps each row of a matrix to the same row of a matrix."""
    if type(module) is nn.LayerNorm or type(module) is nn.RMSNorm:
        return len(module.normalized_shape) == 1
    if type(module) is nn.Softmax or type(module) is nn.LogSoftmax:
        return module.dim in (1, -1)
    if type(module) is nn.BatchNorm1d:
        return not module.training and module.running_mean is not None
    return type(module) in _ROW_BY_ROW


def _steps(module: nn.Module) -> list[nn.Module]:
    """The modules that run one after the other when `module` is called."""
    if type(module) is nn.Sequential and _is_plain(module):
        return [step for child in module for step in _steps(child)]
    return [module]


def single_use_layers(model: nn.Module) -> list[nn.Module]:
    """The linear layers that run once, share no parameter, and whose rows never meet again."""
    layers: list[nn.Module] = []
    for step in reversed(_steps(model)):
        if not (_is_plain(step) and _keeps_rows_apart(step)):
            break
        if type(step) is nn.Linear:
            layers.append(step)
    if not layers:
        return []
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    return [layer for layer in layers if all(uses[id(p)] == 1 for p in layer.parameters())]
