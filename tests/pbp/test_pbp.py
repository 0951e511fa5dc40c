"""Probabilistic backpropagation against autograd, mpmath and its own promises."""

import math
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch

import bnncore
from bnncore import ProbabilisticBackpropagation as PBP
from bnncore.pbp import derivatives, prior, step


def data(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 3))
    return x, np.abs(x[:, 0]) + x[:, 1] + 0.1 * rng.standard_normal(rows)


def belief(sizes, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(out, size + 1) for size, out in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
    layers = tuple((rng.standard_normal(shape), rng.uniform(0.05, 0.3, shape)) for shape in shapes)
    return step.Belief(layers, np.full(sizes[-1], 7.0), np.full(sizes[-1], 3.0), np.zeros(()))


def by_autograd(start, x, y):
    """The paper's gradients of log Z for one row, from its textbook forward pass."""
    layers = [[torch.tensor(a, requires_grad=True) for a in layer] for layer in start.layers]
    mean, variance, unit = (
        torch.tensor(x),
        torch.zeros(len(x)).double(),
        torch.distributions.Normal(0, 1),
    )
    for index, (m, v) in enumerate(layers):
        if index:
            z = mean / variance.sqrt()
            cdf, bump = (
                torch.special.ndtr(z),
                variance.sqrt() * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi),
            )
            mean, variance = (
                mean * cdf + bump,
                (mean**2 + variance) * cdf + mean * bump - (mean * cdf + bump) ** 2,
            )
        mean, variance = torch.cat([mean, torch.ones(1)]), torch.cat([variance, torch.zeros(1)])
        mean, variance = (
            m @ mean / len(mean) ** 0.5,
            (m**2 @ variance + v @ mean**2 + v @ variance) / len(mean),
        )
    total = variance + 0.5
    (unit.log_prob((torch.tensor(y) - mean) / total.sqrt()) - total.log() / 2).sum().backward()
    return [(m.grad.numpy(), v.grad.numpy()) for m, v in layers]


@pytest.mark.parametrize("sizes", [[3, 1], [3, 5, 1], [3, 4, 5, 2]])
def test_one_row_is_the_papers_update_and_a_batch_sums_the_gradients(sizes):
    start, rng = belief(sizes), np.random.default_rng(1)
    x, y = rng.standard_normal((4, 3)), rng.standard_normal((4, sizes[-1]))
    rows = [by_autograd(start, *row) for row in zip(x[:3], y[:3], strict=True)]
    updated, _ = step.update(start, (x[:1], y[:1], np.ones((1, 1))))
    for (m, v), (dm, dv), new in zip(start.layers, rows[0], updated.layers, strict=True):
        np.testing.assert_allclose(new, (m + v * dm, v - v * v * (dm * dm - 2 * dv)), rtol=1e-10)
    tape, mean, variance = derivatives.forward(start.layers, x[:3])
    total, residual = variance + 0.5, y[:3] - mean
    summed = derivatives.gradients(tape, residual / total, (residual**2 - total) / (2 * total**2))
    for found, each in zip(summed, zip(*rows, strict=True), strict=True):
        dm, dv = np.swapaxes(each, 0, 1)
        np.testing.assert_allclose(
            found, (dm.sum(0), (dm * dm).sum(0), dv.sum(0)), rtol=1e-9, atol=1e-13
        )


@mpmath.workdps(60)
def matched_gamma(a, b, residual, variance):
    a, b = mpmath.mpf(a), mpmath.mpf(b)
    z0, z1, z2 = (
        mpmath.npdf(residual, 0, mpmath.sqrt(variance + b / (a - 1 + k))) for k in range(3)
    )
    shape, rate = (
        1 / (z0 * z2 / z1**2 * (a + 1) / a - 1),
        1 / (z2 / z1 * (a + 1) / b - z1 / z0 * a / b),
    )
    return float(shape - a), float(rate - b)


@pytest.mark.parametrize(
    ("dtype", "a", "rtol"),
    [(np.float64, 6, 1e-12), (np.float64, 1e6, 1e-7), (np.float32, 1e4, 2e-2)],
)
def test_the_gamma_update_is_the_papers(dtype, a, rtol):
    arguments = a, a / 2, 0.75, 0.125
    found = step.gamma_change(*(np.array([value], dtype) for value in arguments))
    np.testing.assert_allclose(np.ravel(found), matched_gamma(*arguments), rtol=rtol)


def test_the_prior_is_refined_one_weight_after_another():
    start = belief([2, 2])
    found, sites = prior.refine(start, prior.WeightPrior.initial(start), sequential=True)
    a = b = 6.0
    for m, v, new_m, new_v in zip(
        *(x.ravel() for x in (*start.layers[0], *found.layers[0])), strict=True
    ):
        cavity_v = 1 / (1 / v - 5 / 6)
        cavity_m, variance = cavity_v * m / v, b / (a - 1)
        assert (new_m, new_v) == pytest.approx(
            np.array([cavity_m, cavity_v]) * variance / (variance + cavity_v)
        )
        a, b = np.add((a, b), matched_gamma(a, b, cavity_m, cavity_v))
    assert (sites.shape, sites.rate) == pytest.approx((a, b))


def test_an_invalid_update_is_skipped_and_counted():
    start = belief([3, 5, 1])
    updated, _ = step.update(start, (np.ones((1, 3)), np.full((1, 1), 300.0), np.ones((1, 1))))
    kept = sum(
        np.sum((old[0] == new[0]) & (old[1] == new[1]))
        for old, new in zip(start.layers, updated.layers, strict=True)
    )
    assert 0 < kept == updated.skipped
    assert all((v > 0).all() for _, v in updated.layers)


def test_deep_with_two_noises_and_a_constant_column():
    x, y = data(1500)
    x, y = (
        np.c_[x, np.full(1500, 0.1)],
        np.c_[y, 100 * x[:, 2] + 30 * np.random.default_rng(1).standard_normal(1500)],
    )
    model = PBP([4, 20, 20, 2]).fit(x[:1000], y[:1000])
    assert np.sqrt(model.noise_variance) == pytest.approx([0.12, 30], rel=0.3)
    assert 0.92 < bnncore.metrics.interval_coverage(model.predict(x[1000:]), y[1000:]) < 0.99


def test_a_seed_is_one_fit_on_every_backend(jax):
    x, y = data()
    wanted = PBP([3, 6, 1]).fit(x, y, 2).predict(x)
    for name in ("torch", "jax"):
        own = [bnncore.to_backend(a, name) for a in (x, y)]
        found = PBP([3, 6, 1]).fit(*own, 2).predict(own[0])
        np.testing.assert_allclose(
            [found.mean, found.total_variance], [wanted.mean, wanted.total_variance], rtol=1e-8
        )


def test_jax_compiles_the_loop_once_for_any_number_of_rows(jax):
    from bnn_adapters.jax.primitives import _scan_segment

    counts = []
    for rows in (300, 411):
        PBP([3, 6, 1]).fit(*(jax.numpy.asarray(a) for a in data(rows)), 1)
        counts.append(_scan_segment._cache_size())
    assert counts[0] == counts[1]


def test_fit_starts_afresh_and_partial_fit_continues():
    x, y = data()
    model = PBP([3, 6, 1])
    whole = model.fit(x, y, 3).predict(x).mean
    assert whole.shape == (300,)
    np.testing.assert_array_equal(model.fit(x, y, 2).partial_fit(x, y).predict(x).mean, whole)
    np.testing.assert_array_equal(
        model.fit(x.tolist(), y[:, None], 3).predict(x).mean, whole[:, None]
    )


def test_drawn_networks_have_the_predicted_moments():
    x, y = data()
    model = PBP([3, 8, 1]).fit(5 * x + 3, 10 * y - 7, 2)
    draws = np.stack([network(x[:4])[:, 0] for network in model.sample(4000, rng=0)])
    prediction = model.predict(x[:4])
    np.testing.assert_allclose((draws.mean(0) - prediction.mean) / draws.std(0), 0, atol=0.07)
    np.testing.assert_allclose(draws.var(0), prediction.variance, rtol=0.12)


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_weights_move_into_and_out_of_a_net(jax, backend):
    x, y = data()
    model = PBP([3, 6, 1]).fit(x, y, 2)
    net, scaling, wanted = model.to_net(backend), model.scaling, model.predict(x)
    mean, variance = bnncore.to_backend(net.forward_moments(scaling.inputs(x)), "numpy")
    np.testing.assert_allclose(scaling.restore(mean, variance), [wanted.mean, wanted.variance])
    np.testing.assert_allclose(
        PBP([3, 6, 1], seed=1).fit(x, y, 1).load_net(net).predict(x).mean, wanted.mean
    )
    fresh = PBP([3, 6, 1]).load_net(net).predict(bnncore.to_backend(scaling.inputs(x), backend))
    np.testing.assert_allclose(fresh.mean, mean)


def test_bad_input_leaves_a_trained_model_as_it_was():
    x, y = data()
    with pytest.raises(bnncore.NotFittedError, match="call fit"):
        PBP([3, 1]).predict(x)
    model = PBP([3, 4, 1]).fit(x, y, 1)
    state, holed = model.state, np.where(np.arange(900).reshape(300, 3) == 22, np.nan, x)
    for method in (model.fit, model.partial_fit):
        for arguments, words in (
            ((holed, y), "row 7, column 1"),
            ((x[:, :2], y), r"\(rows, 3\)"),
            ((x, y[:9]), "y has 9"),
            ((x, y, 1, 0), "batch_size"),
        ):
            with pytest.raises(bnncore.BnnError, match=words):
                method(*arguments)
    assert model.state is state


@pytest.mark.parametrize("shown", [True, False])
def test_the_progress_bar_can_be_turned_off(monkeypatch, capsys, shown):
    monkeypatch.setattr("bnncore.backend.progress.DELAY", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    PBP([3, 1]).fit(*data(20), 2, progress=shown)
    assert ("PBP" in capsys.readouterr().err) == shown


def test_one_gross_outlier_adds_no_more_noise_than_it_has():
    x, y = data(2000)
    y[0] += 100
    assert PBP([3, 10, 1]).fit(x, y, 10).noise_variance == pytest.approx(100**2 / 2000, rel=0.5)


def test_the_advice_for_a_stream_holds():
    """The page's example is the exact Bayesian linear model, and one pass of PBP is far worse."""
    page = (Path(__file__).parents[2] / "docs" / "estimators.md").read_text()
    code = page.partition("## Streams")[2].partition("```python")[2].partition("```")[0]
    example = {"np": np, "bnncore": bnncore, "rng": np.random.default_rng(3)}
    exec(code, example)
    rng, curve, grid = np.random.default_rng(3), example["curve"], example["grid"]
    x = rng.uniform(-2, 2, 600)
    y, phi = curve(x) + 0.1 * rng.standard_normal(600), example["features"](x)
    ridge = np.linalg.lstsq(np.r_[phi / 0.1, np.eye(20)], np.r_[y / 0.1, np.zeros(20)])[0]
    np.testing.assert_allclose(example["gaussian"].mean, example["features"](grid) @ ridge, 1e-7)
    one_pass = PBP([1, 50, 1]).partial_fit(x, y).predict(grid).mean
    assert np.sqrt(np.mean((one_pass - curve(grid)) ** 2)) == pytest.approx(0.65, abs=0.03)


@pytest.mark.parametrize("kind", ["reordered", "timestamps"])
def test_drawn_networks_read_their_inputs_as_predict_does(kind, tmp_path):
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    x = rng.standard_normal((200, 2))
    y = np.float32(3 * x[:, 0] + 0.1 * rng.standard_normal(200))
    x = pd.DataFrame(x, columns=["a", "b"]) if kind == "reordered" else np.int64(1.7e9 + 100 * x)
    model, new = PBP([2, 10, 1]).fit(x, y, 6), x[["b", "a"]] if kind == "reordered" else x
    networks, prediction = model.sample(300, rng=0), model.predict(new)
    draws = np.stack([network(new)[:, 0] for network in networks])
    np.testing.assert_allclose(draws.mean(0), prediction.mean, atol=0.1)
    assert draws.var(0).mean() == pytest.approx(prediction.variance.mean(), rel=0.3)
    bnncore.save(tmp_path / "file", networks[0].with_weights(networks[0].weights))
    np.testing.assert_array_equal(bnncore.load(tmp_path / "file")(new)[:, 0], draws[0])
