"""Discovery, validation and order of plugins, and what a NumPy user never imports."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import bnncore
from bnncore import backend
from bnncore.backend import Adapter, Primitives, hookimpl


def python(code, path=None):
    environment = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def plugin(primitives=None, **adapter):
    adapter = Adapter(**{"contract": 1, "packages": ("numpy",)} | adapter)
    return SimpleNamespace(
        bnncore_adapter=hookimpl(lambda: adapter), bnncore_primitives=hookimpl(lambda: primitives)
    )


@pytest.fixture
def register():
    names = []
    yield lambda name, hooks: (backend.register(name, hooks), names.append(name))
    for name in names:
        backend.unregister(name)


def test_imports_stay_light():
    loaded = python("""
        import sys, bnncore
        heavy = {"numpy", "scipy", "torch", "jax", "cupy", "tqdm", "safetensors"}
        print(sorted(heavy & set(sys.modules)))
        bnncore.LaplaceApproximation.fit([1], [[1], [2]], [1, 2]).tune().sample(1, rng=0)
        import bnn_adapters.numpy
        print(sorted(heavy & set(sys.modules)))
    """)
    assert loaded.splitlines() == ["[]", "['numpy', 'scipy']"]


def test_a_plugin_that_fails_on_import_harms_no_other(tmp_path):
    (tmp_path / "faulty.py").write_text("raise OSError('no driver')")
    (tmp_path / "faulty-1.dist-info").mkdir()
    (tmp_path / "faulty-1.dist-info/METADATA").write_text("Name: faulty\nVersion: 1")
    (tmp_path / "faulty-1.dist-info/entry_points.txt").write_text("[bnncore]\nfaulty = faulty")
    printed = python(
        """
        import runpy, sys, bnncore
        sys.modules.update(torch=None, jax=None)
        print(bnncore.cholesky([[4]]))
        runpy.run_module("bnncore", run_name="__main__")
    """,
        tmp_path,
    )
    assert "[[2.]]" in printed
    assert "faulty: Plugin 'faulty' failed to load: OSError: no driver" in printed
    assert "numpy: usable" in printed
    assert "torch: Backend 'torch' is not usable: ModuleNotFoundError" in printed


def test_first_use_from_many_threads():
    printed = python("""
        import sys, threading, concurrent.futures, numpy, bnncore
        from bnncore.backend import backend_of
        sys.setswitchinterval(1e-6)
        gate = threading.Barrier(16)
        def work(_):
            gate.wait()
            return id(backend_of(bnncore.cholesky(numpy.eye(2))))
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            print(len(set(pool.map(work, range(16)))))
    """)
    assert printed == "1\n"


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        (plugin(contract=2), "contract 2"),
        (plugin(packages="numpy"), "packages"),
        (plugin(lacks=("speed",)), "lacks"),
        (plugin(priority="high"), "priority"),
        (SimpleNamespace(), "must return an Adapter"),
        (SimpleNamespace(bnncore_adaptor=hookimpl(lambda: None)), "bnncore_adaptor"),
        (SimpleNamespace(bnncore_adapter=hookimpl(lambda extra: None)), "extra"),
    ],
)
def test_registration_names_the_plugin_and_the_fault(hooks, words):
    with pytest.raises(bnncore.BackendError, match=f"(?s)'mine' is invalid.*{words}"):
        backend.register("mine", hooks)


@pytest.mark.parametrize(
    ("primitives", "words"),
    [
        (dict, "subclass of Primitives"),
        (
            type("Typo", (Primitives,), {"choleski": lambda self, a: a}),
            "'choleski' is not a primitive",
        ),
        (type("Short", (Primitives,), {"cholesky": lambda self, a: a}), "'cholesky' must take"),
    ],
)
def test_faulty_primitives_are_named_and_passed_over(register, primitives, words):
    register("mine", plugin(primitives, priority=5))
    with pytest.raises(bnncore.BackendError, match=f"'mine'.*{words}"):
        backend.get_backend("mine")
    assert backend.backend_of(np.ones(1)).name == "numpy"


def test_priority_and_then_the_name_decide(register):
    from bnn_adapters.numpy.primitives import NumPyPrimitives

    x = np.ones(1)
    for name, priority, winner in (
        ("low", -1, "numpy"),
        ("zeta", 1, "zeta"),
        ("alpha", 1, "alpha"),
    ):
        register(name, plugin(NumPyPrimitives, priority=priority))
        assert backend.backend_of(x).name == winner
    assert bnncore.gaussian_nll(x, [1], std=1) == pytest.approx(0.918939)
    with pytest.raises(bnncore.BackendError, match="already registered"):
        backend.register("zeta", plugin())
    with pytest.raises(bnncore.BackendError, match="no backend 'nope'"):
        backend.get_backend("nope")
