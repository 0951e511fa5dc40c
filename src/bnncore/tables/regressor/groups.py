"""A prior precision for each input and layer, by MacKay's (1992) fixed-point updates."""

from collections.abc import Sequence

import array_api_extra as xpx

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.networks.mlp import MLP
from bnncore.typing import A, HostArray

# A weak Gamma prior on each precision keeps it finite for a group that the data do not use.
_PRIOR_COUNT, _PRIOR_SQUARES = 1e-4, 1e-8
# The inputs borrow this many well-determined weights from their common average. Without it, a
# small table switches inputs off by chance, and the intervals come out too narrow.
_POOLING = 0.1


def _group_numbers(shapes: Sequence[tuple[int, ...]]) -> HostArray:
    """The number of each weight's group.

    The first layer has one group per input and one for its biases. Each later layer has one group
    for its weights and one for its biases.
    """
    host, (units, columns) = numpy(), shapes[0]
    numbers = [host.tile(host.arange(columns), units)]
    for depth, (units, width) in enumerate(shapes[1:]):
        numbers.append(host.tile(columns + 2 * depth + (host.arange(width) == width - 1), units))
    return host.concat(numbers)


class Groups:
    """The groups of a one-output network's weights that share a prior precision."""

    def __init__(self, network: MLP) -> None:
        host, like = numpy(), network.layers[0]
        numbers = _group_numbers([tuple(layer.shape) for layer in network.layers])
        membership = xpx.one_hot(numbers, int(numbers[-1]) + 1, axis=0)  # (groups, weights)
        self._membership = move_like(host.ascontiguousarray(membership), like)
        self._inputs = like.shape[1] - 1

    def prior(self, determined: A, weights: A) -> A:
        """Each weight's new prior precision, from how far the data determine each weight."""
        ops, inputs = backend_of(weights), self._inputs
        xp = ops.xp
        sums = ops.matmul(self._membership, xp.stack([determined, weights * weights], axis=1))
        # A count is a sum of 1 - prior * variance, which rounding can take just below 0.
        counts, squares = xp.abs(sums[:, 0]) + _PRIOR_COUNT, sums[:, 1] + _PRIOR_SQUARES
        typical = xp.sum(squares[:inputs]) / xp.sum(counts[:inputs])
        precisions = xp.concat(
            [
                (counts[:inputs] + _POOLING) / (squares[:inputs] + _POOLING * typical),
                counts[inputs:-1] / squares[inputs:-1],
                xp.ones_like(counts[-1:]),  # the output's bias, for a standardised target
            ]
        )
        return ops.matmul(precisions[None, :], self._membership)[0, :]
