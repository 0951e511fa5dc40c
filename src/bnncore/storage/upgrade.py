"""Writing what an earlier release stored in today's format."""

import pickle
import zipfile
from importlib import import_module
from pathlib import Path

from bnncore.errors import FormatError
from bnncore.storage.files import load, replacing, save


def upgrade(old: Path, new: Path) -> None:
    """Rewrite a pickle, or a file of ``torch.save`` or of `save`. The first two may run code."""
    with old.open("rb") as file:
        if file.read(9)[8:] == b"{":  # the header of safetensors
            return save(new, load(old))
    torch = import_module("torch") if zipfile.is_zipfile(old) else None
    try:
        with old.open("rb") as file:
            obj = torch.load(file, weights_only=False) if torch else pickle.load(file)
            if not torch and file.read(1):
                raise pickle.UnpicklingError("more follows its first object")
    except Exception as error:
        raise FormatError(
            f"{old} cannot be opened here: {type(error).__name__}: {error}. If it holds classes of "
            "your own, or joblib wrote it, load it and store it again in your own program."
        ) from error
    with replacing(new) as temporary, temporary.open("wb") as file:
        (torch.save if torch else pickle.dump)(obj, file)
    return None
