"""What a call costs besides its arithmetic: small arrays, first calls, and changing batch sizes.

The arguments are any of ``small``, ``first`` and ``shapes``. Times are the process's CPU time,
with one thread for BLAS and torch, since a thread that waits by spinning would count too.
"""

import math
import os
import statistics
import sys
import time

import numpy as np
from common import isolated, show

import bnncore
from bnncore import LaplaceApproximation

STRUCTURES = "full", "qr", "diag", "kron", "ekfac", "lowrank"


def cpu_time(function, calls=1):
    start = time.process_time()
    for _ in range(calls):
        function()
    return (time.process_time() - start) / calls


def ratio(ours, floor):
    """The median seconds of `ours`, and its median ratio to a `floor` that takes turns with it."""
    pairs = [(cpu_time(ours, 100), cpu_time(floor, 300)) for _ in range(31)]
    return statistics.median(a for a, _ in pairs), statistics.median(a / b for a, b in pairs)


def small_calls(name):
    """Each call as ``function(check)``, with the same formula in the library's own operations."""
    xp, rng, (n, d) = __import__(name), np.random.default_rng(0), (24, 6)
    j, mean, log_std = (xp.asarray(rng.standard_normal((n, d))) for _ in range(3))
    w, r = xp.asarray(rng.standard_normal(d)), xp.asarray(rng.standard_normal(n))
    std, prior, noise, prior_std = xp.exp(0.3 * log_std), 2.0, 0.5, 1.5

    def evidence(check):
        return LaplaceApproximation.fit(
            w, j, r, prior_precision=prior, noise_variance=noise, check=check
        ).log_marginal_likelihood(check=check)

    def evidence_by_hand():
        lower = xp.linalg.cholesky(j.T @ j / noise + prior * xp.eye(d, dtype=j.dtype))
        constant = 0.5 * (d * math.log(prior) - n * math.log(math.tau * noise))
        return constant - 0.5 * (r @ r / noise + prior * (w @ w)) - xp.log(lower.diagonal()).sum()

    def kl(check):
        return bnncore.gaussian_kl(mean, std, prior_std=prior_std, check=check)

    def kl_by_hand():
        return (xp.log(prior_std / std) + (std**2 + mean**2) / (2 * prior_std**2) - 0.5).sum()

    return {"fit and evidence": (evidence, evidence_by_hand), "gaussian_kl": (kl, kl_by_hand)}


def measure_small(name):
    found = {}
    for label, (ours, floor) in small_calls(name).items():
        assert math.isclose(ours(True), floor())
        for check in (True, False):
            found[label, check] = ratio(lambda ours=ours, check=check: ours(check), floor)
    return found


def small():
    for name in ("numpy", "torch"):
        for (label, check), (seconds, times) in isolated(measure_small, name).items():
            value = f"{1e6 * seconds:.0f} us, {times:.1f} times the formula by hand"
            show(f"{name}: {label}, 24 x 6, check={check}", value, "7" if check else "4")


def table(rows=500, columns=20):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns)).astype("float32")
    return x, np.sin(x[:, 0]) + 0.1 * rng.standard_normal(rows).astype("float32")


def dense(jax):
    x, y = table()
    j, r, w, new, mean = jax.device_put([x, y, x[0], x[:100], y[:100]])
    return lambda: LaplaceApproximation.fit(w, j, r).tune().predict(new, mean).interval()


def kronecker(jax):
    from flax import linen

    from bnn_adapters.jax import fit_laplace

    dense, x = linen.Dense, table()[0]
    model = linen.Sequential([dense(64), linen.relu, dense(64), linen.relu, dense(10)])
    x, y, new = jax.device_put([x, x[:, :10].argmax(axis=1), x[:100]])
    params = jax.jit(model.init)(jax.random.key(0), x)
    options = {"likelihood": "classification", "subset": "all", "prior_precision": 1.0}
    return lambda: fit_laplace(model.apply, params, [(x, y)], **options).predict(new).probs


def pbp(jax):
    x, y = jax.device_put(table())
    return lambda: bnncore.ProbabilisticBackpropagation([20, 50, 1]).fit(x, y, epochs=5).state


def regressor(jax):
    x, y = jax.device_put(table())
    return lambda: bnncore.LaplaceRegressor(10, members=2, steps=20).fit(x, y).state


def measure_first(make):
    """The compilations and seconds of the first call, the seconds of later ones, and a floor.

    The floor is one compilation, of a product and a sum of squares.
    """
    import jax

    events, work = [], make(jax)
    x = jax.device_put(table(64, 8)[0])
    floors = [
        cpu_time(lambda: jax.jit(lambda x: ((x.T @ x) ** 2).sum())(x).block_until_ready())
        for _ in range(6)
    ]
    jax.monitoring.register_event_duration_secs_listener(lambda name, _, **__: events.append(name))
    times = [cpu_time(lambda: jax.block_until_ready(work()))]
    count = sum(name.endswith("backend_compile_duration") for name in events)
    times += [cpu_time(lambda: jax.block_until_ready(work())) for _ in range(5)]
    return count, times[0], statistics.median(times[1:]), statistics.median(floors[1:])


def measure_torch_kronecker():
    import torch
    from torch.nn import Linear, ReLU, Sequential

    from bnn_adapters.torch import fit_laplace

    x = torch.asarray(table()[0])
    model = Sequential(Linear(20, 64), ReLU(), Linear(64, 64), ReLU(), Linear(64, 10))
    batches, options = (
        [(x, x[:, :10].argmax(1))],
        {"likelihood": "classification", "subset": "all", "prior_precision": 1.0},
    )
    return statistics.median(
        cpu_time(lambda: fit_laplace(model, batches, **options).predict(x[:100]).probs)
        for _ in range(7)
    )


def first():
    cases = {
        "dense fit, tune, predict and interval, 500 x 20": (dense, 12),
        "Kronecker fit and predict, 20-64-64-10": (kronecker, 25),
        "PBP fit, 500 x 20": (pbp, 20),
        "LaplaceRegressor fit, 500 x 20": (regressor, 20),
    }
    for label, (make, most) in cases.items():
        count, seconds, later, floor = isolated(measure_first, make)
        value = (
            f"{count} compilations, {seconds:.2f} s, as long as {seconds / floor:.0f} small ones"
        )
        show(f"jax, first call: {label}", value, f"{most} compilations")
        if make is kronecker:
            times = later / isolated(measure_torch_kronecker)
            show("jax, later calls: the same", f"{1e3 * later:.0f} ms, {times:.1f} of torch's", "2")
        else:
            show("jax, later calls: the same", f"{1e3 * later:.0f} ms")


def count_graphs(structure):
    """The graphs that `torch.compile` makes for twelve batch sizes, or None if it gives up."""
    import torch

    graphs, x = [], torch.asarray(table(60, 5)[0])

    def linearize(x):
        return bnncore.LayerJacobian(x, x[:, :2, None] * x[:, None, 2:], bias=True), x[:, :2]

    summary = bnncore.Summary.of(*linearize(x), x[:, 3:], structure=structure, rank=4)
    posterior = LaplaceApproximation.from_summary(torch.ones(18), summary)

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def interval(x):
        return posterior.predict(*linearize(x)).interval()

    try:
        for rows in range(2, 50, 4):
            interval(x[:rows].clone())
    except torch._dynamo.exc.FailOnRecompileLimitHit:
        return None
    return len(graphs)


def shapes():
    for structure in STRUCTURES:
        count = isolated(count_graphs, structure)
        value = "it gives up" if count is None else f"{count} graphs"
        show(f'torch.compile: predict with "{structure}" on 12 batch sizes', value, "2")


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # for the new processes
    for part in sys.argv[1:] or ["small", "first", "shapes"]:
        {"small": small, "first": first, "shapes": shapes}[part]()
