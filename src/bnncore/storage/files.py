"""Saving and loading, as one safetensors file. The manual describes the format."""

import contextlib
import hashlib
import json
import numbers
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bnncore.backend import backend_of, get_backend
from bnncore.backend.pickles import FORMAT_VERSION
from bnncore.backend.records import RECORDS
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import place
from bnncore.errors import FormatError, InvalidValueError
from bnncore.networks.laplace import NetworkLaplace
from bnncore.storage.encoding import decode, encode
from bnncore.storage.migrations import migrated_node
from bnncore.tables.model import FittedState, TableModel
from bnncore.typing import Array, Device, HostArray

_INCONSISTENT = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


def _digest(tree: str, arrays: dict[str, HostArray]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, x in sorted(arrays.items()):
        digest.update(json.dumps([name, x.dtype.name, x.shape]).encode())
        digest.update(x.reshape(-1).data)
    return digest.hexdigest()


def _rebuilt(tree: str, arrays: dict[str, Array]) -> object:
    """The object that a file stands for. Parts that do not fit raise one of `_INCONSISTENT`."""
    obj = decode(json.loads(tree, object_hook=migrated_node), arrays)
    if type(obj) not in RECORDS:
        raise TypeError("its root is not a record")
    return obj.estimator() if isinstance(obj, FittedState) else obj


def _on_host(x: Array) -> HostArray:
    ops = backend_of(x)
    if not ops.readable(ops.constant(x)):
        raise InvalidValueError(
            "The arrays in obj have no values to write. Call save outside jit, vmap and compile."
        )
    # safetensors would silently scramble a Fortran-ordered array, such as LAPACK's factors.
    return numpy().asarray(ops.to_host(x), order="C")


def _write(path: Path, arrays: dict[str, HostArray], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file  # imported late, because it imports NumPy

    try:
        save_file(arrays, path, metadata)
    except SafetensorError as error:  # it has the system's error number only in its text
        found = re.search(r"(?:os error|code:) (\d+)", str(error))
        if found is None:
            raise OSError(f"Writing in {path.parent} failed: {error}") from error
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(path.parent)) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write, which then takes the place of `path` at once, or not at all."""
    target = path.resolve()  # write through a link, not over it
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary)
        mode = temporary.stat().st_mode
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _as_python(setting: Any) -> object:
    if not isinstance(setting, numbers.Number):
        raise InvalidValueError(f"A setting holds {setting!r:.60}, which a file cannot.")
    return numpy().asarray(setting).item()


def save(path: str | os.PathLike[str], obj: object) -> None:
    """Write a posterior, summary, curvature or fitted estimator to a file.

    The write is atomic: if it fails or the process is killed, `path` holds what it held before. An
    object that `load` would refuse is not written.

    Parameters
    ----------
    path
        The file to write. It is in the safetensors format, and contains no pickle.
    obj
        The object, on any backend. Its arrays must be all float32 or all float64. A network's
        posterior is saved without the network.

    Examples
    --------
    >>> import tempfile
    >>> from bnncore import CholeskyFactor
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/factor.safetensors", CholeskyFactor.of([[4.0]]))
    ...     load(f"{folder}/factor.safetensors").lower.tolist()
    [[2.0]]
    """
    if isinstance(obj, TableModel):
        obj = obj.state
    elif isinstance(obj, NetworkLaplace):
        obj = obj.detach()
    if type(obj) not in RECORDS:
        raise InvalidValueError(
            "obj must be a posterior, summary, curvature or fitted estimator, not "
            f"{type(obj).__name__}."
        )
    tree, arrays = encode(obj)
    arrays = {name: _on_host(x) for name, x in arrays.items()}
    if {x.dtype.name for x in arrays.values()} not in ({"float32"}, {"float64"}):
        raise InvalidValueError("The arrays in obj must be all float32 or all float64.")
    try:
        text = json.dumps(tree, default=_as_python)
        _rebuilt(text, arrays)
    except _INCONSISTENT as error:
        raise InvalidValueError(
            f"obj could not be loaded again, so it is not written: {str(error).rstrip('.')}. If it "
            "was made under vmap, it is a stack: index each of its arrays, and save one member."
        ) from error
    metadata = {
        "format": "bnncore",
        "version": str(FORMAT_VERSION),
        "tree": text,
        "sha256": _digest(text, arrays),
    }
    with replacing(Path(path)) as temporary:
        _write(temporary, arrays, metadata)


def _read(path: Path) -> tuple[str, dict[str, HostArray]]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # a missing or unreadable file is the system's error, not a FormatError
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "bnncore":
                raise FormatError(f"{path} is a safetensors file, but bnncore did not write it.")
            version = metadata.get("version", "")
            if version not in map(str, range(1, FORMAT_VERSION + 1)):
                advice = (
                    "Upgrade bnncore." if version.isdecimal() and int(version) else "It is damaged."
                )
                raise FormatError(
                    f"{path} has format version {version!r}, and this bnncore reads up to "
                    f"{FORMAT_VERSION}. {advice}"
                )
            names = file.keys()
            dtypes = {file.get_slice(name).get_dtype() for name in names}
            if dtypes not in ({"F32"}, {"F64"}):  # NumPy cannot even read some of the others
                raise FormatError(
                    f"{path} is inconsistent: its arrays must be all float32 or all float64, but "
                    f"are {sorted(dtypes)}."
                )
            arrays = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, TypeError) as error:
        raise FormatError(
            f"{path} is cut short, damaged or not a safetensors file: {error}"
        ) from error
    tree = metadata.get("tree", "")
    if metadata.get("sha256") != _digest(tree, arrays):
        raise FormatError(f"{path} is damaged: its contents do not match its checksum.")
    return tree, arrays


def load(path: str | os.PathLike[str], *, backend: str = "numpy", device: Device = None) -> Any:
    """Read what `save` wrote, onto any backend and device.

    Parameters
    ----------
    path
        The file to read. One that is damaged, or from a newer version, raises a `FormatError`.
    backend
        ``"numpy"``, ``"torch"``, ``"jax"``, ``"cupy"``, or the name of a plugin.
    device
        A device of that backend, or its name. The default is the backend's default device.

    Returns
    -------
    The saved object, in the dtype that it had. A network's posterior comes back as a
    `DetachedLaplace`, which the adapter's ``attach`` joins to the network again.
    """
    ops = get_backend(backend)
    target = ops.find_device(device)
    tree, arrays = _read(Path(path))
    arrays = {name: place(x, ops, target) for name, x in arrays.items()}
    try:
        return _rebuilt(tree, arrays)
    except FormatError as error:
        raise FormatError(f"{path} cannot be opened: {error}") from None
    except _INCONSISTENT as error:
        raise FormatError(f"{path} is inconsistent: {type(error).__name__}: {error}") from error
