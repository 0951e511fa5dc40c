"""The mixture over Monte Carlo passes, for a likelihood that has only a density."""

from typing import Protocol

from bnncore.backend.inputs import Call, accept
from bnncore.backend.records import record
from bnncore.maths.axes import sum_by_row
from bnncore.maths.special import log_mean_exp
from bnncore.predictions.base import OutputPrediction
from bnncore.typing import A, Array, ArrayLike


class _Density(Protocol):
    def log_prob(self, outputs: Array, targets: Array) -> Array: ...
    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A: ...


@record()
class DrawnPrediction(OutputPrediction[A]):
    """The moments of `draws` ``(s, n, ...)`` of the outputs, and their mixture's `log_prob`."""

    likelihood: _Density = None  # type: ignore[assignment]
    draws: A = None  # type: ignore[assignment]

    def log_prob(self, y: ArrayLike[A]) -> A:
        call, (given,) = accept(y=y, like=self.mean)
        xp, draws = call.xp, self.draws[..., None] if self.draws.ndim == 2 else self.draws
        count, rows, *rest = draws.shape
        targets = self.likelihood.check_targets(call, "y", given, (rows, *rest))
        # The draws are laid along the rows, so the likelihood sees as many axes as in a fit.
        copies = xp.broadcast_to(targets, (count, *targets.shape))
        logs = self.likelihood.log_prob(
            xp.reshape(draws, (count * rows, *rest)),
            xp.reshape(copies, (count * rows, *targets.shape[1:])),
        )
        return sum_by_row(log_mean_exp(xp.reshape(logs, draws.shape[:-1])))
