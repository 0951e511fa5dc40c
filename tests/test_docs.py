"""Every code block, docstring example and example script runs."""

import doctest
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bnncore

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run(command, folder):
    (folder / "examples").exists() or (folder / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTEST_ADDOPTS"] = "-k erfc"  # the whole suite has a nox session of its own
    result = subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "page"}
    for language, code in re.findall(r"^```(\S*)\n(.*?)^```", page.read_text(), re.M | re.S):
        assert language in ("python", "sh", "{toctree}", "{eval-rst}")
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "sh":
            for line in code.splitlines():
                # One of these is running now, and the other's script has a test below.
                if not re.match(r"python run\.py (test|demo)\b", line):
                    run(line, tmp_path)


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(bnncore.__path__, "bnncore.")]
    results = [
        doctest.testmod(importlib.import_module(name)) for name in names if "__main__" not in name
    ]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


def test_the_main_job(tmp_path):
    printed = run("python examples/demo.py --steps 100", tmp_path)
    assert float(re.search(r"BayesianClassifier +log loss (\S+)", printed)[1]) < 0.15
    assert float(re.search(r"BayesianRegressor +log-likelihood (\S+)", printed)[1]) > -5.7
    assert all(
        re.search(rf"^{name} +log-likelihood", printed, re.M) for name in ("numpy", "torch", "jax")
    )
    assert float(re.search(r"between backends: (\S+)", printed)[1]) < 1e-9
    assert (tmp_path / "intervals.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "backend", ["numpy", *(pytest.param(name, marks=pytest.mark.long) for name in ("torch", "jax"))]
)
def test_variational_intervals_cover_what_they_claim(backend, tmp_path):
    printed = run(f"python examples/variational_{backend}.py", tmp_path)
    pairs = re.findall(r"(\d+)% intervals cover (\S+)%", printed)
    assert len(pairs) == 3
    for claimed, found in pairs:
        p = int(claimed) / 100
        assert abs(float(found) / 100 - p) < 3 * (p * (1 - p) / 142) ** 0.5


@pytest.mark.long
def test_the_bandit_matches_the_batch_solution_and_forgets(tmp_path):
    printed = run("python examples/bandit.py", tmp_path)
    assert [float(x) < 1e-9 for x in re.findall(r"solution (\S+)", printed)] == [True, True]
    remembering, forgetting = map(float, re.findall(r"and (\S+) after", printed))
    assert forgetting < remembering / 2


@pytest.mark.long
def test_a_posterior_as_the_prior_keeps_earlier_tasks(tmp_path):
    pytest.importorskip("mlxtend")
    printed = run("python examples/permuted_mnist.py", tmp_path)
    fine_tuning, remembering = map(float, re.findall(r"mean (\S+)%", printed))
    assert remembering > fine_tuning + 10


@pytest.mark.long
def test_held_out_tuning_calibrates_an_overfitted_network(tmp_path):
    pytest.importorskip("mlxtend")
    lines = run("python examples/mnist_calibration.py", tmp_path).splitlines()[1:]
    rows = {line[:34].strip(): [float(x) for x in line[34:].split()] for line in lines}
    for subset in ("last_layer", "all"):
        loss, _, known, unseen = rows[f"{subset}, held-out"]
        assert loss < 0.85 * rows["plain network"][0]
        assert unseen > 2 * known
        assert rows[f"{subset}, default"][0] < 0.85 * rows["plain network"][0]
