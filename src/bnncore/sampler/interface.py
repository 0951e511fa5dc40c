"""The sampler as users call it."""

import math
from dataclasses import replace
from typing import Generic

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_axes, check_integer, check_number
from bnncore.backend.pickles import stored
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.factors.blocks import BlockFactor
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.sampler import runs
from bnncore.sampler.chains import Chains, report_disagreement, require_moving
from bnncore.sampler.diagnostics import LEAST_DRAWS
from bnncore.sampler.dynamics import ChainState, Density, StepInfo, advance, unit
from bnncore.sampler.target import Target, require_true_gradient
from bnncore.typing import A, ArrayLike, Rng


@stored
class MCLMC(Generic[A]):
    """Microcanonical Langevin Monte Carlo (Robnik et al., 2023), for any backend.

    `sample` does a whole run. `init` and `step` are pure, for a loop of your own.

    Parameters
    ----------
    density
        Maps positions ``(chains, d)`` to their log densities ``(chains,)``, up to a constant, and
        to the gradients ``(chains, d)``. A `NetworkDensity` is such a function.
    tolerance
        The mean squared error in the energy, for each dimension, to which the step size tunes
        itself. No step is corrected, so this sets the bias: about 1% of a variance by default.
    memory
        The number of steps over which a velocity is forgotten. By default `sample` tunes it.

    Examples
    --------
    >>> import numpy as np
    >>> sampler = MCLMC(lambda x: (-np.sum(x * x, axis=1) / 8, -x / 4))
    >>> sampler.sample(np.zeros((8, 3)), 1000, rng=0).draws.std(axis=(0, 1)).round().tolist()
    [2.0, 2.0, 2.0]
    """

    def __init__(
        self,
        density: Density[A],
        *,
        tolerance: float = 1e-4,
        memory: float | None = None,
    ) -> None:
        if not callable(density):
            raise InvalidValueError(f"density must be a function, not {type(density).__name__}.")
        self._target = Target.of(density)
        self._settings = runs.Settings(
            check_number("tolerance", tolerance, above=0),
            None if memory is None else check_number("memory", memory, above=0.5),
        )

    def init(self, position: ArrayLike[A], *, rng: Rng) -> ChainState[A]:
        """Start some chains, with random velocities and a short step.

        Parameters
        ----------
        position
            ``(chains, d)``, where the density is above 0. ``d`` is at least 2.
        rng
            An integer seed, or the backend's generator or key.

        Returns
        -------
        The state for `step`.
        """
        return self._start(self._target, position, rng)

    def _start(self, target: Target[A], given: ArrayLike[A], rng: Rng) -> ChainState[A]:
        call, (position,) = accept(position=given)
        check_axes("position", position, "chains", "d")
        if position.shape[0] == 0 or position.shape[1] < 2:
            raise ShapeError(
                f"position has shape {tuple(position.shape)}, but needs a chain, and two "
                "dimensions to turn in. Give a density of one variable a second, Gaussian one."
            )
        xp, position = call.xp, call.ops.constant(call.finite("position", position))
        log_density, gradient = target.first_answer(position)
        ones = xp.ones_like(log_density)
        return ChainState(
            position,
            call.finite("The log density at the start", log_density),
            call.finite("The gradient at the start", gradient),
            unit(call.ops.normal(rng, tuple(position.shape), position)),
            0.01 * math.sqrt(position.shape[1]) * ones,
            xp.ones_like(position),
            (self._settings.memory or 10.0) * ones,
        )

    def step(
        self, state: ChainState[A], *, rng: Rng, rate: float = runs.SLOW
    ) -> tuple[ChainState[A], StepInfo[A]]:
        """Move every chain by one step, which takes two gradients.

        Parameters
        ----------
        state
            What `init` or the last step gave.
        rng
            The backend's generator, or a key or seed that no other step has had.
        rate
            How fast the step size tunes itself. Begin a warm-up at about 0.05, and end it at the
            default. 0 fixes the step size.

        Returns
        -------
        The new state, and what happened.
        """
        like = state.position
        noise = backend_of(like).normal(rng, tuple(like.shape), like)
        return advance(self._target, state, noise, self._settings.tolerance, rate)

    def sample(
        self,
        start: ArrayLike[A] | LaplaceApproximation[A],
        draws: int = 1000,
        *,
        rng: Rng,
        warm_up: int = 1000,
        thin: int = 1,
        chains: int = 4,
        check: bool = True,
        progress: bool = True,
    ) -> Chains[A]:
        """Tune the chains, and then draw from them.

        The warm-up finds the step size, a scale for each coordinate, and the `memory`.

        Parameters
        ----------
        start
            The positions ``(chains, d)``. Or a Laplace posterior: the chains then start from its
            draws, and move in units in which it is a standard normal.
        draws
            The number of draws to keep from each chain.
        rng
            An integer seed, or the backend's generator or key.
        warm_up, thin
            The number of steps before the first draw, and from one draw to the next.
        chains
            The number of chains, if they start from a posterior.
        check
            Whether to test the gradient against the density, to refuse if a chain has stalled,
            and to warn if the chains disagree. No chain is ever dropped.
        progress
            Whether to show a progress bar on a terminal after two seconds.

        Returns
        -------
        The draws and their diagnostics.
        """
        draws, thin = check_integer("draws", draws, LEAST_DRAWS), check_integer("thin", thin)
        warm_up, target = check_integer("warm_up", warm_up, 0), self._target
        like = start.mean if isinstance(start, LaplaceApproximation) else accept(start=start)[1][0]
        ops = backend_of(like)
        first, second, third = ops.streams(rng, 3, like)
        if isinstance(start, LaplaceApproximation):
            factor = BlockFactor(start.factors)
            target = Target(target.density, like, factor)
            like = ops.normal(first, (check_integer("chains", chains), factor.draw_size), like)
        state = self._start(target, like, second)
        if check:
            require_true_gradient(target, state)
        found, state = runs.run(
            target, state, self._settings, warm_up, draws, thin, third, progress
        )
        flat = target.located(ops.xp.reshape(found.draws, (-1, like.shape[1])))
        found = replace(found, draws=ops.xp.reshape(flat, (draws, like.shape[0], -1)))
        if check:
            # At the start, with no scales known, the narrowest coordinates hid the others.
            require_true_gradient(target, state)
            require_moving(found)
            report_disagreement(found)
        return found
