"""Results side by side, for the terminal and as one web page."""

import importlib.resources
import math
import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from tabulate import tabulate

from bnn_conformance.difference import Change, number
from bnn_conformance.evidence import kept
from bnn_conformance.results import Report, Run, is_within_tolerance
from bnncore import InvalidValueError

_PAGE_TITLE = b"<title>bnncore conformance"
_DECADES = (-18, 0)


def text(words: object) -> str:
    """Write any character that would steer a terminal, or break a line, as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(words))


def _table(rows: Iterable[Sequence[object]], header: Sequence[str]) -> str:
    return str(tabulate([list(map(text, row)) for row in rows], header, disable_numparse=True))


def _rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {**row, "backend": run.backend, "run": index, "ok": is_within_tolerance(row)}
        for index, run in enumerate(runs)
        for row in run.worst
    ]
    return sorted(rows, key=lambda row: (row["function"].lower(), row["dtype"]))


def verdict(run: Run) -> str:
    """Say how a backend did, in a line that counts what passed, failed, and was not run and why."""
    if run.problem and not run.passed and not run.failures:
        return text(f"{run.backend}: NOT RUN. {run.problem}")
    reasons = "".join(f"; {count} not run: {reason}" for reason, count in run.not_run.items())
    if left := sum(case["outcome"] == "not reached" for case in run.cases):
        reasons += f"; {left} not reached"
    outcome = "passed" if run.ok else f"FAILED {run.problem}".strip()
    counts = f"{run.passed} passed, {len(run.failures)} failed{reasons}"
    return text(f"{run.backend} on {run.device}: {outcome} ({counts})")


def table(runs: Sequence[Run]) -> str:
    """Lay out the worst error for each function, dtype and backend."""
    cells = [
        [
            *(row[key] for key in ("function", "dtype", "backend")),
            *(number(row[key]) for key in ("error", "tolerance")),
            "" if row["ok"] else "FAIL",
            row["input"],
        ]
        for row in _rows(runs)
    ]
    return _table(cells, ["function", "dtype", "backend", "worst error", "tolerance", "", "input"])


def versions_changed(old: Report, new: Report) -> list[tuple[str, str, str]]:
    """The name, and both values, of each version that differs between two reports."""
    before, after = (
        report.environment | {k: v for run in report.runs for k, v in run.versions.items()}
        for report in (old, new)
    )
    return [
        (name, before[name], now) for name, now in after.items() if before.get(name, now) != now
    ]


def summary(changes: Sequence[Change]) -> str:
    """Count the changes of each kind."""
    worse = sum(change.worse for change in changes)
    return f"{worse or 'Nothing'} got worse, and {len(changes) - worse or 'nothing'} got better."


def changes_table(changes: Sequence[Change]) -> str:
    """Lay out what differs between two reports."""
    cells = [["WORSE" if change.worse else "better", *change[1:]] for change in changes]
    return _table(cells, ["", "backend", "what", "old", "new"])


def replay_command(path: Path, run: Run, *checks: str) -> str:
    """The command that runs failures again. Each name in it is quoted for a POSIX shell."""
    words = ["python", "-m", "bnn_conformance", "replay", f"--backend={run.backend}"]
    operands = [str(path), *checks]
    return text(shlex.join([*words, *["--"] * any(x.startswith("-") for x in operands), *operands]))


def _position(error: float | None) -> float:
    """Where an error lies on the plots' logarithmic axis, from 0 to 1."""
    low, high = _DECADES
    decade = high if error is None else math.log10(max(error, 10.0**low))
    return (min(decade, high) - low) / (high - low)


def _values(name: str, run: Run) -> str:
    x = kept(name, run.arrays)
    if x is None:
        return "The report had no room for it. A replay makes it again."
    return np.array2string(x, max_line_width=sys.maxsize if x.ndim > 1 else 70, threshold=64)


def paths(given: Path) -> tuple[Path, Path]:
    """The JSON file and the web page that ``--report FILE`` stands for."""
    stem = given.stem if given.suffix in (".json", ".html") else given.name
    return given.with_name(f"{stem}.json"), given.with_name(f"{stem}.html")


def require_replaceable(path: Path, is_page: bool) -> None:
    """Refuse to write over a file that is not an earlier page, or not an earlier report."""
    if not (path.is_file() and path.stat().st_size):
        return
    content = path.read_bytes()
    if not (_PAGE_TITLE in content[:1000] if is_page else b'"runs"' in content):
        kind = "page" if is_page else "JSON"
        raise InvalidValueError(
            f"{path} exists, and is not a report's {kind}. Choose another name."
        )


def page(
    report: Report, source: Path, old: Report | None = None, changes: Sequence[Change] = ()
) -> str:
    """Make a web page that needs no other file.

    Parameters
    ----------
    report
        The results.
    source
        Their JSON file, which the commands on the page name.
    old, changes
        An earlier report, and what has changed since.

    Returns
    -------
    The page's HTML.
    """
    template = importlib.resources.files("bnn_conformance").joinpath("report.html")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.from_string(template.read_text("utf-8")).render(
        report=report,
        runs=report.runs,
        rows=_rows(report.runs),
        changes=changes if old else None,
        versions=versions_changed(old, report) if old else [],
        command=lambda run, check: replay_command(Path(source.name), run, check),
        decades=_DECADES,
        number=number,
        position=_position,
        summary=summary,
        values=_values,
        verdict=verdict,
        within=is_within_tolerance,
    )


def save(path: Path, content: str) -> None:
    """Replace a file at once, so that a process that is killed leaves a whole one."""
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_text(content, encoding="utf-8", errors="backslashreplace")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write(report: Report, given: Path) -> tuple[Path, Path]:
    """Write the results as JSON and as a web page, and return the paths of the two."""
    data, html = paths(given)
    save(data, report.as_json())
    save(html, page(report, data))
    return data, html
