"""An ensemble of linearised networks, each with a Kronecker posterior around its mode."""

import functools
import operator
from dataclasses import replace

from bnncore.backend import backend_of
from bnncore.backend.memory import chunks
from bnncore.backend.progress import progress_bar
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.summary import Summary
from bnncore.sampler.density import NetworkDensity
from bnncore.tables.ensemble.ascent import BATCH, climb
from bnncore.tables.ensemble.fitted import Ensemble, Problem
from bnncore.tables.ensemble.prior import Posterior
from bnncore.tables.model import host_generator
from bnncore.typing import Array, HostArray

_ROUNDS, _RATE = 5, 0.01
_EPOCHS, _LEAST_STEPS = 100, 1000


def _summary(data: NetworkDensity, weights: Array) -> Summary:
    ops, network = backend_of(weights), data.network.with_weights(weights)

    def of(rows: slice) -> Summary:
        outputs, jacobians = network.linearize(ops.transpose(data.columns[:, rows]))
        targets, weight = data.targets[rows, ...], data.sample_weight[rows]
        return Summary.of(
            jacobians,
            outputs,
            targets,
            likelihood=data.likelihood,
            structure="kron",
            sample_weight=weight,
        )

    width = network.layers[-1].shape[0] * sum(layer.shape[1] for layer in network.layers)
    return functools.reduce(operator.add, map(of, chunks(data.rows, width)))


def _retuned(laplace: LaplaceApproximation, sizes: list[int], priors: HostArray) -> HostArray:
    """MacKay's (1992) update of each layer's prior precision."""
    host, ops = numpy(), backend_of(laplace.mean)
    starts = host.cumsum([0, *sizes[:-1]])
    variances, squares = (
        host.add.reduceat(ops.to_host(x).astype(float), starts)
        for x in (laplace.marginal_variances(), laplace.mean**2)
    )
    # One more weight, of size 1, keeps the precision finite for a layer that the data do not use.
    return (sizes - priors * variances + 1) / (squares + 1)


def _fit_member(
    problem: Problem, posterior: Posterior, steps: int, rng: HostArray
) -> LaplaceApproximation:
    host, like = numpy(), posterior.deviations
    sizes = [layer.size for layer in problem.network.layers]
    priors = host.asarray([layer.shape[1] / 2 for layer in problem.network.layers])
    start = posterior.starts(1, rng)
    weights = posterior.weights(start)[:, : sum(sizes)]  # these members have no linear path
    for _ in range(_ROUNDS):
        deviations = move_like(host.repeat(priors**-0.5, sizes), like)
        own = replace(posterior.data, prior_precision=deviations**-2)
        weights = climb(own, weights, steps // _ROUNDS, rng, _RATE)
        by_layer = {str(k): prior for k, prior in enumerate(priors.tolist())}
        summary = _summary(own, weights[0, :])
        laplace = LaplaceApproximation.from_summary(
            weights[0, :], summary, prior_precision=by_layer
        )
        priors = _retuned(laplace, sizes, priors)
    return laplace


def laplace_ensemble(
    problem: Problem, members: int | None, steps: int | None, draws: int, seed: int, progress: bool
) -> Ensemble:
    """Fit each member by Adam, between updates of its prior. Its `draws` are shared evenly."""
    posterior, members, rows = problem.posterior(), members or 4, len(problem.x)
    steps, weights, offsets = steps or max(_EPOCHS * rows // BATCH, _LEAST_STEPS), [], []
    for index in progress_bar(range(members), "Members", progress):
        rng = host_generator(seed, index)
        laplace = _fit_member(problem, posterior, max(steps, _ROUNDS), rng)
        half = laplace._offsets(-(-draws // (2 * members)), int(rng.integers(2**31)))
        ops = backend_of(half)
        weights.append(ops.to_host(laplace.mean))
        offsets.append(ops.to_host(ops.xp.concat([half, -half])))  # pairs leave the mean exact
    arrays = (numpy().stack(own).astype(float) for own in (weights, offsets))
    return Ensemble(problem.scaling, problem.link, problem.network, *arrays)
