"""Whole jobs on a real GPU, each held to the same job on the CPU. benchmarks/gpu.py runs them."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
from language_models import KINDS, hugging_face, tokens
from torch import nn
from torch_models import MODELS, Custom, batches, make, targets_for

import bnncore
from bnn_adapters import torch as bnn
from bnncore import LaplaceApproximation, LayerJacobian, Summary, metrics
from bnncore.backend import backend_of, get_backend

GPU = "cuda"
LABELS = ["cupy@cuda:0", "torch@cuda", "jax@gpu"]
STRUCTURES = ["full", "qr", "diag", "kron", "ekfac", "lowrank", "kernel"]
pytestmark = pytest.mark.skipif(
    "BNNCORE_NEEDS_GPU" not in os.environ, reason="not run: set BNNCORE_NEEDS_GPU on a GPU machine"
)


def assert_same(found, wanted, like, tolerance=1e-7):
    """Each result is on the device of `like`, and has the CPU's values."""
    ops = backend_of(like)
    for index, (own, other) in enumerate(zip(found, wanted, strict=True)):
        assert ops.device(own) == ops.device(like), index
        other = backend_of(other).to_host(other)
        atol = tolerance * np.abs(other).max()
        np.testing.assert_allclose(ops.to_host(own), other, rtol=0, atol=atol, err_msg=str(index))


@pytest.fixture(params=LABELS)
def put(request):
    """A function that copies a NumPy array to one library's GPU."""
    name, _, device = request.param.partition("@")
    if name == "jax":
        request.getfixturevalue("jax")
    ops = get_backend(name)
    return lambda x: ops.from_host(x, getattr(ops.xp, x.dtype.name), ops.find_device(device))


def compare_arrays(job, put, tolerance=1e-7):
    assert_same(job(put), job(np.asarray), put(np.ones(1)), tolerance)


def compare_tensors(job, tolerance=1e-7):
    assert_same(job(GPU), job("cpu"), torch.ones(1, device=GPU), tolerance)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_layers_of_arrays(put, structure, tmp_path):
    def job(put):
        a, g, h, logits = map(put, (normal(40, 4), normal(40, 3, 2), normal(40, 2), normal(40, 3)))
        labels = put(np.arange(40) % 3)
        layers = {"hidden": LayerJacobian(a, g), "head": LayerJacobian(h)}
        weights = {"hidden": put(normal(2, 4)), "head": put(normal(3, 2))}
        options = {"likelihood": "classification", "structure": structure}
        fit = LaplaceApproximation.from_summary(
            weights, Summary.of(layers, logits, labels, **options)
        ).tune()
        bnncore.save(tmp_path / "file", fit)
        ops = backend_of(a)
        loaded = bnncore.load(tmp_path / "file", backend=ops.name, device=ops.device(a))
        classes = pickle.loads(pickle.dumps(loaded)).predict(layers, logits)
        assert fit.tune(validation=[(layers, logits, labels)]).sample(2, rng=0).shape == (2, 14)
        scores = metrics.log_loss(classes, labels), metrics.calibration_error(classes, labels)
        return classes.probs, classes.variance, fit.log_marginal_likelihood(), *scores

    compare_arrays(job, put, 1e-5)


COUNTS = np.round(np.exp(normal(30)))
TARGETS = {
    "regression": (1, normal(30)),
    "poisson": (1, COUNTS),
    "student_t": (1, normal(30)),
    "heteroscedastic": (2, normal(30)),
    "negative_binomial": (2, COUNTS),
    "gamma": (2, COUNTS + 0.5),
    "two_part": (3, COUNTS),
    "bounded": (2, normal(30).clip(0, 1)),
}


@pytest.mark.parametrize("likelihood", TARGETS)
def test_predictions_of_targets(put, likelihood):
    def job(put):
        size, y = TARGETS[likelihood]
        shape = (30, size) if size > 1 else (30,)
        j, f, y = put(normal(*shape, 4)), put(0.3 * normal(*shape, seed=1)), put(y)
        summary = Summary.of(j, f, y, likelihood=likelihood)
        one = LaplaceApproximation.from_summary(put(normal(4)), summary).predict(j, f)
        assert one.sample_targets(2, rng=0).shape == (2, 30)
        return *one.interval(0.9), one.log_prob(y), one.crps(y), one.total_variance

    compare_arrays(job, put, 1e-6)


def test_updates_and_stacks(put):
    def job(put):
        x, y = put(normal(5, 20, 3)), put(normal(5, 20))
        arms = LaplaceApproximation.fit(put(np.zeros((5, 3))), x, y).at_mode()
        one = arms[1].update(x[0, 0], y[0, 0]).at_mode().tune()
        return arms.mean, arms.log_marginal_likelihood(), one.mean, one.covariance()

    compare_arrays(job, put, 1e-6)


def test_the_sampler(put):
    deviations = put(np.array([0.1, 1.0, 10.0]))

    def density(x):
        return -0.5 * ((x / deviations) ** 2).sum(1), -x / deviations**2

    chains = bnncore.MCLMC(density).sample(put(np.zeros((64, 3))), 200, rng=0, warm_up=300)
    spread = backend_of(deviations).xp.std(chains.draws, axis=(0, 1)) / deviations
    assert_same([spread], [np.ones(3)], deviations, 0.1)


@pytest.mark.parametrize("kind", ["laplace", "pbp"])
def test_the_regressors(put, kind):
    x = normal(300, 2)
    y = np.abs(x[:, 0]) + 0.1 * normal(300)
    model = {
        "laplace": bnncore.LaplaceRegressor(hidden=(6,), members=1, steps=20),
        "pbp": bnncore.ProbabilisticBackpropagation([2, 20, 1]),
    }[kind]
    prediction = model.fit(put(x[:250]), put(y[:250])).predict(put(x[250:]))
    assert_same([prediction.mean], [y[250:]], put(x), 0.25)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("kind", ["BayesianRegressor", "BayesianClassifier"])
def test_the_estimators(label, kind):
    from bnn_adapters import sklearn

    x, (backend, device) = normal(300, 3), label.split("@")
    y = x[:, 0] > 0 if kind == "BayesianClassifier" else x[:, 0] + 0.1 * normal(300)
    model = getattr(sklearn, kind)(backend=backend, device=device, random_state=0)
    assert model.fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.9


def fitted(device, model, x, y, **options):
    """The batches stay on the CPU, as a loader's do."""
    return bnn.fit_laplace(copy.deepcopy(model).to(device), batches(4, x, y), **options)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("structure", ["full", "diag", "kron"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_torch_models(name, structure, dtype):
    model, x = make(name)
    model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
    shape = getattr(result := model.eval()(x), "logits", result)
    y = targets_for("classification", shape)
    options = {"likelihood": "classification", "subset": "all", "prior_precision": 1.0}

    def job(device):
        fit = fitted(device, model, x, y, structure=structure, **options)
        assert fit.sample_functions(2, rng=0)(x.to(device)).shape == (2, *shape.shape)
        return fit.predict(x).variance, fit.predict(x.to(device)).probs

    compare_tensors(job, 1e-7 if dtype == torch.float64 else 2e-4)


@pytest.mark.parametrize("structure", [None, *STRUCTURES])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("likelihood", ["regression", "classification", "binary"])
def test_what_a_fit_chooses(structure, subset, likelihood):
    model, x = make("mlp", 40)
    y = targets_for(likelihood, model(x))

    def job(device):
        fit = fitted(device, model, x, y, likelihood=likelihood, subset=subset, structure=structure)
        fits = fit, fit.tune(validation=[(x, y)]), fit.with_prior(2.0)
        product = fit.gauss_newton(batches(8, x, y)) @ fit.mean
        return *(own.predict(x).variance for own in fits), product

    compare_tensors(job, 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_language_models(kind):
    model, ids = hugging_face(kind), tokens()
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": tokens(seed=1)}

    def job(device):
        options = {"likelihood": "classification", "subset": "all", "prior_precision": 1.0}
        fit = bnn.fit_laplace(copy.deepcopy(model).to(device), [batch], **options)
        assert fit.predict(batch, weight_samples=2, rng=0).variance.isfinite().all()
        return [fit.predict(batch).variance]

    compare_tensors(job, 1e-4)


@pytest.mark.parametrize("name", ["conv2d", "attention", "recurrent"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(name, dtype):
    model, x = make(name, 16)
    options = {"likelihood": "classification", "subset": "all", "prior_precision": 1.0}
    y = torch.arange(16) % 3
    wanted = fitted("cpu", model, x, y, **options).predict(x).variance
    found = fitted(GPU, model.to(dtype), x.to(dtype), y, **options).predict(x.to(dtype)).variance
    assert_same([found], [wanted], torch.ones(1, device=GPU), 0.1)


@pytest.mark.parametrize("name", ["mlp", "conv2d", "attention", "recurrent"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_posterior_moves_between_devices(name, dtype, tmp_path):
    model, x = make(name, 16)
    model, x = model.to(dtype), x.to(dtype)
    fit = bnn.fit_laplace(model, [(x, torch.arange(16) % 3)], likelihood="classification")
    wanted = fit.predict(x).probs
    bnncore.save(tmp_path / "file", fit)
    served = bnn.to_module(fit).to(GPU)
    moved = bnncore.convert((model.to(GPU), fit)[1], device=GPU)
    loaded = bnn.attach(bnncore.load(tmp_path / "file"), model)
    found = moved.predict(x).probs, loaded.predict(x).probs, served(x.to(GPU))[2]
    assert_same(found, [wanted] * 3, x.to(GPU), 1e-3)
    bnncore.save(tmp_path / "file", moved)
    back = bnn.attach(bnncore.load(tmp_path / "file"), model.cpu())
    assert_same([back.predict(x).probs], [wanted], x, 1e-4)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_serving(subset):
    model, x = make("mlp", 16)
    model, x = model.float().to(GPU), x.float().to(GPU)
    y = torch.arange(16) % 3
    fit = bnn.fit_laplace(model, [(x, y)], likelihood="classification", subset=subset)
    served = bnn.to_module(fit)
    program = torch.export.export(served, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    found = [own(x[:5])[2] for own in (program.module(), torch.compile(served, fullgraph=True))]
    assert_same(found, [fit.predict(x[:5]).probs] * 2, x, 1e-5)


def test_several_outputs_and_a_log_density():
    model, x = make("mlp", 20)
    heads = Custom(lambda m, x: {"a": m.a(x), "b": m.a(x)[:, 0]}, a=model)
    y = {"a": torch.arange(20) % 3, "b": x[:, 0]}
    cauchy = torch.distributions.Cauchy
    sampled = bnn.LogDensity(lambda f, y: cauchy(f, 1).log_prob(y), lambda f: cauchy(f, 1).sample())

    def job(device):
        kinds = {"a": "classification", "b": "regression"}
        both = bnn.fit_laplace(copy.deepcopy(heads).to(device), [(x, y)], likelihood=kinds)
        own = fitted(device, model, x, x[:, :3], likelihood=lambda f, y: -((f - y) ** 2).sum(1))
        prior, _ = bnn.LearntPrior.of(copy.deepcopy(model).to(device)).update(
            fitted(device, model, x, x[:, :3], likelihood="regression", subset="all")
        )
        drawn = fitted(device, model, x, x[:, :3], likelihood=sampled)
        assert drawn.predict(x).variance.isfinite().all()
        return both.predict(x)["b"].variance, own.predict(x).variance, prior.noise_variance

    compare_tensors(job, 1e-4)


@pytest.mark.parametrize("name", ["mlp", "conv2d", "attention", "recurrent", "tied"])
def test_variational_models(name):
    model, x = make(name)

    def job(device):
        own = bnn.make_bayesian(copy.deepcopy(model).to(device), init_sigma=1e-6).eval()
        drawn = bnn.predict_monte_carlo(own, x.to(device), rng=0, samples=4)
        kl = bnn.total_kl(own)
        (own.train()(x.to(device)).sum() + kl).backward()
        assert all(weight.grad.isfinite().all() for weight in own.parameters())
        return drawn.mean, kl

    compare_tensors(job, 1e-3)


def test_a_model_on_two_devices_is_refused():
    model = Custom(lambda m, x: m.b(m.a(x).to(GPU)), a=nn.Linear(2, 2), b=nn.Linear(2, 2).to(GPU))
    data = [(torch.randn(8, 2), torch.arange(8) % 2)]
    with pytest.raises(bnncore.BackendError, match="device"):
        bnn.fit_laplace(model, data, likelihood="classification", subset="all")


def test_nccl_with_one_rank(tmp_path):
    model, x = make("mlp", 20)
    options = {"likelihood": "regression", "subset": "all"}
    wanted = fitted("cpu", model, x, x[:, :3], **options).predict(x).variance
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        fit = fitted(GPU, model, x, x[:, :3], group=torch.distributed.group.WORLD, **options)
    finally:
        torch.distributed.destroy_process_group()
    assert_same([fit.predict(x).variance], [wanted], x.to(GPU), 1e-5)


def test_a_fit_without_checks_is_captured_in_a_cuda_graph():
    """A capture fails at any wait for the device."""
    j, residuals = (torch.tensor(x, device=GPU) for x in (normal(30, 4), normal(30)))

    def job():
        fit = LaplaceApproximation.fit(j[0], j, residuals, check=False)
        variance = fit.predict(j, residuals, check=False).variance
        return *bnncore.relu_moments(residuals, variance, check=False), fit.covariance()

    job()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = job()
    j.mul_(2)
    graph.replay()
    assert_same(found, job(), j)


@pytest.mark.parametrize("structure", ["full", "diag", "kron"])
def test_a_jax_network_in_float32(structure):
    """Its own products and convolutions would be in TF32."""
    import jax

    from bnn_adapters.jax import attach, fit_laplace

    def apply(params, x):
        h = jax.numpy.tanh(jax.lax.conv(x, params["kernel"], (1, 1), "VALID"))
        return h.reshape(len(x), -1) @ params["w"]

    params = {"kernel": normal(8, 8, 2, 2) / 6, "w": normal(32, 3) / 6}
    params = jax.tree.map(np.float32, params)
    x, y = np.float32(normal(64, 8, 3, 3)), np.arange(64) % 3
    options = {"likelihood": "classification", "subset": "all", "structure": structure}
    cpu, gpu = (jax.device_put(params, jax.devices(kind)[0]) for kind in ("cpu", "gpu"))
    wanted, found = (fit_laplace(apply, own, [(x, y)], **options) for own in (cpu, gpu))
    moved = attach(wanted.detach(), apply, gpu)
    variances = [own.predict(x).variance for own in (found, moved)]
    assert_same(variances, [wanted.predict(x).variance] * 2, gpu["w"], 1e-4)
