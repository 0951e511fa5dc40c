"""Programs for any batch size, and how few of them JAX's eager calls need."""

import contextlib

import numpy as np
import pytest
import torch
from unit_level import fit_jax as fit_laplace

import bnncore
from bnncore import LaplaceApproximation, LayerJacobian, Summary
from bnncore.extend import DiagonalRoot, Likelihood
from bnncore.maths.linalg import stack

RNG = np.random.default_rng(0)
X, F = RNG.standard_normal((41, 3)), RNG.standard_normal((41, 2))
STRUCTURES = ["full", "qr", "diag", "kron", "ekfac", "lowrank"]


def last_layers(array, structures):
    """A function that predicts under each structure, and what it should give for all rows."""
    layer = LayerJacobian(X, bias=True)
    summaries = [Summary.of(layer, F, F, structure=own, rank=8) for own in structures]
    posteriors = [LaplaceApproximation.from_summary(np.ones(8), own) for own in summaries]
    units = array(np.eye(2))
    moved = bnncore.to_backend(tuple(posteriors), bnncore.backend.backend_of(units).name)

    def predict(x, f):
        # The first is given its gradients, so that it is made dense in runs of rows.
        gradients = [units + 0 * f[:, :, None], *[None] * (len(moved) - 1)]
        pairs = zip(moved, gradients, strict=True)
        found = [own.predict(LayerJacobian(x, g, bias=True), f) for own, g in pairs]
        return [(own.interval(0.9)[1] - f, own.log_prob(f)) for own in found]

    a = np.column_stack([X, np.ones(len(X))])
    grams = [np.diag((a * a).sum(0)) if own == "diag" else a.T @ a for own in structures]
    variances = [1 + (a * np.linalg.solve(own + np.eye(4), a.T).T).sum(1) for own in grams]
    z = 1.6448536269514722
    return predict, [(z * np.sqrt([v, v]).T, -np.log(2 * np.pi * v)) for v in variances]


def assert_first_rows(found, expected, rows):
    for own, theirs in zip(found, expected, strict=True):
        for a, b in zip(own, theirs, strict=True):
            np.testing.assert_allclose(a, b[:rows], rtol=1e-9)


@pytest.mark.parametrize(("dynamic", "most", "structure"), [(None, 2, "full"), (True, 1, "kron")])
def test_torch_compiles_a_prediction_once_for_all_batch_sizes(dynamic, most, structure):
    (predict, expected), graphs = last_layers(torch.tensor, [structure]), []
    torch.compiler.reset()
    compiled = torch.compile(
        predict, fullgraph=True, dynamic=dynamic, backend=lambda own, _: graphs.append(own) or own
    )
    for rows in (5, *range(2, 41, 4)):
        assert_first_rows(compiled(torch.tensor(X[:rows]), torch.tensor(F[:rows])), expected, rows)
    assert len(graphs) == most


def bounded_log_prob(j):
    summary = bnncore.Summary.of(
        j[:, None].expand(-1, 2, -1), j[:, :2], j[:, 0], likelihood="bounded"
    )
    posterior = bnncore.LaplaceApproximation.from_summary(j[0], summary)
    return lambda x: posterior.predict(x[:, None].expand(-1, 2, -1), x[:, :2]).log_prob(x[:, 0])


def variance(j):
    posterior = bnncore.LaplaceApproximation.fit(j[0], j, j[:, 0])
    return lambda x: posterior.predict(x, x[:, 0]).variance


@pytest.mark.parametrize(
    "make",
    [
        lambda _: lambda x: bnncore.relu_moments(x - 2, x),
        lambda _: lambda x: bnncore.LaplaceApproximation.fit(x[0], x, x[:, 0]).covariance(),
        variance,
        bounded_log_prob,
    ],
)
def test_torch_compiles_where_every_number_is_a_symbol(make):
    x = torch.tensor(np.random.default_rng(0).random((7, 4)))
    function = make(x)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    torch.testing.assert_close(compiled(x), function(x))


def test_torch_exports_predictions_for_any_batch_size():
    predict, expected = last_layers(torch.tensor, STRUCTURES)
    model = type("Model", (torch.nn.Module,), {"forward": lambda _, x, f: predict(x, f)})()
    x, f, free = torch.tensor(X), torch.tensor(F), {0: torch.export.Dim("rows")}
    exported = torch.export.export(model, (x, f), dynamic_shapes=(free, free)).module()
    for rows in (1, 2, 17):
        assert_first_rows(exported(x[:rows], f[:rows]), expected, rows)


def test_jax_exports_predictions_for_any_batch_size(jax):
    predict, expected = last_layers(jax.numpy.asarray, STRUCTURES)
    (rows,) = jax.export.symbolic_shape("rows")
    shapes = [jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype) for x in (X, F)]
    assert_first_rows(jax.export.export(jax.jit(predict))(*shapes).call(X[:7], F[:7]), expected, 7)


@contextlib.contextmanager
def compiling_at_most(jax, most):
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert min(1, most) <= len(names) <= most, names


def test_many_draws_are_stacked_by_small_programs(jax):
    values = np.arange(8400.0).reshape(4200, 2)
    program = jax.make_jaxpr(stack)(list(values))
    assert max(len(equation.invars) for equation in program.eqns) <= 64
    np.testing.assert_array_equal(stack(jax.device_put(list(values))), values)


def test_a_dense_posterior_takes_few_programs_and_other_numbers_take_none(jax):
    j, r, w = jax.device_put([X, F[:, 0], X[0]])
    for most, prior, noise, level in [(12, 1.0, 1.0, 0.9), (0, 3, 0.5, 0.8)]:
        with compiling_at_most(jax, most):
            posterior = LaplaceApproximation.fit(
                w, j, r, prior_precision=prior, noise_variance=noise
            )
            posterior.tune().predict(j, r).interval(level)
        precision = X.T @ X / noise + prior * np.eye(3)
        np.testing.assert_allclose(posterior.covariance(), np.linalg.inv(precision))


def test_a_network_takes_few_programs_and_other_weights_take_none(jax):
    def apply(params, x):
        return jax.nn.relu(x @ params[0]) @ params[1]

    x, y = jax.device_put([X, F.argmax(1)])
    for most in (25, 0):
        params = jax.device_put([RNG.standard_normal((3, 7)), RNG.standard_normal((7, 2))])
        with compiling_at_most(jax, most):
            laplace = fit_laplace(
                apply, params, [(x, y)], likelihood="classification", subset="all"
            )
            prediction = laplace.predict(x)
        np.testing.assert_allclose(prediction.mean, np.maximum(X @ params[0], 0) @ params[1])


@pytest.mark.parametrize("kind", ["pbp", "regressor"])
def test_an_estimator_takes_few_programs_and_agrees_with_numpy(jax, kind):
    def fitted(x, y):
        if kind == "pbp":
            return bnncore.ProbabilisticBackpropagation([3, 5, 1]).fit(x, y, epochs=1)
        return bnncore.LaplaceRegressor(3, members=2, steps=11).fit(x, y)

    x, y = jax.device_put([X[:37], F[:37, 0]])
    with compiling_at_most(jax, 20):
        model = fitted(x, y)
    expected = fitted(X[:37], F[:37, 0]).predict(X).variance
    moved = bnncore.to_backend(model.state, "numpy").estimator()
    np.testing.assert_allclose(moved.predict(X).variance, expected, rtol=1e-6)


def test_a_model_whose_derivative_has_changed_gets_new_programs(jax):
    def fit(slope):
        bent = jax.custom_jvp(lambda z: z)
        bent.defjvp(lambda z, dz: (z[0], dz[0] * slope))
        return fit_laplace(
            lambda w, x: bent(x @ w), np.ones((3, 2)), [(X, F)], likelihood="regression"
        )

    fit(1.0)
    with pytest.raises(bnncore.InvalidValueError, match="gradient"):
        fit(2.0)


def test_a_model_whose_closure_has_changed_gets_new_programs(jax):
    slope = np.ones(2)

    def apply(params, x):
        return (x @ params) * slope

    for value, rows in [(2.0, 41), (3.0, 41), (2.0, 9)]:
        slope[:] = 7.0  # a program that is kept must not look at the earlier array
        slope, x = np.full(2, value), X[:rows]
        laplace = fit_laplace(
            apply, np.ones((3, 2)), [(x, F[:rows])], likelihood="regression", structure="diag"
        )
        expected = np.repeat(value**2 * (x * x).sum(0), 2)
        np.testing.assert_allclose(laplace.curvature.diagonal(), expected)


def test_the_state_of_a_likelihood_of_ones_own_is_read_at_every_fit(jax):
    class Scaled(Likelihood):
        def log_prob(self, outputs, targets):
            return -((outputs - targets) ** 2).sum(-1)

        def fisher_root(self, outputs, targets):
            return DiagonalRoot(0 * outputs + self.scale)

    likelihood, (j, f) = Scaled(), jax.device_put([X, F[:, 0]])
    for likelihood.scale in (1.0, 2.0):
        (block,) = Summary.of(j, f, f, likelihood=likelihood).curvature
        np.testing.assert_allclose(block.matrix(), likelihood.scale**2 * X.T @ X)


def test_a_compiled_fit_still_refuses_bad_values_and_a_lower_limit(jax):
    bad = X.copy()
    bad[4, 1] = np.inf
    j, bad, r, w = jax.device_put([X, bad, F[:, 0], X[0]])
    LaplaceApproximation.fit(w, j, r)
    with pytest.raises(bnncore.InvalidValueError, match=r"infinity at \(4, 1\)"):
        LaplaceApproximation.fit(w, bad, r)
    with pytest.raises(bnncore.InvalidValueError, match="prior_precision must be non-negative"):
        LaplaceApproximation.fit(w, j, r, prior_precision=-1.0)
    previous = bnncore.set_memory_limit(64)
    try:
        with pytest.raises(bnncore.TooLargeError):
            LaplaceApproximation.fit(w, j, r)
    finally:
        bnncore.set_memory_limit(previous)


def test_ill_conditioned_kronecker_factors_take_few_programs(jax):
    a = np.float32(RNG.standard_normal((53, 9)) * np.logspace(0, 3, 9))
    x, zeros, weights = jax.device_put([a, np.zeros(53, "f"), np.zeros(9, "f")])
    summary = Summary.of(LayerJacobian(x), zeros, zeros, structure="kron")
    with compiling_at_most(jax, 25):
        posterior = LaplaceApproximation.from_summary(weights, summary)
    wanted = np.linalg.inv(a.astype(float).T @ a + np.eye(9)).diagonal()
    np.testing.assert_allclose(posterior.marginal_variances(), wanted, rtol=1e-3)
