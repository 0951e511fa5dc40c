"""The tangent kernel of sampled rows, under a prior that follows each layer's own scale."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.kernel import OuterProducts, kernel, kernel_diagonal, stacked
from bnncore.maths.decompositions import widened
from bnncore.maths.linalg import add_up
from bnncore.posterior.level.sample import on_host
from bnncore.posterior.run import Jacobians
from bnncore.typing import HostArray

_ENTRIES, _FEWEST_COLUMNS, _MOST_COLUMNS = 2**24, 64, 2048
# Each layer of a ReLU network adds the whole function to J w once more, so the sum overstates
# what a deep network has had to learn. It is limited to this, plus the size of any other part.
_LARGEST_GAIN = 2.4


class Weights(NamedTuple):
    """A layer's `flat` weights, their mean square, and in a last layer each output's scale."""

    flat: HostArray
    variance: float
    units: HostArray

    @classmethod
    def of(cls, flat: HostArray, outputs: int | None, is_last: bool) -> "Weights":
        """A matrix with so many `outputs` leaves out its last column, which may be a bias."""
        own = flat.reshape(outputs or 1, -1)
        squares = numpy().square(own[:, :-1] if outputs and own.shape[1] > 1 else own, dtype=float)
        variance = float(squares.mean())
        units = squares.mean(1) / (variance or 1) if is_last else numpy().ones(1)
        return cls(flat, variance, numpy().sqrt(units))


def _some_columns(x: HostArray, count: int) -> HostArray:
    """At most `count` entries of the last axis, scaled so that inner products keep their mean."""
    if (width := x.shape[-1]) <= count:
        return x
    return x[..., numpy().random.default_rng(0).permutation(width)[:count]] * (width / count) ** 0.5


def _reduced(jacobian: Jacobian, weights: Weights, columns: int) -> tuple[OuterProducts, HostArray]:
    """The Jacobian in about so many `columns`, and its product ``(n, k)`` with the `weights`."""
    np, flat = numpy(), weights.flat
    if isinstance(jacobian, FactoredJacobian):
        own = on_host(jacobian)
        assert isinstance(own, FactoredJacobian)
        out, width = own.weight_shape
        side = max(math.isqrt(columns), columns // min(out, width))
        side = columns if own.a.shape[1] == 1 else side
        scaled = own.g * weights.units.astype(flat.dtype)  # outputs may differ in their units
        some = FactoredJacobian(_some_columns(own.a, side), _some_columns(scaled, side))
        return OuterProducts.of(some), own.times(flat[:, None])[..., 0]
    parts = (backend_of(piece.like).to_host(piece.dense()) for _, piece in jacobian.pieces())
    found = [(_some_columns(x, columns), x @ flat) for x in parts]
    dense, changes = map(np.concatenate, zip(*found, strict=True))
    return OuterProducts(np.ones_like(dense[:, 0, :1]), dense), changes


class Tangents(NamedTuple):
    """Each layer's Jacobian along ``k`` directions, its prior variance, and ``J w`` ``(n, k)``."""

    layers: Mapping[str, OuterProducts]
    variances: Mapping[str, float]
    changes: Mapping[str, HostArray]

    @classmethod
    def of(cls, jacobians: Jacobians, weights: Mapping[str, Weights], rows: int) -> "Tangents":
        """Keep as many columns as fit for so many `rows` times directions in all."""
        columns = min(max(_ENTRIES // (rows * len(weights)), _FEWEST_COLUMNS), _MOST_COLUMNS)
        found = {k: _reduced(jacobians[k], own, columns) for k, own in weights.items()}
        layers, changes = ({k: pair[j] for k, pair in found.items()} for j in (0, 1))
        return cls(layers, {k: own.variance for k, own in weights.items()}, changes)

    @classmethod
    def joined(cls, parts: Sequence["Tangents"]) -> "Tangents":
        """All their rows, in the layers that they share."""
        names = [name for name in parts[0].layers if all(name in own.layers for own in parts)]
        layers = stacked([[own.layers[name] for name in names] for own in parts])
        changes = {k: numpy().concatenate([own.changes[k] for own in parts]) for k in names}
        return cls(dict(zip(names, layers, strict=True)), parts[0].variances, changes)

    def kernel(self, direction: int, basis: HostArray) -> tuple[HostArray, HostArray]:
        """In float64, the kernel between all rows and those of a `basis`, and its diagonal."""
        cross: HostArray = 0.0
        squares: HostArray = 0.0
        for name, own in self.layers.items():
            a, g = widened(own.inputs), widened(own.gradients[:, direction, None])
            rows, variance = [OuterProducts(a, g)], [self.variances[name]]
            cross += kernel(rows, [OuterProducts(a[basis], g[basis])], variance)[:, 0]
            squares += kernel_diagonal(rows, variance)[:, 0]
        return cross, squares

    def marks(self) -> HostArray:
        """A few rounded numbers for each row, which are the same for rows with one Jacobian."""
        np, rng = numpy(), numpy().random.default_rng(0)
        parts = (x for own in self.layers.values() for x in (own.inputs, own.gradients[:, 0]))
        found = np.column_stack([x @ rng.standard_normal((x.shape[1], 2), x.dtype) for x in parts])
        return (found / np.where(found.any(0), abs(found).max(0), 1)).round(3)

    def learnt(self, direction: int, outputs: HostArray, centred: bool) -> HostArray:
        """``J w``, which is what the weights have had to encode of these `outputs` ``(n,)``."""
        z = add_up(widened(own[:, direction]) for own in self.changes.values())
        z, outputs = (x - centred * x.mean() for x in (z, outputs))
        gain = z @ outputs / (outputs @ outputs or 1)
        rest = math.sqrt(max(z @ z / (outputs @ outputs or 1) - gain**2, 0))
        return z - max(gain - _LARGEST_GAIN - rest, 0) * outputs
