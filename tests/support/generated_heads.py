"""A seeded generator of heads and batches, each of which knows its right answer.

A head is written once for torch and JAX. The answer always comes from the torch model, without any
stopped gradient, and so does not depend on the framework that is fitted.
"""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from at_defaults import fit, fit_jax, parameters_of
from language_models import CAUSAL, KINDS, following, head_of, hugging_face, tokens
from torch import nn
from torch.nn.utils import parametrizations
from torch_models import Custom


@dataclass
class Case:
    description: str
    fit: Callable  # gives the posterior at the defaults
    model: nn.Module  # the function that is fitted, with right gradients
    names: list[str]  # the parameters of its last layers
    likelihood: str
    train: object
    targets: torch.Tensor  # aligned with the outputs
    weights: torch.Tensor  # they broadcast to the outputs
    new: object
    exact: bool  # whether the default curvature is the exact one
    refusals: list[str]  # if there are any, an error that has one of these words is right too
    as_given: Callable = lambda inputs: inputs  # puts inputs in the form that the posterior takes


# `h` is ``(rows, 4, width)``. `m.stop` marks where a case may stop the gradient, and `m.xp` is
# torch or jax.numpy. "shared" heads are always exact. A Kronecker block of a head that is used once
# for each output is exact if all rows have one Hessian, as in a regression.
HEADS = {
    "plain": ("once", "a", lambda m, h: m.stop(m.a(h[:, 0]))),
    "scaled": ("once", "a", lambda m, h: m.stop(m.a(h[:, 0])) / 2),
    "pooled first": ("once", "a", lambda m, h: m.stop(m.a(h.mean(1)))),
    "each position": ("once", "a", lambda m, h: m.stop(m.a(h))),
    "joined": (
        "once",
        "ab",
        lambda m, h: m.xp.concatenate([m.stop(m.a(h[:, 0])), m.b(h[:, 1])], 1),
    ),
    "stacked": ("once", "ab", lambda m, h: m.xp.stack([m.a(h[:, 0]), m.stop(m.b(h[:, 1]))], 1)),
    "reference": (
        "once",
        "a",
        lambda m, h: m.xp.concatenate([m.xp.zeros_like(h[:, 0, :1]), m.stop(m.a(h[:, 0]))], 1),
    ),
    "routed": (
        "routed",
        "ab",
        lambda m, h: m.xp.where(m.side, m.a(h[:, 0]), m.stop(m.b(h[:, 0]))),
    ),
    "summed": ("shared", "ab", lambda m, h: m.a(h[:, 0]) + m.stop(m.b(h[:, 1]))),
    "pair": ("shared", "a", lambda m, h: m.a(h[:, 0]) - m.stop(m.a(h[:, 1]))),
    "two views": ("shared", "a", lambda m, h: (m.a(h[:, 0]) + m.stop(m.a(-h[:, 0]))) / 2),
    "mean": ("shared", "a", lambda m, h: m.stop(m.a(h)).mean(1)),
    "maximum": ("shared", "a", lambda m, h: m.xp.amax(m.stop(m.a(h)), 1)),
    "centred": ("shared", "a", lambda m, h: m.a(h[:, 0]) - m.stop(m.a(h).mean(1))),
}
FORMS = ["tuple", "list", "weights", "dict", "dict with counts", "row numbers", "two keys"]
KEYS = ["labels", "label", "targets", "target", "y"]


def _same(x):
    return x


def _forward(head, xp, layers, x, stop=_same, cut=_same):
    trunk, a, b = layers
    parts = SimpleNamespace(xp=xp, a=a, b=b, stop=stop, side=x[:, 3, :1] > x[:, 2, :1])
    return head(parts, cut(xp.tanh(trunk(x))))


def _stops(kind, detach):
    """What is done after a head, and after the trunk, where it does no harm."""
    return {
        "none": {},
        "trunk": {"cut": detach},
        "head": {"stop": detach},
        "half": {"stop": lambda z: (z + detach(z)) / 2},
        "reversed": {"stop": lambda z: 2 * detach(z) - z},
    }[kind]


def _batch(form, key, x, y, weights, numbers):
    return {
        "tuple": (x, y),
        "list": [x, y],
        "weights": (x, y, weights),
        "dict": {"x": x, key: y},
        "dict with counts": {"x": x, key: y, "sample_weight": weights.long()},
        "row numbers": (x, y, numbers),
        "two keys": {"x": x, "label": y.flip(0), "target": y},
    }[form]


def _targets(likelihood, outputs):
    if likelihood == "classification":
        return torch.distributions.Categorical(logits=outputs).sample()
    if likelihood == "binary":
        return outputs.sigmoid().bernoulli()
    return outputs + torch.randn_like(outputs)


def _fit_in_torch(head, model, stop, data, likelihood):
    def forward(m, x):
        return _forward(head, torch, (m.trunk, m.a, m.b), x, **_stops(stop, torch.detach))

    return fit(Custom(forward, **dict(model.named_children())), data, likelihood)


def _fit_in_jax(head, model, stop, data, likelihood):
    import jax

    def dense(layer, h):
        return h @ layer["weight"].T + layer.get("bias", 0)

    def apply(p, x):
        x = x["x"] if isinstance(x, dict) else x
        layers = [functools.partial(dense, p[name]) for name in ("trunk", "a", "b")]
        return _forward(head, jax.numpy, layers, x, **_stops(stop, jax.lax.stop_gradient))

    params = {name: dict(layer.named_parameters()) for name, layer in model.named_children()}
    params, data = jax.tree.map(lambda x: jax.numpy.asarray(x.detach()), (params, list(data)))
    return fit_jax(apply, params, data, likelihood)


def head_case(seed, in_jax=False):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    name, form = rng.choice(list(HEADS)), rng.choice(FORMS[:5] * 2 + FORMS[5:])
    use, layers, head = HEADS[name]
    likelihood = rng.choice(["regression", "regression", "classification", "binary"])
    stop = rng.choice(["none"] * 7 + ["trunk"] * 2 + ["head", "half", "reversed"])
    width, bias = rng.randint(3, 6), rng.random() < 0.7
    outputs = rng.randint(2 if likelihood == "classification" else 1, 4)
    model = Custom(
        lambda m, x: _forward(head, torch, (m.trunk, m.a, m.b), x),
        trunk=nn.Linear(3, width),
        a=nn.Linear(width, outputs, bias),
        b=nn.Linear(width, outputs, bias),
    ).double()
    if not in_jax and layers == "a" and name != "each position" and rng.random() < 0.2:
        parametrizations.weight_norm(model.a)
        name, use = f"{name} under weight_norm", "shared"

    # The positions of a training row are alike, as the two sides of a pair tend to be.
    x = (torch.randn(48, 1, 3) + 0.3 * torch.randn(48, 4, 3)).double()
    values = model(x).detach()
    y, weights = _targets(likelihood, values), torch.ones(48).double()
    if form in ("weights", "dict with counts"):
        weights = torch.randint(4, (48,)).double()
    size, key = rng.choice([48] if in_jax else [7, 16, 48]), rng.choice(KEYS)
    columns = (column.split(size) for column in (x, y, weights, torch.arange(48)))
    data = [_batch(form, key, *batch) for batch in zip(*columns, strict=True)]

    two_axes = likelihood == "classification" and values.shape[-1] in values.shape[1:-1]
    doubts = {
        "gradient": stop not in ("none", "trunk"),
        "sample_weight": form == "row numbers",
        "target": form == "two keys",
        "class_axis": two_axes,
    }
    fitter = _fit_in_jax if in_jax else _fit_in_torch
    return Case(
        description=f"{name}, {likelihood}, {form}, stop: {stop}" + ", JAX" * in_jax,
        fit=functools.partial(fitter, head, model, stop, data, likelihood),
        model=model,
        names=parameters_of(model, *layers),
        likelihood=likelihood,
        train=x,
        targets=y,
        weights=weights.view(-1, *[1] * (values.ndim - 1)),
        new=1.5 * torch.randn(6, 4, 3).double(),
        exact=use == "shared" or (use == "once" and likelihood == "regression"),
        refusals=[word for word, doubtful in doubts.items() if doubtful],
        as_given=torch.Tensor.numpy if in_jax else _same,
    )


def language_case(seed):
    rng = random.Random(seed)
    kind = rng.choice([*KINDS, *CAUSAL])
    forms = ["dict", "padded", "ignored prompt", "embeddings", "tuple"]
    form = rng.choice(forms + ["own shift_labels", "next tokens"] * (kind in CAUSAL))
    model, length = hugging_face(kind, seed), rng.randint(3, 5)
    ids, others = tokens(6, length, seed), tokens(6, length, seed + 1)
    changed = rng.choice([0, 0.1, 1])
    labels, inputs = ids.where(torch.rand(ids.shape) >= changed, others), {"input_ids": ids}
    if form == "padded":
        mask = torch.arange(length) < torch.randint(2, length + 1, (6, 1))
        inputs = {"input_ids": ids * mask, "attention_mask": mask.long()}
        labels = labels.where(mask, -100)
    elif form == "ignored prompt":
        labels[:, :2] = -100
    elif form == "embeddings":
        inputs = {"inputs_embeds": model.get_input_embeddings()(ids).detach()}

    batch, aligned = inputs | {"labels": labels}, following(labels) if kind in CAUSAL else labels
    if form == "own shift_labels":
        aligned = batch["shift_labels"] = others
    elif form == "next tokens":
        aligned = batch["labels"] = following(ids)
    size = rng.choice([2, 6])
    data = [{key: x[row : row + size] for key, x in batch.items()} for row in range(0, 6, size)]
    if form == "tuple":
        data = [(part["input_ids"], part["labels"]) for part in data]

    head = set(head_of(model).parameters())
    new = tokens(1, length, seed + 2)
    return Case(
        description=f"{kind}, {form}, share of changed labels: {changed}",
        fit=functools.partial(fit, model, data, "classification"),
        model=model,
        names=[name for name, parameter in model.named_parameters() if parameter in head],
        likelihood="classification",
        train=inputs | {"labels": labels},
        targets=aligned,
        weights=(aligned != -100)[..., None].double(),
        new={"input_ids": new, "labels": new.flip(1)},
        exact=False,
        refusals=["shift_labels"] * (form == "next tokens"),
    )


def generate(seed):
    """Of ten cases, three are language models and one is in JAX."""
    if seed % 10 in (2, 5, 8):
        return language_case(seed)
    return head_case(seed, in_jax=seed % 10 == 9)
