"""A model whose outputs are a dict: how they are joined, and each head's view of them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.gaussian import Gaussian
from bnncore.likelihoods.heads import Heads
from bnncore.networks.tap import Tap
from bnncore.posterior.level.choice import as_numbers
from bnncore.posterior.level.report import as_text


def named_outputs(result: object, names: Sequence[str]) -> list[Any]:
    """The arrays of these `names` in a model's dict or named tuple."""
    result = result._asdict() if hasattr(result, "_asdict") else result
    if not isinstance(result, Mapping) or not all(hasattr(result.get(k), "shape") for k in names):
        found = (
            f"the keys {list(result)}"
            if isinstance(result, Mapping)
            else f"a {type(result).__name__}"
        )
        raise InvalidValueError(
            f"The model must return a dict with arrays under the likelihood's keys {list(names)}, "
            f"but it returns {found}."
        )
    shapes = {name: tuple(result[name].shape) for name in names}
    if len({own[:1] for own in shapes.values()}) > 1 or any(len(x) > 2 for x in shapes.values()):
        raise ShapeError(f"Named outputs must all be (rows,) or (rows, c), but they are {shapes}.")
    return [result[name] for name in names]


def side_by_side(result: object, names: Sequence[str]) -> Any:
    """The named outputs as one array ``(n, c)``."""
    arrays = named_outputs(result, names)
    xp = backend_of(arrays[0]).xp
    return xp.concat([x if x.ndim == 2 else xp.reshape(x, (-1, 1)) for x in arrays], axis=1)


class Head(NamedTuple):
    """What predicts from some columns of the outputs or, without a `span`, from all of them."""

    likelihood: Likelihood
    temperature: float = 1.0
    span: slice | None = None
    is_vector: bool = False

    @classmethod
    def all_of(cls, joint: Heads) -> list["Head"]:
        found = []
        for own, scale, span, shape in zip(
            joint.members, joint.scales, joint.spans, joint.shapes, strict=True
        ):
            if own._level == "noise":
                own, scale = Gaussian(scale * cast(Gaussian, own).observation_noise()), 1.0
            found.append(cls(own, scale, span, not shape))
        return found

    def __str__(self) -> str:
        own = self.likelihood
        if (noise := own.observation_noise()) is not None:
            return f"{own.name}, noise_variance {as_text(as_numbers(noise))}"
        return f"{own.name}, temperature {self.temperature:.3g}" if own.takes_logits else own.name

    def view(self, tap: Tap) -> Tap:
        """The `tap` with only these outputs."""
        if self.span is None:
            return tap
        own = copy.copy(tap)
        own.readout = replace(tap.readout, classes=tuple(range(self.span.start, self.span.stop)))
        return own
