"""The prediction of a stack of posteriors."""

from dataclasses import field

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.maths.gaussian import log_density
from bnncore.predictions.base import Prediction, read_targets
from bnncore.typing import A, ArrayLike


@record()
class StackPrediction(Prediction[A]):
    """A Gaussian prediction whose arrays have so many `axes` of members before that of the rows."""

    axes: int = field(default=1, kw_only=True)

    def log_prob(self, y: ArrayLike[A]) -> A:
        logs = log_density(read_targets(self, "y", y)[1] - self.mean, self.total_variance)
        return backend_of(logs).xp.sum(logs, axis=-1) if logs.ndim > self.axes + 1 else logs
