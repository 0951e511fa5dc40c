"""Test RMSE of PBP's default batches over that of ``batch_size=1``, on real and hard tables."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
from common import open_backend, show, uci_splits
from uci import PAPER

import bnncore

KINDS = ("skewed", "collinear", "outliers", "nearly noise-free")
TEST_ROWS = 1000


def hard_table(seed, widths=(4, 8, 13)):
    """``(x, y, test x, test y)`` with 50 to 20,000 training rows.

    The seed picks one of `KINDS` in turn, and each other kind is added to one table in five. There
    are few widths, since JAX compiles each apart.
    """
    rng = np.random.default_rng(seed)
    rows, width = round(50 * 400 ** rng.uniform()), rng.choice(widths)
    skewed, collinear, outliers, noise_free = (np.arange(4) == seed % 4) | (rng.random(4) < 0.2)
    total = rows + TEST_ROWS
    x = rng.standard_normal((total, width))
    if collinear:
        factors = rng.integers(1, 4)
        shared = rng.standard_normal((total, factors)) @ rng.standard_normal((factors, width))
        x = shared / shared.std(axis=0) + 10 ** rng.uniform(-3, -1) * x
    first, second, third = (x @ rng.standard_normal((width, 3)) / np.sqrt(width)).T
    if skewed:
        x = np.exp(rng.uniform(0.5, 2, width) * x)
    linear = x / x.std(axis=0) @ rng.standard_normal(width) / np.sqrt(width)
    y = linear + rng.choice([0, 0.3, 1]) * (np.sin(2 * first) + np.abs(second) * np.tanh(third))
    noise = 10 ** (rng.uniform(-4, -2) if noise_free else rng.uniform(-1.5, 0))
    y = y + noise * y.std() * rng.standard_normal(total)
    if outliers:  # wrong targets and wrong cells, in the training rows only
        count = 1 + rng.binomial(rows, 10 ** rng.uniform(-3.5, -1.5))
        y[:count] += 10 ** rng.uniform(0.5, 2) * y.std() * rng.standard_normal(count)
        x[np.arange(count, 2 * count), rng.integers(width, size=count)] *= rng.uniform(1, 50)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def tables(folder, seeds):
    """``(group, number, table)`` for every split and every seed."""
    for name in PAPER:
        for number, split in enumerate(uci_splits(folder, name)):
            yield name, number, split
    for seed in seeds:
        yield KINDS[seed % 4], seed, hard_table(seed)


def rmse(array, table, batch_size):
    """Infinite for a fit that is refused as diverged."""
    x, y, test_x, test_y = table
    model = bnncore.ProbabilisticBackpropagation([x.shape[1], 50, 1])
    try:
        model.fit(array(x), array(y), batch_size=batch_size, progress=False)
    except bnncore.InvalidValueError as error:
        print(f"batch_size={batch_size}: {error}")
        return np.inf
    mean = bnncore.to_backend(model.state, "numpy").estimator().predict(test_x).mean
    return float(np.sqrt(np.mean((mean - test_y) ** 2)))


def summary(ratios):
    return f"median {np.median(ratios):.3f}, worst {np.max(ratios):.3f} of {len(ratios)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", default=os.environ.get("BNNCORE_DATA"), help="the folder that holds uci/"
    )
    parser.add_argument("--first-seed", type=int, default=0, help="of the 200 hard tables")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps batch_size=1's scores")
    arguments = parser.parse_args()
    if not arguments.data:
        parser.exit(0, "Not run: give --data, or set BNNCORE_DATA.\n")
    cache, seeds = arguments.cache, range(arguments.first_seed, arguments.first_seed + 200)
    references = json.loads(cache.read_text()) if cache and cache.exists() else {}
    on_jax, ratios = open_backend("jax")[1], {}  # only a compiled loop makes single rows affordable
    for group, number, table in tables(arguments.data, seeds):
        key = f"{group} {number}"
        if key not in references:
            references[key] = rmse(on_jax, table, 1)
            if cache:
                cache.write_text(json.dumps(references))
        ratios.setdefault(group, []).append(rmse(np.asarray, table, None) / references[key])
    for group, own in ratios.items():
        show(group, summary(own))
    show("all", summary(np.concatenate(list(ratios.values()))), "median 1.1, worst 2")
