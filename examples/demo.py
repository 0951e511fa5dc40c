"""Fit a Bayesian network to the diabetes data, and its Laplace posterior on every backend."""

import argparse
import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import bnncore
from bnncore.metrics import interval_coverage

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("plot", nargs="?", default="intervals.png", help="where to save the plot")
path = parser.parse_args().plot


def report(name, prediction, y):
    score, coverage = float(prediction.log_prob(y).mean()), float(interval_coverage(prediction, y))
    print(f"{name:<26} log-likelihood {score:.4f}   95% intervals cover {coverage:.1%}")


data = load_diabetes()
x, test_x, y, test_y = train_test_split(data.data, data.target, test_size=0.25, random_state=0)
model = bnncore.LaplaceRegressor().fit(x, y)
mixture = model.predict(test_x)
print(f"{len(x)} training rows, {len(test_x)} held out")
report("LaplaceRegressor", mixture, test_y)
ranked = sorted(zip(model.relevance, data.feature_names, strict=True), reverse=True)
print("Most relevant inputs:", ", ".join(f"{name} ({value:.2f})" for value, name in ranked[:4]))

print("\nOne of its networks, with a Laplace posterior fitted and tuned on each backend:")
scaling, results = model.scaling, {}
problem = model.networks[0], *scaling.data(x, y), scaling.inputs(test_x)
for name, status in bnncore.backends().items():
    if not status.usable or "float64" in status.lacks:
        print(f"{name:<26} not run. {status.reason or 'It lacks float64.'}")
        continue
    if name == "jax":
        sys.modules["jax"].config.update("jax_enable_x64", True)
    network, inputs, targets, test = bnncore.to_backend(problem, name)
    posterior = bnncore.LaplaceApproximation.fit(
        network.weights, network.jacobian(inputs), targets - network(inputs)
    ).tune()
    own = bnncore.to_backend(posterior.predict(network.jacobian(test), network(test)), "numpy")
    report(
        name,
        bnncore.Prediction(*scaling.restore(own.mean, own.variance, own.noise_variance)),
        test_y,
    )
    results[name] = [own.mean, own.variance, own.total_variance]
difference = np.ptp(list(results.values()), axis=0).max()
print(f"Largest difference between backends: {difference:.1e}")

order, (lower, upper) = np.argsort(mixture.mean), mixture.interval(0.95)
figure = Figure(figsize=(8, 3.2), layout="constrained")
axes = figure.subplots()
axes.fill_between(range(len(order)), lower[order], upper[order], alpha=0.25, label="95% interval")
axes.plot(mixture.mean[order], label="prediction")
axes.plot(test_y[order], "k.", label="observed")
axes.set(xlabel="held-out patient, sorted by prediction", ylabel="disease progression")
axes.legend(frameon=False, ncols=3, loc="upper left")
figure.savefig(path, dpi=110)
print(f"Saved {path}")
if not difference < 1e-9:
    sys.exit("The backends differ by more than 1e-9.")
