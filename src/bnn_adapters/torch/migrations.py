"""What turns this adapter's pickled objects of formats 1 and 2 into today's."""

import torch

from bnn_adapters.torch.layers.parameters import DrawnParameters
from bnn_adapters.torch.tap.guard import Guard
from bnn_adapters.torch.tap.interface import TorchTap, on_host
from bnn_adapters.torch.tap.orders import KnownOrders
from bnncore.backend.pickles import State, forward_paths, migration
from bnncore.networks.witness import Witness


def _checksum(x: torch.Tensor) -> int:
    """As format 1 had it."""
    words = x.detach().reshape(-1).view(getattr(torch, f"int{8 * x.itemsize}"))
    return int(words.sum(dtype=words.dtype))


def _from_format_1(state: State) -> State:
    """A new tap of the same model and parts, which refuses arrays that had changed by then."""
    names = [name for part in state["parts"] for name in part.parameters]
    tap, arrays = TorchTap(state["_model"], names, trainable=names), state["_model"].state_dict()
    for name, checksum in state["_guard"]._checksums.items():
        if _checksum(arrays[name]) != checksum:
            tap._guard.distrust(name)
    return vars(tap) | {"parts": state["parts"]}


@migration(TorchTap)
def _(state: State) -> State:
    if hasattr(state["_guard"], "_checksums"):
        return _from_format_1(state)
    if probe := state["_guard"].__dict__.pop("_probe", None):  # format 2 kept the witness there
        inputs, outputs = probe[:2]
        state["_witness"] = Witness.of(inputs, on_host(outputs), torch.finfo(outputs.dtype).eps)
    return state | {"_known": KnownOrders()}


@migration(Guard)
def _(state: State) -> State:
    return {"_device": None, "_narrowed": {}} | state


@migration(DrawnParameters)
def _(state: State) -> State:
    return {"apart": ()} | state


def forward_old_paths() -> None:
    """Call it once all modules are imported, since some of the paths still exist."""
    paths = "conversion convolutions derivatives guard layers models parameters pbp runner tap"
    forward_paths("bnn_adapters.torch", paths)
