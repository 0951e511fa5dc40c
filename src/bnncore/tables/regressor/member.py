"""One network, fitted by Levenberg-Marquardt steps between updates of its prior and noise."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.backend.memory import chunks
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.full import Full
from bnncore.curvature.qr import QR
from bnncore.errors import NotPositiveDefiniteError, ShapeError
from bnncore.factors.base import Factor
from bnncore.likelihoods.gaussian import Gaussian
from bnncore.maths.layout import Layers, Layout
from bnncore.maths.linalg import add_up, transpose
from bnncore.networks.mlp import MLP, factored
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.posterior.fitting import Plan, fit
from bnncore.posterior.run import KnownRun, Labelled
from bnncore.posterior.summary import Summary
from bnncore.tables.regressor.groups import Groups
from bnncore.typing import Array, HostArray

_WARM_UP, _TUNE_EVERY = 10, 3
_TRIES = 10
_ENTRIES = 2**20


@record()
class Member:
    """A network for one standardised output, and its posterior."""

    network: MLP
    posterior: LaplaceApproximation

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        if self.network.weights.shape != self.posterior.mean.shape:
            raise ShapeError("The network and its posterior differ in size.")

    def predict(self, x: Array) -> tuple[Array, Array]:
        """The mean and the model's variance, each ``(n,)``."""
        means, variances = [], []
        for rows in chunks(x.shape[0], self.posterior.mean.shape[0], _ENTRIES):
            outputs, jacobian = factored(self.network, x[rows, :])
            means.append(outputs[:, 0])
            variances.append(jacobian.variances(self.posterior.factors[0])[:, 0, 0])
        return backend_of(x).xp.concat(means), backend_of(x).xp.concat(variances)

    def squared_slopes(self, x: Array) -> Array:
        """The mean square of the output's slope in each input."""
        ops, sums = backend_of(x), []
        for rows in chunks(x.shape[0], self.posterior.mean.shape[0], _ENTRIES):
            gradients = self.network.linearize(x[rows, :])[1]["0"].gradients
            assert gradients is not None
            slopes = ops.matmul(gradients[:, 0, :], self.network.layers[0][:, :-1])
            sums.append(ops.sum_squares(transpose(slopes)))
        return add_up(sums) / x.shape[0]


def initial_network(sizes: Sequence[int], rng: HostArray, like: Array) -> MLP:
    """Corners spread over the standardised inputs, and an output near 0."""
    host, layers = numpy(), []
    for depth, (inputs, outputs) in enumerate(itertools.pairwise(sizes), start=2):
        weight_scale, bias_scale = (0.3, 0.0) if depth == len(sizes) else (1.0, 1.0)
        scales = host.asarray([weight_scale / math.sqrt(inputs)] * inputs + [bias_scale])
        layers.append(move_like(rng.standard_normal((outputs, inputs + 1)) * scales, like))
    return MLP(tuple(layers), "squareplus")


class _Point(NamedTuple):
    """A network with its flat weights, and ``J'J``, the totals and ``J'r`` there."""

    network: MLP
    weights: Array
    curvature: Curvature
    totals: Array
    gradient: Array


def _runs(x: Array, y: Array, size: int) -> Iterator[tuple[Array, Array]]:
    for rows in chunks(x.shape[0], size, max(_ENTRIES, size * size // 2)):
        yield x[rows, :], y[rows, :]


def _layers(weights: Array) -> Layers:
    return (("weights", weights.shape[0]),)


def _linearize(network: MLP, x: Array, y: Array, noise: Array, structure: Structure) -> _Point:
    weights, gradients = network.weights, []

    def read() -> Iterator[Labelled]:
        for inputs, targets in _runs(x, y, weights.shape[0]):
            outputs, jacobian = factored(network, inputs)
            run = KnownRun(outputs, outputs.shape, {"weights": jacobian})
            gradients.append(jacobian._gradient(targets - outputs))
            yield Labelled(run, targets, None)

    plan = Plan(Gaussian(noise), Layout((_layers(weights),)), [structure])
    (curvature,), totals = fit(accept(like=x)[0], plan, read, weights)
    return _Point(network, weights, curvature, totals, add_up(gradients))


def _factor(curvature: Curvature, prior: Array, noise: Array, damping: float) -> Factor:
    call, (own,) = accept(damping=damping, like=prior)
    return curvature.operator().factorize(call, prior + own / noise, noise, None)


def _tuned(
    point: _Point, factor: Factor, prior: Array, groups: Groups, rows: int
) -> tuple[Array, Array]:
    """MacKay's new prior and noise."""
    xp, determined = backend_of(prior).xp, 1 - prior * factor.marginals()
    # The 1 / n is a weak prior on the noise: a network that interpolates a few rows would
    # otherwise drive it to 0.
    noise = (point.totals[1] + 1 / rows) / xp.clip(rows - xp.sum(determined), min=1e-3)
    return groups.prior(determined, point.weights), noise


def _trial(
    point: _Point, factor: Factor, x: Array, y: Array, prior: Array, noise: Array, damping: float
) -> tuple[MLP, Array, Array]:
    """The network after a damped step, what that gains in the loss, and what it should gain."""
    call, (own,) = accept(damping=damping, like=prior)
    xp, weights = call.xp, point.weights
    gradient = point.gradient / noise - prior * weights
    loss, step = point.totals[1] / noise + xp.sum(prior * weights**2), factor.solve(gradient)
    trial = point.network.with_weights(weights + step)
    misfit = add_up(xp.sum((b - trial(a)) ** 2) for a, b in _runs(x, y, weights.shape[0]))
    gain = loss - misfit / noise - xp.sum(prior * (weights + step) ** 2)
    return trial, gain, xp.sum(step * (gradient + own / noise * step))


class Trainer:
    """The state of one member's fit. The loss is ``|r|^2 / noise + w' prior w``."""

    def __init__(self, network: MLP, x: Array, y: Array) -> None:
        self.ops, self.x, self.y, self.groups = backend_of(x), x, y, Groups(network)
        self.noise, self.damping = move_like(0.1, x), 1.0
        self.structure: Structure = Full()
        self._move_to(network)
        self.prior = move_like(numpy().ones(self.point.weights.shape), x)

    def _move_to(self, network: MLP) -> None:
        given = network, self.x, self.y, self.noise, self.structure
        self.point = self.ops.speculate(_linearize, *given)

    def _factor(self, damping: float = 0.0) -> Factor:
        curvature = self.point.curvature
        try:
            return self.ops.speculate(_factor, curvature, self.prior, self.noise, damping)
        except NotPositiveDefiniteError as error:
            if not curvature.operator().squares_condition:
                advice = "The targets have too little noise for their dtype. Use fewer steps"
                advice += "." if self.x.dtype == self.ops.xp.float64 else ", or float64 data."
                raise NotPositiveDefiniteError(f"{error} {advice}", error.index) from None
        # J'J has too few digits for so little noise, as in float32. QR keeps twice as many.
        self.structure = QR()
        self._move_to(self.point.network)
        return self._factor(damping)

    def _tune(self) -> None:
        factor = self._factor()
        self.prior, self.noise = self.ops.speculate(
            _tuned, self.point, factor, self.prior, self.groups, rows=self.x.shape[0]
        )

    def _descend(self) -> None:
        """One accepted step, with Nielsen's rule for the damping; or none, at a minimum."""
        for _ in range(_TRIES):
            given = self._factor(self.damping), self.x, self.y, self.prior, self.noise, self.damping
            trial, *gains = self.ops.speculate(_trial, self.point, *given)
            gain, expected = map(float, gains)
            if gain > 0 and expected > 0:
                self.damping *= max(1 / 3, 1 - (2 * min(gain / expected, 1.0) - 1) ** 3)
                self._move_to(trial)
                return
            self.damping *= 4
        self.damping = 1.0

    def step(self, index: int) -> None:
        """The step of that number, counted from 0."""
        if index >= _WARM_UP and (index - _WARM_UP) % _TUNE_EVERY == 0:
            self._tune()
        self._descend()

    def member(self) -> Member:
        """The network with its posterior at the present weights."""
        factor = self._factor()
        network, weights, curvature, totals, gradient = self.point
        likelihood = Gaussian(self.noise)
        summary = Summary(_layers(weights), (curvature,), likelihood, totals, None, gradient)
        return Member(network, LaplaceApproximation(weights, self.prior, summary, (factor,)))
