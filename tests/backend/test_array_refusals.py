"""Calls on arrays that have no right number are refused, and their neighbours still work."""

import pickle

import numpy as np
import pytest
import torch

import bnn_adapters.torch as bnn
import bnncore
from bnncore import InvalidValueError, LaplaceApproximation, LayerJacobian, ShapeError, Summary

RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 3)) + RNG.standard_normal((60, 1))
Y = X @ [1.0, 2.0, 3.0] + 0.1 * RNG.standard_normal(60)
MODE = np.linalg.solve(X.T @ X + np.eye(3), X.T @ Y)
FIRST, SECOND, ZEROS = slice(30), slice(30, 60), np.zeros(3)


def summary_at(weights, rows):
    return Summary.of(X[rows], X[rows] @ weights, Y[rows])


def fit_at(weights, rows):
    return LaplaceApproximation.from_summary(weights, summary_at(weights, rows))


@pytest.mark.parametrize("stored", ["as it is", "pickled", "saved", "scaled"])
def test_summaries_at_other_weights_do_not_add(stored, tmp_path):
    posterior = fit_at(ZEROS, FIRST).at_mode()
    bnncore.save(tmp_path / "summary", posterior.summary)
    moved = {
        "as it is": posterior.summary,
        "pickled": pickle.loads(pickle.dumps(posterior.summary)),
        "saved": bnncore.load(tmp_path / "summary"),
        "scaled": 0.5 * posterior.summary,
    }[stored]
    placed = fit_at(ZEROS, SECOND)
    for other in placed.summary, placed.at_mode().summary, summary_at(ZEROS, SECOND):
        for terms in [moved, other], [other, moved]:
            with pytest.raises(InvalidValueError, match="at_mode"):
                sum(terms)
    with pytest.raises(InvalidValueError, match="other weights"):
        LaplaceApproximation.from_summary(ZEROS, moved)
    with pytest.raises(InvalidValueError, match="other weights"):
        placed.summary + fit_at(ZEROS + 1, FIRST).summary


def test_summaries_at_the_same_weights_add():
    start = fit_at(ZEROS, FIRST)
    moved = start.at_mode()
    for weights, total in (
        (ZEROS, summary_at(ZEROS, SECOND) + start.summary),
        (moved.mean, moved.summary + fit_at(moved.mean, SECOND).summary),
        (moved.mean, moved.summary.add(X[SECOND], X[SECOND] @ moved.mean, Y[SECOND])),
    ):
        posterior = LaplaceApproximation.from_summary(weights, total)
        np.testing.assert_allclose(posterior.at_mode().mean, MODE)


def test_summaries_at_other_weights_give_nan_under_a_tracer(jax):
    a, b = (bnncore.to_backend(fit_at(ZEROS, rows), "jax") for rows in (FIRST, SECOND))

    @jax.jit
    def mode(a, b):
        return LaplaceApproximation.from_summary(a.mean, a.summary + b.summary).at_mode().mean

    np.testing.assert_allclose(mode(a, b), MODE)
    assert np.isnan(mode(a.at_mode(), b)).all()
    with pytest.raises(InvalidValueError, match="other weights"):
        a.at_mode().summary + b.summary


@pytest.mark.parametrize("likelihood", ["regression", "binary"])
@pytest.mark.parametrize("structure", ["diag", "kron", "ekfac", "lowrank"])
def test_a_step_with_approximate_curvature_is_refused(structure, likelihood):
    layer, settings = LayerJacobian(X, X[:, None, :1]), {"structure": structure, "rank": 1}
    summary = Summary.of(layer, 0 * Y, Y > 0, likelihood=likelihood, **settings)
    with pytest.raises(InvalidValueError, match='structure="full"'):
        LaplaceApproximation.from_summary(ZEROS, summary).at_mode()


def test_kronecker_curvature_steps_where_it_is_exact():
    summary = Summary.of(LayerJacobian(X), 0 * Y, Y, structure="kron")
    np.testing.assert_allclose(
        LaplaceApproximation.from_summary(ZEROS, summary).at_mode().mean, MODE
    )
    mixed = summary.add(LayerJacobian(X, X[:, None, :1]), 0 * Y, Y)
    with pytest.raises(InvalidValueError, match="exact curvature"):
        LaplaceApproximation.from_summary(ZEROS, mixed).at_mode()


def test_a_large_noise_does_not_hide_a_sum_of_squares_that_a_step_has_lost():
    x, y = X.astype("float32"), (X @ [300.0, -200.0, 100.0] + 0.01 * Y[::-1]).astype("float32")
    far = LaplaceApproximation.fit(0 * x[0], x, y, noise_variance=100, prior_precision=1e-6)
    far = far.at_mode()
    assert np.isfinite(far.log_marginal_likelihood())
    for refused in far.tune, far.with_prior(1.0, noise_variance=1e-3).log_marginal_likelihood:
        with pytest.raises(InvalidValueError, match="lost in rounding"):
            refused()


def test_a_summary_that_was_pickled_without_its_weights_still_steps():
    posterior = fit_at(ZEROS, slice(None))
    for name in "weights", "rounding", "direct":
        del vars(posterior.summary)[name]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(posterior)).at_mode().mean, MODE)


@pytest.mark.parametrize("structure", ["full", "qr", "diag", "kron", "lowrank"])
def test_a_stack_is_refused_outside_vmap(structure):
    xs, y, w = torch.tensor(X).reshape(3, 20, 3), torch.ones(20).double(), torch.ones(3).double()

    def fit(x):
        summary = Summary.of(LayerJacobian(x), 0 * y, y, structure=structure)
        return LaplaceApproximation.from_summary(w, summary)

    stack = torch.vmap(fit, randomness="same")(xs)
    precision = torch.vmap(lambda own: own.precision)(stack)
    found = torch.vmap(lambda own: own.log_det())(precision)
    torch.testing.assert_close(found, torch.stack([fit(x).precision.log_det() for x in xs]))
    for call in (
        lambda: stack.precision.log_det(),
        lambda: stack.curvature @ w,
        lambda: stack.prior @ w,
        lambda: stack.sample(3, rng=0),
        lambda: stack.predict(xs[0], y),
        lambda: stack.with_prior(2.0),
        lambda: stack.summary + stack.summary,
        lambda: LaplaceApproximation.from_summary(w, stack.summary),
        lambda: precision.solve(w),
        lambda: precision @ w,
        lambda: 2 * precision,
        precision.log_det,
        precision.diagonal,
        stack.covariance,
        stack.marginal_variances,
        stack.log_marginal_likelihood,
        stack.at_mode,
        stack.tune,
    ):
        with pytest.raises(ShapeError, match="vmap"):
            call()


def curvature(density, outputs, targets):
    jacobian = torch.ones(*outputs.shape, 1, dtype=outputs.dtype)
    summary = Summary.of(jacobian, outputs, targets, likelihood=bnn.LogDensity(density))
    return float(summary.curvature[0].matrix())


KINKED = {
    "absolute": lambda f, y: -(f - y).abs(),
    "pinball": lambda f, y: -torch.maximum(0.9 * (y - f), 0.1 * (f - y)),
    "hinge": lambda f, y: -(1 - f * y.sign()).relu(),
    "insensitive": lambda f, y: -((f - y).abs() - 0.2).relu(),
    "with a square": lambda f, y: -(f - y).abs() - 0.1 * (f - y) ** 2,
    "one output": lambda f, y: -(f - y)[:, 0].abs() - (f - y)[:, 1] ** 2,
    "a length": lambda f, y: -(f - y).abs().amax(-1),
    "no peak": lambda f, y: f * y,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("density", KINKED.values(), ids=KINKED)
def test_a_density_with_a_kink_is_refused(density, dtype):
    outputs = torch.tensor(X[:, :2], dtype=dtype)
    with pytest.raises(InvalidValueError, match=r"kink.*sample="):
        curvature(density, outputs, outputs + torch.tensor(X[::-1, 1:].copy(), dtype=dtype))


def test_a_kink_in_jax_and_its_remedy(jax):
    from bnn_adapters.jax import LogDensity

    def found(f, *sample):
        density = LogDensity(lambda f, y: -abs(f - y), *sample)
        return Summary.of(f**0, f, 0 * f, likelihood=density).curvature[0].matrix()[0, 0]

    f = jax.numpy.asarray(X[:, :1])
    with pytest.raises(InvalidValueError, match="kink"):
        found(f)
    assert np.isnan(jax.jit(found)(f))
    assert found(f, lambda f, key: f + jax.random.laplace(key, f.shape)) == pytest.approx(60)


@pytest.mark.parametrize("rows", [1, 2, 60])
@pytest.mark.parametrize("spread", [0, 1, 30])
def test_a_smooth_density_is_not_taken_for_a_kinked_one(rows, spread):
    f, y = torch.tensor(spread * X[:rows, :1]).float(), torch.full((rows, 1), 2.0)
    functional = torch.nn.functional
    for density, wanted in (
        (lambda f, y: -functional.huber_loss(f, y, reduction="none"), (f - y).abs() < 1),
        (lambda f, y: -1e4 * (f - y) ** 2, 2e4 + 0 * f),
        (lambda f, y: y * f / 4 - (f / 4).exp(), (f / 4).exp() / 16),
        (lambda f, y: functional.logsigmoid(f), f.sigmoid() * (-f).sigmoid()),
    ):
        assert curvature(density, f, y) == pytest.approx(float(wanted.sum()), rel=1e-3, abs=1e-6)


def test_a_density_with_equal_curvatures_has_a_gradient():
    def log_det(scale):
        density = bnn.LogDensity(lambda f, y: -scale * (f - y) ** 2 / 2)
        f = torch.tensor(X[:, :2])
        summary = Summary.of(torch.ones(60, 2, 1).double(), f, 0 * f, likelihood=density)
        return LaplaceApproximation.from_summary(f[0, :1], summary).precision.log_det()

    assert float(torch.func.grad(log_det)(torch.tensor(1.0).double())) == pytest.approx(120 / 121)


@pytest.mark.parametrize("scale", [1e-10, 1e-4, 1.0, 1e4, 1e10])
def test_a_correlation_that_rounding_hides_is_refused(scale):
    def predict(dtype):
        jacobian = (np.stack([X, X + X[::-1]], axis=1)[:4] * [[scale], [1]]).astype(dtype)
        outputs = np.tile([0, np.log(scale)], (4, 1)).astype(dtype)
        summary = Summary.of(jacobian, outputs, outputs[:, 0], likelihood="heteroscedastic")
        return LaplaceApproximation.from_summary(ZEROS, summary).predict(jacobian, outputs)

    if 1e-5 < scale < 1e5:
        found, wanted = (predict(dtype).quantile(0.9) for dtype in ("float32", "float64"))
        np.testing.assert_allclose(found, wanted, rtol=0.01)
    else:
        with pytest.raises(InvalidValueError, match="scale the targets"):
            predict("float32")
