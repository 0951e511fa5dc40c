"""JAX's primitives."""

# Jitted functions and much of jax.lax declare no result types, so the signatures here supply them.
# mypy: no-warn-return-any

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import take_current_trace

from bnn_adapters.jax.speculation import assumptions, speculate
from bnncore.backend import Primitives
from bnncore.backend.entrywise import Formula
from bnncore.backend.inputs import check_seed
from bnncore.backend.primitives import Step
from bnncore.errors import BackendError
from bnncore.typing import Device, DType, HostArray, Rng

T = TypeVar("T")
Arrays = tuple[jax.Array, ...]

_SEGMENT = 32
_TILE = 400
_HOST_SIZE = 2**16  # up to here, a test on the host is as quick as a kernel, and compiles nothing


@functools.partial(jax.jit, static_argnums=0)
def _scan_segment(
    step: Step[T, jax.Array], state: T, inputs: Arrays, count: jax.Array
) -> tuple[T, Arrays]:
    """Run the first `count` steps of a segment, whose fixed length lets it be compiled once."""

    def guarded(state: T, item: tuple[jax.Array, Arrays]) -> tuple[T, Arrays]:
        index, slices = item
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, slices)[1])
        state, outputs = jax.lax.cond(
            index < count, step, lambda state, _: (state, blank), state, slices
        )
        return state, outputs

    return jax.lax.scan(guarded, state, (jnp.arange(_SEGMENT), inputs))


@jax.jit
def _segment(inputs: tuple[jax.Array, ...], start: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jnp.take(x, start + jnp.arange(_SEGMENT), axis=0, mode="clip") for x in inputs)


@functools.partial(jax.jit, static_argnums=0)
def _fused(function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


@jax.jit
def _all_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


@jax.jit
def _gram(x: jax.Array, plus: jax.Array | None) -> jax.Array:
    """XLA has no symmetric product on the CPU, so multiply only the tiles of the lower half."""
    size, product = x.shape[1], functools.partial(jnp.matmul, precision="highest")
    if jax.export.is_symbolic_dim(size) or size <= _TILE:
        return product(x.mT, x) if plus is None else product(x.mT, x) + plus
    tiles = -(-size // _TILE)
    width = -(-size // tiles)

    def fill(total: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
        # A slice that would pass the edge is moved back, so the last tiles overlap and agree.
        left, right = (jax.lax.dynamic_slice_in_dim(x, start, width, 1) for start in corner)
        tile = product(left.mT, right)
        total = jax.lax.dynamic_update_slice(total, tile, corner)
        return jax.lax.dynamic_update_slice(total, tile.mT, corner[::-1]), None

    corners = width * np.transpose(np.tril_indices(tiles))
    total, _ = jax.lax.scan(fill, jnp.zeros((size, size), x.dtype), jnp.asarray(corners))
    return total if plus is None else total + plus


@functools.partial(jax.jit, static_argnums=2)
def _cholesky(a: jax.Array, shift: jax.Array | None, symmetrize: bool) -> jax.Array:
    if shift is not None:
        a = a + shift * jnp.eye(a.shape[-1], dtype=a.dtype)
    return jax.lax.linalg.cholesky(a, symmetrize_input=symmetrize)


@functools.partial(jax.jit, static_argnums=2)
def _solve_triangular(lower: jax.Array, b: jax.Array, transpose: bool) -> jax.Array:
    # BLAS reads columns, so the transposed triangle is the one that needs no copy.
    return jax.lax.linalg.triangular_solve(
        lower.mT, b, left_side=True, lower=False, transpose_a=not transpose
    )


@jax.jit
def _sum_squares(x: jax.Array) -> jax.Array:
    return jnp.sum(x * x, axis=-1)


def _suits_host(x: jax.Array) -> bool:
    return x.size <= _HOST_SIZE and x.is_fully_addressable


def _key(rng: Rng) -> jax.Array:
    if isinstance(rng, jax.Array):
        is_seed = rng.ndim == 0 and jnp.issubdtype(rng.dtype, jnp.integer)
        return jax.random.key(rng) if is_seed else rng
    number = secrets.randbits(31) if rng is None else check_seed(rng, "a JAX key")
    # Without x64 a seed is cut to 32 bits, so the rest is folded in.
    return jax.random.fold_in(jax.random.key(number % 2**31), (number >> 31) % 2**32)


@functools.cache
def _with_slopes(formula: Formula) -> Callable[..., tuple[jax.Array, ...]]:
    ruled = jax.custom_jvp(formula.values)

    def rule(arrays: tuple[jax.Array, ...], changes: tuple[Any, ...]) -> Any:
        values, shape = ruled(*arrays), jnp.broadcast_shapes(*(x.shape for x in arrays))
        terms = [  # a slope that nothing needs may have overflowed
            [own * change for own in slopes]
            for slopes, change in zip(formula.slopes(*arrays, *values), changes, strict=True)
            if not isinstance(change, jax.custom_derivatives.SymbolicZero)
        ]
        totals = (jnp.broadcast_to(sum(own), shape) for own in zip(*terms, strict=True))
        pairs = zip(values, totals, strict=True)
        return values, tuple(total if x.ndim else jnp.sum(total) for x, total in pairs)

    ruled.defjvp(rule, symbolic_zeros=True)
    return ruled


class JaxPrimitives(Primitives[jax.Array]):
    """XLA's linear algebra at full precision, keys, and ``lax.scan``."""

    def plain(self, x: object, name: str) -> jax.Array:
        x = cast("jax.Array", x)
        # Under an explicit mesh, JAX refuses to guess how a sum over split rows is to be split.
        sharding = jax.typeof(x).sharding
        if not any(sharding.spec):
            return x
        return jax.sharding.reshard(
            x,
            sharding.update(spec=jax.P())
            if isinstance(x, jax.core.Tracer)
            else jax.NamedSharding(x.sharding.mesh, jax.P()),  # type: ignore[attr-defined]
        )

    def device(self, x: jax.Array) -> Device:
        # JAX places new arrays by itself beside a tracer, an uncommitted or a sharded array.
        if isinstance(x, jax.core.Tracer) or not x.committed or len(x.devices()) > 1:
            return None
        return next(iter(x.devices()))

    def find_device(self, device: Device) -> Device:
        if not isinstance(device, str):
            return device
        platform, _, index = device.partition(":")
        try:
            return jax.devices(platform)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise BackendError(f"jax cannot use device {device!r}: {error}") from error

    def to_device(self, x: jax.Array, device: Device) -> jax.Array:
        return jax.device_put(x, device)  # a tracer has no method for it

    def default_float(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.float64)

    def from_host(self, x: HostArray | float, dtype: DType, device: Device) -> jax.Array:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise BackendError(
                "JAX would narrow float64 to float32. Ask for float32, or first call "
                'jax.config.update("jax_enable_x64", True).'
            )
        return jax.device_put(np.array(x, dtype=dtype), device)

    def to_host(self, x: jax.Array) -> HostArray:
        return np.asarray(jax.lax.stop_gradient(x))

    def readable(self, x: jax.Array) -> bool:
        return not isinstance(x, jax.core.Tracer) or assumptions() is not None

    def _lasting(self) -> Callable[[jax.Array], bool]:
        with take_current_trace() as trace:
            traces = [trace]
        while parent := getattr(traces[-1], "parent_trace", None):
            traces.append(parent)
        return lambda x: not isinstance(x, jax.core.Tracer) or x._trace in traces

    def is_symbolic(self, size: int) -> bool:
        return type(size) is not int and jax.export.is_symbolic_dim(size)

    def all_true(self, x: jax.Array) -> bool:
        if (assumed := assumptions()) is not None:
            assumed.append(x)
            return True
        return bool(np.asarray(x).all()) if _suits_host(x) else super().all_true(x)

    def all_finite(self, x: jax.Array) -> bool:
        if assumptions() is not None:
            return super().all_finite(x)
        if _suits_host(x):
            return bool(np.isfinite(np.asarray(x)).all())
        with jax.ensure_compile_time_eval():  # a jitted function may close over a concrete array
            return bool(_all_finite(x))

    def constant(self, x: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(x)

    def differentiable(
        self, function: Callable[[jax.Array], T], smooth: Callable[[jax.Array], T], x: jax.Array
    ) -> T:
        if self.readable(x):
            return function(x)
        ruled = jax.custom_jvp(lambda x: function(x))
        ruled.defjvp(lambda primals, tangents: jax.jvp(smooth, primals, tangents))
        return ruled(x)

    def matmul(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, precision="highest")  # the default on recent GPUs is TF32

    def gram(self, x: jax.Array, plus: jax.Array | None = None) -> jax.Array:
        return _gram(x, plus)

    def sum_squares(self, x: jax.Array) -> jax.Array:
        return _sum_squares(x)

    def sum_by_index(self, x: jax.Array, indices: jax.Array, count: int) -> jax.Array:
        return jax.ops.segment_sum(x, indices, count)

    def cholesky(self, a: jax.Array, shift: jax.Array | None = None) -> jax.Array:
        # Averaging the halves makes a gradient symmetric, and is a wasted pass otherwise.
        return _cholesky(a, shift, not self.readable(a))

    def solve_triangular(
        self, lower: jax.Array, b: jax.Array, transpose: bool = False
    ) -> jax.Array:
        return _solve_triangular(lower, b, transpose)

    def qr_triangle(self, x: jax.Array) -> jax.Array:
        return jnp.linalg.qr(x, mode="r")

    def _decompose(self, name: str, x: jax.Array, **options: Any) -> Any:
        if name != "svd" or jax.default_backend() != "gpu":
            return super()._decompose(name, x, **options)
        # A GPU's default is Jacobi's method, which loses two digits.
        return jax.lax.linalg.svd(x, algorithm=jax.lax.linalg.SvdAlgorithm.QR, **options)

    def erfc(self, x: jax.Array) -> jax.Array:
        return jax.lax.erfc(x)

    def streams(self, rng: Rng, count: int, like: jax.Array) -> Sequence[jax.Array]:
        return list(jax.random.split(_key(rng), count))

    def normal(self, rng: Rng, shape: tuple[int, ...], like: jax.Array) -> jax.Array:
        draws = jax.random.normal(_key(rng), shape, like.dtype)
        device = self.device(like)
        return draws if device is None else jax.device_put(draws, device)

    def compiles_by_shape(self) -> bool:
        return True

    def _entrywise(self, formula: Formula, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        return _fused(_with_slopes(formula), *arrays)

    def fused(self, function: Callable[..., T], *arguments: object) -> T:
        return _fused(function, *arguments)

    def speculate(self, function: Callable[..., T], /, *arguments: object, **settings: object) -> T:
        return speculate(function, arguments, settings)

    def scan(self, step: Step[T, jax.Array], state: T, inputs: Arrays) -> tuple[T, Arrays]:
        count, outputs = inputs[0].shape[0], []
        for start in range(0, count, _SEGMENT):
            state, output = _scan_segment(step, state, _segment(inputs, start), count - start)
            outputs.append(output)
        return state, tuple(jnp.concat(parts)[:count] for parts in zip(*outputs, strict=True))
