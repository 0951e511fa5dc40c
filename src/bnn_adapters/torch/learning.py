"""A prior that is learnt while a torch model trains."""

from collections.abc import Mapping

from torch import Tensor

import bnncore
from bnn_adapters.torch.inputs import require_module
from bnn_adapters.torch.layers.parameters import rho_ids
from bnncore.backend.records import record


@record(tag="bnn_adapters.torch.LearntPrior")
class LearntPrior(bnncore.LearntPrior[Tensor]):
    """`bnncore.LearntPrior` for a ``model`` that is an ``nn.Module``.

    Frozen parameters and variational rhos get no prior.

    Examples
    --------
    >>> import torch
    >>> from bnn_adapters.torch import fit_laplace
    >>> model, x, y = torch.nn.Linear(3, 2), torch.randn(20, 3), torch.randn(20, 2)
    >>> prior = LearntPrior.of(model)
    >>> loss = ((model(x) - y) ** 2 / prior.noise_variance).sum() / 2 + prior.penalty(model)
    >>> prior, laplace = prior.update(fit_laplace(model, [(x, y)], likelihood="regression"))
    >>> list(prior.precisions)
    ['weight', 'bias']
    """

    @staticmethod
    def _parameters(model: object) -> Mapping[str, Tensor]:
        return dict(require_module(model).named_parameters())

    @classmethod
    def _trained(cls, model: object) -> Mapping[str, Tensor]:
        named, rhos = cls._parameters(model).items(), rho_ids(require_module(model))
        return {name: x for name, x in named if x.requires_grad and id(x) not in rhos}
