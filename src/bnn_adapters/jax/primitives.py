"""JAX's primitives."""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bnncore.arrays.inputs import check_seed
from bnncore.backend import Array, Primitives
from bnncore.backend.primitives import Step
from bnncore.errors import BackendError

_SEGMENT = 32
_TILE = 400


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


@functools.partial(jax.jit, static_argnums=0)
def _fused(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@jax.jit
def _all_finite(x: Array) -> Array:
    return jnp.isfinite(x).all()


@jax.jit
def _gram(x: Array, plus: Array | None) -> Array:
    """XLA has no symmetric product on the CPU: multiply the tiles of the lower half alone."""
    size, product = x.shape[1], functools.partial(jnp.matmul, precision="highest")
    if size <= _TILE:
        return product(x.mT, x) if plus is None else product(x.mT, x) + plus
    tiles = -(-size // _TILE)
    width = -(-size // tiles)

    def fill(total: Array, corner: Array) -> tuple[Array, None]:
        # A slice that would pass the edge is moved back, so the last tiles overlap and agree.
        left, right = (jax.lax.dynamic_slice_in_dim(x, start, width, 1) for start in corner)
        tile = product(left.mT, right)
        total = jax.lax.dynamic_update_slice(total, tile, corner)
        return jax.lax.dynamic_update_slice(total, tile.mT, corner[::-1]), None

    corners = width * np.transpose(np.tril_indices(tiles))
    total, _ = jax.lax.scan(fill, jnp.zeros((size, size), x.dtype), corners)
    return total if plus is None else total + plus


@functools.partial(jax.jit, static_argnums=2)
def _cholesky(a: Array, shift: Array | None, symmetrize: bool) -> Array:
    if shift is not None:
        a = a + shift * jnp.eye(a.shape[-1], dtype=a.dtype)
    return jax.lax.linalg.cholesky(a, symmetrize_input=symmetrize)


@functools.partial(jax.jit, static_argnums=2)
def _solve_triangular(lower: Array, b: Array, transpose: bool) -> Array:
    # BLAS reads columns, so the transposed triangle is the one that needs no copy.
    return jax.lax.linalg.triangular_solve(
        lower.mT, b, left_side=True, lower=False, transpose_a=not transpose
    )


@jax.jit
def _sum_squares(x: Array) -> Array:
    return jnp.sum(x * x, axis=-1)


def _key(rng: Any) -> Array:
    if isinstance(rng, jax.Array):
        is_seed = rng.ndim == 0 and jnp.issubdtype(rng.dtype, jnp.integer)
        return jax.random.key(rng) if is_seed else rng
    number = secrets.randbits(31) if rng is None else check_seed(rng, "a JAX key")
    # Without x64 a seed is cut to 32 bits, so the rest is folded in.
    return jax.random.fold_in(jax.random.key(number % 2**31), (number >> 31) % 2**32)


class JaxPrimitives(Primitives):
    """XLA's linear algebra at full precision, keys, and ``lax.scan``."""

    def plain(self, x: Any, name: str) -> Array:
        # Under an explicit mesh, JAX refuses to guess how a sum over split rows is to be split.
        sharding = jax.typeof(x).sharding
        if not any(sharding.spec):
            return x
        return jax.sharding.reshard(
            x,
            sharding.update(spec=jax.P())
            if isinstance(x, jax.core.Tracer)
            else jax.NamedSharding(x.sharding.mesh, jax.P()),
        )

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

    def all_finite(self, x: Array) -> bool:
        with jax.ensure_compile_time_eval():  # a jitted function may close over a concrete array
            return bool(_all_finite(x))

    def constant(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def differentiable(
        self, function: Callable[[Array], Any], smooth: Callable[[Array], Any], x: Array
    ) -> Any:
        if self.readable(x):
            return function(x)
        ruled = jax.custom_jvp(lambda x: function(x))
        ruled.defjvp(lambda primals, tangents: jax.jvp(smooth, primals, tangents))
        return ruled(x)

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
        return _solve_triangular(lower, b, transpose)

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

    def fused(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _fused(function, *arguments)

    def scan(self, step: Step, state: Any, inputs: tuple[Array, ...]) -> tuple[Any, Any]:
        count, outputs = inputs[0].shape[0], []
        for start in range(0, count, _SEGMENT):
            state, output = _scan_segment(step, state, _segment(inputs, start), count - start)
            outputs.append(output)
        return state, tuple(jnp.concat(parts)[:count] for parts in zip(*outputs, strict=True))
