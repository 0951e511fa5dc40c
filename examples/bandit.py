"""A contextual bandit whose Bayesian last layer learns, and forgets, inside one ``jax.jit``.

Each round draws weights from the posterior and plays their best arm (Thompson sampling). Halfway
through, the rewards change. Run it as ``python examples/bandit.py [SEED]``.
"""

import sys

import jax
import jax.numpy as jnp

from bnncore import LaplaceApproximation

jax.config.update("jax_enable_x64", True)
ROUNDS, ARMS, INPUTS, UNITS, NOISE = 4000, 4, 5, 12, 0.25
keys = jax.random.split(jax.random.key(int(sys.argv[1]) if sys.argv[1:] else 0), 5)
hidden = jax.random.normal(keys[0], (INPUTS, UNITS)) / INPUTS**0.5  # stands in for a trained body
contexts = jax.random.normal(keys[1], (ROUNDS, INPUTS))
true_weights = jnp.repeat(jax.random.normal(keys[2], (2, ARMS * UNITS)), ROUNDS // 2, axis=0)
noise = NOISE**0.5 * jax.random.normal(keys[3], (ROUNDS,))


def features(context):
    """One row for each arm: the last layer's Jacobian."""
    return jnp.kron(jnp.eye(ARMS), jnp.tanh(context @ hidden))


def play(memory):
    """All rounds. Each multiplies the weight of the rows before it by `memory`."""

    def round_(posterior, given):
        context, truth, error, key = given
        rows = features(context)
        arm = jnp.argmax(rows @ posterior.sample(1, rng=key)[0])
        means = rows @ truth
        row, reward = rows[arm][None], means[arm] + error
        if memory < 1:
            posterior = LaplaceApproximation.from_summary(
                posterior.mean, memory * posterior.summary
            )
        posterior = posterior.update(row, reward - row @ posterior.mean).at_mode()
        return posterior, (row[0], reward, means.max() - means[arm], means.max() - means.mean())

    size = ARMS * UNITS
    prior = LaplaceApproximation.fit(
        jnp.zeros(size), jnp.zeros((0, size)), jnp.zeros(0), noise_variance=NOISE
    )
    rounds = contexts, true_weights, noise, jax.random.split(keys[4], ROUNDS)
    return jax.lax.scan(round_, prior, rounds)


for memory in (1.0, 0.995):
    posterior, (rows, rewards, regret, at_random) = jax.jit(play, static_argnums=0)(memory)
    weighted = rows.T * memory ** jnp.arange(ROUNDS)[::-1] / NOISE
    batch = jnp.linalg.solve(weighted @ rows + jnp.eye(ARMS * UNITS), weighted @ rewards)
    before, after = regret.reshape(2, -1).mean(axis=1)
    print(
        f"memory {memory:5}: regret per round {before:.3f} before the change and {after:.3f} after "
        f"(at random {at_random.mean():.2f}); "
        f"distance from the batch solution {jnp.abs(posterior.mean - batch).max():.1e}"
    )
