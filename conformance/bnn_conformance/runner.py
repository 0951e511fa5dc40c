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
    """One backend's results. It is also the pytest plugin that collects them.

    Parameters
    ----------
    backend, device
        What was checked.
    versions
        The versions of the distributions that provide its arrays.
    lacks
        What its adapter says that it lacks.
    problem
        Why the suite could not start or finish, if it could not.
    passed
        The number of checks that passed.
    failures
        The name and the message of each check that failed.
    not_run
        For each reason to skip a check, the number of checks that were skipped.
    worst
        The largest error for each function and dtype, with its tolerance and its input.
    """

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
        """Whether the suite finished, ran at least one check, and found no failure."""
        return bool(self.passed) and not self.problem and not self.failures

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Count one phase of one check. pytest calls this.

        Parameters
        ----------
        report
            pytest's account of the phase.
        """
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
            self._keep_worst({**properties["error"], "dtype": properties["dtype"]})

    def _keep_worst(self, new: dict[str, Any]) -> None:
        """Keep the largest error for each function and dtype, preferring one that fails."""
        new["error"] = new["error"] if math.isfinite(new["error"]) else None  # JSON has no infinity
        for index, old in enumerate(self.worst):
            if (old["function"], old["dtype"]) == (new["function"], new["dtype"]):
                self.worst[index] = max(
                    old, new, key=lambda row: (not is_within_tolerance(row), row["error"] or 0)
                )
                return
        self.worst.append(new)


def is_within_tolerance(row: dict[str, Any]) -> bool:
    """Judge one measured error.

    Parameters
    ----------
    row
        A measurement with the keys ``"error"`` and ``"tolerance"``.

    Returns
    -------
    Whether the error is finite and within its tolerance.
    """
    return row["error"] is not None and bool(row["error"] <= row["tolerance"])


def run(backend: str, device: str | None, pytest_arguments: Sequence[str]) -> Run:
    """Run the suite on one backend.

    Parameters
    ----------
    backend
        Its name.
    device
        The name of a device, or None for the backend's default.
    pytest_arguments
        Further arguments for pytest, such as ``["-k", "relu"]``.

    Returns
    -------
    The results. If the backend is not usable, their `problem` gives the reason.
    """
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
