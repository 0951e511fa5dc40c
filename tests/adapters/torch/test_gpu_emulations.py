"""Emulations, on the CPU, of what a GPU does differently. None of them is a run on a GPU.

The tests that take a `gpu` also have a form for a real one, which is skipped where there is none.
"""

import contextlib
import copy
import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import bnncore
from bnn_adapters import torch as bnn
from bnn_adapters.torch import distributed, inputs, precision
from bnncore.backend import Primitives, get_backend

OPS, BACKENDS = get_backend("torch"), torch.backends
KERNELS = dict.fromkeys(["mm", "bmm", "addmm", "addmm_", "linalg_solve_triangular"], "matmul")
KERNELS |= {"convolution": "conv", "convolution_backward": "conv"}
SETTINGS = {
    "default": lambda: None,
    "allow_tf32": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "new, for products": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "new, for CUDA": lambda: setattr(BACKENDS.cudnn, "fp32_precision", "tf32"),
    "new, for all": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
}
FLAGS = [
    ("generic", "all"),
    *itertools.product(["cuda", "mkldnn"], ["all", "matmul", "conv", "rnn"]),
]


class Tf32(TorchDispatchMode):
    """Rounds a kernel's float32 operands to 11 bits whenever CUDA's flags would allow it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in KERNELS and precision._get("cuda", KERNELS[name]) == "tf32":
            kept = name.startswith("add")  # the term that is added
            args = (*args[:kept], *map(self.rounded, args[kept:]))
        return func(*args, **kwargs or {})

    @staticmethod
    def rounded(x):
        if getattr(x, "dtype", None) != torch.float32:
            return x
        return ((x.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


class CudnnRnn(TorchFunctionMode):
    """Refuses a backward pass through a recurrent layer that ran in eval mode with cuDNN on."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        in_cudnn = func in (torch.lstm, torch.gru) and BACKENDS.cudnn.enabled
        if in_cudnn and not args[6] and result[0].requires_grad:
            result[0].register_hook(self.refuse)
        return result

    @staticmethod
    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")


def flags():
    """All that can be seen of the flags, with what each of them would inherit."""
    seen = [BACKENDS.cudnn.enabled]
    for old in (torch.get_float32_matmul_precision, lambda: BACKENDS.cudnn.allow_tf32):
        with contextlib.suppress(RuntimeError):
            seen.append(old())
    root = BACKENDS.fp32_precision
    for value in ("none", "ieee", "tf32", root):
        BACKENDS.fp32_precision = value
        seen.append([precision._get(*flag) for flag in FLAGS])
    return seen


@pytest.fixture(autouse=True)
def default_flags():
    torch.manual_seed(0)
    yield
    torch.set_float32_matmul_precision("highest")
    for flag in FLAGS:
        if flag[1] in ("all", "matmul"):
            precision._set(*flag, "none")


@pytest.fixture
def emulated(monkeypatch):
    """The CPU answers to CUDA's flags."""
    monkeypatch.setitem(precision._BACKENDS, "cpu", "cuda")


@pytest.fixture(params=["emulated", "real"])
def gpu(request):
    """A device, and a context that gives it one of a GPU's habits."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
        return "cpu", lambda habit: habit()
    if not torch.cuda.is_available() and "BNNCORE_NEEDS_GPU" not in os.environ:
        pytest.skip("not run: this machine has no CUDA device")
    return "cuda", lambda habit: contextlib.nullcontext()


def error(found, wanted):
    return float((found.detach().cpu() - wanted).abs().max() / wanted.abs().max())


def convolutional():
    layers = nn.Conv2d(2, 16, 3), nn.Tanh(), nn.Conv2d(16, 4, 3), nn.Flatten(), nn.Linear(16, 2)
    return nn.Sequential(*layers), torch.randn(16, 2, 6, 6)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(2, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def variance(model, x, to, structure="diag"):
    model, x = copy.deepcopy(model).to(to), x.to(to)
    settings = {"likelihood": "regression", "subset": "all", "structure": structure}
    return bnn.fit_laplace(model, [(x, x.new_ones(len(x), 2))], **settings).predict(x).variance


@pytest.mark.parametrize("setting", list(SETTINGS)[1:])
def test_tf32_does_not_reach_products(gpu, setting):
    (device, habit), x = gpu, torch.randn(300, 300)
    lower = torch.linalg.cholesky(x.T @ x / 300 + torch.eye(300))
    calls = OPS.matmul, lambda _, x: OPS.gram(x), OPS.solve_triangular
    wanted = [call(lower.double(), x.double()) for call in calls]
    SETTINGS[setting]()
    before, lower, x = flags(), lower.to(device), x.to(device)
    with habit(Tf32):
        assert max(error(f(lower, x), own) for f, own in zip(calls, wanted, strict=True)) < 5e-6
        assert device == "cuda" or error(lower @ x, wanted[0]) > 5e-5
    assert flags() == before


@pytest.mark.parametrize("setting", SETTINGS)
def test_tf32_does_not_reach_a_models_passes(gpu, setting):
    (device, habit), (model, x) = gpu, convolutional()
    wanted = variance(model, x, torch.float64)
    SETTINGS[setting]()
    before = flags()
    with habit(Tf32):
        assert error(variance(model, x, device), wanted) < 5e-6
    assert flags() == before


def test_emulated_tf32_does_not_reach_monte_carlo_passes(emulated):
    model, x = convolutional()
    model = bnn.make_bayesian(model, init_sigma=1e-4)
    wanted = bnn.predict_monte_carlo(model, x, rng=0, samples=2).mean
    with Tf32():
        assert error(bnn.predict_monte_carlo(model, x, rng=0, samples=2).mean, wanted) < 5e-6


@pytest.mark.parametrize("setting", ["allow_tf32", "new, for products"])
def test_emulated_tf32_does_not_reach_a_compiled_product(emulated, setting):
    graphs, x = [], torch.randn(40, 30)
    torch.compiler.reset()
    compiled = torch.compile(
        bnncore.kfac_factors, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    compiled(x, x)
    SETTINGS[setting]()
    compiled(x, x)
    with Tf32():
        assert error(graphs[1](x)[0], x.double().T @ x.double() / 40) < 1e-6
    assert "double" not in graphs[0].code


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnns_rule_for_recurrent_layers(gpu, kind):
    (device, habit), model, x = gpu, Recurrent(kind), torch.randn(4, 3, 2)
    wanted = variance(model, x, torch.float64)
    with habit(CudnnRnn):
        assert error(variance(model, x, device), wanted) < 1e-5
        with pytest.raises(RuntimeError, match="training mode"):
            model.to(device).eval()(x.to(device)).sum().backward()
    assert BACKENDS.cudnn.enabled


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_recurrent_layer_turns_cudnn_off_too(emulated):
    model = torch.jit.script(nn.GRU(1, 1))
    with precision.exact_passes(model.parameters(), [model]):
        assert not BACKENDS.cudnn.enabled


@pytest.mark.parametrize("setting", SETTINGS)
def test_flags_last_for_every_thread_and_come_back_after_an_error(emulated, setting):
    SETTINGS[setting]()
    before, entered, left = flags(), threading.Event(), threading.Event()
    model = nn.GRU(1, 1)

    def second():
        with precision.exact_passes(model.parameters(), [model]):
            entered.set()
            assert left.wait(60)
            assert {precision._get("cuda", name) for name in ("matmul", "conv", "rnn")} == {"ieee"}
            assert not BACKENDS.cudnn.enabled and not BACKENDS.cuda.matmul.allow_tf32
            OPS.matmul(torch.ones(2, 3), torch.ones(2, 3))

    with ThreadPoolExecutor(1) as pool:
        with precision.exact_passes(model.parameters(), [model]):
            later = pool.submit(second)
            assert entered.wait(60)
        left.set()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            later.result()
    assert flags() == before


def test_a_model_on_the_cpu_leaves_cudas_flags_alone():
    model, before = nn.GRU(1, 1), flags()
    with precision.exact_passes(model.parameters(), [model]):
        assert flags() == before


@pytest.mark.parametrize("structure", ["diag", "kron"])
def test_another_convolution_kernel(monkeypatch, structure):
    """Without oneDNN, 16 rows go to a Winograd kernel and fewer do not, as cuDNN may choose."""
    model, x = convolutional()
    wanted = variance(model, x, torch.float64, structure)
    monkeypatch.setattr(BACKENDS.mkldnn, "enabled", False)
    assert error(variance(model, x, "cpu", structure), wanted) < 1e-3


@pytest.mark.parametrize("structure", ["full", "diag", "kron", "ekfac", "lowrank"])
def test_data_that_are_not_on_the_default_device(structure):
    """As a model on a GPU is not. Whatever is made without a device lands on ``meta``."""
    model = nn.Sequential(nn.Conv1d(2, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 3))
    x, labels = np.random.default_rng(0).standard_normal((8, 2, 3)), np.arange(8) % 3

    def results():
        settings = {"likelihood": "classification", "subset": "all", "structure": structure}
        fit = bnn.fit_laplace(model, [(x, labels)], **settings).tune()
        return fit.predict(x).probs, fit.sample(2, rng=0), fit.log_marginal_likelihood()

    wanted = results()
    with torch.device("meta"):
        found = results()
    torch.testing.assert_close(found, wanted)


def test_a_device_without_float64_gets_none(monkeypatch):
    monkeypatch.setattr(inputs, "_WITHOUT_FLOAT64", ("meta",))
    targets = inputs.as_tensors(np.ones(2), "targets", torch.ones(1, device="meta"))
    assert (targets.dtype, targets.is_meta) == (torch.float32, True)


def test_a_devices_fault_is_not_taken_for_a_bad_matrix(monkeypatch):
    def fail(a):
        if a.dtype in (torch.float32, np.float32):
            raise torch.OutOfMemoryError("CUDA out of memory")
        pytest.fail("It was tried again in float64.")

    portable = Primitives("numpy", np)
    assert np.isnan(portable.cholesky(-np.eye(2))).all()
    monkeypatch.setattr(np.linalg, "cholesky", fail)
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    with pytest.raises(RuntimeError, match="out of memory"):
        portable.cholesky(np.eye(2, dtype=np.float32))
    with pytest.raises(RuntimeError, match="out of memory"):
        OPS.eigh(torch.eye(2))


@pytest.mark.parametrize(
    ("backends", "own", "others", "wanted"),
    [
        ("cuda:nccl", "cpu", "cuda", "cuda"),
        ("cuda:nccl", "cpu", "cpu", "cuda"),
        ("cuda:nccl", "cuda:1", "cuda", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda", "cuda"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cpu", "cpu"),
    ],
)
def test_ranks_add_on_a_device_that_their_backend_serves(
    monkeypatch, backends, own, others, wanted
):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    assert distributed._carrier(torch.device(own), others, None) == torch.device(wanted)


SECOND_DEVICE = """
import jax, numpy as np, bnncore
from bnn_adapters.jax import fit_laplace

jax.config.update("jax_num_cpu_devices", 2)
second = jax.devices()[1]
host = np.random.default_rng(0).standard_normal((5, 3), np.float32)
x, w = jax.device_put((host, host[0]), second)
fit = bnncore.LaplaceApproximation.fit(w, x, x[:, 0])
network = fit_laplace(lambda p, x: x @ p["w"], {"w": w[:, None]}, [(host, host[:, :1])],
                      likelihood="regression", subset="all", structure="full")
assert network.tune().predict(host).total_variance.devices() == {second}
network = network.with_prior(1.0, noise_variance=1.0)
variances = fit.predict(x, x[:, 0]).variance, network.predict(host).variance
others = fit.sample(2, rng=0), fit.covariance(), *bnncore.relu_moments(x, 1.0)
assert all(result.devices() == {second} for result in (*variances, *others))
wanted = np.diag(host @ np.linalg.solve(host.T @ host + np.eye(3), host.T))
for found in variances:
    np.testing.assert_allclose(np.ravel(found), wanted, rtol=1e-5)

from bnn_adapters.plugins.jax import bnncore_transforms
assert bnncore_transforms().grad(lambda x: x.sum())(x)[0].devices() == {second}
"""


def test_jax_results_stay_on_a_second_host_device():
    pytest.importorskip("jax")
    subprocess.run([sys.executable, "-c", SECOND_DEVICE], check=True)


def test_cudas_decompositions_avoid_jacobis_method(monkeypatch):
    asked, svd, eigh = [], torch.linalg.svd, torch.linalg.eigh

    def other_svd(x, full_matrices, driver):
        asked.append((x.dtype, driver))
        return svd(x, full_matrices)

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.linalg, "svd", other_svd)
    monkeypatch.setattr(torch.linalg, "eigh", lambda x: asked.append(x.dtype) or eigh(x))
    wanted = torch.arange(1.0, 41, dtype=torch.float32)
    a = wanted.diag()
    for values in OPS.eigh(a)[0], OPS.eigvalsh(a), OPS.svd(a)[0].flip(0):
        torch.testing.assert_close(values, wanted)
    assert asked == [torch.float64, (torch.float64, "gesvd")]


@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
def test_the_svd_that_jax_takes_on_a_gpu(jax, monkeypatch, shape):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x = np.random.default_rng(0).normal(size=shape)
    values, rows = get_backend("jax").svd(jax.numpy.asarray(x))
    np.testing.assert_allclose(rows.T * values**2 @ rows, x.T @ x, atol=1e-12)
