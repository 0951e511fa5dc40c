"""Laplace posteriors of every structure and likelihood, against dense exact algebra."""

import functools
from typing import Any, get_args

import numpy as np

from bnn_conformance import exact
from bnn_conformance.case import Case, normal
from bnncore import LaplaceApproximation, LayerJacobian, Summary
from bnncore.backend import backend_of
from bnncore.extend import Kernel
from bnncore.posterior.regression import Solver


def _results(posterior: LaplaceApproximation, jacobian: Any, mean: Any) -> tuple[Any, ...]:
    prediction = posterior.predict(jacobian, mean, joint=True)
    evidence = posterior.log_marginal_likelihood()
    return (
        posterior.covariance(),
        evidence,
        prediction.variance,
        prediction.covariance,
        posterior.marginal_variances(),
    )


def _regression(label: str, rows: tuple[int, ...], size: int, solver: Solver, varied: bool) -> Case:
    """With `varied`, each parameter has its own prior, each output its noise, each row a weight."""

    def call(w: Any, j: Any, r: Any, test: Any, prior: Any, noise: Any, *weight: Any) -> Any:
        posterior = LaplaceApproximation.fit(
            w,
            j,
            r,
            prior_precision=prior,
            noise_variance=noise,
            solver=solver,
            sample_weight=weight[0] if weight else None,
        )
        return _results(posterior, test, test[..., 0])

    def reference(w: Any, j: Any, r: Any, test: Any, prior: Any, noise: Any, *weight: Any) -> Any:
        variance = noise / weight[0][:, None] if weight else noise * np.ones(rows, dtype=object)
        curvature = (j / variance[..., None]).reshape(-1, size).T @ j.reshape(-1, size)
        return exact.posterior(curvature, prior, w, exact.log_normal(r, variance).sum(), test)

    settings = (
        [np.linspace(0.5, 3, size), [0.5, 2], np.linspace(0.25, 2, rows[0])]
        if varied
        else [0.75, 0.5]
    )
    inputs = [
        normal(1, size),
        normal(2, *rows, size),
        normal(3, *rows),
        normal(4, 3, *rows[1:], size),
        *settings,
    ]
    return Case(
        f"LaplaceApproximation ({solver})", label, call, reference, inputs, 30, half="float32"
    )


def _weak_prior() -> Case:
    """At the training rows of a wide problem, the variance is a millionth of the prior's."""

    def call(j: Any) -> Any:
        return (
            LaplaceApproximation.fit(j[0, :], j, j[:, 0], prior_precision=2.0**-17)
            .predict(j, j[:, 0])
            .variance
        )

    def reference(j: Any) -> Any:
        return np.diag(
            j @ exact.inverse(j.T @ j + np.eye(9, dtype=object) * exact.mp.mpf(2) ** -17) @ j.T
        )

    label = "wide, with a prior of 8e-6"
    return Case(
        "LaplaceApproximation (cholesky)",
        label,
        call,
        reference,
        [normal(1, 4, 9)],
        10,
        differentiable=False,
    )


_LABELS = {
    "regression": normal(9, 6, 3),
    "classification": np.eye(3)[[0, 2, 1, 1, 0, 2]],
    "binary": (normal(9, 6, 3) > 0) * 1.0,
}


def _output_terms(likelihood: str, outputs: Any) -> tuple[Any, Any]:
    """Each row's Hessian in the outputs, and the log-likelihood."""
    targets, eye = _LABELS[likelihood], np.eye(3, dtype=object)
    if likelihood == "regression":
        residuals = exact.lift(targets.astype(np.float32).astype(float)) - outputs
        return np.stack([eye] * len(outputs)), exact.log_normal(residuals, exact.lift(1)).sum()
    odds = exact.exp(outputs)
    if likelihood == "binary":
        p = odds / (1 + odds)
        return eye * (p * (1 - p))[:, None], exact.log(np.where(targets, p, 1 - p)).sum()
    p = odds / odds.sum(axis=1, keepdims=True)
    return (eye - p[:, None]) * p[..., None], (targets * exact.log(p)).sum()


def _layer_call(
    structure: str | Kernel, likelihood: str, w: Any, outputs: Any, a: Any, g: Any = None
) -> Any:
    ops = backend_of(a)
    targets = ops.from_host(_LABELS[likelihood].astype(np.float32), a.dtype, ops.device(a))
    layer = LayerJacobian(a, g, bias=True)
    summary = Summary.of(
        layer, outputs, targets, likelihood=likelihood, structure=structure, rank=9
    )
    posterior = LaplaceApproximation.from_summary(w, summary, prior_precision=0.75)
    return _results(posterior, layer, outputs)


def _gauss_newton(a: Any, g: Any, hessians: Any) -> tuple[Any, Any]:
    """The Jacobian and the exact curvature, for rows with the inputs `a` and the gradients `g`."""
    jacobian = (g[..., None] * a[:, None, :, None, :]).sum(axis=2).reshape(len(a), 3, -1)
    return jacobian, (jacobian.transpose(0, 2, 1) @ hessians @ jacobian).sum(axis=0)


def _averaged_over_pairings(a: Any, g: Any, hessians: Any) -> Any:
    """The curvature if inputs and gradients were independent, which is what "kron" assumes.

    Each position becomes a row of its own. The exact curvature is then averaged over the data sets
    in which all rows share one of the inputs, so that no Kronecker product is ever formed.
    """
    inputs = a.reshape(-1, 1, 1, a.shape[-1])
    gradients = g.transpose(0, 2, 1, 3).reshape(-1, 3, 1, g.shape[-1])
    hessians = np.repeat(hessians, a.shape[1], axis=0)
    curvatures = [
        _gauss_newton(np.repeat(one, len(inputs), axis=0), gradients, hessians)[1] for one in inputs
    ]
    return sum(curvatures) / len(inputs)


def _layer_reference(
    structure: str, likelihood: str, w: Any, outputs: Any, a: Any, g: Any = None
) -> Any:
    if g is None:
        a, g = a[:, None], np.broadcast_to(np.eye(3, dtype=object)[None, :, None], (6, 3, 1, 3))
    a = np.concatenate([a, np.ones((*a.shape[:2], 1), dtype=object)], axis=-1)
    hessians, log_likelihood = _output_terms(likelihood, outputs)
    jacobian, curvature = _gauss_newton(a, g, hessians)
    if structure == "diag":
        curvature = np.diag(np.diag(curvature))
    if structure == "kron":
        curvature = _averaged_over_pairings(a, g, hessians)
    if structure == "ekfac":
        basis = exact.eigenvectors(_averaged_over_pairings(a, g, hessians))
        curvature = basis * np.diag(basis.T @ curvature @ basis) @ basis.T
    return exact.posterior(curvature, exact.lift(0.75), w, log_likelihood, jacobian)


def _crossed_design(likelihood: str) -> Case:
    """Each of two inputs meets each of three gradients, so "kron" must give the exact posterior."""
    of_input, of_gradient = [0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]
    outputs, gradients = normal(2, 3, 3)[of_gradient], normal(4, 3, 3, 1, 3)[of_gradient]
    return Case(
        "Summary (kron)",
        f"{likelihood}, every input with every gradient",
        functools.partial(_layer_call, "kron", likelihood),
        functools.partial(_layer_reference, "full", likelihood),
        [normal(1, 9), outputs, normal(3, 2, 1, 2)[of_input], gradients],
        30,
        differentiable=False,
    )


def _layer(structure: str, likelihood: str, positions: int) -> Case:
    """A layer from 2 inputs and a bias to 3 units. With 0 positions, it is the last layer."""
    factors = (
        [normal(3, 6, positions, 2), normal(4, 6, 3, positions, 3)]
        if positions
        else [normal(3, 6, 2)]
    )
    return Case(
        f"Summary ({structure})",
        f"{likelihood}, {('last layer', 'inner layer', 'two positions')[positions]}",
        functools.partial(_layer_call, structure, likelihood),
        functools.partial(_layer_reference, structure, likelihood),
        [normal(1, 9), normal(2, 6, 3), *factors],
        30,
        half="float32" if likelihood == "classification" and positions == 1 else None,
        draws=structure == "lowrank",
        differentiable=structure != "lowrank" and positions == 1 and likelihood == "classification",
    )


def _small_basis() -> Case:
    """Any 12 of these 18 gradients span the 9 weights, so their projection loses nothing."""
    return Case(
        "Summary (kernel)",
        "regression, more gradients than the basis holds",
        functools.partial(_layer_call, Kernel(12), "regression"),
        functools.partial(_layer_reference, "full", "regression"),
        [normal(1, 9), normal(2, 6, 3), normal(3, 6, 1, 2), normal(4, 6, 3, 1, 3)],
        100,
        differentiable=False,
    )


CASES = [
    *(
        _regression(label, rows, size, solver, len(rows) > 1)
        for solver in get_args(Solver)
        for label, rows, size in (
            ("tall", (12,), 5),
            ("wide", (4,), 9),
            ("tall, two outputs, weighted", (7, 2), 5),
            ("wide, two outputs, weighted", (3, 2), 9),
        )
    ),
    _weak_prior(),
    *map(_crossed_design, _LABELS),
    _layer("ekfac", "classification", 2),
    _layer("ekfac", "binary", 1),
    _layer("kernel", "regression", 2),
    _layer("kernel", "classification", 1),
    _layer("kernel", "binary", 0),
    _small_basis(),
    *(
        _layer(structure, likelihood, positions)
        for structure in ("full", "diag", "kron", "lowrank")
        for likelihood, positions in (
            ("regression", 2),
            ("classification", 0),
            ("classification", 1),
            ("classification", 2),
            ("binary", 0),
            ("binary", 1),
        )
    ),
]
