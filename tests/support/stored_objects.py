"""What users of the release 16ade6e could keep, and numbers that show if it still means the same.

Its pickles name this module's models, so neither the module nor they may be renamed. To store from
a release, install it and run ``python tests/support/stored_objects.py tests/released/NAME``.
"""

import hashlib
import importlib
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import released_objects as first
import saved_objects
import torch
from released_objects import (
    DOUBLE,
    IMAGES,
    LABELS,
    X,
    Y,
    numbers,
    observe_layer,
    observe_posterior,
    observe_prediction,
)
from torch import nn

import bnn_adapters.jax as bnn_jax
import bnn_adapters.torch as bnn
import bnncore
from bnn_adapters.sklearn import BayesianClassifier, BayesianRegressor
from bnncore.likelihoods import Categorical, StudentT

TOKENS = (np.arange(15) ** 2 // 3 % 5).reshape(3, 5)
MASK = np.arange(5) < np.array([[5], [3], [4]])
SENTENCES = {"input_ids": TOKENS, "attention_mask": MASK * 1}
NEXT = np.where(MASK, TOKENS, -100)
SEGMENTS = np.arange(32).reshape(2, 4, 4) ** 2 % 7 % 3
VOLUMES = IMAGES[:, None]
COUNTS = np.arange(12) ** 2 % 5
TABLE = pd.DataFrame(
    {
        "size": np.where(COUNTS == 4, np.nan, X[:, 0]),
        "town": pd.Series(np.array(["Ayr", "Ely"])[COUNTS % 2], dtype=object),
    }
)
NAMES = np.array(["a", "b", "c"])[LABELS]


class Causal(nn.Module):
    """Each position sees the tokens up to it."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 2), nn.Linear(2, 6)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.embed(input_ids).cumsum(1).tanh())


class Recurrent(nn.Module):
    """It has a padding row, a recurrent layer and a tied head."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(5, 2, padding_idx=0), nn.GRU(2, 2, batch_first=True)
        self.head = nn.Linear(2, 5)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0][:, -1])


def filled(model):
    """The model in float64, with weights that depend on no generator."""
    with torch.no_grad():
        for k, p in enumerate(model.double().parameters()):
            p.copy_(((torch.arange(p.numel()) * 5 + 3 * k) % 11 / 8 - 0.625).reshape(p.shape))
    return model


def pixels():
    return filled(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 3, 1)))


def images():
    return filled(nn.Sequential(nn.Conv2d(2, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)))


def perceptron(params, x):
    hidden = jnp.tanh(x @ params["hidden"]["w"] + params["hidden"]["b"]) * params["gain"]
    return hidden @ params["head"]["w"] + params["head"]["b"]


def causal(params, inputs):
    return jnp.tanh(params["embed"][inputs["input_ids"]].cumsum(1)) @ params["head"]


def weights(*shape):
    return jnp.asarray((np.arange(np.prod(shape)) * 5 % 11 / 8 - 0.625).reshape(shape))


def jax_perceptron():
    hidden, head = ({"w": weights(rows, 3), "b": weights(3)} for rows in (2, 3))
    return perceptron, {"hidden": hidden, "gain": 1 + weights(3), "head": head}


def jax_causal():
    return causal, {"embed": weights(6, 2), "head": weights(2, 6)}


class Network:
    """A model, a batch and the options of a fit. The model is the first arguments of `attach`."""

    def __init__(self, adapter, model, inputs, targets, **options):
        self.adapter, self.model, self.inputs, self.targets = adapter, model, inputs, targets
        self.options = {"likelihood": "classification"} | options
        is_dict = isinstance(inputs, dict)
        self.batches = [inputs | {"labels": targets} if is_dict else (inputs, targets)]

    def fit(self):
        return self.adapter.fit_laplace(*self.model(), self.batches, **self.options)

    def used(self):
        laplace = self.fit()
        laplace.predict(self.inputs)
        return laplace

    def observe(self, laplace):
        """Its numbers. Those of more data show that it still reads labels as the fit did."""
        if isinstance(laplace, bnncore.DetachedLaplace):
            laplace = self.adapter.attach(laplace, *self.model())
        found = laplace.predict(self.inputs)
        targets = (torch.tensor if self.adapter is bnn else jnp.asarray)(self.targets)
        seen = [*observe_prediction(found), found.log_prob(targets), laplace.mean]
        if self.options.get("structure") != "ekfac":
            seen.append(laplace.update(self.batches).log_marginal_likelihood())
        return [*seen, laplace.log_marginal_likelihood(), laplace.covariance().diagonal()]


def _torch(model, *batch, **options):
    return Network(bnn, lambda: [filled(model())], *batch, **options)


NETWORKS = {
    "torch_head": _torch(first.plain_model, X, LABELS),
    "torch_all": _torch(first.plain_model, X, LABELS, subset="all", class_weight=[1, 2, 0.5]),
    "torch_regression": _torch(
        first.plain_model, X, np.eye(3)[LABELS], likelihood="regression", structure="ekfac"
    ),
    "torch_causal": _torch(Causal, SENTENCES, NEXT, subset="all"),
    "torch_tagger": _torch(Causal, SENTENCES, np.where(MASK, (TOKENS + 2) % 5, -100)),
    "torch_position": _torch(
        Causal, SENTENCES, LABELS[:3], output_position="last", output_classes=[4, 0, 2]
    ),
    "torch_pixels": _torch(pixels, IMAGES, SEGMENTS, subset="all", class_axis=1),
    "torch_tied": _torch(Recurrent, TOKENS, LABELS[:3], subset="all"),
    "jax_head": Network(bnn_jax, jax_perceptron, X, LABELS),
    "jax_all": Network(bnn_jax, jax_perceptron, X, LABELS, subset="all"),
    "jax_causal": Network(bnn_jax, jax_causal, SENTENCES, NEXT, subset="all"),
}


def linear(likelihood, targets, columns=1, **options):
    """The posterior of a linear model with so many outputs."""
    jacobian, outputs = _linear(columns)
    summary = bnncore.Summary.of(jacobian, outputs, targets, likelihood=likelihood)
    return bnncore.LaplaceApproximation.from_summary(np.ones(2 * columns) / 4, summary, **options)


def _linear(columns):
    jacobian = np.einsum("ni,ab->nabi", X, np.eye(columns)).reshape(12, columns, -1)
    jacobian = jacobian[:, 0] if columns == 1 else jacobian
    return jacobian, jacobian.sum(-1) / 4


def _likelihood(likelihood, targets, columns=1):
    def observe(obj):
        found = obj.predict(*_linear(columns))
        return [*observe_prediction(found), found.log_prob(targets), obj.log_marginal_likelihood()]

    return lambda: linear(likelihood, targets, columns), observe


def _predicted(likelihood, targets, columns=1, **options):
    return (
        lambda: linear(likelihood, targets, columns).predict(*_linear(columns), **options),
        lambda found: [*observe_prediction(found), found.log_prob(targets)],
    )


def continued(structure):
    earlier = first.posterior(structure)
    return bnncore.LaplaceApproximation.from_summary(
        earlier.mean,
        first.summary(structure, "classification", 5),
        prior_precision=0.5 * earlier.precision,
        prior_mean=0.9 * earlier.mean,
    )


def _learnt(name):
    network = NETWORKS[name]

    def build():
        prior = network.adapter.LearntPrior.of(
            network.model()[-1], precision=2.0, noise_variance=0.5
        )
        return prior.update(network.fit())[0]

    def observe(prior):
        return [prior.penalty(network.model()[-1]), prior.noise_variance]

    return build, observe


def _regressor(inputs, targets, **options):
    def observe(model):
        found = model.predict_distribution(inputs)
        return [*model.predict(inputs, return_std=True), found.log_prob(targets)]

    return lambda: BayesianRegressor(**SMALL | options).fit(inputs, targets), observe


def _classifier(inputs, **options):
    def observe(model):
        return [model.predict_proba(inputs), model.predict(inputs) == NAMES]

    return lambda: BayesianClassifier(**SMALL | options).fit(inputs, NAMES), observe


def _plain_r_hat(draws):
    """The split R-hat of the draws' own values, which the release stored as ``chains.r_hat``."""
    halves = np.concatenate(np.split(draws, 2), axis=1)
    between, within = halves.mean(axis=0).var(axis=0, ddof=1), halves.var(axis=0, ddof=1)
    return np.sqrt(1 - 1 / len(halves) + between / within.mean(axis=0))


def _sampler():
    return bnncore.MCLMC(bnncore.NetworkDensity.of(first.network(), X, np.eye(3)[LABELS]))


def _saved(name):
    return (
        lambda: saved_objects.OBJECTS[name](lambda x: x),
        lambda obj: [saved_objects.observe(obj, lambda x: x)],
    )


def _diagonal_step(posterior):
    """The step that the release's at_mode took, from the gradient and curvature in the file."""
    mean, slope = posterior.mean, posterior.summary.gradient
    slope = slope / posterior.summary.likelihood.curvature_scale(mean) - posterior.prior @ mean
    return [mean + slope / posterior.precision.diagonal()]


SMALL = {"hidden_layer_sizes": 3, "n_chains": 2, "n_steps": 40, "n_draws": 4, "random_state": 0}
START = np.cos(np.arange(42.0)).reshape(2, 21)
# Each entry is a function that builds the object, and one that lists arrays which depend on it.
SAVED = {name: _saved(name) for name in saved_objects.OBJECTS} | {
    "factor": first.PICKLES["factor"],
    "precision_prior": (lambda: continued("full"), observe_posterior),
    "kronecker_prior": (lambda: continued("kron"), observe_posterior),
    "at_mode": (lambda: first.posterior("diag").at_mode(), _diagonal_step),
    "poisson": _likelihood("poisson", COUNTS),
    "student_t": _likelihood(StudentT(3.0, 0.5), Y),
    "heteroscedastic": _likelihood("heteroscedastic", Y, 2),
    "probit": _likelihood(Categorical(link="probit"), LABELS, 3),
    "learnt_prior": (
        lambda: bnncore.LearntPrior.of({"w": X}, precision=2.0, noise_variance=0.5),
        lambda prior: [prior.penalty({"w": X}), prior.noise_variance],
    ),
    "torch_learnt_prior": _learnt("torch_all"),
    "jax_learnt_prior": _learnt("jax_all"),
    "sklearn_sampled": _regressor(TABLE, Y),
    "sklearn_student_t": _regressor(X, Y, likelihood="student_t"),
    "sklearn_poisson": _regressor(X, COUNTS, likelihood="poisson"),
    "sklearn_laplace": _regressor(X, Y, method="laplace"),
    "sklearn_pbp": _regressor(X, Y, method="pbp", n_steps=2),
    "sklearn_classifier": _classifier(TABLE),
    "sklearn_laplace_classifier": _classifier(X, method="laplace"),
    "chains": (
        lambda: _sampler().sample(START, 6, rng=0, warm_up=20, check=False),
        lambda chains: [chains.draws, _plain_r_hat(chains.draws)],
    ),
    "chain_state": (lambda: _sampler().init(START, rng=0), lambda state: [state.position]),
    "gaussian_prediction": _predicted("regression", Y),
    "joint_prediction": _predicted("regression", Y, joint=True),
    "class_prediction": _predicted("classification", LABELS, 3),
    "binary_prediction": _predicted("binary", LABELS % 2),
    "count_prediction": _predicted("poisson", COUNTS),
    "mixture_prediction": first.PICKLES["mixture"],
    "torch_token_prediction": (
        lambda: NETWORKS["torch_causal"].fit().predict(SENTENCES),
        lambda found: [found.log_prob(torch.tensor(NEXT)), found.entropy],
    ),
    "torch_pixel_prediction": (
        lambda: NETWORKS["torch_pixels"].fit().predict(IMAGES),
        lambda found: [found.probs, found.log_prob(torch.tensor(SEGMENTS))],
    ),
}
FILES = SAVED | {name: (n.fit, n.observe) for name, n in NETWORKS.items()}
# These have no class that the other pickles lack.
_ONLY_FILES = {"qr_wide", "curvature", "at_mode", "precision_prior", "torch_tagger", "torch_tied"}
PICKLES = {name: entry for name, entry in FILES.items() if name not in _ONLY_FILES} | {
    name: first.PICKLES[name] for name in ("elbo", "numpy_linear", "numpy_noise", "numpy_pbp_net")
}
for name in ("torch_all", "torch_causal", "jax_all", "jax_causal"):
    network = NETWORKS[name]
    PICKLES[f"{name}_used"] = network.used, network.observe
    PICKLES[f"{name}_detached"] = lambda n=network: n.fit().detach(), network.observe
PICKLES |= {
    "jax_linear": (
        lambda: bnn_jax.BayesianLinear(2, 3, rng=0),
        lambda layer: [layer(jnp.asarray(X), noise=weights(12, 3)), layer.kl_divergence()],
    ),
    "jax_convolution": (
        lambda: bnn_jax.BayesianConv2d(2, 2, 1, rng=0),
        lambda layer: [layer(jnp.asarray(IMAGES), noise=jnp.cos(IMAGES)), layer.kl_divergence()],
    ),
    "jax_transposed": (
        lambda: bnn_jax.BayesianConvTranspose2d(2, 2, 1, rng=0),
        lambda layer: [layer(jnp.asarray(IMAGES), noise=jnp.cos(IMAGES)), layer.kl_divergence()],
    ),
    "jax_noise": (bnn_jax.GaussianLikelihood, lambda noise: [noise(weights(12), jnp.asarray(Y))]),
    "jax_pbp_net": (
        lambda: bnn_jax.PBPNet([2, 3, 1], rng=0),
        lambda net: net.forward_moments(jnp.asarray(X)),
    ),
}


def _bayesian(plain, inputs, *subset):
    def observe(model):
        return [bnn.total_kl(model), bnn.set_sampling(model, False)(torch.tensor(inputs))]

    return lambda: bnn.make_bayesian(filled(plain()), *subset), observe


MODULES_WITH_STATE = first.MODULES_WITH_STATE | {
    "convolution_1d": (lambda: bnn.BayesianConv1d(4, 2, 3, **DOUBLE), observe_layer(IMAGES[0])),
    "transposed": (lambda: bnn.BayesianConvTranspose2d(2, 2, 2, **DOUBLE), observe_layer(IMAGES)),
    "convolution_3d": (lambda: bnn.BayesianConv3d(1, 2, 2, **DOUBLE), observe_layer(VOLUMES)),
    "transposed_1d": (
        lambda: bnn.BayesianConvTranspose1d(4, 2, 2, **DOUBLE),
        observe_layer(IMAGES[0]),
    ),
    "transposed_3d": (
        lambda: bnn.BayesianConvTranspose3d(1, 1, 1, **DOUBLE),
        observe_layer(VOLUMES),
    ),
    "bayesian_images": _bayesian(images, IMAGES),
    "bayesian_images_all": _bayesian(images, IMAGES, "all"),
    "bayesian_images_named": _bayesian(images, IMAGES, ["0"]),
    "all_parameters": _bayesian(first.plain_model, X, "all_parameters"),
    "all_parameters_tied": _bayesian(Recurrent, TOKENS, "all_parameters"),
    "all_parameters_after_head": _bayesian(
        lambda: bnn.make_bayesian(first.plain_model(), ["3"]), X, "all_parameters"
    ),
}
# The inputs of the models from `make_bayesian`.
DRAWN = dict.fromkeys(("bayesian_model", "bayesian_head", "all_parameters"), X)
DRAWN |= {"bayesian_images": IMAGES, "all_parameters_tied": TOKENS, "all_parameters_after_head": X}


def load(path):
    """A file, on the backend that its name begins with."""
    backend = path.name.partition("_")[0]
    return bnncore.load(path, backend=backend if backend in ("torch", "jax") else "numpy")


def digests(folder):
    """The lines of ``sha256sum`` for all that is stored in a folder."""
    paths = sorted(p for p in folder.rglob("*") if p.is_file() and p.name != "stored.sha256")
    return [
        f"{hashlib.sha256(p.read_bytes()).hexdigest()}  {p.relative_to(folder).as_posix()}"
        for p in paths
    ]


def _store(folder):
    for part in ("files", "pickles", "modules", "state_dicts"):
        (folder / part).mkdir(parents=True)  # nothing is stored twice from one release
    torch.manual_seed(0)
    expected = {}
    for name, (build, observe) in MODULES_WITH_STATE.items():
        module = build()
        for parameter in module.parameters():  # so that no fresh module has these values
            parameter.data += 0.1 * torch.rand_like(parameter)
        torch.save(module.state_dict(), folder / "state_dicts" / f"{name}.pt")
        torch.save(module, folder / "modules" / f"{name}.pt")
        expected[f"module {name}"] = numbers(observe(module))
    for name, (build, observe) in (FILES | PICKLES).items():
        obj = build()
        if name in PICKLES:
            (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(obj))
        if name in FILES:
            bnncore.save(folder / "files" / f"{name}.safetensors", obj)
        expected[f"pickle {name}"] = numbers(observe(obj))
    np.savez_compressed(folder / "expected.npz", **expected)
    (folder / "stored.sha256").write_text("".join(f"{line}\n" for line in digests(folder)))


if __name__ == "__main__":
    with jax.enable_x64():  # under its own name, which is what the pickles must hold
        importlib.import_module("stored_objects")._store(Path(sys.argv[1]))
