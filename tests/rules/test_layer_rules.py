"""Rules from outside give exact Jacobians in torch and JAX, and wrong ones give no wrong number."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import unit_level
from layer_rules import MALFORMED, WRONG, Bilinear, Embedding, Slope, bilinear, variant, with_inputs
from torch import nn
from torch.nn import functional
from torch_models import Custom, batches, brute_force
from unit_level import fit_torch as fit_laplace

import bnn_adapters.jax
import bnncore
from bnn_adapters.torch import attach
from bnncore import extend
from bnncore.rules.linear import LinearRule

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")
ENDS = {"direct": lambda h: h, "inner": torch.tanh}


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def plugin():
    def register(answer):
        hooks = SimpleNamespace(bnncore_layer_rules=extend.hookimpl(answer))
        extend.register("rules", hooks)

    yield register
    extend.unregister("rules")


def paired(end="inner"):
    return Custom(lambda m, x: ENDS[end](m.a(x[..., :3], x[..., 3:])), a=nn.Bilinear(3, 4, 2))


def fit(model, x, **settings):
    loader = batches(4, x, model(x).detach() + 0.1 * x.reshape(len(x), -1)[0, 0])
    return fit_laplace(model, loader, **{"likelihood": "regression", "subset": "all"} | settings)


def exact_variance(model, train, test, diagonal=False):
    """By dense algebra on autograd's Jacobians."""
    names = [name for name, _ in model.named_parameters()]
    known, new = (brute_force(model, x, names)[1] for x in (train, test))
    curvature = known.flatten(0, -2).T @ known.flatten(0, -2)
    curvature = curvature.diag().diag() if diagonal else curvature
    return (new @ (curvature + torch.eye(len(curvature))).inverse() * new).sum(-1)


def as_dense_layer(model, end):
    """The same function, as a plain linear layer on the products of the inputs."""
    layer = nn.Linear(12, 2)
    layer.weight.data, layer.bias.data = model.a.weight.data.flatten(1), model.a.bias.data
    return Custom(
        lambda m, x: ENDS[end](m.a((x[..., :3, None] * x[..., None, 3:]).flatten(-2))), a=layer
    )


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("shape", [(7,), (3, 7)])
def test_the_example_rule_fits_tunes_predicts_saves_and_loads(end, shape, tmp_path):
    model, x, test = paired(end), torch.randn(9, *shape), torch.randn(5, *shape)
    full = fit(model, x, structure="full", rules=[Bilinear()])
    torch.testing.assert_close(full.predict(test).variance, exact_variance(model, x, test))
    assert set(fit(model, x, structure="kron").structures.values()) == {"diag"}
    found = fit(model, x, subset="last_layer", rules=[Bilinear]).tune(method="evidence")
    assert found.structures == {"a.weight": "kron", "a.bias": "kron"}
    wanted = fit(as_dense_layer(model, end), x).tune(method="evidence").predict(test).variance
    bnncore.save(tmp_path / "file", found)
    saved = bnncore.load(tmp_path / "file")
    for laplace in (found, attach(saved, model, rules=[Bilinear()]), attach(saved, model)):
        torch.testing.assert_close(laplace.predict(test).variance, wanted)


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_takes_the_slow_path(name, end):
    model, x = paired(end), torch.randn(8, 7)
    for structure in ("full", "kron"):
        with pytest.warns(bnncore.BnnWarning, match=rf"{name}.*a\.weight.*check_layer_rule"):
            laplace = fit(model, x, structure=structure, rules=[WRONG[name]])
        wanted = exact_variance(model, x, x, diagonal=structure == "kron")
        torch.testing.assert_close(laplace.predict(x).variance, wanted)


@pytest.mark.parametrize("end", ENDS)
def test_a_wrong_rule_shows_before_an_iterator_is_used_up(end):
    model, x = paired(end), torch.randn(8, 7)
    loader = iter(batches(4, x, x[:, :2]))
    with pytest.warns(bnncore.BnnWarning, match="Swapped"):
        laplace = fit_laplace(model, loader, likelihood="regression", rules=[WRONG["Swapped"]])
    assert set(laplace.structures.values()) == {"full"}


@pytest.mark.parametrize("end", ENDS)
def test_a_rule_that_is_wrong_only_for_later_data_is_caught_then(end):
    model, x, rules = paired(end), torch.rand(12, 7), [with_inputs("Unsigned", abs)]
    laplace, signed = fit(model, x, structure="full", rules=rules), x.clone()
    signed[9, 0] = -1
    laplace.predict(x)
    with pytest.warns(bnncore.BnnWarning, match="Unsigned"):
        found = laplace.predict(signed).variance
    torch.testing.assert_close(found, exact_variance(model, x, signed))
    with pytest.warns(bnncore.BnnWarning, match="Unsigned"):
        found = fit(model, signed, rules=rules).predict(x).variance
    torch.testing.assert_close(found, exact_variance(model, signed, x, diagonal=True))


def test_a_subclass_of_a_built_in_rule_comes_first_and_is_not_trusted():
    rule = variant("Doubled", LinearRule, inputs=lambda s, call, _: 2 * call.arguments["input"])
    model, x = nn.Linear(3, 2), torch.randn(8, 3)
    with pytest.warns(bnncore.BnnWarning, match="Doubled"):
        laplace = fit(model, x, structure="full", rules=[rule])
    torch.testing.assert_close(laplace.predict(x).variance, exact_variance(model, x, x))


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("words", MALFORMED)
def test_a_rule_that_breaks_its_contract_is_refused_by_name(words, end):
    with pytest.raises(bnncore.InvalidValueError, match=words):
        fit(paired(end), torch.randn(8, 7), rules=[MALFORMED[words]])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_predictions_through_a_rule_are_differentiable_or_refused():
    laplace, x = fit(paired("direct"), torch.randn(8, 7), rules=[Bilinear()]), torch.randn(2, 7)
    with pytest.raises(bnncore.InvalidValueError, match=r"torch\.func"):
        torch.vmap(lambda x: laplace.predict(x).variance)(x[None])
    assert torch.autograd.gradcheck(lambda x: laplace.predict(x).variance, x.requires_grad_())


def test_rules_for_integer_inputs_and_for_weights_that_are_no_matrix(monkeypatch):
    monkeypatch.delattr("bnn_adapters.torch.tap.interface.TorchTap._row_by_row")
    model = nn.Sequential(nn.Embedding(5, 4), nn.PReLU(3), nn.Flatten(), nn.Linear(12, 2))
    x, rules = torch.randint(5, (8, 3)), [Embedding(), Slope()]
    found = fit(model, x, structure="full", rules=rules).predict(x).variance
    torch.testing.assert_close(found, exact_variance(model, x, x))
    assert list(fit(model, x, rules=rules).structures.values()) == ["kron", "diag", "kron", "kron"]


def test_a_function_of_ones_own_is_an_operation():
    @torch.overrides.wrap_torch_function(lambda x, w: (x, w))
    def quadratic(x, w):
        return x**2 @ w.T

    rule = variant(
        "Quadratic",
        extend.LayerRule,
        operations={"quadratic": ("input", "weight")},
        inputs=lambda self, call, layout: call.arguments["input"] ** 2,
    )
    model = Custom(lambda m, x: quadratic(x, m.w), w=nn.Parameter(torch.randn(2, 3)))
    laplace = fit(model, x := torch.randn(8, 3), rules=[rule])
    assert laplace.structures == {"w": "kron"}
    torch.testing.assert_close(laplace.predict(x).variance, exact_variance(model, x, x))


def test_a_plugin_adds_rules_but_replaces_no_built_in_one_unless_it_is_named(plugin):
    plugin(lambda: {"pairs": Bilinear, "zero": variant("Zero", LinearRule, inputs=lambda *_: 0)})
    model, x = nn.Sequential(paired(), nn.Linear(2, 2)), torch.randn(8, 7)
    assert set(fit(model, x).structures.values()) == {"kron"}
    with pytest.raises(bnncore.InvalidValueError, match="Zero"):
        fit(model, x, rules=["zero"])
    with pytest.raises(bnncore.InvalidValueError, match=r"'pair'.*'pairs'"):
        fit(model, x, rules=["pair"])


@pytest.mark.parametrize("answer", [lambda: 1 / 0, lambda: [Bilinear], lambda: {"pairs": object}])
def test_a_faulty_plugin_is_named_and_passed_over(plugin, answer):
    plugin(answer)
    with pytest.warns(bnncore.BnnWarning, match="Plugin 'rules' failed"):
        assert set(fit(nn.Linear(3, 2), torch.randn(8, 3)).structures.values()) == {"kron"}


def test_what_is_no_list_of_rules_is_refused():
    for rules, words in (
        (Bilinear(), "list of layer rules"),
        ([nn.Bilinear], "must be a LayerRule"),
        ([variant("Listed", operations=("bilinear",))], r"Listed\.operations"),
        ([variant("Unnamed", operations={"bilinear": ("x", "y", "w")})], '"weight"'),
    ):
        with pytest.raises(bnncore.InvalidValueError, match=words):
            fit(paired(), torch.randn(8, 7), rules=rules)


@pytest.mark.parametrize("backend", ["numpy", "torch", "array_api_strict"])
def test_patches_are_those_of_unfold(backend):
    x, xp = torch.randn(2, 3, 7, 6), pytest.importorskip(backend)
    wanted = functional.unfold(functional.pad(x, (0, 2, 1, 0)), (3, 2), (1, 3), 0, (2, 1)).mT
    found = extend.patches(xp.asarray(x.numpy()), (3, 2), (2, 1), (1, 3), [(1, 0), (0, 2)])
    np.testing.assert_array_equal(np.from_dlpack(found), wanted)
    too_short = extend.patches(xp.asarray(x.numpy()), (9, 8), (1, 1), (1, 1), [(0, 0)] * 2)
    assert too_short.shape == (2, 0, 3 * 9 * 8)


def in_jax(jax, model, end):
    """The function of `paired`, and its parameters."""
    layer = jax.jit(bilinear)

    def apply(p, x):
        h = layer(x[..., :3], x[..., 3:], p["weight"], p["bias"])
        return h if end == "direct" else jax.numpy.tanh(h)

    return apply, {name: p.detach().numpy() for name, p in model.a.named_parameters()}


def fit_jax(apply, params, x, **settings):
    loader = [(np.asarray(x), np.asarray(apply(params, np.asarray(x))) + 0.1 * float(x[0, 0]))]
    return unit_level.fit_jax(apply, params, loader, likelihood="regression", **settings)


@pytest.mark.parametrize("end", ENDS)
def test_the_example_rule_serves_jax_too(jax, end, tmp_path):
    model, x = paired(end), torch.randn(4, 7)
    apply, params = in_jax(jax, model, end)
    found = fit_jax(apply, params, x, rules=[Bilinear()]).with_prior(3.0)
    assert found.structures == {"weight": "kron", "bias": "kron"}
    wanted = fit(as_dense_layer(model, end), x, prior_precision=3.0).predict(x).variance
    bnncore.save(tmp_path / "file", found)
    loaded = bnn_adapters.jax.attach(
        bnncore.load(tmp_path / "file"), apply, params, rules=[Bilinear]
    )
    np.testing.assert_allclose(loaded.predict(x.numpy()).variance, wanted)


@pytest.mark.parametrize("end", ENDS)
def test_a_wrong_rule_takes_the_slow_path_in_jax(jax, end):
    model, x, rules = paired(end), torch.rand(4, 7), [with_inputs("Unsigned", abs)]
    signed = torch.cat([x, x[:1], -x[:1] * torch.arange(-2, 5)])
    laplace = fit_jax(*in_jax(jax, model, end), x, structure="full", rules=rules)
    wanted = exact_variance(model, x, signed)
    # Under jit the rule cannot be tested, so it is not used.
    np.testing.assert_allclose(jax.jit(laplace.predict)(signed.numpy()).variance, wanted)
    with pytest.warns(bnncore.BnnWarning, match="Unsigned.*weight"):
        np.testing.assert_allclose(laplace.predict(signed.numpy()).variance, wanted)


def test_a_wrong_rule_shows_before_an_iterator_is_used_up_in_jax(jax):
    apply, params = in_jax(jax, paired(), "inner")
    loader = iter([(np.eye(4, 7) + np.arange(7), np.ones((4, 2)))])
    with pytest.warns(bnncore.BnnWarning, match="Swapped"):
        laplace = unit_level.fit_jax(
            apply, params, loader, likelihood="regression", rules=[WRONG["Swapped"]]
        )
    assert set(laplace.structures.values()) == {"diag"}


def test_a_rule_for_a_jax_primitive(jax):
    def inputs(self, call, layout):
        x, strides = call.arguments["input"], call.arguments["window_strides"]
        found = extend.patches(x.mT, layout.shape[:1], strides, [1], call.arguments["padding"])
        by_channel = found.reshape(*found.shape[:2], *layout.shape[1::-1])
        return by_channel.mT.reshape(found.shape)

    rule = variant(
        "ChannelsLast",
        extend.LayerRule,
        operations={"conv_general_dilated": ("input", "weight")},
        layout=lambda self, call: extend.WeightLayout(call.arguments["weight"].shape, "transposed"),
        inputs=inputs,
    )

    def apply(p, x):
        axes = "NWC", "WIO", "NWC"
        h = jax.lax.conv_general_dilated(
            x.reshape(-1, 2, 5).mT, p["w"], [2], [(1, 1)], None, None, axes
        )
        return jax.numpy.tanh(h + p["b"]).sum(1)

    model = Custom(lambda m, x: m.a(x.reshape(-1, 2, 5)).tanh().sum(2), a=nn.Conv1d(2, 4, 3, 2, 1))
    params = {"w": model.a.weight.detach().numpy().T, "b": model.a.bias.detach().numpy()}
    found = fit_jax(apply, params, x := torch.randn(4, 10), rules=[rule], structure="kron")
    assert found.structures == {"w": "kron", "b": "kron"}
    wanted = fit(model, x, structure="kron").predict(x).variance
    np.testing.assert_allclose(found.predict(x.numpy()).variance, wanted)
