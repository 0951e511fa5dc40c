"""The default prior, noise and temperature, held to the errors on rows that a network never saw."""

import copy
import functools
import itertools
import pickle

import numpy as np
import pytest
import torch
from at_defaults import close
from scipy import optimize
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import bnn_adapters.jax
import bnncore
from bnn_adapters.torch import LearntPrior, attach, fit_laplace
from bnncore import metrics
from bnncore.likelihoods import Categorical
from bnncore.posterior.level.estimate import ArraySample
from bnncore.posterior.run import KnownRun, Labelled

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")


def train(widths, x, y, loss, steps, rate=0.01):
    torch.manual_seed(0)
    pairs = itertools.pairwise(widths)
    model = nn.Sequential(*(x for pair in pairs for x in (nn.Linear(*pair), nn.ReLU())))[:-1]
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model


@functools.cache
def regression(steps=600, rows=150):
    """A network with a noisy and a cleaner output, its training rows and its test rows."""
    torch.manual_seed(0)
    x = torch.randn(rows + 1000, 4)
    y = torch.stack([x[:, 0].sin() + x[:, 1] * x[:, 2], x[:, 3].abs() - x[:, 0]], 1)
    y += torch.randn(y.shape) * torch.tensor([0.6, 0.2])
    model = train((4, 48, 48, 2), x[:rows], y[:rows], nn.MSELoss(), steps)
    return model, (x[:rows], y[:rows]), (x[rows:], y[rows:])


@functools.cache
def classifier(steps=400, rate=0.02, likelihood="classification"):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = np.random.default_rng(0).permutation(len(y))
    x, y, loss, outputs = x[order].float() / 16, y[order], cross_entropy, 10
    if likelihood == "binary":
        y, loss, outputs = (y[:, None] % 2).float(), binary_cross_entropy_with_logits, 1
    model = train((64, 48, outputs), x[:300], y[:300], loss, steps, rate)
    return model, (x[:300], y[:300]), (x[300:], y[300:]), loss


def best_temperature(logits, y, loss=cross_entropy):
    """The least loss, and the temperature that gives it."""
    found = optimize.minimize_scalar(lambda t: loss(logits / t, y).item(), bounds=(0.1, 30))
    return found.fun, found.x


def in_batches(x, y, size=64):
    return zip(x.split(size), y.split(size), strict=True)


def level_of(laplace):
    prior = laplace.prior_precision
    values = [*prior.values()] if isinstance(prior, dict) else [prior]
    values += [] if laplace.noise_variance is None else np.ravel(laplace.noise_variance).tolist()
    return np.array([*map(float, values), laplace.temperature])


@pytest.mark.parametrize("structure", [None, "kernel"])
@pytest.mark.parametrize("repeated", ["all rows", "some rows"])
def test_repeated_rows_do_not_pass_for_a_lack_of_noise(repeated, structure):
    model, rows, (x, y) = regression()
    again = torch.arange(150).repeat(2) if repeated == "all rows" else torch.arange(60).repeat(3)
    batches = in_batches(*(torch.cat([own, own[again]]) for own in rows), 47)
    given = {"likelihood": "regression", "subset": "all", "structure": structure}
    prediction = fit_laplace(model, batches, **given).predict(x)
    assert metrics.interval_coverage(prediction, y) > 0.9
    needed = (y - prediction.mean).square().mean(0).sqrt()
    assert (prediction.total_variance.sqrt().median(0)[0] / needed).max() < 2


def test_separate_measurements_at_one_input_show_the_noise():
    torch.manual_seed(0)
    x = torch.randint(3, (400, 3)).float()
    y = (x[:, :1] * x[:, 1:2] + 0.6 * torch.randn(400, 1)).round()
    model = train((3, 48, 1), x, y, nn.MSELoss(), 300)
    found = fit_laplace(model, [(x, y)], likelihood="regression").predict(x).total_variance
    assert found.mean().item() == pytest.approx(0.6**2 + 1 / 12, rel=0.35)


@pytest.mark.parametrize("steps", [15, 600])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("structure", [None, "diag", "ekfac", "lowrank", "kernel"])
def test_each_outputs_intervals_cover_unseen_rows(steps, subset, structure):
    model, rows, (x, y) = regression(steps)
    given = {"likelihood": "regression", "subset": subset, "structure": structure}
    prediction = fit_laplace(model, in_batches(*rows), **given).predict(x)
    lower, upper = prediction.interval(0.95)
    assert ((lower < y) & (y < upper)).float().mean(0).min() > 0.87
    needed = (y - prediction.mean).square().mean(0).sqrt()
    widths = prediction.total_variance.sqrt().median(0)[0] / needed
    assert widths.mean() < 1.6 and widths.max() < 2
    if steps == 600:  # the training error alone would be far off
        assert ((model(rows[0]) - rows[1]).square().mean(0).sqrt() < needed / 3).all()


@pytest.mark.parametrize(
    "options", [{}, {"subset": "all"}, {"subset": "all", "structure": "kernel"}], ids=str
)
@pytest.mark.parametrize(("scale", "shift"), [(1e4, 0.0), (1e-4, 0.0), (1.8, 273.0)])
def test_the_targets_units_change_nothing(options, scale, shift):
    model, (x, y), (new, _) = regression()
    model, y = copy.deepcopy(model).double(), y.double()
    other = copy.deepcopy(model)
    other[-1].weight.data *= scale
    other[-1].bias.data = other[-1].bias.data * scale + shift
    before, after = (
        fit_laplace(own, [(x, targets)], likelihood="regression", **options).predict(new[:50])
        for own, targets in ((model, y), (other, y * scale + shift))
    )
    close(after.total_variance / scale**2, before.total_variance, 1e-5)


def test_outputs_in_different_units_each_get_their_own_noise():
    model, (x, y), (new, _) = regression()
    other, units = copy.deepcopy(model), torch.tensor([1e3, 1e-2])
    other[-1].weight.data *= units[:, None]
    other[-1].bias.data *= units
    before, after = (
        fit_laplace(own, [(x, targets)], likelihood="regression").predict(new).total_variance
        for own, targets in ((model, y), (other, y * units))
    )
    torch.testing.assert_close(after.mean(0) / units**2, before.mean(0), rtol=0.25, atol=0)


def test_sorted_rows_beyond_the_sample_and_more_outputs_than_are_estimated():
    torch.manual_seed(0)
    model, x = nn.Linear(3, 20), torch.randn(9000, 3)
    spread = torch.linspace(0.1, 1, 9000)[:, None] * torch.logspace(-1, 1, 20)
    y = model(x).detach() + spread * torch.randn(9000, 20)
    laplace = fit_laplace(model, in_batches(x, y, 500), likelihood="regression")
    torch.testing.assert_close(laplace.noise_variance, spread.square().mean(0), rtol=0.25, atol=0)


def test_positions_of_any_length_share_one_noise():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1), nn.Flatten())
    inputs = [torch.randn(200, length, 3) for length in (5, 5, 9)]
    loader = [(x, model(x).detach() + 0.5 * torch.randn(x.shape[:2])) for x in inputs]
    for own in (loader, loader[:2]):
        laplace = fit_laplace(model, own, likelihood="regression")
        assert laplace.noise_variance.item() == pytest.approx(0.25, rel=0.25)
        assert laplace.predict(torch.randn(2, 7, 3)).total_variance.shape == (2, 7)


@pytest.mark.parametrize("likelihood", ["classification", "binary"])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_an_overfitted_classifier_gains_most_of_what_held_out_rows_would(likelihood, subset):
    model, rows, (x, y), loss = classifier(likelihood=likelihood)
    plain, (best, _) = loss(model(x), y).item(), best_temperature(model(x), y, loss)
    laplace = fit_laplace(model, in_batches(*rows), likelihood=likelihood, subset=subset)
    assert best < 0.9 * plain and laplace.temperature > 1
    assert plain - metrics.log_loss(laplace.predict(x), y) > 0.7 * (plain - best)
    tuned = laplace.tune(validation=in_batches(x, y, 500))
    assert metrics.log_loss(tuned.predict(x), y) < 1.002 * best


@pytest.mark.parametrize("steps", [10, 40, 100])
def test_a_classifier_that_is_not_overfitted_is_not_harmed(steps):
    model, rows, (x, y), _ = classifier(steps, 0.01)
    laplace = fit_laplace(model, [rows], likelihood="classification")
    assert metrics.log_loss(laplace.predict(x), y) < 1.02 * cross_entropy(model(x), y)


def test_a_calibrated_model_is_not_harmed_on_rows_that_it_never_learnt():
    torch.manual_seed(0)
    centres, y = torch.randn(300, 24), torch.arange(9000) % 300
    x = centres[y] + torch.randn(9000, 24)
    model = nn.Linear(24, 300)  # these are the true logits
    model.weight.data, model.bias.data = centres, -centres.square().sum(1) / 2
    laplace = fit_laplace(model, in_batches(x[:6000], y[:6000], 500), likelihood="classification")
    plain = cross_entropy(model(x[6000:]), y[6000:])
    assert metrics.log_loss(laplace.predict(x[6000:]), y[6000:]) < 1.02 * plain


def test_a_few_held_out_rows_without_an_error_do_not_sharpen_without_end():
    model, rows, (x, y), _ = classifier()
    right = (model(x).argmax(1) == y).nonzero()[:30, 0]
    laplace = fit_laplace(model, [rows], likelihood="classification", prior_precision=1.0)
    assert laplace.tune(validation=[(x[right], y[right])]).temperature > 0.8


def test_the_temperature_divides_the_logits_of_probabilities_alone():
    model, rows, (x, _), _ = classifier()
    laplace, x = fit_laplace(model, [rows], likelihood=Categorical(link="probit")), x[:5]
    cold, found, t = (
        laplace.with_prior(laplace.prior_precision),
        laplace.predict(x),
        laplace.temperature,
    )
    assert cold.temperature == 1 and t > 1
    assert torch.equal(cold.predict(x).variance, found.variance)
    close(found.mean, model(x), 1e-6)
    close(
        found.probs,
        (found.mean / t / (1 + np.pi / 8 * found.variance / t**2).sqrt()).softmax(1),
        1e-5,
    )
    draws = laplace.sample_functions(4000, rng=0)(x)
    for options in ({}, {"weight_samples": 2000}):
        close(
            laplace.predict(x, samples=4000, rng=1, **options).probs,
            (draws / t).softmax(2).mean(0),
            0.03,
        )


def test_what_is_given_stays_and_the_rest_is_chosen():
    model, rows, (x, y) = regression()
    fit = functools.partial(fit_laplace, model, [rows], likelihood="regression")
    default, with_prior, with_noise = fit(), fit(prior_precision=3.0), fit(noise_variance=0.7)
    assert with_prior.prior_precision == 3 and with_noise.noise_variance == pytest.approx(0.7)
    widths = (with_prior.noise_variance / (y - model(x)).square().mean(0)).sqrt()
    assert ((widths > 0.8) & (widths < 2)).all()
    again = fit(prior_precision=default.prior_precision, noise_variance=default.noise_variance)
    close(again.predict(x).total_variance, default.predict(x).total_variance, 1e-4)
    close(level_of(with_prior.tune()), level_of(default), 1e-5)
    assert "prior_precision: 3\n" in str(with_prior) and "chosen" not in str(again)
    assert str(default).count("(chosen)") == 2 and "RMSE on unseen rows" in str(default)
    with pytest.raises(bnncore.InvalidValueError, match=r"validation=.*leave_one_out=.*evidence"):
        again.tune()
    close(level_of(again.tune(leave_one_out=[rows])), level_of(default), 1e-3)
    with pytest.raises(bnncore.InvalidValueError, match="temperature is for classes"):
        default.with_prior(1.0, temperature=2.0)


def test_the_marginal_likelihood_does_not_depend_on_the_chosen_level():
    model, (x, y), _ = regression()
    single = nn.Sequential(model, nn.Linear(2, 1))
    fit = functools.partial(
        fit_laplace, single, [(x, y[:, 0])], likelihood="regression", subset="all"
    )
    given = fit(prior_precision=1.0, noise_variance=1.0)
    close(*(level_of(own.tune(method="evidence")) for own in (fit(), given)), 1e-3)
    with pytest.raises(bnncore.InvalidValueError, match="method"):
        given.tune(method="marglik")


def test_a_learnt_prior_takes_a_default_fit_of_several_outputs():
    model, rows, _ = regression(15)
    laplace = fit_laplace(model, [rows], likelihood="regression", subset="all")
    prior, updated = LearntPrior.of(model).update(laplace, rate=1)
    best = laplace.tune(per_layer=True)
    close(level_of(updated), level_of(best), 1e-3)
    close(prior.update(laplace)[0].noise_variance, best.noise_variance, 1e-3)


def test_other_likelihoods_take_the_evidence():
    model, (x, y), _ = regression(15)
    fit = functools.partial(fit_laplace, model, [(x, y.abs().round())], likelihood="poisson")
    default, given = fit(), fit(prior_precision=1.0)
    close(level_of(default), level_of(given.tune()), 1e-4)
    for factor in (0.9, 1.1):
        other = default.with_prior(default.prior_precision * factor)
        assert other.log_marginal_likelihood() < default.log_marginal_likelihood()
    assert "by the marginal likelihood" in str(default)


def test_the_level_is_saved_without_any_training_row(tmp_path):
    model, (x, y), (new, _), _ = classifier()
    laplace = fit_laplace(model, [(x, y)], likelihood="classification")
    bnncore.save(tmp_path / "file", laplace.with_prior(1.0))
    assert (tmp_path / "file").stat().st_size < x.numel() * 4 / 2
    assert len(pickle.dumps(laplace)) < len(pickle.dumps(model)) + x.numel() * 4 / 2
    loaded = attach(bnncore.load(tmp_path / "file"), model).tune()
    bnncore.save(tmp_path / "file", loaded)
    for own in (loaded, attach(bnncore.load(tmp_path / "file"), model), bnncore.convert(laplace)):
        assert str(own) == str(laplace)
        close(own.predict(new).probs, laplace.predict(new).probs, 1e-5)
    assert laplace.update([(x, y)]).temperature == laplace.temperature


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
def test_batches_frameworks_and_refilled_buffers_change_nothing(likelihood):
    model, (x, y) = (regression() if likelihood == "regression" else classifier())[:2]

    def refilled():
        inputs, targets = x[:50].clone(), y[:50].clone()
        for some in in_batches(x, y, 50):
            yield inputs.copy_(some[0]), targets.copy_(some[1])

    def apply(params, h):
        for index, (weight, bias) in enumerate(params):
            h = (h * (h > 0) if index else h) @ weight + bias
        return h

    params = [(own.weight.detach().numpy().T, own.bias.detach().numpy()) for own in model[::2]]
    wanted = level_of(fit_laplace(model, [(x, y)], likelihood=likelihood))
    found = fit_laplace(model, refilled(), likelihood=likelihood)
    np.testing.assert_allclose(level_of(found), wanted, rtol=1e-3)
    loader = iter([(x.numpy(), y.numpy())])
    found = bnn_adapters.jax.fit_laplace(apply, params, loader, likelihood=likelihood)
    np.testing.assert_allclose(level_of(found), wanted, rtol=1e-2)


@pytest.mark.parametrize("weight", [1e-3, 10.0])
def test_the_scale_of_the_sample_weights_leaves_the_intervals_as_wide(weight):
    model, (x, y), (new, _) = regression()
    found, wanted = (
        fit_laplace(model, [batch], likelihood="regression").predict(new).total_variance.mean(0)
        for batch in ((x, y, torch.full((len(x),), weight)), (x, y))
    )
    torch.testing.assert_close(found, wanted, rtol=0.15, atol=0)


def test_rows_of_weight_zero_and_ignored_labels_are_not_there():
    model, (x, y), (new, _), _ = classifier()
    fit = functools.partial(fit_laplace, model, likelihood="classification")
    wanted, wrong = level_of(fit([(x, y)])), torch.zeros(40, dtype=torch.long)
    for extra in (new[:40], wrong, torch.zeros(40)), (new[:40], wrong - 100):
        np.testing.assert_allclose(level_of(fit([extra, (x, y)])), wanted, rtol=1e-3)


@pytest.mark.parametrize("likelihood", ["regression", "classification", "poisson"])
def test_under_a_tracer_it_asks_for_the_numbers(likelihood, jax):
    x = np.random.default_rng(0).standard_normal((8, 3))
    y = np.arange(8) % 2 if likelihood == "classification" else np.ones((8, 2))

    def mean(w):
        fit = bnn_adapters.jax.fit_laplace
        return fit(lambda p, x: x @ p, w, [(x, y)], likelihood=likelihood).mean

    for transform in (jax.jit, jax.jacfwd):
        with pytest.raises(bnncore.InvalidValueError, match=r"tracer.*prior_precision="):
            transform(mean)(x[:3, :2])


def test_a_model_that_its_loader_sets_up_is_refused_and_not_guessed_at():
    model, (x, y), _ = regression()
    scale = [1.0]
    model = copy.deepcopy(model)
    model[1].register_forward_hook(lambda module, given, result: result * scale[0])

    def loader():
        for scale[0], batch in zip((1.0, 2.0, 1.0), in_batches(x, y), strict=True):
            yield batch

    with pytest.raises(bnncore.InvalidValueError, match=r"other outputs.*prior_precision="):
        fit_laplace(model, loader(), likelihood="regression")


@pytest.mark.parametrize("rows", [1, 2, 30])
@pytest.mark.parametrize("weights", [0.0, 1.0, 1e4])
def test_degenerate_fits_give_finite_levels(rows, weights):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(rows, 3)
    model[2].weight.data *= weights
    outputs = model(x).detach()
    for likelihood, y in (
        ("regression", outputs),
        ("regression", torch.ones(rows, 2)),
        ("classification", outputs.argmax(1)),
        ("classification", outputs.softmax(1)),
        ("binary", outputs > 0),
    ):
        laplace = fit_laplace(model, [(x, y)], likelihood=likelihood, subset="all")
        assert (level_of(laplace) > 0).all() and laplace.predict(x).log_prob(y).isfinite().all()


def test_the_samples_copies_add_up_to_all_rows_and_to_their_loss():
    rng = np.random.default_rng(0)
    margins = np.sort(rng.normal(8, 3, 60_000))
    logits, x = np.stack([margins, 0 * margins], 1), np.ones((60_000, 2, 1))
    summary = bnncore.Summary.of(x[:2], logits[:2], [0, 0], likelihood="classification")
    sample = ArraySample(summary, np.ones(1))
    for some in np.split(np.arange(60_000), 100):
        jacobians = {summary.layers[0][0]: bnncore.extend.DenseJacobian(x[some])}
        sample.add(Labelled(KnownRun(logits[some], (600, 2), jacobians), np.zeros(600), None))
    ((_, rows),) = sample.drawn(1500, 2 / 3)
    assert 1300 < len(rows.copies) <= 1500
    assert rows.copies.sum() == pytest.approx(60_000, rel=0.02)
    losses = np.logaddexp(0, -rows.outputs[:, 0, 0])
    assert rows.copies @ losses == pytest.approx(np.logaddexp(0, -margins).sum(), rel=0.02)
