"""Function draws and the exact Gauss-Newton product of networks, against dense autodiff."""

import runpy

import numpy as np
import pytest
import torch
import unit_level
from layer_rules import EXAMPLES
from scipy.sparse.linalg import aslinearoperator, cg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import MODELS, Custom, batches, brute_force, gauss_newton, make, targets_for
from unit_level import fit_tap
from unit_level import fit_torch as fit_laplace

import bnncore
from bnn_adapters.torch import attach
from bnncore.extend import Likelihood, Tap

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def close(found, wanted, tolerance=1e-9):
    found, wanted = (np.asarray(x.detach() if torch.is_tensor(x) else x) for x in (found, wanted))
    assert found.shape == wanted.shape
    assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()


def fitted(model, x, likelihood="regression", subset="all", **settings):
    y = targets_for(likelihood, brute_force(model, x, [next(model.named_parameters())[0]])[0])
    loader = batches(4, x, y)
    return fit_laplace(model, loader, likelihood=likelihood, subset=subset, **settings), loader, y


def dense(model, laplace, x):
    names = [name for name, _ in model.named_parameters() if name in laplace.structures]
    return brute_force(model, x, names)


def linearised(model, laplace, x, count=3):
    outputs, jacobian = dense(model, laplace, x)
    return outputs + (jacobian @ (laplace.sample(count, rng=0) - laplace.mean).T).movedim(-1, 0)


@pytest.fixture
def no_pullback(monkeypatch):
    """The way whose cost grows with the outputs is closed."""
    monkeypatch.delattr(Tap, "times")


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_layer(name, no_pullback):
    model, x = make(name)
    laplace, loader, y = fitted(model, x, "classification", structure="diag")
    functions = laplace.sample_functions(3, rng=0)
    close(functions(x), linearised(model, laplace, x))
    if x.is_floating_point():
        assert torch.autograd.gradcheck(functions, x[:4].requires_grad_(), fast_mode=True)
    vectors = torch.randn(len(laplace.mean), 2).double()
    wanted = gauss_newton("classification", *dense(model, laplace, x), y) @ vectors
    close(laplace.gauss_newton(loader) @ vectors, wanted)


@pytest.mark.parametrize("subset", ["last_layer", "all", ["0.bias", "2.weight"]])
@pytest.mark.parametrize("structure", ["kron", "full", "lowrank"])
def test_the_same_functions_in_any_batch_with_their_gradients(structure, subset):
    model, x = make("sequence out")
    laplace, *_ = fitted(model, x, subset=subset, structure=structure, rank=4)
    with torch.inference_mode():
        functions = laplace.sample_functions(3, rng=0)
    wanted = linearised(model, laplace, x)
    close(functions(x), wanted)
    close(functions(x[5:6].tolist()), wanted[:, 5:6])
    close(functions(x.numpy()[::-1]), wanted.flip(1))
    assert not functions(x).requires_grad
    assert torch.autograd.gradcheck(functions, x[:2].requires_grad_(), fast_mode=True)
    assert laplace.sample_functions(0, rng=0)(x).shape == (0, 7, 2, 3)


class Cube(torch.autograd.Function):
    """It has no forward derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class OpaqueCube(Cube):
    """Nor can its backward pass be differentiated, and torch does not say so."""

    @staticmethod
    def backward(ctx, gradient):
        return Cube.backward(ctx, gradient).detach()


def force(m, x):
    x = x.requires_grad_()
    return torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)[0]


def remembering(m, x):
    m.last = m.a(x)
    return m.b(m.last.tanh())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(Cube.apply(m.a(x))),
        lambda m, x: m.b(checkpoint(lambda z: m.a(z).tanh(), x, use_reentrant=False)),
        force,
    ],
)
def test_models_whose_forward_mode_is_missing_or_differs(forward, no_pullback):
    model, x = Custom(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2)).double(), make("routed")[1]
    laplace = fit_laplace(model, [(x, model(x.clone()))], likelihood="regression", subset="all")
    names = [name for name, _ in model.named_parameters() if name in laplace.structures]
    outputs, jacobian = brute_force(model, x.clone(), names)
    wanted = outputs + (jacobian @ (laplace.sample(3, rng=0) - laplace.mean).T).movedim(-1, 0)
    close(laplace.sample_functions(3, rng=0)(x), wanted)


def test_a_model_with_only_one_backward_pass():
    model = Custom(lambda m, x: m.b(OpaqueCube.apply(m.a(x))), a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    laplace, *_ = fitted(model.double(), x := make("routed")[1])
    close(laplace.sample_functions(3, rng=0)(x), linearised(model, laplace, x))


def test_a_quick_way_whose_input_gradient_torch_gets_wrong():
    def forward(m, x):
        return m.b(torch.layer_norm(m.a(x), (4,)))

    model = Custom(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    laplace, *_ = fitted(model.double(), x := make("routed")[1])
    functions = laplace.sample_functions(3, rng=0)
    assert torch.autograd.gradcheck(functions, x[:2].requires_grad_())


def test_input_gradients_of_a_force_field_with_layer_normalisation():
    first = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))
    model, x = Custom(force, a=first, b=nn.Linear(4, 2)).double(), make("routed")[1]
    laplace = fit_laplace(model, [(x, x)], likelihood="regression", subset="all")
    for function in (laplace.sample_functions(2, rng=0), lambda z: laplace.predict(z).variance):
        assert torch.autograd.gradcheck(function, x[:2].requires_grad_(), fast_mode=True)


def test_the_model_keeps_no_tensor_of_a_transform():
    model = Custom(remembering, a=nn.Linear(3, 4), b=nn.Linear(4, 2)).double()
    laplace, *_ = fitted(model, x := make("routed")[1])
    functions = laplace.sample_functions(3, rng=0)
    first = functions(x := x[:4])
    assert len(model.last) == 7  # from its own last call
    close(functions(x), first)


@pytest.mark.parametrize(("subset", "passes"), [("last_layer", 1), ("all", 2)])
def test_forward_passes_do_not_grow_with_draws_or_outputs(subset, passes, monkeypatch):
    model, calls = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 300)), []
    model.register_forward_hook(lambda *_: calls.append("forward"))
    x, grad = torch.randn(5, 3), torch.autograd.grad
    settings = {"likelihood": "regression", "subset": subset, "output_samples": 1}
    functions = fit_laplace(model, [(x, model(x))], **settings).sample_functions(50, rng=0)
    functions(x)  # the first call also confirms that the model is the same
    monkeypatch.setattr(
        torch.autograd, "grad", lambda *a, **k: calls.append("backward") or grad(*a, **k)
    )
    calls.clear()
    assert functions(x).shape == (50, 5, 300)
    assert (calls.count("forward"), calls.count("backward")) == (passes, passes - 1)


def test_runs_of_rows_and_of_vectors(monkeypatch):
    model, x = make("sequence out")
    laplace, loader, y = fitted(model, x)
    monkeypatch.setattr("bnncore.networks.passes._budget", lambda tap: tap.output_cost)
    close(laplace.sample_functions(3, rng=0)(x), linearised(model, laplace, x))
    wanted = gauss_newton("regression", *dense(model, laplace, x), y)[:, :3]
    close(laplace.gauss_newton(loader) @ torch.eye(len(wanted))[:, :3], wanted)


def test_a_narrow_posterior_keeps_its_digits():
    """The offsets are below the rounding of the weights, and the output is exactly 0."""
    model, x = nn.Linear(2, 1, bias=False), torch.ones(1, 2)
    model.weight.data = torch.tensor([[1e3, -1e3]])
    laplace = fit_laplace(model, [(x, x[:, 0])], likelihood="regression", prior_precision=1e14)
    assert laplace.sample_functions(2000, rng=0)(x).var() == pytest.approx(2e-14, rel=0.15, abs=0)


def test_refusals(tmp_path):
    model, x = make("mlp")
    laplace, loader, _ = fitted(model, x)
    bnncore.save(tmp_path / "saved", laplace)
    laplace = attach(bnncore.load(tmp_path / "saved"), model)
    functions, matrix = laplace.sample_functions(3, rng=0), laplace.gauss_newton(loader)
    close(functions(x), linearised(model, laplace, x))
    for call, words in [
        (lambda: functions(x[:0]), "no rows"),
        (lambda: functions(x / 0), "inputs must be finite"),
        (lambda: laplace.sample_functions(1.5, rng=0), "count"),
        (lambda: matrix @ laplace.mean[1:], "vectors must be"),
        (lambda: matrix @ (laplace.mean / 0), "vectors must be finite"),
        (lambda: laplace.gauss_newton([]) @ laplace.mean, "empty"),
    ]:
        with pytest.raises(bnncore.BnnError, match=words):
            call()
    matrix @ laplace.mean
    loader[0][0].add_(1)
    with pytest.raises(bnncore.InvalidValueError, match="differs from the first"):
        matrix @ laplace.mean
    model[0].weight.data += 1
    for call in (lambda: functions(x), lambda: matrix @ laplace.mean):
        with pytest.raises(bnncore.InvalidValueError, match="has changed"):
            call()


class Correlated(Likelihood):
    """Gaussian noise with a precision of rank 2."""

    root = torch.tensor([[1.0, 0.0], [2.0, -1.0], [0.5, 3.0]]).double()

    def log_prob(self, outputs, targets):
        return -((outputs - targets) @ self.root).square().sum(-1) / 2

    def fisher_root(self, outputs, targets):
        return self.root


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("kind", ["regression", "classification", "binary", "correlated"])
def test_the_product_under_each_likelihood_with_weights(kind, subset):
    model, x = make("sequence out")
    y = targets_for("regression" if kind == "correlated" else kind, model(x))
    weight, noise = torch.arange(7.0).double(), torch.tensor([0.5, 2.0, 3.0]).double()
    settings = {"likelihood": Correlated() if kind == "correlated" else kind, "subset": subset}
    settings |= {"noise_variance": noise} if kind == "regression" else {}
    laplace = fit_laplace(model, batches(4, x, y, weight), **settings)
    outputs, jacobian = dense(model, laplace, x)
    jacobian = jacobian * weight.sqrt()[:, None, None, None]
    if kind == "regression":
        laplace, jacobian = (
            laplace.with_prior(1, noise_variance=2 * noise),
            jacobian / (2 * noise[:, None]).sqrt(),
        )
    if kind == "correlated":
        rows = (Correlated.root.T @ jacobian).flatten(0, -2)
    wanted = rows.T @ rows if kind == "correlated" else gauss_newton(kind, outputs, jacobian, y)
    matrix, vectors = laplace.gauss_newton(iter(batches(3, x, y, weight))), wanted[:, :3] + 1
    close(matrix @ vectors, wanted @ vectors)
    close(vectors[:, 0] @ matrix, wanted @ vectors[:, 0])


def test_the_product_for_a_confident_class():
    model, x = nn.Linear(1, 2, bias=False), torch.ones(1, 1)
    model.weight.data = torch.tensor([[15.0], [0.0]])
    laplace = fit_laplace(model, loader := [(x, [0])], likelihood="classification")
    wanted = np.exp(-15) / (1 + np.exp(-15)) ** 2 * np.array([0.7, -0.7])
    close(laplace.gauss_newton(loader) @ torch.tensor([1.0, 0.3]), wanted, 1e-5)


def test_a_half_precision_model_takes_tiny_vectors():
    model, x = make("sequence out")
    laplace, loader, y = fitted(model, x)
    wanted = gauss_newton("regression", *dense(model, laplace, x), y) @ laplace.mean
    half = fit_laplace(model.half(), loader, likelihood="regression", subset="all")
    close(1e12 * (half.gauss_newton(loader) @ (1e-12 * half.mean)), wanted, 1e-2)


def test_the_precision_preconditions_conjugate_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    x, scales = torch.randn(40, 6).double(), torch.logspace(-1, 2, 6)
    x, model[0].weight.data = x * scales, model[0].weight.data / scales  # columns in any units
    loader = [(x, y := torch.randn(40, 3).double())]
    prior = {"0": 0.5, "2": 2.0}
    laplace = fit_laplace(
        model, loader, likelihood="regression", subset="all", prior_precision=prior
    )
    diagonal = torch.tensor([0.5] * 56 + [2.0] * 27)
    wanted = gauss_newton("regression", *dense(model, laplace, x), y) + diagonal.diag()
    exact, right, steps = laplace.gauss_newton(loader, prior=True), np.ones(83), ([], [])
    inverse = aslinearoperator(laplace.precision.inverse())
    found, _ = cg(aslinearoperator(exact), right, rtol=1e-8, M=inverse, callback=steps[0].append)
    cg(wanted.numpy(), right, rtol=1e-8, callback=steps[1].append)
    close(found, np.linalg.solve(wanted, right), 1e-6)
    assert len(steps[0]) < 0.6 * len(steps[1])


def test_a_tap_with_only_a_pullback(monkeypatch):
    monkeypatch.setattr("bnncore.networks.tap.CHUNK", 1)  # one output at a time
    normal = np.random.default_rng(0).standard_normal
    named = {"w1": normal((3, 4)), "b1": normal(4), "w2": normal((4, 2)), "b2": normal(2)}
    tap, x = runpy.run_path(EXAMPLES / "tap.py")["NumPyTap"](named), normal((5, 3))
    laplace = fit_tap(tap, loader := [(x, x[:, :2])], likelihood="regression", noise_variance=2.0)
    found = torch.autograd.functional.jacobian(
        lambda w1, b1, w2, b2: (torch.tensor(x) @ w1 + b1).tanh() @ w2 + b2,
        (*map(torch.tensor, named.values()),),
    )
    flat, offsets = np.hstack([j.reshape(10, -1) for j in found]), laplace.sample(3, rng=0)
    wanted = tap.outputs(x) + ((offsets - laplace.mean) @ flat.T).reshape(3, 5, 2)
    close(laplace.sample_functions(3, rng=0)(x), wanted)
    close(laplace.gauss_newton(loader) @ offsets.T, flat.T @ flat @ offsets.T / 2)


@pytest.mark.parametrize("form", ["last_layer", "all", "custom_vjp"])
@pytest.mark.long
def test_jax_under_jit_and_grad(jax, form, no_pullback):
    from jax.flatten_util import ravel_pytree

    jnp, normal = jax.numpy, np.random.default_rng(0).standard_normal
    opaque = jax.custom_vjp(jnp.tanh)
    opaque.defvjp(lambda z: (jnp.tanh(z), z), lambda z, g: (g / jnp.cosh(z) ** 2,))

    def apply(params, x, activation=opaque if form == "custom_vjp" else jnp.tanh):
        hidden, _ = jax.lax.scan(lambda h, w: (activation(h @ w), None), x, params["body"])
        return hidden @ params["head"] + params["offset"]

    params = {"body": normal((2, 3, 3)), "head": normal((3, 2)), "offset": normal(2)}
    x, subset = jnp.asarray(normal((4, 3))), "last_layer" if form == "last_layer" else "all"
    loader = [(x, normal((4, 2)))]
    laplace = unit_level.fit_jax(apply, params, loader, likelihood="regression", subset=subset)
    flat, unravel = ravel_pytree({name: params[name] for name in sorted(laplace.structures)})
    offsets = laplace.sample(3, rng=0) - laplace.mean

    def jacobian(x):
        return jax.jacfwd(lambda w: apply(params | unravel(w), x, jnp.tanh))(flat)

    def wanted(x):
        return apply(params, x, jnp.tanh) + jnp.moveaxis(jacobian(x) @ offsets.T, -1, 0)

    def with_gradient(function):
        values, backward = jax.vjp(function, x)
        return values, backward(jnp.cos(values))[0]

    functions = laplace.sample_functions(3, rng=0)
    expected = jax.jit(lambda: with_gradient(wanted))()
    for pair in zip(jax.jit(lambda: with_gradient(jax.jit(functions)))(), expected, strict=True):
        close(*pair)
    close(functions(x.tolist()), expected[0])
    rows, matrix = np.reshape(jax.jit(jacobian)(x), (8, -1)), laplace.gauss_newton(loader)
    close(jax.jit(lambda v: matrix @ v)(offsets.T), rows.T @ rows @ offsets.T)
    close(matrix @ offsets.T, rows.T @ rows @ offsets.T)
