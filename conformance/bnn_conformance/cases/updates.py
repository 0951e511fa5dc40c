"""A posterior's matrices, its mode, and the ways to give it more rows, against exact algebra."""

from typing import Any

import numpy as np

from bnn_conformance import exact
from bnn_conformance.case import Case, normal
from bnncore import LaplaceApproximation, Summary

_INPUTS = [normal(1, 5), normal(2, 12, 5), normal(3, 12), normal(5, 5), 0.75, 0.5]


def _results(posterior: LaplaceApproximation, v: Any) -> tuple[Any, ...]:
    precision = posterior.precision
    products = precision @ v, precision.solve(v), precision.diagonal(), precision.log_det()
    return posterior.mean, *products


def _reference(weights: Any) -> Any:
    """The results for rows with these weights."""

    def reference(start: Any, j: Any, y: Any, centre: Any, prior: Any, noise: Any) -> Any:
        weighted = j.T * weights / noise
        precision = weighted @ j + prior * np.eye(5, dtype=object)
        inverse = exact.inverse(precision)
        mode = inverse @ (weighted @ y + prior * centre)
        products = precision @ start, inverse @ start, np.diag(precision), exact.log_det(precision)
        return mode, *products

    return reference


def _first(start: Any, j: Any, y: Any, centre: Any, prior: Any, noise: Any) -> LaplaceApproximation:
    """The posterior of all rows but the last."""
    settings = {"prior_precision": prior, "prior_mean": centre, "noise_variance": noise}
    rows = j[:-1, :]
    return LaplaceApproximation.fit(start, rows, y[:-1] - rows @ start, **settings).at_mode()


def _by_update(start: Any, j: Any, y: Any, *settings: Any) -> Any:
    first, row = _first(start, j, y, *settings), j[11:, :]
    return _results(first.update(row, y[11:] - row @ first.mean).at_mode(), start)


def _by_prior(start: Any, j: Any, y: Any, centre: Any, prior: Any, noise: Any) -> Any:
    first, row = _first(start, j, y, centre, prior, noise), j[11:, :]
    settings = {"prior_precision": first.precision, "prior_mean": first.mean}
    second = LaplaceApproximation.fit(
        start, row, y[11:] - row @ start, noise_variance=noise, **settings
    )
    return _results(second.at_mode(), start)


def _by_forgetting(start: Any, j: Any, y: Any, centre: Any, prior: Any, noise: Any) -> Any:
    old, new = (
        Summary.of(j[rows, :], j[rows, :] @ start, y[rows], noise_variance=noise)
        for rows in (slice(0, 11), slice(11, 12))
    )
    posterior = LaplaceApproximation.from_summary(
        start, 0.5 * old + new, prior_precision=prior, prior_mean=centre
    )
    return _results(posterior.at_mode(), start)


CASES = [
    Case("at_mode and precision", label, call, _reference(exact.lift(weights)), _INPUTS, 30)
    for label, call, weights in (
        ("after an update", _by_update, np.ones(12)),
        ("with an earlier posterior as the prior", _by_prior, np.ones(12)),
        ("with a scaled summary", _by_forgetting, np.array([0.5] * 11 + [1.0])),
    )
]
