"""A likelihood for positive targets, such as waiting times or costs."""

import math
from typing import ClassVar

from bnncore import InvalidValueError
from bnncore.extend import Array, DiagonalRoot, Likelihood, backend_of, record


@record(tag="bnncore_extras.Gamma")
class Gamma(Likelihood):
    """Gamma-distributed targets with this `concentration`. The outputs are their log means."""

    name: ClassVar[str] = "gamma"
    concentration: float = 2.0

    def __post_init__(self) -> None:
        if not self.concentration > 0:
            raise InvalidValueError(f"concentration must be above 0, not {self.concentration}.")

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        xp, k = backend_of(outputs).xp, self.concentration
        ratio = targets * xp.exp(-outputs)
        logs = k * xp.log(k * ratio) - k * ratio - xp.log(targets) - math.lgamma(k)
        return xp.sum(logs, axis=-1)

    def fisher_root(self, outputs: Array, targets: Array) -> DiagonalRoot:
        # The Hessian is k * ratio, and the ratio averages to 1.
        xp = backend_of(outputs).xp
        return DiagonalRoot(xp.full_like(outputs, math.sqrt(self.concentration)))
