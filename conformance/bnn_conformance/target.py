"""The backend, device and dtype that a check runs on."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pytest
from numpy.typing import NDArray

from bnn_conformance.evidence import Evidence
from bnn_conformance.libraries import find_backend, lacks, opening
from bnncore import BackendError
from bnncore.backend import Primitives, Transforms, ask, backend_of

Floats: TypeAlias = NDArray[np.float64]
BackendArray: TypeAlias = Any
"""An array of the library under test, whose class is known only when the suite runs."""

EVIDENCE: ContextVar[Evidence | None] = ContextVar("evidence", default=None)
"""Where the running check's inputs and outputs go, if they are being kept for a report."""


@dataclass(frozen=True)
class UsableBackend:
    """A backend that has been shown to work on a device.

    Parameters
    ----------
    ops
        Its primitives and its namespace.
    device
        The library's own object for the device.
    transforms
        Its ``grad``, ``jit`` and ``vmap``, where it has them.
    lacks
        What its adapter says that it lacks.
    package
        The package that defines its arrays.
    """

    ops: Primitives
    device: Any
    transforms: Transforms
    lacks: tuple[str, ...]
    package: str


@functools.cache
def open_backend(name: str, device: str | None) -> UsableBackend:
    """Load a backend, and make an array on the device to show that it works.

    Parameters
    ----------
    name
        The name of a backend or of an Array API module, or ``"strict"`` for array-api-strict.
    device
        The name of a device, or None for the backend's default.

    Returns
    -------
    The backend. If it is not usable, a `BackendError` gives the reason.
    """
    with opening(name):
        ops, found = find_backend(name, device)
        transforms = ask(ops.name, "bnncore_transforms") or Transforms()
        if transforms.prepare:
            transforms.prepare(found)
        probe = ops.from_host(np.ones(1), ops.xp.float32, found)
        ops.to_host(probe)
        missing = lacks(ops)
    if backend_of(probe) is not ops:
        raise BackendError(
            f"The arrays of {name!r} are served by {backend_of(probe).name!r} instead. Give the "
            f"adapter of {name!r} a higher priority."
        )
    return UsableBackend(ops, found, transforms, missing, type(probe).__module__.partition(".")[0])


@dataclass
class Target:
    """One backend, device and dtype. Each check gets one from the fixture ``on``.

    Parameters
    ----------
    opened
        The backend and its device.
    dtype_name
        ``"float32"`` or ``"float64"``.
    record
        A function that keeps a named measurement for the report.
    """

    opened: UsableBackend
    dtype_name: str
    record: Callable[[str, object], None] = field(repr=False)

    @property
    def ops(self) -> Primitives:
        """The backend's primitives and its namespace."""
        return self.opened.ops

    @property
    def dtype(self) -> Any:
        """The library's own object for the dtype."""
        return getattr(self.ops.xp, self.dtype_name)

    @property
    def epsilon(self) -> float:
        """The distance from 1 to the next number of the dtype."""
        return float(np.finfo(self.dtype_name).eps)

    def array(self, x: object) -> BackendArray:
        """Make an input for the code under test.

        Parameters
        ----------
        x
            A number, a nested list or a NumPy array.

        Returns
        -------
        A copy of `x` on the backend and the device, rounded to the dtype.
        """
        values, evidence = np.array(x, dtype=self.dtype_name), EVIDENCE.get()
        values = evidence.made(values) if evidence else values
        return self.ops.from_host(values, self.dtype, self.opened.device)

    def host(self, x: BackendArray) -> Floats:
        """Check that a result has the right backend, dtype and device, and read its values.

        Parameters
        ----------
        x
            A result of the code under test.

        Returns
        -------
        Its values as a NumPy array of float64, in the same shape.
        """
        assert x is not None and backend_of(x) is self.ops, (
            f"A result is a {type(x)}, but must be an array of this backend."
        )
        assert x.dtype == self.dtype, (
            f"A result has the dtype {x.dtype}, but must keep that of the inputs, {self.dtype}."
        )
        beside = self.ops.from_host(np.zeros(()), self.dtype, self.opened.device)
        assert self.ops.device(x) == self.ops.device(beside), (
            "A result is not on the device of the inputs. Pass device= wherever an array is made."
        )
        values, evidence = np.array(self.ops.to_host(x)), EVIDENCE.get()
        return (evidence.read(values) if evidence else values).astype(np.float64)

    def transform(self, name: str) -> Callable[..., Any]:
        """Find one of the backend's transforms, or skip the check if it has none.

        Parameters
        ----------
        name
            ``"grad"``, ``"jit"`` or ``"vmap"``.

        Returns
        -------
        The transform, which maps a function to a function.
        """
        transform: Callable[..., Any] | None = getattr(self.opened.transforms, name)
        if name == "grad" and "autodiff" in self.opened.lacks:
            pytest.skip("the backend lacks autodiff")
        if transform is None:
            assert name != "grad", 'Supply Transforms(grad=...), or declare lacks=("autodiff",).'
            pytest.skip(f"the backend has no {name}")
        return transform

    def assert_close(self, found: BackendArray, expected: object, condition: float = 1.0) -> None:
        """Fail unless a result has the expected values, relative to the largest of them.

        Parameters
        ----------
        found
            A result of the code under test.
        expected
            The right values, in the same shape.
        condition
            How much the problem magnifies rounding errors.
        """
        values, wanted = self.host(found), np.asarray(expected, dtype=np.float64)
        assert values.shape == wanted.shape, f"The shape is {values.shape}, not {wanted.shape}."
        allowed = tolerance(self.epsilon, condition) * np.abs(wanted).max()
        np.testing.assert_allclose(values, wanted, rtol=0, atol=allowed, equal_nan=False)


def tolerance(epsilon: float, condition: float) -> float:
    """Find the relative error that every backend is allowed.

    Parameters
    ----------
    epsilon
        The machine epsilon of the dtype.
    condition
        How much the problem magnifies rounding errors.

    Returns
    -------
    Sixteen times their product.
    """
    return 16 * epsilon * condition
