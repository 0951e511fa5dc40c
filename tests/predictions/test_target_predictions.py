"""The predictive distributions of Poisson, Student-t and heteroscedastic targets, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import bnncore
from bnncore import LaplaceApproximation, MixturePrediction, Prediction, Summary, metrics
from bnncore.backend.inputs import accept
from bnncore.likelihoods import Heteroscedastic, Poisson, StudentT

Z = np.linspace(-8, 8, 161)
WEIGHTS = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()
PAIR = np.array([[0.5, -0.3], [-0.3, 0.25]])


def predicted(likelihood, mean, covariance, like=None, **options):
    """Rows with these outputs' means ``(n, c)`` and covariances, from a posterior N(0, I)."""
    mean = np.asarray(mean, float).reshape(len(mean), -1)
    n, c = mean.shape
    covariance = np.broadcast_to(np.reshape(covariance, (-1, c, c)), (n, c, c))
    root = np.sqrt(covariance) if c == 1 else np.linalg.cholesky(covariance)
    convert = like or np.asarray
    none = map(convert, (np.zeros((1, c, c)), np.zeros((1, c)), np.zeros(1)))
    posterior = LaplaceApproximation.from_summary(
        convert(np.zeros(c)), Summary.of(*none, likelihood=likelihood)
    )
    flat = (root[:, 0], mean[:, 0]) if c == 1 else (root, mean)
    return posterior.predict(*map(convert, flat), **options)


def from_passes(likelihood, draws):
    call, (draws,) = accept(draws=draws)
    return likelihood.predict_from_draws(call, draws, None)


def single(x):
    return torch.tensor(x, dtype=torch.float32)


def mixture(name):
    """A prediction of one target, and SciPy's distributions and weights whose mixture it is."""
    draws = np.random.default_rng(0).normal(size=(7, 1, 2))
    even, pair = np.full(7, 1 / 7), np.linalg.cholesky(PAIR) @ [np.repeat(Z, 161), np.tile(Z, 161)]
    return {
        "poisson": lambda: (
            predicted("poisson", [3.0], 0.25),
            stats.poisson(np.exp(3 + Z / 2)),
            WEIGHTS,
        ),
        "student": lambda: (
            predicted(StudentT(5, 2), [1.0], 4.0),
            stats.t(5, 1 + 2 * Z, 2),
            WEIGHTS,
        ),
        "pair": lambda: (
            predicted("heteroscedastic", [[1.0, 0.2]], PAIR),
            stats.norm(1 + pair[0], np.exp(0.2 + pair[1])),
            np.outer(WEIGHTS, WEIGHTS).ravel(),
        ),
        "poisson passes": lambda: (
            from_passes(Poisson(), 3 + draws[..., 0]),
            stats.poisson(np.exp(3 + draws[:, 0, 0])),
            even,
        ),
        "student passes": lambda: (
            from_passes(StudentT(5, 0.5), draws[..., 0]),
            stats.t(5, draws[:, 0, 0], 0.5),
            even,
        ),
        "pair passes": lambda: (
            from_passes(Heteroscedastic(), draws),
            stats.norm(draws[:, 0, 0], np.exp(draws[:, 0, 1])),
            even,
        ),
        "gaussians": lambda: (
            MixturePrediction.of(draws[..., 0], draws[..., 1] ** 2, np.full((7, 1), 0.5)),
            stats.norm(draws[:, 0, 0], np.sqrt(draws[:, 0, 1] ** 2 + 0.5)),
            even,
        ),
        "gaussian": lambda: (predicted("regression", [1.0], 3.0), stats.norm([1], [2]), np.ones(1)),
    }[name]()


MIXTURES = ["poisson", "student", "pair", "gaussians", "gaussian"]
MIXTURES += [f"{name} passes" for name in MIXTURES[:3]]


@pytest.mark.parametrize("name", MIXTURES)
def test_a_prediction_is_the_mixture_over_the_outputs(name):
    prediction, members, weights = mixture(name)
    counts = name.startswith("poisson")

    def cdf(y):
        return members.cdf(np.asarray(y)[..., None]) @ weights

    for y in (0, 4, 45) if counts else (-3, 1, 6):
        density = (members.pmf if counts else members.pdf)(y) @ weights
        np.testing.assert_allclose(prediction.log_prob([y]), np.log(density), rtol=1e-7)
        np.testing.assert_allclose(prediction.cdf([y]), cdf(y), rtol=1e-7)
    mean = members.mean() @ weights
    variance = (members.var() + (members.mean() - mean) ** 2) @ weights
    np.testing.assert_allclose(prediction.target_mean, mean, atol=1e-9)
    np.testing.assert_allclose(prediction.total_variance, variance, rtol=1e-7)
    for level in (0.2, 0.9, 0.999):
        ends = np.concatenate(prediction.interval(level))
        tails = np.array([1 - level, 1 + level]) / 2
        if counts:
            assert (ends == ends.round()).all()
            assert ((cdf(ends - 1) < tails) & (tails <= cdf(ends))).all()
        else:
            np.testing.assert_allclose(cdf(ends), tails, atol=1e-8)
    draws = prediction.sample_targets(20_000, rng=0)[:, 0]
    points = np.quantile(draws, np.linspace(0.005, 0.995, 30), method="lower")
    assert np.abs((draws[:, None] <= points).mean(0) - cdf(points)).max() < 1.8 / 20_000**0.5


@pytest.mark.parametrize("name", MIXTURES)
def test_crps_is_its_integral(name):
    prediction, members, weights = mixture(name)
    for y in (0, 31, 33, 200) if name.startswith("poisson") else (1.5, -40):
        if name.startswith("poisson"):
            k = np.arange(700)
            wanted = ((members.cdf(k[:, None]) @ weights - (k >= y)) ** 2).sum()
        else:
            points, shares = np.polynomial.legendre.leggauss(16)
            edges = np.sort([y, -1e3, -100, -20, -8, -4, -2, 0, 2, 4, 8, 20, 100, 1e3])
            half = np.diff(edges)[:, None] / 2
            x = edges[:-1, None] + half * (points + 1)
            wanted = (half * shares * (members.cdf(x[..., None]) @ weights - (x > y)) ** 2).sum()
        np.testing.assert_allclose(metrics.crps(prediction, [y]), wanted, rtol=3e-6)


@pytest.mark.parametrize(("like", "tolerance"), [(None, 1e-9), (single, 2e-5)])
def test_large_counts_tiny_variances_and_far_tails(like, tolerance):
    rows = [(2, 9, 1e6), (13.75, 1, 1e6), (-20, 100, 0), (0, 2**-30, 3), (1, 0, 3), (0, 2**-4, 900)]
    mean, variance, y = np.transpose(rows)
    wanted = []
    for m, v, k in rows:
        f = m + v**0.5 * np.linspace(-30, 30, 400_001)
        logs = k * f - np.exp(f) - special.gammaln(k + 1) - np.linspace(-30, 30, 400_001) ** 2 / 2
        wanted.append(special.logsumexp(logs) + np.log(60 / 400_000 / (2 * np.pi) ** 0.5))
    found = predicted(Poisson(), mean, variance, like).log_prob((like or np.asarray)(y))
    np.testing.assert_allclose(found, wanted, rtol=tolerance)


@pytest.mark.parametrize("like", [None, single])
def test_intervals_of_counts_at_both_extremes(like):
    log_rates = np.array([-30, -2, 0, 3, 9.0])
    found = predicted(Poisson(), log_rates, 0.0, like).interval(0.9)
    np.testing.assert_array_equal(found, stats.poisson.interval(0.9, np.exp(log_rates)))
    assert not np.signbit(np.asarray(found[0])).any()
    lower, upper = predicted(Poisson(), [25.0, 0.0], [4.0, 1e6], like).interval(0.9)
    wanted = stats.lognorm.interval(0.9, 2, scale=np.exp(25))
    np.testing.assert_allclose([lower[0], upper[0]], wanted, rtol=1e-5)
    assert (lower[1], upper[1]) == (0, np.inf)


@pytest.mark.parametrize("log_rate", [-3, 1, 2.76, 2.78, 5, 14])
def test_a_draw_of_a_count_is_the_exact_quantile(log_rate):
    z = np.linspace(-5, 5, 301)
    found = Poisson().draw_targets(np.full((301, 1), float(log_rate)), np.stack([z, z], axis=1))
    np.testing.assert_array_equal(found, stats.poisson.ppf(stats.norm.cdf(z), np.exp(log_rate)))


@pytest.mark.parametrize("degrees", [0.5, 1, 2, 300, 1e9])
def test_student_t_at_any_degrees(degrees):
    known, y = stats.t(degrees, 1, 0.5), np.array([1.0, 3, -9])
    for prediction in (
        predicted(StudentT(degrees, 0.5), [1.0] * 3, 0.0),
        from_passes(StudentT(degrees, 0.5), np.ones((2, 3))),
    ):
        np.testing.assert_allclose(prediction.log_prob(y), known.logpdf(y), rtol=1e-6)
        ends = np.array(prediction.interval(0.999999))[:, 0]
        np.testing.assert_allclose(ends, known.interval(0.999999), rtol=1e-6)
        np.testing.assert_allclose(
            prediction.total_variance, known.var() if degrees > 2 else np.inf
        )
    if degrees <= 1:
        with pytest.raises(bnncore.InvalidValueError, match="no mean"):
            _ = prediction.target_mean


def test_cauchy_noise_gives_the_voigt_profile_and_a_finite_crps():
    y = np.array([0, 3, 30, 1e6])
    found = predicted(StudentT(1, 0.01), [0.0] * 4, 25.0).log_prob(y)
    np.testing.assert_allclose(found, np.log(special.voigt_profile(y, 5, 0.01)), rtol=1e-9)
    wanted = 2 * integrate.quad(lambda x: stats.cauchy.sf(x) ** 2, 0, np.inf)[0]
    np.testing.assert_allclose(predicted(StudentT(1), [0.0], 0.0).crps([0]), wanted, rtol=1e-6)
    with pytest.raises(bnncore.InvalidValueError, match="CRPS is infinite"):
        predicted(StudentT(0.5), [0.0], 0.0).crps([0])


@pytest.mark.parametrize("rates", [(1e-3, 2), (50, 50.01, 51), (3, 4000, 90_000)])
def test_crps_of_counts_whose_passes_are_close_or_far_apart(rates):
    k = np.arange(100_000 if rates[-1] > 99 else 200)
    wanted = ((special.pdtr(k[:, None], rates).mean(1) - (k >= 40)) ** 2).sum()
    found = from_passes(Poisson(), np.log(rates)[:, None]).crps([40])
    np.testing.assert_allclose(found, wanted, rtol=1e-7)


def test_crps_of_a_rare_count():
    prediction = predicted(Poisson(), [-6.0], 0.0)
    np.testing.assert_allclose(prediction.crps([1]), np.exp(-2 * np.exp(-6)), rtol=1e-9)


def test_crps_of_cauchy_passes_that_are_far_apart():
    def at(gap, scale):  # what a gap adds to E |X|
        return 2 / np.pi * (gap * np.arctan(gap / scale) - scale * np.log1p((gap / scale) ** 2) / 2)

    wanted = np.log(4) / np.pi + (at(3, 1) + at(997, 1)) / 2 - at(1000, 2) / 4
    np.testing.assert_allclose(
        from_passes(StudentT(1), [[0.0], [1e3]]).crps([3]), wanted, rtol=1e-8
    )


def test_joint_draws_of_targets_share_their_function():
    draws = predicted(Poisson(), [2.0, 2.0], 0.25, joint=True).sample_targets(4000, rng=0)
    wanted = stats.lognorm.var(0.5, scale=np.exp(2))
    np.testing.assert_allclose(np.cov(draws.T)[0, 1], wanted, rtol=0.15)


def test_fractional_coverage_of_counts_is_the_level():
    y = stats.poisson.ppf((np.arange(500) + 0.5) / 500, 1.5)
    prediction = predicted(Poisson(), np.full(500, np.log(1.5)), 0.0)
    plain = metrics.interval_coverage(prediction, y, level=0.9)
    assert plain == pytest.approx(stats.poisson.cdf(4, 1.5), abs=0.002)
    fractional = metrics.interval_coverage(prediction, y, level=0.9, fractional=True)
    assert fractional == pytest.approx(0.9, abs=0.002)
    assert metrics.log_loss(prediction, y) == pytest.approx(-stats.poisson.logpmf(y, 1.5).mean())
    assert prediction.cdf(y * 0 - 1).max() == 0


@pytest.mark.parametrize("likelihood", [Poisson(), StudentT(3, 0.5), Heteroscedastic()], ids=repr)
def test_gradients_in_the_outputs_and_the_jacobian(likelihood):
    c, rng = 1 + likelihood.paired_outputs, np.random.default_rng(0)
    j, f, y = (torch.tensor(x) for x in (rng.normal(size=(2, c, 3)), rng.random((2, c)), [0.0, 3]))
    summary = Summary.of(j, f, y, likelihood=likelihood)
    posterior = LaplaceApproximation.from_summary(j[0, 0], summary)

    def scores(j, f):
        prediction = posterior.predict(j, f)
        found = prediction.log_prob(y), prediction.cdf(y), prediction.crps(y)
        return sum(x.sum() for x in (*found, *prediction.interval(0.8)))

    inputs = j.clone().requires_grad_(), f.clone().requires_grad_()
    assert torch.autograd.gradcheck(scores, inputs, atol=1e-5, rtol=1e-4, fast_mode=True)


def test_a_fit_and_its_prediction_trace(jax):
    rng = np.random.default_rng(0)
    j, f, y = rng.normal(size=(2, 5, 2, 3)), rng.normal(size=(2, 5, 2)), rng.normal(size=(2, 5))

    def predict(j, f, y):
        summary = Summary.of(j, f, y, likelihood="heteroscedastic")
        prediction = LaplaceApproximation.from_summary(j[0, 0], summary).predict(j, f)
        return prediction, prediction.log_prob(y), prediction.interval(0.9)[1]

    whole, *found = jax.jit(jax.vmap(predict))(j, f, y)
    assert isinstance(whole, bnncore.TargetPrediction)
    np.testing.assert_allclose([x[1] for x in found], predict(j[1], f[1], y[1])[1:], rtol=1e-9)


def test_an_interval_under_torchs_vmap():
    rates = torch.tensor([[0.5], [40.0]])
    found = torch.vmap(lambda f: from_passes(Poisson(), f[None]).interval(0.9))(rates.log())
    np.testing.assert_array_equal(found, stats.poisson.interval(0.9, rates))


def test_what_has_no_meaning_is_refused():
    counts = predicted(Poisson(), [0.0], 1.0)
    for call in (counts.log_prob, counts.crps, lambda y: metrics.interval_coverage(counts, y)):
        with pytest.raises(bnncore.InvalidValueError, match="must be counts"):
            call([0.5])
    with pytest.raises(bnncore.InvalidValueError, match="real values and counts"):
        metrics.crps(predicted("binary", [0.0], 1.0), [1])
    with pytest.raises(bnncore.InvalidValueError, match="noise_variance is for"):
        predicted(StudentT(), [0.0], 1.0, noise_variance=2.0)
    with pytest.raises(bnncore.InvalidValueError, match="far tails decide"):
        predicted(Poisson(), [0.0], 400.0).crps([1])
    assert Prediction.from_draws([[2.0], [2.0]]).crps([5.0]) == 3


@pytest.mark.parametrize(("centre", "spread"), [(1, 0), (1, 1e-3), (1, 0.3), (-3, 1), (5, 0.05)])
def test_the_crps_of_many_counts_is_its_sum_and_needs_few_pairs(centre, spread, monkeypatch):
    pairs, own = [], Poisson.pair_distance
    normal = np.random.default_rng(0).standard_normal((300, 3))
    draws, y = torch.tensor(centre + spread * normal, requires_grad=True), torch.tensor([0, 3, 160])
    counts = torch.arange(400).double()[:, None, None]
    cdf = (counts * draws - draws.exp() - torch.lgamma(counts + 1)).exp().cumsum(0).mean(1)
    wanted = ((cdf - (counts[:, 0] >= y).double()) ** 2).sum(0)

    def counted(*arguments):
        pairs.append((found := own(*arguments)).numel())
        return found

    monkeypatch.setattr(Poisson, "pair_distance", counted)
    found = Prediction.from_draws(draws, likelihood=Poisson()).crps(y)
    assert sum(pairs) < 3 * 300**2 / 10
    torch.testing.assert_close(found, wanted, rtol=1e-8, atol=0)
    slopes = (torch.autograd.grad(x.sum(), draws)[0] for x in (found, wanted))
    torch.testing.assert_close(*slopes, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("gap", [1e-5, 1e-3, 1e-2])
def test_the_distance_of_two_counts_whose_rates_nearly_agree(gap):
    logs, counts = np.array([[1.0], [1.0 + gap]]), np.arange(60)
    first, second = stats.poisson.pmf(counts, np.exp(logs))
    wanted = first @ abs(counts[:, None] - counts) @ second
    np.testing.assert_allclose(Poisson().pair_distance(*logs), wanted, rtol=1e-9)


@pytest.mark.parametrize("likelihood", [StudentT(1.5, 0.4), StudentT(), Heteroscedastic()])
@pytest.mark.parametrize("spread", [0.0, 0.2, 30.0])
def test_the_crps_of_many_draws_is_that_of_all_their_pairs(likelihood, spread):
    draws = np.random.default_rng(0).standard_normal((150, 2, 2)) * [spread, 0.2]
    outputs, y = draws if likelihood.paired_outputs else draws[..., :1], np.array([0.3, -40.0])
    pairs = likelihood.pair_distance(outputs[:, None], outputs).mean((0, 1))
    given = draws if likelihood.paired_outputs else draws[..., 0]
    found = Prediction.from_draws(given, likelihood=likelihood).crps(y)
    np.testing.assert_allclose(
        found, likelihood.target_distance(outputs, y).mean(0) - pairs / 2, 1e-11
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["Poisson", "StudentT", "Gamma", "NegativeBinomial"])
def test_torch_has_the_same_tails_with_and_without_a_gradient(name, dtype):
    likelihood = getattr(bnncore.likelihoods, name)()
    shape = (5, 4, 2) if likelihood.paired_outputs else (5, 4)
    draws = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    plain, tracked = (
        Prediction.from_draws(x, likelihood=likelihood).cdf(torch.tensor([1, 2, 3, 9]))
        for x in (draws, draws.clone().requires_grad_())
    )
    assert tracked.requires_grad
    torch.testing.assert_close(plain, tracked.detach())
