"""torch models off the usual path get the right variance, or a refusal that names the cause."""

import concurrent.futures
import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch_models import Custom, batches, brute_force
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_adapters.torch import BayesianLinear, attach


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def mlp(inputs=3, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


def fit(model, x, size=8, **settings):
    with torch.enable_grad():
        y = torch.zeros_like(copy.deepcopy(model).eval()(x.clone()))
    return fit_laplace(model, batches(size, x, y), **{"likelihood": "regression"} | settings)


def assert_exact(model, x, reference=None, **settings):
    """The variances of a full and of a diagonal posterior, against dense algebra."""
    for structure in ("full", "diag"):
        laplace = fit(model, x, structure=structure, **settings)
        names = [name for name, _ in model.named_parameters() if name in laplace.structures]
        outputs, jacobian = brute_force(reference or model, x.clone(), names)
        flat = jacobian.flatten(0, -2)
        curvature = flat.T @ flat if structure == "full" else flat.square().sum(0).diag()
        wanted = (flat @ torch.linalg.inv(curvature + torch.eye(len(curvature))) * flat).sum(1)
        assert wanted.max() > 1e-3
        torch.testing.assert_close(laplace.predict(x).variance, wanted.reshape(outputs.shape))
    return laplace


def forces(m, x, graph=True):
    return torch.autograd.grad(m.net(x.requires_grad_()).sum(), x, create_graph=graph)[0]


def by_backward(m, x):
    m.net(x.requires_grad_()).sum().backward(create_graph=True, inputs=[x])
    return x.grad * 1


def adapted(m, x):
    """Each row takes a gradient step in the weights themselves."""
    rows = []
    for row in x:
        (step,) = torch.autograd.grad(m.net(row).square().sum(), m.net[2].weight, create_graph=True)
        rows.append(m.net[:2](row) @ (m.net[2].weight - 0.1 * step).T)
    return torch.stack(rows)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize(
    "forward",
    [
        forces,
        by_backward,
        adapted,
        lambda m, x: torch.func.grad(lambda x: m.net(x).sum())(x),
        lambda m, x: torch.func.jvp(m.net, (x,), (torch.ones_like(x),))[1],
        lambda m, x: torch.vmap(torch.func.jacrev(m.net))(x)[:, 0],
        lambda m, x: torch.vmap(m.net)(x),
        lambda m, x: checkpoint(m.net, x, use_reentrant=False),
        lambda m, x: m.net[2](checkpoint(m.net[:2], x, use_reentrant=False)),
    ],
)
def test_uses_that_the_recorder_cannot_see(forward, subset):
    assert_exact(Custom(forward, net=mlp()), torch.randn(8, 3), subset=subset)


def test_a_force_field_that_keeps_its_graph_only_in_training():
    net = mlp(3, 1)
    model = Custom(lambda m, x: forces(m, x, m.training), net=net)
    assert_exact(model, torch.randn(8, 3), Custom(forces, net=net), subset="all")


def test_a_force_field_with_attention():
    net = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True, norm_first=True)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        wanted = assert_exact(Custom(forces, net=net), x := torch.randn(3, 2, 4), subset="all")
    found = fit(Custom(forces, net=net), x, subset="all", structure="diag")
    torch.testing.assert_close(found.covariance(), wanted.covariance())


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpoints_are_refused_where_they_hide_a_chosen_parameter():
    x = torch.randn(8, 3)
    inner = Custom(lambda m, x: m.net[2](checkpoint(m.net[:2], x, use_reentrant=True)), net=mlp())
    whole = Custom(lambda m, x: checkpoint(m.net, x, use_reentrant=True), net=mlp())
    after = Custom(lambda m, x: checkpoint(m.net[1:], m.net[0](x), use_reentrant=True), net=mlp())
    assert_exact(inner, x, Custom(lambda m, x: m.net(x), net=inner.net))
    for model, subset, name in ((inner, "all", 0), (whole, "last_layer", 2), (after, "net.0", 0)):
        with pytest.raises(bnncore.InvalidValueError, match=rf"net\.{name}\.weight.*use_reentrant"):
            fit(model, x, subset=subset)


def test_gradients_switched_off_inside_the_model():
    x, net = torch.randn(8, 3), mlp()
    with pytest.raises(bnncore.InvalidValueError, match=r"net\.0\.weight.*no_grad"):
        fit(Custom(lambda m, x: m.net[2](torch.no_grad()(m.net[:2])(x)), net=net), x, subset="all")
    for forward in (torch.no_grad()(lambda m, x: m.net(x)), lambda m, x: m.net(x).detach()):
        with pytest.raises(bnncore.InvalidValueError, match=r"no gradient in.*net\.2\.weight"):
            fit(Custom(forward, net=net), x, subset="all")


def test_rows_in_chunks_keep_their_kronecker_factors():
    def pooled(m, h):
        return m.head(h.tanh().mean(2))

    members = {"conv": nn.Conv1d(2, 3, 2), "head": nn.Linear(3, 2)}
    model = Custom(lambda m, x: pooled(m, torch.cat([m.conv(c) for c in x.split(4)])), **members)
    plain, x = Custom(lambda m, x: pooled(m, m.conv(x)), **members), torch.randn(8, 2, 5)
    assert_exact(model, x, subset="all")
    found, wanted = (fit(m, x, subset="all") for m in (model, plain))
    torch.testing.assert_close(found.covariance(), wanted.covariance())


def test_rows_with_different_numbers_of_positions_count_each_position_once():
    def forward(m, x):
        kept = x[..., 0] > 0
        return x.new_zeros(len(x), 2).index_add(0, kept.nonzero()[:, 0], m.a(x[kept]))

    model, x = Custom(forward, a=nn.Linear(3, 2, bias=False)), torch.randn(8, 4, 3)
    used = x[x[..., 0] > 0]
    wanted = torch.kron(torch.eye(2), used.T @ used) + torch.eye(6)
    torch.testing.assert_close(fit(model, x, structure="kron").covariance(), wanted.inverse())


def test_packed_sequences_whose_outputs_are_as_long_as_the_longest_row():
    def forward(m, x):
        lengths = (x[..., 0] != 0).sum(1)
        packed = rnn.pack_padded_sequence(m.a(x), lengths, True, enforce_sorted=False)
        return m.head(rnn.pad_packed_sequence(m.gru(packed)[0], True)[0])

    model = Custom(forward, a=nn.Linear(2, 2), gru=nn.GRU(2, 3), head=nn.Linear(3, 1))
    x = torch.randn(5, 4, 2) * (torch.arange(4) < torch.tensor([2, 4, 1, 3, 2])[:, None])[..., None]
    assert_exact(model, x, subset="all")
    assert fit(model, x, subset="all").structures["gru.weight_hh_l0"] == "diag"


def test_a_use_that_only_later_rows_take_makes_the_fit_start_again():
    def forward(m, x):
        h = m.net(x)
        return h + (x[:, :1] > 5) * (h @ m.net[2].weight.sin())[:, :2] if (x[:, 0] > 5).any() else h

    model, x = Custom(forward, net=mlp()), torch.randn(12, 3)
    x[9, 0] = 6
    assert_exact(model, x, size=4, subset="all")
    late, early = (fit(model, rows, size=4, subset="all") for rows in (x, x.roll(3, 0)))
    assert late.structures == early.structures
    assert (late.structures["net.0.weight"], late.structures["net.2.weight"]) == ("kron", "diag")
    torch.testing.assert_close(late.covariance(), early.covariance())
    with pytest.raises(bnncore.InvalidValueError, match=r"net\.2\.weight.*list of batches"):
        fit_laplace(model, iter(batches(4, x, x[:, :2])), likelihood="regression")


def test_a_plain_model_is_checked_once_for_each_shape(monkeypatch):
    calls, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: calls.append(1) or grad(*a, **k))
    counts = []
    for rows in (16, 80, 84):  # an iterator's batches are never joined
        data = iter(batches(8, torch.randn(rows, 3), torch.zeros(rows, 2)))
        fit_laplace(mlp(), data, likelihood="regression", subset="all")
        counts.append(len(calls))
        calls.clear()
    assert np.diff(counts).tolist() == [8, 1 + 1]


def test_the_last_product_is_the_last_layer():
    o, c = nn.Parameter(torch.randn(2, 3)), nn.Parameter(torch.randn(3))
    model = Custom(lambda m, x: m.net(x).tanh() @ (m.o / 2) + m.c, net=mlp(), o=o, c=c)
    assert set(assert_exact(model, torch.randn(8, 3)).structures) == {"o", "c"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize(
    ("between", "words"),
    [
        (lambda h: functional.dropout(h, 0.1), "chance"),
        (
            lambda h: h + torch.tensor(np.random.default_rng().normal(0, 0.1, h.shape)).to(h),
            "chance",
        ),
        (lambda h: h - 0.1 * h.mean(0), "other rows"),
        (lambda h: h.cumsum(0), "other rows"),
        (lambda h: h.flip(0).cumsum(0).flip(0), "other rows"),
        (lambda h: h + torch.arange(len(h))[:, None], "other rows"),
        (lambda h: h / len(h), "other rows"),
        (lambda h: h - h.mean(0) if len(h) > 4 else h, "other rows"),
    ],
)
def test_chance_and_other_rows_are_refused_beside_a_large_offset(between, words, subset, dtype):
    model = Custom(lambda m, x: m.net[2](between(m.net[:2](x))) + 100, net=mlp()).to(dtype)
    with pytest.raises(bnncore.InvalidValueError, match=words):
        fit(model, torch.randn(16, 3, dtype=dtype), subset=subset)


def test_what_only_looks_like_chance_or_mixing_is_accepted():
    def forward(m, x):
        return m.net(x) if torch.rand(()) > 0.5 or not m.training else 0 * x

    assert_exact(Custom(forward, net=mlp()), torch.randn(8, 3), subset="all")
    deep = nn.Sequential(*(mlp(64, 64) for _ in range(12)), nn.Linear(64, 1)).float()
    x = torch.randn(40, 64).float()
    deep[-1].bias.data -= deep(x).mean()  # the outputs cancel to the size of their rounding
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert set(fit(deep.to(dtype), x.to(dtype), subset="all").structures.values()) == {"kron"}


def test_a_refused_model_keeps_its_buffers():
    def forward(m, x):
        return m.net(
            functional.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=True)
        )

    model, x = Custom(forward, net=mlp(), norm=nn.BatchNorm1d(3)), torch.randn(8, 3)
    with pytest.raises(bnncore.InvalidValueError, match="other rows"):
        fit(model, x)
    assert model.norm.running_mean.tolist() == [0, 0, 0]
    with pytest.raises(bnncore.InvalidValueError, match="set_sampling"):
        fit(nn.Sequential(BayesianLinear(3, 3), nn.Linear(3, 1)), x)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_probabilities_are_not_taken_for_logits(subset):
    x, y = torch.randn(8, 3), torch.randint(2, (8,))
    for end, outputs, likelihood in (
        (lambda f: f.softmax(1), 2, "classification"),
        (lambda f: f.exp() / f.exp().sum(1, keepdim=True), 2, "classification"),
        (lambda f: f.sigmoid().squeeze(1), 1, "binary"),
        (lambda f: f.softmax(1)[:, 1].clamp(min=1e-6), 2, "binary"),
    ):
        model = Custom(lambda m, x, end=end: end(m.net(x)), net=mlp(3, outputs))
        with pytest.raises(bnncore.InvalidValueError, match=r"probabilities.*logits.*softmax"):
            fit_laplace(model, [(x, y)], likelihood=likelihood, subset=subset)
        assert_exact(model, x, subset=subset)
    net = mlp()
    found, wanted = (
        fit_laplace(m, [(x, y)], likelihood="classification", subset=subset).predict(x).probs
        for m in (nn.Sequential(net, nn.LogSoftmax(1)), net)
    )
    torch.testing.assert_close(found, wanted)


def reverse_units(model):
    for x, axis in ((model.net[0].weight, 0), (model.net[0].bias, 0)):
        x.data.copy_(x.data.flip(axis))


@pytest.mark.parametrize("width", [4, 600])
@pytest.mark.parametrize(
    "change",
    [
        reverse_units,
        lambda m: m.net[2].weight.data.copy_(m.net[2].weight.data.flip(1)),
        lambda m: m.net[2].weight.data.neg_(),
        lambda m: m.net[0].weight.data.mul_(1.001),
        lambda m: m.mask.logical_not_(),
        lambda m: m.order.copy_(m.order.flip(0)),
        lambda m: setattr(m, "temperature", 2.0),
        lambda m: m.net.__setitem__(1, nn.ReLU()),
        lambda m: m.net.register_forward_hook(lambda module, args, output: -output),
        lambda m: m.net.__delitem__(2),
        lambda m: delattr(m, "net"),
    ],
)
def test_a_changed_model_is_refused(change, width, tmp_path):
    net = nn.Sequential(nn.Linear(2000, width), nn.Tanh(), nn.Linear(width, 2))
    model = Custom(
        lambda m, x: m.net(x * m.mask)[:, m.order] / m.temperature, net=net, temperature=1
    )
    model.register_buffer("mask", torch.arange(2000) % 2 == 0)
    model.register_buffer("order", torch.arange(2), persistent=False)
    laplace = fit(model, x := torch.randn(4, 2000), structure="diag")
    change(model)
    for use in (lambda: laplace.predict(x), lambda: bnncore.save(tmp_path / "file", laplace)):
        with pytest.raises(bnncore.InvalidValueError, match="since the fit"):
            use()


def test_a_cache_or_a_counter_may_change():
    def forward(m, x):
        m.calls, m.last = m.calls + 1, x.detach().clone()
        return m.net(x)

    model, x = Custom(forward, net=mlp(), calls=0), torch.randn(8, 3)
    model.register_buffer("last", x, persistent=False)
    laplace = fit(model, x)
    wanted = laplace.predict(x).variance
    model(x[:2])
    torch.testing.assert_close(laplace.predict(x).variance, wanted)


class Refilled:
    """A loader that fills one pair of buffers again for each batch."""

    def __init__(self, x, y):
        self.batches, self.buffers = batches(4, x, y), (x[:4].clone(), y[:4].clone())

    def __iter__(self):
        for batch in self.batches:
            yield tuple(buffer.copy_(x) for buffer, x in zip(self.buffers, batch, strict=True))


def test_low_rank_reads_the_same_rows_twice_or_refuses():
    model, x, y = mlp(), torch.randn(16, 3), torch.randn(16, 2)

    def covariance(loader, structure="lowrank"):
        settings = {"likelihood": "regression", "subset": "all", "structure": structure}
        return fit_laplace(model, loader, **settings).covariance()

    wanted, dataset = covariance([(x, y)], "full"), torch.utils.data.TensorDataset(x, y)
    shuffled = torch.utils.data.DataLoader(dataset, 5, shuffle=True)
    in_numpy = ((a.numpy(), b.numpy()) for a, b in Refilled(x, y))
    for loader in (Refilled(x, y), iter(Refilled(x, y)), in_numpy, shuffled):
        torch.testing.assert_close(covariance(loader), wanted)
    spent, growing = iter(batches(4, x, y)), itertools.count(1)
    for passes in (lambda _: (batch for batch in spent), lambda _: iter([(x * next(growing), y)])):
        with pytest.raises(bnncore.InvalidValueError, match="second pass"):
            covariance(type("Loader", (), {"__iter__": passes})())


def test_several_inputs_in_a_flat_batch():
    class Timed(nn.Linear):
        def forward(self, x, t):
            return super().forward(x) * t[:, None]

    model, x, t, y = Timed(3, 2), torch.randn(8, 3), torch.rand(8), torch.randn(8, 2)
    optional = Custom(lambda m, x: m.net(x), net=mlp())
    for own, batch in ((model, (x, t, y)), (model, (x, t, t, y)), (optional, (x, t, y))):
        with pytest.raises(bnncore.ShapeError, match=r"\(\(x, t\), y\)"):
            fit_laplace(own, [batch], likelihood="regression")
    laplace = fit_laplace(model, [((x, t), y)], likelihood="regression")
    torch.testing.assert_close(laplace.predict((x, t)).mean, model(x, t))


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_a_squeezed_output_with_a_last_batch_of_one_row(subset, outputs):
    model, x = Custom(lambda m, x: m.net(x).squeeze(), net=mlp(3, outputs)), torch.randn(9, 3)
    laplace = assert_exact(model, x, subset=subset)
    torch.testing.assert_close(laplace.predict(x[:1]).variance, laplace.predict(x).variance[:1])


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("body", ["attention", "lstm"])
def test_the_variance_has_a_gradient_in_the_inputs(body, subset):
    block = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    block = (
        block
        if body == "attention"
        else Custom(lambda m, x: m.r(x.transpose(0, 1))[0].transpose(0, 1), r=nn.LSTM(4, 4))
    )
    model = Custom(lambda m, x: m.head(m.block(x).mean(1)), block=block, head=nn.Linear(4, 2))
    laplace, x = fit(model, torch.randn(6, 3, 4), subset=subset), torch.randn(2, 3, 4)
    assert torch.autograd.gradcheck(
        lambda x: laplace.predict(x).variance, x.requires_grad_(), fast_mode=True
    )
    single = fit(model.float(), torch.randn(6, 3, 4).float(), subset=subset)
    single.predict(x).variance.sum().backward()
    assert x.grad.abs().sum() > 0


def test_a_prediction_is_differentiable_through_a_checkpoint():
    model = Custom(lambda m, x: checkpoint(m.net, x, use_reentrant=False).sin(), net=mlp())
    laplace, x = fit(model, torch.randn(8, 3)), torch.randn(2, 3).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: laplace.predict(x).variance, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_wrapped_and_missing_models():
    model, x = mlp(), torch.randn(8, 3)
    loader, wanted = [(x, x[:, :2])], fit(model, x, structure="full")
    for wrapped, subset in (
        (torch.jit.script(model), "2"),
        (torch.compile(model, backend="eager"), "last_layer"),
        (nn.DataParallel(model), "2"),
    ):
        found = fit_laplace(
            wrapped, loader, likelihood="regression", structure="full", subset=subset
        )
        torch.testing.assert_close(found.covariance(), wanted.covariance())
    for call, words in (
        (lambda: fit_laplace(torch.jit.script(model), loader, likelihood="regression"), "Script"),
        (lambda: fit_laplace(None, loader, likelihood="regression"), "nn.Module"),
        (lambda: fit_laplace(model, None, likelihood="regression"), "iterable"),
        (lambda: fit_laplace(model, [(x, None)], likelihood="regression"), "None"),
        (lambda: fit_laplace(model, loader, likelihood="regression", subset=None), "subset"),
        (lambda: attach(wanted.detach(), None), "nn.Module"),
        (lambda: attach(None, model), "network's posterior"),
        (lambda: wanted.predict(None), "real numbers"),
    ):
        with pytest.raises(bnncore.BnnError, match=words):
            call()


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_rows_that_mix_only_in_a_later_batch_are_refused(subset):
    model = Custom(lambda m, x: m.net(torch.where(x == 0, x.mean(0), x)), net=mlp())
    x = torch.randn(24, 3)
    laplace = assert_exact(model, x, subset=subset)
    x[20, 1] = 0
    for use in (lambda: fit(model, x, subset=subset), lambda: laplace.predict(x[16:])):
        with pytest.raises(bnncore.InvalidValueError, match="other rows"):
            use()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_verdict_on_a_harmless_first_batch_is_not_reused():
    def forward(m, x):
        m.net(x.requires_grad_()).sum().backward(create_graph=True)
        return m.net(x) + x[:, :1].detach().relu() * x.grad[:, :2]

    model, x = Custom(forward, net=mlp()), torch.randn(16, 3)
    x[:8, 0] = -1
    reference = Custom(lambda m, x: m.net(x) + x[:, :1].relu() * forces(m, x)[:, :2], net=model.net)
    assert_exact(model, x, reference, subset="all")
    assert all(parameter.grad is None for parameter in model.parameters())

    centres = 3 * torch.eye(4)
    layer = nn.Linear(4, 4)
    layer.weight.data = torch.eye(4)
    model = Custom(lambda m, x: (x[:, None] - m.a(centres)).square().sum(2).min(1)[0], a=layer)
    x = centres[[0, 1, 2, 3, 2, 2, 0, 1]] + 0.3 * torch.randn(8, 4)
    assert_exact(model, x, size=4, subset="all")


@pytest.mark.parametrize(
    "head",
    [
        lambda h, o, x: torch.bmm(h[:, None], o[0].expand(len(h), 2, 2))[:, 0],
        lambda h, o, x: (h[..., None] * o[0]).sum(1),
        lambda h, o, x: (h[:, None] - o[0]).square().sum(2),
        lambda h, o, x: torch.einsum("bi,bio->bo", h, o[(x[:, 0] > 0).long()]),
    ],
)
def test_a_head_in_any_form_is_the_last_layer(head):
    o = nn.Parameter(torch.randn(2, 2, 2))
    model = Custom(lambda m, x: head(m.net(x).tanh(), m.o, x), net=mlp(), o=o)
    assert set(assert_exact(model, torch.randn(8, 3)).structures) == {"o"}


def test_an_input_that_all_rows_share_stays_whole():
    class Mixed(nn.Linear):
        def forward(self, x, shared):
            return super().forward(x) @ shared.T

    model, x, shared = Mixed(3, 2), torch.randn(13, 3), torch.randn(5, 2)
    loader = [((some, shared), torch.zeros(len(some), 5)) for some in x.split(8)]
    found = fit_laplace(model, loader, likelihood="regression", structure="diag")
    reference = Custom(lambda m, x: m.net(x, shared), net=model)
    wanted = assert_exact(reference, x).predict(x[:5]).variance
    torch.testing.assert_close(found.predict((x[:5], shared)).variance, wanted)


def test_a_model_of_one_batch_size_takes_each_batch_whole():
    x, net = torch.randn(8, 3), mlp()
    fixed, free = (
        Custom(lambda m, x: m.net(x) + torch.ones(8, 2), net=net),
        Custom(lambda m, x: m.net(x) + 1, net=net),
    )
    found, wanted = (fit(own, x, structure="full").predict(x).variance for own in (fixed, free))
    torch.testing.assert_close(found, wanted)


def test_a_half_precision_model_gets_the_inputs_that_it_takes():
    model = Custom(lambda m, t: m.net(t.sin().bfloat16()), net=mlp().bfloat16())
    t = torch.arange(1001, 1025).float().reshape(8, 3)
    assert torch.equal(fit(model, t).predict(t).mean, model(t).float())


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_predictions_under_torch_func_are_right_or_refused(subset):
    laplace, x = fit(mlp(), torch.randn(8, 3), subset=subset), torch.randn(2, 3)

    def variance(x):
        return laplace.predict(x).variance

    wanted = torch.autograd.functional.jacobian(variance, x)
    torch.testing.assert_close(torch.func.jacrev(variance)(x), wanted)
    if subset == "last_layer":
        torch.testing.assert_close(torch.vmap(variance)(x[None])[0], variance(x))
    else:
        with pytest.raises(bnncore.InvalidValueError, match=r"torch\.func"):
            torch.vmap(variance)(x[None])


def test_threads_share_a_model_in_training_mode():
    model, x = nn.Sequential(mlp(3, 3), nn.Dropout(), mlp()), torch.randn(8, 3)
    laplace = fit(model, x, subset="all")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: laplace.predict(x).variance, range(60)))
    torch.testing.assert_close(found, [laplace.predict(x).variance] * 60)
    assert model[1].training


class Windows(nn.Module):
    """It puts windows of 8 positions first, so that only one window keeps its rows in order."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(2, 3), nn.Linear(3, 1)

    def forward(self, x):
        x = nn.functional.pad(x, (0, 0, 0, -x.shape[1] % 8))
        h = self.inner(x.unflatten(1, (-1, 8)).transpose(0, 1).reshape(-1, 2)).tanh()
        return self.head(h.view(-1, len(x), 8, 3).sum((0, 2)))


@pytest.mark.parametrize("lengths", [(5, 6, 7, 12, 20), (8, 16, 24, 5), (7, 8, 9, 10, 11)])
def test_lengths_that_agreed_do_not_vouch_for_one_that_moves_the_rows(lengths):
    torch.manual_seed(0)
    model = Windows().double()
    batches = [(torch.randn(3, t, 2).double(), torch.randn(3, 1).double()) for t in lengths]
    laplace = fit_laplace(
        model,
        batches,
        likelihood="regression",
        subset="all",
        structure="diag",
        noise_variance=1.0,
        prior_precision=1.0,
    )
    rows = [row[None] for x, _ in batches for row in x]
    gradients = [torch.autograd.grad(model(row).sum(), list(model.parameters())) for row in rows]
    wanted = sum(torch.cat([g.flatten() for g in own]) ** 2 for own in gradients)
    torch.testing.assert_close(laplace.curvature.diagonal(), wanted)
