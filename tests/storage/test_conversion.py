"""Holding results: another dtype or device, no graph, and field names in pytree paths."""

import copy

import array_api_strict as strict
import numpy as np
import pytest
import torch
import unit_level
from torch import nn
from torch.utils import _pytree
from unit_level import fit_torch as fit_laplace

import bnncore
from bnncore import BackendError, InvalidValueError, LaplaceApproximation, convert, stop_gradient

RNG = np.random.default_rng(0)
J, R, W = RNG.normal(size=(9, 4)), RNG.normal(size=9), RNG.normal(size=4)
COVARIANCE = np.linalg.inv(J.T @ J + np.eye(4))


def leaves(obj):
    return _pytree.tree_leaves(obj)


@pytest.mark.parametrize("structure", ["full", "qr", "lowrank"])
def test_every_array_of_nested_results_changes(structure):
    posterior = LaplaceApproximation.from_summary(
        W, bnncore.Summary.of(J, R, 2 * R, structure=structure)
    )
    elbo = bnncore.Elbo(*np.ones((len(bnncore.Elbo._fields), 1)))
    held = {"all": [posterior, (posterior.predict(J, R), np.arange(3), 2.5, None)], "elbo": elbo}
    new = convert(held, dtype=np.float32)
    assert {str(getattr(x, "dtype", x)) for x in leaves(new)} == {"float32", "int64", "2.5", "None"}
    assert type(new["elbo"]) is bnncore.Elbo
    np.testing.assert_allclose(new["all"][0].covariance(), COVARIANCE, atol=1e-6)


def test_a_move_does_not_pass_through_the_host(monkeypatch):
    arrays = [strict.asarray(x) for x in (W, J, R)]
    moved = convert(LaplaceApproximation.fit(*arrays), device="device1")
    assert {x.device for x in leaves(moved)} == {strict.Device("device1")}
    back = convert(moved, device=arrays[0].device)
    np.testing.assert_allclose(np.from_dlpack(back.covariance()), COVARIANCE)
    posterior = LaplaceApproximation.fit(*(torch.tensor(x).requires_grad_() for x in (W, J, R)))
    monkeypatch.delattr(bnncore.backend.get_backend("torch").__class__, "to_host")
    on_meta = convert(posterior, device="meta")
    assert all(x.is_meta for x in leaves(on_meta)) and on_meta.mean.requires_grad
    assert not any(x.requires_grad for x in leaves(stop_gradient(posterior)))


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.int32, torch.float32, "double"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(InvalidValueError, match="float32 or float64 of numpy"):
        convert(LaplaceApproximation.fit(W, J, R), dtype=dtype)


def test_what_is_no_result_is_refused():
    with pytest.raises(InvalidValueError, match=r"obj\['model'\] must be an array"):
        stop_gradient({"model": nn.Linear(1, 1)})


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_what_float32_cannot_hold_is_refused(scale):
    with pytest.raises(InvalidValueError, match=r"obj.summary.curvature\[0\].gram has entries"):
        convert(LaplaceApproximation.fit(W, J * scale, R), dtype="float32")


def test_ill_conditioning_is_refused_only_where_variances_would_be_wrong():
    def fit(scale):
        rows = scale * J[:, :2] @ J[:2]  # of rank 2
        return rows, LaplaceApproximation.fit(W, rows, R, solver="qr")

    rows, posterior = fit(1e3)  # a Cholesky fit in float32 would have no digit left
    leverages = (np.linalg.svd(rows)[0][:, :2] ** 2).sum(1)
    found = convert(posterior, dtype="float32").predict(rows, R).variance
    np.testing.assert_allclose(found, leverages, rtol=1e-3)
    with pytest.raises(InvalidValueError, match="too ill-conditioned for float32"):
        convert(fit(1e9)[1], dtype="float32")


def test_jax_does_not_pretend_to_have_float64(jax):
    with jax.enable_x64(False), pytest.raises(BackendError, match="jax_enable_x64"):
        convert(jax.numpy.ones(2), dtype="float64")


@pytest.mark.parametrize(
    "model",
    [bnncore.ProbabilisticBackpropagation([1, 5, 1]), bnncore.LaplaceRegressor((4,), steps=20)],
)
def test_an_estimator_keeps_the_digits_of_its_means(model):
    x = np.linspace(-1, 1, 20)
    far = x + 123456789.123
    wanted = model.fit(far, x).predict(far)
    found = convert(model, dtype="float32").predict(far)
    assert found.mean.dtype == np.float32
    np.testing.assert_allclose(found.mean, wanted.mean, atol=1e-4)
    np.testing.assert_allclose(found.variance, wanted.variance, rtol=1e-2)


def network(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).to(dtype)
    model.register_buffer("unsaved", torch.ones(1, dtype=dtype), persistent=False)
    x, y = torch.randn(20, 3), torch.randn(20, 2)
    return model, x, fit_laplace(model, [(x, y)], likelihood="regression", subset="all")


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_torch_posterior_follows_its_model(dtypes):
    (model, x, laplace), dtype = network(dtypes[0]), dtypes[1]
    wanted = laplace.predict(x).variance.to(dtype)
    with pytest.raises(BackendError, match="Cast or move the model first"):
        convert(laplace, dtype=dtype)
    model.to(dtype)
    with pytest.raises(InvalidValueError, match=r"follow with bnncore\.convert"):
        laplace.predict(x)
    followed = convert(laplace, dtype=dtype)
    torch.testing.assert_close(followed.predict(x).variance, wanted, rtol=1e-4, atol=0)
    assert followed.detach().posterior.mean.dtype == dtype
    with torch.no_grad():
        model[0].weight[0, 0] *= 1 + 4 * torch.finfo(dtype).eps
    for refused in (lambda: followed.predict(x), lambda: convert(laplace, dtype=dtype)):
        with pytest.raises(InvalidValueError, match=r"'0\.weight' has changed since"):
            refused()


def test_a_cast_hides_no_other_change():
    model, _, laplace = network(torch.float32)
    other = copy.deepcopy(laplace)
    model.double()[1].eps = 0.5
    with pytest.raises(InvalidValueError, match="has changed since"):
        convert(laplace, dtype="float64")
    other._tap._model.half()
    with pytest.raises(InvalidValueError, match="rounded to half precision"):
        convert(other, dtype="float32")


def test_a_network_leaves_the_graph_even_after_further_training():
    model, _, laplace = network(torch.float32)
    tracked = laplace.with_prior(torch.tensor(2.0, requires_grad=True))
    nn.init.zeros_(model[0].weight)
    evidence = stop_gradient(tracked).log_marginal_likelihood()
    assert evidence == tracked.log_marginal_likelihood() and not evidence.requires_grad


def test_a_jax_posterior_takes_its_parameters_along(jax):
    laplace = unit_level.fit_jax(
        lambda p, x: x @ p["w"], {"w": W}, [(J, R)], likelihood="regression", structure="full"
    )
    found = convert(laplace, dtype="float32", device="cpu").predict(J)
    assert found.mean.dtype == found.variance.dtype == np.float32
    np.testing.assert_allclose(found.variance, np.diag(J @ COVARIANCE @ J.T), rtol=1e-4)
    assert laplace.predict(J).mean.dtype == np.float64


def test_paths_show_field_names(jax):
    posterior = LaplaceApproximation.fit(W, J, R)
    for trees in (jax.tree_util, _pytree):
        pairs = trees.tree_flatten_with_path(posterior)[0]
        by_path = {trees.keystr(path): leaf for path, leaf in pairs}
        assert by_path[".mean"] is posterior.mean
        assert by_path[".factors[0].lower"] is posterior.factors[0].lower
        assert by_path[".summary.likelihood.noise_variance"] is posterior.noise_variance


def test_to_backend_names_what_it_cannot_take():
    data = [(torch.ones(3, 2), torch.ones(3, 1))]
    laplace = fit_laplace(nn.Linear(2, 1), data, likelihood="regression")
    with pytest.raises(BackendError, match=r"not NetworkLaplace.*detach"):
        bnncore.to_backend(laplace, "numpy")
