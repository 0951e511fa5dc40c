import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sklearn

import bnncore as bnn
from bnncore import metrics

RNG = np.random.default_rng(0)
PROBS, LABELS = RNG.dirichlet(np.ones(3), 50), RNG.integers(0, 3, 50)


def test_scores_equal_scikit_learns():
    assert metrics.log_loss(PROBS, LABELS) == pytest.approx(sklearn.log_loss(LABELS, PROBS))
    assert metrics.brier_score(PROBS, LABELS[:, None]) == pytest.approx(
        sklearn.brier_score_loss(LABELS, PROBS)
    )
    p, yes = PROBS[:, 0], LABELS == 0
    assert metrics.log_loss(p, yes) == pytest.approx(sklearn.log_loss(yes, p))
    assert metrics.brier_score(p[:, None], yes) == pytest.approx(sklearn.brier_score_loss(yes, p))
    assert metrics.log_loss([[1, 0]], [0]) == 0
    assert metrics.log_loss([[1, 0]], [1]) == np.inf


def test_calibration_by_hand():
    probs, labels = [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4], [0, 1]], [0, 0, 0, 1]
    count, confidence, accuracy = metrics.reliability(probs, labels, bins=4)
    np.testing.assert_allclose(
        [count, confidence, accuracy], [[0, 0, 1, 3], [0, 0, 0.6, 0.9], [0, 0, 1, 2 / 3]]
    )
    assert metrics.calibration_error(probs, labels, bins=4) == pytest.approx((0.4 + 0.7) / 4)


@pytest.mark.parametrize(
    ("probs", "words"), [(np.log(PROBS), "not logits"), (PROBS / 2, "row sum")]
)
def test_what_is_no_probability_is_refused(probs, words):
    with pytest.raises(bnn.InvalidValueError, match=words):
        metrics.log_loss(probs, LABELS)


def test_entropy_parts_of_one_logit():
    summary = bnn.Summary.of([[1.0]], [0.0], [1], likelihood="binary")
    posterior = bnn.LaplaceApproximation.from_summary(
        [0], summary, prior_precision=0.75
    )  # variance 1
    prediction = posterior.predict([[2.0], [0.0]], [1.0, 1.0], samples=200_000, rng=0)
    logit = stats.norm(1, 2)
    data = logit.expect(lambda z: stats.bernoulli.entropy(special.expit(z)))
    total = stats.bernoulli.entropy(logit.expect(special.expit))
    parts = metrics.entropy_parts(prediction)
    np.testing.assert_allclose([x[0] for x in parts], [total, data, total - data], atol=3e-3)
    assert parts.model[1] == pytest.approx(0, abs=1e-9)
    with pytest.raises(bnn.InvalidValueError, match="samples="):
        metrics.entropy_parts(posterior.predict([[2.0]], [1.0]))


@pytest.mark.filterwarnings("error")
def test_a_gap_between_a_mixtures_members_overflows_nothing():
    far = np.linspace(30, 45, 61)
    mixture = bnn.MixturePrediction.of(np.stack([-far, far]), np.ones((2, 61)), np.zeros((2, 1)))
    np.testing.assert_allclose(mixture.interval(0.9)[1], far + stats.norm.ppf(0.9))


def test_a_mixture_has_its_own_density_and_interval():
    means, variances = np.array([[-3.0, 0], [4, 1]]), np.array([[1.0, 0.1], [4, 9]])
    mixture, members = (
        bnn.MixturePrediction.of(means, variances, np.full((2, 1), 0.5)),
        stats.norm(means, np.sqrt(variances + 0.5)),
    )
    np.testing.assert_allclose(
        mixture.log_prob([0.5, 2]), np.log(members.pdf([0.5, 2]).mean(axis=0))
    )
    for bound, share in zip(mixture.interval(0.9), (0.05, 0.95), strict=True):
        np.testing.assert_allclose(members.cdf(bound).mean(axis=0), share)
    np.testing.assert_allclose(
        mixture.total_variance, members.moment(2).mean(axis=0) - means.mean(axis=0) ** 2
    )
    assert metrics.interval_coverage(mixture, [0, 100]) == 0.5
    with pytest.raises(bnn.InvalidValueError, match="level"):
        mixture.interval(95)
