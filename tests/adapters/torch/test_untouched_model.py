"""The user's model and the process are left alone, also as other threads see them."""

import copy
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from at_defaults import assert_exact, close, fit, parameters_of, randn
from positions import seeded
from torch import nn
from torch.nn import functional
from torch_models import Custom

import bnncore
from bnn_adapters.torch import BayesianLinear, attach, make_bayesian, predict_monte_carlo

X, Y = randn(12, 3), randn(12, 2, seed=1)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.trunk(x).tanh())


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_a_first_parameter_that_is_no_float_does_not_set_the_inputs_dtype(dtype):
    state = nn.Parameter(torch.ones(2, dtype=dtype), requires_grad=False)
    model = Custom(lambda m, x: m.rest(x.double()), state=state, rest=seeded(Plain))
    laplace = fit(model, [(X, Y)], subset="all", structure="full")
    close(laplace.predict(X).mean, model(X))
    assert_exact(laplace, model, X, X, parameters_of(model, "rest"))


class Switched(Plain):
    """Its eval mode is a number that train() sets."""

    gain = 3.0

    def train(self, mode=True):
        self.gain = 3.0 if mode else 1.0
        return super().train(mode)

    def forward(self, x):
        return super().forward(self.gain * x)


class Scaled(nn.Module):
    def forward(self, x):
        return 3 * x if self.training else x


class KeepsTraining(Plain):
    """One of its modules stays in training mode."""

    def __init__(self):
        super().__init__()
        self.scale = Scaled()

    def train(self, mode=True):
        super().train(mode)
        self.scale.train()
        return self

    def forward(self, x):
        return super().forward(self.scale(x))


class Merging(Plain):
    """As loralib does, eval() adds an adapter to a weight in place, and train() takes it out."""

    def __init__(self):
        super().__init__()
        self.adapter, self.merged = nn.Parameter(torch.randn(4, 3)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.trunk.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        h = self.trunk(x) if self.merged else self.trunk(x) + x @ self.adapter.T
        return self.head(h.tanh())


class MergingWithoutGradients(Merging):
    @torch.no_grad()
    def train(self, mode=True):
        if self.merged == mode:
            self.trunk.weight.add_(self.adapter, alpha=-1 if mode else 1)
            self.merged = not mode
        return nn.Module.train(self, mode)


def state_of(model):
    """All that another thread could see of a model."""

    def seen(value):
        if torch.is_tensor(value):
            gradient = value.grad.tolist() if value.is_leaf and value.grad is not None else None
            hooks = len(value._backward_hooks or ())
            return id(value), value.tolist(), value.requires_grad, gradient, hooks
        if isinstance(value, dict):
            return {key: seen(item) for key, item in value.items()}
        return value if isinstance(value, bool | int | float | str) else id(value)

    return {name: (type(module), seen(vars(module))) for name, module in model.named_modules()}


@pytest.mark.parametrize("nested", [False, True], ids=["the model", "a module of it"])
@pytest.mark.parametrize("kind", [Switched, KeepsTraining, Merging, MergingWithoutGradients])
def test_a_model_runs_in_its_own_eval_mode_and_is_left_in_training(kind, nested):
    model = seeded(lambda: nn.Sequential(kind()) if nested else kind()).train()
    before, laplace = state_of(model), fit(model, [(X, Y)])
    for _ in range(2):
        close(laplace.predict(2 * X).mean, copy.deepcopy(model).eval()(2 * X))
    assert_exact(laplace, model, X, 2 * X, parameters_of(model, "0.head", "head"))
    assert state_of(model) == before


def test_the_users_own_change_of_mode_is_no_change_of_the_model():
    model = seeded(Switched).train()
    laplace = fit(model, [(X, Y)])
    wanted = laplace.predict(X).variance
    model.eval()
    close(laplace.predict(X).variance, wanted)


def test_a_model_that_holds_references_to_its_own_layers_is_exact():
    class Referring(Plain):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout()
            self.steps = [self.trunk, torch.tanh, self.drop, self.finish]

        def finish(self, h):
            return self.head(self.drop(h))

        def forward(self, x):
            for step in self.steps:
                x = step(x)
            return x

    model = seeded(Referring).train()
    laplace = fit(model, [(X, Y)], subset="all", structure="full")
    assert_exact(laplace, model, X, 2 * X, parameters_of(model, "trunk", "head"))


def use_in_every_way(model, subset, folder):
    laplace = fit(model, [(X, Y)], subset=subset).update([(X, Y)]).tune(validation=[(X, Y)])
    laplace.predict(X, weight_samples=2, rng=0)
    laplace.sample_functions(2, rng=0)(X)
    laplace.gauss_newton([(X, Y)]) @ laplace.mean
    laplace.predict(X[:2].clone().requires_grad_()).variance.sum().backward()
    bnncore.save(folder / "posterior", laplace)
    attach(bnncore.load(folder / "posterior"), model).predict(X)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("training", [True, False], ids=["in training", "in eval mode"])
def test_the_model_is_as_it_was_at_every_moment_that_it_runs(training, subset, tmp_path):
    moments = []

    def forward(m, x):
        with ThreadPoolExecutor(1) as other_thread:
            moments.append(other_thread.submit(state_of, original()).result())
        h = m.gru(m.drop(m.norm(m.trunk(x)))[:, None])[0]
        return m.head(h[:, 0])

    torch.manual_seed(0)
    layers = {"trunk": nn.Linear(3, 4), "norm": nn.BatchNorm1d(4), "drop": nn.Dropout()}
    layers |= {"gru": nn.GRU(4, 2, batch_first=True), "head": nn.Linear(2, 2)}
    model = Custom(forward, **layers).double().train(training)
    model.trunk.bias.requires_grad_(False)
    model.trunk.register_forward_hook(lambda module, inputs, output: 2 * output)
    model.head.weight.grad = torch.ones_like(model.head.weight)
    before, original = state_of(model), weakref.ref(model)  # a closure would get the copy
    use_in_every_way(model, subset, tmp_path)
    assert moments
    for moment in [*moments, state_of(model)]:
        assert moment == before


def test_what_a_forward_pass_stores_is_not_stored_in_the_users_model():
    class Storing(Plain):
        def forward(self, x):
            self.features = self.trunk(x).tanh()
            return self.head(self.features)

    model = seeded(Storing)
    before = state_of(model)
    fit(model, [(X, Y)], subset="all").predict(X)
    assert state_of(model) == before


class Catcher:
    def __init__(self, layer):
        self.layer = layer
        layer.register_forward_hook(self.catch)

    def catch(self, layer, inputs, output):
        self.output = output


class Helped(nn.Module):
    """It reaches its trunk, and the trunk's output, by a `way` that is no module."""

    def __init__(self, way):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.head, self.way = nn.Linear(4, 2), way
        if way == "default argument":
            self.trunk.register_forward_hook(lambda *x, own=self: vars(own).update(output=x[2]))
        else:
            self.catcher = Catcher(self.trunk)

    def forward(self, x):
        found = (self.catcher.layer if self.way == "helper" else self.trunk)(x)
        holder = getattr(self, "catcher", self)
        return self.head(found if self.way == "helper" else holder.output)


@pytest.mark.parametrize("way", ["helper", "bound hook", "default argument"])
def test_what_refers_to_the_model_is_copied_with_it(way):
    model = seeded(lambda: Helped(way))
    before = state_of(model)
    found = fit(model, [(X, Y)], subset="all").predict(X[:5])
    assert state_of(model) == before
    close(found.mean, model.eval()(X[:5]))


def test_a_monte_carlo_prediction_reads_no_output_that_a_hook_caught_earlier():
    model = make_bayesian(seeded(lambda: Helped("bound hook")), ["head"]).eval()
    wanted = predict_monte_carlo(model, X[:4], rng=0).mean
    model(X[4:8])
    close(predict_monte_carlo(model, X[:4], rng=0).mean, wanted)
    assert (wanted - model(X[:4])).abs().max() < 0.2


def flags():
    kernels = torch.backends.cuda
    return {
        "attention": (
            kernels.flash_sdp_enabled(),
            kernels.mem_efficient_sdp_enabled(),
            kernels.math_sdp_enabled(),
            kernels.cudnn_sdp_enabled(),
            torch.backends.mha.get_fastpath_enabled(),
        ),
        "precision": torch.get_float32_matmul_precision(),
        "cudnn": torch.backends.cudnn.enabled,
        "warnings": list(warnings.filters),
    }


def compiles():
    graphs = []
    torch.compiler.reset()
    torch.compile(lambda x: x.cos() + 1, backend=lambda graph, _: graphs.append(graph) or graph)(X)
    return len(graphs) == 1


@pytest.fixture
def busy_process():
    """Threads change often, and the precision of products is not the default."""
    interval, precision = sys.getswitchinterval(), torch.get_float32_matmul_precision()
    sys.setswitchinterval(1e-4)
    torch.set_float32_matmul_precision("high")
    yield
    sys.setswitchinterval(interval)
    torch.set_float32_matmul_precision(precision)


class Body(nn.Module):
    """Its dropout drops everything, so that training mode has an output to compare."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(1.0)

    def forward(self, x):
        h = self.norm(self.first(x)).view(-1, 1, 2, 2)
        h = functional.scaled_dot_product_attention(h, h, h).flatten(1)
        return h + self.drop(h)


@pytest.mark.usefixtures("busy_process")
def test_eight_threads_get_the_results_of_one_and_leave_the_process_as_it_was():
    body = seeded(Body)
    one, other = (nn.Sequential(body, nn.Linear(4, 2).double()) for _ in range(2))
    body.norm.eval()
    first, second = (fit(model, [(X, Y)], subset="all") for model in (one, other))

    def slopes():
        x = X[:3].clone().requires_grad_()
        return torch.autograd.grad(second.predict(x).variance.sum(), x)[0]

    def train():
        torch.rand(1)  # as any real dropout does
        return torch.autograd.grad(one(X).square().sum(), body.first.weight)[0]

    jobs = [
        lambda: fit(one, [(X, Y)], subset="all").predict(X).variance,
        lambda: fit(other, [(X, Y)]).predict(X).variance,
        lambda: first.predict(X).variance,
        lambda: second.predict(X, weight_samples=4, rng=0).variance,
        lambda: first.sample_functions(3, rng=0)(X),
        slopes,
        train,
        lambda: other(X),
    ]
    alone = [job() for job in jobs]
    assert compiles()
    before, start, unfinished = (flags(), state_of(one)), threading.Barrier(8), set(range(8))

    def repeat(index):
        """Each goes on until all have run five times, so that the quick ones see all the others."""
        results = []
        start.wait()
        try:
            while unfinished:
                results.append(jobs[index]())
                if len(results) == 5:
                    unfinished.discard(index)
                threading.Event().wait(0.02 if len(results) >= 5 else 0)
        finally:
            unfinished.discard(index)
        return results

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(repeat, range(8)))
    after, still_compiles = (flags(), state_of(one)), compiles()
    for results, wanted in zip(together, alone, strict=True):
        for result in results:
            close(result, wanted, 1e-10)
    assert after == before
    assert still_compiles


@pytest.mark.parametrize(
    "outside", [nn.BatchNorm1d, lambda size: BayesianLinear(size, size).eval()]
)
def test_a_module_from_a_global_variable_is_refused_and_left_alone(monkeypatch, outside):
    monkeypatch.setitem(globals(), "OUTSIDE", outside(3))
    model = Custom(
        lambda m, x: m.head(globals()["OUTSIDE"](x)),
        inner=globals()["OUTSIDE"],
        head=BayesianLinear(3, 1),
    )
    before = state_of(model)
    with pytest.raises(bnncore.InvalidValueError, match="'inner' from outside"):
        predict_monte_carlo(model, torch.randn(5, 3), rng=0)
    assert state_of(model) == before
