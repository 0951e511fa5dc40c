"""Each linear primitive, and its twin in the namespace, on both sides of every change of kernel.

The adapters change their method at 16, 24, 32, 128, 256, 400 and 512 columns, and at 2^18
multiplications. Libraries also do so at 64 and 1,024 columns, and at 65,536 rows.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from bnn_conformance.case import LargeCase, Sides, known, normal
from bnn_conformance.cases import identities
from bnn_conformance.cases.identities import definite, symmetric, triangles
from bnn_conformance.cases.namespace import along_axes, namespace_call
from bnn_conformance.cases.primitives import (
    advice_for,
    exact_sum_by_index,
    exact_with_ones,
    primitive_call,
    sum_by_index,
)
from bnncore.backend import backend_of
from bnncore.typing import Array, HostArray

_Shape: TypeAlias = tuple[int, ...]
_Inputs: TypeAlias = Sequence[HostArray]

_SQUARE = [(n, n) for n in (1, 17, 33, 64, 65, 129, 256, 257, 513, 1025)]
_STACKS = [(2, 3, 33, 33), (1025, 4, 4), (2, 257, 257)]
_OBLONG = [(1, 1), (20, 9), (9, 33), (64, 64), (200, 65), (513, 129), (257, 257), (600, 513)]
_OBLONG += [(129, 1025), (1100, 1025), (100_000, 17)]
_SYSTEMS = [(20, 9), *_SQUARE, (513, 1), (17, 100_000), *_STACKS]
_FEW_SQUARE = [(65, 65), (257, 257), (1025, 1025)]
_FEW_OBLONG = [(20, 9), (200, 65), (1025, 257), (100_000, 17)]
_VARIED = [(20, 9), (65, 65), (200, 65), _STACKS[0]]


def _repeated(x: HostArray) -> HostArray:
    """With its first member or row repeated, an input can be passed as a broadcast view."""
    is_structured = x.ndim < 2 or (x.ndim == 2 and len(x) == x.shape[1])
    return x if is_structured else np.broadcast_to(x[:1], x.shape)


_VARIANTS: dict[str, Callable[[HostArray], HostArray]] = {
    "times 2^-30": lambda x: x * 2.0**-30,
    "times 2^24": lambda x: x * 2.0**24,
    "repeated": _repeated,
}


def _changed(
    case: LargeCase, rows: int, name: str, change: Callable[[HostArray], HostArray]
) -> LargeCase:
    def inputs() -> _Inputs:
        return [change(x) for x in case.rounded("float64")]

    # The rounding errors of equal terms add up in step.
    condition = case.condition + (rows / 3 if change is _repeated else 0)
    label = f"{case.label}, {name}"
    return replace(
        case, label=label, inputs=inputs, differentiable=False, transforms=(), condition=condition
    )


def _family(
    name: str,
    make: Callable[..., _Inputs],
    reference: Callable[..., Sides],
    shapes: Sequence[_Shape],
    condition: float,
    *,
    call: Callable[..., object] | None = None,
    note: str = "",
    traced_at: _Shape = (),
    graded: Callable[[HostArray], HostArray] | None = None,
) -> Iterator[LargeCase]:
    """One case for each shape. Some shapes also come in the variants, or under the transforms."""
    in_namespace = name.startswith("xp.")
    for shape in shapes:
        traced = shape == traced_at
        case = LargeCase(
            name if in_namespace else f"primitive {name}",
            " x ".join(f"{n:,}" for n in shape) + note,
            call or (namespace_call if in_namespace else primitive_call)(name),
            reference,
            functools.partial(make, *shape),
            condition + max(shape[-2:]) ** 0.5 / 16,  # rounding grows as the root of a sum's length
            advice_for(name),
            entries=math.prod(shape),
            differentiable=traced,
            transforms=("jit", "vmap") if traced else (),
        )
        yield case
        if shape in _VARIED:
            variants = _VARIANTS | ({"graded": graded} if graded else {})
            yield from (_changed(case, shape[-2], *variant) for variant in variants.items())


def _graded_columns(x: HostArray) -> HostArray:
    return x * np.geomspace(1e-5, 1e5, x.shape[-1])


def _one(*shape: int) -> _Inputs:
    return [normal(3, *shape)]


def _factors(*shape: int) -> _Inputs:
    return normal(3, *shape), normal(4, *shape[:-2], shape[-1], min(shape[-2], shape[-1]) + 2)


def _long_sum(*shape: int) -> _Inputs:
    return normal(3, *shape).T + 1, normal(4, shape[0], 3) + 1


def _system(matrices: Callable[..., HostArray]) -> Callable[..., _Inputs]:
    """The shape is that of the right sides."""
    return lambda *shape: (matrices(*shape[:-1], shape[-2]), normal(3, *shape))


def _solve_transposed(lower: Array, b: Array) -> Array:
    return backend_of(b).solve_triangular(lower, b, True)


def _update(lower: Array, rows: Array) -> Array:
    return backend_of(lower).fused(_UPDATE, lower, rows)  # as the core calls it


def _svd(x: Array) -> tuple[Array, Array]:
    _, values, rows = namespace_call("xp.linalg.svd", full_matrices=False)(x)
    return values, rows


def _reductions(name: str) -> Iterator[LargeCase]:
    return _family(
        f"xp.{name}",
        lambda *shape: [normal(3, *shape) + 0.5],
        known(functools.partial(along_axes, name, np), 3),  # type: ignore[arg-type]
        [(20, 9), (257, 257), (99, 1025), (100_000, 3), _STACKS[0]],
        16,
        call=lambda x: along_axes(name, backend_of(x).xp, x),
    )


_UPDATE = primitive_call("cholesky_update")
_PRODUCT = known(np.matmul)

CASES = [
    *_family("transpose", _one, known(np.matrix_transpose), _OBLONG + _STACKS, 0),
    *_family("matmul", _factors, _PRODUCT, _OBLONG + _STACKS, 2),
    *_family("matmul", _long_sum, _PRODUCT, _FEW_OBLONG, 2, note=", transposed"),
    *_family("xp.matmul", _factors, _PRODUCT, [*_FEW_OBLONG, (1100, 1025), *_STACKS], 2),
    *_family("xp.matmul", _long_sum, _PRODUCT, _FEW_OBLONG, 2, note=", transposed"),
    *_family(
        "gram", _one, identities.gram, _OBLONG, 2, traced_at=(600, 513), graded=_graded_columns
    ),
    *_family(
        "gram",
        lambda n, d: (normal(3, n, d), n * definite(d, d)),
        identities.gram,
        [(200, 65), (129, 1025), (600, 513), (100_003, 17), (100_003, 26), (8_195, 129)],
        2,
        note=", onto a matrix",
    ),
    *_family("sum_by_index", _one, known(exact_sum_by_index), _FEW_OBLONG, 2, call=sum_by_index),
    *_family("with_ones", _one, known(exact_with_ones), [*_FEW_OBLONG, (1100, 1025), *_STACKS], 0),
    *_reductions("sum"),
    *_reductions("mean"),
    *_family(
        "sum_squares",
        _one,
        known(lambda x: np.sum(x * x, axis=-1)),
        [*_FEW_OBLONG, (1100, 1025), (17, 100_000), *_STACKS],
        2,
    ),
    *(
        case
        for name, shapes in (("cholesky", _SQUARE), ("xp.linalg.cholesky", _FEW_SQUARE))
        for case in _family(
            name,
            lambda *shape: [definite(*shape)],
            identities.cholesky,
            shapes + _STACKS,
            4,
            traced_at=(257, 257) if name == "cholesky" else (),
            graded=lambda a: _graded_columns(_graded_columns(a).mT),
        )
    ),
    *_family(
        "cholesky",
        lambda *shape: (definite(*shape), normal(3, shape[-1]) ** 2),
        lambda a, shift, lower: identities.cholesky(a + np.diag(shift), lower),
        [*_FEW_SQUARE, _STACKS[0]],
        4,
        note=", shifted",
    ),
    *_family(
        "cholesky",
        lambda *shape: [symmetric(*shape) @ symmetric(*shape), np.array(1e-4)],
        lambda a, shift, lower: identities.cholesky(a + shift * np.eye(len(a)), lower),
        [(129, 129)],
        4,
        note=", singular but for a shift of 1e-4",
    ),
    *_family(
        "cholesky_update",
        lambda d, _: (triangles(d, d), normal(3, 2, d) / d**0.5),
        lambda lower, rows, new: identities.cholesky(lower @ lower.T + rows.T @ rows, new),
        _FEW_SQUARE,
        4,
        call=_update,
    ),
    *_family(
        "solve_triangular", _system(triangles), identities.solve, _SYSTEMS, 4, traced_at=(257, 257)
    ),
    *_family(
        "solve_triangular",
        _system(triangles),
        lambda a, b, x: identities.solve(a.mT, b, x),
        _SYSTEMS,
        4,
        call=_solve_transposed,
        note=", transposed",
    ),
    *_family(
        "xp.linalg.solve",
        _system(definite),
        identities.solve,
        [(20, 9), (65, 65), (1025, 257), *_STACKS],
        8,
    ),
    *_family(
        "invert_triangular",
        lambda *shape: [triangles(*shape)],
        identities.inverse,
        _FEW_SQUARE + _STACKS,
        4,
    ),
    *_family("qr_triangle", _one, identities.qr_triangle, _OBLONG, 8, graded=_graded_columns),
    *_family(
        "xp.linalg.qr", _one, identities.qr, [*_FEW_OBLONG, (1100, 1025)], 8, graded=_graded_columns
    ),
    *(
        case
        for name, reference, shapes in (
            ("eigh", identities.eigh, _SQUARE + _STACKS),
            ("eigvalsh", identities.eigvalsh, _SQUARE),
            ("xp.linalg.eigh", identities.eigh, [(65, 65), (513, 513), _STACKS[0]]),
            ("xp.linalg.eigvalsh", identities.eigvalsh, _FEW_SQUARE),
        )
        for case in _family(name, lambda *shape: [symmetric(*shape)], reference, shapes, 16)
    ),
    *_family("svd", _one, identities.svd, _OBLONG, 16, graded=_graded_columns),
    *_family("xp.linalg.svd", _one, identities.svd, _FEW_OBLONG, 16, call=_svd),
]
