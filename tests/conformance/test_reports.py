"""Reports are kept, replayed and compared, and any library is tested by its module's name."""

import base64
import copy
import io
import json
import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from test_conformance_suite import install, module

from bnn_conformance import evidence
from bnn_conformance.__main__ import main
from bnn_conformance.difference import changes
from bnn_conformance.results import Report, Run
from bnn_conformance.runner import Runner

OLD = Path(__file__).parents[1] / "saved/reports/format-1.json"
NAME = "<i>o'w $(n)"
ERFC = ["-k", "test_values and erfc and float64"]
LOST_TAIL = "def erfc(self, x): return 1 - scipy.special.erf(x)"


def suite(folder, *arguments):
    return module(folder, "bnn_conformance", *arguments)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process, and give its status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
        return main(), "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A faulty plugin, and the report of a run on it and on array-api-strict."""
    folder = tmp_path_factory.mktemp("reports")
    install(folder, LOST_TAIL, NAME)
    backends = ["--backend", NAME, "--backend", "array_api_strict"]
    result = suite(folder, *backends, "--report", "a b", *ERFC)
    assert result.returncode == 1
    (folder / "printed").write_text(result.stdout + result.stderr)
    return folder


def test_a_report_holds_every_check_and_the_arrays_of_failures(folder):
    own, strict = json.loads((folder / "a b.json").read_text())["runs"]
    assert [x["check"] for x in own["cases"]] == [x["check"] for x in strict["cases"]]
    assert {x["outcome"] for x in own["cases"]} == {"passed", "failed"}
    assert all(x["outcome"] == "passed" and x["figures"] for x in strict["cases"])
    assert own["failures"] and not strict["arrays"]
    for failure in own["failures"]:
        x, y = (
            np.load(io.BytesIO(base64.b64decode(own["arrays"][failure[side][0]])))
            for side in ("inputs", "outputs")
        )
        assert (y == 1 - scipy.special.erf(x)).all()


def test_names_stay_text(folder, tmp_path, command):
    page = (folder / "a b.html").read_text()
    assert "<i>" not in page and "&lt;i&gt;" in page and "replay" in page
    report = Report.read(folder / "a b.json")
    report.runs[0].backend = report.runs[0].failures[0]["check"] = "-\x1b[2J\n"
    (tmp_path / "r").write_text(report.as_json())
    printed = command("show", tmp_path / "r")[1]
    assert "\x1b" not in printed and " '-\\x1b[2J\\n'" in printed and " -- " in printed


def test_the_printed_command_replays_the_failures(folder):
    line = (folder / "printed").read_text().partition("again: ")[2].splitlines()[0]
    words = shlex.split(line)
    assert words[-2:] == [f"--backend={NAME}", "a b.json"]
    result = module(folder, *words[2:])
    assert result.returncode == 1
    assert "failed. The inputs are the recorded ones, bit for bit. The outputs are" in result.stdout


def test_a_replay_elsewhere_gives_the_backend_the_recorded_inputs(folder, tmp_path, command):
    """The first machine's inputs differ in their last bit, and the fault is not on this one."""
    report = Report.read(folder / "a b.json")
    run = report.runs[0]
    failure = run.failures[0]
    moved = np.nextafter(evidence.kept(failure["inputs"][0], run.arrays), 0)
    failure["inputs"] = [evidence.keep(moved, run.arrays)]
    (tmp_path / "r.json").write_text(report.as_json())
    status, printed = command("replay", tmp_path / "r", "--backend", "numpy", failure["check"])
    assert status == 0 and "(1 passed" in printed
    assert "passed. The inputs are the recorded ones, bit for bit. The outputs differ" in printed


def test_a_replay_never_moves_to_another_device_by_itself(folder, tmp_path, command):
    report = Report.read(folder / "a b.json")
    report.runs[0].backend, report.runs[0].asked_device = "numpy", "cuda"
    (tmp_path / "r.json").write_text(report.as_json())
    status, printed = command("replay", tmp_path / "r.json")
    assert (status, "NOT RUN. numpy has no device 'cuda'" in printed) == (1, True)


def test_only_rounding_is_replaced_and_a_slice_reads_back_as_it_was_made():
    made = np.linspace(1, 2, 6).reshape(2, 3)
    seen = evidence.Evidence([np.nextafter(made, 0), 2 * made])
    given = seen.made(made)
    assert (given < made).all() and (seen.made(made) == made).all()
    assert (seen.read(given.T[1:]) == made.T[1:]).all()
    assert (seen.read(given + 1) == given + 1).all()


def test_large_arrays_are_kept_while_there_is_room():
    store = {}
    names = [evidence.keep(np.full(500_000, value), store) for value in (1.0, 2.0)]
    small = evidence.keep(np.asfortranarray(np.arange(6.0).reshape(2, 3)), store)
    assert evidence.kept(names[0], store).sum() == 5e5 and evidence.kept(names[1], store) is None
    assert evidence.kept(small, store).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("runs", [1, 3])
def test_no_number_of_arrays_outgrows_the_room(runs):
    stores = [{} for _ in range(runs)]
    for store in stores:
        for value in range(200):
            evidence.keep(np.full(8000, float(value)), store, runs)
    assert 7.5 < sum(len(text) for store in stores for text in store.values()) / 2**20 < 8.1


def test_a_report_cannot_hold_a_pickle_or_import_a_module(folder, tmp_path, command):
    report, file = Report.read(folder / "a b.json"), io.BytesIO()
    np.save(file, np.array([{}]), allow_pickle=True)
    run = report.runs[0]
    run.backend, run.arrays = (
        "this",
        dict.fromkeys(run.arrays, base64.b64encode(file.getvalue()).decode()),
    )
    (tmp_path / "r.json").write_text(report.as_json())
    status, printed = command("replay", tmp_path / "r.json")
    assert (status, "--backend=this" in printed, "this" in sys.modules) == (2, True, False)
    status, printed = command("replay", tmp_path / "r.json", "--backend", "numpy")
    assert (status, "is damaged" in printed) == (2, True)


def test_the_first_format_opens(folder, tmp_path, command):
    status, printed = command("show", OLD, "--page", tmp_path / "old.html")
    assert status == 0 and "own on cpu: FAILED (1 passed, 5 failed" in printed
    assert "off by inf" in (tmp_path / "old.html").read_text()
    assert command("diff", OLD, OLD) == (0, "Nothing got worse, and nothing got better.\n")
    old, new = Report.read(OLD), Report.read(folder / "a b.json")
    old.runs, new.runs = old.runs[1:2], new.runs[:1]
    worse = {x.subject for x in changes(old, new, 10) if x.worse}
    assert {new.runs[0].failures[0]["check"], "primitive erfc: error in float64"} <= worse
    status, printed = command("replay", OLD, "--backend", "numpy")
    assert (status, "(5 passed" in printed) == (0, True), printed


def test_diff_fails_only_in_the_direction_that_got_worse(folder, tmp_path, command):
    for name, run in zip(("bad", "good"), Report.read(folder / "a b.json").runs, strict=True):
        (tmp_path / name).write_text(Report([run]).as_json())
    status, printed = command("diff", tmp_path / "good", tmp_path / "bad", "--page", tmp_path / "p")
    assert status == 1 and "WORSE" in printed
    page = (tmp_path / "p").read_text()
    assert "<td>failed (1.0e+00)</td>" in page and "Inputs" in page and "<i>" not in page
    status, printed = command("diff", tmp_path / "bad", tmp_path / "good")
    assert status == 0 and "Nothing got worse" in printed and "better" in printed


def grow(times):
    return lambda run: run.cases[0]["figures"][0].update(error=1e-15 * times, tolerance=1)


@pytest.mark.parametrize(
    ("change", "worse"),
    [
        (grow(3), []),
        (grow(30), ["3.0e-14"]),
        (lambda run: run.cases[0]["figures"][0].update(error=None), ["not finite"]),
        (lambda run: run.cases[0].update(outcome="not run"), ["not run"]),
        (lambda run: run.cases.pop(), ["absent"]),
        (lambda run: run.cases.append(run.cases[0] | {"check": "new"}), []),
        (
            lambda run: run.cases.append(run.cases[0] | {"check": "new", "outcome": "failed"}),
            ["failed"],
        ),
        (lambda run: vars(run).update(problem="no GPU", cases=[], passed=0), ["no GPU"]),
        (lambda run: vars(run).update(backend="other"), ["absent"]),
    ],
)
def test_what_counts_as_worse(folder, change, worse):
    old = Report.read(folder / "a b.json")
    grow(1)(old.runs[1])
    new = copy.deepcopy(old)
    change(new.runs[1])
    assert [x.new.partition(" (")[0] for x in changes(old, new, 10) if x.worse] == worse


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("<!doctype html>", "cannot be read"),
        ("[]", "cannot be read"),
        ('{"format": 2}', "no 'runs'"),
        ('{"format": 3}', "newer bnncore"),
        (OLD.read_text().replace('"error": 1.0', '"error": "1"'), "cannot be read"),
    ],
    ids=["page", "list", "empty", "newer", "damaged"],
)
def test_a_file_that_is_no_report_is_refused(tmp_path, command, content, words):
    (tmp_path / "file").write_text(content)
    status, printed = command("diff", OLD, tmp_path / "file")
    assert (status, words in printed) == (2, True)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.long
def test_a_run_that_is_stopped_leaves_its_report(tmp_path, name):
    stop = f"__import__('signal').raise_signal({getattr(signal, name).value})"
    install(tmp_path, f"def erfc(self, x): return {stop} if x[0] > 1 else super().erfc(x)")
    backends = ["--backend=strict", "--backend=own", "--backend=numpy"]
    assert suite(tmp_path, *backends, "--report", "r", *ERFC).returncode
    first, stopped, last = Report.read(tmp_path / "r.json").runs
    assert first.ok and stopped.problem and last.problem == "It was not started."
    assert stopped.problem != last.problem and stopped.problem in (tmp_path / "r.html").read_text()
    if name == "SIGTERM":
        assert [x["outcome"] for x in stopped.cases[:2]] == ["passed", "not reached"]


def test_several_figures_of_one_check_are_all_kept():
    runner, figure = Runner(Run("x")), {"function": "f", "tolerance": 1, "input": ""}
    runner.pytest_collection_modifyitems([type("Item", (), {"name": "a", "nodeid": "a"})])
    properties = [
        ("dtype", "float32"),
        ("error", figure | {"error": np.float32(0.5)}),
        ("error", figure | {"error": 0.25}),
        ("error", figure | {"error": np.nan, "dtype": "float16"}),
    ]
    runner.pytest_runtest_logreport(
        pytest.TestReport("a", ("", 0, ""), {}, "passed", None, "call", user_properties=properties)
    )
    saved = json.loads(Report([runner.run]).as_json())["runs"][0]
    assert [x["error"] for x in saved["cases"][0]["figures"]] == [0.5, 0.25, None]
    assert [(x["dtype"], x["error"]) for x in saved["worst"]] == [
        ("float32", 0.5),
        ("float16", None),
    ]


LIBRARY = """
import sys, numpy
from numpy import *
class Array(numpy.ndarray):
    def __array_namespace__(self, api_version=None): return sys.modules[__name__]
def __getattr__(name): return getattr(numpy, name)
def asarray(*args, **kwargs): return numpy.asarray(*args, **kwargs).view(Array)
def from_dlpack(x): return asarray(x)
def where(*args): return asarray(numpy.where(*args))
def exp(x): return numpy.exp(x) * 1.001
"""
USE = """
import bnn_conformance
def f(x): return 2 * x.__array_namespace__().exp(x)
report = bnn_conformance.compare(f, [1.0, 2.0], backends=["mine", "dask.array"])
print(*(f"{e:.3f}" for e in report.errors.values()), report.blame("mine", "float64").cause)
"""


def test_a_library_is_tested_by_its_modules_name(tmp_path):
    pytest.importorskip("dask.array")
    (tmp_path / "mine.py").write_text(LIBRARY)
    (tmp_path / "thin.py").write_text("from numpy import *")
    (tmp_path / "use.py").write_text(USE)
    result = suite(tmp_path, "--backend=mine", "--backend=thin", *ERFC)
    assert "mine on cpu: FAILED" in result.stderr and "erfc is off by 0.00" in result.stdout
    assert "thin: NOT RUN. The module 'thin' makes arrays of numpy" in result.stderr
    assert module(tmp_path, "use").stdout == "0.001 0.001 0.000 0.000 kernel\n"


@pytest.mark.parametrize("name", ["show", "diff", "suite", "suite's page"])
def test_no_command_writes_over_a_file_of_another_kind(name, command, tmp_path):
    (kept := tmp_path / ("notes.html" if name == "suite's page" else "notes.json")).write_bytes(
        before := b'{"colour": 1}' if "suite" in name else OLD.read_bytes()
    )
    arguments = {"show": ["show", kept, "--page"], "diff": ["diff", kept, OLD, "--page"]}
    status, printed = command(*arguments.get(name, ["--backend=numpy", *ERFC, "--report"]), kept)
    assert status == 2 and "Choose another name" in printed
    assert kept.read_bytes() == before and len(list(tmp_path.iterdir())) == 1


def test_a_baseline_without_checks_shows_nothing(command, tmp_path):
    for _ in range(2):  # a report may replace a report
        assert command("--backend=nunpy", "--report", tmp_path / "base")[0] == 1
    status, printed = command("diff", tmp_path / "base", OLD)
    assert status == 2 and "No check ran" in printed
