"""Conformance on CuPy and torch CUDA, then the benchmarks at GPU sizes. Needs no nox or network."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the report")
    parser.add_argument(
        "--backends", nargs="+", default=["cupy@cuda:0", "torch@cuda"], metavar="NAME[@DEVICE]"
    )
    parser.add_argument("--scale", default="4", help="multiplies the benchmark's sizes")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    backends = [f"--backend={label}" for label in arguments.backends]
    commands = {
        "conformance.txt": [
            "-m",
            "bnn_conformance",
            *backends,
            "--report",
            arguments.out / "conformance",
        ],
        **{
            f"benchmark-{label.partition('@')[0]}.txt": [
                Path(__file__).with_name("dense.py"),
                label,
                "--scale",
                arguments.scale,
            ]
            for label in arguments.backends
        },
    }
    environment = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    failed = False
    for name, command in commands.items():
        own = os.environ if name == "conformance.txt" else environment
        with (arguments.out / name).open("w") as log:
            failed |= bool(
                subprocess.run(
                    [sys.executable, *command], stdout=log, stderr=log, env=own
                ).returncode
            )
        print(*(arguments.out / name).read_text().splitlines()[-8:], sep="\n", flush=True)
    sys.exit(failed)
