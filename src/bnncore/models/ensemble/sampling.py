"""An ensemble by sampling: short climbs, and then a chain from each (Sommer et al., 2025)."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from bnncore.arrays.transfer import map_arrays, move_like
from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError, warn
from bnncore.models.ensemble.ascent import climb
from bnncore.models.ensemble.fitted import Diagnostics, Ensemble, Problem
from bnncore.models.ensemble.prior import initial_positions
from bnncore.models.sampler.chains import MOST_REJECTED, Chains, side_by_side
from bnncore.models.sampler.density import stack_outputs
from bnncore.models.sampler.diagnostics import LEAST_DRAWS, effective_sample_size, split_r_hat
from bnncore.models.sampler.interface import MCLMC
from bnncore.models.tables.model import host_generator

Spread: TypeAlias = Callable[[Sequence[Callable[[], Chains]]], Sequence[Chains]]
"""Calls some independent functions, in parallel if it likes, and gives their results in order."""

# No affordable run explores a network's posterior exactly. Long steps and a long memory cover more
# of it, which predicts better than a small bias does. But the bias widens the prior, so they are
# shorter where fewer rows hold the weights.
_TOLERANCE, _MEMORY, _AMPLE_ROWS = 0.01, 1000.0, 1000
_MEMORIES = 10  # the fewest in a chain, which would otherwise still be swinging from its start
_WARM_UP = 0.3
_RATE = 0.02  # Adam's, in units of the prior's deviations
# The steps of all chains together grow with the rows, until they reach a fixed amount of work.
_STEPS_PER_ROW, _MOST_WORK, _LEAST_STEPS, _LEAST_STEPS_IF_LONG = 64, 1.5e11, 4000, 8000
_GROUP_ROWS = 5000  # NumPy gains nothing from batching chains over more rows than this in all
_PROBE_ROWS = 32


class Plan(NamedTuple):
    """How many chains there are, how many steps each takes, and how many draws all keep."""

    chains: int
    steps: int
    draws: int

    @classmethod
    def of(cls, problem: Problem, chains: int | None, steps: int | None, draws: int) -> "Plan":
        """Choose what is None by the size of the table."""
        affordable = max(int(_MOST_WORK / problem.work), _LEAST_STEPS_IF_LONG)
        total = min(max(_STEPS_PER_ROW * problem.x.shape[0], _LEAST_STEPS), affordable)
        usual = 8 if total >= 4 * _LEAST_STEPS_IF_LONG else 4
        return cls(chains or usual, steps or total // usual, draws)


def _sample_group(
    problem: Problem, plan: Plan, count: int, seed: tuple[int, int], progress: bool
) -> Chains:
    """Run `count` chains side by side. Their draws are weights, in float64 on the host."""
    posterior, rng = problem.posterior(), host_generator(*seed)
    start = move_like(initial_positions(problem.network, count, rng), posterior.deviations)
    start = climb(posterior, start, plan.steps // 8 + 100, rng, _RATE)
    draws = max(-(-plan.draws // plan.chains), LEAST_DRAWS)
    draws = min(draws, max(round((1 - _WARM_UP) * plan.steps), LEAST_DRAWS))
    haste = min(len(problem.x) / _AMPLE_ROWS, 1.0)
    memory = min(haste * _MEMORY, max(plan.steps / _MEMORIES, 1.0))
    chains = MCLMC(posterior, tolerance=haste * _TOLERANCE, memory=memory).sample(
        start,
        draws,
        rng=int(rng.integers(2**31)),
        warm_up=round(_WARM_UP * plan.steps),
        thin=max(round((1 - _WARM_UP) * plan.steps / draws), 1),
        check=False,
        progress=progress,
    )
    xp = backend_of(start).xp
    weights = posterior.weights(xp.reshape(chains.draws, (draws * count, -1)))
    chains = replace(chains, draws=xp.reshape(weights, (draws, count, -1)))
    return map_arrays(lambda x: backend_of(x).to_host(x).astype(float), chains)


def _diagnostics(problem: Problem, chains: Chains) -> Diagnostics:
    draws, count, size = chains.draws.shape
    rows = problem.x[:: -(-len(problem.x) // _PROBE_ROWS)]
    outputs = stack_outputs(problem.network, chains.draws.reshape(-1, size), rows)
    seen = problem.head.identified(outputs).reshape(draws, count, -1)
    return Diagnostics(
        chains.step_size, chains.rejected, split_r_hat(seen), effective_sample_size(seen)
    )


def sample_ensemble(
    problem: Problem, plan: Plan, seed: int, spread: Spread, progress: bool
) -> Ensemble:
    """Sample the posterior. The result does not depend on how `spread` shares out the work."""
    size = max(_GROUP_ROWS // len(problem.x), 1) if problem.backend == "numpy" else plan.chains
    groups = numpy().array_split(range(plan.chains), -(-plan.chains // size))
    runs = [
        functools.partial(_sample_group, problem, plan, len(group), (seed, index), progress)
        for index, group in enumerate(groups)
    ]
    chains = side_by_side(spread(runs))
    # A chain that has stalled is still at a fitted network, so it stays, as in a deep ensemble.
    if stalled := int((chains.rejected > MOST_REJECTED).sum()):
        message = f"{stalled} of {plan.chains} chains stalled: most of their steps were rejected."
        if stalled == plan.chains:
            raise InvalidValueError(f"{message} {problem.head.stall_advice}")
        warn(f"{message} {problem.head.stall_advice}")
    weights = chains.draws.reshape(-1, chains.draws.shape[-1])
    found = _diagnostics(problem, chains)
    return Ensemble(problem.scaling, problem.head, problem.network, weights, None, found)
