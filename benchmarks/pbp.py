"""Microseconds for one row and pass of a [8, 50, 1] network, against bensemble's PBPEngine."""

import numpy as np
from common import isolated, once, open_backend, race, show

import bnncore


def data(rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 8))
    return x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.standard_normal(rows)


def peer(rows=6000):
    """One pass: it costs the same for every row, and 40 would take minutes."""
    import torch
    from bensemble.methods.probabilistic_backpropagation import PBPEngine

    x, y = map(torch.tensor, data(rows))
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(x, y[:, None]), batch_size=256
    )
    engine = PBPEngine(layer_sizes=[8, 50, 1])
    return once(lambda: engine.fit(loader, num_epochs=1))[0] / rows * 1e6


def ours(label, rows, epochs, batch_size, rounds):
    _, array, _ = open_backend(label)
    x, y = map(array, data(rows))

    def fit():
        bnncore.ProbabilisticBackpropagation([8, 50, 1]).fit(
            x, y, epochs, batch_size, progress=False
        )

    first = once(fit)[0]
    return race(fit, rounds=rounds)[0] / rows / epochs * 1e6, first


if __name__ == "__main__":
    theirs = isolated(peer)
    show("bensemble", f"{theirs:.0f} us")
    for label, target in (("numpy", "150 times"), ("jax", "400 times"), ("torch", "")):
        micros, first = isolated(ours, label, 6000, 40, None, 3)
        show(
            f"{label}: 6,000 rows, 40 passes",
            f"{micros:.2f} us, {theirs / micros:.0f} times (first fit {first:.1f} s)",
            target,
        )
        if target:
            show(
                f"{label}: time for ten times the rows",
                f"{10 * isolated(ours, label, 60_000, 40, None, 1)[0] / micros:.1f}",
                "10",
            )
        micros, _ = isolated(ours, label, 6000, 1, 1, 1)
        show(f"{label}: batch_size=1, one pass", f"{micros:.1f} us, {theirs / micros:.1f} times")
