"""Independent labels of yes or no."""

from typing import ClassVar, final

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.likelihoods.logits import LogitLikelihood
from bnncore.likelihoods.roots import DiagonalRoot
from bnncore.maths.special import log_sigmoid
from bnncore.typing import A


@final
@record()
class Bernoulli(LogitLikelihood):
    """One logit for each independent label, which ``likelihood="binary"`` stands for.

    Targets are from 0 to 1, in the shape of the outputs.
    """

    name: ClassVar[str] = "binary"
    binary: ClassVar[bool] = True

    def fisher_root(self, outputs: A, targets: A) -> DiagonalRoot:
        log_variance = log_sigmoid(outputs) + log_sigmoid(-outputs)
        return DiagonalRoot(backend_of(outputs).xp.exp(0.5 * log_variance))
