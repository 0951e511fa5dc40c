"""Batches as people have them, and passes over a loader that may be readable only once."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bnncore.errors import ShapeError
from bnncore.networks.tap import Tap
from bnncore.posterior.batch import iterate

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
SEVERAL_INPUTS = (
    "A batch's third item is its sample_weight. For a model that takes several inputs, put them "
    "in a tuple of their own: ((x, t), y)."
)


def split_batch(batch: Any) -> tuple[Any, Any, Any]:
    """``(inputs, targets, sample_weight)`` of a tuple or a dict."""
    if isinstance(batch, Mapping):
        keys = [key for key in TARGET_KEYS if key in batch]
        if not keys:
            raise ShapeError(
                f"A batch has the keys {list(batch)}, but its targets need one of {TARGET_KEYS}."
            )
        return without_targets(batch), batch[keys[0]], batch.get("sample_weight")
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        too_long = isinstance(batch, tuple | list) and len(batch) > 3
        raise ShapeError(
            "Each batch must be (inputs, targets), (inputs, targets, sample_weight) or a dict, "
            f"not this {type(batch).__name__}. "
            + (SEVERAL_INPUTS if too_long else "Put a single batch in a list.")
        )
    if batch[0] is None or batch[1] is None:
        raise ShapeError("A batch needs inputs and targets, but has None for one of them.")
    return batch[0], batch[1], batch[2] if len(batch) == 3 else None


def converted(tap: Tap, batch: object) -> list[Any]:
    """`split_batch`, in the tap's arrays."""
    named = zip(split_batch(batch), ("inputs", "targets", "sample_weight"), strict=True)
    return [None if item is None else tap.convert(item, name) for item, name in named]


def without_targets(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs in a dict."""
    target = next((key for key in TARGET_KEYS if key in batch), None)
    return {key: value for key, value in batch.items() if key not in (target, "sample_weight")}


class Stream:
    """A loader whose first batches can be looked at without losing them."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.source: Any = batches
        self._open: Iterator[Any] | None = iterate(batches)
        self._seen: list[Any] = []
        self.repeats = self._open is not batches
        """Whether it can be read more than once."""

    def peek(self) -> Iterator[Any]:
        """Batches that the first pass will give again."""
        for batch in () if self._open is None else self._open:  # its truth may need a length
            self._seen.append(batch)
            yield batch

    def __iter__(self) -> Iterator[Any]:
        seen, rest, self._seen, self._open = self._seen, self._open, [], None
        yield from seen
        yield from self.source if rest is None else rest

    def __len__(self) -> int:
        return len(self.source)  # for a progress bar

    def keep(self, tap: Tap) -> None:
        """Make it repeat, by holding all of an iterator's batches.

        They are copied, since a generator may fill the same buffers again.
        """
        if not self.repeats:
            self.source = [
                [None if item is None else tap.copy(item) for item in converted(tap, batch)]
                for batch in self
            ]
            self.repeats = True
