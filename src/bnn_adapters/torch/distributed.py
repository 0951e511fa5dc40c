"""Adding up the ranks' summaries with ``torch.distributed``."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bnncore.arrays.transfer import map_arrays
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.networks.fitting import Settings, summarize_model
from bnncore.networks.laplace import fingerprint
from bnncore.networks.tap import Tap
from bnncore.posterior.summary import Summary
from bnncore.storage.encoding import decode, encode

_SUMMED = ("root.curvature", "root.totals")


def _from_all(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _agreed(value: Any, what: str, group: Any) -> Any:
    """The value that all ranks with rows have. Every rank raises alike if they differ."""
    values = {rank: own for rank, own in enumerate(_from_all(value, group)) if own is not None}
    if not values:
        raise ShapeError("Every rank's shard is empty.")
    first = min(values)
    for rank, own in values.items():
        if own != values[first]:
            raise InvalidValueError(f"Ranks {first} and {rank} differ in {what}.")
    return values[first]


def all_reduce(summary: Summary | None, *, group: Any = None, device: Any = "cpu") -> Summary:
    """The sum of every rank's `Summary` of tensors, on every rank.

    A rank with no rows passes None, and gets the result on `device`. Full, diagonal and Kronecker
    curvature can be reduced. The ranks first agree on the layout, so a mismatch raises on all of
    them and hangs none.
    """
    layout, arrays = None, dict[str, torch.Tensor]()
    if summary is not None:
        sums = [block.plain_sum() for block in summary.curvature]
        blocks = tuple(plain or own for plain, own in zip(sums, summary.curvature, strict=True))
        pairs = zip(sums, summary.block_structures, strict=True)
        refused = sorted({own.name for plain, own in pairs if plain is None or own.passes > 1})
        # Copies, which the reduction may overwrite.
        own = map_arrays(
            lambda x: x.detach().clone(memory_format=torch.contiguous_format),
            replace(summary, curvature=blocks),
        )
        tree, arrays = encode(own)
        settings = {name: x.tolist() for name, x in arrays.items() if not name.startswith(_SUMMED)}
        shapes = {name: (x.shape, x.dtype) for name, x in arrays.items()}
        layout = tree, shapes, settings, refused
    tree, shapes, settings, refused = _agreed(
        layout, "layers, structure, likelihood, noise or dtype", group
    )
    if refused:
        raise InvalidValueError(
            f'{refused} curvature is no plain sum; use "full", "diag" or "kron".'
        )
    for name, (shape, dtype) in shapes.items():
        if name in settings:
            arrays.setdefault(name, torch.tensor(settings[name], dtype=dtype, device=device))
            continue
        if summary is None:
            arrays[name] = torch.zeros(shape, dtype=dtype, device=device)
        dist.all_reduce(arrays[name], group=group)
    total: Summary = decode(tree, arrays)
    return total


def share_buffers(model: Any) -> None:
    """Give each rank the buffers of the first, as ``DistributedDataParallel``'s forward would.

    After training, each rank's BatchNorm has seen its own last batch.
    """
    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers:
                for buffer in module.modules_buffers:
                    dist.broadcast(buffer, group=module.process_group, group_src=0)


def summarize_shards(tap: Tap, batches: Iterable[Any], settings: Settings, group: Any) -> Summary:
    """Summarise this rank's batches, and add those of all the others."""
    summary, failure = None, None
    try:
        summary = summarize_model(tap, batches, settings)
    except Exception as error:  # the other ranks must hear of it, or they would wait for ever
        failure = error
    messages = _from_all(failure and f"{type(failure).__name__}: {failure}", group)
    if failure is not None:
        raise failure
    for rank, message in enumerate(messages):
        if message:
            raise InvalidValueError(f"The fit failed on rank {rank}. {message}")
    _agreed(fingerprint(tap), "the model's parameters or buffers", group)
    tap.parts = _agreed(tap.parts or None, "how the model uses its parameters", group)
    return all_reduce(summary, group=group, device=tap.weights().device)
