"""A table that is ready to be fitted, and the networks that come of it."""

from dataclasses import replace
from typing import NamedTuple

from bnncore.backend import backend_of, get_backend
from bnncore.backend.memory import reserve
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import map_arrays, move_like
from bnncore.errors import ShapeError
from bnncore.networks.mlp import MLP, factored, stack_outputs
from bnncore.sampler.density import NetworkDensity
from bnncore.tables.ensemble.link import Link
from bnncore.tables.ensemble.prior import Posterior, blank_network
from bnncore.tables.scaling import Scaling
from bnncore.typing import A, Array, ArrayLike, Device, HostArray

_WIDEST_RANGE = 6.0
_AMPLE_ROWS, _LEAST_ROOM = 20, 1 / 16


class Problem(NamedTuple):
    """A standardised table on the host, the form of its networks, and where to fit them."""

    scaling: Scaling
    link: Link
    standard_link: Link
    network: MLP
    x: HostArray
    y: HostArray
    weight: HostArray
    backend: str
    device: Device

    @classmethod
    def of(
        cls,
        x: HostArray,
        y: HostArray,
        weight: HostArray,
        link: Link,
        hidden: tuple[int, ...],
        backend: str,
        device: Device,
        exposure: HostArray | None = None,
    ) -> "Problem":
        """Standardise the table."""
        scaling, host = Scaling.of(x, y), numpy()
        # By its deviation alone, a rare category or an outlier would become a huge input.
        least = host.ptp(x, axis=0) / _WIDEST_RANGE
        scaling = replace(scaling, x_scale=host.maximum(scaling.x_scale, least))
        network = blank_network((x.shape[1], *hidden, link.width))
        standard, y = link.standardised(y)
        y = y if exposure is None else host.stack([y, host.log(exposure)], axis=1)
        return cls(scaling, link, standard, network, scaling.inputs(x), y, weight, backend, device)

    @property
    def work(self) -> int:
        """The rows times the weights, to which the cost of a gradient is proportional."""
        return int(self.x.shape[0] * self.network.weights.shape[0])

    def posterior(self) -> Posterior:
        """The log posterior, in float32 on the backend. It is twice as fast, and enough here."""
        ops = get_backend(self.backend)
        like = ops.from_host(0.0, ops.xp.float32, ops.find_device(self.device))
        network = map_arrays(lambda layer: move_like(layer, like), self.network)
        x, y, weight = (move_like(own.astype(float), like) for own in (self.x, self.y, self.weight))
        data = NetworkDensity.of(
            network, x, y, likelihood=self.standard_link, prior_precision=0.0, sample_weight=weight
        )
        if self.link.likelihood.takes_logits:  # a wild logit is still a probability
            return Posterior.of(data, self.link.varying, room=1.0, share=0.0)
        # Few rows cannot tame a wide prior.
        room = min(max(float(self.weight.sum()) / self.x.shape[1] / _AMPLE_ROWS, _LEAST_ROOM), 1.0)
        return Posterior.of(data, self.link.varying, room)


def outputs_of(network: MLP, weights: A, slopes: A | None, x: A) -> A:
    """The outputs ``(k, n, c)`` of networks, with the linear paths that have these `slopes`."""
    ops = backend_of(x)
    outputs: A = stack_outputs(network, weights, x)
    if slopes is None:
        return outputs
    return outputs + ops.transpose(ops.matmul(slopes, ops.transpose(x)))


@record(step_size="c", rejected="c", r_hat="m", effective_sample_size="m")
class Diagnostics:
    """Each chain's last `step_size` and share of `rejected` steps, and how the chains mixed.

    `r_hat` and `effective_sample_size` are those of the network's outputs at some training rows.
    The weights' own would say little, since many weights give the same function.
    """

    step_size: Array
    rejected: Array
    r_hat: Array
    effective_sample_size: Array


@record(weights="k d")
class Ensemble:
    """Draws of a table's network.

    Each row of `weights` is a draw. Or, with `offsets` ``(k, s, d)``, it is the centre around which
    the network is linearised, and each offset is a draw. The `slopes` ``(k, c, in)`` are those of
    each draw's linear path.
    """

    scaling: Scaling
    head: Link
    network: MLP
    weights: Array
    offsets: Array | None = None
    diagnostics: Diagnostics | None = None
    slopes: Array | None = None

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        first, last = self.network.layers[0], self.network.layers[-1]
        found = self.weights.shape[1], self.scaling.x_mean.shape[0] + 1, self.head.width
        fits = self.offsets is None or self.offsets.shape[::2] == self.weights.shape
        linear = self.weights.shape[0], self.head.width, found[1] - 1
        fits = fits and (self.slopes is None or self.slopes.shape == linear)
        if not fits or found != (self.network.weights.shape[0], first.shape[1], last.shape[0]):
            raise ShapeError("The draws, the scaling and the network differ in size.")

    @property
    def count(self) -> int:
        """The number of draws."""
        return self.weights.shape[0] * (1 if self.offsets is None else self.offsets.shape[1])

    def outputs(self, x: ArrayLike[Array]) -> Array:
        """The draws' outputs ``(count, n, c)``."""
        inputs: Array = self.scaling.inputs(x)
        shape = inputs.shape[0], self.count, self.head.width
        reserve("The draws' outputs", shape, inputs, "Pass fewer rows")
        if self.offsets is None:
            return outputs_of(self.network, self.weights, self.slopes, inputs)
        ops, parts = backend_of(inputs), []
        for k in range(self.weights.shape[0]):
            centre, jacobian = factored(self.network.with_weights(self.weights[k, :]), inputs)
            moved = centre[..., None] + jacobian.times(ops.transpose(self.offsets[k, ...]))
            parts.append(ops.xp.permute_dims(moved, (2, 0, 1)))
        return ops.xp.concat(parts, axis=0)
