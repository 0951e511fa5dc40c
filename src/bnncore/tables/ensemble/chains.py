"""An ensemble by sampling: short climbs, and then a chain from each (Sommer et al., 2025)."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.memory import chunks
from bnncore.backend.progress import progress_bar
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import map_arrays, move_like
from bnncore.errors import InvalidValueError, warn
from bnncore.sampler.chains import MOST_REJECTED, Chains, side_by_side
from bnncore.sampler.diagnostics import LEAST_DRAWS, effective_sample_size, split_r_hat
from bnncore.sampler.interface import MCLMC
from bnncore.tables.ensemble.ascent import climb
from bnncore.tables.ensemble.fitted import Diagnostics, Ensemble, Problem, outputs_of
from bnncore.tables.ensemble.link import Link
from bnncore.tables.ensemble.prior import Posterior
from bnncore.tables.model import host_generator
from bnncore.typing import Array, HostArray

Spread: TypeAlias = Callable[[Sequence[Callable[[], Chains]]], Iterable[Chains]]
"""Calls some independent functions, in parallel if it likes, and gives their results in order."""

# No affordable run explores a network's posterior exactly. Long steps and a long memory cover more
# of it, which predicts better than a small bias does. But the bias widens the prior, so they are
# shorter where fewer rows hold the weights.
_TOLERANCE, _MEMORY, _AMPLE_ROWS = 0.01, 1000.0, 1000
_FEW_ROWS, _LEAST_SHARE = 700, 0.01  # below so many rows, the tolerance soon falls to that share
_MEMORIES = 10  # the fewest in a chain, which would otherwise still be swinging from its start
_WARM_UP = 0.3
_RATE = 0.02  # Adam's, in units of the prior's deviations
# The steps of all chains together grow with the rows, until they reach a fixed amount of work.
_STEPS_PER_ROW, _MOST_WORK, _LEAST_STEPS, _LEAST_STEPS_IF_LONG = 64, 1.5e11, 4000, 8000
_GROUP_ROWS = 5000  # NumPy gains nothing from batching chains over more rows than this in all
_PROBE_ROWS = 32
_WIDE, _STAGES = 10, (0.03, 0.15, 1.0)  # in rows for each input; in shares of a whole climb
_STALLED = (
    "{} of {} chains stalled: most of their steps were rejected. If the targets have next to no "
    'noise somewhere, give them a larger resolution. Otherwise try method="laplace".'
)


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


def _start(problem: Problem, posterior: Posterior, count: int, steps: int, rng: HostArray) -> Any:
    """Positions from which the chains start: the end of a climb, which a close fit needs.

    In a wide table, the mode passes through all rows with no noise, and no chain would find its
    way back. Some rows that are left out then choose among the climb's stages.
    """
    host, like, rows = numpy(), posterior.deviations, len(problem.x)
    stages = [posterior.starts(count, rng)]
    if problem.weight.sum() >= _WIDE * problem.x.shape[1] or problem.link.likelihood.takes_logits:
        return climb(posterior, stages[0], steps, rng, _RATE)
    held = rng.permutation(rows)[: -(-rows // 10)]
    weight = move_like(problem.weight * ~host.isin(host.arange(rows), held), like)
    others = replace(posterior, data=replace(posterior.data, sample_weight=weight))
    for share in _STAGES:
        stages.append(climb(others, stages[-1], math.ceil(share * steps), rng, _RATE))

    def score(position: Array) -> float:
        weights = backend_of(like).to_host(posterior.weights(position)).astype(float)
        outputs = outputs_of(problem.network, *_split(problem, weights), problem.x[held])
        targets = host.broadcast_to(problem.y[held], (count, *problem.y[held].shape))
        return float(host.median(problem.standard_link.log_prob(outputs, targets)))

    return max(stages, key=score)


def _sample_group(
    problem: Problem, plan: Plan, count: int, seed: tuple[int, int], progress: bool
) -> Chains:
    """Run `count` chains side by side. Their draws are weights, in float64 on the host."""
    posterior, rng = problem.posterior(), host_generator(*seed)
    start = _start(problem, posterior, count, plan.steps // 8 + 100, rng)
    draws = max(-(-plan.draws // plan.chains), LEAST_DRAWS)
    draws = min(draws, max(round((1 - _WARM_UP) * plan.steps), LEAST_DRAWS))
    haste = min(len(problem.x) / _AMPLE_ROWS, 1.0)
    caution = max(min(haste, (len(problem.x) / _FEW_ROWS) ** 4), _LEAST_SHARE)
    memory = min(haste * _MEMORY, max(plan.steps / _MEMORIES, 1.0))
    chains = MCLMC(posterior, tolerance=_TOLERANCE * caution, memory=memory).sample(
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


def _split(problem: Problem, draws: HostArray) -> tuple[HostArray, HostArray]:
    """All `draws` of the network's weights, and those of the linear path."""
    size, draws = len(problem.network.weights), draws.reshape(-1, draws.shape[-1])
    return draws[:, :size].copy(), draws[:, size:].reshape(len(draws), problem.link.width, -1)


def _diagnostics(problem: Problem, chains: Chains) -> Diagnostics:
    rows = problem.x[:: -(-len(problem.x) // _PROBE_ROWS)]
    outputs = outputs_of(problem.network, *_split(problem, chains.draws), rows)
    if problem.link.likelihood.takes_logits:  # softmax cannot see what they share
        outputs = outputs - outputs.mean(-1, keepdims=True)
    seen = outputs.reshape(*chains.draws.shape[:2], -1)
    return Diagnostics(
        chains.step_size, chains.rejected, split_r_hat(seen), effective_sample_size(seen)
    )


def _balanced(problem: Problem, weights: HostArray, slopes: HostArray) -> Link:
    """The link under which the predicted counts or amounts add up to those of the training rows.

    Where the tail is long, a likelihood that is only roughly right can miss that sum by a third.
    """
    link, standard, total = problem.link, problem.standard_link, 0.0
    y, exposure = problem.y.T if link.is_exposed else (problem.y, None)
    if link.outputs[0] is None or not y.any():
        return link
    for rows in chunks(len(y), 1, 1024):
        outputs = outputs_of(problem.network, weights, slopes, problem.x[rows])
        outputs = standard.restored(outputs, None if exposure is None else exposure[rows])
        total += standard.means(outputs).mean(0) @ problem.weight[rows]
    floor, unit, power = link.outputs[0]
    mean = floor, unit * float(y @ problem.weight / total), power
    return replace(link, outputs=(mean, *link.outputs[1:]))


def sample_ensemble(
    problem: Problem, plan: Plan, seed: int, spread: Spread, progress: bool
) -> Ensemble:
    """Sample the posterior. The result does not depend on how `spread` shares out the work."""
    size = max(_GROUP_ROWS // len(problem.x), 1) if problem.backend == "numpy" else plan.chains
    groups = numpy().array_split(range(plan.chains), -(-plan.chains // size))
    alone = progress and len(groups) == 1  # otherwise one bar counts the groups
    runs = [
        functools.partial(_sample_group, problem, plan, len(group), (seed, index), alone)
        for index, group in enumerate(groups)
    ]
    counted = zip(progress_bar(runs, "Chains", progress and not alone), spread(runs), strict=True)
    chains = side_by_side([own for _, own in counted])
    # A chain that has stalled is still at a fitted network, so it stays, as in a deep ensemble.
    if stalled := int((chains.rejected > MOST_REJECTED).sum()):
        if stalled == plan.chains:
            raise InvalidValueError(_STALLED.format(stalled, plan.chains))
        warn(_STALLED.format(stalled, plan.chains))
    (weights, slopes), found = _split(problem, chains.draws), _diagnostics(problem, chains)
    link = _balanced(problem, weights, slopes)
    return Ensemble(problem.scaling, link, problem.network, weights, None, found, slopes)
