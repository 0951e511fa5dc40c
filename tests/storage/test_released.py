"""What users stored with a release still opens, and means the same.

Each folder of tests/released was made by that release, and is never written again.
"""

import functools
import importlib
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import released_objects as first
import stored_objects as second
import torch
from released_objects import FILES, X, numbers

import bnncore
from bnn_adapters.sklearn import BayesianRegressor
from bnn_adapters.torch import fit_laplace
from bnncore.backend.pickles import tag_of
from bnncore.backend.records import RECORDS

ROOT = Path(__file__).parents[2]
FIRST, SECOND = ROOT / "tests/released/0.1.0", ROOT / "tests/released/16ade6e"
VERSION_1 = ROOT / "tests/saved/version-1"
OBJECTS = {FIRST: first, SECOND: second}

pytestmark = pytest.mark.usefixtures("jax")  # which then keeps float64


def each(table):
    """Run a test on each entry of this table of each release."""
    cases = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release, objects in OBJECTS.items()
        for name in getattr(objects, table)
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


def lines(path):
    return path.read_text().splitlines()


@functools.cache
def expected(release):
    return {
        label: x for path in release.glob("expected*.npz") for label, x in np.load(path).items()
    }


def assert_as_released(release, label, arrays):
    # The estimators for tables fit in float32, whose rounding depends on the processor.
    rtol, atol = (1e-4, 1e-5) if "sklearn" in label else (1e-9, 1e-11)
    np.testing.assert_allclose(numbers(arrays), expected(release)[label], rtol=rtol, atol=atol)


def unpickled(release, name):
    return pickle.loads((release / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("release", OBJECTS, ids=lambda release: release.name)
def test_what_a_release_stored_is_never_rewritten(release):
    assert second.digests(release) == lines(release / "stored.sha256")


@pytest.mark.parametrize(
    ("folder", "table"),
    [
        ("files", second.FILES),
        ("pickles", second.PICKLES),
        ("modules", second.MODULES_WITH_STATE),
        ("state_dicts", second.MODULES_WITH_STATE),
    ],
)
def test_all_that_is_stored_is_opened_below(folder, table):
    assert {path.stem for path in (SECOND / folder).iterdir()} == set(table)


def test_the_version_1_files_are_never_rewritten():
    assert second.digests(VERSION_1) == lines(FIRST / "version-1.sha256")


@pytest.mark.parametrize("name", FILES)
def test_a_version_1_file_gives_the_same_numbers(name):
    saved = bnncore.load(VERSION_1 / f"{name}.safetensors")
    assert_as_released(FIRST, f"file {name}", FILES[name](saved))


@pytest.mark.parametrize("name", second.FILES)
def test_a_version_2_file_gives_the_same_numbers_and_can_be_saved_again(name, tmp_path):
    observe, saved = second.FILES[name][1], second.load(SECOND / "files" / f"{name}.safetensors")
    assert_as_released(SECOND, f"pickle {name}", observe(saved))
    bnncore.save(tmp_path / name, saved)
    assert_as_released(SECOND, f"pickle {name}", observe(second.load(tmp_path / name)))


@each("MODULES_WITH_STATE")
def test_a_state_dict_loads_into_the_model_that_its_program_builds(release, name):
    build, observe = OBJECTS[release].MODULES_WITH_STATE[name]
    module = build()
    module.load_state_dict(torch.load(release / "state_dicts" / f"{name}.pt"))
    assert_as_released(release, f"module {name}", observe(module))


@each("MODULES_WITH_STATE")
def test_a_whole_module_from_torch_save_opens_and_takes_its_state_dict(release, name):
    module = torch.load(release / "modules" / f"{name}.pt", weights_only=False)
    state = torch.load(release / "state_dicts" / f"{name}.pt")
    assert list(module.state_dict()) == list(state)  # an optimiser's state follows this order
    observe = OBJECTS[release].MODULES_WITH_STATE[name][1]
    assert_as_released(release, f"module {name}", observe(module))
    module.load_state_dict(state)


@pytest.mark.parametrize("name", second.DRAWN)
def test_a_whole_model_from_torch_save_still_draws_and_trains(name):
    model = torch.load(SECOND / "modules" / f"{name}.pt", weights_only=False)
    inputs = torch.tensor(second.DRAWN[name])
    torch.manual_seed(0)
    (model(inputs) - model(inputs)).square().sum().backward()
    rhos = [p for key, p in model.named_parameters() if key.endswith("_rho")]
    assert rhos and all(p.grad.any() for p in rhos)


@each("PICKLES")
def test_a_pickle_opens_and_can_be_pickled_again(release, name):
    observe, obj = OBJECTS[release].PICKLES[name][1], unpickled(release, name)
    assert_as_released(release, f"pickle {name}", observe(obj))
    assert_as_released(release, f"pickle {name}", observe(pickle.loads(pickle.dumps(obj))))


@pytest.mark.parametrize(
    ("release", "name"),
    [(path, name) for path, of in OBJECTS.items() for name in of.FILES if name in of.PICKLES],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_pickle_can_be_moved_to_a_file(release, name, tmp_path):
    bnncore.save(tmp_path / name, unpickled(release, name))
    observe = OBJECTS[release].PICKLES[name][1]
    assert_as_released(release, f"pickle {name}", observe(second.load(tmp_path / name)))


def test_a_pickled_posterior_whose_model_had_changed_still_refuses_to_predict():
    laplace = unpickled(FIRST, "stale")
    with pytest.raises(bnncore.InvalidValueError, match=r"'0\.bias' has changed since the fit"):
        laplace.predict(X)


@pytest.mark.parametrize("listing", [FIRST / "globals.txt", SECOND.with_suffix(".globals.txt")])
def test_every_class_and_function_is_found_where_a_pickle_looks(listing):
    for module, name in map(str.split, lines(listing)):
        found = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert callable(found), (module, name)
    with pytest.raises(AttributeError, match="Nothing"):
        pickle.loads(b"cbnncore.mlp\nNothing\n.")
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(b"cbnncore.laplace.nothing\nMLP\n.")


def test_an_old_path_hides_no_module():
    for name, module in list(sys.modules.items()):
        if name.startswith(("bnncore.", "bnn_adapters.")) and not hasattr(module, "__file__"):
            path = ROOT.joinpath("src", *name.split("."))
            assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists()


def our_globals(obj):
    """What the pickle of an object names in our packages."""
    found = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(obj))).load()
    return {name for name in found if name.startswith("bnn")}


@each("PICKLES")
def test_a_pickle_of_today_names_only_the_loader(release, name):
    assert our_globals(unpickled(release, name)) == {"bnncore._restore"}


def todays_objects():
    model = second.filled(first.plain_model())
    laplace = fit_laplace(model, [(X, first.LABELS)], likelihood="classification", subset="all")
    regressor = bnncore.LaplaceRegressor(3, members=1, steps=2).fit(X, first.Y)
    prediction = laplace.predict(X, samples=4, rng=0)
    yield from (laplace, laplace.precision, laplace.sample_functions(2, rng=0), prediction)
    yield from (regressor.sample_functions(2, rng=0), second._sampler())
    yield bnncore.metrics.entropy_parts(prediction)
    yield BayesianRegressor(**second.SMALL).fit(second.TABLE, second.COUNTS**2)
    yield from (build() for build, _ in second.MODULES_WITH_STATE.values())


def test_a_new_object_names_only_the_loader():
    for obj in todays_objects():
        assert our_globals(obj) == {"bnncore._restore"}, type(obj)


def test_every_tag_is_pinned():
    """A class that is renamed needs a migration. A new one goes on the list."""
    for name in "cupy", "jax", "sklearn", "torch":
        importlib.import_module(f"bnn_adapters.{name}")
    modules = [own for name, own in sys.modules.items() if name.startswith("bnn")]
    classes = {x for own in modules for x in vars(own).values() if isinstance(x, type)}
    classes = [x for x in classes if tag_of(x) and x.__reduce_ex__ is bnncore.MLP.__reduce_ex__]
    in_files = {own.tag for cls, own in RECORDS.items() if tag_of(cls)}
    assert len(set(map(tag_of, classes))) == len(classes)
    assert sorted({*map(tag_of, classes), *in_files}) == lines(ROOT / "tests/released/tags.txt")


def test_a_pickle_from_a_later_format_is_refused():
    with pytest.raises(bnncore.FormatError, match="Upgrade bnncore"):
        pickle.loads(b"cbnncore\n_restore\n(Vbnncore.MLP\nI99\ntR.")


def upgrade(*paths):
    command = [sys.executable, "-m", "bnncore", "upgrade", *paths]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_command_upgrades_a_pickle_a_module_and_a_file(tmp_path):
    for old in FIRST / "pickles/kron.pickle", FIRST / "modules/bayesian_model.pt":
        assert upgrade(old, tmp_path / old.name).returncode == 0
    assert upgrade(VERSION_1 / "mlp.safetensors", tmp_path / "mlp").returncode == 0
    data = (tmp_path / "kron.pickle").read_bytes()
    assert b"bnncore.laplace" not in data
    assert_as_released(FIRST, "pickle kron", first.observe_posterior(pickle.loads(data)))
    module = torch.load(tmp_path / "bayesian_model.pt", weights_only=False)
    assert_as_released(FIRST, "module bayesian_model", first.observe_model(module))
    assert_as_released(FIRST, "file mlp", FILES["mlp"](bnncore.load(tmp_path / "mlp")))


@pytest.mark.parametrize("data", [b"", b"cnowhere\nNet\n.", pickle.dumps(1) + pickle.dumps(2)])
def test_the_command_changes_nothing_if_it_cannot_read_all_of_a_file(data, tmp_path):
    (path := tmp_path / "old").write_bytes(data)
    result = upgrade(path, path)
    assert result.returncode == 1 and result.stderr.startswith(f"{path} cannot be opened")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == data


def test_a_pickle_opens_where_nothing_has_been_imported():
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    data = (FIRST / "pickles/kron.pickle").read_bytes()
    result = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
    assert result.stdout.split() == [b"LaplaceApproximation"], result.stderr
