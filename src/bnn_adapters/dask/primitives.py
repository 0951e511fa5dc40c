"""The primitives of ``dask.array``, whose arrays lack ``.mT`` and linear algebra on stacks."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from array_api_compat.dask import array as compat

from bnncore.backend import Primitives
from bnncore.backend.primitives import Step, T
from bnncore.backend.transfer import to_backend
from bnncore.errors import BackendError
from bnncore.typing import Device, DType, HostArray


class Namespace:
    """array-api-compat's namespace, less the extensions, which Dask has only in part."""

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        try:
            return compat.reshape(x, shape)
        except NotImplementedError:  # Dask only merges or splits axes of several chunks
            return compat.reshape(x.rechunk(-1), shape)

    def __getattr__(self, name: str) -> Any:
        if name in ("linalg", "fft"):
            raise AttributeError(name)
        return getattr(compat, name)


class DaskPrimitives(Primitives[Any]):
    """Products are computed at once, chunk by chunk. A matrix is factored whole, by NumPy."""

    def plain(self, x: object, name: str) -> Any:
        if not isinstance(x, da.Array):
            raise BackendError(f"{name} is a {type(x).__name__}. Pass to_dask_array(lengths=True).")
        if np.isnan(x.shape).any():
            raise BackendError(f"{name} has chunks of unknown size. Call compute_chunk_sizes().")
        return x

    def device(self, x: Any) -> Device:
        return None

    def to_device(self, x: Any, device: Device) -> Any:
        return x if device is None else super().to_device(x, device)

    def from_host(self, x: HostArray | float, dtype: DType, device: Device) -> Any:
        return da.from_array(np.array(x, dtype), chunks=-1, name=False)

    def to_host(self, x: Any) -> HostArray:
        return np.asarray(x.compute())

    def _computed(self, primitive: Callable[..., Any], *arguments: Any) -> Any:
        return self._on_host(primitive.__name__, primitive, *arguments)

    def matmul(self, a: Any, b: Any) -> Any:
        # Left lazy, each check of a value in an iteration would compute all earlier steps again.
        if a.npartitions == b.npartitions == 1:
            return self._computed(self._host().matmul, a, b)
        return compat.matmul(a, b).persist()

    def cholesky(self, a: Any, shift: Any = None) -> Any:
        return self._computed(self._host().cholesky, a, *([] if shift is None else [shift]))

    def solve_triangular(self, lower: Any, b: Any, transpose: bool = False) -> Any:
        solve = self._host().solve_triangular
        return self._computed(lambda lower, b: solve(lower, b, transpose), lower, b)

    def scan(
        self, step: Step[T, Any], state: T, inputs: tuple[Any, ...]
    ) -> tuple[T, tuple[Any, ...]]:
        return super().scan(lambda *given: to_backend(step(*given), self.name), state, inputs)
