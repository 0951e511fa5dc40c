"""The likelihoods of counts, amounts and bounded values, held to SciPy and to autograd."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import bnncore
from bnncore import metrics
from bnncore.backend.inputs import accept
from bnncore.likelihoods import Bounded, Gamma, NegativeBinomial, TwoPart


class Law:
    """SciPy's distribution of a target at known outputs."""

    def __init__(self, likelihood, outputs):
        self.low, self.high, self.some = 0.0, np.inf, 1.0
        self.discrete = isinstance(likelihood, NegativeBinomial)
        if isinstance(likelihood, Bounded):
            self.law = stats.norm(outputs[0], np.exp(outputs[1]))
            self.low, self.high = likelihood.support
            return
        mean, shape = np.exp(outputs[0]), np.exp(-outputs[1])
        self.law = stats.gamma(shape, scale=mean / shape)
        if self.discrete:
            self.law = stats.nbinom(shape, shape / (shape + mean))
        if isinstance(likelihood, TwoPart):
            self.some = special.expit(outputs[2])

    def cdf(self, y):
        inside = 1 - self.some + self.some * self.law.cdf(y)
        return np.where(y < self.low, 0, np.where(y >= self.high, 1, inside))

    def log_prob(self, y):
        if self.discrete:
            return self.law.logpmf(y)
        if y == self.low:
            return self.law.logcdf(y) if self.some == 1 else np.log1p(-self.some)
        return self.law.logsf(y) if y == self.high else np.log(self.some) + self.law.logpdf(y)

    def integral(self, function, cut):
        """Of a function over the support."""
        if self.discrete:
            return function(np.arange(self.law.isf(1e-14) + cut + 2)).sum()
        ends = self.law.ppf([1e-15, 1e-3, 0.1, 0.5, 0.9, 0.999, 1 - 1e-15])
        ends = np.unique(np.clip([*ends, cut, 0], self.low, self.high))
        pieces = zip(ends, ends[1:], strict=False)  # noqa: RUF007
        return sum(integrate.quad(function, *piece, epsabs=1e-13)[0] for piece in pieces)


CASES = [
    (NegativeBinomial(), [1.0, 0.0], [0, 1, 17]),
    (NegativeBinomial(), [-2.0, 2.5], [0, 3, 60]),
    (NegativeBinomial(), [6.0, -7.0], [350, 400, 480]),
    (NegativeBinomial(), [5.0, 1.0], [0, 90, 2000]),
    (Gamma(), [0.5, 0.0], [0.01, 1.0, 9.0]),
    (Gamma(), [9.0, -6.0], [7000.0, 8100.0]),
    (Gamma(), [-3.0, 2.0], [1e-9, 0.1, 2.0]),
    (TwoPart(), [3.0, -0.5, 0.7], [0.0, 5.0, 80.0]),
    (TwoPart(), [3.0, 0.8, -3.5], [0.0, 30.0]),
    (Bounded(0, 100), [85.0, 3.0], [0.0, 60.0, 100.0]),
    (Bounded(0, 1), [1.6, -1.0], [0.5, 1.0]),
    (Bounded(0, 1), [0.3, 1.5], [0.0, 0.5]),
    (Bounded(2, None), [1.0, 0.0], [2.0, 3.0]),
    (Bounded(None, 2), [-30.0, 0.0], [-31.0, 2.0]),
]
each_case = pytest.mark.parametrize(("likelihood", "outputs", "targets"), CASES, ids=str)
each_library = pytest.mark.parametrize("array", [np.array, torch.tensor], ids=["numpy", "torch"])


def known(likelihood, outputs, rows, array=np.array):
    draws = array(np.tile(outputs, (1, rows, 1)))
    return likelihood.predict_from_draws(accept(like=draws)[0], draws, None)


@each_case
@each_library
def test_a_prediction_at_known_outputs_is_scipys(likelihood, outputs, targets, array):
    law, own = Law(likelihood, outputs), known(likelihood, outputs, len(targets), array)
    y = array(np.array(targets, float))
    np.testing.assert_allclose(own.log_prob(y), [*map(law.log_prob, targets)], 1e-9, 1e-12)
    for step in (0, -0.5, 0.5):
        np.testing.assert_allclose(own.cdf(y + step), law.cdf(np.add(targets, step)), 1e-6, 1e-14)
    scores = [law.integral(lambda x, y=y: (law.cdf(x) - (x >= y)) ** 2, y) for y in targets]
    np.testing.assert_allclose(own.crps(y), scores, 1e-4)
    for chance in (0.001, 0.3, 0.95):
        inner = np.clip((chance - 1 + law.some) / law.some, 1e-300, 1)
        wanted = np.clip(law.law.ppf(inner), law.low, law.high)
        np.testing.assert_allclose(own.quantile(chance), wanted, 1e-5, 1e-12)
    mean = law.integral(lambda x: (x >= 0) - law.cdf(x), 0) + max(law.low, 0)
    np.testing.assert_allclose(own.target_mean, mean, 1e-6)
    step = law.discrete / 2
    square = law.integral(lambda x: 2 * (x + step) * ((x >= 0) - law.cdf(x)), 0)
    np.testing.assert_allclose(own.total_variance, square + max(law.low, 0) ** 2 - mean**2, 1e-4)


@each_case
def test_draws_follow_the_law_and_the_curvature_is_their_gradients_covariance(
    likelihood, outputs, targets
):
    law, y = Law(likelihood, outputs), known(likelihood, outputs, 1).sample_targets(40_000, rng=0)
    levels = np.quantile(y, [0, 0.05, 0.3, 0.5, 0.9, 0.99, 1], method="lower")
    np.testing.assert_allclose((y <= levels).mean(0), law.cdf(levels), atol=0.01)
    gradients = likelihood.gradient(np.tile(outputs, (len(y), 1)), y[:, 0])
    root = likelihood.fisher_root(np.array([outputs]), y[0])
    root = np.diag(root.scale[0]) if hasattr(root, "scale") else root[0]
    products = gradients[:, :, None] * gradients[:, None, :]
    assert (abs(root @ root.T - products.mean(0)) <= 4 * products.std(0) / 200 + 1e-12).all()


@each_case
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-3)])
def test_the_gradient_is_that_of_autograd(likelihood, outputs, targets, dtype, tolerance):
    wide = torch.tensor([outputs] * len(targets), dtype=torch.float64, requires_grad=True)
    y = torch.tensor(targets, dtype=torch.float64)
    (wanted,) = torch.autograd.grad(likelihood.log_prob(wide, y).sum(), wide)
    found = likelihood.gradient(wide.detach().to(dtype), y.to(dtype))
    torch.testing.assert_close(found.double(), wanted, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("mean", [0.02, 3.0, 500.0])
@pytest.mark.parametrize("shape", [0.05, 2.0, 300.0])
def test_the_information_of_a_counts_dispersion_is_its_sum(mean, shape):
    law = stats.nbinom(shape, shape / (shape + mean))
    counts = np.arange(law.isf(1e-15) + 1)
    wanted = shape**2 * (law.sf(counts) / (shape + counts) ** 2).sum() - shape * mean / (
        shape + mean
    )
    root = NegativeBinomial().fisher_root(np.log([[mean, 1 / shape]]), np.zeros(1))
    assert root.scale[0, 1] ** 2 == pytest.approx(wanted, rel=1e-4, abs=1e-12)


@pytest.mark.parametrize(
    ("likelihood", "width"),
    [
        ("negative_binomial", 2),
        (NegativeBinomial(0.4), 1),
        ("gamma", 2),
        (Gamma(0.4), 1),
        ("two_part", 3),
        (Bounded(0, 4), 2),
    ],
    ids=str,
)
def test_a_posterior_predicts_the_mixture_over_its_correlated_outputs(likelihood, width, tmp_path):
    rng = np.random.default_rng(0)
    weights, y = rng.normal(0, 0.3, 2), rng.integers(1, 4, 12).astype(float)
    jacobian = rng.normal(size=(12, width, 2))  # fewer weights than outputs correlate those
    outputs = jacobian @ weights
    summary = bnncore.Summary.of(jacobian, outputs, y, likelihood=likelihood)
    bnncore.save(tmp_path / "file", bnncore.LaplaceApproximation.from_summary(weights, summary))
    posterior = bnncore.load(tmp_path / "file")
    found, y = posterior.predict(jacobian, outputs), y[:, None] if width == 1 else y
    draws = np.einsum("ncd,sd->snc", jacobian, posterior.sample(20_000, rng=0))
    wanted = summary.likelihood.predict_from_draws(accept(like=draws)[0], draws, None)
    np.testing.assert_array_equal(found.mean, outputs)
    np.testing.assert_allclose(found.log_prob(y), wanted.log_prob(y), atol=0.05)
    np.testing.assert_allclose(found.cdf(y), wanted.cdf(y), atol=0.01)
    np.testing.assert_allclose(found.target_mean, wanted.target_mean, rtol=0.04)
    tuned = posterior.tune(validation=[(jacobian, outputs, y)])
    assert metrics.log_loss(tuned.predict(jacobian, outputs), y) <= metrics.log_loss(found, y)


@pytest.mark.parametrize("case", [CASES[7], CASES[9], CASES[11]], ids=str)
def test_fractional_coverage_allows_for_point_masses(case):
    own = known(*case[:2], 4000)
    y = own.sample_targets(1, rng=0)[0]
    assert metrics.interval_coverage(own, y, level=0.8) > 0.88
    fair = metrics.interval_coverage(own, y, level=0.8, fractional=True)
    assert fair == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(
    ("likelihood", "width", "y", "words"),
    [
        ("gamma", 2, 0.0, "two_part"),
        ("two_part", 3, -1.0, "negative|at least 0"),
        ("two_part", 2, 1.0, "three outputs"),
        ("negative_binomial", 2, 0.5, "counts"),
        ("bounded", 2, 1.5, "from 0 to 1"),
    ],
)
def test_impossible_targets_are_refused(likelihood, width, y, words):
    with pytest.raises(bnncore.BnnError, match=words):
        bnncore.negative_log_likelihood(np.zeros((1, width)), [y], likelihood=likelihood)


def test_the_crps_of_a_target_outside_the_support_adds_its_distance():
    first, second, third = known(Gamma(1.0), [0.0], 3).crps([[-2.0], [0.0], [1e-9]])
    assert first == pytest.approx(2.5) and second == pytest.approx(0.5) == third


def test_impossible_settings_are_refused():
    for make in (lambda: Bounded(1, 1), lambda: Bounded("0", 1), lambda: Gamma(0.0)):
        with pytest.raises(bnncore.InvalidValueError):
            make()


def uncertain(likelihood, mean, deviations):
    """The prediction for independent Gaussian outputs."""
    unit, y = np.eye(len(mean))[None], np.ones(1)
    summary = bnncore.Summary.of(0 * unit, np.zeros((1, len(mean))), y, likelihood=likelihood)
    posterior = bnncore.LaplaceApproximation.from_summary(np.zeros(len(mean)), summary)
    return posterior.predict(unit * deviations, np.array([mean]))


@pytest.mark.parametrize(
    ("likelihood", "spread", "y", "slack"),
    [
        (Gamma(), -4.6, 25.0, 0.3),
        (NegativeBinomial(), -2, 40, 0.02),
        (Bounded(-9, 9), -1, 3.5, 0.02),
    ],
)
def test_the_tails_of_a_wide_posterior_are_not_cut_off(likelihood, spread, y, slack):
    prediction, first = uncertain(likelihood, [0, spread], [1, 0]), np.linspace(-8, 8, 4001)
    law, weights = Law(likelihood, (first, spread)), special.softmax(-(first**2) / 2)
    wanted = special.logsumexp(law.log_prob(y), b=weights)
    assert prediction.log_prob([y])[0] == pytest.approx(wanted, abs=slack)
    upper = prediction.quantile(0.9999)[0]
    assert 1 - law.cdf(upper) @ weights == pytest.approx(1e-4, rel=slack + 0.03)


def test_the_mean_of_a_wide_posterior_is_log_normal():
    assert uncertain(Gamma(), [0, 0], [2, 0.3]).target_mean[0] == pytest.approx(np.exp(2), rel=3e-3)
