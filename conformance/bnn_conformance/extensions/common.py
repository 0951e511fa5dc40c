"""What the checks of extensions share."""

import tempfile
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

import bnncore
from bnncore.extend import Array, backend_of
from bnncore.typing import A

Host: TypeAlias = NDArray[np.float64]


def require(condition: object, message: str) -> None:
    """Fail with this message, under ``python -O`` too."""
    if not condition:
        raise AssertionError(message)


def host(x: Array) -> Host:
    """An array of any backend in NumPy's float64."""
    return np.asarray(backend_of(x).to_host(x), np.float64)


def beside(x: Host, like: A) -> A:
    """A NumPy array with the backend, the device and the dtype of `like`."""
    ops = backend_of(like)
    return ops.from_host(x, like.dtype, ops.device(like))


def require_close(found: Array, wanted: Array, tolerance: float, message: str) -> None:
    """Fail unless two arrays agree to within `tolerance` times the largest entry that is wanted."""
    found, wanted = host(found), host(wanted)
    shapes = f"The shape is {found.shape}, not {wanted.shape}."
    require(found.shape == wanted.shape, f"{message} {shapes}")
    gap, size = np.abs(found - wanted).max(), np.abs(wanted).max()
    amounts = f"They differ by {gap:.2g}, in entries of up to {size:.2g}."
    require(gap <= tolerance * size, f"{message} {amounts}")


def reloaded(posterior: bnncore.LaplaceApproximation[A]) -> bnncore.LaplaceApproximation[A]:
    """The posterior after saving and loading. A refusal to save it fails the check."""
    ops = backend_of(posterior.mean)
    with tempfile.TemporaryDirectory() as folder:
        try:
            bnncore.save(Path(folder) / "posterior", posterior)
        except bnncore.BnnError as error:
            raise AssertionError(f"{error} Pass saves=False to skip this check.") from error
        loaded: bnncore.LaplaceApproximation[A] = bnncore.load(
            Path(folder) / "posterior", backend=ops.name, device=ops.device(posterior.mean)
        )
    return loaded
