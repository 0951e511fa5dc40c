"""A call that uses a chosen parameter, and that a layer rule has accepted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from bnn_adapters.torch.primitives import widened
from bnncore.extend import RuleMatch


@dataclass
class Use:
    """One call, with the names of its `weight` and `bias` where they are chosen parameters.

    Attributes
    ----------
    arguments
        The call's tensors, safe from what the model does to them later.
    term
        A zero that was added to the output. Its gradient is the output's, whatever is done to
        the output in place later.
    version
        The count of writes to the `output` when the model got it.
    """

    match: RuleMatch
    weight: str | None
    bias: str | None
    arguments: Mapping[str, Tensor]
    term: Tensor
    output: Tensor
    version: int
    positions: int
    features: int

    @classmethod
    def run(
        cls, match: RuleMatch, names: Mapping[str, str], stand_ins: Mapping[str, Tensor]
    ) -> "Use | None":
        """Make the call, with `stand_ins` for the parameters that `names` gives by their role.

        It saves for the backward pass what it always does, as a checkpoint requires when it runs
        the call again.
        """
        given = match.call.arguments
        own = {role: stand_ins[name] for role, name in names.items()}
        copies = {  # the model may go on to change these in place
            key: x.clone()
            for key, x in given.items()
            if isinstance(x, Tensor) and key not in ("weight", "bias")
        }
        # A copy of a tensor that is not contiguous could make the call take another kernel.
        alike = {key: x for key, x in copies.items() if given[key].is_contiguous()}
        output = match.call.changed(**alike, **own).run()
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return None
        positions, features = match.count(output.shape)
        term = output.new_zeros((), requires_grad=True).expand(output.shape)
        output = output + term
        weight, bias, version = names.get("weight"), names.get("bias"), output._version
        return cls(match, weight, bias, copies | own, term, output, version, positions, features)

    def inputs(self) -> Tensor:
        """What the weight multiplies, as ``(positions, width)``."""
        return widened(cast(Tensor, self.match.inputs(self.positions, **self.arguments)))

    def by_position(self, x: Tensor) -> Tensor:
        """Arrays like the output, stacked on a new first axis, as ``(k, positions, features)``."""
        return widened(self.match.layout.by_position(x, stacked=1))
