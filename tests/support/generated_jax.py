"""A seeded generator of small JAX models that write their layers in many ways.

Every block maps ``(rows, time, WIDTH)`` to the same shape, and treats each row for itself.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 3


def each(f):
    return jax.vmap(jax.vmap(f))


def depthwise(v, w):
    x = jnp.stack([v, jnp.sin(v), jnp.cos(v)])[None]
    return jax.lax.conv_general_dilated(x, w[:, None], [1], "VALID", feature_group_count=3).ravel()


# Ways to write a layer, all of which must be found with their bias.
DENSE = [
    lambda p, h: h @ p["w"] + p["b"],
    lambda p, h: p["b"] + h @ p["w"].T,
    lambda p, h: each(lambda v: p["w"] @ v + p["b"])(h),
    lambda p, h: each(lambda v: v @ p["w"])(h) + p["b"][None, None],
    lambda p, h: jnp.einsum("oi,bti->tbo", p["w"], h).swapaxes(0, 1) + p["b"],
    lambda p, h: (jnp.einsum("io,bti->bot", p["w"], h) + p["b"][:, None]).mT,
    lambda p, h: h @ (p["w"] / jnp.sqrt(3.0)) + 0.1 * p["b"],
    lambda p, h: (h @ (-2 * p["w"]).T) / 3 - p["b"],
    lambda p, h: p["b"] - h @ p["w"],
    lambda p, h: (h.reshape(-1, WIDTH) @ p["w"]).reshape(*h.shape[:2], -1) + p["b"],
    lambda p, h: (p["w"] @ h.mT).mT + p["b"],
    lambda p, h: jnp.tensordot(h, p["w"], 1) + p["b"],
    lambda p, h: (h[..., None] * p["w"]).sum(-2) + p["b"],
    lambda p, h: jnp.broadcast_to(p["b"], h.shape) + h @ jnp.broadcast_to(p["w"], (len(h), 3, 3)),
    lambda p, h: h @ p["w"] + jnp.sin(h) + p["b"],
    lambda p, h: h @ p["w"][::-1, ::-1] + p["b"][::-1],
    lambda p, h: (jax.lax.conv(h.mT, p["w"].T[..., None], [1], "SAME") + p["b"][:, None]).mT,
    lambda p, h: each(lambda v: depthwise(v, p["w"]))(h) + p["b"],
]

# Uses that have no Kronecker factors, or not with the bias.
OTHER = [
    lambda p, h: jnp.tanh(h @ p["w"] + p["b"]) @ p["w"].T,
    lambda p, h: h @ (p["w"] * jnp.tril(jnp.ones((3, 3)))) + p["b"],
    lambda p, h: h @ (p["w"] / jnp.linalg.norm(p["w"])) + p["b"],
    lambda p, h: (h @ p["w"] + p["b"]) * p["b"],
    lambda p, h: h @ p["w"] + p["b"] + jnp.sin(h) @ p["w"] * p["w"][0],
    lambda p, h: h @ (p["w"] * p["b"][0]),
    lambda p, h: h @ p["w"].reshape(-1)[::-1].reshape(3, 3) + p["b"].sum(),
    lambda p, h: h @ (p["w"] @ p["w"]) + p["b"],
    lambda p, h: (h[:, :1].repeat(3, 1) @ p["w"] + p["b"][:, None]).mean(1, keepdims=True) + h,
    lambda p, h: jax.grad(lambda v: jnp.sin(v @ p["w"] + p["b"]).sum())(h),
    lambda p, h: jax.lax.cond(p["b"][0] > 0, lambda: h @ p["w"], lambda: h @ p["w"].T + p["b"]),
    lambda p, h: h @ jax.lax.stop_gradient(p["w"]) + jnp.sin(h @ p["w"]) + p["b"],
]


def recurrent(f, p, h, reverse=False):
    def step(state, item):
        state = jnp.tanh(f(p, (state + item)[:, None])[:, 0])
        return state, state

    return jax.lax.scan(step, 0 * h[:, 0], h.swapaxes(0, 1), reverse=reverse)[1].swapaxes(0, 1)


def gated(f, p, h):
    return jnp.where(h[:, :1, :1] > 0, f(p, h), h)


def ordered(f, p, h):
    order = jnp.argsort(h[:, 0, 0])
    return f(p, h[order])[jnp.argsort(order)]


ARRANGEMENTS = [
    lambda f, p, h: f(p, h),
    lambda f, p, h: jax.jit(f)(p, h),
    lambda f, p, h: jax.checkpoint(f)(p, h),
    lambda f, p, h: f(p, jnp.tanh(f(p, h))),
    lambda f, p, h: f(p, h.swapaxes(0, 1)).swapaxes(0, 1),
    lambda f, p, h: jnp.concat([f(p, h[k : k + 2]) for k in range(0, len(h), 2)]),
    lambda f, p, h: (
        jnp.concat([f(p, h[:, :1]), f(p, h[:, 1:])], axis=1) if h.shape[1] > 1 else f(p, h)
    ),
    lambda f, p, h: jax.lax.map(lambda row: f(p, row[None])[0], h),
    lambda f, p, h: jax.lax.fori_loop(0, 2, lambda _, v: jnp.tanh(f(p, v)), h),
    recurrent,
    lambda f, p, h: recurrent(f, p, h, reverse=True),
    gated,
    ordered,
]
# Time and rows change places in one of these, so that it must not hold another.
_OUTERMOST = ARRANGEMENTS[:4] + ARRANGEMENTS[5:]


def generate(seed):
    """``apply``, its parameters, and the names of those that must get Kronecker blocks."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    params, blocks, layers = {}, {}, set()
    for name in [*(f"block{k}" for k in range(rng.randint(1, 2))), "head"]:
        dense = name == "head" or rng.random() < 0.6
        depth = (2,) if name != "head" and rng.random() < 0.25 else ()
        params[name] = {
            "w": 0.7 * numbers.standard_normal((*depth, WIDTH, WIDTH)),
            "b": 0.7 * numbers.standard_normal((*depth, WIDTH)),
        }
        ways = (
            rng.choice(DENSE if dense else OTHER),
            rng.choice(ARRANGEMENTS),
            rng.choice(_OUTERMOST),
        )
        blocks[name] = (
            (*ways, depth) if rng.random() < 0.7 else (ways[0], *ARRANGEMENTS[:1] * 2, depth)
        )
        layers |= {f"{name}/w", f"{name}/b"} if dense else set()
    pooled = rng.random() < 0.5

    def apply(params, h):
        for name, (layer, inner, outer, depth) in blocks.items():

            def block(h, p, layer=layer, inner=inner, outer=outer):
                return outer(lambda p, h: inner(layer, p, h), p, jnp.tanh(h)), None

            h = (jax.lax.scan(block, h, params[name]) if depth else block(h, params[name]))[0]
        return h.mean(1) if pooled else h

    return apply, params, layers
