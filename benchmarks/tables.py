"""The scikit-learn estimators at their defaults, against peers on the same rows."""

import argparse
import os
from pathlib import Path

import numpy as np
from common import isolated, once, peak_memory, race, show, uci_splits
from joblib import Parallel, delayed
from scipy import stats
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bnncore
from bnn_adapters.sklearn import BayesianClassifier, BayesianRegressor

DATA = Path(os.environ.get("BNNCORE_DATA", "no folder"))
REGRESSION = "concrete", "energy", "kin8nm", "power", "wine", "yacht"
CLASSES = "cancer", "ionosphere", "glass", "vehicle", "satellite"


def mean_over(jobs, function, arguments):
    """The mean of a function's results, with one thread for each job."""
    return np.mean(Parallel(jobs)(delayed(function)(*own) for own in arguments), axis=0)


def airfoil(jobs):
    table = np.loadtxt(DATA / "uci" / "airfoil.txt")
    x, test_x, y, test_y = train_test_split(
        table[:, :-1], table[:, -1], test_size=0.2, random_state=0
    )
    y, test_y = ((own - y.mean()) / y.std() for own in (y, test_y))
    for seed in range(3):
        model = BayesianRegressor(n_jobs=jobs, random_state=seed)
        seconds, _ = once(lambda model=model: model.fit(x, y))
        mean, deviation = model.predict(test_x, return_std=True)
        loss = -stats.norm.logpdf(test_y, mean, deviation).mean()
        error = root_mean_squared_error(test_y, mean)
        figures = f"loss {loss:.3f}, RMSE {error:.3f}, {seconds:.0f} s"
        show(f"airfoil, seed {seed}", figures, "-0.85 in 120 s")


def regression_scores(x, y, test_x, test_y):
    seconds, model = once(lambda: BayesianRegressor(random_state=0).fit(x, y))
    ours = model.predict_distribution(test_x)
    peer = bnncore.LaplaceRegressor().fit(x, y, progress=False).predict(test_x)
    coverage = bnncore.metrics.interval_coverage(ours, test_y)
    return ours.log_prob(test_y).mean(), peer.log_prob(test_y).mean(), coverage, seconds


def regression(jobs):
    gains = []
    for name in REGRESSION:
        ours, peer, coverage, seconds = mean_over(
            jobs, regression_scores, uci_splits(DATA, name, 5)
        )
        gains.append(ours - peer)
        figures = f"{ours:.3f} and {peer:.3f}, covers {coverage:.1%}, {seconds:.0f} s"
        show(f"{name}: ours and LaplaceRegressor", figures, "no more than 0.03 less, 92 to 98%")
    show("Mean gain in log-likelihood", f"{np.mean(gains):.3f}", "0.10")


def classifiers():
    from xgboost import XGBClassifier

    peers = {
        "logistic regression": LogisticRegression(),
        "random forest": RandomForestClassifier(200, random_state=0),
        "histogram boosting": HistGradientBoostingClassifier(random_state=0),
        "XGBoost": XGBClassifier(),
    }
    scaled = {name: make_pipeline(StandardScaler(), peer) for name, peer in peers.items()}
    return {"ours": BayesianClassifier(random_state=0), **scaled}


def class_losses(x, y, train, test):
    return [
        log_loss(y[test], model.fit(x[train], y[train]).predict_proba(x[test]))
        for model in classifiers().values()
    ]


def classes(jobs):
    names, losses = list(classifiers()), []
    for name in CLASSES:
        table = np.loadtxt(DATA / "classes" / f"{name}.txt")
        x, y = table[:, :-1], table[:, -1].astype(int)
        folds = StratifiedKFold(5, shuffle=True, random_state=0).split(x, y)
        losses.append(mean_over(jobs, class_losses, ((x, y, *fold) for fold in folds)))
        show(name, ", ".join(f"{a} {b:.3f}" for a, b in zip(names, losses[-1], strict=True)))
    ours, *peers = np.mean(losses, axis=0)
    for name, peer in zip(names[1:], peers, strict=True):
        figures = f"{ours:.3f} and {peer:.3f}: {1 - ours / peer:.1%} less"
        show(f"Mean log loss, ours and {name}", figures, "8%")


def outliers(jobs):
    rng = np.random.default_rng(0)
    x, test_x = rng.uniform(-2, 2, (2, 500, 2))

    def truth(x):
        return np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] ** 2

    clean = truth(x) + 0.1 * rng.normal(size=500)
    dirty = clean + (np.arange(500) < 15) * rng.choice([-1, 1], 500) * rng.uniform(10, 50, 500)
    for likelihood in "student_t", "heteroscedastic":
        model = BayesianRegressor(likelihood=likelihood, n_jobs=jobs, random_state=0)
        before, after = (
            root_mean_squared_error(truth(test_x), model.fit(x, y).predict(test_x))
            for y in (clean, dirty)
        )
        figures = f"{before:.4f} and {after:.4f}: {after / before:.2f} times"
        target = "1.5" if likelihood == "student_t" else ""
        show(f"RMSE of {likelihood}, clean and with 3% outliers", figures, target)


def long_fit(rows):
    x, y = make_friedman1(rows + 2000, 12, noise=1.0, random_state=0)
    seconds, model = once(lambda: BayesianRegressor(random_state=0).fit(x[:rows], y[:rows]))
    score = model.predict_distribution(x[rows:]).log_prob(y[rows:]).mean()
    return seconds, peak_memory(), model.method_, score


def scale(_):
    """In one process, so that its peak is all the memory that is used."""
    for rows, target in (15_000, "300 s, 1 GB"), (150_000, "12 times as long"):
        seconds, memory, method, score = isolated(long_fit, rows)
        figures = f"{seconds:.0f} s, {memory / 1e6:.0f} MB, {method}, {score:.3f}"
        show(f"{rows:,} rows of 12 columns, where the truth scores -1.419", figures, target)


def prediction(jobs):
    """Against the networks' products alone, at this machine's rate for one large product."""
    x, y = make_friedman1(100_500, 8, noise=1.0, random_state=0)
    square = np.ones((2048, 2048))
    floor = race(lambda: square @ square)[0] / 2048**3 * 200 * 100_000 * 24 * (16 + 2 * 24 + 2)
    for target in y - 15, y, np.exp(y / 5), np.random.default_rng(0).poisson(np.exp(y / 8 - 1)):
        model = BayesianRegressor(n_steps=400, random_state=0).fit(x[:500], target[:500])
        means = once(lambda model=model: model.predict(x[500:]))[0]
        ends = once(lambda model=model: model.predict_interval(x[500:5500]))[0]
        figures = f"{means:.1f} s ({means / floor:.1f} times the floor), {ends:.1f} s"
        show(f"{model.likelihood_}: 100,000 means, 5,000 intervals", figures, "8 s, 1 s")


WITH_DATA = {"airfoil": airfoil, "regression": regression, "classes": classes}
CASES = {**WITH_DATA, "outliers": outliers, "scale": scale, "prediction": prediction}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {list(CASES)}; the default is all")
    parser.add_argument("--jobs", type=int, default=2, help="processes, of one thread each")
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        if case in WITH_DATA and not DATA.is_dir():
            show(case, "skipped: BNNCORE_DATA is not a folder")
        else:
            CASES[case](arguments.jobs)
