"""The zeros of increasing functions, by Chandrupatla's (1997) bisection with interpolation."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from bnncore.backend import backend_of
from bnncore.maths.linalg import epsilon
from bnncore.typing import Array

_MOST_STEPS = 64


class Increasing(Protocol):
    """An elementwise function that is a record or a named tuple, so that a loop can carry it."""

    def __call__(self, x: Array) -> Array: ...


class _Bracket(NamedTuple):
    """Three points, each with its value on a first axis. The zero is between `new` and `other`."""

    new: Array
    other: Array
    dropped: Array


_State: TypeAlias = tuple[Increasing, _Bracket]


def _best(bracket: _Bracket) -> tuple[Array, Array, Array]:
    """The better end, the least step as a share of the bracket, and whether the search is over."""
    new, other, _ = bracket
    xp, eps = backend_of(new).xp, epsilon(new)
    best = xp.where(xp.abs(new[1, ...]) < xp.abs(other[1, ...]), new, other)
    least = eps * (1 + xp.abs(best[0, ...])) / xp.abs(other[0, ...] - new[0, ...])
    rise = xp.clip(xp.abs(other[1, ...] - new[1, ...]), max=1.0)  # a larger one may be a jump
    rounding = 16 * eps + least * rise  # of a value, and of its point
    return best[0, ...], least, ~((least < 0.5) & (xp.abs(best[1, ...]) > rounding))


def _step(state: _State, _: tuple[Array, ...]) -> tuple[_State, tuple[Array, ...]]:
    function, bracket = state
    xp = backend_of(bracket.new).xp
    (a, fa), (b, fb), (c, fc) = ((pair[0, ...], pair[1, ...]) for pair in bracket)
    best, least, done = _best(bracket)
    along, rise = (a - b) / (c - b), (fa - fb) / (fc - fb)
    smooth = (rise**2 < along) & ((1 - rise) ** 2 < 1 - along)
    share = fa / (fb - fa) * fc / (fb - fc) + (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
    share = xp.where(smooth, share, xp.full_like(a, 0.5))
    x = xp.where(done, best, a + xp.minimum(xp.maximum(share, least), 1 - least) * (b - a))
    value = function(x)
    same = (value > 0) == (fa > 0)
    moved = (
        xp.stack([x, value]),
        xp.where(same, bracket.other, bracket.new),
        xp.where(same, bracket.new, bracket.other),
    )
    kept = (xp.where(done, old, new) for old, new in zip(bracket, moved, strict=True))
    return (function, _Bracket(*kept)), ()


def _start(function: Increasing, ends: Array) -> _Bracket:
    xp = backend_of(ends).xp
    low, high = (xp.stack([ends[k, ...], function(ends[k, ...])]) for k in range(2))
    high = xp.where(low[1, ...] >= 0, low, high)
    low = xp.where(high[1, ...] < 0, high, low)
    return _Bracket(low, high, low)


def find_zero(
    function: Increasing, low: Array, high: Array, rounded: Callable[[Array], Array] | None = None
) -> Array:
    """Where `function` crosses 0, or the end that is nearest to that. Nothing may need gradients.

    Points and values should be of the order of 1, since both are resolved to the dtype's epsilon.
    A point that is going to be `rounded` is resolved only as far as that shows.
    """
    ops = backend_of(low)
    state = function, ops.fused(_start, function, ops.xp.stack([low, high]))
    if not ops.readable(state[1].new):
        state, _ = ops.scan(_step, state, (ops.xp.arange(_MOST_STEPS, device=ops.device(low)),))
        return _best(state[1])[0]
    for _ in range(_MOST_STEPS):
        state, _ = ops.fused(_step, state, ())
        best, _, done = ops.fused(_best, state[1])
        if rounded:
            done = done | (rounded(state[1].new[0, ...]) == rounded(state[1].other[0, ...]))
        if bool(ops.xp.all(done)):
            break
    return best
