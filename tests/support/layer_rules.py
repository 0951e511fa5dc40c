"""The example rule, wrong variants of it, and rules for weights that are laid out otherwise."""

import runpy
from pathlib import Path

from bnncore.extend import DenseJacobian, LayerRule, WeightLayout, backend_of

EXAMPLES = Path(__file__).parents[2] / "examples"
Bilinear = runpy.run_path(EXAMPLES / "extension/bnncore_extras/bilinear.py")["Bilinear"]


def variant(name, base=Bilinear, **members):
    return type(name, (base,), members)()


def with_inputs(name, change):
    """The bilinear rule, with `change` applied to its inputs."""
    return variant(name, inputs=lambda *arguments: change(Bilinear.inputs(*arguments)))


def flipped(x, axis):
    return backend_of(x).xp.flip(x, axis=axis)


def swapped(self, call, layout):
    first, second = call.arguments["input1"], call.arguments["input2"]
    return Bilinear.inputs(self, call.changed(input1=second, input2=first), layout)


def with_directions_reversed(self, inputs, gradients, layout):
    return LayerRule.jacobian(self, inputs, flipped(gradients, 1), layout)


WRONG = {
    "Scaled": with_inputs("Scaled", lambda x: 1.001 * x),
    "RowsReversed": with_inputs("RowsReversed", lambda x: flipped(x, 0)),
    "NotFinite": with_inputs("NotFinite", lambda x: x * float("nan")),
    "Swapped": variant("Swapped", inputs=swapped),
    "DirectionsReversed": variant("DirectionsReversed", jacobian=with_directions_reversed),
}
MALFORMED = {
    r"Narrow.*jacobian\(\).*width": with_inputs("Narrow", lambda x: x[..., 1:]),
    r"Short.*inputs\(\).*positions": with_inputs("Short", lambda x: x[1:, ...]),
    r"Failing.*inputs\(\).*ZeroDivisionError": with_inputs("Failing", lambda x: 1 / 0),
    r"Bare.*layout\(\).*WeightLayout": variant("Bare", layout=lambda self, call: "matrix"),
    r"Misfit.*layout\(\).*does not fit": variant(
        "Misfit",
        layout=lambda self, call: WeightLayout(call.arguments["weight"].shape, "transposed"),
    ),
    r"Unwrapped.*jacobian\(\).*DenseJacobian": variant("Unwrapped", jacobian=lambda s, a, g, _: g),
}


def bilinear(input1, input2, weight, bias=0.0):
    """The operation in any array library."""
    terms = weight * input1[..., None, :, None] * input2[..., None, None, :]
    return backend_of(terms).xp.sum(terms, axis=(-2, -1)) + bias


class Embedding(LayerRule):
    """A table ``(entries, out)`` that multiplies one-hot rows."""

    operations = {"embedding": ("input", "weight")}  # noqa: RUF012

    def layout(self, call):
        return WeightLayout(tuple(call.arguments["weight"].shape), "transposed")

    def inputs(self, call, layout):
        index, weight = call.arguments["input"], call.arguments["weight"]
        xp = backend_of(weight).xp
        return xp.astype(index[..., None] == xp.arange(layout.shape[0]), weight.dtype)


class Slope(LayerRule):
    """The slopes of a parametric ReLU, which are no matrix."""

    operations = {"prelu": ("input", "weight")}  # noqa: RUF012

    def layout(self, call):
        return WeightLayout(tuple(call.arguments["weight"].shape), "other", (1,))

    def inputs(self, call, layout):
        x = call.arguments["input"]
        return layout.by_position(x * (x < 0))

    def jacobian(self, inputs, gradients, layout):
        return DenseJacobian((inputs[:, None] * gradients).sum(2))
