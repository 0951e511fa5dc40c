"""JAX models in any framework and style get the same posterior, or a refusal with the cause."""

import copy
import os
import subprocess
import sys

import equinox
import flax.linen as linen
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from torch import nn
from unit_level import fit_jax as fit_laplace
from unit_level import fit_torch

import bnncore
from bnn_adapters.jax import attach
from bnn_adapters.jax.tap.interface import JaxTap

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((6, 3)), RNG.standard_normal((6, 2))
W, B, O, C = (RNG.standard_normal(shape) for shape in ((3, 4), 4, (4, 2), 2))  # noqa: E741
PLAIN = {"w": W, "b": B, "o": O, "c": C}


def fit(apply, params, x=X, y=Y, **settings):
    return fit_laplace(apply, params, [(x, y)], **{"likelihood": "regression"} | settings)


def dense_variance(jax, apply, params, names, x=X):
    """The variances of a full posterior over some entries of a flat dict, by dense algebra."""
    found = jax.jacrev(apply)(params, x)
    flat = np.hstack([np.reshape(found[name], (apply(params, x).size, -1)) for name in names])
    return np.sum(flat @ np.linalg.inv(flat.T @ flat + np.eye(flat.shape[1])) * flat, axis=1)


def in_linen(jax):
    layers = {"layers_0": {"kernel": W, "bias": B}, "layers_2": {"kernel": O, "bias": C}}
    return linen.Sequential([linen.Dense(4), jnp.tanh, linen.Dense(2)]).apply, {"params": layers}


def in_nnx(jax):
    first, last = (nnx.Linear(*w.shape, rngs=nnx.Rngs(0), param_dtype=float) for w in (W, O))
    first.kernel[...], first.bias[...], last.kernel[...], last.bias[...] = W, B, O, C
    graph, state = nnx.split(nnx.Sequential(first, jnp.tanh, last))
    return lambda state, x: nnx.merge(graph, state)(x), state


def in_equinox(jax):
    model = equinox.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
    model = equinox.tree_at(lambda m: jax.tree.leaves(m.layers), model, [W.T, B, O.T, C])
    return lambda model, x: jax.vmap(model)(x), model


def in_plain(jax):
    return (
        lambda p, x: jnp.einsum("ho,bh->bo", p["o"], jnp.tanh(x @ p["w"] + p["b"])) + p["c"],
        PLAIN,
    )


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("build", [in_linen, in_nnx, in_equinox, in_plain])
@pytest.mark.long
def test_every_framework_gives_the_posterior_of_torch(jax, build, subset):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    for parameter, value in zip(model.parameters(), (W.T, B, O.T, C), strict=True):
        parameter.data.numpy()[...] = value
    wanted = fit_torch(model, [(X, Y)], likelihood="regression", subset=subset)
    found = fit(*build(jax), subset=subset)
    assert list(found.structures.values()) == list(wanted.structures.values())
    np.testing.assert_allclose(found.predict(X).variance, wanted.predict(X).variance, rtol=1e-10)
    np.testing.assert_allclose(found.log_marginal_likelihood(), wanted.log_marginal_likelihood())


@pytest.mark.parametrize(
    ("head", "names", "kind"),
    [
        (lambda jax, p, h: h @ (p["o"] / 2), "o", "kron"),
        (lambda jax, p, h: h @ (p["o"] * p["t"]) / 3 + 2 * p["c"], "cot", None),
        (lambda jax, p, h: h @ (p["o"] / jnp.linalg.norm(p["o"], axis=0)) + p["c"], "co", "diag"),
        (lambda jax, p, h: h @ p["v"] + p["t"], "tv", "kron"),
        (lambda jax, p, h: (h * p["v"]).sum(1) + p["t"], "tv", "kron"),
        (
            lambda jax, p, h: jax.lax.cond(p["t"] > 0, lambda: h @ p["o"], lambda: -h @ p["o"]),
            "o",
            "diag",
        ),
        (lambda jax, p, h: jax.grad(lambda h: jnp.sin(h @ p["o"]).sum())(h), "o", "kron"),
        (lambda jax, p, h: (h @ p["o"], h @ p["v"])[0], "o", "kron"),
        (lambda jax, p, h: (h * p["o"].T[(h[:, 0] > 0) * 1]).sum(1), "o", "kron"),
    ],
)
@pytest.mark.long
def test_the_last_layer_is_the_last_product_with_the_data(jax, head, names, kind):
    def apply(p, x):
        return head(jax, p, jnp.tanh(x @ p["w"] + p["b"]))

    params = PLAIN | {"t": np.float64(0.7), "v": O[:, 0]}
    y = apply(params, X)
    found = fit(apply, params, y=y, structure="full")
    assert "".join(sorted(found.structures)) == names
    wanted = dense_variance(jax, apply, params, names)
    np.testing.assert_allclose(found.predict(X).variance.ravel(), wanted, rtol=1e-9)
    kron = fit(apply, params, y=y, structure="kron")
    assert kind is None or set(kron.structures.values()) == {kind}


def test_layers_stacked_for_a_scan_equal_those_of_a_loop(jax, tmp_path):
    stacked = {"w": RNG.standard_normal((3, 3, 3)), "b": RNG.standard_normal((3, 3))}
    listed = [{k: v[depth] for k, v in stacked.items()} for depth in range(3)]

    def layer(h, p):
        return jnp.tanh(h @ p["w"] + p["b"]), None

    def scanned(p, x):
        return jax.lax.scan(layer, x, p)[0]

    def looped(layers, x):
        return looped(layers[1:], layer(x, layers[0])[0]) if layers else x

    found, wanted = fit(scanned, stacked, y=X, subset="all"), fit(looped, listed, y=X, subset="all")
    np.testing.assert_allclose(found.mean, np.r_[stacked["b"].ravel(), stacked["w"].ravel()])
    assert found.sample_parameters(2, rng=0)["w"].shape == (2, 3, 3, 3)
    bnncore.save(tmp_path / "file", found)
    for laplace in (found, attach(bnncore.load(tmp_path / "file"), scanned, stacked)):
        np.testing.assert_allclose(laplace.predict(X).variance, wanted.predict(X).variance)


def test_a_scan_is_not_unrolled(jax):
    traced = []

    def apply(p, x):
        def step(h, item):
            traced.append(1)
            return jnp.tanh(item @ p["w"] + p["b"] + h / 2), None

        return jax.lax.scan(step, jnp.zeros((len(x), 4)), x.swapaxes(0, 1))[0] @ p["o"]

    x = RNG.standard_normal((6, 300, 3))
    found = fit(apply, PLAIN, x, subset=["w", "b", "o"], structure="full")
    assert len(traced) < 10
    wanted = dense_variance(jax, apply, PLAIN, "bow", x)
    np.testing.assert_allclose(found.predict(x).variance.ravel(), wanted, rtol=1e-9)
    assert set(fit(apply, PLAIN, x, subset=["w", "b"]).structures.values()) == {"kron"}


def test_state_gets_no_posterior_and_training_mode_is_refused(jax):
    def build(training):
        norm = linen.BatchNorm(use_running_average=not training, name="norm")
        return linen.Sequential([linen.Dense(4), norm, linen.Dense(2)])

    variables = build(False).init(jax.random.key(0), X)
    found = fit(build(False).apply, variables, subset="all").structures
    assert len(found) == 6
    assert all(name.startswith("params/") for name in found)

    def scaled(v, x):
        return build(False).apply(v, x * v["extra"]["scale"])

    extra = variables | {"extra": {"scale": np.ones(3)}}
    with pytest.raises(bnncore.InvalidValueError, match=r"extra/scale.*subset"):
        fit(scaled, extra, subset="all")
    assert fit(scaled, extra, subset="params").structures == found
    assert len(fit(scaled, extra).structures) == 2

    def training(variables, x):
        return build(True).apply(variables, x, mutable=["batch_stats"])

    for subset in ("last_layer", "all"):
        with pytest.raises(bnncore.InvalidValueError, match=r"other rows.*BatchNorm"):
            fit(lambda v, x: training(v, x)[0], variables, subset=subset)
    with pytest.raises(bnncore.InvalidValueError, match="training mode"):
        fit(training, variables)

    module = nnx.Sequential(nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(module)
    found = fit(lambda state, x: nnx.merge(graph, state)(x), state, y=X, subset="all").structures
    assert [name.split("/")[2] for name in found] == ["bias", "scale"]


def test_models_without_a_jacobian_for_each_row_are_refused(jax):
    def dropout(h):
        return h * jax.random.bernoulli(jax.random.key(0), 0.8, h.shape)

    def looping(h):
        return jax.lax.while_loop(lambda h: (h > 1).any(), lambda h: h, h)

    for between, words in (
        (dropout, "dropout"),
        (lambda h: h + RNG.standard_normal(h.shape[1:]), "chance"),
        (lambda h: h + h.mean(0) - jax.lax.stop_gradient(h.mean(0)), r"\['w'\].*gradient"),
        (looping, r"cannot differentiate.*'w'"),
    ):
        with pytest.raises(bnncore.InvalidValueError, match=words):
            fit(lambda p, x, f=between: f(jnp.tanh(x @ p["w"])) @ O + 100, {"w": W}, subset="all")


def test_a_wrong_guess_about_a_layer_is_caught_and_takes_the_slow_path(jax, monkeypatch):
    monkeypatch.setattr("bnn_adapters.jax.tap.dense.Survey._number", lambda self, value: 1.0)

    def apply(p, x):
        return jnp.tanh(x @ (p["w"] * 3)) @ p["o"]

    found = fit(apply, PLAIN, subset=["w", "o"], structure="full").predict(X).variance
    np.testing.assert_allclose(found.ravel(), dense_variance(jax, apply, PLAIN, "ow"))
    assert fit(apply, PLAIN, subset=["w", "o"]).structures == {"o": "kron", "w": "diag"}


def test_an_infinite_gradient_in_a_later_row_does_not_switch_the_check_off(jax, monkeypatch):
    monkeypatch.setattr("bnn_adapters.jax.tap.dense.Survey._number", lambda self, value: 1.0)

    def apply(p, x):
        return jnp.sqrt(x**2 @ (p["w"] * 3)) @ O

    x, params = X * (np.arange(6) < 5)[:, None], {"w": np.abs(W)}
    tap = JaxTap(apply, params, "all")
    tap.prepare(x := jnp.asarray(x))
    found = tap.linearize(x, False).pullback(jnp.ones((6, 1, 2)))["w"].dense()
    wanted = jax.vmap(jax.grad(lambda p, row: apply(p, row).sum()), (None, 0))(params, x)
    assert not np.isfinite(wanted["w"][5]).all()
    np.testing.assert_allclose(found[:5, 0], tap.parts[0].pack(wanted)[:5])


def test_a_long_program_has_its_gradient_checked_on_a_few_rows(jax):
    sizes = []

    def apply(p, x):
        sizes.append(len(x))
        h = x @ p["w"]
        for _ in range(201):
            h = jnp.sin(h)
        return (h + h.mean(0) - jax.lax.stop_gradient(h.mean(0))) @ O + 100

    with pytest.raises(bnncore.InvalidValueError, match="gradient"):
        fit(apply, {"w": W}, subset="all")
    assert sizes[-1] == 5


def test_batches_and_models_as_people_have_them(jax):
    def apply(p, x):
        return (x @ p["w"]).squeeze()

    def generator():
        buffer = np.empty((2, 3))
        for start in (0, 2, 4):
            buffer[...] = X[start : start + 2]
            yield buffer, Y[start : start + 2]

    params, settings = {"w": W[:, :2]}, {"likelihood": "regression", "structure": "lowrank"}
    wanted = dense_variance(jax, apply, params, "w").reshape(6, 2)
    for loader in ([(X[:5], Y[:5]), (X[5:], Y[5:])], generator()):
        found = fit_laplace(apply, params, loader, **settings)
        np.testing.assert_allclose(found.predict(X[:1]).variance, wanted[:1])
    for call, words in (
        (lambda: fit(None, params), "apply must be a function"),
        (lambda: fit(apply, None), "no floating-point array"),
        (lambda: fit_laplace(lambda p, x, t: x, params, [(X, X, Y)], **settings), r"\(\(x, t\), y"),
        (
            lambda: fit(
                lambda p, x: jax.nn.softmax(apply(p, x)),
                params,
                y=Y[:, 0] > 0,
                likelihood="classification",
            ),
            "probabilities",
        ),
        (
            lambda: fit(
                lambda p, x: jax.nn.sigmoid(apply(p, x)), params, y=Y > 0, likelihood="binary"
            ),
            "probabilities",
        ),
    ):
        with pytest.raises(bnncore.BnnError, match=words):
            call()


def test_rows_that_mix_for_some_data_or_under_a_transform(jax):
    def apply(p, x):
        return jnp.where(x == 0, x.mean(0), x) @ p["w"]

    params, holed = {"w": W[:, :2]}, X * (np.arange(18).reshape(6, 3) != 7)
    laplace = copy.deepcopy(fit(apply, params))
    np.testing.assert_allclose(jax.jit(laplace.predict)(X).mean, apply(params, X))
    laplace.predict(X)
    with pytest.raises(bnncore.InvalidValueError, match="other rows"):
        laplace.predict(holed)
    assert np.isnan(jax.jit(laplace.predict)(holed).mean).all()
    assert np.isnan(jax.jit(lambda x: fit(apply, params, x).log_marginal_likelihood())(holed))


def test_inputs_are_not_narrowed_to_one_leaf_in_half_precision():
    params = {"w": W[:, :2].astype(np.float32), "z": jnp.ones(2, jnp.bfloat16)}
    found = fit(lambda p, x: jnp.sin(x @ p["w"]) * p["z"], params, 100 * X).predict(100 * X).mean
    np.testing.assert_allclose(found, np.sin(100 * X @ W[:, :2]), atol=1e-3)


SHARDED = """
import contextlib, jax, numpy as np, bnncore
from bnn_adapters.jax import fit_laplace

rng, mesh = np.random.default_rng(0), jax.make_mesh((2,), ("rows",))
x, y, w, o = (rng.standard_normal(s, np.float32) for s in ((8, 3), (8, 2), (3, 4), (4, 2)))

def results(x, y, w):
    params = {"w": w, "o": o}
    apply = lambda p, x: jax.numpy.tanh(x @ p["w"]) @ p["o"]
    laplace = fit_laplace(apply, params, [(x, y)], likelihood="regression", subset="all")
    dense = lambda x, y: bnncore.LaplaceApproximation.fit(w[:, 0], x, y[:, 0]).predict(x, y[:, 0])
    return laplace.predict(x).variance[:, 0], dense(x, y).variance, jax.jit(dense)(x, y).variance

wanted = results(*map(jax.numpy.asarray, (x, y, w)))
for context in (contextlib.nullcontext, jax.set_mesh):
    with context(mesh):
        x, y = (jax.device_put(a, jax.NamedSharding(mesh, jax.P("rows"))) for a in (x, y))
        found = results(x, y, jax.device_put(w, jax.NamedSharding(mesh, jax.P())))
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
"""


@pytest.mark.long
def test_rows_that_are_sharded_over_a_mesh():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
