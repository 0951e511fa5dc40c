"""Progress bars."""

import functools
import os
import threading
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")
DELAY = 2.0
_FALSE = "", "0", "false", "no", "off"


@functools.cache
def _bar() -> Any:
    """tqdm's own class would leave a thread running, and fix how multiprocessing starts."""
    from tqdm import tqdm  # slow to import

    return type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})


def progress_bar(items: Iterable[T], label: str, shown: bool) -> Iterable[T]:
    """A progress bar that appears on a terminal once a loop has taken `DELAY` seconds."""
    # Passing disable= stops tqdm from reading the variable itself. None means "only on a terminal".
    if not shown or os.environ.get("TQDM_DISABLE", "").lower() not in _FALSE:
        return items
    bar: Iterable[T] = _bar()(items, desc=label, delay=DELAY, leave=False, disable=None)
    return bar
