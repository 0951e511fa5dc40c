"""Functions that are drawn from a mixture of linearised networks, and their slopes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import check_integer, column_names
from bnncore.backend.memory import chunks, reserve
from bnncore.backend.pickles import stored
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import concat, transpose
from bnncore.networks.mlp import squareplus, squareplus_bend
from bnncore.tables.reading import column_order
from bnncore.tables.regressor.member import Member
from bnncore.tables.scaling import Scaling
from bnncore.typing import A, Array, ArrayLike, Rng

_ENTRIES = 2**18


@stored
class _Layer(NamedTuple):
    """Each function's own member's layer, and its drawn offset: both ``(count, out, in + 1)``."""

    weight: Array
    offset: Array


def _draw(members: Sequence[Member], count: int, rng: Rng) -> tuple[_Layer, ...]:
    """The layers of so many functions for one output, each from a member that is chosen evenly."""
    like, shapes = members[0].posterior.mean, [x.shape for x in members[0].network.layers]
    ops = backend_of(like)
    xp, (first, *streams) = ops.xp, ops.streams(rng, 1 + len(members), like)
    chosen = xp.argmax(ops.normal(first, (count, len(members)), like), axis=1)
    weights = xp.take(xp.stack([member.network.weights for member in members]), chosen, axis=0)
    # Every member draws for every function, so that no shape depends on the choice under a tracer.
    offsets = xp.zeros_like(weights)
    for index, (member, stream) in enumerate(zip(members, streams, strict=True)):
        own = member.posterior._offsets(count, stream)
        offsets = xp.where(chosen[:, None] == index, own, offsets)
    spans = spans_of(outputs * inputs for outputs, inputs in shapes)
    return tuple(
        _Layer(*(xp.reshape(x[:, span], (count, *shape)) for x in (weights, offsets)))
        for span, shape in zip(spans, shapes, strict=True)
    )


def _linear(a: Array, layer: Array) -> Array:
    return backend_of(a).matmul(a, transpose(layer[..., :-1]))


def _affine(a: Array, layer: Array) -> Array:
    return _linear(a, layer) + layer[:, None, :, -1]


def _forward(layers: Sequence[_Layer], x: Array) -> list[tuple[Array, Array]]:
    """Each layer's outputs ``z`` ``(count, n, out)``, and their change ``dz`` along the offsets."""
    found = [(_affine(x, layers[0].weight), _affine(x, layers[0].offset))]
    for weight, offset in layers[1:]:
        z, dz = found[-1]
        a, slope = squareplus(z)
        found.append((_affine(a, weight), _affine(a, offset) + _linear(slope() * dz, weight)))
    return found


def _values(layers: Sequence[_Layer], x: Array) -> Array:
    """``(count, n)``."""
    z, dz = _forward(layers, x)[-1]
    return (z + dz)[..., 0]


def _slopes(layers: Sequence[_Layer], x: Array) -> Array:
    """The gradients ``(count, n, in)`` of `_values`, by going back through `_forward`."""
    ops, (*hidden, (last, _)) = backend_of(x), _forward(layers, x)
    by_z = by_dz = ops.xp.ones_like(last)

    def by_inputs(layer: _Layer) -> tuple[Array, Array]:
        weight, offset = layer.weight[..., :-1], layer.offset[..., :-1]
        return ops.matmul(by_z, weight) + ops.matmul(by_dz, offset), ops.matmul(by_dz, weight)

    for layer, (z, dz) in zip(layers[:0:-1], hidden[::-1], strict=True):
        (by_a, by_da), slope = by_inputs(layer), squareplus(z)[1]()
        by_z, by_dz = by_a * slope + by_da * dz * squareplus_bend(z), by_da * slope
    return by_inputs(layers[0])[0]


@stored
@dataclass(frozen=True, eq=False, repr=False)
class RegressorFunctions(Generic[A]):
    """Functions from `LaplaceRegressor.sample_functions`. Call it to get their values.

    Inputs ``(n, in)`` give values ``(count, n, out)``, or ``(count, n)`` if ``y`` was a vector.
    The functions stay the same at every call, and also if the estimator is fitted again.
    """

    _scaling: Scaling[A]
    _outputs: tuple[tuple[_Layer, ...], ...]

    def __repr__(self) -> str:
        return f"<{self._outputs[0][0].weight.shape[0]} functions drawn from a LaplaceRegressor>"

    def _by_output(
        self, function: Callable[[Sequence[_Layer], Array], Array], x: ArrayLike[A], width: int
    ) -> Array:
        """``(count, n, out, ...)``, from a `function` with `width` entries for each of those."""
        inputs, first = self._scaling.inputs(x), self._outputs[0]
        count, n = first[0].weight.shape[0], inputs.shape[0]
        shape = count, n, len(self._outputs) * width
        reserve("The result", shape, inputs, "Draw fewer functions or pass fewer rows")
        slices = list(chunks(n, count * sum(layer.weight.shape[1] for layer in first), _ENTRIES))
        columns = [
            concat([function(layers, inputs[rows, :]) for rows in slices], axis=1)
            for layers in self._outputs
        ]
        return backend_of(inputs).xp.stack(columns, axis=2)

    def __call__(self, x: ArrayLike[A]) -> A:
        """Evaluate the functions. The result is differentiable in `x` in torch and JAX.

        Parameters
        ----------
        x
            Inputs of shape ``(n, in)``, as for `LaplaceRegressor.predict`.

        Returns
        -------
        The values in the units of the targets and without noise. Their shape is
        ``(count, n, out)``, or ``(count, n)`` if ``y`` was a vector.
        """
        return self._scaling.restore(cast("A", self._by_output(_values, x, 1)))[0]

    def gradient(self, x: ArrayLike[A]) -> A:
        """Compute the functions' gradients in their inputs, with no automatic differentiation.

        Parameters
        ----------
        x
            Inputs of shape ``(n, in)``, as for `LaplaceRegressor.predict`.

        Returns
        -------
        Each value's gradient in its own row of `x`, in the units of the data. The shape is that
        of the values with one more axis, which has the inputs in the order of `x`.
        """
        scaling = self._scaling
        slopes = self._by_output(_slopes, x, scaling.x_scale.shape[0])
        slopes = slopes * scaling.y_scale[:, None] / scaling.x_scale
        if order := column_order("x", scaling.columns, column_names(x)):
            ops = backend_of(slopes)
            slopes = ops.xp.take(slopes, ops.xp.asarray(order, device=ops.device(slopes)), axis=3)
        return slopes[:, :, 0, :] if scaling.flat else slopes


def draw_functions(
    scaling: Scaling[A], members: Sequence[Member], count: int, rng: Rng
) -> RegressorFunctions[A]:
    """Draw from `members` that are in order of their outputs, for each output independently."""
    like, outputs = members[0].posterior.mean, scaling.y_mean.shape[0]
    count, size = check_integer("count", count, 0), len(members) // outputs
    reserve("The draws", (count, 2 * outputs * like.shape[0]), like, "Draw fewer at a time")
    pairs = zip(
        spans_of([size] * outputs), backend_of(like).streams(rng, outputs, like), strict=True
    )
    return RegressorFunctions(scaling, tuple(_draw(members[own], count, s) for own, s in pairs))
