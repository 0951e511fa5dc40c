"""What goes wrong on one rank raises on all. Two real processes over gloo run every case."""

import datetime
import json
import os

import pytest
import torch
import torch.distributed as dist
from at_defaults import fit, fitted_loss, randn
from language_models import WithLoss, own_loss, tokens
from positions import seeded
from torch import nn

from bnncore import BnnError

X, LABELS, IDS = randn(12, 3), torch.arange(12) % 3, tokens(words=7)
# The arguments of rank 1 alone, and a word that the errors of both ranks must have.
FAULTS = {
    "a negative class weight": ({"class_weight": [1.0, -1.0, 1.0]}, "class_weight"),
    "too few class weights": ({"class_weight": [1.0, 1.0]}, "class_weight"),
    "an unknown structure": ({"structure": "kronn"}, "kronn"),
    "an unknown likelihood": ({"likelihood": "clasification"}, "clasification"),
    "an unknown layer": ({"subset": ["absent"]}, "absent"),
    "a negative prior": ({"prior_precision": -1.0}, "prior"),
    "row numbers in a batch": ({"batches": [(X, LABELS, torch.arange(12))]}, "sample_weight"),
    "another prior": ({"prior_precision": 2.0}, "prior"),
    "another prior mean": ({"prior_mean": 0.5}, "prior"),
}


def outcome(call, *args, **options):
    """Each case has its own group, so that a rank which is left waiting spoils no other case."""
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=10))
    try:
        return {"loss": fitted_loss(call(*args, **options, group=group))}
    except Exception as error:
        return {"ours": isinstance(error, BnnError), "message": str(error)}


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank
    )
    model, found = seeded(nn.Linear, 3, 3), {}
    sound = {"batches": [(X, LABELS)], "likelihood": "classification", "class_weight": [1.0] * 3}
    for name, (changes, _) in FAULTS.items():
        found[name] = outcome(fit, model, **sound | (changes if rank else {}))
    for short in (0, 1):
        ids = IDS[:, :1] if rank == short else IDS
        data = [{"input_ids": ids, "labels": ids}]
        found[f"one token on {short}"] = outcome(
            fit, seeded(WithLoss, True), data, "classification"
        )
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(rank_main, (folder,), 2)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", FAULTS)
def test_every_rank_raises_and_names_the_cause(ranks, name):
    for found in ranks:
        assert found[name].get("ours"), found[name]
        assert FAULTS[name][1] in found[name]["message"]


@pytest.mark.parametrize("short", [0, 1])
def test_a_rank_whose_rows_have_one_token_follows_the_others_alignment(ranks, short):
    wanted = own_loss(seeded(WithLoss, True), {"input_ids": IDS, "labels": IDS}, shifts=True)
    for found in ranks:
        assert found[f"one token on {short}"] == {"loss": pytest.approx(wanted)}
