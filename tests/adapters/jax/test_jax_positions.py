"""Tokens and pixels in JAX give what they give in torch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from positions import Language, seeded, sentences

from bnn_adapters import jax as in_jax
from bnn_adapters import torch as in_torch
from bnncore import InvalidValueError, metrics

pytestmark = pytest.mark.usefixtures("jax")  # float64
MODEL = seeded(Language)
TABLE = MODEL.embed.weight.numpy()


def apply(params, inputs):
    def dense(name, x):
        return x @ params[name]["w"].T + params[name]["b"]

    x, length = jnp.asarray(TABLE)[inputs["input_ids"]], inputs["input_ids"].shape[1]
    seen = jnp.tri(length, dtype=bool) & (inputs["attention_mask"][:, None] > 0)
    scores = jnp.where(seen, dense("query", x) @ x.mT, -1e9)
    return dense("head", jnp.tanh(x + jax.nn.softmax(scores) @ dense("value", x)))


@pytest.mark.parametrize(
    "options",
    [{"class_weight": list(range(7))}, {"output_position": "last", "output_classes": [4, 2]}],
)
def test_a_padded_causal_batch(options):
    batch = sentences()
    if "output_position" in options:
        batch["labels"] = torch.tensor([0, 1, 1])
    else:
        options = options | {"shift_labels": True}
    layers = {name: getattr(MODEL, name) for name in ("query", "value", "head")}
    params = {
        name: {"w": own.weight.detach().numpy(), "b": own.bias.detach().numpy()}
        for name, own in layers.items()
    }
    host = {key: x.numpy() for key, x in batch.items()}
    options = options | {"likelihood": "classification", "subset": "all"}
    ours = in_jax.fit_laplace(apply, params, [host], **options)
    theirs = in_torch.fit_laplace(MODEL, [batch], **options)
    evidence = theirs.log_marginal_likelihood()
    np.testing.assert_allclose(ours.log_marginal_likelihood(), evidence, rtol=1e-10)
    found, wanted = ours.predict(host), theirs.predict(batch)
    np.testing.assert_allclose(found.variance, wanted.variance, rtol=1e-9)
    loss = metrics.log_loss(wanted, batch["labels"])
    np.testing.assert_allclose(jax.jit(metrics.log_loss)(found, host["labels"]), loss, rtol=1e-10)
    again = in_jax.attach(ours.detach(), apply, params)
    traced = jax.jit(lambda x: metrics.log_loss(again.predict(x), x["labels"]))(host)
    np.testing.assert_allclose(traced, loss, rtol=1e-10)
    drawn = jax.jit(lambda x: ours.predict(x, weight_samples=2000, rng=0).variance)(host)
    np.testing.assert_allclose(drawn, wanted.variance, rtol=0.15)


def test_a_traced_fit_says_that_it_cannot_decide_on_a_shift():
    def evidence(ids):
        return in_jax.fit_laplace(
            lambda p, x: jnp.asarray(TABLE)[x].cumsum(1) @ p["w"],
            {"w": TABLE.T},
            [(ids, ids)],
            likelihood="classification",
        ).log_marginal_likelihood()

    with pytest.raises(InvalidValueError, match=r"traced fit.*shift_labels=True"):
        jax.eval_shape(evidence, sentences()["input_ids"].numpy())


def test_classes_on_the_first_axis():
    rng = np.random.default_rng(0)
    params, x, labels = (
        {"w": rng.normal(size=(3, 2))},
        rng.normal(size=(2, 2, 5)),
        rng.integers(3, size=(2, 5)),
    )
    first, last = (
        in_jax.fit_laplace(
            lambda p, x, form=form: jnp.einsum(form, p["w"], x),
            params,
            [(x, labels)],
            likelihood="classification",
            class_axis=axis,
        ).predict(x)
        for form, axis in (("ci,nit->nct", 1), ("ci,nit->ntc", -1))
    )
    np.testing.assert_allclose(first.probs, last.probs.mT, rtol=1e-10)
