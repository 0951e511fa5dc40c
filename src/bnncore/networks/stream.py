"""Batches as people have them, and passes over a loader that may be readable only once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple, cast

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.errors import BnnError, InvalidValueError, ShapeError
from bnncore.networks.tap import Tap
from bnncore.posterior.batch import iterate

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_ALIGNED, _WEIGHT = "shift_labels", "sample_weight"
RESERVED_KEYS = (*TARGET_KEYS, _ALIGNED, _WEIGHT)
POSITIONAL = "*"
"""The key of the inputs that have no names, in a dict that also has the model's ``labels``."""
SEVERAL_INPUTS = (
    "A batch's third item is its sample_weight. For a model that takes several inputs, put them "
    "in a tuple of their own: ((x, t), y)."
)
_OTHER_BATCHES = (
    "Put a single batch in a list. For batches of another kind, say how to read them, as with "
    "unpack=lambda batch: (batch, batch.y)."
)


class Batch(NamedTuple):
    """A batch that has been read. Targets that are `aligned` with the outputs are never shifted."""

    inputs: Any
    targets: Any
    weight: Any = None
    aligned: bool = False

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        """The parts of a tuple or a dict, as they are."""
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, Mapping):
            keys = [key for key in TARGET_KEYS if key in batch]
            keys = [_ALIGNED] if _ALIGNED in batch and len(keys) < 2 else keys
            if len(keys) != 1:
                raise ShapeError(
                    f"A batch has the keys {list(batch)}, but its targets need exactly one of "
                    f"{TARGET_KEYS}. An input of such a name goes in a batch (inputs, targets)."
                )
            inputs = {key: x for key, x in batch.items() if key not in RESERVED_KEYS}
            return cls(inputs, batch[keys[0]], batch.get(_WEIGHT), _ALIGNED in batch)
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            too_long = isinstance(batch, tuple | list) and len(batch) > 3
            raise ShapeError(
                "Each batch must be (inputs, targets), (inputs, targets, sample_weight) or a dict, "
                f"not this {type(batch).__name__}. "
                + (SEVERAL_INPUTS if too_long else _OTHER_BATCHES)
            )
        if batch[0] is None or batch[1] is None:
            raise ShapeError("A batch needs inputs and targets, but has None for one of them.")
        return cls(*batch)


def _unpacked(tap: Tap, batch: object) -> object:
    """What the fit's ``unpack`` makes of a batch, if it has one."""
    if tap._unpack is None:
        return batch
    try:
        found = tap._unpack(batch)
    except Exception as error:
        kind = type(batch).__name__
        raise InvalidValueError(f"unpack cannot read this {kind}: {error!r}") from error
    if not isinstance(found, tuple | list) or len(found) not in (2, 3):
        raise ShapeError(
            "unpack must return (inputs, targets) or (inputs, targets, sample_weight), not this "
            f"{type(found).__name__}."
        )
    return found


def _holds_arrays(x: object) -> bool:
    """Whether `x` is more than numbers in nested lists."""
    if isinstance(x, tuple | list):
        return bool(x) and _holds_arrays(x[0])
    return not isinstance(x, Number | str | None) and getattr(x, "ndim", 1) > 0


def _is_numpy(x: object) -> bool:
    return isinstance(x, numpy().ndarray)


def is_loader(x: object) -> bool:
    """Whether `x` gives batches. A list of arrays is one batch, as is all that can be indexed."""
    if isinstance(x, list):
        is_table = bool(x) and isinstance(x[0], list) and all(map(_is_numpy, x[0]))
        return _holds_arrays(x) and not (is_table or hasattr(x[0], "shape"))
    return isinstance(x, Iterable) and not (hasattr(x, "__getitem__") or hasattr(x, "shape"))


def inputs_of(tap: Tap, batch: object) -> object:
    """The inputs in a loader's batch, which need not have targets."""
    batch = _unpacked(tap, batch)
    return batch[0] if isinstance(batch, tuple | list) and batch else batch


def read_batch(tap: Tap, given: object) -> Batch:
    """A batch in the tap's arrays."""
    if isinstance(given, Batch):
        return given
    given = _unpacked(tap, given)
    batch, weight = Batch.of(given), cast(Any, None)
    if batch.weight is not None:
        try:
            weight = tap.convert(batch.weight, _WEIGHT)
        except BnnError as error:
            error.args = (f"{error.args[0]} {SEVERAL_INPUTS}",)
            raise
    counts = hasattr(weight, "dtype") and backend_of(weight).xp.isdtype(weight.dtype, "integral")
    if counts and not isinstance(given, Mapping):
        raise InvalidValueError(
            f"{SEVERAL_INPUTS} This one holds whole numbers, as labels and row numbers do. If they "
            'are weights, give them as floats, or under "sample_weight" in a dict.'
        )
    inputs, targets = tap.convert(batch.inputs, "inputs"), tap.convert(batch.targets, "targets")
    return Batch(inputs, targets, weight, batch.aligned)


def has_decoder_inputs(inputs: object) -> bool:
    return isinstance(inputs, Mapping) and any(str(k).startswith("decoder_input") for k in inputs)


def with_labels(inputs: object, labels: object) -> dict[str, object]:
    return {**(inputs if isinstance(inputs, Mapping) else {POSITIONAL: inputs}), "labels": labels}


def model_inputs(tap: Tap, inputs: object, labels: object) -> object:
    """What the model is called with. An encoder-decoder may feed its decoder the labels."""
    if not tap.readout.decodes or has_decoder_inputs(inputs):
        return inputs
    if labels is None or tap.readout.classes:
        raise InvalidValueError(
            "The model is an encoder-decoder, so its inputs must be a dict with decoder_input_ids, "
            "or with labels that are tokens."
        )
    return with_labels(inputs, tap.convert(labels, "targets"))


class Stream:
    """A loader whose first batches can be looked at without losing them."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.source: Any = batches
        self._open: Iterator[Any] | None = iterate(batches)
        self._seen: list[Any] = []
        self.repeats = self._open is not batches
        """Whether it can be read more than once."""

    def first(self, tap: Tap) -> Batch | None:
        """The first batch that has rows. The next pass gives it again."""
        self._open = iterate(self.source) if self._open is None else self._open
        for index, given in enumerate(itertools.chain(self._seen[:], self._open)):
            self._seen[index : index + 1] = [given]
            if tap.count_rows((batch := read_batch(tap, given)).inputs):
                return batch
        return None

    def __iter__(self) -> Iterator[Any]:
        seen, rest, self._seen, self._open = self._seen, self._open, [], None
        return itertools.chain(seen, self.source if rest is None else rest)

    def __len__(self) -> int:
        return len(self.source)  # for a progress bar

    def keep(self, tap: Tap) -> None:
        """Make it repeat, by holding an iterator's batches as they are read."""
        if not self.repeats:
            self.source, self.repeats = _Kept(tap, iter(self)), True


class _Kept:
    """Copies of an iterator's batches, since a generator may fill the same buffers again."""

    def __init__(self, tap: Tap, batches: Iterator[Any]) -> None:
        self._tap, self._rest, self._held = tap, batches, list[Batch]()

    def __iter__(self) -> Iterator[Batch]:
        yield from self._held[:]
        for given in self._rest:
            *arrays, aligned = read_batch(self._tap, given)
            copies = (x if x is None else self._tap.copy(x) for x in arrays)
            self._held.append(Batch._make([*copies, aligned]))
            yield self._held[-1]
