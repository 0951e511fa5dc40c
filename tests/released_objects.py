"""What users of a release could keep, and numbers that show whether it still means the same.

The objects are built and observed with names that are public in version 0.1.0. To freeze a release,
run this with that release installed:
``python tests/released_objects.py CHECKOUT tests/released/VERSION``.
"""

import copy
import hashlib
import importlib
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from signatures import public_names
from torch import nn

import bnn_adapters.numpy as portable
import bnn_adapters.torch as bnn
import bnncore

MODULES = ["bnncore", "bnncore.backend", "bnncore.metrics", "bnn_conformance"]
MODULES += [f"bnn_adapters.{name}" for name in ("numpy", "cupy", "torch", "jax", "dask")]
OPERATORS = {"__add__", "__call__", "__getitem__", "__iter__", "__len__"}
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.M | re.S)

GRID = np.arange(1.0, 25).reshape(12, 2)
X, LABELS = np.sin(GRID**2), np.arange(12) % 3
Y = np.cos(3 * X[:, 0]) + X[:, 1]
IMAGES = np.cos(np.arange(64.0) ** 2).reshape(2, 2, 4, 4)


def network():
    layers = np.cos(GRID[:3, [0, 1, 0]] * [1, 2, 3]), np.sin(GRID[:6].reshape(3, 4))
    return bnncore.MLP(layers, "tanh")


def summary(structure, likelihood="classification", rows=12):
    outputs, jacobian = network().linearize(X[:rows])
    targets = LABELS[:rows] if likelihood == "classification" else np.eye(3)[LABELS[:rows]]
    return bnncore.Summary.of(
        jacobian, outputs, targets, likelihood=likelihood, structure=structure, rank=4
    )


def posterior(*arguments):
    return bnncore.LaplaceApproximation.from_summary(
        network().weights, summary(*arguments), prior_precision=0.5
    )


def plain_model():
    return nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 3)).double()


def network_posterior(subset, dtype=torch.float64):
    model = plain_model().to(dtype)
    return bnn.fit_laplace(model, [(X, LABELS)], likelihood="classification", subset=subset)


def stale_network_posterior():
    model = plain_model()
    laplace = bnn.fit_laplace(model, [(X, LABELS)], likelihood="classification")
    model[0].bias.data += 1
    return laplace


def _prediction(found):
    numbers = [found.mean, found.variance, found.total_variance]
    return [*numbers, found.probs] if isinstance(found, bnncore.ClassPrediction) else numbers


def _posterior(obj):
    outputs, jacobian = network().linearize(X)
    later = obj.with_prior(3.0).log_marginal_likelihood()
    return [*_prediction(obj.predict(jacobian, outputs)), obj.covariance(), later]


def _summary(obj):
    outputs, jacobian = network().linearize(X[:2])
    merged = obj.add(jacobian, outputs, LABELS[:2])
    return _posterior(bnncore.LaplaceApproximation.from_summary(network().weights, merged))


def _estimator(obj):
    found = obj.predict(X)
    return [*_prediction(found), found.log_prob(Y)]


def _network_posterior(obj):
    return [*_prediction(obj.predict(X)), obj.mean, obj.log_marginal_likelihood()]


def _layer(x):
    def observe(layer):
        mean = bnn.set_sampling(copy.deepcopy(layer), False)(torch.tensor(x))
        return [mean, layer(torch.tensor(x), noise=mean.cos()), layer.kl_divergence()]

    return observe


def _model(model):
    return [bnn.total_kl(model), bnn.set_sampling(model, False)(torch.tensor(X))]


DOUBLE = {"dtype": torch.float64}
# Each entry is a function that builds the object, and one that lists arrays which depend on it.
MODULES_WITH_STATE = {
    "linear": (lambda: bnn.BayesianLinear(2, 3, 0.5, **DOUBLE), _layer(X)),
    "linear_without_bias": (lambda: bnn.BayesianLinear(2, 3, bias=False, **DOUBLE), _layer(X)),
    "convolution": (lambda: bnn.BayesianConv2d(2, 2, 3, 2, 1, groups=2, **DOUBLE), _layer(IMAGES)),
    "noise": (
        lambda: bnn.GaussianLikelihood(full=True, **DOUBLE),
        lambda noise: [noise(torch.tensor(X[:, 0]), torch.tensor(Y))],
    ),
    "prob_linear": (lambda: bnn.ProbLinear(2, 3), lambda layer: [layer.m, layer.v]),
    "pbp_net": (lambda: bnn.PBPNet([2, 3, 1]), lambda net: net.forward_moments(X)),
    "bayesian_model": (lambda: bnn.make_bayesian(plain_model()), _model),
    "bayesian_head": (lambda: bnn.make_bayesian(plain_model(), ["3"]), _model),
}
PICKLES = {
    "full": (lambda: posterior("full", "regression"), _posterior),
    "rows": (lambda: posterior("full", "classification", 2), _posterior),
    "qr": (lambda: posterior("qr", "binary"), _posterior),
    "diag": (lambda: posterior("diag"), _posterior),
    "kron": (lambda: posterior("kron"), _posterior),
    "lowrank": (lambda: posterior("lowrank"), _posterior),
    "summary": (lambda: summary("kron"), _summary),
    "mlp": (network, lambda mlp: [mlp(X)]),
    "factor": (lambda: bnncore.CholeskyFactor.of(X.T @ X), lambda factor: [factor.inverse()]),
    "pbp": (lambda: bnncore.ProbabilisticBackpropagation([2, 3, 1]).fit(X, Y, 2), _estimator),
    "regressor": (lambda: bnncore.LaplaceRegressor(3, members=2, steps=11).fit(X, Y), _estimator),
    "mixture": (
        lambda: bnncore.LaplaceRegressor(3, members=2, steps=3).fit(X, Y).predict(X),
        lambda found: [found.log_prob(Y), *found.interval(0.9)],
    ),
    "classes": (lambda: posterior("diag").predict(*network().linearize(X)[::-1]), _prediction),
    "elbo": (lambda: bnncore.negative_elbo(Y[0], Y[1] ** 2, batch_size=2, dataset_size=8), list),
    "numpy_linear": (
        lambda: portable.BayesianLinear(2, 3, rng=0),
        lambda layer: [layer(X, noise=np.cos(GRID[:, [0, 1, 0]])), layer.kl_divergence()],
    ),
    "numpy_noise": (portable.GaussianLikelihood, lambda noise: [noise.forward(X[:, 0], Y)]),
    "numpy_pbp_net": (
        lambda: portable.PBPNet([2, 3, 1], rng=0),
        lambda net: net.forward_moments(X),
    ),
    "network": (lambda: network_posterior("all"), _network_posterior),
    "network_head": (lambda: network_posterior("last_layer"), _network_posterior),
    "network_bfloat16": (
        lambda: network_posterior("last_layer", torch.bfloat16),
        lambda laplace: [laplace.mean, laplace.predict(X).probs.shape],  # its rounding may differ
    ),
    "detached": (
        lambda: network_posterior("last_layer").detach(),
        lambda saved: [saved.posterior.covariance()],
    ),
}
# Observers for the files in tests/saved/version-1, whose network is `network`.
FILES = dict.fromkeys(("full", "rows", "qr", "qr_wide", "diag", "kron", "lowrank"), _posterior)
FILES |= {"summary": _summary, "mlp": PICKLES["mlp"][1], "pbp": _estimator, "regressor": _estimator}


def numbers(arrays):
    arrays = [x.detach() if isinstance(x, torch.Tensor) else x for x in arrays]
    return np.concatenate([np.ravel(x) for x in arrays])


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def _classes():
    """The bases of the errors and the operators of the classes, which signatures do not show."""
    found = {}
    for name, cls in public_objects():
        if isinstance(cls, type) and cls.__module__.startswith("bnn"):
            bases = cls.__mro__[1:] if issubclass(cls, Exception) else ()
            own = sorted(OPERATORS & set(dir(cls)))
            if bases or own:
                found[name] = {"bases": [base.__name__ for base in bases], "operators": own}
    return found


def _globals():
    """How a pickle names each public class and function, and each record."""
    from bnncore.backend.records import RECORDS

    objects = [*(obj for _, obj in public_objects()), *RECORDS]
    named = [obj for obj in objects if callable(obj) and hasattr(obj, "__qualname__")]
    return sorted({f"{x.__module__} {x.__qualname__}" for x in named if x.__module__[:3] == "bnn"})


def _freeze_text(checkout, folder):
    for page in (checkout / "README.md", *checkout.glob("docs/*.md")):
        blocks = [f"```{kind}\n{code}```\n" for kind, code in BLOCK.findall(page.read_text())]
        if blocks:
            (folder / "manual" / f"{page.name}.txt").write_text("\n".join(blocks))
        for script in re.findall(r"examples/(\w+\.py)", "".join(blocks)):
            shutil.copy(checkout / "examples" / script, folder / "examples" / f"{script}.txt")
    # Array is only for annotations, and its signature is that of Python's own typing classes.
    names = [re.sub(r"\.Array\(.*", ".Array", line) for line in public_names(MODULES)]
    digests = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}"
        for path in sorted(checkout.glob("tests/saved/version-1/*"))
    ]
    lists = {"public_names.txt": names, "globals.txt": _globals(), "version-1.sha256": digests}
    for name, lines in lists.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    (folder / "classes.json").write_text(json.dumps(_classes(), indent=1) + "\n")


def _freeze_objects(checkout, folder):
    torch.manual_seed(0)
    expected = {}
    for name, (build, observe) in MODULES_WITH_STATE.items():
        module = build()
        for parameter in module.parameters():  # so that no fresh module has these values
            parameter.data += 0.1 * torch.rand_like(parameter)
        torch.save(module.state_dict(), folder / "state_dicts" / f"{name}.pt")
        torch.save(module, folder / "modules" / f"{name}.pt")
        expected[f"module {name}"] = numbers(observe(module))
    for name, (build, observe) in PICKLES.items():
        obj = build()
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(obj))
        expected[f"pickle {name}"] = numbers(observe(obj))
    (folder / "pickles" / "stale.pickle").write_bytes(pickle.dumps(stale_network_posterior()))
    for name, observe in FILES.items():
        saved = bnncore.load(checkout / "tests/saved/version-1" / f"{name}.safetensors")
        expected[f"file {name}"] = numbers(observe(saved))
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    checkout, folder = map(Path, sys.argv[1:])
    for part in ("manual", "examples", "state_dicts", "modules", "pickles"):
        (folder / part).mkdir(parents=True)  # a release is never frozen twice
    _freeze_text(checkout, folder)
    _freeze_objects(checkout, folder)
