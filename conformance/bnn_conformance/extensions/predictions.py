"""The check of a likelihood's predictions: their tails, quantiles and moments fit its density."""

import itertools

import numpy as np

from bnn_conformance.extensions.common import Host, beside, host, require
from bnncore import ClassPrediction, Prediction
from bnncore.backend.inputs import accept
from bnncore.extend import Array, Likelihood, Moments
from bnncore.predictions.base import OutputPrediction

_DRAWS, _CHANCES = 20_000, np.linspace(0.02, 0.98, 13)
_VARIANCE = 0.1  # of each uncertain output


class _Row:
    """The prediction of one target, from `outputs` ``(p,)`` that each have this `variance`."""

    def __init__(self, likelihood: Likelihood, outputs: Host, variance: float, like: Array) -> None:
        self.likelihood, self.outputs, self.variance, self.like = (
            likelihood,
            outputs,
            variance,
            like,
        )

    def copies(self, count: int) -> Prediction:
        mean = beside(np.tile(self.outputs, (count, 1)), self.like)
        variance = 0 * mean + self.variance
        share = 1 - 1 / len(self.outputs) if self.likelihood.paired_outputs else 1.0
        moments = Moments(mean, variance, share * variance, None, None)
        return self.likelihood.predict(accept(like=mean)[0], moments, None)

    def at(self, method: str, y: Host) -> Host:
        found = getattr(self.copies(y.size), method)(beside(y.ravel(), self.like))
        return host(found).reshape(y.shape)


def _check_tails(row: _Row, draws: Host, who: str) -> None:
    points = np.unique(np.quantile(draws, _CHANCES, method="lower"))
    found, shares = row.at("cdf", points), (draws[:, None] <= points).mean(axis=0)
    require(
        np.abs(found - shares).max() < 0.02,
        f"{who} cdf and sample_targets disagree. See that target_tail is P(Y <= y) where side is "
        "-1 and P(Y > y) where it is 1, and check any draw_targets.",
    )
    beyond = row.at("cdf", np.array([draws.min(), draws.max()]) + np.ptp(draws) * np.array([-1, 1]))
    require(
        np.abs(beyond - [0, 1]).max() < 0.02,
        f"{who} cdf is {beyond[0]:.4g} below all draws, and {beyond[1]:.4g} above them. If the "
        "targets have a limit, declare it: support = low, high.",
    )
    if row.copies(1).discrete:
        counts = np.arange(min(points[-1], 2000) + 1)
        masses, wanted = np.cumsum(np.exp(row.at("log_prob", counts))), row.at("cdf", counts)
    else:  # the last point may hold a mass of its own
        nodes, weights = np.polynomial.legendre.leggauss(12)
        half = np.diff(points[1:-1])[:, None] / 2
        densities = np.exp(row.at("log_prob", points[1:-2, None] + half * (1 + nodes)))
        masses, wanted = (half * densities) @ weights, np.diff(found[1:-1])
    require(
        np.abs(masses - wanted).max(initial=0) < 1e-3,
        f"{who} log_prob does not add up to its cdf. Check target_tail, and its constant.",
    )


def _check_summaries(row: _Row, draws: Host, who: str) -> None:
    one, slack = row.copies(1), 0.02
    for chance in 0.05, 0.5, 0.95:
        point = host(one.quantile(chance)).item()
        require(
            (draws < point).mean() - slack <= chance <= (draws <= point).mean() + slack,
            f"{who} quantile({chance}) is {point:.4g}, but the draws have "
            f"{np.quantile(draws, chance):.4g}. Check target_tail, and any target_bounds.",
        )
    power = getattr(row.likelihood, "tail_power", lambda: np.inf)()
    terms = {"target_mean": draws, "total_variance": (draws - draws.mean()) ** 2}
    for order, (name, own) in enumerate(terms.items(), 1):
        if power > 2 * order:  # or the draws' own error has no bound
            found = host(getattr(one, name)).item()
            require(
                abs(found - own.mean()) <= 8 * own.std() / _DRAWS**0.5 + 1e-9,
                f"{who} {name} is {found:.4g}, but the draws have {own.mean():.4g}.",
            )


def _check_average(row: _Row, draws: Host, who: str) -> None:
    """The density under uncertain outputs is the mean of those at known outputs."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    grid = np.array(list(itertools.product(range(9), repeat=len(row.outputs))))
    outputs = beside(row.outputs + row.variance**0.5 * nodes[grid], row.like)
    call, points = accept(like=outputs)[0], np.quantile(draws, [0.1, 0.5, 0.9], method="lower")
    for y, found in zip(points, np.exp(row.at("log_prob", points)), strict=True):
        targets = beside(np.full(len(grid), y), outputs)
        targets = row.likelihood.check_targets(call, "y", targets, outputs.shape)
        known = np.exp(host(row.likelihood.log_prob(outputs, targets)))
        wanted = np.average(known, weights=weights[grid].prod(axis=1))
        require(
            abs(found / wanted - 1) < 0.03,
            f"{who} density at {y:.4g} is {found:.4g}, but the mean over the outputs is "
            f"{wanted:.4g}. Use the covariance in each method, or subclass AveragedLikelihood.",
        )


def check_predictions(likelihood: Likelihood, outputs: Array) -> None:
    """Check the prediction of a single target at the first of these `outputs`, if there is one."""
    first = host(outputs)[0, : 1 if likelihood.is_separable else None]
    for variance, state in (0.0, "known"), (_VARIANCE, "uncertain"):
        row = _Row(likelihood, first, variance, outputs)
        one = None if likelihood.takes_logits else row.copies(1)
        if one is None or isinstance(one, OutputPrediction | ClassPrediction):
            return
        if np.prod(one.target_shape) > 1 or len(first) > 3:
            return
        draws = host(one.sample_targets(_DRAWS, rng=0)).ravel()
        who = f"At {state} outputs, {likelihood.name}'s"
        require(np.isfinite(draws).all(), f"{who} draws are not finite. Check target_tail.")
        for check in _check_tails, _check_summaries, *[_check_average] * bool(variance):
            check(row, draws, who)
