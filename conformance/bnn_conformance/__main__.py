"""The command line: ``python -m bnn_conformance --backend NAME``."""

import argparse
import sys
from pathlib import Path

from bnn_conformance import report
from bnn_conformance.runner import run


def main() -> int:
    """Run the suite on each backend that the command line names.

    Returns
    -------
    The exit status, which is 0 only if every backend passed.
    """
    parser = argparse.ArgumentParser(
        prog="python -m bnn_conformance",
        description="Check that backends give the same answers. "
        "Other arguments are passed to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--backend",
        action="append",
        required=True,
        metavar="NAME[@DEVICE]",
        help="numpy, torch, jax, cupy, strict or a plugin's name (this may be repeated)",
    )
    parser.add_argument("--device", help="the device of each backend that names none, such as cuda")
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="print the worst errors, and write them to FILE.json and FILE.html",
    )
    arguments, rest = parser.parse_known_args()
    if arguments.report and not arguments.report.resolve().parent.is_dir():
        parser.error(f"--report: there is no folder {arguments.report.parent}")

    runs = []
    for label in arguments.backend:
        name, _, device = label.partition("@")
        runs.append(run(name, device or arguments.device, rest))
        runs[-1].backend = label
    if arguments.report or len(runs) > 1:
        print(report.table(runs))
    if arguments.report:
        print("Wrote", *report.write(runs, arguments.report))
    for result in runs:
        print(report.verdict(result), file=sys.stdout if result.ok else sys.stderr)
    return 0 if all(result.ok for result in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
