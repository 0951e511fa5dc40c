"""Noticing that a model's weights are no longer those that a posterior was fitted at."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from bnncore.errors import InvalidValueError

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksum(x: Tensor) -> int:
    """The wrapped sum of the bits, which is the same for any device and order of summing."""
    bits = x.detach().reshape(-1).view(_INTEGERS[x.element_size()])
    return int(bits.sum(dtype=bits.dtype))


def _version(x: Tensor) -> object:
    return x.data_ptr(), x.is_inference() or x._version


class Guard:
    """The checksums of a model's floating-point state."""

    def __init__(self, model: nn.Module) -> None:
        self._model, state = model, self._state(model)
        self._checksums = {name: _checksum(x) for name, x in state.items()}
        self._versions = {name: _version(x) for name, x in state.items()}

    @staticmethod
    def _state(model: nn.Module) -> dict[str, Tensor]:
        items = model.state_dict(keep_vars=True).items()
        return {name: x for name, x in items if isinstance(x, Tensor) and x.is_floating_point()}

    def check(self, always: Collection[str] | None) -> None:
        """Read the arrays named in `always` (None is all), and those that torch says were written.

        A fused optimiser or a write through ``.data`` leaves torch's own counter as it was.
        """
        for name, x in self._state(self._model).items():
            if always is None or name in always or _version(x) != self._versions.get(name):
                if _checksum(x) != self._checksums.get(name):
                    raise InvalidValueError(
                        f"The model's {name!r} has changed since the fit; fit again."
                    )
                self._versions[name] = _version(x)
