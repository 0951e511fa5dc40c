"""The draws of a run, and the checks on them."""

from collections.abc import Sequence
from typing import Generic

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, warn
from bnncore.maths.linalg import epsilon
from bnncore.sampler.diagnostics import effective_sample_size, split_r_hat
from bnncore.typing import A

MOST_REJECTED = 0.5  # a chain that rejects a larger share of its steps has stalled
_MOST_R_HAT = 1.1
_RANKED_DRAWS = 500  # are enough to show that much, and ranking more can outlast the sampling


@record(draws="s c d", log_density="s c", step_size="c", rejected="c")
class Chains(Generic[A]):
    """The draws that `MCLMC.sample` made after its warm-up.

    Attributes
    ----------
    draws, log_density
        ``(draws, chains, d)`` and ``(draws, chains)``.
    step_size
        Each chain's last step size, ``(chains,)``, in units of its own scale.
    rejected
        The share of each chain's steps that were rejected, ``(chains,)``.
    """

    draws: A
    log_density: A
    step_size: A
    rejected: A

    @property
    def r_hat(self) -> A:
        """The `split_r_hat` of each coordinate, ``(d,)``."""
        return split_r_hat(self.draws)

    @property
    def effective_sample_size(self) -> A:
        """The bulk `effective_sample_size` of each coordinate, ``(d,)``."""
        return effective_sample_size(self.draws)

    @property
    def tail_effective_sample_size(self) -> A:
        """The tail `effective_sample_size` of each coordinate, ``(d,)``."""
        return effective_sample_size(self.draws, tail=True)


def side_by_side(runs: Sequence[Chains[A]]) -> Chains[A]:
    """The chains of several runs of one length."""
    xp = backend_of(runs[0].draws).xp
    draws, *rest = zip(
        *((r.draws, r.log_density, r.step_size, r.rejected) for r in runs), strict=True
    )
    return Chains(xp.concat(draws, axis=1), *(xp.concat(parts, axis=-1) for parts in rest))


def require_moving(chains: Chains[A]) -> None:
    """Refuse if a chain has stalled. Each is judged alone, as a narrow mode's steps are short."""
    ops, draws = backend_of(chains.draws), chains.draws
    moves = ops.xp.abs(draws[1:, ...] - draws[:-1, ...])
    least = epsilon(draws) * ops.xp.mean(ops.xp.abs(draws), axis=0)
    still = ops.xp.any(ops.xp.mean(moves, axis=0) <= least, axis=1)
    stalled = ops.to_host(still | (chains.rejected > MOST_REJECTED))
    if stalled.any():
        raise InvalidValueError(
            f"The chains {stalled.nonzero()[0].tolist()} of {len(stalled)} stalled: most of their "
            "steps were rejected, or a coordinate moved by no more than its rounding. Raise "
            "warm_up, start them elsewhere, and transform away any hard bounds. Centre a "
            "coordinate that is far from 0 for its spread, or use float64."
        )


def report_disagreement(chains: Chains[A]) -> None:
    """Warn if R-hat is large, or if two chains never met, which many others would hide from it."""
    ops = backend_of(chains.draws)
    thinned = chains.draws[:: max(1, chains.draws.shape[0] // _RANKED_DRAWS), ...]
    xp, r_hat = ops.xp, ops.to_host(split_r_hat(thinned))
    apart = any(
        bool(xp.any(xp.max(xp.min(x, axis=0), axis=0) > xp.min(xp.max(x, axis=0), axis=0)))
        for x in (chains.draws, chains.log_density)
    )
    if apart or r_hat.max() > _MOST_R_HAT:
        warn(
            f"The chains disagree: split R-hat is {r_hat.max():.3g} in coordinate {r_hat.argmax()}"
            f"{', and some chains never met' if apart else ''}. Raise warm_up and thin. If they "
            "stay in separate modes, their numbers there do not show the modes' masses. For a "
            "network's weights pass check=False, and apply split_r_hat to the predictions."
        )
