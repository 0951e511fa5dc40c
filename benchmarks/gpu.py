"""Conformance and whole jobs on CuPy and torch CUDA, then benchmarks, within a time budget.

It needs no nox and no network. The folder gets summary.txt, and a log and a report per backend.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bnn_conformance.report import verdict
from bnn_conformance.results import Report

ROOT = Path(__file__).resolve().parent.parent
TESTS = "tests/adapters/torch/test_gpu_emulations.py", "tests/adapters/test_gpu.py"
LOG_BYTES = 2**23


def run(arguments, log, deadline, grace):
    """Run Python until `deadline`, and say how it went. It gets `grace` seconds to tidy up."""
    start = time.monotonic()
    if deadline - grace <= start:
        return "NOT RUN, for lack of time"
    with log.open("a") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments], stdout=file, stderr=file, start_new_session=True
        )
    try:
        outcome = "FAILED" if process.wait(deadline - grace - start) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "STOPPED, for lack of time"
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with a hung kernel, or a benchmark's workers
    if log.stat().st_size > LOG_BYTES:
        log.write_bytes(b"[The start is cut off.]\n" + log.read_bytes()[-LOG_BYTES:])
    return f"{outcome} ({time.monotonic() - start:.0f} s)"


def main(out, backends, seconds, scale):
    start, outcomes = time.monotonic(), []
    grace = min(20, seconds / 4)
    stems = {label: out / re.sub(r"\W+", "-", label) for label in [*backends, "jobs"]}
    os.environ["BNNCORE_NEEDS_GPU"] = "1"  # so that no test passes by skipping
    out.mkdir(parents=True, exist_ok=True)
    (out / "summary.txt").write_text("")
    for stem in stems.values():  # an earlier run's report must not pass for this one's
        for suffix in (".txt", ".json", ".html"):
            stem.with_suffix(suffix).unlink(missing_ok=True)

    def say(line):
        print(line, flush=True)
        with (out / "summary.txt").open("a") as summary:
            print(line, file=summary)

    def stage(what, label, arguments, deadline, grace=0):
        outcomes.append(
            outcome := run(arguments, stems[label].with_suffix(".txt"), deadline, grace)
        )
        say(f"{label}, {what}: {outcome}")

    def checks(label):
        arguments = ["-m", "bnn_conformance", f"--backend={label}", f"--report={stems[label]}"]
        stage("conformance", label, arguments, start + 0.75 * seconds, grace)
        if (report := stems[label].with_suffix(".json")).exists():
            say(f"    {verdict(Report.read(report).runs[0])}")

    def jobs():
        absent = [name for name in ("cupy", "jax") if name not in " ".join(backends)]
        chosen = " and not ".join(["(real or test_gpu.py)", *absent])
        tests = ["-m", "pytest", "-q", "--tb=short", "-k", chosen, *(ROOT / own for own in TESTS)]
        stage("against the CPU", "jobs", tests, start + 0.75 * seconds)

    with ThreadPoolExecutor(len(backends) + 1) as pool:
        pending = [pool.submit(jobs)] if "torch@cuda" in " ".join(backends) else []
        for future in pending + [pool.submit(checks, label) for label in backends]:
            future.result()
    # Timings need the device to themselves, and the BLAS kernels that users get.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    for index, label in enumerate(backends):
        now = time.monotonic()
        deadline = now + (start + seconds - now) / (len(backends) - index)
        stage("benchmark", label, [ROOT / "benchmarks/dense.py", label, "--scale", scale], deadline)
    return int(not all(outcome.startswith("passed") for outcome in outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument(
        "--backends", nargs="+", default=["cupy@cuda:0", "torch@cuda"], metavar="NAME[@DEVICE]"
    )
    parser.add_argument("--seconds", type=float, default=450, help="the budget (default: 450)")
    parser.add_argument("--scale", default="4", help="multiplies the benchmark's sizes")
    sys.exit(main(**vars(parser.parse_args())))
