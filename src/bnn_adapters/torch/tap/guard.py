"""Noticing that a model no longer has the weights that a posterior was fitted at."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor, nn

from bnncore import InvalidValueError
from bnncore.backend.pickles import stored

_INTEGERS = {1: torch.int8, 2: torch.int16}
_CHUNK = 2**16
_SMALL_MODEL, SAMPLE = 2**20, 2**10


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_CHUNK,), generator=generator, device="cpu") * 2 + 1).to(device)


def _words(x: Tensor, most: int | None) -> Tensor:
    """The bits of all entries, or of about `most` that are spread evenly, as a flat array."""
    flat = (x if x.layout == torch.strided else x.to_dense()).detach().reshape(-1)
    if most is not None and flat.numel() > most:
        flat = flat[:: flat.numel() // most | 1]  # an odd step does not stay in one column
    flat = flat.clone(memory_format=torch.contiguous_format) if flat.stride() != (1,) else flat
    return flat.view(_INTEGERS.get(x.element_size(), torch.int32))


def digest(x: Tensor, most: int | None = None) -> tuple[torch.Size, torch.dtype, list[int]]:
    """The shape, the dtype and a hash of the `_words`.

    Each word has a random multiplier for its place, and integers add up alike on any device.
    """
    words, multipliers = _words(x, most), _multipliers(x.device)
    chunks = words.split(_CHUNK) if words.numel() > _CHUNK else [words]
    sums = [(chunk * multipliers[: chunk.numel()]).sum() for chunk in chunks]
    return x.shape, x.dtype, torch.stack(sums).tolist() if sums[1:] else [int(sums[0])]


def _version(x: Tensor) -> object:
    return x.is_sparse or x.data_ptr(), x.is_inference() or x._version


def _readable(x: object) -> bool:
    return isinstance(x, Tensor) and not (x.is_quantized or x.is_meta)


@stored
class Guard:
    """Hashes of a model's saved state."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        state = self._state()
        self._most = SAMPLE if sum(x.numel() for x in state.values()) > _SMALL_MODEL else None
        self._digests = {name: digest(x) for name, x in state.items()}
        self._samples = {name: digest(x, SAMPLE) for name, x in state.items() if self._most}
        self._versions = {name: _version(x) for name, x in state.items()}
        self._device = next(model.parameters()).device
        # A cast to float32 cannot be undone to test it, so its result is noted beforehand.
        self._narrowed = {
            name: digest(x.float()) for name, x in state.items() if x.dtype == torch.float64
        }

    def distrust(self, name: str) -> None:
        """Count this array as changed, whatever it holds."""
        self._digests[name] = self._samples[name] = *self._digests[name][:2], []

    def has_moved(self) -> bool:
        """Whether the model has been cast, or has gone to another device."""
        return next(self._model.parameters()).device != self._device or any(
            name in self._digests and x.dtype != self._digests[name][1]
            for name, x in self._state().items()
        )

    def moved(self) -> "Guard":
        """The guard of the model as it is now, which may differ only by a cast or a move."""
        guard = Guard(self._model)
        for name, x in self._same_names().items():
            dtype = self._digests[name][1]
            if x.dtype != dtype and x.is_floating_point() and x.itemsize < 4:
                raise _changed(name, "was rounded to half precision")
            if x.dtype == torch.float32 and name in self._narrowed:
                same = guard._digests[name] == self._narrowed[name]
            else:
                back = x.detach().to_dense().to(dtype)
                same = digest(back) == self._digests[name] and (
                    x.dtype == dtype or torch.equal(back.to(x.dtype), x.to_dense())
                )
            if not same:
                raise _changed(name)
        return guard

    def _same_names(self) -> dict[str, Tensor]:
        state = self._state()
        for name in self._digests | state:
            if name not in state or name not in self._digests:
                raise _changed(name, "was removed" if name in self._digests else "was added")
        return state

    def _state(self) -> dict[str, Tensor]:
        return {k: x for k, x in self._model.state_dict(keep_vars=True).items() if _readable(x)}

    def check(self, in_full: Collection[str] | None) -> None:
        """Raise if the model has changed. Arrays named `in_full` (None: all) are read whole.

        So are those that torch says were written. A fused optimiser or a write through ``.data``
        escapes torch's counter, so the others are read too; in a large model, a sample of each.
        """
        for name, x in self._same_names().items():
            if x.dtype != self._digests[name][1]:
                raise _moved(name)
            version, is_sampled = (
                _version(x),
                self._most and in_full is not None and name not in in_full,
            )
            if not is_sampled or version != self._versions[name]:
                same = digest(x) == self._digests[name]
            else:
                same = digest(x, self._most) == self._samples[name]
            if not same:
                raise _changed(name)
            self._versions[name] = version


def _moved(name: str) -> InvalidValueError:
    return InvalidValueError(
        f"The model's {name!r} has changed its dtype since the fit. Let the posterior follow with "
        "bnncore.convert, or fit again."
    )


def _changed(name: str, how: str = "has changed") -> InvalidValueError:
    return InvalidValueError(f"The model's {name!r} {how} since the fit; fit again.")
