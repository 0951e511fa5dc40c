"""A call, its inputs, and its exact answer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnn_conformance import exact


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


@dataclass(frozen=True, eq=False)
class Case:
    """One comparison with a high-precision reference.

    Attributes
    ----------
    inputs
        Arrays, which are rounded to the dtype before the reference sees them.
    condition
        How much the problem magnifies rounding. The tolerance is ``16 epsilon condition``.
    advice
        What to mend if the values are wrong.
    elementwise
        Judge each element relative to itself wherever it is a normal number, not to the largest.
    smooth, traceable
        Whether to compare gradients, and whether to try ``jit`` and ``vmap``.
    """

    function: str
    label: str
    call: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: Sequence[Any]
    condition: float = 1.0
    advice: str = "Mend the failing primitives first; then look for a gap in the namespace."
    elementwise: bool = False
    smooth: bool = True
    traceable: bool = True

    def __str__(self) -> str:
        return f"{self.function}: {self.label}"

    def rounded(self, dtype: str) -> list[Any]:
        return [np.asarray(x, dtype=dtype) for x in self.inputs]


def _exactly(case: Case, inputs: Sequence[Any]) -> list[Any]:
    return [np.asarray(x, dtype=object) for x in as_tuple(case.reference(*inputs))]


@functools.cache
def expected(case: Case, dtype: str) -> list[Any]:
    """The reference's outputs, in float64."""
    with np.errstate(under="ignore"):
        return [
            x.astype(float)
            for x in _exactly(case, [exact.lift(x.astype(float)) for x in case.rounded(dtype)])
        ]


@functools.cache
def expected_slope(case: Case, dtype: str) -> tuple[list[Any], list[Any], float]:
    """Weights for the outputs, a direction for the inputs, and the sum's slope along it."""
    rng, step = np.random.default_rng(0), exact.mp.mpf(10) ** -25
    weights = [
        rng.uniform(0.5, 1.5, x.shape).astype(dtype).astype(float) for x in expected(case, dtype)
    ]
    inputs, directions = [x.astype(float) for x in case.rounded(dtype)], []
    for x in inputs:
        direction = rng.standard_normal(x.shape)
        if x.ndim > 1 and x.shape[-1] == x.shape[-2] and (x == x.mT).all():
            direction = direction + direction.mT
        directions.append(direction * (x != 0))  # a triangle stays one

    def value(shift: Any) -> Any:
        moved = [
            exact.lift(x) + shift * exact.lift(d) for x, d in zip(inputs, directions, strict=True)
        ]
        return sum(np.sum(w * x) for w, x in zip(weights, _exactly(case, moved), strict=True))

    return weights, directions, float((value(step) - value(-step)) / (2 * step))


def worst_error(case: Case, dtype: str, outputs: Sequence[Any]) -> tuple[float, str]:
    """The largest relative error of the outputs, and the input that caused it."""
    worst, cause = -1.0, ""
    for index, (found, wanted) in enumerate(zip(outputs, expected(case, dtype), strict=True)):
        assert found.shape == wanted.shape, f"{case} has shape {found.shape}, not {wanted.shape}."
        scale = np.abs(wanted) if case.elementwise else np.abs(wanted).max()
        # Below the normal numbers a library may round coarsely or flush to zero.
        tiny = float(np.finfo(dtype).tiny)
        with np.errstate(all="ignore"):
            errors = np.abs(found - wanted) / np.maximum(scale, tiny)
        errors = np.where((scale < 2 * tiny) & (np.abs(found) < 4 * tiny), 0, errors)
        errors = np.where(np.isnan(errors), np.inf, errors)
        if errors.max() > worst:
            at = tuple(int(i) for i in np.unravel_index(errors.argmax(), errors.shape))
            worst, cause = float(errors.max()), f"{case.label}; output {index} at {at}"
            if case.elementwise:
                values = ", ".join(f"{x[at]:.9g}" for x in case.rounded(dtype))
                cause = f"{case.label}; output {index} for input {values}"
    return worst, cause


def normal(seed: int, *shape: int) -> Any:
    """Seeded standard normals."""
    return np.random.default_rng(seed).standard_normal(shape)


def positive_definite(seed: int, size: int, condition: float = 10.0) -> Any:
    """A dense, exactly symmetric matrix with that condition number."""
    basis = np.linalg.qr(normal(seed, size, size))[0]
    matrix = (basis * np.geomspace(1, condition, size)) @ basis.T
    return (matrix + matrix.T) / 2
