"""The direction of imports, and the length of the shortest way."""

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


def test_a_fit_on_arrays_takes_a_short_way():
    import numpy as np

    jacobian, calls = np.random.default_rng(0).normal(size=(24, 6)), []
    given = jacobian[0], jacobian, jacobian[:, 0]
    bnncore.LaplaceApproximation.fit(*given)  # a first call loads the adapter
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        bnncore.LaplaceApproximation.fit(*given)
    finally:
        sys.setprofile(None)
    files = [code.co_filename for code in calls if code.co_filename.startswith(str(CORE.parent))]
    assert 0 < len(files) <= 150 and len(set(files)) <= 18
