"""The estimator: a mixture of the linearised posteriors of a few networks."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any, Self

from bnncore.backend import backend_of
from bnncore.backend.inputs import check_integer
from bnncore.backend.memory import reserve
from bnncore.backend.progress import progress_bar
from bnncore.backend.records import record
from bnncore.errors import ShapeError
from bnncore.maths.linalg import add_up
from bnncore.networks.mlp import MLP
from bnncore.predictions.mixture import MixturePrediction
from bnncore.tables.model import FittedState, TableModel, host_generator
from bnncore.tables.regressor.functions import RegressorFunctions, draw_functions
from bnncore.tables.regressor.member import Member, Trainer, initial_network
from bnncore.tables.scaling import Scaling
from bnncore.typing import A, Array, ArrayLike, Namespace, Rng

_UNTHREADED = 1000  # weights, up to which a second thread gains little, and can lose much


@record(static=("hidden", "steps", "seed"), relevance="d")
class RegressorState(FittedState):
    """Everything that a fitted `LaplaceRegressor` holds.

    `members` has all the members of the first output, then those of the second, and so on.
    """

    hidden: tuple[int, ...]
    steps: int
    seed: int
    scaling: Scaling
    members: tuple[Member, ...]
    relevance: Array

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        sizes = itertools.pairwise((self.scaling.x_mean.shape[0], *self.hidden, 1))
        wanted = [(outputs, inputs + 1) for inputs, outputs in sizes]
        if any(
            [tuple(x.shape) for x in member.network.layers] != wanted for member in self.members
        ):
            raise ShapeError(f"The networks do not have the layers {wanted}.")

    def estimator(self) -> "LaplaceRegressor":
        count = len(self.members) // self.scaling.y_mean.shape[0]
        model = LaplaceRegressor(self.hidden, members=count, steps=self.steps, seed=self.seed)
        model._state = self
        return model


def _relevance(squared_slopes: Sequence[Array], x: Array) -> Array:
    xp = backend_of(x).xp
    slopes = xp.sqrt(add_up(squared_slopes) / len(squared_slopes))
    return slopes * xp.astype(xp.any(xp.abs(x) > 0, axis=0), x.dtype)


class LaplaceRegressor(TableModel[RegressorState]):
    """A Bayesian network for regression on tables, with nothing to tune.

    Each member takes damped Gauss-Newton steps, while the marginal likelihood sets its noise and a
    prior for each input and layer (MacKay, 1992). The estimator standardises inputs and targets
    itself, and runs on the backend of the data.

    Parameters
    ----------
    hidden
        The widths of the hidden layers.
    members
        The number of networks in the mixture. Each output gets that many of its own.
    steps
        The number of Gauss-Newton steps that each member takes.
    seed
        Fixes the initial weights, in the same way on every backend.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.linspace(-2, 2, 50)
    >>> model = LaplaceRegressor(hidden=5, members=1).fit(x, x**2)
    >>> model.predict([-1.0, 1.0]).mean.round(1).tolist()
    [1.0, 1.0]
    """

    def __init__(
        self,
        hidden: Sequence[int] | int = (50,),
        *,
        members: int = 4,
        steps: int = 60,
        seed: int = 0,
    ) -> None:
        widths = hidden if isinstance(hidden, Sized) else (hidden,)
        self.hidden = tuple(check_integer("Each of hidden", width) for width in widths)
        if not self.hidden:
            raise ShapeError(
                "hidden needs at least one layer. For a linear model, use LaplaceApproximation."
            )
        self.members, self.steps = check_integer("members", members), check_integer("steps", steps)
        self.seed = check_integer("seed", seed, 0)

    def _trained(
        self, sizes: tuple[int, ...], x: Array, y: Array, progress: bool
    ) -> Iterator[Member]:
        ticks = range(self.members * y.shape[1] * self.steps)
        for tick in progress_bar(ticks, "LaplaceRegressor", progress):
            index, step = divmod(tick, self.steps)
            if step == 0:
                network = initial_network(sizes, host_generator(self.seed, index), x)
                trainer = Trainer(network, x, y[:, index // self.members][:, None])
            trainer.step(step)
            if step == self.steps - 1:
                yield trainer.member()

    def _reserve(self, sizes: tuple[int, ...], x: Array, networks: int) -> None:
        size = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))
        advice = "Use fewer hidden units or columns, or ProbabilisticBackpropagation"
        reserve(f"Full curvature over {size:,} weights", (size, size), x, advice, 0)
        kept = 2 * networks * min(size, x.shape[0])
        reserve("The members' curvatures and factors", (kept, size), x, advice, 0)

    def fit(self, x: ArrayLike[A], y: ArrayLike[A], *, progress: bool = True) -> Self:
        """Train from the beginning, and forget any earlier fit.

        Parameters
        ----------
        x
            The inputs, of shape ``(n, in)``, as an array of any backend or a data frame.
        y
            The targets, of shape ``(n,)`` or ``(n, out)``.
        progress
            Whether to show a progress bar on a terminal after two seconds.

        Returns
        -------
        This estimator.
        """
        scaling = Scaling.of(x, y)
        x, y = scaling.data(x, y)
        sizes, networks = (x.shape[1], *self.hidden, 1), self.members * y.shape[1]
        self._reserve(sizes, x, networks)
        ops = backend_of(x)
        is_small = sum(out * (size + 1) for size, out in itertools.pairwise(sizes)) <= _UNTHREADED
        with ops.one_thread() if is_small else contextlib.nullcontext():
            members = list(self._trained(sizes, x, y, progress))
        squares = [ops.speculate(Member.squared_slopes, member, x) for member in members]
        relevance = ops.speculate(_relevance, squares, x)
        self._state = RegressorState(
            self.hidden, self.steps, self.seed, scaling, tuple(members), relevance
        )
        return self

    def predict(self, x: ArrayLike[A]) -> MixturePrediction[A]:
        """Compute the predictive distribution, in the units of the targets.

        Parameters
        ----------
        x
            Inputs of shape ``(n, in)``, on the backend of the training data.

        Returns
        -------
        The equal mixture of the members' predictions. Its mean has shape ``(n, out)``, or ``(n,)``
        if ``y`` was a vector.
        """
        scaling, members = self.state.scaling, self.state.members
        inputs = scaling.inputs(x)
        xp: Namespace[Array] = backend_of(inputs).xp
        outputs = scaling.y_mean.shape[0]
        means, variances = zip(*(member.predict(inputs) for member in members), strict=True)
        noise = [xp.reshape(member.posterior.noise_variance, (1,)) for member in members]

        def by_member(columns: Sequence[Array]) -> Array:
            shape = (outputs, len(members) // outputs, columns[0].shape[0])
            return xp.permute_dims(xp.reshape(xp.stack(list(columns)), shape), (1, 2, 0))

        mixture = MixturePrediction.of(*scaling.restore(*map(by_member, (means, variances, noise))))
        return replace(mixture, columns=scaling.y_columns)

    def sample_functions(self, count: int, *, rng: Rng) -> RegressorFunctions[Any]:
        """Draw whole functions from the posterior, as Thompson sampling needs them.

        For each output, a function takes one member at random and a draw of its linearised
        network. So its value at any row has the mean and the variance that `predict` gives.

        Parameters
        ----------
        count
            The number of functions.
        rng
            An integer seed, or the backend's generator or key.

        Returns
        -------
        A callable that maps inputs ``(n, in)`` to values ``(count, n, out)``, or ``(count, n)`` if
        ``y`` was a vector. Its method ``gradient`` gives their slopes on any backend.

        Examples
        --------
        >>> import numpy as np
        >>> x = np.linspace(-2, 2, 50)
        >>> functions = LaplaceRegressor(5, members=1).fit(x, x**2).sample_functions(3, rng=0)
        >>> functions([-1.0, 1.0]).shape, functions.gradient([-1.0, 1.0]).shape
        ((3, 2), (3, 2, 1))
        """
        return draw_functions(self.state.scaling, self.state.members, count, rng)

    @property
    def relevance(self) -> Any:
        """Each input's root-mean-square slope over the training rows and the members.

        It has shape ``(in,)``, and is in standard deviations of the target per standard deviation
        of the input. It is near 0 for an input that the prior has switched off, and 0 for a
        constant one.
        """
        return self.state.relevance

    @property
    def networks(self) -> list[MLP]:
        """The members' networks, in the standardised units of `scaling`."""
        return [member.network for member in self.state.members]
