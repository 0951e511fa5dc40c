"""``python run.py demo``, ``python run.py test``, or any other nox session. Needs only Python."""

import os
import subprocess
import sys
import venv
from pathlib import Path

root = Path(__file__).parent.resolve()
tools = root / ".nox" / "nox"
python = tools / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
if len(sys.argv) < 2:
    sys.exit(__doc__)
if not python.exists():
    venv.create(tools, with_pip=True)
subprocess.run([python, "-m", "pip", "install", "--quiet", "nox>=2026.10", "filelock"], check=True)

name, *rest = sys.argv[1:]
environment, selection = dict(os.environ), ["--session", name]
if name == "test":
    selection = ["--tags", "check", "--allow-parallel", "--parallel", "auto"]
    environment["BNNCORE_ALL_CHECKS"] = "1"  # without a GPU, its sessions then skip
    environment["OMP_NUM_THREADS"] = "1"  # the sessions already fill the cores
    # Packages are installed without bytecode, which each new process would otherwise make again.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment["PYTHONPYCACHEPREFIX"] = str(root / ".nox" / "bytecode")
    # Most of JAX's time here goes to compiling single small operations.
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
sys.exit(
    subprocess.run([python, "-m", "nox", *selection, *rest], cwd=root, env=environment).returncode
)
