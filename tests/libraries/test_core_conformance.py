"""A part of the libraries' own conformance sessions, which run only when named."""

import subprocess
import sys

import pytest


def test_the_core_functions_and_layers_pass_on_mparray_and_dask(tmp_path):
    pytest.importorskip("mparray")
    cases = "float64 and (test_values and (cholesky_ or relu or kl or kfac_) or _layer or pbp_net)"
    cases += " and not test_large and not test_layouts and not Draw"
    command = "-m", "bnn_conformance", "--backend=mparray", "--backend=dask", "-k", cases
    run = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
