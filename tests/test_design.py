"""The direction of imports, and the record of public names."""

import ast
import importlib
import inspect
import os
import sys
from pathlib import Path

import pytest

import bnncore

CORE = Path(bnncore.__file__).parent
ALLOWED = {"bnncore", "array_api_compat", "array_api_extra", "pluggy", "safetensors", "tqdm"}
PUBLIC = ["bnncore", "bnncore.backend", "bnncore.likelihoods", "bnncore.metrics", "bnn_conformance"]
PUBLIC += [f"bnn_adapters.{name}" for name in ("numpy", "cupy", "torch", "jax", "dask")]
RECORD = Path(__file__).with_name("public_names.txt")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(CORE.rglob("*.py")), ids=lambda p: str(p.relative_to(CORE)))
def test_the_core_imports_no_array_library(path):
    for name in imports(path):
        assert name.partition(".")[0] in ALLOWED | sys.stdlib_module_names | {"typing_extensions"}


def test_adapters_import_neither_conformance_nor_each_other():
    root = CORE.parent / "bnn_adapters"
    for path in root.glob("*/*.py"):
        own = path.stem if path.parent.name == "plugins" else path.parent.name
        for name in imports(path):
            assert not name.startswith("bnn_conformance")
            assert not name.startswith("bnn_adapters") or name.split(".")[1] == own, (path, name)


def signature(function):
    found = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def public_names():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            obj, label = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(obj):
                yield label + (signature(obj) if inspect.isfunction(obj) else "")
                continue
            yield label + ("" if issubclass(obj, Exception) else signature(obj))
            own = {
                k for base in obj.__mro__ if base.__module__.startswith("bnn") for k in vars(base)
            }
            for member in sorted(k for k in own if not k.startswith(("_", "test_"))):
                value = getattr(obj, member)
                yield f"{label}.{member}" + (
                    signature(value) if inspect.isfunction(value) or inspect.ismethod(value) else ""
                )


def test_public_names_and_signatures_are_as_recorded():
    """Lines may be added. One may change only if every call that fitted it still fits."""
    found = "".join(f"{line}\n" for line in public_names())
    if os.environ.get("BNNCORE_RECORD_NAMES"):
        RECORD.write_text(found)
    assert found.splitlines() == RECORD.read_text().splitlines()
