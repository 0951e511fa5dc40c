"""A network's rows and layers, as the choice of its level needs them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like, place
from bnncore.errors import BnnError, InvalidValueError
from bnncore.likelihoods.base import Likelihood
from bnncore.maths.linalg import concat
from bnncore.networks.passes import NetworkRun, runs
from bnncore.networks.tap import Tap
from bnncore.posterior.level.estimate import Estimate, Estimator, LevelSample, Team
from bnncore.posterior.level.sample import KnownJacobians, Source
from bnncore.posterior.level.tangents import Weights
from bnncore.posterior.run import Jacobians, Run
from bnncore.typing import Array, HostArray

_MOST_WEIGHTS = 2**23  # in a larger model, the kernel has only the posterior's own layers
_SLOW_ROW = 2**19  # what a row costs if it goes through the model alone


def layer_weights(tap: Tap) -> dict[str, Weights]:
    np, state = numpy(), tap.state()
    hosts = {name: backend_of(state[name]).to_host(state[name]) for name in tap.parameter_names}
    hosts = {name: x if x.itemsize >= 4 else x.astype(np.float32) for name, x in hosts.items()}
    outputs = {p.name: p.layout.matrix_shape[0] for p in tap.parts if p.kind != "other"}
    return {
        p.name: Weights.of(p.pack(hosts), outputs.get(p.name), p.name in tap._last_layers)
        for p in tap.parts
    }


def _form(x: Any, rows: int) -> object:
    """What two batches must share to be joined. One that is not all arrays by row is unlike any."""
    if isinstance(x, Mapping | tuple):
        pairs = x.items() if isinstance(x, Mapping) else enumerate(x)
        return tuple((key, _form(item, rows)) for key, item in pairs)
    if hasattr(x, "shape"):
        return (tuple(x.shape[1:]), x.dtype) if tuple(x.shape[:1]) == (rows,) else object()
    return x if isinstance(x, bool | int | float | str | None) else object()


def _joined(first: Any, *others: Any) -> Any:
    if isinstance(first, Mapping):
        return {key: _joined(first[key], *(other[key] for other in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_joined, first, *others))
    if not hasattr(first, "shape"):
        return first
    if not (ops := backend_of(first)).compiles_by_shape():
        return concat([first, *others], axis=0)
    hosts = [ops.to_host(x) for x in (first, *others)]  # each new shape would be compiled
    return place(numpy().concatenate(hosts), ops, ops.device(first))


@dataclass(frozen=True)
class _Inputs:
    """A `Source` that holds a model's inputs, to run them again."""

    model: "ModelSample"
    inputs: object
    form: object
    most: int

    @property
    def entries(self) -> int:
        leaves = self.model.tap.leaves(self.inputs).values()
        return sum(math.prod(x.shape[1:]) for x in leaves)

    def take(self, rows: HostArray) -> "_Inputs":
        tap = self.model.tap
        return replace(self, inputs=tap.copy(tap.take(self.inputs, rows.tolist())))

    def join(self, others: Sequence["_Inputs"]) -> "_Inputs":
        inputs = (own.inputs for own in (self, *others))
        return replace(self, inputs=_joined(*inputs)) if others else self

    def along(
        self, outputs: HostArray, directions: HostArray, like: Array | None
    ) -> Iterator[Jacobians]:
        np, tap = numpy(), self.model.kernel_tap if like is None else self.model.tap
        for run in runs(tap, self.inputs, directions.shape[1]):
            before, now = outputs[run.rows].ravel(), backend_of(run.outputs).to_host(run.outputs)
            slack = run.linear.epsilon**0.3
            if before.size != now.size or not np.allclose(
                now.ravel(), before, slack, slack * np.median(abs(before)) + 1e-30
            ):
                raise InvalidValueError(
                    "Some rows give other outputs when they run again after the fit, so they "
                    "cannot show the error on unseen rows. Pass prior_precision= and, for "
                    '"regression", noise_variance=.'
                )
            own = directions[run.rows].reshape(run.shape[0], -1, *(run.shape[1:] or (1,)))
            yield run.along_rows(move_like(own, run.outputs))


class ModelSample(LevelSample):
    """A sample of a tapped model's rows. The kernel has all its layers, if it can afford to."""

    def __init__(self, tap: Tap, likelihood: Likelihood) -> None:
        self.tap = tap
        super().__init__(likelihood)

    def clear(self) -> None:
        super().clear()
        self.kernel_tap, self._surveyed, self._whole = self.tap, False, True

    def own_weights(self) -> Mapping[str, Weights]:
        return layer_weights(self.tap)

    def hold(self, run: Run) -> Source:
        assert isinstance(run, NetworkRun)
        if not self._surveyed:
            self._survey(run.inputs)
        rows = run.shape[0]
        if self.kernel_tap is self.tap and run.direct is not None and run.direct.shape[0] == rows:
            return KnownJacobians(run.jacobians())  # a head's inputs, which need no second pass
        return _Inputs(self, run.inputs, _form(run.inputs, rows), rows)

    def _survey(self, inputs: object) -> None:
        self._surveyed, sizes = True, self.tap._trainable_sizes()
        if sizes.keys() <= {*self.tap.parameter_names} or self.tap._subset == "all":
            return
        wide = self.tap._over_all() if sum(sizes.values()) <= _MOST_WEIGHTS else None
        try:
            if wide is not None:
                wide.prepare(inputs)
        except BnnError:  # the other layers need not have Jacobians
            wide = None
        self._whole = wide is not None
        if wide is not None and wide.parts != self.tap.parts:
            self.kernel_tap = wide

    def estimate(self, team: Team) -> tuple[Estimator, Estimate]:
        """The estimate, which falls back on the posterior's own layers if the others fail."""
        try:
            return (estimator := self._estimator(team)), estimator.estimate()
        except InvalidValueError:
            if not any(team.gather(lambda: self.kernel_tap is not self.tap)):
                raise
        self.kernel_tap, self._whole = self.tap, False
        return self.estimate(team)

    def _estimator(self, team: Team) -> Estimator:
        tap = self.kernel_tap
        frozen = sum(math.prod(x.shape) for x in tap.state().values()) // 16
        cost = tap.row_cost + tap.output_cost + frozen + _SLOW_ROW * tap._goes_by_row()
        cost = cost if any(isinstance(piece.source, _Inputs) for piece in self._pieces) else 0
        by_output = all(has_channels(self.tap, width) for width in self.widths)
        # A norm's scale starts at 1, so its size says nothing of what it has learnt.
        weights, others = layer_weights(tap), {p.name for p in tap.parts if len(p.shapes[0]) < 2}
        weights = {k: own for k, own in weights.items() if k not in others} or weights
        return Estimator(self, weights, self._whole, cost, by_output, team)


def has_channels(tap: Tap, width: int) -> bool:
    """Whether the outputs' last axis, of this `width`, holds features and not positions."""
    last = [part for part in tap.parts if part.name in tap._last_layers and part.kind != "other"]
    if all(tap._last_layers[part.name] <= 1 for part in last):
        return True
    return width == sum(part.layout.matrix_shape[0] for part in last)
