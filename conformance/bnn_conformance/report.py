"""The results of several backends side by side: for the terminal, as JSON, and as one page."""

import importlib.metadata
import importlib.resources
import json
import math
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from tabulate import tabulate

from bnn_conformance.runner import Run, is_within_tolerance

_DECADES = (-18, 0)


def _rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    rows = [
        {**row, "backend": run.backend, "run": index, "ok": is_within_tolerance(row)}
        for index, run in enumerate(runs)
        for row in run.worst
    ]
    return sorted(rows, key=lambda row: (row["function"].lower(), row["dtype"]))


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.1e}"


def verdict(run: Run) -> str:
    """Say how a backend did.

    Parameters
    ----------
    run
        Its results.

    Returns
    -------
    One line that counts what passed, what failed, and what was not run and why.
    """
    if run.problem and not run.passed:
        return f"{run.backend}: NOT RUN. {run.problem}"
    reasons = "".join(f"; {count} not run: {reason}" for reason, count in run.not_run.items())
    outcome = "passed" if run.ok else f"FAILED {run.problem}".strip()
    counts = f"{run.passed} passed, {len(run.failures)} failed{reasons}"
    return f"{run.backend} on {run.device}: {outcome} ({counts})"


def table(runs: Sequence[Run]) -> str:
    """Lay the errors out for the terminal.

    Parameters
    ----------
    runs
        The results of each backend.

    Returns
    -------
    A table with the worst error for each function, dtype and backend.
    """
    cells = [
        [
            r["function"],
            r["dtype"],
            r["backend"],
            _number(r["error"]),
            _number(r["tolerance"]),
            "" if r["ok"] else "FAIL",
            r["input"],
        ]
        for r in _rows(runs)
    ]
    return str(
        tabulate(
            cells,
            ["function", "dtype", "backend", "worst error", "tolerance", "", "input"],
            disable_numparse=True,
        )
    )


def _position(error: float | None) -> float:
    """Where an error lies on the plots' logarithmic axis, from 0 to 1."""
    low, high = _DECADES
    decade = high if error is None else math.log10(max(error, 10.0**low))
    return (min(decade, high) - low) / (high - low)


def write(runs: Sequence[Run], path: Path) -> list[Path]:
    """Write the results as JSON and as a web page that needs no other file.

    Parameters
    ----------
    runs
        The results of each backend.
    path
        Where to write. The files get the suffixes ``.json`` and ``.html``.

    Returns
    -------
    The paths of the two files.
    """
    names = ("bnncore", "numpy", "scipy", "array-api-compat", "mpmath")
    environment = {"python": platform.python_version(), "platform": platform.platform()}
    environment |= {name: importlib.metadata.version(name) for name in names}
    stem = path.stem if path.suffix in (".json", ".html") else path.name
    data, page = path.with_name(f"{stem}.json"), path.with_name(f"{stem}.html")
    document = {
        "format": 1,
        "environment": environment,
        "runs": [asdict(run) | {"ok": run.ok} for run in runs],
    }
    data.write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")
    source = importlib.resources.files("bnn_conformance").joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        source
    )
    helpers = {"number": _number, "position": _position, "verdict": verdict, "decades": _DECADES}
    page.write_text(
        template.render(runs=runs, rows=_rows(runs), environment=environment, **helpers),
        encoding="utf-8",
    )
    return [data, page]
