"""The estimator: a mixture of the linearised posteriors of a few networks."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from bnncore.arrays.inputs import check_integer
from bnncore.arrays.memory import reserve
from bnncore.arrays.progress import progress_bar
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import ShapeError
from bnncore.likelihoods.prediction import MixturePrediction
from bnncore.models.mlp import MLP
from bnncore.models.regressor.member import Member, Trainer, initial_network
from bnncore.models.tables import FittedState, Scaling, TableModel, host_generator
from bnncore.typing import Array


@record(static=("hidden", "steps", "seed"), relevance="d")
class RegressorState(FittedState):
    """All of a fitted `LaplaceRegressor`. `members` has the first output's, then the second's."""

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


class LaplaceRegressor(TableModel[RegressorState]):
    """A Bayesian network for regression on tables, with nothing to tune.

    Each member takes damped Gauss-Newton steps, while the marginal likelihood sets its noise and a
    prior for each input and layer. It standardises inputs and targets itself, and runs on the
    backend of the data.

    Parameters
    ----------
    hidden
        The widths of the hidden layers.
    members
        The networks in the mixture. Each output gets its own.
    steps
        The Gauss-Newton steps of each.
    seed
        Fixes the first weights, alike on every backend.
    """

    def __init__(
        self,
        hidden: Sequence[int] | int = (50,),
        *,
        members: int = 4,
        steps: int = 60,
        seed: int = 0,
    ) -> None:
        widths = hidden if hasattr(hidden, "__len__") else (hidden,)
        self.hidden = tuple(check_integer("Each of hidden", width) for width in widths)  # type: ignore[union-attr]
        if not self.hidden:
            raise ShapeError(
                "hidden needs at least one layer. For a linear model, use LaplaceApproximation."
            )
        self.members, self.steps = check_integer("members", members), check_integer("steps", steps)
        self.seed = check_integer("seed", seed, 0)

    def _reserve(self, sizes: tuple[int, ...], x: Array, networks: int) -> None:
        size = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))
        advice = "Use fewer hidden units or columns, or ProbabilisticBackpropagation"
        reserve(f"Full curvature over {size:,} weights", (size, size), x, advice, 0)
        kept = 2 * networks * min(size, x.shape[0])
        reserve("The members' curvatures and factors", (kept, size), x, advice, 0)

    def fit(self, x: Any, y: Any, *, progress: bool = True) -> Self:
        """Train afresh on `x` ``(n, in)`` and `y` ``(n,)`` or ``(n, out)``.

        A progress bar appears after two seconds, unless `progress` is false.
        """
        scaling = Scaling.of(x, y)
        x, y = scaling.data(x, y)
        sizes, networks = (x.shape[1], *self.hidden, 1), self.members * y.shape[1]
        self._reserve(sizes, x, networks)
        members = []
        for turn in progress_bar(range(networks * self.steps), "LaplaceRegressor", progress):
            index, step = divmod(turn, self.steps)
            if step == 0:
                network = initial_network(sizes, host_generator(self.seed, index), x)
                trainer = Trainer(network, x, y[:, index // self.members][:, None])
            trainer.step(step)
            if step == self.steps - 1:
                members.append(trainer.member())
        xp = backend_of(x).xp
        slopes = xp.sqrt(sum(member.squared_slopes(x) for member in members) / networks)
        relevance = slopes * xp.astype(xp.any(x != 0, axis=0), x.dtype)
        self._state = RegressorState(
            self.hidden, self.steps, self.seed, scaling, tuple(members), relevance
        )
        return self

    def predict(self, x: Any) -> MixturePrediction:
        """The predictive mixture, in the targets' units. A flat ``y`` gives flat results."""
        scaling, members = self.state.scaling, self.state.members
        x = scaling.inputs(x)
        xp, outputs = backend_of(x).xp, scaling.y_mean.shape[0]
        means, variances = zip(*(member.predict(x) for member in members), strict=True)
        noise = [xp.reshape(member.posterior.noise_variance, (1,)) for member in members]

        def by_member(columns: Sequence[Array]) -> Array:
            shape = (outputs, len(members) // outputs, columns[0].shape[0])
            return xp.permute_dims(xp.reshape(xp.stack(list(columns)), shape), (1, 2, 0))

        mixture = MixturePrediction.of(*scaling.restore(*map(by_member, (means, variances, noise))))
        return replace(mixture, columns=scaling.y_columns)

    @property
    def relevance(self) -> Array:
        """Each input's root-mean-square slope over the training rows and the members.

        The unit is deviations of the target for one deviation of the input. An input that the
        prior has switched off is near 0, and a constant one is 0.
        """
        return self.state.relevance

    @property
    def networks(self) -> list[MLP]:
        """The members' networks, in the standardised units of `scaling`."""
        return [member.network for member in self.state.members]
