"""JAX's primitives."""

import functools
import secrets
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnncore.backend import Array, Primitives
from bnncore.backend.primitives import Step
from bnncore.errors import BackendError
from bnncore.inputs import seed

_SEGMENT = 32


@functools.partial(jax.jit, static_argnums=0)
def _scan_segment(step: Step, state: Any, inputs: tuple[Array, ...], count: Array) -> Any:
    """The first `count` steps of a segment of fixed length: one program for any number of rows."""

    def guarded(state: Any, item: Any) -> Any:
        index, slices = item
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, slices)[1])
        return jax.lax.cond(index < count, step, lambda state, _: (state, blank), state, slices)

    return jax.lax.scan(guarded, state, (jnp.arange(_SEGMENT), inputs))


@jax.jit
def _segment(inputs: tuple[Array, ...], start: Array) -> tuple[Array, ...]:
    return tuple(jnp.take(x, start + jnp.arange(_SEGMENT), axis=0, mode="clip") for x in inputs)


@jax.jit
def _gram(x: Array, plus: Array | None) -> Array:
    product = jnp.matmul(x.mT, x, precision="highest")
    return product if plus is None else product + plus


@functools.partial(jax.jit, static_argnums=2)
def _cholesky(a: Array, shift: Array | None, symmetrize: bool) -> Array:
    if shift is not None:
        a = a + shift * jnp.eye(a.shape[-1], dtype=a.dtype)
    return jax.lax.linalg.cholesky(a, symmetrize_input=symmetrize)


@jax.jit
def _sum_squares(x: Array) -> Array:
    return jnp.sum(x * x, axis=-1)


def _key(rng: Any) -> Array:
    if isinstance(rng, jax.Array):
        is_seed = rng.ndim == 0 and jnp.issubdtype(rng.dtype, jnp.integer)
        return jax.random.key(rng) if is_seed else rng
    number = secrets.randbits(31) if rng is None else seed(rng, "a JAX key")
    # Without x64 a seed is cut to 32 bits, so the rest is folded in.
    return jax.random.fold_in(jax.random.key(number % 2**31), (number >> 31) % 2**32)


class JaxPrimitives(Primitives):
    """XLA's linear algebra at full precision, keys, and ``lax.scan``."""

    def device(self, x: Array) -> Any:
        # JAX places new arrays by itself beside a tracer, an uncommitted or a sharded array.
        if isinstance(x, jax.core.Tracer) or not x.committed or len(x.devices()) > 1:
            return None
        return next(iter(x.devices()))

    def find_device(self, device: Any) -> Any:
        if not isinstance(device, str):
            return device
        platform, _, index = device.partition(":")
        try:
            return jax.devices(platform)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise BackendError(f"jax cannot use device {device!r}: {error}") from error

    def default_float(self) -> Any:
        return jax.dtypes.canonicalize_dtype(np.float64)

    def from_host(self, x: Any, dtype: Any, device: Any) -> Array:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise BackendError(
                "JAX would narrow float64 to float32. Ask for float32, or first call "
                'jax.config.update("jax_enable_x64", True).'
            )
        return jax.device_put(np.array(x, dtype=dtype), device)

    def to_host(self, x: Array) -> Array:
        return np.asarray(jax.lax.stop_gradient(x))

    def readable(self, x: Array) -> bool:
        return not isinstance(x, jax.core.Tracer)

    def constant(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")  # the default on recent GPUs is TF32

    def gram(self, x: Array, plus: Array | None = None) -> Array:
        return _gram(x, plus)

    def sum_squares(self, x: Array) -> Array:
        return _sum_squares(x)

    def cholesky(self, a: Array, shift: Array | None = None) -> Array:
        # Averaging the halves makes a gradient symmetric, and is a wasted pass otherwise.
        return _cholesky(a, shift, not self.readable(a))

    def solve_triangular(self, lower: Array, b: Array, transpose: bool = False) -> Array:
        return jax.lax.linalg.triangular_solve(
            lower, b, left_side=True, lower=True, transpose_a=transpose
        )

    def qr_triangle(self, x: Array) -> Array:
        return jnp.linalg.qr(x, mode="r")

    def erfc(self, x: Array) -> Array:
        return jax.lax.erfc(x)

    def streams(self, rng: Any, count: int, like: Array) -> Sequence[Any]:
        return list(jax.random.split(_key(rng), count))

    def normal(self, rng: Any, shape: tuple[int, ...], like: Array) -> Array:
        draws = jax.random.normal(_key(rng), shape, like.dtype)
        device = self.device(like)
        return draws if device is None else jax.device_put(draws, device)

    def scan(self, step: Step, state: Any, inputs: tuple[Array, ...]) -> tuple[Any, Any]:
        count, outputs = inputs[0].shape[0], []
        for start in range(0, count, _SEGMENT):
            state, output = _scan_segment(step, state, _segment(inputs, start), count - start)
            outputs.append(output)
        return state, tuple(jnp.concat(parts)[:count] for parts in zip(*outputs, strict=True))
