"""Discovery, validation and order of plugins, and what a NumPy user never imports."""

import os
import subprocess
import sys
import textwrap
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bnncore
from bnncore import backend
from bnncore.backend import Adapter, Primitives, hookimpl
from bnncore.extend import record


def python(code, path=None):
    folders = filter(None, [path and str(path), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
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


DECLARE = """
    import bnncore

    def declare(name):
        fields = {"values": bnncore.extend.Array, "label": str}
        return bnncore.extend.record(type(name, (), {"__annotations__": fields}))

    def assert_traced(cls):
        doubled = jax.jit(lambda r: cls(2 * r.values, r.label))(cls(jax.numpy.ones(1), "kept"))
        assert (doubled.values.tolist(), doubled.label) == ([2], "kept"), cls
        summed = torch.vmap(lambda r: cls(r.values.sum(), r.label))(cls(torch.ones(1, 3), "kept"))
        assert (summed.values.tolist(), summed.label) == ([3], "kept"), cls

    def assert_ours_are_pytrees():
        assert jax.tree.leaves(bnncore.CholeskyFactor(1.5)) == [1.5]
        assert torch.utils._pytree.tree_leaves(bnncore.CholeskyFactor(1.5)) == [1.5]
"""


def test_a_record_is_a_pytree_whenever_it_is_declared():
    """jax is imported before bnncore and torch after it, and neither is used before the checks."""
    steps = """
    before_import = declare("BeforeImport")
    import torch
    bnncore.cholesky([[1.0]])
    assert_ours_are_pytrees()
    assert_traced(before_import)
    assert_traced(declare("BeforeUse"))
    bnncore.cholesky(jax.numpy.eye(1)), bnncore.cholesky(torch.eye(1))
    assert_traced(declare("AfterUse"))
    print("done")
    """
    assert python(f"\n    import jax{DECLARE}{steps}") == "done\n"


@pytest.mark.parametrize(
    "use", ["bnncore.LayerJacobian(1.5)", "pickle.loads(data)", "import bnn_adapters.jax"]
)
def test_records_reach_jax_when_it_is_imported_last(use):
    steps = f"""
    import pickle
    cls, data = declare("First"), pickle.dumps(bnncore.CholeskyFactor(2.5))
    import jax
    {use}
    print(jax.tree.leaves([cls(1.5, "label"), bnncore.CholeskyFactor(2.5)]))
    """
    assert python(DECLARE + steps) == "[1.5, 2.5]\n"


def test_first_fits_leave_the_process_as_it_was():
    printed = python("""
        import multiprocessing, os, sys, threading
        import numpy as np
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
        def state():
            start = multiprocessing.get_start_method(allow_none=True)
            return dict(os.environ), sys.meta_path[:], threading.enumerate(), start
        before, x = state(), np.eye(4)
        import bnncore
        bnncore.LaplaceApproximation.fit(x[0], x, x[0])
        bnncore.LaplaceRegressor(2, members=1, steps=2).fit(x, x[0])
        print(state() == before)
    """)
    assert printed == "True\n"


def test_a_plugin_module_can_be_what_first_imports_bnncore():
    printed = python("""
        import jax, bnn_adapters.plugins.jax, bnncore
        print(bnncore.backend.get_backend("jax").name, jax.tree.leaves(bnncore.CholeskyFactor(1.5)))
    """)
    assert printed == "jax [1.5]\n"


def test_a_record_reaches_the_tracer_of_an_outside_plugin(register):
    seen = []
    hooks = plugin(priority=-1)
    hooks.bnncore_register_record = hookimpl(lambda cls: seen.append(cls))
    early = record(type("Early", (), {"__module__": __name__}))
    register("mine", hooks)
    backend.get_backend("mine")
    late = record(type("Late", (), {"__module__": __name__}))
    assert {early, late, bnncore.Summary} <= set(seen)


def test_a_plugin_need_not_claim_an_array_library(register):
    offer = hookimpl(lambda: {"yes_or_no": bnncore.likelihoods.Bernoulli})
    register("mine", SimpleNamespace(bnncore_likelihoods=offer))
    assert backend.backend_of(np.ones(1)).name == "numpy"
    with pytest.raises(bnncore.BackendError, match="no backend 'mine'"):
        backend.get_backend("mine")
    assert "mine" not in bnncore.backends()


class Foreign:
    """An array of a library that has no plugin. NumPy could read it."""

    shape, ndim, dtype = (2, 2), 2, np.dtype(float)

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("The array was converted.")


FOREIGN = {
    "dlpack": type("OnDevice", (Foreign,), {"__dlpack__": lambda self: None}),
    "with NumPy's operators": type(
        "Sparse", (Foreign, np.lib.mixins.NDArrayOperatorsMixin), {"__dlpack__": None}
    ),
    "cuda": type("OnGpu", (Foreign,), {"__cuda_array_interface__": {}}),
    "dispatching": type("Lazy", (Foreign,), {"__array_function__": lambda *arguments: None}),
}
CALLS = {
    "a function": bnncore.cholesky,
    "beside NumPy": lambda x: bnncore.cholesky_solve(np.eye(2), x),
    "a posterior": lambda x: bnncore.LaplaceApproximation.fit(np.ones(2), x, np.ones(2)),
    "an estimator": lambda x: bnncore.LaplaceRegressor().fit(x, np.arange(2.0)),
    "a transfer": lambda x: bnncore.to_backend(x, "numpy"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", FOREIGN)
def test_arrays_that_no_backend_serves_are_refused(kind, call):
    with pytest.raises(bnncore.BackendError):
        CALLS[call](FOREIGN[kind]())


def test_the_refusal_says_what_to_do():
    with pytest.raises(bnncore.BackendError, match=r"numpy\.asarray"):
        bnncore.cholesky(FOREIGN["dispatching"]())
    with pytest.raises(bnncore.BackendError, match=r"x\.toarray\(\)"):
        bnncore.cholesky(sparse.eye_array(2))
    namespace = ModuleType("partial")
    partial = type("Partial", (Foreign,), {"__array_namespace__": lambda self, **_: namespace})
    with pytest.raises(bnncore.BackendError, match=r"lacks these required parts.*matmul"):
        bnncore.cholesky(partial())


@pytest.mark.parametrize("host_data", [[[4, 0], [0, 9]], pd.DataFrame([[4, 0], [0, 9]])])
def test_lists_and_data_frames_still_count_as_numpy(host_data):
    assert bnncore.cholesky(host_data).tolist() == [[2, 0], [0, 3]]


@pytest.mark.parametrize(("name", "is_taken"), [("gamma", True), ("poisson", False)])
def test_a_plugin_keeps_a_name_that_a_later_release_builds_in(name, is_taken):
    offer = bnncore.likelihoods.StudentT(7.0)
    hook = bnncore.extend.hookimpl(lambda: {name: offer})
    bnncore.extend.register("older", SimpleNamespace(bnncore_likelihoods=hook))
    try:
        summary = bnncore.Summary.of([[1.0]], [0.0], [2.0], likelihood=name)
    finally:
        bnncore.extend.unregister("older")
    assert summary.likelihood.name == ("student_t" if is_taken else name)
