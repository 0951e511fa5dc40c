"""Counting, on the CPU, the operations for which a GPU's host would have to wait."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import bnncore
from bnncore import CholeskyFactor, LaplaceApproximation, Summary

# These read a value, or make a result whose shape depends on values.
READS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "_linalg_check_errors"}
READS |= {"nonzero", "masked_select", "_unique2", "unique_dim", "repeat_interleave", "bincount"}
READS |= {"_linalg_eigh", "_linalg_svd"}  # they read the solver's status
READS |= {"lift_fresh"}  # a tensor from the host's data, whose copy to a GPU waits too


class Kernels(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            if any(x is not None and x.dtype == torch.bool for x in args[1]):
                self.seen.append("mask")
        elif name in READS:
            self.seen.append(name)
        return func(*args, **kwargs or {})


class Exports(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("numpy", "tolist", "cpu", "__array__", "__dlpack__"):
            self.seen.append(func.__name__)
        return func(*args, **kwargs or {})


def waits(function, *arguments, **settings):
    seen = []
    with mock.patch.object(torch.Tensor, "is_cpu", False), Exports(seen), Kernels(seen):
        function(*arguments, **settings)
    return seen


X = torch.rand(6, 3, generator=torch.Generator().manual_seed(0))
A, V, LABELS = X.T @ X + torch.eye(3), X[0], torch.arange(6) % 3
LIKELIHOODS = {
    "regression": (X, X),
    "classification": (X, LABELS),
    "binary": (X, X.round()),
    "poisson": (X, X.round()),
    "heteroscedastic": (X[:, :2], X[:, 0]),
    "student_t": (X, X),
}


def factored(a, b, check):
    factor = CholeskyFactor.of(a, check=check)
    return factor.solve(b, check=check), factor.inverse(), factor.log_det()


def regression(j, residuals, solver, check):
    fit = LaplaceApproximation.fit(j[0], j, residuals, solver=solver, check=check)
    fit = fit.update(j, residuals, check=check).with_prior(2.0, check=check)
    prediction = fit.predict(j, residuals, check=check)
    return prediction.total_variance, fit.log_marginal_likelihood(check=check), fit.sample(2, rng=0)


def classes(a, labels, structure, check):
    layer, settings = bnncore.LayerJacobian(a), {"likelihood": "classification", "check": check}
    summary = Summary.of(layer, a, labels, structure=structure, **settings)
    fit = LaplaceApproximation.from_summary(a[:3].flatten(), summary, check=check)
    return fit.predict(layer, a, check=check).probs, fit.log_marginal_likelihood(check=check)


CALLS = [
    (bnncore.cholesky, (A,), {}),
    (bnncore.cholesky_inverse, (A,), {}),
    (bnncore.cholesky_log_det, (torch.stack([A, A]),), {}),
    (bnncore.cholesky_solve, (A, V), {}),
    (factored, (A, V), {}),
    (bnncore.gaussian_kl, (X, X), {"prior_std": 2.0}),
    (bnncore.gaussian_kl_full, (V, A), {"prior_mean": V, "prior_covariance": A}),
    (bnncore.gaussian_nll, (X, X), {"std": V}),
    (bnncore.kfac_factors, (X, X), {}),
    (bnncore.linear_moments, (X, X, A, A), {}),
    (bnncore.relu_moments, (X, X), {}),
    *(
        (function, arrays, {"likelihood": name, "sample_weight": X[:, 0]})
        for function in (bnncore.negative_log_likelihood, bnncore.negative_log_likelihood_gradient)
        for name, arrays in LIKELIHOODS.items()
    ),
    (regression, (X, X[:, 0]), {"solver": "cholesky"}),
    (regression, (X[:2], X[:2, 0]), {"solver": "cholesky"}),
    (regression, (X, X[:, 0]), {"solver": "qr"}),
    (classes, (X, LABELS), {"structure": "full"}),
    (classes, (X, LABELS), {"structure": "diag"}),
]
NAMES = ["-".join([f.__name__, *(x for x in s.values() if type(x) is str)]) for f, _, s in CALLS]


@pytest.mark.parametrize(("function", "arguments", "settings"), CALLS, ids=NAMES)
@pytest.mark.parametrize("tracked", [False, True])
def test_nothing_waits_without_checks(function, arguments, settings, tracked):
    arguments = (arguments[0].detach().requires_grad_(tracked), *arguments[1:])
    assert waits(function, *arguments, check=False, **settings) == []
    assert waits(function, *arguments, check=True, **settings)


def test_kronecker_curvature_waits_only_for_its_eigenvalues():
    assert waits(classes, X.double(), LABELS, "kron", False) == ["_linalg_eigh"] * 2


def test_every_function_with_the_switch_is_counted():
    public = (getattr(bnncore, name) for name in bnncore.__all__)
    switched = {f for f in public if "check" in (getattr(f, "__kwdefaults__", None) or ())}
    assert len(switched) > 10 and switched <= {function for function, _, _ in CALLS}


def test_a_variational_step_does_not_wait():
    from bnn_adapters.torch import BayesianLinear, GaussianLikelihood, total_kl

    layer, likelihood = BayesianLinear(3, 3), GaussianLikelihood()

    def step():
        nll = likelihood(layer(X), X, check=False)
        bnncore.negative_elbo(nll, total_kl(layer), batch_size=6, dataset_size=9).loss.backward()

    assert waits(step) == []


def test_the_moments_map_over_a_batch():
    """The generic `clip` of array-api-compat, which torch had before 1.14, assigns by a mask."""
    torch.testing.assert_close(torch.vmap(bnncore.relu_moments)(X, X), bnncore.relu_moments(X, X))


@pytest.mark.parametrize(
    "read",
    [
        lambda: bool(X[0, 0] > 0),
        lambda: X[0, 0].item(),
        lambda: X[X > 0],
        lambda: X.nonzero(),
        lambda: X.tolist(),
        lambda: np.asarray(X),
        lambda: torch.linalg.cholesky(A),
        lambda: bnncore.backend.backend_of(X).to_host(X),
        lambda: bnncore.backend.backend_of(X).from_host(np.ones(2), X.dtype, X.device),
    ],
)
def test_the_counter_sees_each_kind_of_wait(read):
    assert waits(read)
