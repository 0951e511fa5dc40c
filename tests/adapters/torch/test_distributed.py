"""Real processes over gloo on the loopback interface."""

import datetime
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch_models import batches, make
from unit_level import fit_torch as fit_laplace

import bnn_adapters.torch
import bnncore
from bnncore.extend import Kernel, Kronecker

SHARDS = [slice(0, 0), slice(0, 1), slice(1, 40)]


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=60), len(SHARDS), rank
    )
    model, x = make("residual sequence", rows=40)
    y = torch.randn(40, 3).double()
    own = batches(8, x[SHARDS[rank]], y[SHARDS[rank]]) if rank else []
    settings = {"likelihood": "regression", "subset": "all", "noise_variance": [0.5, 1, 2]}
    by_layer = {"head": Kronecker(largest_factor=3), "inner": "full", "*": "ekfac"}
    for structure in ("full", "diag", "kron", "ekfac", "kernel", by_layer):
        shared = fit_laplace(
            model, iter(own), structure=structure, group=dist.group.WORLD, **settings
        )
        alone = fit_laplace(model, [(x, y)], structure=structure, **settings)
        torch.testing.assert_close(
            shared.predict(x).total_variance, alone.predict(x).total_variance, rtol=1e-11, atol=0
        )
        torch.testing.assert_close(
            shared.log_marginal_likelihood(), alone.log_marginal_likelihood(), rtol=1e-12, atol=0
        )

    # Fewer than 120 gradients span the head's weights, so a smaller basis loses nothing.
    head = settings | {"subset": "last_layer"}
    shared = fit_laplace(model, own, structure=Kernel(60), group=dist.group.WORLD, **head)
    alone = fit_laplace(model, [(x, y)], structure="full", **head)
    torch.testing.assert_close(shared.covariance(), alone.covariance())

    for likelihood, targets in (("regression", y), ("binary", y > 0), ("poisson", y.abs().round())):
        shard = batches(8, x[SHARDS[rank]], targets[SHARDS[rank]]) if rank else []
        default = functools.partial(bnn_adapters.torch.fit_laplace, model, likelihood=likelihood)
        shared, alone = default(iter(shard), group=dist.group.WORLD), default([(x, targets)])
        assert str(shared) == str(alone) and "(chosen)" in str(alone)
        torch.testing.assert_close(
            shared.predict(x).log_prob(targets), alone.predict(x).log_prob(targets)
        )

    table, tokens = make("tied", rows=40)
    words = batches(8, tokens[SHARDS[rank]], y[SHARDS[rank]]) if rank else []
    shared = fit_laplace(table, words, group=dist.group.WORLD, **settings)
    alone = fit_laplace(table, [(tokens, y)], **settings)
    torch.testing.assert_close(shared.covariance(), alone.covariance(), rtol=1e-10, atol=1e-13)

    # A parallel model's own forward pass would wait for the rank that has no rows.
    net = nn.Sequential(nn.Linear(2, 4), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 3))
    parallel = nn.parallel.DistributedDataParallel(net.double())
    parallel(x[rank::3]).sum().backward()  # each rank's running statistics are now its own
    shared = fit_laplace(parallel, own, group=dist.group.WORLD, **settings)
    alone = fit_laplace(net, [(x, y)], **settings)
    torch.testing.assert_close(shared.covariance(), alone.covariance(), rtol=1e-10, atol=1e-13)
    if rank == 1:
        torch.testing.assert_close(shared.predict(x).variance, alone.predict(x).variance)

    # Every rank raises, and none waits for another.
    for loader, changes, words in (
        ([(x * (torch.nan if rank == 1 else 1), y)], {}, "NaN"),
        ([(x, y)], {"structure": "diag" if rank else "kron"}, "differ"),
        ([(x, y[:, :1])], {"output_classes": [rank], "noise_variance": 1}, "about the outputs"),
        ([(x, y)], {"structure": "lowrank"}, "does not add"),
        ([(x, y)], {"structure": "qr"}, "no plain sum"),
        ([], {}, "empty"),
        ([], {"noise_variance": None}, "empty"),
        ([(x, y)], {"prior_precision": rank or None}, "are given"),
        ([(x * (torch.nan if rank == 1 else 1), y)], {"noise_variance": None}, "NaN"),
        (own, {"likelihood": lambda f, y: -((f - y) ** 2), "noise_variance": 1}, "plain class"),
    ):
        with pytest.raises(bnncore.BnnError, match=words):
            fit_laplace(model, loader, group=dist.group.WORLD, **settings | changes)
    model.head.bias.data += rank
    with pytest.raises(bnncore.InvalidValueError, match="differ in the model"):
        fit_laplace(model, own, group=dist.group.WORLD, **settings)
    dist.destroy_process_group()


def test_uneven_and_empty_shards_equal_one_process(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), len(SHARDS))
