"""What MLX does in its own way. The special functions and the loop are the portable ones."""

import numbers
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from bnncore import BackendError
from bnncore.backend import Array, Primitives


def _key(rng: Any) -> mx.array | None:
    if rng is None or isinstance(rng, mx.array):
        return rng
    if not isinstance(rng, numbers.Integral):
        raise BackendError(f"rng must be an integer seed or an MLX key, not {type(rng).__name__}.")
    return mx.random.key(int(rng))


class MlxPrimitives(Primitives):
    def device(self, x: Array) -> Any:
        return None

    def find_device(self, device: Any) -> Any:
        if device is not None:
            raise BackendError("MLX arrays have no device; use mlx.core.set_default_device.")

    def default_float(self) -> Any:
        return mx.float32

    def to_host(self, x: Array) -> Array:
        return np.array(x)

    def cholesky(self, a: Array, shift: Array | None = None) -> Array:
        if shift is not None:
            a = a + shift * mx.eye(a.shape[-1], dtype=a.dtype)
        lower = mx.linalg.cholesky(a, stream=mx.cpu)
        # MLX drops LAPACK's status, and leaves the failing pivot on the diagonal.
        sound = mx.all(self.xp.linalg.diagonal(lower) > 0, axis=-1)
        return mx.where(sound[..., None, None], lower, mx.nan)

    def solve_triangular(self, lower: Array, b: Array, transpose: bool = False) -> Array:
        triangle = lower.mT if transpose else lower
        return mx.linalg.solve_triangular(triangle, b, upper=transpose, stream=mx.cpu)

    def svd(self, x: Array) -> tuple[Array, Array]:
        # MLX has only the full SVD, whose square factor would be d x d for a wide matrix.
        basis, triangle = self.xp.linalg.qr(x.mT)
        vectors, values, _ = mx.linalg.svd(triangle, stream=mx.cpu)
        return values, (basis @ vectors).mT

    def streams(self, rng: Any, count: int, like: Array) -> Sequence[Any]:
        return [None] * count if rng is None else list(mx.random.split(_key(rng), count))

    def normal(self, rng: Any, shape: tuple[int, ...], like: Array) -> Array:
        return mx.random.normal(shape, like.dtype, key=_key(rng))
