"""Timing, memory and printing for the benchmarks."""

import concurrent.futures
import ctypes
import gc
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import numpy as np

from bnncore.backend import get_backend


def race(*functions, rounds=7):
    """Each function's median seconds. They take turns, after one round to warm up."""
    times = [[] for _ in functions]
    for _ in range(rounds + 1):
        for own, function in zip(times, functions, strict=True):
            own.append(once(function)[0])
    return [statistics.median(own[1:]) for own in times]


def once(function):
    """The seconds of one call, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory():
    """The most bytes that this process has had resident (Linux)."""
    return _resident("VmHWM")


def extra_memory(function):
    """How far one call raises the resident bytes above their level before it (Linux, glibc)."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    function()
    return peak_memory() - before


def isolated(function, *arguments):
    """Call a module's function in a new process, where no other library's threads or heap are."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def open_backend(label):
    """For ``name`` or ``name@device``: the name, a maker of arrays, and a wait for a result."""
    name, _, device = label.partition("@")
    if name == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
    ops = get_backend(name)
    device = ops.find_device(device or None)
    # Reading a result on the host waits for JAX's queue and for a GPU's stream.
    return name, lambda x: ops.from_host(x, getattr(ops.xp, x.dtype.name), device), ops.to_host


def show(what, value, target=""):
    """One figure."""
    print(f"{what:<65} {value:<45} {target and f'target: {target}'}", flush=True)


def uci_splits(folder, name, count=20):
    """The standard splits of Hernández-Lobato and Adams: ``(x, y, test x, test y)``."""
    table, rng = np.loadtxt(Path(folder) / "uci" / f"{name}.txt"), np.random.RandomState(1)
    for _ in range(count):
        train, test = np.split(table[rng.permutation(len(table))], [round(0.9 * len(table))])
        yield train[:, :-1], train[:, -1], test[:, :-1], test[:, -1]
