"""Many steps: a warm-up that tunes the chains, and then the draws."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Generic, NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.memory import chunks, reserve
from bnncore.backend.pickles import stored
from bnncore.backend.progress import progress_bar
from bnncore.maths.linalg import quiet, stack
from bnncore.sampler.chains import Chains
from bnncore.sampler.dynamics import ChainState, Density, advance
from bnncore.typing import A, Rng

# How fast the step size follows the energy's error: during the warm-up, and after it. A slow rate
# adds no bias that can be measured, and lets a chain go on where the density gets narrower.
FAST, SLOW = 0.05, 0.002
_WINDOWS = 20
_ROUGH = 3  # the first windows, whose scales the later ones replace
_SETTLING = 3  # the last windows, in which only the step size changes
_NOISE_ENTRIES = 2**20


@stored
class Settings(NamedTuple):
    """The settings of `MCLMC`, which documents them."""

    tolerance: float
    memory: float | None


class _Carry(NamedTuple, Generic[A]):
    density: Density[A]
    tolerance: A
    rate: A
    state: ChainState[A]
    # For the warm-up: the summed squared changes in position and gradient, in the scale's units.
    squares: tuple[A, ...]
    rejected: A


def _step(carry: _Carry[A], inputs: tuple[A, ...]) -> tuple[_Carry[A], tuple[A, ...]]:
    density, tolerance, rate, old, squares, rejected = carry
    new, info = advance(density, old, inputs[0], tolerance, rate)
    if squares:
        moves, turns = squares
        squares = (
            moves + ((new.position - old.position) / old.scale) ** 2,
            turns + ((new.gradient - old.gradient) * old.scale) ** 2,
        )
    return _Carry(density, tolerance, rate, new, squares, rejected + info.rejected), ()


def _walk(carry: _Carry[A], steps: int, rate: float, rng: Rng) -> _Carry[A]:
    """So many more steps."""
    ops, like = backend_of(carry.rate), carry.state.position
    spans = list(chunks(steps, like.shape[0] * like.shape[1], _NOISE_ENTRIES))
    carry = carry._replace(rate=ops.xp.full_like(carry.rate, rate))
    for span, stream in zip(spans, ops.streams(rng, len(spans), like), strict=True):
        noise = ops.normal(stream, (span.stop - span.start, *like.shape), like)
        with quiet(like):  # a step that overflows is rejected
            carry, _ = ops.scan(_step, carry, (noise,))
    return carry


def _rescaled(state: ChainState[A], moves: A, turns: A, trust: float) -> ChainState[A]:
    """Scale the coordinates so that each one's gradient changes as fast as its position.

    That equilibrates the Hessian's rows, and for independent Gaussians it gives their deviations.
    Unlike a variance, it is known after a few steps, and also far from the mode. `trust` is this
    window's share in a running mean.
    """
    xp = backend_of(moves).xp
    least = 1e-4 * (moves + turns) + 1e-30  # so a scale changes at most tenfold, or not if unmoved
    change = (1 - trust + trust * (turns + least) / (moves + least)) ** -0.25
    # The step size takes the opposite of the typical change, and so stays about as good.
    typical = xp.exp(xp.mean(xp.log(change), axis=1))
    return replace(state, scale=state.scale * change, step_size=state.step_size / typical)


def _crossing(state: ChainState[A], visited: list[A]) -> A:
    """The steps that a chain takes to cross the region it has visited: the paper's first ``L``."""
    xp = backend_of(state.scale).xp
    spread = xp.var(xp.stack(visited) / state.scale, axis=0, correction=1)
    return xp.clip(xp.sqrt(xp.sum(spread, axis=1)) / state.step_size, min=1.0)


def _warm_up(carry: _Carry[A], settings: Settings, steps: int, streams: Iterator[Rng]) -> _Carry[A]:
    length, visited = -(-steps // _WINDOWS), list[A]()
    zeros = backend_of(carry.rate).xp.zeros_like(carry.state.position)
    for window in range(_WINDOWS if steps else 0):
        left, carry = _WINDOWS - window, carry._replace(squares=(zeros, zeros))
        carry = _walk(carry, length, FAST * min(1, left / (_SETTLING + 1)), next(streams))
        state, (moves, turns) = carry.state, carry.squares
        visited = [*visited[-7:], state.position]
        if left > _SETTLING:
            state = _rescaled(state, moves, turns, min(1, 2 / max(window - _ROUGH, 1)))
        if settings.memory is None and len(visited) == 8:
            state = replace(state, memory=_crossing(state, visited))
        carry = carry._replace(state=state)
    return carry


def run(
    density: Density[A],
    state: ChainState[A],
    settings: Settings,
    warm_up: int,
    count: int,
    thin: int,
    rng: Rng,
    progress: bool,
) -> tuple[Chains[A], ChainState[A]]:
    """Warm up, and then keep `count` draws that are `thin` steps apart, and the last state."""
    like = state.position
    ops, zeros = backend_of(like), backend_of(like).xp.zeros_like(state.step_size)
    reserve("The draws", (count, *like.shape), like, "Keep fewer draws")
    streams = iter(progress_bar(ops.streams(rng, _WINDOWS + count, like), "MCLMC", progress))
    carry = _Carry(density, zeros + settings.tolerance, zeros, state, (), zeros)
    carry = _warm_up(carry, settings, warm_up, streams)._replace(rejected=zeros)
    if not ops.compiles_by_shape():  # a second program would cost more than the sums do
        carry = carry._replace(squares=())
    positions, log_densities = [], []
    for _, stream in zip(range(count), streams, strict=False):
        carry = _walk(carry, thin, SLOW, stream)
        positions.append(carry.state.position)
        log_densities.append(carry.state.log_density)
    draws = stack(positions), stack(log_densities)
    return Chains(*draws, carry.state.step_size, carry.rejected / (count * thin)), carry.state
