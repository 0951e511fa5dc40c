import errno
import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from saved_objects import OBJECTS, X, observe, torch_model

import bnncore
from bnn_adapters.torch import attach
from bnncore.extend import Array, record
from bnncore.storage import files

BACKENDS = ["numpy", "torch", "jax"]
VERSION_1 = Path(__file__).parents[1] / "saved" / "version-1"


def to(backend):
    return (lambda x: x) if backend == "numpy" else (lambda x: bnncore.to_backend(x, backend))


@pytest.fixture
def path(tmp_path):
    bnncore.save(tmp_path / "file", OBJECTS["kron"](to("numpy")))
    return tmp_path / "file"


@pytest.mark.parametrize("source", BACKENDS)
@pytest.mark.parametrize("name", OBJECTS)
def test_all_nine_pairs(jax, tmp_path, name, source):
    obj = OBJECTS[name](to(source))
    bnncore.save(tmp_path / "file", obj)
    for target in BACKENDS:
        loaded = bnncore.load(tmp_path / "file", backend=target)
        np.testing.assert_allclose(
            observe(loaded, to(target)), observe(obj, to(source)), rtol=1e-12, atol=1e-13
        )


@pytest.mark.parametrize("name", OBJECTS)
def test_version_1_opens_for_ever(name):
    found = observe(bnncore.load(VERSION_1 / f"{name}.safetensors"), to("numpy"))
    np.testing.assert_allclose(
        found, np.load(VERSION_1 / "expected.npz")[name], rtol=1e-10, atol=1e-12
    )


def tree_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["tree"])


def declare(module, name, **options):
    """A record with one array, as the package `module` would declare it."""
    body = {"__module__": module, "__annotations__": {"values": Array}}
    return record(**options)(type(name, (), body))


def test_outside_records_with_our_names_harm_no_file(tmp_path):
    classes = [declare(package, "Gaussian") for package in ("first.models", "second.models")]
    bnncore.save(tmp_path / "ours", OBJECTS["full"](to("numpy")))
    assert tree_of(VERSION_1 / "full.safetensors")["type"] == "LaplaceApproximation"
    assert tree_of(tmp_path / "ours")["type"] == "bnncore.LaplaceApproximation"
    for path in (VERSION_1 / "full.safetensors", tmp_path / "ours"):
        loaded = bnncore.load(path)
        assert type(loaded.summary.likelihood) is bnncore.likelihoods.Gaussian
        assert loaded.noise_variance.tolist() == [1, 2, 3]
    for cls in classes:
        bnncore.save(tmp_path / "theirs", cls(np.arange(3.0)))
        loaded = bnncore.load(tmp_path / "theirs")
        assert (type(loaded), loaded.values.tolist()) == (cls, [0, 1, 2])


@pytest.mark.parametrize("tag", ["Gaussian", "bnncore.Gaussian", "bnncore.New", "owner.Taken"])
def test_a_tag_that_is_bare_ours_or_taken_is_refused(tag):
    declare("owner", "Taken")
    for options in ({"tag": tag}, {"aliases": (tag,)}):
        with pytest.raises(bnncore.InvalidValueError, match=rf"other\.Late cannot.*'{tag}'"):
            declare("other", "Late", **options)
    assert bnncore.load(VERSION_1 / "full.safetensors").noise_variance.tolist() == [1, 2, 3]


def test_a_record_that_has_moved_opens_its_old_files_by_an_alias(tmp_path):
    code = (
        "import sys, numpy, bnncore\n"
        "@bnncore.extend.record(tag='moving.Before')\n"
        "class Before: values: bnncore.extend.Array\n"
        "bnncore.save(sys.argv[1], Before(numpy.ones(2)))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "old"], check=True)
    with pytest.raises(bnncore.FormatError, match=r"'moving\.Before'.*Install and import"):
        bnncore.load(tmp_path / "old")
    after = declare("moving", "After", aliases=("moving.Before",))
    loaded = bnncore.load(tmp_path / "old")
    assert (type(loaded), loaded.values.tolist()) == (after, [1, 1])
    bnncore.save(tmp_path / "new", loaded)
    assert tree_of(tmp_path / "new")["type"] == "moving.After"


def test_a_record_that_is_declared_again_replaces_itself(tmp_path):
    bnncore.save(tmp_path / "file", declare("notebook", "Cell")(np.ones(1)))
    again = declare("notebook", "Cell")
    assert type(bnncore.load(tmp_path / "file")) is again


def test_a_version_1_network_attaches_only_to_its_model():
    saved, model = (
        bnncore.load(VERSION_1 / "network.safetensors"),
        torch_model().requires_grad_(False),
    )
    np.testing.assert_allclose(
        attach(saved, model).predict(X).probs,
        np.load(VERSION_1 / "expected.npz")["network"],
        rtol=1e-10,
    )
    with pytest.raises(bnncore.InvalidValueError, match=r"'2\.weight' is missing"):
        attach(saved, model[:2])
    model[1].bias[0] += 1e-9
    with pytest.raises(bnncore.InvalidValueError, match=r"does not match.*'1\.bias'"):
        attach(saved, model)


def test_another_device_and_a_dtype_that_would_narrow(path):
    assert bnncore.load(path, backend="torch", device="meta").mean.is_meta
    with pytest.raises(bnncore.BackendError, match="jax_enable_x64"):
        bnncore.load(path, backend="jax")


def test_every_cut_and_flipped_bit_is_noticed(path):
    whole = path.read_bytes()
    flipped = [whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :] for k in range(0, len(whole), 7)]
    for damaged in [*(whole[:k] for k in range(0, len(whole), 101)), *flipped, b"not a model"]:
        path.write_bytes(damaged)
        with pytest.raises(bnncore.FormatError):
            bnncore.load(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda meta, arrays: meta.pop("format"), "did not write it"),
        (lambda meta, arrays: meta.update(version="4"), "Upgrade"),
        (lambda meta, arrays: arrays.pop("root.mean"), "inconsistent"),
        (lambda meta, arrays: arrays.update({"root.mean": np.ones(3)}), "inconsistent"),
        (
            lambda meta, arrays: arrays.update({"root.factors.0.variances": np.ones(3)}),
            "inconsistent",
        ),
        (
            lambda meta, arrays: arrays.update({"root.mean": np.ones(21, np.float32)}),
            "inconsistent",
        ),
        (
            lambda meta, arrays: arrays.update(
                {"root.summary.curvature.0.inputs": np.ones((3, 2))}
            ),
            "inconsistent",
        ),
        (
            lambda meta, arrays: meta.update(tree=meta["tree"].replace("Categorical", "Popen")),
            "'bnncore.Popen', which no imported package declares",
        ),
        (lambda meta, arrays: meta.update(tree=json.dumps("root.mean")), "inconsistent"),
    ],
)
def test_foreign_newer_and_inconsistent_files(path, change, words):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load_file(path)
    change(metadata, arrays)
    metadata["sha256"] = files._digest(metadata["tree"], arrays)
    safetensors.numpy.save_file(arrays, path.with_name("changed"), metadata)
    with pytest.raises(bnncore.FormatError, match=words):
        bnncore.load(path.with_name("changed"))


def test_a_failure_or_a_kill_leaves_the_old_file(path, monkeypatch):
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        bnncore.save(path, OBJECTS["mlp"](to("numpy")))
    assert list(path.parent.iterdir()) == [path]
    code = (
        "import os, sys, bnncore; os.fsync = lambda _: os.kill(os.getpid(), 9);"
        "bnncore.save(sys.argv[1], bnncore.CholeskyFactor.of([[1]]))"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def test_what_cannot_be_saved_or_found(tmp_path):
    with pytest.raises(bnncore.NotFittedError):
        bnncore.save(tmp_path / "file", bnncore.LaplaceRegressor())
    with pytest.raises(bnncore.InvalidValueError, match="not list"):
        bnncore.save(tmp_path / "file", [1])
    with pytest.raises(FileNotFoundError):
        bnncore.load(tmp_path / "file")


@pytest.mark.parametrize("members", [1, 2, 3])
def test_what_load_would_refuse_is_not_written(jax, path, members):
    before, jacobians = path.read_bytes(), jax.numpy.ones((members, 3, 2))

    def fit(jacobian):
        return bnncore.LaplaceApproximation.fit(jacobian[0], jacobian, jacobian[:, 0])

    stack = jax.jit(jax.vmap(fit))(jacobians)
    with pytest.raises(bnncore.InvalidValueError, match="vmap"):
        bnncore.save(path, stack)
    with pytest.raises(bnncore.InvalidValueError, match="outside jit"):
        jax.jit(lambda jacobian: bnncore.save(path, fit(jacobian)))(jacobians[0])
    assert path.read_bytes() == before
    bnncore.save(path, jax.tree.map(lambda x: x[0], stack))
    np.testing.assert_allclose(bnncore.load(path).covariance(), np.linalg.inv(3 + np.eye(2)))


def test_a_write_that_the_system_stops_is_an_os_error(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    large = bnncore.CholeskyFactor.of(np.eye(100))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            bnncore.save(path, large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_a_dtype_that_numpy_lacks_is_a_format_error(jax, path, dtype):
    import safetensors.torch
    import torch

    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = {k: x.to(getattr(torch, dtype)) for k, x in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(tensors, path.with_name("narrow"), metadata)
    with pytest.raises(bnncore.FormatError, match="all float32 or all float64"):
        bnncore.load(path.with_name("narrow"))


def test_a_field_must_hold_its_generic_record(tmp_path):
    @bnncore.extend.record(tag="tests.FactorHolder")
    class FactorHolder:
        factor: bnncore.CholeskyFactor[np.ndarray]

    bnncore.save(tmp_path / "file", FactorHolder(bnncore.CholeskyFactor.of([[4.0]])))
    assert bnncore.load(tmp_path / "file").factor.lower.tolist() == [[2.0]]
    with pytest.raises(bnncore.InvalidValueError, match=r"FactorHolder\.factor holds a ndarray"):
        bnncore.save(tmp_path / "file", FactorHolder(np.eye(2)))
