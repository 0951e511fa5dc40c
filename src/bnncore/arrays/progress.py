"""Progress bars."""

import os
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")
DELAY = 2.0


def progress_bar(items: Iterable[T], label: str, shown: bool) -> Iterable[T]:
    """A progress bar that appears on a terminal once a loop has taken `DELAY` seconds."""
    from tqdm import tqdm  # slow to import

    # Passing disable= stops tqdm from reading the variable itself. None means "only on a terminal".
    silenced = os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false", "no", "off")
    disable = True if silenced or not shown else None
    return tqdm(items, desc=label, delay=DELAY, leave=False, disable=disable)
