"""Holding BLAS to one thread for a while. Its number of threads belongs to the whole process."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from bnncore.backend.threads import thread_pools

_owner = threading.Lock()
_libraries = functools.cache(thread_pools)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Of calls that overlap, only the first acts. Another would restore the first one's limit."""
    with contextlib.ExitStack() as undo:
        if _owner.acquire(blocking=False):
            undo.callback(_owner.release)
            undo.enter_context(_libraries().select(user_api="blas").limit(limits=1))
        yield
