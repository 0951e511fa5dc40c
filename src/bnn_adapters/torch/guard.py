"""Noticing that a model is no longer the one that a posterior was fitted at."""

import functools
from collections.abc import Collection, Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from bnn_adapters.torch.forward import Forward
from bnn_adapters.torch.inputs import map_tensors
from bnn_adapters.torch.runner import Runner
from bnncore import InvalidValueError

_INTEGERS = {1: torch.int8, 2: torch.int16}
_CHUNK = 2**16
_SMALL_MODEL, _SAMPLE = 2**20, 2**10


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_CHUNK,), generator=generator, device="cpu") * 2 + 1).to(device)


def _digest(x: Tensor, most: int | None = None) -> tuple[torch.Size, torch.dtype, list[int]]:
    """The shape, the dtype and a hash of all entries, or of about `most` that are spread evenly.

    Each word has a random multiplier for its place, and integers add up alike on any device.
    """
    flat = x.detach().to_dense().reshape(-1)
    if most is not None and len(flat) > most:
        flat = flat[:: len(flat) // most | 1]  # an odd step does not stay in one column
    words = flat.clone(memory_format=torch.contiguous_format) if flat.stride() != (1,) else flat
    words, multipliers = (
        words.view(_INTEGERS.get(x.element_size(), torch.int32)),
        _multipliers(x.device),
    )
    sums = [(chunk * multipliers[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    return x.shape, x.dtype, torch.stack(sums).tolist()


def _version(x: Tensor) -> object:
    return x.is_sparse or x.data_ptr(), x.is_inference() or x._version


def _readable(x: object) -> bool:
    return isinstance(x, Tensor) and not (x.is_quantized or x.is_meta)


class Guard:
    """Hashes of a model's saved state, and a record of its other settings."""

    # A guard from an old pickle has neither.
    _device: torch.device | None = None
    _narrowed: Mapping[str, object] = MappingProxyType({})

    def __init__(self, runner: Runner) -> None:
        self._runner, self._model = runner, runner.model
        self._probe: tuple[object, Tensor, bool, torch.dtype] | None = None
        state = self._state()
        self._most = _SAMPLE if sum(x.numel() for x in state.values()) > _SMALL_MODEL else None
        self._digests = {name: _digest(x) for name, x in state.items()}
        self._samples = {name: _digest(x, self._most) for name, x in state.items()}
        self._versions = {name: _version(x) for name, x in state.items()}
        self._settings = self._read_settings()
        self._device = runner.like.device
        # A cast to float32 cannot be undone to test it, so its result is noted beforehand.
        self._narrowed = {
            name: _digest(x.float()) for name, x in state.items() if x.dtype == torch.float64
        }

    def remember(self, run: Forward) -> None:
        """Keep a few rows and their outputs, to tell later whether a changed setting matters."""
        kind = run.outputs.device.type
        enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        self._probe = run.inputs, run.outputs.detach(), enabled, dtype

    def has_moved(self) -> bool:
        """Whether the model has been cast, or has gone to another device."""
        return next(self._model.parameters()).device != self._device or any(
            name in self._digests and x.dtype != self._digests[name][1]
            for name, x in self._state().items()
        )

    def moved(self, runner: Runner) -> "Guard":
        """The guard of the model as it is now, which may differ only by a cast or a move."""
        guard = Guard(runner)
        for name, x in self._same_names().items():
            dtype = self._digests[name][1]
            if x.dtype != dtype and x.is_floating_point() and x.itemsize < 4:
                raise _changed(name, "was rounded to half precision")
            if x.dtype == torch.float32 and name in self._narrowed:
                same = guard._digests[name] == self._narrowed[name]
            else:
                back = x.detach().to_dense().to(dtype)
                same = _digest(back) == self._digests[name] and (
                    x.dtype == dtype or torch.equal(back.to(x.dtype), x.to_dense())
                )
            if not same:
                raise _changed(name)
        if self._probe is not None:
            inputs, wanted, enabled, autocast = self._probe
            like = runner.like
            inputs = map_tensors(
                lambda x: x.to(like.device, like.dtype if x.is_floating_point() else None), inputs
            )
            guard._probe = inputs, wanted.to(like.device), enabled, autocast
        guard._settings = self._settings
        guard._check_settings()
        return guard

    def _same_names(self) -> dict[str, Tensor]:
        state = self._state()
        for name in self._digests | state:
            if name not in state or name not in self._digests:
                raise _changed(name, "was removed" if name in self._digests else "was added")
        return state

    def _state(self) -> dict[str, Tensor]:
        return {k: x for k, x in self._model.state_dict(keep_vars=True).items() if _readable(x)}

    def _read_settings(self) -> dict[str, object]:
        """The modules' types, hooks, plain attributes and unsaved buffers.

        A change here may or may not change the outputs, since some of these are caches.
        """
        settings: dict[str, object] = {}
        for name, module in self._model.named_modules():
            settings[name] = type(module)
            attributes = vars(module) | dict(module.named_buffers(recurse=False))
            for key, value in attributes.items():
                label = f"{name}.{key}".lstrip(".")
                if isinstance(value, int | float | str | tuple | None) and key != "training":
                    settings[label] = repr(value)
                elif key in ("_forward_hooks", "_forward_pre_hooks"):
                    settings[label] = tuple(value)
                elif callable(value):
                    settings[label] = id(value)
                elif label not in self._digests and _readable(value):
                    settings[label] = _version(value), _digest(value, _SAMPLE)
        return settings

    def check(self, in_full: Collection[str] | None) -> None:
        """Raise if the model has changed.

        This reads every entry of the arrays that `in_full` names (None names them all), and of
        those that torch says were written. A fused optimiser or a write through ``.data`` leaves
        torch's own counter as it was, so the other arrays are read too; in a large model, only a
        sample of each.
        """
        for name, x in self._same_names().items():
            if x.dtype != self._digests[name][1]:
                raise _moved(name)
            if in_full is None or name in in_full or _version(x) != self._versions[name]:
                same = _digest(x) == self._digests[name]
            else:
                same = _digest(x, self._most) == self._samples[name]
            if not same:
                raise _changed(name)
            self._versions[name] = _version(x)
        self._check_settings()

    def _check_settings(self) -> None:
        old, new = self._settings, self._read_settings()
        names = [name for name in old | new if old.get(name) != new.get(name)]
        if self._probe is None:  # with no outputs to compare yet, only a module counts
            if modules := [name for name in names if isinstance(old.get(name), type)]:
                raise _changed(modules[0])
        elif names:
            inputs, wanted, enabled, dtype = self._probe
            try:
                with self._runner.evaluating(), torch.autocast(wanted.device.type, dtype, enabled):
                    run = self._runner.run(inputs, False)
                slack = max(run.epsilon, torch.finfo(wanted.dtype).eps) ** 0.75
                torch.testing.assert_close(
                    run.outputs.to(wanted.dtype),
                    wanted,
                    rtol=slack,
                    atol=slack * float(wanted.abs().median()),
                )
            except Exception as error:
                raise _changed(names[0]) from error
        self._settings = new


def _moved(name: str) -> InvalidValueError:
    return InvalidValueError(
        f"The model's {name!r} has changed its dtype since the fit. Let the posterior follow with "
        "bnncore.convert, or fit again."
    )


def _changed(name: str, how: str = "has changed") -> InvalidValueError:
    return InvalidValueError(f"The model's {name!r} {how} since the fit; fit again.")
