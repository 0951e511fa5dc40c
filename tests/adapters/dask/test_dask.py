import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import bnncore
from bnn_adapters.dask import fit_laplace, summarize

RNG = np.random.default_rng(0)
J, R, WEIGHT = RNG.standard_normal((200, 12)), RNG.standard_normal(200), RNG.uniform(size=200)


@pytest.fixture(scope="module")
def client():
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
def test_uneven_chunks_equal_one_process(client, solver):
    chunked = da.from_array(J, ((3, 0, 5, 100, 50, 42), (5, 7)))
    settings = {"solver": solver, "sample_weight": WEIGHT, "noise_variance": 0.5}
    found = fit_laplace(J[0], chunked, da.from_array(R, 64), **settings)
    wanted = bnncore.LaplaceApproximation.fit(J[0], J, R, **settings)
    np.testing.assert_allclose(found.covariance(), wanted.covariance(), atol=1e-15)
    assert found.log_marginal_likelihood() == pytest.approx(
        wanted.log_marginal_likelihood(), rel=1e-13
    )


def test_a_common_source_is_computed_once():
    seen = []

    def load(block):
        seen.append(len(block))
        return block

    table = da.from_array(J, (50, 12)).map_blocks(load, meta=J[:0])
    with dask.config.set(scheduler="synchronous"):
        fit_laplace(J[0, 1:], 2 * table[:, 1:], table[:, 0] - 1)
    assert seen == [50] * 4


@pytest.mark.parametrize("structure", ["kron", "diag", "ekfac"])
def test_activations_and_gradients(client, structure):
    def run(function, wrap):
        layers = {
            "inner": bnncore.LayerJacobian(wrap(J), wrap(J.reshape(200, 3, 4))),
            "head": bnncore.LayerJacobian(wrap(J[:, :4]), bias=True),
        }
        layers["other"] = wrap(J.reshape(200, 3, 4))
        return function(
            layers, J[:, :3], np.arange(200) % 3, likelihood="classification", structure=structure
        )

    found, wanted = (
        run(summarize, lambda x: da.from_array(x, 37)),
        run(bnncore.Summary.of, np.asarray),
    )
    for a, b in zip(found.curvature, wanted.curvature, strict=True):
        np.testing.assert_allclose(a.matrix(), b.matrix(), atol=1e-11)


def test_errors_name_the_chunk(client):
    with pytest.raises(bnncore.InvalidValueError, match=r"starts at row 50: jacobian.*\(7, 0\)"):
        fit_laplace(J[0], da.from_array(np.where(np.arange(200)[:, None] == 57, np.nan, J), 50), R)
    with pytest.raises(bnncore.ShapeError, match="200 rows"):
        fit_laplace(J[0], da.from_array(J, 50), R[:9])


def test_a_worker_is_killed_part_way(client, tmp_path):
    def read(block, block_id=None):
        with (tmp_path / "log").open("a") as log:
            print(block_id[0], file=log)
        if len((tmp_path / "log").read_text().split()) > 10 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    found = fit_laplace(J[0], da.from_array(J, (10, 12)).map_blocks(read, meta=J[:0]), R)
    assert (tmp_path / "killed").exists()
    assert len((tmp_path / "log").read_text().split()) > 20, "some chunks were read again"
    np.testing.assert_allclose(found.covariance(), np.linalg.inv(J.T @ J + np.eye(12)), atol=1e-15)


def test_one_weight_serves_all_rows_and_unknown_sizes_are_named():
    chunked, residuals = da.from_array(J, 64), da.from_array(R, 64)
    with dask.config.set(scheduler="synchronous"):
        found = fit_laplace(J[0], chunked, residuals, sample_weight=2.0)
    np.testing.assert_allclose(found.covariance(), np.linalg.inv(2 * J.T @ J + np.eye(12)))
    with pytest.raises(bnncore.InvalidValueError, match="residuals has chunks of unknown size"):
        fit_laplace(J[0], chunked, residuals[residuals > 0])
    with pytest.raises(bnncore.ShapeError, match="no rows"):
        summarize({}, R, R)
