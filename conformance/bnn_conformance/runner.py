"""Running the suite on one backend, and keeping what it measured."""

import importlib.metadata
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from bnn_conformance import selected
from bnn_conformance.target import open_backend
from bnncore import BackendError


@dataclass
class Run:
    """One backend's results. It is the pytest plugin that collects them, too."""

    backend: str
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    lacks: list[str] = field(default_factory=list)
    problem: str = ""
    passed: int = 0
    failures: list[dict[str, str]] = field(default_factory=list)
    not_run: dict[str, int] = field(default_factory=dict)
    worst: list[dict[str, Any]] = field(default_factory=list)

    __hash__ = object.__hash__  # pytest keeps its plugins in a set

    @property
    def ok(self) -> bool:
        return bool(self.passed) and not self.problem and not self.failures

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self.not_run = dict(
                Counter(self.not_run) + Counter([report.longrepr[2].removeprefix("Skipped: ")])
            )
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else report.longreprtext
            self.failures.append({"check": report.nodeid.rpartition("::")[2], "message": message})
        elif report.when == "call":
            self.passed += 1
        properties: dict[str, Any] = dict(report.user_properties)
        if report.when == "call" and "error" in properties:
            self._keep({**properties["error"], "dtype": properties["dtype"]})

    def _keep(self, new: dict[str, Any]) -> None:
        """Keep, for each function and dtype, the largest error; a failing one comes first."""
        new["error"] = new["error"] if math.isfinite(new["error"]) else None  # JSON has no infinity
        for index, old in enumerate(self.worst):
            if (old["function"], old["dtype"]) == (new["function"], new["dtype"]):
                self.worst[index] = max(
                    old, new, key=lambda row: (not within(row), row["error"] or 0)
                )
                return
        self.worst.append(new)


def within(row: dict[str, Any]) -> bool:
    """Whether an error is finite and within its tolerance."""
    return row["error"] is not None and bool(row["error"] <= row["tolerance"])


def run(backend: str, device: str | None, pytest_arguments: Sequence[str]) -> Run:
    """Run all checks. A backend that is not usable gives a run with the reason as its `problem`."""
    result = Run(backend, device or "")
    try:
        opened = open_backend(backend, device)
    except BackendError as error:
        result.problem = str(error)
        return result
    result.device, result.lacks = str(opened.device or "the default device"), list(opened.lacks)
    names = importlib.metadata.packages_distributions().get(opened.package, [])
    result.versions = {name: importlib.metadata.version(name) for name in names}
    selected.TestConformance.backend, selected.TestConformance.device = backend, device
    here = str(Path(selected.__file__).parent)
    isolated = ["-c", os.devnull, "--rootdir", here, "--noconftest", "-p", "no:cacheprovider"]
    code = pytest.main(
        [selected.__file__, *isolated, "-q", "--tb=short", *pytest_arguments], plugins=[result]
    )
    if code and not result.failures:
        result.problem = f"pytest stopped with {pytest.ExitCode(code).name}."
    return result
