"""The suite itself: broken adapters fail it, with advice, and its report is sound."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mutants import KINDS

BROKEN = {
    "an upper factor": (
        "def cholesky(self, a, shift=None): return super().cholesky(a, shift).mT",
        "return the lower factor",
    ),
    "a transposed solve": (
        "def solve_triangular(self, lower, b, transpose=False): return "
        "super().solve_triangular(lower, b, not transpose)",
        "only if transpose is true",
    ),
    "float32 inside float64": (
        "def matmul(self, a, b): return (a.astype('f') @ b.astype('f')).astype(a.dtype)",
        "full precision of the inputs' dtype",
    ),
    "a changed input": (
        "def erfc(self, x): return scipy.special.erfc(x, out=x)",
        "changed its input",
    ),
    "a swallowed failure": (
        "def cholesky(self, a, shift=None): return numpy.nan_to_num(super().cholesky(a, "
        "shift), nan=1.0)",
        "swallowed a failure",
    ),
    "an ignored seed": (
        "def streams(self, rng, count, like): return super().streams(None, count, like)",
        "seed in rng is ignored",
    ),
    "a lost tail": ("def erfc(self, x): return 1 - scipy.special.erf(x)", "which 1 - erf loses"),
}
QUICK = "(test_values and primitive) or test_seeds or failed_factor"
PLUGIN = """
import numpy, scipy.special
from bnn_adapters.numpy.primitives import NumPyPrimitives
from bnncore.backend import Adapter, hookimpl
class Own(NumPyPrimitives):
    {}
@hookimpl
def bnncore_adapter(): return Adapter(contract=1, packages=("numpy",), priority=1, lacks={})
@hookimpl
def bnncore_primitives(): return Own
"""


def install(folder, method, name="own", lacks=("autodiff",)):
    (folder / "own.py").write_text(PLUGIN.format(method, lacks))
    (folder / "own-1.dist-info").mkdir()
    (folder / "own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1")
    (folder / "own-1.dist-info/entry_points.txt").write_text(f"[bnncore]\n{name} = own")


def module(folder, *arguments):
    folders = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    return subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.long
def test_a_broken_adapter_fails_with_advice(tmp_path, fault):
    method, advice = BROKEN[fault]
    install(tmp_path, method)
    result = module(
        tmp_path,
        "bnn_conformance",
        "--backend",
        "own",
        "--tb=line",
        "-k",
        QUICK,
    )
    assert result.returncode == 1
    assert advice in result.stdout


def test_an_outside_package_runs_the_suite_from_its_own_pytest(tmp_path):
    install(tmp_path, "pass")
    (tmp_path / "test_own.py").write_text(
        "import bnn_conformance\nclass TestOwn(bnn_conformance.Suite):\n backend = 'own'"
    )
    result = module(tmp_path, "pytest", "-q", "-k", QUICK)
    assert result.returncode == 0, result.stdout
    assert " passed" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nope"], "no backend 'nope'"),
        (["numpy", "--device", "cuda"], "no device 'cuda'"),
        (["numpy", "-k", "nothing"], "NO_TESTS"),
    ],
)
def test_what_was_asked_for_and_did_not_run_is_a_failure(tmp_path, arguments, words):
    result = module(tmp_path, "bnn_conformance", "--backend", *arguments)
    assert result.returncode == 1
    assert words in result.stderr


def test_mutants_are_caught_missed_or_not_counted(tmp_path):
    """A part of the suite that has no large matrix must be seen to miss what needs one."""
    shutil.copy(Path(__file__).parents[1] / "mutants.py", tmp_path)
    (tmp_path / "part.py").write_text(
        "import mutants\nprint(mutants.run(mutants.tables(['gram']), '-k', 'test_values and gram'))"
    )
    printed = module(tmp_path, "part").stdout
    row = re.search(r"^gram +(.*)", printed, re.M)[1].split()
    verdicts = dict(zip(list(KINDS)[:-1], row, strict=True))  # gram has no tails
    assert [verdicts[kind] for kind in ("bias", "over\n64", "stacked")] == ["caught", "MISSED", "-"]
    assert f"{row.count('caught')} of {len(row) - row.count('-')} mutants" in printed
    assert printed.split()[-1] == "False"


def test_the_report(tmp_path):
    name = "<script>alert(1)</script>"
    install(tmp_path, "def erfc(self, x): return x * numpy.nan", name, ("autodiff", "float64"))
    backends = ["--backend", name, "--backend", "strict", "--backend", "nope"]
    result = module(tmp_path, "bnn_conformance", *backends, "--report", "out.html", "-k", "erfc")
    own, strict, missing = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (result.returncode, own["ok"], strict["ok"], missing["ok"]) == (1, False, True, False)
    assert own["worst"][0]["error"] is None
    assert "the backend lacks float64" in own["not_run"]
    assert "device1" in strict["device"]
    assert strict["versions"]
    assert all(
        0 < row["error"] < row["tolerance"] and "for input" in row["input"]
        for row in strict["worst"]
    )
    assert "worst error" in result.stdout
    page = (tmp_path / "out.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "http" not in page
