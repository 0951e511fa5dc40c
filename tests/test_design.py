"""The direction of imports."""

import ast
import sys
from pathlib import Path

import pytest

import bnncore

CORE = Path(bnncore.__file__).parent
ALLOWED = {"bnncore", "array_api_compat", "array_api_extra", "pluggy", "safetensors", "tqdm"}
ALLOWED |= {"threadpoolctl"}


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
