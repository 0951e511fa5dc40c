"""Convolutions, attention and embeddings in JAX, against autodiff and against torch."""

import equinox as eqx
import flax.linen as flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch_models import Custom

import bnn_adapters.jax
import bnn_adapters.torch
import bnncore
from bnn_adapters.jax.tap.interface import JaxTap
from bnncore.extend import Part

pytestmark = pytest.mark.usefixtures("jax")  # for float64
RNG = np.random.default_rng(0)
IMAGES, SEQUENCES = RNG.standard_normal((2, 4, 4, 4)), RNG.standard_normal((2, 3, 4))
TOKENS = np.array([[0, 3, 3, -1], [2, 1, 4, 0]])


def drawn(tree):
    """Normal numbers in place of the shapes and the floating-point arrays in a tree."""

    def draw(x):
        is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        return 0.5 * RNG.standard_normal(x.shape) if is_float else x

    return jax.tree.map(draw, tree)


def linen(module, x):
    return module.apply, drawn(jax.eval_shape(module.init, jax.random.key(0), x))


def in_nnx(make):
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return lambda state, x: nnx.merge(graph, state)(x), drawn(state)


def equinox(make, call=lambda model, row: model(row)):
    model = eqx.filter_eval_shape(make, jax.random.key(0))
    return lambda model, x: jax.vmap(lambda row: call(model, row))(x), drawn(model)


def plain(apply, **shapes):
    return lambda p, x: apply(x, **p), {k: RNG.standard_normal(s) for k, s in shapes.items()}


def torchs_transposed(x, w, b):
    kernel = w.reshape(2, 2, 3, 2).swapaxes(1, 2).reshape(6, 2, 2)[..., ::-1]
    h = jax.lax.conv_general_dilated(x[:, 0], kernel, [1], [(1, 1)], [2], feature_group_count=2)
    return h + b[:, None]


def shuffled(x, w):
    axes = "HNWC", "OWIH", "WCNH"
    return jax.vmap(
        lambda row: jax.lax.conv_general_dilated(row, w, (1, 2), "SAME", None, None, axes)
    )(x.reshape(-1, 2, 2, 4, 4))


def stacked(x, w, b):
    def step(h, p):
        h = jax.lax.conv_general_dilated(h, p[0], [1], "SAME", None, None, ("NWC", "WIO", "NWC"), 2)
        return jnp.tanh(h + p[1]), None

    return jax.lax.scan(step, x[:, 0], (w, b))[0]


# For each layer, the number of leaves in each of its Kronecker blocks. The rest is diagonal.
def convolutions(x):
    circular = flax.Conv(6, (3, 2), 1, "CIRCULAR", kernel_dilation=(1, 2), feature_group_count=2)
    return {
        "strided": ([2], linen(flax.Conv(3, (3, 2), (2, 1)), x)),
        "circular": ([2], linen(circular, x)),
        "depthwise": ([2], linen(flax.Conv(4, (3,), padding="CAUSAL", feature_group_count=4), x)),
        "cropped": ([2], linen(flax.Conv(1, (2, 2), 1, [(-1, 2), (0, -1)], (2, 1)), x)),
        "mirrored": ([2], linen(flax.ConvTranspose(3, (3, 2), (2, 1), transpose_kernel=True), x)),
        "masked": ([], linen(flax.Conv(3, (2,), mask=RNG.random((2, 4, 3))), x)),
        "nnx": ([2], in_nnx(lambda rngs: nnx.ConvTranspose(4, 2, (2, 2), (2, 1), rngs=rngs))),
        "equinox": ([2], equinox(lambda k: eqx.nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, 1, 2, key=k))),
        "as in torch": ([2], plain(torchs_transposed, w=(4, 3, 2), b=6)),
        "shuffled": ([1], plain(shuffled, w=(3, 2, 4, 2))),
        "stacked": ([2, 2], plain(stacked, w=(2, 3, 2, 4), b=(2, 4))),
    }


def projections(x):
    def attention(key):
        return eqx.nn.MultiheadAttention(2, 4, use_query_bias=True, key=key)

    def heads(x, w):
        return jnp.einsum("btd,dhn->btnh", x, w)

    return {
        "equinox": ([2, 1, 1, 1], equinox(attention, lambda model, row: model(row, row, row))),
        "heads first": ([2], linen(flax.Einsum((2, 4, 3), "btd,ndh->btnh"), x)),
        "two sums": ([1], plain(lambda x, w: jnp.einsum("btd,dot->bo", x, w), w=(4, 2, 3))),
        "bias alike": ([2], plain(lambda x, w, b: heads(x, w) + b.T, w=(4, 2, 2), b=(2, 2))),
        "bias unlike": ([1], plain(lambda x, w, b: heads(x, w) + b, w=(4, 2, 2), b=(2, 2))),
        "split": (
            [2],
            plain(lambda x, w, b: heads(x, w.reshape(4, 2, 3)) + b.reshape(2, 3).T, w=(4, 6), b=6),
        ),
        "reversed": ([2], plain(lambda x, w, b: x @ w[::-1, ::-1] + b[::-1], w=(4, 2), b=2)),
        "scrambled": ([], plain(lambda x, w: x @ w.T.reshape(4, 6), w=(4, 6))),
        "per head": ([], plain(lambda x, w: jnp.einsum("bnd,ndh->bnh", x, w), w=(3, 4, 2))),
        "tied": ([1], plain(lambda x, w, b: jnp.tanh(x @ w + b) @ w.T, w=(4, 2), b=2)),
    }


def tables(x):
    def table(key):
        return eqx.nn.Embedding(4, 3, key=key)  # so that one token is clipped

    return {
        "nnx": ([1], in_nnx(lambda rngs: nnx.Embed(5, 3, rngs=rngs))),
        "equinox": ([1], equinox(table, lambda model, row: jax.vmap(model)(row))),
        "one at a time": ([1], plain(lambda x, w: jax.lax.map(lambda i: w[i], x[:, 1]), w=(5, 3))),
        "scaled columns": ([1], plain(lambda x, w: (3 * w)[:, x].swapaxes(0, 1), w=(3, 5))),
        "filled": ([1], plain(lambda x, w: jnp.take(w, 2 * x, 0, fill_value=0), w=(5, 3))),
        "with a shift": ([1], plain(lambda x, w, b: w[x] + b, w=(5, 3), b=3)),
        "reversed": ([], plain(lambda x, w: w[::-1][x], w=(5, 3))),
        "in part": ([], plain(lambda x, w: w[x, 1:], w=(5, 3))),
    }


def dense(jacobian):
    """A Jacobian on the host, by one compiled program."""
    return np.asarray(jax.jit(jacobian.dense)())


@pytest.mark.parametrize(
    ("make", "x"), [(convolutions, IMAGES), (projections, SEQUENCES), (tables, TOKENS)]
)
def test_layers_are_found_and_equal_autodiff(make, x):
    layers = make(x)
    params = {name: own for name, (_, (_, own)) in layers.items()}

    @jax.jit
    def outputs(arrays, x):
        own = eqx.combine(arrays, rest)
        found = (f(own[name], x).reshape(len(x), -1) for name, (_, (f, _)) in layers.items())
        return sum(jnp.sin(h + jnp.arange(h.shape[1])).sum(1) for h in found)

    arrays, rest = eqx.partition(params, eqx.is_inexact_array)
    tap, x = JaxTap(outputs, arrays, "all"), jnp.asarray(x)
    tap.prepare(x)
    jacobians = tap.linearize(x, False).pullback(jnp.ones((len(x), 1)))
    wanted = tap.by_name(jax.tree.map(np.asarray, jax.jit(jax.jacrev(outputs))(arrays, x)))
    blocks = {name: [] for name in layers}
    for part in tap.parts:
        found = jacobians[part.name]
        np.testing.assert_allclose(dense(found)[:, 0], part.pack(wanted), atol=1e-12)
        blocks[part.name.split("/")[0]] += [len(part.parameters)] if found.weight_shape else []
    assert blocks == {name: sizes for name, (sizes, _) in layers.items()}


@pytest.mark.parametrize(
    ("layer", "then", "direct"),
    [
        (flax.Conv(3, (3, 2), 2), lambda h: h, True),
        (flax.ConvTranspose(3, (2, 2), (2, 2)), lambda h: h.reshape(len(h), -1, 3), True),
        (flax.Conv(4, (1, 1)), lambda h: h.swapaxes(1, 2), False),
        (flax.Conv(4, (1, 1)), lambda h: h[..., ::-1], False),
        (flax.Conv(4, (1, 1), feature_group_count=2), lambda h: h, False),
    ],
)
def test_a_last_convolution_is_direct_if_its_outputs_are_the_models(layer, then, direct):
    apply, params = linen(layer, IMAGES)
    tap, x = JaxTap(lambda p, x: then(apply(p, x)), params, "last_layer"), jnp.asarray(IMAGES)
    tap.prepare(x)
    found = tap.linearize(x, False).direct
    assert (found is not None) == direct
    if direct:  # the layer is linear in its parameters
        changes = dense(found) @ np.asarray(tap.parts[0].pack(tap.by_name(params)))
        np.testing.assert_allclose(changes.ravel(), tap.outputs(x).ravel())


def test_a_convolution_that_was_saved_as_diagonal_keeps_its_own_order():
    apply, params = linen(flax.Conv(2, (2, 2)), IMAGES)
    tap, x = JaxTap(lambda p, x: apply(p, x).sum((1, 2, 3)), params, "all"), jnp.asarray(IMAGES)
    tap.parts = tuple(Part.other(name, leaf) for name, leaf in tap.state().items())
    tap.prepare(x)
    found = tap.linearize(x, False).pullback(jnp.ones((2, 1)))["params/kernel"]
    by_position = np.pad(IMAGES, [(0, 0), (0, 1), (0, 1), (0, 0)])
    sums = [by_position[:, i : i + 4, j : j + 4].sum((1, 2)) for i in (0, 1) for j in (0, 1)]
    np.testing.assert_allclose(dense(found)[:, 0], np.hstack(sums).repeat(2, axis=1))


class FlaxConvolutional(flax.Module):
    @flax.compact
    def __call__(self, x):
        h = flax.Conv(4, (3, 2), 2, 1, name="strided")(x)
        h = flax.GroupNorm(2, epsilon=1e-5, name="norm")(h)
        h = flax.Conv(6, (2, 2), padding="VALID", feature_group_count=2, name="grouped")(
            flax.tanh(h)
        )
        h = flax.ConvTranspose(3, (3, 3), (2, 2), "VALID", transpose_kernel=True, name="up")(
            flax.tanh(h)
        )
        return flax.tanh(h).mean((1, 2))


def convolutional():
    return Custom(
        lambda m, x: (
            m.up(m.grouped(m.norm(m.strided(x.movedim(-1, 1))).tanh()).tanh()).tanh().mean((2, 3))
        ),
        strided=nn.Conv2d(2, 4, (3, 2), 2, 1),
        norm=nn.GroupNorm(2, 4),
        grouped=nn.Conv2d(4, 6, 2, groups=2),
        up=nn.ConvTranspose2d(6, 3, 3, 2),
    )


class FlaxTransformer(flax.Module):
    @flax.compact
    def __call__(self, tokens):
        embed = flax.Embed(5, 4, name="embed")
        h = embed(tokens) + flax.Embed(4, 4, name="place")(jnp.arange(4) + 0 * tokens)
        h = h + flax.MultiHeadDotProductAttention(2, name="attention")(h)
        return embed.attend(flax.LayerNorm(epsilon=1e-5, name="norm")(h)[:, -1])


def transformer():
    def forward(m, tokens):
        h = m.embed(tokens) + m.place(torch.arange(4) + 0 * tokens)
        heads = (f(h).unflatten(2, (2, 2)).transpose(1, 2) for f in (m.query, m.key, m.value))
        h = h + m.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return nn.functional.linear(m.norm(h)[:, -1], m.embed.weight)

    members = {name: nn.Linear(4, 4) for name in ("query", "key", "value", "out")}
    members |= {"embed": nn.Embedding(5, 4), "place": nn.Embedding(4, 4), "norm": nn.LayerNorm(4)}
    return Custom(forward, **members)


def load(model, params):
    """Give a torch model the numbers of its twin in Flax."""
    for path, leaf in jax.tree.leaves_with_path(params):
        layer, role = (entry.key for entry in path[-2:])
        own = getattr(model.get_submodule(layer), "bias" if role == "bias" else "weight")
        if role == "kernel":
            leaf = leaf.transpose(3, 2, 0, 1) if leaf.ndim == 4 else leaf.reshape(own.shape).T
        own.data = torch.tensor(leaf).reshape(own.shape)
    return model


TWINS = {
    "CNN": (FlaxConvolutional(), convolutional, RNG.standard_normal((2, 6, 5, 4, 2))),
    "transformer": (FlaxTransformer(), transformer, RNG.integers(5, size=(2, 6, 4))),
}


@pytest.mark.parametrize(
    ("name", "structures"), [("CNN", ["diag", "ekfac", "kron"]), ("transformer", ["kron"])]
)
@pytest.mark.long
def test_the_same_network_in_flax_and_torch(name, structures, tmp_path):
    module, make, (x, new) = TWINS[name]
    (apply, params), batches = linen(module, x), [(x, RNG.integers(3, size=len(x)))]
    apply, model = jax.jit(apply), load(make(), params)
    for structure in structures:
        settings = {"likelihood": "classification", "structure": structure, "subset": "all"}
        ours = bnn_adapters.jax.fit_laplace(apply, params, batches, **settings)
        theirs = bnn_adapters.torch.fit_laplace(model, batches, **settings)
        assert sorted(ours.structures.values()) == sorted(theirs.structures.values())
        assert all("norm" in k for k, own in ours.structures.items() if own != structure)
        if structure == "kron":
            bnncore.save(tmp_path / structure, ours)
            ours = bnn_adapters.jax.attach(bnncore.load(tmp_path / structure), apply, params)
        found, wanted = (own.predict(new) for own in (ours, theirs))
        np.testing.assert_allclose(found.mean, wanted.mean, rtol=1e-7)
        np.testing.assert_allclose(found.variance, wanted.variance, rtol=1e-7)
