"""CuPy's primitives: cuSOLVER, cuBLAS and cuRAND."""

import re
from collections.abc import Sequence
from typing import Any

import cupy
import cupy.cublas
import cupyx
import cupyx.scipy.linalg
import cupyx.scipy.special

from bnncore.arrays.inputs import check_seed
from bnncore.backend import Array, Primitives
from bnncore.errors import BackendError


class CuPyPrimitives(Primitives):
    """CuPy computes on the current device, so arrays of another device are refused."""

    def device(self, x: Array) -> Any:
        current = cupy.cuda.Device()
        if x.device != current:
            raise BackendError(
                f"An array is on GPU {x.device.id}, but CuPy's current device is GPU "
                f"{current.id}. Make the call inside `with array.device:`."
            )
        return x.device

    def find_device(self, device: Any) -> Any:
        if isinstance(device, cupy.cuda.Device):
            return device
        if device is None or device == "cuda":
            return cupy.cuda.Device()
        match = re.fullmatch(r"(?:cuda:)?(\d+)", str(device))
        if not match or int(match[1]) >= cupy.cuda.runtime.getDeviceCount():
            raise BackendError(f"cupy has no device {device!r}; name a GPU as 'cuda:0'.")
        return cupy.cuda.Device(int(match[1]))

    def default_float(self) -> Any:
        return cupy.float64

    def from_host(self, x: Any, dtype: Any, device: Any) -> Array:
        with self.find_device(device):
            if isinstance(x, float):
                return cupy.full((), x, dtype=dtype)  # a kernel launch, with no transfer
            return cupy.asarray(x, dtype=dtype)

    def to_host(self, x: Array) -> Array:
        return cupy.asnumpy(x)

    def readable(self, x: Array) -> bool:
        return not cupy.cuda.get_current_stream().is_capturing()

    def gram(self, x: Array, plus: Array | None = None) -> Array:
        if x.size == 0:
            return super().gram(x, plus)
        # The transpose of a C array is the Fortran array that cuBLAS reads without a copy.
        half = cupy.cublas.syrk("N", cupy.ascontiguousarray(x).T, lower=True)
        product = half + cupy.tril(half, -1).T
        return product if plus is None else product + plus

    def cholesky(self, a: Array, shift: Array | None = None) -> Array:
        # Outside this errstate CuPy drops cuSOLVER's status and returns a partial factor.
        with cupyx.errstate(linalg="raise"):
            return super().cholesky(a, shift)

    def solve_triangular(self, lower: Array, b: Array, transpose: bool = False) -> Array:
        if b.size == 0:
            return b.copy()
        return cupyx.scipy.linalg.solve_triangular(
            lower, b, trans="T" if transpose else "N", lower=True
        )

    def qr_triangle(self, x: Array) -> Array:
        return cupy.linalg.qr(x, mode="r")

    def eigh(self, a: Array) -> tuple[Array, Array]:
        with cupyx.errstate(linalg="raise"):
            return super().eigh(a)

    def eigvalsh(self, a: Array) -> Array:
        with cupyx.errstate(linalg="raise"):
            return super().eigvalsh(a)

    def svd(self, x: Array) -> tuple[Array, Array]:
        with cupyx.errstate(linalg="raise"):
            return super().svd(x)

    def erfc(self, x: Array) -> Array:
        return cupyx.scipy.special.erfc(x)

    def streams(self, rng: Any, count: int, like: Array) -> Sequence[Any]:
        if not isinstance(rng, cupy.random.Generator):
            rng = cupy.random.default_rng(
                None if rng is None else check_seed(rng, "a cupy Generator")
            )
        return [rng] * count

    def normal(self, rng: Any, shape: tuple[int, ...], like: Array) -> Array:
        return self.streams(rng, 1, like)[0].standard_normal(size=shape, dtype=like.dtype)
