"""Test log-likelihood over the 20 standard splits of six regression sets, with default settings."""

import argparse
import concurrent.futures
import multiprocessing
import os

import numpy as np
from common import once, uci_splits

import bnncore

# Hernández-Lobato and Adams (2015), table 1: the mean and its standard error.
PAPER = {
    "concrete": (-3.161, 0.019),
    "energy": (-2.042, 0.019),
    "kin8nm": (0.896, 0.006),
    "power": (-2.837, 0.009),
    "wine": (-0.968, 0.014),
    "yacht": (-1.634, 0.016),
}


def score(method, x, y, test_x, test_y):
    model = (
        bnncore.ProbabilisticBackpropagation([x.shape[1], 50, 1])
        if method == "pbp"
        else bnncore.LaplaceRegressor()
    )
    seconds, _ = once(lambda: model.fit(x, y, progress=False))
    prediction = model.predict(test_x)
    rmse = np.sqrt(np.mean((prediction.mean - test_y) ** 2))
    return (
        prediction.log_prob(test_y).mean(),
        rmse,
        bnncore.metrics.interval_coverage(prediction, test_y),
        seconds,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["pbp", "regressor"])
    parser.add_argument(
        "--data", default=os.environ.get("BNNCORE_DATA"), help="the folder that holds uci/"
    )
    parser.add_argument(
        "--workers", type=int, default=os.cpu_count(), help="processes, of one thread each"
    )
    arguments = parser.parse_args()
    if not arguments.data:
        parser.exit(0, "Not run: give --data, or set BNNCORE_DATA.\n")
    os.environ["OMP_NUM_THREADS"] = "1"
    print(
        "| Data | Log-likelihood | PBP paper | RMSE | 95% coverage | Seconds a fit "
        "|\n|---|---|---|---|---|---|"
    )
    means = []
    with concurrent.futures.ProcessPoolExecutor(
        arguments.workers, multiprocessing.get_context("spawn")
    ) as pool:
        for name, paper in PAPER.items():
            jobs = [
                pool.submit(score, arguments.method, *split)
                for split in uci_splits(arguments.data, name)
            ]
            scores = np.array([job.result() for job in jobs])
            mean, error = scores.mean(axis=0), scores.std(axis=0, ddof=1) / np.sqrt(len(scores))
            means.append(mean[0])
            cells = [
                f"{mean[0]:.3f} ± {error[0]:.3f}",
                "{:.3f} ± {:.3f}".format(*paper),
                f"{mean[1]:.3f} ± {error[1]:.3f}",
            ]
            print(f"| {name}", *cells, f"{mean[2]:.1%}", f"{mean[3]:.1f} |", sep=" | ", flush=True)
    print(
        f"| mean | {np.mean(means):.3f} | "
        f"{np.mean([paper[0] for paper in PAPER.values()]):.3f} | | | |"
    )
