"""Climbing a network's log posterior by Adam (Kingma and Ba, 2015), on random batches of rows."""

from typing import Generic, NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.memory import chunks
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like, place
from bnncore.sampler.density import NetworkDensity
from bnncore.tables.ensemble.prior import Posterior
from bnncore.typing import A, HostArray

BATCH = 512
_DECAY, _SQUARES_DECAY = 0.9, 0.99


class _Adam(NamedTuple, Generic[A]):
    posterior: Posterior[A] | NetworkDensity[A]
    position: A
    mean: A
    squares: A


def _step(state: _Adam[A], inputs: tuple[A, ...]) -> tuple[_Adam[A], tuple[A, ...]]:
    (posterior, position, mean, squares), (rate, rows) = state, inputs
    batch = posterior if rows.shape[0] == posterior.rows else posterior.on_rows(rows)
    gradient = batch(position)[1]
    mean = mean + (1 - _DECAY) * (gradient - mean)
    squares = squares + (1 - _SQUARES_DECAY) * (gradient * gradient - squares)
    position = position + rate * mean / (backend_of(mean).xp.sqrt(squares) + 1e-8)
    return _Adam(posterior, position, mean, squares), ()


def climb(
    posterior: Posterior[A] | NetworkDensity[A],
    position: A,
    steps: int,
    rng: HostArray,
    rate: float,
) -> A:
    """The positions ``(k, d)`` after so many steps, whose rate falls to 0 over the second half."""
    ops, host, rows = backend_of(position), numpy(), posterior.rows
    zeros, counts = ops.xp.zeros_like(position), host.arange(1, steps + 1)
    unbiased = host.sqrt(1 - _SQUARES_DECAY**counts) / (1 - _DECAY**counts)
    rates = rate * unbiased * host.minimum(1, 2 * (1 - counts / (steps + 1)))
    state = _Adam(posterior, position, zeros, zeros)
    for some in chunks(steps, BATCH, 2**18):
        batches = rng.integers(rows, size=(len(rates[some]), min(rows, BATCH)), dtype="int32")
        inputs = move_like(rates[some], position), place(batches, ops, ops.device(position))
        state, _ = ops.scan(_step, state, inputs)
    return state.position
