"""Every kind of convolution has exact Jacobians, and the Kronecker factors of its patches."""

import math
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_models import Custom, brute_force, gauss_newton
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_adapters.torch import attach
from bnn_adapters.torch.tap.interface import TorchTap


@pytest.fixture
def never_row_by_row(monkeypatch):
    monkeypatch.delattr(TorchTap, "_row_by_row")


def random_convolution(seed):
    rng, axes, transposed = random.Random(seed), 1 + seed % 3, seed % 2
    groups = [1, 2, 3, 1, 2][seed % 5]

    def sizes(*choices):
        return tuple(rng.choice(choices) for _ in range(axes))

    stride, dilation = sizes(1, 2, 3), sizes(1, 1, 2)
    settings = {"stride": stride, "dilation": dilation, "padding": sizes(0, 1, 2)}
    if transposed:
        extra = tuple(rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
        settings["output_padding"] = extra
    else:
        settings["padding_mode"] = rng.choice(["zeros", "reflect", "replicate", "circular"])
        settings |= {"padding": "same", "stride": 1} if rng.random() < 0.3 else {}
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")(
        groups * rng.choice([1, 2]),
        groups * rng.choice([1, 2]),
        sizes(1, 2, 3) if axes < 3 else sizes(1, 2),
        groups=groups,
        bias=rng.random() < 0.7,
        **settings,
    )
    return layer.double(), (layer.in_channels, *[5] * axes)


def kronecker(layer, x, rest):
    """``G kron A / N`` in the order of the parameters, from autograd's view of the layer alone."""
    own, flat = layer(x).detach(), nn.utils.parameters_to_vector(layer.parameters()).detach()
    shapes = {name: p.shape for name, p in layer.named_parameters()}

    def outputs(flat):
        pieces = flat.split([math.prod(shape) for shape in shapes.values()])
        named = {k: piece.view(shapes[k]) for k, piece in zip(shapes, pieces, strict=True)}
        return torch.func.functional_call(layer, named, (x,)).movedim(1, 0).flatten(1)

    slopes = torch.func.jacfwd(outputs)(flat)
    # The numbers of the parameters that feed each channel.
    numbers, groups = torch.arange(layer.weight.numel()).view_as(layer.weight), layer.groups
    if layer.transposed:
        numbers = numbers.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    numbers = numbers.flatten(1)
    if layer.bias is not None:
        numbers = torch.cat([numbers, numbers.numel() + torch.arange(len(numbers))[:, None]], 1)
    a = torch.stack([slopes[k][:, row] for k, row in enumerate(numbers)]).mean(0)
    g = torch.func.jacrev(lambda h: rest(h).sum(0))(own).movedim(2, -1).flatten(0, -2)
    order = numbers.flatten().argsort()
    return torch.kron(g.T @ g, a.T @ a / len(a))[order][:, order]


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.torch.jit.script")
@pytest.mark.usefixtures("never_row_by_row")
@pytest.mark.parametrize("seed", range(30))
def test_any_convolution_against_autograd(seed):
    torch.manual_seed(seed)
    layer, shape = random_convolution(seed)
    x = torch.randn(4, *shape).double()
    mixing = torch.randn(layer(x)[0].numel(), 2).double()

    def rest(h):
        return h.tanh().flatten(1) @ mixing

    model = Custom(lambda m, x: rest(m.layer(x)), layer=layer)
    outputs, jacobian = brute_force(model, x, [name for name, _ in model.named_parameters()])
    flat, eye = jacobian.flatten(0, 1), torch.eye(jacobian.shape[-1]).double()
    exact, found = flat.T @ flat, {}
    for structure in ("full", "diag", "kron", "ekfac"):
        batches = zip(x.split(3), outputs.split(3), strict=True)
        laplace = fit_laplace(model, list(batches), likelihood="regression", structure=structure)
        assert set(laplace.structures.values()) == {structure}
        found[structure] = laplace.curvature @ eye
        wanted = (flat @ torch.linalg.inv(found[structure] + eye) * flat).sum(1)
        assert_close(laplace.predict(x).variance.flatten(), wanted)
    assert_close(found["full"], exact)
    assert_close(found["diag"], exact.diag().diag())
    assert_close(found["kron"], kronecker(layer, x, rest))
    # The exact diagonal in the Kronecker basis is an orthogonal projection of the exact matrix.
    assert_close(found["ekfac"] @ found["kron"], found["kron"] @ found["ekfac"])
    for own in (eye, found["kron"], found["ekfac"]):
        assert_close((own * found["ekfac"]).sum(), (own * exact).sum())


@pytest.mark.parametrize("seed", [1, 2, 4])
def test_rows_without_a_batch_axis_keep_the_factors(seed):
    """Each call has one row, so the rows go alone. The second does not reach the layer."""
    layer, shape = random_convolution(seed)
    x, y = torch.randn(4, *shape).double(), torch.zeros(4)
    x[1] = 0

    def by_row(m, x):
        return torch.stack([(m.layer(row) if row.any() else row).tanh().sum() for row in x])

    batched = Custom(lambda m, x: m.layer(x).tanh().flatten(1).sum(1), layer=layer)
    wanted = fit_laplace(batched, [(x[[0, 2, 3]], y[1:])], likelihood="regression")
    found = fit_laplace(Custom(by_row, layer=layer), [(x, y)], likelihood="regression")
    assert found.structures == wanted.structures
    assert_close(found.predict(x).variance[2:], wanted.predict(x).variance[2:])


def test_padding_stays_out_of_a_grouped_layers_factors():
    layer = nn.Conv1d(4, 4, 2, groups=2).double()
    x, y = torch.randn(2, 5, 4).double(), torch.randint(4, (2, 5))
    y[1, 3:] = -100
    model = Custom(lambda m, x: m.layer(nn.functional.pad(x.mT, (1, 0))).mT.tanh(), layer=layer)
    padded, apart = (
        fit_laplace(model, batches, likelihood="classification").curvature @ torch.eye(20).double()
        for batches in ([(x, y)], [(x[:1], y[:1]), (x[1:, :3], y[1:, :3])])
    )
    assert_close(padded, apart)


def u_net(m, x):
    top = m.norm(m.first(x)).relu()
    low = m.point(m.depthwise(m.down(top).relu()))
    return m.last(torch.cat([top, m.up(low.tanh())], 1)).movedim(1, -1)


def res_net(m, x):
    h = nn.functional.max_pool2d(m.first(x).relu_(), 2)
    h = (m.norm(m.grouped(h)) + m.shortcut(h)).relu_()
    return m.last(h.mean((2, 3)))


NETWORKS = {
    "U-Net": lambda: Custom(
        u_net,
        first=nn.Conv2d(2, 2, 3, padding=1),
        norm=nn.GroupNorm(1, 2),
        down=nn.Conv2d(2, 3, 2, 2),
        depthwise=nn.Conv2d(3, 3, 3, padding=1, groups=3),
        point=nn.Conv2d(3, 4, 1),
        up=nn.ConvTranspose2d(4, 2, 2, 2, groups=2),
        last=nn.Conv2d(4, 2, 1),
    ),
    "ResNet": lambda: Custom(
        res_net,
        first=nn.Conv2d(2, 4, 3, padding=1),
        grouped=nn.Conv2d(4, 6, 3, 2, 1, groups=2, bias=False),
        norm=nn.BatchNorm2d(6),
        shortcut=nn.Conv2d(4, 6, 1, 2),
        last=nn.Linear(6, 3),
    ),
}


@pytest.mark.usefixtures("never_row_by_row")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_whole_network(name, tmp_path):
    torch.manual_seed(0)
    model, x = NETWORKS[name]().double(), torch.randn(5, 2, 4, 4).double()
    outputs, jacobian = brute_force(model, x, [name for name, _ in model.named_parameters()])
    y, eye = outputs.argmax(-1), torch.eye(jacobian.shape[-1]).double()
    full, kron = (
        fit_laplace(model, [(x, y)], likelihood="classification", subset="all", structure=own)
        for own in ("full", "kron")
    )
    assert_close(full.curvature @ eye, gauss_newton("classification", outputs, jacobian, y))
    assert {k for k, own in kron.structures.items() if own != "kron"} == {
        "norm.weight",
        "norm.bias",
    }
    bnncore.save(tmp_path / "file", kron)
    loaded = attach(bnncore.load(tmp_path / "file"), model)
    assert_close(loaded.predict(x).variance, (jacobian @ kron.covariance() * jacobian).sum(-1))


def test_a_weight_that_two_calls_group_differently_is_diagonal():
    def twice(m, x):
        h = nn.functional.conv1d(x, m.weight).tanh()
        return nn.functional.conv1d(h, m.weight, groups=2).sum(2)

    model = Custom(twice, weight=nn.Parameter(torch.randn(4, 2, 2).double()))
    x = torch.randn(3, 2, 5).double()
    outputs, jacobian = brute_force(model, x, ["weight"])
    laplace = fit_laplace(model, [(x, outputs)], likelihood="regression", structure="kron")
    assert laplace.structures == {"weight": "diag"}
    assert_close(laplace.curvature.diagonal(), jacobian.square().sum((0, 1)))


@pytest.mark.parametrize(
    ("structure", "groups"), [("kron", 1), ("kron", 2), ("kron", 4), ("ekfac", 1)]
)
def test_it_agrees_with_curvlinops(structure, groups):
    """Its corrected eigenvalues also use the groups' mean, so they are not the exact ones."""
    curvlinops = pytest.importorskip("curvlinops")
    torch.manual_seed(0)
    layer = nn.Conv2d(4, 4, (3, 2), (2, 1), (1, 0), (1, 2), groups)
    model = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(36, 3)).double()
    batches = [(torch.randn(40, 4, 5, 5).double(), torch.randint(3, (40,)))]
    theirs = getattr(curvlinops, f"{structure.replace('kron', 'kfac').upper()}LinearOperator")(
        model,
        nn.CrossEntropyLoss(reduction="sum"),
        list(layer.parameters()),
        batches,
        fisher_type="type-2",
        separate_weight_and_bias=False,
    )
    ours = fit_laplace(
        model, batches, likelihood="classification", structure=structure, subset=["0"]
    )
    eye = torch.eye(len(ours.mean)).double()
    assert_close(ours.curvature @ eye, theirs @ eye)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("kernel", [(9, 2), (2, 10), (9, 11)])
def test_a_long_kernel_against_autograd(kind, kernel):
    torch.manual_seed(0)
    layer = kind(2, 1, kernel, stride=(3, 2), padding=1, dilation=(1, 2))
    model = nn.Sequential(layer, nn.Tanh(), nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten()).double()
    x = torch.randn(3, 2, 13, 24).double()
    outputs, jacobian = brute_force(model, x, ["0.weight", "0.bias"])
    options = {"likelihood": "regression", "subset": "all"}
    kron = fit_laplace(model, [(x, outputs)], structure="kron", **options)
    assert kron.structures["0.weight"] == "kron"
    laplace = fit_laplace(model, [(x, outputs)], structure="diag", **options)
    assert_close(laplace.precision.diagonal(), 1 + jacobian.square().sum((0, 1)))
