"""A call, its inputs, and its exact answer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnn_conformance import exact


def as_tuple(result: Any) -> tuple[Any, ...]:
    """Treat one result and several results alike.

    Parameters
    ----------
    result
        An array, or a tuple or list of arrays.

    Returns
    -------
    A tuple of the arrays.
    """
    return tuple(result) if isinstance(result, tuple | list) else (result,)


@dataclass(frozen=True, eq=False)
class Case:
    """One comparison with a high-precision reference.

    Parameters
    ----------
    function
        The name under which the report lists the error.
    label
        What is particular to these inputs.
    call
        The code under test. It takes the backend's arrays, and returns one or several.
    reference
        The same function on NumPy arrays of mpmath numbers, written without bnncore.
    inputs
        The arrays to pass. They are rounded to the dtype before the reference sees them.
    condition
        How much the problem magnifies rounding. The tolerance is ``16 * epsilon * condition``.
    advice
        What to mend if the values are wrong.
    elementwise
        Whether an error is relative to its own element, rather than to the largest one.
    differentiable
        Whether to check the gradients.
    traceable
        Whether to check the call under ``jit`` and ``vmap``.
    """

    function: str
    label: str
    call: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: Sequence[Any]
    condition: float = 1.0
    advice: str = "Mend any failing primitives first, and then look for a gap in the namespace."
    elementwise: bool = False
    differentiable: bool = True
    traceable: bool = True

    def __str__(self) -> str:
        return f"{self.function}: {self.label}"

    def rounded(self, dtype: str) -> list[Any]:
        """Round the inputs as a backend will.

        Parameters
        ----------
        dtype
            ``"float32"`` or ``"float64"``.

        Returns
        -------
        The inputs as NumPy arrays of that dtype.
        """
        return [np.asarray(x, dtype=dtype) for x in self.inputs]


def _reference_outputs(case: Case, inputs: Sequence[Any]) -> list[Any]:
    return [np.asarray(x, dtype=object) for x in as_tuple(case.reference(*inputs))]


@functools.cache
def expected(case: Case, dtype: str) -> list[Any]:
    """Run the reference of a case.

    Parameters
    ----------
    case
        The comparison.
    dtype
        The dtype that its inputs are rounded to.

    Returns
    -------
    Its outputs, rounded to float64.
    """
    with np.errstate(under="ignore"):
        return [
            x.astype(float)
            for x in _reference_outputs(
                case, [exact.lift(x.astype(float)) for x in case.rounded(dtype)]
            )
        ]


@functools.cache
def expected_slope(case: Case, dtype: str) -> tuple[list[Any], list[Any], float]:
    """Differentiate a weighted sum of the reference's outputs along a random direction.

    Parameters
    ----------
    case
        The comparison.
    dtype
        The dtype that its inputs are rounded to.

    Returns
    -------
    The weights of each output, the direction of each input, and the slope. The slope is a central
    difference in high precision.
    """
    rng, step = np.random.default_rng(0), exact.mp.mpf(10) ** -25
    weights = [
        rng.uniform(0.5, 1.5, x.shape).astype(dtype).astype(float) for x in expected(case, dtype)
    ]
    inputs, directions = [x.astype(float) for x in case.rounded(dtype)], []
    for x in inputs:
        direction = rng.standard_normal(x.shape)
        if x.ndim > 1 and x.shape[-1] == x.shape[-2] and (x == x.mT).all():
            direction = direction + direction.mT
        directions.append(direction * (x != 0))  # a triangular matrix stays triangular

    def value(shift: Any) -> Any:
        moved = [
            exact.lift(x) + shift * exact.lift(d) for x, d in zip(inputs, directions, strict=True)
        ]
        return sum(
            np.sum(w * x) for w, x in zip(weights, _reference_outputs(case, moved), strict=True)
        )

    return weights, directions, float((value(step) - value(-step)) / (2 * step))


def worst_error(case: Case, dtype: str, outputs: Sequence[Any]) -> tuple[float, str]:
    """Compare a backend's outputs with those of the reference.

    Parameters
    ----------
    case
        The comparison.
    dtype
        The dtype that its inputs are rounded to.
    outputs
        The backend's outputs, as NumPy arrays.

    Returns
    -------
    The largest relative error, and a description of the input that caused it.
    """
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
    """Draw standard normal numbers that are the same in every run.

    Parameters
    ----------
    seed
        The seed of the generator.
    shape
        The length of each axis.

    Returns
    -------
    A NumPy array of that shape.
    """
    return np.random.default_rng(seed).standard_normal(shape)


def positive_definite(seed: int, size: int, condition: float = 10.0) -> Any:
    """Draw a dense positive definite matrix that is exactly symmetric.

    Parameters
    ----------
    seed
        The seed of the generator.
    size
        The number of rows.
    condition
        The ratio of the largest eigenvalue to the smallest, which is 1.

    Returns
    -------
    A NumPy array ``(size, size)``.
    """
    basis = np.linalg.qr(normal(seed, size, size))[0]
    matrix = (basis * np.geomspace(1, condition, size)) @ basis.T
    return (matrix + matrix.T) / 2
