"""The trainer: passes over shuffled rows, in batches that grow from one row."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_integer, copy
from bnncore.backend.memory import chunks
from bnncore.backend.progress import progress_bar
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import map_arrays, move_like
from bnncore.errors import ShapeError
from bnncore.layers import layer_classes
from bnncore.layers import moments as network
from bnncore.networks.mlp import MLP
from bnncore.pbp.batches import default_batch, learn, schedule
from bnncore.pbp.prior import WeightPrior, refine
from bnncore.pbp.step import Belief
from bnncore.pbp.verdict import baseline_error, check_fit
from bnncore.predictions.base import Prediction
from bnncore.tables.model import FittedState, TableModel, host_generator
from bnncore.tables.scaling import Scaling
from bnncore.typing import A, Array, ArrayLike, Device, DType, Rng


@record(static=("layer_sizes", "seed", "rows_seen", "passes"))
class PBPState(FittedState):
    """Everything that a fitted `ProbabilisticBackpropagation` holds."""

    layer_sizes: tuple[int, ...]
    seed: int
    scaling: Scaling
    belief: Belief
    prior: WeightPrior
    rows_seen: int = 0
    passes: int = 0

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        sizes, scaling = self.layer_sizes, self.scaling
        wanted = [[(outputs, inputs + 1)] * 2 for inputs, outputs in itertools.pairwise(sizes)]
        found = [[tuple(x.shape) for x in layer] for layer in self.belief.layers]
        if found != wanted or (*scaling.x_mean.shape, *scaling.y_mean.shape) != (
            sizes[0],
            sizes[-1],
        ):
            raise ShapeError(f"The arrays do not fit layer_sizes {sizes}.")

    def estimator(self) -> "ProbabilisticBackpropagation":
        model = ProbabilisticBackpropagation(self.layer_sizes, seed=self.seed)
        model._state = self
        return model


def _one_pass(state: PBPState, x: Array, y: Array, largest: int) -> PBPState:
    belief, rows = state.belief, x.shape[0]
    order = host_generator(state.seed, state.passes + 1).permutation(rows)
    for start, stop, size in schedule(state.rows_seen, rows, largest):
        belief = learn(belief, x, y, order[start:stop], size)
    if largest == 1:
        belief, prior = refine(belief, state.prior, sequential=True)
    else:
        belief, prior = backend_of(x).speculate(refine, belief, state.prior, sequential=False)
    return replace(
        state, belief=belief, prior=prior, rows_seen=state.rows_seen + rows, passes=state.passes + 1
    )


class ProbabilisticBackpropagation(TableModel[PBPState]):
    """A Bayesian ReLU network for regression, trained without autodiff or a learning rate.

    This is the method of Hernández-Lobato and Adams (2015). The estimator standardises inputs and
    targets itself, and runs on the backend of the data.

    Parameters
    ----------
    layer_sizes
        The widths from the input to the output, such as ``[8, 50, 1]``.
    seed
        Fixes the initial weights and the order of the rows, in the same way on every backend.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 100)
    >>> model = ProbabilisticBackpropagation([1, 10, 1]).fit(x, 2 * x, epochs=10)
    >>> model.predict([-0.5, 0.5]).mean.round().tolist()
    [-1.0, 1.0]
    """

    def __init__(self, layer_sizes: Sequence[int], *, seed: int = 0) -> None:
        self.layer_sizes = network.check_sizes(layer_sizes)
        self.seed = check_integer("seed", seed, 0)

    def _initial_state(self, scaling: Scaling) -> PBPState:
        like, rng = scaling.y_mean, host_generator(self.seed, 0)
        host, layers = numpy(), []
        for inputs, outputs in itertools.pairwise(self.layer_sizes):
            layers.append(network.initial_moments(inputs, outputs, host.zeros(()), rng))
        gamma = host.full(like.shape, network.GAMMA_PRIOR)
        belief = Belief(tuple(layers), gamma, gamma, host.zeros(()))
        moved = map_arrays(partial(move_like, like=like), (belief, WeightPrior.initial(belief)))
        return PBPState(self.layer_sizes, self.seed, scaling, *moved)

    def _state_for_data(self, x: ArrayLike[A], y: ArrayLike[A]) -> PBPState:
        return self._initial_state(Scaling.of(x, y, (self.layer_sizes[0], self.layer_sizes[-1])))

    def _train(
        self,
        state: PBPState,
        x: ArrayLike[A],
        y: ArrayLike[A],
        epochs: int,
        batch_size: int | None,
        progress: bool,
    ) -> Self:
        state = replace(state, scaling=state.scaling.revised(x, y))
        inputs, targets = state.scaling.data(x, y)
        largest = (
            default_batch(inputs.shape[0])
            if batch_size is None
            else check_integer("batch_size", batch_size)
        )
        baseline = backend_of(inputs).speculate(baseline_error, state.belief, inputs, targets)
        for _ in progress_bar(range(check_integer("epochs", epochs)), "PBP", progress):
            state = _one_pass(state, inputs, targets, min(largest, inputs.shape[0]))
        check_fit(state.belief, inputs, targets, baseline)
        self._state = state
        return self

    def fit(
        self,
        x: ArrayLike[A],
        y: ArrayLike[A],
        epochs: int = 40,
        batch_size: int | None = None,
        *,
        progress: bool = True,
    ) -> Self:
        """Train from the beginning, and forget any earlier fit.

        A fit that predicts these rows far worse than their mean does raises an
        `InvalidValueError`, and the model stays as it was.

        Parameters
        ----------
        x
            The inputs, of shape ``(n, in)``, as an array of any backend or a data frame.
        y
            The targets, of shape ``(n,)`` or ``(n, out)``.
        epochs
            The number of passes over the rows.
        batch_size
            The largest number of rows in a step. 1 is the paper's method. The default is from 4 to
            256, depending on the number of rows.
        progress
            Whether to show a progress bar on a terminal after two seconds.

        Returns
        -------
        This estimator.
        """
        return self._train(self._state_for_data(x, y), x, y, epochs, batch_size, progress)

    def partial_fit(
        self,
        x: ArrayLike[A],
        y: ArrayLike[A],
        epochs: int = 1,
        batch_size: int | None = None,
        *,
        progress: bool = True,
    ) -> Self:
        """Continue training on these rows, which are standardised as the first ones were.

        Parameters
        ----------
        x
            The inputs, of shape ``(n, in)``, as an array of any backend or a data frame.
        y
            The targets, of shape ``(n,)`` or ``(n, out)``.
        epochs
            The number of passes over these rows.
        batch_size
            The largest number of rows in a step, as in `fit`.
        progress
            Whether to show a progress bar on a terminal after two seconds.

        Returns
        -------
        This estimator.
        """
        return self._train(
            self._state or self._state_for_data(x, y), x, y, epochs, batch_size, progress
        )

    def predict(self, x: ArrayLike[A]) -> Prediction[A]:
        """Compute the predictive distribution, in the units of the targets.

        Parameters
        ----------
        x
            Inputs of shape ``(n, in)``, on the backend of the training data.

        Returns
        -------
        A `Prediction` whose mean has shape ``(n, out)``, or ``(n,)`` if ``y`` was a vector.
        """
        scaling, belief = self.state.scaling, self.state.belief
        inputs = scaling.inputs(x)
        ops = backend_of(inputs)
        xp, runs = ops.xp, chunks(inputs.shape[0], max(self.layer_sizes), 2**16)
        parts = [ops.fused(network.propagate, belief.layers, inputs[rows, :]) for rows in runs]
        mean, variance = (xp.concat(column, axis=0) for column in zip(*parts, strict=True))
        restored = scaling.restore(mean, variance, belief.noise_variance)
        return replace(Prediction(*restored), columns=scaling.y_columns)

    @property
    def noise_variance(self) -> Any:
        """The expected noise variance of each output, as an array in the targets' units."""
        noise = self.state.belief.noise_variance
        return self.scaling.restore(noise, noise)[1]

    @property
    def skipped_updates(self) -> int:
        """How many updates of a single weight were left out because they were invalid."""
        return int(self.state.belief.skipped)

    def sample(self, count: int, *, rng: Rng) -> list[MLP]:
        """Draw networks from the posterior.

        Parameters
        ----------
        count
            The number of networks.
        rng
            An integer seed, or the backend's own generator or key.

        Returns
        -------
        A list of `MLP` networks. Each maps raw inputs ``(n, in)`` to raw targets ``(n, out)``.
        """
        scaling, layers = self.scaling, self.state.belief.layers
        ops, count = backend_of(scaling.x_mean), check_integer("count", count, 0)
        xp, drawn = ops.xp, []
        for (m, v), stream in zip(
            layers, ops.streams(rng, len(layers), scaling.x_mean), strict=True
        ):
            drawn.append(
                (m + xp.sqrt(v) * ops.normal(stream, (count, *m.shape), m)) * network.layer_scale(m)
            )
        last = drawn[-1] * scaling.y_scale[:, None]
        drawn[-1] = xp.concat([last[..., :-1], last[..., -1:] + scaling.y_mean[:, None]], axis=-1)
        return [MLP(tuple(layer[k, ...] for layer in drawn), scaling=scaling) for k in range(count)]

    def to_net(
        self, backend: str | None = None, *, dtype: DType = None, device: Device = None
    ) -> Any:
        """Copy the trained weights into a ``PBPNet`` of any backend.

        Parameters
        ----------
        backend
            The name of the backend. The default is that of the training data.
        dtype, device
            Those of the new network. They follow the training data if no `backend` is named, and
            are otherwise the defaults of that backend's ``PBPNet``.

        Returns
        -------
        The network, which works in the standardised units of `scaling`.
        """
        layers = self.state.belief.layers
        if backend is None:
            like = layers[0][0]
            backend = backend_of(like).name
            dtype = like.dtype if dtype is None else dtype
            device = backend_of(like).device(like) if device is None else device
        named = {} if dtype is None else {"dtype": dtype}
        net = layer_classes(backend)["PBPNet"](self.layer_sizes, device=device, rng=0, **named)
        net.set_moments(layers)
        return net

    def load_net(self, net: network.MomentNet) -> Self:
        """Take the weights of a ``PBPNet`` of any backend.

        An estimator that has not been fitted has no standardisation, and will use data as they are.

        Parameters
        ----------
        net
            A network with the same `layer_sizes`.

        Returns
        -------
        This estimator.
        """
        if tuple(net.layer_sizes) != self.layer_sizes:
            raise ShapeError(f"net has layer_sizes {net.layer_sizes}, not {self.layer_sizes}.")
        state = self._state
        if state is None:
            call, (first, last) = accept(first=net.layers[0].m, last=net.layers[-1].m)
            x, y = call.xp.zeros_like(first[0, :-1]), call.xp.zeros_like(last[:, 0])
            state = self._initial_state(Scaling(x, x + 1, y, y + 1))
        layers, like = [], state.scaling.x_mean
        for layer in net.layers:
            call, (m, v) = accept(m=move_like(layer.m, like), v=move_like(layer.v, like), like=like)
            m, v = call.ops.constant(m), call.ops.constant(v)
            layers.append((copy(call.finite("m", m)), copy(call.positive("v", v))))
        # The new variances may be large again, so the batches start again from one row.
        self._state = replace(
            state, belief=replace(state.belief, layers=tuple(layers)), rows_seen=0
        )
        return self
