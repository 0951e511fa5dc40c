"""CuPy's primitives: cuSOLVER, cuBLAS and cuRAND."""

import functools
import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import cupy
import cupy.cublas
import cupyx
import cupyx.scipy.linalg
import cupyx.scipy.special

from bnncore.backend import Primitives
from bnncore.backend.inputs import check_seed
from bnncore.errors import BackendError
from bnncore.typing import Device, DType, HostArray, Rng


@functools.lru_cache(maxsize=32)
def _unseeded(device: int, process: int, thread: int) -> cupy.random.Generator:
    """A new generator initialises about 270,000 states, so each of these keeps one."""
    return cupy.random.default_rng()


class CuPyPrimitives(Primitives[cupy.ndarray]):
    """CuPy computes on the current device, so arrays of another device are refused."""

    def device(self, x: cupy.ndarray) -> Device:
        current = cupy.cuda.Device()
        if x.device != current:
            raise BackendError(
                f"An array is on GPU {x.device.id}, but CuPy's current device is GPU "
                f"{current.id}. Make the call inside `with array.device:`."
            )
        return x.device

    def find_device(self, device: Device) -> Device:
        if isinstance(device, cupy.cuda.Device):
            return device
        if device is None or device == "cuda":
            return cupy.cuda.Device()
        match = re.fullmatch(r"(?:cuda:)?(\d+)", str(device))
        if not match or int(match[1]) >= cupy.cuda.runtime.getDeviceCount():
            raise BackendError(f"cupy has no device {device!r}; name a GPU as 'cuda:0'.")
        return cupy.cuda.Device(int(match[1]))

    def default_float(self) -> DType:
        return cupy.float64

    def from_host(self, x: HostArray | float, dtype: DType, device: Device) -> cupy.ndarray:
        with self.find_device(device):
            if isinstance(x, float):
                return cupy.full((), x, dtype=dtype)  # a kernel launch, with no transfer
            return cupy.asarray(x, dtype=dtype)

    def to_host(self, x: cupy.ndarray) -> HostArray:
        return cupy.asnumpy(x)

    def readable(self, x: cupy.ndarray) -> bool:
        return not cupy.cuda.get_current_stream().is_capturing()

    def matmul(self, a: cupy.ndarray, b: cupy.ndarray) -> cupy.ndarray:
        if a.dtype == cupy.float32 and os.environ.get("CUPY_TF32", "0") != "0":
            # CuPy has no public switch for one product.
            return (a.astype(cupy.float64) @ b.astype(cupy.float64)).astype(cupy.float32)
        return super().matmul(a, b)

    def gram(self, x: cupy.ndarray, plus: cupy.ndarray | None = None) -> cupy.ndarray:
        if x.size == 0:
            return super().gram(x, plus)
        # The transpose of a C array is the Fortran array that cuBLAS reads without a copy.
        half = cupy.cublas.syrk("N", cupy.ascontiguousarray(x).T, lower=True)
        product = half + cupy.tril(half, -1).T
        return product if plus is None else product + plus

    def cholesky(self, a: cupy.ndarray, shift: cupy.ndarray | None = None) -> cupy.ndarray:
        # Outside this errstate CuPy drops cuSOLVER's status and returns a partial factor.
        with cupyx.errstate(linalg="raise"):
            return super().cholesky(a, shift)

    def solve_triangular(
        self, lower: cupy.ndarray, b: cupy.ndarray, transpose: bool = False
    ) -> cupy.ndarray:
        if b.size == 0:
            return b.copy()
        # CuPy copies one matrix into Fortran order, and a stack into C order.
        flipped = lower.ndim == 2 and lower.flags.c_contiguous
        return cupyx.scipy.linalg.solve_triangular(
            lower.T if flipped else lower,
            b,
            trans="T" if transpose != flipped else "N",
            lower=not flipped,
        )

    def qr_triangle(self, x: cupy.ndarray) -> cupy.ndarray:
        return cupy.linalg.qr(x, mode="r")

    def _decompose(self, name: str, x: cupy.ndarray, **options: object) -> Any:
        # Only an iteration can fail to converge, and asking whether it has waits for the device.
        if name not in ("eigh", "eigvalsh", "svd"):
            return super()._decompose(name, x, **options)
        if name == "eigh" and x.ndim > 2 and x.size and x.shape[-1] > 32:
            # A stack gets Jacobi's method, which at these sizes is slower and loses two digits.
            return [cupy.stack(own) for own in zip(*map(self.eigh, x), strict=True)]
        if name == "svd" and x.dtype == cupy.float32:  # which falls just short
            found = self._decompose(name, x.astype(cupy.float64), **options)
            return [own.astype(x.dtype) for own in found]
        with cupyx.errstate(linalg="raise"):
            return super()._decompose(name, x, **options)

    def erfc(self, x: cupy.ndarray) -> cupy.ndarray:
        return cupyx.scipy.special.erfc(x)

    def streams(self, rng: Rng, count: int, like: cupy.ndarray) -> Sequence[cupy.random.Generator]:
        if rng is None:
            rng = _unseeded(like.device.id, os.getpid(), threading.get_ident())
        elif not isinstance(rng, cupy.random.Generator):
            rng = cupy.random.default_rng(check_seed(rng, "a cupy Generator"))
        return [rng] * count

    def normal(self, rng: Rng, shape: tuple[int, ...], like: cupy.ndarray) -> cupy.ndarray:
        return self.streams(rng, 1, like)[0].standard_normal(size=shape, dtype=like.dtype)
