"""The checks pass right taps and rules, and tell the author of a wrong one what to mend."""

import copy
import dataclasses
import doctest
import functools
import re
import runpy

import array_api_strict
import numpy as np
import pytest
import torch
from layer_rules import EXAMPLES, MALFORMED, WRONG, Bilinear, Embedding, Slope, bilinear, variant
from torch.nn import functional
from torch_models import make
from unit_level import fit_tap

from bnn_adapters.jax.tap.interface import JaxTap
from bnn_adapters.torch.tap.interface import TorchTap
from bnn_conformance.extensions import check_layer_rule, check_tap, taps
from bnncore import BackendError
from bnncore.extend import DenseJacobian, FactoredJacobian, Linearization, Tap
from bnncore.jacobians.factored import DirectJacobian
from bnncore.rules.convolution import ConvolutionRule
from bnncore.rules.elementwise import NormalisationRule
from bnncore.rules.embedding import EmbeddingRule
from bnncore.rules.linear import LinearRule

EXAMPLE = runpy.run_path(EXAMPLES / "tap.py")
NumPyTap, normal = EXAMPLE["NumPyTap"], np.random.default_rng(0).standard_normal
PARAMETERS = {"w1": normal((3, 4)), "b1": normal(4), "w2": normal((4, 2)), "b2": normal(2)}
X, PAIR = normal((5, 3)), (normal((5, 6, 3)), normal((5, 6, 4)), normal((2, 3, 4)), normal(2))
fit = functools.partial(fit_tap, likelihood="regression")


def test_the_examples_in_the_docstrings_run():
    result = doctest.testmod(taps)
    assert result.attempted and not result.failed


def tensors(*shapes):
    return [torch.tensor(normal(shape)) for shape in shapes]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("xp", [np, torch, array_api_strict])
def test_the_example_rule_passes_in_any_library(xp, dtype):
    arrays = [xp.asarray(x.astype(dtype)) for x in PAIR]
    check_layer_rule(Bilinear(), bilinear, *arrays)
    check_layer_rule(Bilinear(), bilinear, *arrays[:2], weight=arrays[2])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_built_in_rules_pass():
    x, scale, shift, mean = tensors((2, 4, 7, 5), 4, 4, 4)
    (kernel, matrix), convolution = tensors((3, 4, 2, 3), (4, 5)), ConvolutionRule()
    check_layer_rule(LinearRule(), functional.linear, x, matrix, shift)
    check_layer_rule(convolution, functional.conv2d, x, kernel, shift[:3], (2, 1), (1, 0), (1, 2))
    check_layer_rule(convolution, functional.conv2d, x, kernel, padding="same", dilation=3)
    check_layer_rule(convolution, functional.conv1d, x[..., 0], kernel[..., 0], padding="valid")
    for function, arguments in {
        functional.batch_norm: (mean, mean.exp(), scale, shift),
        functional.instance_norm: (None, None, scale),
        functional.group_norm: (2, scale, shift),
        functional.layer_norm: ((7, 5), None, *tensors((7, 5))),
        functional.rms_norm: ((7, 5), *tensors((7, 5))),
    }.items():
        check_layer_rule(NormalisationRule(), function, x, *arguments)
    check_layer_rule(EmbeddingRule(), functional.embedding, torch.tensor([[0, 3], [2, 2]]), matrix)
    check_layer_rule(Slope(), functional.prelu, x, scale)
    check_layer_rule(Embedding(), functional.embedding, torch.tensor([[0, 3], [2, 2]]), matrix)


@pytest.mark.parametrize(
    ("words", "rule"),
    [
        *((rf"{name}'s Jacobian in 'weight'.*inputs\(\) must", r) for name, r in WRONG.items()),
        *MALFORMED.items(),
        ("is 1.001 times", WRONG["Scaled"]),
        ("called 'bilinear'", variant("Misnamed", operations={"pair": ("x", "y", "weight")})),
        ("does not accept", variant("Choosy", layout=lambda self, call: None)),
    ],
)
def test_a_wrong_rule_fails(words, rule):
    with pytest.raises(AssertionError, match=words):
        check_layer_rule(rule, bilinear, *PAIR)


def test_a_bias_that_is_not_simply_added_fails():
    def linear(x, weight, bias):
        return x @ weight.T - bias

    with pytest.raises(AssertionError, match=r"'bias' is -1 times.*A bias must be added"):
        check_layer_rule(LinearRule(), linear, X, normal((2, 3)), normal(2))


def test_the_example_tap_runs_and_gives_the_exact_posterior(capsys):
    runpy.run_path(EXAMPLES / "tap.py", run_name="__main__")
    near, far = map(float, re.findall(r"deviation .*: (\S+)", capsys.readouterr().out))
    assert far > 2 * near

    def outputs(w1, b1, w2, b2):
        return (torch.tensor(X) @ w1 + b1).tanh() @ w2 + b2

    found = torch.autograd.functional.jacobian(outputs, (*map(torch.tensor, PARAMETERS.values()),))
    flat = np.hstack([x.reshape(10, -1) for x in found])
    laplace = fit(NumPyTap(PARAMETERS), [(X.tolist(), X[:, :2])], structure="full")
    np.testing.assert_allclose(laplace.covariance(), np.linalg.inv(flat.T @ flat + np.eye(26)))


@pytest.mark.parametrize("name", ["times", "transpose_times"])
def test_a_wrong_product_is_found(name):
    wrong = {name: lambda *arguments: 2 * getattr(Tap, name)(*arguments)}
    with pytest.raises(AssertionError, match=rf"^{name}\(\) differs from what the pullback"):
        check_tap(type("Wrong", (NumPyTap,), wrong), PARAMETERS, X)


class Smallest(Tap):
    """A linear model, with only the three methods that a tap must have."""

    def __init__(self, parameters):
        self.w = parameters["w"]

    def state(self):
        return {"w": self.w}

    def outputs(self, inputs):
        return inputs @ self.w

    def linearize(self, inputs, differentiable):
        def pullback(directions):
            return {"w": DenseJacobian(directions[..., None] * inputs[:, None, :])}

        return Linearization(self.outputs(inputs), pullback)


@pytest.mark.parametrize("xp", [np, torch, array_api_strict])
def test_the_defaults_of_a_tap_serve_any_library(xp):
    def refilled(buffer):
        for rows in (slice(0, 2), slice(2, 4)):
            buffer[...] = xp.asarray(X[rows])
            yield buffer, X[rows, 0]

    parameters = {"w": xp.asarray(normal(3))}
    check_tap(Smallest, parameters, X)
    laplace = fit(Smallest(parameters), refilled(xp.asarray(X[:2] * 0)), structure="lowrank")
    wanted = np.linalg.inv(X[:4].T @ X[:4] + np.eye(3))
    np.testing.assert_allclose(np.from_dlpack(laplace.covariance()), wanted)


def test_weights_on_two_devices_are_refused():
    class Split(Smallest):
        def state(self):
            return {"w": self.w, "b": self.w.to_device(array_api_strict.Device("device1"))}

    with pytest.raises(BackendError, match=r"on the devices .*CPU_DEVICE.*device1"):
        fit(Split({"w": array_api_strict.asarray(normal(3))}), [(X, X[:, 0])])


@pytest.mark.parametrize("name", ["conv2d", "time first", "tied"])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_the_torch_tap_passes(name, subset):
    model, x = make(name, rows=4)

    def make_tap(parameters):
        own = copy.deepcopy(model)
        for key, value in parameters.items():
            own.get_parameter(key).data = value
        return TorchTap(own, subset)

    check_tap(make_tap, {key: p.detach() for key, p in model.named_parameters()}, x)


def test_the_jax_tap_passes(jax):
    def apply(p, x):
        return jax.numpy.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]

    check_tap(lambda parameters: JaxTap(apply, parameters, "last_layer"), PARAMETERS, X)


def with_linearization(change):
    def linearize(self, inputs, differentiable):
        linear = NumPyTap.linearize(self, inputs, differentiable)
        return dataclasses.replace(linear, **change(linear))

    def outputs(self, inputs):
        return NumPyTap(self.parameters).outputs(inputs)

    return type("Broken", (NumPyTap,), {"linearize": linearize, "outputs": outputs})


def with_head(change):
    def pullback(linear, directions):
        found = linear.pullback(directions)
        return found | {"head": change(found["head"])}

    return with_linearization(lambda linear: {"pullback": lambda z: pullback(linear, z)})


def with_parts(change):
    def make_tap(parameters):
        tap = NumPyTap(parameters)
        tap.parts = tuple(map(change, tap.parts))
        return tap

    return make_tap


def only_head(inputs):
    def make_tap(parameters):
        def change(linear):
            head = linear.pullback(linear.outputs[:, None])["head"]
            return {
                "pullback": lambda z: {"head": linear.pullback(z)["head"]},
                "direct": DirectJacobian(inputs(head.a), 2),
            }

        tap = with_linearization(change)(parameters)
        tap.parts = tap.parts[1:]
        return tap

    return make_tap


BROKEN = {
    "'w2' is 0.5 times": with_head(lambda j: FactoredJacobian(j.a, j.g / 2)),
    "'b2' is 0, but": with_head(lambda j: FactoredJacobian(j.a * [1, 1, 1, 1, 0], j.g)),
    "'w2' differs": with_head(lambda j: FactoredJacobian(j.a[::-1], j.g)),
    "column of ones": with_head(lambda j: FactoredJacobian(j.a[..., :-1], j.g)),
    "Wrap an array": with_head(lambda j: j.dense()),
    "'w1' differs.*Part.pack": with_parts(lambda part: part._replace(kind="matrix")),
    "as they are stored": with_parts(lambda part: part._replace(shapes=part.shapes[::-1])),
    "must give the parts": with_parts(lambda part: part._replace(name=part.name.upper())),
    "its own name": with_parts(lambda part: part._replace(name="layer")),
    "other outputs": with_linearization(lambda linear: {"outputs": linear.outputs + 1}),
    "direct's Jacobian in 'w2' is 2 times": only_head(lambda a: 2 * a),
    "direct's shape": only_head(lambda a: a[1:]),
    r"Mend take\(\)": type("Broken", (NumPyTap,), {"take": lambda self, x, rows: x[::-1][rows]}),
    "not what make_tap was given": lambda parameters: NumPyTap(PARAMETERS),
}


@pytest.mark.parametrize("words", BROKEN)
def test_a_wrong_tap_fails(words):
    with pytest.raises(AssertionError, match=words):
        check_tap(BROKEN[words], PARAMETERS, X)
