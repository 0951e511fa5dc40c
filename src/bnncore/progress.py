"""Progress bars."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")
DELAY = 2.0


def progress_bar(items: Iterable[T], label: str, shown: bool) -> Iterable[T]:
    """A progress bar that appears once a loop has taken `DELAY` seconds."""
    from tqdm import tqdm  # slow to import

    return tqdm(items, desc=label, delay=DELAY, leave=False, disable=not shown)
