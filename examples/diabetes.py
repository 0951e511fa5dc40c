"""The data and the report that the three variational examples share."""

import numpy as np
from sklearn.datasets import load_diabetes

import bnncore

table = np.random.default_rng(0).permutation(np.column_stack(load_diabetes(return_X_y=True)))
table = ((table - table[:300].mean(axis=0)) / table[:300].std(axis=0)).astype(np.float32)
x, y, test_x, test_y = table[:300, :-1], table[:300, -1:], table[300:, :-1], table[300:, -1:]
batches = np.random.default_rng(1).integers(len(x), size=(2000, 50))


def report(prediction):
    prediction = bnncore.to_backend(prediction, "numpy")
    print(f"held-out log-likelihood {prediction.log_prob(test_y).mean():.3f}")
    for level in (0.5, 0.9, 0.95):
        print(
            f"{level:.0%} intervals cover "
            f"{bnncore.metrics.interval_coverage(prediction, test_y, level=level):.1%}"
        )
