"""The backend, device and dtype that a check runs on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest

from bnncore import BackendError
from bnncore.backend import Array, Primitives, Transforms, ask, backend_of, get_backend


@dataclass(frozen=True)
class Opened:
    """A backend that has been shown to work on a device."""

    ops: Primitives
    device: Any
    transforms: Transforms
    lacks: tuple[str, ...]
    package: str


@functools.cache
def open_backend(name: str, device: str | None) -> Opened:
    """Load a backend and make an array on the device, or raise `BackendError` with the reason."""
    try:
        if name == "strict":  # it has no adapter, and its second device catches a missing device=
            import array_api_strict

            ops, device = backend_of(array_api_strict.asarray(0.0)), device or "device1"
        else:
            ops = get_backend(name)
        transforms = ask(ops.name, "bnncore_transforms") or Transforms()
        found = ops.find_device(device)
        if transforms.prepare:
            transforms.prepare(found)
        probe = ops.from_host(np.ones(1), ops.xp.float32, found)
        ops.to_host(probe)
    except BackendError:
        raise
    except Exception as error:
        raise BackendError(
            f"Backend {name!r} is not usable: {type(error).__name__}: {error}"
        ) from error
    if backend_of(probe) is not ops:
        raise BackendError(
            f"The arrays of {name!r} are served by {backend_of(probe).name!r}, which comes first."
        )
    adapter = ask(ops.name, "bnncore_adapter")
    package = type(probe).__module__.partition(".")[0]
    return Opened(ops, found, transforms, adapter.lacks if adapter else ("autodiff",), package)


@dataclass
class Target:
    """What the fixture ``on`` gives a check."""

    opened: Opened
    dtype_name: str
    record: Callable[[str, object], None] = field(repr=False)

    @property
    def ops(self) -> Primitives:
        return self.opened.ops

    @property
    def dtype(self) -> Any:
        return getattr(self.ops.xp, self.dtype_name)

    @property
    def epsilon(self) -> float:
        return float(np.finfo(self.dtype_name).eps)

    def array(self, x: Any) -> Array:
        """`x` on the backend and device, in the dtype."""
        return self.ops.from_host(
            np.array(x, dtype=self.dtype_name), self.dtype, self.opened.device
        )

    def host(self, x: Array) -> Any:
        """A result as float64 NumPy, once its backend, dtype and device are seen to be right."""
        like = self.array(0.0)
        assert backend_of(x) is self.ops, f"A result is a {type(x)}: return this backend's arrays."
        assert x.dtype == self.dtype, (
            f"A result is {x.dtype}, not {self.dtype}: keep the inputs' dtype."
        )
        assert self.ops.device(x) == self.ops.device(like), (
            "A result left the inputs' device: pass device=."
        )
        return np.array(self.ops.to_host(x), dtype=np.float64)

    def transform(self, name: str) -> Callable[..., Any]:
        """The backend's ``grad``, ``jit`` or ``vmap``. Without it, the check is not run."""
        transform: Callable[..., Any] | None = getattr(self.opened.transforms, name)
        if name == "grad" and "autodiff" in self.opened.lacks:
            pytest.skip("the backend lacks autodiff")
        if transform is None:
            assert name != "grad", 'Supply Transforms(grad=...), or declare lacks=("autodiff",).'
            pytest.skip(f"the backend has no {name}")
        return transform

    def close(self, found: Array, expected: Any, condition: float = 1.0) -> None:
        """Hold a result to its expected value, relative to the largest entry."""
        found, expected = self.host(found), np.asarray(expected, dtype=np.float64)
        assert found.shape == expected.shape, f"The shape is {found.shape}, not {expected.shape}."
        slack = tolerance(self.epsilon, condition) * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=slack, equal_nan=False)


def tolerance(epsilon: float, condition: float) -> float:
    """The relative error that any backend is allowed."""
    return 16 * epsilon * condition
