"""The core functions, small networks and single rows, each beside its floor or a peer.

The arguments are any of ``formulas``, ``pbp``, ``rows`` and ``kronecker``.
"""

import itertools
import math
import sys

import numpy as np
import torch
from common import race, show
from scipy import special
from torch import nn

import bnn_adapters.torch as bnn
import bnncore

RNG = np.random.default_rng(0)


def textbook_relu(xp, cdf, mean, variance):
    std = xp.sqrt(variance)
    z = mean / std
    below, density = cdf(z), xp.exp(-0.5 * z * z) / math.sqrt(math.tau)
    first = mean * below + std * density
    return first, (mean * mean + variance) * below + mean * std * density - first * first


def textbook_kl(xp, mean, std):
    return xp.sum(xp.log(1.5 / std) + (std * std + mean * mean) / (2 * 1.5**2) - 0.5)


def pairs(xp, cdf):
    return {
        "relu_moments": (bnncore.relu_moments, lambda *x: textbook_relu(xp, cdf, *x)),
        "gaussian_kl": (
            lambda *x: bnncore.gaussian_kl(*x, prior_std=1.5),
            lambda *x: textbook_kl(xp, *x),
        ),
    }


def total(result):
    return sum(x.sum() for x in result) if isinstance(result, tuple) else result


def formulas(size=10**6):
    import jax

    jax.config.update("jax_enable_x64", True)
    for dtype in "float64", "float32":
        given = (
            RNG.standard_normal(size).astype(dtype),
            np.exp(RNG.standard_normal(size)).astype(dtype),
        )
        tensors, arrays = (
            [torch.tensor(x, requires_grad=True) for x in given],
            jax.device_put(given),
        )

        def in_numpy(f, given=given):
            return lambda: f(*given)

        def in_torch(f, tensors=tensors):
            return lambda: torch.autograd.grad(total(f(*tensors)), tensors)

        def in_jax(f, arrays=arrays):
            step = jax.jit(jax.value_and_grad(lambda a, b: total(f(a, b)), (0, 1)))
            return lambda: jax.block_until_ready(step(*arrays))

        for label, run, xp, cdf, target in [
            ("NumPy", in_numpy, np, special.ndtr, "1.0"),
            ("torch, with the gradient", in_torch, torch, torch.special.ndtr, "1.5"),
            ("JAX, jitted, with the gradient", in_jax, jax.numpy, jax.scipy.special.ndtr, "1.5"),
        ]:
            for name, both in pairs(xp, cdf).items():
                ours, floor = race(*map(run, both), rounds=15)
                show(
                    f"{name}, {dtype}, {label}", f"{1e3 * ours:.1f} ms, {ours / floor:.2f}", target
                )


def repeated(function, *arguments, times=1):
    return lambda: [function(*arguments) for _ in range(times)]


def pbp():
    from bensemble.methods.probabilistic_backpropagation import PBPNet

    for sizes, rows, target in (
        ([13, 50, 1], 1, 1.5),
        ([13, 50, 1], 500, 1),
        ([100, 400, 400, 1], 2000, 0.8),
    ):
        x, times = torch.randn(rows, sizes[0]).double(), 1 if rows > 500 else 20
        nets = bnn.PBPNet(sizes).double(), PBPNet(sizes).double()
        ours, theirs = race(
            *(repeated(net.forward_moments, x, times=times) for net in nets), rounds=21
        )
        show(f"PBPNet {sizes} on {rows} rows, over bensemble", f"{ours / theirs:.2f}", target)


def rows():
    model = nn.Sequential(
        *(
            nn.Conv2d(1, 6, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ),
        *(nn.Flatten(), nn.Linear(256, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    x, y = torch.randn(500, 1, 28, 28), torch.randint(10, (500,))
    laplace = bnn.fit_laplace(model, [(x, y)], likelihood="classification")
    calls = model, laplace.predict, bnn.to_module(laplace)
    with torch.no_grad():
        plain, ours, served = race(*(repeated(f, x[:1], times=20) for f in calls), rounds=21)
    show("One row through predict, over the plain model", f"{ours / plain:.1f}", "5")
    show("The same through to_module", f"{served / plain:.1f}", "2")


def kronecker(count=1000, sizes=(784, 256, 128, 10)):
    """The floor is the products of both passes, both rotations and the variances."""
    shapes = list(itertools.pairwise(sizes))
    model = nn.Sequential(*(x for shape in shapes for x in (nn.Linear(*shape), nn.ReLU())))[:-1]
    x, y, square = torch.randn(4000, 784), torch.randint(10, (4000,)), torch.randn(2048, 2048)
    options = {"likelihood": "classification", "subset": "all", "prior_precision": 1.0}
    laplace, c = bnn.fit_laplace(model, [(x, y)], **options), sizes[-1]
    steps = sum(
        2 * i * o + c * i * o * (k > 0) + i * i + c * o * o for k, (i, o) in enumerate(shapes)
    )
    ours, product = race(lambda: laplace.predict(x[:count]), lambda: square @ square, rounds=21)
    floor = count * steps * product / len(square) ** 3
    figures = f"{ours / floor:.2f} ({1e3 * ours:.0f} ms, {1e3 * floor:.0f} ms)"
    show(f"Kronecker prediction of {count} rows, over its products", figures, "1.5")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (formulas, pbp, rows, kronecker)}
    for name in sys.argv[1:] or parts:
        parts[name]()
