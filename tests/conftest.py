import os
from pathlib import Path

import pytest

import bnncore
from bnncore.networks import passes


@pytest.fixture
def data():
    """The folder that holds nist/ and uci/."""
    folder = os.environ.get("BNNCORE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set BNNCORE_DATA to a folder with nist/ and uci/ in it")
    return Path(folder)


@pytest.fixture
def jax():
    import jax

    with jax.enable_x64():
        yield jax


@pytest.fixture
def memory_limit():
    previous = bnncore.set_memory_limit(2**20)
    yield
    bnncore.set_memory_limit(previous)


@pytest.fixture
def small_runs(monkeypatch):
    monkeypatch.setattr(passes, "_budget", lambda tap: 200)
