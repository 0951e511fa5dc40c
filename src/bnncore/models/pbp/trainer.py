"""The trainer: passes over shuffled rows, in batches that grow from one row."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from bnncore.arrays.inputs import accept, check_integer, copy
from bnncore.arrays.memory import chunks
from bnncore.arrays.progress import progress_bar
from bnncore.arrays.transfer import move_like
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.errors import ShapeError
from bnncore.likelihoods.prediction import Prediction
from bnncore.models.layers import layer_classes
from bnncore.models.mlp import MLP
from bnncore.models.pbp import network
from bnncore.models.pbp.batches import default_batch, learn, schedule
from bnncore.models.pbp.prior import WeightPrior, refine
from bnncore.models.pbp.step import Belief
from bnncore.models.pbp.verdict import baseline_error, check_fit
from bnncore.models.tables import FittedState, Scaling, TableModel, host_generator
from bnncore.typing import Array


@record(static=("layer_sizes", "seed", "rows_seen", "passes"))
class PBPState(FittedState):
    """All of a fitted `ProbabilisticBackpropagation`."""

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
    belief, prior = refine(belief, state.prior, sequential=largest == 1)
    return replace(
        state, belief=belief, prior=prior, rows_seen=state.rows_seen + rows, passes=state.passes + 1
    )


class ProbabilisticBackpropagation(TableModel[PBPState]):
    """A Bayesian ReLU network for regression, trained without autodiff or a learning rate.

    It standardises inputs and targets itself, and runs on the backend of the data.

    Parameters
    ----------
    layer_sizes
        The widths from the input to the output, such as ``[8, 50, 1]``.
    seed
        Fixes the first weights and the order of the rows, alike on every backend.
    """

    def __init__(self, layer_sizes: Sequence[int], *, seed: int = 0) -> None:
        self.layer_sizes = network.check_sizes(layer_sizes)
        self.seed = check_integer("seed", seed, 0)

    def _fresh(self, scaling: Scaling) -> PBPState:
        like, rng = scaling.y_mean, host_generator(self.seed, 0)
        xp, blank = backend_of(like).xp, numpy().zeros(())
        layers = []
        for inputs, outputs in itertools.pairwise(self.layer_sizes):
            m, v = network.initial_moments(inputs, outputs, blank, rng)
            layers.append((move_like(m, like), move_like(v, like)))
        gamma = xp.full_like(like, network.GAMMA_PRIOR)
        belief = Belief(tuple(layers), gamma, gamma, xp.zeros_like(like[0]))
        return PBPState(self.layer_sizes, self.seed, scaling, belief, WeightPrior.initial(belief))

    def _start(self, x: Any, y: Any) -> PBPState:
        return self._fresh(Scaling.of(x, y, (self.layer_sizes[0], self.layer_sizes[-1])))

    def _train(
        self, state: PBPState, x: Any, y: Any, epochs: int, batch_size: int | None, progress: bool
    ) -> Self:
        state = replace(state, scaling=state.scaling.revised(x, y))
        x, y = state.scaling.data(x, y)
        largest = (
            default_batch(x.shape[0])
            if batch_size is None
            else check_integer("batch_size", batch_size)
        )
        baseline = baseline_error(state.belief, x, y)
        for _ in progress_bar(range(check_integer("epochs", epochs)), "PBP", progress):
            state = _one_pass(state, x, y, min(largest, x.shape[0]))
        check_fit(state.belief, x, y, baseline)
        self._state = state
        return self

    def fit(
        self,
        x: Any,
        y: Any,
        epochs: int = 40,
        batch_size: int | None = None,
        *,
        progress: bool = True,
    ) -> Self:
        """Train afresh on `x` ``(n, in)`` and `y` ``(n,)`` or ``(n, out)``.

        `batch_size` is the most rows in a step: 1 is the paper's method, and the default is from 4
        to 256, by the size of the data. A fit that ends far worse on these rows than their mean
        warns, and raises `InvalidValueError` if most rows are lost; the model then stays as it was.
        A progress bar appears after two seconds, unless `progress` is false.
        """
        return self._train(self._start(x, y), x, y, epochs, batch_size, progress)

    def partial_fit(
        self,
        x: Any,
        y: Any,
        epochs: int = 1,
        batch_size: int | None = None,
        *,
        progress: bool = True,
    ) -> Self:
        """Go on training with these rows, standardised as the first ones were."""
        return self._train(self._state or self._start(x, y), x, y, epochs, batch_size, progress)

    def predict(self, x: Any) -> Prediction:
        """The predictive distribution, in the targets' units. A flat ``y`` gives flat results."""
        scaling, belief = self.state.scaling, self.state.belief
        x = scaling.inputs(x)
        xp = backend_of(x).xp
        runs = chunks(x.shape[0], max(self.layer_sizes), 2**16)
        parts = [backend_of(x).fused(network.propagate, belief.layers, x[rows, :]) for rows in runs]
        mean, variance = (xp.concat(column, axis=0) for column in zip(*parts, strict=True))
        restored = scaling.restore(mean, variance, belief.noise_variance)
        return replace(Prediction(*restored), columns=scaling.y_columns)

    @property
    def noise_variance(self) -> Array:
        """The expected noise variance of each output, in the targets' units."""
        noise = self.state.belief.noise_variance
        return self.scaling.restore(noise, noise)[1]

    @property
    def skipped_updates(self) -> int:
        """How many updates of a single weight were left out because they were invalid."""
        return int(self.state.belief.skipped)

    def sample(self, count: int, *, rng: Any) -> list[MLP]:
        """Draw networks from the posterior. Each maps raw inputs to ``(n, out)`` raw targets."""
        scaling, layers = self.scaling, self.state.belief.layers
        ops, count = backend_of(scaling.x_mean), check_integer("count", count, 0)
        xp, drawn = ops.xp, []
        for (m, v), stream in zip(
            layers, ops.streams(rng, len(layers), scaling.x_mean), strict=True
        ):
            drawn.append(
                (m + xp.sqrt(v) * ops.normal(stream, (count, *m.shape), m)) * network.layer_scale(m)
            )
        weight = drawn[0][..., :-1] / scaling.x_scale
        bias = drawn[0][..., -1:] - xp.sum(weight * scaling.x_mean, axis=-1, keepdims=True)
        drawn[0] = xp.concat([weight, bias], axis=-1)
        last = drawn[-1] * scaling.y_scale[:, None]
        drawn[-1] = xp.concat([last[..., :-1], last[..., -1:] + scaling.y_mean[:, None]], axis=-1)
        return [MLP(tuple(layer[k, ...] for layer in drawn)) for k in range(count)]

    def to_net(self, backend: str | None = None, *, dtype: Any = None, device: Any = None) -> Any:
        """A `PBPNet` of that backend (by default the data's) with the trained weights.

        It works in the standardised units of `scaling`.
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

    def load_net(self, net: Any) -> Self:
        """Take the weights of any backend's `PBPNet`. Before a fit, the data are not scaled."""
        if tuple(net.layer_sizes) != self.layer_sizes:
            raise ShapeError(f"net has layer_sizes {net.layer_sizes}, not {self.layer_sizes}.")
        state = self._state
        if state is None:
            call, (first, last) = accept(first=net.layers[0].m, last=net.layers[-1].m)
            x, y = call.xp.zeros_like(first[0, :-1]), call.xp.zeros_like(last[:, 0])
            state = self._fresh(Scaling(x, x + 1, y, y + 1))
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
