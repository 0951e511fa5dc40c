"""make_bayesian, against plain models whose weights are drawn by hand."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import softplus
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bnn_adapters.torch as bnn
import bnncore
from bnn_adapters.torch.tap.interface import TorchTap
from bnncore import InvalidValueError
from bnncore.extend import Part, fit_tap

SIGMA = 0.3
TOKENS = torch.tensor([[1, 2, 3], [4, 1, 0], [2, 0, 0], [3, 3, 4]])


class Text(nn.Module):
    """Its head is tied, its encoder has fused paths, and it has bare parameters."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.rnn = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.shifts = nn.ParameterList([torch.randn(4)])
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.encoder(self.rnn(self.embed(tokens))[0] + self.shifts[0])
        return self.scale * self.head(x.mean(1))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.checkpoints = nn.Linear(3, 3), False

    def forward(self, x):
        x = self.layer(x).tanh()
        x = checkpoint(self.layer, x, use_reentrant=False) if self.checkpoints else self.layer(x)
        return x @ self.layer.weight


class MeanOfRows(nn.Module):
    def forward(self, x):
        return x.mean(0, keepdim=True)


def images():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.ConvTranspose2d(4, 2, 2, stride=2),
        nn.GroupNorm(1, 2),
        nn.PReLU(),
    )


def repeated():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer)


def scale_weight(layer, _):
    layer.weight = 3 * layer.raw


def own_hooks():
    """The whole model's hooks compute one weight, and read another."""
    layer = nn.Linear(3, 2)
    layer.raw = layer._parameters.pop("weight")
    layer.register_forward_pre_hook(scale_weight)
    layer.register_forward_hook(lambda layer, _, outputs: outputs * layer.bias)
    return layer


def normed():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)))


MODELS = {
    "text": (Text, None),
    "twice": (Twice, (4, 3)),
    "repeated": (repeated, (4, 3)),
    "images": (images, (4, 2, 3, 3)),
    "positions": (lambda: nn.Sequential(nn.Linear(3, 2)), (4, 5, 3)),
    "pooled": (lambda: nn.Sequential(nn.Linear(3, 2), MeanOfRows()), (4, 3)),
    "softmax_of_rows": (lambda: nn.Sequential(nn.Linear(3, 2), nn.Softmax(0)), (4, 3)),
    "own_hooks": (own_hooks, (4, 3)),
    "weight_norm": (normed, (4, 3)),
    "hooked": (lambda: nn.utils.spectral_norm(nn.Linear(3, 2)), (4, 3)),
}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def convert(plain):
    return bnn.make_bayesian(plain, prior_sigma=0.8, init_sigma=SIGMA)


def case(name):
    make, shape = MODELS[name]
    plain = make().double().eval()
    return plain, convert(plain), TOKENS if shape is None else torch.randn(shape).double()


def by_hand(plain, x, seed):
    """The plain model's outputs, and the noise, with each weight moved once by SIGMA * noise."""
    moved, rng = copy.deepcopy(plain), torch.Generator().manual_seed(seed)
    noise = {}
    with torch.no_grad():
        for name, p in moved.named_parameters():
            noise[name] = torch.randn(p.shape, dtype=p.dtype, generator=rng)
            p += SIGMA * noise[name]
    return moved(x), moved, noise


@pytest.mark.parametrize("name", MODELS)
def test_a_pass_is_the_plain_model_at_one_draw_of_its_weights(name):
    plain, model, x = case(name)
    wanted, moved, noise = by_hand(plain, x, 1)
    torch.manual_seed(1)
    found = model(x)
    assert_close(found, wanted)
    for outputs in (found, wanted):
        outputs.sin().sum().backward()
    assert len(list(model.parameters())) == 2 * len(noise)
    for key, p in moved.named_parameters():
        rho = model.get_parameter(f"{key}_rho")
        assert_close(model.get_parameter(key).grad, p.grad)
        assert_close(rho.grad, p.grad * noise[key] * rho.sigmoid())
    with torch.no_grad():  # the transformer now takes its fused path
        torch.manual_seed(1)
        assert_close(model(x), wanted)
        assert torch.equal(bnn.set_sampling(model, False)(x), plain(x))


def test_forward_called_directly_is_one_pass():
    plain, model, x = case("text")
    torch.manual_seed(1)
    found = model.forward(x)
    assert_close(found, by_hand(plain, x, 1)[0])


def test_a_part_called_by_itself_draws_its_weights():
    outputs = convert(Twice()).layer(torch.ones(2, 3))
    assert_close(outputs[0], outputs[1])


def test_the_hooks_of_a_part_that_is_called_by_itself_see_its_draw():
    plain, x = nn.Sequential(own_hooks()), torch.randn(4, 3)
    part = convert(plain)[0]
    torch.manual_seed(1)
    assert_close(part(x), by_hand(plain, x, 1)[0])


def test_a_wholly_frozen_model_learns_only_its_deviations():
    model = convert(nn.Linear(2, 2).requires_grad_(False))
    trainable = [name for name, p in model.named_parameters() if p.requires_grad]
    assert trainable == ["weight_rho", "bias_rho"]


def test_weights_that_are_tied_after_the_conversion_share_a_draw():
    model, x = convert(nn.ModuleList(nn.Linear(3, 2, bias=False) for _ in range(2))), torch.ones(3)
    model[1].weight = model[0].weight
    with bnn.one_draw(model):
        assert torch.equal(model[0](x), model[1](x))


def test_layers_that_keep_rows_apart_draw_their_outputs():
    plain = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Identity(), nn.Linear(4, 2))).double()
    x = torch.randn(1, 3).double()
    first, last = plain[0], plain[1][1]
    hidden, spread = first(x)[0], SIGMA**2 * (x.square().sum() + 1)
    variance = spread * last.weight.square().sum(1)
    variance = variance + SIGMA**2 * ((hidden.square() + spread).sum() + 1)
    draws = convert(plain)(x.expand(100_000, 3))  # one weight draw would make all rows equal
    assert_close(draws.mean(0), plain(x)[0], atol=0.01, rtol=0)
    assert_close(draws.var(0), variance, atol=0, rtol=0.03)


def reference_kl(pairs):
    prior = Normal(0.0, torch.tensor(0.8, dtype=torch.float64))
    return sum(kl_divergence(Normal(mean, softplus(rho)), prior).sum() for mean, rho in pairs)


def test_the_kl_counts_each_trainable_parameter_once():
    plain = Text().double()
    plain.head.bias.requires_grad_(False)
    model = convert(plain)
    assert model.head.weight is model.embed.weight
    assert model.head.weight_rho is model.embed.weight_rho
    names = [name for name, p in plain.named_parameters() if p.requires_grad]
    pairs = [(model.get_parameter(name), model.get_parameter(f"{name}_rho")) for name in names]
    assert_close(bnn.total_kl(model), reference_kl(pairs))
    assert not hasattr(model.head, "bias_rho")


def test_a_padding_row_stays_fixed_unless_a_tied_head_trains_it():
    model = convert(nn.Embedding(5, 3, padding_idx=-2, sparse=True).double())
    outputs, others = model(torch.arange(5)), [0, 1, 2, 4]
    assert (outputs != model.weight).all(1).tolist() == [True, True, True, False, True]
    assert not outputs[3].any()
    kl = bnn.total_kl(model)
    assert_close(kl, reference_kl([(model.weight[others], model.weight_rho[others])]))
    (kl + outputs.sum()).backward()
    assert not model.weight.grad[3].any() and not model.weight_rho.grad[3].any()
    tied = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 5, bias=False))
    tied[1].weight = tied[0].weight
    assert convert(tied)(torch.tensor([1]))[0, 0] != 0


def test_monte_carlo_prediction_uses_its_rng_and_restores_the_model():
    plain, model, x = case("text")
    bnn.set_sampling(model, False)
    state = torch.get_rng_state()
    found = bnn.predict_monte_carlo(model, x, rng=3, samples=4, likelihood="classification")
    assert torch.equal(state, torch.get_rng_state())
    assert_close(model(x), plain(x))
    torch.manual_seed(3)
    bnn.set_sampling(model, True)
    probs = torch.stack([model(x).softmax(-1) for _ in range(4)]).mean(0)
    assert_close(found.probs, probs)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_state_dict(model):
    other = bnn.make_bayesian(Text().double().eval(), "all_parameters", prior_sigma=0.8)
    other.load_state_dict(model.state_dict())
    return other


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, through_state_dict])
def test_a_copy_is_the_same_model_and_stands_alone(duplicate):
    plain, model, x = case("text")
    model(x).sum().backward()
    other, kl = duplicate(model), bnn.total_kl(model)
    bnn.set_sampling(model, False).scale.data.zero_()
    wanted = by_hand(plain, x, 1)[0]
    torch.manual_seed(1)
    assert_close(other(x), wanted)
    assert_close(bnn.total_kl(other), kl)


def test_draws_follow_the_dtype_and_the_device():
    _, model, x = case("text")
    model(x)
    assert model.bfloat16()(x).dtype == torch.bfloat16
    assert bnn.total_kl(model).dtype == torch.float32
    _, model, x = case("images")
    assert model.to("meta")(x.to("meta")).is_meta


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_laplace_with_sampling_off_is_that_of_the_plain_model(subset):
    plain = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.LayerNorm(6), nn.Linear(6, 3))
    model, batches = convert(plain.double()), [(TOKENS, torch.tensor([0, 1, 2, 1]))]
    options = {"likelihood": "classification", "subset": subset}
    with pytest.raises(InvalidValueError, match="set_sampling"):
        bnn.fit_laplace(model, batches, **options)
    found = bnn.fit_laplace(bnn.set_sampling(model, False), batches, **options)
    wanted = bnn.fit_laplace(plain, batches, **options)
    assert_close(found.predict(TOKENS).probs, wanted.predict(TOKENS).probs)
    assert_close(found.log_marginal_likelihood(), wanted.log_marginal_likelihood())
    bnn.set_sampling(model, True)
    with pytest.raises(InvalidValueError, match="set_sampling"):
        found.predict(TOKENS)


@pytest.mark.parametrize("subset", ["last_layer", "all", ["0"]])
def test_the_rhos_of_bayesian_layers_do_not_count_as_weights(subset):
    plain = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    model, x = bnn.set_sampling(bnn.make_bayesian(plain), False), torch.randn(9, 3).double()
    found, wanted = (
        bnn.fit_laplace(own, [(x, x[:, :1])], likelihood="regression", subset=subset)
        for own in (model, plain)
    )
    assert_close(found.log_marginal_likelihood(), wanted.log_marginal_likelihood())
    assert_close(found.tune().predict(x).variance, wanted.tune().predict(x).variance)


def test_a_saved_posterior_that_has_rhos_attaches(tmp_path):
    model, x = bnn.set_sampling(bnn.BayesianLinear(3, 1), False), torch.randn(9, 3)
    tap = TorchTap(model, "all")
    tap.parts = tuple(Part.other(name, p) for name, p in model.named_parameters())
    laplace = fit_tap(tap, [(x, x[:, :1])], likelihood="regression")
    assert len(laplace.mean) == 8
    bnncore.save(tmp_path / "rhos.safetensors", laplace)
    attached = bnn.attach(bnncore.load(tmp_path / "rhos.safetensors", backend="torch"), model)
    assert_close(attached.predict(x).variance, laplace.predict(x).variance)


def test_one_draw_holds_the_weights_across_calls():
    plain, x = nn.Sequential(nn.Linear(3, 2)), torch.randn(4, 3)
    model, wanted = convert(plain), by_hand(plain, x, 5)[0]
    with bnn.one_draw(model, rng=5):
        for refused in (
            lambda: bnn.set_sampling(model, False),
            lambda: bnn.predict_monte_carlo(model, x),
            lambda: bnn.one_draw(model).__enter__(),
            lambda: saved_and_loaded(model),
            lambda: bnn.fit_laplace(model, [(x, x[:, :2])], likelihood="regression"),
        ):
            with pytest.raises(InvalidValueError, match="inside one_draw"):
                refused()
        assert_close(model(x), wanted)
        assert_close(model[0](x), wanted)
    assert torch.equal(model[0].weight, plain[0].weight)
    with pytest.raises(InvalidValueError, match="BayesianLinear"):
        bnn.one_draw(bnn.BayesianLinear(3, 2)).__enter__()


def test_checkpointing_needs_one_draw_around_both_passes():
    plain, model, x = case("twice")
    model.checkpoints = True
    with pytest.raises(InvalidValueError, match="one_draw"):
        model(x).sum().backward()
    model.zero_grad()
    with bnn.one_draw(model, rng=1):
        model(x).sum().backward()
    wanted, moved, _ = by_hand(plain, x, 1)
    wanted.sum().backward()
    assert_close(model.layer.weight.grad, moved.layer.weight.grad)


class Functional(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_a_checkpointed_function_that_only_reads_parameters_needs_one_draw_too():
    plain, x = Functional(3, 2), torch.ones(1, 3, requires_grad=True)
    model = convert(plain)
    with pytest.raises(InvalidValueError, match="one_draw"):
        model(x).sum().backward()
    with bnn.one_draw(model, rng=1):
        (found,) = torch.autograd.grad(model(x).sum(), x)
    assert_close(found[0], by_hand(plain, x, 1)[1].weight.sum(0))
    (found,) = torch.autograd.grad(bnn.set_sampling(model, False)(x).sum(), x)
    assert_close(found[0], plain.weight.sum(0))


def test_a_failed_pass_leaves_no_draw_behind():
    plain, model, x = case("twice")
    with pytest.raises(RuntimeError):
        model(x[:, :2])
    assert torch.equal(model.layer.weight, plain.layer.weight)
    assert not torch.equal(model(x), model(x))


def test_threads_do_not_share_a_draw():
    _, model, x = case("text")
    with ThreadPoolExecutor(4) as pool:
        found = list(
            pool.map(lambda seed: bnn.predict_monte_carlo(model, x, rng=seed, samples=3), range(8))
        )
    for seed, prediction in enumerate(found):
        assert_close(prediction.mean, bnn.predict_monte_carlo(model, x, rng=seed, samples=3).mean)


def test_what_is_bayesian_already_is_kept():
    plain = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2), bnn.BayesianLinear(2, 2)).double()
    head = bnn.make_bayesian(plain, ["1"], prior_sigma=3.0, init_sigma=0.1)
    model = convert(head)
    assert isinstance(model[2], bnn.BayesianLinear)
    added = reference_kl(
        [(model[0].weight, model[0].weight_rho), (model[0].bias, model[0].bias_rho)]
    )
    assert_close(bnn.total_kl(model), bnn.total_kl(head) + added)


def test_parts_that_were_converted_apart_join_one_pass():
    plain, x = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2), MeanOfRows()), torch.randn(4, 3)
    model = convert(nn.Sequential(convert(plain[0]), *plain[1:]))
    torch.manual_seed(1)
    assert_close(model(x), by_hand(plain, x, 1)[0])


@pytest.mark.parametrize(
    ("subset", "names"),
    [
        ("head", ["embed.weight", "head.bias"]),  # the head's weight is the embedding's
        (["scale", "rnn.bias_ih_l0"], ["scale", "rnn.bias_ih_l0"]),
        (
            ["encoder.layers.0.linear1"],
            ["encoder.layers.0.linear1." + k for k in ("weight", "bias")],
        ),
    ],
)
def test_a_named_subset_draws_its_parameters_wherever_they_are_used(subset, names):
    plain = Text().double().eval().requires_grad_(False)
    model = bnn.make_bayesian(plain, subset, init_sigma=SIGMA)
    rng = torch.Generator().manual_seed(1)
    for p in map(plain.get_parameter, names):
        p += SIGMA * torch.randn(p.shape, dtype=p.dtype, generator=rng)
    torch.manual_seed(1)
    assert_close(model(TOKENS), plain(TOKENS))


def test_hooks_of_every_kind_are_kept():
    plain, calls = nn.Sequential(nn.Linear(3, 2)), []
    layer = plain[0]
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward", "state_dict_pre"):
        getattr(layer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    layer.weight.register_hook(lambda gradient: 0 * gradient)
    layer.bias.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    model = convert(plain)
    model(torch.randn(4, 3, requires_grad=True)).sum().backward()
    model.state_dict()
    assert len(calls) == len(set(calls)) == 6
    assert not model[0].weight.grad.any()


def test_a_pruned_weight_stays_pruned():
    plain = nn.Sequential(prune.l1_unstructured(nn.Linear(4, 1, bias=False), "weight", 2))
    variance = bnn.predict_monte_carlo(convert(plain), torch.eye(4), rng=0, samples=3).variance
    assert torch.equal(variance.T > 0, plain[0].weight_mask > 0)


def test_closures_over_the_model_run_the_copy():
    def build():
        model = Twice().double()
        model.forward = torch.enable_grad()(model.forward)
        model.layer.register_forward_hook(lambda _, __, outputs: outputs * model.layer.bias)
        return model

    plain, moved, x = build(), build(), torch.randn(4, 3).double()
    moved.load_state_dict(by_hand(plain, x, 1)[1].state_dict())
    model = convert(plain)
    torch.manual_seed(1)
    assert_close(model(x), moved(x))


def test_a_model_compiles_whole():
    plain, model, x = case("twice")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.manual_seed(1)
    assert_close(compiled(x), by_hand(plain, x, 1)[0])


def with_attribute(name, value):
    layer = nn.Linear(2, 2)
    setattr(layer, name, value(layer))
    return layer


def half_tied():
    model = nn.Sequential(nn.Embedding(2, 2), bnn.BayesianLinear(2, 2))
    model[0].weight = model[1].w_mu
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.LazyLinear(2), "'weight'.*no shape yet"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "real numbers"),
        (lambda: convert(nn.Linear(2, 2)), "no trainable parameter"),
        (lambda: with_attribute("bias_rho", lambda _: 1), "bias_rho"),
        (
            lambda: with_attribute("kept", lambda layer: [layer.bias]),
            "'bias' is also kept in 'kept'",
        ),
        (lambda: bnn.make_bayesian(nn.Linear(2, 2), "bias"), "'weight'.*prior_sigma=1.0"),
        (half_tied, "'0.weight'.*tied"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(make, words):
    model = make()
    before = [(list(vars(m)), list(m._parameters)) for m in model.modules()]
    with pytest.raises(InvalidValueError, match=words):
        convert(model)
    assert before == [(list(vars(m)), list(m._parameters)) for m in model.modules()]
