"""A likelihood from a log density that is written in torch."""

from collections.abc import Callable
from typing import ClassVar, TypeAlias

import torch
from torch import Tensor

from bnncore.likelihoods.derived import DerivedLikelihood

Density: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class LogDensity(DerivedLikelihood[Tensor]):
    """A likelihood whose curvature and gradient come from autograd.

    Without `sample`, the curvature is the Hessian at the targets, and a fit is refused if that is
    not positive semidefinite. Its posteriors predict the outputs only. To save
    them, declare a subclass with `~bnncore.extend.record`, and give it `function` as a method.

    Parameters
    ----------
    function
        ``function(outputs, targets)`` gives the log density, not a loss. The outputs are
        ``(..., c)``, and the result is ``(...)``, or ``(..., c)`` to be summed. The targets arrive
        in the outputs' dtype.
    sample
        ``sample(outputs)`` draws a target for each row from torch's global generator, which is
        seeded for the call and then restored. The curvature is then the Fisher information.
    samples
        The number of draws per row that estimate the Fisher information.

    Examples
    --------
    >>> counts = LogDensity(lambda f, y: torch.distributions.Poisson(f.exp()).log_prob(y))
    >>> counts.gradient(torch.zeros(1, 1), torch.full((1, 1), 3.0)).tolist()
    [[2.0]]
    """

    backend: ClassVar[str] = "torch"

    def __init__(
        self,
        function: Density,
        sample: Callable[[Tensor], Tensor] | None = None,
        *,
        samples: int = 256,
    ) -> None:
        super().__init__(function, sample, samples)

    def _differentiate(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        enabled = torch.is_grad_enabled()  # leaving inference mode would turn it on
        with torch.inference_mode(False), torch.set_grad_enabled(enabled):
            gradient: Tensor = torch.func.grad(function)(x.clone() if x.is_inference() else x)
        return gradient

    def _draw(self, outputs: Tensor, seed: int) -> Tensor:
        assert self.sample is not None
        with torch.random.fork_rng([outputs.device] if outputs.is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if outputs.is_cuda:
                torch.cuda.default_generators[outputs.device.index].manual_seed(seed)
            return self.sample(outputs)
