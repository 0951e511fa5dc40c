"""A complete tap, for a NumPy network with one hidden layer and no automatic differentiation."""

import numpy as np

from bnn_conformance.extensions import check_tap
from bnncore.extend import FactoredJacobian, Linearization, Part, Tap, fit_tap, with_ones


class NumPyTap(Tap):
    """``tanh(x @ w1 + b1) @ w2 + b2``, for a dict with those four arrays."""

    def __init__(self, parameters):
        self.parameters = parameters
        layers = {"hidden": ("w1", "b1"), "head": ("w2", "b2")}
        self.parts = tuple(  # "transposed" says that the weights are stored as (in, out)
            Part(layer, "transposed", names, tuple(parameters[name].shape for name in names))
            for layer, names in layers.items()
        )

    def state(self):
        return self.parameters

    def outputs(self, inputs):
        return self.linearize(inputs, False).outputs

    def linearize(self, inputs, differentiable):
        w1, b1, w2, b2 = (self.parameters[name] for name in ("w1", "b1", "w2", "b2"))
        hidden = np.tanh(inputs @ w1 + b1)

        def layer(x, gradients):
            # Each row has one position: (n, 1, in + 1) and (n, k, 1, out).
            return FactoredJacobian(with_ones(x)[:, None], gradients[:, :, None])

        def pullback(directions):
            at_hidden = directions @ w2.T * (1 - hidden**2)[:, None]
            return {"hidden": layer(inputs, at_hidden), "head": layer(hidden, directions)}

        return Linearization(hidden @ w2 + b2, pullback)


if __name__ == "__main__":
    normal = np.random.default_rng(0).standard_normal
    parameters = {"w1": normal((3, 8)), "b1": normal(8), "w2": normal((8, 2)), "b2": normal(2)}
    tap, x = NumPyTap(parameters), normal((200, 3))
    check_tap(NumPyTap, parameters, x[:5])

    y = tap.outputs(x) + 0.1 * normal((200, 2))
    laplace = fit_tap(tap, [(x, y)], likelihood="regression")
    print(laplace)
    print("deviation among the data:", np.sqrt(laplace.predict(x).variance.mean()).round(3))
    print("deviation far from them:", np.sqrt(laplace.predict(10 * x).variance.mean()).round(3))
