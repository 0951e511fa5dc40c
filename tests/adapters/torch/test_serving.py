"""A posterior as a module: eager, compiled, exported, and in onnxruntime."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_models import Custom

import bnncore
from bnn_adapters.torch import attach, fit_laplace, to_module

ROWS = ({0: torch.export.Dim.DYNAMIC},)


class Pool(nn.Module):
    def forward(self, x):
        return x.mean(1)


def dense():
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(16, 7),
        nn.ReLU(True),
        nn.Dropout(),
        nn.Linear(7, 5),
        nn.GELU(),
        nn.Linear(5, 3),
    )


def convolutional():
    return nn.Sequential(
        nn.Conv2d(1, 2, 2),
        nn.BatchNorm2d(2),
        nn.Conv2d(2, 3, 3, padding="same"),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def strided():
    first, second = nn.Conv2d(1, 2, 2, padding=1), nn.Conv2d(2, 2, 2, stride=2)
    return nn.Sequential(first, nn.Tanh(), second, nn.Flatten(), nn.Linear(8, 3))


class Body(nn.Module):
    """A head on ``function(self, x)``."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts, self.head = function, nn.ModuleDict(modules), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(input=self.function(self, x[:, 0]))


def recurrent():
    lstm = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
    return Body(lambda own, x: own.parts.lstm(x)[0][:, 1], lstm=lstm)


def pooled():
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(4, 3), Pool())


CASES = {
    "kron": (dense, {}),
    "full": (dense, {"structure": "full"}),
    "diag": (dense, {"structure": "diag"}),
    "all layers": (dense, {"subset": "all"}),
    "positions, full": (pooled, {}),
    "positions, ekfac": (pooled, {"structure": "ekfac"}),
    "a convolution": (convolutional, {}),
    "strides": (strided, {"subset": "all"}),
    "an LSTM": (recurrent, {}),
}


def fitted(case, likelihood="classification"):
    torch.manual_seed(0)
    (model, options), x = CASES[case], torch.randn(30, 1, 4, 4)
    y = torch.randint(3, (30,)) if likelihood == "classification" else torch.randn(30, 3)
    return fit_laplace(model(), [(x, y)], likelihood=likelihood, **options)


def assert_serves(run, laplace):
    for rows in 1, 4, 9:
        wanted = laplace.predict(x := torch.randn(rows, 1, 4, 4))
        last = (
            wanted.probs if isinstance(wanted, bnncore.ClassPrediction) else wanted.total_variance
        )
        for found, own in zip(run(x), (wanted.mean, wanted.variance, last), strict=True):
            np.testing.assert_allclose(found, own, 2e-4, 1e-6)


def in_onnxruntime(module, *example):
    runtime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(module, example, dynamic_shapes=ROWS * len(example), verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    return lambda *x: session.run(
        None, {k.name: v.numpy() for k, v in zip(session.get_inputs(), x, strict=True)}
    )


@pytest.mark.parametrize("case", CASES)
def test_it_equals_predict(case):
    laplace = fitted(case)
    assert_serves(module := to_module(laplace), laplace)
    module.double()
    assert_serves(lambda x: module(x.double()), laplace)
    moved = module.to("meta")(torch.ones(2, 1, 4, 4, dtype=torch.float64, device="meta"))
    assert {(x.dtype, x.is_meta) for x in moved} == {(torch.float64, True)}


@pytest.mark.parametrize(
    "case", ["full", *(pytest.param(own, marks=pytest.mark.long) for own in CASES if own != "full")]
)
def test_it_compiles_and_exports(case):
    laplace, x = fitted(case), torch.randn(5, 1, 4, 4)
    module = to_module(laplace)
    assert_serves(torch.export.export(module, (x,), dynamic_shapes=ROWS).module(), laplace)
    torch.compiler.reset()
    assert_serves(torch.compile(module, fullgraph=True, backend="aot_eager"), laplace)
    assert_serves(in_onnxruntime(module, x), laplace)


def test_a_regression_is_saved_cast_and_independent_of_its_model(tmp_path):
    laplace = fitted("all layers", "regression")
    torch.save(to_module(laplace), tmp_path / "module.pt")
    module = torch.load(tmp_path / "module.pt", weights_only=False)
    assert_serves(module, laplace)
    again = to_module(attach(laplace.detach(), model := laplace._tap._model))
    before = again(x := torch.randn(2, 1, 4, 4))
    model[1].weight.data.zero_()
    assert all(map(torch.equal, again(x), before))
    for shape in (2, 1, 2, 8), (2, 1, 4, 1), (1, 4, 4):
        with pytest.raises(RuntimeError):
            again(torch.randn(shape))


def test_named_inputs_and_a_vector_of_outputs():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(2, 1)

        def forward(self, a, b):
            return self.head(a * b)[:, 0]

    x = {"a": torch.randn(9, 2), "b": torch.randn(9, 2)}
    laplace = fit_laplace(Two(), [(x, torch.randn(9))], likelihood="regression")
    torch.testing.assert_close(to_module(laplace)(**x)[2], laplace.predict(x).total_variance)


def test_a_key_that_cannot_name_an_argument_is_refused():
    model, x = (
        Custom(lambda m, x: m.head(x["a b"] * x["c"]), head=nn.Linear(2, 2)),
        torch.randn(9, 2),
    )
    laplace = fit_laplace(model, [({"a b": x, "c": x}, x)], likelihood="regression")
    with pytest.raises(bnncore.InvalidValueError, match="'a b'"):
        to_module(laplace)


def test_what_it_cannot_serve_is_named():
    x, y = torch.randn(9, 1, 4, 4), torch.randint(3, (9,))
    with pytest.raises(bnncore.InvalidValueError, match=r"'1\.weight' is not the weight of"):
        to_module(fit_laplace(convolutional(), [(x, y)], likelihood="classification", subset="all"))
    twice = nn.Sequential(layer := nn.Linear(3, 3), nn.Tanh(), layer)
    with pytest.raises(bnncore.InvalidValueError, match="called twice"):
        to_module(fit_laplace(twice, [(torch.randn(9, 3), y)], likelihood="classification"))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, x: torch.cat([own[:, 0] for own in x.split(5000)]), "number of rows"),
        (lambda _, x: x[:, 0].view(len(x), -1), "number of rows"),
        (lambda _, x: x[:, 0] + torch.zeros(len(x), 4), "number of rows"),
        (lambda _, x: x[None, :, 0], "does not take the rows first"),
    ],
)
def test_a_trace_that_would_not_hold_for_other_rows_is_refused(function, words):
    model = nn.Sequential(Body(function), nn.Flatten(0, -2))
    batch = torch.randn(9, 1, 4, 4), torch.randint(3, (9,))
    with pytest.raises(bnncore.InvalidValueError, match=words):
        to_module(fit_laplace(model, [batch], likelihood="classification"))


@pytest.mark.parametrize("likelihood", ["regression", "binary"])
def test_vectors_go_in_and_come_out(likelihood):
    layers = nn.Unflatten(0, (-1, 1)), nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1), nn.Flatten(0)
    x, y = torch.randn(9), torch.ones(9)
    laplace = fit_laplace(nn.Sequential(*layers), [(x, y)], likelihood=likelihood, subset="all")
    module = to_module(laplace)
    variance = module(x.clone().requires_grad_())[1]
    torch.testing.assert_close(variance, laplace.predict(x).variance)
    assert not variance.requires_grad
    with pytest.raises(RuntimeError):
        module(x.view(3, 3))


def test_a_weight_that_only_some_rows_use_again_is_refused():
    class Again(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(2, 2, bias=False)

        def forward(self, x):
            return self.head(x) + (x > 9) * nn.functional.linear(x.flip(1), self.head.weight)

    laplace = fit_laplace(Again(), [torch.randn(2, 9, 2).unbind()], likelihood="regression")
    with pytest.raises(bnncore.InvalidValueError, match="other ways"):
        to_module(laplace)


def masked():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)

    def function(own, x):
        return own.parts.encoder(x, src_key_padding_mask=x[..., 0].cumsum(1) > 2.5)[:, 0]

    return Body(lambda own, x: function(own, x.sigmoid()), encoder=encoder), "last_layer"


def transposed():
    widening = nn.ConvTranspose2d(2, 1, 2, output_padding=1, dilation=2)
    return nn.Sequential(nn.Conv2d(1, 2, 2), widening, nn.Flatten(), nn.Linear(36, 3)), ["0"]


@pytest.mark.parametrize("make", [masked, transposed])
def test_other_bodies_are_served(make):
    (model, subset), batch = make(), (torch.randn(9, 1, 4, 4), torch.randint(3, (9,)))
    laplace = fit_laplace(model, [batch], likelihood="classification", subset=subset)
    assert_serves(module := to_module(laplace), laplace)
    assert "cpu" not in module.code  # as in the name of a kernel that no other device has


def test_the_module_does_not_write_to_its_input():
    model, x = nn.Sequential(nn.ReLU(True), nn.Linear(2, 1)), -torch.ones(9, 2)
    to_module(fit_laplace(model, [(torch.randn(9, 2), x[:, 0])], likelihood="regression"))(x)
    assert (x == -1).all()


def test_tracing_predict_names_the_module():
    laplace = fitted("kron")

    class Wrapper(nn.Module):
        def forward(self, x):
            return laplace.predict(x).probs

    x = torch.randn(5, 1, 4, 4)
    with pytest.raises(Exception, match="to_module"):
        torch.export.export(Wrapper(), (x,))
    with pytest.raises(Exception, match="to_module"):
        torch.compile(Wrapper(), fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(torch.compile(Wrapper(), backend="eager")(x), Wrapper()(x))


def test_a_full_posterior_of_arrays_exports_to_onnx():
    j = torch.randn(20, 4)
    posterior = bnncore.LaplaceApproximation.fit(j[0], j, j[:, 0])

    class Variance(nn.Module):
        def forward(self, jacobian, mean):
            return posterior.predict(jacobian, mean).variance

    (found,) = in_onnxruntime(Variance().eval(), j[:3], torch.zeros(3))(j, torch.zeros(20))
    np.testing.assert_allclose(
        found, (j @ torch.linalg.inv(j.T @ j + torch.eye(4)) * j).sum(1), 1e-4
    )
