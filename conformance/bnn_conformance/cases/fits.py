"""The public functions and posteriors at sizes that the core cuts into chunks.

A chunk has 2^19 to 2^22 entries. The references are dense formulas in NumPy's float64.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

import bnncore
from bnn_conformance import exact
from bnn_conformance.case import Case, LargeCase, Sides, as_tuple, in_order, known, normal
from bnn_conformance.cases import functions, identities
from bnncore.backend import backend_of
from bnncore.posterior.regression import Solver
from bnncore.typing import Array, HostArray

_PRIOR, _NOISE = 0.75, 0.5


def _case(
    function: str,
    label: str,
    call: Callable[..., object],
    reference: Callable[..., Sides],
    inputs: Callable[[], Sequence[HostArray]],
    condition: float = 20,
) -> LargeCase:
    def fused(x: Array, *rest: Array) -> object:
        return backend_of(x).fused(call, x, *rest)  # a compiler then makes one program, not scores

    return LargeCase(function, label, fused, reference, inputs, condition, entries=2**20)


def _factored(a: Array, b: Array) -> tuple[Array, ...]:
    return (
        bnncore.cholesky(a),
        bnncore.cholesky_solve(a, b),
        bnncore.cholesky_inverse(a),
        bnncore.cholesky_log_det(a),
    )


def _factored_sides(a: HostArray, b: HostArray, *outputs: HostArray) -> Sides:
    lower, x, inverse, log_det = outputs
    pivots = np.diagonal(identities.triangles(*a.shape), axis1=-2, axis2=-1)
    return (
        identities.cholesky(a, lower)
        | identities.inverse(a, inverse)
        | {
            "the solution": (a @ x, np.broadcast_to(b, x.shape)),
            "the log-determinant": (log_det, 2 * np.log(pivots).sum(axis=-1)),
        }
    )


def _cholesky(*shape: int) -> LargeCase:
    return _case(
        "cholesky, solve, inverse and log_det",
        " x ".join(map(str, shape)),
        _factored,
        _factored_sides,
        lambda: (identities.definite(*shape), normal(3, shape[-1], 3)),
    )


def _regression(solver: Solver, rows: int, size: int) -> LargeCase:
    """The last two rows come by an update."""

    def call(w: Array, j: Array, r: Array, weight: Array) -> tuple[Array, ...]:
        old, new = slice(0, rows - 2), slice(rows - 2, rows)
        posterior = bnncore.LaplaceApproximation.fit(
            w,
            j[old, :],
            r[old],
            sample_weight=weight[old],
            prior_precision=_PRIOR,
            noise_variance=_NOISE,
            solver=solver,
        ).update(j[new, :], r[new], sample_weight=weight[new])
        variance = posterior.predict(j, r).variance
        return variance, posterior.marginal_variances(), posterior.log_marginal_likelihood()

    def formula(w: HostArray, j: HostArray, r: HostArray, weight: HostArray) -> tuple[object, ...]:
        precision = j.T * (weight / _NOISE) @ j + _PRIOR * np.eye(size)
        covariance = np.linalg.inv(precision)
        misfit = np.sum(weight * r * r / _NOISE + np.log(2 * np.pi * _NOISE / weight))
        penalty = _PRIOR * w @ w + np.linalg.slogdet(precision / _PRIOR)[1]
        return np.sum(j @ covariance * j, axis=1), np.diag(covariance), -(misfit + penalty) / 2

    return _case(
        f"LaplaceApproximation ({solver})",
        f"{rows:,} x {size:,}, weighted and updated",
        call,
        known(formula, 3),
        lambda: (
            normal(1, size),
            normal(3, rows, size) / size**0.5,
            normal(2, rows),
            np.linspace(0.25, 2, rows),
        ),
    )


def _layer(structure: str, rows: int, inputs: int, units: int) -> LargeCase:
    """Each structure is diagonal in some product of bases, unless it keeps every direction."""

    def call(a: Array, g: Array) -> Array:
        layer, outputs = bnncore.LayerJacobian(a, g), a[:, 0]
        summary = bnncore.Summary.of(
            layer, outputs, outputs, structure=structure, rank=min(rows, inputs * units)
        )
        weights = backend_of(a).xp.reshape(g[0, :, None] * a[0, :], (-1,))
        posterior = bnncore.LaplaceApproximation.from_summary(
            weights, summary, prior_precision=_PRIOR
        )
        return posterior.predict(layer, outputs).variance

    def formula(a: HostArray, g: HostArray) -> HostArray:
        if structure in ("full", "lowrank"):
            j = (g[:, :, None] * a[:, None, :]).reshape(rows, -1)
            precision = j.T @ j + _PRIOR * np.eye(inputs * units)
            return np.asarray(np.sum(j @ np.linalg.inv(precision) * j, axis=1))
        if structure != "diag":
            a, g = (x @ np.linalg.eigh(x.T @ x)[1] for x in (a, g))
        a, g = a * a, g * g
        curvature = np.outer(g.sum(0), a.mean(0)) if structure == "kron" else g.T @ a
        return np.asarray(np.sum(g @ (1 / (curvature + _PRIOR)) * a, axis=1))

    return _case(
        f"Summary ({structure})",
        f"{rows:,} rows through a layer of {inputs:,} x {units:,}",
        call,
        known(formula),
        lambda: [
            normal(seed, rows, size) * np.linspace(0.5, 1.5, size) / size**0.5
            for seed, size in ((3, inputs), (4, units))
        ],
        100 if structure == "ekfac" else 40,  # rounding turns the eigenvectors
    )


def _enlarged(case: Case) -> LargeCase:
    """An elementwise case, repeated to fill a large array."""
    fill = functools.partial(np.resize, new_shape=(99, 1025))

    def sides(*arrays: HostArray) -> Sides:
        small = case.rounded("float64")
        inputs = [x.ravel()[: small[0].size] for x in arrays[: len(small)]]
        wanted = as_tuple(case.reference(*map(exact.lift, inputs)))
        return in_order(arrays[len(small) :], [fill(x.astype(float)) for x in wanted])

    large = _case(
        case.function,
        f"{case.label}, repeated to 99 x 1,025",
        case.call,
        sides,
        lambda: [fill(x) for x in case.rounded("float64")],
        case.condition,
    )
    return replace(large, elementwise=True)


CASES = [
    _cholesky(513, 513),
    _cholesky(3, 65, 65),
    _case(
        "kfac_factors",
        "100,000 rows",
        bnncore.kfac_factors,
        known(lambda a, g: (a.T @ a / len(a), g.T @ g / len(g)), 2),
        lambda: (normal(3, 100_000, 17), normal(4, 100_000, 3) + 1),
    ),
    _case(
        "linear_moments",
        "129 x 1,025 to 257",
        bnncore.linear_moments,
        known(lambda *arrays: exact.linear_moments(*arrays, scale=1), 2),  # type: ignore[misc]
        lambda: [normal(k, n, 1025) ** (1 + k % 2) for k, n in enumerate((129, 129, 257, 257))],
    ),
    *(_enlarged(case) for case in functions.CASES if case.elementwise and case.half),
    _regression("cholesky", 100_000, 43),
    _regression("cholesky", 1100, 1025),
    _regression("cholesky", 257, 1025),
    _regression("qr", 100_000, 43),
    _regression("qr", 300, 257),
    _layer("full", 100_000, 5, 3),
    _layer("diag", 4200, 1025, 17),
    _layer("kron", 100_000, 17, 3),
    _layer("kron", 600, 257, 65),
    _layer("ekfac", 100_000, 5, 3),
    _layer("lowrank", 65, 33, 17),
]
