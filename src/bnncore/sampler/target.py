"""A caller's density in the form that a compiled loop can carry, and the checks on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from bnncore.backend import backend_of
from bnncore.backend.records import RECORDS, Setting, record
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.factors.blocks import BlockFactor
from bnncore.maths.linalg import quiet
from bnncore.sampler.dynamics import ChainState, Density, rounding
from bnncore.typing import A

# A gradient may miss the log density's change by so many nats, and by this share of it.
_SLACK, _SHARE = 0.05, 0.01
_REACH = 100  # a line ends where the change is this many times the least that can be judged
_FIRST_LENGTH, _PIECES = 1e-6, 50


@dataclass(frozen=True)
class _Function(Setting, Generic[A]):
    """A plain function, which a tracer is to treat as a constant."""

    function: Callable[[A], tuple[A, A]]

    def __call__(self, position: A) -> tuple[A, A]:
        return self.function(position)

    def __hash__(self) -> int:
        return id(self.function)  # a callable object need not have a hash


@record()
class Target(Generic[A]):
    """A density. With a posterior's mean and `factor`, positions are in its whitened units."""

    density: Density[A]
    origin: A | None = None
    factor: BlockFactor | None = None

    @classmethod
    def of(cls, density: Density[A]) -> "Target[A]":
        """A record stays as it is, so that its arrays are not compiled into the loop."""
        return cls(density if type(density) in RECORDS else _Function(density))

    def located(self, position: A) -> A:
        """The positions in the density's own units."""
        if self.factor is None or self.origin is None:
            return position
        return self.origin + self.factor.color(position)

    def __call__(self, position: A) -> tuple[A, A]:
        ops = backend_of(position)  # the density may ask autograd to track what it is given
        log_density, gradient = self.density(ops.constant(self.located(position)))
        if self.factor is not None:
            gradient = ops.xp.concat(self.factor.whiten(gradient)[1], axis=1)
        return ops.constant(log_density), ops.constant(gradient)

    def first_answer(self, position: A) -> tuple[A, A]:
        """The same as a call, after a check that the answer has the form that steps rely on."""
        located = backend_of(position).constant(self.located(position))
        answer: object = self.density(located)
        wanted = [(tuple(shape), located.dtype) for shape in (located.shape[:1], located.shape)]
        parts = answer if isinstance(answer, tuple | list) else [answer]
        found = [(tuple(getattr(x, "shape", ())), getattr(x, "dtype", None)) for x in parts]
        if found != wanted:
            raise ShapeError(
                "density must return the log densities and the gradients of all chains, with the "
                f"shapes and dtypes {wanted}, but gave {found}."
            )
        return self(position)


def _compare_on_lines(target: Target[A], state: ChainState[A], least: A) -> tuple[A, A]:
    """Integrate the gradient along a line from each chain, by Simpson's rule in adaptive pieces.

    The results are whether that ever missed the log density's change by more than `least` and the
    rule's own error, and the largest change that was reached.
    """
    xp, near, near_gradient = backend_of(least).xp, state.position, state.gradient
    integral = doubt = reached = xp.zeros_like(least)
    length, wrong, reach = integral + _FIRST_LENGTH, integral > 0, _REACH * least
    for _ in range(_PIECES):
        far = near + length[:, None] * state.scale * state.velocity
        (log_density, gradient), middle = target(far), target((near + far) / 2)[1]
        trapezoid = xp.sum((near_gradient + gradient) * (far - near), axis=1) / 2
        simpson = (trapezoid + 2 * xp.sum(middle * (far - near), axis=1)) / 3
        change, error = log_density - state.log_density, xp.abs(simpson - trapezoid)
        size = xp.abs(change)
        # A piece that is too curved, or that crosses a bound, is tried again at half the length.
        taken = (error < _SHARE * xp.abs(simpson) + least / 10) & (size < 4 * reach)
        integral = xp.where(taken, integral + simpson, integral)
        doubt = xp.where(taken, doubt + error + _SHARE * xp.abs(simpson), doubt)
        reached = xp.where(taken, xp.maximum(reached, size), reached)
        wrong = wrong | (taken & (xp.abs(integral - change) > least + doubt))
        if bool(xp.all(wrong | (reached > reach))):
            break
        near = xp.where(taken[:, None], far, near)
        near_gradient = xp.where(taken[:, None], gradient, near_gradient)
        longer = xp.where(size + xp.abs(integral) < _SLACK / 10, 8 * length, 2 * length)
        length = xp.where(taken, longer, length / 2)
    return wrong, reached


def require_true_gradient(target: Target[A], state: ChainState[A]) -> None:
    """Refuse a gradient that is not the density's, from which the chains would draw all the same.

    A quarter of the chains must find that the two differ: a line can pass over a fine feature.
    """
    xp, blur = backend_of(state.position).xp, rounding(state.log_density)
    with quiet(state.position):
        wrong, reached = _compare_on_lines(target, state, _SLACK + blur)
    precision = "Compute it in float64, or leave constant terms out before they are added up."
    if float(xp.mean(xp.astype(wrong, blur.dtype))) >= 0.25:
        raise InvalidValueError(
            "The gradient that density returns does not match the changes in its log density. "
            "Check its sign and factors, and that the function has no jumps and draws no random "
            f"numbers. If all that is right, the log density is too coarsely rounded. {precision}"
        )
    if bool(xp.all(blur > _SLACK + reached / 4)):
        raise InvalidValueError(
            f"The log density is about {float(state.log_density[0]):.3g}, and its rounding hides "
            f"its changes, so the gradient cannot be checked against it. {precision}"
        )
