"""A Jacobian must be the function's own, and the chosen weights must reach the outputs."""

import numpy as np
import pytest
import torch
from at_defaults import assert_exact, close, exact_covariance, fit, fit_jax, parameters_of, randn
from torch import nn
from torch_models import Custom

from bnncore import InvalidValueError

X, Y, NEW = randn(12, 3), randn(12, 2, seed=1), 2 * randn(4, 3, seed=2)


def network(function, **more):
    torch.manual_seed(0)
    layers = {"trunk": nn.Linear(3, 4), "a": nn.Linear(4, 2)}
    return Custom(function, **layers, **{name: make() for name, make in more.items()}).double()


def features(m, x):
    return m.trunk(x).tanh()


def plain(m, x):
    return m.a(features(m, x))


def second_head():
    return nn.Linear(4, 2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def halved_by_hook(h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient / 2)
    return h


# Each leaves its argument's value alone.
ALTERED = {
    "detach": lambda h: h.detach(),
    "data": lambda h: h.data,
    "no_grad": torch.no_grad()(lambda h: h.clone()),
    "numpy": lambda h: torch.from_numpy(h.detach().numpy()),
    "one branch": lambda h: (h + h.detach()) / 2,
    "a tenth": lambda h: 0.9 * h + 0.1 * h.detach(),
    "one feature": lambda h: torch.cat([h[:, :1].detach(), h[:, 1:]], 1),
    "negative entries": lambda h: torch.where(h < 0, h.detach(), h),
    "reversal": Reversed.apply,
    "hook": halved_by_hook,
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("how", ALTERED)
def test_an_altered_gradient_inside_the_model_is_refused(how, dtype):
    model = network(lambda m, x: m.a(ALTERED[how](features(m, x)))).to(dtype)
    with pytest.raises(InvalidValueError, match="gradient"):
        fit(model, [(X, Y)], subset="all")


@pytest.mark.parametrize("how", ["detach", "one branch", "one feature", "reversal"])
def test_an_altered_gradient_after_the_last_layer_is_refused(how):
    with pytest.raises(InvalidValueError, match="gradient"):
        fit(network(lambda m, x: ALTERED[how](plain(m, x))), [(X, Y)])


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: plain(m, x) - torch.no_grad()(plain)(m, x.flip(1)),
        lambda m, x: plain(m, x) + features(m, x) @ m.a.weight.data.T,
    ],
    ids=["a target network", "a second use of the weight"],
)
def test_a_last_layer_with_one_stopped_use_is_refused(function):
    with pytest.raises(InvalidValueError, match="gradient"):
        fit(network(function), [(X, Y)])


@pytest.mark.parametrize("how", ["detach", "no_grad", "reversal"])
def test_a_trunk_that_is_not_chosen_may_be_cut_off(how):
    laplace = fit(network(lambda m, x: m.a(ALTERED[how](features(m, x)))), [(X, Y)])
    assert_exact(laplace, network(plain), X, NEW, ["a.weight", "a.bias"])


def stable_softmax(m, x):
    h = m.trunk(x)
    h = (h - h.amax(1, keepdim=True).detach()).exp()
    return m.a(h / h.sum(1, keepdim=True))


def top_two(m, x):
    h = features(m, x)
    scores, chosen = m.router(x).topk(2)
    experts = torch.stack([m.a(h), m.b(h), m.a(-h)], 1)
    return (scores.softmax(1)[..., None] * experts.take_along_dim(chosen[..., None], 1)).sum(1)


def at_kinks():
    """Rows of zeros meet biases of zero, so no difference of this model has a single slope."""
    model = network(lambda m, x: m.a(m.trunk(x).relu()))
    nn.init.zeros_(model.trunk.bias)
    return model


def new_lora():
    model = network(
        lambda m, x: m.a((m.trunk(x) + m.up(m.down(x))).tanh()),
        down=lambda: nn.Linear(3, 2, bias=False),
        up=lambda: nn.Linear(2, 4, bias=False),
    )
    nn.init.zeros_(model.up.weight)
    model.trunk.requires_grad_(False)
    model.a.requires_grad_(False)
    return model


def dead_unit():
    model = network(lambda m, x: m.a(m.trunk(x).relu()))
    nn.init.constant_(model.trunk.bias[:2], -50)
    return model


HARMLESS = {
    "a detached maximum": (lambda: network(stable_softmax), X),
    "top-k routing": (lambda: network(top_two, b=second_head, router=lambda: nn.Linear(3, 3)), X),
    "some rows at kinks": (at_kinks, X * (torch.arange(12) >= 4)[:, None]),
    "all rows at kinks": (at_kinks, 0 * X),
    "LoRA at its start": (new_lora, X),
    "dead units": (dead_unit, X),
    "large outputs": (lambda: network(lambda m, x: plain(m, x) + 1000), X),
    "fast waves": (lambda: network(lambda m, x: m.a((30 * m.trunk(x)).sin()) / 30), X),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-3)])
@pytest.mark.parametrize("name", HARMLESS)
def test_a_right_gradient_is_no_false_alarm(name, dtype, tolerance):
    build, x = HARMLESS[name]
    model = build().to(dtype)
    laplace = fit(model, [(x, Y)], subset="all", structure="full")
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    assert_exact(laplace, model, x, NEW, names, tolerance)


def test_the_padding_row_of_a_table_is_no_false_alarm():
    torch.manual_seed(0)
    table, head = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 2)
    model = Custom(lambda m, x: m.head(m.table(x).tanh().mean(1)), table=table, head=head).double()
    ids = torch.randint(5, (12, 4)) * torch.tensor([1, 1, 1, 0])
    laplace = fit(model, [(ids, Y)], subset="all", structure="full")
    assert_exact(laplace, model, ids, ids[:4], parameters_of(model, "table", "head"))


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_no_false_alarm(dtype, subset):
    model = network(plain).to(dtype)
    laplace = fit(model, [(X.to(dtype), Y.to(dtype))], subset=subset, structure="full")
    names = parameters_of(model, "a", *["trunk"] * (subset == "all"))
    assert_exact(laplace, model, X.to(dtype), NEW.to(dtype), names, tolerance=0.05)


def two_heads(m, x):
    h = features(m, x)
    return torch.cat([m.a(h), m.b(h)], 1)


@pytest.mark.parametrize("subset", [["a"], ["b.weight"]])
def test_an_output_that_only_other_parameters_move_is_refused(subset):
    with pytest.raises(InvalidValueError, match="subset"):
        fit(network(two_heads, b=second_head), [(X, Y.repeat(1, 2))], subset=subset)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_a_reference_logit_of_zero_needs_no_variance(subset):
    model = network(lambda m, x: nn.functional.pad(plain(m, x), (1, 0)))
    data = [(X, torch.arange(12) % 3)]
    laplace = fit(model, data, "classification", subset=subset, structure="full")
    names = parameters_of(model, "a", *["trunk"] * (subset == "all"))
    assert_exact(laplace, model, X, NEW, names, likelihood="classification")


def only_in_training(m, x):
    h = features(m, x)
    return m.a(h) + m.b(h) if m.training else m.a(h)


def result_dropped(m, x):
    m.b(features(m, x))
    return plain(m, x)


IDLE = [plain, only_in_training, result_dropped]


@pytest.mark.parametrize("subset", [["b"], ["a", "b"], ["a", "b.bias"]], ids="+".join)
@pytest.mark.parametrize("function", IDLE)
def test_a_named_layer_that_reaches_no_output_is_refused(function, subset):
    with pytest.raises(InvalidValueError, match=r"\bb\b"):
        fit(network(function, b=second_head), [(X, Y)], subset=subset)


@pytest.mark.parametrize("function", IDLE)
def test_all_leaves_out_a_layer_that_reaches_no_output(function):
    model = network(function, b=second_head)
    nn.init.constant_(model.b.weight, 10)
    laplace, without = (fit(m, [(X, Y)], subset="all") for m in (model, network(plain)))
    assert list(laplace.structures) == parameters_of(model, "trunk", "a")
    close(
        laplace.tune(method="evidence").prior_precision,
        without.tune(method="evidence").prior_precision,
        1e-6,
    )


def test_all_keeps_a_layer_that_only_a_later_batch_runs():
    def routed(m, x):
        h, far = features(m, x), x[:, 0] > 0
        outputs = m.a(h)
        return outputs.index_put((far,), m.b(h[far])) if far.any() else outputs

    model, x = network(routed, b=second_head), X[X[:, 0].argsort()]
    laplace = fit(model, [(x[:3], Y[:3]), (x[3:], Y[3:])], subset="all", structure="full")
    assert_exact(laplace, model, x, x, parameters_of(model, "trunk", "a", "b"))


PARAMS = {"trunk": randn(3, 4, seed=3).numpy(), "a": randn(4, 2, seed=4).numpy()}
DATA = [(X.numpy(), Y.numpy())]


def altered_in_jax(jax, how):
    stop = jax.lax.stop_gradient
    reverse = jax.custom_vjp(lambda h: h)
    reverse.defvjp(lambda h: (h, None), lambda _, gradient: (-gradient,))
    double = jax.custom_jvp(lambda h: h)
    double.defjvp(lambda values, tangents: (values[0], 2 * tangents[0]))
    return {
        "stop": stop,
        "inside jit": jax.jit(stop),
        "one branch": lambda h: (h + stop(h)) / 2,
        "reversal": reverse,
        "custom_jvp": double,
    }[how]


@pytest.mark.parametrize("how", ["stop", "inside jit", "one branch", "reversal", "custom_jvp"])
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_an_altered_gradient_is_refused_in_jax(jax, subset, how):
    alter, params = altered_in_jax(jax, how), jax.tree.map(jax.numpy.asarray, PARAMS)

    def apply(p, x):
        h = jax.numpy.tanh(x @ p["trunk"])
        return alter(h) @ p["a"] if subset == "all" else alter(h @ p["a"])

    with pytest.raises(InvalidValueError, match="gradient"):
        fit_jax(apply, params, DATA, subset=subset)


def test_harmless_stops_are_no_false_alarm_in_jax(jax):
    params, stop = jax.tree.map(jax.numpy.asarray, PARAMS), jax.lax.stop_gradient

    def apply(p, x):
        h = x @ p["trunk"]
        h = jax.numpy.exp(h - stop(h.max(1, keepdims=True)))
        return h / h.sum(1, keepdims=True) @ p["a"]

    twin = Custom(
        lambda m, x: (x @ m.trunk).softmax(1) @ m.a,
        **{name: nn.Parameter(torch.tensor(value)) for name, value in PARAMS.items()},
    )
    everything = fit_jax(apply, params, DATA, subset="all", structure="full")
    last = fit_jax(lambda p, x: stop(jax.nn.softmax(x @ p["trunk"])) @ p["a"], params, DATA)
    for laplace, names in ((everything, ["trunk", "a"]), (last, ["a"])):
        wanted = exact_covariance(twin, X, NEW, names).diagonal()
        close(np.ravel(laplace.predict(NEW.numpy()).variance), wanted)


def test_leaves_that_reach_no_output_in_jax(jax):
    params = jax.tree.map(jax.numpy.asarray, PARAMS | {"spare": np.full((4, 2), 10.0)})

    def apply(p, x):
        return jax.numpy.tanh(x @ p["trunk"]) @ p["a"]

    assert set(fit_jax(apply, params, DATA, subset="all").structures) == {"trunk", "a"}
    with pytest.raises(InvalidValueError, match="spare"):
        fit_jax(apply, params, DATA, subset=["a", "spare"])


def test_an_output_that_only_other_leaves_move_is_refused_in_jax(jax):
    def apply(p, x):
        h = jax.numpy.tanh(x @ p["trunk"])
        return jax.numpy.concatenate([h @ p["a"], h @ p["b"]], 1)

    params = jax.tree.map(jax.numpy.asarray, PARAMS | {"b": -PARAMS["a"]})
    with pytest.raises(InvalidValueError, match="subset"):
        fit_jax(apply, params, [(X.numpy(), Y.repeat(1, 2).numpy())], subset=["a"])
