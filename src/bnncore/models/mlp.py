"""A small dense network with a closed-form Jacobian, for backends that have no autodiff."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from bnncore.arrays.inputs import accept, check_axes, check_option, same_shape
from bnncore.arrays.memory import reserve
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import ShapeError
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.joined import JoinedJacobian
from bnncore.maths.linalg import identity, project, transpose, with_ones
from bnncore.maths.special import normal_cdf
from bnncore.operators.layout import spans_of
from bnncore.posterior.batch import LayerJacobian
from bnncore.typing import Array


def _relu(z: Array) -> tuple[Array, Array]:
    slope = backend_of(z).xp.astype(z > 0, z.dtype)
    return z * slope, slope


def _tanh(z: Array) -> tuple[Array, Array]:
    value = backend_of(z).xp.tanh(z)
    return value, 1 - value * value


def _gelu(z: Array) -> tuple[Array, Array]:
    cdf = normal_cdf(z)
    return z * cdf, cdf + z * backend_of(z).xp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def _squareplus(z: Array) -> tuple[Array, Array]:
    """A ReLU with a rounded corner: ``(z + sqrt(z^2 + 0.03)) / 2``."""
    root = backend_of(z).xp.sqrt(z * z + 0.03)
    value = 0.5 * (z + root)
    return value, value / root


ACTIVATIONS: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "relu": _relu,
    "tanh": _tanh,
    "gelu": _gelu,
    "squareplus": _squareplus,
}
"""Each gives its value and its slope."""


@record(static=("activation",))
class MLP:
    """Dense layers with an activation between them.

    Attributes
    ----------
    layers
        One ``(out, in + 1)`` array a layer, with the bias as the last column.
    activation
        ``"relu"``, ``"tanh"``, ``"gelu"`` or ``"squareplus"``.
    """

    layers: tuple[Array, ...]
    activation: str = "relu"

    @classmethod
    def of(
        cls, weights: Sequence[Any], biases: Sequence[Any], *, activation: str = "relu"
    ) -> "MLP":
        """Make one from weights ``(out, in)`` and biases ``(out,)``."""
        if len(weights) != len(biases) or len(weights) == 0:
            raise ShapeError(f"There are {len(weights)} weights and {len(biases)} biases.")
        named = {f"weights[{k}]": w for k, w in enumerate(weights)}
        named |= {f"biases[{k}]": b for k, b in enumerate(biases)}
        call, arrays = accept(check=True, like=None, **named)
        layers: list[Array] = []
        for k, (w, b) in enumerate(zip(arrays, arrays[len(weights) :], strict=False)):
            check_axes(f"weights[{k}]", w, "out", "in")
            if layers and w.shape[1] != layers[-1].shape[0]:
                raise ShapeError(
                    f"weights[{k}] has shape {tuple(w.shape)}, but must be (out, in) with the "
                    f"{layers[-1].shape[0]} outputs of the layer before as its inputs."
                )
            b = same_shape(call.xp, f"biases[{k}]", b, f"weights[{k}]", w.shape[:1])
            layers.append(call.xp.concat([w, b[:, None]], axis=1))
        return cls(tuple(layers), check_option("activation", activation, ACTIVATIONS))

    @property
    def weights(self) -> Array:
        """All parameters as one vector, layer by layer and row by row."""
        xp = backend_of(self.layers[0]).xp
        return xp.concat([xp.reshape(layer, (-1,)) for layer in self.layers])

    def with_weights(self, weights: Any) -> "MLP":
        """The same network with another flat vector of parameters."""
        call, (weights,) = accept(weights=weights, like=self.layers[0])
        spans = spans_of([math.prod(layer.shape) for layer in self.layers])
        weights = same_shape(call.xp, "weights", weights, "the network", (spans[-1].stop,))
        pairs = zip(spans, self.layers, strict=True)
        layers = tuple(call.xp.reshape(weights[span], layer.shape) for span, layer in pairs)
        return MLP(layers, self.activation)

    def _run(self, x: Any) -> tuple[Array, list[Array], list[Array]]:
        _, (x,) = accept(x=x, like=self.layers[0])
        width = self.layers[0].shape[1] - 1
        x = x[:, None] if x.ndim == 1 and width == 1 else x
        if x.ndim != 2 or x.shape[1] != width:
            raise ShapeError(f"x must have shape (rows, {width}), but has {tuple(x.shape)}.")
        inputs, slopes = [with_ones(x)], []
        for layer in self.layers[:-1]:
            value, slope = ACTIVATIONS[self.activation](project(inputs[-1], transpose(layer)))
            inputs.append(with_ones(value))
            slopes.append(slope)
        return project(inputs[-1], transpose(self.layers[-1])), inputs, slopes

    def __call__(self, x: Any) -> Array:
        """The outputs ``(n, c)`` for `x` ``(n, in)``."""
        return self._run(x)[0]

    def _backward(self, x: Any) -> tuple[Array, list[tuple[Array, Array]]]:
        outputs, inputs, slopes = self._run(x)
        n, c = outputs.shape
        gradients = [backend_of(outputs).xp.broadcast_to(identity(c, outputs), (n, c, c))]
        for layer, slope in zip(self.layers[:0:-1], slopes[::-1], strict=True):
            gradients.insert(0, project(gradients[0], layer[:, :-1]) * slope[:, None, :])
        return outputs, list(zip(inputs, gradients, strict=True))

    def linearize(self, x: Any) -> tuple[Array, dict[str, LayerJacobian]]:
        """The outputs, and each layer's factored Jacobian under ``"0"``, ``"1"``, ..."""
        outputs, pairs = self._backward(x)
        return outputs, {str(k): LayerJacobian(a, g) for k, (a, g) in enumerate(pairs)}

    def jacobian(self, x: Any) -> Array:
        """The Jacobian of the outputs in `weights`, ``(n, c, d)``."""
        outputs, whole = factored(self, x)
        reserve("The Jacobian", whole.shape, outputs, "Use linearize, or fewer rows")
        return whole.dense()


def factored(network: MLP, x: Any) -> tuple[Array, JoinedJacobian]:
    """A network's outputs, and its Jacobian in the form that curvature takes."""
    outputs, pairs = network._backward(x)
    return outputs, JoinedJacobian(
        [FactoredJacobian(a[:, None, :], g[:, :, None, :]) for a, g in pairs]
    )
