"""What was written for version 0.1.0, or saved with it, still works.

Everything in tests/released/0.1.0 was made by that release, and is never written again.
"""

import builtins
import hashlib
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from released_objects import (
    BLOCK,
    FILES,
    MODULES,
    MODULES_WITH_STATE,
    PICKLES,
    X,
    numbers,
    public_objects,
)
from signatures import broken_promises, public_names

import bnncore

ROOT = Path(__file__).parents[1]
RELEASE = ROOT / "tests/released/0.1.0"
VERSION_1 = ROOT / "tests/saved/version-1"
SLOW_PAGES = {"README", "cluster", "conformance", "index", "networks", "pbp", "regressor"}

pytestmark = pytest.mark.filterwarnings("ignore:make_bayesian replaces only")


def lines(name):
    return (RELEASE / name).read_text().splitlines()


def assert_as_released(label, arrays):
    with np.load(RELEASE / "expected.npz") as expected:
        np.testing.assert_allclose(numbers(arrays), expected[label], rtol=1e-9, atol=1e-11)


def blocks(page):
    """The blocks of a page, less the README's commands that start this very suite."""
    found = BLOCK.findall(page.read_text()) if page.exists() else []
    return [(kind, code) for kind, code in found if not code.startswith("python run.py")]


def is_run_by_test_docs(page):
    """Whether today's page has the same blocks, and the scripts that they start are the same."""
    today = ROOT / page.stem if page.stem == "README.md" else ROOT / "docs" / page.stem
    scripts = re.findall(r"examples/\w+\.py", page.read_text())
    return set(blocks(page)) <= set(blocks(today)) and all(
        (ROOT / name).read_text() == (RELEASE / f"{name}.txt").read_text() for name in scripts
    )


PAGES = [
    page
    for page in sorted(RELEASE.glob("manual/*"))
    if not (page.name.partition(".")[0] in SLOW_PAGES and is_run_by_test_docs(page))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("examples").mkdir()
    for script in RELEASE.glob("examples/*"):
        Path("examples", script.stem).write_text(script.read_text())
    namespace = {"__name__": "page"}
    for kind, code in blocks(page):
        if kind == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            result = subprocess.run(["sh", "-ec", code], capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr


def test_every_call_of_a_public_name_still_fits():
    assert broken_promises(lines("public_names.txt"), public_names(MODULES)) == []


def test_errors_keep_their_bases_and_classes_their_operators():
    today = dict(public_objects())
    for name, released in json.loads((RELEASE / "classes.json").read_text()).items():
        for base in released["bases"]:
            assert issubclass(today[name], getattr(builtins, base, None) or getattr(bnncore, base))
        assert set(released["operators"]) <= set(dir(today[name])), name


def test_the_version_1_files_are_never_rewritten():
    found = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in VERSION_1.iterdir()}
    assert found == {name: digest for digest, name in map(str.split, lines("version-1.sha256"))}


@pytest.mark.parametrize("name", FILES)
def test_a_version_1_file_gives_the_same_numbers(name):
    saved = bnncore.load(VERSION_1 / f"{name}.safetensors")
    assert_as_released(f"file {name}", FILES[name](saved))


@pytest.mark.parametrize("name", MODULES_WITH_STATE)
def test_a_state_dict_loads_and_has_the_same_keys(name):
    build, observe = MODULES_WITH_STATE[name]
    module, state = build(), torch.load(RELEASE / "state_dicts" / f"{name}.pt")
    assert list(module.state_dict()) == list(state)  # an optimiser's state follows this order
    module.load_state_dict(state)
    assert_as_released(f"module {name}", observe(module))


@pytest.mark.parametrize("name", MODULES_WITH_STATE)
def test_a_whole_module_from_torch_save_opens(name):
    module = torch.load(RELEASE / "modules" / f"{name}.pt", weights_only=False)
    assert_as_released(f"module {name}", MODULES_WITH_STATE[name][1](module))


def unpickled(name):
    return pickle.loads((RELEASE / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_opens_and_can_be_pickled_again(name):
    observe, obj = PICKLES[name][1], unpickled(name)
    assert_as_released(f"pickle {name}", observe(obj))
    assert_as_released(f"pickle {name}", observe(pickle.loads(pickle.dumps(obj))))


@pytest.mark.parametrize("name", sorted(FILES.keys() & PICKLES.keys()))
def test_a_pickle_can_be_moved_to_a_file(name, tmp_path):
    bnncore.save(tmp_path / "file", unpickled(name))
    assert_as_released(f"pickle {name}", PICKLES[name][1](bnncore.load(tmp_path / "file")))


def test_a_pickled_posterior_whose_model_had_changed_still_refuses_to_predict():
    laplace = unpickled("stale")
    with pytest.raises(bnncore.InvalidValueError, match=r"'0\.bias' has changed since the fit"):
        laplace.predict(X)


def test_every_class_and_function_is_found_where_a_pickle_looks():
    for module, name in map(str.split, lines("globals.txt")):
        found = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert callable(found), (module, name)
    with pytest.raises(AttributeError, match="Nothing"):
        pickle.loads(b"cbnncore.mlp\nNothing\n.")
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(b"cbnncore.laplace.nothing\nMLP\n.")


def test_a_pickle_opens_where_nothing_has_been_imported():
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    data = (RELEASE / "pickles/kron.pickle").read_bytes()
    result = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
    assert result.stdout.split() == [b"LaplaceApproximation"], result.stderr
