"""Two one-thread workers against one, a 20 GB Jacobian on Dask, and the bytes that are sent."""

import argparse
import math
import os
import statistics
import tempfile

from common import once, peak_memory, race, show


def torch_rank(rank, size, store, results):
    import torch
    import torch.distributed as dist
    from networks import mlp

    from bnn_adapters.torch import fit_laplace

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", world_size=size, rank=rank)
    model, x, y = mlp(), torch.rand(60_000, 784), torch.randint(10, (60_000,))
    shard = list(zip(x.split(500), y.split(500), strict=True))[rank::size]

    def fit(group):
        fit_laplace(
            model,
            shard,
            likelihood="classification",
            prior_precision=1.0,
            subset="all",
            group=group,
            progress=False,
        )

    results.put(race(lambda: fit(dist.group.WORLD), lambda: (fit(None), dist.barrier()), rounds=3))
    dist.destroy_process_group()


def torch_seconds(size):
    import torch

    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(torch_rank, (size, f"{folder}/store", results), size)
    return max(results.get() for _ in range(size))


def dask_seconds(workers, rows, rounds):
    import dask.array as da
    import numpy as np
    from distributed import Client, LocalCluster

    from bnn_adapters.dask import fit_laplace

    rng = da.random.default_rng(0)
    jacobian, residuals = (
        rng.random((rows, 1000), chunks=(10_000, 1000)),
        rng.random(rows, chunks=10_000),
    )
    settings = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": "2GB",
    }
    with LocalCluster(n_workers=workers, **settings) as cluster, Client(cluster) as client:
        fit_laplace(np.ones(1000), jacobian[:40_000], residuals[:40_000])  # the workers' imports
        seconds = statistics.median(
            once(lambda: fit_laplace(np.ones(1000), jacobian, residuals))[0] for _ in range(rounds)
        )
        return seconds, max(client.run(peak_memory).values())


def summary_bytes():
    import torch
    from networks import mlp

    from bnn_adapters.torch import fit_laplace
    from bnncore.storage.encoding import encode

    batch = torch.rand(200, 784), torch.randint(10, (200,))
    for structure, subset in (("kron", "all"), ("diag", "all"), ("full", "last_layer")):
        laplace = fit_laplace(
            mlp(), [batch], likelihood="classification", structure=structure, subset=subset
        )
        size = sum(4 * math.prod(x.shape) for x in encode(laplace.posterior.summary)[1].values())
        show(f"784-256-128-10, {structure}, {subset}: one float32 summary", f"{size / 1e6:.2f} MB")


def torch_scaling():
    (one, alone), (two, apart) = torch_seconds(1), torch_seconds(2)
    figures = f"{one / two:.2f} times ({one:.1f} s, {two:.1f} s)"
    show("torch.distributed, Kronecker, 60,000 rows: two ranks over one", figures, "1.6")
    show("The floor: the same shards with nothing sent", f"{alone / apart:.2f} times")


def dask_scaling():
    (one, _), (two, _) = dask_seconds(1, 240_000, 3), dask_seconds(2, 240_000, 3)
    figures = f"{one / two:.2f} times ({one:.1f} s, {two:.1f} s)"
    show("Dask, full, 240,000 x 1,000: two workers over one", figures, "1.6")
    seconds, peak = dask_seconds(2, 2_500_000, 1)
    figures = f"{peak / 1e9:.2f} GB ({seconds:.0f} s)"
    show("Dask, 20 GB (2,500,000 x 1,000): a worker's peak", figures, "2 GB")


if __name__ == "__main__":
    parts = {"torch": torch_scaling, "dask": dask_scaling, "bytes": summary_bytes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    for part in parser.parse_args().parts:
        parts[part]()
