"""A model that returns a dict, against dense algebra, in torch and JAX."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import linalg, special, stats
from torch import nn

import bnn_adapters.jax
import bnn_adapters.torch
import bnncore
from bnncore import metrics

pytestmark = pytest.mark.usefixtures("jax")  # for float64
RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(30, 4)), RNG.normal(size=(5, 4))
TARGETS = {"kind": RNG.integers(3, size=30), "size": RNG.normal(size=30)}
LIKELIHOOD = {"kind": "classification", "size": "regression"}
GIVEN = {"prior_precision": 2.0, "noise_variance": {"size": 0.3}, "structure": "full"}


class TwoHeads(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.kind, self.size = (
            nn.Linear(4, width),
            nn.Linear(width, 3),
            nn.Linear(width, 1),
        )
        self.double()

    def forward(self, x):
        h = self.body(x).tanh()
        return {"size": self.size(h)[:, 0], "kind": self.kind(h), "features": h}


MODEL = TwoHeads()
PARAMS = [p.detach().numpy() for p in MODEL.parameters()]


def apply(params, x):
    h = jnp.tanh(x @ params[0].T + params[1])
    return {"kind": h @ params[2].T + params[3], "size": h @ params[4][0] + params[5][0]}


def linearized(x, first=0):
    """The outputs (n, 4), and their Jacobian in the parameters from the `first` on."""

    def joined(params):
        out = apply(params, x)
        return jnp.column_stack([out["kind"], out["size"]])

    parts = [own.reshape(len(x), 4, -1) for own in jax.jacrev(joined)(PARAMS)[first:]]
    return np.asarray(joined(PARAMS)), np.concatenate(parts, axis=-1)


def dense_covariance(first=0, seen=(1, 1)):
    outputs, j = linearized(X, first)
    has_kind, has_size = (np.broadcast_to(own, 30) for own in seen)
    middle = [
        linalg.block_diag(a * (np.diag(p) - np.outer(p, p)), b / 0.3)
        for p, a, b in zip(special.softmax(outputs[:, :3], 1), has_kind, has_size, strict=True)
    ]
    return np.linalg.inv(np.einsum("nci,ncd,ndj->ij", j, middle, j) + 2 * np.eye(j.shape[-1]))


def fit(framework, targets=TARGETS, likelihood=LIKELIHOOD, **options):
    parts = slice(17), slice(17, None)
    batches = [(X[k], {name: y[k] for name, y in targets.items()}) for k in parts]
    if framework == "torch":
        return bnn_adapters.torch.fit_laplace(MODEL, batches, likelihood=likelihood, **options)
    return bnn_adapters.jax.fit_laplace(apply, PARAMS, batches, likelihood=likelihood, **options)


both = pytest.mark.parametrize("framework", ["torch", pytest.param("jax", marks=pytest.mark.long)])


@pytest.mark.parametrize(
    ("framework", "subset"), [("torch", "all"), ("torch", "last_layer"), ("jax", "all")]
)
def test_two_heads_equal_dense_algebra(framework, subset):
    first = 0 if subset == "all" else 2
    laplace, covariance = fit(framework, subset=subset, **GIVEN), dense_covariance(first)
    np.testing.assert_allclose(laplace.covariance(), covariance, atol=1e-10)
    (outputs, j), out = linearized(NEW, first), laplace.predict(NEW)
    variance = np.einsum("nci,ij,ncj->nc", j, covariance, j)
    np.testing.assert_allclose(out["kind"].variance, variance[:, :3], 1e-9)
    np.testing.assert_allclose(out["size"].total_variance, variance[:, 3] + 0.3, 1e-9)
    np.testing.assert_allclose(out["size"].mean, outputs[:, 3])
    assert isinstance(out["kind"], bnncore.ClassPrediction)

    outputs, w = linearized(X)[0], np.asarray(laplace.mean)
    logs = special.log_softmax(outputs[:, :3], 1)[range(30), TARGETS["kind"]].sum()
    logs += stats.norm(outputs[:, 3], 0.3**0.5).logpdf(TARGETS["size"]).sum()
    evidence = logs - w @ w + np.linalg.slogdet(2 * covariance)[1] / 2
    assert float(laplace.log_marginal_likelihood()) == pytest.approx(evidence, 1e-10)


@both
def test_a_missing_target_drops_only_its_term(framework):
    seen = RNG.random(30) < 0.6, np.arange(30) % 3 * (np.arange(30) < 17) > 0
    targets = {
        "kind": np.where(seen[0], TARGETS["kind"], -100),
        "size": np.where(seen[1], TARGETS["size"], np.nan),
    }
    laplace = fit(framework, targets, subset="all", **GIVEN)
    np.testing.assert_allclose(laplace.covariance(), dense_covariance(0, seen), atol=1e-10)


@both
def test_it_tunes_saves_and_attaches(framework, tmp_path):
    default, batches = fit(framework), [(X, TARGETS)]
    tuned = default.tune(validation=iter(batches))
    bnncore.save(tmp_path / "file", tuned)
    saved = bnncore.load(tmp_path / "file")
    again = (
        bnn_adapters.torch.attach(saved, MODEL)
        if framework == "torch"
        else bnn_adapters.jax.attach(saved, apply, PARAMS)
    )

    def score(laplace):
        return sum(
            float(own.log_prob(TARGETS[k]).sum())
            for k, own in bnncore.to_backend(laplace.predict(X), "numpy").items()
        )

    assert score(again) == pytest.approx(score(tuned))
    assert score(tuned) > score(default) == pytest.approx(score(again.tune()))
    assert list(tuned.temperature) == ["kind"] and list(tuned.noise_variance) == ["size"]
    assert "kind: classification, temperature" in str(tuned)
    best = tuned.tune(method="evidence")
    assert best.log_marginal_likelihood() >= tuned.log_marginal_likelihood()


def test_the_other_methods_take_named_outputs():
    laplace = pickle.loads(pickle.dumps(fit("torch", subset="all", **GIVEN)))
    precision, v = np.linalg.inv(dense_covariance()), RNG.normal(size=49)
    np.testing.assert_allclose(
        laplace.gauss_newton([(X, TARGETS)], prior=True) @ torch.tensor(v), precision @ v
    )
    twice = laplace.update([(X, TARGETS)]).covariance()
    np.testing.assert_allclose(twice, np.linalg.inv(2 * precision - 2 * np.eye(49)), atol=1e-10)
    draws = laplace.sample_functions(2, rng=0)(NEW)
    assert (draws["kind"].shape, draws["size"].shape) == ((2, 5, 3), (2, 5))
    whole, parts = laplace.predict(NEW), laplace.predict(iter([NEW[:2], NEW[2:]]))
    np.testing.assert_allclose(parts["kind"].probs, whole["kind"].probs)
    drawn = laplace.predict(
        NEW, samples=50, weight_samples=4000, rng=0, noise_variance={"size": 2.0}
    )
    np.testing.assert_allclose(drawn["size"].total_variance - 2, whole["size"].variance, 0.1)
    assert laplace.tune(leave_one_out=[(X, TARGETS)]).temperature["kind"] > 0
    assert bnncore.convert(laplace, dtype="float64").predict(NEW, joint=True)[
        "size"
    ].covariance.shape == (5, 5)


@pytest.mark.parametrize("structure", ["kron", "ekfac", "diag", "lowrank", "kernel", "qr"])
def test_every_structure_has_about_the_exact_diagonal(structure):
    options = GIVEN | {"structure": structure, "subset": "all"}
    wanted = np.diag(np.linalg.inv(dense_covariance()))
    np.testing.assert_allclose(
        fit("torch", **options).precision.diagonal(),
        wanted,
        0.6 if structure in ("kron", "ekfac") else 1e-6,
    )


def test_binary_labels_and_counts_beside_each_other():
    labels = np.where(RNG.random((30, 3)) < 0.3, -100, RNG.integers(2, size=(30, 3)))
    targets, heads = (
        {"kind": labels, "size": RNG.poisson(2, 30)},
        {"kind": "binary", "size": "poisson"},
    )
    laplace = fit("torch", targets, heads, subset="all", structure="full", prior_precision=1.0)
    outputs, j = linearized(X)
    p = special.expit(outputs[:, :3])
    middle = np.column_stack([p * (1 - p) * (labels >= 0), np.exp(outputs[:, 3])])
    wanted = np.linalg.inv(np.einsum("nci,nc,ncj->ij", j, middle, j) + np.eye(49))
    np.testing.assert_allclose(laplace.covariance(), wanted, atol=1e-10)
    assert fit("torch", targets, heads).predict(NEW)["size"].interval()[0].shape == (5,)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_each_head_gets_its_own_level(subset):
    generator, model = torch.Generator().manual_seed(1), TwoHeads(64)
    x, noise = torch.randn(2, 2300, 4, generator=generator).double()
    y = {
        "kind": (x[:, :3] + 0.6 * noise[:, :3]).argmax(1),
        "size": x[:, 0].sin() + 0.2 * noise[:, 3],
    }
    train, test = (
        {k: own[rows] for k, own in y.items()} for rows in (slice(300), slice(300, None))
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(500):
        out = model(x[:300])
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(out["kind"], train["kind"])
        (loss + 10 * (out["size"] - train["size"]).square().mean()).backward()
        optimizer.step()
    laplace = bnn_adapters.torch.fit_laplace(
        model, [(x[:300], train)], likelihood=LIKELIHOOD, subset=subset
    )
    out = laplace.predict(x[300:])
    plain = metrics.log_loss(out["kind"].mean.softmax(1), test["kind"])
    assert 0.88 < metrics.interval_coverage(out["size"], test["size"]) < 0.99
    best = min(
        metrics.log_loss((out["kind"].mean / t).softmax(1), test["kind"])
        for t in np.arange(1, 4, 0.1)
    )
    assert metrics.log_loss(out["kind"], test["kind"]) < (plain + best) / 2 < plain


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"targets": {"kind": TARGETS["kind"], "mass": TARGETS["size"]}},
            r"keys \['kind', 'size'\], not \['kind', 'mass'\]",
        ),
        ({"targets": TARGETS | {"kind": TARGETS["kind"] + 1}}, "output 'kind'"),
        ({"likelihood": {"kind": "classification", "mass": "regression"}}, "it returns the keys"),
        ({"likelihood": "regression"}, "dict of likelihoods"),
        ({"noise_variance": {"mass": 1.0}}, r"noise_variance has \['mass'\]"),
        ({"noise_variance": {"kind": 2.0}}, 'noise_variance is for "regression"'),
        ({"class_axis": 1}, "take only ignore_index"),
    ],
)
@both
def test_mistakes_are_named(framework, change, words):
    with pytest.raises(bnncore.BnnError, match=words):
        fit(framework, **change)
