"""Running the suite on one backend, and keeping what it measured."""

import importlib.metadata
import math
import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from bnn_conformance import selected
from bnn_conformance.evidence import Evidence, keep
from bnn_conformance.results import Check, Failure, Figure, Run, worst_of
from bnn_conformance.target import EVIDENCE, open_backend
from bnncore import BackendError


def _figure(given: dict[str, Any], dtype: str) -> Figure:
    """A check's measurement in plain numbers. JSON has no infinity."""
    return Figure(
        function=given["function"],
        dtype=given.get("dtype", dtype),
        error=float(given["error"]) if math.isfinite(given["error"]) else None,
        tolerance=float(given["tolerance"]),
        input=given["input"],
    )


@dataclass(eq=False)
class Runner:
    """The pytest plugin that fills a `Run` in, check by check.

    Parameters
    ----------
    run
        Where the results go.
    after_check
        What to call once each check has ended.
    evidence
        For a replay, the recorded inputs of each check by its name. Only those checks run.
    runs
        The number of runs in the report, which share its room for arrays.
    """

    run: Run
    after_check: Callable[[], object] = lambda: None
    evidence: dict[str, Evidence] = field(default_factory=dict)
    runs: int = 1
    _cases: dict[str, Check] = field(default_factory=dict)
    _interrupted: bool = False

    def start(self, device: str | None, pytest_arguments: Sequence[str]) -> None:
        """Run the suite. If the backend is not usable, the run's `problem` gives the reason.

        Parameters
        ----------
        device
            The device, unless the run's backend is ``NAME@DEVICE``. None is the backend's default.
        pytest_arguments
            Further arguments for pytest, such as ``["-k", "relu"]``.
        """
        run = self.run
        name, _, own = run.backend.partition("@")
        device = own or device
        run.device, run.asked_device = device or "", device
        try:
            opened = open_backend(name, device)
        except BackendError as error:
            run.problem = str(error)
            return
        has_name = opened.device and " at 0x" not in str(opened.device)
        run.device = str(opened.device) if has_name else "the default device"
        run.lacks = list(opened.lacks)
        names = importlib.metadata.packages_distributions().get(opened.package, [])
        run.versions = {name: importlib.metadata.version(name) for name in names}
        selected.TestConformance.backend, selected.TestConformance.device = name, device
        here = str(Path(selected.__file__).parent)
        isolated = ["-c", os.devnull, "--rootdir", here, "--noconftest", "-p", "no:cacheprovider"]
        code = pytest.main(
            [selected.__file__, *isolated, "-q", "--tb=short", *pytest_arguments], plugins=[self]
        )
        ended = not code or (code == pytest.ExitCode.TESTS_FAILED and run.failures)
        run.problem = "" if ended else f"pytest stopped with {pytest.ExitCode(code).name}."
        if self._interrupted:
            raise KeyboardInterrupt

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if not self.evidence or item.name in self.evidence]
        # All else rests on the primitives, so a run that is cut short should have reached them.
        items.sort(key=lambda item: "-primitive " not in item.name)
        for item in items:
            self._cases[item.nodeid] = Check(
                check=item.name, outcome="not reached", reason="", figures=[]
            )
        self.run.cases = list(self._cases.values())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        evidence = self.evidence.get(item.name, Evidence())
        token = EVIDENCE.set(evidence)
        try:
            return (yield)
        finally:
            EVIDENCE.reset(token)
            self.after_check()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        run, case, evidence = self.run, self._cases[report.nodeid], EVIDENCE.get() or Evidence()
        if report.skipped and isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            case["outcome"], case["reason"] = "not run", reason
            run.not_run[reason] = run.not_run.get(reason, 0) + 1
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            case["outcome"] = "failed"
            run.failures.append(
                Failure(
                    check=case["check"],
                    message=crash.message if crash else report.longreprtext,
                    inputs=[keep(x, run.arrays, self.runs) for x in evidence.inputs],
                    outputs=[keep(x, run.arrays, self.runs) for x in evidence.outputs],
                )
            )
        elif report.when == "call":
            case["outcome"] = "passed"
            run.passed += 1
        if report.when == "call":
            dtype = ""
            given: Any
            for name, given in report.user_properties:
                if name == "dtype":
                    dtype = given
                elif name == "error":
                    case["figures"].append(_figure(given, dtype))
            run.worst = list(worst_of([*run.worst, *case["figures"]]).values())
