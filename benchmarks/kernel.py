"""``structure="kernel"`` against laplace-torch's functional Laplace, and against dense algebra.

Both sides hold all the training rows, under a prior and a noise of 1.
"""

import itertools
import warnings

import torch
from common import once, race, show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bnn_adapters.torch import fit_laplace

TEST_ROWS = 500
# The widths, the likelihood, and the training rows.
CASES = [
    ((8, 50, 1), "regression", 500),
    ((8, 256, 256, 1), "regression", 1000),
    ((64, 128, 10), "classification", 150),
]


def prepare(widths, likelihood, rows, dtype):
    torch.manual_seed(0)
    pairs = itertools.pairwise(widths)
    model = nn.Sequential(*(x for pair in pairs for x in (nn.Linear(*pair), nn.Tanh())))[:-1]
    x = torch.randn(rows + TEST_ROWS, widths[0], dtype=dtype)
    y = x[:rows, :1].sin() if likelihood == "regression" else torch.randint(widths[-1], (rows,))
    return model.to(dtype).eval(), DataLoader(TensorDataset(x[:rows], y), 100), x[rows:]


def ours(model, loader, likelihood, structure="kernel"):
    level = {"prior_precision": 1.0} | (
        {"noise_variance": 1.0} if likelihood == "regression" else {}
    )
    return fit_laplace(
        model, loader, likelihood=likelihood, subset="all", structure=structure, **level
    )


def speed(widths, likelihood, rows):
    from laplace import FunctionalLaplace

    model, loader, x = prepare(widths, likelihood, rows, torch.float32)
    mine, peer = ours(model, loader, likelihood), FunctionalLaplace(model, likelihood, rows)
    times = race(lambda: ours(model, loader, likelihood), lambda: mine.predict(x), rounds=3)
    theirs = [
        once(step)[0] for step in (lambda: peer.fit(loader), lambda: [*map(peer, x.split(100))])
    ]
    steps = zip(
        ("fit", "predict", "both"), (*times, sum(times)), (*theirs, sum(theirs)), strict=True
    )
    for step, here, there in steps:
        figures = f"{there / here:,.0f} times ({here:.3g} s, {there:.3g} s)"
        show(f"{widths}, {rows} rows: {step}", figures, "20 times" * (step == "both"))


def accuracy(widths, likelihood, rows):
    """Dense algebra in the space of the rows, from autodiff's own Jacobians."""
    model, loader, x = prepare(widths, likelihood, rows, torch.float64)
    params, train, x = dict(model.named_parameters()), loader.dataset.tensors[0], x[:50]

    @torch.vmap
    def jacobians(row):
        parts = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, row))(params)
        return torch.cat([own.flatten(1) for own in parts.values()], 1).detach()

    j, new = jacobians(train), jacobians(x).flatten(0, 1)
    if likelihood == "classification":
        p = model(train).softmax(1).detach()[..., None]
        j = p.sqrt() * (j - (p * j).sum(1, keepdim=True))
    j = j.flatten(0, 1)
    cross = j @ new.T
    wanted = new.square().sum(1) - (
        cross * torch.linalg.solve(j @ j.T + torch.eye(len(j)), cross)
    ).sum(0)
    found = ours(model, loader, likelihood).predict(x).variance.flatten()
    show(f"{widths}: relative error in float64", f"{(found / wanted - 1).abs().max():.0e}", "1e-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peer's
    for case in CASES:
        accuracy(*case)
        speed(*case)
