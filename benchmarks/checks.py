"""What the taps' checks cost in a fit, and how three kinds of work grow with their size."""

import functools
import time

import numpy as np
import torch
from common import extra_memory, isolated, once, race, show
from torch import nn

from bnn_adapters.torch import fit_laplace
from bnncore.networks import fitting

GIVEN = {"prior_precision": 1.0, "noise_variance": 1.0}  # so that no level is chosen
OF_THE_CORE = [(fitting, name) for name in ("examine", "ask_model", "suited")]


def share_of(methods, fit):
    """The share of a fit's time that it spends inside these ``(class, name)`` methods."""
    spent = []

    def timed(method):
        def wrapper(*args):
            start = time.perf_counter()
            result = method(*args)
            spent.append(time.perf_counter() - start)
            return result

        return wrapper

    for owner, name in methods:
        setattr(owner, name, timed(getattr(owner, name)))
    shares = []
    for _ in range(6):
        spent.clear()
        seconds = once(fit)[0]
        shares.append(sum(spent) / seconds)
    return f"{np.median(shares[1:]):.1%} of {seconds:.2f} s ({shares[0]:.1%} of the first fit)"


class Transformer(nn.Module):
    """Its batches are padded to lengths of their own, so each of them has a new shape."""

    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        self.head = nn.Linear(128, 2)
        self.block.self_attn.requires_grad_(False)

    def forward(self, x):
        return self.head(self.block(x).mean(1))


def in_torch(case, subset):
    from networks import lenet, mlp

    from bnn_adapters.torch.tap.interface import TorchTap

    x, y, likelihood = torch.rand(4000, 784), torch.randint(2, (4000,)), "classification"
    model = {"LeNet": lenet, "transformer": Transformer}.get(case, mlp)()
    if case == "MLP, one output":
        model[-1], likelihood = nn.Linear(128, 1), "regression"
    loader = list(zip(x.split(256), y.split(256), strict=True))
    if case == "transformer":
        loader = [(torch.randn(32, length, 128), y[:32]) for length in range(24, 56)]
    fit = functools.partial(
        fit_laplace, model, loader, likelihood=likelihood, subset=subset, **GIVEN
    )
    methods = [(TorchTap, "_examine"), (TorchTap, "_require_independent"), *OF_THE_CORE]
    return share_of(methods, functools.partial(fit, progress=False))


def in_jax(subset):
    import flax.linen as flax
    import jax

    from bnn_adapters.jax import fit_laplace
    from bnn_adapters.jax.tap import interface as tap

    net = flax.Sequential([flax.Dense(256), flax.relu, flax.Dense(128), flax.relu, flax.Dense(10)])
    x, y = np.random.default_rng(0).random((4000, 784), np.float32), np.arange(4000) % 10
    loader = [(x[k : k + 256], y[k : k + 256]) for k in range(0, 4000, 256)]
    params = net.init(jax.random.key(0), x[:1])

    def fit():
        laplace = fit_laplace(
            net.apply,
            params,
            loader,
            likelihood="classification",
            subset=subset,
            progress=False,
            **GIVEN,
        )
        jax.block_until_ready(laplace.posterior)

    return share_of(
        [(tap.JaxTap, "_unexplained"), (tap.JaxTap, "_require_independent"), *OF_THE_CORE], fit
    )


def recurrent(steps):
    """The seconds of a process's first fit and prediction through ``lax.scan``."""
    import jax

    from bnn_adapters.jax import fit_laplace

    def apply(p, x):
        def step(h, item):
            return jax.numpy.tanh(item @ p["w"] + h @ p["u"] + p["b"]), None

        return jax.lax.scan(step, jax.numpy.zeros((len(x), 16)), x.swapaxes(0, 1))[0] @ p["o"]

    rng, shapes = np.random.default_rng(0), {"w": (4, 16), "u": (16, 16), "b": 16, "o": (16, 1)}
    params = {name: 0.2 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    x = rng.standard_normal((32, steps, 4), np.float32)
    fit = functools.partial(
        fit_laplace, likelihood="regression", subset="all", progress=False, **GIVEN
    )
    return once(lambda: np.asarray(fit(apply, params, [(x, x[:, 0, 0])]).predict(x).variance))[0]


def head(classes, rows):
    model, x, y = nn.Linear(64, classes), torch.randn(rows, 64), torch.randint(classes, (rows,))
    return fit_laplace(model, [(x, y)], likelihood="classification", **GIVEN), x, y


def tuning_memory():
    laplace, x, y = head(1000, 4000)
    return extra_memory(lambda: laplace.tune(validation=[(x, y)])) / 1e6


def drawing():
    few, many = (
        functools.partial(laplace.predict, x[:100], samples=100, rng=0)
        for laplace, x, _ in (head(100, 2000), head(1000, 2000))
    )
    return race(few, many)


if __name__ == "__main__":
    for case in ("MLP", "MLP, one output", "LeNet", "transformer"):
        for subset in ("all", "last_layer"):
            show(f"torch, {case}, {subset}: checks", isolated(in_torch, case, subset), "15%")
    for subset in ("all", "last_layer"):
        show(f"JAX, MLP, {subset}: checks", isolated(in_jax, subset), "15%")
    seconds = ", ".join(f"{isolated(recurrent, steps):.1f} s" for steps in (10, 300, 3000))
    show("JAX, first fit and prediction: a scan of 10, 300 and 3,000 steps", seconds, "flat")
    show("Tuning on one batch of 4,000 rows, 1,000 classes", f"{isolated(tuning_memory):.0f} MB")
    few, many = isolated(drawing)
    figures = f"{many / few:.1f} times ({few * 1e3:.0f} ms, {many * 1e3:.0f} ms)"
    show("100 draws for 100 rows: 1,000 classes against 100", figures, "about 10 times")
