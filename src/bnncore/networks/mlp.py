"""A small dense network with a closed-form Jacobian, which needs no automatic differentiation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, Literal, Protocol, TypeAlias, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_axes, check_option, same_shape
from bnncore.backend.memory import chunks, reserve
from bnncore.backend.records import record
from bnncore.errors import ShapeError
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.joined import JoinedJacobian
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import concat, identity, project, transpose, with_ones
from bnncore.maths.special import normal_cdf
from bnncore.posterior.batch import LayerJacobian
from bnncore.typing import A, ArrayLike


def _relu(z: A) -> tuple[A, Callable[[], A]]:
    slope = backend_of(z).xp.astype(z > 0, z.dtype)
    return z * slope, lambda: slope


def _tanh(z: A) -> tuple[A, Callable[[], A]]:
    value = backend_of(z).xp.tanh(z)
    return value, lambda: 1 - value * value


def _gelu(z: A) -> tuple[A, Callable[[], A]]:
    xp, cdf = backend_of(z).xp, normal_cdf(z)
    return z * cdf, lambda: cdf + z * xp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


_CORNER = 0.03


def squareplus(z: A) -> tuple[A, Callable[[], A]]:
    """A ReLU with a rounded corner, ``(z + sqrt(z^2 + 0.03)) / 2``, and its slope."""
    root = z * z
    root += _CORNER  # in place where the library can, since a sampler spends its time here
    root = backend_of(z).xp.sqrt(root)
    value = z + root
    value *= 0.5
    return value, lambda: value / root


def squareplus_bend(z: A) -> A:
    """The second derivative of `squareplus`."""
    return 0.5 * _CORNER * (z * z + _CORNER) ** -1.5


class _ValueAndSlope(Protocol):
    def __call__(self, z: A, /) -> tuple[A, Callable[[], A]]: ...


Activation: TypeAlias = Literal["relu", "tanh", "gelu", "squareplus"]
ACTIVATIONS: dict[str, _ValueAndSlope] = {
    "relu": _relu,
    "tanh": _tanh,
    "gelu": _gelu,
    "squareplus": squareplus,
}
"""Each function gives the activation's value, and a function that computes its slope."""


class _Standardisation(Protocol[A]):
    def inputs(self, x: ArrayLike[A]) -> A: ...


@record(static=("activation",))
class MLP(Generic[A]):
    """An immutable network of dense layers, with an activation between them. Make one with `of`.

    Attributes
    ----------
    layers
        One array of shape ``(out, in + 1)`` per layer, with the bias as its last column.
    activation
        ``"relu"``, ``"tanh"``, ``"gelu"`` or ``"squareplus"``.
    scaling
        In an estimator's draw, the estimator's own, which standardises the inputs for the first
        layer. Otherwise None.

    Examples
    --------
    >>> network = MLP.of([[[1.0], [-1.0]], [[1.0, 1.0]]], [[0.0, 0.0], [0.0]])  # |x|
    >>> network([-2.0, 3.0]).tolist()
    [[2.0], [3.0]]
    >>> network.jacobian([-2.0, 3.0]).shape
    (2, 1, 7)
    """

    layers: tuple[A, ...]
    activation: Activation = "relu"
    scaling: _Standardisation[A] | None = None

    @classmethod
    def of(
        cls,
        weights: Sequence[ArrayLike[A]],
        biases: Sequence[ArrayLike[A]],
        *,
        activation: Activation = "relu",
    ) -> "MLP[A]":
        """Make a network from its weights and biases.

        Parameters
        ----------
        weights
            One matrix of shape ``(out, in)`` per layer, from the input to the output.
        biases
            One vector of shape ``(out,)`` per layer.
        activation
            ``"relu"``, ``"tanh"``, ``"gelu"`` or ``"squareplus"``.

        Returns
        -------
        The network, on the backend of the arrays.
        """
        if len(weights) != len(biases) or len(weights) == 0:
            raise ShapeError(f"There are {len(weights)} weights and {len(biases)} biases.")
        named = {f"weights[{k}]": w for k, w in enumerate(weights)}
        named |= {f"biases[{k}]": b for k, b in enumerate(biases)}
        call, arrays = accept(check=True, like=None, **named)
        layers: list[A] = []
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
    def weights(self) -> A:
        """All parameters as one vector of shape ``(d,)``, layer by layer and row by row."""
        xp = backend_of(self.layers[0]).xp
        return xp.concat([xp.reshape(layer, (-1,)) for layer in self.layers])

    def with_weights(self, weights: ArrayLike[A]) -> "MLP[A]":
        """Make a network of the same form with other parameters.

        Parameters
        ----------
        weights
            A vector of shape ``(d,)``, in the order of the property `weights`.

        Returns
        -------
        The new network.
        """
        call, (weights,) = accept(weights=weights, like=self.layers[0])
        spans = spans_of([math.prod(layer.shape) for layer in self.layers])
        weights = same_shape(call.xp, "weights", weights, "the network", (spans[-1].stop,))
        pairs = zip(spans, self.layers, strict=True)
        layers = tuple(call.xp.reshape(weights[span], layer.shape) for span, layer in pairs)
        return replace(self, layers=layers)

    def _run(self, x: ArrayLike[A]) -> tuple[A, list[A], list[Callable[[], A]]]:
        """The outputs, each layer's inputs with their column of ones, and the slopes."""
        inputs, slopes = [with_ones(read_rows(self, x))], []
        for layer in self.layers[:-1]:
            value, slope = ACTIVATIONS[self.activation](project(inputs[-1], transpose(layer)))
            inputs.append(with_ones(value))
            slopes.append(slope)
        return project(inputs[-1], transpose(self.layers[-1])), inputs, slopes

    def __call__(self, x: ArrayLike[A]) -> A:
        """Run the network.

        Parameters
        ----------
        x
            Inputs of shape ``(n, in)``, or ``(n,)`` if the network has one input.

        Returns
        -------
        The outputs, of shape ``(n, c)``.
        """
        return self._run(x)[0]

    def _backward(self, x: ArrayLike[A]) -> tuple[A, list[tuple[A, A]]]:
        """The outputs, and for each layer its inputs and the gradients in its outputs."""
        outputs, inputs, slopes = self._run(x)
        n, c = outputs.shape
        gradients = [backend_of(outputs).xp.broadcast_to(identity(c, outputs), (n, c, c))]
        for layer, slope in zip(self.layers[:0:-1], slopes[::-1], strict=True):
            gradients.insert(0, project(gradients[0], layer[:, :-1]) * slope()[:, None, :])
        return outputs, list(zip(inputs, gradients, strict=True))

    def linearize(self, x: ArrayLike[A]) -> tuple[A, dict[str, LayerJacobian]]:
        """Compute the outputs, and each layer's Jacobian in factored form.

        Parameters
        ----------
        x
            Inputs of shape ``(n, in)``, or ``(n,)`` if the network has one input.

        Returns
        -------
        The outputs of shape ``(n, c)``, and a `LayerJacobian` for each layer under the names
        ``"0"``, ``"1"`` and so on.
        """
        outputs, pairs = self._backward(x)
        return outputs, {str(k): LayerJacobian(a, g) for k, (a, g) in enumerate(pairs)}

    def jacobian(self, x: ArrayLike[A]) -> A:
        """Compute the dense Jacobian of the outputs in `weights`.

        Parameters
        ----------
        x
            Inputs of shape ``(n, in)``, or ``(n,)`` if the network has one input.

        Returns
        -------
        An array of shape ``(n, c, d)``.
        """
        outputs, jacobian = factored(self, x)
        reserve("The Jacobian", jacobian.shape, outputs, "Use linearize, or fewer rows")
        return cast("A", jacobian.dense())


def read_rows(network: MLP[A], given: ArrayLike[A]) -> A:
    """Inputs ``(n, in)`` in the network's dtype."""
    if network.scaling is not None:
        return network.scaling.inputs(given)
    x: A = accept(x=given, like=network.layers[0])[1][0]
    width = network.layers[0].shape[1] - 1
    x = x[:, None] if x.ndim == 1 and width == 1 else x
    if x.ndim != 2 or x.shape[1] != width:
        raise ShapeError(f"x must have shape (rows, {width}), but has {tuple(x.shape)}.")
    return x


def run_stack(network: MLP[A], weights: A, columns: A) -> tuple[A, Callable[[A], A]]:
    """Run networks of one form with the `weights` ``(k, d)`` on the inputs `columns` ``(in, n)``.

    The results are the outputs ``(k, c, n)``, and a function that takes a sum's gradient in those
    to its gradient in the weights. The rows are on the last axis, so that every loop is long.
    """
    ops, count = backend_of(weights), weights.shape[0]
    xp, shapes = ops.xp, [layer.shape for layer in network.layers]
    pairs = zip(spans_of(math.prod(shape) for shape in shapes), shapes, strict=True)
    layers = [xp.reshape(weights[:, span], (count, *shape)) for span, shape in pairs]
    inputs, slopes = [columns], []
    for layer in layers:
        outputs = ops.matmul(layer[..., :-1], inputs[-1])
        outputs += layer[..., -1:]
        if len(inputs) < len(layers):
            value, slope = ACTIVATIONS[network.activation](outputs)
            inputs.append(value)
            slopes.append(slope)

    def backward(gradient: A) -> A:
        ones, parts = xp.ones_like(ops.transpose(columns[:1, :])), list[A]()
        for depth in reversed(range(len(layers))):
            sums = [ops.matmul(gradient, right) for right in (ops.transpose(inputs[depth]), ones)]
            parts.insert(0, xp.reshape(xp.concat(sums, axis=2), (count, -1)))
            if depth:
                gradient = ops.matmul(ops.transpose(layers[depth][..., :-1]), gradient)
                gradient *= slopes[depth - 1]()
        return xp.concat(parts, axis=1)

    return outputs, backward


def stack_outputs(network: MLP[A], weights: A, x: A) -> A:
    """The outputs ``(k, n, c)`` of networks with the `weights` ``(k, d)``, at the rows `x`."""
    ops, count, columns = backend_of(x), weights.shape[0], transpose(x)
    width = max(layer.shape[0] for layer in network.layers) * x.shape[0]
    parts = [
        run_stack(network, weights[some, :], columns)[0]
        for some in chunks(count, width, 2**16)  # which stay in the cache
    ]
    return ops.transpose(concat(parts, axis=0))


def factored(network: MLP[A], x: ArrayLike[A]) -> tuple[A, JoinedJacobian]:
    """A network's outputs, and its Jacobian in the form that curvature takes."""
    outputs, pairs = network._backward(x)
    return outputs, JoinedJacobian(
        [FactoredJacobian(a[:, None, :], g[:, :, None, :]) for a, g in pairs]
    )
