"""The check of a likelihood, against finite differences of its own density."""

import itertools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

import bnncore
from bnn_conformance.extensions.common import Host, beside, host, reloaded, require, require_close
from bnn_conformance.extensions.predictions import check_predictions
from bnncore.backend.inputs import accept
from bnncore.extend import Array, Likelihood, Root
from bnncore.maths.linalg import epsilon

Draw: TypeAlias = Callable[[Host, np.random.Generator], Host]
_DRAWS = 20_000


def _curvature(likelihood: Likelihood, outputs: Array, targets: Array) -> Host:
    """``R R'`` ``(n, ..., c, c)``, from whichever form the likelihood gives its root in."""
    root, (n, *positions, c) = likelihood.fisher_root(outputs, targets), outputs.shape
    if isinstance(root, Root):
        k = root.rank(c)
        units = np.eye(k).reshape(k, *[1] * len(positions), k) * np.ones((n, k, *positions, k))
        matrices = np.moveaxis(host(root.directions(beside(units, outputs))), 1, -1)
    else:
        matrices = np.broadcast_to(host(root), (*outputs.shape, root.shape[-1]))
    return np.asarray(matrices @ np.swapaxes(matrices, -1, -2))


def _derivatives(
    likelihood: Likelihood, outputs: Array, targets: Array
) -> tuple[Host, Host, float]:
    """Each row's gradient and Hessian of ``-log_prob``, and the rounding error of the Hessians."""
    centre, step = host(outputs), epsilon(outputs) ** 0.25
    n, c = centre.shape
    units = step * np.eye(c)

    def loss(move: Host) -> Host:
        return -host(likelihood.log_prob(beside(centre + move, outputs), targets))

    gradients = np.stack([loss(unit) - loss(-unit) for unit in units], axis=1) / (2 * step)
    hessians = np.zeros((n, c, c))
    for i, j in itertools.combinations_with_replacement(range(c), 2):
        both, one = units[i] + units[j], units[i] - units[j]
        second = (loss(both) + loss(-both) - loss(one) - loss(-one)) / (4 * step**2)
        hessians[:, i, j] = hessians[:, j, i] = second
    return gradients, hessians, 4 * step**2 * float(np.abs(loss(0 * units[0])).max())


def _describe_gap(found: Host, wanted: Host) -> str:
    """Say how two stacks of matrices differ, and name the usual causes where they fit."""

    def near(a: Host, b: Host) -> bool:
        return bool(np.abs(a - b).max() <= 0.05 * np.abs(b).max())

    factor = np.sum(found * wanted) / np.sum(wanted**2) if wanted.any() else np.nan
    diagonal = np.eye(found.shape[-1])
    if near(found, wanted @ wanted):
        return "It is the square of that: return the root, not the curvature itself."
    if near(found, factor * wanted):
        return f"It is {factor:.3g} times that."
    if near(found * diagonal, wanted * diagonal):
        return (
            "Only the diagonal is right. For independent outputs, return DiagonalRoot(scale), not "
            "scale[..., None]."
        )
    return f"They differ by {np.abs(found - wanted).max():.2g}."


def _check_rows(likelihood: Likelihood, outputs: Array, targets: Array) -> None:
    """Both methods must treat all leading axes as rows, which do not affect each other."""
    tolerance, advice = epsilon(outputs) ** 0.5, "Index and sum over the last axis only."
    logs = host(likelihood.log_prob(outputs, targets))
    whole = _curvature(likelihood, outputs, targets)
    views = {
        "for the first row alone": (slice(0, 1), ...),
        "with an axis of positions": (slice(None), None, ...),
    }
    for where, view in views.items():
        some, message = (outputs[view], targets[view]), f"gives another result {where}. {advice}"
        try:
            found, own = likelihood.log_prob(*some), _curvature(likelihood, *some)
        except (ValueError, IndexError, RuntimeError, TypeError) as error:
            raise AssertionError(f"{likelihood.name} fails {where}: {error} {advice}") from error
        require_close(found, logs[view], tolerance, f"{likelihood.name}.log_prob {message}")
        require_close(own, whole[view], tolerance, f"{likelihood.name}.fisher_root {message}")


def _check_gradient(likelihood: Likelihood, outputs: Array, targets: Array) -> None:
    """The optional gradient must be that of `log_prob`."""
    found = likelihood.gradient(outputs, targets)
    if found is None:
        return
    wanted, tolerance = -_derivatives(likelihood, outputs, targets)[0], 30 * epsilon(outputs) ** 0.5
    name, slack = likelihood.name, tolerance * (1 + np.abs(wanted).max())
    require(
        tuple(found.shape) == wanted.shape,
        f"{name}.gradient must have the outputs' shape {wanted.shape}, not {tuple(found.shape)}.",
    )
    opposite = np.abs(host(found) + wanted).max() <= slack
    require(
        np.abs(host(found) - wanted).max() <= slack,
        f"{name}.gradient is not the gradient of log_prob in the outputs."
        + " It has the opposite sign: do not negate it." * bool(opposite),
    )


def _check_root(
    likelihood: Likelihood, outputs: Array, targets: Array, draw: Callable[[Array], Array] | None
) -> None:
    name, tolerance = likelihood.name, 30 * epsilon(outputs) ** 0.5
    curvature = _curvature(likelihood, outputs, targets)
    _, hessians, rounding = _derivatives(likelihood, outputs, targets)
    is_hessian = np.abs(curvature - hessians).max() <= tolerance * np.abs(hessians).max() + rounding
    if draw is None:
        require(
            is_hessian,
            f"R R' from {name}.fisher_root is not the Hessian of -log_prob at these targets. "
            f"{_describe_gap(curvature, hessians)} If it is meant to be the Fisher information, "
            "pass draw= so that the Hessian can be averaged over the targets.",
        )
        return
    means, errors = [], []
    for row in host(outputs):
        copies = beside(np.tile(row, (_DRAWS, 1)), outputs)
        gradients, drawn, _ = _derivatives(likelihood, copies, draw(copies))
        limit = 5 * gradients.std(axis=0) / _DRAWS**0.5 + tolerance
        require(
            np.all(np.abs(gradients.mean(axis=0)) <= limit),
            f"The gradient of {name}.log_prob does not average to 0 over targets from draw. Either "
            "draw is another distribution, or log_prob lacks a term that depends on the outputs.",
        )
        means.append(drawn.mean(axis=0))
        errors.append(5 * drawn.std(axis=0) / _DRAWS**0.5)
    fisher = np.stack(means)
    slack = np.stack(errors) + tolerance * np.abs(fisher).max() + rounding
    require(
        is_hessian or np.all(np.abs(curvature - fisher) <= slack),
        f"R R' from {name}.fisher_root is not the Fisher information of log_prob. "
        + _describe_gap(curvature, fisher),
    )


def check_likelihood(
    likelihood: Likelihood,
    outputs: Array,
    targets: Array,
    *,
    draw: Draw | None = None,
    saves: bool = True,
) -> None:
    """Check that a likelihood's root matches its density, and that a fit uses both rightly.

    ``R R'`` must be the Hessian of ``-log_prob`` at the given targets, or its mean over the targets
    that `draw` gives, which is the Fisher information. A `gradient` that is not None must be that
    of `log_prob`. If it predicts single targets, their tails, quantiles, moments and draws must
    agree with the density, at known and at uncertain outputs.

    Parameters
    ----------
    likelihood
        The likelihood.
    outputs, targets
        A few rows ``(n, c)`` with entries near 1 in size, and their targets, on the backend to
        check. Use float64, and a number of rows other than ``c``.
    draw
        ``draw(outputs, rng)`` gives one target for each row of NumPy `outputs` ``(m, c)``, from a
        NumPy generator. It is needed only where the Hessian depends on the targets.
    saves
        Whether its posteriors must also save and load, which needs `bnncore.extend.record`.

    Raises
    ------
    AssertionError
        With the fault, and how to mend it.

    Examples
    --------
    >>> from bnncore.likelihoods import Bernoulli
    >>> check_likelihood(Bernoulli(), np.array([[0.5], [-2.0]]), np.array([[1.0], [0.0]]))
    """
    call, (outputs, given) = accept(outputs=outputs, targets=targets)
    require(outputs.ndim == 2, f"outputs must be (n, c), but has the shape {tuple(outputs.shape)}.")
    (n, c), rng, tolerance = outputs.shape, np.random.default_rng(0), epsilon(outputs) ** 0.5
    jacobian, weights = rng.standard_normal((n, c, 3)), rng.standard_normal(3)
    try:
        summary = bnncore.Summary.of(
            beside(jacobian, outputs), outputs, given, likelihood=likelihood
        )
    except bnncore.BnnError as error:
        raise AssertionError(str(error)) from error
    likelihood, name = summary.likelihood, likelihood.name
    targets = likelihood.check_targets(call, "targets", given, (n, c))

    def drawn(copies: Array) -> Array:
        assert draw is not None
        found = beside(np.asarray(draw(host(copies), rng), np.float64), copies)
        return likelihood.check_targets(call, "The result of draw", found, copies.shape)

    _check_rows(likelihood, outputs, targets)
    _check_root(likelihood, outputs, targets, drawn if draw else None)
    _check_gradient(likelihood, outputs, targets)

    # The optional methods, which a fit calls in place of the two, must agree with them.
    posterior = bnncore.LaplaceApproximation.from_summary(beside(weights, outputs), summary)
    curvature = _curvature(likelihood, outputs, targets)
    precision = np.einsum("nci,ncb,nbj->ij", jacobian, curvature, jacobian) + np.eye(3)
    logs = host(likelihood.log_prob(outputs, targets))
    evidence = logs.sum() - 0.5 * (weights @ weights + np.linalg.slogdet(precision)[1])
    for own in (posterior, reloaded(posterior)) if saves else (posterior,):
        after = "" if own is posterior else " after saving and loading"
        require_close(
            own.covariance(),
            np.linalg.inv(precision),
            tolerance,
            f"The posterior{after} does not have the curvature of {name}.fisher_root. Check "
            "stored_root and curvature_scale.",
        )
        require_close(
            own.log_marginal_likelihood(),
            np.asarray(evidence),
            tolerance * (1 + np.abs(logs).sum()) / abs(evidence),
            f"The evidence{after} does not have the sum of {name}.log_prob. Check totals and "
            "log_likelihood.",
        )
    certain = host(likelihood.predictive_log_prob(outputs, 0 * outputs[None, ...], targets))
    require_close(
        certain.reshape(n, -1).sum(axis=1),
        logs,
        tolerance,
        f"At a variance of 0, {name}.predictive_log_prob must be log_prob.",
    )
    check_predictions(likelihood, outputs)
