"""Adding up the ranks' summaries with ``torch.distributed``."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from bnncore import InvalidValueError, NetworkLaplace, ShapeError, Summary
from bnncore.backend.inputs import accept
from bnncore.backend.transfer import map_arrays, to_backend
from bnncore.extend import Array, Tap
from bnncore.maths.decompositions import change, undefined
from bnncore.networks.defaults import fit_with
from bnncore.networks.fingerprint import fingerprint
from bnncore.networks.fitting import Settings, first_inputs, suited
from bnncore.networks.readout import Readout
from bnncore.networks.shards import summarize_shared
from bnncore.networks.stream import Stream
from bnncore.posterior.level.estimate import Team
from bnncore.storage.encoding import decode, encode

T = TypeVar("T")
Group: TypeAlias = "dist.ProcessGroup | None"
_PRIOR = "whether prior_precision and noise_variance are given"
_SUMMED = ("root.curvature", "root.totals", "root.gradient")


def _own_copy(x: Array) -> Array:
    """A copy that the reduction may overwrite."""
    return cast("torch.Tensor", x).detach().clone(memory_format=torch.contiguous_format)


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A context in which objects are sent from this GPU. NCCL takes the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _carrier(own: torch.device, kind: str, group: Group) -> torch.device:
    """The device to add on: of this `kind`, if the group's backend serves it.

    The ranks must use one kind, since a group may have another backend for each.
    """
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    kind = kind if kind in served else served[0]
    return own if own.type == kind else torch.device(kind)


def _from_all(value: T, group: Group) -> list[T]:
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _on_all(action: Callable[[], T], group: Group) -> T:
    """The result of this rank's `action`. If it fails on one rank, every rank raises."""
    try:
        result = action()
    except Exception as error:  # the other ranks must hear of it, or they would wait for ever
        _from_all(f"{type(error).__name__}: {error}", group)
        raise
    for rank, message in enumerate(_from_all("", group)):
        if message:
            raise InvalidValueError(f"The fit failed on rank {rank}. {message}")
    return result


class _Ranks(Team):
    def __init__(self, group: Group) -> None:
        self._group, self.rank = group, dist.get_rank(group)

    def run(self, action: Callable[[], T]) -> T:
        return _on_all(action, self._group)

    def gather(self, action: Callable[[], T]) -> list[T]:
        return _from_all(self.run(action), self._group)


def _agreed(value: T | None, what: str, group: Group) -> T:
    """The value that all ranks with rows have. Every rank raises alike if they differ."""
    values = {rank: own for rank, own in enumerate(_from_all(value, group)) if own is not None}
    if not values:
        raise ShapeError("Every rank's shard is empty.")
    first = min(values)
    for rank, own in values.items():
        if own != values[first]:
            raise InvalidValueError(f"Ranks {first} and {rank} differ in {what}.")
    return values[first]


def all_reduce(
    summary: Summary | None, *, group: Group = None, device: str | torch.device = "cpu"
) -> Summary:
    """Add up the summaries of all ranks.

    The ranks first agree on the layout, so a mismatch raises on all of them and hangs none.

    Parameters
    ----------
    summary
        This rank's `Summary` of tensors, or None if it has no rows. Its curvature must add array
        by array, as full, diagonal and Kronecker curvature do.
    group
        A ``torch.distributed`` group. The default is all ranks.
    device
        Where a rank with no rows gets the result.

    Returns
    -------
    The sum, on every rank.
    """
    own = torch.device(device) if summary is None else cast("torch.Tensor", summary.totals).device
    with _current(own):
        return _all_reduce(summary, group, own)


def _all_reduce(summary: Summary | None, group: Group, device: torch.device) -> Summary:
    arrays = dict[str, torch.Tensor]()

    def describe() -> tuple[Any, ...] | None:
        if summary is None:
            return None
        sums = [block.plain_sum() for block in summary.curvature]
        blocks = tuple(plain or own for plain, own in zip(sums, summary.curvature, strict=True))
        pairs = zip(sums, summary.block_structures, strict=True)
        refused = sorted({own.name for plain, own in pairs if plain is None or own.passes > 1})
        if refused:
            raise InvalidValueError(
                f'{refused} curvature is no plain sum; use "full", "diag" or "kron".'
            )
        tree, found = encode(map_arrays(_own_copy, replace(summary, curvature=blocks)))
        arrays.update(cast("dict[str, torch.Tensor]", found))
        settings = {name: x.tolist() for name, x in arrays.items() if not name.startswith(_SUMMED)}
        return tree, {name: (x.shape, x.dtype) for name, x in arrays.items()}, settings

    layout = _on_all(describe, group)
    what = "layers, structure, likelihood, noise or dtype"
    tree, shapes, settings = _agreed(layout, what, group)
    kinds = _from_all(None if summary is None else device.type, group)
    carrier = _carrier(device, next(filter(None, kinds)), group)
    for name, (shape, dtype) in shapes.items():
        if name in settings:
            arrays.setdefault(name, torch.tensor(settings[name], dtype=dtype, device=device))
            continue
        if summary is None:
            arrays[name] = torch.zeros(shape, dtype=dtype, device=carrier)
        carried = arrays[name].to(carrier)
        dist.all_reduce(carried, group=group)
        arrays[name] = carried.to(device)
    total: Summary = decode(tree, arrays)
    return total


def _share_buffers(model: object) -> None:
    """Give each rank the buffers of the first, as ``DistributedDataParallel``'s forward would.

    After training, each rank's BatchNorm has seen its own last batch.
    """
    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers:
                for buffer in module.modules_buffers:
                    dist.broadcast(buffer, group=module.process_group, group_src=0)


def _total(tap: Tap, group: Group, summarize: Callable[[], Summary | None]) -> Summary:
    """Summarise this rank's batches, and add those of all the others."""
    summary = _on_all(summarize, group)
    _agreed(fingerprint(tap), "the model's parameters or buffers", group)
    shifts = set(_from_all(tap.readout.shift_labels, group)) - {None}  # a rank may have no labels
    if len(shifts) == 1:
        tap.readout = replace(tap.readout, shift_labels=shifts.pop())
    own = None if summary is None else vars(tap.readout)
    what = "class_weight or another argument about the outputs"
    tap.readout = Readout(**_agreed(own, what, group))
    tap.parts = _agreed(tap.parts or None, "how the model uses its parameters", group)
    device = cast("torch.Tensor", tap.weights()).device
    selects = summary is not None and any(block._is_selection for block in summary.curvature)
    if not any(_from_all(selects, group)):
        return all_reduce(summary, group=group, device=device)
    shares = _from_all(summary and to_backend(summary, "torch", device="cpu"), group)
    first, *others = (to_backend(own, "torch", device=device) for own in shares if own)
    return sum(others, first)


def fit_shards(
    model: object, read: Callable[[], tuple[Tap, Settings]], batches: Iterable[object], group: Group
) -> NetworkLaplace[torch.Tensor]:
    """The posterior of all ranks' batches. `read` checks this rank's arguments."""

    def start() -> tuple[Tap, Settings, Stream, dict[str, str] | None]:
        (tap, settings), stream = read(), Stream(batches)
        with tap.evaluating():
            inputs = first_inputs(tap, stream)
            return tap, settings, stream, None if inputs is None else suited(tap, inputs, settings)

    _share_buffers(model)
    first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    with _current(torch.device("cpu") if first is None else first.device):
        tap, settings, stream, own = _on_all(start, group)
        structures = settings._structures(_agreed(own, "the structure that suits the model", group))
        _agreed({key: x.name for key, x in structures.items()}, "structure", group)
        dtypes = [x.dtype for x in tap.state().values() if x.dtype.is_floating_point]
        epsilon, add = max(torch.finfo(dtype).eps for dtype in dtypes), partial(_total, tap, group)
        _agreed((settings.prior_precision is None, settings.noise_variance is None), _PRIOR, group)

        def summarize(tap: Tap, stream: Stream, settings: Settings) -> Summary:
            total = summarize_shared(tap, stream, settings, add, epsilon)
            return _tracking(total, settings.noise_variance)

        settings = replace(settings, structure=structures)
        laplace = fit_with(tap, settings, stream, summarize, _Ranks(group))
        _require_same_prior(laplace, [part.size for part in tap.parts], group)
    return laplace


def _require_same_prior(
    laplace: NetworkLaplace[torch.Tensor], sizes: list[int], group: Group
) -> None:
    """Compare sums over each layer. An earlier posterior's rounding may differ by rank."""
    centre = torch.zeros_like(laplace.mean) + (
        0 if laplace.prior_mean is None else laplace.prior_mean
    )
    pieces = torch.stack([laplace.prior.diagonal(), centre, centre.abs()]).detach().split(sizes, 1)
    first, *others = _from_all(torch.stack([x.double().sum(1) for x in pieces]).cpu(), group)
    for rank, own in enumerate(others, 1):
        if not torch.allclose(own, first, rtol=1e-5, atol=0):
            raise InvalidValueError(f"Ranks 0 and {rank} differ in prior_precision or prior_mean.")


def _tracking(total: Summary, noise: object) -> Summary:
    """The sum with its gradient in the caller's noise, which the reduction has cut off."""
    fitted = cast("torch.Tensor | None", total.likelihood.observation_noise())
    if fitted is None or not (isinstance(noise, torch.Tensor) and noise.requires_grad):
        return total
    moved = change(noise.to(fitted)).reshape(fitted.shape)
    if moved.ndim:  # the ratios of several noises are inside the sums, so that gradient is lost
        moved = undefined(1, torch.ones_like(moved, dtype=torch.bool), moved)
    call, _ = accept(like=total.totals)
    return replace(total, likelihood=total.likelihood.with_noise(call, fitted + moved))
