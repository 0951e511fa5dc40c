"""array-api-compat's namespace for torch, with a `clip` that ``torch.compile`` can always trace.

The generic one tests its bounds for NaN, which fails where ``dynamic=True`` has made them symbols.
"""

from typing import Any

import array_api_compat.torch
import torch
from array_api_compat.torch import *  # noqa: F403

from bnn_adapters.torch import linalg  # noqa: F401


def clip(x: torch.Tensor, /, min: Any = None, max: Any = None) -> Any:
    if torch.is_tensor(min) or torch.is_tensor(max) or (min is None and max is None):
        return array_api_compat.torch.clip(x, min, max)
    return torch.clamp(x, min, max)
