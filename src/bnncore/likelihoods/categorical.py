"""One class of several."""

from functools import partial
from typing import ClassVar, Literal, final

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, check_option
from bnncore.backend.records import record
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.logits import LogitLikelihood
from bnncore.likelihoods.roots import SoftmaxRoot
from bnncore.maths.axes import by_rows
from bnncore.maths.softmax import centred_probit_log_probs, expected_log, precise_residuals
from bnncore.maths.special import log_softmax
from bnncore.typing import A, Array


@final
@record(static=("link",))
class Categorical(LogitLikelihood):
    """One class of several, by softmax, which ``likelihood="classification"`` stands for.

    Targets are class indices ``(...)`` or probabilities ``(..., c)``.

    Parameters
    ----------
    link
        How the logits' means and variances become probabilities. ``"centred_probit"`` first
        subtracts the logits' mean, which softmax ignores. ``"probit"`` takes them as they are.
    """

    name: ClassVar[str] = "classification"
    binary: ClassVar[bool] = False
    link: Literal["centred_probit", "probit"] = "centred_probit"

    def __post_init__(self) -> None:
        check_option("link", self.link, ("centred_probit", "probit"))

    def fisher_root(self, outputs: A, targets: A) -> SoftmaxRoot:
        return SoftmaxRoot(backend_of(outputs).xp.exp(0.5 * log_softmax(outputs)))

    def log_prob_and_gradient(self, outputs: Array, targets: Array) -> tuple[Array, Array | None]:
        if targets.shape != outputs.shape:
            return super().log_prob_and_gradient(outputs, targets)
        logs = log_softmax(outputs)
        probs = backend_of(logs).xp.exp(logs)
        return expected_log(targets, logs), precise_residuals(targets, probs)

    def _merged(self, call: Call, other: Likelihood) -> Likelihood:
        if not isinstance(other, Categorical):
            return super()._merged(call, other)
        # A summary that was saved with the plain link keeps it, on either side of the sum.
        return other if other.link == "probit" else self

    def _centred_classes(self, shape: tuple[int, ...]) -> int | None:
        return None if self.link == "probit" else shape[-1]

    def class_log_probs(self, mean: Array, variance: Array) -> Array:
        if self.link == "probit":
            return super().class_log_probs(mean, variance)
        logs = partial(backend_of(mean).speculate, centred_probit_log_probs)
        has_rows = mean.ndim > 1 and mean.shape == variance.shape
        return by_rows(logs, mean, variance) if has_rows else logs(mean, variance)
