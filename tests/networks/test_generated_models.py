"""Generated models against brute force. ``BNNCORE_ALL_MODELS=1`` runs 500 in torch and 200 in JAX.

A full posterior and a joint prediction at other inputs, in other batch sizes, depend on every entry
of the Jacobians. A Kronecker posterior is held to its own covariance, and to one batch size.
"""

import os
import random

import generated_jax
import generated_torch
import numpy as np
import pytest
import torch
import unit_level
from torch_models import batches, brute_force

ALL = bool(os.environ.get("BNNCORE_ALL_MODELS"))


def close(found, wanted):
    np.testing.assert_allclose(
        found, wanted, rtol=1e-7, atol=1e-9 * np.abs(np.asarray(wanted)).max() + 1e-20
    )


def check(fit, jacobian, x, test, y):
    """`jacobian(inputs, names)` is the brute-force ``(rows * outputs, d)``."""
    full, kron = fit("full"), fit("kron")
    train, new = (np.asarray(jacobian(inputs, full.structures)) for inputs in (x, test))
    covariance = np.linalg.inv(train.T @ train + np.eye(train.shape[1]))
    close(full.covariance(), covariance)
    close(full.predict(test, joint=True).covariance, new @ covariance @ new.T)
    variance = np.sum(new @ np.asarray(kron.covariance()) * new, axis=1)
    close(np.ravel(kron.predict(test).variance), variance)


@pytest.mark.parametrize("seed", range(500 if ALL else 60))
def test_torch(seed):
    rng, model = random.Random(seed), generated_torch.Generated(seed).double()
    x, test = torch.randn(rows := rng.choice([8, 12, 16]) + 6, 4, 3).double().split([rows - 6, 6])
    if rng.random() < 0.5:  # the first batch then looks harmless to a model that sorts or gates
        x = x[x[:, 0, 0].argsort()]
    y, size = torch.randn_like(model.eval()(x)), rng.choice([3, 4, 6, 8])
    subset = rng.choice(["all", "all", "last_layer", ["layers.0"]])

    def fit(structure):
        return unit_level.fit_torch(
            model, batches(size, x, y), likelihood="regression", structure=structure, subset=subset
        )

    def jacobian(inputs, chosen):
        names = [name for name, _ in model.named_parameters() if name in chosen]
        return brute_force(model, inputs, names)[1].flatten(0, -2)

    check(fit, jacobian, x, test, y)


@pytest.mark.parametrize("seed", range(200 if ALL else 6))
def test_jax(jax, seed):
    rng, (apply, params, layers) = np.random.default_rng(seed), generated_jax.generate(seed)
    x, test = rng.standard_normal((2, 5, 4, 3))
    y = rng.standard_normal(jax.eval_shape(apply, params, x).shape)
    subset, reference = ["all", "all", "last_layer"][seed % 3], jax.jit(jax.jacrev(apply))

    def fit(structure):
        laplace = unit_level.fit_jax(
            apply, params, [(x, y)], likelihood="regression", structure=structure, subset=subset
        )
        if structure == "kron" and subset == "all":
            assert layers <= {k for k, kind in laplace.structures.items() if kind == "kron"}
        elif structure == "kron":
            assert laplace.structures == {"head/b": "kron", "head/w": "kron"}
        return laplace

    def jacobian(inputs, chosen):
        found = jax.tree.leaves_with_path(reference(params, inputs))
        return np.hstack(
            [
                np.reshape(leaf, (y.size, -1))
                for path, leaf in found
                if jax.tree_util.keystr(path, simple=True, separator="/") in chosen
            ]
        )

    check(fit, jacobian, x, test, y)
