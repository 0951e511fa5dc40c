"""Batched probabilistic backpropagation is bounded, and a fit that has gone wrong says so."""

from dataclasses import replace

import numpy as np
import pytest

import bnncore
from bnncore import ProbabilisticBackpropagation as PBP
from bnncore.layers import moments as network
from bnncore.pbp import prior, step, trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rmse(model, x, y):
    return np.sqrt(np.mean((model.predict(x).mean - y) ** 2))


def collinear(rows):
    """16 columns that follow one variable, and a target in their faint second direction."""
    rng = np.random.default_rng(0)
    z = rng.uniform(-1, 1, (rows + 1000, 2))
    x = np.polynomial.polynomial.polyvander(z[:, 0], 2) @ rng.standard_normal((3, 16))
    x += 0.03 * z[:, 1:] * rng.standard_normal(16)
    y = z[:, 1] + 0.01 * rng.standard_normal(rows + 1000)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def belief(sizes, variance, noise):
    rng = np.random.default_rng(0)
    shapes = [(out, size + 1) for size, out in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
    layers = tuple((rng.standard_normal(s), variance * rng.uniform(0.5, 1, s)) for s in shapes)
    shape = np.full(sizes[-1], 1001.0)
    return step.Belief(layers, shape, (shape - 1) * noise, np.zeros(()))


def copies(start, count, residual):
    """A batch of one row many times over, whose target is `residual` above its prediction."""
    x = np.tile([[0.5, -1.0, 0.25]], (count, 1))
    return x, network.propagate(start.layers, x)[0] + residual, np.ones((count, 1))


# The expected RMSEs of these two tests are those of batch_size=1, which takes too long to run here.
@pytest.mark.parametrize(
    ("seed", "skew", "shared", "wanted"), [(18, 0.5, 1, 2.42), (10, 1.5, 0, 3.21)]
)
def test_skewed_columns(seed, skew, shared, wanted):
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((655, 13)) + shared * rng.standard_normal((655, 1))
    y = 22 + 5 * z[:, 0] + 3 * np.abs(z[:, 1]) - 2 * z[:, 2] * z[:, 3] + rng.standard_normal(655)
    x = np.exp(skew * z)
    model = PBP([13, 50, 1]).fit(x[:455], y[:455])
    assert rmse(model, x[455:], y[455:]) < 1.1 * wanted
    assert model.skipped_updates < 20


@pytest.mark.parametrize(
    ("dtype", "batch_size"), [(np.float64, None), (np.float32, None), (np.float64, 10_000)]
)
@pytest.mark.long
def test_nearly_collinear_columns(dtype, batch_size):
    x, y, *held_out = (a.astype(dtype) for a in collinear(10_741))
    assert rmse(PBP([16, 50, 1]).fit(x, y, 6, batch_size), *held_out) < 1.2 * 0.0159


def test_a_deep_network_with_equal_outputs_on_repeated_rows():
    x, y, *_ = collinear(20)
    many_x, many_y = np.tile(x, (100, 1)), np.tile(y[:, None], (100, 4))
    model = PBP([16, 20, 20, 4]).fit(many_x, many_y, 6, 2000)
    assert rmse(model, x, y[:, None]) < 0.2 * y.std()


def test_partial_fit_on_many_copies_of_a_new_row():
    x, y, *_ = collinear(2000)
    model, row = PBP([16, 20, 1]).fit(x, y, 4), x[:1] + x.std(axis=0) * np.resize([1, -1], 16)
    target = model.predict(row).mean + 0.5
    model.partial_fit(np.tile(row, (128, 1)), np.tile(target, 128), 1, 128)
    assert rmse(model, row, target) < 0.1


@pytest.mark.parametrize("sizes", [[3, 1], [3, 50, 1], [3, 20, 20, 20, 1]])
def test_copies_of_a_row_correct_its_error_once(sizes):
    """A residual of one predictive deviation has no gradient in the variance, only in the mean."""
    start = belief(sizes, 1e-3, 0.01)
    residual = np.sqrt(network.propagate(start.layers, copies(start, 1, 0)[0])[1] + 0.01)
    x, y, mask = copies(start, 200, residual)
    error = network.propagate(step.update(start, (x, y, mask))[0].layers, x)[0] - y
    assert np.abs(error).max() < 0.1 * residual


@pytest.mark.parametrize("sizes", [[3, 2], [3, 5, 1], [3, 4, 5, 6, 2]])
def test_the_change_of_the_outputs_is_a_central_difference(sizes):
    from bnncore.pbp.derivatives import forward, output_change

    layers, rng = belief(sizes, 0.3, 1).layers, np.random.default_rng(1)
    x, moves = rng.standard_normal((7, 3)), [rng.standard_normal(m.shape) for m, _ in layers]
    above, below = (
        network.propagate([(m + t * d, v) for (m, v), d in zip(layers, moves, strict=True)], x)[0]
        for t in (1e-6, -1e-6)
    )
    found = output_change(forward(layers, x)[0], moves)
    np.testing.assert_allclose(found, (above - below) / 2e-6, rtol=1e-6, atol=1e-9)


def test_no_residual_throws_a_weight_far():
    """Some of these residuals make the rows' precisions sum to nearly minus the weight's own."""
    start = belief([3, 20, 1], 0.3, 0.5)
    for residual in np.geomspace(1, 1e4, 200):
        moved = step.update(start, copies(start, 4, residual))[0].layers
        for (m, v), (new_m, new_v) in zip(start.layers, moved, strict=True):
            assert (np.abs(new_m - m) < 4 * np.sqrt(v)).all()
            assert (new_v < 5 * v).all()


@pytest.mark.parametrize("scale", [0.01, 1, 3, 100])
def test_a_sweep_at_most_doubles_or_halves_the_prior_variance(scale):
    start = belief([13, 50, 1], 0.05, 1)
    start = replace(start, layers=tuple((scale * m, v) for m, v in start.layers))
    old = prior.WeightPrior.initial(start)
    for _ in range(30):
        start, new = prior.refine(start, old, sequential=False)
        assert 0.499 < new.rate / (new.shape - 1) / (old.rate / (old.shape - 1)) < 2.001
        assert (new.shape, new.rate) == pytest.approx(
            (6 + new.site_shape.sum(), 6 + new.site_rate.sum())
        )
        old = new


def break_training(monkeypatch, shift):
    """Make every pass add `shift` target deviations to the predictions of a linear model."""

    def refine(belief, weight_prior, sequential):
        ((m, v),) = belief.layers
        return replace(belief, layers=((m + np.array([0, shift * 2**0.5]), v),)), weight_prior

    monkeypatch.setattr(trainer, "refine", refine)


@pytest.mark.parametrize("shift", [50, 1e200])
def test_an_unusable_fit_raises_and_leaves_the_model(monkeypatch, shift):
    x = np.linspace(0, 1, 40)
    model = PBP([1, 1]).fit(x, x, 2)
    state = model.state
    break_training(monkeypatch, shift)
    for method in (model.fit, model.partial_fit):
        with pytest.raises(bnncore.InvalidValueError, match=r"diverged.*predicting the mean"):
            method(x, x, 1)
    assert model.state is state


@pytest.mark.parametrize(("rows", "shift"), [(40, 5), (3, 50)])
def test_a_poor_fit_is_refused_however_few_its_rows(monkeypatch, rows, shift):
    x = np.linspace(0, 1, rows)
    break_training(monkeypatch, shift)
    with pytest.raises(bnncore.InvalidValueError, match="diverged"):
        PBP([1, 1]).fit(x, x, 1)


@pytest.mark.parametrize("rows", [1, 2, 30, 400])
def test_noise_short_fits_and_shifted_rows_raise_no_alarm(rows):
    rng = np.random.default_rng(rows)
    x, y = rng.standard_normal((rows, 3)), rng.standard_normal(rows)
    PBP([3, 10, 1]).fit(x, np.full(rows, 7.0), 1)
    PBP([3, 10, 1]).fit(x, y, 10)
    PBP([3, 10, 1]).fit(x, y, 1).partial_fit(x, y + 1000)
    PBP([3, 10, 1]).fit(x, x[:, 0], 1).partial_fit(1000 * x, y)
