"""The thread pools of the native libraries that are loaded."""

import os
from typing import Any

_VARIABLE = "KMP_DUPLICATE_LIB_OK"  # threadpoolctl sets it when it is imported


def thread_pools() -> Any:
    """A ``ThreadpoolController``. Making one takes milliseconds."""
    was_set = _VARIABLE in os.environ
    from threadpoolctl import ThreadpoolController

    if not was_set:
        os.environ.pop(_VARIABLE, None)
    return ThreadpoolController()
