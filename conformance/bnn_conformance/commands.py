"""What each command does. Each returns its exit status."""

import contextlib
import json
import pkgutil
import runpy
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bnn_conformance import report
from bnn_conformance.comparison.interface import compare
from bnn_conformance.difference import changes
from bnn_conformance.evidence import Evidence, distance, fingerprint, kept
from bnn_conformance.libraries import is_plugin
from bnn_conformance.results import Failure, Report, Run
from bnn_conformance.runner import Runner
from bnncore import InvalidValueError

_CHECKPOINT_SECONDS = 5


def _conclude(runs: Sequence[Run]) -> int:
    for run in runs:
        print(report.verdict(run), file=sys.stdout if run.ok else sys.stderr)
    return 0 if all(run.ok for run in runs) else 1


def check(arguments: Namespace, rest: Sequence[str]) -> int:
    """Run the suite on each backend. The report is written as it grows, and however it ends."""
    results = Report([Run(label, problem="It was not started.") for label in arguments.backend])
    for path in report.paths(arguments.report) if arguments.report else ():
        report.require_replaceable(path, path.suffix == ".html")
    due = 0.0

    def checkpoint() -> None:
        nonlocal due
        if arguments.report and (start := time.monotonic()) >= due:
            report.write(results, arguments.report)
            due = start + max(_CHECKPOINT_SECONDS, 20 * (time.monotonic() - start))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a scheduler's time limit sends
    try:
        with contextlib.suppress(KeyboardInterrupt):
            for run in results.runs:
                run.problem, due = "It did not finish.", 0.0  # the backend may crash the process
                checkpoint()
                Runner(run, checkpoint, runs=len(results.runs)).start(arguments.device, rest)
    finally:
        written = report.write(results, arguments.report) if arguments.report else ()
    if written or len(results.runs) > 1:
        print(report.table(results.runs))
    if written:
        print("Wrote", *map(report.text, written))
        for run in results.runs:
            if run.failures:
                print("To run the failures again:", report.replay_command(written[0], run))
    return _conclude(results.runs)


def show(arguments: Namespace) -> int:
    """Print a report, and make its page again."""
    if arguments.page:
        report.require_replaceable(arguments.page, is_page=True)
    results = Report.read(arguments.file)
    print(report.table(results.runs))
    for run in results.runs:
        for failure in run.failures:
            print(report.replay_command(arguments.file, run, failure["check"]))
    if arguments.page:
        report.save(arguments.page, report.page(results, arguments.file))
    _conclude(results.runs)
    return 0


def diff(arguments: Namespace) -> int:
    """Print what changed between two reports, and fail if anything got worse."""
    if not arguments.factor >= 1:
        raise InvalidValueError(f"--factor must be at least 1, not {arguments.factor}.")
    if arguments.page:
        report.require_replaceable(arguments.page, is_page=True)
    old, new = Report.read(arguments.old), Report.read(arguments.new)
    if not any(run.passed or run.failures for run in old.runs):
        raise InvalidValueError(f"No check ran in {arguments.old}, so there is nothing to compare.")
    found = changes(old, new, arguments.factor)
    for name, before, after in report.versions_changed(old, new):
        print(report.text(f"{name} was {before}, and is {after}."))
    if found:
        print(report.changes_table(found))
    print(report.summary(found))
    if arguments.page:
        report.save(arguments.page, report.page(new, arguments.new, old, found))
    return int(any(change.worse for change in found))


def _likeness(failure: Failure, source: Run, evidence: Evidence) -> str:
    """Say how a replay's arrays compare with the recorded ones."""
    if "inputs" not in failure:
        return "The report has no arrays, so the inputs were made again."
    words = []
    for side, names, found in (
        ("inputs", failure["inputs"], evidence.inputs),
        ("outputs", failure["outputs"], evidence.outputs),
    ):
        differing = [
            (name, x) for name, x in zip(names, found, strict=False) if fingerprint(x) != name
        ]
        olds = [(kept(name, source.arrays), x) for name, x in differing]
        gaps = [distance(x, old) for old, x in olds if old is not None]
        if differing:
            size = f" by up to {max(gaps):.1e} of their largest entry" if gaps else ""
            words.append(f"The {side} differ from the recorded ones{size}.")
        elif names and found:
            words.append(f"The {side} are the recorded ones, bit for bit.")
    return " ".join(words) or "It has no arrays to compare."


def replay(arguments: Namespace) -> int:
    """Run a report's failures again on their recorded inputs, and fail if any still does."""
    runs = Report.read(arguments.file).runs
    runs = [run for run in runs if run.backend == arguments.backend] or runs
    failed = {failure["check"] for run in runs for failure in run.failures}
    if unknown := set(arguments.checks) - failed:
        raise InvalidValueError(f"No failure in {arguments.file} is named {min(unknown)!r}.")
    if not failed:
        raise InvalidValueError(f"{arguments.file} has no failure to run again.")
    done = []
    for source in runs:
        own = {x["check"]: x for x in source.failures if x["check"] in (arguments.checks or failed)}
        if not own:
            continue
        if not arguments.backend and not is_plugin(source.backend.partition("@")[0]):
            raise InvalidValueError(
                f"{source.backend!r} is no plugin here, and a report may not import a module. "
                f"To allow it, run: {report.replay_command(arguments.file, source)}"
            )
        evidence = {
            name: Evidence([kept(x, source.arrays) for x in failure.get("inputs", [])])
            for name, failure in own.items()
        }
        runner = Runner(Run(arguments.backend or source.backend), evidence=evidence)
        same = runner.run.backend == source.backend
        runner.start(arguments.device or (source.asked_device if same else None), [])
        print(report.text(f"The failures were recorded by {source.backend} on {source.device}."))
        outcomes = {case["check"]: case["outcome"] for case in runner.run.cases}
        for name, failure in own.items():
            if name in outcomes:
                likeness = _likeness(failure, source, evidence[name])
                print(report.text(f"{name}: {outcomes[name]}. {likeness}"))
        if not runner.run.problem and (absent := own.keys() - outcomes):
            runner.run.problem = f"This version of the suite has no check {min(absent)}."
        done.append(runner.run)
    return _conclude(done) or int(any(run.not_run for run in done))


def _argument(word: str) -> object:
    """Read one argument of a function: a sweep, a ``.npy`` file, or JSON."""
    kind, *limits = word.split(":")
    try:
        if kind in ("linspace", "geomspace"):
            start, stop, count = limits
            return getattr(np, kind)(float(start), float(stop), int(count))
        return np.load(word, allow_pickle=False) if word.endswith(".npy") else json.loads(word)
    except (ValueError, EOFError) as error:
        raise InvalidValueError(
            f"The argument {word!r} must be a .npy file, JSON, linspace:START:STOP:COUNT or "
            f"geomspace:START:STOP:COUNT ({error})."
        ) from error


def compare_function(arguments: Namespace) -> int:
    """Compare a function with itself in 50 digits, and fail unless every error is in tolerance."""
    file, _, name = arguments.function.rpartition(":")
    try:
        if file.endswith(".py"):
            sys.path.insert(0, str(Path(file).parent))  # as when Python runs that file
            function = runpy.run_path(file)[name]
        else:
            function = pkgutil.resolve_name(arguments.function)
    except (ImportError, AttributeError, KeyError, ValueError) as error:
        raise InvalidValueError(
            f"{arguments.function!r} must be MODULE:FUNCTION or FILE.py:FUNCTION "
            f"({type(error).__name__}: {error})."
        ) from error
    found = compare(
        function,
        *map(_argument, arguments.arguments),
        backends=arguments.backend,
        dtypes=arguments.dtype,
        tolerance=arguments.tolerance,
        elementwise=arguments.elementwise,
        digits=arguments.digits,
    )
    print(*map(report.text, str(found).split("\n")), sep="\n")
    return int(not found.ok)
