"""However a torch model spells its layers, their Jacobians are exact and come from the batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_models import Custom, backward_passes, batches, brute_force
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_adapters.torch import LearntPrior, attach
from bnn_adapters.torch.tap.forward import Forward
from bnn_adapters.torch.tap.interface import TorchTap
from bnncore.extend import Part

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def batched(monkeypatch):
    """Fails a test in which a Jacobian takes the slow path."""

    def refuse(*args):
        pytest.fail("A Jacobian took the slow path.")

    monkeypatch.setattr(TorchTap, "_row_by_row", refuse)
    monkeypatch.setattr(Forward, "by_autograd", refuse)


def model_of(forward, **members):
    """Members that are shapes become random parameters."""
    own = {k: nn.Parameter(torch.randn(x)) for k, x in members.items() if isinstance(x, tuple)}
    return Custom(forward, **members | own)


def fit(model, x, size=4, **settings):
    loader = batches(size, x, torch.zeros_like(model.eval()(x)))
    defaults = {"likelihood": "regression", "subset": "all", "structure": "kron"}
    return fit_laplace(model, loader, **defaults | settings)


def assert_exact(model, x):
    """Every entry of the Jacobians, in batches of 4 rows and of 1. Gives the Kronecker fit."""
    flat = brute_force(model, x, dict(model.named_parameters()))[1].flatten(0, -2)
    full, kron = fit(model, x, structure="full"), fit(model, x)
    close(full.covariance(), torch.linalg.inv(flat.T @ flat + torch.eye(flat.shape[1])))
    close(kron.predict(x, joint=True).covariance, flat @ kron.covariance() @ flat.T)
    return kron


def factored(laplace):
    return {name for name, structure in laplace.structures.items() if structure == "kron"}


def flat(product):
    return lambda x, w, b: product(x.flatten(0, 1), w, b).unflatten(0, x.shape[:2])


def in_place(x, w, b):
    h = x @ w.T
    h += b
    return h


# Each is x @ w.T + b, for x (n, t, 4) and w (3, 4).
SPELLINGS = {
    "operator": lambda x, w, b: x @ w.T + b,
    "bias first": lambda x, w, b: b + torch.matmul(x, w.t()),
    "in place": in_place,
    "weight first": lambda x, w, b: (w @ x.mT + b[:, None]).mT,
    "columns": lambda x, w, b: (w @ x[..., None]).squeeze(-1) + b,
    "mm": flat(lambda x, w, b: torch.mm(w, x.T).T + b),
    "addmm": flat(lambda x, w, b: torch.addmm(b, x, w.T)),
    "addmm, scaled": flat(lambda x, w, b: torch.addmm(b * 2, x, w.T / 3, beta=0.5, alpha=3)),
    "einsum": lambda x, w, b: torch.einsum("oi,nti->nto", w, x) + b,
    "einsum, time first": lambda x, w, b: torch.einsum("nti,oi->ton", x, w).permute(2, 0, 1) + b,
    "einsum, implicit": lambda x, w, b: torch.einsum("...i, oi", [x, w]) + b.view(1, 1, 3),
    "einsum, two sums": lambda x, w, b: (
        torch.einsum("ntji,oij->nto", x.unflatten(2, (2, 2)).mT, w.view(3, 2, 2)) + b
    ),
    "tensordot": lambda x, w, b: torch.tensordot(x, w, dims=([2], [1])) + b,
    "tensordot, counted": lambda x, w, b: torch.tensordot(x, w.permute(1, 0), 1) + b,
    "inner": lambda x, w, b: torch.inner(x, w) + b,
    "linear, copied": lambda x, w, b: F.linear(x, w.T.contiguous().T.to(x), b.clone()),
    "linear, then bias": lambda x, w, b: F.linear(x, w) + b,
    "scaled": lambda x, w, b: (x @ (w * torch.tensor(4.0)).T / 2 - (-2 * b)) * 0.5,
    "subtracted": lambda x, w, b: b - x @ -w.T,
    "other terms": lambda x, w, b: x @ w.T + x[..., :3] + b - x[..., :3],
}


@pytest.mark.usefixtures("batched")
@pytest.mark.parametrize(
    ("name", "stored"),
    [(name, "(out, in)") for name in SPELLINGS]
    + [(name, "(in, out)") for name in ("operator", "addmm", "einsum", "linear, then bias")],
)
def test_a_product_is_a_linear_layer(name, stored, monkeypatch):
    def layer(m, x):
        return SPELLINGS[name](x, m.w if stored == "(out, in)" else m.w.T, m.b)

    x, linear = torch.randn(5, 2, 4), nn.Linear(4, 3)
    weight = linear.weight if stored == "(out, in)" else nn.Parameter(linear.weight.T.contiguous())
    model = Custom(lambda m, x: layer(m, x).tanh(), w=weight, b=linear.bias)
    found, wanted = fit(model, x), fit(nn.Sequential(linear, nn.Tanh()), x)
    assert factored(found) == {"w", "b"}
    close(found.predict(x, joint=True).covariance, wanted.predict(x, joint=True).covariance)
    model.function = layer
    wanted = fit(linear, x).predict(x).variance
    calls = backward_passes(monkeypatch)
    close(fit(model, x, subset="last_layer").predict(x).variance, wanted)
    assert len(calls) == 1 or name == "einsum, time first"  # only the check needs one


def reread(m, x):
    h = x @ m.w
    return (h + m.b) * h.sin()


def written_through_a_view(m, x):
    h = x @ m.w
    v = h.view(h.shape).add_(m.b)
    return v + h.sin()


def rms(h):
    return h * h.square().mean(-1, keepdim=True).rsqrt()


def with_token(m, x):
    h = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.table[:, : 1 + x.shape[1]]
    return h.tanh() * h[:, :1]


def with_positions(m, x, leading=()):
    return (x + m.table(torch.arange(x.shape[1]).view(*leading, -1))).tanh()


def distances(x):
    return (torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])).abs()


def relative_bias(m, x):
    bias = m.table(distances(x)).permute(2, 0, 1)[None] + torch.zeros(len(x), 1, 1, x.shape[1])
    return (x @ x.mT + bias[:, 0]).softmax(-1) @ x


def relative_mask(m, x):
    h = x[:, None]
    return F.scaled_dot_product_attention(h, h, h, m.table(distances(x))[..., 0])[:, 0]


def packed(m, x):
    (q, k), (a, b) = m.w.split([2, 3]), m.b.split([2, 3])
    return F.linear(x, q, a).tanh().sum(-1, keepdim=True) * (x.cos() @ k.T + b)


def constant_inputs(m, x):
    return (x * (torch.linspace(-1, 1, 8).view(4, 2) @ m.w.T + m.b).tanh()).sin()


def recurrent(m, x):
    h = torch.zeros(len(x), 3)
    for step in x.unbind(1):
        h = (step @ m.w + h @ m.u + m.b).tanh()
    return h


# The model on x (n, 4, 3), its members, and the parameters that get Kronecker factors.
USES = {
    "vector": (lambda m, x: (x @ m.w + m.b).tanh(), {"w": (3,), "b": ()}, "w b"),
    "mv": (lambda m, x: torch.mv(x[:, 0], m.w).tanh()[:, None], {"w": (3,)}, "w"),
    "heads": (
        lambda m, x: (torch.einsum("nti,hio->ntho", x, m.w) + m.b).tanh().sum(1),
        {"w": (2, 3, 2), "b": (2, 2)},
        "w b",
    ),
    "bias in another order": (
        lambda m, x: (torch.einsum("nti,hio->ntoh", x, m.w) + m.b).tanh().sum(1),
        {"w": (2, 3, 2), "b": (2, 2)},
        "w",
    ),
    "bias of positions": (lambda m, x: x[:, :3] @ m.w + m.b, {"w": (3, 3), "b": (3, 1)}, "w"),
    "read before its bias": (reread, {"w": (3, 2), "b": (2,)}, "w"),
    "written through a view": (written_through_a_view, {"w": (3, 2), "b": (2,)}, "w b"),
    "added to itself": (lambda m, x: (h := x @ m.w) + h.sin(), {"w": (3, 2)}, "w"),
    "both ways": (lambda m, x: (x @ m.w).tanh() @ m.w.T, {"w": (3, 2)}, "w"),
    "recurrent": (recurrent, {"w": (3, 3), "u": (3, 3), "b": (3,)}, "w u"),
    "stacked": (lambda m, x: (x @ m.w[0]).tanh() @ m.w[1].T, {"w": (2, 3, 3)}, "w"),
    "packed": (packed, {"w": (5, 3), "b": (5,)}, "w b"),
    "overlapping": (lambda m, x: (x @ m.w[:2].T).tanh() * (x @ m.w[1:].T), {"w": (3, 3)}, ""),
    "some columns": (lambda m, x: x @ m.w[:, 1:], {"w": (3, 3)}, ""),
    "masked": (lambda m, x: F.linear(x, m.w * torch.eye(3), m.b), {"w": (3, 3), "b": (3,)}, ""),
    "merged adapter": (lambda m, x: (x @ (m.u @ m.v)).tanh(), {"u": (3, 2), "v": (2, 3)}, "v"),
    "scaled convolution": (
        lambda m, x: (F.conv1d(x, m.w * 0.5) + 3 * m.b.view(1, -1, 1)).tanh(),
        {"w": (2, 4, 2), "b": (2,)},
        "w b",
    ),
    "weight norm": (
        lambda m, x: m.a(x).tanh(),
        {"a": nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))},
        "",
    ),
    "standardised convolution": (lambda m, x: F.conv1d(x, rms(m.w)), {"w": (2, 4, 2)}, ""),
    "norms": (
        lambda m, x: rms(m.w * rms(x) + m.b) * (1 + m.v.to(x)),
        {"w": (3,), "b": (3,), "v": (3,)},
        "",
    ),
    "other operations": (
        lambda m, x: torch.where(x > 0, x.abs() ** m.p, m.c) / m.t.exp() - m.c * x.maximum(m.p),
        {"p": (4, 1), "c": (3,), "t": ()},
        "",
    ),
    "constant with a graph": (
        lambda m, x: (x * (m.w / torch.ones(3, requires_grad=True).exp())).sin(),
        {"w": (3,)},
        "",
    ),
    "prelu": (lambda m, x: F.prelu(F.prelu(x, m.w) - 1, m.v), {"w": (4,), "v": (1,)}, ""),
    "token and table": (with_token, {"token": (1, 1, 3), "table": (1, 6, 3)}, ""),
    "repeated": (lambda m, x: m.q.exp().repeat(len(x), 1, 1) @ x.mT, {"q": (2, 3)}, ""),
    "positions": (with_positions, {"table": nn.Embedding(5, 3)}, "table.weight"),
    "position ids": (
        lambda m, x: with_positions(m, x, (1,)),
        {"table": nn.Embedding(5, 3)},
        "table.weight",
    ),
    "constant ids": (
        lambda m, x: (x + m.table(torch.zeros(x.shape[:2], dtype=int))).tanh(),
        {"table": nn.Embedding(2, 3)},
        "table.weight",
    ),
    "indexing": (
        lambda m, x: (x * m.table[-(x[..., 0] > 0).long()] + m.b[(x > 0).long()]).tanh(),
        {"table": (3, 3), "b": (2,)},
        "table",
    ),
    "relative bias": (relative_bias, {"table": nn.Embedding(4, 1)}, "table.weight"),
    "relative mask": (relative_mask, {"table": nn.Embedding(4, 1)}, "table.weight"),
    "constant inputs": (constant_inputs, {"w": (3, 2), "b": (3,)}, "w b"),
    "shared bias with axes": (
        lambda m, x: x * F.linear(torch.ones(1, 1, 2), m.w.T, m.b),
        {"w": (2, 3), "b": (3,)},
        "w b",
    ),
    "unused shared call": (
        lambda m, x: F.linear(x, m.w) + 0 * F.linear(torch.eye(3), m.w).detach().sum(),
        {"w": (2, 3)},
        "w",
    ),
    "learnt inputs": (lambda m, x: x * F.linear(m.z, m.w), {"z": (4, 2), "w": (3, 2)}, "w"),
}


@pytest.mark.usefixtures("batched")
@pytest.mark.parametrize(
    ("name", "checkpointed"),
    [(name, False) for name in USES]
    + [(name, True) for name in ("written through a view", "packed", "norms", "constant inputs")],
)
def test_uses_are_exact_in_the_batched_pass(name, checkpointed):
    forward, members, wanted = USES[name]
    model, x = model_of(forward, **members).double(), torch.randn(5, 4, 3)
    if checkpointed:
        model.function = lambda m, x: checkpoint(forward, m, x, use_reentrant=False).sin()
    laplace = assert_exact(model, x)
    assert factored(laplace) == set(wanted.split())
    close(fit(model, x, size=5).covariance(), laplace.covariance())


def attend(m, x, **settings):
    query, memory = (
        (x, x[:, 1:].cos()) if m.a.batch_first else (x.transpose(0, 1), x.transpose(0, 1)[1:].cos())
    )
    found = m.a(query, memory[..., : m.a.kdim], memory[..., : m.a.vdim], **settings)[0]
    return found if m.a.batch_first else found.transpose(0, 1)


ATTENTION = {
    "self": (lambda m, x: m.a(x, x, x, key_padding_mask=x[..., 0] < x[:, :1, 0])[0], {}),
    "cross": (lambda m, x: m.a(x, memory := x[:, 1:].cos(), memory, need_weights=False)[0], {}),
    "time first": (lambda m, x: attend(m, x, attn_mask=torch.eye(3, 2)), {"batch_first": False}),
    "separate weights": (attend, {"kdim": 3, "vdim": 2}),
    "no bias": (attend, {"bias": False}),
    "extra keys": (attend, {"add_bias_kv": True, "add_zero_attn": True}),
}


@pytest.mark.usefixtures("batched")
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_projections_have_kronecker_factors(name):
    forward, settings = ATTENTION[name]
    model = Custom(forward, a=nn.MultiheadAttention(4, 2, **{"batch_first": True} | settings))
    laplace = assert_exact(model, torch.randn(5, 3, 4))
    assert set(laplace.structures) - factored(laplace) <= {"a.bias_k", "a.bias_v"}


def by_hand(m, x):
    q, k, v = (layer(x).unflatten(2, (2, 2)).transpose(1, 2) for layer in m.layers[:3])
    return m.layers[3](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_packed_projections_are_three_layers(tmp_path):
    attention, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(5, 3, 4)
    layers = nn.ModuleList([*(nn.Linear(4, 4) for _ in range(3)), attention.out_proj])
    attention.in_proj_weight.data = torch.cat([layer.weight.data for layer in layers[:3]])
    attention.in_proj_bias.data = torch.cat([layer.bias.data for layer in layers[:3]])
    models = Custom(lambda m, x: m.a(x, x, x)[0], a=attention), Custom(by_hand, layers=layers)
    found, wanted = (fit(model, x) for model in models)
    close(found.mean, nn.utils.parameters_to_vector(attention.parameters()))
    bnncore.save(tmp_path / "file", found)
    again = attach(bnncore.load(tmp_path / "file"), models[0])
    close(again.predict(x).variance, wanted.predict(x).variance)
    (packed, _), (apart, _) = (
        LearntPrior.of(model).update(laplace, noise=False)
        for model, laplace in zip(models, (found, wanted), strict=True)
    )
    close(packed.penalty(models[0]), apart.penalty(models[1]))


@pytest.mark.usefixtures("batched")
def test_a_whole_transformer_with_masks():
    def forward(m, x):
        padding, causal = x[..., 0] < x[:, :1, 0], torch.ones(2, 2, dtype=bool).triu(1)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return m.net(x, x[:, :2].cos(), tgt_mask=causal, **masks)[:, -1]

    model = Custom(forward, net=nn.Transformer(4, 2, 1, 1, 3, batch_first=True))
    laplace = assert_exact(model, torch.randn(5, 3, 4))
    assert factored(laplace) == {name for name in laplace.structures if "norm" not in name}


def test_a_bias_after_a_product_without_gradient_is_not_its_bias():
    def forward(m, x):
        with torch.no_grad():
            h = F.linear(x, m.w)
        return h + m.b

    model, x = model_of(forward, w=(2, 3), b=(2,)), torch.randn(5, 3)
    close(fit(model, x, subset="b").covariance(), torch.eye(2) / 6)


def test_a_wrong_guess_at_the_rows_costs_only_time():
    """The table's first axis has the length of the batch by chance."""
    model = model_of(lambda m, x: x @ (m.w.exp() * torch.arange(4.0)[:, None]).T, w=(3,))
    assert_exact(model, torch.randn(5, 3))


@pytest.mark.usefixtures("batched")
def test_a_backward_formula_that_takes_no_batch():
    def forward(m, x):
        weight = m.w.exp()
        weight.register_hook(lambda g: g + 0 * float(g.sum()))
        return (x * weight).sin()

    assert_exact(model_of(forward, w=(3,)), torch.randn(5, 3))


def test_a_batched_backward_formula_that_is_wrong_is_not_used():
    def forward(m, x):
        return F.linear(x, torch.exp(-torch.cdist(m.w, centres))).tanh()

    centres = torch.randn(3, 2)
    assert_exact(Custom(forward, w=nn.Parameter(torch.randn(4, 2))), torch.randn(6, 3))


def test_a_cast_head_needs_no_backward_pass(monkeypatch):
    def forward(m, x):
        return torch.addmm(m.b, x.flatten(0, 1).bfloat16(), m.w).view(len(x), -1, 2).float()

    model, x = model_of(forward, w=(3, 2), b=(2,)).bfloat16(), torch.randn(8, 2, 3).bfloat16()
    calls = backward_passes(monkeypatch)
    inputs = F.pad(x.float().flatten(0, 1), (0, 1), value=1)
    wanted = (inputs @ (inputs.T @ inputs + torch.eye(4).float()).inverse() * inputs).sum(1)
    close(fit(model, x).predict(x).variance, wanted.view(8, 2, 1).expand(8, 2, 2))
    assert len(calls) == 1  # it checks the gradient on a few rows


@pytest.mark.parametrize("name", ["norms", "positions", "packed"])
def test_variances_are_differentiable_or_refused(name):
    forward, members, _ = USES[name]
    model, x = model_of(forward, **members).double(), torch.randn(2, 4, 3)
    laplace = fit(model, x)

    def variance(x):
        return laplace.predict(x).variance.sum()

    assert torch.autograd.gradcheck(variance, x.requires_grad_(), fast_mode=True)
    with pytest.raises(bnncore.InvalidValueError, match=r"torch\.func"):
        torch.func.grad(variance)(x)


@pytest.mark.usefixtures("batched")
@pytest.mark.parametrize("name", ["vector", "packed", "constant inputs"])
def test_a_tap_gives_the_jacobian_of_whole_parameters(name):
    """Earlier files have such parts for these layers."""
    forward, members, _ = USES[name]
    model, x = model_of(forward, **members), torch.randn(5, 4, 3)
    parameters, tap = dict(model.named_parameters()), TorchTap(model, "all")
    tap.parts = tuple(Part.other(*item) for item in parameters.items())
    outputs, wanted = brute_force(model, x, parameters)
    directions = torch.randn_like(outputs)
    with tap.evaluating():
        tap.prepare(x)
        found = tap.linearize(x, False).pullback(directions[:, None])
    wanted = (directions[..., None] * wanted).flatten(1, -2).sum(1, keepdim=True)
    close(torch.cat([own.dense() for own in found.values()], -1), wanted)
