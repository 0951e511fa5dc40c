"""Serving an Array API library that has no adapter, or saying what it lacks."""

from typing import Any

import array_api_compat

from bnncore.backend.primitives import Primitives
from bnncore.errors import BackendError
from bnncore.typing import A

REQUIRED = """
__array_namespace_info__ abs all any arange argmax argsort asarray astype broadcast_arrays
broadcast_to clip concat exp expm1 eye finfo flip float32 floor full full_like int32 isdtype
isfinite isnan log log1p logaddexp logical_and logical_not logical_or matmul matrix_transpose max
maximum mean min minimum ones ones_like permute_dims reshape roll sin sort sqrt stack sum take tanh
tril where zeros zeros_like
""".split()  # noqa: SIM905
"""The names in the required part of the standard that most calls need."""


class Portable(Primitives[A]):
    """The primitives of a library of which nothing is known. Its arrays may be lazy."""

    _has_open_shapes = True

    def readable(self, x: A) -> bool:
        if None in x.shape or 0 in x.shape:
            return None not in x.shape
        try:  # the standard has a lazy array raise one of these
            bool(x[(0,) * x.ndim] if x.ndim else x)
        except (TypeError, ValueError):
            return False
        return True

    def softplus(self, x: A) -> A:
        # A library may take logaddexp literally, which overflows above and loses the tail below.
        xp, above = self.xp, x > 0
        return xp.where(above, x, xp.zeros_like(x)) + xp.log1p(xp.exp(xp.where(above, -x, x)))


def portable_backend(name: str, x: object) -> Portable[Any]:
    """The backend of the array `x`, whose library has this `name`."""
    xp = array_api_compat.array_namespace(x)
    missing = [own for own in REQUIRED if not hasattr(xp, own)]
    if missing := missing + ["the attribute device"] * (not hasattr(x, "device")):
        raise BackendError(
            f"{name} lacks these required parts of the Array API standard: "
            f"{', '.join(missing)}. Convert the arrays, or install a plugin for it."
        )
    return Portable(name, xp)
