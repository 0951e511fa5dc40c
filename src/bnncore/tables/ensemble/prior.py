"""The prior over a table's model: a network beside a linear path, whose scales the data choose.

With fixed scales, the network would explain noise wherever few rows hold it. Here its share of an
output can shrink to nothing, which leaves a linear model, and so can that model's share.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Generic

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.networks.mlp import MLP, run_stack
from bnncore.sampler.density import NetworkDensity
from bnncore.typing import A, HostArray

# A weight's variance times its layer's number of inputs. 2 would keep the activations' size, but
# leaves too little room for sharp features.
_FIRST_GAIN, _LATER_GAIN, _PLAIN_GAIN = 4.0, 6.0, 2.0
_RELEVANCE = 0.8  # the deviation of the logarithm of each input's scale
# The network's and the linear path's scale in an output is twice the sigmoid of a Gaussian with
# this deviation. An unbounded scale would throw the chains, whose steps are long, far off.
_SHARE = 2.5
_LINEAR = 0.7  # the linear path's typical deviation


def blank_network(sizes: Sequence[int]) -> MLP:
    """A network of zeros on the host, which stands for the form of an ensemble's networks."""
    shapes = ((outputs, inputs + 1) for inputs, outputs in itertools.pairwise(sizes))
    return MLP(tuple(numpy().zeros(shape) for shape in shapes), "squareplus")


def deviations(network: MLP, varying: int, room: float) -> HostArray:
    """Each weight's prior deviation, ``(d,)``. Only the `varying` outputs depend on the inputs.

    The `room` is at most 1. Less of it gives smoother functions.
    """
    host, layers = numpy(), list[HostArray]()
    for outputs, columns in (layer.shape for layer in network.layers):
        gain = _PLAIN_GAIN + room * (_LATER_GAIN - _PLAIN_GAIN) if layers else room * _FIRST_GAIN
        row = [math.sqrt(gain / (columns - 1))] * (columns - 1) + [1.0]
        layers.append(host.tile(row, (outputs, 1)))
    layers[-1][varying:, :-1] = 0
    return MLP(tuple(layers)).weights


@record()
class Posterior(Generic[A]):
    """The log posterior of positions ``(chains, d + c in + in + 2 c)``, under a standard normal.

    A position has the network's and the linear path's weights in units of their prior deviations.
    Then come the log scales of the inputs (Neal, 1996), and the logits of both parts' scales, with
    the deviation `share`. In these units, a part that is switched off leaves no narrow funnel.
    """

    data: NetworkDensity[A]
    deviations: A
    share: float

    @classmethod
    def of(
        cls, data: NetworkDensity[A], varying: int, room: float, share: float = _SHARE
    ) -> "Posterior[A]":
        """Put the prior on a density that has none."""
        host, (inputs, _), network = numpy(), data.columns.shape, data.network
        is_varying = host.arange(network.layers[-1].shape[0]) < varying
        linear = host.repeat(is_varying * _LINEAR / math.sqrt(inputs), inputs)
        both = host.concat([deviations(network, varying, room), linear])
        return cls(data, move_like(both, data.columns), share)

    def starts(self, count: int, rng: HostArray) -> A:
        """Positions whose networks are smoother than the prior's, and near 0."""
        host = numpy()
        layers = [host.full(layer.shape, 0.6) for layer in self.data.network.layers]
        layers[-1] = 0.1 * host.ones_like(layers[-1])
        spread = MLP(tuple(layers)).weights
        draws = spread * rng.standard_normal((count, len(spread)))
        size = self.deviations.shape[0] + self.data.columns.shape[0] + 2 * len(layers[-1])
        return move_like(host.pad(draws, [(0, 0), (0, size - len(spread))]), self.deviations)

    @property
    def rows(self) -> int:
        """The number of rows in the data."""
        return self.data.rows

    def on_rows(self, rows: A) -> "Posterior[A]":
        """As `NetworkDensity.on_rows`."""
        return Posterior(self.data.on_rows(rows), self.deviations, self.share)

    def _blocks(self, x: A) -> tuple[A, A, A]:
        """The shares ``(chains, out, in)`` of the first and last layers, and of the linear path."""
        xp, layers, end = backend_of(x).xp, self.data.network.layers, self.deviations.shape[0]
        (units, columns), (width, features) = layers[0].shape, layers[-1].shape
        size = end - width * (columns - 1)
        return (
            xp.reshape(x[:, : units * columns], (-1, units, columns)),
            xp.reshape(x[:, size - width * features : size], (-1, width, features)),
            xp.reshape(x[:, size:end], (-1, width, columns - 1)),
        )

    def _scales(self, position: A) -> A:
        """The weights' prior deviations ``(chains, d + c in)``, given the scales."""
        xp, size = backend_of(position).xp, self.deviations.shape[0]
        first, last, linear = self._blocks(ones := xp.ones_like(position))
        count, width, inputs = linear.shape
        by_input = xp.exp(_RELEVANCE * position[:, None, size : size + inputs])
        shares = 2 * backend_of(position).sigmoid(self.share * position[:, size + inputs :, None])
        parts = [
            xp.concat([first[..., :-1] * by_input, first[..., -1:]], axis=2),
            ones[:, : size - sum(math.prod(x.shape[1:]) for x in (first, last, linear))],
            xp.concat([last[..., :-1] * shares[:, :width, :], last[..., -1:]], axis=2),
            by_input * shares[:, width:, :],
        ]
        flat = [xp.reshape(x, (count, math.prod(x.shape[1:]))) for x in parts]
        return xp.concat(flat, axis=1) * self.deviations

    def weights(self, position: A) -> A:
        """The weights ``(chains, d + c in)`` of the networks and of their linear paths."""
        return position[:, : self.deviations.shape[0]] * self._scales(position)

    def __call__(self, position: A) -> tuple[A, A]:
        ops, scales = backend_of(position), self._scales(position)
        xp, weights = ops.xp, position[:, : scales.shape[1]] * scales
        slopes = self._blocks(weights)[-1]

        def run(columns: A) -> tuple[A, Callable[[A], A]]:
            outputs, backward = run_stack(self.data.network, weights, columns)

            def both(gradient: A) -> A:
                own = ops.matmul(gradient, ops.transpose(columns))
                return xp.concat([backward(gradient), xp.reshape(own, (own.shape[0], -1))], axis=1)

            return outputs + ops.matmul(slopes, columns), both

        log_likelihood, by_weight = self.data._through(weights, run)
        first, last, linear = self._blocks(by_weight * weights)
        by_share = xp.concat([xp.sum(last[..., :-1], axis=2), xp.sum(linear, axis=2)], axis=1)
        parts = [
            by_weight * scales,
            _RELEVANCE * (xp.sum(first[..., :-1], axis=1) + xp.sum(linear, axis=1)),
            self.share * by_share * ops.sigmoid(-self.share * position[:, -by_share.shape[1] :]),
        ]
        return log_likelihood - 0.5 * ops.sum_squares(position), xp.concat(parts, axis=1) - position
