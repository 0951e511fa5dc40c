"""Intervals for counts and for noise that depends on the input, against constant Gaussian noise.

Run it with any seeds as arguments. It prints the coverage of 90% intervals in each third of the
inputs, where a count at an end of its interval is covered by the share that 90% needs.
"""

import sys

import torch
from torch import nn

import bnncore
from bnn_adapters.torch import fit_laplace
from bnncore import metrics

ROWS, TEST_ROWS, STEPS, PRIOR = 3000, 5000, 1000, 1.0


def counts(x):
    return torch.poisson(torch.exp(1.5 * x + torch.sin(4 * x) + 0.5))[:, 0]


def varying_noise(x):
    return (torch.sin(4 * x) + 0.3 * torch.exp(1.5 * x) * torch.randn_like(x))[:, 0]


def fit(x, y, likelihood):
    """Train a small network to its mode, and fit a posterior over all of its weights."""
    outputs = 2 if likelihood == "heteroscedastic" else 1
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, outputs)).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = bnncore.negative_log_likelihood(model(x), y, likelihood=likelihood)
        (loss + PRIOR / 2 * sum(w.square().sum() for w in model.parameters())).backward()
        optimizer.step()
        schedule.step()
    return fit_laplace(model, [(x, y)], likelihood=likelihood, subset="all", structure="full").tune(
        method="evidence"
    )


def report(laplace, tests):
    coverage, scores = [], []
    for x, y in tests:
        prediction = laplace.predict(x)
        coverage.append(metrics.interval_coverage(prediction, y, level=0.9, fractional=True))
        negative = (prediction.interval(0.9)[0] < 0).double().mean()
        crps = metrics.crps(laplace.predict(x[:1000]), y[:1000])  # an integral for each row
        scores.append([metrics.log_loss(prediction, y), crps, negative])
    loss, crps, negative = torch.tensor(scores).mean(0)
    thirds = " ".join(f"{share:.1%}" for share in coverage)
    line = f"covers {thirds}, log loss {loss:.3f}, CRPS {crps:.3f}"
    return line + (f", {negative:.0%} of lower ends negative" if y.min() >= 0 else "")


for seed in map(int, sys.argv[1:] or ["0"]):
    for simulate, likelihood in ((counts, "poisson"), (varying_noise, "heteroscedastic")):
        torch.manual_seed(seed)
        x = 2 * torch.rand(ROWS, 1, dtype=torch.float64) - 1
        thirds = [(2 * (k + torch.rand(TEST_ROWS, 1).double()) / 3 - 1) for k in range(3)]
        y, tests = simulate(x), [(third, simulate(third)) for third in thirds]
        for own in (likelihood, "regression"):
            print(f"seed {seed}, {simulate.__name__}, {own}: {report(fit(x, y, own), tests)}")
