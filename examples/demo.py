"""Fit Bayesian networks to two real tables beside their peers, and compare all backends."""

import argparse
import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import bnncore
from bnn_adapters.matplotlib import plot_calibration, plot_intervals
from bnn_adapters.sklearn import BayesianClassifier, BayesianRegressor
from bnncore.metrics import interval_coverage

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("plot", nargs="?", default="intervals.png", help="where to save the plot")
parser.add_argument("--steps", type=int, help="of each chain, for a quicker and rougher fit")
arguments = parser.parse_args()
settings = {"n_steps": arguments.steps, "random_state": 0}
figure = Figure(figsize=(10, 3.2), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=[2, 1])


def report(name, prediction, y):
    score, coverage = float(prediction.log_prob(y).mean()), float(interval_coverage(prediction, y))
    print(f"{name:<26} log-likelihood {score:.4f}   95% intervals cover {coverage:.1%}")


x, test_x, y, test_y = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
y, test_y = 1 - y, 1 - test_y  # so that 1 is malignant
print(f"Breast cancer: {len(x)} training rows, {len(test_x)} held out")
classifier = BayesianClassifier(**settings)
for model in classifier, RandomForestClassifier(200, random_state=0):
    model.fit(x, y)
    loss, accuracy = log_loss(test_y, model.predict_proba(test_x)), model.score(test_x, test_y)
    print(f"{type(model).__name__:<26} log loss {loss:.4f}   accuracy {accuracy:.1%}")
plot_calibration(classifier.predict_distribution(test_x), test_y, bins=5, ax=right)
right.set(title="BayesianClassifier")

x, test_x, y, test_y = train_test_split(*load_diabetes(return_X_y=True), random_state=0)
print(f"\nDiabetes: {len(x)} training rows, {len(test_x)} held out")
sampled = BayesianRegressor(**settings).fit(x, y).predict_distribution(test_x)
report("BayesianRegressor", sampled, test_y)
mean, deviation = BayesianRidge().fit(x, y).predict(test_x, return_std=True)
report("BayesianRidge", bnncore.Prediction(mean, 0 * mean, deviation**2), test_y)
model = bnncore.LaplaceRegressor(members=1 if arguments.steps else 4).fit(x, y)
report("LaplaceRegressor", model.predict(test_x), test_y)
plot_intervals(sampled, test_y, ax=left)
left.set(title="BayesianRegressor", ylabel="disease progression")

print("\nA network of LaplaceRegressor, with its posterior fitted and tuned on each backend:")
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
    restored = scaling.restore(own.mean, own.variance, own.noise_variance)
    report(name, bnncore.Prediction(*restored), test_y)
    results[name] = [own.mean, own.variance, own.total_variance]
difference = np.ptp(list(results.values()), axis=0).max()
print(f"Largest difference between backends: {difference:.1e}")

figure.savefig(arguments.plot, dpi=100)
print(f"Saved {arguments.plot}")
if not difference < 1e-9:
    sys.exit("The backends differ by more than 1e-9.")
