"""The default prior, noise and temperature, on the trained networks of zoo.py.

It needs BNNCORE_DATA. Beside ours stand the plain network, temperature scaling on held-out rows,
and laplace-torch tuned by its marginal likelihood, in its default and its functional form. A
network on which a peer fails or gives NaN is left out of that peer's row.
"""

import argparse
import math
import warnings

import numpy as np
import torch
import zoo
from scipy import optimize
from torch.distributions import Normal
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from bnn_adapters.torch import fit_laplace

TEST_ROWS = 2000
FUNCTIONAL_ROWS, FUNCTIONAL_TEST_ROWS, FUNCTIONAL_ENTRIES = 100, 300, 300_000


def loader(x, y):
    return DataLoader(TensorDataset(x, y), 100)


def ours(case, **options):
    return fit_laplace(case.model, loader(*case.train), likelihood=case.likelihood, **options)


def peer(case, functional):
    """laplace-torch's prediction function, or None if it fails or is too large."""
    from laplace import FunctionalLaplace, Laplace

    outputs = case.model(case.train[0][:1]).shape[1]
    if functional and outputs * sum(map(torch.numel, case.model.parameters())) > FUNCTIONAL_ENTRIES:
        return None
    try:
        if functional:
            laplace = FunctionalLaplace(case.model, case.likelihood, FUNCTIONAL_ROWS, seed=0)
        else:
            laplace = Laplace(case.model, case.likelihood)
        laplace.fit(loader(*case.train))
        logs = torch.zeros(2, requires_grad=True)
        optimizer, is_regression = torch.optim.Adam([logs], 0.1), case.likelihood == "regression"
        for _ in range(100):  # as in its own example for regression
            optimizer.zero_grad()
            prior, noise = logs[:1].exp(), logs[1].exp() if is_regression else None
            laplace.log_marginal_likelihood(prior, noise).neg().backward()
            optimizer.step()
        if functional:
            laplace._build_Sigma_inv()
    except (RuntimeError, ValueError):
        return None

    def predict(x):
        found = [laplace(some) for some in x.split(100 if outputs < 50 else 10)]
        if not is_regression:
            return torch.cat(found).detach()
        variance = torch.cat([covariance for _, covariance in found]).diagonal(dim1=1, dim2=2)
        return (variance + laplace.sigma_noise**2).detach()

    return predict


def regression(case, peers):
    """Coverage, median width over that needed, and log loss less the best constant noise's."""
    x, y = (torch.cat(parts)[:TEST_ROWS] for parts in zip(case.test, case.held_out, strict=True))
    errors = y - case.model(x).detach()
    training = (case.train[1] - case.model(case.train[0]).detach()).square().mean(0)
    variances = {
        "plain, with its training error": training.expand_as(y),
        "default": ours(case).predict(x).total_variance,
        "all layers": ours(case, subset="all").predict(x).total_variance,
        "all layers, kernel": ours(case, subset="all", structure="kernel")
        .predict(x)
        .total_variance,
    }
    for name, rows in peers.items():
        if predict := peer(case, "functional" in name):
            variances[name] = predict(x[:rows])

    def scores(variance):
        own, deviation = errors[: len(variance)], variance.sqrt()
        needed = own.square().mean(0).sqrt()
        logs = [Normal(0, s, validate_args=False).log_prob(own).mean() for s in (needed, deviation)]
        width = (deviation.median(0)[0] / needed).median()
        return (
            float((own.abs() < 1.96 * deviation).float().mean()),
            float(width),
            float(logs[0] - logs[1]),
        )

    return {name: scores(variance) for name, variance in variances.items()}


@torch.no_grad()
def temperature(case):
    logits, labels = case.model(case.held_out[0]), case.held_out[1]
    best = optimize.minimize_scalar(
        lambda t: float(cross_entropy(logits / math.exp(t), labels)), bounds=(-3, 4)
    )
    return math.exp(best.x)


def classification(case, peers):
    """The log loss over the plain network's, and the mean entropy of unseen classes."""
    (x, y), laplace, scale = (own[:TEST_ROWS] for own in case.test), ours(case), temperature(case)
    tuned = laplace.tune(validation=[case.held_out])
    methods = {
        "plain": lambda x: case.model(x).detach().double().softmax(1),
        "temperature scaling": lambda x: (case.model(x).detach().double() / scale).softmax(1),
        "default": lambda x: laplace.predict(x).log_probs.double().exp(),
        "held-out rows": lambda x: tuned.predict(x).log_probs.double().exp(),
    }
    if y.max() < 50:
        every = ours(case, subset="all")
        methods["all layers"] = lambda x: every.predict(x).log_probs.double().exp()
    methods |= {name: own for name in peers if (own := peer(case, "functional" in name))}

    def scores(name, predict):
        rows = peers.get(name, len(x)) // (20 if name in peers and y.max() >= 50 else 1)  # slow
        losses = [
            -own(x[:rows]).gather(1, y[:rows, None]).log().mean()
            for own in (predict, methods["plain"])
        ]
        entropy = math.nan
        if case.unseen is not None:
            entropy = torch.special.entr(predict(case.unseen[:rows])).sum(1).mean()
        return float(losses[0] / losses[1]), float(entropy)

    found = {name: scores(name, predict) for name, predict in methods.items()}
    return {name: own for name, own in found.items() if name not in peers or math.isfinite(own[0])}


def summarise_regression(results):
    print("\n| Method | Networks | Coverage: mean, least | Width: median, most | Log loss |")
    for name in dict.fromkeys(name for own in results for name in own):
        coverage, width, loss = np.transpose([own[name] for own in results if name in own])
        print(
            f"| {name} | {len(loss)} | {coverage.mean():.1%}, {coverage.min():.1%} | "
            f"{np.median(width):.2f}, {width.max():.2f} | {loss.mean():+.3f} |"
        )


def summarise_classes(results):
    print("\n| Method | Networks | Log loss: mean, worst | Share of the gain | Unseen entropy |")
    for name in dict.fromkeys(name for own in results for name in own):
        both = [(*own[name], own["temperature scaling"][0]) for own in results if name in own]
        loss, entropy, scaled = np.transpose(both)
        shares = (1 - loss[scaled <= 0.9]) / (1 - scaled[scaled <= 0.9])
        print(
            f"| {name} | {len(loss)} | {loss.mean():.3f}, {loss.max():.3f} | "
            f"{shares.mean():.0%} of {len(shares)} | {np.nanmean(entropy):.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["regression", "classification"])
    parser.add_argument("--sets", default="REPORTED", choices=["WORKING", "REVISED", "REPORTED"])
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the peer's
    peers = {"laplace-torch": TEST_ROWS, "laplace-torch, functional": FUNCTIONAL_TEST_ROWS}
    for kind in options.kinds:
        results = []
        for case in zoo.cases(getattr(zoo, options.sets), kind):
            measure = regression if kind == "regression" else classification
            results.append(measure(case, {} if options.no_peers else peers))
            cells = (f"{k}: {np.round(v, 2).tolist()}" for k, v in results[-1].items())
            print(case.name, *cells, sep=" | ", flush=True)
        (summarise_regression if kind == "regression" else summarise_classes)(results)
